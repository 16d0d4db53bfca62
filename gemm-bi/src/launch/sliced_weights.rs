//! Borrowed sliced weights, and the part of them that a GEMM reads.

use std::ffi::c_void;

use super::fixed_point_kernels::Slices;
use super::operands::Input;
use crate::cuda::view::{MatrixRef, Memory, View};
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::layout::Layout;
use crate::problem::sliced_layout::SlicedLayout;

/// [Sliced weights](crate::SlicedWeights) in borrowed memory. They convert to an [`Input`] of shape `[outputs, inputs]`.
#[derive(Clone, Copy, Debug)]
pub struct SlicedWeightsRef<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) layout: SlicedLayout,
}

impl<'a> SlicedWeightsRef<'a> {
    /// The weights that [`slice_weights`](crate::slice_weights) wrote to `bytes`: a contiguous row of at least
    /// [`SlicedLayout::bytes`] u8, at a multiple of [`SlicedLayout::ALIGNMENT`]. Other contents give meaningless
    /// results, but no access outside the row.
    pub fn new(bytes: MatrixRef<'a>, layout: SlicedLayout) -> Result<Self> {
        let memory =
            bytes.0.validate_bytes("the memory of the sliced weights", layout.bytes(), SlicedLayout::ALIGNMENT)?;
        Ok(Self { memory, layout })
    }

    /// The same in the caller's memory.
    ///
    /// # Safety
    ///
    /// As for [`MatrixRef::from_raw`], over [`SlicedLayout::bytes`] bytes.
    pub unsafe fn from_raw(data: *const c_void, layout: SlicedLayout) -> Result<Self> {
        let row = Layout::row_major(1, layout.bytes());
        // SAFETY: the caller guarantees that these bytes are readable.
        unsafe { MatrixRef::from_raw(data, ElementType::U8, row) }.and_then(|bytes| Self::new(bytes, layout))
    }

    /// The type, shape and segment length.
    pub fn layout(&self) -> SlicedLayout {
        self.layout
    }

    /// The `[inputs, outputs]` transpose, which is B in the forward pass.
    pub fn transposed(self) -> Input<'a> {
        Input::from(self).transposed()
    }

    /// Every matrix of segment `index`.
    pub(crate) fn get_segment(&self, index: usize) -> Slices<'a> {
        let (layout, dense, k_begin) = (self.layout, self.layout.dense_layout(), index * self.layout.segment());
        let offsets = [layout.get_slices_offset(k_begin), layout.get_scales_offset(index)];
        let extents = [dense.batch, dense.rows, layout.segment().min(dense.cols - k_begin)];
        Slices::new(offsets.map(|offset| self.memory.offset(offset)), layout.element(), extents)
    }
}

impl<'a> From<SlicedWeightsRef<'a>> for Input<'a> {
    fn from(SlicedWeightsRef { memory, layout }: SlicedWeightsRef<'a>) -> Self {
        // These strides stay inside the memory, and still tell a batch from a broadcast matrix.
        let shape = layout.dense_layout().with_leading(0).with_batch_stride(1);
        Self { slicing: Some(layout), ..MatrixRef(View { memory, element: layout.element(), layout: shape }).into() }
    }
}
