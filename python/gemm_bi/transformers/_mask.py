"""Describes which keys each query sees, once for each forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


@dataclass(eq=False)
class StructuredMask:
    """What the attention function gets in place of a 4-D mask. Key indices count within a layer's key tensor."""

    # [batch, dropped_key_count + keys]: false for padding, and for cache slots after the last query.
    is_real_key: Tensor
    # [queries]: the key index of each query's own token.
    query_indices: Tensor
    is_causal: bool
    # The keys that a query sees, its own among them.
    window: int | None = None
    # Keys that a sliding-window cache has discarded.
    dropped_key_count: int = 0
    has_padding: bool = False
    # Whether padding can lie between real tokens, as after decoding from a right-padded prompt.
    has_holes: bool = False
    # For packed rows: [batch, queries], true at each sequence's first token.
    is_sequence_start: Tensor | None = None
    # [batch, 1, queries, keys], if the fields above do not describe the mask.
    dense: Tensor | None = None
    # What the layers derive from it, so that only the first does.
    cache: dict[Any, Any] = field(default_factory=dict)

    # With these, transformers and its models pass it on as a finished mask.
    ndim = 4

    def dim(self) -> int:
        return self.ndim

    def to_dense(self) -> Tensor:
        if self.dense is not None:
            return self.dense
        visible = self.is_real_key[:, None, None, self.dropped_key_count :]
        distances = self.query_indices[:, None] - torch.arange(visible.shape[-1], device=visible.device)
        if self.is_causal:
            visible = visible & (distances >= 0)
        if self.window is not None:
            visible = visible & (distances < self.window)
        if self.is_sequence_start is not None:
            sequence_ids = self.is_sequence_start.cumsum(1)
            visible = visible & (sequence_ids[:, None, :, None] == sequence_ids[:, None, None, :])
        return visible


def build_unpadded_mask(query: Tensor, key_count: int, is_causal: bool, window: int | None) -> StructuredMask:
    """For a model that passes no mask. The queries are the last tokens."""
    is_real_key = query.new_ones(query.shape[0], key_count, dtype=torch.bool)
    query_indices = torch.arange(key_count - query.shape[2], key_count, device=query.device)
    return StructuredMask(is_real_key, query_indices, is_causal, window)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _inspect_padding(attention_mask: Tensor) -> tuple[bool, bool]:
    """Whether it can have padding, and holes. In a graph, the values are not known."""
    if torch.compiler.is_compiling() or _is_capturing(attention_mask.device):
        return True, True
    run_counts = (attention_mask[:, 1:] > attention_mask[:, :-1]).sum(1) + attention_mask[:, 0]
    has_padding, has_holes = torch.stack([~attention_mask.all(), (run_counts > 1).any()]).tolist()
    return has_padding, has_holes


@torch.compiler.disable
def _recognize_packing(mask: StructuredMask, dense: Tensor) -> None:
    """Describes `dense` as packed sequences if it is that, and otherwise keeps it."""
    is_square = dense.shape[-2] == dense.shape[-1]
    if mask.is_causal and is_square and not mask.has_padding and not _is_capturing(dense.device):
        mask.is_sequence_start = torch.nn.functional.pad(~dense[:, 0].diagonal(-1, 1, 2), (1, 0), value=True)
        if torch.equal(mask.to_dense(), dense):
            return
    mask.is_sequence_start, mask.dense = None, dense


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | StructuredMask | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> StructuredMask:
    """The mask function that transformers calls."""
    if isinstance(attention_mask, StructuredMask):
        return attention_mask
    # Only the functions that build bidirectional masks pass this option.
    is_causal = "allow_is_bidirectional_skip" not in options
    local_size = options.get("local_size")
    window = local_size if is_causal and local_size == getattr(options.get("config"), "sliding_window", None) else None

    # A static cache updates q_offset in place, so it is read now.
    query_indices = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    key_indices = torch.arange(-kv_offset, kv_length, device=device)
    is_real_key = (key_indices <= query_indices[-1:] if is_causal else key_indices < kv_length).expand(batch_size, -1)
    mask = StructuredMask(is_real_key, query_indices, is_causal, window, kv_offset)
    if attention_mask is not None:
        mask.has_padding, mask.has_holes = _inspect_padding(attention_mask)
        padding_mask = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask.is_real_key = is_real_key & padding_mask[:, : kv_offset + kv_length].bool()

    if mask_function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        return mask
    # transformers forbids the skip if it has added an overlay, and also for a single query on a static cache.
    is_single_query = q_length == 1 and not options.get("use_vmap") and mask_function.__name__ == "and_mask"
    if window is None or not (options.get("allow_is_causal_skip") or is_single_query):
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
        dense = masking_utils.sdpa_mask(
            batch_size, mask_function=mask_function, attention_mask=attention_mask, device=device, **sizes, **options
        )
        _recognize_packing(mask, dense)
    return mask
