//! An exact GEMM of i16 matrices into i64, on the SIMD instruction that multiplies pairs of i16 into i32.
//!
//! Two such pairs can overflow i32. So each accumulator is kept twice: modulo 2³², and without the low 16 bits of each
//! addend. An addend is the sum of a *run* of 1, 2 or 4 pairs: the longest that the Cauchy–Schwarz inequality keeps
//! within i32 for the rows at hand.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, i16x16, i32x8, u32x8};

use super::k_reduction::split_range;
use crate::problem::error::{Result, allocate_vec};

/// The K of one call.
pub(super) const MAX_K: usize = 1024;
/// The rows of B whose accumulators fill AVX2's registers, beside one block of A.
const PANEL_ROWS: usize = 5;
const VECTOR_LENGTH: usize = 16;
const MAX_RUN_LENGTH: usize = 4;
/// K is padded to a multiple of this.
const BLOCK_LENGTH: usize = MAX_RUN_LENGTH * VECTOR_LENGTH;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Block([[i16; VECTOR_LENGTH]; MAX_RUN_LENGTH]);

/// A K-major matrix with no element of −32,768.
pub(super) struct IntegerMatrix {
    blocks: Vec<Block>,
    /// An odd count of blocks, so that a column's elements fall in different cache sets.
    row_stride: usize,
    /// For each row and runs of 2 and 4, at least a quarter of the largest squared norm of a run's elements.
    norm_bounds: Vec<[u32; 2]>,
}

impl IntegerMatrix {
    pub fn new(row_count: usize, max_k: usize) -> Result<Self> {
        let row_stride = max_k.div_ceil(BLOCK_LENGTH) | 1;
        Ok(Self {
            blocks: allocate_vec(row_count * row_stride, Block::zeroed())?,
            row_stride,
            norm_bounds: allocate_vec(row_count, [0; 2])?,
        })
    }

    /// The elements of each row, with padding.
    #[inline(always)]
    pub fn iterate_rows_mut(&mut self) -> impl Iterator<Item = &mut [i16]> {
        let row_length = self.row_stride * BLOCK_LENGTH;
        bytemuck::cast_slice_mut(&mut self.blocks).chunks_exact_mut(row_length)
    }

    #[inline(always)]
    fn get_row(&self, row: usize, block_count: usize) -> &[Block] {
        &self.blocks[row * self.row_stride..][..block_count]
    }

    /// Zeroes the padding after `k`, and computes the norm bounds.
    #[inline(always)]
    fn prepare<S: Simd>(&mut self, simd: S, k: usize) {
        self.iterate_rows_mut().for_each(|row| row[k..k.next_multiple_of(BLOCK_LENGTH)].fill(0));
        for row in 0..self.norm_bounds.len() {
            let mut maxima = [u32x8::splat(simd, 0); 2];
            for Block(vectors) in self.get_row(row, k.div_ceil(BLOCK_LENGTH)) {
                let mut half_sums = [u32x8::splat(simd, 0); 2];
                for (index, vector) in vectors.iter().enumerate() {
                    let vector = i16x16::load_array_ref(simd, vector);
                    half_sums[index / 2] += vector.pairwise_dot_product(vector).cast_unsigned() >> 2;
                }
                maxima = [maxima[0].max(half_sums[0]).max(half_sums[1]), maxima[1].max(half_sums[0] + half_sums[1])];
            }
            // Each shift dropped less than 1.
            self.norm_bounds[row] = [maxima[0].reduce_max() + 2, maxima[1].reduce_max() + 4];
        }
    }
}

/// Adds `a · bᵀ` over the first `k` columns, at most [`MAX_K`], to the row-major `sums`.
pub(super) fn multiply_add([a, b]: &mut [IntegerMatrix; 2], k: usize, sums: &mut [i64]) {
    let (block_count, n) = (k.div_ceil(BLOCK_LENGTH), b.norm_bounds.len());
    dispatch!(Level::new(), simd => {
        a.prepare(simd, k);
        b.prepare(simd, k);
        // A panel stays in the L1 cache while A streams past it.
        let mut panel = [[Block::zeroed(); PANEL_ROWS]; MAX_K / BLOCK_LENGTH];
        for cols in split_range(0..n, PANEL_ROWS) {
            let mut panel_bounds = [0; 2];
            for (index, col) in cols.clone().enumerate() {
                panel.iter_mut().zip(b.get_row(col, block_count)).for_each(|(blocks, block)| blocks[index] = *block);
                panel_bounds = [0, 1].map(|run| b.norm_bounds[col][run].max(panel_bounds[run]));
            }
            for (row, (sums, row_bounds)) in sums.chunks_exact_mut(n).zip(&a.norm_bounds).enumerate() {
                let fits_i32 = |run: usize| u64::from(row_bounds[run]) * u64::from(panel_bounds[run]) < 1 << 58;
                let (row, sums) = (a.get_row(row, block_count), &mut sums[cols.clone()]);
                if fits_i32(1) {
                    add_dot_products::<_, 4>(simd, row, &panel, sums);
                } else if fits_i32(0) {
                    add_dot_products::<_, 2>(simd, row, &panel, sums);
                } else {
                    add_dot_products::<_, 1>(simd, row, &panel, sums);
                }
            }
        }
    })
}

#[inline(always)]
fn add_dot_products<S: Simd, const RUN_LENGTH: usize>(
    simd: S,
    row: &[Block],
    panel: &[[Block; PANEL_ROWS]],
    sums: &mut [i64],
) {
    let zero = i32x8::splat(simd, 0);
    let (mut wrapped, mut high) = ([zero; PANEL_ROWS], [zero; PANEL_ROWS]);
    for (a, b) in row.iter().zip(panel) {
        for run in 0..MAX_RUN_LENGTH / RUN_LENGTH {
            for col in 0..PANEL_ROWS {
                let mut addend = zero;
                for index in run * RUN_LENGTH..(run + 1) * RUN_LENGTH {
                    let b = i16x16::load_array_ref(simd, &b[col].0[index]);
                    addend += i16x16::load_array_ref(simd, &a.0[index]).pairwise_dot_product(b);
                }
                wrapped[col] += addend;
                high[col] += addend >> 16;
            }
        }
    }
    for col in 0..PANEL_ROWS {
        if let Some(sum) = sums.get_mut(col) {
            // The addends' low halves total less than 2³², so their sum modulo 2³² is exact.
            let high = i64::from(high[col].reduce_sum()) << 16;
            *sum += high + i64::from(wrapped[col].reduce_sum().wrapping_sub(high as i32).cast_unsigned());
        }
    }
}
