//! The FixedPoint mode's sum of one segment. `docs/fixed-point.md` states it in words, and `tests/host/fixed_point.rs`
//! as a plain loop.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::integer_gemm::{IntegerMatrix, MAX_K, multiply_add};
use super::k_reduction::{LANES, split_range};
use super::matrix::HostMatrix;
use super::tile::Tile;
use crate::problem::error::{Result, allocate_vec};
use crate::problem::fixed_point::{get_max_integer, get_slice_count};
use crate::problem::layout::Order;
use crate::problem::tensor_core::power_of_two;

/// The terms of an integer in A (0) or B (1), whose dot product is the sum of the slice products that the mode keeps.
///
/// With three slices and in units of 2¹⁶, that sum is `(256·a₀ + a₁)(256·b₀ + b₁) + a₀·b₂ + a₂·b₀`.
#[inline(always)]
fn get_terms<const TERM_COUNT: usize>(operand: usize, integer: i32) -> [i16; TERM_COUNT] {
    let (high, low) = ((integer.wrapping_add(0x8080) >> 16) as i16, i16::from(integer as i8));
    std::array::from_fn(|index| match index {
        _ if TERM_COUNT == 1 => integer as i16,
        0 => (integer.wrapping_add(0x80) >> 8) as i16,
        _ if index == operand + 1 => high,
        _ => low,
    })
}

/// Rounds `value · scale` to nearest even. The addition leaves the integer in the significand's low bits.
#[inline(always)]
fn round_to_integer(value: f32, scale: f64) -> i32 {
    (f64::from(value) * scale + (3u64 << 51) as f64).to_bits() as i32
}

/// A tile's rows of A (`index` 0) or of the transpose of B (1).
struct Operand<'a> {
    index: usize,
    matrix: &'a HostMatrix<'a>,
    batch_index: usize,
    rows: Range<usize>,
    /// For each row. It is NaN if the row is not finite.
    scales: Vec<f64>,
    line_buffer: Vec<f32>,
}

impl<'a> Operand<'a> {
    fn new(tile: &Tile<'a>, index: usize, k_range: &Range<usize>) -> Result<Self> {
        let (matrix, rows) = [(tile.a, &tile.rows), (tile.b_transposed, &tile.cols)][index];
        let mut line_buffer = allocate_vec(k_range.len().min(MAX_K).max(rows.len()), 0.0)?;
        // The bits of magnitudes order as the magnitudes do, and those of a NaN are above all others.
        let (mut maxima, get_bits) = (allocate_vec(rows.len(), 0)?, |value: &f32| value.abs().to_bits());
        dispatch!(Level::new(), _simd => if matrix.layout().order == Order::RowMajor {
            for (row, max) in rows.clone().zip(&mut maxima) {
                for chunk in split_range(k_range.clone(), MAX_K) {
                    for value in matrix.read_line(tile.batch_index, row, chunk, &mut line_buffer) {
                        *max = get_bits(value).max(*max);
                    }
                }
            }
        } else {
            for k in k_range.clone() {
                let values = matrix.read_line(tile.batch_index, k, rows.clone(), &mut line_buffer);
                for (max, value) in maxima.iter_mut().zip(values) {
                    *max = get_bits(value).max(*max);
                }
            }
        });
        let (mut scales, limit) = (allocate_vec(rows.len(), f64::NAN)?, f64::from(get_max_integer(matrix.element())));
        for (scale, max) in scales.iter_mut().zip(maxima) {
            // A row of zeros may have any scale.
            let max = f64::from(f32::from_bits(max.max(1)));
            if max.is_finite() {
                // The difference of the bits borrows from the exponent if the limit has the smaller significand.
                *scale = power_of_two(((limit.to_bits() as i64 - max.to_bits() as i64) >> 52) as i32);
            }
        }
        Ok(Self { index, matrix, batch_index: tile.batch_index, rows: rows.clone(), scales, line_buffer })
    }

    /// Writes the terms of `chunk`: the first term of every element, then the second, and so on.
    fn convert_chunk<const TERM_COUNT: usize>(&mut self, chunk: Range<usize>, terms: &mut IntegerMatrix) {
        let Self { index: operand, matrix, batch_index, ref rows, ref scales, ref mut line_buffer } = *self;
        dispatch!(Level::new(), _simd => if matrix.layout().order == Order::RowMajor {
            for ((row, &scale), terms) in rows.clone().zip(scales).zip(terms.iterate_rows_mut()) {
                let values = matrix.read_line(batch_index, row, chunk.clone(), line_buffer);
                for index in 0..TERM_COUNT {
                    for (term, &value) in terms[index * chunk.len()..].iter_mut().zip(values) {
                        *term = get_terms::<TERM_COUNT>(operand, round_to_integer(value, scale))[index];
                    }
                }
            }
        } else {
            for (offset, k) in chunk.clone().enumerate() {
                let values = matrix.read_line(batch_index, k, rows.clone(), line_buffer);
                for ((&value, &scale), terms) in values.iter().zip(scales).zip(terms.iterate_rows_mut()) {
                    let element_terms = get_terms::<TERM_COUNT>(operand, round_to_integer(value, scale));
                    for (index, term) in element_terms.into_iter().enumerate() {
                        terms[index * chunk.len() + offset] = term;
                    }
                }
            }
        })
    }
}

/// Writes the sums of the segment `k_range` to the tile's `accumulators`.
pub(super) fn reduce_segment(tile: &Tile<'_>, k_range: Range<usize>, accumulators: &mut [[f32; LANES]]) -> Result<()> {
    let mut operands = [Operand::new(tile, 0, &k_range)?, Operand::new(tile, 1, &k_range)?];
    let (sums, unit) = match get_slice_count(tile.descriptor.input) {
        2 => (sum_products::<1>(&mut operands, k_range)?, 1.0),
        _ => (sum_products::<3>(&mut operands, k_range)?, 65_536.0),
    };
    operands.iter_mut().flat_map(|operand| &mut operand.scales).for_each(|scale| *scale = scale.recip());
    for ((row, cols), accumulators) in tile.list_vectors().zip(accumulators) {
        let (row, cols) = (row - tile.rows.start, cols.start - tile.cols.start..cols.end - tile.cols.start);
        let (sums, row_factor) = (&sums[row * tile.cols.len()..][cols.clone()], unit * operands[0].scales[row]);
        for ((accumulator, &sum), col_factor) in accumulators.iter_mut().zip(sums).zip(&operands[1].scales[cols]) {
            // The sum is below 2⁴⁷ and the factors are powers of two, so only the conversion to f32 rounds.
            *accumulator = (sum as f64 * row_factor * col_factor) as f32;
        }
    }
    Ok(())
}

fn sum_products<const TERM_COUNT: usize>(operands: &mut [Operand<'_>; 2], k_range: Range<usize>) -> Result<Vec<i64>> {
    let (chunk_k, [m, n]) = (MAX_K / TERM_COUNT, operands.each_ref().map(|operand| operand.rows.len()));
    let max_terms = k_range.len().min(chunk_k) * TERM_COUNT;
    let mut matrices = [IntegerMatrix::new(m, max_terms)?, IntegerMatrix::new(n, max_terms)?];
    let mut sums = allocate_vec(m * n, 0)?;
    for chunk in split_range(k_range, chunk_k) {
        for (operand, terms) in operands.iter_mut().zip(&mut matrices) {
            operand.convert_chunk::<TERM_COUNT>(chunk.clone(), terms);
        }
        multiply_add(&mut matrices, chunk.len() * TERM_COUNT, &mut sums);
    }
    Ok(sums)
}
