"""The gated layer and the MLPs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, build_offsets, have_equal_bits, list_kernel_names, list_layout_variants, randn, requires_gpu
from torch.utils.flop_counter import FlopCounterMode

import gemm_bi.torch as bi

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]


def compose(x, gate, up, activation="silu", **options):
    """The definition: two GEMMs in the accumulator's type, their product, and one rounding."""
    options["out_dtype"] = torch.float64 if x.dtype == torch.float64 else torch.float32
    return (bi.linear(x, gate, activation=activation, **options) * bi.linear(x, up, **options)).to(x.dtype)


def run_stock(x, gate, up):
    return F.silu(x @ gate.T) * (x @ up.T)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "k", "segment"), [(24, 136, 32768), (21, 301, 128)])
def test_separate_and_stacked_weights_give_the_bits_of_the_definition(activation, dtype, n, k, segment):
    x, gate, up = randn(2, 5, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n, k, dtype=dtype)
    options = {"activation": activation, "segment": segment}
    expected = compose(x, gate, up, **options)
    assert have_equal_bits(bi.gated_linear(x, gate, up, **options), expected)
    assert have_equal_bits(bi.gated_linear(x, torch.cat([gate, up]), **options), expected)
    assert have_equal_bits(bi.gated_linear(x[1, 3], gate, up, **options), expected[1, 3])
    assert have_equal_bits(bi.gated_linear(x.requires_grad_(), gate, up, **options), expected)


def test_layouts_change_no_bit():
    operands = [randn(9, 64), randn(16, 64), randn(16, 64)]
    expected = compose(*operands)
    for index, operand in enumerate(operands):
        for variant in list_layout_variants(operand):
            assert have_equal_bits(bi.gated_linear(*operands[:index], variant, *operands[index + 1 :]), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (3, 0, 16), (3, 8, 0)])
def test_empty_extents_have_results_and_gradients(m, n, k):
    x, stacked = randn(m, k, grad=True), randn(2 * n, k, grad=True)
    y = bi.gated_linear(x, stacked)
    assert have_equal_bits(y, y.new_zeros(m, n))
    y.sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x)) and torch.equal(stacked.grad, torch.zeros_like(stacked))


def test_each_expert_has_the_bits_of_a_dense_layer():
    x, stacked, ends = randn(40, 72, grad=True), randn(3, 32, 72, grad=True), (7, 7, 33)
    y, gradient = bi.gated_linear(x, stacked, offs=build_offsets(*ends)), randn(40, 16)
    assert have_equal_bits(y, bi.gated_linear(x, *stacked.chunk(2, 1), offs=build_offsets(*ends)))
    parts = [
        bi.gated_linear(x[begin:end], weight) for begin, end, weight in zip((0, *ends), ends, stacked, strict=False)
    ]
    expected = torch.cat([*parts, y.new_zeros(7, 16)])
    assert have_equal_bits(y, expected)
    gradients = [torch.autograd.grad(result, (x, stacked), gradient) for result in (y, expected)]
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("weight_shapes", [[(3, 4), (3, 4)], [(6, 4)], [(2, 6, 4)]])
def test_derivatives_match_finite_differences(activation, weight_shapes):
    inputs = [randn(*shape, dtype=torch.float64, grad=True) for shape in [(3, 4), *weight_shapes]]
    offs = build_offsets(1, 3) if len(weight_shapes[0]) == 3 else None

    def run(*tensors):
        return bi.gated_linear(*tensors, offs=offs, activation=activation)

    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("frozen_index", range(3))
def test_a_frozen_input_gets_no_gradient(frozen_index):
    inputs = [randn(5, 8, dtype=torch.float64, grad=index != frozen_index) for index in range(3)]
    trainable = [each for each in inputs if each.requires_grad]
    actual, expected = (torch.autograd.grad(run(*inputs).sum(), trainable) for run in (bi.gated_linear, run_stock))
    torch.testing.assert_close(actual, expected)


def test_a_rows_gradient_does_not_depend_on_the_batch():
    x, gate, up, gradient = randn(70, 64, grad=True), randn(48, 64), randn(48, 64), randn(70, 48)
    whole, part = (torch.autograd.grad(bi.gated_linear(x[:m], gate, up), x, gradient[:m])[0] for m in (70, 3))
    assert have_equal_bits(whole[:3], part[:3])


def test_function_transforms():
    x, gate, up = (randn(3, 5, 8, dtype=torch.float64) for _ in range(3))
    for in_dims in [(1, None, None), (0, 0, 0), (None, None, 0)]:
        inputs = [each[0] if dim is None else each for each, dim in zip((x, gate, up), in_dims, strict=True)]
        torch.testing.assert_close(*(torch.vmap(run, in_dims)(*inputs) for run in (bi.gated_linear, run_stock)))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        jacobians = (transform(run, (0, 2))(x[0], gate[0], up[0]) for run in (bi.gated_linear, run_stock))
        torch.testing.assert_close(*jacobians)


def test_autocast_nested_inputs_and_flop_counts():
    x, gate, up = (randn(8, 16, dtype=torch.float32) for _ in range(3))
    with torch.autocast(DEVICE, torch.bfloat16), FlopCounterMode(display=False) as counter:
        y = bi.gated_linear(x, gate, up)
    assert have_equal_bits(y, compose(x.bfloat16(), gate.bfloat16(), up.bfloat16()))
    assert counter.get_total_flops() == 2 * 8 * 16 * 16
    nested = torch.nested.as_nested_tensor([x[:3], x[3:]], layout=torch.jagged)
    assert have_equal_bits(bi.gated_linear(nested, gate, up).values(), compose(x, gate, up))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_compiles_without_a_graph_break(needs_gradient):
    x, stacked = randn(6, 16, dtype=torch.float32, grad=needs_gradient), randn(16, 16, dtype=torch.float32)
    compiled = torch.compile(bi.gated_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    results = [run(x, stacked) for run in (compiled, bi.gated_linear)]
    assert have_equal_bits(*results)
    if needs_gradient:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_each_epilogue_has_its_own_fingerprint():
    names = [None, "gate", "activation_gradient", "gate_gradient"]
    assert len({bi.fingerprint(torch.bfloat16, mlp_epilogue=name, device=DEVICE) for name in names}) == len(names)


MLPS = {
    "biased": (bi.mlp, [(5, 4), (3, 5), (5,), (3,)]),
    "separate": (bi.gated_mlp, [(5, 4), (5, 4), (3, 5)]),
    "stacked": (lambda x, stacked, down, **options: bi.gated_mlp(x, stacked, None, down, **options), [(10, 4), (3, 5)]),
    "experts": (
        lambda x, stacked, down, **options: bi.gated_mlp(x, stacked, None, down, offs=build_offsets(1, 3), **options),
        [(2, 10, 4), (2, 3, 5)],
    ),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", MLPS)
def test_an_mlps_derivatives_match_finite_differences(name, activation):
    function, shapes = MLPS[name]
    inputs = [randn(*shape, dtype=torch.float64, grad=True) for shape in [(4, 4), *shapes]]
    run = partial(function, activation=activation)
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("is_gated", [False, True])
def test_an_mlp_has_its_layers_bits_and_a_batch_invariant_gradient_from_the_epilogue(is_gated):
    x, up, down, gradient = randn(2, 35, 64, grad=True), randn(96, 64), randn(40, 96 >> is_gated), randn(2, 35, 40)
    run = partial(bi.gated_mlp, gate_weight=up, up_weight=None) if is_gated else partial(bi.mlp, up_weight=up)
    hidden = bi.gated_linear(x, up) if is_gated else bi.linear(x, up, activation="gelu")
    y, expected = run(x, down_weight=down), bi.linear(hidden, down)
    assert have_equal_bits(y, expected) and have_equal_bits(run(x.detach(), down_weight=down), expected)
    with FlopCounterMode(display=False) as counter:
        (dx,) = torch.autograd.grad(y, x, gradient)
    assert torch.ops.gemm_bi.gradient_gemm in counter.get_flop_counts()["Global"]
    (unfused,) = torch.autograd.grad(expected, x, gradient)
    assert (dx - unfused).float().norm() < 0.01 * unfused.float().norm()
    (part,) = torch.autograd.grad(run(x[1, 3], down_weight=down), x, gradient[1, 3])
    assert have_equal_bits(part[1, 3], dx[1, 3])


@pytest.mark.parametrize("name", ["biased", "separate"])
def test_a_compiled_mlp_under_autocast_has_the_eager_bits(name):
    function, shapes = MLPS[name]
    inputs = [randn(*shape, dtype=torch.float32, grad=True) for shape in [(4, 4), *shapes]]
    results = []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = run(*inputs)
        results.append([y, *torch.autograd.grad(y.sum(), inputs)])
    assert all(map(have_equal_bits, *results))


def test_invalid_arguments_name_their_cause():
    x, weight = randn(4, 16), randn(6, 16)
    for arguments, options, cause in [
        ((x, weight[:5]), {}, "5 outputs, but must have an even number"),
        ((x, weight, weight[:5]), {}, r"the up weight has shape \[5, 16\]"),
        ((x, weight[:, :8]), {}, "the weight has 8 inputs"),
        ((x, weight[None]), {}, "2 dimensions, or 3 with offs"),
        ((x, weight[None]), {"offs": build_offsets(1, 4)}, "one end for each group"),
        ((x, weight, weight.half()), {}, "the up matrix holds f16"),
        ((x, weight), {"activation": "swish"}, "must be one of"),
        ((x.float(), weight.float()), {"math": "min_plus", "activation": None}, "an MLP epilogue with a semiring"),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=cause):
            bi.gated_linear(*arguments, **options)


@requires_gpu
def test_hopper_runs_one_kernel_that_a_graph_replays():
    x, gate, up = randn(5, 256), randn(512, 256), randn(512, 256)
    names = list_kernel_names(lambda: bi.gated_linear(x, gate, up))
    assert any("GatedConsumer" in name for name in names) == (torch.cuda.get_device_capability() == (9, 0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = bi.gated_linear(x, gate, up)
    x.copy_(randn(5, 256))
    graph.replay()
    assert have_equal_bits(y, compose(x, gate, up))
