"""The FixedPoint mode through the functions, the modules and `enable`."""

import runpy
from pathlib import Path

import pytest
import torch
from support import build_offsets, have_equal_bits, randn

import gemm_bi.torch as bi

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def compute_with_integers(x, weight):
    """One segment of 16-bit inputs, whose four slice products are the product of the 16-bit integers."""

    def quantize(matrix):
        scales = (32639 / matrix.cpu().double().abs().amax(1, keepdim=True)).log2().floor().exp2()
        return (matrix.cpu().double() * scales).round().long(), scales

    (x_integers, x_scales), (weight_integers, weight_scales) = quantize(x), quantize(weight)
    return ((x_integers[:, None] * weight_integers).sum(-1).double() / x_scales / weight_scales.T).float()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_result_is_the_integer_sum_rounded_once(dtype):
    x, weight = randn(9, 300, dtype=dtype), randn(21, 300, dtype=dtype)
    actual = bi.linear(x, weight, math="fixed", out_dtype=torch.float32)
    assert have_equal_bits(actual.cpu(), compute_with_integers(x, weight))


@pytest.mark.parametrize("dtype", DTYPES)
def test_enable_convert_and_groups_have_the_functions_bits_in_every_pass(dtype):
    def run_passes(forward, x, weight):
        y = forward(x)
        return [y, *torch.autograd.grad(y, (x, weight), dy)]

    x, dy = randn(40, 136, dtype=dtype, grad=True), randn(40, 24, dtype=dtype)
    layer = torch.nn.Linear(136, 24, bias=False, dtype=dtype, device=x.device)
    expected = run_passes(lambda x: bi.linear(x, layer.weight, math="fixed"), x, layer.weight)
    with bi.enabled(math="fixed"):
        enabled = run_passes(layer, x, layer.weight)
    converted = run_passes(bi.convert(layer, math="fixed"), x, layer.weight)
    grouped = run_passes(
        lambda x: bi.grouped_mm(x, layer.weight.T[None], build_offsets(40), math="fixed"), x, layer.weight
    )
    for actual in (enabled, converted, grouped):
        assert all(have_equal_bits(*pair) for pair in zip(actual, expected, strict=True))


def test_a_longer_segment_is_rejected_when_the_mode_is_set():
    with pytest.raises(ValueError, match="at most 32768 in fixed math"):
        bi.enable(math="fixed", segment=65536)
    with pytest.raises(ValueError, match="at most 32768 in fixed math"):
        bi.convert(torch.nn.Linear(4, 4), math="fixed", segment=65536)
    assert not bi.is_enabled()


def test_the_example_replays_a_recording_and_reports_a_changed_bit(tmp_path):
    example, path = runpy.run_path(Path(__file__).parents[2] / "examples/replay_model.py"), tmp_path / "gemms.pt"
    x, weight, bias = randn(2, 7, 200), randn(40, 200), randn(40)
    with bi.enabled(math="fixed"), example["GemmRecorder"]() as recorder:
        torch.nn.functional.linear(x, weight, bias).mT @ x
    assert [record["operator"] for record in recorder.records] == ["addmm", "bmm"]
    for mismatch_count in (0, 1):
        torch.save({"device_name": str(x.device), "records": recorder.records}, path)
        assert example["replay_gemms"](path) == mismatch_count
        recorder.records[1]["output"].view(torch.int16)[1, 2, 3] ^= 1
