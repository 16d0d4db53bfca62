//! The element types that each mode and operand can have.

use super::descriptor::GemmDescriptor;
use super::element::ElementType::{self, *};
use super::math::{MathMode, Semiring};

impl MathMode {
    /// The types that it multiplies.
    pub const fn inputs(self) -> &'static [ElementType] {
        match self {
            Self::TensorCore => &[Bf16, F16, E4m3, E5m2],
            Self::Strict => &[Bf16, F16, F32, F64],
            Self::Tf32 | Self::Split => &[F32],
            Self::FixedPoint => &[Bf16, F16, F32],
            Self::Widened => &[E4m3, E5m2],
            Self::Exact => &[S8, U8, S4, U4, B1],
            Self::Xor => &[B1],
            Self::Semiring(Semiring::OrAnd) => &[Bool, U8],
            Self::Semiring(_) => &[F32, F64, I32, F16, Bf16, E4m3, E5m2],
        }
    }
}

impl GemmDescriptor {
    /// The types that B can have with this A.
    pub fn b_inputs(&self) -> &[ElementType] {
        match self.input {
            _ if !self.is_quantised() => std::slice::from_ref(&self.input),
            S8 | U8 => &[S8, U8],
            S4 | U4 => &[S4, U4],
            E4m3 | E5m2 => &[E4m3, E5m2],
            _ => &[B1],
        }
    }

    /// The types that D can have. With quantised inputs, an i32 D holds the exact sums, plus any C.
    pub fn outputs(&self) -> &[ElementType] {
        match (self.input, self.is_quantised()) {
            (Bf16, _) => &[Bf16, F32],
            (F16, _) => &[F16, F32],
            (E4m3 | E5m2, true) => &[F32, Bf16, F16, E4m3, E5m2],
            (E4m3, false) => &[E4m3, F32],
            (E5m2, false) => &[E5m2, F32],
            (B1, _) => &[I32],
            (_, true) => &[I32, F32, Bf16, F16, S8, U8, S4, U4],
            (_, false) => std::slice::from_ref(&self.input),
        }
    }

    /// The types that the bias can have.
    pub fn biases(&self) -> &[ElementType] {
        match self.input {
            _ if self.math.semiring().is_some() => &[],
            S8 | U8 | S4 | U4 => &[F32, I32, Bf16, F16],
            E4m3 | E5m2 => &[F32, Bf16, F16],
            B1 => &[],
            _ => self.outputs(),
        }
    }
}
