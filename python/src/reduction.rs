//! The row reductions, over any of a tensor's dimensions.

use std::ops::Range;

use gemm_bi::{Reduction, ReductionOutput, reference};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::Object;
use crate::backend::{Backend, with_workspace};
use crate::error::{Result, reject};
use crate::numerics::parse_name;
use crate::tensor::{Grouping, Matrix, Tensor, view_optional};

fn parse_reduction(name: &str, parameter: f64) -> Result<Reduction> {
    Ok(parse_name("the reduction", name, &Reduction::ALL.map(|reduction| (reduction.name(), reduction)))?
        .with_parameter(parameter))
}

/// Whether each dimension is reduced. As in PyTorch, an empty list means all, and a scalar has a dimension 0.
fn mark_dimensions(rank: usize, dimensions: &[isize]) -> Result<Vec<bool>> {
    let mut is_reduced = vec![dimensions.is_empty(); rank.max(1)];
    for &dimension in dimensions {
        let index = if dimension < 0 { dimension + is_reduced.len() as isize } else { dimension };
        match usize::try_from(index).ok().and_then(|index| is_reduced.get_mut(index)) {
            Some(mark) if !*mark => *mark = true,
            Some(_) => return reject(format!("dimension {dimension} is listed twice")),
            None => {
                return Err(
                    PyIndexError::new_err(format!("dimension {dimension} is out of range for rank {rank}")).into()
                );
            }
        }
    }
    is_reduced.truncate(rank);
    Ok(is_reduced)
}

/// A grouping whose columns are the `reduced` dimensions, if there is one that needs no copy.
fn find_grouping(x: &Tensor<'_>, reduced: Range<usize>) -> Option<Grouping> {
    let (start, inner) = (reduced.start, reduced.end..x.get_rank());
    let mut candidates = (0..=start).map(|split| match x.shape[inner.clone()].iter().product() {
        1usize => [0..split, split..start, reduced.clone()],
        _ => [0..start, inner.clone(), reduced.clone()],
    });
    candidates.find(|grouping| x.find_layout(grouping.clone()).is_some())
}

/// The tensor as rows for `reduction`, in the order of its other dimensions.
fn view_as_rows<'py>(x: Tensor<'py>, is_reduced: &[bool], reduction: Reduction) -> Result<Matrix<'py>> {
    let (mut order, reduced): (Vec<_>, Vec<_>) = (0..x.get_rank()).partition(|&index| !is_reduced[index]);
    let (kept_count, start) = (order.len(), reduced.first().copied().unwrap_or(0));
    let span = start..start + reduced.len();
    let grouping = reduced.iter().copied().eq(span.clone()).then(|| find_grouping(&x, span)).flatten();
    if let Some(layout) = grouping.and_then(|grouping| x.find_layout(grouping))
        && (reduction.is_single_sum() || layout.strides().1 == 1)
    {
        return Ok(Matrix { tensor: x, layout });
    }
    order.extend(reduced);
    let copy = Tensor::new(x.name, x.object.call_method1("permute", (order,))?.call_method0("contiguous")?)?;
    copy.into_matrix(|copy| [0..0, 0..kept_count, kept_count..copy.get_rank()])
}

struct Operands<'py> {
    x: Matrix<'py>,
    y: Matrix<'py>,
    parameters: [Option<Matrix<'py>>; 2],
    statistics: Option<[Matrix<'py>; 2]>,
}

/// A new tensor of this `shape`, as the dense output of `reduction` on `x`.
fn allocate_output<'py>(
    x: &Matrix<'py>,
    reduction: Reduction,
    shape: &[usize],
    dtype: Option<&Object<'py>>,
) -> Result<Matrix<'py>> {
    Ok(Matrix { tensor: x.tensor.allocate("the result", shape, dtype)?, layout: reduction.output_layout(x.layout) })
}

impl Operands<'_> {
    fn run(&self, reduction: Reduction) -> Result<()> {
        let Self { x, y, parameters: [weight, bias], statistics } = self;
        let Backend::Gpu(stream) = Backend::select(&x.tensor)? else {
            let (weight, bias) =
                (view_optional(weight, Matrix::view_on_host)?, view_optional(bias, Matrix::view_on_host)?);
            let result = reference::reduce_rows(
                reduction,
                &x.view_on_host()?,
                y.tensor.element,
                weight.as_ref(),
                bias.as_ref(),
            )?;
            for (matrix, column) in statistics.iter().flatten().zip(result.statistics.iter().flatten()) {
                matrix.store_on_host(column)?;
            }
            return Ok(y.store_on_host(&result.y)?);
        };
        let mut output = ReductionOutput::new(y.view_mut()?);
        output = view_optional(weight, Matrix::view)?.into_iter().fold(output, ReductionOutput::weight);
        output = view_optional(bias, Matrix::view)?.into_iter().fold(output, ReductionOutput::bias);
        if let Some([mean, inverse_deviation]) = statistics {
            output = output.keep_mean(mean.view_mut()?).keep_inverse_deviation(inverse_deviation.view_mut()?);
        }
        with_workspace(&x.tensor, reduction.workspace_size(x.view()?)?, |workspace| {
            gemm_bi::reduce_rows(&stream, reduction, x.view()?, output, workspace)
        })
    }
}

/// Applies a reduction over the `dimensions` of `x`, whose elements it indexes in row-major order. The result is
/// contiguous. An elementwise reduction takes only the last dimension.
#[pyfunction]
#[pyo3(signature = (name, x, dimensions, keepdim = false, out_dtype = None, correction = 0.0))]
pub fn reduce<'py>(
    name: &str,
    x: Object<'py>,
    dimensions: Option<Vec<isize>>,
    keepdim: bool,
    out_dtype: Option<Object<'py>>,
    correction: f64,
) -> Result<Object<'py>> {
    let (reduction, x) = (parse_reduction(name, correction)?, Tensor::new("x", x)?);
    let is_reduced = mark_dimensions(x.get_rank(), &dimensions.unwrap_or_default())?;
    if reduction.is_elementwise() && !is_reduced.is_sorted() {
        return reject(format!("{name} is over a dimension that is not the last"));
    }
    let get_output_extent = |(&extent, &is_reduced): (&usize, &bool)| match is_reduced && !reduction.is_elementwise() {
        true => keepdim.then_some(1),
        false => Some(extent),
    };
    let shape = Vec::from_iter(x.shape.iter().zip(&is_reduced).filter_map(get_output_extent));
    let x = view_as_rows(x, &is_reduced, reduction)?;
    let y = allocate_output(&x, reduction, &shape, out_dtype.as_ref())?;
    let operands = Operands { x, y, parameters: [None, None], statistics: None };
    operands.run(reduction)?;
    Ok(operands.y.tensor.object)
}

/// RMSNorm or LayerNorm over the last dimensions of `x`. Returns the result, the means and the inverse deviations.
#[pyfunction]
pub fn normalize<'py>(
    name: &str,
    x: Object<'py>,
    normalized_shape: Vec<usize>,
    parameters: [Option<Object<'py>>; 2],
    epsilon: f64,
    accumulator_dtype: Object<'py>,
) -> Result<(Object<'py>, Object<'py>, Object<'py>)> {
    let (reduction, x) = (parse_reduction(name, epsilon)?, Tensor::new("x", x)?);
    if normalized_shape.is_empty() || !x.shape.ends_with(&normalized_shape) {
        return reject(format!("x has shape {:?}, but must end with {normalized_shape:?}", x.shape));
    }
    let wrap_parameter = |name, object| match x.wrap_operand(name, object)? {
        tensor if tensor.shape == normalized_shape => tensor.into_matrix(|tensor| [0..0, 0..0, 0..tensor.get_rank()]),
        tensor => reject(format!("{name} has shape {:?}, but must have {normalized_shape:?}", tensor.shape)),
    };
    let [weight, bias] = parameters;
    let parameters = [
        weight.map(|weight| wrap_parameter("the weight", weight)).transpose()?,
        bias.map(|bias| wrap_parameter("the bias", bias)).transpose()?,
    ];
    let (shape, kept_count) = (x.shape.clone(), x.get_rank() - normalized_shape.len());
    let statistics_shape = [&shape[..kept_count], &vec![1; normalized_shape.len()]].concat();
    let x = view_as_rows(x, &Vec::from_iter((0..shape.len()).map(|index| index >= kept_count)), reduction)?;
    let allocate_statistic = || allocate_output(&x, Reduction::Mean, &statistics_shape, Some(&accumulator_dtype));
    let (y, statistics) =
        (allocate_output(&x, reduction, &shape, None)?, [allocate_statistic()?, allocate_statistic()?]);
    let [mean, inverse_deviation] = statistics.each_ref().map(|matrix| matrix.tensor.object.clone());
    let operands = Operands { x, y, parameters, statistics: Some(statistics) };
    operands.run(reduction)?;
    Ok((operands.y.tensor.object, mean, inverse_deviation))
}
