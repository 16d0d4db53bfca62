//! A small network that reranks the cost model's top-k candidates on sm_90. Their times differ by effects that the
//! model omits, such as L2 contention between neighbouring SMs.

use std::iter::zip;

use multiversion::multiversion;

use super::config::LaunchConfig;
use super::cost::Estimate;
use super::problem::Problem;
use super::schedule::Segments;
use crate::problem::descriptor::Ragged;
use crate::problem::math::MathMode;

/// A candidate whose estimated time exceeds the minimum by this factor is never the fastest.
const RERANK_THRESHOLD: f32 = 1.25;

/// The network's inputs for one candidate. The last is always 1, for the bias.
pub type Features = [f32; 57];

/// The reranker: one hidden layer of ReLU units.
#[derive(Clone, Debug)]
pub struct Correction {
    /// Each feature's weight in each unit.
    pub inputs: [[f32; Self::HIDDEN_UNIT_COUNT]; size_of::<Features>() / size_of::<f32>()],
    /// Each unit's weight in the result.
    pub outputs: [f32; Self::HIDDEN_UNIT_COUNT],
}

impl Correction {
    /// The width of the hidden layer.
    pub const HIDDEN_UNIT_COUNT: usize = 48;
    /// The number of candidates, fastest by the cost model, that it reranks.
    pub const TOP_K: usize = 12;

    /// It is trained only on an H100, and on dense operands in the modes that have the most kernels.
    pub(crate) fn applies_to(problem: &Problem) -> bool {
        use MathMode::*;
        problem.device.sm90_kernels
            && problem.descriptor.weights.is_none()
            && matches!(problem.descriptor.math, TensorCore | Strict | Tf32 | Exact | Xor)
    }

    /// The best of `top_k`, which is sorted by estimated time.
    pub(crate) fn select<'a>(
        &self,
        problem: &Problem,
        top_k: impl Iterator<Item = &'a (Estimate, LaunchConfig)> + Clone,
    ) -> Option<&'a LaunchConfig> {
        let min_time = top_k.clone().next()?.0.nanoseconds;
        let threshold = min_time * if Self::applies_to(problem) { RERANK_THRESHOLD } else { 1.0 };
        let scores = top_k.take_while(|(estimate, _)| estimate.nanoseconds <= threshold).map(|(estimate, config)| {
            let units = self.compute_hidden(&extract_features(problem, config, estimate));
            (estimate.nanoseconds.ln() + self.compute_output(&units), config)
        });
        scores.min_by(|left, right| left.0.total_cmp(&right.0)).map(|(_, config)| config)
    }

    /// The hidden layer's activations.
    pub fn compute_hidden(&self, features: &Features) -> [f32; Self::HIDDEN_UNIT_COUNT] {
        compute_hidden_layer(self, features)
    }

    /// The term to add to the logarithm of the estimated time. Only differences within one problem are meaningful.
    pub fn compute_output(&self, units: &[f32; Self::HIDDEN_UNIT_COUNT]) -> f32 {
        units.iter().zip(&self.outputs).map(|(unit, weight)| unit * weight).sum()
    }
}

/// Each unit's sum has a fixed order and no contraction, so every vector width gives the same bits.
#[multiversion(targets("x86_64+avx2"))]
fn compute_hidden_layer(network: &Correction, features: &Features) -> [f32; Correction::HIDDEN_UNIT_COUNT] {
    let mut sums = [0.0f32; Correction::HIDDEN_UNIT_COUNT];
    // About half of the features are flags that are 0.
    for (feature, weights) in features.iter().zip(&network.inputs).filter(|(feature, _)| **feature != 0.0) {
        sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += feature * weight);
    }
    sums.iter_mut().for_each(|sum| *sum = sum.max(0.0));
    sums
}

/// Within 0.09 of the binary logarithm, and the same on every host.
fn approximate_log2(value: f32) -> f32 {
    value.to_bits() as f32 / (1 << 23) as f32 - 127.0
}

/// Each feature is of the order of 1.
pub(crate) fn extract_features(problem: &Problem, config: &LaunchConfig, estimate: &Estimate) -> Features {
    let (descriptor, schedule, traits) = (&problem.descriptor, &config.schedule, config.schedule.kernel.get_traits());
    let (weights, tokens) =
        (&config.mma_operands[config.get_weights_index()], &config.mma_operands[1 - config.get_weights_index()]);
    let (d, raster_group_size) = (descriptor.d_layout(), config.get_raster_group_size());
    let output_bytes = d.batch as f32 * d.rows as f32 * d.cols as f32 * descriptor.output.size() as f32;
    // Each `max` is the largest value in the training data.
    let normalize = |value: f32, max: f32| approximate_log2(value.clamp(1.0, max)) / approximate_log2(max);
    let sizes = [
        normalize(estimate.nanoseconds / 2e3, 512.0),
        normalize(estimate.rounds, 16.0),
        normalize(config.iteration_count as f32, 256.0),
        normalize(config.stage_count as f32, 16.0),
        normalize(raster_group_size as f32, 64.0),
        normalize(config.typical_block_n as f32 / 8.0, 32.0),
        normalize(traits.block_k_bytes as f32 / 128.0, 4.0),
        normalize(schedule.tile_rows as f32 / 8.0, 16.0),
        normalize(weights.cluster_count as f32, 256.0),
        normalize(tokens.cluster_count as f32, 32.0),
        normalize(weights.multicast_count as f32, 4.0),
        normalize(tokens.multicast_count as f32, 4.0),
        normalize(descriptor.m as f32, 8192.0),
        normalize(descriptor.batch as f32, 256.0),
        normalize(output_bytes / 1e6, 1024.0),
        // The fraction of the time that writing D would take at 3 TB/s on an H100.
        (output_bytes * problem.device.get_relative_times()[0] / 3e3 / estimate.nanoseconds).min(1.0),
        (config.block_count as f32 / problem.device.sm_count as f32).min(2.0),
        estimate.idle_fraction,
        schedule.tile_rows as f32 / traits.block_m as f32,
        (tokens.operand.rows as f32
            / (tokens.cluster_count * weights.multicast_count) as f32
            / tokens.tile_rows as f32)
            .min(1.0),
    ];
    let flags = [
        schedule.swapped,
        schedule.cluster[0] > 1,
        schedule.cluster[1] > 1,
        schedule.get_cluster_size() > 2,
        schedule.blocks_per_sm > 1,
        schedule.segments == Segments::AcrossBlocks,
        schedule.kernel.uses_wgmma(),
        descriptor.math == MathMode::Strict,
        traits.is_ping_pong,
        traits.math_warp_count > 4,
        estimate.rounds > 1.0,
        raster_group_size == 1,
        raster_group_size == config.mma_operands[0].cluster_count,
        tokens.cluster_count == 1,
        weights.operand.k_major,
        weights.tile_rows.is_multiple_of(64),
        tokens.tile_rows.is_multiple_of(64),
        descriptor.ragged == Some(Ragged::M),
        descriptor.ragged == Some(Ragged::K),
        traits.math_warp_count > 8,
        config.may_store_by_tma(problem),
        descriptor.activation.is_costly(),
        descriptor.output.size() > 2,
        schedule.segments == Segments::InBlockViaWorkspace,
        descriptor.input.is_quantised(),
        descriptor.input.is_fp8(),
        descriptor.block_scaled,
        schedule.packs,
        problem.has_aligned_output(),
    ];
    let mut features: Features = [1.0; _];
    let (time_features, rest) = features.split_at_mut(estimate.resource_times.len());
    let (size_features, flag_features) = rest.split_at_mut(sizes.len());
    zip(time_features, &estimate.resource_times).for_each(|(feature, time)| *feature = time / estimate.nanoseconds);
    size_features.copy_from_slice(&sizes);
    zip(flag_features, &flags).for_each(|(feature, &flag)| *feature = flag.into());
    features
}
