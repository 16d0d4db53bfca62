"""The GEMM functions and custom operators."""

from pathlib import Path

import pytest
import torch
from support import DEVICE, HAS_GPU, build_offsets, have_equal_bits, list_layout_variants, randn, requires_gpu
from torch.utils.flop_counter import FlopCounterMode

import gemm_bi.torch as bi

MODES = [
    (torch.bfloat16, "default"),
    (torch.float16, "default"),
    (torch.bfloat16, "strict"),
    (torch.float32, "default"),
    (torch.float32, "tf32"),
    (torch.float32, "split"),
    (torch.float64, "default"),
]


def list_samples(dtype):
    def grad(*shape):
        return randn(*shape, dtype=dtype, grad=True)

    return [
        ("linear", (grad(2, 3, 8), grad(5, 8), grad(5))),
        ("linear", (grad(8), grad(5, 8), None)),
        ("mm", (grad(3, 8), grad(8, 5))),
        ("bmm", (grad(2, 3, 8), grad(2, 8, 5))),
        ("grouped_mm", (grad(7, 8), grad(3, 8, 5), build_offsets(2, 2, 6))),
        ("grouped_mm", (grad(4, 7), grad(7, 5), build_offsets(2, 2, 6))),
    ]


def test_the_digest_is_that_of_rust_and_c():
    if HAS_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the digest is sm_90's")

    def matrix(rows, seed):
        hashes = (torch.arange(rows * 1024) + seed) * 2654435761 & 0xFFFFFFFF
        return (0x3C00 + (hashes >> 23) | hashes >> 7 & 0x8000).short().view(torch.bfloat16).view(rows, 1024).to(DEVICE)

    digest = 0xCBF29CE484222325
    for byte in bi.linear(matrix(33, 0), matrix(512, 1 << 24))[0].view(torch.uint8).tolist():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    assert f"{digest:016x}" == (Path(__file__).parents[2] / "tests/golden/layer.txt").read_text().strip()


@pytest.mark.parametrize(("dtype", "math"), MODES)
def test_a_row_is_the_same_through_every_call_and_batch(dtype, math):
    k, n = (2048, 264) if HAS_GPU else (136, 24)
    x, w = randn(1024, k, dtype=dtype), randn(n, k, dtype=dtype)
    whole = bi.linear(x, w, math=math)
    torch.testing.assert_close(whole.double(), x.double() @ w.double().T, rtol=1e-2, atol=0.1)
    for rows in (1, 2, 17, 33, 128, 257):
        assert have_equal_bits(bi.linear(x[-rows:], w, math=math), whole[-rows:])
    assert have_equal_bits(bi.mm(x, w.T.contiguous(), math=math), whole)
    assert have_equal_bits(bi.bmm(x.view(4, 256, k), w.T.expand(4, -1, -1), math=math).flatten(0, 1), whole)
    assert have_equal_bits(bi.grouped_mm(x, w.T.repeat(4, 1, 1), build_offsets(162, 162, 1000, 1024), math=math), whole)


def test_values_and_gradients_in_f64():
    a, b, offs = randn(7, 8, dtype=torch.float64), randn(3, 8, 5, dtype=torch.float64), build_offsets(2, 2, 6)
    torch.testing.assert_close(bi.grouped_mm(a, b, offs), torch.cat([a[:2] @ b[0], a[2:6] @ b[2], 0 * b[0, :1]]))
    torch.testing.assert_close(
        bi.grouped_mm(a.T, a, offs), torch.stack([operands.T @ operands for operands in (a[:2], a[:0], a[2:6])])
    )
    torch.testing.assert_close(bi.linear(a, b[0].T, b[1, 0]), a @ b[0] + b[1, 0])
    for name, inputs in list_samples(torch.float64):
        assert torch.autograd.gradcheck(getattr(bi, name), inputs)
        assert torch.autograd.gradgradcheck(getattr(bi, name), inputs, fast_mode=True)


@pytest.mark.parametrize("index", range(6))
def test_opcheck(index):
    name, inputs = list_samples(torch.bfloat16)[index]
    results = torch.library.opcheck(getattr(torch.ops.gemm_bi, name), (*inputs, "default", 32768))
    assert set(results.values()) == {"SUCCESS"}


def test_any_strides_give_the_same_bits():
    x, w, bias = randn(6, 10, 104), randn(40, 104), randn(40)
    expected = bi.linear(x, w, bias)

    for operands in zip(list_layout_variants(x), list_layout_variants(w), list_layout_variants(bias), strict=True):
        assert have_equal_bits(bi.linear(*operands), expected)
        assert have_equal_bits(bi.mm(operands[0][0], operands[1].T), bi.linear(x[0], w))
    assert have_equal_bits(bi.linear(x[0, 0].expand(9, -1), w, bias), expected[0, 0].expand(9, -1))


def test_tiny_empty_and_huge_shapes():
    bias = randn(5)
    assert have_equal_bits(bi.linear(randn(3, 0), randn(5, 0), bias), bias.expand(3, -1))
    assert bi.linear(randn(2, 0, 8), randn(5, 8)).shape == (2, 0, 5)
    assert bi.bmm(randn(0, 3, 8), randn(0, 8, 5)).shape == (0, 3, 5)
    a, b = randn(66000, 16, 1), randn(66000, 1, 8)
    assert torch.equal(bi.bmm(a, b), a * b)


@requires_gpu
def test_offsets_past_32_bits():
    x, w = torch.empty(2**31 + 104, dtype=torch.bfloat16, device="cuda").as_strided((3, 104), (2**30, 1)), randn(1, 104)
    assert have_equal_bits(bi.linear(x.normal_(), w), bi.linear(x.contiguous(), w))


def test_rows_past_the_last_group_are_zero_in_reused_memory():
    a, b, offs = randn(50, 64), randn(2, 64, 23), build_offsets(5, 21)
    poisoned = [bi.grouped_mm(a, b, offs).fill_(torch.nan) for _ in range(8)]
    del poisoned
    d = bi.grouped_mm(a, b, offs)
    assert have_equal_bits(d[5:21], bi.mm(a[5:21], b[1])) and not d[21:].any()


def test_offsets_that_make_no_sense_stay_inside():
    a, b = randn(50, 64), randn(4, 64, 24)
    assert have_equal_bits(
        bi.grouped_mm(a, b, build_offsets(-3, 20, 10, 99)), bi.grouped_mm(a, b, build_offsets(0, 20, 20, 50))
    )


def test_bad_input_is_named():
    x, w = randn(3, 8), randn(5, 8)
    for call, error, cause in [
        (lambda: bi.linear(x, w, activation="swish"), ValueError, "activation is"),
        (lambda: bi.linear(x, w, out_dtype=torch.float16), ValueError, "f16 output with bf16 inputs"),
        (lambda: bi.semiring_mm(x, w.T, "plus_times"), ValueError, "semiring is"),
        (lambda: bi.semiring_mm(x.clone().requires_grad_(), w.T, "min_plus"), RuntimeError, "no derivative"),
        (lambda: bi.linear(x, w.float()), TypeError, "holds f32, but must hold bf16"),
        (lambda: bi.linear(x.long(), w), TypeError, "torch.int64"),
        (lambda: bi.linear(x, w.T), ValueError, "the weight has 5 inputs"),
        (lambda: bi.linear(x, w, randn(4)), ValueError, "the bias is 1 × 4"),
        (lambda: bi.linear(x, w, math="fast"), ValueError, "math is"),
        (lambda: bi.linear(x, w, segment=100), ValueError, "multiple of 128"),
        (lambda: bi.mm(x, w), ValueError, r"\[3, 8\] and \[5, 8\]"),
        (lambda: bi.grouped_mm(x, w.T[None], build_offsets(1, 2)), ValueError, "one end for each group"),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_modes_and_tracers_see_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w = randn(3, 8), randn(5, 8)
    assert "gemm_bi.gemm" in make_fx(lambda x, w: bi.linear(x, w))(x, w).code
    assert bi.linear(x.to("meta"), w.to("meta")).shape == (3, 5)
    with FlopCounterMode(display=False) as counter:
        bi.linear(x.requires_grad_(), w.requires_grad_()).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 3 * 5 * 8


@requires_gpu
def test_a_graph_replays_on_new_data():
    # The odd K needs workspace.
    x, w, offs = randn(600, 1001), randn(3, 1001, 1000), build_offsets(1, 2, 600)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, z = bi.mm(x, w[0]), bi.grouped_mm(x, w, offs)
    x.normal_()
    offs.copy_(build_offsets(300, 300, 590))
    graph.replay()
    assert have_equal_bits(y, bi.mm(x, w[0])) and have_equal_bits(z, bi.grouped_mm(x, w, offs))


@requires_gpu
def test_work_follows_the_current_stream():
    x, w, side = randn(30, 264), randn(40, 264), torch.cuda.Stream()
    expected, late = bi.linear(x, w), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        assert have_equal_bits(bi.linear(late.copy_(x), w), expected)


def test_f32_output_rounds_to_the_16_bit_output():
    for name, inputs in list_samples(torch.bfloat16):
        wide = getattr(bi, name)(*inputs, out_dtype=torch.float32)
        assert wide.dtype == torch.float32 and have_equal_bits(wide.bfloat16(), getattr(bi, name)(*inputs))
        assert torch.autograd.grad(wide.sum(), inputs[0])[0].dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_scaled_mm_applies_row_and_column_scales(dtype):
    a, b, bias = (randn(9, 200) * 8).to(dtype), (randn(24, 200) * 8).to(dtype).T, randn(24, dtype=torch.float32)
    scale_a, scale_b = randn(9, 1, dtype=torch.float32), randn(1, 24, dtype=torch.float32)
    actual = bi.scaled_mm(a, b, scale_a, scale_b, bias, activation="relu")
    torch.testing.assert_close(actual, (a.float() @ b.float() * scale_a * scale_b + bias).relu(), rtol=1e-2, atol=2)
    assert have_equal_bits(bi.scaled_mm(a[4:5], b, scale_a[4:5], scale_b, bias, activation="relu"), actual[4:5])


def test_scaled_mm_applies_block_scales_and_gives_exact_sums():
    a, b = randn(5, 256).to(torch.float8_e4m3fn), randn(256, 256).to(torch.float8_e4m3fn).T
    scale_a, scale_b = randn(5, 2, dtype=torch.float32), randn(2, 2, dtype=torch.float32)
    expected = (a.float() * scale_a.repeat_interleave(128, 1)) @ (b.float() * scale_b.kron(scale_b.new_ones(128, 128)))
    torch.testing.assert_close(bi.scaled_mm(a, b, scale_a, scale_b, block_scaled=True), expected, rtol=1e-2, atol=0.05)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in ((3, 7, 99), (99, 5)))
    assert torch.equal(bi.scaled_mm(a, b, out_dtype=torch.int32), (a.double() @ b.double()).int())


def test_semiring_mm_broadcasts():
    a, b, c = (randn(*shape, dtype=torch.float32) for shape in ((2, 1, 5, 7), (3, 7, 4), (4,)))
    sums = a[..., None] + b[:, None]
    assert torch.equal(bi.semiring_mm(a, b, "min_plus", c), sums.amin(-2).minimum(c))
    assert torch.equal(bi.semiring_mm(a, b[0], "max_plus"), sums[:, :1].amax(-2))
    assert torch.equal(bi.semiring_mm(a > 1, b > 0, "or_and"), (a > 1).float() @ (b > 0).float() > 0)


def test_fingerprints_are_those_of_the_rust_crate():
    with bi.reference_mode("sm_90"):
        assert bi.fingerprint(torch.bfloat16, device="cpu") == 0x105A000000000100
        assert bi.fingerprint(torch.float32, segment=128, activation="relu", device="cpu") == 0x1000222011000001
    with bi.reference_mode("sm_86"):
        assert bi.fingerprint(torch.bfloat16, device="cpu") == 0x1050000000000100


def test_reference_mode_models_the_named_architecture():
    x, w, results = randn(4, 512).cpu(), randn(16, 512).cpu(), []
    for architecture in ("sm_80", "sm_89", "sm_90"):
        with bi.reference_mode(architecture):
            results.append(bi.linear(x, w, out_dtype=torch.float32))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    for architecture in ("sm_75", "hopper"):
        with pytest.raises(ValueError, match="architecture is"), bi.reference_mode(architecture):
            pass


@requires_gpu
def test_reference_mode_reproduces_the_gpu():
    major, minor = torch.cuda.get_device_capability()
    with pytest.raises(ValueError, match="the weight is on cpu, but x is on cuda:0"):
        bi.linear(randn(3, 8), randn(5, 8).cpu())
    for dtype, math in MODES:
        for name, inputs in list_samples(dtype):
            with bi.reference_mode(f"sm_{major}{minor}"):
                expected = getattr(bi, name)(*(each if each is None else each.cpu() for each in inputs), math=math)
            assert have_equal_bits(getattr(bi, name)(*inputs, math=math), expected)


@requires_gpu
def test_a_gemm_runs_without_workspace_when_memory_is_exhausted():
    x, weight = randn(2048, 4096, dtype=torch.float32), randn(4096, 4096, dtype=torch.float32)
    expected = bi.linear(x, weight, math="split").cpu()
    torch.cuda.empty_cache()
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    # The output fits, and an operand's pieces do not.
    limit = torch.cuda.memory_reserved() + expected.nbytes + (8 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        actual = bi.linear(x, weight, math="split").cpu()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count
    assert have_equal_bits(actual, expected)
