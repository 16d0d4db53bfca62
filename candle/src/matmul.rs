//! The broadcasting GEMM and its gradients.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, D, Layout, Result, Shape, Tensor, bail};
use gemm_bi::{ArrayRef, MathMode};

use crate::storage::{
    Operand, convert_error, create_device_error, ensure_unit_stride, get_element_type, write_new_storage,
};

/// `a·b` in the default math mode of their dtype, which is BF16, F16, F32 or F64.
///
/// Shapes broadcast as in `numpy.matmul`, so it replaces both `Tensor::matmul` and `Tensor::broadcast_matmul`. A row's
/// bits do not depend on the other rows of `a`.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    matmul_with_math(a, b, MathMode::default_for(get_element_type(a.dtype())?))
}

/// [`matmul`] in the mode `math`, which its gradients use too. A semiring has no gradients.
pub fn matmul_with_math(a: &Tensor, b: &Tensor, math: MathMode) -> Result<Tensor> {
    get_element_type(a.dtype())?;
    gemm_bi::product_shape(a.dims(), b.dims()).map_err(convert_error)?;
    match (a.rank(), b.rank()) {
        (_, 1) => matmul_with_math(a, &b.unsqueeze(1)?, math)?.squeeze(D::Minus1),
        (1, _) => matmul_with_math(&a.unsqueeze(0)?, b, math)?.squeeze(D::Minus2),
        _ => ensure_unit_stride(a)?.apply_op2(&ensure_unit_stride(b)?, MatmulOp(math)),
    }
}

pub(crate) fn check_differentiable(math: MathMode) -> Result<()> {
    if math.semiring().is_some() {
        bail!("the math mode {math} has no gradients; detach the result");
    }
    Ok(())
}

/// Both operands have 2 dimensions or more.
struct MatmulOp(MathMode);

impl MatmulOp {
    /// `aᵀ·b` with the shape of `target`. The batch dimensions that `target` was broadcast along become part of K, so
    /// their sum is accumulated and rounded as one GEMM.
    fn compute_gradient(&self, a: &Tensor, b: &Tensor, target: &Tensor) -> Result<Tensor> {
        let rank = a.rank().max(b.rank());
        let [a, b, padded] = [a, b, target].map(|tensor| tensor.broadcast_left(vec![1; rank - tensor.rank()]));
        let (a, b, padded) = (a?, b?, padded?);
        let (summed_axes, kept_axes): (Vec<_>, Vec<_>) =
            (0..rank - 2).partition(|&axis| padded.dims()[axis] == 1 && a.dims()[axis] != 1);
        let merge_into_rows = |tensor: &Tensor| {
            if summed_axes.is_empty() {
                return Ok(tensor.clone());
            }
            let tensor = tensor.permute([&kept_axes[..], &summed_axes, &[rank - 2, rank - 1]].concat())?;
            tensor.flatten(kept_axes.len(), rank - 2)
        };
        matmul_with_math(&merge_into_rows(&a)?.t()?, &merge_into_rows(&b)?, self.0)?.reshape(target.shape())
    }
}

impl CustomOp2 for MatmulOp {
    fn name(&self) -> &'static str {
        "gemm-bi matmul"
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
        let shape = gemm_bi::product_shape(a_layout.dims(), b_layout.dims()).map_err(convert_error)?;
        let count = shape.iter().fold(1, |count: usize, &extent| count.saturating_mul(extent));
        let operands = [Operand::new(a, a_layout)?, Operand::new(b, b_layout)?];
        let storage = write_new_storage(&a.device, a.dtype(), [1, count], &operands, |scope, operands, d| {
            let [a, b] = operands.each_ref().map(|operand| {
                ArrayRef::new(operand.view_memory(scope)?, operand.layout.dims(), operand.layout.stride())
            });
            gemm_bi::matmul(scope.stream(), self.0, &a?, &b?, None, d)
        })?;
        Ok((storage, shape.into()))
    }

    fn bwd(&self, a: &Tensor, b: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        check_differentiable(self.0)?;
        Ok((
            a.track_op().then(|| self.compute_gradient(&gradient.t()?, &b.t()?, a)).transpose()?,
            b.track_op().then(|| self.compute_gradient(a, gradient, b)).transpose()?,
        ))
    }
}
