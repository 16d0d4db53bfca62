"""`enable`: the stock operators' bits, their fallbacks, graphs and compilation."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    HAS_GPU,
    build_offsets,
    have_equal_bits,
    list_kernel_names,
    list_layout_variants,
    randn,
    requires_gpu,
)
from torch import nn

import gemm_bi.torch as bi

REDUCTIONS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1, dtype=torch.float32),
    "var": lambda x: x.var(-1),
    "std_mean": lambda x: torch.stack(torch.std_mean(x, -1), -1),
    "norm": lambda x: x.norm(dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
}


@pytest.mark.parametrize(
    ("dtype", "math"), [(torch.bfloat16, "default"), (torch.float32, "split"), (torch.float32, "tf32")]
)
def test_every_route_to_a_gemm_gives_a_row_the_same_bits(dtype, math):
    x, w, bias = randn(4, 6, 296, dtype=dtype), randn(40, 296, dtype=dtype), randn(40, dtype=dtype)
    plain, biased = (bi.linear(x, w, each, math=math, segment=128) for each in (None, bias))
    bi.enable(math=math, segment=128, strict=True)
    selections = [..., 1, (1, 2), (slice(None), slice(-1, None)), (slice(1), slice(-1, None)), (None, slice(2))]
    for variant, selection in itertools.product([x, *list_layout_variants(x)], selections):
        for context in (torch.enable_grad(), torch.inference_mode()):
            with context:
                rows = variant[selection]
                assert have_equal_bits(F.linear(rows, w, bias), biased[selection])
                assert have_equal_bits(F.linear(rows, w), plain[selection])
                assert have_equal_bits(torch.einsum("...k,nk->...n", rows, w), plain[selection])
                assert have_equal_bits(rows @ w[3], plain[selection][..., 3])
    for weights in (w.T.expand(3, -1, -1), w.repeat(3, 1, 1).mT):
        for rows in (x[0], x[0].clone().requires_grad_()):
            assert have_equal_bits((rows @ weights)[2], plain[0]) and have_equal_bits(
                (rows[1] @ weights)[2], plain[0, 1]
            )
    assert have_equal_bits(
        torch.addbmm(bias, x[0].view(6, 2, -1).transpose(0, 1), w.T.unflatten(0, (2, -1))), biased[0]
    )
    assert have_equal_bits(torch._grouped_mm(x[0], w.repeat(2, 1, 1).mT, build_offsets(2, 6)), plain[0])
    c = randn(6, 40, dtype=dtype)
    assert have_equal_bits(torch.addmm(c[:1], x[0, :1], w.T), torch.baddbmm(c, x, w.T.expand(4, -1, -1))[0, :1])


def test_out_in_place_and_out_dtype_overloads():
    a, b, c = randn(8, 8), randn(8, 8), randn(8, 8)
    bi.enable(strict=True)
    expected = torch.addmm(c, a, b, beta=0.5, alpha=2)
    for out in (*list_layout_variants(c)[:4], c.new_empty(0)):
        assert torch.addmm(c, a, b, beta=0.5, alpha=2, out=out) is out and have_equal_bits(out, expected)
    assert have_equal_bits(c.clone().addmm_(a, b, beta=0.5, alpha=2), expected)
    alias = a.clone()
    assert have_equal_bits(torch.mm(alias, b, out=alias), a @ b)
    assert have_equal_bits(torch.addmm(c * torch.nan, a, b, beta=0), a @ b)
    wide = bi.mm(a, b, out_dtype=torch.float32)
    assert have_equal_bits(torch.mm(a, b, torch.float32), wide)
    assert have_equal_bits(torch.bmm(a[None], b[None], torch.float32, out=wide.new_empty(1, 8, 8))[0], wide)
    assert have_equal_bits(torch.addmm(c, a, b, torch.float32), wide + c)
    assert have_equal_bits(torch.baddbmm(c.float(), a[None], b[None], torch.float32)[0], wide + c)
    assert have_equal_bits(torch._addmm_activation(c[0], a, b), bi.linear(a, b.T, c[0], activation="relu"))


def test_quantized_operators():
    a, b = randn(32, 256).to(torch.float8_e4m3fn), randn(256, 256).to(torch.float8_e4m3fn).T
    integers = [torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in ((3, 40), (40, 5))]
    bi.enable(strict=True)
    assert torch.equal(torch._int_mm(*integers).double(), integers[0].double() @ integers[1].double())
    scaling = F.ScalingType
    for shapes, recipes in [
        ([(), ()], [scaling.TensorWise] * 2),
        ([(32, 1), (1, 256)], [scaling.RowWise] * 2),
        ([(32, 2), (2, 2)], [scaling.BlockWise1x128, scaling.BlockWise128x128]),
    ]:
        scale_a, scale_b = (randn(*shape, dtype=torch.float32) for shape in shapes)
        is_blockwise = recipes[0] == scaling.BlockWise1x128
        expected = bi.scaled_mm(a, b, scale_a, scale_b, block_scaled=is_blockwise, out_dtype=torch.bfloat16)
        assert have_equal_bits(torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16), expected)
        scale_b = F.pad(scale_b, (0, 0, 0, 2)) if is_blockwise else scale_b
        assert have_equal_bits(F.scaled_mm(a, b, scale_a, recipes[0], scale_b, recipes[1]), expected)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("length", [8, 451, 4096, 50257])
def test_a_reduction_gives_a_row_the_same_bits_in_any_batch_and_layout(name, length):
    x, reduce = randn(6, length, dtype=torch.float32), REDUCTIONS[name]
    stock_result = reduce(x.double()).float()
    with bi.enabled(strict=True):
        expected = reduce(x)
        for variant, rows in itertools.product(list_layout_variants(x), (slice(None), slice(3, 4), 5)):
            assert have_equal_bits(reduce(variant[rows]), expected[rows])
        if HAS_GPU:
            with bi.reference_mode("sm_80"):
                assert have_equal_bits(reduce(x.cpu()), expected)
    torch.testing.assert_close(expected, stock_result, rtol=1e-5, atol=1e-4 if name == "sum" else 1e-6)


def test_reductions_over_other_dimensions_match_the_last():
    x = randn(5, 8, 3, 40, dtype=torch.float32)
    bi.enable(strict=True)
    for dims in ([0], [1], [1, 2], [0, 2], [0, 3]):
        rows = x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims)).contiguous()
        for reduce in (torch.sum, torch.var, torch.logsumexp):
            assert have_equal_bits(reduce(x, dims), reduce(rows, -1))
    assert have_equal_bits(x.softmax(1), x.transpose(1, 3).softmax(-1).transpose(1, 3))


def test_an_unsupported_operator_warns_once_or_raises():
    z, signal = randn(4, 4, dtype=torch.complex64), randn(1, 1, 9, dtype=torch.float32)
    calls = {"mm": lambda: z @ z, "convolution": lambda: F.conv1d(signal, signal), "cumsum": lambda: signal.cumsum(-1)}
    for name, call in calls.items():
        expected = call()
        with bi.enabled():
            with pytest.warns(bi.NotInvariantWarning, match=f"aten::{name} "):
                assert torch.equal(call(), expected)
            call()
        with bi.enabled(strict=True), pytest.raises(bi.NotInvariantError, match=f"aten::{name} "):
            call()
    with bi.enabled(strict=True):
        assert (signal > -9).cumsum(-1).sum() == 45


def test_invalid_calls_raise_the_stock_errors():
    a = randn(3, 8)
    for call in (
        lambda: a @ a,
        lambda: a.mm(a.T.float()),
        lambda: a.sum(2),
        lambda: a.mm(a[0]),
        lambda: a[:1, :3].addmm_(a, a.T),
    ):
        with pytest.raises((RuntimeError, IndexError)) as stock:
            call()
        with bi.enabled(), pytest.raises(stock.type) as actual:
            call()
        assert str(actual.value) == str(stock.value)


def test_modes_nest_and_restore_the_previous_state():
    def get_state():
        backends = torch.backends
        flags = [backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled(), backends.opt_einsum.enabled]
        return (a @ a).tolist(), flags, backends.cuda.matmul.allow_fp16_reduced_precision_reduction, bi.is_enabled()

    a = randn(16, 16, dtype=torch.float32)
    stock_state, in_thread = get_state(), []
    with bi.enabled(math="tf32"):
        with pytest.raises(ValueError, match="math is"):
            bi.enable(math="fast")
        with pytest.raises(KeyError), bi.enabled(math="split"):
            assert torch.equal(a @ a, bi.mm(a, a, math="split"))
            raise KeyError
        thread = threading.Thread(target=lambda: in_thread.append(a @ a))
        thread.start()
        thread.join()
        assert torch.equal(in_thread[0], bi.mm(a, a, math="tf32"))
        assert torch.equal(a.bfloat16() @ a.bfloat16(), bi.mm(a.bfloat16(), a.bfloat16()))
    assert get_state() == stock_state


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(96), nn.Linear(96, 520), nn.Linear(520, 136)

    def forward(self, x):
        hidden = self.up(self.norm(x)[:, -1:]).relu()
        hidden = hidden * hidden.square().mean(-1, keepdim=True)
        return self.down(hidden).log_softmax(-1)


@pytest.mark.parametrize("options", [{}, {"coordinate_descent_tuning": True}])
def test_compiled_code_has_the_eager_bits(options):
    torch.compiler.reset()
    block, x = Block().to(DEVICE, torch.bfloat16), randn(9, 2, 96)
    compiled = torch.compile(block, fullgraph=True, options=options)
    # What was compiled before `enable` must not be reused.
    compiled(x)
    bi.enable(strict=True)
    expected = block(x)
    assert have_equal_bits(compiled(x), expected)
    with torch.inference_mode():
        for row_count in (1, 4):
            assert have_equal_bits(compiled(x[:row_count]), expected[:row_count])
    gradients = [torch.autograd.grad(model(x).sum(), block.up.weight) for model in (compiled, block)]
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.05)


@requires_gpu
def test_a_graph_replays_with_the_eager_bits():
    block, x, graph = Block().to(DEVICE, torch.bfloat16), randn(9, 2, 96), torch.cuda.CUDAGraph()
    logits, indices = randn(3, 50257), torch.tensor([0, 0, 1], device=DEVICE)

    def run():
        return block(x), logits.softmax(-1), logits.index_add(0, indices, logits)

    bi.enable(strict=True)
    with torch.no_grad():
        with torch.cuda.graph(graph):
            results = run()
        x.normal_()
        logits.normal_()
        graph.replay()
        assert all(map(have_equal_bits, results, run()))


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stock_attention_is_pinned_to_an_invariant_backend(dtype):
    query, key, value = (randn(9, head_count, 700, 64, dtype=dtype, grad=True) for head_count in (8, 2, 2))
    bi.enable(strict=True)

    def attend(*operands, **options):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True, **options)

    expected = attend(query, key, value, is_causal=True)
    assert have_equal_bits(
        attend(query[3:4, :, 500:501], key[3:4, :, :501], value[3:4, :, :501]), expected[3:4, :, 500:501]
    )
    assert any("fmha" in name for name in list_kernel_names(lambda: attend(query, key, value)))
    gradients = [torch.autograd.grad(expected, (query, key, value), query, retain_graph=True) for _ in range(2)]
    assert all(map(have_equal_bits, *gradients))


def test_a_stock_encoder_is_invariant():
    encoder = nn.TransformerEncoderLayer(64, 2, 136, batch_first=True).to(DEVICE).eval()
    bi.enable(strict=True)
    assert bi.check_invariance(encoder, randn(3, 5, 64, dtype=torch.float32))


class BatchDependentScale(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 0) if len(x) > 8 else x + x


class SplitSum(nn.Module):
    def forward(self, x):
        return torch.ops.gemm_bi.gemm(
            x, x.new_ones(x.shape[1], 3), None, None, "tf32" if len(x) > 2 else "strict", 128, False, None, None
        )


def test_check_invariance_names_the_module_and_operator():
    x = randn(4, 16, dtype=torch.float32)
    bi.enable()
    report = bi.check_invariance(nn.Sequential(nn.Linear(16, 8), nn.Sequential(SplitSum()), nn.Tanh()).to(DEVICE), (x,))
    assert (report.batch_size, report.module, report.operator) == (3, "1.0 (SplitSum)", "gemm_bi.gemm.default")
    assert not report and "row 0 differs in a batch of 3" in str(report)
    report = bi.check_invariance(nn.Sequential(nn.Tanh(), BatchDependentScale()), {"input": x}, batch_sizes=(2, 10))
    assert (report.batch_size, report.module) == (10, "1 (BatchDependentScale)")
    with pytest.raises(ValueError, match=r"first dimensions \[2, 4\]"):
        bi.check_invariance(nn.Bilinear(16, 16, 1), (x, x[:2]))
