"""Replacements for the composite operators whose decomposition follows an input's rank, size or contiguity.

Each takes the stock composite first. They run above autograd, so they are made of differentiable operators.
"""

from typing import Any

import torch
from torch import Tensor

from gemm_bi.torch._overrides.fallback import Kernel


def decompose_linear(stock: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The stock one fuses the bias for some inputs, and for others adds it to the rounded result."""
    if bias is None or x.dim() in (0, 2) or weight.dim() != 2 or bias.dim() > 1 or x.layout != torch.strided:
        return stock(x, weight, bias)
    y = torch.addmm(bias, x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight.t())
    return y.view(*x.shape[:-1], weight.shape[0])


def decompose_matmul(stock: Kernel, a: Tensor, b: Tensor) -> Tensor:
    """The stock one exchanges A and B to fold some batches of B, which changes the Split mode's bits."""
    if a.dim() not in (1, 2) or b.dim() <= 2 or a.dtype != torch.float32 or a.layout != torch.strided:
        return stock(a, b)
    result = stock(torch.atleast_2d(a).expand(*b.shape[:-2], -1, -1), b)
    return result.squeeze(-2) if a.dim() == 1 else result


def decompose_attention(stock: Kernel, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The memory-efficient backend has no grouped-query form, and the math backend needs quadratic memory."""
    if kwargs.get("enable_gqa") and query.dim() >= 3 and not query.is_nested:
        key, value = (each.repeat_interleave(max(query.shape[-3] // each.shape[-3], 1), -3) for each in (key, value))
    return stock(query, key, value, *args, **kwargs)
