"""Attention on the batched GEMM and the softmax, for any type and mask."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemm_bi.torch._primitives import get_accumulator_dtype
from gemm_bi.torch.functional import bmm
from gemm_bi.torch.mode import uses_fixed_point
from gemm_bi.transformers._mask import StructuredMask

# Queries are taken in blocks with about this many scores.
_MAX_SCORES = 1 << 27


def compute_unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: StructuredMask | Tensor,
    sinks: Tensor | None,
    scale: float,
    dropout: float,
    softcap: float | None,
    position_bias: Tensor | None,
) -> Tensor:
    """Takes [batch, heads, tokens, head size], and returns [batch, tokens, heads, head size].

    The real keys move to their positions in the unpadded sequence. Masked keys after them change no bit of a sum.
    """
    (batch_size, head_count, query_count, _), (key_head_count, key_count) = query.shape, key.shape[1:3]
    if isinstance(mask, StructuredMask):
        visible, is_real, dropped_count = mask.to_dense(), mask.is_real_key, mask.dropped_key_count
    else:
        visible = mask = mask[..., :key_count]
        if mask.is_floating_point():
            visible, position_bias = (
                mask > torch.finfo(mask.dtype).min,
                mask if position_bias is None else mask + position_bias,
            )
        is_real, dropped_count = visible.flatten(1, 2).any(1).expand(batch_size, -1), 0
    is_padding, key_order = (~is_real).to(query.device, torch.uint8).sort(stable=True)

    def permute_keys(tensor: Tensor) -> Tensor:
        """Along the last dimension."""
        tensor = pad(tensor.to(query.device), (dropped_count, 0)).expand(batch_size, -1, -1, -1)
        return tensor.gather(3, key_order[:, None, None].expand_as(tensor))

    # An unwritten cache slot can hold a NaN.
    key, value = (permute_keys(each.mT).masked_fill(is_padding.bool()[:, None, None], 0) for each in (key, value))
    visible = permute_keys(visible).expand(-1, -1, query_count, -1)
    position_bias = None if position_bias is None else permute_keys(position_bias).expand(-1, -1, query_count, -1)

    def multiply_by_group(left: Tensor, right: Tensor, is_strict: bool = False) -> Tensor:
        """The heads that share a key head are more rows of one GEMM."""
        left = left.reshape(batch_size, key_head_count, -1, left.shape[-1])
        result = bmm(left.flatten(0, 1), right.flatten(0, 1), math="strict") if is_strict else left @ right
        return result.view(batch_size, head_count, -1, right.shape[-1])

    outputs, block_length = [], max(_MAX_SCORES // (batch_size * head_count * key.shape[-1]), 1)
    for start in range(0, query_count, block_length):
        rows = slice(start, start + block_length)
        scores = multiply_by_group(query[:, :, rows], key).to(get_accumulator_dtype(query.dtype)) * scale
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        if position_bias is not None:
            scores = scores + position_bias[:, :, rows]
        scores = scores.masked_fill(~visible[:, :, rows], torch.finfo(scores.dtype).min)
        # As in PyTorch's attention, a query that sees no key gives zeros.
        probabilities = scores.softmax(-1) * visible[:, :, rows]
        if sinks is not None:
            probabilities = probabilities * (scores.logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1)).sigmoid()
        probabilities = torch.dropout(probabilities, dropout, True).to(value.dtype)
        # In the FixedPoint mode, a masked value could set the scale of its column.
        outputs.append(multiply_by_group(probabilities, value.mT, is_strict=uses_fixed_point()))
    return torch.cat([output.transpose(1, 2) for output in outputs], 1).contiguous()
