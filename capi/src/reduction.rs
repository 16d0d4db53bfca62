//! The row reductions.

use std::ffi::{c_int, c_void};

use gemm_bi::{MatrixRef, Reduction, ReductionOutput, Result, reference};

use crate::bindings::*;
use crate::boundary::{self, check_pointer, invalid_argument, run_ffi_call, write};
use crate::enums::Enum;
use crate::plans::wrap_workspace;
use crate::reference::{store_on_host, view_on_host};
use crate::versioned::{Versioned, read_sized, write_sized};

impl gemm_bi_reduction {
    /// The checked arguments of [`gemm_bi::reduce_rows`].
    unsafe fn get_arguments<'a>(&self) -> Result<(Reduction, MatrixRef<'a>, ReductionOutput<'a>)> {
        let is_variance = [GEMM_BI_REDUCE_VARIANCE, GEMM_BI_REDUCE_STANDARD_DEVIATION].contains(&self.kind);
        let reduction = Reduction::from_c("kind", self.kind)?.with_parameter(if is_variance {
            self.correction
        } else {
            self.epsilon
        });
        // SAFETY: the caller keeps the matrices' memory valid until the work completes.
        unsafe {
            let (x, mut output) = (self.x.view("x")?, ReductionOutput::new(self.y.view_mut("y")?));
            output = self.weight.view_if_present("weight")?.into_iter().fold(output, ReductionOutput::weight);
            output = self.bias.view_if_present("bias")?.into_iter().fold(output, ReductionOutput::bias);
            if let Some(mean) = self.mean.if_present() {
                output = output.keep_mean(mean.view_mut("mean")?);
            }
            if let Some(inverse_deviation) = self.inverse_deviation.if_present() {
                output = output.keep_inverse_deviation(inverse_deviation.view_mut("inverse_deviation")?);
            }
            output.check(reduction, x)?;
            if self.y.data == self.x.data && !x.layout().is_empty() {
                return Err(invalid_argument("y", "in the memory of x", "disjoint from it"));
            }
            Ok((reduction, x, output))
        }
    }

    unsafe fn compute_on_host(&self) -> Result<()> {
        // SAFETY: the caller passes valid host memory, and the outputs are written after the last read.
        unsafe {
            let (reduction, output_type) = (self.get_arguments()?.0, self.y.view("y")?.element());
            let [weight, bias] =
                [&self.weight, &self.bias].map(|matrix| matrix.if_present().map(|matrix| view_on_host(matrix)));
            let (weight, bias) = (weight.transpose()?, bias.transpose()?);
            let result = reference::reduce_rows(
                reduction,
                &view_on_host(&self.x)?,
                output_type,
                weight.as_ref(),
                bias.as_ref(),
            )?;
            let results = std::iter::once(&result.y).chain(result.statistics.iter().flatten());
            let mut outputs = results.zip([&self.y, &self.mean, &self.inverse_deviation]);
            outputs.try_for_each(|(result, matrix)| {
                matrix.if_present().map_or(Ok(()), |matrix| store_on_host(result, matrix))
            })
        }
    }
}

crate::export! {
    fn gemm_bi_reduction_init(
        reduction: *mut gemm_bi_reduction, size: usize, kind: gemm_bi_reduction_kind,
    ) -> gemm_bi_status {
        let value = gemm_bi_reduction { kind, ..Versioned::get_defaults() };
        // SAFETY: the caller passes a pointer that is null or valid.
        run_ffi_call(|| unsafe { write_sized(reduction, size, value) })
    }

    fn gemm_bi_reduction_query(
        reduction: *const gemm_bi_reduction, workspace_size: *mut usize, fingerprint: *mut u64,
    ) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid.
        run_ffi_call(|| unsafe {
            let arguments = read_sized(reduction)?;
            let ((reduction, x, _), output_type) = (arguments.get_arguments()?, arguments.y.view("y")?.element());
            check_pointer("fingerprint", fingerprint)?;
            write("workspace_size", workspace_size, || reduction.workspace_size(x))?;
            write("fingerprint", fingerprint, || Ok(reduction.fingerprint(x.element(), output_type).0))
        })
    }

    fn gemm_bi_reduce(
        device: c_int, reduction: *const gemm_bi_reduction, memory: *mut c_void, bytes: usize, stream: gemm_bi_stream,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, and the caller keeps the memory and the stream valid for the work.
        run_ffi_call(|| unsafe {
            let (reduction, x, output) = read_sized(reduction)?.get_arguments()?;
            let stream = boundary::wrap_stream(&boundary::get_device(device)?, stream);
            gemm_bi::reduce_rows(&stream, reduction, x, output, wrap_workspace(memory, bytes)?)
        })
    }

    fn gemm_bi_reduce_reference(reduction: *const gemm_bi_reduction) -> gemm_bi_status {
        // SAFETY: the pointer is null or valid, and its matrices are valid host memory.
        run_ffi_call(|| unsafe { read_sized(reduction)?.compute_on_host() })
    }
}
