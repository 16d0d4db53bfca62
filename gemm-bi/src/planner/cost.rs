//! The cost model: a GEMM's time is a smooth maximum over the times of its hardware resources.

use gemm_bi_sys as sys;

use super::config::{LaunchConfig, count_resident_clusters};
use super::cost_constants::CostModel;
use super::kernel::Kernel;
use super::problem::Problem;
use super::rounds::Rounds;
use super::schedule::{CLUSTER_SHAPES, Segments};
use super::stage::{SWIZZLE_ATOM_BYTES, stops_at_edge};
use super::variant::KernelVariant;
use super::warp_split_k::WarpPartition;
use crate::problem::descriptor::Ragged;
use crate::problem::element::ElementType;
use crate::problem::math::MathMode;

/// The 4-norm of `times`.
#[inline]
pub(crate) fn smooth_max<const N: usize>(times: [f32; N]) -> f32 {
    times.iter().map(|time| (time * time) * (time * time)).sum::<f32>().sqrt().sqrt()
}

/// Bytes of K in a stage, after any upcast in registers.
#[inline]
pub(crate) fn get_upcast_stage_bytes(problem: &Problem, variant: &KernelVariant) -> f32 {
    let (kernel, staged, unpacks_subbytes) = (variant.kernel, variant.inputs[0].stage_type, problem.device.major >= 9);
    let upcast_factor = match kernel.get_traits().arithmetic {
        sys::GBI_FMA_32 | sys::GBI_SEMIRING_F32 => 4 / staged.size(),
        sys::GBI_WIDENED_FP8 => 2,
        sys::GBI_INTEGER if unpacks_subbytes && staged.bits() == 4 => 2,
        sys::GBI_INTEGER if unpacks_subbytes && !kernel.uses_wgmma() && problem.descriptor.math == MathMode::Xor => 2,
        _ => 1,
    };
    (kernel.get_traits().block_k_bytes as usize * upcast_factor) as f32
}

/// The size by which an output element's store is charged. One of 8 bits or fewer takes a slower store path.
pub(crate) fn get_store_bytes(element: ElementType) -> f32 {
    if element.is_quantised() { 8.0 } else { element.size() as f32 }
}

/// The contiguous bytes that a stage reads of the weights.
fn get_contiguous_weight_bytes(problem: &Problem, config: &LaunchConfig) -> f32 {
    let weights = &config.mma_operands[config.get_weights_index()];
    let mn_bytes = weights.tile_rows * problem.descriptor.b_input.size() as u32;
    (if weights.operand.k_major { config.schedule.kernel.get_traits().block_k_bytes } else { mn_bytes }) as f32
}

/// The DRAM traffic of every schedule of `variant`, apart from its auxiliary kernels.
pub(crate) fn count_dram_bytes(problem: &Problem, variant: &KernelVariant) -> f32 {
    let mut staged = problem.descriptor;
    // Boolean operands are loaded as bits.
    if variant.inputs[variant.get_operand_index(1)].stage_type == ElementType::B1 {
        (staged.input, staged.b_input) = (ElementType::B1, ElementType::B1);
    }
    staged.weights = staged.weights.filter(|_| variant.kernel.reads_packed_weights());
    staged.bytes() as f32
}

/// A schedule's estimated time and its components.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub nanoseconds: f32,
    /// The times of the hardware resources, which overlap.
    pub resource_times: [f32; 7],
    /// The work items of the busiest SM.
    pub rounds: f32,
    pub idle_fraction: f32,
}

/// The memory traffic of one stage of one block.
#[derive(Default)]
struct Loads {
    received_bytes: f32,
    l2_bytes: f32,
    /// The time that an edge tile spends on TMA zero-fill, and the fraction of tiles that are edge tiles.
    zero_fill_time: f32,
    edge_fraction: f32,
}

/// The properties of one tile's epilogue that determine its time.
pub(crate) struct TileEpilogue {
    /// The tile's outputs.
    pub area: f32,
    /// From [`get_store_bytes`].
    pub element_bytes: f32,
    /// A factor on the store time.
    pub slowdown: f32,
    pub has_activation: bool,
    pub uses_tma_store: bool,
    pub resident_blocks: f32,
}

impl CostModel {
    pub(crate) fn estimate(&self, problem: &Problem, config: &LaunchConfig) -> Estimate {
        self.estimate_with(problem, config, count_dram_bytes(problem, &config.variant))
    }

    /// `dram_bytes` is from [`count_dram_bytes`].
    pub(crate) fn estimate_with(&self, problem: &Problem, config: &LaunchConfig, dram_bytes: f32) -> Estimate {
        if let Some(rounds) = config.rounds.filter(|rounds| rounds.count > 1 || problem.is_grouped()) {
            return self.estimate_rounds(problem, config, &rounds);
        }
        if let Some(warp_partition) = config.warp_partition {
            return self.estimate_warp_split_k(problem, config, warp_partition);
        }
        let (schedule, sm_count) = (&config.schedule, problem.device.sm_count as f32);
        let (traits, costs) = (schedule.kernel.get_traits(), self.get_kernel_costs(schedule.kernel));
        let cluster_size = schedule.get_cluster_size();
        let cluster_slots = count_resident_clusters(&problem.device, cluster_size) as f32;
        let (rounds, resident_blocks) =
            ((config.item_count as f32 / cluster_slots).ceil(), (config.wave_size as f32 / cluster_slots).ceil());
        let worst_rounds = (rounds / resident_blocks).ceil() * resident_blocks;
        let rounds = if config.block_count < config.item_count * cluster_size {
            rounds + self.imbalance * (worst_rounds - rounds)
        } else {
            rounds
        };
        let iteration_count = config.iteration_count as f32;

        let loads = self.estimate_loads(problem, config);
        let stage_time = self.estimate_stage(problem, config, loads.received_bytes, resident_blocks);
        let load_time = costs.receive * loads.received_bytes;
        let edge_stage_time =
            smooth_max([stage_time, load_time + loads.zero_fill_time]) - smooth_max([stage_time, load_time]);
        let edge_time = edge_stage_time * iteration_count * (1.0 + (rounds - 1.0) * loads.edge_fraction.min(1.0));

        let mainloop = iteration_count * stage_time + costs.tile + self.estimate_segment_folds(problem, config);
        let (epilogue_time, exposed_store) = self.estimate_epilogue(problem, config, resident_blocks);
        // Each ping-pong consumer still runs its mainloops and epilogues serially.
        let item_time = if traits.is_ping_pong {
            f32::max(mainloop + exposed_store, (mainloop + epilogue_time) / 2.0)
        } else {
            mainloop + exposed_store
        };
        let sm_time = edge_time + mainloop + (rounds - 1.0) * item_time;

        let stage_loads = (config.item_count * cluster_size) as f32 * iteration_count;
        let idle_fraction = 1.0 - config.item_count as f32 / (cluster_slots * rounds);
        let dram_time = self.estimate_dram(problem, config, dram_bytes, rounds / resident_blocks, idle_fraction);
        let energy = stage_loads * (self.energy[0] * loads.received_bytes + self.energy[1] * loads.l2_bytes) / sm_count;

        let pdl_blocking = match schedule.blocks_per_sm as f32 > resident_blocks {
            true => 0.0,
            false => (2.0 * config.block_count as f32 / sm_count - 1.0).clamp(0.0, 1.0),
        };
        let fixed_time = costs.launch
            + pdl_blocking * self.blocked_pdl_launch
            + self.get_cluster_launch_time(cluster_size)
            + load_time
            + epilogue_time
            + self.estimate_auxiliary_kernels(problem, config);
        let l2_time = self.l2_read * stage_loads * loads.l2_bytes;
        // Milliseconds keep the fourth powers within f32.
        let nanoseconds = fixed_time + energy + 1e6 * smooth_max([sm_time * 1e-6, l2_time * 1e-6, dram_time * 1e-6]);
        Estimate {
            nanoseconds,
            resource_times: [
                sm_time,
                l2_time,
                dram_time,
                energy,
                epilogue_time,
                edge_time,
                load_time * iteration_count * rounds,
            ],
            rounds,
            idle_fraction,
        }
    }

    /// All rounds but the last are identical, and the operands are repacked once.
    #[inline(never)]
    fn estimate_rounds(&self, problem: &Problem, config: &LaunchConfig, rounds: &Rounds) -> Estimate {
        let [first, last] = [0, rounds.count - 1].map(|index| {
            let (problem, config) = config.get_round(problem, rounds, index);
            self.estimate(&problem, &config)
        });
        let sum = |first: f32, last: f32| first * (rounds.count - 1) as f32 + last;
        let table_time = if problem.is_grouped() { self.auxiliary_launch * rounds.count as f32 } else { 0.0 };
        let repack_time = self.estimate_auxiliary_kernels(problem, &LaunchConfig { segment_bytes: 0, ..*config });
        Estimate {
            nanoseconds: sum(first.nanoseconds, last.nanoseconds) + table_time + repack_time,
            resource_times: std::array::from_fn(|index| sum(first.resource_times[index], last.resource_times[index])),
            rounds: sum(first.rounds, last.rounds),
            ..first
        }
    }

    /// Warp split-K blocks run in waves, and each wave waits for its fraction of the DRAM time.
    fn estimate_warp_split_k(
        &self,
        problem: &Problem,
        config: &LaunchConfig,
        warp_partition: WarpPartition,
    ) -> Estimate {
        let (schedule, costs, sm_count) = (&config.schedule, &self.warp_split_k, problem.device.sm_count as f32);
        let (traits, item_count, iteration_count) =
            (schedule.kernel.get_traits(), config.item_count as f32, config.iteration_count as f32);
        let (cols, k_tile_count) = (traits.block_n as f32, iteration_count * warp_partition.k_parts as f32);
        let warp_tile_count = warp_partition.warp_tile_count as f32 + costs.mma_b_split * cols;
        let warp_latency = config.iteration_count.div_ceil(warp_partition.warp_count) as f32
            * warp_tile_count
            * costs.warp_tile_latency;
        let busy_time = iteration_count * warp_tile_count * (costs.warp_tile[0] + costs.warp_tile[1] * cols);
        let received_bytes = k_tile_count * self.estimate_loads(problem, config).received_bytes;
        let burst_penalty = if config.mma_operands[config.get_weights_index()].operand.k_major {
            0.0
        } else {
            costs.burst / get_contiguous_weight_bytes(problem, config)
        };
        let dram_time = problem.descriptor.bytes() as f32 * costs.memory * (1.0 + burst_penalty);
        let idle_time = if schedule.blocks_per_sm == 1 { costs.idle_memory } else { 0.0 };
        let estimate_wave = |block_count: u32| {
            let block_count = block_count as f32;
            let max_blocks_per_sm = (block_count / sm_count).ceil();
            let times = [
                warp_latency,
                max_blocks_per_sm * busy_time,
                block_count * received_bytes * costs.l2_read,
                dram_time * block_count / item_count + idle_time,
            ];
            costs.wave + costs.k_tile_reduce * k_tile_count + 1e6 * smooth_max(times.map(|time| time * 1e-6))
        };
        let (full_waves, last_wave_blocks) =
            (config.item_count / config.wave_size, config.item_count % config.wave_size);
        let waves = full_waves as f32 * estimate_wave(config.wave_size)
            + if last_wave_blocks > 0 { estimate_wave(last_wave_blocks) } else { 0.0 };
        let fixed_time = costs.launch + self.estimate_auxiliary_kernels(problem, config);
        Estimate {
            nanoseconds: fixed_time + waves,
            resource_times: [0.0; 7],
            rounds: (item_count / sm_count).ceil(),
            idle_fraction: 0.0,
        }
    }

    fn estimate_loads(&self, problem: &Problem, config: &LaunchConfig) -> Loads {
        let schedule = &config.schedule;
        let block_k_bytes = schedule.kernel.get_traits().block_k_bytes as f32;
        let uses_wgmma = schedule.kernel.uses_wgmma();
        let mut loads = Loads::default();
        for (index, mma_operand) in config.mma_operands.iter().enumerate() {
            let (rows, tile_rows, multicast_count) =
                (mma_operand.operand.rows as f32, mma_operand.tile_rows as f32, mma_operand.multicast_count as f32);
            let shares_weights =
                index == config.get_weights_index() && config.mma_operands[1 - index].cluster_count > 1;
            let sharing_factor = if shares_weights { 1.0 + self.shared_weights } else { 1.0 };
            if config.variant.holds_chunks(index) {
                loads.received_bytes += mma_operand.stage_bytes as f32;
                loads.l2_bytes += sharing_factor * mma_operand.stage_bytes as f32;
                continue;
            }
            let used_fraction = if index == 1 { config.typical_block_n as f32 / tile_rows } else { 1.0 };
            let block_k_bytes = if schedule.kernel.is_swizzled(index) {
                (schedule.kernel.get_traits().operands[index].swizzle_atom_count * SWIZZLE_ATOM_BYTES) as f32
            } else {
                block_k_bytes
            };
            let in_bounds_bytes = rows.min(used_fraction * tile_rows) * block_k_bytes;
            let skips_edge_rows =
                mma_operand.stage_bytes > 0 && stops_at_edge(problem, &config.variant, (index, mma_operand));
            let staged = if mma_operand.stage_bytes > 0 && !skips_edge_rows {
                used_fraction * mma_operand.stage_bytes as f32
            } else {
                in_bounds_bytes
            };
            let unaligned = self.unaligned[match schedule.kernel.get_traits().unaligned_load {
                sys::GBI_LOAD_BATCHED_SCALARS => 2,
                sys::GBI_LOAD_REALIGNED_VECTORS if mma_operand.operand.k_major => 1,
                _ => 0,
            }];
            loads.received_bytes += if mma_operand.operand.is_aligned { staged } else { staged * (1.0 + unaligned) };

            let l2_fraction = (1.0 + self.multicast * (multicast_count - 1.0)) / multicast_count * sharing_factor;
            loads.l2_bytes += l2_fraction * if mma_operand.operand.k_major { in_bounds_bytes } else { staged };

            if skips_edge_rows || index == 1 && (used_fraction < 1.0 || problem.descriptor.ragged == Some(Ragged::M)) {
                continue;
            }
            let covered = mma_operand.cluster_count * schedule.cluster[index] * mma_operand.tile_rows;
            let out_of_bounds_rows = ((covered - mma_operand.operand.rows as u32) as f32).min(tile_rows);
            let skips_zero_fill =
                !uses_wgmma && mma_operand.operand.k_major && mma_operand.multicast_count == 1 && rows < tile_rows;
            if mma_operand.stage_bytes > 0 && out_of_bounds_rows > 0.0 && !skips_zero_fill {
                // Multicasting blocks divide a tile by swizzle atoms if possible, else by rows.
                let local_rows = if uses_wgmma && block_k_bytes >= SWIZZLE_ATOM_BYTES as f32 * multicast_count {
                    out_of_bounds_rows / multicast_count
                } else {
                    out_of_bounds_rows.min(tile_rows / multicast_count)
                };
                loads.zero_fill_time +=
                    self.zero_fill[usize::from(mma_operand.operand.k_major)] * local_rows * block_k_bytes;
                loads.edge_fraction += 1.0 / mma_operand.cluster_count as f32;
            }
        }
        loads
    }

    /// A stage's times for multiplying, for reading shared memory, and for its dependent accumulations.
    #[inline]
    pub(crate) fn estimate_compute_times(&self, problem: &Problem, variant: &KernelVariant, block_n: u32) -> [f32; 3] {
        let (traits, costs) = (variant.kernel.get_traits(), self.get_kernel_costs(variant.kernel));
        let stage_k_bytes = get_upcast_stage_bytes(problem, variant);
        let (area, warps) = ((traits.block_m * block_n) as f32, traits.math_warp_count as f32);
        let read_rows =
            if variant.kernel.reads_packed_weights() { traits.block_m as f32 } else { (area * warps).sqrt() };
        [
            costs.multiply * area * stage_k_bytes,
            costs.shared_read * read_rows * stage_k_bytes,
            costs.accumulate_latency * stage_k_bytes,
        ]
    }

    #[inline]
    pub(crate) fn get_occupancy_factor(&self, variant: &KernelVariant, resident_blocks: f32) -> f32 {
        let is_low = variant.kernel.get_traits().math_warp_count as f32 * resident_blocks <= 4.0;
        if is_low { 1.0 + self.get_kernel_costs(variant.kernel).low_occupancy_penalty } else { 1.0 }
    }

    pub(crate) fn get_cluster_launch_time(&self, cluster_size: u32) -> f32 {
        if cluster_size > 1 { self.cluster_launch[cluster_size as usize / 4] } else { 0.0 }
    }

    /// One SM's time for one stage.
    fn estimate_stage(
        &self,
        problem: &Problem,
        config: &LaunchConfig,
        received_bytes: f32,
        resident_blocks: f32,
    ) -> f32 {
        let schedule = &config.schedule;
        let costs = self.get_kernel_costs(schedule.kernel);
        let [multiply_time, read_time, latency] =
            self.estimate_compute_times(problem, &config.variant, config.typical_block_n);
        let busy_time = smooth_max([multiply_time, read_time, latency, costs.receive * received_bytes])
            * self.get_occupancy_factor(&config.variant, resident_blocks)
            + costs.stage / resident_blocks;
        // A hopper kernel that dequantizes also holds part of the next stage.
        let held_stages =
            if schedule.kernel.reads_packed_weights() && schedule.kernel.uses_wgmma() { 1.5 } else { 1.0 };
        let latency_bound = costs.latency / (resident_blocks * (config.stage_count as f32 - held_stages));
        let stage_time = smooth_max([busy_time, latency_bound]);
        match CLUSTER_SHAPES.iter().position(|&shape| shape == schedule.cluster) {
            Some(shape) if schedule.kernel.uses_wgmma() => {
                stage_time * self.cluster_factors[usize::from(schedule.swapped)][shape]
            }
            _ => stage_time,
        }
    }

    fn estimate_segment_folds(&self, problem: &Problem, config: &LaunchConfig) -> f32 {
        let (schedule, traits) = (&config.schedule, config.schedule.kernel.get_traits());
        if problem.descriptor.k <= config.segment {
            return 0.0;
        }
        let extra_segments = problem.get_typical_k().div_ceil(config.segment) as f32 - config.partial_count as f32;
        let time_per_byte = self.running_accumulator[usize::from(traits.is_ping_pong)]
            [usize::from(schedule.segments == Segments::InBlockViaWorkspace)];
        (self.segment + time_per_byte * traits.running_accumulator_bytes as f32) * extra_segments
    }

    /// One tile's epilogue, and the part of it that another tile's mainloop does not hide.
    fn estimate_epilogue(&self, problem: &Problem, config: &LaunchConfig, resident_blocks: f32) -> (f32, f32) {
        let (descriptor, schedule) = (&problem.descriptor, &config.schedule);
        let (kernel, area) = (schedule.kernel, (schedule.tile_rows * config.typical_block_n) as f32);
        let is_split_k = schedule.segments == Segments::AcrossBlocks;
        let element = if is_split_k { descriptor.input.accumulator() } else { descriptor.output };
        let transposed = schedule.is_d_m_major(descriptor.d_order);
        let mut slowdown = if transposed { 1.0 + self.transposed_store } else { 1.0 };
        if kernel.uses_wgmma() && !is_split_k && !problem.has_aligned_output() {
            slowdown += self.unaligned_store[usize::from(transposed)];
        }
        let epilogue = TileEpilogue {
            area,
            element_bytes: get_store_bytes(element),
            slowdown,
            has_activation: !is_split_k && descriptor.activation.is_costly(),
            uses_tma_store: config.may_store_by_tma(problem),
            resident_blocks,
        };
        self.estimate_tile_epilogue(kernel, &epilogue)
    }

    /// The results of [`estimate_epilogue`](Self::estimate_epilogue).
    #[inline]
    pub(crate) fn estimate_tile_epilogue(&self, kernel: Kernel, epilogue: &TileEpilogue) -> (f32, f32) {
        let TileEpilogue { area, element_bytes, slowdown, has_activation, uses_tma_store, resident_blocks } = *epilogue;
        let traits = kernel.get_traits();
        let store_time = self.get_kernel_costs(kernel).store * area * element_bytes * slowdown;
        let activation_time =
            if has_activation { self.activation[usize::from(traits.is_ping_pong)] * area } else { 0.0 };
        if traits.is_ping_pong {
            let store_time = store_time * self.ping_pong_store[usize::from(uses_tma_store)];
            return (
                store_time + activation_time,
                self.contention[0] * store_time + self.contention[1] * activation_time,
            );
        }
        let exposed_store = match (kernel.uses_wgmma(), traits.math_warp_count > 4) {
            _ if uses_tma_store && traits.tma_store == sys::GBI_TMA_STORE_EVERY_TILE => self.tma_store[0],
            (false, _) => 1.0 / resident_blocks,
            (true, false) => self.exposed_store[0],
            (true, true) => {
                let deferred_fraction = (traits.deferred_store_bytes as f32 / (area * element_bytes)).min(1.0);
                deferred_fraction * self.exposed_store[1] + (1.0 - deferred_fraction) * self.exposed_store[2]
            }
        };
        (
            store_time * if uses_tma_store { self.tma_store[1] } else { 1.0 } + activation_time,
            exposed_store * store_time + activation_time / resident_blocks,
        )
    }

    fn estimate_dram(
        &self,
        problem: &Problem,
        config: &LaunchConfig,
        bytes: f32,
        waves: f32,
        idle_fraction: f32,
    ) -> f32 {
        let schedule = &config.schedule;
        let refills = 1.0 - (config.stage_count as f32 / (config.iteration_count as f32 * waves)).min(1.0);
        let shared_sm =
            if schedule.blocks_per_sm > 1 { self.get_kernel_costs(schedule.kernel).shared_sm * refills } else { 0.0 };
        let tail_wave = if waves > 1.0 { self.tail_wave * idle_fraction } else { 0.0 };
        let busy_sms = config.block_count.min(problem.device.sm_count);
        let rate = smooth_max([self.memory, self.memory_per_sm / busy_sms as f32]);
        bytes * rate * (1.0 + self.burst / get_contiguous_weight_bytes(problem, config) + shared_sm + tail_wave)
    }

    /// The time of the repack, popcount and split-K reduce kernels.
    fn estimate_auxiliary_kernels(&self, problem: &Problem, config: &LaunchConfig) -> f32 {
        if config.get_workspace_bytes() == 0 {
            return 0.0;
        }
        let [mma_a, mma_b] = &config.mma_operands;
        let partial_bytes = if config.schedule.segments == Segments::AcrossBlocks { config.segment_bytes } else { 0 };
        // A 4-byte popcount reads K bits; its write is negligible.
        let popcount_bytes = (mma_a.popcount_bytes + mma_b.popcount_bytes) as f32 * problem.descriptor.k as f32 / 64.0;
        let kernels =
            [((mma_a.repack_bytes + mma_b.repack_bytes) as f32, 0), (popcount_bytes, 0), (partial_bytes as f32, 1)];
        kernels
            .iter()
            .filter(|(bytes, _)| *bytes > 0.0)
            .map(|&(bytes, index)| self.auxiliary_launch + self.auxiliary_byte[index] * bytes)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::candidates::list_variants;
    use crate::planner::fitted::FITTED;
    use crate::planner::preference::Preference;
    use crate::planner::test_support::*;

    #[test]
    fn no_estimate_beats_the_hardware() {
        // An H100 has under 1,100 TFLOP/s in bf16, and under 4.2 TB/s of memory bandwidth.
        for (m, n, k) in [(1, 16_384, 16_384), (256, 4096, 4096), (8192, 8192, 8192)] {
            let problem = build_problem(GemmDescriptor::new(m, n, k, Bf16));
            let min_nanoseconds = (problem.descriptor.flops() / 1.1e6).max(problem.descriptor.bytes() / 4.2e3) as f32;
            for variant in list_variants(&problem, &Preference::default()) {
                variant.visit_candidates(&problem, &CLUSTER_SHAPES, |config| {
                    assert!(FITTED.estimate(&problem, config).nanoseconds >= min_nanoseconds, "{}", config.schedule);
                });
            }
        }
    }
}
