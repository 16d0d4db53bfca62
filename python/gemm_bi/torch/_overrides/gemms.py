"""aten's GEMM operators on gemm-bi. Each raises ValueError or TypeError for a call that it cannot serve."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_bi import _native
from gemm_bi.torch._overrides.fallback import Kernel

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_BLOCK = 128


def copy_to_out(result: Tensor, out: Tensor) -> Tensor:
    """Finishes an `out=` overload whose kernel did not write in place."""
    if result is out:
        return out
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise TypeError(f"out is {out.dtype} on {out.device}, but the result is {result.dtype} on {result.device}")
    if out.shape != result.shape:
        if out.numel():
            message = f"An output with one or more elements was resized from {list(out.shape)} to {list(result.shape)}"
            warnings.warn(message, stacklevel=2)
        out.resize_(result.shape)
    return out.copy_(result)


def _check_ranks(a: Tensor, a_rank: int, b: Tensor, b_rank: int) -> None:
    if a.dim() != a_rank or b.dim() != b_rank:
        raise ValueError(f"the operands have ranks {a.dim()} and {b.dim()}, but must have {a_rank} and {b_rank}")


class GemmKernels:
    """The methods have aten's signatures. Given `out`, they can return a new tensor instead."""

    def __init__(self, math: str, segment: int) -> None:
        self.segment = segment
        # A model mixes types, so a mode applies only to those that it accepts.
        self.math_by_dtype = {
            dtype: math
            if _native.check_numerics(math, segment, torch.empty(0, dtype=dtype, device="cpu"))
            else "default"
            for dtype in _FLOAT_DTYPES + _FP8_DTYPES
        }

    def list_kernels(self) -> dict[str, Kernel]:
        """By the name of the functional overload."""
        return {
            **dict.fromkeys(("mm", "mm.dtype"), self.mm),
            **dict.fromkeys(("bmm", "bmm.dtype"), self.bmm),
            **dict.fromkeys(("addmm", "addmm.dtype"), self.addmm),
            **dict.fromkeys(("baddbmm", "baddbmm.dtype"), self.baddbmm),
            **dict.fromkeys(("dot", "vdot"), self.dot),
            "_addmm_activation": self.addmm_activation,
            "addbmm": self.addbmm,
            "mv": self.mv,
            "addmv": self.addmv,
            "_foreach_mm": self.foreach_mm,
            "_grouped_mm": self.grouped_mm,
            "_int_mm": self.int_mm,
            "_scaled_mm": self.scaled_mm,
            "_scaled_mm_v2": self.scaled_mm_v2,
        }

    def run_gemm(
        self, a: Tensor, b: Tensor, out_dtype: torch.dtype | None, out: Tensor | None, **epilogue: Any
    ) -> Tensor:
        dtype = a.dtype
        if dtype not in _FLOAT_DTYPES:
            raise TypeError(f"gemm-bi has no such kernel for {dtype}")
        if out is not None and out.dtype != (out_dtype or dtype):
            out = None
        return _native.gemm(a, b, self.math_by_dtype[dtype], self.segment, out_dtype=out_dtype, out=out, **epilogue)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """The whole of `aten::linear` in one call, with the bits of its decomposition. None leaves it to that."""
        dtype = x.dtype
        if (
            dtype not in _FLOAT_DTYPES
            or weight.dim() != 2
            or bias is not None
            and (bias.dtype, bias.dim()) != (dtype, 1)
        ):
            return None
        try:
            return _native.gemm(x, weight, self.math_by_dtype[dtype], self.segment, bias, None, True)
        except (TypeError, ValueError):
            return None

    def mm(self, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        _check_ranks(a, 2, b, 2)
        return self.run_gemm(a, b, out_dtype, out)

    def bmm(self, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        _check_ranks(a, 3, b, 3)
        return self.run_gemm(a, b, out_dtype, out)

    def addmm(
        self,
        c: Tensor,
        a: Tensor,
        b: Tensor,
        out_dtype: torch.dtype | None = None,
        *,
        beta: float = 1,
        alpha: float = 1,
        out: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        _check_ranks(a, 2, b, 2)
        # A bias enters after the segments and C before them. The choice must not depend on the row count.
        if beta == 1 and c.dim() == 1 and c.dtype == a.dtype:
            bias = c if c.shape[0] == b.shape[1] else c.expand(b.shape[1]) if c.shape[0] == 1 else None
            if bias is not None:
                return self.run_gemm(a, b, out_dtype, out, bias=bias, alpha=alpha, activation=activation)
        c = c.to(out_dtype) if out_dtype and c.dtype == a.dtype else c
        return self.run_gemm(a, b, out_dtype, out, c=c, beta=beta, alpha=alpha, activation=activation)

    def addmm_activation(self, c: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **options: Any) -> Tensor:
        # As in the stock kernels, GELU has its tanh form only on CUDA.
        gelu = "gelu_tanh" if a.is_cuda else "gelu"
        return self.addmm(c, a, b, activation=gelu if use_gelu else "relu", **options)

    def baddbmm(
        self,
        c: Tensor,
        a: Tensor,
        b: Tensor,
        out_dtype: torch.dtype | None = None,
        *,
        out: Tensor | None = None,
        **scalars: float,
    ) -> Tensor:
        _check_ranks(a, 3, b, 3)
        return self.run_gemm(
            a, b, out_dtype, out, c=c.to(out_dtype) if out_dtype and c.dtype == a.dtype else c, **scalars
        )

    def addbmm(self, c: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        _check_ranks(a, 3, b, 3)
        if (a.shape[0], a.shape[2]) != b.shape[:2]:
            raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        return self.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **options)

    # The next three write to a view of their result, since an operator must not return a view.
    def addmv(
        self, c: Tensor | None, a: Tensor, vector: Tensor, *, out: Tensor | None = None, **scalars: float
    ) -> Tensor:
        _check_ranks(a, 2, vector, 1)
        result = a.new_empty(a.shape[0])
        self.run_gemm(a, vector[:, None], None, result[:, None], c=None if c is None else c[..., None], **scalars)
        return result

    def mv(self, a: Tensor, vector: Tensor, *, out: Tensor | None = None) -> Tensor:
        return self.addmv(None, a, vector)

    def dot(self, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        _check_ranks(a, 1, b, 1)
        result = a.new_empty(())
        self.run_gemm(a, b[:, None], None, result[None])
        return result

    def foreach_mm(self, a_list: Sequence[Tensor], b_list: Sequence[Tensor]) -> list[Tensor]:
        return [self.mm(a, b) for a, b in zip(a_list, b_list, strict=True)]

    def grouped_mm(
        self,
        a: Tensor,
        b: Tensor,
        offs: Tensor | None = None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        if bias is not None or (offs is None) != (a.dim() == b.dim() == 3):
            raise ValueError("a grouped GEMM takes no bias, and takes offs unless both operands are 3-D")
        if (a.dim(), b.dim()) == (3, 2):
            result = self.run_gemm(b.T, a.mT, out_dtype, None, offsets=offs).T
        else:
            result = self.run_gemm(a, b, out_dtype, None, offsets=offs)
        # The stock kernel and its shape rule pad each row to 16 bytes, and the backward formula relies on that.
        width = result.shape[-1]
        padded_width = width + -width % (16 // result.element_size())
        if padded_width == width and result.is_contiguous():
            return result
        strides = (result.shape[-2] * padded_width, padded_width, 1)[-result.dim() :]
        return result.new_empty_strided(result.shape, strides).copy_(result)

    def int_mm(self, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        _check_ranks(a, 2, b, 2)
        out = out if out is not None and out.dtype == torch.int32 else None
        return _native.gemm(a, b, "exact", self.segment, out_dtype=torch.int32, out=out)

    def scaled_mm(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        scale_result: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        _check_ranks(a, 2, b, 2)
        out_dtype = out_dtype or (a.dtype if out is None else out.dtype)
        if a.dtype not in _FP8_DTYPES or scale_result is not None and out_dtype in _FP8_DTYPES:
            raise TypeError(f"gemm-bi has no kernel for {a.dtype}, or for a scale_result")
        (m, k), n = a.shape, b.shape[1]
        block_shapes = (m, -(-k // _BLOCK)), (-(-k // _BLOCK), -(-n // _BLOCK))
        # With one block of K, the scales fit both forms. That choice must not depend on m.
        block_scaled = (scale_a.shape, scale_b.shape) == block_shapes and (k > _BLOCK or scale_b.numel() not in (1, n))
        math, scales = self.math_by_dtype[a.dtype], (scale_a, scale_b)
        bias = None if bias is None else bias.reshape(-1)
        return _native.gemm(
            a, b, math, self.segment, bias, out_dtype=out_dtype, scales=scales, block_scaled=block_scaled
        )

    def scaled_mm_v2(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Sequence[Tensor],
        recipe_a: Sequence[int],
        swizzle_a: Sequence[int],
        scale_b: Sequence[Tensor],
        recipe_b: Sequence[int],
        swizzle_b: Sequence[int],
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        contraction_dim: Sequence[int] = (),
        use_fast_accum: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        scaling = torch.nn.functional.ScalingType
        recipes = tuple(scaling(recipe) for recipe in (*recipe_a, *recipe_b))
        is_blockwise = recipes == (scaling.BlockWise1x128, scaling.BlockWise128x128)
        is_plain = len(recipes) == 2 and set(recipes) <= {scaling.TensorWise, scaling.RowWise}
        if not (is_blockwise or is_plain) or any((*swizzle_a, *swizzle_b)) or list(contraction_dim) not in ([], [1, 0]):
            raise ValueError(f"gemm-bi has no kernel for the scaling recipes {recipes}, or for this layout")
        # This overload pads the K extent of B's block scales to a multiple of 4.
        column_scales = scale_b[0][: -(-a.shape[-1] // _BLOCK)] if is_blockwise else scale_b[0]
        return self.scaled_mm(a, b, scale_a[0], column_scales, bias, None, out_dtype, out=out)
