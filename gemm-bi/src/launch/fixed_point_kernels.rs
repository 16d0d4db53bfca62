//! Lowers the FixedPoint mode's slicing kernel, and enqueues its auxiliary kernels.

use std::ops::Range;

use gemm_bi_sys as sys;

use super::auxiliary::{AUXILIARY_THREADS, limit_auxiliary_blocks};
use crate::cuda::view::{Memory, View};
use crate::planner::problem::Problem;
use crate::problem::alignment::{VECTOR_BYTES, get_batch_bytes};
use crate::problem::element::{ElementType, get_abi_type};
use crate::problem::error::{Result, check};
use crate::problem::fixed_point::get_slice_count;
use crate::problem::layout::Layout;
use crate::problem::sliced_layout::{pad_scale_count, pad_slice_k};

/// Each kernel with a grid is paired with its block count.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate for each launch")]
pub(crate) enum FixedPointKernel {
    RowEnds(sys::gbi_row_ends),
    Slice(sys::gbi_slice, u32),
    Combine(sys::gbi_combine, u32),
}

impl FixedPointKernel {
    /// # Safety
    ///
    /// As for `Launches::enqueue`.
    pub unsafe fn enqueue(&self, queue: &sys::gbi_queue) -> Result<()> {
        // SAFETY: the caller guarantees that the memory and the queue are valid.
        unsafe {
            match self {
                Self::RowEnds(params) => check("launch the row ends kernel", sys::gbi_launch_row_ends(queue, params)),
                Self::Slice(params, blocks) => {
                    check("launch the slicing kernel", sys::gbi_launch_slice(queue, params, *blocks))
                }
                Self::Combine(params, blocks) => {
                    check("launch the combine kernel", sys::gbi_launch_combine(queue, params, *blocks))
                }
            }
        }
    }
}

/// The sliced rows of A, or columns of B. The batch index of both views is the entry.
#[derive(Clone, Copy)]
pub(crate) struct Slices<'a> {
    /// Row-major s8. A row is the concatenation of one row's padded slices.
    pub digits: View<'a>,
    /// A row of f64 inverse scales.
    pub scales: View<'a>,
}

impl<'a> Slices<'a> {
    /// Dense entries of `row_count × k` values of type `input`, as the slicing kernel writes them.
    pub fn new([digits, scales]: [Memory<'a>; 2], input: ElementType, [entry_count, row_count, k]: [usize; 3]) -> Self {
        let digit_layout = Layout::row_major(row_count, get_slice_count(input) * pad_slice_k(k));
        let scale_layout = Layout::row_major(1, row_count).with_leading(pad_scale_count(row_count));
        Self {
            digits: View { memory: digits, element: ElementType::S8, layout: digit_layout.with_batch(entry_count) },
            scales: View { memory: scales, element: ElementType::F64, layout: scale_layout.with_batch(entry_count) },
        }
    }

    /// Some entries and rows. A single entry is broadcast.
    pub fn get_part(self, entries: Range<usize>, rows: Range<usize>) -> Self {
        Self {
            digits: self.digits.slice([entries.clone(), rows.clone(), 0..usize::MAX]),
            scales: self.scales.slice([entries, 0..1, rows]),
        }
    }
}

/// One operand of the slicing kernel.
#[derive(Clone, Copy)]
pub(crate) struct SliceOperand<'a> {
    /// Rows by K. Its batch index is the entry.
    pub source: View<'a>,
    pub destination: Slices<'a>,
    pub is_high_slice_first: bool,
}

impl SliceOperand<'_> {
    /// Also returns the blocks that cover it.
    fn lower(&self, problem: &Problem, k: usize) -> (sys::gbi_slice_operand, usize) {
        let (source, digits) = (self.source, self.destination.digits);
        let ((row_stride, k_stride), size) = (source.layout.strides(), source.element.size());
        let (chunk_count, k_major) = (k.div_ceil(sys::GBI_SLICE_CHUNK_K as usize), k_stride == 1);
        let group_count =
            digits.layout.batch * digits.layout.rows.div_ceil(if k_major { 1 } else { VECTOR_BYTES / size });
        let has_few_rows = group_count < 4 * problem.device.sm_count as usize;
        let k_threads = match (k_major, has_few_rows) {
            // With few rows, more threads shorten each row's latency.
            (true, true) => chunk_count.next_power_of_two().min(AUXILIARY_THREADS),
            (true, false) => {
                chunk_count.div_ceil(sys::GBI_SLICE_K_MAJOR_CHUNKS as usize).next_power_of_two().min(AUXILIARY_THREADS)
            }
            // Neighbouring threads read at least one sector of each K index, or two if that still fills the GPU.
            (false, _) => chunk_count.next_power_of_two().min(AUXILIARY_THREADS / if has_few_rows { 2 } else { 4 }),
        };
        let params = sys::gbi_slice_operand {
            source: source.memory.as_ptr(),
            slices: digits.memory.as_ptr().cast(),
            inverse_scales: self.destination.scales.memory.as_ptr().cast(),
            // The stride of an extent of 1 can be any value.
            stride_bytes: if k_major { row_stride } else { k_stride }.wrapping_mul(size) as i64,
            entry_stride_bytes: get_batch_bytes(source.shape()) as i64,
            entry_count: digits.layout.batch as u32,
            row_count: digits.layout.rows as u32,
            scales_per_entry: self.destination.scales.layout.leading as u32,
            log2_k_threads: k_threads.ilog2(),
            k_major,
            is_high_slice_first: self.is_high_slice_first,
        };
        (params, group_count.div_ceil(AUXILIARY_THREADS / k_threads))
    }
}

/// One launch for up to two `operands`, whose entries have `k` indices or the ranges in `segment_ends`.
pub(crate) fn lower_slicing<'a>(
    problem: &Problem,
    operands: impl IntoIterator<Item = SliceOperand<'a>>,
    k: usize,
    segment_ends: Option<Memory<'_>>,
) -> Option<FixedPointKernel> {
    let mut params = sys::gbi_slice {
        type_: get_abi_type(problem.descriptor.input),
        k: k as u32,
        padded_k: pad_slice_k(k) as u32,
        segment_ends: segment_ends.map_or(std::ptr::null(), |ends| ends.as_ptr().cast()),
        ..Default::default()
    };
    let mut max_blocks = 0;
    for (slot, operand) in params.operands.iter_mut().zip(operands) {
        let block_count;
        (*slot, block_count) = operand.lower(problem, k);
        (params.operand_count, max_blocks) = (params.operand_count + 1, block_count.max(max_blocks));
    }
    (max_blocks > 0).then(|| FixedPointKernel::Slice(params, limit_auxiliary_blocks(problem, max_blocks)))
}
