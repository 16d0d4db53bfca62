"""The derivatives of the GEMM primitive, in reverse and forward mode."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual
from torch.autograd.function import FunctionCtx
from torch.utils._pytree import tree_map

from gemm_bi._native import SEGMENT, TOKEN_SEGMENT
from gemm_bi.torch import _primitives
from gemm_bi.torch._primitives import GemmOptions

if TYPE_CHECKING:
    from torch._functorch.autograd_function import VmapInfo

# With an activation, the result and the pre-activation.
GemmResult: TypeAlias = Tensor | tuple[Tensor, Tensor]

# `Function.apply` makes the same test. PyTorch has no public one.
are_transforms_active = torch._C._are_functorch_transforms_active

_aten = torch.ops.aten
ACTIVATION_DERIVATIVES = {
    "relu": lambda gradient, x: _aten.threshold_backward(gradient, x, 0),
    "gelu": lambda gradient, x: _aten.gelu_backward(gradient, x),
    "gelu_tanh": lambda gradient, x: _aten.gelu_backward(gradient, x, approximate="tanh"),
    # PyTorch defines no derivative for silu_backward.
    "silu": lambda gradient, x: (
        gradient * (x.sigmoid() * (1 + x * (-x).sigmoid()))
        if torch.is_grad_enabled()
        else _aten.silu_backward(gradient, x)
    ),
}


def needs_derivative(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # Outside a dual level, which `unpack_dual` would test again for each tensor, there are no tangents.
    return forward_ad._current_level >= 0 and any(
        each is not None and unpack_dual(each)[1] is not None for each in tensors
    )


def apply_gemm(a: Tensor, b: Tensor, bias: Tensor | None, offs: Tensor | None, options: GemmOptions) -> Tensor:
    """The differentiable form of `_primitives.gemm`."""
    if type(a) is not Tensor and "torch.distributed.tensor" in sys.modules:
        _primitives.register_dtensor_rules()
    if are_transforms_active():
        result = _TransformableGemm.apply(a, b, bias, offs, *options)
    elif needs_derivative(a, b, bias):
        result = apply_outside_transforms(a, b, bias, offs, *options)
    else:
        return _primitives.call_gemm(a, b, bias, offs, *options)
    return result[0] if options.activation else result


def compute_gradients(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    gradient: Tensor,
    options: GemmOptions,
    bias_dtype: torch.dtype | None,
    needs_gradient: Sequence[bool],
    main_grads: Sequence[Tensor | None] = (None, None),
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of a, b and the bias. One that has an entry in `main_grads` is added to that instead."""
    over_features, over_tokens = GemmOptions(options.math, SEGMENT), GemmOptions(options.math, TOKEN_SEGMENT)
    gradient, groups_k = gradient.to(a.dtype), offs is not None and b.dim() == 2
    da = db = dbias = None
    if needs_gradient[0] and groups_k:
        da = apply_gemm(b, gradient.mT, None, offs, over_features).T
    elif needs_gradient[0]:
        transposed = over_features._replace(transpose_b=not options.transpose_b, packed_layout=options.packed_layout)
        da = apply_gemm(gradient, b, None, offs, transposed)
    if b.dim() == 3 or groups_k:
        if needs_gradient[1]:
            left, right = (gradient, a) if options.transpose_b else (a, gradient)
            db = apply_gemm(left.mT, right, None, offs, over_features if groups_k else over_tokens)
        # Under vmap, and for quantized experts, each matrix of the batch has a bias.
        if needs_gradient[2]:
            ones = torch.ones_like(gradient[..., :1]).mT
            dbias = apply_gemm(ones, gradient, None, offs, over_tokens._replace(out_dtype=bias_dtype))[:, 0]
        return da, db, dbias

    def sum_over_tokens(left: Tensor, right: Tensor, dtype: torch.dtype | None, total: Tensor | None) -> Tensor | None:
        if total is None:
            return apply_gemm(left.T, right, None, None, over_tokens._replace(out_dtype=dtype))
        _primitives.accumulate_gemm(total, left.T, right, options.math, TOKEN_SEGMENT)
        return None

    token_count = a.shape[:-1].numel()
    rows = gradient.reshape(token_count, gradient.shape[-1])
    if needs_gradient[1]:
        inputs = a.reshape(token_count, a.shape[-1])
        # The order of the operands is part of the Split mode's bits.
        db = sum_over_tokens(*((rows, inputs) if options.transpose_b else (inputs, rows)), None, main_grads[0])
    if needs_gradient[2]:
        total = None if main_grads[1] is None else main_grads[1][None]
        dbias = sum_over_tokens(torch.ones_like(rows[:, :1]), rows, bias_dtype, total)
    return da, db, None if dbias is None else dbias.reshape(rows.shape[1:])


def _run_forward(*inputs: Any) -> GemmResult:
    """Takes the primitive's arguments."""
    *_, activation, _ = inputs
    return (_primitives.gemm_with_pre_activation if activation else _primitives.call_gemm)(*inputs)


def _save_context(ctx: FunctionCtx, inputs: tuple[Any, ...], output: GemmResult) -> None:
    (a, b, bias, offs), ctx.options = inputs[:4], GemmOptions(*inputs[4:])
    ctx.bias_dtype, ctx.main_grads = None if bias is None else bias.dtype, (None, None)
    saved = (a, b, offs, output[1] if ctx.options.activation else None)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)


def _compute_tangent(ctx: FunctionCtx, da: Tensor | None, db: Tensor | None, dbias: Tensor | None) -> GemmResult:
    a, b, offs, pre_activation = (each if each is None else unpack_dual(each).primal for each in ctx.saved_tensors)
    options = ctx.options._replace(activation=None)
    if da is None and db is not None:
        tangent = apply_gemm(a, db, dbias, offs, options)
    else:
        tangent = apply_gemm(torch.zeros_like(a) if da is None else da, b, dbias, offs, options)
        if db is not None:
            tangent = tangent + apply_gemm(a, db, None, offs, options)
    if pre_activation is None:
        return tangent
    return ACTIVATION_DERIVATIVES[ctx.options.activation](tangent, pre_activation), tangent


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, *inputs: Any) -> GemmResult:
        output = _run_forward(*inputs)
        _save_context(ctx, inputs, output)
        return output

    @staticmethod
    def backward(
        ctx: FunctionCtx, gradient: Tensor | None, pre_activation_gradient: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        a, b, offs, pre_activation = ctx.saved_tensors
        if gradient is not None and pre_activation is not None:
            gradient = ACTIVATION_DERIVATIVES[ctx.options.activation](gradient, pre_activation)
        if pre_activation_gradient is not None:
            gradient = pre_activation_gradient if gradient is None else gradient + pre_activation_gradient
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        gradients = compute_gradients(
            a, b, offs, gradient, ctx.options, ctx.bias_dtype, ctx.needs_input_grad, ctx.main_grads
        )
        return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)

    @staticmethod
    def jvp(ctx: FunctionCtx, da: Tensor | None, db: Tensor | None, dbias: Tensor | None, *_: Any) -> GemmResult:
        # PyTorch turns forward mode off in here, which would drop the tangents of an enclosing `torch.func.jvp`.
        with _set_fwd_grad_enabled(True):
            return _compute_tangent(ctx, da, db, dbias)


# `Function.apply` adds only the handling of torch.func, which `apply_gemm` has done.
apply_outside_transforms = super(torch.autograd.Function, _Gemm).apply


class _TransformableGemm(_Gemm):
    """The form that torch.func needs. Its `apply` is several times slower, since it inspects the signature."""

    forward = staticmethod(_run_forward)  # type: ignore[assignment]
    setup_context = staticmethod(_save_context)

    @staticmethod
    def vmap(info: "VmapInfo", in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[GemmResult, int]:
        """Each sample is bitwise equal to a separate call."""
        apply, tensors, options = _TransformableGemm.apply, inputs[:4], inputs[4:]
        a, b, bias, offs = (
            None if each is None else each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
            for each, dim in zip(tensors, in_dims, strict=False)
        )
        assert a is not None and b is not None
        if offs is not None:
            biases = [None] * len(a) if bias is None else bias
            samples = [apply(*sample, *options) for sample in zip(a, b, biases, offs, strict=True)]
            return tree_map(lambda *results: torch.stack(results), *samples), 0
        if b.dim() == 3 and in_dims[1:3] == (None, None):
            return apply(a, *tensors[1:], *options), 0
        batch_shape = b.shape[:-2]
        rows = a.reshape(batch_shape.numel(), a.shape[len(batch_shape) : -1].numel(), a.shape[-1])
        results = apply(rows, b.flatten(0, -3), None if bias is None else bias.flatten(0, -2), None, *options)
        return tree_map(lambda result: result.view(*a.shape[:-1], result.shape[-1]), results), 0


class MainGradGemm(_Gemm):
    """Its last input has the tensors to which it adds the gradients of b and the bias."""

    @staticmethod
    def forward(ctx: FunctionCtx, *inputs: Any) -> GemmResult:
        output = _Gemm.forward(ctx, *inputs[:-1])
        ctx.main_grads = inputs[-1]
        return output
