//! The parameters of each generation's tensor cores.

use super::descriptor::GemmDescriptor;
use super::element::ElementType;
use super::generation::Generation;
use super::math::MathMode;

/// What a tensor core multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorInput {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// f32 with 11 bits of precision.
    Tf32,
    /// fp8 with 4 exponent bits, on sm_89 or through `wgmma`.
    E4m3,
    /// fp8 with 5 exponent bits, likewise.
    E5m2,
}

/// One generation's tensor core, for one input type.
#[derive(Clone, Copy, Debug)]
pub struct TensorCore {
    /// Products summed at once.
    pub(crate) block: usize,
    /// Bits kept below the largest exponent while summing.
    pub(crate) aligned_bits: i32,
    /// Fraction bits kept of the sum.
    pub(crate) result_bits: i32,
    /// The lower bound of the maximum exponent.
    pub(crate) floor: i32,
    pub(crate) min_exponent: i32,
}

#[inline]
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}

impl TensorCore {
    /// The model of `generation` for `input`. Blackwell's native fp8 is not modelled, and gets Hopper's parameters.
    pub fn new(generation: Generation, input: TensorInput) -> Self {
        let (block, aligned_bits, floor) = match generation {
            Generation::Ampere => (8, 24, -132),
            Generation::Hopper | Generation::Blackwell => (16, 25, -133),
        };
        let half = Self { block, aligned_bits, result_bits: 23, floor, min_exponent: -126 };
        let fp8 = Self { block: 2 * block, aligned_bits: 13, result_bits: 13, ..half };
        match input {
            TensorInput::Bf16 => half,
            TensorInput::F16 => Self { min_exponent: -14, ..half },
            TensorInput::Tf32 => Self { block: block / 2, ..half },
            TensorInput::E4m3 => Self { min_exponent: -6, ..fp8 },
            TensorInput::E5m2 => Self { min_exponent: -14, ..fp8 },
        }
    }

    /// The models that read A and B, which differ only in their subnormals; `None` if the mode has no tensor core.
    pub(crate) fn of(generation: Generation, descriptor: &GemmDescriptor) -> Option<[Self; 2]> {
        let native = descriptor.math == MathMode::TensorCore && generation == Generation::Hopper;
        let model = |element| {
            let input = match element {
                ElementType::Bf16 => TensorInput::Bf16,
                ElementType::F32 if descriptor.math == MathMode::Split => TensorInput::Bf16,
                ElementType::F32 => TensorInput::Tf32,
                ElementType::E4m3 if native => TensorInput::E4m3,
                ElementType::E5m2 if native => TensorInput::E5m2,
                _ => TensorInput::F16,
            };
            Self::new(generation, input)
        };
        descriptor.math.follows_generation().then(|| [descriptor.input, descriptor.b_input].map(model))
    }

    /// A step's K, its error as a fraction of the magnitudes summed, and its error from underflow.
    pub(crate) fn get_step_bound(&self) -> (usize, f64, f64) {
        let alignment_error = (self.block + 1) as f64 * power_of_two(-self.aligned_bits);
        let truncation_error = power_of_two(-self.result_bits);
        (self.block, alignment_error + truncation_error, (alignment_error + truncation_error) * power_of_two(-126))
    }
}
