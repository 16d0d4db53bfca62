//! Selects the candidate with the minimum estimated time.

use std::iter::zip;

use super::candidates::list_variants;
use super::coarse_cost::CoarseEstimator;
use super::config::LaunchConfig;
use super::cost::count_dram_bytes;
use super::cost_constants::CostModel;
use super::fitted::{CORRECTION, FITTED};
use super::kernel::{Family, check_feature};
use super::memo::{Memo, memoize};
use super::preference::Preference;
use super::problem::Problem;
use super::ranking::{Rank, TopK, select_smallest};
use super::schedule::CLUSTER_SHAPES;
use super::variant::KernelVariant;
use crate::problem::error::{Error, Result};

/// The most pairs of a variant and a cluster shape that get a full estimate after a coarse one.
const SHORTLIST_LENGTH: usize = 10;
/// A pair whose coarse estimate exceeds the minimum by this factor gets no full estimate.
const SHORTLIST_THRESHOLD: f32 = 1.15;
/// Kernels are listed by tile size. A strided scan soon finds a fast one, whose coarse estimate prunes the rest.
const SCAN_STRIDE: usize = 9;
/// The number of fastest variants, as estimated without clusters, for which every cluster shape is estimated.
const CLUSTERED_VARIANT_COUNT: usize = 6;

/// A pure function of its arguments: nothing is timed. Each thread caches recent results, since `Linear` plans at every
/// call.
pub(crate) fn select_config(problem: &Problem, preference: &Preference) -> Result<LaunchConfig> {
    thread_local! {
        static RESULTS: Memo<(Problem, Preference), LaunchConfig> = Memo::default();
    }
    memoize(&RESULTS, (*problem, *preference), || search_configs(problem, preference))
}

fn search_configs(problem: &Problem, preference: &Preference) -> Result<LaunchConfig> {
    check_feature(&problem.device, &problem.descriptor)?;
    if let Some(schedule) = &preference.schedule {
        let descriptor = &problem.descriptor;
        return LaunchConfig::new(problem, schedule).map_err(|cause| {
            let (m, n, k) = (descriptor.m, descriptor.n, descriptor.k);
            let shape = format_args!("m = {m}, n = {n}, k = {k}, segment = {}", descriptor.segment);
            Error::unsupported(format_args!("the schedule {schedule} for {shape}"), cause)
        });
    }
    CORRECTION.select(problem, find_top_k(problem, preference).iter()).copied().ok_or_else(|| {
        Error::unsupported(
            "this preference",
            "no kernel that it allows runs this type, mode and alignment within its workspace and device",
        )
    })
}

/// The reranker's input.
pub(crate) fn find_top_k(problem: &Problem, preference: &Preference) -> TopK {
    let (model, variants) = (&*FITTED.scale_to(&problem.device), list_variants(problem, preference));
    let estimator = CoarseEstimator::new(model, problem);
    let mut search = Search { problem, model, top_k: TopK::new(), min_time: f32::INFINITY };
    search.visit_shortlist(&estimator, &variants);
    // The shortlist can be all invalid, as it is if a repack has no workspace.
    let has_candidate = search.min_time.is_finite();
    let remaining = variants.iter().filter(|variant| !has_candidate || !estimator.can_estimate_shapes(variant));
    search.visit_by_lower_bound(&estimator, remaining);
    search.top_k
}

struct Search<'a> {
    problem: &'a Problem,
    model: &'a CostModel,
    top_k: TopK,
    min_time: f32,
}

impl Search<'_> {
    /// Estimates the variant's candidates that have one of `cluster_shapes`, and returns their minimum time.
    fn visit_variant(&mut self, variant: &KernelVariant, cluster_shapes: &[[u32; 2]]) -> f32 {
        let (mut min_time, dram_bytes) = (f32::INFINITY, count_dram_bytes(self.problem, variant));
        variant.visit_candidates(self.problem, cluster_shapes, |config| {
            let estimate = self.model.estimate_with(self.problem, config, dram_bytes);
            min_time = min_time.min(estimate.nanoseconds);
            self.top_k.insert(&estimate, config);
        });
        self.min_time = self.min_time.min(min_time);
        min_time
    }

    /// Visits the pairs of a variant and a cluster shape that have the smallest coarse estimates.
    fn visit_shortlist(&mut self, estimator: &CoarseEstimator<'_>, variants: &[KernelVariant]) {
        let (mut estimates, mut min_time) = (Vec::with_capacity(variants.len()), f32::INFINITY);
        for index in (0..SCAN_STRIDE).flat_map(|first| (first..variants.len()).step_by(SCAN_STRIDE)) {
            if estimator.can_estimate_shapes(&variants[index])
                && let Some(times) = estimator.estimate_shapes(&variants[index], min_time)
            {
                min_time = min_time.min(times.fast_reduce_min());
                estimates.push((index, times));
            }
        }
        let (mut ranks, max_time) = (Vec::with_capacity(estimates.len()), SHORTLIST_THRESHOLD * min_time);
        for (index, times) in estimates.into_iter().filter(|(_, times)| times.simd_lt(max_time).any()) {
            for (shape_index, (shape, time)) in zip(CLUSTER_SHAPES, times.to_array()).enumerate() {
                if time < max_time && variants[index].suits_cluster(self.problem, shape) {
                    ranks.push(Rank::new(time, index * CLUSTER_SHAPES.len() + shape_index));
                }
            }
        }
        for rank in select_smallest(&mut ranks, SHORTLIST_LENGTH) {
            let (index, shape_index) =
                (rank.get_index() / CLUSTER_SHAPES.len(), rank.get_index() % CLUSTER_SHAPES.len());
            self.visit_variant(&variants[index], &[CLUSTER_SHAPES[shape_index]]);
        }
    }

    /// Visits each variant whose lower bound is below the best time, and then the fastest ones' clusters.
    fn visit_by_lower_bound<'v>(
        &mut self,
        estimator: &CoarseEstimator<'_>,
        variants: impl Iterator<Item = &'v KernelVariant>,
    ) {
        let bounds = variants.map(|variant| (estimator.estimate_lower_bound(variant), variant));
        // The bound of a huge problem overflows to infinity, which must not exclude every variant.
        let mut bounds = Vec::from_iter(bounds.filter(|(bound, _)| *bound <= self.min_time));
        bounds.sort_by(|left, right| left.0.total_cmp(&right.0));
        let mut ranks = Vec::from_iter(bounds.iter().enumerate().map(|(index, &(bound, variant))| {
            let time = match bound <= self.min_time {
                true => self.visit_variant(variant, &CLUSTER_SHAPES[..1]),
                false => f32::INFINITY,
            };
            Rank::new(time, index)
        }));
        for rank in select_smallest(&mut ranks, CLUSTERED_VARIANT_COUNT) {
            let variant = bounds[rank.get_index()].1;
            if variant.kernel.family() == Family::Hopper {
                self.visit_variant(variant, &CLUSTER_SHAPES[1..]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::candidates::list_configs;
    use crate::planner::kernel::Kernel;
    use crate::planner::schedule::Segments;
    use crate::planner::test_support::*;
    use crate::problem::weight_format::{WeightCode, WeightFormat};

    fn select(descriptor: GemmDescriptor) -> LaunchConfig {
        select_config(&build_problem(descriptor), &Preference::default()).unwrap()
    }

    #[test]
    fn decode_swaps_ab_and_spreads_the_weights_over_the_sms() {
        for m in [1, 8, 16] {
            let config = select(GemmDescriptor::new(m, 8192, 8192, Bf16));
            assert!(config.schedule.swapped && config.schedule.kernel.tile()[1] <= 16, "{}", config.schedule);
            assert!(config.block_count >= 120 && config.get_workspace_bytes() == 0, "{}", config.schedule);
        }
    }

    #[test]
    fn a_large_gemm_takes_a_large_wgmma_tile_with_multicast() {
        let schedule = select(GemmDescriptor::new(8192, 8192, 8192, Bf16)).schedule;
        assert!(schedule.kernel.uses_wgmma() && schedule.get_cluster_size() > 1, "{schedule}");
        assert!(schedule.tile_rows * schedule.kernel.tile()[1] >= 128 * 128, "{schedule}");
    }

    #[test]
    fn only_a_small_output_uses_split_k() {
        let dw = |width| GemmDescriptor::new(width, width, 65_536, Bf16).with_segment(4096);
        assert_eq!(select(dw(256)).schedule.segments, Segments::AcrossBlocks);
        assert_ne!(select(dw(8192)).schedule.segments, Segments::AcrossBlocks);
    }

    #[test]
    fn unaligned_weights_are_repacked_only_if_they_are_reused() {
        let repacks = |m| select(GemmDescriptor::new(m, 4096, 4095, Bf16)).schedule.packs;
        assert_eq!([repacks(1), repacks(4096)], [false, true]);
    }

    #[test]
    fn packed_weights_take_workspace_only_for_many_rows_or_where_no_kernel_reads_them() {
        let int4 = WeightFormat::new(WeightCode::Int4, 128).unwrap();
        let layer = |m, format| GemmDescriptor::new(m, 8192, 8192, Bf16).with_weights(format);
        for device in [DeviceInfo::H100, DeviceInfo::A100, DeviceInfo::A10] {
            let takes_workspace = |descriptor| {
                let problem = Problem::new(&device, &descriptor, &Preference::default()).unwrap();
                select_config(&problem, &Preference::default()).unwrap().get_workspace_bytes() > 0
            };
            let in_registers = [layer(1, int4), layer(64, int4), layer(16, WeightFormat::NVFP4)];
            assert_eq!(in_registers.map(takes_workspace), [false; 3], "{device:?}");
            let dx = layer(1, int4).with_orders(RowMajor, RowMajor, RowMajor);
            assert_eq!([layer(1, int4.with_act_order(true)), dx].map(takes_workspace), [true; 2], "{device:?}");
        }
        assert!(select(layer(16_384, int4)).schedule.packs);
    }

    fn estimate_exhaustively(problem: &Problem, preference: &Preference) -> Option<f32> {
        let configs = list_configs(problem, preference);
        configs.iter().map(|config| FITTED.estimate(problem, config).nanoseconds).reduce(f32::min)
    }

    #[test]
    fn the_search_finds_nearly_the_least_estimate_of_an_exhaustive_one() {
        let (preference, mut ratios) = (Preference::default(), Vec::new());
        for m in [1, 3, 24, 77, 200, 512, 777, 4096] {
            for (n, k) in [(4096, 4096), (1000, 520), (3072, 768), (50_257, 768), (896, 4863)] {
                let forward = [Bf16, F32, S8, E4m3].map(|input| GemmDescriptor::new(m, n, k, input));
                let [dx, dw] = [RowMajor, ColMajor].map(|order| forward[0].with_orders(order, RowMajor, RowMajor));
                for problem in forward.into_iter().chain([dx, dw, forward[0].with_batch(12)]).map(build_problem) {
                    let time = find_top_k(&problem, &preference).iter().next().unwrap().0.nanoseconds;
                    let ratio = time / estimate_exhaustively(&problem, &preference).unwrap();
                    assert!(ratio <= 1.15, "{ratio} for {:?}", problem.descriptor);
                    ratios.push(ratio);
                }
            }
        }
        let mean_ratio = ratios.iter().sum::<f32>() / ratios.len() as f32;
        assert!(mean_ratio <= 1.005, "{mean_ratio}");
    }

    #[test]
    fn an_estimate_that_overflows_still_gives_a_candidate() {
        let preference = Preference { max_sms: Some(1), ..Preference::default() };
        for input in [Bf16, F32, F64] {
            let descriptor = GemmDescriptor::new(41, 17, 2_000_000_000, input).with_batch(1_000_000);
            for device in [DeviceInfo::H100, DeviceInfo::A10] {
                let problem = Problem::new(&device, &descriptor, &preference).unwrap();
                assert!(search_configs(&problem, &preference).is_ok(), "{input} on {device:?}");
            }
        }
    }

    #[test]
    fn the_search_finds_a_candidate_whenever_there_is_one() {
        for (m, n, k) in [(1, 1, 8), (40, 520, 264), (777, 4096, 4095), (2_000_000_000, 8, 8)] {
            for order in [RowMajor, ColMajor] {
                let descriptor = GemmDescriptor::new(m, n, k, Bf16).with_orders(order, order, RowMajor);
                for (kernel, max_sms) in Kernel::all().flat_map(|kernel| [(kernel, None), (kernel, Some(1))]) {
                    let preference = Preference { kernel: Some(kernel), max_sms, ..Preference::default() };
                    let problem = Problem::new(&DeviceInfo::H100, &descriptor, &preference).unwrap();
                    let exists = estimate_exhaustively(&problem, &preference).is_some();
                    assert_eq!(search_configs(&problem, &preference).is_ok(), exists, "{kernel}, {descriptor:?}");
                }
            }
        }
    }
}
