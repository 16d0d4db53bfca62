//! The passes of a linear layer, dense or packed, as one candle operation.

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Error, Layout, Result, Shape, Tensor, bail,
};
use gemm_bi::{Input, MathMode, Output, PackedLayout, PackedWeightsRef, WeightLayout};

use crate::matmul::check_differentiable;
use crate::storage::{Operand, create_device_error, ensure_unit_stride, get_element_type, write_new_storage};

/// Applies a layer to the last dimension of `x`. `weight` is `[outputs, inputs]`, or the bytes that `packed` describes.
pub(crate) fn apply_linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    math: Option<MathMode>,
    packed: Option<PackedLayout>,
) -> Result<Tensor> {
    let element = get_element_type(x.dtype())?;
    let (outputs, inputs) = match (packed, weight.dims()) {
        (Some(layout), _) => (layout.outputs(), layout.inputs()),
        (None, &[outputs, inputs]) => (outputs, inputs),
        (None, shape) => bail!("the weight must have the shape [outputs, inputs], but has {shape:?}"),
    };
    let Some((_, token_shape)) = x.dims().split_last().filter(|(last, _)| **last == inputs) else {
        bail!("the last dimension of x must be the weight's {inputs} inputs, but x has the shape {:?}", x.dims())
    };
    if let Some(bias) = bias.filter(|bias| bias.dims() != [outputs]) {
        bail!("the bias must have the shape [{outputs}], but has {:?}", bias.dims());
    }

    let math = math.unwrap_or(MathMode::default_for(element));
    let op = LinearOp { pass: Pass::Forward, math, packed, outputs, inputs };
    // Each reshape would cost the backward pass a copy.
    let is_matrix = x.rank() == 2;
    let rows =
        if is_matrix { ensure_unit_stride(x)? } else { x.reshape((token_shape.iter().product::<usize>(), inputs))? };
    let weight = ensure_unit_stride(weight)?;
    let y = match bias {
        Some(bias) => rows.apply_op3(&weight, &bias.contiguous()?, op)?,
        None => rows.apply_op2(&weight, op)?,
    };
    if is_matrix { Ok(y) } else { y.reshape([token_shape, &[outputs]].concat()) }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Of X, the weight and an optional bias.
    Forward,
    /// Of dY and the weight.
    InputGradient,
    /// Of dY and X.
    WeightGradient,
    /// Of dY. The result has this dtype.
    BiasGradient(candle_core::DType),
}

#[derive(Clone, Copy)]
struct LinearOp {
    pass: Pass,
    math: MathMode,
    packed: Option<PackedLayout>,
    outputs: usize,
    inputs: usize,
}

impl LinearOp {
    /// The first operand is X or dY, with a row for each token.
    fn run_pass(&self, tensors: &[(&CudaStorage, &Layout)]) -> Result<(CudaStorage, Shape)> {
        let (first, token_count) = (tensors[0].0, tensors[0].1.dims()[0]);
        let (dtype, extents) = match self.pass {
            Pass::Forward => (first.dtype(), [token_count, self.outputs]),
            Pass::InputGradient => (first.dtype(), [token_count, self.inputs]),
            Pass::WeightGradient => (first.dtype(), [self.outputs, self.inputs]),
            Pass::BiasGradient(dtype) => (dtype, [1, self.outputs]),
        };
        let operands =
            tensors.iter().map(|(storage, layout)| Operand::new(storage, layout)).collect::<Result<Vec<_>>>()?;
        let storage = write_new_storage(&first.device, dtype, extents, &operands, |scope, operands, d| {
            let (linear, stream) = (gemm_bi::Linear::new(WeightLayout::OutIn).with_math(self.math), scope.stream());
            let view = |index: usize| operands[index].view_matrix(scope);
            let view_weight = || match self.packed {
                Some(layout) => PackedWeightsRef::new(view(1)?, layout).map(Input::from),
                None => view(1).map(Input::from),
            };
            match self.pass {
                Pass::Forward if operands.len() == 3 => {
                    linear.forward(stream, view(0)?, view_weight()?, Output::new(d).bias(view(2)?))
                }
                Pass::Forward => linear.forward(stream, view(0)?, view_weight()?, d),
                Pass::InputGradient => linear.backward_dx(stream, view(0)?, view_weight()?, d),
                Pass::WeightGradient => linear.backward_dw(stream, view(0)?, view(1)?, d),
                Pass::BiasGradient(_) => linear.backward_bias(stream, view(0)?, d),
            }
        })?;
        Ok((storage, if matches!(self.pass, Pass::BiasGradient(_)) { self.outputs.into() } else { (&extents).into() }))
    }

    /// The gradients of X and the weight, for each that leads to a variable.
    fn compute_gradients(&self, x: &Tensor, weight: &Tensor, dy: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if self.pass != Pass::Forward {
            return Err(Error::BackwardNotSupported { op: self.get_name() });
        }
        check_differentiable(self.math)?;
        let dy = ensure_unit_stride(dy)?;
        Ok((
            x.track_op().then(|| dy.apply_op2(weight, Self { pass: Pass::InputGradient, ..*self })).transpose()?,
            weight.track_op().then(|| dy.apply_op2(x, Self { pass: Pass::WeightGradient, ..*self })).transpose()?,
        ))
    }

    fn get_name(&self) -> &'static str {
        if self.pass == Pass::Forward { "gemm-bi linear" } else { "gemm-bi linear gradient" }
    }
}

impl CustomOp1 for LinearOp {
    fn name(&self) -> &'static str {
        self.get_name()
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Err(create_device_error())
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        self.run_pass(&[(storage, layout)])
    }
}

impl CustomOp2 for LinearOp {
    fn name(&self) -> &'static str {
        self.get_name()
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Err(create_device_error())
    }

    fn cuda_fwd(
        &self,
        a: &CudaStorage,
        a_layout: &Layout,
        b: &CudaStorage,
        b_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.run_pass(&[(a, a_layout), (b, b_layout)])
    }

    fn bwd(&self, x: &Tensor, weight: &Tensor, _: &Tensor, dy: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.compute_gradients(x, weight, dy)
    }
}

impl CustomOp3 for LinearOp {
    fn name(&self) -> &'static str {
        self.get_name()
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Err(create_device_error())
    }

    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        x_layout: &Layout,
        weight: &CudaStorage,
        weight_layout: &Layout,
        bias: &CudaStorage,
        bias_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.run_pass(&[(x, x_layout), (weight, weight_layout), (bias, bias_layout)])
    }

    fn bwd(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: &Tensor,
        _: &Tensor,
        dy: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let (dx, dw) = self.compute_gradients(x, weight, dy)?;
        let op = Self { pass: Pass::BiasGradient(bias.dtype()), ..*self };
        Ok((dx, dw, bias.track_op().then(|| ensure_unit_stride(dy)?.apply_op1(op)).transpose()?))
    }
}
