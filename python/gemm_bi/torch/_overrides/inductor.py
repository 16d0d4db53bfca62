"""Keeps Inductor from replacing the overridden operators by code whose reduction order follows the shape."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._inductor import config, decomposition
from torch._ops import OpOverload

from gemm_bi import __version__
from gemm_bi.torch._overrides.fallback import Kernel, is_exact
from gemm_bi.torch._overrides.registry import find_operator
from gemm_bi.torch._primitives import define_operator

# Inductor would also generate code for these: atomic additions, or scans and reductions that `enable` must report.
_OTHER_OPERATORS = (
    *("embedding_dense_backward", "index_add", "index_put", "scatter_add"),
    *("cumsum", "cumprod", "nansum", "prod.dim_int"),
)


@functools.cache
def _define_opaque_twin(operator: OpOverload) -> OpOverload:
    """An operator that only calls `operator`, and that Inductor can neither decompose, fuse nor autotune."""
    signature = str(operator._schema).partition("(")[2]
    return define_operator(f"aten_{operator.__name__.replace('.', '_')}({signature}", operator, operator)


def _build_decomposition(operator: OpOverload, original: Kernel | None, device_types: tuple[str, ...]) -> Kernel:
    twin = _define_opaque_twin(operator)

    def decompose(*args: Any, **kwargs: Any) -> object:
        first = args[0][0] if isinstance(args[0], list) else args[0]
        is_plain_store = operator is torch.ops.aten.index_put.default and not any((*args[3:], *kwargs.values()))
        if first.device.type in device_types and not is_exact(first, kwargs.get("dtype")) and not is_plain_store:
            return twin(*args, **kwargs)
        return NotImplemented if original is None else original(*args, **kwargs)

    return decompose


@contextlib.contextmanager
def configure_inductor(names: Iterable[str], device_types: tuple[str, ...]) -> Iterator[None]:
    table = decomposition.decompositions
    originals = {
        operator: table.get(operator) for operator in map(find_operator, (*names, *_OTHER_OPERATORS)) if operator
    }
    for operator, original in originals.items():
        table[operator] = _build_decomposition(operator, original, device_types)
    decomposition.fast_random_decomps.cache_clear()
    # The compile caches do not hash the decomposition table.
    tag = f"{torch.compiler.config.cache_key_tag}+gemm-bi-{__version__}-{'-'.join(device_types)}"
    try:
        # Otherwise a fused pointwise kernel skips roundings, and what is fused can depend on the shape.
        with config.patch(emulate_precision_casts=True), torch.compiler.config.patch(cache_key_tag=tag):
            yield
    finally:
        for operator, original in originals.items():
            if original is None:
                del table[operator]
            else:
                table[operator] = original
        decomposition.fast_random_decomps.cache_clear()
