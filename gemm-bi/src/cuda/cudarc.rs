//! GEMMs on [cudarc](https://docs.rs/cudarc)'s slices and streams.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use gemm_bi::{Device, Layout, Linear, WeightLayout};
//!
//! let (stream, device) = (CudaContext::new(0)?.default_stream(), Device::open(0)?);
//! let (x, w) = (stream.clone_htod(&[1f32; 8 * 64])?, stream.clone_htod(&[1f32; 32 * 64])?);
//! let mut y = stream.alloc_zeros::<f32>(8 * 32)?;
//! gemm_bi::cudarc::scope(&device, &stream, |scope| {
//!     let (x, w) = (scope.view(&x, Layout::row_major(8, 64))?, scope.view(&w, Layout::row_major(32, 64))?);
//!     let y = scope.view_mut(&mut y, Layout::row_major(8, 32))?;
//!     Linear::new(WeightLayout::OutIn).forward(scope.stream(), x, w, y)
//! })?;
//! assert_eq!(stream.clone_dtoh(&y)?[0], 64.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::cell::RefCell;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError, SyncOnDrop, ValidAsZeroBits,
};

use super::device::Device;
use super::stream::Stream;
use super::view::{MatrixMut, MatrixRef, Memory, View, Workspace};
use crate::problem::error::{Error, Result};
use crate::problem::layout::Layout;
use crate::problem::storage::{B1x8, Bool, E4m3, E5m2, Element, S4x2, U4x2};

/// Borrows slices for calls on one stream. cudarc learns of their use when the scope ends, after the calls are
/// enqueued.
#[derive(Debug)]
pub struct Scope<'env> {
    stream: Stream,
    cudarc_stream: &'env CudaStream,
    guards: RefCell<Vec<SyncOnDrop<'env>>>,
}

/// Calls `body`, which enqueues work on `stream`. That must be on `device`.
pub fn scope<'env, T, E: From<Error>>(
    device: &Device,
    stream: &'env CudaStream,
    body: impl FnOnce(&Scope<'env>) -> Result<T, E>,
) -> Result<T, E> {
    // SAFETY: the borrow keeps the stream alive, and nothing uses the wrapper before its device is checked and its
    // context is current.
    let wrapper = unsafe { Stream::from_raw(device, stream.cu_stream().cast()) };
    wrapper.check_device("the cudarc stream", stream.context().ordinal() as i32)?;
    stream.context().bind_to_thread().map_err(|error| convert_error("enter the stream's context", error))?;
    let result = body(&Scope { stream: wrapper, cudarc_stream: stream, guards: RefCell::default() })?;
    // The guards have just recorded their events.
    stream.context().check_err().map_err(|error| convert_error("record the use of a cudarc slice", error))?;
    Ok(result)
}

fn convert_error(operation: &'static str, error: DriverError) -> Error {
    Error::Cuda { operation, code: error.0 as i32 }
}

impl<'env> Scope<'env> {
    /// The only stream that takes this scope's views.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A slice as a matrix, or a batch, that starts at its first element.
    pub fn view<T: Element>(&self, slice: &'env impl DevicePtr<T>, layout: Layout) -> Result<MatrixRef<'_>> {
        self.check_slice(slice, layout)?;
        Ok(MatrixRef(View {
            memory: self.retain_guard(slice.device_ptr(self.cudarc_stream))?,
            element: T::TYPE,
            layout,
        }))
    }

    /// The same, for writing.
    pub fn view_mut<T: Element>(&self, slice: &'env mut impl DevicePtrMut<T>, layout: Layout) -> Result<MatrixMut<'_>> {
        self.check_slice(slice, layout)?;
        layout.check_writable(T::TYPE)?;
        Ok(MatrixMut(View {
            memory: self.retain_guard(slice.device_ptr_mut(self.cudarc_stream))?,
            element: T::TYPE,
            layout,
        }))
    }

    /// A whole slice as a plan's workspace.
    pub fn workspace(&self, slice: &'env mut impl DevicePtrMut<u8>) -> Result<Workspace<'_>> {
        let bytes = slice.len();
        Workspace::new(self.view_mut(slice, Layout::row_major(1, bytes))?.0.memory, bytes)
    }

    fn check_slice<T: Element>(&self, slice: &impl DeviceSlice<T>, layout: Layout) -> Result<()> {
        self.stream.check_device("a slice", slice.stream().context().ordinal() as i32)?;
        layout.check_fits(T::TYPE, 0, slice.len())
    }

    fn retain_guard(&self, (address, guard): (u64, SyncOnDrop<'env>)) -> Result<Memory<'_>> {
        // cudarc does not return a failure to wait for the slice's earlier uses, but stores it in the context.
        if let Err(error) = self.cudarc_stream.context().check_err() {
            // Its event would replace that of the earlier use, which this stream has not waited for.
            std::mem::forget(guard);
            return Err(convert_error("wait for the earlier uses of a cudarc slice", error));
        }
        self.guards.borrow_mut().push(guard);
        Ok(Memory::borrowed_on(self.stream.get_timeline(), address as usize))
    }
}

macro_rules! bytes {
    ($($name:ty),*) => {$(
        // SAFETY: it is one byte, of any value.
        unsafe impl DeviceRepr for $name {}
        // SAFETY: it is one byte, for which zero is a valid value.
        unsafe impl ValidAsZeroBits for $name {}
    )*};
}

bytes!(E4m3, E5m2, S4x2, U4x2, B1x8, Bool);
