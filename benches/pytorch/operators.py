"""Times single operators beside stock PyTorch: the host's share of a call, GEMMs, attention and row reductions."""

import contextlib
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import Call, Mode, capture_graph, measure_median_times, print_environment
from torch import Tensor

import gemm_bi.torch as bi
from gemm_bi.transformers._attention import compute_attention
from gemm_bi.transformers._mask import build_unpadded_mask

REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": lambda x, weight: x.sum(-1),
    "mean": lambda x, weight: x.mean(-1),
    "var": lambda x, weight: x.var(-1),
    "norm": lambda x, weight: x.norm(dim=-1),
    "logsumexp": lambda x, weight: x.logsumexp(-1),
    "softmax": lambda x, weight: x.softmax(-1),
    "log_softmax": lambda x, weight: x.log_softmax(-1),
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight),
    "layer_norm": lambda x, weight: F.layer_norm(x, weight.shape, weight, weight),
    "column_sum": lambda x, weight: x.sum(0),
}
ROW_LENGTHS = (128, 451, 768, 2880, 4096, 32000, 50257, 128256)
MODES: tuple[Mode, Mode] = (bi.enabled, contextlib.nullcontext)


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def print_row(name: str, times: list[float]) -> None:
    print(f"{name:<46} {times[0]:>10.1f} {times[1]:>10.1f} {times[1] / times[0]:>6.2f}")


def report_host_times() -> None:
    x, weight, bias = randn(1, 8, 768), randn(3072, 768), randn(3072)
    for name, inputs in [
        ("linear", (x, weight)),
        ("linear with a bias", (x, weight, bias)),
        ("linear that needs a gradient", (x, weight.clone().requires_grad_(), bias)),
    ]:
        calls: list[Call] = [partial(bi.linear, *inputs), partial(F.linear, *inputs)]
        print_row(f"host: bi.{name}", measure_median_times(calls, 100, includes_gpu_time=False))
        times = measure_median_times(calls[1:] * 2, 100, modes=MODES, includes_gpu_time=False)
        print_row(f"host: enabled F.{name}", times)
    for name in ("mean", "softmax", "layer_norm"):
        calls = [partial(REDUCTIONS[name], x, weight[0])] * 2
        print_row(f"host: enabled {name}", measure_median_times(calls, 100, modes=MODES, includes_gpu_time=False))


def report_gemms() -> None:
    experts = randn(16000, 2048), randn(32, 1536, 2048).mT, torch.arange(1, 33, dtype=torch.int32, device="cuda") * 500
    f32_layer = randn(3000, 2880, dtype=torch.float32), randn(5120, 2880, dtype=torch.float32)
    for name, function, inputs in [
        ("mm 3000 × 5120 × 2880", torch.mm, (randn(3000, 2880), randn(2880, 5120))),
        ("bmm 96 of 1024 × 1024 × 128", torch.bmm, (randn(96, 1024, 128), randn(96, 128, 1024))),
        ("grouped_mm 32 of 500 × 1536 × 2048", torch._grouped_mm, experts),
        ("f32 linear, split, 3000 × 5120 × 2880", F.linear, f32_layer),
    ]:
        modes = (partial(bi.enabled, math="split"), contextlib.nullcontext)
        print_row(name, measure_median_times([partial(function, *inputs)] * 2, 20, modes=modes))


def report_weight_gradients() -> None:
    """A small dW over many tokens, whose split-K partials do not fit the workspace at once."""
    for width, token_count, group_count in [
        (256, 2_097_152, 1),
        (256, 2_101_248, 1),
        (64, 33_558_528, 1),
        (256, 4_194_304, 4),
    ]:
        dy, x = randn(token_count, width), randn(token_count, width)
        offsets = torch.arange(1, group_count + 1, dtype=torch.int32, device="cuda") * (token_count // group_count)
        ours = partial(bi.mm, dy.T, x) if group_count == 1 else partial(bi.grouped_mm, dy.T, x, offsets)
        stock = partial(torch.bmm, dy.view(group_count, -1, width).mT, x.view(group_count, -1, width))
        calls = [partial(ours, segment=4096), partial(torch.mm, dy.T, x) if group_count == 1 else stock]
        times = measure_median_times(calls, 5, modes=[contextlib.nullcontext] * 2)
        print_row(f"dW {group_count} of {width} × {width}, {token_count} tokens", times)


def report_attention() -> None:
    """Causal attention with 32 query heads and 8 key heads of size 128, beside stock PyTorch's default backend."""

    def run(attend: Callable[..., Tensor], operands: list[Tensor], has_backward: bool) -> None:
        with torch.set_grad_enabled(has_backward):
            output = attend(*operands)
        if has_backward:
            torch.autograd.grad(output, operands, output)

    for name, batch_size, query_count, key_count, dtype in [
        ("decode", 1, 1, 1024, torch.bfloat16),
        ("decode", 64, 1, 1024, torch.bfloat16),
        ("decode", 1, 1, 8192, torch.bfloat16),
        ("prefill", 4, 2048, 2048, torch.bfloat16),
        ("training", 4, 2048, 2048, torch.bfloat16),
        ("f32 prefill", 4, 512, 512, torch.float32),
    ]:
        shapes = [(32, query_count), (8, key_count), (8, key_count)]
        operands = [randn(batch_size, *shape, 128, dtype=dtype).requires_grad_() for shape in shapes]
        invariant = partial(
            compute_attention, None, attention_mask=build_unpadded_mask(operands[0], key_count, True, None)
        )
        stock = partial(F.scaled_dot_product_attention, is_causal=query_count > 1, enable_gqa=True)
        calls: list[Call] = [
            partial(run, attend, operands, name == "training") for attend in (partial(get_output, invariant), stock)
        ]
        if name == "decode":
            calls = [capture_graph(call, mode) for call, mode in zip(calls, MODES, strict=True)]
        print_row(
            f"attention: {name}, batch {batch_size}, {key_count} keys", measure_median_times(calls, 10, modes=MODES)
        )


def get_output(attend: Callable[..., tuple[Tensor, None]], *operands: Tensor) -> Tensor:
    return attend(*operands)[0]


def measure_reductions(dtype: torch.dtype, row_count: int, length: int) -> list[float]:
    """Stock time over gemm-bi's for each reduction, in CUDA graphs of ten calls."""
    x, weight = randn(row_count, length, dtype=dtype), randn(length, dtype=dtype)

    def repeat(reduce: Callable[[Tensor, Tensor], Tensor]) -> None:
        for _ in range(10):
            reduce(x, weight)

    with bi.enabled():
        invariant = [capture_graph(partial(repeat, reduce)) for reduce in REDUCTIONS.values()]
    stock = [capture_graph(partial(repeat, reduce)) for reduce in REDUCTIONS.values()]
    times = [measure_median_times(pair, 3, round_count=3) for pair in zip(invariant, stock, strict=True)]
    return [stock_time / our_time for our_time, stock_time in times]


def report_reductions() -> None:
    print(f"{'stock / gemm-bi time':<24}", *(f"{name:>11}" for name in REDUCTIONS))
    table = []
    for dtype in (torch.bfloat16, torch.float32):
        for length in ROW_LENGTHS:
            for row_count in (1, 64, (1 << 26) // length):
                table.append(measure_reductions(dtype, row_count, length))
                print(f"{str(dtype)[6:]:<8} {row_count:>6} × {length:<6}", *(f"{ratio:>11.2f}" for ratio in table[-1]))
                torch.cuda.empty_cache()
    for name, summarize in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        print(f"{name:<24}", *(f"{summarize(column):>11.2f}" for column in zip(*table, strict=True)))


if __name__ == "__main__":
    print_environment()
    print(f"{'':<46} {'gemm-bi µs':>10} {'stock µs':>10}  ratio")
    report_host_times()
    report_gemms()
    report_weight_gradients()
    report_attention()
    report_reductions()
