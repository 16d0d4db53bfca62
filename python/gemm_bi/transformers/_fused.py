"""Attention on the flash kernel. Each sequence starts at its first real key, so padding moves no key within a tile."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemm_bi.transformers._flash import flash_attention, run_forward
from gemm_bi.transformers._mask import StructuredMask

# A multiple of each of the kernel's tile lengths along the keys.
_KEY_TILE = 128
# The kernel's grid has one row of blocks for each sequence.
_MAX_SEQUENCES = 65_535


def is_supported(query: Tensor, value: Tensor) -> bool:
    head_size = query.shape[-1]
    has_supported_size = head_size % 8 == 0 and value.shape[-1] <= head_size <= 256
    return query.is_cuda and query.dtype in (torch.bfloat16, torch.float16) and has_supported_size


@torch.compiler.assume_constant_result
def _has_one_key_tile_length(device: torch.device) -> bool:
    """Whether the causal and non-causal kernels have the same tile. On sm_86 and sm_89, they do not."""
    major, minor = torch.cuda.get_device_capability(device)
    return major != 8 or minor == 0


@dataclass(frozen=True)
class _Layout:
    """How a layer's tensors become the kernel's sequences."""

    # Permutations that move all padding before the real tokens, if it has holes.
    # The first indexes [batch, heads, tokens] as one dimension, and the second is [batch, tokens].
    key_order: Tensor | None
    query_order: Tensor | None
    # Zeros before the keys, which stand in for those that a sliding-window cache has dropped.
    key_prefix_length: int
    # Whether each key head is a sequence, as the cache stores it; and if so, whether its query heads are the rows.
    is_head_major: bool
    packs_query_heads: bool
    query_bounds: Tensor
    key_starts: Tensor
    key_counts: Tensor


def _find_key_ranges(mask: StructuredMask, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Each row's first key and key count, and the key and query permutations that they assume."""
    is_real_key, query_indices = mask.is_real_key.to(device), mask.query_indices.to(device)
    is_real = is_real_key[:, mask.dropped_key_count :]
    flags, key_order, query_order = is_real.to(torch.uint8), None, None
    if mask.has_holes:
        key_order, counts = flags.argsort(stable=True), is_real.sum(1)
        starts = is_real.shape[1] - counts
        if mask.is_causal and len(query_indices) > 1:
            query_order = flags[:, query_indices].argsort(stable=True)
    else:
        # The kernel aligns the last query with the last key, so a causal range includes any right padding.
        starts = flags.argmax(1)
        counts = query_indices[-1] + 1 - starts if mask.is_causal else is_real.sum(1)
    if mask.dropped_key_count and mask.window is not None:
        # Extend each range to a tile boundary of the whole sequence. The window hides the added keys.
        is_past = torch.arange(is_real.shape[1], device=device) < query_indices[0]
        fills_window = (is_real & is_past).sum(1) >= mask.window - 1
        extension = is_real_key[:, : mask.dropped_key_count].sum(1) % _KEY_TILE * fills_window
        starts, counts = starts + _KEY_TILE - extension, counts + extension
    return starts, counts, key_order, query_order


def _build_layout(mask: StructuredMask, query: Tensor, key: Tensor) -> _Layout:
    (batch_size, head_count, query_count, _), (key_head_count, key_count), device = (
        query.shape,
        key.shape[1:3],
        key.device,
    )
    if mask.is_sequence_start is not None:
        starts = mask.is_sequence_start.flatten().nonzero()[:, 0].to(device, torch.int32)
        bounds = pad(starts, (0, 1), value=batch_size * query_count)
        return _Layout(None, None, 0, False, False, bounds, bounds, bounds.diff())

    starts, counts, key_order, query_order = _find_key_ranges(mask, device)
    prefix_length = _KEY_TILE if mask.dropped_key_count and mask.window is not None else 0
    is_head_major = query_count == 1 and batch_size * key_head_count <= _MAX_SEQUENCES // 2
    packs_query_heads = is_head_major and mask.window is None and _has_one_key_tile_length(device)
    if key_order is not None:
        head_starts = torch.arange(batch_size * key_head_count, device=device).view(batch_size, -1, 1) * key_count
        key_order = (head_starts + key_order[:, None]).flatten()
    if is_head_major:
        starts, counts = (each[:, None].expand(-1, key_head_count).flatten() for each in (starts, counts))
    indices = torch.arange(len(starts) + 1, device=device)
    query_bounds = indices * (head_count // key_head_count if packs_query_heads else query_count)
    key_starts = indices * (prefix_length + key_count) + pad(starts, (0, 1))
    bounds = (
        each.to(torch.int32, memory_format=torch.contiguous_format) for each in (query_bounds, key_starts, counts)
    )
    return _Layout(key_order, query_order, prefix_length, is_head_major, packs_query_heads, *bounds)


def _permute_tokens(tensor: Tensor, order: Tensor | None) -> Tensor:
    """`tensor` is [batch, heads, tokens, head size]."""
    return tensor if order is None else tensor.gather(2, order[:, None, :, None].expand_as(tensor))


def compute_fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: StructuredMask, sinks: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """Takes [batch, heads, tokens, head size], and returns [batch, tokens, heads, head size]."""
    (batch_size, head_count, query_count, head_size), value_size = query.shape, value.shape[-1]
    group_size, cache_key = head_count // key.shape[1], (key.device, head_count, key.shape[1])
    if cache_key not in mask.cache:
        mask.cache[cache_key] = _build_layout(mask, query, key)
    layout: _Layout = mask.cache[cache_key]

    def flatten_keys(tensor: Tensor) -> Tensor:
        if layout.key_order is not None:
            tensor = tensor.flatten(0, 2).index_select(0, layout.key_order).view_as(tensor)
        if layout.key_prefix_length or tensor.shape[-1] != head_size:
            tensor = pad(tensor, (0, head_size - tensor.shape[-1], layout.key_prefix_length, 0))
        tensor = tensor.reshape(-1, 1, head_size) if layout.is_head_major else tensor.transpose(1, 2).flatten(0, 1)
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    def flatten_queries(tensor: Tensor) -> Tensor:
        if layout.is_head_major:
            return tensor.reshape(-1, 1 if layout.packs_query_heads else group_size, tensor.shape[-1])
        return tensor.transpose(1, 2).flatten(0, 1)

    operands = (
        flatten_queries(_permute_tokens(query, layout.query_order)).contiguous(),
        flatten_keys(key),
        flatten_keys(value),
        None if sinks is None else flatten_queries(sinks.view(1, -1, 1, 1).expand(batch_size, -1, query_count, 1)),
    )
    max_keys = layout.key_prefix_length + key.shape[2]
    is_traced = torch.compiler.is_compiling() or torch.is_grad_enabled()
    output, *_ = (flash_attention if is_traced else run_forward)(
        *operands,
        layout.query_bounds,
        layout.key_starts,
        layout.key_counts,
        mask.has_padding or max_keys != query_count,
        group_size if layout.packs_query_heads else query_count,
        max_keys,
        mask.is_causal and not layout.packs_query_heads,
        mask.window,
        scale,
        dropout,
    )
    output = output.view(batch_size, query_count, head_count, head_size)
    if layout.query_order is not None:
        output = _permute_tokens(output.transpose(1, 2), layout.query_order.argsort()).transpose(1, 2)
    return (output if value_size == head_size else output[..., :value_size]).contiguous()
