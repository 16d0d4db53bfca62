//! Tuned plans have the reference's bits.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Result, ensure};
use gemm_bi::ElementType::{Bf16, E4m3, F32, S8};
use gemm_bi::{GemmDescriptor, GemmPlan, MathMode, Preference, Ragged, Stream, TuneOptions};
use gemm_bi_harness::case::Case;
use gemm_bi_harness::guarded::Placement;
use gemm_bi_harness::weights::Quantization;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::{Suite, check_case};

/// No other test has these N and K, so the global cache changes no other plan.
const LAYER: GemmDescriptor = GemmDescriptor::new(48, 136, 384, Bf16);

pub(crate) fn add_tests(suite: &mut Suite) {
    let (experts, quantization) =
        (LAYER.with_groups(3, Ragged::M), Quantization::sample(&mut ChaCha8Rng::seed_from_u64(1)));
    let describe_layer = |input| GemmDescriptor::new(LAYER.m, LAYER.n, LAYER.k, input);
    for (name, case) in [
        ("forward", Case::new(LAYER.with_bias(Bf16))),
        ("dx", Case::new(LAYER.list_backward_passes()[0])),
        ("dw", Case::new(LAYER.list_backward_passes()[1])),
        ("batch", Case::new(LAYER.with_batch(2))),
        ("experts", Case::new(experts)),
        ("experts_dw", Case::new(experts.list_backward_passes()[1])),
        ("packed", Case::new(LAYER).with_quantization(quantization)),
        ("split", Case::new(describe_layer(F32).with_math(MathMode::Split))),
        ("int8", Case::new(describe_layer(S8))),
        ("block_scales", Case::new(describe_layer(E4m3).with_block_scales())),
    ] {
        suite.add(format!("tuning::a_tuned_plan_has_the_reference_bits::{name}"), move |stream| {
            check_tuned_case(stream, case)
        });
    }
}

fn check_tuned_case(stream: &Stream, case: Case) -> Result<()> {
    let (directory, device, mut options) = (tempfile::tempdir()?, stream.device().info(), TuneOptions::default());
    let path = directory.path().join("tuning.json");
    (options.cache_path, options.min_tokens, options.time_budget) =
        (Some(path.clone()), 17, Duration::from_millis(100));
    let buckets = gemm_bi::tune(stream, &[case.descriptor], &options, |_| ControlFlow::Continue(()))?;
    ensure!(buckets.len() == 2 && gemm_bi::load_tuning_cache(device, &path)? == 2, "{buckets:?}");
    for bucket in &buckets {
        let selected = GemmPlan::select(device, &bucket.descriptor, &Preference::default())?.sku().schedule;
        ensure!(bucket.schedule.is_none() || selected == bucket.schedule, "{selected:?} is not {bucket:?}");
    }
    for (token_count, placement) in [(48, Placement::ALIGNED), (37, Placement::DENSE), (32, Placement::MISALIGNED)] {
        check_case(stream, Case { descriptor: case.descriptor.with_token_count(token_count), ..case }, placement)?;
    }
    Ok(())
}
