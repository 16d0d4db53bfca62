//! The state of a stream that its allocations share.

use std::sync::Mutex;

use gemm_bi_sys as sys;

use super::handle::{Handle, lock};
use crate::problem::error::{Error, Result, check};

/// `cudaStreamLegacy` and `cudaStreamPerThread`.
const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;

/// What an allocation records of a stream that used it. It outlives the stream.
#[derive(Debug)]
pub(super) struct Timeline {
    device: i32,
    raw: Handle,
    /// Whether the caller owns the stream, and so can capture it at any time.
    is_foreign: bool,
    /// Set once all work is done, just before the handle becomes invalid.
    finished: Mutex<bool>,
}

impl Timeline {
    pub fn new(device: i32, raw: Handle, is_foreign: bool) -> Self {
        Self { device, raw, is_foreign, finished: Mutex::new(false) }
    }

    pub fn get_queue(&self) -> sys::gbi_queue {
        sys::gbi_queue { device: self.device, stream: self.raw.0, uses_pdl: false }
    }

    /// Whether the handle names a different stream in each thread.
    pub fn is_per_thread(&self) -> bool {
        self.raw.0.addr() == PER_THREAD_STREAM
    }

    /// A stream whose next operation follows this one's work, in any thread. The legacy stream follows all per-thread
    /// ones.
    fn get_source_queue(&self) -> sys::gbi_queue {
        let stream = if self.is_per_thread() { self.raw.0.with_addr(LEGACY_STREAM) } else { self.raw.0 };
        sys::gbi_queue { stream, ..self.get_queue() }
    }

    /// False while another thread holds the lock, which only delays the removal of this timeline.
    pub fn is_finished(&self) -> bool {
        self.finished.try_lock().is_ok_and(|finished| *finished)
    }

    pub fn mark_finished(&self) {
        *lock(&self.finished) = true;
    }

    /// The caller's graph would neither keep a buffer alive nor order its launches. The stream must be alive.
    pub fn check_not_captured(&self) -> Result<()> {
        let mut is_capturing = false;
        if self.is_foreign {
            // SAFETY: the stream is alive, and `is_capturing` is writable.
            check("query a stream's capture", unsafe {
                sys::gbi_stream_is_capturing(&self.get_queue(), &mut is_capturing)
            })?;
        }
        (!is_capturing).ok_or_else(|| {
            Error::unsupported(
                "a `DeviceBuffer` on a stream that its owner is capturing",
                "use `Graph::capture`, or memory that the owner keeps alive",
            )
        })
    }

    /// Makes this stream's later work wait for `source`'s work so far. This stream must be alive.
    pub fn wait_for(&self, source: &Self) -> Result<()> {
        let finished = lock(&source.finished);
        if *finished {
            return Ok(());
        }
        source.check_not_captured()?;
        // SAFETY: `source` lives while its lock is held, and the caller borrows this stream.
        check("order two streams", unsafe { sys::gbi_stream_wait(&self.get_queue(), &source.get_source_queue()) })
    }

    /// Waits for the work so far. A failure means that the context is lost, and so nothing runs.
    pub fn drain(&self) {
        let (finished, queue) = (lock(&self.finished), self.get_source_queue());
        if *finished {
            return;
        }
        // SAFETY: the stream lives while the lock is held.
        unsafe {
            if self.is_per_thread() {
                sys::gbi_stream_wait(&queue, &queue);
            }
            sys::gbi_stream_synchronize(&queue);
        }
    }
}
