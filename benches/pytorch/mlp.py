"""Times Llama's MLP block under CUDA graphs: `gated_mlp` beside the stock module."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from timing import capture_graph, measure_median_times, print_environment
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import gemm_bi.torch as bi

# The hidden and intermediate sizes.
MODELS = {"Llama 3.2 1B": (2048, 8192), "Llama 3.2 3B": (3072, 8192), "Llama 3.1 8B": (4096, 14336)}
TOKEN_COUNTS = {"decode": (1, 8, 32, 64), "prefill": (512, 2048, 8192), "training": (4096,)}
# The blocks of one graph have separate weights, so that those come from DRAM as in a model.
BLOCK_COUNT = 4


def run_fused(block: LlamaMLP, x: Tensor) -> Tensor:
    return bi.gated_mlp(x, block.gate_proj.weight, block.up_proj.weight, block.down_proj.weight)


def run_blocks(run: Callable[[LlamaMLP, Tensor], Tensor], blocks: nn.ModuleList, x: Tensor, is_training: bool) -> None:
    """Each block adds to the residual stream, and has the same input, so that the values keep their scale."""
    residual = x
    with torch.set_grad_enabled(is_training):
        for block in blocks:
            block_input = x.detach().requires_grad_(is_training)
            residual = residual.detach() + run(block, block_input)
            if is_training:
                torch.autograd.grad(residual, (block_input, *block.parameters()), x)


def main() -> None:
    print_environment()
    print(f"{'model':<14} {'phase':<9} {'tokens':>6} {'gemm-bi µs':>11} {'stock µs':>11} {'ratio':>6}")
    ratios: dict[str, list[float]] = {phase: [] for phase in TOKEN_COUNTS}
    for name, (hidden_size, intermediate_size) in MODELS.items():
        config = LlamaConfig(hidden_size=hidden_size, intermediate_size=intermediate_size)
        with torch.device("cuda"):
            blocks = nn.ModuleList(LlamaMLP(config) for _ in range(BLOCK_COUNT)).bfloat16()
        for phase, token_counts in TOKEN_COUNTS.items():
            for token_count in token_counts:
                x = torch.randn(token_count, hidden_size, dtype=torch.bfloat16, device="cuda")
                calls = [
                    partial(run_blocks, run, blocks, x, phase == "training") for run in (run_fused, LlamaMLP.forward)
                ]
                times = measure_median_times(
                    [capture_graph(call) for call in calls], max(2, 4096 // max(token_count, 256))
                )
                fused, stock = (time / BLOCK_COUNT for time in times)
                ratios[phase].append(stock / fused)
                print(f"{name:<14} {phase:<9} {token_count:>6} {fused:>11.1f} {stock:>11.1f} {stock / fused:>6.3f}")
    for phase, values in ratios.items():
        print(f"{phase}: geometric mean {statistics.geometric_mean(values):.3f}, worst {min(values):.3f}")


if __name__ == "__main__":
    main()
