//! Runs mapped GEMMs through gemm-bi's API.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use gemm_bi::{
    BatchMut, BatchRef, Device, ElementType, Error, GemmDescriptor, GemmPlan, Input, Layout, Linear, MatrixMut,
    MatrixRef, Output, Preference, Scratch, Stream, WeightLayout, Workspace,
};

use super::library::Library;
use super::workspaces::CallerWorkspace;
use crate::constants::*;
use crate::mapping::arguments::Address;
use crate::mapping::gemm::{Addressing, Gemm, Matrix, Scalar};
use crate::mapping::rejection::Rejection;

const CUDA_ERROR_MEMORY_ALLOCATION: i32 = 2;

pub enum Failure {
    /// No output has been written, so cuBLAS can run the call.
    Rejected(Rejection),
    /// Some output may have been written.
    Aborted { status: Status, cause: String },
}

impl From<Rejection> for Failure {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Cuda { code: CUDA_ERROR_MEMORY_ALLOCATION, .. } => CUBLAS_STATUS_ALLOC_FAILED,
            Error::Cuda { .. } => CUBLAS_STATUS_EXECUTION_FAILED,
            _ => return Self::Rejected(error.into()),
        };
        Self::Aborted { status, cause: error.to_string() }
    }
}

/// cuBLAS requires a handle's device to be current, and a cuBLASLt handle has no device.
fn open_current_device() -> Result<Device, Rejection> {
    /// The devices without kernels. Opening one again would query it in every call.
    static UNSUPPORTED: Mutex<Vec<(usize, Error)>> = Mutex::new(Vec::new());
    let (ordinal, lock) =
        (Device::get_current_ordinal()?, || UNSUPPORTED.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some((_, error)) = lock().iter().find(|(unsupported, _)| *unsupported == ordinal) {
        return Err(error.clone().into());
    }
    let record_error = |error: &Error| {
        if matches!(error, Error::UnsupportedArchitecture { .. }) {
            lock().push((ordinal, error.clone()));
        }
    };
    Ok(Device::shared(ordinal).inspect_err(record_error)?)
}

/// The context of one call.
///
/// # Safety
///
/// Its methods require the stream to be on the current device, and the workspace and every matrix to stay valid for the
/// work that they enqueue there.
pub struct Launcher<'a> {
    pub library: &'a Library,
    pub handle: Address,
    pub stream: Address,
    pub workspace: CallerWorkspace,
    pub sm_count_target: i32,
}

impl Launcher<'_> {
    pub unsafe fn launch_gemms(&self, gemms: &[Gemm]) -> Result<(), Failure> {
        if gemms.is_empty() {
            return Ok(());
        }
        let device = open_current_device()?;
        // SAFETY: the stream is the caller's, on the current device, and outlives the call.
        let stream = unsafe { Stream::from_raw(&device, self.stream as *mut c_void) };
        // A grouped call can be forwarded only if none of it has run.
        for gemm in &gemms[1..] {
            // SAFETY: the views are not accessed.
            let (a, b, output) = unsafe { view_operands(gemm) }?;
            self.select_plan(&device, gemm, a, b, &output)?;
        }
        for (index, gemm) in gemms.iter().enumerate() {
            // SAFETY: the caller guarantees the memory.
            match unsafe { self.launch_with_reversal(&stream, gemm) } {
                Err(Failure::Rejected(Rejection { status, cause })) if index > 0 => {
                    return Err(Failure::Aborted { status, cause });
                }
                result => result?,
            }
        }
        Ok(())
    }

    fn get_preference(&self) -> Preference {
        Preference {
            max_sms: u32::try_from(self.sm_count_target).ok().filter(|count| *count > 0),
            ..Preference::default()
        }
    }

    fn select_plan(
        &self,
        device: &Device,
        gemm: &Gemm,
        a: Input<'_>,
        b: Input<'_>,
        output: &Output<'_>,
    ) -> gemm_bi::Result<GemmPlan> {
        let descriptor = GemmDescriptor::of(gemm.math, a, b, output).with_activation(gemm.activation);
        GemmPlan::select_for(device.info(), &descriptor, &self.get_preference(), a, b)
    }

    /// Uses the caller's workspace if the fastest plan fits in it, and else gemm-bi's pool.
    unsafe fn launch_gemm(&self, stream: &Stream, gemm: &Gemm) -> gemm_bi::Result<()> {
        let CallerWorkspace { address, bytes } = self.workspace;
        // SAFETY: the caller guarantees the memory.
        let (a, b, output) = unsafe { view_operands(gemm) }?;
        if address != 0 && bytes > 0 {
            let plan = self.select_plan(stream.device(), gemm, a, b, &output)?;
            if plan.workspace_size() <= bytes {
                // SAFETY: the caller lends the workspace to work on this stream.
                let workspace =
                    (plan.workspace_size() > 0).then(|| unsafe { Workspace::from_raw(address as *mut c_void, bytes) });
                return plan.run(stream, a, b, output, workspace.transpose()?);
            }
        }
        let layer = Linear::new(WeightLayout::InOut).with_math(gemm.math).with_activation(gemm.activation);
        layer.with_preference(self.get_preference()).forward(stream, a, b, output)
    }

    /// gemm-bi has no negative strides, so a GEMV's reversed x and y are copied to scratch memory, and y back again.
    unsafe fn launch_with_reversal(&self, stream: &Stream, gemm: &Gemm) -> Result<(), Failure> {
        let copy_vector = |vector: &Matrix, ends| {
            // SAFETY: one end is the caller's vector, and the other is scratch memory of its length.
            match unsafe { self.library.copy_vector(self.handle, vector.element, vector.layout.cols, ends) } {
                CUBLAS_STATUS_SUCCESS => Ok(()),
                status => Err(Failure::Aborted { status, cause: "cuBLAS cannot copy a reversed vector".into() }),
            }
        };
        let locate_reversed = |vector: &Matrix| (vector.address, -(vector.layout.strides().1 as i64));
        let gather_vector = |vector: &mut Matrix| -> Result<Option<Scratch<'_>>, Failure> {
            if vector.addressing != Addressing::Reversed {
                return Ok(None);
            }
            gemm.get_descriptor().validate()?;
            let scratch =
                Scratch::from_pool(stream, vector.layout.cols * vector.element.size()).map_err(Rejection::from)?;
            let address = scratch.as_ptr() as Address;
            copy_vector(vector, [locate_reversed(vector), (address, 1)])?;
            *vector = Matrix::new(address, vector.element, Layout::row_major(1, vector.layout.cols));
            Ok(Some(scratch))
        };
        let mut dense = *gemm;
        let (_x_scratch, y_scratch) = (gather_vector(&mut dense.a)?, gather_vector(&mut dense.d)?);
        if y_scratch.is_some() {
            dense.c = dense.c.and(Some(dense.d));
        }
        // SAFETY: the caller guarantees its memory, and the scratch memory is freed in stream order.
        unsafe { self.launch_gemm(stream, &dense) }?;
        y_scratch.map_or(Ok(()), |_scratch| copy_vector(&gemm.d, [(dense.d.address, 1), locate_reversed(&gemm.d)]))
    }
}

/// # Safety
///
/// The matrices must stay valid for any work that uses the views.
unsafe fn view_operands<'a>(gemm: &Gemm) -> gemm_bi::Result<(Input<'a>, Input<'a>, Output<'a>)> {
    // SAFETY: the caller guarantees the matrix.
    let view = |matrix: Matrix| unsafe { MatrixRef::from_raw(matrix.address as _, matrix.element, matrix.layout) };
    // SAFETY: likewise, and cuBLAS forbids an output to overlap an input other than C.
    let view_mut = |matrix: Matrix| unsafe { MatrixMut::from_raw(matrix.address as _, matrix.element, matrix.layout) };
    let get_alignment = |element: ElementType| gemm.pointer_alignment.unwrap_or(element.size());
    let view_batch = |matrix @ Matrix { address, element, layout, .. }: Matrix| match matrix.addressing {
        // SAFETY: likewise, and cuBLAS requires this alignment.
        Addressing::PointerArray => unsafe {
            BatchRef::from_pointers(address as _, get_alignment(element), element, layout)
        },
        _ => view(matrix).map(BatchRef::from),
    };
    let view_input = |matrix, block_scales: Option<Matrix>| match block_scales {
        Some(scales) => Ok(view(matrix)?.with_block_scales(view(scales)?)),
        None => view_batch(matrix).map(Input::from),
    };
    let view_scalar = |address, element| view(Matrix::new(address, element, Layout::row_major(1, 1)));

    let Matrix { address, element, layout, addressing } = gemm.d;
    let mut output: Output<'_> = match addressing {
        Addressing::PointerArray => {
            // SAFETY: as in `view_mut` and `view_batch`.
            unsafe { BatchMut::from_pointers(address as _, get_alignment(element), element, layout) }?.into()
        }
        _ => view_mut(gemm.d)?.into(),
    };
    output = match gemm.alpha {
        Scalar::Host(alpha) => output.alpha(alpha),
        Scalar::Device(address, element) => output.device_alpha(view_scalar(address, element)?),
    };
    if let Some(c) = gemm.c {
        let add_c = |output: Output<'a>, beta| match c == gemm.d {
            true => Ok(output.accumulate(beta)),
            false => view_batch(c).map(|c| output.plus_batch(beta, c)),
        };
        output = match gemm.beta {
            Scalar::Host(beta) => add_c(output, beta)?,
            Scalar::Device(address, element) => add_c(output, 1.0)?.device_beta(view_scalar(address, element)?),
        };
    }
    let vectors: [(_, fn(_, _) -> _); 3] =
        [(gemm.bias, Output::bias), (gemm.scales[0], Output::row_scales), (gemm.scales[1], Output::column_scales)];
    for (vector, add_vector) in vectors {
        if let Some(vector) = vector {
            output = add_vector(output, view(vector)?);
        }
    }
    if let Some(pre_activation) = gemm.pre_activation {
        output = output.keep_pre_activation(view_mut(pre_activation)?);
    }
    Ok((view_input(gemm.a, gemm.block_scales[0])?, view_input(gemm.b, gemm.block_scales[1])?, output))
}
