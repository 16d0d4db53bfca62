//! Deterministic, batch-invariant GEMMs on [candle](https://github.com/huggingface/candle)'s CUDA tensors.
//!
//! [`matmul`], [`Linear`] and [`QuantizedLinear`] run on the stream of their first tensor's device, and have gradients.
//! Their bits are those of the same calls in [`gemm_bi`].

mod linear;
mod linear_op;
mod matmul;
mod quantized;
mod storage;

pub use gemm_bi::{self, Checkpoint, CheckpointFormat, MathMode};

pub use self::linear::Linear;
pub use self::matmul::{matmul, matmul_with_math};
pub use self::quantized::QuantizedLinear;

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
