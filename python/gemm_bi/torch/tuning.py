"""Autotuning for a model's layers, or for the GEMMs that a function runs."""

import functools
from collections.abc import Callable
from os import PathLike
from typing import NamedTuple

import torch
from torch import nn

from gemm_bi import _native
from gemm_bi.torch.functional import linear
from gemm_bi.torch.mode import is_enabled
from gemm_bi.torch.modules import Linear
from gemm_bi.torch.quantized import QuantizedLinear

# With one token, an operand would be a vector, which has both orders.
_EXAMPLE_TOKEN_COUNT = 2


class TunedBucket(NamedTuple):
    """The result for a range of token counts, with the shape that was timed."""

    batch: int
    m: int
    n: int
    k: int
    # None if no schedule was measurably faster than the planner's.
    schedule: str | None
    speedup: float


def tune(
    target: nn.Module | Callable[[], object],
    *,
    max_tokens: int = 8192,
    backward: bool = False,
    cache: str | PathLike[str] | None = None,
    seconds: float = 1.0,
    progress: bool = True,
) -> list[TunedBucket]:
    """Times the best schedules for 1 to `max_tokens` tokens, and makes later calls use them. No bit changes.

    `target` is a model, for its `nn.Linear` and quantized layers, or a function without arguments, which is called once
    to record its GEMMs. Each distinct GEMM takes about `seconds`. `backward` adds each one's dX and dW. The results are
    merged into the file `cache`, for `gemm_bi.load_tuning_cache`.
    """
    if not callable(target):
        raise TypeError(f"target is a {type(target).__name__}, but must be a module or a function")
    if max_tokens < _EXAMPLE_TOKEN_COUNT:
        raise ValueError(f"max_tokens is {max_tokens}, but must be at least {_EXAMPLE_TOKEN_COUNT}")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ValueError("tuning in a graph capture is not supported: tune before the capture")
    gemms = _record_gemms(target, max_tokens, backward)
    if not gemms.list_shapes():
        raise ValueError(
            "target ran no gemm-bi GEMM; pass a model with nn.Linear layers, or a function that runs one under enable()"
        )
    if torch.cuda.is_initialized():
        # The timing needs an idle GPU, and allocates outside PyTorch's cache.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return [TunedBucket(*bucket) for bucket in gemms.tune(cache, seconds, progress)]


def _record_gemms(target: nn.Module | Callable[[], object], max_tokens: int, backward: bool) -> _native.RecordedGemms:
    function = functools.partial(_run_layers, target) if isinstance(target, nn.Module) else target
    return _native.record_gemms(function, max_tokens, backward)


@torch.no_grad()
def _run_layers(model: nn.Module) -> None:
    """Runs each layer's GEMM, without its hooks."""
    for layer in model.modules():
        if not isinstance(layer, nn.Linear):
            continue
        weight = layer.weight
        x = torch.zeros(_EXAMPLE_TOKEN_COUNT, weight.shape[-1], dtype=weight.dtype, device=weight.device)
        if isinstance(layer, QuantizedLinear):
            offs = torch.full(weight.shape[:-2], len(x), dtype=torch.int32, device=x.device)
            QuantizedLinear.forward(layer, x, offs if offs.dim() else None)
        elif isinstance(layer, Linear):
            Linear.forward(layer, x)
        else:
            # `enable` has its own math mode.
            (nn.functional.linear if is_enabled() else linear)(x, weight, layer.bias)
