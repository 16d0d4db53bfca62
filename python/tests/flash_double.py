"""A CPU test double of PyTorch's variable-length flash kernels, for the layout code around them.

Like the real kernel, its bits depend on a key's offset in its sequence, modulo the tile length.
"""

import torch

KEY_TILE = 128


def iterate_sequences(query, key, query_bounds, key_starts, key_counts, is_causal, scale, window_size_left):
    """Yields the query range, the key range, and the [heads, queries, keys] scores."""
    query_bounds, key_starts = query_bounds.tolist(), key_starts.tolist()
    for index, key_count in enumerate(key_counts.tolist()):
        rows, columns = slice(*query_bounds[index : index + 2]), slice(key_starts[index], key_starts[index] + key_count)
        assert 0 <= columns.start <= columns.stop <= len(key)
        keys = key[columns].double().repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(0, 1)
        scores = (query[rows].double().transpose(0, 1)[:, :, None] * keys[:, None]).sum(-1) * scale
        scores = scores + 1e-3 * (torch.arange(key_count) % KEY_TILE / KEY_TILE)
        distances = torch.arange(key_count - scores.shape[1], key_count)[:, None] - torch.arange(key_count)
        is_hidden = (distances < 0) & is_causal | (
            distances > (len(key) if window_size_left is None else window_size_left)
        )
        yield rows, columns, scores.masked_fill(is_hidden, -torch.inf)


def run_forward(
    query,
    key,
    value,
    query_bounds,
    key_starts,
    max_queries,
    max_keys,
    dropout,
    is_causal,
    _,
    *,
    scale,
    seqused_k,
    **window,
):
    assert max(2, query_bounds.diff().max()) <= max_queries and seqused_k.max() <= max_keys
    assert {query_bounds.dtype, key_starts.dtype, seqused_k.dtype} == {torch.int32}
    output, log_sum_exp = torch.full_like(query, torch.nan), torch.empty(query.shape[1], len(query))
    values = value.double().repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(0, 1)
    layout = (query_bounds, key_starts, seqused_k, is_causal, scale, window.get("window_size_left"))
    for rows, columns, scores in iterate_sequences(query, key, *layout):
        log_sum_exp[:, rows] = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
        output[rows] = (scores.softmax(-1).nan_to_num()[..., None] * values[:, None, columns]).sum(2).transpose(0, 1)
    return output, log_sum_exp, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def run_backward(
    gradient,
    query,
    key,
    value,
    output,
    log_sum_exp,
    query_bounds,
    key_bounds,
    _,
    max_keys,
    dropout,
    is_causal,
    *state,
    scale,
    **window,
):
    assert key_bounds.diff().max() <= max_keys
    gradients = [torch.full_like(operand, torch.nan) for operand in (query, key, value)]
    group_size = query.shape[1] // key.shape[1]
    keys, values = (operand.double().repeat_interleave(group_size, 1) for operand in (key, value))
    layout = (query_bounds, key_bounds, key_bounds.diff(), is_causal, scale, window.get("window_size_left"))
    for rows, columns, scores in iterate_sequences(query, key, *layout):
        probabilities, dy = (scores - log_sum_exp[:, rows, None]).exp(), gradient[rows].double()
        centered = torch.einsum("qhd,khd->hqk", dy, values[columns]) - (dy * output[rows]).sum(-1).T[..., None]
        score_gradient = probabilities * centered * scale
        gradients[0][rows] = torch.einsum("hqk,khd->qhd", score_gradient, keys[columns])
        for index, (left, right) in enumerate([(score_gradient, query[rows].double()), (probabilities, dy)], 1):
            gradients[index][columns] = torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (-1, group_size)).sum(2)
    return tuple(gradients)
