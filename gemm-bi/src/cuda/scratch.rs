//! Device memory for one call.

use gemm_bi_sys as sys;

use super::allocation::Access;
use super::buffer::DeviceBuffer;
use super::handle::Handle;
use super::stream::Stream;
use super::view::{MatrixRef, Memory, View, Workspace};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, NOT_SUPPORTED, Result, check};
use crate::problem::layout::Layout;

/// Uninitialized device memory that is valid for the work enqueued on its stream while it lives.
pub struct Scratch<'a> {
    stream: &'a Stream,
    storage: Storage,
    bytes: usize,
}

enum Storage {
    /// Stream-ordered memory from the device's pool. In a capture it belongs to the graph.
    Pool(Handle),
    /// Dropping it waits for the stream.
    Buffer(DeviceBuffer<u8>),
}

impl<'a> Scratch<'a> {
    /// For memory that a call cannot run without. On a device without memory pools, it is an ordinary allocation.
    pub(crate) fn new(stream: &'a Stream, bytes: usize) -> Result<Self> {
        match Self::from_pool(stream, bytes) {
            Err(Error::Cuda { code: NOT_SUPPORTED, .. }) => {
                Ok(Self { stream, storage: Storage::Buffer(DeviceBuffer::allocate(stream, bytes)?), bytes })
            }
            result => result,
        }
    }

    /// Takes it from the device's stream-ordered pool. It never waits for the stream, and can be captured in a graph.
    pub fn from_pool(stream: &'a Stream, bytes: usize) -> Result<Self> {
        let pool = stream.device().scratch_pool()?;
        let data = Handle::create("allocate scratch memory", |raw| {
            // SAFETY: the stream is borrowed and keeps its device's pool alive; `raw` is writable.
            unsafe { sys::gbi_pool_malloc(&stream.get_queue(), pool.0, bytes, raw) }
        })?;
        Ok(Self { stream, storage: Storage::Pool(data), bytes })
    }

    /// At least `count` elements of value one.
    pub(crate) fn ones(stream: &'a Stream, element: ElementType, count: usize) -> Result<Self> {
        let pattern = element.encode(1.0) * (u64::MAX / element.mask());
        let words = (count * element.size()).div_ceil(8).max(1);
        let ones = Self::new(stream, words * 8)?;
        let blocks = words.div_ceil(1024).min(stream.device().info().sm_count as usize) as u32;
        let memory = ones.get_memory();
        stream.submit([(memory, Access::Write)], || {
            // SAFETY: the words are the whole of memory that is valid on this stream.
            let status =
                unsafe { sys::gbi_launch_fill(&stream.get_queue(), memory.as_ptr(), pattern, words as u64, blocks) };
            check("fill scratch memory", status)
        })?;
        Ok(ones)
    }

    /// The device address.
    pub fn as_ptr(&self) -> *mut std::ffi::c_void {
        self.get_memory().as_ptr()
    }

    fn get_memory(&self) -> Memory<'_> {
        match &self.storage {
            Storage::Pool(data) => Memory::borrowed_on(self.stream.get_timeline(), data.0 as usize),
            Storage::Buffer(buffer) => buffer.memory(),
        }
    }

    pub(crate) fn matrix(&self, element: ElementType, layout: Layout) -> Result<MatrixRef<'_>> {
        layout.check_fits(element, 0, self.bytes / element.size())?;
        Ok(MatrixRef(View { memory: self.get_memory(), element, layout }))
    }

    pub(crate) fn workspace(&mut self) -> Workspace<'_> {
        Workspace { memory: self.get_memory(), bytes: self.bytes }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Storage::Pool(data) = self.storage {
            // SAFETY: the memory is freed in stream order, after the work that uses it.
            unsafe { sys::gbi_pool_free(&self.stream.get_queue(), data.0) };
        }
    }
}
