//! The Strict mode: one `fma` for each element of K.

use std::marker::PhantomData;

use multiversion::multiversion;

use super::activation::Real;
use super::k_reduction::{KReduction, LANES};

#[derive(Default)]
pub(super) struct Strict<T>(PhantomData<T>);

impl<T: Real> KReduction for Strict<T> {
    type Accumulator = T;
    type Term = T;
    type Vector = [T; LANES];

    fn convert_term(&self, input: f64) -> T {
        T::from_f64(input)
    }

    fn accumulate(&self, row: &[T], panel: &[[T; LANES]], accumulators: [T; LANES]) -> [T; LANES] {
        reduce_lanes(row, panel, accumulators)
    }
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn reduce_lanes<T: Real>(row: &[T], panel: &[[T; LANES]], mut accumulators: [T; LANES]) -> [T; LANES] {
    for (a, b) in row.iter().zip(panel) {
        for lane in 0..LANES {
            accumulators[lane] = a.mul_add(b[lane], accumulators[lane]);
        }
    }
    accumulators
}
