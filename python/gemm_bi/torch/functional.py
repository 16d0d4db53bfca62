"""The GEMMs as functions.

`math` is "default", "tensor", "strict", "tf32", "split" or "fixed". `segment` is the length of one split-K slice, a
multiple of 128. Both change the bits. Gradients use the same math, and the default segments. `out_dtype` is the inputs'
type or float32. `activation` is "relu", "gelu", "gelu_tanh" or "silu".
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemm_bi import _native
from gemm_bi._native import SEGMENT
from gemm_bi.torch._autograd import MainGradGemm, apply_gemm, are_transforms_active, needs_derivative
from gemm_bi.torch._primitives import LIBRARY, GemmOptions, general_gemm, get_accumulator_dtype

SEMIRINGS = ("min_plus", "max_plus", "max_min", "min_max", "plus_max", "or_and")


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    math: str = "default",
    segment: int = SEGMENT,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
    main_grad: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias)`, rounded once.

    With `main_grad`, the backward pass adds to `weight.main_grad` and `bias.main_grad` in float32, in place of `.grad`.
    """
    if x.is_nested:
        options: dict[str, Any] = {"math": math, "segment": segment, "out_dtype": out_dtype, "activation": activation}
        return map_nested(lambda rows: linear(rows, weight, bias, main_grad=main_grad, **options), x)
    if main_grad and torch.is_grad_enabled():
        run_eagerly = torch.compiler.disable(_run_linear_with_main_grad)
        return run_eagerly(x, weight, bias, GemmOptions(math, segment, True, out_dtype, activation))
    run = torch.ops.gemm_bi.linear if is_dynamo_compiling() else _run_linear
    return run(x, weight, bias, math, segment, out_dtype, activation)


def mm(
    a: Tensor, b: Tensor, *, math: str = "default", segment: int = SEGMENT, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`[m, k]` by `[k, n]`, as `torch.mm`."""
    return (torch.ops.gemm_bi.mm if is_dynamo_compiling() else _run_mm)(a, b, math, segment, out_dtype)


def bmm(
    a: Tensor, b: Tensor, *, math: str = "default", segment: int = SEGMENT, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`[batch, m, k]` by `[batch, k, n]`, as `torch.bmm`."""
    return (torch.ops.gemm_bi.bmm if is_dynamo_compiling() else _run_bmm)(a, b, math, segment, out_dtype)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    *,
    math: str = "default",
    segment: int = SEGMENT,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Groups whose ends are in the int32 `offs`, on the operands' device.

    `[tokens, k]` by `[groups, k, n]` gives `[tokens, n]`, with zeros in the rows past the last group.
    `[m, tokens]` by `[tokens, n]` gives `[groups, m, n]`.
    """
    run = torch.ops.gemm_bi.grouped_mm if is_dynamo_compiling() else _run_grouped_mm
    return run(a, b, offs, math, segment, out_dtype)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_scaled: bool = False,
    math: str = "default",
    segment: int = SEGMENT,
    out_dtype: torch.dtype = torch.float32,
    activation: str | None = None,
) -> Tensor:
    """`[..., k]` by `[k, n]`, or two batches, in fp8, int8 or uint8. It has no derivative.

    The float32 scales are one value, or one for each row of `a` and column of `b`. With `block_scaled`, they are one
    for each 1 × 128 of `a` and 128 × 128 of `b`. An int32 result has the exact sums. For fp8, `math` can be "widened".
    """
    _reject_derivatives("scaled_mm", a, b, scale_a, scale_b, bias)
    return general_gemm(a, b, bias, None, scale_a, scale_b, block_scaled, math, segment, False, out_dtype, activation)


def semiring_mm(a: Tensor, b: Tensor, semiring: str, c: Tensor | None = None, *, segment: int = SEGMENT) -> Tensor:
    """`[..., m, k]` by `[..., k, n]` in one of `SEMIRINGS`, with `c` reduced into the result. It has no derivative.

    The batch dimensions broadcast, and `c` broadcasts to the result.
    """
    if semiring not in SEMIRINGS:
        raise ValueError(f"semiring is {semiring!r}, but must be one of {', '.join(SEMIRINGS)}")
    if a.dim() < 2 or b.dim() < 2:
        raise _describe_mismatch("semiring_mm", a, b)
    _reject_derivatives("semiring_mm", a, b, c)
    batch_shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch_shape, a.shape[-2], b.shape[-1])
    if b.dim() > 2:
        a, b = (operand.expand(*batch_shape, -1, -1).flatten(0, -3) for operand in (a, b))
        c = None if c is None else c.expand(shape).flatten(0, -3)
    return general_gemm(a, b, None, c, None, None, False, semiring, segment, False, None, None).view(shape)


def fingerprint(
    dtype: torch.dtype,
    *,
    b_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    math: str = "default",
    segment: int = SEGMENT,
    activation: str | None = None,
    block_scaled: bool = False,
    mlp_epilogue: str | None = None,
    device: torch.device | str | int = "cuda",
) -> int:
    """Names a GEMM's numerics on `device`. Processes with equal fingerprints get equal bits from equal inputs."""
    if out_dtype is None:
        out_dtype = torch.float32 if dtype.itemsize == 1 and math not in SEMIRINGS else dtype
    examples = [torch.empty(0, dtype=each, device=device) for each in (dtype, b_dtype or dtype, out_dtype)]
    return _native.get_fingerprint(examples, math, segment, activation, block_scaled, mlp_epilogue)


def apply_autocast(*tensors: Tensor | None) -> tuple[Any, ...]:
    """Casts as autocast does for PyTorch's own GEMMs. The first tensor is not None."""
    assert tensors[0] is not None
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors

    def cast(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return tensor
        if tensor.dtype == torch.float32 and tensor.is_leaf and tensor.requires_grad:
            # Autocast casts einsum's operand through its weight cache, and this einsum returns a view of that copy.
            tensor = torch.einsum("...->...", tensor)
        return tensor.to(torch.get_autocast_dtype(device_type))

    return tuple(map(cast, tensors))


def _describe_mismatch(name: str, a: Tensor, b: Tensor) -> ValueError:
    return ValueError(f"{name} cannot multiply shapes {list(a.shape)} and {list(b.shape)}")


def _reject_derivatives(name: str, *tensors: Tensor | None) -> None:
    if needs_derivative(*tensors) or are_transforms_active():
        raise RuntimeError(f"{name} has no derivative and supports no torch.func transform; detach its inputs")


def map_nested(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.layout != torch.jagged:
        return torch.nested.as_nested_tensor([function(component) for component in x.unbind()])
    ragged_dim = next(dim for dim, size in enumerate(x.shape) if isinstance(size, torch.SymInt))
    return torch.nested.nested_tensor_from_jagged(function(x.values()), x.offsets(), x.lengths(), ragged_dim)


def _check_linear(x: Tensor, weight: Tensor) -> None:
    if weight.dim() != 2:
        raise _describe_mismatch("linear", x, weight)


def _run_linear_with_main_grad(x: Tensor, weight: Tensor, bias: Tensor | None, options: GemmOptions) -> Tensor:
    _check_linear(x, weight)
    for parameter in (weight, bias):
        if parameter is not None and parameter.requires_grad and getattr(parameter, "main_grad", None) is None:
            if not parameter.is_leaf:
                raise ValueError("main_grad is set, but the weight or the bias is not a leaf tensor")
            parameter.main_grad = torch.zeros_like(parameter, dtype=get_accumulator_dtype(parameter.dtype))
    main_grads = [getattr(parameter, "main_grad", None) for parameter in (weight, bias)]
    result = MainGradGemm.apply(*apply_autocast(x, weight, bias), None, *options, main_grads)
    return result[0] if options.activation else result


def define_composite(name: str, tensors: str, extra_options: str = "") -> Callable[[Any], Callable[..., Tensor]]:
    """Exposes a function as `torch.ops.gemm_bi.<name>`, which is also how Dynamo sees it."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        LIBRARY.define(f"{name}({tensors}, str math, int segment, ScalarType? out_dtype=None{extra_options}) -> Tensor")
        # An autograd function must be applied before torch.func's own dispatch keys are.
        for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
            LIBRARY.impl(name, function, key)
        return function

    return register


@define_composite("linear", "Tensor x, Tensor weight, Tensor? bias", ", str? activation=None")
def _run_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    math: str,
    segment: int,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
) -> Tensor:
    _check_linear(x, weight)
    x, weight, bias = apply_autocast(x, weight, bias)
    return apply_gemm(x, weight, bias, None, GemmOptions(math, segment, True, out_dtype, activation))


def _define_matmul(name: str, rank: int) -> Callable[..., Tensor]:
    @define_composite(name, "Tensor a, Tensor b")
    def run(a: Tensor, b: Tensor, math: str, segment: int, out_dtype: torch.dtype | None = None) -> Tensor:
        if a.dim() != rank or b.dim() != rank:
            raise _describe_mismatch(name, a, b)
        a, b = apply_autocast(a, b)
        return apply_gemm(a, b, None, None, GemmOptions(math, segment, False, out_dtype))

    return run


_run_mm, _run_bmm = _define_matmul("mm", 2), _define_matmul("bmm", 3)


@define_composite("grouped_mm", "Tensor a, Tensor b, Tensor offs")
def _run_grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor, math: str, segment: int, out_dtype: torch.dtype | None = None
) -> Tensor:
    a, b = apply_autocast(a, b)
    return apply_gemm(a, b, None, offs, GemmOptions(math, segment, False, out_dtype))
