//! Seeded inputs that are the same on every machine.

use gemm_bi::reference::HostMatrix;
use gemm_bi::{ElementType, Layout};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use rayon::prelude::*;

/// The distribution of an input. Integers are uniform, except that some `Extreme` and `Special` rows hold only their
/// type's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// Bell-shaped around zero, with every significand bit in use.
    Normal,
    /// Uniform between 0 and 1, so that truncation errors add up.
    Positive,
    /// Finite rows of all magnitudes, from subnormal to nearly overflowing.
    Extreme,
    /// Like `Extreme`, plus rows of −0 and rows with a few infinities and NaNs.
    Special,
    /// Mostly zero bytes, so that two rows share a nonzero index about half of the time.
    Sparse,
}

/// Generates a dense row-major matrix. A row depends only on its index, so a smaller matrix is a prefix of a larger
/// one.
pub fn generate_matrix(
    distribution: Distribution,
    element: ElementType,
    rows: usize,
    cols: usize,
    seed: u64,
) -> HostMatrix<'static> {
    let (size, layout) = (element.size(), Layout::row_major(rows, cols).packed(element));
    let mut bytes = vec![0; rows * layout.leading * size];
    bytes.par_chunks_mut((layout.leading * size).max(1)).enumerate().for_each(|(row, bytes)| {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(row as u64);
        let row_kind = match distribution {
            Distribution::Normal | Distribution::Positive | Distribution::Sparse => 0,
            Distribution::Extreme => rng.next_u32() % 8,
            Distribution::Special => rng.next_u32() % 11,
        };
        for (index, bytes) in bytes.chunks_exact_mut(size).enumerate() {
            let subindices = 0..element.per_unit().min(cols - index * element.per_unit());
            let unit = subindices.fold(0, |unit, subindex| {
                unit | sample_element(distribution, element, row_kind, cols, &mut rng) << (subindex * element.bits())
            });
            bytes.copy_from_slice(&unit.to_le_bytes()[..size]);
        }
    });
    HostMatrix::from_bytes(bytes, element, layout).expect("the bytes were sized for the layout")
}

/// Generates end offsets of very uneven groups. Some are empty, and the last may end before `token_count`.
pub fn generate_uneven_offsets(group_count: usize, token_count: usize, seed: u64) -> Vec<i32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut ends: Vec<_> = (0..group_count)
        .map(|_| (rng.next_u64() as usize % (token_count + 1 + token_count / 4)).min(token_count) as i32)
        .collect();
    for index in (1..group_count).filter(|_| rng.next_u32() % 4 == 0) {
        ends[index] = ends[index - 1];
    }
    ends.sort();
    ends
}

/// Generates end offsets for random routing. A `hot_fraction` of the tokens goes to one group first.
pub fn generate_routed_offsets(group_count: usize, token_count: usize, hot_fraction: f64, seed: u64) -> Vec<i32> {
    let (mut rng, mut ends) = (ChaCha8Rng::seed_from_u64(seed), vec![0; group_count]);
    let (hot_tokens, hot_group) = ((hot_fraction * token_count as f64) as usize, group_count / 3);
    ends[hot_group] = hot_tokens as i32;
    for _ in hot_tokens..token_count {
        ends[rng.next_u64() as usize % group_count] += 1;
    }
    (1..group_count).for_each(|index| ends[index] += ends[index - 1]);
    ends
}

fn sample_element(
    distribution: Distribution,
    element: ElementType,
    row_kind: u32,
    cols: usize,
    rng: &mut ChaCha8Rng,
) -> u64 {
    if distribution == Distribution::Sparse {
        return if (rng.next_u32() as usize).is_multiple_of(cols.isqrt() + 1) { rng.next_u64() >> 56 } else { 0 };
    }
    if let Some(range) = element.range() {
        let limits = [*range.start(), *range.end()].map(|end| element.encode(end.into()));
        return match row_kind {
            3 | 4 => limits[row_kind as usize - 3],
            5 => limits[rng.next_u32() as usize % 2],
            0..=2 if element == ElementType::I32 => element.encode(f64::from(rng.next_u32() as i16)),
            _ => rng.next_u64() >> (64 - element.bits()),
        };
    }
    let [first, second, choice] = [(); 3].map(|()| rng.next_u64());
    let uniform = |bits: u64| (bits >> 11) as f64 / (1u64 << 53) as f64;
    if distribution == Distribution::Positive {
        return element.encode(uniform(first));
    }
    let value = uniform(first) + uniform(second) - uniform(first << 32) - uniform(second << 32);
    let encode_scaled = |exponent: i32| element.encode(value * f64::from_bits(((exponent + 1023) as u64) << 52));
    let (min_exponent, infinity) = (element.min_exponent(), element.encode(f64::INFINITY));
    let sign = first >> 63 << (8 * element.size() - 1);
    match row_kind {
        3 => encode_scaled(min_exponent),
        5 if element.is_fp8() => sign | infinity,
        // Elementwise products of two such rows straddle the limits of the accumulator's range.
        4 => encode_scaled(min_exponent / 2 - 5),
        5 => encode_scaled(-min_exponent / 2),
        6 => encode_scaled((choice % 21) as i32 - 10),
        7 if choice % 4 != 0 => sign,
        8 => element.encode(-0.0),
        9 | 10 if choice % cols as u64 == 0 => {
            // The canonical quiet NaN: `encode` returns the NaN with every fraction bit set.
            let quiet = infinity | 1 << (element.precision() - 2);
            let nan = if element.is_fp8() { element.encode(f64::NAN) } else { quiet };
            sign | [infinity, infinity, infinity - 1, infinity + 1, nan][second as usize % 5]
        }
        _ => encode_scaled(0),
    }
}
