//! Borrowed packed weights, and the part of them that a GEMM reads.

use std::ffi::c_void;
use std::ops::Range;

use crate::cuda::view::{MatrixRef, Memory, View};
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::layout::{Layout, Order};
use crate::problem::packed_layout::PackedLayout;

/// Packed weights in borrowed memory. They convert to an [`Input`](crate::Input) of shape `[outputs, inputs]`.
#[derive(Clone, Copy, Debug)]
pub struct PackedWeightsRef<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) layout: PackedLayout,
}

impl<'a> PackedWeightsRef<'a> {
    /// The weights that [`pack_weights`](crate::pack_weights) wrote to `bytes`: a contiguous row of at least
    /// [`PackedLayout::bytes`] u8, at a multiple of [`PackedLayout::ALIGNMENT`]. Other contents give meaningless
    /// results, but no access outside the row.
    pub fn new(bytes: MatrixRef<'a>, layout: PackedLayout) -> Result<Self> {
        let memory =
            bytes.0.validate_bytes("the memory of the packed weights", layout.bytes(), PackedLayout::ALIGNMENT)?;
        Ok(Self { memory, layout })
    }

    /// The same in the caller's memory.
    ///
    /// # Safety
    ///
    /// As for [`MatrixRef::from_raw`], over [`PackedLayout::bytes`] bytes.
    pub unsafe fn from_raw(data: *const c_void, layout: PackedLayout) -> Result<Self> {
        // SAFETY: the caller guarantees that these bytes are readable.
        Self::new(unsafe { MatrixRef::from_raw(data, ElementType::U8, Layout::row_major(1, layout.bytes())) }?, layout)
    }

    /// The format, type and shape.
    pub fn layout(&self) -> PackedLayout {
        self.layout
    }

    /// Some of the batch's matrices.
    pub fn matrices(self, matrices: Range<usize>) -> Result<Self> {
        let layout = self.layout;
        let part = self.get_matrix().part(matrices, 0..layout.outputs(), 0..layout.inputs())?;
        let layout =
            PackedLayout::new(layout.format(), layout.element(), part.layout.batch, layout.outputs(), layout.inputs())?;
        Ok(Self { memory: part.memory, layout })
    }

    /// The shape of the dequantized weights, at the address and batch stride of the packed ones. Its leading dimension
    /// is 0, so that it stays inside the memory.
    pub(crate) fn get_matrix(&self) -> View<'a> {
        let (element, dense) = (self.layout.element(), self.layout.dense_layout());
        let layout = dense.with_leading(0).with_batch_stride(self.layout.get_offsets().end / element.size());
        View { memory: self.memory, element, layout }
    }
}

/// What an [`Input`](crate::Input) holds beside [its matrix](PackedWeightsRef::get_matrix) if it is packed. That matrix
/// is row-major if its rows are the weights' outputs, and column-major if they are the inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    /// Of the whole weights.
    pub layout: PackedLayout,
    /// The first output and input of the matrix, each at the start of a chunk.
    pub origin: [usize; 2],
}

impl Packing {
    pub fn new(weights: &PackedWeightsRef<'_>) -> Self {
        Self { layout: weights.layout, origin: [0; 2] }
    }

    /// Restricts `matrix` to some of its batch, rows and columns, as [`View::slice`] does for a dense one.
    pub fn slice<'a>(self, matrix: View<'a>, [batch, rows, cols]: [Range<usize>; 3]) -> (View<'a>, Self) {
        let mut starts = [rows.start, cols.start];
        if matrix.layout.order == Order::ColMajor {
            starts.reverse();
        }
        let matrix = matrix.slice([batch, 0..rows.end, 0..cols.end]);
        let layout =
            Layout { rows: matrix.layout.rows - rows.start, cols: matrix.layout.cols - cols.start, ..matrix.layout };
        (View { layout, ..matrix }, Self { origin: [0, 1].map(|axis| self.origin[axis] + starts[axis]), ..self })
    }

    /// The global scales of `matrix`, as a batch of `1 × 1` matrices.
    pub fn get_global_scales<'a>(&self, matrix: &View<'a>) -> Option<View<'a>> {
        let (element, offsets) = (ElementType::F32, self.layout.get_offsets());
        let layout =
            Layout::row_major(1, 1).with_batch(matrix.layout.batch).with_batch_stride(offsets.end / element.size());
        let memory = matrix.memory.offset(offsets.global_scale);
        self.layout.format().has_global_scale().then_some(View { memory, element, layout })
    }
}
