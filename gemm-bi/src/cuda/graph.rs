//! CUDA graphs.

use gemm_bi_sys as sys;

use super::device::Device;
use super::handle::Handle;
use super::stream::Stream;
use super::uses::Uses;
use crate::problem::error::{Error, Result, check};

/// Recorded work that can be replayed with one launch. It keeps alive every buffer that it uses.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    raw: Handle,
    uses: Uses,
}

impl Graph {
    /// Records, without running it, what `body` enqueues on its stream argument.
    pub fn capture<E: From<Error>>(device: &Device, body: impl FnOnce(&Stream) -> Result<(), E>) -> Result<Self, E> {
        let stream = Stream::for_capture(device)?;
        // SAFETY: the stream was just created, and nothing else uses it.
        check("begin a graph capture", unsafe { sys::gbi_capture_begin(&stream.get_queue()) })?;
        let recorded = body(&stream);
        // SAFETY: this thread began the capture, and `raw` is writable.
        let raw =
            Handle::create("end a graph capture", |raw| unsafe { sys::gbi_capture_end(&stream.get_queue(), raw) });

        let graph = raw.map(|raw| Self { device: device.clone(), raw, uses: stream.take_captured_uses() });
        recorded?;
        Ok(graph?)
    }

    /// Enqueues the recorded work, on whatever its buffers hold by then.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        stream.reject_capture("launching a graph")?;
        stream.check_device("the graph", self.device.ordinal())?;
        stream.submit_uses(&self.uses, || {
            // SAFETY: the stream has acquired all the memory that safe code put in the graph.
            check("launch a graph", unsafe { sys::gbi_graph_launch(&stream.get_queue(), self.raw.0) })
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `self` owns the graph, and CUDA defers its destruction until its launches have finished.
        unsafe { sys::gbi_graph_destroy(self.raw.0) };
    }
}
