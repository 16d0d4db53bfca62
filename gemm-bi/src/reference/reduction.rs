//! The row reductions, operation for operation as in `csrc/reduce`.

use super::activation::{Real, exp_negated};
use super::k_reduction::split_range;
use super::matrix::HostMatrix;
use super::parallel;
use crate::problem::element::ElementType;
use crate::problem::error::{Result, allocate_vec};
use crate::problem::layout::Layout;
use crate::problem::reduction::Reduction;

/// What [`reduce_rows`] computes, row-major and dense.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReducedRows {
    /// The result.
    pub y: HostMatrix<'static>,
    /// For a normalization, the column of means and the column of inverse deviations.
    pub statistics: Option<[HostMatrix<'static>; 2]>,
}

/// Computes the bits of [`reduce_rows`](crate::reduce_rows), with a result of type `output`.
pub fn reduce_rows(
    reduction: Reduction,
    x: &HostMatrix<'_>,
    output: ElementType,
    weight: Option<&HostMatrix<'_>>,
    bias: Option<&HostMatrix<'_>>,
) -> Result<ReducedRows> {
    reduction.check_operands(x.shape(), output, [weight, bias].map(|matrix| matrix.map(HostMatrix::shape)))?;
    match x.element() {
        ElementType::F64 => compute::<f64>(reduction, x, output, weight, bias),
        _ => compute::<f32>(reduction, x, output, weight, bias),
    }
}

fn compute<T: Real>(
    reduction: Reduction,
    x: &HostMatrix<'_>,
    output: ElementType,
    weight: Option<&HostMatrix<'_>>,
    bias: Option<&HostMatrix<'_>>,
) -> Result<ReducedRows> {
    let layout = x.layout();
    let get_element = |matrix, row, index| T::from_f64(x.element().decode(x.bits(matrix, row, index)));
    let row_count = layout.batch * layout.rows;
    let mut summaries = allocate_vec(row_count, [T::zero(); 2])?;
    parallel::try_for_each(summaries.iter_mut().enumerate(), row_count, layout.cols, |(flat_row, summary)| {
        let get_value = |index| get_element(flat_row / layout.rows, flat_row % layout.rows, index);
        *summary = summarize_row(reduction, layout.cols, get_value);
        Ok(())
    })?;
    let y = HostMatrix::from_bits(output, reduction.output_layout(layout), |matrix, row, index| {
        let [shift, result] = summaries[matrix * layout.rows + row];
        let get_value = || get_element(matrix, row, index);
        let get_parameter = |parameter: &HostMatrix<'_>| T::from_f64(parameter.get_value(0, index));
        let value = match reduction {
            Reduction::Softmax => exp_negated(shift - get_value()) * result,
            Reduction::LogSoftmax => (get_value() - shift) - result,
            Reduction::RmsNorm { .. } | Reduction::LayerNorm { .. } => {
                let normalized = (get_value() - shift) * result;
                let scaled = weight.map_or(normalized, |weight| normalized * get_parameter(weight));
                bias.map_or(scaled, |bias| scaled + get_parameter(bias))
            }
            _ => result,
        };
        output.encode(value.into())
    })?;
    let build_column = |field: usize| {
        let (element, column) = (x.element().accumulator(), Layout { cols: 1, ..y.layout() });
        HostMatrix::from_bits(element, column, |matrix, row, _| {
            element.encode(summaries[matrix * layout.rows + row][field].into())
        })
    };
    let statistics = if reduction.epsilon().is_some() { Some([build_column(0)?, build_column(1)?]) } else { None };
    Ok(ReducedRows { y, statistics })
}

/// What an elementwise reduction subtracts from each element; then its factor or logarithm, or the row's one result.
fn summarize_row<T: Real>(reduction: Reduction, length: usize, get_value: impl Fn(usize) -> T) -> [T; 2] {
    use Reduction::*;
    let (zero, divisor) = (T::zero(), T::from_f64(reduction.get_divisor(length)));
    let sum_terms = |term: fn(T) -> T| sum_pairwise(length, &|index| term(get_value(index)));
    let get_inverse_deviation = |squares: T, epsilon| (squares / divisor + T::from_f64(epsilon)).sqrt().recip();
    match reduction {
        Sum | Mean => [zero, sum_terms(|value| value) / divisor],
        L1Norm => [zero, sum_terms(T::abs)],
        L2Norm => [zero, sum_terms(|value| value * value).sqrt()],
        RmsNorm { epsilon } => [zero, get_inverse_deviation(sum_terms(|value| value * value), epsilon)],
        Variance { .. } | StandardDeviation { .. } | LayerNorm { .. } => {
            let [mean, squares] = compute_moments(length, get_value);
            match reduction {
                LayerNorm { epsilon } => [mean, get_inverse_deviation(squares, epsilon)],
                Variance { .. } => [zero, squares / divisor],
                _ => [zero, (squares / divisor).sqrt()],
            }
        }
        LogSumExp | Softmax | LogSoftmax => match (reduction, compute_exponentials(length, get_value)) {
            (_, [maximum, _]) if !maximum.is_finite() => {
                [maximum, if reduction == LogSumExp { maximum } else { T::nan() }]
            }
            (Softmax, [maximum, sum]) => [maximum, sum.recip()],
            (LogSoftmax, [maximum, sum]) => [maximum, compute_log(sum)],
            (_, [maximum, sum]) => [zero, maximum + compute_log(sum)],
        },
    }
}

/// Adds adjacent pairs of terms, then pairs of those sums, and so on. A zero result is +0.
fn sum_pairwise<T: Real>(count: usize, get_term: &impl Fn(usize) -> T) -> T {
    fn sum_range<T: Real>(start: usize, count: usize, get_term: &impl Fn(usize) -> T) -> T {
        if count == 1 {
            return get_term(start);
        }
        let lower_count = count.next_power_of_two() / 2;
        sum_range(start, lower_count, get_term) + sum_range(start + lower_count, count - lower_count, get_term)
    }
    if count == 0 { T::zero() } else { sum_range(0, count, get_term) + T::zero() }
}

/// Calls `summarize` with the values of each chunk.
fn map_chunks<T, Summary>(
    length: usize,
    get_value: impl Fn(usize) -> T,
    summarize: fn(&[T]) -> Summary,
) -> Vec<Summary> {
    let chunks = split_range(0..length, Reduction::CHUNK_LENGTH);
    chunks.map(|indices| summarize(&Vec::from_iter(indices.map(&get_value)))).collect()
}

/// The mean, and the sum of squared deviations from it.
fn compute_moments<T: Real>(length: usize, get_value: impl Fn(usize) -> T) -> [T; 2] {
    let chunks = map_chunks(length, get_value, |values| {
        let (count, sum) = (T::from_f64(values.len() as f64), sum_pairwise(values.len(), &|index| values[index]));
        let get_deviation = |index: usize| values[index] - sum / count;
        [count, sum, sum_pairwise(values.len(), &|index| get_deviation(index) * get_deviation(index))]
    });
    let mean = sum_pairwise(chunks.len(), &|index| chunks[index][1]) / T::from_f64(length as f64);
    let get_squares = |index: usize| {
        let [count, sum, squares] = chunks[index];
        let deviation = sum / count - mean;
        // A single chunk is not merged, which matters if its sum overflows.
        if chunks.len() == 1 { squares } else { count.mul_add(deviation * deviation, squares) }
    };
    [mean, sum_pairwise(chunks.len(), &get_squares)]
}

/// The maximum, and the sum of `exp(x − maximum)`.
fn compute_exponentials<T: Real>(length: usize, get_value: impl Fn(usize) -> T) -> [T; 2] {
    let chunks = map_chunks(length, get_value, |values| {
        let maximum = find_maximum(values.iter().copied());
        [maximum, sum_pairwise(values.len(), &|index| exp_negated(maximum - values[index]))]
    });
    let maximum = find_maximum(chunks.iter().map(|chunk| chunk[0]));
    [maximum, sum_pairwise(chunks.len(), &|index| chunks[index][1] * exp_negated(maximum - chunks[index][0]))]
}

/// NaN if any value is.
fn find_maximum<T: Real>(values: impl Iterator<Item = T>) -> T {
    values.fold(T::neg_infinity(), |maximum, value| if value > maximum || value.is_nan() { value } else { maximum })
        + T::zero()
}

fn compute_log<T: Real>(mut x: T) -> T {
    let mut exponent = T::zero();
    while x > T::from_f64(std::f64::consts::SQRT_2) {
        (x, exponent) = (x * T::from_f64(0.5), exponent + T::one());
    }
    let z = (x - T::one()) / (x + T::one());
    let coefficients = (0..if size_of::<T>() == 4 { 5 } else { 11 }).map(|index| 2.0 / f64::from(2 * index + 1));
    let series = coefficients.rfold(T::zero(), |series, coefficient| series.mul_add(z * z, T::from_f64(coefficient)));
    exponent.mul_add(T::from_f64(std::f64::consts::LN_2), z * series)
}
