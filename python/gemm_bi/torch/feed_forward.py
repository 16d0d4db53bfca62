"""A gated layer, and MLPs whose backward pass applies the activation's gradient in a GEMM's epilogue."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from gemm_bi import _native
from gemm_bi._native import SEGMENT
from gemm_bi.torch._autograd import (
    ACTIVATION_DERIVATIVES,
    apply_gemm,
    apply_outside_transforms,
    are_transforms_active,
    compute_gradients,
    needs_derivative,
)
from gemm_bi.torch._primitives import GemmOptions, call_gemm, define_operator
from gemm_bi.torch.functional import apply_autocast, define_composite, map_nested

if TYPE_CHECKING:
    from torch._functorch.autograd_function import VmapInfo

_ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None = None,
    *,
    offs: Tensor | None = None,
    activation: str | None = "silu",
    math: str = "default",
    segment: int = SEGMENT,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`, rounded once.

    Without `up_weight`, `gate_weight` is a stacked `[2 * n, k]` matrix, whose first half is the gate. With `offs`, the
    weights have a leading dimension of experts, and `x` is `[tokens, k]`, as for `grouped_mm`.
    """
    run = torch.ops.gemm_bi.gated_linear if is_dynamo_compiling() else _run_gated_linear
    return _run_on_rows(run, x, gate_weight, up_weight, offs, math, segment, out_dtype, activation)


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    offs: Tensor | None = None,
    activation: str | None = "silu",
    math: str = "default",
    segment: int = SEGMENT,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gated_linear`, and then a linear layer. `out_dtype` is that of the second."""
    run = torch.ops.gemm_bi.gated_mlp if is_dynamo_compiling() else _run_gated_mlp
    return _run_on_rows(run, x, gate_weight, up_weight, down_weight, offs, math, segment, out_dtype, activation)


def mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "gelu",
    math: str = "default",
    segment: int = SEGMENT,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` with an activation, and then `linear` without. `out_dtype` is that of the second."""
    run = torch.ops.gemm_bi.mlp if is_dynamo_compiling() else _run_mlp
    return _run_on_rows(run, x, up_weight, down_weight, up_bias, down_bias, math, segment, out_dtype, activation)


def _run_on_rows(run: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    return map_nested(lambda rows: run(rows, *arguments), x) if x.is_nested else run(x, *arguments)


def _allocate_results(x: Tensor, gate: Tensor, up: Tensor | None, offs: Tensor | None, *options: Any) -> list[Tensor]:
    *_, out_dtype, _, keeps_pre_activation = options
    if x.dim() == 0 or gate.dim() < 2 or x.shape[-1] != gate.shape[-1]:
        raise ValueError(f"gated_linear cannot multiply shapes {list(x.shape)} and {list(gate.shape)}")
    n = gate.shape[-2] // 2 if up is None else gate.shape[-2]
    return [x.new_empty((*x.shape[:-1], width), dtype=out_dtype) for width in (n, 2 * n)[: 1 + keeps_pre_activation]]


_gated_gemm = define_operator(
    "gated_gemm(Tensor x, Tensor gate, Tensor? up, Tensor? offs, "
    "str math, int segment, ScalarType? out_dtype, str? activation, bool keeps_pre_activation) -> Tensor[]",
    lambda x, gate, up, offs, *options: _native.gated_gemm(x, gate, up, offs, options[:4], options[4]),
    _allocate_results,
)
_gradient_gemm = define_operator(
    "gradient_gemm(Tensor dy, Tensor weight, Tensor z, Tensor? offs, str math, int segment, str? activation) -> Tensor",
    lambda dy, weight, z, offs, math, segment, activation: _native.gradient_gemm(
        dy, weight, z, offs, (math, segment, None, activation)
    ),
    lambda dy, weight, z, *_: dy.new_empty(z.shape),
)


@register_flop_formula(_gated_gemm.overloadpacket)
def _count_gated_flops(x: torch.Size, gate: torch.Size, up: torch.Size | None, *_: Any, out_shape: object) -> int:
    return int(2 * x.numel() * gate[-2] * (1 if up is None else 2))


@register_flop_formula(_gradient_gemm.overloadpacket)
def _count_gradient_flops(dy: torch.Size, weight: torch.Size, *_: Any, out_shape: object) -> int:
    return int(2 * dy.numel() * weight[-1])


def _differentiate_gate(
    activation: str | None, pre_activation: Tensor, gate_factor: Tensor, up_factor: Tensor
) -> tuple[Tensor, Tensor]:
    """The result's partial derivatives by the two halves of `pre_activation`, each times its factor."""
    gate, up = pre_activation.tensor_split(2, -1)
    by_gate = gate_factor * up if activation is None else ACTIVATION_DERIVATIVES[activation](gate_factor * up, gate)
    return by_gate, up_factor * _ACTIVATIONS[activation](gate)


def _run_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    result, pre_activation = _gated_gemm(*inputs, True)
    return result, pre_activation


def _save_context(ctx: FunctionCtx, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, math, segment, out_dtype, ctx.activation = inputs
    ctx.options = GemmOptions(math, segment, True, out_dtype)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1])
    ctx.save_for_forward(*tensors, output[1])


class _GatedGemm(torch.autograd.Function):
    """It also returns the pre-activation, through which higher derivatives flow."""

    forward = staticmethod(_run_forward)
    setup_context = staticmethod(_save_context)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor | None, stacked_gradient: Tensor | None) -> tuple[Any, ...]:
        x, gate, up, offs, pre_activation = ctx.saved_tensors
        halves = None if stacked_gradient is None else stacked_gradient.tensor_split(2, -1)
        if gradient is not None:
            terms = _differentiate_gate(ctx.activation, pre_activation, gradient, gradient)
            halves = terms if halves is None else (terms[0] + halves[0], terms[1] + halves[1])
        if halves is None:
            return (None,) * len(ctx.needs_input_grad)
        if up is None:
            pairs = [(gate, stacked_gradient if gradient is None else torch.cat(halves, -1))]
        else:
            pairs = [(gate, halves[0]), (up, halves[1])]
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index, (weight, dy) in enumerate(pairs, 1):
            needs_gradient = (ctx.needs_input_grad[0], ctx.needs_input_grad[index], False)
            dx, gradients[index], _ = compute_gradients(x, weight, offs, dy, ctx.options, None, needs_gradient)
            gradients[0] = dx if gradients[0] is None else gradients[0] + dx
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: FunctionCtx, dx: Tensor | None, *weight_tangents: Any) -> tuple[Tensor, Tensor]:
        # PyTorch turns forward mode off in here, which would drop the tangents of an enclosing `torch.func.jvp`.
        with _set_fwd_grad_enabled(True):
            x, gate, up, offs, pre_activation = (
                each if each is None else unpack_dual(each).primal for each in ctx.saved_tensors
            )
            parts = []
            for weight, dw in zip([gate] if up is None else [gate, up], weight_tangents, strict=False):
                part = apply_gemm(torch.zeros_like(x) if dx is None else dx, weight, None, offs, ctx.options)
                parts.append(part if dw is None else part + apply_gemm(x, dw, None, offs, ctx.options))
            stacked = torch.cat(parts, -1)
            by_gate, by_up = _differentiate_gate(ctx.activation, pre_activation, *stacked.tensor_split(2, -1))
            return by_gate + by_up, stacked

    @staticmethod
    def vmap(info: "VmapInfo", in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        """Each sample is bitwise equal to a separate call."""
        x, _, _, offs, *_ = inputs
        if offs is None and in_dims[1:3] == (None, None):
            return _GatedGemm.apply(x.movedim(in_dims[0], 0), *inputs[1:]), 0
        samples = [
            _GatedGemm.apply(
                *(each if dim is None else each.select(dim, index) for each, dim in zip(inputs, in_dims, strict=True))
            )
            for index in range(info.batch_size)
        ]
        return tuple(torch.stack(results) for results in zip(*samples, strict=True)), 0


class _DownProjection(torch.autograd.Function):
    """A linear layer on `hidden`, which `activation` made of `z`. It passes the gradient directly to `z`."""

    @staticmethod
    def forward(ctx: FunctionCtx, *inputs: Any) -> Tensor:
        hidden, weight, bias, z, offs, ctx.options, ctx.activation = inputs
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_backward(hidden, weight, z, offs)
        return call_gemm(hidden, weight, bias, offs, *ctx.options)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, z, offs = ctx.saved_tensors
        # The epilogue has no derivative, so for a higher one the gradient goes through `hidden`.
        uses_epilogue = ctx.needs_input_grad[0] and not torch.is_grad_enabled()
        needs_gradient = (ctx.needs_input_grad[0] and not uses_epilogue, *ctx.needs_input_grad[1:3])
        gradients = compute_gradients(hidden, weight, offs, gradient, ctx.options, ctx.bias_dtype, needs_gradient)
        dz = None
        if uses_epilogue:
            dz = _gradient_gemm(gradient.to(z.dtype), weight, z, offs, ctx.options.math, SEGMENT, ctx.activation)
        return *gradients, dz, None, None, None


def _can_use_gradient_epilogue(*tensors: Tensor | None) -> bool:
    """Whether the first layer, on `tensors`, needs a gradient from plain reverse mode."""
    return needs_derivative(*tensors) and not are_transforms_active() and forward_ad._current_level < 0


def _check_weight_rank(weight: Tensor, offs: Tensor | None) -> None:
    if weight.dim() != (2 if offs is None else 3):
        raise ValueError(f"a weight has shape {list(weight.shape)}, but must have 2 dimensions, or 3 with offs")


@define_composite("gated_linear", "Tensor x, Tensor gate, Tensor? up, Tensor? offs", ", str? activation=None")
def _run_gated_linear(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    offs: Tensor | None,
    math: str,
    segment: int,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
) -> Tensor:
    tensors = apply_autocast(x, gate, up)
    inputs = (*tensors, offs, math, segment, out_dtype, activation)
    if are_transforms_active() or needs_derivative(*tensors):
        return _GatedGemm.apply(*inputs)[0]
    return _gated_gemm(*inputs, False)[0]


@define_composite("gated_mlp", "Tensor x, Tensor gate, Tensor? up, Tensor down, Tensor? offs", ", str? activation=None")
def _run_gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    offs: Tensor | None,
    math: str,
    segment: int,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
) -> Tensor:
    _check_weight_rank(down, offs)
    x, gate, up, down = apply_autocast(x, gate, up, down)
    inputs, options = (x, gate, up, offs, math, segment, None, activation), GemmOptions(math, segment, True, out_dtype)
    if not _can_use_gradient_epilogue(x, gate, up):
        return apply_gemm(_run_gated_linear(*inputs), down, None, offs, options)
    hidden, z = _GatedGemm.apply(*inputs)
    return _DownProjection.apply(hidden, down, None, z, offs, options, activation)


@define_composite(
    "mlp", "Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias", ", str? activation=None"
)
def _run_mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    math: str,
    segment: int,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
) -> Tensor:
    for weight in (up, down):
        _check_weight_rank(weight, None)
    x, up, down, up_bias, down_bias = apply_autocast(x, up, down, up_bias, down_bias)
    up_options, options = (
        GemmOptions(math, segment, True, None, activation),
        GemmOptions(math, segment, True, out_dtype),
    )
    if activation is None or not _can_use_gradient_epilogue(x, up, up_bias):
        return apply_gemm(apply_gemm(x, up, up_bias, None, up_options), down, down_bias, None, options)
    hidden, z = apply_outside_transforms(x, up, up_bias, None, *up_options)
    return _DownProjection.apply(hidden, down, down_bias, z, None, options, activation)
