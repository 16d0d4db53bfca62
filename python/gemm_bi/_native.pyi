from collections.abc import Callable, Sequence
from os import PathLike

import torch
from torch import Tensor

from gemm_bi.torch._checkpoint import Checkpoint

__version__: str
SEGMENT: int
TOKEN_SEGMENT: int

class RecordedGemms:
    def list_shapes(self) -> list[tuple[int, int, int, int]]: ...
    def tune(
        self, cache: str | PathLike[str] | None, seconds: float, progress: bool
    ) -> list[tuple[int, int, int, int, str | None, float]]: ...

def record_gemms(function: Callable[[], object], max_tokens: int, backward: bool) -> RecordedGemms: ...
def load_tuning_cache(path: str | PathLike[str], device: int = 0) -> int: ...
def unload_tuning_cache(device: int = 0) -> None: ...
def run_tune_command() -> int: ...
def self_test(device: int = 0) -> list[str]: ...
def set_reference_architecture(architecture: int | None) -> None: ...
def check_numerics(math: str, segment: int, example: Tensor) -> bool: ...
def get_fingerprint(
    examples: Sequence[Tensor],
    math: str,
    segment: int,
    activation: str | None,
    block_scaled: bool,
    mlp_epilogue: str | None,
) -> int: ...
def gemm(
    a: Tensor,
    b: Tensor,
    math: str,
    segment: int,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    transpose_b: bool = False,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
    packed_layout: str | None = None,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scales: Sequence[Tensor | None] = ...,
    block_scaled: bool = False,
    out: Tensor | None = None,
    pre_activation: Tensor | None = None,
) -> Tensor: ...

# The math mode, the segment length, the result's type and the activation.
_MlpOptions = tuple[str, int, torch.dtype | None, str | None]

def gated_gemm(
    x: Tensor, gate: Tensor, up: Tensor | None, offsets: Tensor | None, options: _MlpOptions, keeps_pre_activation: bool
) -> list[Tensor]: ...
def gradient_gemm(dy: Tensor, weight: Tensor, z: Tensor, offsets: Tensor | None, options: _MlpOptions) -> Tensor: ...
def describe_checkpoint(checkpoint: Checkpoint, example: Tensor) -> tuple[str, list[int]]: ...
def pack_checkpoint(checkpoint: Checkpoint, example: Tensor) -> Tensor: ...
def dequantize(packed: Tensor, packed_layout: str, dtype: torch.dtype) -> Tensor: ...
def compute_partials(x: Tensor, weight: Tensor, math: str, segment: int, accumulator_dtype: torch.dtype) -> Tensor: ...
def fold_partials(partials: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor: ...
def reduce(
    name: str,
    x: Tensor,
    dimensions: Sequence[int] | None,
    keepdim: bool = False,
    out_dtype: torch.dtype | None = None,
    correction: float = 0.0,
) -> Tensor: ...
def normalize(
    name: str,
    x: Tensor,
    normalized_shape: Sequence[int],
    parameters: Sequence[Tensor | None],
    epsilon: float,
    accumulator_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]: ...
