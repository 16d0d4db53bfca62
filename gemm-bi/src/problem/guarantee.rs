//! A plan's guarantees on its result's bits: invariances, error bound and fingerprint.

use std::fmt;

use super::descriptor::{Activation, GemmDescriptor};
use super::element::ElementType;
use super::fixed_point;
use super::generation::Generation;
use super::math::{MathMode, Semiring};
use super::tensor_core::TensorCore;

/// The hardware on which a result's bits are identical.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SameBitsOn {
    /// Every GPU, and the CPU reference.
    Everything,
    /// The GPUs that round as this generation does in the guarantee's `math`, and the CPU reference's model of it.
    Generation(Generation),
    /// GPUs of this compute capability. The CPU reference has no model of them.
    Unmodelled {
        /// The major number.
        major: u32,
        /// The minor number.
        minor: u32,
    },
}

/// Something that changes no bit of a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Invariance {
    /// M, a row's position, and the other rows.
    Batch,
    /// Whether a GEMM is alone, in a batch or in a group, and what the others hold.
    Grouping,
    /// N, a column's position, and the other columns.
    Columns,
    /// Major order, leading dimension and alignment.
    Layout,
    /// Kernel, tile, workspace and SM count.
    Schedule,
    /// The run, its stream, and graph capture.
    Run,
    /// Splitting K at segment boundaries, with the partials folded in order.
    Sharding,
}

/// Bounds an element's distance from the exact result, when nothing overflows or saturates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ErrorBound {
    /// The factor of `|alpha|·Σ|a·b| + |beta·c| + |bias|`. In tensor-core modes, a subnormal `a` or `b`
    /// counts there as the smallest normal number; in the Split mode, any but 0 counts as at least 2⁻¹¹⁰. Each product
    /// includes its scales. For `PlusMax` it is the factor of `Σ|max(a, b)| + |c|`. In the FixedPoint mode, each `a`
    /// counts as the largest magnitude of its row within its segment, and each `b` as that of its column.
    pub of_magnitudes: f64,
    /// The factor of the exact result's magnitude.
    pub of_result: f64,
    /// What underflow, or rounding to an integer, can add, for each unit of `1 + |alpha|`.
    pub underflow: f64,
}

impl ErrorBound {
    /// The largest error of an element with this sum of `magnitudes` and `exact` result.
    pub fn limit(&self, alpha: f64, magnitudes: f64, exact: f64) -> f64 {
        self.of_magnitudes * magnitudes + self.of_result * exact.abs() + self.underflow * (1.0 + alpha.abs())
    }

    fn new(descriptor: &GemmDescriptor, model: Option<TensorCore>) -> Self {
        let get_unit_roundoff = |element: ElementType| 0.5f64.powi(element.precision() as i32);
        let get_min_subnormal =
            |element: ElementType| 0.5f64.powi(-element.min_exponent()) * (2.0 * get_unit_roundoff(element));
        let (input, output) = (descriptor.input, descriptor.output);
        if output == ElementType::I32 || descriptor.math == MathMode::Semiring(Semiring::OrAnd) {
            return Self { of_magnitudes: 0.0, of_result: 0.0, underflow: 0.0 };
        }
        let accumulator = if input == ElementType::F64 { input } else { ElementType::F32 };
        if descriptor.math.semiring().is_some() && descriptor.math.is_associative() {
            // The sum of two weights is rounded, and then the result.
            let of_result = get_unit_roundoff(accumulator) + 1.01 * get_unit_roundoff(output);
            return Self { of_magnitudes: 0.0, of_result, underflow: get_min_subnormal(output) };
        }
        let segment_k = descriptor.k.min(descriptor.segment);
        let (accumulator_k, blocks) = descriptor
            .get_promotion_interval()
            .map_or((segment_k, 0), |block| (segment_k.min(block), segment_k.div_ceil(block)));
        let (step_k, step_error, step_underflow) = match model {
            // The five small products total less than a sixteenth of the magnitude.
            Some(model) if descriptor.math == MathMode::Split => {
                let (k, error, underflow) = model.get_step_bound();
                (k, 1.0625 * error, 6.0 * underflow)
            }
            Some(model) => model.get_step_bound(),
            // A segment's exact sum is rounded once.
            None if descriptor.math == MathMode::FixedPoint => {
                (descriptor.segment, get_unit_roundoff(accumulator), get_min_subnormal(accumulator))
            }
            None if input.is_integer() => (usize::MAX, get_unit_roundoff(accumulator), 0.0),
            None => (1, get_unit_roundoff(accumulator), get_min_subnormal(accumulator)),
        };
        let inputs = match descriptor.math {
            MathMode::Tf32 => 2.0 * 0.5f64.powi(11),
            // The three products that are omitted, and the bits of tiny values below bf16's last.
            MathMode::Split => 1.0625 * 0.5f64.powi(22),
            MathMode::FixedPoint => fixed_point::get_product_error(input),
            _ => 0.0,
        };
        // One rounding for each segment and block, for beta·C, for the bias, and for each product of scales.
        let roundings = (descriptor.segments() + blocks + if descriptor.is_quantised() { 5 } else { 2 }) as f64;
        let mut of_magnitudes =
            (inputs + accumulator_k.div_ceil(step_k) as f64 * step_error + roundings * get_unit_roundoff(accumulator))
                .exp_m1();
        let mut underflow =
            2.0 * (descriptor.k.div_ceil(step_k) as f64 * step_underflow + roundings * get_min_subnormal(accumulator));
        if !matches!(descriptor.activation, Activation::Identity | Activation::Relu) {
            // No activation's slope exceeds 1.13, and each is within eight roundings of its argument's magnitude.
            of_magnitudes = 1.13 * of_magnitudes + 8.0 * get_unit_roundoff(accumulator) * (1.0 + of_magnitudes);
            underflow *= 2.0;
        }
        let of_result = if output == accumulator || output.is_integer() { 0.0 } else { get_unit_roundoff(output) };
        Self {
            of_magnitudes: of_magnitudes * (1.0 + of_result),
            of_result,
            underflow: underflow + if output.is_integer() { 0.5 } else { get_min_subnormal(output) },
        }
    }
}

/// Names a plan's numerics. Two plans with equal fingerprints give equal bits for equal inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// Changes only if a release ever changes result bits.
    const CONTRACT: u64 = 1;

    fn new(descriptor: &GemmDescriptor, math: MathMode, hardware: SameBitsOn) -> Self {
        let hardware = match hardware {
            SameBitsOn::Everything => 0,
            SameBitsOn::Generation(Generation::Ampere) => 80,
            SameBitsOn::Generation(Generation::Hopper | Generation::Blackwell) => 90,
            SameBitsOn::Unmodelled { major, minor } => u64::from(major) * 10 + u64::from(minor),
        };
        Self::pack([
            (Self::CONTRACT, 4),
            (hardware, 12),
            (descriptor.input as u64, 4),
            (descriptor.b_input as u64, 4),
            (descriptor.output as u64, 4),
            (descriptor.block_scaled.into(), 4),
            (MathMode::ALL.iter().take_while(|&&other| other != math).count() as u64, 4),
            (descriptor.activation as u64, 4),
            (if math.is_associative() { 0 } else { descriptor.segment as u64 / 128 }, 24),
        ])
    }

    /// `index` is in [`Reduction::ALL`](crate::Reduction::ALL). No GEMM has this value in its hardware field.
    pub(crate) fn for_reduction(index: usize, input: ElementType, output: ElementType) -> Self {
        Self::pack([(Self::CONTRACT, 4), (0xFFF, 12), (input as u64, 8), (output as u64, 4), (index as u64, 36)])
    }

    /// Each field has separate hexadecimal digits, so a mismatch identifies the field.
    fn pack<const COUNT: usize>(fields: [(u64, u32); COUNT]) -> Self {
        Self(fields.into_iter().fold(0, |packed, (value, bits)| packed << bits | value & ((1 << bits) - 1)))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

/// A plan's guarantees on its results. Only the error bound depends on the shape.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PrecisionGuarantee {
    /// The arithmetic of the K reduction on this GPU.
    pub math: MathMode,
    /// The significand bits of each input that enter the products, which are exact. In the FixedPoint mode, only
    /// a row's or column's largest magnitude is sure to keep this many.
    pub input_precision: u32,
    /// The accumulator's type.
    pub accumulator: ElementType,
    /// The segment length: the K of one split-K slice.
    pub segment: usize,
    /// What changes no bit.
    pub invariances: &'static [Invariance],
    /// The hardware on which the bits are identical.
    pub same_bits_on: SameBitsOn,
    /// `None` on tensor cores that have no model, and with an MLP epilogue.
    pub error_bound: Option<ErrorBound>,
    /// For two processes to compare at start-up.
    pub fingerprint: Fingerprint,
}

impl PrecisionGuarantee {
    pub(crate) fn new(descriptor: &GemmDescriptor, major: u32, minor: u32) -> Self {
        use Invariance::*;
        let (same_bits_on, error_bound) = match (descriptor.math.follows_generation(), Generation::of(major, minor)) {
            (false, _) => (SameBitsOn::Everything, Some(ErrorBound::new(descriptor, None))),
            (true, Some(generation)) => {
                let model = TensorCore::of(generation, descriptor).map(|[model, _]| model);
                // In the mode that it runs, Blackwell has Hopper's bits.
                let generation = if generation == Generation::Blackwell { Generation::Hopper } else { generation };
                (SameBitsOn::Generation(generation), Some(ErrorBound::new(descriptor, model)))
            }
            (true, None) => (SameBitsOn::Unmodelled { major, minor }, None),
        };
        Self {
            math: descriptor.get_math_on(major),
            input_precision: match descriptor.math {
                MathMode::Tf32 => 11,
                MathMode::FixedPoint => {
                    descriptor.input.precision().min(fixed_point::get_max_integer(descriptor.input).ilog2())
                }
                _ => descriptor.input.precision(),
            },
            accumulator: descriptor.input.accumulator(),
            segment: descriptor.segment,
            invariances: &[Batch, Grouping, Columns, Layout, Schedule, Run, Sharding],
            same_bits_on,
            error_bound,
            fingerprint: Fingerprint::new(descriptor, descriptor.get_math_on(major), same_bits_on),
        }
    }
}
