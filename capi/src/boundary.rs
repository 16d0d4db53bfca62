//! The FFI boundary: validation of pointers and handles, and conversion of errors to status codes and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gemm_bi::{Device, Error, Result, Stream};

use crate::bindings::*;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub fn invalid_argument(operand: &'static str, actual: impl Display, expected: impl Display) -> Error {
    Error::InvalidProblem { operand, given: actual.to_string(), needed: expected.to_string() }
}

/// Runs an exported function's `body`, and converts its error or panic to a status code.
pub fn run_ffi_call(body: impl FnOnce() -> Result<()>) -> gemm_bi_status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return GEMM_BI_OK,
        Ok(Err(error)) => (get_status(&error), error.to_string()),
        Err(_) => (GEMM_BI_INTERNAL_ERROR, "gemm-bi has a bug; report the message on standard error".into()),
    };
    // `try_with` fails during thread-local destruction; the message is then dropped.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    status
}

fn get_status(error: &Error) -> gemm_bi_status {
    match error {
        Error::Cuda { .. } if error.is_no_gpu() => GEMM_BI_NO_GPU,
        Error::Cuda { .. } => GEMM_BI_CUDA_ERROR,
        Error::DriverTooOld { .. } => GEMM_BI_DRIVER_TOO_OLD,
        Error::UnsupportedArchitecture { .. } => GEMM_BI_UNSUPPORTED_ARCHITECTURE,
        Error::TypeMismatch { .. } => GEMM_BI_TYPE_MISMATCH,
        Error::InvalidProblem { .. } => GEMM_BI_INVALID_ARGUMENT,
        Error::UnsupportedCombination { .. } => GEMM_BI_UNSUPPORTED,
        Error::WorkspaceTooSmall { .. } => GEMM_BI_WORKSPACE_TOO_SMALL,
        Error::SelfTestFailed { .. } => GEMM_BI_SELF_TEST_FAILED,
        Error::TuningCache { .. } => GEMM_BI_TUNING_CACHE_ERROR,
        _ => GEMM_BI_INTERNAL_ERROR,
    }
}

pub fn check_pointer<T>(name: &'static str, pointer: *const T) -> Result<()> {
    match pointer.is_null() || !pointer.is_aligned() {
        true => Err(invalid_argument(name, if pointer.is_null() { "null" } else { "misaligned" }, "a valid pointer")),
        false => Ok(()),
    }
}

pub unsafe fn read<'a, T>(name: &'static str, pointer: *const T) -> Result<&'a T> {
    check_pointer(name, pointer)?;
    // SAFETY: `pointer` is non-null and aligned, so the header's contract makes it valid.
    Ok(unsafe { &*pointer })
}

pub unsafe fn write<T>(name: &'static str, pointer: *mut T, value: impl FnOnce() -> Result<T>) -> Result<()> {
    check_pointer(name, pointer)?;
    // SAFETY: `pointer` is non-null and aligned, so the header's contract makes it valid.
    value().map(|value| unsafe { pointer.write(value) })
}

pub fn get_device(ordinal: c_int) -> Result<Device> {
    Device::shared(ordinal.try_into().map_err(|_| invalid_argument("the device ordinal", ordinal, "0 or more"))?)
}

pub unsafe fn wrap_stream(device: &Device, raw: gemm_bi_stream) -> Stream {
    // SAFETY: the caller's stream outlives the call, and the wrapper is dropped before the call returns.
    unsafe { Stream::from_raw(device, raw.cast()) }
}

crate::export! {
    fn gemm_bi_version() -> *const c_char {
        concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
    }

    fn gemm_bi_status_string(status: gemm_bi_status) -> *const c_char {
        let text = match status {
            GEMM_BI_OK => c"success",
            GEMM_BI_INVALID_ARGUMENT => c"invalid argument",
            GEMM_BI_TYPE_MISMATCH => c"type mismatch",
            GEMM_BI_UNSUPPORTED => c"unsupported combination",
            GEMM_BI_WORKSPACE_TOO_SMALL => c"workspace too small",
            GEMM_BI_UNSUPPORTED_ARCHITECTURE => c"unsupported architecture",
            GEMM_BI_NO_GPU => c"no driver or no GPU",
            GEMM_BI_CUDA_ERROR => c"CUDA error",
            GEMM_BI_SELF_TEST_FAILED => c"self-test failed",
            GEMM_BI_INTERNAL_ERROR => c"internal error",
            GEMM_BI_DRIVER_TOO_OLD => c"driver too old",
            GEMM_BI_TUNING_CACHE_ERROR => c"unusable tuning cache",
            _ => c"unknown status",
        };
        text.as_ptr()
    }

    fn gemm_bi_last_error() -> *const c_char {
        LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
    }
}
