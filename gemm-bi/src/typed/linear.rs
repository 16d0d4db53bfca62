//! A linear layer's passes on typed operands.

use std::marker::PhantomData;

use super::math::{DefaultMath, Math, NoBias, OptionalBias, Supports};
use super::operands::{Input, Output};
use super::view::MatrixRef;
use crate::cuda::stream::Stream;
use crate::ops::linear::{self as erased, WeightLayout};
use crate::planner::preference::Preference;
use crate::problem::descriptor::Activation;
use crate::problem::error::Result;
use crate::problem::storage::Element;

/// A [`Linear`](crate::Linear) in the mode `M`. Each pass infers its element types from its operands.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[repr(transparent)]
pub struct Linear<M: Math = DefaultMath>(erased::Linear, PhantomData<M>);

impl Linear {
    /// A layer with no activation, in its type's default mode.
    pub fn new(weights: WeightLayout) -> Self {
        Self(erased::Linear::new(weights), PhantomData)
    }

    /// Sets the math mode of every pass.
    pub fn with_math<M: Math>(self, _math: M) -> Linear<M> {
        Linear(M::MODE.map_or(self.0, |math| self.0.with_math(math)), PhantomData)
    }
}

impl<M: Math> Linear<M> {
    /// Sets the forward pass's activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        Self(self.0.with_activation(activation), PhantomData)
    }

    /// Sets the segment of the forward pass and dX. It changes the bits.
    pub fn with_segment(self, segment: usize) -> Self {
        Self(self.0.with_segment(segment), PhantomData)
    }

    /// Sets the segment of dW and the bias gradient. It changes the bits.
    pub fn with_token_segment(self, token_segment: usize) -> Self {
        Self(self.0.with_token_segment(token_segment), PhantomData)
    }

    /// Limits the planner's choices.
    pub fn with_preference(self, preference: Preference) -> Self {
        Self(self.0.with_preference(preference), PhantomData)
    }

    /// [`Y = act(X·Wᵀ + bias)`](crate::Linear::forward).
    pub fn forward<'a, 'x, 'w, A: Element, B: Element, D: Element, Bias: OptionalBias>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'x, A>>,
        weights: impl Into<Input<'w, B>>,
        y: impl Into<Output<'a, D, Bias>>,
    ) -> Result<()>
    where
        M: Supports<A, B, D, Bias>,
    {
        self.0.forward(stream, x.into().0, weights.into().0, y.into().0)
    }

    /// [`dX = dY·W`](crate::Linear::backward_dx).
    pub fn backward_dx<'a, 'y, 'w, A: Element, B: Element, D: Element, Bias: OptionalBias>(
        &self,
        stream: &Stream,
        dy: impl Into<Input<'y, A>>,
        weights: impl Into<Input<'w, B>>,
        dx: impl Into<Output<'a, D, Bias>>,
    ) -> Result<()>
    where
        M: Supports<A, B, D, Bias>,
    {
        self.0.backward_dx(stream, dy.into().0, weights.into().0, dx.into().0)
    }

    /// [`dW = dYᵀ·X`](crate::Linear::backward_dw), shaped like the weights.
    pub fn backward_dw<'a, A: Element, B: Element, D: Element>(
        &self,
        stream: &Stream,
        dy: MatrixRef<'_, A>,
        x: MatrixRef<'_, B>,
        dw: impl Into<Output<'a, D, NoBias>>,
    ) -> Result<()>
    where
        M: Supports<A, B, D>,
    {
        self.0.backward_dw(stream, dy.0, x.0, dw.into().0)
    }

    /// [The sums of dY's columns](crate::Linear::backward_bias).
    pub fn backward_bias<'a, A: Element, D: Element, Bias: OptionalBias>(
        &self,
        stream: &Stream,
        dy: MatrixRef<'_, A>,
        db: impl Into<Output<'a, D, Bias>>,
    ) -> Result<()>
    where
        M: Supports<A, A, D, Bias>,
    {
        self.0.backward_bias(stream, dy.0, db.into().0)
    }
}

impl<M: Math> From<Linear<M>> for erased::Linear {
    fn from(linear: Linear<M>) -> Self {
        linear.0
    }
}
