//! Owned device memory.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use gemm_bi_sys as sys;

use super::allocation::{Access, Allocation};
use super::stream::Stream;
use super::view::{MatrixMut, MatrixRef, Memory, View, Workspace};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result, allocate_vec, check};
use crate::problem::layout::Layout;
use crate::problem::storage::Element;

/// An array in GPU memory. Dropping it waits for the work that uses it, and a [`Graph`](crate::Graph)
/// that uses it keeps the memory alive.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// `len` elements with all bits clear. In a graph capture, each launch of the graph clears them again.
    pub fn zeros(stream: &Stream, len: usize) -> Result<Self> {
        let mut buffer = Self::allocate(stream, len)?;
        // The captured fill runs only when the graph does, and the buffer can be read before that.
        if stream.is_capturing() {
            buffer.fill_bytes(&Stream::new(stream.device())?, 0)?;
        }
        buffer.fill_bytes(stream, 0)?;
        Ok(buffer)
    }

    /// A copy of `values`.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut buffer = Self::allocate(stream, values.len())?;
        buffer.write(stream, 0, values)?;
        Ok(buffer)
    }

    pub(super) fn allocate(stream: &Stream, len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes.ok_or_else(|| Error::invalid("the buffer's length", len, "less than 2^63 bytes"))?;
        let allocation = Arc::new(Allocation::new(stream.device().ordinal(), bytes)?);
        Ok(Self { allocation, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, for the caller's reads on `stream`. They are ordered and protected like gemm-bi's if they
    /// are enqueued before the buffer's next use.
    pub fn ptr_on(&self, stream: &Stream) -> Result<*const T> {
        stream.submit([(self.memory(), Access::Read)], || Ok(()))?;
        Ok(self.allocation.data().cast())
    }

    /// The same for writes.
    pub fn mut_ptr_on(&mut self, stream: &Stream) -> Result<*mut T> {
        stream.submit([(self.memory(), Access::Write)], || Ok(()))?;
        Ok(self.allocation.data().cast())
    }

    /// Sets every byte to `value`.
    pub fn fill_bytes(&mut self, stream: &Stream, value: u8) -> Result<()> {
        let (data, bytes) = (self.allocation.data(), self.len * size_of::<T>());
        stream.submit([(self.memory(), Access::Write)], || {
            // SAFETY: the range is the whole allocation, which the stream has acquired.
            check("fill a buffer", unsafe { sys::gbi_memset(&stream.get_queue(), data, value, bytes) })
        })
    }

    /// Copies `values` in, starting at element `offset`, and waits for that.
    pub fn write(&mut self, stream: &Stream, offset: usize, values: &[T]) -> Result<()> {
        self.write_raw(stream, offset, values)
    }

    /// The same for values of any type, padding and all, that fill whole elements.
    pub(crate) fn write_raw<V>(&mut self, stream: &Stream, offset: usize, values: &[V]) -> Result<()> {
        Layout::row_major(1, size_of_val(values).div_ceil(size_of::<T>().max(1))).check_fits(
            ElementType::U8,
            offset,
            self.len,
        )?;
        let destination = self.memory().offset(offset * size_of::<T>()).as_ptr();
        // SAFETY: the device range was just checked, and `values` is as long.
        unsafe { self.copy_and_wait(stream, Access::Write, destination, values.as_ptr().cast(), size_of_val(values)) }
    }

    /// Fills `values` from element `offset` on, after the work so far.
    pub fn read(&self, stream: &Stream, offset: usize, values: &mut [T]) -> Result<()> {
        Layout::row_major(1, values.len()).check_fits(ElementType::U8, offset, self.len)?;
        let source = self.memory().offset(offset * size_of::<T>()).as_ptr();
        // SAFETY: the device range was just checked, `values` has the same length, and any bits are a valid `Pod`.
        unsafe { self.copy_and_wait(stream, Access::Read, values.as_mut_ptr().cast(), source, size_of_val(values)) }
    }

    /// # Safety
    ///
    /// Both ranges must be valid for the length of the call, and the device range must be in this buffer.
    unsafe fn copy_and_wait(
        &self,
        stream: &Stream,
        access: Access,
        destination: *mut c_void,
        source: *const c_void,
        bytes: usize,
    ) -> Result<()> {
        // A graph would keep the host address after its borrow ends.
        stream.reject_capture("copying to or from the host")?;
        stream.submit([(self.memory(), access)], || {
            // SAFETY: the ranges are valid, and the wait below ends the copy within the call.
            check("copy a buffer", unsafe { sys::gbi_copy(&stream.get_queue(), destination, source, bytes) })
        })?;
        stream.synchronize()
    }

    /// All elements, after the work so far.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = allocate_vec(self.len, T::zeroed())?;
        self.read(stream, 0, &mut values)?;
        Ok(values)
    }

    /// The bytes, read as a matrix of `element` that starts `offset` of its [units](ElementType::size) in.
    pub fn view_as(&self, element: ElementType, offset: usize, layout: Layout) -> Result<MatrixRef<'_>> {
        layout.check_fits(element, offset, self.len * size_of::<T>() / element.size())?;
        Ok(MatrixRef(View { memory: self.memory().offset(offset * element.size()), element, layout }))
    }

    /// The same, for writing.
    pub fn view_as_mut(&mut self, element: ElementType, offset: usize, layout: Layout) -> Result<MatrixMut<'_>> {
        layout.check_writable(element)?;
        Ok(MatrixMut(self.view_as(element, offset, layout)?.0))
    }

    /// The whole buffer as a plan's workspace.
    pub fn workspace(&mut self) -> Workspace<'_> {
        Workspace { memory: self.memory(), bytes: self.len * size_of::<T>() }
    }

    pub(crate) fn memory(&self) -> Memory<'_> {
        Memory::owned(&self.allocation)
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// The first `rows · cols` elements as a row-major matrix.
    pub fn matrix(&self, rows: usize, cols: usize) -> Result<MatrixRef<'_>> {
        self.matrices(1, rows, cols)
    }

    /// The same, for writing.
    pub fn matrix_mut(&mut self, rows: usize, cols: usize) -> Result<MatrixMut<'_>> {
        self.matrices_mut(1, rows, cols)
    }

    /// The first `batch · rows · cols` elements as a batch of row-major matrices.
    pub fn matrices(&self, batch: usize, rows: usize, cols: usize) -> Result<MatrixRef<'_>> {
        self.view(0, Layout::row_major(rows, cols).with_batch(batch).packed(T::TYPE))
    }

    /// The same, for writing.
    pub fn matrices_mut(&mut self, batch: usize, rows: usize, cols: usize) -> Result<MatrixMut<'_>> {
        self.view_mut(0, Layout::row_major(rows, cols).with_batch(batch).packed(T::TYPE))
    }

    /// The whole buffer as one row, as a bias, scales and offsets are.
    pub fn row(&self) -> MatrixRef<'_> {
        let layout = Layout::row_major(1, self.len * T::TYPE.per_unit()).packed(T::TYPE);
        MatrixRef(View { memory: self.memory(), element: T::TYPE, layout })
    }

    /// The same, for writing.
    pub fn row_mut(&mut self) -> MatrixMut<'_> {
        MatrixMut(self.row().0)
    }

    /// A matrix of any layout that starts at element `offset`.
    pub fn view(&self, offset: usize, layout: Layout) -> Result<MatrixRef<'_>> {
        self.view_as(T::TYPE, offset, layout)
    }

    /// The same, for writing.
    pub fn view_mut(&mut self, offset: usize, layout: Layout) -> Result<MatrixMut<'_>> {
        self.view_as_mut(T::TYPE, offset, layout)
    }
}
