//! Trains the planner's correction on what its fitted cost model still gets wrong.

use gemm_bi::tuning::{Correction, CostModel, Features};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::fit::Sweep;

const EPOCHS: usize = 800;
const BATCHES: usize = 40;
const LEARNING_RATE: f32 = 0.006;
const WEIGHT_DECAY: f32 = 0.15;
/// The Huber loss threshold: a larger error counts linearly, which limits the effect of a noisy timing.
const HUBER_THRESHOLD: f32 = 0.03;
/// Predictions this close count as a tie.
const TIE: f32 = 0.02;
/// The weight of the selection regret, relative to the prediction error.
const REGRET_WEIGHT: f32 = 0.07;

/// Times are logarithms, counted from the case's best.
struct Example {
    features: Features,
    predicted: f32,
    measured: f32,
}

fn list_examples(model: &CostModel, sweep: &Sweep) -> Vec<Example> {
    let best = sweep.iter().map(|&(_, time)| time).fold(f32::MAX, f32::min);
    let mut examples = Vec::from_iter(sweep.iter().filter_map(|(candidate, time)| {
        Some(Example {
            features: candidate.features(model)?,
            predicted: candidate.microseconds(model).ln() - best,
            measured: time - best,
        })
    }));
    examples.sort_by(|left, right| left.predicted.total_cmp(&right.predicted));
    examples.truncate(4 * Correction::TOP_K);
    examples
}

fn iterate_weights(network: &mut Correction) -> impl Iterator<Item = &mut f32> {
    network.inputs.iter_mut().flatten().chain(&mut network.outputs)
}

fn create_network(mut value: impl FnMut() -> f32) -> Correction {
    Correction {
        inputs: std::array::from_fn(|_| std::array::from_fn(|_| value())),
        outputs: [0.0; Correction::HIDDEN_UNIT_COUNT],
    }
}

fn normalize(weights: impl Iterator<Item = f32>) -> Vec<f32> {
    let weights = Vec::from_iter(weights);
    let total: f32 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

fn compute_weighted_mean(weights: &[f32], value: impl Fn(usize) -> f32) -> f32 {
    weights.iter().enumerate().map(|(index, weight)| weight * value(index)).sum()
}

/// Adds one case's gradient. An error common to all of its schedules changes no selection, and has no loss.
fn add_gradient(network: &Correction, case: &[Example], gradient: &mut Correction) {
    let units = Vec::from_iter(case.iter().map(|example| network.compute_hidden(&example.features)));
    let times = Vec::from_iter(
        case.iter().zip(&units).map(|(example, units)| example.predicted + network.compute_output(units)),
    );
    let min_time = times.iter().copied().fold(f32::MAX, f32::min);
    let probabilities = normalize(times.iter().map(|time| ((min_time - time) / TIE).exp()));
    let weights = normalize(case.iter().map(|example| 1.0 / (0.1 + example.measured)));

    let shared_error = compute_weighted_mean(&weights, |index| times[index] - case[index].measured);
    let slope =
        |index: usize| ((times[index] - case[index].measured - shared_error) / HUBER_THRESHOLD).clamp(-1.0, 1.0);
    let (shared_slope, regret) =
        (compute_weighted_mean(&weights, slope), compute_weighted_mean(&probabilities, |index| case[index].measured));
    for (index, (example, units)) in case.iter().zip(&units).enumerate() {
        let output_gradient = weights[index] * (slope(index) - shared_slope)
            - REGRET_WEIGHT / TIE * probabilities[index] * (example.measured - regret);
        let hidden_gradient: [f32; Correction::HIDDEN_UNIT_COUNT] =
            std::array::from_fn(|unit| if units[unit] > 0.0 { output_gradient * network.outputs[unit] } else { 0.0 });
        gradient.outputs.iter_mut().zip(units).for_each(|(sum, unit)| *sum += output_gradient * unit);
        for (sums, feature) in gradient.inputs.iter_mut().zip(example.features) {
            sums.iter_mut().zip(hidden_gradient).for_each(|(sum, hidden_gradient)| *sum += feature * hidden_gradient);
        }
    }
}

/// AdamW, from a fixed seed. If no sweep has features, it returns the planner's current network.
pub fn train(model: &CostModel, sweeps: &[Sweep]) -> Correction {
    let mut cases =
        Vec::from_iter(sweeps.iter().map(|sweep| list_examples(model, sweep)).filter(|case| !case.is_empty()));
    if cases.is_empty() {
        return Correction::default();
    }
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut network = create_network(|| random.random_range(-0.3..0.3));
    let mut moments = vec![[0.0f32; 2]; iterate_weights(&mut network).count()];
    for epoch in 0..EPOCHS {
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / EPOCHS as f32);
        cases.shuffle(&mut random);
        for batch in cases.chunks(cases.len().div_ceil(BATCHES)) {
            let mut gradient = create_network(|| 0.0);
            batch.iter().for_each(|case| add_gradient(&network, case, &mut gradient));
            for ((weight, &mut slope), [first, second]) in
                iterate_weights(&mut network).zip(iterate_weights(&mut gradient)).zip(&mut moments)
            {
                (*first, *second) = (0.9 * *first + 0.1 * slope, 0.99 * *second + 0.01 * slope * slope);
                *weight -= rate * (*first / (second.sqrt() + 1e-8) + WEIGHT_DECAY * *weight);
            }
        }
    }
    iterate_weights(&mut network).for_each(|weight| *weight = (*weight * 1e4).round() / 1e4 + 0.0);

    let regret = cases.iter().filter_map(|case| {
        let time =
            |example: &Example| example.predicted + network.compute_output(&network.compute_hidden(&example.features));
        case.iter()
            .take(Correction::TOP_K)
            .min_by(|left, right| time(left).total_cmp(&time(right)))
            .map(|selected| selected.measured)
    });
    eprintln!("with the correction, the selection regret is {:.2}%", 100.0 * regret.sum::<f32>() / cases.len() as f32);
    network
}
