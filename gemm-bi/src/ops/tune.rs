//! Autotuning on the user's GPU.

use std::ops::ControlFlow;

use gemm_bi_sys as sys;

use super::gpu_timer::GpuTimer;
use super::linear::Linear;
use crate::cuda::stream::Stream;
use crate::planner::tuner::{TuneOptions, TuneProgress, TunedBucket, tune_with_timer};
use crate::problem::descriptor::{Activation, GemmDescriptor, Ragged};
use crate::problem::error::{Error, Result, check};
use crate::problem::layout::Order;

/// Times the planner's best candidates for each descriptor, at every [token count](GemmDescriptor::token_count) up to
/// its own, in buckets. Later plans for this kind of GPU, in all threads, use those that were measurably faster than
/// the cost model's selection. No result changes by a bit.
///
/// It waits for `stream`, which must not be capturing, and then runs on its own stream and memory. It calls
/// `report_progress` at the start and after each bucket; `Break` ends the call, and keeps the results so far.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// use gemm_bi::{Device, ElementType, GemmDescriptor, Stream, TuneOptions};
///
/// let stream = Stream::new(&Device::open(0)?)?;
/// let mut options = TuneOptions::default();
/// options.cache_path = Some("tuning.json".into());
/// let layer = GemmDescriptor::new(8192, 14_336, 4096, ElementType::Bf16);
/// gemm_bi::tune(&stream, &[layer], &options, |_| ControlFlow::Continue(()))?;
/// # Ok::<(), gemm_bi::Error>(())
/// ```
pub fn tune(
    stream: &Stream,
    descriptors: &[GemmDescriptor],
    options: &TuneOptions,
    report_progress: impl FnMut(TuneProgress) -> ControlFlow<()>,
) -> Result<Vec<TunedBucket>> {
    let mut is_capturing = false;
    // SAFETY: the stream is borrowed, and `is_capturing` is writable.
    check("query a stream's capture", unsafe { sys::gbi_stream_is_capturing(&stream.get_queue(), &mut is_capturing) })?;
    (!is_capturing).ok_or_else(|| Error::unsupported("tuning in a graph capture", "tune before the capture"))?;
    stream.synchronize()?;
    let device = stream.device();
    tune_with_timer(device.info(), descriptors, options, &mut GpuTimer::new(device)?, report_progress)
}

impl GemmDescriptor {
    /// The dX and dW GEMMs that [`Linear`] runs for this forward pass, with gradients in the input type and the default
    /// token segment. Packed weights have only dX. Quantized inputs and the semirings have neither.
    pub fn list_backward_passes(&self) -> Vec<Self> {
        use Order::{ColMajor, RowMajor};
        if self.input.is_quantised() || self.math.semiring().is_some() {
            return Vec::new();
        }
        let Self { m, n, k, b_order, .. } = *self;
        let plain = Self { bias: None, activation: Activation::Identity, output: self.input, ..*self };
        let dx = plain.with_shape(m, k, n).with_orders(RowMajor, b_order.flipped(), RowMajor);
        let dw = Self { ragged: self.ragged.map(|_| Ragged::K), ..plain }
            .with_shape(n, k, m)
            .with_orders(ColMajor, RowMajor, b_order.flipped())
            .with_segment(Linear::DEFAULT_TOKEN_SEGMENT);
        if self.weights.is_some() { vec![dx] } else { vec![dx, dw] }
    }
}
