//! The memory layout of weights that are sliced once for the FixedPoint mode.

use gemm_bi_sys as sys;

use super::descriptor::{GemmDescriptor, Ragged};
use super::element::ElementType;
use super::error::{Error, Result};
use super::fixed_point::get_slice_count;
use super::layout::{Layout, Order};
use super::math::MathMode;

/// The K of one slice of a segment, in whole 16-byte vectors.
pub(crate) fn pad_slice_k(k: usize) -> usize {
    k.next_multiple_of(sys::GBI_SLICE_CHUNK_K as usize)
}

/// The scales that are stored for `row_count` rows, in whole vectors of 4.
pub(crate) fn pad_scale_count(row_count: usize) -> usize {
    row_count.next_multiple_of(4)
}

/// The type, shape and segment length of a batch of [sliced weights](crate::SlicedWeights).
///
/// The order of their bytes can change with any release, so do not store them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlicedLayout {
    element: ElementType,
    batch: usize,
    outputs: usize,
    inputs: usize,
    segment: usize,
}

// The memory holds the scales as [segment][matrix][output], and then the slices as [segment][matrix][output][slice][K].
impl SlicedLayout {
    /// What the address must be a multiple of.
    pub const ALIGNMENT: usize = 16;

    /// For `batch` matrices of `outputs × inputs` values of type `element`, in GEMMs with this `segment` length.
    pub fn new(element: ElementType, batch: usize, outputs: usize, inputs: usize, segment: usize) -> Result<Self> {
        const MAX_ELEMENTS: usize = 1 << 48;
        let descriptor = GemmDescriptor::new(0, outputs, inputs, element).with_batch(batch).with_segment(segment);
        descriptor.with_math(MathMode::FixedPoint).validate()?;
        if batch.saturating_mul(outputs * inputs) > MAX_ELEMENTS {
            let actual = format_args!("{batch} matrices of {outputs} × {inputs}");
            return Err(Error::invalid(
                "the batch of weights",
                actual,
                format_args!("at most {MAX_ELEMENTS} elements"),
            ));
        }
        Ok(Self { element, batch, outputs, inputs, segment })
    }

    /// The type of the weights before slicing.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The shape of the weights before slicing: a batch of row-major `[outputs, inputs]` matrices.
    pub fn dense_layout(&self) -> Layout {
        Layout::row_major(self.outputs, self.inputs).with_batch(self.batch)
    }

    /// The segment length of the GEMMs that can take them.
    pub fn segment(&self) -> usize {
        self.segment
    }

    /// The bytes of memory that they take: 2 for each 16-bit weight and 3 for each f32 weight, with the inputs padded to
    /// a multiple of 16, and 8 for each output and segment.
    pub fn bytes(&self) -> usize {
        self.get_slices_offset(pad_slice_k(self.inputs))
    }

    /// Checks that these are the slices that the GEMM would make of its `operand`, A (0) or B (1), in this `order`.
    pub(crate) fn check_operand(&self, descriptor: &GemmDescriptor, operand: usize, order: Order) -> Result<()> {
        if operand == 0 {
            Err(Error::unsupported("passing sliced weights as A", "pass them as B, and transpose the GEMM"))
        } else if descriptor.math != MathMode::FixedPoint {
            Err(Error::unsupported(
                format_args!("{} math on sliced weights", descriptor.math),
                format_args!("they are for {} math", MathMode::FixedPoint),
            ))
        } else if descriptor.ragged == Some(Ragged::K) {
            Err(Error::unsupported("grouping K of sliced weights", "they can be batched, or grouped along M"))
        } else if order != Order::ColMajor {
            Err(Error::unsupported(
                "summing over the outputs of sliced weights",
                "their scales belong to a sum over the inputs; for dX, slice the transpose of the weights",
            ))
        } else if self.segment != descriptor.segment {
            let expected = format_args!("{}, as in the sliced weights", self.segment);
            Err(Error::invalid("the segment length", descriptor.segment, expected))
        } else {
            Ok(())
        }
    }

    /// The offset of the slices of the segment that starts at input `k_begin`.
    pub(crate) fn get_slices_offset(&self, k_begin: usize) -> usize {
        self.get_scales_offset(self.inputs.div_ceil(self.segment))
            + self.batch * (self.outputs * k_begin) * get_slice_count(self.element)
    }

    pub(crate) fn get_scales_offset(&self, segment_index: usize) -> usize {
        segment_index * pad_scale_count(self.outputs) * self.batch * size_of::<f64>()
    }
}
