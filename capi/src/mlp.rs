//! The MLP epilogues.

use std::ffi::c_int;

use gemm_bi::{DeviceInfo, MatrixRef, MlpEpilogue, MlpInputs, MlpPlan, Preference, Result, reference};

use crate::bindings::*;
use crate::boundary::{invalid_argument, read, run_ffi_call, write};
use crate::descriptors::convert_descriptor;
use crate::enums::Enum;
use crate::linear::read_linear;
use crate::reference::{store_on_host, view_on_host};
use crate::versioned::read_sized;

/// Reads operands whose A and B are plain matrices.
unsafe fn read_plain_operands(pointer: *const gemm_bi_operands) -> Result<gemm_bi_operands> {
    // SAFETY: the caller passes a pointer that is null or valid.
    let operands = unsafe { read_sized(pointer) }?;
    operands.check_strided_inputs("with an MLP epilogue")?;
    for (name, is_present) in [
        ("b_weights", operands.b_weights.is_present()),
        ("a_block_scales", operands.a_block_scales.if_present().is_some()),
        ("b_block_scales", operands.b_block_scales.if_present().is_some()),
        ("a_pieces", operands.a_pieces.if_present().is_some()),
        ("b_pieces", operands.b_pieces.if_present().is_some()),
    ] {
        (!is_present).ok_or_else(|| invalid_argument(name, "present", "absent with an MLP epilogue"))?;
    }
    Ok(operands)
}

/// Views the input that `operands` has no field for, and rejects a D with its address.
unsafe fn view_third_input<'a>(
    name: &'static str,
    pointer: *const gemm_bi_matrix,
    operands: &gemm_bi_operands,
) -> Result<MatrixRef<'a>> {
    // SAFETY: the pointer is null or valid, and the caller keeps the memory valid until the work completes.
    unsafe {
        let matrix = read(name, pointer)?;
        gemm_bi_operands { b: *matrix, ..*operands }.view_output().and(matrix.view(name))
    }
}

unsafe fn select_offline_plan(
    architecture: c_int,
    descriptor: *const gemm_bi_descriptor,
    epilogue: gemm_bi_mlp_epilogue,
) -> Result<(DeviceInfo, MlpPlan)> {
    let device = DeviceInfo::for_architecture(architecture.into())?;
    // SAFETY: the caller passes a pointer that is null or valid.
    let descriptor = convert_descriptor(unsafe { read_sized(descriptor) }?)?;
    Ok((device, MlpPlan::select(&device, &descriptor, Enum::from_c("epilogue", epilogue)?, &Preference::default())?))
}

unsafe fn compute_reference(
    (device, plan): (DeviceInfo, MlpPlan),
    operands: &gemm_bi_operands,
    up_or_z: *const gemm_bi_matrix,
) -> Result<()> {
    let gemm_bi_operands { a, b, d, pre_activation, offsets, .. } = operands;
    let generation = device.generation().expect("every supported architecture has a model");
    // SAFETY: the caller passes valid pointers and host memory. The outputs are written after the last read.
    unsafe {
        let build_inputs = if plan.epilogue() == MlpEpilogue::Gate { MlpInputs::gate } else { MlpInputs::gradient };
        let inputs = build_inputs(a.view("a")?, b.view("b")?, view_third_input("up_or_z", up_or_z, operands)?);
        plan.can_implement(inputs, &operands.view_output()?)?;
        let matrices = [view_on_host(a)?, view_on_host(b)?, view_on_host(read("up_or_z", up_or_z)?)?];
        let offsets = offsets.if_present().map(|offsets| view_on_host(offsets)?.to_vec()).transpose()?;
        let results = reference::mlp_gemm(
            generation,
            plan.descriptor(),
            plan.epilogue(),
            matrices.each_ref(),
            offsets.as_deref(),
        )?;
        store_on_host(&results.d, d)?;
        (results.pre_activation.iter().zip(pre_activation.if_present()))
            .try_for_each(|(result, matrix)| store_on_host(result, matrix))
    }
}

crate::export! {
    fn gemm_bi_forward_gated(
        linear: *const gemm_bi_linear, operands: *const gemm_bi_operands, up: *const gemm_bi_matrix,
        stream: gemm_bi_stream,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, and the memory and the stream outlive the work.
        run_ffi_call(|| unsafe {
            let (operands, (linear, stream)) = (read_plain_operands(operands)?, read_linear(linear, stream)?);
            let b = operands.b.view("b")?;
            let weights = if up.is_null() { linear.unstack(b)? } else { [b, view_third_input("up", up, &operands)?] };
            linear.forward_gated(&stream, operands.a.view("a")?, weights, operands.view_output()?)
        })
    }

    fn gemm_bi_backward_dz(
        linear: *const gemm_bi_linear, operands: *const gemm_bi_operands, activation: gemm_bi_activation,
        z: *const gemm_bi_matrix, stream: gemm_bi_stream,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, and the memory and the stream outlive the work.
        run_ffi_call(|| unsafe {
            let (operands, (linear, stream)) = (read_plain_operands(operands)?, read_linear(linear, stream)?);
            let (dy, weights) = (operands.a.view("a")?, operands.b.view("b")?);
            let (activation, z) = (Enum::from_c("activation", activation)?, view_third_input("z", z, &operands)?);
            linear.backward_dz(&stream, dy, weights, activation, z, operands.view_output()?)
        })
    }

    fn gemm_bi_mlp_reference(
        architecture: c_int, descriptor: *const gemm_bi_descriptor, epilogue: gemm_bi_mlp_epilogue,
        operands: *const gemm_bi_operands, up_or_z: *const gemm_bi_matrix,
    ) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid, and host memory.
        run_ffi_call(|| unsafe {
            let plan = select_offline_plan(architecture, descriptor, epilogue)?;
            compute_reference(plan, &read_plain_operands(operands)?, up_or_z)
        })
    }

    fn gemm_bi_mlp_fingerprint(
        architecture: c_int, descriptor: *const gemm_bi_descriptor, epilogue: gemm_bi_mlp_epilogue,
        fingerprint: *mut u64,
    ) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid.
        run_ffi_call(|| unsafe {
            let (_, plan) = select_offline_plan(architecture, descriptor, epilogue)?;
            write("fingerprint", fingerprint, || Ok(plan.precision_guarantee().fingerprint.0))
        })
    }
}
