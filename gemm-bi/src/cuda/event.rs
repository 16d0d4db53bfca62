//! Timing on the GPU's clock.

use std::time::Duration;

use gemm_bi_sys as sys;

use super::handle::Handle;
use super::stream::Stream;
use crate::problem::error::{Result, check};

/// A CUDA event: a timestamp in a stream.
#[derive(Debug)]
pub struct Event(Handle);

impl Event {
    /// Records the time at which `stream` finishes the work enqueued so far.
    pub fn record(stream: &Stream) -> Result<Self> {
        stream.reject_capture("recording an event")?;
        // SAFETY: the stream is borrowed, and `raw` is writable.
        Handle::create("record an event", |raw| unsafe { sys::gbi_event_record(&stream.get_queue(), raw) }).map(Self)
    }

    /// Waits for both events, and gives the time between them, or zero if `start` came later.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are borrowed, and `milliseconds` is writable.
        check("time two events", unsafe { sys::gbi_event_elapsed(start.0.0, self.0.0, &mut milliseconds) })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and CUDA defers its destruction until it has completed.
        unsafe { sys::gbi_event_destroy(self.0.0) };
    }
}
