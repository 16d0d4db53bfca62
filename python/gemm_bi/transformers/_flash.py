"""PyTorch's FlashAttention-2 kernel for variable lengths, in a configuration that never splits the keys.

A query's bits then depend only on its keys and on their offsets from the start of the sequence.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from gemm_bi.torch._overrides.fallback import deterministic_scope
from gemm_bi.torch._primitives import LIBRARY, define_operator


def _get_window_options(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def run_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    query_bounds: Tensor,
    key_starts: Tensor,
    key_counts: Tensor,
    has_gaps: bool,
    max_queries: int,
    max_keys: int,
    is_causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The operands are [tokens, heads, head size], and `sinks` is [tokens, heads, 1].

    Sequence i has the queries from `query_bounds[i]` to the next bound, and `key_counts[i]` keys from `key_starts[i]`.
    Returns the output, the log-sum-exp of the scores, and the state of the dropout generator.
    """
    # With at most one query, PyTorch would choose the kernel that splits the keys.
    limits = (max(max_queries, 2), max_keys)
    output, log_sum_exp, generator_state, *_ = torch.ops.aten._flash_attention_forward.default(
        *(query, key, value, query_bounds, key_starts, *limits, dropout, is_causal, False),
        scale=scale,
        seqused_k=key_counts,
        **_get_window_options(window),
    )
    if sinks is not None:
        # A sink is one more score, with no value. The backward kernel is right for the adjusted pair as well.
        sinks = sinks[..., 0].T.float()
        output.mul_((log_sum_exp - sinks).sigmoid().T[..., None])
        log_sum_exp = torch.logaddexp(log_sum_exp, sinks).contiguous()
    return output, log_sum_exp, generator_state


def _allocate_forward(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    log_sum_exp = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    return torch.empty_like(query), log_sum_exp, query.new_empty(2, dtype=torch.uint64)


def _run_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    generator_state: Tensor,
    query_bounds: Tensor,
    key_starts: Tensor,
    key_counts: Tensor,
    has_gaps: bool,
    max_queries: int,
    max_keys: int,
    is_causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    key_bounds = key_starts
    if has_gaps:
        # This kernel takes no key counts. Each gap becomes a sequence without queries, whose gradients it zeroes.
        inner_bounds = torch.stack([key_starts[:-1], key_starts[:-1] + key_counts], 1).flatten()
        key_bounds = torch.cat([key_starts.new_zeros(1), inner_bounds, key_starts[-1:]])
        query_bounds, max_keys = query_bounds[:, None].expand(-1, 2).flatten(), 2 * max_keys
    with deterministic_scope:
        return torch.ops.aten._flash_attention_backward.default(
            *(gradient.contiguous(), query, key, value, output, log_sum_exp, query_bounds, key_bounds),
            *(max(max_queries, 2), max_keys, dropout, is_causal, generator_state, generator_state.new_empty(0)),
            scale=scale,
            **_get_window_options(window),
        )


_LAYOUT_ARGUMENTS = (
    "Tensor query_bounds, Tensor key_starts, Tensor key_counts, bool has_gaps, SymInt max_queries, SymInt max_keys, "
    "bool is_causal, int? window, float scale, float dropout) -> (Tensor, Tensor, Tensor)"
)
flash_attention = define_operator(
    f"flash_attention(Tensor query, Tensor key, Tensor value, Tensor? sinks, {_LAYOUT_ARGUMENTS}",
    run_forward,
    _allocate_forward,
    tags=(torch.Tag.nondeterministic_seeded,),
)
_flash_attention_backward = define_operator(
    "flash_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor output, "
    f"Tensor log_sum_exp, Tensor generator_state, {_LAYOUT_ARGUMENTS}",
    _run_backward,
    lambda gradient, *arguments: tuple(torch.empty_like(operand) for operand in arguments[:3]),
)


def _save_context(ctx: FunctionCtx, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.options = inputs[7:]


def _compute_gradients(ctx: FunctionCtx, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, *layout, output, log_sum_exp, generator_state = ctx.saved_tensors
    operands = (gradient, query, key, value, output, log_sum_exp, generator_state)
    sink_gradient = None
    if ctx.needs_input_grad[3]:
        sink_probabilities = (sinks.float() - log_sum_exp.T[..., None]).exp()
        sink_gradient = -sink_probabilities * (gradient.float() * output).sum(-1, keepdim=True)
    return *_flash_attention_backward(*operands, *layout, *ctx.options), sink_gradient, *[None] * (3 + len(ctx.options))


torch.library.register_autograd(flash_attention, _compute_gradients, setup_context=_save_context, lib=LIBRARY)
