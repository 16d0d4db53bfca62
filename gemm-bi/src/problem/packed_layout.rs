//! The shape and size of packed weights.

use super::alignment::VECTOR_BYTES;
use super::descriptor::GemmDescriptor;
use super::element::ElementType;
use super::error::{Error, Result};
use super::layout::Layout;
use super::packed_offsets::PackedOffsets;
use super::weight_format::WeightFormat;

/// The format, type and shape of a batch of packed `[outputs, inputs]` matrices. The order of their bytes is
/// private, and may change with any release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackedLayout {
    format: WeightFormat,
    element: ElementType,
    outputs: usize,
    inputs: usize,
    batch: usize,
}

impl PackedLayout {
    /// What the address of packed weights must be a multiple of.
    pub const ALIGNMENT: usize = VECTOR_BYTES;

    /// `element` is the activations' type, bf16 or f16. A [`Checkpoint`](crate::Checkpoint) gives its own layout.
    pub fn new(
        format: WeightFormat,
        element: ElementType,
        batch: usize,
        outputs: usize,
        inputs: usize,
    ) -> Result<Self> {
        GemmDescriptor::new(0, outputs, inputs, element).with_batch(batch).with_weights(format).validate()?;
        let layout = Self { format, element, outputs, inputs, batch };
        if isize::try_from(layout.get_offsets().end.saturating_mul(batch)).is_err() {
            let actual = format_args!("{batch} matrices of {outputs} × {inputs}");
            return Err(Error::invalid("the batch of packed weights", actual, "less than 2^63 bytes"));
        }
        Ok(layout)
    }

    /// The format, for [`GemmDescriptor::with_weights`].
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// The type of the activations, and of the dequantized weights.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The rows of a matrix: N in the forward pass.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The columns of a matrix: K in the forward pass.
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The number of matrices.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// The size of the whole batch. Its matrices are contiguous and have equal sizes.
    pub fn bytes(&self) -> usize {
        self.get_offsets().end * self.batch
    }

    /// The dense, row-major layout of the dequantized weights.
    pub fn dense_layout(&self) -> Layout {
        Layout::row_major(self.outputs, self.inputs).with_batch(self.batch)
    }

    pub(crate) fn get_offsets(&self) -> PackedOffsets {
        PackedOffsets::new(self.format, self.outputs, self.inputs)
    }
}
