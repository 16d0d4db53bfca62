//! The dense layer.

use candle_core::{Module, Result, Tensor};
use gemm_bi::MathMode;

use crate::linear_op::apply_linear;

/// `y = x·weightᵀ + bias`, in place of `candle_nn::Linear`. A row of `y`, and of the gradient of `x`, does not depend
/// on the other rows.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    math: Option<MathMode>,
}

impl Linear {
    /// `weight` is `[outputs, inputs]`. `bias` is `[outputs]`, and may be F32 beside 16-bit weights. `forward` checks
    /// both.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, math: None }
    }

    /// Sets the math mode of the forward pass and the gradients, in place of the dtype's default.
    #[must_use]
    pub fn with_math(self, math: MathMode) -> Self {
        Self { math: Some(math), ..self }
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        apply_linear(x, &self.weight, self.bias.as_ref(), self.math, None)
    }
}
