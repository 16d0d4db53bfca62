//! The reason why gemm-bi does not run a call.

use std::fmt::Display;

use crate::constants::*;

/// The result of mapping a call.
pub type Result<T, E = Rejection> = std::result::Result<T, E>;

/// A call that gemm-bi does not run. Nothing has been written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// What the call returns unless it is forwarded.
    pub status: Status,
    /// The parameter or feature at fault.
    pub cause: String,
}

impl Rejection {
    /// An argument that cuBLAS's documentation forbids.
    pub fn invalid(parameter: &str, actual: impl Display, expected: impl Display) -> Self {
        Self { status: CUBLAS_STATUS_INVALID_VALUE, cause: format!("{parameter} is {actual}, but must be {expected}") }
    }

    /// A feature that gemm-bi lacks.
    pub fn unsupported(feature: impl Display) -> Self {
        Self { status: CUBLAS_STATUS_NOT_SUPPORTED, cause: format!("{feature} is not supported") }
    }
}

impl From<gemm_bi::Error> for Rejection {
    fn from(error: gemm_bi::Error) -> Self {
        let is_architecture = matches!(error, gemm_bi::Error::UnsupportedArchitecture { .. });
        let status = if is_architecture { CUBLAS_STATUS_ARCH_MISMATCH } else { CUBLAS_STATUS_NOT_SUPPORTED };
        Self { status, cause: error.to_string() }
    }
}
