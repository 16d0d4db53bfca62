//! The argument checks that all routines share.

use gemm_bi::{ElementType, Layout, f16};

use super::arguments::Address;
use super::gemm::{Addressing, Gemm, Matrix, Scalar};
use super::rejection::{Rejection, Result};
use crate::constants::*;

/// Whether a `cublasOperation_t` transposes. For real types, the conjugate transpose is the transpose.
pub(super) fn is_transposed(parameter: &str, operation: i64) -> Result<bool> {
    match i32::try_from(operation) {
        Ok(CUBLAS_OP_N) => Ok(false),
        Ok(CUBLAS_OP_T | CUBLAS_OP_C) => Ok(true),
        _ => Err(Rejection::invalid(parameter, operation, "CUBLAS_OP_N, CUBLAS_OP_T or CUBLAS_OP_C")),
    }
}

pub(super) fn check_at_least(parameter: &str, value: i64, min: usize) -> Result<usize> {
    let checked = usize::try_from(value).ok().filter(|value| *value >= min);
    checked.ok_or_else(|| Rejection::invalid(parameter, value, format_args!("at least {min}")))
}

pub(super) fn check_not_null(parameter: &str, address: Address) -> Result<Address> {
    (address != 0).ok_or_else(|| Rejection::invalid(parameter, "null", "a valid pointer")).map(|()| address)
}

/// Makes `layout` a batch. The stride of a single matrix is ignored.
pub(super) fn add_batch(layout: Layout, batch: usize, (parameter, stride): (&str, i64)) -> Result<Layout> {
    let batch_stride = usize::try_from(if batch > 1 { stride } else { 0 })
        .map_err(|_| Rejection::unsupported(format_args!("a negative {parameter}")))?;
    Ok(Layout { batch, batch_stride, ..layout })
}

/// Reads element `index` of a host array.
///
/// # Safety
///
/// `array` must be null, or hold that element.
pub(super) unsafe fn read_host<T>(parameter: &str, array: Address, index: usize) -> Result<T> {
    let array = std::ptr::with_exposed_provenance::<T>(check_not_null(parameter, array)?);
    // SAFETY: the caller guarantees that the element exists.
    Ok(unsafe { array.add(index).read_unaligned() })
}

/// # Safety
///
/// Unless it `is_on_device`, `address` must be null or hold an `element`.
pub(super) unsafe fn read_scalar(
    parameter: &str,
    address: Address,
    element: ElementType,
    is_on_device: bool,
) -> Result<Scalar> {
    if is_on_device {
        return Ok(Scalar::Device(check_not_null(parameter, address)?, element));
    }
    // SAFETY: each arm reads the type that the caller guarantees.
    Ok(Scalar::Host(unsafe {
        match element {
            ElementType::F16 => read_host::<f16>(parameter, address, 0)?.into(),
            ElementType::F64 => read_host(parameter, address, 0)?,
            ElementType::I32 => read_host::<i32>(parameter, address, 0)?.into(),
            _ => read_host::<f32>(parameter, address, 0)?.into(),
        }
    }))
}

/// Applies the quick returns to a GEMM in cuBLAS's orientation, and checks the operands that remain. `names` are those
/// of A, B, C and D.
pub(super) fn check_gemm(gemm: Gemm, names: [&str; 4]) -> Result<Option<Gemm>> {
    let Some(gemm) = gemm.drop_unread_operands() else { return Ok(None) };
    for (name, matrix) in names.into_iter().zip([Some(gemm.a), Some(gemm.b), gemm.c, Some(gemm.d)]) {
        let Some(Matrix { address, element, addressing, .. }) = matrix.filter(|matrix| !matrix.layout.is_empty())
        else {
            continue;
        };
        let alignment = if addressing == Addressing::PointerArray { size_of::<Address>() } else { element.size() };
        if !check_not_null(name, address)?.is_multiple_of(alignment) {
            return Err(Rejection::unsupported(format_args!(
                "{name} at an address that is not a multiple of {alignment}"
            )));
        }
    }
    Ok(Some(gemm))
}
