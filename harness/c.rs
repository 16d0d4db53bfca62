//! Runs test cases through the C interface.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use gemm_bi::{DeviceBuffer, ElementType, Layout};
use gemm_bi_capi::bindings::*;

use crate::case::{Addend, Expected, Operands};
use crate::guarded::GuardedMatrix;

/// Returns this thread's last error message.
pub fn get_last_error() -> String {
    // SAFETY: the pointer is a valid C string until this thread's next failing call.
    unsafe { CStr::from_ptr(gemm_bi_last_error()) }.to_string_lossy().into()
}

/// Converts a failing `status` to an error.
pub fn check_status(status: gemm_bi_status) -> Result<()> {
    ensure!(status == GEMM_BI_OK, "status {status}: {}", get_last_error());
    Ok(())
}

/// A transposed view of the same memory.
pub fn transposed(matrix: gemm_bi_matrix) -> gemm_bi_matrix {
    gemm_bi_matrix { rows: matrix.cols, cols: matrix.rows, order: matrix.order ^ 1, ..matrix }
}

/// A plan that is destroyed when dropped.
#[derive(Debug)]
pub struct Plan(pub *mut gemm_bi_plan);

impl Plan {
    /// Wraps the plan that `create` writes.
    pub fn new(create: impl FnOnce(*mut *mut gemm_bi_plan) -> gemm_bi_status) -> Result<Self, gemm_bi_status> {
        let mut plan = null_mut();
        match create(&mut plan) {
            GEMM_BI_OK => Ok(Self(plan)),
            status => Err(status),
        }
    }

    /// Queries the plan's properties.
    pub fn query_info(&self) -> gemm_bi_plan_info {
        let mut info = gemm_bi_plan_info::default();
        // SAFETY: the plan is live, and `info` is writable.
        assert_eq!(unsafe { gemm_bi_plan_query(self.0, &mut info, size_of_val(&info)) }, GEMM_BI_OK);
        info
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: `self` owns the plan, which is not used again.
        unsafe { gemm_bi_plan_destroy(self.0) };
    }
}

impl Operands<'_> {
    /// Converts the operands to the C struct.
    pub fn to_c(&self) -> Result<gemm_bi_operands> {
        let (case, d) = (&self.inputs.case, self.d.to_c(self.stream)?);
        let convert_optional = |guarded: &Option<GuardedMatrix>| {
            guarded.as_ref().map_or(Ok(Default::default()), |guarded| guarded.to_c(self.stream))
        };
        let convert_offsets = |ends: &DeviceBuffer<i32>| {
            anyhow::Ok(gemm_bi_matrix::new(
                ends.ptr_on(self.stream)?.cast(),
                ElementType::I32,
                Layout::row_major(1, ends.len()),
            ))
        };
        let (b, b_weights) = match &self.packed {
            Some(packed) => {
                let weights = gemm_bi_packed_weights::new(packed.bytes.to_c(self.stream)?.data, packed.layout);
                (Default::default(), gemm_bi_packed_weights { order: self.b.to_c(self.stream)?.order, ..weights })
            }
            None if self.sliced.is_some() => Default::default(),
            None => (self.b.to_c(self.stream)?, Default::default()),
        };
        let mut b_sliced = gemm_bi_sliced_weights::default();
        if let Some((bytes, layout)) = &self.sliced {
            b_sliced = gemm_bi_sliced_weights::new(bytes.to_c(self.stream)?.data, *layout);
            b_sliced.order = GEMM_BI_COL_MAJOR;
        }
        Ok(gemm_bi_operands {
            size: size_of::<gemm_bi_operands>(),
            a: self.a.to_c(self.stream)?,
            b,
            b_weights,
            b_sliced,
            d,
            alpha: case.alpha,
            beta: if case.c == Addend::Absent { 0.0 } else { case.beta },
            c: if case.c == Addend::InPlace { d } else { convert_optional(&self.c)? },
            bias: convert_optional(&self.bias)?,
            pre_activation: convert_optional(&self.pre_activation)?,
            offsets: self.offsets.as_ref().map_or(Ok(Default::default()), convert_offsets)?,
            row_scales: convert_optional(&self.scales[0])?,
            column_scales: convert_optional(&self.scales[1])?,
            a_block_scales: convert_optional(&self.block_scales[0])?,
            b_block_scales: transposed(convert_optional(&self.block_scales[1])?),
            ..Default::default()
        })
    }

    /// Creates a C plan for these operands' strides and alignment.
    pub fn create_c_plan(&self) -> Result<Plan> {
        let (descriptor, operands) = ((&self.inputs.case.descriptor).into(), self.to_c()?);
        // SAFETY: the pointers are to live values.
        Plan::new(|plan| unsafe {
            gemm_bi_plan_create(self.stream.device().ordinal(), &descriptor, null(), &operands, plan)
        })
        .map_err(|_| anyhow::anyhow!(get_last_error()))
    }

    /// Runs the GEMM through C on poisoned outputs, and compares them with `expected`.
    pub fn check_through_c(&mut self, expected: &Expected) -> Result<()> {
        let plan = self.create_c_plan()?;
        self.workspace = DeviceBuffer::zeros(self.stream, plan.query_info().workspace_size)?;
        self.poison_outputs()?;
        let (workspace, bytes) = (self.workspace.mut_ptr_on(self.stream)?.cast(), self.workspace.len());
        // SAFETY: the buffers wait for this stream before they are freed.
        let status = unsafe { gemm_bi_run(plan.0, &self.to_c()?, workspace, bytes, self.stream.as_raw().cast()) };
        check_status(status)
            .and_then(|()| self.verify(expected))
            .with_context(|| format!("through C, in {:?}", self.inputs.case))
    }
}
