//! Checks a schedule against a problem, and derives its launch configuration.

use gemm_bi_sys as sys;

use super::kernel::{Family, Kernel};
use super::mma_operand::MmaOperand;
use super::problem::{Problem, get_workspace_bytes};
use super::rounds::Rounds;
use super::schedule::{Schedule, Segments};
use super::stage::{SWIZZLE_ATOM_BYTES, get_block_scale_bytes, pad_stage_bytes};
use super::tiling::plan_mma_operands;
use super::variant::KernelVariant;
use super::warp_split_k::WarpPartition;
use crate::problem::alignment::VECTOR_BYTES;
use crate::problem::descriptor::Ragged;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::Result;
use crate::problem::math::MathMode;

/// The maximum workspace for split-K partials or running accumulators.
pub(crate) const MAX_SEGMENT_WORKSPACE: usize = 128 << 20;

/// The tile schedulers count work items in 31 bits, and increment past the last.
pub(crate) const MAX_ITEMS: u64 = 1 << 30;

/// A schedule that has been validated for a problem, and the launch parameters that follow from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchConfig {
    pub schedule: Schedule,
    pub variant: KernelVariant,
    /// mma_a and mma_b.
    pub mma_operands: [MmaOperand; 2],
    /// The N extent that a typical tile multiplies: block_n, or less if block_n is variable.
    pub typical_block_n: u32,
    /// The elements of K in one segment.
    pub segment: usize,
    pub partial_count: u32,
    /// Work items, each for one cluster. For groups, the expected count.
    pub item_count: u32,
    /// Clusters that run concurrently.
    pub wave_size: u32,
    pub block_count: u32,
    /// Whether each block loops over work items.
    pub is_persistent: bool,
    /// Mainloop iterations of a typical work item.
    pub iteration_count: u32,
    pub stage_count: u32,
    pub warp_partition: Option<WarpPartition>,
    pub stage_bytes: u32,
    /// The offset of block scales, if any, in a hopper stage.
    pub block_scales_offset: u32,
    pub shared_bytes: u32,
    pub running_accumulator_offset: u32,
    /// Running accumulators or split-K partials, which follow the repacked operands in workspace.
    pub segment_bytes: usize,
    /// Present if the plan folds split-K partials from workspace.
    pub rounds: Option<Rounds>,
}

impl LaunchConfig {
    /// Returns the cause if `schedule` is invalid. Safe code can force any schedule, so this checks every precondition
    /// of the kernel.
    pub fn new(problem: &Problem, schedule: &Schedule) -> Result<Self, &'static str> {
        let (descriptor, traits) = (&problem.descriptor, schedule.kernel.get_traits());
        schedule
            .kernel
            .serves(&problem.device, descriptor)
            .ok_or("the kernel is for another type, mode or architecture")?;
        let variant = KernelVariant::new(schedule.kernel, schedule.swapped, descriptor)
            .ok_or("the kernel cannot read these types in this order")?;
        (traits.scheduler_kind == problem.get_scheduler_kind()).ok_or("the kernel is for another kind of grouping")?;
        (1..=traits.blocks_per_sm).contains(&schedule.blocks_per_sm).ok_or("too many blocks for an SM's registers")?;
        Self::from_operands(problem, schedule, variant, plan_mma_operands(problem, schedule, &variant)?)
    }

    /// The rest of [`new`](Self::new), for a variant that serves the problem and a valid `blocks_per_sm`.
    #[inline]
    pub fn from_operands(
        problem: &Problem,
        schedule: &Schedule,
        variant: KernelVariant,
        mma_operands: [MmaOperand; 2],
    ) -> Result<Self, &'static str> {
        let (descriptor, device, traits) = (&problem.descriptor, &problem.device, schedule.kernel.get_traits());
        let (is_hopper, block_k) = (schedule.kernel.family() == Family::Hopper, variant.get_block_k());
        let segment = get_segment_length(problem, schedule, block_k, &mma_operands);
        let (is_segmented, is_split_k) = (descriptor.k > segment, schedule.segments == Segments::AcrossBlocks);
        (!problem.writes_partials || descriptor.math != MathMode::Xor || !is_hopper)
            .ok_or("wgmma has no XOR for a part of K")?;
        let accumulator_shift = variant.get_accumulator_shift();
        (accumulator_shift == 0 || segment.min(descriptor.k) <= descriptor.max_k() >> accumulator_shift)
            .ok_or("the accumulator could overflow, since int4 values are unpacked to the high halves of bytes")?;
        (!is_segmented || !is_hopper || segment.is_multiple_of(block_k))
            .ok_or("a stage would straddle two segments")?;
        (is_segmented || schedule.segments == Segments::InBlock).ok_or("split-K requires k > segment")?;
        (traits.running_accumulator_bytes > 0 || schedule.segments != Segments::InBlockViaWorkspace)
            .ok_or("the running accumulator is in registers")?;
        (!is_segmented || is_split_k || !problem.writes_partials).ok_or("partials need a block for each segment")?;
        (!is_split_k || !problem.is_grouped() || descriptor.ragged == Some(Ragged::K))
            .ok_or("a list, or groups along M, cannot split K across blocks")?;
        let partial_count = if is_split_k { problem.get_typical_k().div_ceil(segment) as u32 } else { 1 };
        problem.check_fusion(schedule)?;

        let cluster_size = schedule.get_cluster_size();
        let (item_count, max_items, typical_block_n) =
            count_items(problem, schedule.kernel, &mma_operands, partial_count);
        (max_items < MAX_ITEMS).ok_or("too many tiles")?;
        let (item_count, max_items) = (item_count as u32, if problem.is_listed { u32::MAX } else { max_items as u32 });
        // wgmma kernels leave an SM's second block slot to the next kernel's prologue (PDL), unless a batch has many
        // short tiles for it.
        let per_sm = if schedule.kernel.uses_wgmma() && descriptor.batch == 1 || problem.is_sm_limited {
            1
        } else {
            schedule.blocks_per_sm
        };
        let wave_size = count_resident_clusters(device, cluster_size).saturating_mul(per_sm).min(max_items);
        (wave_size > 0).ok_or("too few SMs for a cluster")?;
        let is_persistent = is_hopper
            || traits.is_software_pipelined
            || problem.is_sm_limited
            || problem.is_grouped()
            || schedule.segments == Segments::InBlockViaWorkspace;
        let block_count = if is_persistent { wave_size * cluster_size } else { item_count };

        let plan_rounds = || {
            let free_bytes = problem.max_workspace.saturating_sub(sum_workspace_bytes(&mma_operands, 0));
            let tile_count = count_tiles(problem, &mma_operands) as usize;
            Rounds::new(problem, segment, tile_count, wave_size as usize, free_bytes.min(MAX_SEGMENT_WORKSPACE))
                .ok_or("the segments would take too much workspace")
        };
        let rounds = (is_split_k && !problem.writes_partials).then(plan_rounds).transpose()?;
        let segment_bytes = match schedule.segments {
            Segments::InBlockViaWorkspace => block_count as usize * traits.running_accumulator_bytes as usize,
            _ => rounds.map_or(0, |rounds| rounds.bytes),
        };
        (segment_bytes <= MAX_SEGMENT_WORKSPACE).ok_or("the segments would take too much workspace")?;
        (sum_workspace_bytes(&mma_operands, segment_bytes) <= problem.max_workspace)
            .ok_or("it needs more workspace")?;

        let budget = device.get_shared_budget(schedule.blocks_per_sm);
        let running_accumulator_bytes =
            if is_segmented && schedule.segments == Segments::InBlock { traits.running_accumulator_bytes } else { 0 };
        let block_scales_offset: u32 =
            mma_operands.iter().map(|mma_operand| pad_stage_bytes(schedule.kernel, mma_operand.stage_bytes)).sum();
        let (stage_bytes, extra_bytes) = match (is_hopper, descriptor.block_scaled) {
            (true, true) => (block_scales_offset + get_block_scale_bytes(schedule.kernel), traits.scratch_bytes),
            (true, false) => (block_scales_offset, traits.scratch_bytes),
            (false, _) => (block_scales_offset + traits.stage_bytes, 0),
        };
        let pipeline_bytes =
            budget.saturating_sub(running_accumulator_bytes + extra_bytes) & !(VECTOR_BYTES as u32 - 1);
        let plan_warp_partition =
            || WarpPartition::new(problem, schedule, block_k, &mma_operands, segment.min(descriptor.k), pipeline_bytes);
        let warp_partition = traits.is_warp_split_k.then(plan_warp_partition).transpose()?;
        let (stage_count, running_accumulator_offset) = match warp_partition {
            Some(warp_partition) => (warp_partition.warp_count, pipeline_bytes),
            None => {
                let stage_count = (pipeline_bytes / stage_bytes).min(traits.max_stages);
                (stage_count >= traits.concurrent_stages.max(2)).ok_or("it needs more shared memory")?;
                (stage_count, (stage_count * stage_bytes + extra_bytes).max(traits.scratch_bytes))
            }
        };
        (running_accumulator_offset + running_accumulator_bytes <= budget).ok_or("it needs more shared memory")?;
        let k_per_iteration = block_k * warp_partition.map_or(1, |warp_partition| warp_partition.k_parts as usize);
        let iteration_count =
            if is_split_k { segment } else { problem.get_typical_k() }.div_ceil(k_per_iteration) as u32;
        // Requesting the whole budget limits an SM's occupancy to `blocks_per_sm`.
        let shared_bytes = budget;

        let schedule = *schedule;
        Ok(Self {
            schedule,
            variant,
            mma_operands,
            typical_block_n,
            segment,
            partial_count,
            item_count,
            wave_size,
            block_count,
            is_persistent,
            iteration_count,
            stage_count,
            warp_partition,
            stage_bytes,
            block_scales_offset,
            shared_bytes,
            running_accumulator_offset,
            segment_bytes,
            rounds,
        })
    }

    /// The same schedule and stage count, for one problem of a list.
    pub fn resize(&self, problem: &Problem) -> Result<Self, &'static str> {
        Ok(Self { mma_operands: plan_mma_operands(problem, &self.schedule, &self.variant)?, ..*self })
    }

    /// The GEMM and split-K reduce of one round, whose operands are already repacked.
    pub fn get_round(&self, problem: &Problem, rounds: &Rounds, index: u32) -> (Problem, Self) {
        let round = rounds.get_problem(index, problem, self.segment);
        let partial_count = round.get_typical_k().div_ceil(self.segment) as u32;
        let item_count = count_items(&round, self.schedule.kernel, &self.mma_operands, partial_count).0 as u32;
        let wave_size = self.wave_size.min(item_count);
        let config = Self {
            mma_operands: self.mma_operands.map(|mma_operand| MmaOperand {
                repack_bytes: 0,
                popcount_bytes: 0,
                ..mma_operand
            }),
            partial_count,
            item_count,
            wave_size,
            block_count: if self.is_persistent { wave_size * self.schedule.get_cluster_size() } else { item_count },
            iteration_count: match problem.is_grouped() {
                true => round.get_typical_k().div_ceil(self.variant.get_block_k()) as u32,
                false => self.iteration_count,
            },
            segment_bytes: get_workspace_bytes(Some(round.get_partial_shape())) * partial_count as usize,
            rounds: None,
            ..*self
        };
        (round, config)
    }

    pub fn get_thread_count(&self) -> u32 {
        let traits = self.schedule.kernel.get_traits();
        if traits.is_warp_split_k {
            traits.thread_count / traits.max_stages * self.stage_count
        } else {
            traits.thread_count
        }
    }

    pub fn get_workspace_bytes(&self) -> usize {
        sum_workspace_bytes(&self.mma_operands, self.segment_bytes)
    }

    /// Whether the epilogue uses TMA stores, provided that D is aligned and there is no pre-activation.
    pub fn may_store_by_tma(&self, problem: &Problem) -> bool {
        let (descriptor, schedule) = (&problem.descriptor, &self.schedule);
        let traits = schedule.kernel.get_traits();
        if traits.tma_store == sys::GBI_TMA_STORE_NONE {
            return false;
        }
        let row_bytes = traits.block_n * descriptor.output.size() as u32;
        let tile_fits = traits.tma_store != sys::GBI_TMA_STORE_LAST_TILE
            || self.stage_count * self.stage_bytes >= traits.block_m * row_bytes.next_multiple_of(SWIZZLE_ATOM_BYTES);
        tile_fits
            && descriptor.output.size() > 1
            && schedule.segments != Segments::AcrossBlocks
            && descriptor.ragged != Some(Ragged::M)
            && problem.has_aligned_output()
            && !schedule.is_d_m_major(descriptor.d_order)
            && schedule.tile_rows.is_multiple_of(16)
    }

    /// The MMA operand index of B, the weights. B is read from DRAM, while A was usually just written.
    pub fn get_weights_index(&self) -> usize {
        usize::from(!self.schedule.swapped)
    }

    /// Clusters along M in one raster group: as many as make a wave's output region square, which maximizes the reuse
    /// of operands in L2.
    pub fn get_raster_group_size(&self) -> u32 {
        let [mma_a, mma_b] = &self.mma_operands;
        let aspect =
            (mma_b.tile_rows * mma_a.multicast_count) as f32 / (mma_a.tile_rows * mma_b.multicast_count) as f32;
        let square_extent = (self.wave_size as f32 * aspect).sqrt().max(1.0);
        // Consecutive blocks share the operand that they do not advance along. That should be A if it is the larger,
        // and one wave spans B's N extent.
        let spans_b = mma_b.cluster_count as f32 <= (self.wave_size as f32 / square_extent).round();
        if !self.schedule.swapped && mma_a.operand.rows > mma_b.operand.rows && spans_b {
            return 1;
        }
        mma_a.cluster_count.div_ceil(((mma_a.cluster_count as f32 / square_extent).round() as u32).max(1))
    }
}

/// The split-K slice length. An associative reduction has one slice, or enough to give each block one.
fn get_segment_length(
    problem: &Problem,
    schedule: &Schedule,
    block_k: usize,
    [mma_a, mma_b]: &[MmaOperand; 2],
) -> usize {
    let descriptor = &problem.descriptor;
    if !problem.splits_freely() {
        return descriptor.segment;
    }
    let cluster_slots = count_resident_clusters(&problem.device, schedule.get_cluster_size()) as usize
        * if schedule.kernel.uses_wgmma() { 1 } else { schedule.blocks_per_sm as usize };
    let slice_count = match schedule.segments {
        Segments::AcrossBlocks => {
            cluster_slots / mma_a.cluster_count.max(1) as usize / mma_b.cluster_count.max(1) as usize / descriptor.batch
        }
        _ => 1,
    };
    descriptor.k.div_ceil(slice_count.max(1)).max(1).next_multiple_of(block_k)
}

/// The work items of one segment: of one group, or of the whole batch.
fn count_tiles(problem: &Problem, [mma_a, mma_b]: &[MmaOperand; 2]) -> u64 {
    let batch = if problem.is_grouped() { 1 } else { problem.descriptor.batch as u64 };
    u64::from(mma_a.cluster_count) * u64::from(mma_b.cluster_count) * batch
}

/// The expected and maximum work item counts, and the N extent of a typical tile.
#[inline]
fn count_items(
    problem: &Problem,
    kernel: Kernel,
    [mma_a, mma_b]: &[MmaOperand; 2],
    partial_count: u32,
) -> (u64, u64, u32) {
    let (descriptor, along_m, traits) = (&problem.descriptor, u64::from(mma_a.cluster_count), kernel.get_traits());
    let (batch, tokens) = (descriptor.batch as u64, descriptor.m as u64);
    let get_typical_block_n = |typical: u32| match kernel.has_variable_block_n() && mma_b.operand.k_major {
        true => typical.next_multiple_of(traits.block_n_step).min(traits.block_n),
        false => traits.block_n,
    };
    if descriptor.ragged == Some(Ragged::M) {
        let [_, tiles] = problem.estimate_group_tiles(traits.block_n);
        let max_items = along_m * (tokens / u64::from(traits.block_n) + batch.min(tokens));
        return (
            ((along_m as f32 * tiles) as u64).min(max_items),
            max_items,
            get_typical_block_n((tokens as f32 / tiles).ceil() as u32),
        );
    }
    let items_per_matrix = (along_m * u64::from(mma_b.cluster_count)).saturating_mul(partial_count.into());
    // A warp's lanes count groups past the last, hence the extra 32.
    let padded_batch = if descriptor.ragged.is_some() { batch + 32 } else { batch };
    (
        items_per_matrix.saturating_mul(batch),
        items_per_matrix.saturating_mul(padded_batch),
        get_typical_block_n(mma_b.operand.rows as u32),
    )
}

/// The maximum resident clusters of `cluster_size` blocks, at one block per SM.
pub(crate) fn count_resident_clusters(device: &DeviceInfo, cluster_size: u32) -> u32 {
    let sm_count = match cluster_size {
        1 => u32::MAX,
        2 => device.sms_in_pairs,
        _ => device.sms_in_quartets,
    };
    device.sm_count.min(sm_count) / cluster_size
}

fn sum_workspace_bytes(mma_operands: &[MmaOperand; 2], segment_bytes: usize) -> usize {
    mma_operands.iter().map(|mma_operand| mma_operand.repack_bytes + mma_operand.popcount_bytes).sum::<usize>()
        + segment_bytes
}
