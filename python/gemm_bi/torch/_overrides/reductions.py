"""aten's reductions on gemm-bi. Each raises ValueError or TypeError for a call that it cannot serve."""

import math
from collections.abc import Sequence
from functools import partial
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from gemm_bi import _native
from gemm_bi.torch._overrides.fallback import Kernel, is_exact
from gemm_bi.torch._primitives import get_accumulator_dtype

Dimensions = Sequence[int] | None


def _reduce(
    name: str,
    x: Tensor,
    dim: Dimensions = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor | NotImplementedType:
    """Returns NotImplemented where the stock kernel is exact."""
    dtype = dtype or (None if out is None else out.dtype)
    if is_exact(x, dtype):
        return NotImplemented
    if dtype is None:
        return _native.reduce(name, x, dim, keepdim)
    is_upcast_in_kernel = dtype == torch.float32 and x.dtype in (torch.bfloat16, torch.float16)
    return _native.reduce(name, x if is_upcast_in_kernel else x.to(dtype), dim, keepdim, dtype)


def _compute_vector_norm(
    x: Tensor, order: float | None = 2, dim: Dimensions = None, keepdim: bool = False, **options: Any
) -> Tensor | NotImplementedType:
    dtype = options.get("dtype") or x.dtype
    # These orders need no rounded sum, and the stock kernel rejects an integer input or a narrowing dtype.
    if order in (0, math.inf, -math.inf) or is_exact(x) or torch.promote_types(x.dtype, dtype) != dtype:
        return NotImplemented
    if order in (None, 1, 2):
        return _reduce("l1_norm" if order == 1 else "l2_norm", x, dim, keepdim, dtype=dtype)
    assert order is not None
    if x.is_complex() or x.numel() == 0:
        raise ValueError(f"gemm-bi has no norm of order {order} for a complex or empty tensor")
    return (
        _native.reduce("sum", x.to(get_accumulator_dtype(dtype)).abs().pow(order), dim, keepdim)
        .pow(1 / order)
        .to(dtype)
    )


def _compute_spread(
    name: str,
    x: Tensor,
    dim: Dimensions = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    x = x if out is None or not out.is_floating_point() or is_exact(x) else x.to(out.dtype)
    return _native.reduce(name, x, dim, keepdim, None, 1 if correction is None else correction)


def _compute_spread_and_mean(name: str, x: Tensor, dim: Dimensions = None, **options: Any) -> tuple[Tensor, Tensor]:
    return _compute_spread(name, x, dim, **options), _native.reduce("mean", x, dim, options.get("keepdim", False))


def _compute_logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    result = _native.reduce("logsumexp", x.to(torch.get_default_dtype()) if is_exact(x) else x, dim, keepdim)
    return result.to(out.dtype) if out is not None and out.is_floating_point() else result


def _compute_softmax(name: str, x: Tensor, dim: int, half_to_float: bool, *, out: Tensor | None = None) -> Tensor:
    out_dtype = torch.float32 if half_to_float else None
    if dim in (-1, x.dim() - 1):
        return _native.reduce(name, x, (-1,), False, out_dtype)
    result = _native.reduce(name, x.transpose(dim, -1), (-1,), False, out_dtype)
    return result.transpose(dim, -1).clone(memory_format=torch.contiguous_format)


def _compute_layer_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    y, *statistics = _native.normalize(
        "layer_norm", x, normalized_shape, (weight, bias), eps, get_accumulator_dtype(x.dtype)
    )
    if not x.is_cuda:
        # The CPU's backward kernel expects them in the parameters' type.
        dtype = next(tensor.dtype for tensor in (weight, bias, x) if tensor is not None)
        statistics = [statistic.to(dtype) for statistic in statistics]
    return y, *statistics


def _compute_rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    dtype = get_accumulator_dtype(x.dtype)
    epsilon = torch.finfo(dtype).eps if eps is None else eps
    y, _, inverse_deviation = _native.normalize("rms_norm", x, normalized_shape, (weight, None), epsilon, dtype)
    return y, inverse_deviation


# By the name of the functional overload. Given `out`, they return a new tensor of its type.
KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("sum", "sum.dim_IntList"), partial(_reduce, "sum")),
    **dict.fromkeys(("mean", "mean.dim"), partial(_reduce, "mean")),
    **dict.fromkeys(("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"), _compute_vector_norm),
    "var.correction": partial(_compute_spread, "var"),
    "std.correction": partial(_compute_spread, "std"),
    "var_mean.correction": partial(_compute_spread_and_mean, "var"),
    "std_mean.correction": partial(_compute_spread_and_mean, "std"),
    "logsumexp": _compute_logsumexp,
    "_softmax": partial(_compute_softmax, "softmax"),
    "_log_softmax": partial(_compute_softmax, "log_softmax"),
    "native_layer_norm": _compute_layer_norm,
    "_fused_rms_norm": _compute_rms_norm,
}
