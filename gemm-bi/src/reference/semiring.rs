//! The semirings, in f64, which holds every value of their types. `csrc/common/semiring.cuh` repeats the operations.

use super::k_reduction::{LANES, split_range};
use super::tile::{Chunk, Tile};
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::math::Semiring;

fn select_min(a: f64, b: f64) -> f64 {
    if b < a || a.is_nan() || a == b && b.is_sign_negative() { b } else { a }
}

fn select_max(a: f64, b: f64) -> f64 {
    -select_min(-a, -b)
}

/// An i32's limits are its infinities.
fn map_limits_to_infinity(value: f64) -> f64 {
    match value {
        2_147_483_647.0.. => f64::INFINITY,
        ..=-2_147_483_648.0 => f64::NEG_INFINITY,
        _ => value,
    }
}

struct Operations {
    semiring: Semiring,
    accumulator: ElementType,
}

impl Operations {
    fn get_identity(&self) -> f64 {
        match self.semiring {
            Semiring::MinPlus | Semiring::MinMax => f64::INFINITY,
            Semiring::MaxPlus | Semiring::MaxMin => f64::NEG_INFINITY,
            Semiring::PlusMax | Semiring::OrAnd => 0.0,
        }
    }

    fn decode_value(&self, stored: f64) -> f64 {
        if self.accumulator == ElementType::I32 { map_limits_to_infinity(stored) } else { stored }
    }

    /// A sum of two f32 values that is rounded to f64 first still rounds as it would directly.
    fn add(&self, a: f64, b: f64) -> f64 {
        match self.accumulator {
            ElementType::F32 => ((a + b) as f32).into(),
            ElementType::I32 if (a + b).is_nan() => self.get_identity(),
            _ => self.decode_value(a + b),
        }
    }

    fn combine(&self, a: f64, b: f64) -> f64 {
        match self.semiring {
            Semiring::MinPlus | Semiring::MaxPlus => self.add(a, b),
            Semiring::MaxMin | Semiring::OrAnd => select_min(a, b),
            Semiring::MinMax | Semiring::PlusMax => select_max(a, b),
        }
    }

    fn reduce(&self, a: f64, b: f64) -> f64 {
        match self.semiring {
            Semiring::MinPlus | Semiring::MinMax => select_min(a, b),
            Semiring::MaxPlus | Semiring::MaxMin | Semiring::OrAnd => select_max(a, b),
            Semiring::PlusMax => self.add(a, b),
        }
    }
}

/// Unlike a scaled GEMM, a semiring keeps e5m2's infinity. Its encoding follows the maximum value's, and wins the tie.
fn encode(output: ElementType, value: f64) -> u64 {
    output.encode(value) + u64::from(output == ElementType::E5m2 && value.abs() >= 61_440.0)
}

/// The bits of the tile's elements, indexed as its accumulators are.
pub(super) fn compute_tile(semiring: Semiring, tile: &Tile<'_>) -> Result<Vec<[u64; LANES]>> {
    let GemmDescriptor { segment, input, output, .. } = *tile.descriptor;
    let operations = Operations { semiring, accumulator: input.accumulator() };
    let (mut running_accumulators, mut accumulators) = (tile.allocate(operations.get_identity())?, tile.allocate(0.0)?);
    if let Some(c) = tile.epilogue.c.filter(|_| tile.epilogue.beta != 0.0) {
        tile.for_each_element(|row, col, index, lane| {
            running_accumulators[index][lane] =
                operations.reduce(operations.get_identity(), operations.decode_value(tile.get_element(c, row, col)));
        });
    }
    let accumulate = |chunk: Chunk<'_, f64>, accumulators: &mut [f64; LANES]| {
        // A false term of OrAnd changes nothing, and its operands are usually sparse.
        let terms =
            chunk.row_terms.iter().zip(chunk.panel_terms).filter(|(a, _)| semiring != Semiring::OrAnd || **a != 0.0);
        for (&a, panel) in terms {
            for (sum, &b) in accumulators[..chunk.cols.len()].iter_mut().zip(panel) {
                *sum = operations.reduce(*sum, operations.combine(a, b));
            }
        }
    };
    for k_range in split_range(tile.k_range.clone(), segment) {
        accumulators.fill([operations.get_identity(); LANES]);
        tile.reduce(k_range, &mut accumulators, |_, value| operations.decode_value(value), accumulate)?;
        tile.for_each_element(|_, _, index, lane| {
            running_accumulators[index][lane] =
                operations.reduce(running_accumulators[index][lane], accumulators[index][lane]);
        });
    }
    let mut results = tile.allocate(0)?;
    tile.for_each_element(|_, _, index, lane| {
        let total = running_accumulators[index][lane];
        results[index][lane] =
            if semiring == Semiring::OrAnd { u64::from(total != 0.0) } else { encode(output, total) };
    });
    Ok(results)
}
