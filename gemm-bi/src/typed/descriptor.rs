//! The descriptor of a GEMM, with its element types and mode as type parameters.

use std::marker::PhantomData;

use super::math::{DefaultMath, Math, NoBias, OptionalBias};
use crate::problem::descriptor::{self as erased, Activation, Ragged};
use crate::problem::layout::Order;
use crate::problem::math::MathMode;
use crate::problem::storage::Element;
use crate::problem::weight_format::WeightFormat;

/// A [`GemmDescriptor`](crate::GemmDescriptor) whose operands hold `A`, `B`, `D` and `Bias`, in the mode `M`.
///
/// Each builder method changes only its own setting, so their order does not matter. Selecting a
/// [plan](crate::typed::GemmPlan) checks the combination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[repr(transparent)]
pub struct GemmDescriptor<A, D = A, Bias = NoBias, B = A, M = DefaultMath> {
    /// The conversion to the erased descriptor overwrites the types and the mode.
    settings: erased::GemmDescriptor,
    types: PhantomData<(A, D, Bias, B, M)>,
}

impl<A: Element, D: Element> GemmDescriptor<A, D> {
    /// A linear layer, `Y = X·Wᵀ`, with row-major X and Y and weights stored `[n, k]`, in the default mode of `A`.
    pub const fn new(m: usize, n: usize, k: usize) -> Self {
        Self::from_settings(erased::GemmDescriptor::new(m, n, k, A::TYPE))
    }
}

impl<A, D, Bias, B, M> GemmDescriptor<A, D, Bias, B, M> {
    const fn from_settings(settings: erased::GemmDescriptor) -> Self {
        Self { settings, types: PhantomData }
    }

    /// Sets the type of B.
    pub const fn with_b_input<T: Element>(self) -> GemmDescriptor<A, D, Bias, T, M> {
        GemmDescriptor::from_settings(self.settings)
    }

    /// Adds a bias of this type.
    pub const fn with_bias<T: Element>(self) -> GemmDescriptor<A, D, T, B, M> {
        GemmDescriptor::from_settings(self.settings)
    }

    /// Sets the math mode.
    pub const fn with_math<T: Math>(self, _math: T) -> GemmDescriptor<A, D, Bias, B, T> {
        GemmDescriptor::from_settings(self.settings)
    }

    /// Sets the shape.
    pub const fn with_shape(self, m: usize, n: usize, k: usize) -> Self {
        Self::from_settings(self.settings.with_shape(m, n, k))
    }

    /// Makes it a strided batch of such GEMMs, in place of any groups.
    pub const fn with_batch(self, batch: usize) -> Self {
        Self::from_settings(self.settings.with_batch(batch))
    }

    /// Makes it a [grouped GEMM](crate::GemmDescriptor::with_groups), in place of any batch.
    pub const fn with_groups(self, groups: usize, ragged: Ragged) -> Self {
        Self::from_settings(self.settings.with_groups(groups, ragged))
    }

    /// Gives A and B block scales.
    pub const fn with_block_scales(self) -> Self {
        Self::from_settings(self.settings.with_block_scales())
    }

    /// Makes B packed weights of this format.
    pub const fn with_weights(self, format: WeightFormat) -> Self {
        Self::from_settings(self.settings.with_weights(format))
    }

    /// Sets the segment length.
    pub const fn with_segment(self, segment: usize) -> Self {
        Self::from_settings(self.settings.with_segment(segment))
    }

    /// Sets the activation.
    pub const fn with_activation(self, activation: Activation) -> Self {
        Self::from_settings(self.settings.with_activation(activation))
    }

    /// Sets the orders of A, B and D.
    pub const fn with_orders(self, a_order: Order, b_order: Order, d_order: Order) -> Self {
        Self::from_settings(self.settings.with_orders(a_order, b_order, d_order))
    }
}

impl<A: Element, D: Element, Bias: OptionalBias, B: Element, M: Math> From<GemmDescriptor<A, D, Bias, B, M>>
    for erased::GemmDescriptor
{
    fn from(descriptor: GemmDescriptor<A, D, Bias, B, M>) -> Self {
        let math = M::MODE.unwrap_or(MathMode::default_for(A::TYPE));
        Self { b_input: B::TYPE, output: D::TYPE, bias: Bias::BIAS_TYPE, math, ..descriptor.settings }
    }
}
