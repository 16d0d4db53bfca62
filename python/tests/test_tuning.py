"""Which GEMMs `tune` finds, and that tuning changes no bit."""

import pytest
import torch
from support import DEVICE, HAS_GPU, build_offsets, have_equal_bits, randn, requires_gpu
from torch import nn

import gemm_bi
import gemm_bi.torch as bi
from gemm_bi.torch.tuning import _record_gemms


def build_model():
    layers = [nn.Linear(64, 128), nn.Linear(128, 64, bias=False), nn.Linear(64, 128)]
    return nn.Sequential(*layers).to(DEVICE, torch.bfloat16)


def list_shapes(target, backward=False):
    return _record_gemms(target, 100, backward).list_shapes()


@pytest.mark.parametrize("prepare", [lambda model: None, bi.convert, lambda model: bi.enable()])
def test_each_distinct_layer_of_a_model_is_found_once(prepare):
    model = build_model()
    prepare(model)
    model[0].register_forward_hook(lambda *arguments: pytest.fail("a hook ran"))
    assert list_shapes(model) == [(1, 100, 128, 64), (1, 100, 64, 128)]


@pytest.mark.parametrize("expert_shape", [(), (3,)])
def test_quantized_layers_have_a_forward_pass_and_dx(expert_shape):
    codes = torch.ones(*expert_shape, 32, 128, dtype=torch.int8, device=DEVICE)
    layer = bi.QuantizedLinear.from_8bit(codes, randn(*expert_shape, 32, 1))
    batch = expert_shape[0] if expert_shape else 1
    assert list_shapes(layer, backward=True) == [(batch, 100, 32, 128), (batch, 100, 128, 32)]


def test_the_derived_backward_passes_are_those_that_autograd_runs():
    x, weight = randn(5, 64, grad=True), randn(128, 64, grad=True)
    derived = list_shapes(lambda: bi.linear(x, weight), backward=True)
    assert derived == [(1, 100, 128, 64), (1, 100, 64, 128), (1, 128, 64, 100)]
    assert list_shapes(lambda: bi.linear(x, weight).backward(randn(5, 128))) == derived


def test_a_functions_groups_get_max_tokens_and_its_batches_keep_their_shape():
    def run_gemms():
        bi.grouped_mm(randn(6, 64), randn(2, 64, 32), build_offsets(2, 6))
        bi.bmm(randn(4, 6, 16), randn(4, 16, 6))
        bi.mm(randn(0, 16), randn(16, 8))

    assert list_shapes(run_gemms) == [(2, 100, 32, 64), (4, 6, 6, 16)]


def test_an_exception_ends_the_recording():
    with pytest.raises(ZeroDivisionError):
        bi.tune(lambda: (bi.mm(randn(2, 8), randn(8, 8)), 1 / 0))
    assert list_shapes(lambda: None) == []


@pytest.mark.parametrize(
    ("build_target", "options", "cause"),
    [
        (lambda: "model", {}, "must be a module or a function"),
        (nn.ReLU, {}, "ran no gemm-bi GEMM"),
        (lambda: lambda: bi.tune(build_model()), {}, "already running"),
        (build_model, {"max_tokens": 0}, "max_tokens is 0"),
        (build_model, {"seconds": -1}, "seconds is -1"),
    ],
)
def test_an_invalid_call_names_its_cause(build_target, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        bi.tune(build_target(), **options)


@pytest.mark.skipif(HAS_GPU, reason="the model is on a GPU")
def test_the_reference_cannot_be_tuned():
    with pytest.raises(ValueError, match="needs a GPU"):
        bi.tune(build_model())


@requires_gpu
def test_a_tuned_model_has_the_same_bits(tmp_path):
    model, inputs = bi.convert(build_model()), [randn(count, 64) for count in (1, 7, 40, 64)]
    expected = [model(x) for x in inputs]
    buckets = bi.tune(model, max_tokens=64, cache=tmp_path / "tuning.json", seconds=0.2)
    gemm_bi.unload_tuning_cache()
    assert gemm_bi.load_tuning_cache(tmp_path / "tuning.json") == len(buckets) == 16
    assert all(have_equal_bits(model(x), y) for x, y in zip(inputs, expected, strict=True))
    gemm_bi.unload_tuning_cache()
