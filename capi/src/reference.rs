//! The CPU reference, and the self-test.

use std::ffi::c_int;

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{Activation, DeviceInfo, GemmPlan, MatrixRef, Preference, Result};

use crate::bindings::*;
use crate::boundary::{self, run_ffi_call, write};
use crate::descriptors;
use crate::versioned::read_sized;

/// Returns the byte range of `matrix`. The construction of `view` checked that it fits the address space.
fn get_bytes(matrix: &gemm_bi_matrix, view: MatrixRef<'_>) -> *mut [u8] {
    let len = view.layout().stored(view.element()).span().unwrap_or(0) * view.element().size();
    std::ptr::slice_from_raw_parts_mut(
        if len == 0 { std::ptr::dangling_mut() } else { matrix.data.cast_mut().cast() },
        len,
    )
}

pub unsafe fn view_on_host<'a>(matrix: &gemm_bi_matrix) -> Result<HostMatrix<'a>> {
    // SAFETY: the caller passes valid host memory, and no GPU work is enqueued on the view.
    unsafe {
        let view = matrix.view("a matrix")?;
        HostMatrix::from_bytes(&*get_bytes(matrix, view), view.element(), view.layout())
    }
}

pub unsafe fn store_on_host(result: &HostMatrix<'_>, destination: &gemm_bi_matrix) -> Result<()> {
    // SAFETY: the caller passes valid host memory, and no borrow of it is still live.
    unsafe {
        let view = destination.view("an output")?;
        result.copy_to(&mut *get_bytes(destination, view), view.layout())
    }
}

unsafe fn compute_reference(
    architecture: c_int,
    descriptor: *const gemm_bi_descriptor,
    operands: &gemm_bi_operands,
) -> Result<()> {
    if operands.b_sliced.is_present() {
        return Err(boundary::invalid_argument("b_sliced", "present", "absent; pass the original weights as b"));
    }
    if operands.b_weights.is_present() {
        let expected = "absent; pass the result of gemm_bi_dequantize_reference as b, with a dense descriptor";
        return Err(boundary::invalid_argument("b_weights", "present", expected));
    }
    // SAFETY: the caller passes valid pointers and host memory. D is written only after the last read of C.
    unsafe {
        let (device, descriptor) = (
            DeviceInfo::for_architecture(architecture.into())?,
            descriptors::convert_descriptor(read_sized(descriptor)?)?,
        );
        if descriptor.indirect {
            let expected = "0 for the reference; strided batches and host scalars give the same bits";
            return Err(boundary::invalid_argument("the descriptor's indirect", 1, expected));
        }
        let [a, b] = operands.view_inputs()?;
        let plan = GemmPlan::select_for(&device, &descriptor, &Preference::default(), a, b)?;
        let fake_workspace =
            gemm_bi::Workspace::from_raw(gemm_bi::Workspace::ALIGNMENT as *mut _, plan.workspace_size())?;
        plan.can_implement(a, b, &operands.view_output()?, Some(&fake_workspace))?;

        let view_optional =
            |matrix: &gemm_bi_matrix| matrix.if_present().map(|matrix| view_on_host(matrix)).transpose();
        let (c, bias) = (operands.get_addend()?.map(|c| view_on_host(c)).transpose()?, view_optional(&operands.bias)?);
        let scales = [view_optional(&operands.row_scales)?, view_optional(&operands.column_scales)?];
        let block_scales = [view_optional(&operands.a_block_scales)?, view_optional(&operands.b_block_scales)?];
        let offsets = view_optional(&operands.offsets)?.map(|offsets| offsets.to_vec()).transpose()?;
        let epilogue = Epilogue {
            alpha: operands.alpha,
            beta: operands.beta,
            c: c.as_ref(),
            bias: bias.as_ref(),
            offsets: offsets.as_deref(),
            scales: scales.each_ref().map(Option::as_ref),
            block_scales: block_scales.each_ref().map(Option::as_ref),
        };
        let generation = device.generation().expect("every supported architecture has a model");
        let (a, b, mut results) = (view_on_host(&operands.a)?, view_on_host(&operands.b)?, Vec::new());
        for (matrix, activation) in
            [(&operands.d, descriptor.activation), (&operands.pre_activation, Activation::Identity)]
        {
            if matrix.if_present().is_some() {
                results.push((
                    matrix,
                    reference::gemm(generation, &descriptor.with_activation(activation), &a, &b, &epilogue)?,
                ));
            }
        }
        results.iter().try_for_each(|(matrix, result)| store_on_host(result, matrix))
    }
}

crate::export! {
    fn gemm_bi_reference(
        architecture: c_int, descriptor: *const gemm_bi_descriptor, operands: *const gemm_bi_operands,
    ) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid.
        run_ffi_call(|| unsafe { compute_reference(architecture, descriptor, &read_sized(operands)?) })
    }

    fn gemm_bi_self_test(device: c_int, unmodelled: *mut usize) -> gemm_bi_status {
        run_ffi_call(|| {
            let count = gemm_bi::self_test(&boundary::get_device(device)?)?.unmodelled.len();
            // SAFETY: the caller passes a pointer that is null or valid.
            if unmodelled.is_null() { Ok(()) } else { unsafe { write("unmodelled", unmodelled, || Ok(count)) } }
        })
    }
}
