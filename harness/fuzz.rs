//! One case of the differential fuzzer, determined by a seed and an index.

use anyhow::{Context, Result, ensure};
use gemm_bi::{Error, Kernel, Linear, Preference, Ragged, Stream, WeightLayout};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::case::{Addend, Case, Placements};
use crate::guarded::POISON;
use crate::sampling::{self, CaseKind, sample_choice};
use crate::sweep::{Sweep, list_kernel_modes};

/// Creates the random number generator of case `index`.
pub fn create_rng(seed: u64, index: u64) -> ChaCha8Rng {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(index);
    rng
}

/// Checks case `index`, and returns the kernel that it forced. Consecutive indices force each kernel once, and then
/// leave the choice to the planner for as many cases.
pub fn check_case(stream: &Stream, seed: u64, index: u64) -> Result<Option<Kernel>> {
    let (rng, device) = (&mut create_rng(seed, index), stream.device().info());
    let forced = Kernel::all().nth(index as usize % (2 * Kernel::all().count()));
    match forced.map(|kernel| (kernel, list_kernel_modes(device, kernel))).filter(|(_, modes)| !modes.is_empty()) {
        Some((kernel, modes)) => {
            let (kind, max_tiles) =
                (sample_choice(&CaseKind::ALL, rng), sample_choice(&[0.1, 0.3, 0.3, 0.6, 1.5], rng));
            let descriptor = sampling::sample_orders(sample_choice(&modes, rng), rng);
            // Shrink the problem where `block_k` is large, as for low-precision types, or it would be slow.
            let max_tiles =
                max_tiles * (descriptor.input.bits() as f64 * 16.0 / f64::from(kernel.tile()[2])).sqrt().min(1.0);
            Sweep { stream, kernel, kind, max_tiles, schedule_count: 1 }
                .check_random_case(descriptor, rng)
                .map(|()| Some(kernel))
        }
        None => match rng.random_range(0..10) {
            0 => check_fixed_point_case(stream, rng),
            1 | 2 => check_sampled_case(stream, sampling::sample_packed_case(rng), rng),
            _ => check_sampled_case(stream, sampling::sample_unforced_case(rng), rng),
        }
        .map(|()| None),
    }
}

/// Checks a random case in the FixedPoint mode.
pub fn check_fixed_point_case(stream: &Stream, rng: &mut ChaCha8Rng) -> Result<()> {
    check_sampled_case(stream, sampling::sample_fixed_point_case(stream.device().info(), rng), rng)
}

fn check_sampled_case(
    stream: &Stream,
    (case, placements, preference): (Case, Placements, Preference),
    rng: &mut ChaCha8Rng,
) -> Result<()> {
    let (descriptor, mut inputs) = (case.descriptor, case.generate_inputs());
    for end in inputs.offsets.iter_mut().flatten() {
        *end = sample_choice(&[*end, *end, *end, *end, *end, *end, *end - 20, -1, i32::MAX], rng);
    }
    let (expected, mut operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, placements)?);
    // The preference may exclude every kernel.
    let (preference, plan) = match operands.select_plan(&preference) {
        Err(Error::UnsupportedCombination { .. }) => {
            (Preference::default(), operands.select_plan(&Preference::default()))
        }
        plan => (preference, plan),
    };
    let plan = plan.with_context(|| format!("{case:?}"))?;
    let outcome = match rng.random_range(0..4) {
        0 => operands.check_through_c(&expected),
        1 if descriptor.ragged != Some(Ragged::K) => {
            let linear = Linear::new(WeightLayout::InOut).with_math(descriptor.math).with_segment(descriptor.segment);
            operands.poison_outputs()?;
            let ([a, b], output, _) = operands.get_arguments();
            linear.with_activation(descriptor.activation).forward(stream, a, b, output)?;
            operands.verify(&expected).with_context(|| format!("through Linear, in {case:?}"))
        }
        2 => match operands.run_and_verify(&plan, false, &expected) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::UnsupportedCombination { .. })) => {
                let untouched = operands.d.buffer.to_vec(stream)?.iter().all(|&byte| byte == POISON);
                ensure!(untouched || case.c == Addend::InPlace, "a rejected call wrote to D");
                operands.run_and_verify(&plan, true, &expected)
            }
            outcome => outcome,
        },
        _ => operands.run_and_verify(&plan, true, &expected),
    };
    outcome.with_context(|| format!("{placements:?} under {preference:?}"))
}
