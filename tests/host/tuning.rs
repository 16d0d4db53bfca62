//! The autotuner's search and its effect on plans, with a synthetic timer.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use gemm_bi::ElementType::{Bf16, S8};
use gemm_bi::tuning::{self, Timer, Trial, tune_with_timer};
use gemm_bi::{
    DeviceInfo, Family, GemmDescriptor, GemmPlan, Preference, Result, Schedule, TuneOptions, TunedBucket,
    unload_tuning_cache,
};
use gemm_bi_harness::sampling::{sample_packed_case, sample_unforced_case};
use proptest::prelude::*;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::{assert_error, create_fake_view};

pub const LAYER: GemmDescriptor = GemmDescriptor::new(64, 4096, 4096, Bf16);
const TRIAL_DURATION: Duration = Duration::from_millis(5);

/// An H100 that no other test shares, since the cache is global. Its L2 size affects no selection.
pub fn create_device() -> DeviceInfo {
    static DEVICE_COUNT: AtomicU32 = AtomicU32::new(1);
    let mut device = DeviceInfo::H100;
    device.l2_bytes += DEVICE_COUNT.fetch_add(1, Ordering::Relaxed);
    device
}

/// The default schedule takes 1, and a candidate takes `get_time(trial, schedule, round)`.
struct SyntheticTimer<F> {
    get_time: F,
    elapsed: Duration,
}

impl<F: FnMut(&Trial<'_>, &Schedule, usize) -> f64> Timer for SyntheticTimer<F> {
    fn measure_times(&mut self, trial: &Trial<'_>) -> Result<Vec<Vec<f64>>> {
        self.elapsed += TRIAL_DURATION;
        let mut times = vec![vec![1.0; trial.round_count]];
        for schedule in &trial.schedules[1..] {
            times.push((0..trial.round_count).map(|round| (self.get_time)(trial, schedule, round)).collect());
        }
        Ok(times)
    }

    fn get_elapsed_time(&self) -> Duration {
        self.elapsed
    }
}

fn create_timer<F: FnMut(&Trial<'_>, &Schedule, usize) -> f64>(get_time: F) -> SyntheticTimer<F> {
    SyntheticTimer { get_time, elapsed: Duration::ZERO }
}

pub fn tune_with_times(
    device: &DeviceInfo,
    descriptors: &[GemmDescriptor],
    options: &TuneOptions,
    get_time: impl FnMut(&Trial<'_>, &Schedule, usize) -> f64,
) -> Result<Vec<TunedBucket>> {
    tune_with_timer(device, descriptors, options, &mut create_timer(get_time), |_| ControlFlow::Continue(()))
}

/// From 0.25 to 0.75, so that an arbitrary candidate is the fastest.
pub fn get_hashed_time(trial: &Trial<'_>, schedule: &Schedule, _: usize) -> f64 {
    0.25 + (BuildHasherDefault::<DefaultHasher>::new().hash_one((trial.descriptor, schedule)) % 500) as f64 / 1e3
}

pub fn select_schedule(device: &DeviceInfo, descriptor: &GemmDescriptor) -> Option<Schedule> {
    GemmPlan::select(device, descriptor, &Preference::default()).unwrap().sku().schedule
}

fn tune_one_bucket(device: &DeviceInfo, get_time: impl FnMut(&Trial<'_>, &Schedule, usize) -> f64) -> TunedBucket {
    let mut options = TuneOptions::default();
    options.min_tokens = LAYER.m;
    tune_with_times(device, &[LAYER], &options, get_time).unwrap()[0]
}

#[test]
fn the_fastest_candidate_replaces_the_default_in_every_thread_until_it_is_unloaded() {
    let device = create_device();
    let default = select_schedule(&device, &LAYER);
    let mut ranked = tuning::rank_schedules(&device, &LAYER, &Preference::default()).unwrap().into_iter();
    for fastest in [ranked.nth(20).unwrap(), ranked.nth(20).unwrap()] {
        let bucket = tune_one_bucket(&device, |_, schedule, _| if *schedule == fastest { 0.5 } else { 0.9 });
        assert_eq!((bucket.schedule, bucket.speedup), (Some(fastest), 2.0));
        assert_eq!(select_schedule(&device, &LAYER.with_bias(Bf16)), Some(fastest));
        assert_eq!(select_schedule(&device, &LAYER), Some(fastest));
        assert_eq!(std::thread::spawn(move || select_schedule(&device, &LAYER)).join().unwrap(), Some(fastest));
        assert_eq!(select_schedule(&create_device(), &LAYER), default);
    }
    unload_tuning_cache(&device);
    assert_eq!(select_schedule(&device, &LAYER), default);
}

#[test]
fn the_default_stays_unless_a_candidate_is_measurably_faster() {
    let (device, default) = (create_device(), select_schedule(&DeviceInfo::H100, &LAYER));
    let timers: [fn(&Trial<'_>, &Schedule, usize) -> f64; _] = [
        |_, _, _| 0.99,
        |trial, _, _| if trial.schedules.len() > 2 { 0.5 } else { 1.0 },
        |_, _, round| if round % 3 == 0 { 1.01 } else { 0.5 },
        |_, _, _| 0.0,
        |_, _, _| f64::NAN,
    ];
    for (index, get_time) in timers.into_iter().enumerate() {
        assert!(tune_one_bucket(&device, get_hashed_time).schedule.is_some());
        let bucket = tune_one_bucket(&device, get_time);
        assert_eq!(
            (bucket.schedule, bucket.speedup, select_schedule(&device, &LAYER)),
            (None, 1.0, default),
            "{index}"
        );
    }
}

#[test]
fn a_small_gain_does_not_carry_over_to_a_token_count_where_the_schedule_is_estimated_to_lose_it() {
    let (layer, device, model) = (LAYER.with_token_count(768), create_device(), tuning::CostModel::default());
    let compute_ratio = |descriptor: &GemmDescriptor, schedule: Schedule| {
        let candidates = tuning::candidates(&device, descriptor, &Preference::default()).unwrap();
        let estimate = |schedule| {
            candidates.iter().find(|candidate| candidate.schedule() == schedule).unwrap().microseconds(&model)
        };
        estimate(schedule) / estimate(select_schedule(&DeviceInfo::H100, descriptor).unwrap())
    };
    let (mut options, mut tuned_counts) = (TuneOptions::default(), [0; 2]);
    options.min_tokens = layer.m;
    for fastest in tuning::rank_schedules(&device, &layer, &Preference::default()).unwrap().into_iter().take(12) {
        tune_with_times(&device, &[layer], &options, |_, schedule, _| if *schedule == fastest { 0.97 } else { 1.0 })
            .unwrap();
        for descriptor in [520, 640, 760].map(|m| layer.with_token_count(m)) {
            let schedule = select_schedule(&device, &descriptor);
            let is_tuned = schedule != select_schedule(&DeviceInfo::H100, &descriptor);
            assert!(
                !is_tuned || compute_ratio(&descriptor, schedule.unwrap()) <= 1.031 * compute_ratio(&layer, fastest)
            );
            tuned_counts[usize::from(is_tuned)] += 1;
        }
    }
    assert!(!tuned_counts.contains(&0), "{tuned_counts:?}");
}

#[test]
fn a_layer_takes_its_budget_and_reports_each_bucket() {
    let (mut timer, mut progress, layer) = (create_timer(get_hashed_time), Vec::new(), LAYER.with_token_count(8192));
    let duplicates = [LAYER, layer, LAYER.with_bias(Bf16)];
    let buckets = tune_with_timer(&create_device(), &duplicates, &TuneOptions::default(), &mut timer, |report| {
        progress.push((report.completed_count, report.total_count));
        ControlFlow::Continue(())
    });
    assert_eq!(buckets.unwrap().last().unwrap().descriptor, layer);
    assert_eq!(progress, Vec::from_iter((0..=22).map(|count| (count, 22))));
    assert!((900..=1000).contains(&timer.elapsed.as_millis()), "{:?}", timer.elapsed);
}

#[test]
fn a_break_keeps_the_buckets_so_far() {
    let (device, layers) = (create_device(), [LAYER, LAYER.with_shape(64, 512, 512)]);
    let buckets =
        tune_with_timer(&device, &layers, &TuneOptions::default(), &mut create_timer(get_hashed_time), |report| {
            if report.completed_count == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    let [_, last] = buckets.unwrap().try_into().unwrap();
    assert_eq!(select_schedule(&device, &last.descriptor), last.schedule);
    assert_eq!(select_schedule(&device, &LAYER), select_schedule(&DeviceInfo::H100, &LAYER));
}

#[test]
fn an_invalid_request_is_rejected_before_any_timing() {
    let tune = |descriptor, min_tokens| {
        let mut options = TuneOptions::default();
        options.min_tokens = min_tokens;
        tune_with_times(&create_device(), &[LAYER, descriptor], &options, |_, _, _| panic!("a schedule was timed"))
    };
    assert_error(tune(LAYER, 0), "min_tokens is 0, but must be from 1 to the largest token count, 64");
    assert_error(tune(LAYER, 65), "min_tokens is 65, but must be from 1 to the largest token count, 64");
    assert_error(
        tune(LAYER.with_token_count(0), 1),
        "the shape to tune is m = 0, n = 4096, k = 4096, batch = 1, but must be positive in each dimension",
    );
    let error = tune(LAYER.with_math(gemm_bi::MathMode::FixedPoint), 1).unwrap_err().to_string();
    assert!(error.contains("tuning the FixedPoint mode"), "{error}");
    assert_eq!(tune(LAYER.with_segment(1), 1).err(), LAYER.with_segment(1).validate().err());
}

#[test]
fn the_backward_passes_cover_the_forward_passs_tokens() {
    let passes = LAYER.with_shape(100, 512, 256).list_backward_passes();
    let shapes = Vec::from_iter(passes.iter().map(|pass| (pass.m, pass.n, pass.k, pass.token_count())));
    assert_eq!(shapes, [(100, 256, 512, 100), (512, 256, 100, 100)]);
    assert!(GemmDescriptor::new(8, 8, 8, S8).list_backward_passes().is_empty());
}

proptest! {
    #![proptest_config(crate::get_seeded_config(300))]

    #[test]
    fn a_tuned_plan_respects_any_preference_operands_and_the_workspace_bound(
        seed: u64, is_packed: bool, scale in 1..6usize, offset in 0..2usize, family in prop::option::of(Just(Family::Portable)),
    ) {
        let (device, rng) = (create_device(), &mut ChaCha8Rng::seed_from_u64(seed));
        let (case, _, preference) = if is_packed { sample_packed_case(rng) } else { sample_unforced_case(rng) };
        let GemmDescriptor { m, n, k, batch, .. } = case.descriptor;
        prop_assume!(![m, n, k, batch].contains(&0) && case.descriptor.math != gemm_bi::MathMode::FixedPoint);
        let layer = case.descriptor.with_shape(m * scale, n * scale, k * scale);
        let mut options = TuneOptions::default();
        options.min_tokens = layer.token_count().div_ceil(2);
        for bucket in tune_with_times(&device, &[layer], &options, get_hashed_time).unwrap() {
            prop_assert!(bucket.schedule.is_none() || bucket.schedule == select_schedule(&device, &bucket.descriptor));
        }

        let descriptors = (options.min_tokens..=layer.token_count()).step_by(options.min_tokens.div_ceil(3));
        for descriptor in descriptors.map(|count| layer.with_token_count(count)).filter(|descriptor| descriptor.validate().is_ok()) {
            let select = |device: &DeviceInfo| {
                let preference = Preference { family, plan_as: None, ..preference };
                if is_packed || descriptor.block_scaled {
                    return GemmPlan::select(device, &descriptor, &preference);
                }
                let a = create_fake_view(descriptor.input, descriptor.a_layout(), offset);
                GemmPlan::select_for(device, &descriptor, &preference, a, create_fake_view(descriptor.b_input, descriptor.b_layout(), 0))
            };
            let (tuned, default) = (select(&device), select(&DeviceInfo::H100));
            prop_assert_eq!(tuned.as_ref().err(), default.as_ref().err());
            let (Ok(tuned), Ok(default)) = (tuned, default) else { continue };
            prop_assert!(tuned.workspace_size() <= default.workspace_bound().min(preference.max_workspace));
            prop_assert!(family.is_none_or(|family| tuned.sku().schedule.unwrap().kernel.family() == family));
            prop_assert_eq!(tuned.precision_guarantee(), default.precision_guarantee());
        }
        unload_tuning_cache(&device);
    }
}
