//! Code that gemm-bi's tests, benchmarks and examples share.

pub mod c;
pub mod case;
pub mod cublaslt;
pub mod data;
pub mod fuzz;
pub mod golden;
pub mod guarded;
pub mod kernels;
pub mod mlp;
pub mod reduction;
pub mod sampling;
pub mod scales;
pub mod stress;
pub mod sweep;
pub mod weights;
#[cfg(not(feature = "cuda"))]
mod without_cuda;

use gemm_bi::reference::HostMatrix;
use gemm_bi::{Device, ElementType, MathMode};
use sha2::{Digest, Sha256};

/// Every sum-of-products mode with each float type of 16 bits or more that it supports.
pub const MODES: [(ElementType, MathMode); 8] = [
    (ElementType::Bf16, MathMode::TensorCore),
    (ElementType::F16, MathMode::TensorCore),
    (ElementType::F32, MathMode::Tf32),
    (ElementType::Bf16, MathMode::Strict),
    (ElementType::F16, MathMode::Strict),
    (ElementType::F32, MathMode::Strict),
    (ElementType::F64, MathMode::Strict),
    (ElementType::F32, MathMode::Split),
];

/// The FixedPoint mode with each of its types. Unlike [`MODES`], it needs workspace, and has no kernels of its own.
pub const FIXED_POINT_MODES: [(ElementType, MathMode); 3] = [
    (ElementType::Bf16, MathMode::FixedPoint),
    (ElementType::F16, MathMode::FixedPoint),
    (ElementType::F32, MathMode::FixedPoint),
];

/// Like [`MODES`], for the types of 8 bits or fewer.
pub const QUANTISED_MODES: [(ElementType, MathMode); 10] = [
    (ElementType::S8, MathMode::Exact),
    (ElementType::U8, MathMode::Exact),
    (ElementType::S4, MathMode::Exact),
    (ElementType::U4, MathMode::Exact),
    (ElementType::B1, MathMode::Xor),
    (ElementType::B1, MathMode::Exact),
    (ElementType::E4m3, MathMode::TensorCore),
    (ElementType::E5m2, MathMode::TensorCore),
    (ElementType::E4m3, MathMode::Widened),
    (ElementType::E5m2, MathMode::Widened),
];

/// Lists every supported pair of an input type and a mode.
pub fn list_all_modes() -> Vec<(ElementType, MathMode)> {
    MathMode::ALL.into_iter().flat_map(|math| math.inputs().iter().map(move |&input| (input, math))).collect()
}

/// Lists the pairs whose mode is a semiring.
pub fn list_semiring_modes() -> impl Iterator<Item = (ElementType, MathMode)> {
    list_all_modes().into_iter().filter(|(_, math)| math.semiring().is_some())
}

/// Returns the first 64 bits of the SHA-256 of a dense matrix's bytes.
pub fn compute_digest(matrix: &HostMatrix<'_>) -> String {
    Sha256::digest(matrix.bytes())[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Opens the first GPU, or returns the reason why there is none. Any other failure is an error.
pub fn find_gpu() -> gemm_bi::Result<Result<Device, gemm_bi::Error>> {
    match Device::open(0) {
        Err(error) if cfg!(feature = "cuda") && !error.is_no_gpu() => Err(error),
        result => Ok(result),
    }
}

/// Compiles the manual's Rust examples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/usage.md")]
#[doc = include_str!("../docs/fixed-point.md")]
#[doc = include_str!("../docs/fusion.md")]
#[doc = include_str!("../docs/low-precision.md")]
#[doc = include_str!("../docs/quantized-weights.md")]
#[doc = include_str!("../docs/reductions.md")]
#[doc = include_str!("../docs/semirings.md")]
#[doc = include_str!("../docs/tuning.md")]
#[doc = include_str!("../docs/typed-calls.md")]
struct Manual;
