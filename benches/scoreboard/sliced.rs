//! A case's sliced weights, for `op=forward_sliced`.

use anyhow::Result;
use gemm_bi::{ElementType, GemmDescriptor, Input, Layout, SlicedLayout, SlicedWeightsRef, Stream};

use crate::bench::RotatingMatrix;

/// Copies of sliced weights, which rotate as dense ones do.
pub struct RotatingSlices {
    bytes: RotatingMatrix,
    layout: SlicedLayout,
}

impl RotatingSlices {
    /// Slices the copies of `dense`, the baseline's B.
    pub fn new(stream: &Stream, descriptor: &GemmDescriptor, dense: &RotatingMatrix) -> Result<Self> {
        let GemmDescriptor { input, batch, n, k, segment, .. } = *descriptor;
        let layout = SlicedLayout::new(input, batch, n, k, segment)?;
        let mut bytes =
            RotatingMatrix::new(stream, [ElementType::U8; 2], Layout::row_major(1, layout.bytes()), true, 2)?;
        for index in 0..bytes.count {
            gemm_bi::slice_weights(stream, dense.view(index)?.transposed(), segment, bytes.view_mut(index)?)?;
        }
        Ok(Self { bytes, layout })
    }

    /// B of one call.
    pub fn get_input(&self, call_index: usize) -> Result<Input<'_>> {
        Ok(SlicedWeightsRef::new(self.bytes.view(call_index)?, self.layout)?.transposed())
    }
}
