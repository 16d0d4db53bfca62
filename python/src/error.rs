//! gemm-bi's errors as Python exceptions.

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// Lets `?` convert both kinds of error.
pub struct Error(PyErr);

pub type Result<T> = std::result::Result<T, Error>;

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl From<gemm_bi::Error> for Error {
    fn from(error: gemm_bi::Error) -> Self {
        use gemm_bi::Error::*;
        Self(match error {
            TypeMismatch { .. } => PyTypeError::new_err(error.to_string()),
            InvalidProblem { .. } | UnsupportedCombination { .. } => PyValueError::new_err(error.to_string()),
            _ => PyRuntimeError::new_err(error.to_string()),
        })
    }
}

/// Raises a `ValueError`.
pub fn reject<T>(message: String) -> Result<T> {
    Err(PyValueError::new_err(message).into())
}
