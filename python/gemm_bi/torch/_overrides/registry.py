"""Registers the overrides with PyTorch's dispatcher."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from gemm_bi.torch._autograd import needs_derivative
from gemm_bi.torch._overrides import composites, reductions
from gemm_bi.torch._overrides.fallback import (
    ATOMIC_OPERATORS,
    NOT_INVARIANT_OPERATORS,
    FallbackPolicy,
    Kernel,
    deterministic_scope,
)
from gemm_bi.torch._overrides.gemms import GemmKernels, copy_to_out
from gemm_bi.torch._primitives import are_keys_plain

# The `out=` overloads that are not named "<operator>.out".
_OUT_OVERLOADS = {
    "sum.dim_IntList": "sum.IntList_out",
    "mean": "mean.dtype_out",
    "mean.dim": "mean.out",
    "norm.ScalarOpt_dim": "norm.out",
    "norm.ScalarOpt_dim_dtype": "norm.dtype_out",
    # PyTorch builds these from the functional overloads.
    **dict.fromkeys(("var_mean.correction", "std_mean.correction", "native_layer_norm")),
}
_IN_PLACE_OPERATORS = ("addmm", "baddbmm", "addbmm", "addmv")


def find_operator(name: str) -> OpOverload | None:
    """None if this version of PyTorch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def _build_out_kernel(kernel: Kernel) -> Kernel:
    def run(*args: Any, out: Tensor, **kwargs: Any) -> object:
        result = kernel(*args, out=out, **kwargs)
        return result if result is NotImplemented else copy_to_out(result, out)

    return run


def _build_in_place_kernel(kernel: Kernel) -> Kernel:
    def run(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = kernel(target, *args, out=target, **kwargs)
        if result.shape != target.shape:
            raise ValueError(f"self has shape {list(target.shape)}, but the result has {list(result.shape)}")
        return copy_to_out(result, target)

    return run


def list_overloads(kernels: dict[str, Kernel]) -> Iterator[tuple[str, Kernel]]:
    """Each functional overload, and its `out=` and in-place forms."""
    for name, kernel in kernels.items():
        yield name, kernel
        if out_name := _OUT_OVERLOADS.get(name, f"{name}_out" if "." in name else f"{name}.out"):
            yield out_name, _build_out_kernel(kernel)
        if name in _IN_PLACE_OPERATORS:
            yield f"{name}_", _build_in_place_kernel(kernel)


def _get_stock_kernel(operator: OpOverload, key: str) -> Kernel:
    try:
        kernel = torch.library.get_kernel(operator, key)
    except RuntimeError:

        def reject(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"PyTorch has no {key} kernel for {operator}, and gemm-bi none for this call")

        return reject
    keyset = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    return lambda *args, **kwargs: kernel.call_boxed(keyset, *args, **kwargs)


class Registration:
    """The overrides hold for as long as this object lives."""

    def __init__(self, gemms: GemmKernels, policy: FallbackPolicy, dispatch_keys: tuple[str, ...]) -> None:
        self.library, self.policy = torch.library.Library("aten", "IMPL"), policy
        self.device_types = tuple(key.lower() for key in dispatch_keys)
        self.kernels = gemms.list_kernels() | reductions.KERNELS
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in dispatch_keys:
                for name, kernel in list_overloads(self.kernels):
                    self._override(name, key, _serve, kernel)
                for name in NOT_INVARIANT_OPERATORS:
                    self._override(name, key, _report)
            for name in ATOMIC_OPERATORS:
                self._override(name, "CUDA", _make_deterministic)
            if "CPU" in dispatch_keys:
                # PyTorch needs this on the CPU only once the forward operator has a kernel there.
                backward = find_operator("_fused_rms_norm_backward")
                self.library.impl(backward, torch._decomp.get_decompositions([backward])[backward], "CPU")
            self._override_composite("linear", composites.decompose_linear, gemms.linear)
            self._override_composite("scaled_dot_product_attention", composites.decompose_attention)
            if gemms.math_by_dtype[torch.float32] == "split":
                self._override_composite("matmul", composites.decompose_matmul)

    def _override(self, name: str, key: str, wrap: Callable[..., Kernel], *arguments: Any) -> None:
        if operator := find_operator(name):
            kernel = wrap(name, _get_stock_kernel(operator, key), self.policy, *arguments)
            self.library.impl(operator, kernel, key, allow_override=True)

    def _override_composite(self, name: str, decompose: Kernel, shortcut: Kernel | None = None) -> None:
        """`shortcut` serves the calls that need no derivative, and whose decomposition nothing would observe."""
        operator, device_types = find_operator(name), self.device_types
        stock = _get_stock_kernel(operator, "CPU")

        def run(keys: torch.DispatchKeySet, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not (first.is_cuda or first.device.type in device_types):
                return stock(first, *args, **kwargs)
            if shortcut and are_keys_plain(keys) and not needs_derivative(first, *args):
                result = shortcut(first, *args)
                if result is not None:
                    return result
            return decompose(stock, first, *args, **kwargs)

        self.library.impl(operator, run, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)

    def remove(self) -> None:
        # The library unregisters its kernels when its last reference goes.
        del self.library


def _serve(name: str, stock: Kernel, policy: FallbackPolicy, kernel: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> object:
        try:
            result = kernel(*args, **kwargs)
        except (IndexError, TypeError, ValueError) as error:
            cause = str(error)
        else:
            return stock(*args, **kwargs) if result is NotImplemented else result
        return policy.run_stock(name, cause, stock, args, kwargs)

    return run


def _report(name: str, stock: Kernel, policy: FallbackPolicy) -> Kernel:
    return lambda *args, **kwargs: policy.run_stock(name, "gemm-bi has no kernel for it", stock, args, kwargs)


def _make_deterministic(name: str, stock: Kernel, policy: FallbackPolicy) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> object:
        # The deterministic kernels reject a scalar.
        with deterministic_scope if args[0].is_floating_point() and args[0].dim() else contextlib.nullcontext():
            return stock(*args, **kwargs)

    return run
