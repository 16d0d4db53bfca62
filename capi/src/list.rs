//! Lists of GEMMs.

use std::ffi::c_int;

use gemm_bi::{Device, GemmDescriptor, GemmList, ListedGemm, Stream};

use crate::bindings::*;
use crate::boundary::{self, check_pointer, invalid_argument, run_ffi_call, write};
use crate::descriptors::{convert_descriptor, read_preference};
use crate::versioned::read_sized_element;

crate::export! {
    fn gemm_bi_list_create(
        device: c_int, count: usize, descriptors: *const gemm_bi_descriptor, operand_array: *const gemm_bi_operands,
        raw_preference: *const gemm_bi_preference, list: *mut *mut gemm_bi_list,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, the arrays have `count` entries, and the caller keeps the memory
        // valid.
        run_ffi_call(|| unsafe {
            if count > GemmDescriptor::MAX_GROUPS {
                return Err(invalid_argument(
                    "the count",
                    count,
                    format_args!("at most {}", GemmDescriptor::MAX_GROUPS),
                ));
            }
            let read_gemm = |index| {
                let operands = read_sized_element(operand_array, index)?;
                let [a, b] = operands.view_inputs()?;
                ListedGemm::new(
                    &convert_descriptor(read_sized_element(descriptors, index)?)?,
                    a,
                    b,
                    operands.view_output()?,
                )
            };
            let gemms = (0..count).map(read_gemm).collect::<Result<_, _>>()?;
            write("the output pointer for the list", list, || {
                let device = boundary::get_device(device)?;
                let list = GemmList::prepare(&Stream::new(&device)?, gemms, &read_preference(raw_preference)?)?;
                Ok(Box::into_raw(Box::new((list, device))).cast())
            })
        })
    }

    fn gemm_bi_list_run(list: *mut gemm_bi_list, stream: gemm_bi_stream) -> gemm_bi_status {
        // SAFETY: `list` is null, or came from `gemm_bi_list_create` and no other thread uses it. The caller keeps it
        // and the operands valid until the work completes.
        run_ffi_call(|| unsafe {
            check_pointer("the list", list)?;
            let (list, device) = &mut *list.cast::<(GemmList, Device)>();
            list.run_untracked(&boundary::wrap_stream(device, stream))
        })
    }

    fn gemm_bi_list_destroy(list: *mut gemm_bi_list) {
        if !list.is_null() {
            // SAFETY: `list` came from `gemm_bi_list_create`, and is not used again.
            drop(unsafe { Box::<(GemmList, Device)>::from_raw(list.cast()) });
        }
    }
}
