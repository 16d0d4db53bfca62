"""What happens to a call that gemm-bi cannot make invariant."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import deterministic

Kernel = Callable[..., Any]

# Their bits can depend on the batch, and gemm-bi has no kernel for them.
NOT_INVARIANT_OPERATORS = (
    "convolution",
    "_cudnn_rnn",
    "_cdist_forward",
    "cumsum",
    "cumprod",
    "_logcumsumexp",
    "nansum",
    "prod.dim_int",
    "linalg__powsum",
    "_masked_softmax",
    "_native_multi_head_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_addmm",
    "_scaled_addmm_",
    "_scaled_grouped_mm",
    "_scaled_grouped_mm_v2",
    "_weight_int4pack_mm",
    "_weight_int8pack_mm",
    "_cslt_sparse_mm",
)
# By default these add with atomics, in an order that changes from run to run.
ATOMIC_OPERATORS = (
    "_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "embedding_dense_backward",
    "index_add",
    "index_add_",
    "scatter_add",
    "scatter_add_",
)


class NotInvariantWarning(UserWarning):
    """Something ran whose bits can depend on the batch."""


class NotInvariantError(RuntimeError):
    """The same under `enable(strict=True)`, raised before the operator runs."""


def is_exact(tensor: object, dtype: torch.dtype | None = None) -> bool:
    """Whether arithmetic on it, after a cast to any `dtype`, gives the same result in any order."""
    dtype = dtype or getattr(tensor, "dtype", None)
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)


class FallbackPolicy:
    """Runs stock kernels, and reports each operator once."""

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self.reported_names: set[str] = set()

    def run_stock(self, name: str, cause: str, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if is_exact(args[0], kwargs.get("dtype")):
            return stock(*args, **kwargs)
        message = f"aten::{name} is not batch-invariant here: {cause}"
        if self.is_strict:
            raise NotInvariantError(message)
        # If the arguments are invalid, this raises PyTorch's own error instead of the warning.
        result = stock(*args, **kwargs)
        if name not in self.reported_names:
            self.reported_names.add(name)
            warnings.warn(message, NotInvariantWarning, stacklevel=4)
        return result


class _DeterministicScope:
    """Turns on PyTorch's process-wide deterministic algorithms while any thread is inside."""

    def __init__(self) -> None:
        self.lock, self.depth, self.previous_mode, self.previous_fill = threading.Lock(), 0, 0, True

    def __enter__(self) -> None:
        with self.lock:
            if self.depth == 0:
                self.previous_mode = torch.get_deterministic_debug_mode()
                self.previous_fill = deterministic.fill_uninitialized_memory
                torch.set_deterministic_debug_mode("error")
                deterministic.fill_uninitialized_memory = False
            self.depth += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.depth -= 1
            if self.depth == 0:
                torch.set_deterministic_debug_mode(self.previous_mode)
                deterministic.fill_uninitialized_memory = self.previous_fill


deterministic_scope = _DeterministicScope()
