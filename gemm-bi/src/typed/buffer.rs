//! Typed views of a `DeviceBuffer`.

use super::matmul::ArrayRef;
use super::view::{MatrixMut, MatrixRef};
use crate::cuda::buffer::DeviceBuffer;
use crate::problem::error::Result;
use crate::problem::layout::Layout;
use crate::problem::storage::Element;

/// A borrowed [`DeviceBuffer`] whose views keep its element type. See [`DeviceBuffer::typed`].
#[derive(Clone, Copy, Debug)]
pub struct BufferRef<'a, T>(&'a DeviceBuffer<T>);

/// The same for writing. See [`DeviceBuffer::typed_mut`].
#[derive(Debug)]
pub struct BufferMut<'a, T>(&'a mut DeviceBuffer<T>);

impl<T: Element> DeviceBuffer<T> {
    /// Borrows the buffer for the inputs of [typed calls](crate::typed).
    pub fn typed(&self) -> BufferRef<'_, T> {
        BufferRef(self)
    }

    /// Borrows the buffer for an output of a [typed call](crate::typed).
    pub fn typed_mut(&mut self) -> BufferMut<'_, T> {
        BufferMut(self)
    }
}

impl<'a, T: Element> BufferRef<'a, T> {
    /// The first `rows · cols` elements as a row-major matrix.
    pub fn matrix(self, rows: usize, cols: usize) -> Result<MatrixRef<'a, T>> {
        self.0.matrix(rows, cols).map(MatrixRef::new)
    }

    /// The first `batch · rows · cols` elements as a batch of row-major matrices.
    pub fn matrices(self, batch: usize, rows: usize, cols: usize) -> Result<MatrixRef<'a, T>> {
        self.0.matrices(batch, rows, cols).map(MatrixRef::new)
    }

    /// The whole buffer as one row, as a bias, scales and offsets are.
    pub fn row(self) -> MatrixRef<'a, T> {
        MatrixRef::new(self.0.row())
    }

    /// A matrix of any layout that starts at element `offset`.
    pub fn view(self, offset: usize, layout: Layout) -> Result<MatrixRef<'a, T>> {
        self.0.view(offset, layout).map(MatrixRef::new)
    }

    /// The first elements as a dense array whose last index is contiguous.
    pub fn array(self, shape: &[usize]) -> Result<ArrayRef<'a, T>> {
        self.0.array(shape).map(ArrayRef::from_erased)
    }
}

impl<'a, T: Element> BufferMut<'a, T> {
    /// The first `rows · cols` elements as a row-major matrix.
    pub fn matrix(self, rows: usize, cols: usize) -> Result<MatrixMut<'a, T>> {
        self.0.matrix_mut(rows, cols).map(MatrixMut::new)
    }

    /// The first `batch · rows · cols` elements as a batch of row-major matrices.
    pub fn matrices(self, batch: usize, rows: usize, cols: usize) -> Result<MatrixMut<'a, T>> {
        self.0.matrices_mut(batch, rows, cols).map(MatrixMut::new)
    }

    /// The whole buffer as one row.
    pub fn row(self) -> MatrixMut<'a, T> {
        MatrixMut::new(self.0.row_mut())
    }

    /// A matrix of any layout that starts at element `offset`.
    pub fn view(self, offset: usize, layout: Layout) -> Result<MatrixMut<'a, T>> {
        self.0.view_mut(offset, layout).map(MatrixMut::new)
    }
}
