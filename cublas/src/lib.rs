//! `libgemm_bi_cublas.so`: cuBLAS's GEMM entry points over gemm-bi. `docs/cublas.md` is its manual.
//!
//! [`mapping`] converts a call's arguments to gemm-bi problems or a status, and needs neither a GPU nor cuBLAS. The
//! runtime finds the caller's cuBLAS, and launches those problems or forwards the call. The Rust items are public for
//! the tests alone.
//!
//! # Safety
//!
//! Each entry point requires its pointers to be valid as cuBLAS's documentation specifies. Every `unsafe` block relies
//! on that contract.

pub mod constants;
pub mod entry_points;
pub mod mapping;
mod runtime;
