//! One GEMM with every epilogue, on tensors.

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{Activation, GemmDescriptor, GemmPlan, Generation, Input, Layout, Output, Preference, Ragged, Stream};
use pyo3::prelude::*;

use crate::Object;
use crate::backend::{Backend, with_workspace};
use crate::error::{Result, reject};
use crate::numerics::{parse_activation, parse_math};
use crate::tensor::{Grouping, Matrix, Tensor, view_optional};
use crate::weights::Weights;

/// The result's shape, and the extent that offsets cut into groups.
pub fn infer_shape(
    a_shape: &[usize],
    b_shape: &[usize],
    transpose_b: bool,
    offsets: Option<&Tensor<'_>>,
) -> Result<(Vec<usize>, Option<Ragged>)> {
    let mismatch = || match transpose_b {
        true => reject(format!("x has shape {a_shape:?}, but the weight has {} inputs", b_shape.last().unwrap_or(&0))),
        false => reject(format!("cannot multiply shapes {a_shape:?} and {b_shape:?}")),
    };
    let ([outer @ .., k], [b_batch @ .., b_rows, b_cols]) = (a_shape, b_shape) else { return mismatch() };
    let (b_k, n) = if transpose_b { (*b_cols, *b_rows) } else { (*b_rows, *b_cols) };
    match (outer, b_batch, offsets.map(|offsets| &offsets.shape[..])) {
        _ if *k != b_k => mismatch(),
        (_, [], None) => Ok(([outer, &[n]].concat(), None)),
        (&[batch, m], &[b_batch], None) if batch == b_batch => Ok((vec![batch, m, n], None)),
        (&[m], &[], Some(&[groups])) => Ok((vec![groups, m, n], Some(Ragged::K))),
        (&[m], &[b_batch], Some(&[groups])) if groups == b_batch => Ok((vec![m, n], Some(Ragged::M))),
        (_, [batch], None) if transpose_b => {
            reject(format!("x has shape {a_shape:?}, but without offs it must be a batch of {batch} matrices"))
        }
        ([_], [] | [_], Some(shape)) => {
            reject(format!("offs has shape {shape:?}, but must have one end for each group"))
        }
        _ => mismatch(),
    }
}

struct Operands<'py> {
    a: Matrix<'py>,
    b: Matrix<'py>,
    /// If present, `b` is their bytes.
    weights: Option<Weights<'py>>,
    transpose_b: bool,
    d: Matrix<'py>,
    c: Option<Matrix<'py>>,
    bias: Option<Matrix<'py>>,
    pre_activation: Option<Matrix<'py>>,
    offsets: Option<Matrix<'py>>,
    scales: [Option<Matrix<'py>>; 2],
    block_scaled: bool,
    alpha: f64,
    beta: f64,
}

impl Operands<'_> {
    /// Whether D can be written in place: its elements are distinct, and only C may be the same memory.
    fn can_write_in_place(&self) -> bool {
        let others = [&self.bias, &self.offsets, &self.scales[0], &self.scales[1]].into_iter().flatten();
        let c = self.c.iter().filter(|_| !self.accumulates_in_place());
        self.d.view_mut().is_ok() && !others.chain([&self.a, &self.b]).chain(c).any(|input| input.overlaps(&self.d))
    }

    fn accumulates_in_place(&self) -> bool {
        let get_identity = |matrix: &Matrix<'_>| (matrix.tensor.data, matrix.tensor.element, matrix.layout);
        self.c.as_ref().is_some_and(|c| get_identity(c) == get_identity(&self.d))
    }

    fn build_views(&self) -> gemm_bi::Result<([Input<'_>; 2], Output<'_>)> {
        let [a_scales, b_scales] = self.scales.each_ref().map(|scales| view_optional(scales, Matrix::view));
        let (a, a_scales, b_scales) = (self.a.view()?, a_scales?, b_scales?);
        let mut output = Output::new(self.d.view_mut()?).alpha(self.alpha);
        output = match &self.c {
            Some(_) if self.accumulates_in_place() => output.accumulate(self.beta),
            Some(c) => output.plus(self.beta, c.view()?),
            None => output,
        };
        output = view_optional(&self.bias, Matrix::view)?.into_iter().fold(output, Output::bias);
        output = view_optional(&self.offsets, Matrix::view)?.into_iter().fold(output, Output::offsets);
        output = view_optional(&self.pre_activation, Matrix::view_mut)?
            .into_iter()
            .fold(output, Output::keep_pre_activation);
        if let Some(weights) = &self.weights {
            let b = Input::from(weights.view()?);
            return Ok(([a.into(), if self.transpose_b { b.transposed() } else { b }], output));
        }
        let b = self.b.view()?;
        if self.block_scaled {
            let inputs = [(a, a_scales), (b, b_scales)];
            return Ok((
                inputs.map(|(matrix, scales)| scales.map_or(matrix.into(), |scales| matrix.with_block_scales(scales))),
                output,
            ));
        }
        output = a_scales.into_iter().fold(output, Output::row_scales);
        Ok(([a.into(), b.into()], b_scales.into_iter().fold(output, Output::column_scales)))
    }

    fn run_on_gpu(
        &self,
        stream: &Stream,
        descriptor: &GemmDescriptor,
        [a, b]: [Input<'_>; 2],
        output: Output<'_>,
    ) -> Result<()> {
        let plan = GemmPlan::select_for(stream.device().info(), descriptor, &Preference::default(), a, b)?;
        with_workspace(&self.a.tensor, plan.workspace_size(), |workspace| plan.run(stream, a, b, output, workspace))?;
        if let (Some(Ragged::M), Some(offsets)) = (descriptor.ragged, &self.offsets) {
            gemm_bi::zero_ungrouped_rows(stream, offsets.view()?, self.d.view_mut()?)?;
        }
        Ok(())
    }

    fn compute_reference(
        &self,
        generation: Generation,
        descriptor: &GemmDescriptor,
    ) -> gemm_bi::Result<HostMatrix<'static>> {
        let [c, bias, offsets, a_scales, b_scales] =
            [&self.c, &self.bias, &self.offsets, &self.scales[0], &self.scales[1]]
                .map(|matrix| view_optional(matrix, Matrix::view_on_host));
        let (b, b_scales) = match &self.weights {
            Some(weights) => weights.view_on_host(self.transpose_b)?,
            None => (self.b.view_on_host()?, b_scales?),
        };
        let (c, bias, scales) = (c?, bias?, [a_scales?, b_scales]);
        let (offsets, scales) =
            (offsets?.map(|offsets| offsets.to_vec()).transpose()?, scales.each_ref().map(Option::as_ref));
        let epilogue = Epilogue {
            alpha: self.alpha,
            beta: self.beta,
            c: c.as_ref(),
            bias: bias.as_ref(),
            offsets: offsets.as_deref(),
            scales: if self.block_scaled { [None; 2] } else { scales },
            block_scales: if self.block_scaled { scales } else { [None; 2] },
        };
        let a = self.a.view_on_host()?;
        self.a.tensor.object.py().detach(|| reference::gemm(generation, descriptor, &a, &b, &epilogue))
    }

    fn run_on_reference(&self, generation: Generation, descriptor: &GemmDescriptor) -> Result<()> {
        if let Some(pre_activation) = &self.pre_activation {
            pre_activation.store_on_host(
                &self.compute_reference(generation, &descriptor.with_activation(Activation::Identity))?,
            )?;
        }
        let result = self.compute_reference(generation, descriptor)?;
        if descriptor.ragged == Some(Ragged::M) {
            self.d.tensor.object.call_method0("zero_")?;
        }
        Ok(self.d.store_on_host(&result)?)
    }
}

/// `activation(alpha · a·b + beta · c + bias)`.
///
/// A 2-D `b` multiplies the last dimension of `a`, and a 3-D one a batch. With `offsets`, a 3-D `b` has a matrix for
/// each group of rows, and a 2-D one gives a result for each group of K. `c` broadcasts to the result. `scales` are
/// per tensor, row or column, unless `block_scaled`. With `packed_layout`, `b` is from `pack_checkpoint`, and there
/// are no `scales`.
///
/// It returns `out` if it could write there, and otherwise a new tensor, which the caller copies.
#[pyfunction]
#[pyo3(signature = (
    a, b, math, segment, bias = None, offsets = None, transpose_b = false, out_dtype = None, activation = None,
    packed_layout = None, *, c = None, alpha = 1.0, beta = 1.0, scales = [None, None], block_scaled = false, out = None,
    pre_activation = None,
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub fn gemm<'py>(
    a: Object<'py>,
    b: Object<'py>,
    math: &str,
    segment: usize,
    bias: Option<Object<'py>>,
    offsets: Option<Object<'py>>,
    transpose_b: bool,
    out_dtype: Option<Object<'py>>,
    activation: Option<&str>,
    packed_layout: Option<&str>,
    c: Option<Object<'py>>,
    alpha: f64,
    beta: f64,
    scales: [Option<Object<'py>>; 2],
    block_scaled: bool,
    out: Option<Object<'py>>,
    pre_activation: Option<Object<'py>>,
) -> Result<Object<'py>> {
    let a = Tensor::new(if transpose_b { "x" } else { "a" }, a)?;
    let (backend, b) = (Backend::select(&a)?, a.wrap_operand(if transpose_b { "the weight" } else { "b" }, b)?);
    let (math, activation) = (parse_math(math, a.element)?, parse_activation(activation)?);
    let wrap = |name, object: Option<Object<'py>>| object.map(|object| a.wrap_operand(name, object)).transpose();
    let offsets = wrap("offs", offsets.map(|offsets| offsets.call_method0("contiguous")).transpose()?)?;
    let weights = packed_layout.map(|layout| Weights::new(b.clone(), layout)).transpose()?;
    weights.iter().try_for_each(|weights| weights.check_activations(&a))?;
    let b_shape = weights.as_ref().map_or(&b.shape, |weights| &weights.shape);
    let (shape, ragged) = infer_shape(&a.shape, b_shape, transpose_b, offsets.as_ref())?;

    let is_batched = b.get_rank() == 3 || ragged.is_some();
    let group = |tensor: &Tensor<'py>| if is_batched { tensor.group_as_batch() } else { tensor.group_as_rows() };
    let to_matrix = |tensor: Option<Tensor<'py>>, group: &dyn Fn(&Tensor<'py>) -> Grouping| {
        tensor.map(|tensor| tensor.into_matrix(group)).transpose()
    };
    // A bias with two dimensions has a row for each matrix of the batch.
    let group_bias = |bias: &Tensor<'py>| match bias.group_as_rows() {
        [_, rows, columns] if is_batched => [rows, 0..0, columns],
        grouping => grouping,
    };
    let allocate_result = || a.allocate("the result", &shape, out_dtype.as_ref())?.into_matrix(group);
    let out = wrap("out", out)?.filter(|out| out.shape == shape && ragged != Some(Ragged::M));
    let out = out.and_then(|tensor| Some(Matrix { layout: tensor.find_layout(group(&tensor))?, tensor }));
    let (has_out, b, [a_scales, b_scales]) = (out.is_some(), b.into_matrix(Tensor::group_as_batch)?, scales);
    let mut operands = Operands {
        a: a.clone().into_matrix(group)?,
        b: if transpose_b { b.transposed() } else { b },
        weights,
        transpose_b,
        c: to_matrix(wrap("c", c)?.map(|c| c.broadcast_to(&shape)).transpose()?, &group)?,
        bias: to_matrix(wrap("the bias", bias)?, &group_bias)?,
        pre_activation: to_matrix(wrap("the pre-activation", pre_activation)?, &group)?,
        offsets: to_matrix(offsets, &Tensor::group_as_rows)?,
        scales: [
            to_matrix(wrap("scale_a", a_scales)?, &Tensor::group_as_batch)?,
            to_matrix(wrap("scale_b", b_scales)?, &Tensor::group_as_batch)?,
        ],
        d: out.map_or_else(allocate_result, Ok)?,
        block_scaled,
        alpha,
        beta,
    };
    if has_out && !operands.can_write_in_place() {
        operands.d = allocate_result()?;
    }

    let ([a_view, b_view], output) = operands.build_views()?;
    let descriptor =
        GemmDescriptor::of(math, a_view, b_view, &output).with_segment(segment).with_activation(activation);
    let group_count = operands.offsets.as_ref().map_or(0, |Matrix { layout: Layout { cols, .. }, .. }| *cols);
    let descriptor = ragged.map_or(descriptor, |ragged| descriptor.with_groups(group_count, ragged));
    crate::tuning::record_gemm(&backend, &descriptor);
    match backend {
        Backend::Gpu(stream) => operands.run_on_gpu(&stream, &descriptor, [a_view, b_view], output)?,
        Backend::Reference(_, generation) => operands.run_on_reference(generation, &descriptor)?,
    }
    Ok(operands.d.tensor.object)
}
