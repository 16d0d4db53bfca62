//! The MLP epilogues, and the descriptors that they accept.

use super::descriptor::{Activation, GemmDescriptor, Ragged};
use super::error::{Error, Result};
use super::guarantee::{Fingerprint, Invariance, PrecisionGuarantee};
use super::layout::{Layout, Order};
use super::shape::Shape;

/// An epilogue that multiplies a GEMM's unrounded result by a second matrix, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MlpEpilogue {
    /// `D = act(A·B) ⊙ (A·B_up)`. Its pre-activation is `m × 2n`: `A·B`, and then `A·B_up`.
    Gate,
    /// `D = (A·B) ⊙ act′(Z)`: the gradient of a pre-activation Z, if `A·B` is that of `act(Z)`.
    ActivationGradient,
    /// The same for a gate's pre-activation `Z = [G, U]`: `D = [(A·B) ⊙ U ⊙ act′(G), (A·B) ⊙ act(G)]`.
    GateGradient,
}

impl MlpEpilogue {
    /// Every epilogue.
    pub const ALL: [Self; 3] = [Self::Gate, Self::ActivationGradient, Self::GateGradient];

    /// The gradient whose pre-activation has `width` columns, where B has `n`.
    pub(crate) fn for_gradient(n: usize, width: usize) -> Self {
        if n > 0 && Some(width) == n.checked_mul(2) { Self::GateGradient } else { Self::ActivationGradient }
    }

    /// The dense layout of the pre-activation: a gate's optional output, or a gradient's input.
    pub fn pre_activation_layout(self, descriptor: &GemmDescriptor) -> Layout {
        if self == Self::ActivationGradient { descriptor.d_layout() } else { descriptor.to_stacked().d_layout() }
    }

    /// D's dense layout.
    pub fn d_layout(self, descriptor: &GemmDescriptor) -> Layout {
        if self == Self::Gate { descriptor.d_layout() } else { self.pre_activation_layout(descriptor) }
    }

    pub(crate) fn validate(self, descriptor: &GemmDescriptor) -> Result<()> {
        descriptor.validate()?;
        if self != Self::ActivationGradient {
            descriptor.to_stacked().validate()?;
        }
        reject_features([
            ("inputs of 8 bits or fewer", descriptor.input.is_quantised()),
            ("a semiring", descriptor.math.semiring().is_some()),
            ("packed weights", descriptor.weights.is_some()),
            ("a bias", descriptor.bias.is_some()),
            ("indirect operands", descriptor.indirect),
            ("groups along K", descriptor.ragged == Some(Ragged::K)),
            ("a column-major D", descriptor.d_order == Order::ColMajor),
        ])
    }

    /// A gradient reads a pre-activation of any type that the forward pass can write.
    pub(crate) fn check_gradient_input(self, descriptor: &GemmDescriptor, z: Shape) -> Result<()> {
        let element = if descriptor.outputs().contains(&z.element) { z.element } else { descriptor.input };
        z.check("Z", element, self.pre_activation_layout(descriptor))
    }

    /// `guarantee` is that of the ordinary GEMM with the same descriptor.
    pub(crate) fn extend_guarantee(self, guarantee: PrecisionGuarantee) -> PrecisionGuarantee {
        use Invariance::{Batch, Columns, Grouping, Run, Schedule};
        PrecisionGuarantee {
            invariances: &[Batch, Grouping, Columns, Invariance::Layout, Schedule, Run],
            error_bound: None,
            // The digit for block scales uses only its lowest bit.
            fingerprint: Fingerprint(guarantee.fingerprint.0 | (self as u64 + 1) << 33),
            ..guarantee
        }
    }
}

impl GemmDescriptor {
    /// The GEMM on the gate and up weights together.
    pub(crate) fn to_stacked(self) -> Self {
        Self { n: self.n.saturating_mul(2), ..self }
    }

    /// The GEMM that computes the unrounded sums.
    pub(crate) fn to_sums(self) -> Self {
        self.with_output(self.input.accumulator()).with_activation(Activation::Identity)
    }
}

/// Rejects the first feature that is present.
pub(crate) fn reject_features<const COUNT: usize>(features: [(&str, bool); COUNT]) -> Result<()> {
    features.into_iter().try_for_each(|(feature, is_present)| {
        (!is_present).ok_or_else(|| {
            let cause = "run an ordinary GEMM, and apply the gate or the gradient to its result";
            Error::unsupported(format_args!("an MLP epilogue with {feature}"), cause)
        })
    })
}
