"""What the PyTorch tests share. They run on the GPU if there is one, and otherwise on the CPU reference."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


def randn(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def build_offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def view_bytes(tensor):
    return tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def have_equal_bits(first, second):
    return (first.shape, first.dtype) == (second.shape, second.dtype) and torch.equal(
        view_bytes(first), view_bytes(second)
    )


def list_layout_variants(tensor):
    """The same values with other strides and alignment, surrounded by NaN, and as a lazy negation."""
    spaced = tensor.new_full((*tensor.shape, 2), torch.nan)
    spaced[..., 1] = tensor
    shifted = torch.cat([tensor.new_full((1,), torch.nan), tensor.flatten()])[1:].view_as(tensor)
    padded = torch.nn.functional.pad(tensor, (0, 3), value=torch.nan)[..., :-3]
    transposed = tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return [spaced[..., 1], shifted, padded, transposed, torch._neg_view(-tensor)]


def run_training_step(network, x):
    """Returns the output and the parameters' gradients."""
    network.zero_grad()
    y = network(x)
    y.backward(torch.ones_like(y))
    return [y, *(parameter.grad for parameter in network.parameters())]


def list_kernel_names(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return {event.name for event in profile.events()}
