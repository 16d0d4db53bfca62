"""`Linear` and `convert`."""

import copy
import subprocess
import sys

import pytest
import torch
from support import DEVICE, have_equal_bits, randn, requires_gpu, run_training_step
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gemm_bi.torch as bi


def build_network():
    return nn.Sequential(nn.Linear(72, 136), nn.ReLU(), nn.Linear(136, 40, bias=False)).to(DEVICE)


def count_flops_on_gemm_bi(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_flop_counts()["Global"].get(torch.ops.gemm_bi.gemm, 0)


def test_conversion_keeps_the_parameters_and_names_what_it_left():
    network = nn.Sequential(nn.Linear(8, 8), nn.MultiheadAttention(8, 1), nn.Embedding(4, 8), nn.Conv1d(1, 1, 3))
    network.append(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
    before = list(network.parameters())
    with pytest.warns(
        bi.NotInvariantWarning, match=r"1 MultiheadAttention \(such as 1\).*Conv1d.*ParametrizedLinear"
    ) as record:
        assert bi.convert(network, math="split") is network and type(network[0]) is bi.Linear
    assert "Embedding" not in str(record[0].message)
    assert all(first is second for first, second in zip(before, network.parameters(), strict=True))
    assert copy.deepcopy(network)[0].math == "split" and not isinstance(network[1].out_proj, bi.Linear)


def test_options_are_validated_and_kept():
    network = build_network()
    for options, message in [
        ({"math": "strcit"}, "math is"),
        ({"math": "min_plus"}, "semiring"),
        ({"segment": 100}, "128"),
    ]:
        with pytest.raises(ValueError, match=message):
            bi.convert(network, **options)
    assert type(network[0]) is nn.Linear
    layer = bi.convert(bi.convert(network, math="strict", segment=256))[0]
    assert (layer.math, layer.segment) == ("strict", 256)


@pytest.mark.parametrize("offloads", [False, True])
def test_conversion_reaches_layers_under_accelerate_hooks(offloads):
    accelerate = pytest.importorskip("accelerate")
    network, x = build_network(), randn(3, 72, dtype=torch.float32)
    if offloads:
        accelerate.cpu_offload(network, torch.device(DEVICE))
    else:
        accelerate.hooks.attach_align_device_hook(network, torch.device(DEVICE))
    bi.convert(network)
    assert count_flops_on_gemm_bi(lambda: network(x)) == 2 * 3 * 136 * (72 + 40)
    accelerate.hooks.remove_hook_from_module(network, recurse=True)
    assert count_flops_on_gemm_bi(lambda: bi.convert(network).to(DEVICE)(x)) > 0


def test_an_opaque_instance_forward_is_reported():
    layer = nn.Linear(4, 4)
    stock_forward = layer.forward
    layer.forward = lambda x: stock_forward(x)
    with pytest.warns(bi.NotInvariantWarning, match="the model itself"):
        bi.convert(layer)


def test_conversion_disables_the_encoder_fast_path(monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).to(DEVICE).eval()
    with pytest.warns(bi.NotInvariantWarning, match="MultiheadAttention"):
        bi.convert(encoder)
    # A hook or a dispatch mode would itself turn the fast path off.
    calls, forward = [], bi.Linear.forward
    monkeypatch.setattr(bi.Linear, "forward", lambda layer, x: calls.append(layer) or forward(layer, x))
    with torch.no_grad():
        encoder(
            randn(2, 5, 16, dtype=torch.float32),
            src_key_padding_mask=(torch.arange(5, device=DEVICE) > 3).expand(2, -1),
        )
    assert len(calls) == 4


def test_autocast():
    network, x = bi.convert(build_network()), randn(30, 72, dtype=torch.float32)
    expected = run_training_step(copy.deepcopy(network).bfloat16(), x.bfloat16())
    with torch.autocast(DEVICE, torch.bfloat16):
        y, *gradients = run_training_step(network, x)
    assert have_equal_bits(y, expected[0])
    assert all(have_equal_bits(actual, other.float()) for actual, other in zip(gradients, expected[1:], strict=True))


@pytest.mark.parametrize("uses_enable", [pytest.param(False, marks=requires_gpu), True])
def test_autocast_saves_one_copy_of_a_reused_weight(uses_enable):
    layer, x, addresses = nn.Linear(32, 32).to(DEVICE), randn(3, 32, grad=True), set()
    bi.enable() if uses_enable else bi.convert(layer)

    def record(tensor):
        addresses.update([tensor.data_ptr()] if tensor.shape == (32, 32) else [])
        return tensor

    with (
        torch.autocast(DEVICE, torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor),
    ):
        for _ in range(64):
            x = layer(x)
    assert len(addresses) == 1


def test_compile():
    network = bi.convert(build_network())
    compiled = torch.compile(copy.deepcopy(network), fullgraph=True, dynamic=True)
    for row_count in (30, 77):
        x = randn(row_count, 72, dtype=torch.float32)
        with torch.autocast(DEVICE, torch.bfloat16):
            assert (
                list(map(have_equal_bits, run_training_step(compiled, x), run_training_step(network, x))) == [True] * 4
            )


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript():
    network, x = bi.convert(build_network(), math="split"), randn(3, 72, dtype=torch.float32)
    assert have_equal_bits(torch.jit.script(network)(x), network(x))


def test_a_cpu_model_outside_the_reference_mode_names_the_cause():
    program = "import torch, gemm_bi.torch as bi; bi.convert(torch.nn.Linear(2, 2))(torch.ones(2))"
    assert (
        "x is on cpu, but must be on a CUDA device"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_main_grad_is_independent_of_the_micro_batches(uses_autocast):
    layer = nn.Linear(16, 8, dtype=torch.float32 if uses_autocast else torch.bfloat16).to(DEVICE)
    x, dy, results = randn(16384, 16), randn(16384, 8), []
    for micro_batch_count in (1, 4):
        replica = bi.convert(copy.deepcopy(layer), main_grad=True)
        for inputs, gradient in zip(x.chunk(micro_batch_count), dy.chunk(micro_batch_count), strict=True):
            with torch.autocast(DEVICE, torch.bfloat16, uses_autocast):
                y = replica(inputs)
            y.backward(gradient)
        assert replica.weight.grad is None and replica.bias.grad is None
        results.append([replica.weight.main_grad, replica.bias.main_grad])
    assert all(map(have_equal_bits, *results))
    torch.testing.assert_close(results[0], [dy.float().T @ x.float(), dy.float().sum(0)], rtol=1e-3, atol=1e-2)


@requires_gpu
def test_a_llama_mlp_gives_a_token_the_same_bits_in_every_batch():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    with torch.device("cuda"), torch.no_grad():
        block = bi.convert(llama.LlamaMLP(llama.LlamaConfig(hidden_size=4096, intermediate_size=14336)).bfloat16())
        x = randn(2048, 4096)
        expected = block(x).view(torch.int16)
        assert not torch.stack(
            [(block(x[:rows]).view(torch.int16) != expected[:rows]).any() for rows in range(1, 2049)]
        ).any()
