"""The process-wide modes: the overrides of PyTorch's operators, and the CPU reference."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gemm_bi import _native
from gemm_bi._native import SEGMENT
from gemm_bi.torch._overrides.fallback import FallbackPolicy
from gemm_bi.torch._overrides.gemms import GemmKernels
from gemm_bi.torch._overrides.registry import Registration


@dataclass(frozen=True)
class _Settings:
    gemms: GemmKernels
    policy: FallbackPolicy


_settings: _Settings | None = None
_reference_architecture: int | None = None
_undo_stack = contextlib.ExitStack()


def enable(*, math: str = "default", segment: int = SEGMENT, strict: bool = False) -> None:
    """Makes PyTorch's own GEMMs, reductions and attention batch-invariant on CUDA, in every thread.

    `math` applies to the types that it accepts, and the others keep their default. An operator that is known not to be
    invariant, and that gemm-bi cannot serve, warns once; with `strict`, it raises `NotInvariantError`.
    """
    _apply(_Settings(GemmKernels(math, segment), FallbackPolicy(strict)), _reference_architecture)


def disable() -> None:
    """Restores the stock operators, and the settings that `enable` changed."""
    _apply(None, _reference_architecture)


def is_enabled() -> bool:
    return _settings is not None


def uses_fixed_point() -> bool:
    """Whether the overridden GEMMs are in the FixedPoint mode."""
    return _settings is not None and _settings.gemms.math_by_dtype[torch.float32] == "fixed"


@contextlib.contextmanager
def enabled(*, math: str = "default", segment: int = SEGMENT, strict: bool = False) -> Iterator[None]:
    """`enable` for a block. Run the backward pass inside it too."""
    previous = _settings
    enable(math=math, segment=segment, strict=strict)
    try:
        yield
    finally:
        _apply(previous, _reference_architecture)


@contextlib.contextmanager
def reference_mode(architecture: str) -> Iterator[None]:
    """Within the block, CPU tensors get the bits of a GPU of this architecture, such as "sm_90", from the reference.

    That covers this package's functions and, under `enable`, the overridden operators. It is for audits and tests.
    """
    if not (match := re.fullmatch(r"sm_(\d{2,3})", architecture)):
        raise ValueError(f"architecture is {architecture!r}, but must be sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120")
    previous = _reference_architecture
    _apply(_settings, int(match[1]))
    try:
        yield
    finally:
        _apply(_settings, previous)


def is_reference_mode() -> bool:
    return _reference_architecture is not None


def _set_until_undo(target: object, attribute: str, value: object) -> None:
    _undo_stack.callback(setattr, target, attribute, getattr(target, attribute))
    setattr(target, attribute, value)


def _apply(settings: _Settings | None, architecture: int | None) -> None:
    global _settings, _reference_architecture
    _native.set_reference_architecture(architecture)
    _undo_stack.close()
    _settings, _reference_architecture = None, architecture
    if settings is not None:
        try:
            _install(settings, ("CUDA",) if architecture is None else ("CUDA", "CPU"))
        except BaseException:
            _undo_stack.close()
            raise
        _settings = settings


def _install(settings: _Settings, dispatch_keys: tuple[str, ...]) -> None:
    # Importing Inductor is slow, so it waits until here.
    from gemm_bi.torch._overrides.inductor import configure_inductor

    registration = Registration(settings.gemms, settings.policy, dispatch_keys)
    _undo_stack.callback(registration.remove)
    _undo_stack.enter_context(configure_inductor(registration.kernels, registration.device_types))

    # The flash and cuDNN backends split the keys when there are few queries.
    _undo_stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
    # This path is taken or not by the mask and the grad mode, and has reductions of its own.
    _undo_stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    # It orders an einsum's contractions by their sizes.
    _set_until_undo(torch.backends.opt_einsum, "enabled", False)
    # No served GEMM reads this flag. Dynamo guards on it, so code that was compiled before is compiled again.
    matmul = torch.backends.cuda.matmul
    _set_until_undo(matmul, "allow_fp16_reduced_precision_reduction", not matmul.allow_fp16_reduced_precision_reduction)

    if "transformers" in sys.modules:
        importlib.import_module("gemm_bi.transformers")
