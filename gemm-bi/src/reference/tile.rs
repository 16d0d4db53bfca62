//! One output tile of the reference. Its buffers have a fixed size limit, whatever the GEMM's shape.

use std::ops::Range;

use super::epilogue::Epilogue;
use super::k_reduction::{LANES, TermVector, split_range};
use super::matrix::HostMatrix;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::error::{Result, allocate_vec};

/// The K that is converted at once: a multiple of every MMA step and block of scales.
const CHUNK_K: usize = 256;

/// Indices are those of the whole operands.
pub(super) struct Tile<'a> {
    pub descriptor: &'a GemmDescriptor,
    pub a: &'a HostMatrix<'a>,
    pub b_transposed: &'a HostMatrix<'a>,
    pub epilogue: &'a Epilogue<'a>,
    /// The index in the batch, or of the group.
    pub batch_index: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub k_range: Range<usize>,
}

/// A chunk of K for one row and one panel of columns.
pub(super) struct Chunk<'a, Term, Vector = [Term; LANES]> {
    pub row: usize,
    pub cols: Range<usize>,
    pub k_begin: usize,
    pub row_terms: &'a [Term],
    pub panel_terms: &'a [Vector],
}

impl Tile<'_> {
    /// An element of an epilogue input, in which an extent of 1 is broadcast.
    pub fn get_element(&self, matrix: &HostMatrix<'_>, row: usize, col: usize) -> f64 {
        let layout = matrix.layout();
        let [index, row, col] = [(self.batch_index, layout.batch), (row, layout.rows), (col, layout.cols)]
            .map(|(index, extent)| index.min(extent - 1));
        matrix.element().decode(matrix.bits(index, row, col))
    }

    /// The row and the columns of each vector of accumulators, panel by panel.
    pub fn list_vectors(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        split_range(self.cols.clone(), LANES).flat_map(|cols| self.rows.clone().map(move |row| (row, cols.clone())))
    }

    /// One accumulator for each element, set to `value`.
    pub fn allocate<T: Copy>(&self, value: T) -> Result<Vec<[T; LANES]>> {
        allocate_vec(self.rows.len() * self.cols.len().div_ceil(LANES), [value; LANES])
    }

    /// Calls `visit(row, col, index, lane)` for each element, whose accumulator is at `[index][lane]`.
    pub fn for_each_element(&self, mut visit: impl FnMut(usize, usize, usize, usize)) {
        for (index, (row, cols)) in self.list_vectors().enumerate() {
            cols.enumerate().for_each(|(lane, col)| visit(row, col, index, lane));
        }
    }

    /// Calls `accumulate` for each chunk of `k_range`, in ascending order for each vector of `sums`.
    ///
    /// `convert` turns a value of A (0) or B (1) into a term.
    pub fn reduce<Term: Copy, Vector: TermVector<Term>, Accumulator>(
        &self,
        k_range: Range<usize>,
        accumulators: &mut [[Accumulator; LANES]],
        convert: impl Fn(usize, f64) -> Term,
        accumulate: impl Fn(Chunk<'_, Term, Vector>, &mut [Accumulator; LANES]),
    ) -> Result<()> {
        let (max_chunk_k, zero) = (k_range.len().min(CHUNK_K), convert(0, 0.0));
        let mut row_terms = allocate_vec(self.rows.len() * max_chunk_k, zero)?;
        let mut panel_terms = allocate_vec(max_chunk_k, Vector::splat(zero))?;
        for chunk in split_range(k_range, CHUNK_K) {
            for (row, terms) in self.rows.clone().zip(row_terms.chunks_mut(max_chunk_k)) {
                self.a.read_row(self.batch_index, row, chunk.clone(), |index, value| terms[index] = convert(0, value));
            }
            // A panel stays in cache while the rows stream past it.
            for (cols, accumulators) in
                split_range(self.cols.clone(), LANES).zip(accumulators.chunks_mut(self.rows.len()))
            {
                for (lane, col) in cols.clone().enumerate() {
                    let store = |index: usize, value| panel_terms[index].set_lane(lane, convert(1, value));
                    self.b_transposed.read_row(self.batch_index, col, chunk.clone(), store);
                }
                for ((row, terms), accumulators) in
                    self.rows.clone().zip(row_terms.chunks(max_chunk_k)).zip(accumulators)
                {
                    let (row_terms, panel_terms) = (&terms[..chunk.len()], &panel_terms[..chunk.len()]);
                    accumulate(
                        Chunk { row, cols: cols.clone(), k_begin: chunk.start, row_terms, panel_terms },
                        accumulators,
                    );
                }
            }
        }
        Ok(())
    }
}
