//! Enumerates the candidate schedules of a problem.

use gemm_bi_sys as sys;

use super::config::{LaunchConfig, MAX_ITEMS, count_resident_clusters};
use super::kernel::{Family, Kernel, get_arithmetic};
use super::preference::Preference;
use super::problem::Problem;
use super::schedule::{CLUSTER_SHAPES, Schedule, Segments};
use super::stage::{WGMMA_M, get_row_multiple};
use super::tiling::{plan_untiled_operands, tile_operands};
use super::variant::KernelVariant;
use super::warp_split_k::list_warp_split_k_block_m;
use crate::problem::descriptor::Ragged;

/// The kernel variants that can run the problem.
pub(crate) fn list_variants(problem: &Problem, preference: &Preference) -> Vec<KernelVariant> {
    let (arithmetic, scheduler_kind) =
        (get_arithmetic(&problem.device, &problem.descriptor), problem.get_scheduler_kind());
    // The hopper family reads the same aligned operands as the software-pipelined kernels, and is faster.
    let prefers_hopper = problem.device.sm90_kernels && preference.family.is_none() && preference.kernel.is_none();
    let mut variants = Vec::with_capacity(Kernel::all().count());
    for kernel in Kernel::list(problem.fusion).filter(|&kernel| {
        kernel.computes(arithmetic, &problem.device)
            && kernel.get_traits().scheduler_kind == scheduler_kind
            && preference.allows(kernel)
            && !(prefers_hopper && kernel.get_traits().is_software_pipelined)
    }) {
        for swap_ab in [false, true] {
            if let Some(variant) = KernelVariant::new(kernel, swap_ab, &problem.descriptor) {
                variants.push(variant);
            }
        }
    }
    variants
}

/// Every candidate of the problem.
pub(crate) fn list_configs(problem: &Problem, preference: &Preference) -> Vec<LaunchConfig> {
    let mut configs = Vec::new();
    for variant in list_variants(problem, preference).into_iter().filter(|_| !problem.is_trivial()) {
        variant.visit_candidates(problem, &CLUSTER_SHAPES, |config| configs.push(*config));
    }
    configs
}

impl KernelVariant {
    /// Visits each valid candidate whose cluster shape is in `cluster_shapes`.
    pub fn visit_candidates(
        self,
        problem: &Problem,
        cluster_shapes: &[[u32; 2]],
        mut visitor: impl FnMut(&LaunchConfig),
    ) {
        let (Self { kernel, swap_ab, .. }, [rows, _]) = (self, self.get_extents(&problem.descriptor));
        let traits = kernel.get_traits();
        // Operands are repacked only if that changes them.
        let in_place = plan_untiled_operands(problem, &self, false).ok();
        let has_repack = (0..2).any(|mma_index| problem.plan_repack(&self, mma_index).is_some());
        let repacked = if has_repack { plan_untiled_operands(problem, &self, true).ok() } else { None };
        let segment_options: &[Segments] = match problem.descriptor.k > problem.descriptor.segment {
            _ if problem.splits_freely() => &[Segments::InBlock, Segments::AcrossBlocks],
            false => &[Segments::InBlock],
            true => &[Segments::InBlock, Segments::InBlockViaWorkspace, Segments::AcrossBlocks],
        };
        for &cluster in cluster_shapes.iter().filter(|&&cluster| self.suits_cluster(problem, cluster)) {
            for &segments in segment_options {
                let block_m_candidates: &[u32] = match traits.is_warp_split_k {
                    true => &list_warp_split_k_block_m(
                        problem,
                        swap_ab,
                        self.count_items_along_n(problem, cluster, segments),
                    ),
                    false => &self.list_block_m_candidates(problem, cluster, segments),
                };
                for (index, &block_m) in block_m_candidates.iter().enumerate() {
                    if rows <= (cluster[0] - 1) * block_m || block_m_candidates[..index].contains(&block_m) {
                        continue;
                    }
                    for (packs, untiled) in [(false, &in_place), (true, &repacked)] {
                        let Some(untiled) = untiled else { continue };
                        let schedule = Schedule {
                            kernel,
                            swapped: swap_ab,
                            tile_rows: block_m,
                            cluster,
                            blocks_per_sm: 1,
                            segments,
                            packs,
                        };
                        let Ok(operands) = tile_operands(problem, &schedule, &self, untiled) else { continue };
                        for blocks_per_sm in (1..traits.blocks_per_sm + 1).filter(|count| count <= &3 || count % 4 == 0)
                        {
                            let schedule = Schedule { blocks_per_sm, ..schedule };
                            if let Ok(config) = &LaunchConfig::from_operands(problem, &schedule, self, operands)
                                // With PDL, two such blocks can start on one SM while another SM stays idle.
                                && !(traits.is_software_pipelined
                                    && blocks_per_sm > 1
                                    && config.item_count <= problem.device.sm_count)
                            {
                                visitor(config);
                            }
                        }
                    }
                }
            }
        }
    }

    /// Whether a cluster of this shape could be faster than a smaller one.
    #[inline]
    pub fn suits_cluster(&self, problem: &Problem, [along_m, along_n]: [u32; 2]) -> bool {
        let (traits, [rows, cols]) = (self.kernel.get_traits(), self.get_extents(&problem.descriptor));
        // Only wgmma consumes fast enough to need clusters of four. With a small M they gain nothing, and they launch
        // late after another library's kernel.
        let max_cluster_size = match self.kernel.family() {
            Family::Hopper if traits.uses_wgmma && problem.descriptor.m > 32 => 4,
            Family::Hopper => 2,
            _ => 1,
        };
        // TMA is slow to zero-fill out-of-bounds rows. Without wgmma, only a tile that is not multicast skips them.
        let multicasts_zero_fill =
            !traits.uses_wgmma && (along_n > 1 && rows < traits.block_m || along_m > 1 && cols < traits.block_n);
        along_m * along_n <= max_cluster_size && cols > (along_n - 1) * traits.block_n && !multicasts_zero_fill
    }

    /// The work items for each cluster along M.
    #[inline]
    fn count_items_along_n(&self, problem: &Problem, cluster: [u32; 2], segments: Segments) -> u64 {
        let (descriptor, block_n) = (&problem.descriptor, self.kernel.get_traits().block_n);
        let partial_count = if segments == Segments::AcrossBlocks { descriptor.segments() as u64 } else { 1 };
        let along_n = match descriptor.ragged {
            Some(Ragged::M) => problem.estimate_group_tiles(block_n)[1] as u64,
            _ => u64::from(self.get_extents(descriptor)[1].div_ceil(block_n * cluster[1])) * descriptor.batch as u64,
        };
        along_n.saturating_mul(partial_count).min(MAX_ITEMS)
    }

    /// The minimum block_m that adds no tiles, and the minimum that adds no waves.
    #[inline]
    fn list_block_m_candidates(&self, problem: &Problem, cluster: [u32; 2], segments: Segments) -> [u32; 2] {
        let (traits, rows) = (self.kernel.get_traits(), self.get_extents(&problem.descriptor)[0]);
        let k_major = problem.get_operand(self.get_operand_index(0)).k_major
            || self.inputs[0].major_orders == sys::GBI_K_MAJOR_BY_REPACK;
        if !self.kernel.is_swizzled(0) || !k_major || problem.splits_freely() && segments == Segments::AcrossBlocks {
            return [traits.block_m; 2];
        }
        let (along_n, cluster_size) = (self.count_items_along_n(problem, cluster, segments), cluster[0] * cluster[1]);
        let wave_size = u64::from(count_resident_clusters(&problem.device, cluster_size)).max(1);
        let min_along_m = u64::from(rows.div_ceil(traits.block_m * cluster[0]));
        let max_along_m = (min_along_m * along_n).next_multiple_of(wave_size) / along_n;
        let block_m_step = get_row_multiple(traits.block_k_bytes, cluster[1]) << u32::from(traits.operands[0].is_gated);
        let get_block_m = |along_m: u64| {
            let block_m = u64::from(rows).div_ceil(along_m * u64::from(cluster[0])) as u32;
            block_m.max(traits.block_m - WGMMA_M + 1).next_multiple_of(block_m_step)
        };
        let min_block_m = get_block_m(max_along_m);
        // With swap-AB, mma_a is the weights, which are always best distributed over all SMs.
        [if self.swap_ab { min_block_m } else { get_block_m(min_along_m) }, min_block_m]
    }
}
