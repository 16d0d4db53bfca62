//! The layout of the Split mode's bf16 pieces.

use super::alignment::{is_aligned, pad_layout};
use super::element::ElementType;
use super::error::{Error, Result};
use super::layout::Layout;
use super::shape::Shape;

/// The bf16 values whose sum represents one f32.
pub(crate) const PIECES: usize = 3;

impl Layout {
    /// The layout of the bf16 [pieces](crate::split) of an f32 matrix or batch: three matrices for each, with a padded
    /// inner extent.
    pub fn pieces(self) -> Self {
        let matrices = if self.is_broadcast() { self.batch.min(1) } else { self.batch };
        let dense = Self::dense(self.rows, self.cols, self.order);
        let layout = pad_layout(ElementType::Bf16, dense.with_batch(matrices.saturating_mul(PIECES))).layout;
        // The kernel writes whole vectors.
        layout.with_width(layout.leading)
    }
}

pub(crate) fn check_pieces(matrix: Shape, pieces: Shape, pieces_address: usize) -> Result<()> {
    matrix.check("the matrix to split", ElementType::F32, matrix.layout)?;
    pieces.check("the batch of pieces", ElementType::Bf16, matrix.layout.pieces())?;
    if pieces.layout != matrix.layout.pieces() || !is_aligned(pieces_address, pieces) {
        let actual = format_args!("{} at {pieces_address:#x}", pieces.layout);
        let expected = format_args!("{} at a multiple of 16", matrix.layout.pieces());
        return Err(Error::invalid("the batch of pieces", actual, expected));
    }
    Ok(())
}
