//! Warp split-K: how a block partitions its tile and K among its warps.

use super::mma_operand::MmaOperand;
use super::problem::{Operand, Problem};
use super::schedule::Schedule;
use crate::problem::error::Result;
use crate::problem::layout::Order;

/// Each thread reduces a vector of this many results, which are contiguous in D.
const VECTOR_LENGTH: u32 = 4;
const WARP_SIZE: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct WarpPartition {
    /// The parts of K that share one MMA.
    pub k_parts: u32,
    /// Warp tiles along M in the block's tile.
    pub warp_tile_count: u32,
    pub warp_count: u32,
}

impl WarpPartition {
    /// For a K reduction of length `k`, with `shared_bytes` for the stages and the warps' result slots.
    pub fn new(
        problem: &Problem,
        schedule: &Schedule,
        block_k: usize,
        [mma_a, mma_b]: &[MmaOperand; 2],
        k: usize,
        shared_bytes: u32,
    ) -> Result<Self, &'static str> {
        let traits = schedule.kernel.get_traits();
        let (rows, cols) = (schedule.tile_rows, traits.block_n.min(mma_b.operand.rows as u32));
        let can_share_mma = mma_a.operand.k_major && mma_b.operand.k_major;
        let d_order = if problem.writes_partials { Order::RowMajor } else { problem.descriptor.d_order };
        let k_tile_count = k.div_ceil(block_k).max(1) as u32;

        let estimate_partition = |k_parts: u32| {
            let warp_tile_count = rows.div_ceil(traits.block_m / k_parts);
            let covered = warp_tile_count * traits.block_m / k_parts;
            let vector_count = if schedule.is_d_m_major(d_order) {
                cols * covered.div_ceil(VECTOR_LENGTH)
            } else {
                covered * cols.div_ceil(VECTOR_LENGTH)
            };
            // The slots hold at least one pass of all warps, and the running accumulator of earlier passes.
            let slot_bytes = vector_count * VECTOR_LENGTH * size_of::<f32>() as u32;
            let fitting_warps = shared_bytes.saturating_sub(slot_bytes) / (traits.stage_bytes + k_parts * slot_bytes);
            let (min_warps, max_warps) = (
                vector_count.div_ceil(WARP_SIZE).max(1),
                fitting_warps.min(traits.max_stages / schedule.blocks_per_sm),
            );
            let iteration_count = k_tile_count.div_ceil(k_parts);
            let pass_count = iteration_count.div_ceil(max_warps.max(1));
            // Splitting mma_b takes half a warp tile's time, and each warp slows the SM's other warps by a twentieth.
            let time = u64::from(2 * warp_tile_count + 1)
                * (20 * u64::from(pass_count) + u64::from(iteration_count * schedule.blocks_per_sm));
            (min_warps <= max_warps).then(|| {
                (
                    time,
                    Self { k_parts, warp_tile_count, warp_count: iteration_count.div_ceil(pass_count).max(min_warps) },
                )
            })
        };
        let k_part_options = [1, 2, 4, 8].into_iter().filter(|&k_parts| {
            k_parts == 1 || can_share_mma && k_parts <= traits.max_k_parts && k_parts * cols <= traits.block_n
        });
        let fastest = k_part_options.filter_map(estimate_partition).min_by_key(|&(time, _)| time);
        Ok(fastest.ok_or("the tile needs more shared memory or more warps")?.1)
    }
}

/// The granularity of block_m: the minimum warp tile, or a whole sector of an M-major operand.
fn get_block_m_step(mma_a: &Operand) -> u32 {
    if mma_a.k_major { 2 } else { 8 }
}

/// block_m is limited by the threads that the block has to reduce the tile.
pub(crate) fn supports_block_m(schedule: &Schedule, mma_a: &Operand) -> bool {
    let (rows, max_rows) = (schedule.tile_rows, schedule.kernel.get_traits().thread_count * VECTOR_LENGTH);
    rows.is_multiple_of(get_block_m_step(mma_a)) && (1..=max_rows).contains(&rows)
}

/// The block_m candidates: those that distribute the rows evenly over the SMs, and two for outputs of many waves.
pub(crate) fn list_warp_split_k_block_m(problem: &Problem, swap_ab: bool, items_along_n: u64) -> [u32; 6] {
    let mma_a = problem.get_operand(usize::from(swap_ab));
    let rows = mma_a.rows as u32;
    let distribute_rows = |blocks_per_sm: u32| {
        let along_m = (u64::from(problem.device.sm_count * blocks_per_sm) / items_along_n).max(1) as u32;
        rows.div_ceil(along_m).next_multiple_of(get_block_m_step(&mma_a))
    };
    [
        distribute_rows(1),
        distribute_rows(2),
        distribute_rows(3),
        distribute_rows(4),
        16,
        64.min(rows.next_multiple_of(16)),
    ]
}
