//! The candle operations on a GPU, against the CPU reference and the native API.

mod errors;
mod invariance;
mod linear;
mod matmul;
mod quantized;
mod support;
