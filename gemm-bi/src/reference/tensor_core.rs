//! A bit-exact model of the tensor cores. `docs/contract.md` states it in words, and `tests/host/tensor_core.rs` in
//! scalar integer arithmetic.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, i16x16, i32x16, u32x16};

use super::k_reduction::{KReduction, LANES, TermVector};
use crate::problem::tensor_core::{TensorCore, power_of_two};

/// An operand, and the exponent with which the tensor core aligns its products.
#[derive(Clone, Copy)]
pub(super) struct Term {
    value: f32,
    exponent: i16,
}

/// So low that a product with a zero never sets the alignment.
const ZERO_EXPONENT: i16 = -2000;
/// So high that every product with an infinity or NaN, even by a zero, leaves [`F32_EXPONENTS`].
const NON_FINITE_EXPONENT: i16 = 4000;
/// The alignment exponents at which no product, scale or result that matters overflows f32 or is subnormal.
const F32_EXPONENTS: [i32; 2] = [-90, 100];

/// `COUNT` terms for each lane, as a structure of arrays.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct TermLanes<const COUNT: usize> {
    values: [[f32; LANES]; COUNT],
    exponents: [[i16; LANES]; COUNT],
}

impl<const COUNT: usize> TermVector<[Term; COUNT]> for TermLanes<COUNT> {
    fn splat(terms: [Term; COUNT]) -> Self {
        Self { values: terms.map(|term| [term.value; LANES]), exponents: terms.map(|term| [term.exponent; LANES]) }
    }

    fn set_lane(&mut self, lane: usize, terms: [Term; COUNT]) {
        for (index, term) in terms.into_iter().enumerate() {
            (self.values[index][lane], self.exponents[index][lane]) = (term.value, term.exponent);
        }
    }
}

impl TensorCore {
    /// `c` plus the sum of the `products`, in one accumulator. The factors must be values of the input type, except
    /// that f32 values are rounded to tf32.
    pub fn dot(&self, products: impl IntoIterator<Item = (f32, f32)>, c: f32) -> f32 {
        let (row, panel): (Vec<_>, Vec<_>) =
            products.into_iter().map(|(a, b)| ([self.make_term(a)], TermLanes::splat([self.make_term(b)]))).unzip();
        let sum = self.accumulate(&row, &panel, [c; LANES])[0];
        if sum.is_nan() { f32::from_bits(0x7FFF_FFFF) } else { sum }
    }

    #[inline]
    pub(super) fn make_term(&self, input: f32) -> Term {
        if input.is_nan() {
            return Term { value: input, exponent: NON_FINITE_EXPONENT };
        }
        // Only f32 inputs have bits to round away.
        let bits = input.to_bits().wrapping_add(0xFFF + (input.to_bits() >> 13 & 1)) & !0x1FFF;
        let exponent = match bits << 1 {
            0 => ZERO_EXPONENT,
            0xFF00_0000 => NON_FINITE_EXPONENT,
            magnitude => ((magnitude >> 24) as i16 - 127).max(self.min_exponent as i16),
        };
        Term { value: f32::from_bits(bits), exponent }
    }

    /// Continues the K reduction in `c` over all of `row`, for each pair of a row's and a panel's term index in turn.
    pub(super) fn reduce_lanes<const COUNT: usize>(
        &self,
        row: &[[Term; COUNT]],
        panel: &[TermLanes<COUNT>],
        index_pairs: &[(usize, usize)],
        c: [f32; LANES],
    ) -> [f32; LANES] {
        dispatch!(Level::new(), simd => {
            let mut c = f32x16::load_array(simd, c);
            for &(a_index, b_index) in index_pairs {
                assert!(a_index < COUNT && b_index < COUNT);
                for (row, panel) in row.chunks(self.block).zip(panel.chunks(self.block)) {
                    let factors = row.iter().zip(panel).map(|(a, b)| (a[a_index], &b.values[b_index], &b.exponents[b_index]));
                    c = self.add_block(simd, factors, c);
                }
            }
            c.to_array()
        })
    }

    /// One step, in f32 and i32 if the exponents allow it. `factors` has A's term, and B's values and exponents.
    #[inline(always)]
    fn add_block<'a, S: Simd>(
        &self,
        simd: S,
        factors: impl Iterator<Item = (Term, &'a [f32; LANES], &'a [i16; LANES])> + Clone,
        c: f32x16<S>,
    ) -> f32x16<S> {
        let mut product_exponents = i16x16::splat(simd, ZERO_EXPONENT);
        for (a, _, b_exponents) in factors.clone() {
            product_exponents = product_exponents.max(i16x16::load_array_ref(simd, b_exponents) + a.exponent);
        }
        let ((low, high), zero_exponents) = (product_exponents.widen(), i32x16::splat(simd, ZERO_EXPONENT.into()));
        let c_exponents = ((c.to_bits() << 1) >> 24).cast_signed() - 127;
        let max_exponents = low.combine(high).max(c.simd_eq(0.0).select(zero_exponents, c_exponents));

        let exponents = max_exponents.max(F32_EXPONENTS[0]).min(F32_EXPONENTS[1]);
        let scale: f32x16<S> = ((i32x16::splat(simd, 127 + self.aligned_bits) - exponents) << 23).bitcast();
        // A block's aligned products fit an i32 together.
        let mut sum = i32x16::splat(simd, 0);
        for (a, b_values, _) in factors.clone() {
            sum += (f32x16::load_array_ref(simd, b_values) * a.value * scale).to_int::<i32x16<S>>();
        }
        let aligned_c: i32x16<S> = (c * scale).to_int();
        let total = sum + aligned_c;

        // Any scale serves a lane that has only zeros.
        let is_out_of_range = max_exponents.simd_ne(exponents) & max_exponents.simd_gt(i32::from(ZERO_EXPONENT / 2));
        if (is_out_of_range | ((total ^ sum) & (total ^ aligned_c)).simd_lt(0)).any_true() {
            std::hint::cold_path();
            return f32x16::load_array(simd, self.add_block_in_f64(factors, max_exponents.to_array(), c.to_array()));
        }
        // With the first bit that does not fit cleared, the conversion's rounding to nearest truncates.
        let magnitude = total.unsigned_abs();
        let truncated: f32x16<S> = (magnitude & !(magnitude >> 24)).cast_signed().to_float();
        let sign = total.cast_unsigned() & (1 << 31);
        let bits: u32x16<S> = truncated.to_bits() & (u32::MAX << (23 - self.result_bits)) & (u32::MAX >> 1) | sign;
        f32x16::from_bits(bits) * ((exponents + (127 - self.aligned_bits)) << 23).bitcast::<f32x16<S>>()
    }

    /// The same step for any operands. f64 holds every product and sum exactly, and propagates infinities and NaNs.
    #[inline(always)]
    fn add_block_in_f64<'a>(
        &self,
        factors: impl Iterator<Item = (Term, &'a [f32; LANES], &'a [i16; LANES])>,
        max_exponents: [i32; LANES],
        mut c: [f32; LANES],
    ) -> [f32; LANES] {
        let (mut lsb_exponents, mut scales, mut sums) = ([0; LANES], [0.0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            let floor = if c[lane] == 0.0 { self.floor } else { -126 };
            lsb_exponents[lane] = max_exponents[lane].max(floor).min(512).wrapping_sub(self.aligned_bits);
            scales[lane] = power_of_two(lsb_exponents[lane].wrapping_neg());
            sums[lane] = (f64::from(c[lane]) * scales[lane]).trunc();
        }
        for (a, b_values, _) in factors {
            for lane in 0..LANES {
                sums[lane] += (f64::from(a.value) * f64::from(b_values[lane]) * scales[lane]).trunc();
            }
        }
        for lane in 0..LANES {
            let exact = sums[lane] * power_of_two(lsb_exponents[lane]);
            let exponent = ((exact.to_bits() >> 52 & 0x7FF) as i32 - 1023).max(-126);
            let lsb_exponent = exponent.wrapping_sub(self.result_bits);
            let significand = (exact * power_of_two(lsb_exponent.wrapping_neg())).trunc();
            c[lane] = (significand * power_of_two(lsb_exponent)) as f32 + 0.0;
        }
        c
    }
}

impl KReduction for TensorCore {
    type Accumulator = f32;
    type Term = [Term; 1];
    type Vector = TermLanes<1>;

    #[inline]
    fn convert_term(&self, input: f64) -> Self::Term {
        [self.make_term(input as f32)]
    }

    fn accumulate(&self, row: &[Self::Term], panel: &[Self::Vector], accumulators: [f32; LANES]) -> [f32; LANES] {
        self.reduce_lanes(row, panel, &[(0, 0)], accumulators)
    }
}
