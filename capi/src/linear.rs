//! The passes of a linear layer.

use std::ffi::c_int;

use gemm_bi::{Linear, Result, Stream};

use crate::bindings::*;
use crate::boundary::{self, invalid_argument, run_ffi_call, write};
use crate::descriptors::read_preference;
use crate::enums::{Enum, convert_optional};
use crate::versioned::{Versioned, read_sized, write_sized};

/// Exports a pass, from the function that reads its operands and the call that runs it.
macro_rules! export_passes {
    ($($name:ident($read:ident) => |$linear:ident, $stream:ident, $operands:ident| $call:expr;)*) => {$(
        crate::export! {
            fn $name(
                linear: *const gemm_bi_linear, operands: *const gemm_bi_operands, stream: gemm_bi_stream,
            ) -> gemm_bi_status {
                // SAFETY: the pointers are null or valid, and the memory and the stream outlive the work.
                run_ffi_call(|| unsafe {
                    let ($operands, ($linear, $stream)) = ($read(operands)?, read_linear(linear, stream)?);
                    $call
                })
            }
        }
    )*};
}

export_passes! {
    gemm_bi_forward(read_sized) => |linear, stream, operands| {
        operands.view_inputs().and_then(|[x, weights]| linear.forward(&stream, x, weights, operands.view_output()?))
    };
    gemm_bi_backward_dx(read_sized) => |linear, stream, operands| {
        operands
            .view_inputs()
            .and_then(|[dy, weights]| linear.backward_dx(&stream, dy, weights, operands.view_output()?))
    };
    gemm_bi_backward_dw(read_unscaled_operands) => |linear, stream, operands| {
        linear.backward_dw(&stream, operands.a.view("a")?, operands.b.view("b")?, operands.view_output()?)
    };
    gemm_bi_backward_bias(read_unscaled_operands) => |linear, stream, operands| {
        linear.backward_bias(&stream, operands.a.view("a")?, operands.view_output()?)
    };
}

/// Reads the operands of dW or db, and rejects block scales and packed weights: a reduction over tokens has neither.
unsafe fn read_unscaled_operands(pointer: *const gemm_bi_operands) -> Result<gemm_bi_operands> {
    // SAFETY: the caller passes a pointer that is null or valid.
    let operands = unsafe { read_sized(pointer) }?;
    for (name, scales) in [("a_block_scales", &operands.a_block_scales), ("b_block_scales", &operands.b_block_scales)] {
        if scales.if_present().is_some() {
            return Err(invalid_argument(name, "present", "absent for dW and db; gemm_bi_run takes block scales"));
        }
    }
    operands.check_strided_inputs("for dW and db")?;
    if operands.b_sliced.is_present() {
        return Err(invalid_argument("b_sliced", "present", "absent for dW and db"));
    }
    if operands.b_weights.is_present() {
        return Err(invalid_argument("b_weights", "present", "absent for dW and db"));
    }
    Ok(operands)
}

pub unsafe fn read_linear(pointer: *const gemm_bi_linear, stream: gemm_bi_stream) -> Result<(Linear, Stream)> {
    // SAFETY: the pointers are null or valid, and the caller's stream outlives the call.
    unsafe {
        let raw = read_sized(pointer)?;
        let linear = Linear::new(Enum::from_c("weights", raw.weights)?)
            .with_activation(Enum::from_c("activation", raw.activation)?)
            .with_segment(raw.segment)
            .with_token_segment(raw.token_segment)
            .with_preference(read_preference(raw.preference)?);
        let linear = convert_optional("math", raw.math)?.into_iter().fold(linear, Linear::with_math);
        Ok((linear, boundary::wrap_stream(&boundary::get_device(raw.device)?, stream)))
    }
}

crate::export! {
    fn gemm_bi_linear_init(linear: *mut gemm_bi_linear, size: usize, device: c_int) -> gemm_bi_status {
        let value = gemm_bi_linear { device, ..Versioned::get_defaults() };
        // SAFETY: the caller passes a pointer that is null or valid.
        run_ffi_call(|| unsafe { write_sized(linear, size, value) })
    }

    fn gemm_bi_trim_scratch(device: c_int, max_bytes: usize, reserved_bytes: *mut usize) -> gemm_bi_status {
        let trim = || boundary::get_device(device)?.trim_scratch(max_bytes);
        run_ffi_call(|| {
            if reserved_bytes.is_null() {
                trim().map(drop)
            } else {
                // SAFETY: the caller passes a pointer that is null or valid.
                unsafe { write("reserved_bytes", reserved_bytes, trim) }
            }
        })
    }
}
