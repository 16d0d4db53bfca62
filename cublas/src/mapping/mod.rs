//! Converts a call's arguments to gemm-bi problems, or to a status. It uses no GPU and no part of cuBLAS.

pub mod arguments;
pub mod blas;
pub mod gemm;
pub mod lt;
pub mod numerics;
mod operands;
pub mod rejection;
