"""Measures which of stock PyTorch's reductions and attention backends change a row's bits. It does not use gemm-bi."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

ROW_LENGTHS = (128, 768, 2880, 4096, 16384, 32000, 50257, 128256, 151936)
BATCH_SIZES = (1, 2, 3, 8, 17, 64, 256)
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "var": lambda x: x.var(-1),
    "norm": lambda x: x.norm(dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group_norm": lambda x: F.group_norm(x[:, None], 1),
    "cumsum": lambda x: x.cumsum(-1),
    "topk with ties": lambda x: x.round().topk(8).indices,
}


def misalign(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


def report_reductions() -> None:
    print("Row lengths at which f32 bits depend on the batch size or position, and on the address alignment:")
    for name, reduce in REDUCTIONS.items():
        by_batch, by_alignment = [], []
        for length in ROW_LENGTHS:
            x = torch.randn(2048, length, device="cuda")
            expected = reduce(x)
            slices = [slice(start, start + count) for count in BATCH_SIZES for start in range(0, 400, 57)]
            if not all(torch.equal(reduce(x[rows].clone()), expected[rows]) for rows in slices):
                by_batch.append(length)
            if not torch.equal(reduce(misalign(x)), expected):
                by_alignment.append(length)
        print(f"{name:<15} batch: {by_batch}  alignment: {by_alignment}")


def report_attention(backend: SDPBackend, length: int = 1451, padding: int = 5) -> None:
    query, key, value = torch.randn(3, 16, 32, length, 128, dtype=torch.bfloat16, device="cuda")
    mask = torch.ones(length + padding, length + padding, dtype=torch.bool, device="cuda").tril()
    mask[:, :padding] = False
    attend = F.scaled_dot_product_attention
    with sdpa_kernel(backend):
        prefill, decode = attend(query, key, value, is_causal=True), attend(query[:, :, -1:], key, value)
        is_equal = {
            "prefill batch": torch.equal(attend(query[:1], key[:1], value[:1], is_causal=True), prefill[:1]),
            "decode batch": torch.equal(attend(query[:1, :, -1:], key[:1], value[:1]), decode[:1]),
            "decode = prefill": torch.equal(decode, prefill[:, :, -1:]),
        }
        # The flash backend takes no mask.
        if backend != SDPBackend.FLASH_ATTENTION:
            padded = (F.pad(operand, (0, 0, padding, 0)) for operand in (query, key, value))
            is_equal["left padding"] = torch.equal(attend(*padded, mask)[:, :, padding:], prefill)
    print(f"{backend.name:<20} equal bits: {is_equal}")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(1)
    report_reductions()
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        report_attention(backend)
