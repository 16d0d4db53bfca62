"""The row-parallel layer and DTensor, with several processes over gloo."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, HAS_GPU, have_equal_bits, randn
from torch import nn

import gemm_bi.torch as bi


def run_process(rank, world_size, store, check):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world_size)
    torch.manual_seed(1)
    with contextlib.nullcontext() if HAS_GPU else bi.reference_mode("sm_90"):
        check(rank)
    dist.destroy_process_group()


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda check, count: torch.multiprocessing.spawn(
        run_process, (count, tmp_path / "store", check), nprocs=count
    )


def check_layer(layer, full, columns):
    x, dy = randn(3, 11, full.in_features, grad=True), randn(3, 11, full.out_features)
    full.zero_grad()
    expected = bi.linear(x, full.weight, full.bias, segment=layer.segment)
    expected.backward(dy)
    local_x = x.detach()[..., columns].requires_grad_()
    y = layer(local_x)
    y.backward(dy)
    assert have_equal_bits(y, expected) and have_equal_bits(layer(local_x[1, 2]).mul_(1), expected[1, 2])
    assert have_equal_bits(layer(torch._neg_view(-local_x)), expected)
    assert have_equal_bits(local_x.grad, x.grad[..., columns])
    assert have_equal_bits(layer.weight.grad, full.weight.grad[:, columns])
    assert have_equal_bits(layer.bias.grad, full.bias.grad)


def check_world_sizes(rank):
    for world_size, in_features, segment in [
        (1, 2048, 256),
        (2, 2048, 256),
        (4, 2048, 256),
        (8, 2048, 256),
        (4, 2560, 640),
    ]:
        group, _ = dist.new_subgroups(world_size)
        full, width = nn.Linear(in_features, 24).to(DEVICE, torch.bfloat16), in_features // world_size
        layer, start = bi.RowParallelLinear(full, group=group), rank % world_size * width
        assert layer.segment == segment
        check_layer(layer, full, slice(start, start + width))

    group, _ = dist.new_subgroups(2)
    full, columns = nn.Linear(2880, 24).to(DEVICE, torch.bfloat16), [slice(0, 1536), slice(1536, None)][rank % 2]
    with pytest.raises(ValueError, match=r"\[1440, 1440\] inputs"):
        bi.RowParallelLinear(full, group=group)
    weight, bias = full.weight.detach()[:, columns].clone(), full.bias.detach().clone()
    check_layer(bi.RowParallelLinear.from_shard(weight, bias, segment=768, group=group), full, columns)
    with pytest.warns(bi.NotInvariantWarning, match="pass segment=128 at every world size"):
        check_layer(bi.RowParallelLinear.from_shard(weight, bias, group=group), full, columns)


def check_dtensor(rank):
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    warnings.simplefilter("error", bi.NotInvariantWarning)
    mesh, plan = init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    stock, x = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)).double(), torch.randn(2, 3, 8).double()
    expected = stock(x)
    expected.sum().backward()
    # Two processes cannot share one GPU in a device mesh, so this runs on the reference everywhere.
    for uses_enable in (False, True):
        with bi.reference_mode("sm_90"), bi.enabled() if uses_enable else contextlib.nullcontext():
            network = copy.deepcopy(stock)
            network = parallelize_module(network if uses_enable else bi.convert(network), mesh, plan)
            network.zero_grad()
            y = network(x)
            y.sum().backward()
        torch.testing.assert_close(y, expected)
        for actual, parameter in zip(network.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(actual.grad.full_tensor(), parameter.grad)


def test_one_two_four_and_eight_processes_agree(spawn):
    spawn(check_world_sizes, 8)


def test_dtensor_gives_stock_values(spawn):
    spawn(check_dtensor, 2)


@pytest.mark.parametrize(
    ("in_features", "segment"), [(4096, 512), (11008, 5504), (18944, 4736), (3584, 896), (2560, 640), (2880, 2944)]
)
def test_default_segment_follows_the_width(in_features, segment):
    full = nn.Linear(in_features, 8).to(DEVICE, torch.bfloat16)
    layer = bi.RowParallelLinear(full)
    assert layer.segment == segment
    check_layer(layer, full, slice(None))


def test_an_invalid_segment_is_named():
    with pytest.raises(ValueError, match="the segment length is 125"):
        bi.RowParallelLinear(nn.Linear(1000, 8), segment=125)
