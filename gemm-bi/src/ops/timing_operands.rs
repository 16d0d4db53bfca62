//! The device memory on which the autotuner times one layer.

use gemm_bi_sys as sys;

use super::plan::GemmPlan;
use crate::cuda::allocation::Access;
use crate::cuda::buffer::DeviceBuffer;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef};
use crate::launch::operands::{Input, Output};
use crate::launch::packed_weights::PackedWeightsRef;
use crate::problem::alignment::WORKSPACE_ALIGNMENT;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::element::ElementType;
use crate::problem::error::{Result, check};
use crate::problem::layout::{Layout, Order};
use crate::problem::packed_layout::PackedLayout;

/// The weights rotate through this many times the size of L2, in at most [`MAX_COPY_COUNT`] copies.
const ROTATION_L2_MULTIPLE: usize = 3;
const MAX_COPY_COUNT: usize = 128;
/// Calls rotate through this many routings, so that a few tokens do not keep reading the same experts.
const ROUTING_COUNT: usize = 16;
/// The host generates this many values, which the device then repeats.
const PATTERN_LENGTH: usize = 16_381;

/// A bijective hash of `index`.
fn mix_bits(index: usize) -> u64 {
    let mix = |state: u64| (state ^ state >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    mix(mix(index as u64 + 1))
}

/// Copies of a matrix, which consecutive calls use in turn.
struct RotatingMatrix {
    buffer: DeviceBuffer<u8>,
    element: ElementType,
    /// In units of `element`.
    stride: usize,
    copy_count: usize,
}

impl RotatingMatrix {
    /// Enough copies of `layout` for `rotation_bytes`, and at least one. They hold pseudorandom values: zeros would
    /// draw less power, and so run at a higher clock.
    fn new(stream: &Stream, element: ElementType, layout: Layout, rotation_bytes: usize) -> Result<Self> {
        let matrix_bytes = layout.span().unwrap_or(usize::MAX).saturating_mul(element.size());
        let bytes = matrix_bytes.clamp(1, isize::MAX as usize).next_multiple_of(WORKSPACE_ALIGNMENT);
        let copy_count = rotation_bytes.div_ceil(bytes).clamp(1, MAX_COPY_COUNT);
        let mut buffer = DeviceBuffer::zeros(stream, bytes * copy_count)?;

        let generate_bits = |index| match element.is_quantised() || element.is_integer() {
            // With bit 6 of each byte clear, every float that the bytes can encode is finite.
            true => mix_bits(index) >> 32 & 0xBFBF_BFBF,
            false => element.encode(mix_bits(index) as i64 as f64 / i64::MAX as f64),
        };
        let value_count = PATTERN_LENGTH.min(buffer.len() / element.size());
        let pattern = Vec::from_iter(
            (0..value_count).flat_map(|index| generate_bits(index).to_le_bytes().into_iter().take(element.size())),
        );
        buffer.write(stream, 0, &pattern)?;
        let (memory, mut filled_bytes) = (buffer.memory(), pattern.len());
        while filled_bytes < buffer.len() {
            let (destination, length) = (memory.offset(filled_bytes), filled_bytes.min(buffer.len() - filled_bytes));
            stream.submit([(memory, Access::Write)], || {
                // SAFETY: the two ranges are disjoint, and within the buffer that the stream has acquired.
                check("copy a buffer", unsafe {
                    sys::gbi_copy(&stream.get_queue(), destination.as_ptr(), memory.as_ptr(), length)
                })
            })?;
            filled_bytes += length;
        }
        Ok(Self { buffer, element, stride: bytes / element.size(), copy_count })
    }

    fn view(&self, call_index: usize, layout: Layout) -> Result<MatrixRef<'_>> {
        self.buffer.view_as(self.element, call_index % self.copy_count * self.stride, layout)
    }

    fn view_mut(&mut self, call_index: usize, layout: Layout) -> Result<MatrixMut<'_>> {
        self.buffer.view_as_mut(self.element, call_index % self.copy_count * self.stride, layout)
    }
}

pub(super) struct TimingOperands {
    /// The operands hold this GEMM, and any with fewer tokens.
    pub largest_descriptor: GemmDescriptor,
    a: RotatingMatrix,
    b: RotatingMatrix,
    /// If present, `b` is bytes.
    packed_layout: Option<PackedLayout>,
    d: RotatingMatrix,
    bias: Option<RotatingMatrix>,
    block_scales: Option<[RotatingMatrix; 2]>,
    /// For groups, a row of end offsets for each routing.
    offsets: Option<DeviceBuffer<i32>>,
    workspace: DeviceBuffer<u8>,
    /// The output of the kernel between calls.
    separator_output: DeviceBuffer<u64>,
}

impl TimingOperands {
    /// The matrix with the weights' shape rotates: D for dW, and otherwise B.
    pub fn new(stream: &Stream, descriptor: &GemmDescriptor) -> Result<Self> {
        let rotation_bytes = ROTATION_L2_MULTIPLE * stream.device().info().l2_bytes as usize;
        let [b_rotation, d_rotation] =
            if descriptor.reduces_tokens() { [0, rotation_bytes] } else { [rotation_bytes, 0] };
        let allocate = |element, layout| RotatingMatrix::new(stream, element, layout, 0);
        let b_layout = descriptor.b_layout();
        let packed_layout = (descriptor.weights)
            .map(|format| {
                PackedLayout::new(format, descriptor.input, b_layout.batch, b_layout.lines(), b_layout.width())
            })
            .transpose()?;
        let (b_element, b_layout) = packed_layout
            .map_or((descriptor.b_input, b_layout), |packed| (ElementType::U8, Layout::row_major(1, packed.bytes())));
        let allocate_scales =
            |[a, b]: [Layout; 2]| Ok([allocate(ElementType::F32, a)?, allocate(ElementType::F32, b)?]);
        Ok(Self {
            largest_descriptor: *descriptor,
            a: allocate(descriptor.input, descriptor.a_layout())?,
            b: RotatingMatrix::new(stream, b_element, b_layout, b_rotation)?,
            packed_layout,
            d: RotatingMatrix::new(stream, descriptor.output, descriptor.d_layout(), d_rotation)?,
            bias: descriptor.bias.map(|element| allocate(element, descriptor.bias_layout())).transpose()?,
            block_scales: descriptor
                .block_scaled
                .then(|| allocate_scales(descriptor.block_scale_layouts()))
                .transpose()?,
            offsets: descriptor
                .ragged
                .map(|_| DeviceBuffer::zeros(stream, ROUTING_COUNT * descriptor.batch))
                .transpose()?,
            workspace: DeviceBuffer::zeros(stream, 0)?,
            separator_output: DeviceBuffer::zeros(stream, 1)?,
        })
    }

    /// The number of calls after which the weights repeat.
    pub fn get_rotation_length(&self) -> usize {
        self.b.copy_count.max(self.d.copy_count)
    }

    /// Routes the descriptor's tokens to any groups, and grows the workspace to `workspace_bytes`.
    pub fn prepare(&mut self, stream: &Stream, descriptor: &GemmDescriptor, workspace_bytes: usize) -> Result<()> {
        if self.workspace.len() < workspace_bytes {
            self.workspace = DeviceBuffer::zeros(stream, workspace_bytes)?;
        }
        let Some(offsets) = &mut self.offsets else { return Ok(()) };
        let ends = (0..ROUTING_COUNT).flat_map(|seed| route_tokens(descriptor.ragged_extent(), descriptor.batch, seed));
        offsets.write(stream, 0, &Vec::from_iter(ends))
    }

    /// Enqueues the plan's GEMM, and then a minimal kernel that is launched without PDL.
    pub fn enqueue_call(&mut self, stream: &Stream, plan: &GemmPlan, call_index: usize) -> Result<()> {
        let descriptor = plan.descriptor();
        let mut output = Output::new(self.d.view_mut(call_index, descriptor.d_layout())?);
        if let Some(bias) = &self.bias {
            output = output.bias(bias.view(0, descriptor.bias_layout())?);
        }
        if let Some(offsets) = &self.offsets {
            let first = call_index % ROUTING_COUNT * descriptor.batch;
            output = output.offsets(offsets.view(first, Layout::row_major(1, descriptor.batch))?);
        }
        let a = self.a.view(0, descriptor.a_layout())?;
        let view_dense_b = || self.b.view(call_index, descriptor.b_layout());
        let (a, b): (Input<'_>, Input<'_>) = match (self.packed_layout, &self.block_scales) {
            (Some(layout), _) => {
                let weights =
                    PackedWeightsRef::new(self.b.view(call_index, Layout::row_major(1, layout.bytes()))?, layout)?;
                (a.into(), if descriptor.b_order == Order::ColMajor { weights.transposed() } else { weights.into() })
            }
            (None, Some([a_scales, b_scales])) => {
                let [a_layout, b_layout] = descriptor.block_scale_layouts();
                let a = a.with_block_scales(a_scales.view(0, a_layout)?);
                (a, view_dense_b()?.with_block_scales(b_scales.view(0, b_layout)?))
            }
            (None, None) => (a.into(), view_dense_b()?.into()),
        };
        plan.run(stream, a, b, output, Some(self.workspace.workspace()))?;

        let memory = self.separator_output.memory();
        stream.submit([(memory, Access::Write)], || {
            // SAFETY: the kernel writes the buffer's one word, which the stream has acquired.
            check("launch a kernel", unsafe { sys::gbi_launch_fill(&stream.get_queue(), memory.as_ptr(), 0, 1, 1) })
        })
    }
}

/// The end offset of each group, when tokens go to uniformly random groups. Many tokens go in runs, to bound the time.
fn route_tokens(token_count: usize, group_count: usize, seed: usize) -> impl Iterator<Item = i32> {
    let (mut sizes, run_length) = (vec![0; group_count], token_count.div_ceil(64 * group_count));
    for first in (0..token_count).step_by(run_length) {
        sizes[(mix_bits(seed << 32 | first) >> 32) as usize % group_count] += run_length.min(token_count - first);
    }
    sizes.into_iter().scan(0, |end, size| {
        *end += size as i32;
        Some(*end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_routing_covers_every_token_and_follows_its_seed() {
        for (token_count, group_count) in [(1, 128), (100, 8), (2_000_000_000, 3)] {
            let [first, second] = [0, 1].map(|seed| Vec::from_iter(route_tokens(token_count, group_count, seed)));
            assert!(first.is_sorted() && first.len() == group_count && first != second);
            assert_eq!(first.last(), Some(&(token_count as i32)));
        }
    }
}
