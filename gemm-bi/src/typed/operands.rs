//! A typed call's inputs and epilogue arguments.

use std::marker::PhantomData;

use half::bf16;

use super::math::{NoBias, OptionalBias};
use super::view::{MatrixMut, MatrixRef, check_element};
use crate::launch::operands as erased;
use crate::launch::packed_weights::PackedWeightsRef;
use crate::problem::error::{Error, Result};
use crate::problem::storage::{E4m3, E5m2, Element};

/// An [`Input`](crate::Input) of `T`. A [`MatrixRef`] converts to one. Packed weights convert with `try_from`, which
/// checks that they dequantize to `T`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Input<'a, T: Element>(pub(super) erased::Input<'a>, PhantomData<T>);

impl<T: Element> Input<'_, T> {
    /// The transpose of the matrix, and of its scales or pieces.
    pub fn transposed(self) -> Self {
        Self(self.0.transposed(), PhantomData)
    }
}

impl<'a, T: Element> From<MatrixRef<'a, T>> for Input<'a, T> {
    fn from(matrix: MatrixRef<'a, T>) -> Self {
        Self(matrix.0.into(), PhantomData)
    }
}

impl<'a, T: Element> TryFrom<PackedWeightsRef<'a>> for Input<'a, T> {
    type Error = Error;

    fn try_from(weights: PackedWeightsRef<'a>) -> Result<Self> {
        check_element::<T>("the dequantized weight matrix", weights.layout().element())?;
        Ok(Self(weights.into(), PhantomData))
    }
}

impl<'a, T: Element> From<Input<'a, T>> for erased::Input<'a> {
    fn from(input: Input<'a, T>) -> Self {
        input.0
    }
}

macro_rules! define_block_scales {
    ($($fp8:ty),+) => {$(
        impl<'a> MatrixRef<'a, $fp8> {
            /// Adds [block scales](crate::MatrixRef::with_block_scales).
            pub fn with_block_scales(self, scales: MatrixRef<'a, f32>) -> Input<'a, $fp8> {
                Input(self.0.with_block_scales(scales.0), PhantomData)
            }
        }
    )+};
}

define_block_scales!(E4m3, E5m2);

impl<'a> MatrixRef<'a, f32> {
    /// Adds the [pieces](crate::MatrixRef::with_pieces) of the Split mode.
    pub fn with_pieces(self, pieces: MatrixRef<'a, bf16>) -> Input<'a, f32> {
        Input(self.0.with_pieces(pieces.0), PhantomData)
    }
}

/// An [`Output`](crate::Output) whose D, C and pre-activation hold `D`, and whose bias holds `Bias`.
///
/// A [`MatrixMut`] converts to an `Output` that is overwritten.
#[derive(Debug)]
#[must_use]
#[repr(transparent)]
pub struct Output<'a, D: Element, Bias: OptionalBias = NoBias>(pub(super) erased::Output<'a>, PhantomData<(D, Bias)>);

impl<'a, D: Element> Output<'a, D> {
    /// Overwrites `d`.
    pub fn new(d: MatrixMut<'a, D>) -> Self {
        Self(erased::Output::new(d.0), PhantomData)
    }

    /// Adds `bias`, a `1 × n` matrix, to every row. A batch has one for each GEMM.
    pub fn bias<Bias: Element>(self, bias: MatrixRef<'a, Bias>) -> Output<'a, D, Bias> {
        Output(self.0.bias(bias.0), PhantomData)
    }
}

impl<'a, D: Element, Bias: OptionalBias> Output<'a, D, Bias> {
    /// [Scales A·B](crate::Output::alpha).
    pub fn alpha(self, alpha: f64) -> Self {
        Self(self.0.alpha(alpha), PhantomData)
    }

    /// [Scales each row](crate::Output::row_scales) of an fp8 or integer GEMM.
    pub fn row_scales(self, scales: MatrixRef<'a, f32>) -> Self {
        Self(self.0.row_scales(scales.0), PhantomData)
    }

    /// [Scales each column](crate::Output::column_scales) of an fp8 or integer GEMM.
    pub fn column_scales(self, scales: MatrixRef<'a, f32>) -> Self {
        Self(self.0.column_scales(scales.0), PhantomData)
    }

    /// [Adds `beta·c`](crate::Output::plus).
    pub fn plus(self, beta: f64, c: MatrixRef<'a, D>) -> Self {
        Self(self.0.plus(beta, c.0), PhantomData)
    }

    /// Adds beta times what D holds: C is D itself.
    pub fn accumulate(self, beta: f64) -> Self {
        Self(self.0.accumulate(beta), PhantomData)
    }

    /// [Also stores the activation's argument](crate::Output::keep_pre_activation).
    pub fn keep_pre_activation(self, pre_activation: MatrixMut<'a, D>) -> Self {
        Self(self.0.keep_pre_activation(pre_activation.0), PhantomData)
    }

    /// [Partitions the tokens into groups](crate::Output::offsets).
    pub fn offsets(self, offsets: MatrixRef<'a, i32>) -> Self {
        Self(self.0.offsets(offsets.0), PhantomData)
    }
}

impl<'a, D: Element> From<MatrixMut<'a, D>> for Output<'a, D> {
    fn from(d: MatrixMut<'a, D>) -> Self {
        Self::new(d)
    }
}

impl<'a, D: Element, Bias: OptionalBias> From<Output<'a, D, Bias>> for erased::Output<'a> {
    fn from(output: Output<'a, D, Bias>) -> Self {
        output.0
    }
}
