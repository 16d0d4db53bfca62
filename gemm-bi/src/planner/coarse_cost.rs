//! Approximations of the cost model that need no launch configuration. They select the variants and cluster shapes
//! that get a full estimate.

use gemm_bi_sys as sys;
use wide::f32x8;

use super::config::count_resident_clusters;
use super::cost::{TileEpilogue, get_store_bytes, get_upcast_stage_bytes, smooth_max};
use super::cost_constants::CostModel;
use super::problem::Problem;
use super::schedule::CLUSTER_SHAPES;
use super::stage::WGMMA_M;
use super::variant::KernelVariant;
use crate::problem::element::ElementType;
use crate::problem::layout::Order;

/// One lane for each of [`CLUSTER_SHAPES`]. The remaining lanes repeat the first.
fn map_shapes(compute: impl Fn(usize, [u32; 2]) -> f32) -> f32x8 {
    let indices = std::array::from_fn(|lane| if lane < CLUSTER_SHAPES.len() { lane } else { 0 });
    indices.map(|index| compute(index, CLUSTER_SHAPES[index])).into()
}

/// For values from 0 to 2²³. Baseline x86-64 has no instruction for it.
#[inline]
fn round_up(value: f32x8) -> f32x8 {
    const MIN_INTEGRAL: f32 = (1 << 23) as f32;
    let nearest = value + MIN_INTEGRAL - MIN_INTEGRAL;
    nearest + (nearest.simd_lt(value) & f32x8::ONE)
}

/// [`smooth_max`] in each lane.
#[inline]
fn smooth_max_lanes(left: f32x8, right: f32x8) -> f32x8 {
    let (left_square, right_square) = (left * left, right * right);
    (left_square * left_square + right_square * right_square).sqrt().sqrt()
}

/// The terms that all variants of one problem share.
pub(crate) struct CoarseEstimator<'a> {
    model: &'a CostModel,
    problem: &'a Problem,
    may_split_k: bool,
    /// A lower bound, in milliseconds, which keep the fourth powers within f32.
    dram_time: f32,
    batch: f32,
    sm_count: f32,
    shared_bytes: f32,
    output_bytes: f32,
    /// Of A and B.
    is_k_major: [bool; 2],
    /// Along M and N.
    cluster_extents: [f32x8; 2],
    cluster_slots: f32x8,
    cluster_launch_times: f32x8,
    /// By swap-AB.
    cluster_factors: [f32x8; 2],
}

impl<'a> CoarseEstimator<'a> {
    pub fn new(model: &'a CostModel, problem: &'a Problem) -> Self {
        let (descriptor, device) = (&problem.descriptor, &problem.device);
        // Boolean operands are loaded as bits.
        let bytes = descriptor.bytes() as f32 / if descriptor.input == ElementType::Bool { 8.0 } else { 1.0 };
        Self {
            model,
            problem,
            may_split_k: problem.splits_freely() || descriptor.k > descriptor.segment,
            dram_time: bytes * model.memory * 1e-6,
            batch: descriptor.batch as f32,
            sm_count: device.sm_count as f32,
            shared_bytes: device.get_shared_budget(1) as f32,
            output_bytes: get_store_bytes(descriptor.output),
            is_k_major: [0, 1].map(|index| problem.get_operand(index).k_major),
            cluster_extents: [0, 1].map(|axis| map_shapes(|_, shape| shape[axis] as f32)),
            cluster_slots: map_shapes(|_, [m, n]| count_resident_clusters(device, m * n).max(1) as f32),
            cluster_launch_times: map_shapes(|_, [m, n]| model.get_cluster_launch_time(m * n)),
            cluster_factors: model.cluster_factors.map(|factors| map_shapes(|index, _| factors[index])),
        }
    }

    /// About the least time that any schedule of `variant` can have.
    #[inline]
    pub fn estimate_lower_bound(&self, variant: &KernelVariant) -> f32 {
        let (traits, costs) = (variant.kernel.get_traits(), self.model.get_kernel_costs(variant.kernel));
        if traits.is_warp_split_k || self.problem.is_grouped() {
            return 0.0;
        }
        let [rows, cols] = variant.get_extents(&self.problem.descriptor);
        let tile_count = self.batch * rows.div_ceil(traits.block_m) as f32 * cols.div_ceil(traits.block_n) as f32;
        let iteration_count = self.problem.descriptor.k as u32 as f32 / variant.inputs[0].block_k as f32;
        // Split-K can distribute a tile over several SMs.
        let min_rounds = if self.may_split_k { 0.0 } else { 1.0 };
        let rounds = (tile_count / self.sm_count).max(min_rounds);
        let stage_time = f32::max(costs.multiply * (traits.block_m * traits.block_n) as f32, costs.accumulate_latency)
            * get_upcast_stage_bytes(self.problem, variant);
        if traits.uses_wgmma {
            return costs.launch + stage_time * iteration_count * rounds;
        }
        let overhead_count = (rounds / traits.blocks_per_sm as f32).max(min_rounds);
        let sm_time = (stage_time * rounds + costs.stage * overhead_count) * iteration_count;
        costs.launch + 1e6 * smooth_max([sm_time * 1e-6, self.dram_time])
    }

    /// Whether [`estimate_shapes`](Self::estimate_shapes) applies. Such variants are most of a 16-bit GEMM's, and all
    /// need the same repacks.
    #[inline]
    pub fn can_estimate_shapes(&self, variant: &KernelVariant) -> bool {
        variant.kernel.is_swizzled(0) && !self.may_split_k && !self.problem.is_grouped()
    }

    /// The main terms of [`CostModel::estimate`], without repacks, for the variant's best schedule with each cluster
    /// shape. `None` if every shape takes more than `max_time`, which saves most of the work.
    #[inline]
    pub fn estimate_shapes(&self, variant: &KernelVariant, max_time: f32) -> Option<f32x8> {
        let Self { model, problem, batch, cluster_extents: [cluster_m, cluster_n], cluster_slots, .. } = *self;
        let (KernelVariant { kernel, swap_ab, inputs }, descriptor) = (*variant, &problem.descriptor);
        let (traits, costs) = (kernel.get_traits(), model.get_kernel_costs(kernel));
        let [rows, cols] = variant.get_extents(descriptor).map(|extent| extent as f32);
        let [max_block_m, block_n, block_k_bytes] = kernel.tile().map(|extent| extent as f32);
        let is_k_major = |index: usize| {
            self.is_k_major[variant.get_operand_index(index)]
                || inputs[index].major_orders == sys::GBI_K_MAJOR_BY_REPACK
        };

        let along_m = round_up(rows / (max_block_m * cluster_m));
        let along_n = round_up(cols / (block_n * cluster_n));
        let rounds = round_up(along_m * along_n * batch / cluster_slots);
        let iteration_count = (descriptor.k as u32).div_ceil(inputs[0].block_k) as f32;
        let resident_blocks = if batch > 1.0 { traits.blocks_per_sm as f32 } else { 1.0 };
        let occupancy_factor = model.get_occupancy_factor(variant, resident_blocks);
        let compute_time = smooth_max(model.estimate_compute_times(problem, variant, traits.block_n));
        let stage_factor = iteration_count * self.cluster_factors[usize::from(swap_ab)];
        let energy_factor = iteration_count * block_k_bytes * model.energy[1] / self.sm_count;
        let min_energy = energy_factor * batch * (along_n * rows + along_m * cols);
        let min_sm_time = rounds * (stage_factor * (compute_time * occupancy_factor + costs.stage) + costs.tile);
        if (costs.launch + min_energy + min_sm_time).simd_gt(f32x8::splat(max_time)).all() {
            return None;
        }

        // A smaller block_m fills the last wave.
        let max_along_m = round_up((rounds * cluster_slots + 1.0) / (along_n * batch)) - 1.0;
        let min_block_m = max_block_m - if is_k_major(0) { (WGMMA_M - 8) as f32 } else { 0.0 };
        let block_m = (8.0 * round_up(rows / (8.0 * max_along_m * cluster_m))).fast_max(min_block_m.into());
        let along_m = if swap_ab { round_up(rows / (block_m * cluster_m)) } else { along_m };
        let cluster_count = along_m * along_n * batch;

        let loaded_cols =
            if is_k_major(1) { block_n.min(cols) } else { traits.block_n.next_multiple_of(WGMMA_M) as f32 };
        let (a_bytes, b_bytes) = (block_m * block_k_bytes, loaded_cols * block_k_bytes);
        let load_time = costs.receive * (a_bytes + b_bytes);
        let busy_time = smooth_max_lanes(compute_time.into(), load_time) * occupancy_factor + costs.stage;
        let stage_count = self.shared_bytes / (a_bytes + block_n * block_k_bytes);
        let stage_time = smooth_max_lanes(busy_time, costs.latency / (stage_count - 1.5));

        let is_transposed = swap_ab != (descriptor.d_order == Order::ColMajor);
        let (epilogue_time, exposed_time) = model.estimate_tile_epilogue(
            kernel,
            &TileEpilogue {
                area: max_block_m * block_n,
                element_bytes: self.output_bytes,
                slowdown: if is_transposed { 1.0 + model.transposed_store } else { 1.0 },
                has_activation: descriptor.activation.is_costly(),
                uses_tma_store: traits.tma_store != sys::GBI_TMA_STORE_NONE && !is_transposed,
                resident_blocks,
            },
        );
        let sm_time =
            rounds * (stage_factor * stage_time + costs.tile) + (rounds - 1.0) * block_m * (exposed_time / max_block_m);

        let (a_cluster_bytes, b_cluster_bytes) = (a_bytes * cluster_m, b_bytes * cluster_n);
        let (weight_bytes, weight_rows, token_cluster_count) =
            if swap_ab { (a_cluster_bytes, max_block_m, along_n) } else { (b_cluster_bytes, block_n, along_m) };
        let shared_weight_bytes = token_cluster_count.simd_gt(f32x8::ONE) & (model.shared_weights * weight_bytes);
        let stage_l2_bytes = cluster_count * (a_cluster_bytes + b_cluster_bytes + shared_weight_bytes);
        let contiguous_bytes = if is_k_major(usize::from(!swap_ab)) {
            block_k_bytes
        } else {
            weight_rows * descriptor.b_input.size() as f32
        };
        let idle_fraction = rounds.simd_gt(f32x8::ONE) & (1.0 - cluster_count / (rounds * cluster_slots));
        let dram_time = self.dram_time * (1.0 + model.burst / contiguous_bytes + model.tail_wave * idle_fraction);

        let fixed_time = costs.launch + self.cluster_launch_times + load_time + block_m * (epilogue_time / max_block_m);
        let energy = stage_l2_bytes * (energy_factor / block_k_bytes);
        Some(fixed_time + energy + 1e6 * smooth_max_lanes(sm_time * 1e-6, dram_time))
    }
}
