//! The autotuner's search: which candidates to time, and which to keep. A [`Timer`] supplies the times.

use std::iter::zip;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::candidates::list_configs;
use super::config::LaunchConfig;
use super::fitted::FITTED;
use super::preference::Preference;
use super::problem::Problem;
use super::schedule::Schedule;
use super::selection::select_config;
use super::token_bucket::{get_bucket, list_timed_token_counts};
use super::tuning_cache::{Entries, Entry, add_entries, compute_estimate_ratio, format_layer_key};
use super::tuning_file::save_entries;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::{Error, Result};
use crate::problem::math::MathMode;

/// The GPU's clock drifts, so each group of this many candidates alternates with the default schedule.
const GROUP_SIZE: usize = 4;
const MAX_CANDIDATES: usize = 64;
const SCREENING_ROUND_COUNT: usize = 3;
/// The minimum of many noisy times is biased, so the fastest candidate is timed again for this many rounds.
const CONFIRMATION_ROUND_COUNT: usize = 9;
/// A candidate must have this median speedup, and be slower in at most one round of the confirmation.
const MIN_SPEEDUP: f64 = 1.02;

/// The settings of [`tune`](crate::tune).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TuneOptions {
    /// The file into which the results are merged. With `None`, they last as long as the process.
    pub cache_path: Option<PathBuf>,
    /// The smallest [token count](GemmDescriptor::token_count) to cover. Each descriptor has its largest.
    pub min_tokens: usize,
    /// The time for each descriptor's whole range. Each bucket times at least four candidates, however small this is.
    pub time_budget: Duration,
}

impl Default for TuneOptions {
    /// Every token count in about a second, and no file.
    fn default() -> Self {
        Self { cache_path: None, min_tokens: 1, time_budget: Duration::from_secs(1) }
    }
}

/// The argument of [`tune`](crate::tune)'s callback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TuneProgress {
    /// The token buckets that have been timed.
    pub completed_count: usize,
    /// The token buckets of all descriptors.
    pub total_count: usize,
}

/// The result for one range of token counts of one GEMM.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TunedBucket {
    /// The GEMM, at the token count that was timed.
    pub descriptor: GemmDescriptor,
    /// The schedule that replaces the cost model's; `None` if none was measurably faster.
    pub schedule: Option<Schedule>,
    /// The time of the cost model's schedule over that of `schedule`, or 1.
    pub speedup: f64,
}

/// Schedules of one GEMM, to be timed in alternation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Trial<'a> {
    /// The GEMM, whose operands are dense and aligned.
    pub descriptor: GemmDescriptor,
    /// The same at the largest token count of any of its trials.
    pub largest_descriptor: GemmDescriptor,
    /// The first is the cost model's selection.
    pub schedules: &'a [Schedule],
    /// The estimated time of the first schedule.
    pub estimated_microseconds: f32,
    /// The number of times that each schedule is timed.
    pub round_count: usize,
}

/// The source of the times that [`tune_with_timer`] compares.
pub trait Timer {
    /// For each schedule of `trial`, its time in each round, in any one unit.
    fn measure_times(&mut self, trial: &Trial<'_>) -> Result<Vec<Vec<f64>>>;

    /// A monotonic clock, against which the time budget is spent.
    fn get_elapsed_time(&self) -> Duration;
}

/// Ranks candidates by estimated time, with a penalty for each faster one of the same variant, so that many kernels
/// are timed.
pub(crate) fn rank_configs(problem: &Problem, preference: &Preference) -> Vec<LaunchConfig> {
    let (model, configs) = (FITTED.scale_to(&problem.device), list_configs(problem, preference));
    let mut ranked = Vec::from_iter(configs.iter().map(|config| (model.estimate(problem, config).nanoseconds, config)));
    ranked.sort_by(|left, right| left.0.total_cmp(&right.0));
    let mut penalties = FxHashMap::default();
    for (time, LaunchConfig { schedule, .. }) in &mut ranked {
        let penalty = penalties.entry((schedule.kernel, schedule.swapped)).or_insert(1.0);
        *time *= *penalty;
        *penalty += 0.04;
    }
    ranked.sort_by(|left, right| left.0.total_cmp(&right.0));
    ranked.into_iter().map(|(_, config)| *config).collect()
}

/// One GEMM over its range of token counts.
struct Layer {
    largest_descriptor: GemmDescriptor,
    /// Each bucket's problem and the cost model's selection for it, by ascending token count.
    buckets: Vec<(Problem, LaunchConfig)>,
}

/// Validates `descriptors`, and merges those that share their entries.
fn list_layers(device: &DeviceInfo, descriptors: &[GemmDescriptor], min_tokens: usize) -> Result<Vec<Layer>> {
    let (preference, mut indices, mut distinct) = (Preference::default(), FxHashMap::default(), Vec::new());
    for descriptor in descriptors {
        let GemmDescriptor { m, n, k, batch, .. } = *descriptor;
        descriptor.validate()?;
        (descriptor.math != MathMode::FixedPoint)
            .ok_or_else(|| Error::unsupported("tuning the FixedPoint mode", "leave those GEMMs out"))?;
        if [m, n, k, batch].contains(&0) {
            let actual = format_args!("m = {m}, n = {n}, k = {k}, batch = {batch}");
            return Err(Error::invalid("the shape to tune", actual, "positive in each dimension"));
        }
        if !(1..=descriptor.token_count()).contains(&min_tokens) {
            let expected = format_args!("from 1 to the largest token count, {}", descriptor.token_count());
            return Err(Error::invalid("min_tokens", min_tokens, expected));
        }
        let index = *indices.entry(format_layer_key(descriptor)).or_insert(distinct.len());
        match distinct.get_mut(index) {
            None => distinct.push(*descriptor),
            Some(other) => *other = std::cmp::max_by_key(*other, *descriptor, GemmDescriptor::token_count),
        }
    }
    let plan_layer = |largest_descriptor: GemmDescriptor| {
        let mut buckets = Vec::new();
        let descriptors = list_timed_token_counts(min_tokens, largest_descriptor.token_count())
            .map(|token_count| largest_descriptor.with_token_count(token_count));
        // Bits that are packed along the tokens have no token count below 8.
        for descriptor in descriptors.filter(|descriptor| descriptor.validate().is_ok()) {
            let problem = Problem::new(device, &descriptor, &preference)?;
            let default = select_config(&problem, &preference)?;
            // A GEMM that runs in slices is not tuned.
            buckets.extend(problem.allows_workspace(default.get_workspace_bytes()).then_some((problem, default)));
        }
        Ok(Layer { largest_descriptor, buckets })
    };
    distinct.into_iter().map(plan_layer).collect()
}

/// Each round's time of the default schedule over that of a candidate, in ascending order. A round without a finite,
/// positive ratio counts as 0.
fn list_speedups(default_times: &[f64], times: &[f64]) -> Vec<f64> {
    let ratios = zip(default_times, times).map(|(default_time, time)| default_time / time);
    let mut speedups = Vec::from_iter(ratios.map(|ratio| if (ratio as f32).is_normal() { ratio } else { 0.0 }));
    speedups.sort_by(f64::total_cmp);
    speedups
}

/// The candidate that is measurably faster than `default`, if any, and its speedup.
fn find_faster_config(
    timer: &mut impl Timer,
    largest_descriptor: GemmDescriptor,
    (problem, default): &(Problem, LaunchConfig),
    deadline: Duration,
) -> Result<Option<(LaunchConfig, f64)>> {
    let mut candidates = rank_configs(problem, &Preference::default());
    candidates.retain(|config| config.schedule != default.schedule);
    let mut candidates = candidates
        .into_iter()
        .filter(|config| problem.allows_workspace(config.get_workspace_bytes()))
        .take(MAX_CANDIDATES);
    let estimated_microseconds = FITTED.scale_to(&problem.device).estimate(problem, default).nanoseconds / 1e3;
    let measure_speedups = |timer: &mut dyn Timer, group: &[LaunchConfig], round_count| -> Result<Vec<Vec<f64>>> {
        let schedules = &Vec::from_iter([default].into_iter().chain(group).map(|config| config.schedule));
        let descriptor = problem.descriptor;
        let times = timer.measure_times(&Trial {
            descriptor,
            largest_descriptor,
            schedules,
            estimated_microseconds,
            round_count,
        })?;
        Ok(times[1..].iter().map(|candidate_times| list_speedups(&times[0], candidate_times)).collect())
    };

    let (mut fastest, mut max_speedup) = (None, MIN_SPEEDUP);
    loop {
        let (start, group) = (timer.get_elapsed_time(), Vec::from_iter(candidates.by_ref().take(GROUP_SIZE)));
        if group.is_empty() {
            break;
        }
        for (config, speedups) in zip(&group, measure_speedups(timer, &group, SCREENING_ROUND_COUNT)?) {
            if speedups[SCREENING_ROUND_COUNT / 2] >= max_speedup {
                (fastest, max_speedup) = (Some(*config), speedups[SCREENING_ROUND_COUNT / 2]);
            }
        }
        // Another group must leave time for the confirmation, which takes about as long as a group.
        let now = timer.get_elapsed_time();
        if now + 2 * (now - start) >= deadline {
            break;
        }
    }
    let Some(fastest) = fastest else { return Ok(None) };
    let speedups = &measure_speedups(timer, &[fastest], CONFIRMATION_ROUND_COUNT)?[0];
    let median_speedup = speedups[CONFIRMATION_ROUND_COUNT / 2];
    Ok((median_speedup >= MIN_SPEEDUP && speedups[1] > 1.0).then_some((fastest, median_speedup)))
}

/// [`tune`](crate::tune), with the times from `timer` and not from a GPU.
pub fn tune_with_timer(
    device: &DeviceInfo,
    descriptors: &[GemmDescriptor],
    options: &TuneOptions,
    timer: &mut impl Timer,
    mut report_progress: impl FnMut(TuneProgress) -> ControlFlow<()>,
) -> Result<Vec<TunedBucket>> {
    let layers = list_layers(device, descriptors, options.min_tokens)?;
    let save = |entries: &Entries| options.cache_path.iter().try_for_each(|path| save_entries(device, path, entries));
    // An unusable file is reported before any time is spent.
    save(&Entries::new())?;

    let (total_count, mut results) = (layers.iter().map(|layer| layer.buckets.len()).sum(), Vec::new());
    let mut flow = report_progress(TuneProgress { completed_count: 0, total_count });
    for Layer { largest_descriptor, buckets } in &layers {
        if flow.is_break() {
            break;
        }
        let (mut entries, layer_deadline) =
            (Entries::new(), timer.get_elapsed_time().saturating_add(options.time_budget));
        let layer_entries = entries.entry(format_layer_key(largest_descriptor)).or_default();
        for (index, bucket @ (problem, default)) in buckets.iter().enumerate() {
            let now = timer.get_elapsed_time();
            let deadline = now + layer_deadline.saturating_sub(now) / (buckets.len() - index) as u32;
            let faster = find_faster_config(timer, *largest_descriptor, bucket, deadline)?;
            let entry = faster.map(|(config, speedup)| Entry {
                schedule: config.schedule,
                max_estimate_ratio: (compute_estimate_ratio(problem, &config, default) * speedup as f32).min(f32::MAX),
            });
            layer_entries.insert(get_bucket(problem.descriptor.token_count()), entry);
            results.push(TunedBucket {
                descriptor: problem.descriptor,
                schedule: faster.map(|(config, _)| config.schedule),
                speedup: faster.map_or(1.0, |(_, speedup)| speedup),
            });
            flow = report_progress(TuneProgress { completed_count: results.len(), total_count });
            if flow.is_break() {
                break;
            }
        }
        add_entries(device, &entries);
        save(&entries)?;
    }
    Ok(results)
}
