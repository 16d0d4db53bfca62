"""maturin, with NVIDIA's compiler wheels for a machine that has no suitable nvcc."""

import os
import sys
from pathlib import Path

import maturin
from maturin import build_sdist, prepare_metadata_for_build_wheel

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_wheel", "prepare_metadata_for_build_wheel"]


def get_requires_for_build_wheel(config_settings: dict[str, str] | None = None) -> list[str]:
    # An nvcc on PATH can be too old, in which case the build skips it.
    has_compiler = any(os.environ.get(name) for name in ("GEMM_BI_KERNELS_DIR", "NVCC"))
    compiler = [] if has_compiler else ["cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.3"]
    return maturin.get_requires_for_build_wheel(config_settings) + compiler


def build_wheel(
    wheel_directory: str, config_settings: dict[str, str] | None = None, metadata_directory: str | None = None
) -> str:
    for toolkit in (Path(directory, "nvidia/cu13") for directory in sys.path):
        if (toolkit / "bin/nvcc").exists():
            os.environ.setdefault("GEMM_BI_FALLBACK_CUDA_HOME", str(toolkit))
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
