"""A linear layer whose inputs are sharded over processes, with the same bits for any number of them."""

import itertools
import warnings
from math import gcd
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from gemm_bi import _native
from gemm_bi.torch._autograd import compute_gradients
from gemm_bi.torch._overrides.fallback import NotInvariantWarning
from gemm_bi.torch._primitives import GemmOptions, compute_partials, fold_partials, get_accumulator_dtype
from gemm_bi.torch.functional import apply_autocast

_SEGMENT_MULTIPLE = 128


def _get_rank_and_world_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def _select_segment(shard_widths: list[int], segment: int | None) -> int:
    """Checks `segment`, or chooses it. Every shard must start at a multiple of it."""
    *boundaries, in_features = itertools.accumulate(shard_widths)
    if segment is not None:
        if any(boundary % segment for boundary in boundaries):
            raise ValueError(
                f"the segment is {segment}, but must divide each but the last of the shards {shard_widths}"
            )
        return segment
    if any(boundary % _SEGMENT_MULTIPLE for boundary in boundaries):
        raise ValueError(f"the shards have {shard_widths} inputs, but each except the last must have a multiple of 128")
    # This follows the layer's width alone, so that 1, 2, 4 and 8 processes agree.
    block_count = max(-(-in_features // _SEGMENT_MULTIPLE), 1)
    preferred = block_count // gcd(block_count, 8) * _SEGMENT_MULTIPLE
    segment = gcd(preferred, *boundaries)
    if segment != preferred:
        warnings.warn(
            f"the shards {shard_widths} need segment={segment}, but a layer of this width defaults to {preferred}; "
            f"pass segment={segment} at every world size for equal bits",
            NotInvariantWarning,
            stacklevel=4,
        )
    return segment


def _reduce_partials(partials: Tensor, bias: Tensor | None, dtype: torch.dtype, layer: "RowParallelLinear") -> Tensor:
    """A reduce-scatter in the contract's order, then an all-gather: each process folds one slice of the tokens."""
    (segment_count, token_count, out_features), world_size = partials.shape, len(layer.segment_counts)
    if world_size == 1:
        return fold_partials(partials, bias, dtype)
    slice_length = -(-token_count // world_size)
    if token_count % world_size:
        partials = nn.functional.pad(partials, (0, 0, 0, -token_count % world_size))
    outgoing = partials.unflatten(1, (world_size, slice_length)).transpose(0, 1).flatten(0, 1).contiguous()
    incoming = partials.new_empty(sum(layer.segment_counts), slice_length, out_features)
    dist.all_to_all_single(incoming, outgoing, layer.segment_counts, [segment_count] * world_size, group=layer.group)
    y = partials.new_empty(world_size, slice_length, out_features, dtype=dtype)
    dist.all_gather(list(y.unbind()), fold_partials(incoming, bias, dtype), group=layer.group)
    return y.flatten(0, 1)[:token_count]


class _RowParallelGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "RowParallelLinear") -> Tensor:
        ctx.options, ctx.bias_dtype = GemmOptions(layer.math, layer.segment, True), None if bias is None else bias.dtype
        ctx.save_for_backward(x, weight)
        partials = compute_partials(x, weight, layer.math, layer.segment, get_accumulator_dtype(x.dtype))
        # Autograd forbids in-place operations on a view that is made in here.
        return _reduce_partials(partials, bias, x.dtype, layer).view(*x.shape[:-1], weight.shape[0]).detach()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *compute_gradients(x, weight, None, gradient, ctx.options, ctx.bias_dtype, ctx.needs_input_grad), None


class RowParallelLinear(nn.Module):
    """One process's part of `full`, a linear layer that is the same in every process.

    It takes this process's columns of the input, and returns the whole output, with the bits of
    `linear(x, full.weight, full.bias, segment=self.segment)`. Each process must hold whole segments. The default
    segment is the longest that serves as many of 2, 4 and 8 processes as the width allows.
    """

    def __init__(
        self,
        full: nn.Linear,
        *,
        segment: int | None = None,
        math: str = "default",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        rank, world_size = _get_rank_and_world_size(group)
        shards = full.weight.detach().chunk(world_size, dim=1)
        if len(shards) != world_size:
            raise ValueError(f"the layer has {full.in_features} inputs, too few for {world_size} processes")
        weight = nn.Parameter(shards[rank].clone(memory_format=torch.contiguous_format), full.weight.requires_grad)
        bias = None if full.bias is None else nn.Parameter(full.bias.detach().clone(), full.bias.requires_grad)
        self._initialize(weight, bias, [shard.shape[1] for shard in shards], segment, math, group)

    @classmethod
    def from_shard(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        segment: int | None = None,
        math: str = "default",
        group: dist.ProcessGroup | None = None,
    ) -> "RowParallelLinear":
        """The layer from this process's `[out_features, local inputs]` weight and the whole bias, without a copy.

        Every process of the group must call it. The shards are in rank order, and can differ in width.
        """
        shapes: list[Any] = [tuple(weight.shape)] * _get_rank_and_world_size(group)[1]
        if len(shapes) > 1:
            dist.all_gather_object(shapes, shapes[0], group=group)
        if any(len(shape) != 2 or shape[0] != shapes[0][0] for shape in shapes):
            raise ValueError(f"the weights have shapes {shapes}, but must be matrices with equal row counts")
        weight, bias = (
            each if each is None or isinstance(each, nn.Parameter) else nn.Parameter(each) for each in (weight, bias)
        )
        layer = cls.__new__(cls)
        layer._initialize(weight, bias, [shape[1] for shape in shapes], segment, math, group)
        return layer

    def _initialize(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        shard_widths: list[int],
        segment: int | None,
        math: str,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__()
        _native.check_numerics(math, _SEGMENT_MULTIPLE if segment is None else segment, torch.empty(0, device="cpu"))
        self.weight, self.bias, self.math, self.group = weight, bias, math, group
        self.segment = _select_segment(shard_widths, segment)
        self.segment_counts = [-(-width // self.segment) for width in shard_widths]

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"x has shape {list(x.shape)}, but this process has {self.weight.shape[1]} of the inputs")
        return _apply_row_parallel_gemm(*apply_autocast(x, self.weight, self.bias), self)


_apply_row_parallel_gemm = torch.compiler.disable(_RowParallelGemm.apply)
