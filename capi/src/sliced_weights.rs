//! Weights that are sliced once for the FixedPoint mode.

use std::ffi::{c_int, c_void};

use gemm_bi::{ElementType, Input, Layout, MatrixMut, Order, Result, SlicedLayout, SlicedWeightsRef};

use crate::bindings::*;
use crate::boundary::{self, check_pointer, invalid_argument, read, run_ffi_call, write};
use crate::enums::Enum;

impl gemm_bi_sliced_weights {
    /// Describes the row-major weights at `data`.
    pub fn new(data: *const c_void, layout: SlicedLayout) -> Self {
        let Layout { rows: outputs, cols: inputs, batch, .. } = layout.dense_layout();
        let (type_, segment) = (layout.element().to_c(), layout.segment());
        Self { data, type_, order: GEMM_BI_ROW_MAJOR, outputs, inputs, batch, segment }
    }

    pub(crate) fn is_present(&self) -> bool {
        self.type_ != GEMM_BI_NONE
    }

    fn get_layout(&self) -> Result<SlicedLayout> {
        let element = Enum::from_c("the sliced weights' type", self.type_)?;
        SlicedLayout::new(element, self.batch, self.outputs, self.inputs, self.segment)
    }

    pub(crate) unsafe fn view_input<'a>(&self) -> Result<Input<'a>> {
        // SAFETY: the caller keeps the memory valid until the work completes.
        let input = Input::from(unsafe { SlicedWeightsRef::from_raw(self.data, self.get_layout()?) }?);
        let order: Order = Enum::from_c("the sliced weights' order", self.order)?;
        Ok(if order == Order::RowMajor { input } else { input.transposed() })
    }
}

fn get_sliced_layout(matrix: &gemm_bi_matrix, segment: usize) -> Result<SlicedLayout> {
    let (element, dense) = matrix.with_layout("the matrix", |element, layout| Ok((element, layout)))?;
    SlicedLayout::new(element, dense.batch, dense.rows, dense.cols, segment)
}

crate::export! {
    fn gemm_bi_sliced_weights_query(
        matrix: *const gemm_bi_matrix, segment: usize, weights: *mut gemm_bi_sliced_weights, bytes: *mut usize,
    ) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid.
        run_ffi_call(|| unsafe {
            let layout = get_sliced_layout(read("the matrix", matrix)?, segment)?;
            check_pointer("weights", weights)?;
            write("bytes", bytes, || Ok(layout.bytes()))?;
            write("weights", weights, || Ok(gemm_bi_sliced_weights::new(std::ptr::null(), layout)))
        })
    }

    fn gemm_bi_slice_weights(
        device: c_int, matrix: *const gemm_bi_matrix, weights: *const gemm_bi_sliced_weights, stream: gemm_bi_stream,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, and the caller keeps the memory and the stream valid for the work.
        run_ffi_call(|| unsafe {
            let (matrix, weights) = (read("the matrix", matrix)?, read("weights", weights)?);
            let layout = weights.get_layout()?;
            if layout != get_sliced_layout(matrix, weights.segment)? {
                let expected = "as gemm_bi_sliced_weights_query describes them";
                return Err(invalid_argument("weights", "of another type or shape", expected));
            }
            if layout.bytes() > 0 && weights.data == matrix.data {
                return Err(invalid_argument("weights", "in the matrix's memory", "disjoint from it"));
            }
            let (source, row) = (matrix.view("the matrix")?, Layout::row_major(1, layout.bytes()));
            let destination = MatrixMut::from_raw(weights.data.cast_mut(), ElementType::U8, row)?;
            let stream = boundary::wrap_stream(&boundary::get_device(device)?, stream);
            gemm_bi::slice_weights(&stream, source, layout.segment(), destination).map(drop)
        })
    }
}
