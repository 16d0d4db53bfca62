"""Deterministic, batch-invariant GEMMs on NVIDIA GPUs. `gemm_bi.torch` has the PyTorch interface."""

from gemm_bi._native import __version__, load_tuning_cache, self_test, unload_tuning_cache

__all__ = ["__version__", "load_tuning_cache", "self_test", "unload_tuning_cache"]
