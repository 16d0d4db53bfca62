//! The math modes as types, and the element types that each supports.
//!
//! The traits are sealed. They accept exactly the combinations that
//! [`GemmDescriptor::validate`](crate::GemmDescriptor::validate) accepts.

use std::fmt::Debug;

use half::{bf16, f16};

use crate::problem::element::ElementType;
use crate::problem::math::{MathMode, Semiring};
use crate::problem::storage::{B1x8, Bool, E4m3, E5m2, Element, S4x2, U4x2};

mod sealed {
    pub trait Sealed {}
}

/// A [`MathMode`] as a type.
pub trait Math: Copy + Debug + Default + PartialEq + Send + Sync + 'static + sealed::Sealed {
    /// The run-time mode. It is `None` for [`DefaultMath`], whose mode depends on the type of A.
    const MODE: Option<MathMode>;
}

/// The type of a bias: an [`Element`], or [`NoBias`].
pub trait OptionalBias: sealed::Sealed {
    /// The run-time type, if there is a bias.
    const BIAS_TYPE: Option<ElementType>;
}

/// The bias type of a GEMM that has no bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NoBias {}

impl sealed::Sealed for NoBias {}
impl OptionalBias for NoBias {
    const BIAS_TYPE: Option<ElementType> = None;
}

impl<T: Element> sealed::Sealed for T {}
impl<T: Element> OptionalBias for T {
    const BIAS_TYPE: Option<ElementType> = Some(T::TYPE);
}

/// The mode computes a GEMM whose operands have these types. Generic code needs only this bound:
///
/// ```
/// use gemm_bi::typed::math::{DefaultMath, Supports};
/// use gemm_bi::typed::{Linear, MatrixMut, MatrixRef};
/// use gemm_bi::{Element, Result, Stream, WeightLayout};
///
/// fn square<A: Element, D: Element>(stream: &Stream, a: MatrixRef<A>, d: MatrixMut<D>) -> Result<()>
/// where
///     DefaultMath: Supports<A, A, D>,
/// {
///     Linear::new(WeightLayout::InOut).forward(stream, a, a, d)
/// }
/// ```
pub trait Supports<A: Element, B: Element, D: Element, Bias: OptionalBias = NoBias>: Math {}

impl<M, A, B, D, Bias> Supports<A, B, D, Bias> for M
where
    M: Multiplies<A>,
    A: Element,
    B: BInputFor<A, M::Kind>,
    D: OutputFor<A, M::Kind> + AcceptsBias<Bias>,
    Bias: BiasFor<A, M::Kind>,
{
}

/// The mode multiplies matrices of `A`. See [`MathMode::inputs`].
#[diagnostic::on_unimplemented(
    message = "the math mode `{Self}` does not multiply `{A}` inputs",
    label = "unsupported type of A",
    note = "select another mode with `with_math`; `MathMode::inputs` lists each mode's input types"
)]
pub trait Multiplies<A: Element>: Math {
    /// [`SumOfProducts`] or [`OtherSemiring`]. With `A`, it determines the types of the other operands.
    type Kind: sealed::Sealed;
}

/// The kind of every mode but the semirings.
#[derive(Debug)]
pub enum SumOfProducts {}

/// The kind of the [`Semiring`] modes.
#[derive(Debug)]
pub enum OtherSemiring {}

/// B can have this type. See [`GemmDescriptor::b_inputs`](crate::GemmDescriptor::b_inputs).
#[diagnostic::on_unimplemented(
    message = "B cannot hold `{Self}` when A holds `{A}` in this math mode",
    label = "unsupported type of B",
    note = "B has A's type; a sum of products may also mix i8 with u8, S4x2 with U4x2, or E4m3 with E5m2"
)]
pub trait BInputFor<A: Element, Kind: sealed::Sealed>: Element {}

/// D can have this type. See [`GemmDescriptor::outputs`](crate::GemmDescriptor::outputs).
#[diagnostic::on_unimplemented(
    message = "the output cannot hold `{Self}` when A holds `{A}` in this math mode",
    label = "unsupported type of D",
    note = "`GemmDescriptor::outputs` lists the output types"
)]
pub trait OutputFor<A: Element, Kind: sealed::Sealed>: Element {}

/// The bias can have this type. See [`GemmDescriptor::biases`](crate::GemmDescriptor::biases).
#[diagnostic::on_unimplemented(
    message = "the bias cannot hold `{Self}` when A holds `{A}` in this math mode",
    label = "unsupported type of the bias",
    note = "`GemmDescriptor::biases` lists the bias types; semirings and B1x8 inputs take no bias"
)]
pub trait BiasFor<A: Element, Kind: sealed::Sealed>: OptionalBias {}

/// An output of this type takes a bias, or `Bias` is [`NoBias`].
#[diagnostic::on_unimplemented(
    message = "an output of `{Self}` takes no bias",
    label = "the bias holds `{Bias}`",
    note = "an i32 output holds the exact sums; add the bias as C, or use an f32 output"
)]
pub trait AcceptsBias<Bias: OptionalBias>: Element {}

impl<A: Element, Kind: sealed::Sealed> BiasFor<A, Kind> for NoBias {}
impl<D: Element> AcceptsBias<NoBias> for D {}

impl sealed::Sealed for SumOfProducts {}
impl sealed::Sealed for OtherSemiring {}

// Each table also becomes a constant, which the unit test compares with the run-time validation.

macro_rules! define_modes {
    ($($(#[$doc:meta])* $name:ident = $mode:expr => $($kind:ident [$($a:ty),+]),+;)+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct $name;

            impl sealed::Sealed for $name {}
            impl Math for $name {
                const MODE: Option<MathMode> = $mode;
            }
            $($(impl Multiplies<$a> for $name {
                type Kind = $kind;
            })+)+
        )+

        #[cfg(test)]
        const MODE_INPUTS: &[(Option<MathMode>, &str, ElementType)] =
            &[$($($(($name::MODE, stringify!($kind), <$a>::TYPE),)+)+)+];
    };
}

macro_rules! define_operands {
    ($($kind:ident, $a:ty => b: [$($b:ty),*], d: [$($d:ty),*], bias: [$($bias:ty),*];)+) => {
        $(
            $(impl BInputFor<$a, $kind> for $b {})*
            $(impl OutputFor<$a, $kind> for $d {})*
            $(impl BiasFor<$a, $kind> for $bias {})*
        )+

        #[cfg(test)]
        const OPERAND_TYPES: &[(&str, ElementType, [&[ElementType]; 3])] =
            &[$((stringify!($kind), <$a>::TYPE, [&[$(<$b>::TYPE),*], &[$(<$d>::TYPE),*], &[$(<$bias>::TYPE),*]])),+];
    };
}

macro_rules! define_biased_outputs {
    ($($d:ty),+) => {
        $(impl<Bias: Element> AcceptsBias<Bias> for $d {})+

        #[cfg(test)]
        const BIASED_OUTPUTS: &[ElementType] = &[$(<$d>::TYPE),+];
    };
}

define_modes! {
    /// The [default mode](MathMode::default_for) of A's type.
    DefaultMath = None => SumOfProducts[bf16, f16, f32, f64, i8, u8, S4x2, U4x2, B1x8, E4m3, E5m2], OtherSemiring[Bool];
    /// [`MathMode::TensorCore`].
    TensorCore = Some(MathMode::TensorCore) => SumOfProducts[bf16, f16, E4m3, E5m2];
    /// [`MathMode::Strict`].
    Strict = Some(MathMode::Strict) => SumOfProducts[bf16, f16, f32, f64];
    /// [`MathMode::Tf32`].
    Tf32 = Some(MathMode::Tf32) => SumOfProducts[f32];
    /// [`MathMode::Widened`].
    Widened = Some(MathMode::Widened) => SumOfProducts[E4m3, E5m2];
    /// [`MathMode::Exact`].
    Exact = Some(MathMode::Exact) => SumOfProducts[i8, u8, S4x2, U4x2, B1x8];
    /// [`MathMode::Xor`].
    Xor = Some(MathMode::Xor) => SumOfProducts[B1x8];
    /// [`MathMode::Split`].
    Split = Some(MathMode::Split) => SumOfProducts[f32];
    /// [`MathMode::FixedPoint`].
    FixedPoint = Some(MathMode::FixedPoint) => SumOfProducts[bf16, f16, f32];
    /// [`Semiring::MinPlus`].
    MinPlus = Some(MathMode::Semiring(Semiring::MinPlus)) => OtherSemiring[f32, f64, i32, f16, bf16, E4m3, E5m2];
    /// [`Semiring::MaxPlus`].
    MaxPlus = Some(MathMode::Semiring(Semiring::MaxPlus)) => OtherSemiring[f32, f64, i32, f16, bf16, E4m3, E5m2];
    /// [`Semiring::MaxMin`].
    MaxMin = Some(MathMode::Semiring(Semiring::MaxMin)) => OtherSemiring[f32, f64, i32, f16, bf16, E4m3, E5m2];
    /// [`Semiring::MinMax`].
    MinMax = Some(MathMode::Semiring(Semiring::MinMax)) => OtherSemiring[f32, f64, i32, f16, bf16, E4m3, E5m2];
    /// [`Semiring::PlusMax`].
    PlusMax = Some(MathMode::Semiring(Semiring::PlusMax)) => OtherSemiring[f32, f64, i32, f16, bf16, E4m3, E5m2];
    /// [`Semiring::OrAnd`].
    OrAnd = Some(MathMode::Semiring(Semiring::OrAnd)) => OtherSemiring[Bool, u8];
}

define_operands! {
    SumOfProducts, bf16 => b: [bf16], d: [bf16, f32], bias: [bf16, f32];
    SumOfProducts, f16 => b: [f16], d: [f16, f32], bias: [f16, f32];
    SumOfProducts, f32 => b: [f32], d: [f32], bias: [f32];
    SumOfProducts, f64 => b: [f64], d: [f64], bias: [f64];
    SumOfProducts, E4m3 => b: [E4m3, E5m2], d: [f32, bf16, f16, E4m3, E5m2], bias: [f32, bf16, f16];
    SumOfProducts, E5m2 => b: [E4m3, E5m2], d: [f32, bf16, f16, E4m3, E5m2], bias: [f32, bf16, f16];
    SumOfProducts, i8 => b: [i8, u8], d: [i32, f32, bf16, f16, i8, u8, S4x2, U4x2], bias: [f32, i32, bf16, f16];
    SumOfProducts, u8 => b: [i8, u8], d: [i32, f32, bf16, f16, i8, u8, S4x2, U4x2], bias: [f32, i32, bf16, f16];
    SumOfProducts, S4x2 => b: [S4x2, U4x2], d: [i32, f32, bf16, f16, i8, u8, S4x2, U4x2], bias: [f32, i32, bf16, f16];
    SumOfProducts, U4x2 => b: [S4x2, U4x2], d: [i32, f32, bf16, f16, i8, u8, S4x2, U4x2], bias: [f32, i32, bf16, f16];
    SumOfProducts, B1x8 => b: [B1x8], d: [i32], bias: [];
    OtherSemiring, bf16 => b: [bf16], d: [bf16, f32], bias: [];
    OtherSemiring, f16 => b: [f16], d: [f16, f32], bias: [];
    OtherSemiring, E4m3 => b: [E4m3], d: [E4m3, f32], bias: [];
    OtherSemiring, E5m2 => b: [E5m2], d: [E5m2, f32], bias: [];
    OtherSemiring, f32 => b: [f32], d: [f32], bias: [];
    OtherSemiring, f64 => b: [f64], d: [f64], bias: [];
    OtherSemiring, i32 => b: [i32], d: [i32], bias: [];
    OtherSemiring, u8 => b: [u8], d: [u8], bias: [];
    OtherSemiring, Bool => b: [Bool], d: [Bool], bias: [];
}

define_biased_outputs!(bf16, f16, f32, f64, i8, u8, S4x2, U4x2, E4m3, E5m2);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::descriptor::GemmDescriptor;

    /// Evaluates the bounds of `Supports` on the tables.
    fn is_supported(mode: Option<MathMode>, [a, b, d]: [ElementType; 3], bias: Option<ElementType>) -> bool {
        let kind = MODE_INPUTS.iter().find(|row| (row.0, row.2) == (mode, a)).map(|row| row.1);
        OPERAND_TYPES.iter().any(|&(row_kind, row_input, [b_inputs, outputs, biases])| {
            (Some(row_kind), row_input) == (kind, a)
                && b_inputs.contains(&b)
                && outputs.contains(&d)
                && bias.is_none_or(|bias| biases.contains(&bias) && BIASED_OUTPUTS.contains(&d))
        })
    }

    #[test]
    fn the_traits_accept_exactly_what_validation_accepts() {
        let types = ElementType::ALL;
        for mode in MathMode::ALL.map(Some).into_iter().chain([None]) {
            for [a, b, d] in types.into_iter().flat_map(|a| types.map(|b| types.map(|d| [a, b, d]))).flatten() {
                for bias in types.map(Some).into_iter().chain([None]) {
                    let math = mode.unwrap_or(MathMode::default_for(a));
                    let descriptor =
                        GemmDescriptor { math, b_input: b, output: d, bias, ..GemmDescriptor::new(8, 8, 8, a) };
                    assert_eq!(
                        is_supported(mode, [a, b, d], bias),
                        descriptor.validate().is_ok(),
                        "the tables in typed/math.rs differ from validation: {mode:?}, {a} × {b} → {d}, bias {bias:?}"
                    );
                }
            }
        }
    }
}
