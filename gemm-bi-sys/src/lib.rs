//! Raw bindings to gemm-bi's kernels and the statically linked CUDA runtime.
//!
//! The ABI, in `csrc/include/gbi.h`, checks nothing and changes with any release. Use the
//! `gemm-bi` crate instead.

#![no_std]

#[allow(missing_docs, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
mod bindings;
#[cfg(not(feature = "cuda"))]
mod without_cuda;

pub use bindings::*;

/// A digest of the kernels' sources; `None` without the `cuda` feature.
pub const SOURCE_DIGEST: Option<&str> = option_env!("GEMM_BI_SOURCE_DIGEST");
