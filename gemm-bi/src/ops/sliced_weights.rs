//! Weights that are sliced once, for many GEMMs in the FixedPoint mode.

use crate::cuda::allocation::Access;
use crate::cuda::buffer::DeviceBuffer;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef};
use crate::launch::fixed_point_kernels::{SliceOperand, lower_slicing};
use crate::launch::launches::Launches;
use crate::launch::operands::Input;
use crate::launch::sliced_weights::SlicedWeightsRef;
use crate::planner::preference::Preference;
use crate::planner::problem::Problem;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::error::Result;
use crate::problem::sliced_layout::SlicedLayout;

/// `[outputs, inputs]` weights as the int8 slices and scales of the [FixedPoint](crate::MathMode::FixedPoint) mode. A
/// reference to them converts to an [`Input`], and a GEMM on them has the bits of the GEMM on the original weights.
#[derive(Debug)]
pub struct SlicedWeights {
    buffer: DeviceBuffer<u8>,
    layout: SlicedLayout,
}

impl SlicedWeights {
    /// Allocates memory, and enqueues the slicing of `weights`, a matrix or a batch in either order, for GEMMs with this
    /// `segment` length.
    pub fn slice(stream: &Stream, weights: MatrixRef<'_>, segment: usize) -> Result<Self> {
        let mut buffer = DeviceBuffer::zeros(stream, get_layout(weights, segment)?.bytes())?;
        let layout = slice_weights(stream, weights, segment, buffer.row_mut())?;
        Ok(Self { buffer, layout })
    }

    /// Borrows them.
    pub fn view(&self) -> SlicedWeightsRef<'_> {
        SlicedWeightsRef { memory: self.buffer.memory(), layout: self.layout }
    }

    /// The `[inputs, outputs]` transpose, which is B in the forward pass.
    pub fn transposed(&self) -> Input<'_> {
        self.view().transposed()
    }
}

impl<'a> From<&'a SlicedWeights> for Input<'a> {
    fn from(weights: &'a SlicedWeights) -> Self {
        weights.view().into()
    }
}

fn get_layout(weights: MatrixRef<'_>, segment: usize) -> Result<SlicedLayout> {
    let dense = weights.layout();
    SlicedLayout::new(weights.element(), dense.batch, dense.rows, dense.cols, segment)
}

/// [`SlicedWeights::slice`] into the caller's memory, which [`SlicedWeightsRef::new`] describes and then reads.
/// It neither allocates nor waits.
pub fn slice_weights(
    stream: &Stream,
    weights: MatrixRef<'_>,
    segment: usize,
    destination: MatrixMut<'_>,
) -> Result<SlicedLayout> {
    let sliced = SlicedWeightsRef::new(destination.as_ref(), get_layout(weights, segment)?)?;
    // The slicing kernel launches its dependents before it waits, which is safe under PDL only if a GEMM follows.
    let (weights, preference) = (weights.0, Preference { dependent_launch: false, ..Preference::default() });
    let problem = Problem::new(stream.device().info(), &GemmDescriptor::new(0, 0, 0, weights.element), &preference)?;
    let k = if weights.layout.is_empty() { 0 } else { weights.layout.cols };
    stream.submit([(weights.memory, Access::Read), (sliced.memory, Access::Write)], || {
        (0..k).step_by(segment).try_for_each(|k_begin| {
            let source = weights.slice([0..usize::MAX, 0..usize::MAX, k_begin..k_begin + segment]);
            let operand =
                SliceOperand { source, destination: sliced.get_segment(k_begin / segment), is_high_slice_first: false };
            let launches = Launches {
                fixed_point: lower_slicing(&problem, [operand], source.layout.cols, None),
                ..Launches::default()
            };
            // SAFETY: the kernel stays within the two views, whose shapes were checked, and the stream has acquired both.
            unsafe { launches.enqueue(stream, &preference) }
        })
    })?;
    Ok(sliced.layout)
}
