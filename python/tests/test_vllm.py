"""The vLLM plugin, through vLLM's own plugin loader."""

import pytest
import torch
from support import have_equal_bits, randn

import gemm_bi.torch as bi


@pytest.mark.parametrize("is_batch_invariant", [False, True])
def test_the_loader_routes_batch_invariant_gemms(monkeypatch, is_batch_invariant):
    plugins = pytest.importorskip("vllm.plugins")
    from vllm.model_executor.determinism import batch_invariant

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_batch_invariant)))
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    stock_matmul = batch_invariant.matmul_persistent
    for name in ("matmul_persistent", "bmm_batch_invariant"):
        monkeypatch.setattr(batch_invariant, name, getattr(batch_invariant, name))
    plugins.load_general_plugins()
    assert (batch_invariant.matmul_persistent is not stock_matmul) == is_batch_invariant
    if is_batch_invariant:
        x, w, bias = randn(2, 3, 64), randn(24, 64), randn(24)
        assert have_equal_bits(batch_invariant.linear_batch_invariant(x, w, bias), bi.linear(x, w, bias))
        assert have_equal_bits(batch_invariant.matmul_batch_invariant(x, x.mT), bi.bmm(x, x.mT))
        wide = batch_invariant.mm_dtype_batch_invariant(x[0], w.T, torch.float32)
        assert have_equal_bits(wide, bi.linear(x[0], w, out_dtype=torch.float32))
