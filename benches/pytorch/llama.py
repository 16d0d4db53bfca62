"""Times a Llama-3-8B-shaped model under `enable` beside stock PyTorch, and batch_invariant_ops if it is installed."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from timing import Call, Mode, capture_graph, measure_median_times, print_environment
from torch import Tensor

import gemm_bi.torch as bi

CONFIG = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def attend_without_mask(
    module: object, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """Stock attention at its best for one query on a full cache: transformers would copy the keys for each head."""
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2), None


class Benchmark:
    def __init__(self) -> None:
        transformers.AttentionInterface.register("unmasked", attend_without_mask)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(
                transformers.LlamaConfig(**CONFIG), dtype=torch.bfloat16
            )
        self.modes = {"gemm-bi": self.build_mode("gemm_bi", bi.enabled), "stock": self.build_mode("sdpa")}
        if importlib.util.find_spec("batch_invariant_ops"):
            baseline = importlib.import_module("batch_invariant_ops")
            self.modes["batch_invariant_ops"] = self.build_mode("sdpa", baseline.set_batch_invariant_mode)

    def build_mode(self, attention: str, overrides: Mode = contextlib.nullcontext) -> Mode:
        @contextlib.contextmanager
        def activate() -> Iterator[None]:
            self.model.config._attn_implementation = attention
            with overrides():
                yield

        return activate

    def report(self, name: str, mode_names: list[str], times: list[float]) -> None:
        others = (
            f"{mode} {time / 1e3:.2f} ms ({time / times[0]:.2f})" for mode, time in zip(mode_names, times, strict=True)
        )
        print(f"{name:<44}", *others, sep="  ", flush=True)
        torch.cuda.empty_cache()

    def report_eager(self, name: str, step: Call, call_count: int, round_count: int) -> None:
        modes = list(self.modes.values())
        self.report(
            name,
            list(self.modes),
            measure_median_times([step] * len(modes), call_count, modes=modes, round_count=round_count),
        )

    def fill_cache(self, cache: transformers.Cache, batch_size: int, length: int) -> transformers.Cache:
        states = torch.randn(
            batch_size, CONFIG["num_key_value_heads"], length, 128, dtype=torch.bfloat16, device="cuda"
        )
        for layer_index in range(self.model.config.num_hidden_layers):
            cache.update(states, states, layer_index)
        return cache

    def generate_tokens(self, *shape: int) -> Tensor:
        return torch.randint(CONFIG["vocab_size"], shape, device="cuda")

    @torch.no_grad()
    def report_graph_decode(self, batch_size: int, context: int, is_padded: bool) -> None:
        cache = self.fill_cache(transformers.StaticCache(self.model.config, context), batch_size, context - 1)
        tokens, modes = self.generate_tokens(batch_size, 1), dict(self.modes)
        mask = (
            torch.arange(context, device="cuda") >= torch.arange(batch_size, device="cuda")[:, None]
            if is_padded
            else None
        )
        if not is_padded:
            modes["stock without a mask"] = self.build_mode("unmasked")

        def step() -> None:
            self.model(tokens, attention_mask=mask, past_key_values=cache)
            torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)

        times = measure_median_times([capture_graph(step, mode) for mode in modes.values()], 4, round_count=5)
        self.report(f"graph decode, batch {batch_size}, {context} keys{', padded' * is_padded}", list(modes), times)

    @torch.no_grad()
    def report_eager_decode(self, batch_size: int, context: int) -> None:
        cache, tokens = (
            self.fill_cache(transformers.DynamicCache(), batch_size, context - 1),
            self.generate_tokens(batch_size, 1),
        )

        def step() -> None:
            self.model(tokens, past_key_values=cache)
            cache.crop(-1)

        self.report_eager(f"eager decode, batch {batch_size}, {context} keys", step, 4, 7)

    @torch.no_grad()
    def report_prefill(self, batch_size: int, length: int) -> None:
        step = partial(self.model, self.generate_tokens(batch_size, length), logits_to_keep=1)
        self.report_eager(f"prefill, {batch_size} × {length} tokens", step, max(4096 // (batch_size * length), 1), 3)

    def report_training(self, batch_size: int, length: int) -> None:
        tokens = self.generate_tokens(batch_size, length)

        def step() -> None:
            self.model(tokens, labels=tokens, use_cache=False).loss.backward()
            self.model.zero_grad()

        self.report_eager(f"forward and backward, {batch_size} × {length} tokens", step, 1, 3)


def main() -> None:
    print_environment()
    print("In parentheses: that time over gemm-bi's")
    benchmark = Benchmark()
    for batch_size, context in [(1, 256), (8, 256), (64, 256), (1, 1024), (16, 1024), (64, 1024), (1, 8192)]:
        benchmark.report_graph_decode(batch_size, context, False)
    benchmark.report_graph_decode(16, 1024, True)
    for batch_size in (1, 16, 64):
        benchmark.report_eager_decode(batch_size, 512)
    for batch_size, length in [(1, 512), (4, 2048), (1, 8192)]:
        benchmark.report_prefill(batch_size, length)
    for batch_size, length in [(8, 512), (2, 2048)]:
        benchmark.report_training(batch_size, length)


if __name__ == "__main__":
    main()
