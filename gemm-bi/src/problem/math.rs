//! The math modes: the arithmetic of the K reduction.

use std::fmt;

use super::element::ElementType::{self, *};

/// How one step of the K reduction is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MathMode {
    /// One tensor-core step into an f32 accumulator. For bf16, f16 and fp8, and their default. fp8 accumulators are
    /// promoted to f32 after every 128 of K; the steps are native on sm_90, and as in `Widened` elsewhere.
    TensorCore,
    /// One `fma`, with the same bits on every GPU and the CPU. For 16 bits or more; the default for f32 and f64.
    Strict,
    /// One tensor-core step on f32 inputs rounded to 11 bits, to nearest even.
    Tf32,
    /// For fp8 on any GPU: the inputs are upcast exactly to f16, and take its steps. More accurate than native, and
    /// slower.
    Widened,
    /// An exact sum of products in i32. The default for 8-bit integers and int4. For bits it is the popcount of A AND
    /// B.
    Exact,
    /// For bits, and their default: the popcount of A XOR B.
    Xor,
    /// bf16x3 emulation of f32: six tensor-core products of its three bf16 pieces, promoted to f32 after every 64 of K.
    Split,
    /// Other operations in place of the sum and the product, with the same bits on every GPU and the CPU.
    Semiring(Semiring),
    /// For bf16, f16 and f32, on the int8 tensor cores, with the same bits on every GPU and the CPU. Within a segment,
    /// each row of A and column of B is rounded to 16-bit or 24-bit fixed point, and their products are summed exactly.
    /// Errors are relative to the row's and the column's largest magnitudes.
    FixedPoint,
}

/// `D[i, j]` reduces C and `combine(A[i, k], B[k, j])` over `k`. Each is named for its reduce, then its combine.
///
/// min and max skip a NaN and put −0 below +0. Narrow floats are computed in f32 and rounded once. The limits of i32
/// are its infinities, and its finite sums saturate. There is no alpha, bias or activation, and beta is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Semiring {
    /// Shortest paths. No path is +∞.
    MinPlus,
    /// Longest or likeliest paths. No path is −∞.
    MaxPlus,
    /// Widest paths. No path is −∞.
    MaxMin,
    /// Paths whose highest edge is lowest. No path is +∞.
    MinMax,
    /// A sum of maxima, in the order of any other sum.
    PlusMax,
    /// Reachability: 1 if some pair is both nonzero, else 0. For bool, and its default, and for u8.
    OrAnd,
}

impl MathMode {
    /// Every mode. A fingerprint holds a mode's index here.
    pub const ALL: [Self; 14] = {
        use {self::Semiring::*, MathMode::*};
        [
            TensorCore,
            Strict,
            Tf32,
            Widened,
            Exact,
            Xor,
            Split,
            Semiring(MinPlus),
            Semiring(MaxPlus),
            Semiring(MaxMin),
            Semiring(MinMax),
            Semiring(PlusMax),
            Semiring(OrAnd),
            FixedPoint,
        ]
    };

    /// The mode that `input` gets unless another is asked for.
    pub const fn default_for(input: ElementType) -> Self {
        match input {
            F32 | F64 => Self::Strict,
            B1 => Self::Xor,
            Bool => Self::Semiring(Semiring::OrAnd),
            _ if input.is_integer() => Self::Exact,
            _ => Self::TensorCore,
        }
    }

    /// Whether its bits differ from one generation of GPUs to the next.
    pub const fn follows_generation(self) -> bool {
        matches!(self, Self::TensorCore | Self::Tf32 | Self::Widened | Self::Split)
    }

    /// Its semiring, if it is one.
    pub const fn semiring(self) -> Option<Semiring> {
        if let Self::Semiring(semiring) = self { Some(semiring) } else { None }
    }

    /// Whether the order of its sums, and so the segment length, changes no bit.
    pub(crate) fn is_associative(self) -> bool {
        matches!(self, Self::Exact | Self::Xor | Self::Semiring(_)) && self != Self::Semiring(Semiring::PlusMax)
    }
}

impl fmt::Display for MathMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::TensorCore => "tensor",
            Self::Strict => "strict",
            Self::Tf32 => "tf32",
            Self::Widened => "widened",
            Self::Exact => "exact",
            Self::Xor => "xor",
            Self::Split => "split",
            Self::Semiring(Semiring::MinPlus) => "min_plus",
            Self::Semiring(Semiring::MaxPlus) => "max_plus",
            Self::Semiring(Semiring::MaxMin) => "max_min",
            Self::Semiring(Semiring::MinMax) => "min_max",
            Self::Semiring(Semiring::PlusMax) => "plus_max",
            Self::Semiring(Semiring::OrAnd) => "or_and",
            Self::FixedPoint => "fixed",
        })
    }
}
