//! The two halves of a GEMM whose K is sharded over processes.

use gemm_bi::reference;
use gemm_bi::{GemmDescriptor, GemmPlan, Layout, Output, Preference};
use pyo3::prelude::*;

use crate::Object;
use crate::backend::{Backend, with_workspace};
use crate::error::{Result, reject};
use crate::numerics::parse_math;
use crate::tensor::{Matrix, Tensor, view_optional};

/// The split-K partials of `x·weightᵀ`, as `[segments, rows of x, outputs]` in `accumulator_dtype`.
#[pyfunction]
pub fn compute_partials<'py>(
    x: Object<'py>,
    weight: Object<'py>,
    math: &str,
    segment: usize,
    accumulator_dtype: Object<'py>,
) -> Result<Object<'py>> {
    let x = Tensor::new("x", x)?.into_matrix(Tensor::group_as_rows)?;
    let weight = x.tensor.wrap_operand("the weight", weight)?.into_matrix(Tensor::group_as_rows)?.transposed();
    let (Layout { rows: m, cols: k, .. }, n) = (x.layout, weight.layout.cols);
    let shape = [k.div_ceil(segment.max(1)), m, n];
    let partials =
        x.tensor.allocate("the partials", &shape, Some(&accumulator_dtype))?.into_matrix(Tensor::group_as_rows)?;
    let (a, b, math) = (x.view()?, weight.view()?, parse_math(math, x.tensor.element)?);
    let descriptor = GemmDescriptor::of(math, a, b, &partials.view_mut()?.into()).with_segment(segment);
    match Backend::select(&x.tensor)? {
        Backend::Gpu(stream) => {
            let plan = GemmPlan::select_for(stream.device().info(), &descriptor, &Preference::default(), a, b)?;
            with_workspace(&x.tensor, plan.workspace_size(), |workspace| {
                plan.run_partials(&stream, a, b, partials.view_mut()?, workspace)
            })?;
        }
        Backend::Reference(_, generation) => {
            let (a, b) = (x.view_on_host()?, weight.view_on_host()?);
            partials.store_on_host(&reference::compute_partials(generation, &descriptor, &a, &b)?)?;
        }
    }
    Ok(partials.tensor.object)
}

/// Folds `[segments, rows, outputs]` partials in order, adds the bias, and rounds to `dtype`.
#[pyfunction]
pub fn fold_partials<'py>(partials: Object<'py>, bias: Option<Object<'py>>, dtype: Object<'py>) -> Result<Object<'py>> {
    let partials = Tensor::new("the partials", partials)?.into_matrix(Tensor::group_as_rows)?;
    let &[segment_count, m, n] = &partials.tensor.shape[..] else {
        return reject(format!("the partials have shape {:?}, but must have 3 dimensions", partials.tensor.shape));
    };
    let bias = bias
        .map(|bias| partials.tensor.wrap_operand("the bias", bias)?.into_matrix(Tensor::group_as_rows))
        .transpose()?;
    let d = partials.tensor.allocate("the result", &[m, n], Some(&dtype))?.into_matrix(Tensor::group_as_rows)?;
    // Only the number of segments matters to a fold.
    let mut descriptor =
        GemmDescriptor::new(m, n, segment_count.saturating_mul(128), d.tensor.element).with_segment(128);
    descriptor.bias = bias.as_ref().map(|bias| bias.tensor.element);
    match Backend::select(&partials.tensor)? {
        Backend::Gpu(stream) => {
            let output = view_optional(&bias, Matrix::view)?.into_iter().fold(Output::new(d.view_mut()?), Output::bias);
            GemmPlan::select(stream.device().info(), &descriptor, &Preference::default())?.fold(
                &stream,
                partials.view()?,
                output,
            )?;
        }
        Backend::Reference(..) => {
            let bias = view_optional(&bias, Matrix::view_on_host)?;
            d.store_on_host(&reference::fold_partials(&descriptor, &partials.view_on_host()?, bias.as_ref())?)?;
        }
    }
    Ok(d.tensor.object)
}
