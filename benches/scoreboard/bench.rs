//! One case's operands on the GPU, and graphs of calls on them.

use anyhow::{Result, ensure};
use gemm_bi::{
    DeviceBuffer, ElementType, Event, GemmDescriptor, GemmPlan, Graph, Layout, MathMode, MatrixMut, MatrixRef, Output,
    Ragged, Semiring, Stream, reference,
};
use gemm_bi_harness::cublaslt::Matmul;
use gemm_bi_harness::kernels;
use gemm_bi_harness::scales::{Scales, Scaling};

use crate::cases::Case;
use crate::sliced::RotatingSlices;
use crate::weights::RotatingWeights;

/// The weights rotate through this many bytes, so that they come from DRAM and not from L2.
const ROTATION_BYTES: usize = 256 << 20;
const MAX_COPIES: usize = 2048;

/// Copies of a dense matrix, each aligned as an allocation would be.
pub struct RotatingMatrix {
    pub buffer: DeviceBuffer<u8>,
    pub element: ElementType,
    pub layout: Layout,
    stride: usize,
    pub count: usize,
}

impl RotatingMatrix {
    pub fn new(
        stream: &Stream,
        [value_type, element]: [ElementType; 2],
        layout: Layout,
        rotates: bool,
        seed: u64,
    ) -> Result<Self> {
        let bytes = (layout.batch * layout.lines() * layout.leading * element.size()).next_multiple_of(256);
        let (stride, count) =
            (bytes / element.size(), if rotates { ROTATION_BYTES.div_ceil(bytes).min(MAX_COPIES) } else { 1 });
        let buffer = kernels::generate_normal(stream, [value_type, element], stride * count, seed)?;
        Ok(Self { buffer, element, layout, stride, count })
    }

    pub fn get_offset(&self, call_index: usize) -> usize {
        call_index % self.count * self.stride
    }

    pub fn view(&self, call_index: usize) -> gemm_bi::Result<MatrixRef<'_>> {
        self.buffer.view_as(self.element, self.get_offset(call_index), self.layout)
    }

    pub fn view_mut(&mut self, call_index: usize) -> gemm_bi::Result<MatrixMut<'_>> {
        self.buffer.view_as_mut(self.element, self.get_offset(call_index), self.layout)
    }
}

pub struct Bench<'a> {
    pub stream: &'a Stream,
    pub descriptor: GemmDescriptor,
    pub a: RotatingMatrix,
    pub b: RotatingMatrix,
    /// If present, gemm-bi reads these, and `b` holds their dequantized values.
    packed: Option<RotatingWeights>,
    /// If present, gemm-bi reads these slices of `b`.
    sliced: Option<RotatingSlices>,
    pub d: RotatingMatrix,
    pub bias: Option<&'a DeviceBuffer<u8>>,
    pub scales: Option<&'a Scales>,
    /// The group offsets, on the host and on the GPU.
    pub offsets: Option<(Vec<i32>, DeviceBuffer<i32>)>,
    workspace: DeviceBuffer<u8>,
    /// The output of the kernel that `--interleave` puts between calls.
    pub interleave_output: Option<DeviceBuffer<u32>>,
}

impl<'a> Bench<'a> {
    /// Rotates the weight-shaped matrix: D for dW, and otherwise B. The inputs hold values of `value_type`.
    pub fn new(
        stream: &'a Stream,
        case: &Case,
        (descriptor, value_type): (GemmDescriptor, ElementType),
        (bias, scales): (Option<&'a DeviceBuffer<u8>>, Option<&'a Scales>),
        interleave: bool,
    ) -> Result<Self> {
        let rotates_d = case.is_dw();
        let offsets =
            case.generate_offsets().map(|ends| DeviceBuffer::from_slice(stream, &ends).map(|buffer| (ends, buffer)));
        let mut b = RotatingMatrix::new(stream, [value_type, descriptor.input], descriptor.b_layout(), !rotates_d, 2)?;
        let packed =
            case.get_quantization().map(|quantization| RotatingWeights::new(stream, quantization, &descriptor, &mut b));
        Ok(Self {
            stream,
            descriptor,
            a: RotatingMatrix::new(stream, [value_type, descriptor.input], descriptor.a_layout(), false, 1)?,
            sliced: case.has_sliced_weights().then(|| RotatingSlices::new(stream, &descriptor, &b)).transpose()?,
            b,
            packed: packed.transpose()?,
            d: RotatingMatrix::new(stream, [descriptor.output; 2], descriptor.d_layout(), rotates_d, 3)?,
            bias,
            scales,
            offsets: offsets.transpose()?,
            workspace: DeviceBuffer::zeros(stream, 0)?,
            interleave_output: interleave.then(|| DeviceBuffer::zeros(stream, 1)).transpose()?,
        })
    }

    /// The call count of one rotation of the weights.
    pub fn get_rotation_length(&self) -> usize {
        self.packed.as_ref().map_or(&self.b, |packed| &packed.bytes).count.max(self.d.count)
    }

    /// The minimum memory traffic of one call, which excludes the weights of experts that get no token.
    pub fn count_bytes(&self) -> f64 {
        let mut descriptor = self.descriptor;
        if let Some((offsets, _)) = self.offsets.as_ref().filter(|_| descriptor.ragged == Some(Ragged::M)) {
            descriptor.batch = reference::groups(offsets, descriptor.m).filter(|rows| !rows.is_empty()).count();
        }
        descriptor.bytes()
    }

    /// Estimates the call count that takes at least `microseconds` on an H100.
    pub fn estimate_call_count(&self, microseconds: f64) -> usize {
        let tops = match self.descriptor.math {
            MathMode::Semiring(Semiring::OrAnd) => 8000.0,
            MathMode::Semiring(_) => 35.0,
            MathMode::Split | MathMode::FixedPoint => 150.0,
            _ => 800.0 * 16.0 / self.descriptor.input.bits().min(16) as f64,
        };
        let min_microseconds = (self.descriptor.flops() / tops / 1e6).max(self.count_bytes() / 3e6) + 2.0;
        (microseconds / min_microseconds).ceil() as usize
    }

    pub fn capture_gemm_bi(&mut self, plan: &GemmPlan, call_count: usize) -> Result<Replay> {
        if self.workspace.len() < plan.workspace_size() {
            self.workspace = DeviceBuffer::zeros(self.stream, plan.workspace_size())?;
        }
        self.capture(
            call_count,
            |Self { a, b, packed, sliced, d, bias, scales, offsets, descriptor, workspace, .. }, stream, call_index| {
                let mut output = Output::new(d.view_mut(call_index)?);
                if let Some((bias, element)) = bias.zip(descriptor.bias) {
                    output = output.bias(bias.view_as(element, 0, descriptor.bias_layout())?);
                }
                if let Some((_, offsets)) = offsets {
                    output = output.offsets(offsets.row());
                }
                let [a, b] = [a.view(call_index), b.view(call_index)];
                let (a, b) = match scales.map(|scales| (scales.scaling, scales.get_views())) {
                    Some((Scaling::Block, [a_scales, b_scales])) => {
                        (a?.with_block_scales(a_scales), b?.with_block_scales(b_scales))
                    }
                    Some((_, [rows, cols])) => {
                        output = output.row_scales(rows).column_scales(cols);
                        (a?.into(), b?.into())
                    }
                    None => (a?.into(), b?.into()),
                };
                let b = packed.as_ref().map_or(Ok(b), |packed| packed.get_input(call_index))?;
                let b = sliced.as_ref().map_or(Ok(b), |sliced| sliced.get_input(call_index))?;
                Ok(plan.run(stream, a, b, output, Some(workspace.workspace()))?)
            },
        )
    }

    pub fn capture_baseline(&mut self, matmul: &mut Matmul<'_>, call_count: usize) -> Result<Replay> {
        self.capture(call_count, |Self { a, b, d, .. }, stream, call_index| {
            let offset = d.get_offset(call_index);
            matmul.run(stream, (&a.buffer, 0), (&b.buffer, b.get_offset(call_index)), (&mut d.buffer, offset))
        })
    }

    pub fn capture(
        &mut self,
        call_count: usize,
        mut enqueue: impl FnMut(&mut Self, &Stream, usize) -> Result<()>,
    ) -> Result<Replay> {
        let graph = Graph::capture(self.stream.device(), |stream| {
            (0..call_count).try_for_each(|call_index| {
                enqueue(self, stream, call_index)?;
                self.interleave_output
                    .iter_mut()
                    .try_for_each(|interleave_output| kernels::launch_minimal_kernel(stream, interleave_output))
            })
        })?;
        Ok(Replay { graph, call_count })
    }
}

pub struct Replay {
    pub graph: Graph,
    call_count: usize,
}

/// Measures each replay's median time per call, in microseconds. The replays are interleaved, since the GPU's clock
/// drops as it heats up.
pub fn measure_median_times(stream: &Stream, replays: &mut [Replay], round_count: usize) -> Result<Vec<f64>> {
    ensure!(round_count > 0);
    replays.iter_mut().try_for_each(|replay| replay.graph.launch(stream))?;
    let mut events = vec![Event::record(stream)?];
    for _ in 0..round_count {
        for replay in &mut *replays {
            replay.graph.launch(stream)?;
            events.push(Event::record(stream)?);
        }
    }
    let times = events.array_windows().map(|[start, end]| end.since(start)).collect::<Result<Vec<_>, _>>()?;
    let medians = replays.iter().enumerate().map(|(index, replay)| {
        let mut replay_times: Vec<_> = times.iter().skip(index).step_by(replays.len()).collect();
        replay_times.sort();
        replay_times[round_count / 2].as_secs_f64() * 1e6 / replay.call_count as f64
    });
    Ok(medians.collect())
}
