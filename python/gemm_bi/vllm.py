"""The vLLM plugin: with VLLM_BATCH_INVARIANT=1, it routes vLLM's batch-invariant GEMMs to gemm-bi."""

import importlib
from typing import Any

_MODULE = "vllm.model_executor.determinism.batch_invariant"
_REPLACED_FUNCTIONS = ("matmul_persistent", "bmm_batch_invariant")


def register() -> None:
    """The entry point. vLLM calls it in each of its processes, before it installs its own operator overrides."""
    if not importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT:
        return
    import torch

    import gemm_bi.torch as bi

    module: Any = importlib.import_module(_MODULE)
    if missing := [name for name in _REPLACED_FUNCTIONS if not hasattr(module, name)]:
        raise RuntimeError(f"{_MODULE} lacks {', '.join(missing)}; leave gemm_bi out of VLLM_PLUGINS with this vLLM")

    def run_matmul(
        a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return bi.linear(a, b.T, bias, out_dtype=out_dtype)

    def run_bmm(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        result = bi.bmm(a, b)
        return result if out is None else out.resize_(result.shape).copy_(result)

    # vLLM's linear layers and aten overrides look these two up in that module at each call.
    module.matmul_persistent, module.bmm_batch_invariant = run_matmul, run_bmm
