"""PyTorch's own OpInfo samples, with the stock kernels as the reference."""

import pytest
import torch
from support import DEVICE

import gemm_bi.torch as bi

pytest.importorskip("expecttest")

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

NAMES = {
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "matmul", "einsum", "tensordot"),
    *("sum", "mean", "var", "std", "var_mean", "std_mean", "norm", "linalg.vector_norm", "logsumexp"),
    *("softmax", "log_softmax", "native_layer_norm", "nn.functional.layer_norm", "nn.functional.rms_norm"),
    *("nn.functional.linear", "nn.functional.bilinear", "index_add", "scatter_add"),
}
# The nuclear norm is an SVD, and the other has no samples that need a gradient.
OTHER_VARIANTS = ("nuc", "triton_optimized")
OPERATORS = [
    operator for operator in op_db if operator.name in NAMES and operator.variant_test_name not in OTHER_VARIANTS
]
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-10}


def assert_close(actual, expected, dtype):
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        # The error of a sum follows its terms' magnitudes, which cancellation can hide.
        magnitude = expected_leaf.double().nan_to_num(0, 0, 0).abs().amax().item() if expected_leaf.numel() else 0
        tolerance = max(TOLERANCES[dtype], TOLERANCES.get(expected_leaf.dtype, 0))
        torch.testing.assert_close(
            actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance * max(magnitude, 1), equal_nan=True
        )


def run_sample(function, sample, **kwargs):
    return function(sample.input, *sample.args, **sample.kwargs, **kwargs)


def compute_gradients(operator, sample):
    inputs = [
        leaf
        for leaf in tree_leaves((sample.input, sample.args, sample.kwargs))
        if getattr(leaf, "requires_grad", False)
    ]
    loss = sum(leaf.square().sum() for leaf in tree_leaves(run_sample(operator, sample)) if leaf.requires_grad)
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.formatted_name)
def test_samples_match_stock(operator, dtype):
    if not operator.supports_dtype(dtype, DEVICE):
        pytest.skip("the stock operator lacks this type")
    samples = list(operator.sample_inputs(DEVICE, dtype))
    samples += [sample.noncontiguous() for sample in samples]
    results = [run_sample(operator, sample) for sample in samples]
    # Strict mode raises if a sample falls back to a stock kernel that is not exact.
    bi.enable(strict=True)
    for sample, expected in zip(samples, results, strict=True):
        actual = run_sample(operator, sample)
        assert_close(actual, expected, dtype)
        if operator.supports_out and isinstance(actual, torch.Tensor):
            out = tree_map_only(torch.Tensor, lambda tensor: torch.full_like(tensor, 7), actual)
            run_sample(operator, sample, out=out)
            assert_close(out, actual, dtype)
        if operator.inplace_variant and not sample.broadcasts_input:
            assert_close(operator.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs), actual, dtype)


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.formatted_name)
def test_gradients_match_stock(operator):
    samples = list(operator.sample_inputs(DEVICE, torch.float64, requires_grad=True))
    expected = [compute_gradients(operator, sample) for sample in samples]
    bi.enable(strict=True)
    assert_close([compute_gradients(operator, sample) for sample in samples], expected, torch.float64)


@pytest.mark.parametrize(
    "operator", [each for each in OPERATORS if each.error_inputs_func], ids=lambda each: each.formatted_name
)
def test_error_inputs_raise(operator):
    bi.enable()
    for error in operator.error_inputs(DEVICE):
        with pytest.raises(error.error_type, match=error.error_regex):
            run_sample(operator, error.sample_input)
