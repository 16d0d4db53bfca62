//! The exact modes: a plain loop over integers.

use multiversion::multiversion;

use super::k_reduction::{KReduction, LANES};

pub(super) struct Exact {
    pub uses_xor: bool,
}

impl KReduction for Exact {
    /// It holds every i32.
    type Accumulator = f64;
    type Term = i16;
    type Vector = [i16; LANES];

    fn convert_term(&self, input: f64) -> i16 {
        input as i16
    }

    fn accumulate(&self, row: &[i16], panel: &[[i16; LANES]], previous: [f64; LANES]) -> [f64; LANES] {
        let accumulators = reduce_lanes(self.uses_xor, row, panel);
        std::array::from_fn(|lane| previous[lane] + f64::from(accumulators[lane]))
    }
}

/// The limit on K keeps the accumulators from wrapping.
#[multiversion(targets("x86_64+avx2"))]
fn reduce_lanes(uses_xor: bool, row: &[i16], panel: &[[i16; LANES]]) -> [i32; LANES] {
    let mut accumulators = [0i32; LANES];
    for (&a, b) in row.iter().zip(panel) {
        for lane in 0..LANES {
            let (a, b) = (i32::from(a), i32::from(b[lane]));
            accumulators[lane] = accumulators[lane].wrapping_add(if uses_xor { a ^ b } else { a.wrapping_mul(b) });
        }
    }
    accumulators
}
