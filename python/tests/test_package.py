"""What needs no PyTorch."""

import importlib.metadata
import sys

import pytest

import gemm_bi


def test_the_version_is_the_packages():
    assert gemm_bi.__version__ == importlib.metadata.version("gemm-bi")


def test_a_missing_gpu_is_named():
    with pytest.raises((RuntimeError, ValueError), match="NVIDIA driver|CUDA_VISIBLE_DEVICES|must be below"):
        gemm_bi.self_test(9999)


def test_the_tune_command_is_installed(monkeypatch, capfd):
    (command,) = importlib.metadata.entry_points(group="console_scripts", name="gemm-bi-tune")
    monkeypatch.setattr(sys, "argv", ["gemm-bi-tune", "--cache", "tuning.json", "4096"])
    assert command.load()() == 2
    assert "as in 14336x4096" in capfd.readouterr().err
