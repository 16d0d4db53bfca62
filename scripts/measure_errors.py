"""Prints the error tables of docs/fixed-point.md. Needs gemm-bi[transformers], and no GPU.

An error is the norm of a row's difference from the f64 result, over that row's norm. Outputs are f32, and the
tensor-core modes have sm_90's bits.
"""

import argparse
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemm_bi.torch as bi

MODES = {torch.bfloat16: ("tensor", "strict", "fixed"), torch.float32: ("tf32", "split", "strict", "fixed")}
TOKEN_COUNT = 96
TEXT = (
    "A lighthouse keeper on the north coast kept a log for thirty-one years. Each entry gave the wind, the tide and "
    "the ships that passed, and now and then a line about his garden. When the light was automated in 1974, the "
    "notebooks went to the county archive, where nobody opened them until a student needed weather records.\n\n"
    "def average(values):\n    return sum(values) / len(values)\n\n"
    "She found that storms had grown more frequent in March, and that the keeper had never once managed to grow beans."
)

Layer = tuple[Tensor, Tensor]


def compute_row_errors(x: Tensor, weight: Tensor, math: str) -> Tensor:
    exact = x.double() @ weight.double().T
    with bi.reference_mode("sm_90"):
        actual = bi.linear(x, weight, math=math, out_dtype=torch.float32)
    return (actual - exact).norm(dim=1) / exact.norm(dim=1)


def generate_layer(dtype: torch.dtype, outlier: float = 0, outlier_weight: float = 1) -> list[Layer]:
    """Normal data with K = 4,096. One input of each row is `outlier`, and `outlier_weight` scales its weights."""
    generator = torch.Generator().manual_seed(1)
    x, weight = torch.randn(2, 256, 4096, generator=generator)
    if outlier:
        x[:, 0], weight[:, 0] = outlier, weight[:, 0] * outlier_weight
    return [(x.to(dtype), weight.to(dtype))]


def record_model_layers(model_name: str, dtype: torch.dtype) -> list[Layer]:
    """The input and the weight of each linear layer, including the head."""
    model, layers = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype), []
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, inputs: layers.append((inputs[0][0], module.weight)))
    # In the Strict mode, the activations do not depend on the machine's BLAS.
    with bi.reference_mode("sm_90"), bi.enabled(math="strict"):
        model(AutoTokenizer.from_pretrained(model_name)(TEXT, return_tensors="pt").input_ids[:, :TOKEN_COUNT])
    return layers


def format_mode_rows(model_name: str) -> Iterator[list[str]]:
    yield ["Inputs", "Mode", "Normal", "Outlier", "Outlier, weighted 0", "Model, median", "Model, largest"]
    for dtype, modes in MODES.items():
        synthetic = [generate_layer(dtype), generate_layer(dtype, 1000), generate_layer(dtype, 1000, 0)]
        datasets = [*synthetic, record_model_layers(model_name, dtype)]
        for math in modes:
            errors = [torch.cat([compute_row_errors(*layer, math) for layer in layers]) for layers in datasets]
            statistics = [*(each.median() for each in errors), errors[-1].max()]
            yield [str(dtype).removeprefix("torch."), math, *(f"{value:.1e}" for value in statistics)]


def format_f32_rows() -> Iterator[list[str]]:
    """The scale is a power of two, so the error repeats with each doubling of σ."""
    yield ["K", "Strict", "FixedPoint, best σ", "Worst σ", "Worst over Strict"]
    for k in (256, 512, 1024, 4096, 65_536):
        x, weight = torch.randn(2, 128, k, generator=torch.Generator().manual_seed(1))
        strict = compute_row_errors(x, weight, "strict").square().mean().sqrt()
        deviations = [2 ** (step / 8) for step in range(8)]
        errors = [compute_row_errors(x * each, weight * each, "fixed").square().mean().sqrt() for each in deviations]
        values = (f"{value:.1e}" for value in (strict, min(errors), max(errors)))
        yield [f"{k:,}", *values, f"{max(errors) / strict:.1f}"]


def print_table(rows: Iterable[list[str]]) -> None:
    for index, row in enumerate(rows):
        print(f"| {' | '.join(row)} |" + ("\n|" + "---|" * len(row) if index == 0 else ""), flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or directory")
    arguments = parser.parse_args()
    with torch.no_grad():
        print_table(format_f32_rows())
        print_table(format_mode_rows(arguments.model))


if __name__ == "__main__":
    main()
