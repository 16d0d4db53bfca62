//! The Split mode: each f32 as three bf16 pieces. `csrc/common/bf16x3.cuh` repeats each step.

use half::bf16;

use super::k_reduction::{KReduction, LANES};
use super::tensor_core::{Term, TermLanes};
use crate::problem::tensor_core::TensorCore;

/// The pairs of A's and B's pieces to multiply, smallest product first.
const PRODUCTS: [(usize, usize); 6] = [(2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)];

/// Largest first. A non-finite value goes in the last piece, which multiplies only the other operand's first piece;
/// that piece is zero only for a zero, and never infinite.
fn split_into_pieces(value: f32) -> [f32; 3] {
    if !value.is_finite() {
        return [1f32.copysign(value), 0.0, value];
    }
    let round = |value| bf16::from_f32(value).to_f32();
    let bounded = value.abs().clamp(bf16::MIN_POSITIVE_SUBNORMAL.to_f32(), bf16::MAX.to_f32()).copysign(value);
    let first = if value == 0.0 { value } else { round(bounded) };
    let second = round(value - first);
    [first, second, round(value - first - second)]
}

/// Each of its tensor-core K reductions is one block long.
pub(super) struct Split(pub TensorCore);

impl KReduction for Split {
    type Accumulator = f32;
    type Term = [Term; 3];
    type Vector = TermLanes<3>;

    fn convert_term(&self, input: f64) -> Self::Term {
        split_into_pieces(input as f32).map(|piece| self.0.make_term(piece))
    }

    fn accumulate(&self, row: &[Self::Term], panel: &[Self::Vector], accumulators: [f32; LANES]) -> [f32; LANES] {
        self.0.reduce_lanes(row, panel, &PRODUCTS, accumulators)
    }
}
