"""The attention function that transformers calls."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from gemm_bi.torch import NotInvariantWarning, is_enabled
from gemm_bi.torch.functional import apply_autocast
from gemm_bi.transformers import _fused
from gemm_bi.transformers._mask import StructuredMask, build_unpadded_mask
from gemm_bi.transformers._unfused import compute_unfused_attention


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f'attn_implementation="gemm_bi": {message}', NotInvariantWarning, stacklevel=1)


def compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: StructuredMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head size], and returns [batch, tokens, heads, head size] and no weights."""
    if not is_enabled():
        _warn("the model is not batch-invariant until gemm_bi.torch.enable() is called")
    query, key, value = apply_autocast(query, key, value)
    scale, mask = query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = build_unpadded_mask(query, key.shape[2], is_causal, options.get("sliding_window") if is_causal else None)
    if isinstance(mask, StructuredMask):
        described = (len(mask.query_indices), mask.is_real_key.shape[1] - mask.dropped_key_count)
        if described != (query.shape[2], key.shape[2]):
            raise ValueError(
                f"the mask has (queries, keys) = {described}, but the layer has {query.shape[2], key.shape[2]}"
            )
    elif mask.dim() != 4:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}, but must have 4 dimensions here")

    if softcap is None and position_bias is None and _fused.is_supported(query, value):
        if isinstance(mask, StructuredMask) and mask.dense is None:
            return _fused.compute_fused_attention(query, key, value, mask, s_aux, scale, dropout), None
        _warn("a custom mask takes the unfused path, whose bits differ from those of a call with a standard mask")
    elif (
        isinstance(mask, StructuredMask) and mask.is_sequence_start is not None and mask.is_sequence_start[:, 1:].any()
    ):
        _warn("on the unfused path, a packed sequence's bits depend on its offset in the row")
    return compute_unfused_attention(query, key, value, mask, s_aux, scale, dropout, softcap, position_bias), None
