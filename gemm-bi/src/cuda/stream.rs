//! Streams.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use gemm_bi_sys as sys;

use super::allocation::{Access, Allocation};
use super::device::Device;
use super::handle::{Handle, lock};
use super::timeline::Timeline;
use super::uses::Uses;
use super::view::Memory;
use crate::problem::error::{Error, Result, check};

/// A queue of work on one GPU. Dropping it waits for that work.
///
/// A [`DeviceBuffer`](crate::DeviceBuffer) may be used on any stream of its device. gemm-bi orders a
/// write after the buffer's earlier uses on other streams, and a read after its last write.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    timeline: Arc<Timeline>,
    kind: StreamKind,
}

#[derive(Debug)]
enum StreamKind {
    Owned,
    Foreign {
        used_by_buffers: AtomicBool,
    },
    /// Its work runs later, so that work's uses are only recorded.
    Capturing(Mutex<Vec<(Arc<Allocation>, Access)>>),
}

impl Stream {
    /// Creates a stream that does not synchronise with CUDA's default stream.
    pub fn new(device: &Device) -> Result<Self> {
        Self::create(device, StreamKind::Owned)
    }

    /// Wraps the caller's `cudaStream_t`. Dropping the wrapper waits only if a `DeviceBuffer` was used on it.
    /// While the caller captures the stream, calls on it reject a `DeviceBuffer`'s views.
    ///
    /// # Safety
    ///
    /// `raw` must be null or a stream on `device`, and outlive the wrapper. Its context must be the device's primary
    /// one, or current in each call.
    pub unsafe fn from_raw(device: &Device, raw: *mut c_void) -> Self {
        Self::wrap(device, Handle(raw), StreamKind::Foreign { used_by_buffers: AtomicBool::new(false) })
    }

    pub(super) fn for_capture(device: &Device) -> Result<Self> {
        Self::create(device, StreamKind::Capturing(Mutex::default()))
    }

    fn create(device: &Device, kind: StreamKind) -> Result<Self> {
        // SAFETY: `raw` is writable.
        let raw = Handle::create("create a stream", |raw| unsafe { sys::gbi_stream_create(device.ordinal(), raw) })?;
        Ok(Self::wrap(device, raw, kind))
    }

    fn wrap(device: &Device, raw: Handle, kind: StreamKind) -> Self {
        let timeline = Arc::new(Timeline::new(device.ordinal(), raw, matches!(kind, StreamKind::Foreign { .. })));
        Self { device: device.clone(), timeline, kind }
    }

    /// The stream's GPU.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The `cudaStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.get_queue().stream
    }

    /// Waits for the work so far.
    pub fn synchronize(&self) -> Result<()> {
        self.reject_capture("waiting for a stream")?;
        // SAFETY: the stream lives as long as `self`.
        check("finish the stream's work", unsafe { sys::gbi_stream_synchronize(&self.get_queue()) })
    }

    pub(super) fn get_timeline(&self) -> &Timeline {
        &self.timeline
    }

    pub(crate) fn get_queue(&self) -> sys::gbi_queue {
        self.timeline.get_queue()
    }

    /// Whether [`Graph::capture`](crate::Graph::capture) created it.
    pub(super) fn is_capturing(&self) -> bool {
        matches!(self.kind, StreamKind::Capturing(_))
    }

    pub(crate) fn reject_capture(&self, action: &str) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::unsupported(format_args!("{action} in a graph capture"), "do it before or after"));
        }
        Ok(())
    }

    /// Calls `enqueue`, which enqueues work on this stream that accesses `memory`. It orders that work after
    /// conflicting work on other streams, and keeps the memory alive under it. `enqueue` must not submit again.
    pub(crate) fn submit<'a>(
        &self,
        memory: impl IntoIterator<Item = (Memory<'a>, Access)>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.submit_uses(&Uses::collect(memory, Some(&self.timeline))?, enqueue)
    }

    /// The same for uses that were collected earlier.
    pub(crate) fn submit_uses(&self, uses: &Uses, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let uses = uses.as_slice();
        if uses.is_empty() {
            return enqueue();
        }
        uses.iter().try_for_each(|(allocation, _)| self.check_device("a buffer", allocation.device()))?;
        self.timeline.check_not_captured()?;
        match &self.kind {
            StreamKind::Capturing(captured) => {
                lock(captured).extend_from_slice(uses);
                return enqueue();
            }
            StreamKind::Foreign { used_by_buffers } => used_by_buffers.store(true, Ordering::Relaxed),
            StreamKind::Owned => {}
        }
        // `Uses` is sorted by address, so all threads lock in one order.
        let _guards = Vec::from_iter(uses.iter().map(|(allocation, access)| allocation.lock_submission(*access)));
        uses.iter().try_for_each(|(allocation, access)| allocation.order_access(&self.timeline, *access))?;
        enqueue()
    }

    pub(super) fn check_device(&self, operand: &'static str, ordinal: i32) -> Result<()> {
        if ordinal != self.device.ordinal() {
            let expected = format_args!("on the stream's device, {}", self.device.ordinal());
            return Err(Error::invalid(operand, format_args!("on device {ordinal}"), expected));
        }
        Ok(())
    }

    pub(super) fn take_captured_uses(&self) -> Uses {
        Uses::new(if let StreamKind::Capturing(uses) = &self.kind {
            std::mem::take(&mut lock(uses))
        } else {
            Vec::new()
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let (has_tracked_work, owned) = match &mut self.kind {
            StreamKind::Owned => (true, true),
            StreamKind::Foreign { used_by_buffers } => (*used_by_buffers.get_mut(), false),
            StreamKind::Capturing(_) => (false, true),
        };
        if has_tracked_work {
            self.timeline.drain();
        }
        self.timeline.mark_finished();
        if owned {
            // SAFETY: `self` created the stream, and a finished timeline no longer accesses it.
            unsafe { sys::gbi_stream_destroy(&self.get_queue()) };
        }
    }
}
