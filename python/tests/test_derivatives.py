"""The functions under forward-mode AD and torch.func, and on tensor subclasses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, build_offsets, have_equal_bits, randn
from torch import func
from torch.autograd import forward_ad

import gemm_bi.torch as bi

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "silu": F.silu}
# Each is our function, the stock one, and the operands' shapes.
CASES = {
    "linear": (bi.linear, F.linear, [(2, 3, 4), (5, 4), (5,)]),
    "operator": (lambda *inputs: torch.ops.gemm_bi.linear(*inputs, "default", 128), F.linear, [(4,), (5, 4), (5,)]),
    "mm": (bi.mm, torch.mm, [(3, 4), (4, 5)]),
    "bmm": (bi.bmm, torch.bmm, [(2, 3, 4), (2, 4, 5)]),
    "grouped_rows": (
        lambda a, b: bi.grouped_mm(a, b, build_offsets(1, 3)),
        lambda a, b: torch.cat([a[:1] @ b[0], a[1:] @ b[1]]),
        [(3, 4), (2, 4, 5)],
    ),
    "grouped_k": (
        lambda a, b: bi.grouped_mm(a, b, build_offsets(1, 4)),
        lambda a, b: torch.stack([a[:, :1] @ b[:1], a[:, 1:] @ b[1:]]),
        [(3, 4), (4, 5)],
    ),
    **{
        name: (
            partial(bi.linear, activation=name),
            lambda *inputs, stock=stock: stock(F.linear(*inputs)),
            [(3, 4), (5, 4), (5,)],
        )
        for name, stock in ACTIVATIONS.items()
    },
}


def run_forward_ad(function, inputs):
    with torch.device(DEVICE), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*(forward_ad.make_dual(each, each.cos()) for each in inputs))).tangent


def run_batched_gradients(function, inputs):
    y = function(*(each.requires_grad_() for each in inputs))
    return torch.autograd.grad(y, inputs, torch.stack([y, y.sin()]), is_grads_batched=True)


def run_with_zero_tensor_gradient(function, inputs):
    y = function(*(each.requires_grad_() for each in inputs))
    (dx,) = torch.autograd.grad(y.abs().sum(), inputs[0], create_graph=True)
    return torch.autograd.grad(dx.square().sum(), inputs, materialize_grads=True)


def run_vmap_over_each_input(function, inputs):
    stacked = [torch.stack([each, each.cos(), each.sin()], -1) for each in inputs]
    results = [func.vmap(function, -1)(*stacked)]
    for index in range(len(inputs)):
        in_dims = tuple(-1 if other == index else None for other in range(len(inputs)))
        results.append(func.vmap(function, in_dims)(*inputs[:index], stacked[index], *inputs[index + 1 :]))
    return results


def build_loss(function):
    return lambda *inputs: function(*inputs).square().sum()


def list_indices(inputs):
    return tuple(range(len(inputs)))


TRANSFORMS = {
    "jvp": lambda function, inputs: func.jvp(function, inputs, tuple(each.cos() for each in inputs)),
    "jacfwd": lambda function, inputs: [func.jacfwd(function, index)(*inputs) for index in list_indices(inputs)],
    "jacrev": lambda function, inputs: func.jacrev(function, list_indices(inputs))(*inputs),
    "grad": lambda function, inputs: func.grad(build_loss(function), list_indices(inputs))(*inputs),
    "hessian": lambda function, inputs: func.hessian(build_loss(function), list_indices(inputs))(*inputs),
    "jacfwd_twice": lambda function, inputs: func.jacfwd(func.jacfwd(function, (0, 1)), (0, 1))(*inputs),
    "per_sample_gradients": lambda function, inputs: run_vmap_over_each_input(
        func.grad(build_loss(function), 1), inputs
    ),
    "gradient_of_vmap": lambda function, inputs: func.grad(
        lambda *inputs: sum(y.square().sum() for y in run_vmap_over_each_input(function, inputs)), list_indices(inputs)
    )(*inputs),
    "vmap": run_vmap_over_each_input,
    "forward_ad": run_forward_ad,
    "batched_gradients": run_batched_gradients,
    "zero_tensor": run_with_zero_tensor_gradient,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("case", CASES)
def test_transform_matches_stock(case, transform):
    invariant, stock, shapes = CASES[case]
    inputs = tuple(randn(*shape, dtype=torch.float64) for shape in shapes)
    torch.testing.assert_close(TRANSFORMS[transform](invariant, inputs), TRANSFORMS[transform](stock, inputs))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_of_a_stock_operator_is_unchanged_under_enable(transform):
    inputs = tuple(randn(*shape, dtype=torch.float64) for shape in CASES["linear"][2])
    expected = TRANSFORMS[transform](F.linear, inputs)
    with bi.enabled(strict=True):
        torch.testing.assert_close(TRANSFORMS[transform](F.linear, inputs), expected)


def test_vmap_matches_a_separate_call_per_sample():
    x, w, bias = randn(3, 2, 64), randn(3, 8, 64), randn(3, 8)
    assert have_equal_bits(func.vmap(bi.linear)(x, w, bias), torch.stack(list(map(bi.linear, x, w, bias))))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_input_has_the_bits_of_its_components(layout):
    components, w, bias = [randn(3, 16), randn(5, 16)], randn(8, 16, grad=True), randn(8)
    x = torch.nested.nested_tensor(components, layout=layout)
    results = [bi.linear(x, w, bias)]
    with bi.enabled():
        results.append(F.linear(x, w, bias))
    for y in results:
        for actual, component in zip(y.unbind(), components, strict=True):
            assert have_equal_bits(actual, bi.linear(component, w, bias))
    assert layout != torch.jagged or results[0].shape[1] == x.shape[1]
    (actual,) = torch.autograd.grad(results[0].values().sum(), w)
    torch.testing.assert_close(actual, torch.cat(components).sum(0).expand(8, -1), rtol=2e-2, atol=2e-2)
