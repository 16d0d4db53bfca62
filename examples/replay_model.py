"""Records every GEMM of a language model's forward pass in FixedPoint, and replays each bit for bit on the CPU.

    python examples/replay_model.py record gemms.pt    # on any GPU, or without one on the CPU reference
    python examples/replay_model.py replay gemms.pt    # on any machine; it needs neither a GPU nor the model

Needs gemm-bi[transformers].
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

import gemm_bi.torch as bi

GEMM_OPERATORS = ("mm", "addmm", "bmm", "baddbmm")


class GemmRecorder(TorchDispatchMode):
    """Keeps a host copy of the arguments and the result of each GEMM."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[dict[str, Any]] = []

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: tuple[Tensor, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if name in GEMM_OPERATORS:
            *operands, output = (tensor.detach().to("cpu", copy=True) for tensor in (*args, result))
            self.records.append({"operator": name, "operands": operands, "options": kwargs or {}, "output": output})
        return result


def record_gemms(path: Path, model_name: str, prompt: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    has_gpu = torch.cuda.is_available()
    # Eager attention makes its products GEMMs too.
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16, attn_implementation="eager")
    model = model.to("cuda" if has_gpu else "cpu")
    tokens = AutoTokenizer.from_pretrained(model_name)(prompt, return_tensors="pt").input_ids.to(model.device)
    backend = contextlib.nullcontext() if has_gpu else bi.reference_mode("sm_90")
    with torch.no_grad(), backend, bi.enabled(math="fixed", strict=True), GemmRecorder() as recorder:
        model(tokens)
    device_name = torch.cuda.get_device_name() if has_gpu else "the CPU reference"
    torch.save({"device_name": device_name, "records": recorder.records}, path)
    print(f"recorded {len(recorder.records)} GEMMs over {tokens.numel()} tokens on {device_name}")


def have_equal_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def replay_gemms(path: Path) -> int:
    """Returns the number of GEMMs whose bits differ."""
    recording, mismatch_count, start = torch.load(path, mmap=True), 0, time.perf_counter()
    # Every architecture has the same bits in this mode.
    with bi.reference_mode("sm_80"), bi.enabled(math="fixed", strict=True):
        for index, record in enumerate(recording["records"]):
            output = getattr(torch.ops.aten, record["operator"])(*record["operands"], **record["options"])
            if not have_equal_bits(output, record["output"]):
                mismatch_count += 1
                print(f"GEMM {index}, a {record['operator']} of shape {list(output.shape)}, differs")
    count, seconds = len(recording["records"]), time.perf_counter() - start
    print(f"{count - mismatch_count} of {count} GEMMs from {recording['device_name']} match, in {seconds:.1f} s")
    return mismatch_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["record", "replay"])
    parser.add_argument("path", type=Path, help="the recording")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or directory")
    parser.add_argument("--prompt", default="Integer addition is associative, so any processor computes the same sum.")
    arguments = parser.parse_args()
    if arguments.command == "record":
        record_gemms(arguments.path, arguments.model, arguments.prompt)
    elif not arguments.path.is_file():
        parser.error(f"{arguments.path} is not a file; create it with the record command")
    else:
        sys.exit(replay_gemms(arguments.path) > 0)


if __name__ == "__main__":
    main()
