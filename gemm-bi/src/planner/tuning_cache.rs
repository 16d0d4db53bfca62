//! The tuned schedules that this process has measured or loaded, and their validation for an actual problem.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::candidates::list_configs;
use super::config::LaunchConfig;
use super::fitted::FITTED;
use super::memo::{Memo, memoize};
use super::preference::Preference;
use super::problem::Problem;
use super::schedule::Schedule;
use super::token_bucket::get_bucket;
use crate::problem::descriptor::{Activation, GemmDescriptor};
use crate::problem::device_info::DeviceInfo;

/// A schedule that was measurably faster than the cost model's. A file holds the schedule as text.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Entry<S = Schedule> {
    pub schedule: S,
    /// The [estimate ratio](compute_estimate_ratio) of the timed problem, times the measured speedup. At a larger
    /// ratio, the cost model predicts that the gain is lost.
    pub max_estimate_ratio: f32,
}

/// One device's entries, by [layer key](format_layer_key) and token bucket. `None` records that the cost model's
/// schedule was not beaten, and replaces an older entry.
pub(crate) type Entries<S = Schedule> = BTreeMap<String, BTreeMap<usize, Option<Entry<S>>>>;

#[derive(Clone, Default)]
struct TuningCache {
    /// Incremented by each change, which invalidates every thread's memo.
    generation: u64,
    devices: FxHashMap<DeviceInfo, Entries>,
}

/// It takes no lock, which another thread could hold during a `fork`.
static CACHE: ArcSwapOption<TuningCache> = ArcSwapOption::const_empty();

/// The descriptor without its token count, and without what barely affects the time: the bias, and which of the costly
/// activations it has.
pub(crate) fn format_layer_key(descriptor: &GemmDescriptor) -> String {
    let activation = if descriptor.activation.is_costly() { Activation::Gelu } else { Activation::Identity };
    format!("{:?}", GemmDescriptor { bias: None, activation, ..descriptor.with_token_count(0) })
}

pub(crate) fn merge_entries<S>(entries: &mut Entries<S>, newer: Entries<S>) {
    newer.into_iter().for_each(|(layer_key, buckets)| entries.entry(layer_key).or_default().extend(buckets));
}

fn update_cache(update: impl Fn(&mut FxHashMap<DeviceInfo, Entries>)) {
    CACHE.rcu(|current| {
        let mut cache = current.as_deref().cloned().unwrap_or_default();
        cache.generation += 1;
        update(&mut cache.devices);
        Some(Arc::new(cache))
    });
}

pub(crate) fn add_entries(device: &DeviceInfo, entries: &Entries) {
    update_cache(|devices| merge_entries(devices.entry(*device).or_default(), entries.clone()));
}

/// Discards the schedules that this process has [tuned](crate::tune) or [loaded](crate::load_tuning_cache) for `device`,
/// so that new plans follow the cost model. It changes no file.
pub fn unload_tuning_cache(device: &DeviceInfo) {
    update_cache(|devices| drop(devices.remove(device)));
}

/// The estimated time of `tuned` over that of `default`, the cost model's selection.
pub(crate) fn compute_estimate_ratio(problem: &Problem, tuned: &LaunchConfig, default: &LaunchConfig) -> f32 {
    let model = FITTED.scale_to(&problem.device);
    model.estimate(problem, tuned).nanoseconds / model.estimate(problem, default).nanoseconds
}

/// The tuned replacement of `default`, if there is one that suits this problem and preference. `allows_workspace` must
/// be the same function at every call.
#[inline]
pub(crate) fn find_tuned_config(
    problem: &Problem,
    preference: &Preference,
    default: &LaunchConfig,
    allows_workspace: fn(&Problem, usize) -> bool,
) -> Option<LaunchConfig> {
    thread_local! {
        static RESULTS: Memo<(Problem, Preference, u64), Option<LaunchConfig>> = Memo::default();
    }
    let guard = CACHE.load();
    let cache = guard.as_ref().filter(|_| preference.schedule.is_none() && !problem.writes_partials)?;
    let entries = cache.devices.get(&problem.device)?;
    let find_config = || {
        let buckets = entries.get(&format_layer_key(&problem.descriptor))?;
        let entry = buckets.get(&get_bucket(problem.descriptor.token_count()))?.as_ref()?;
        let config = match_candidate(problem, preference, &entry.schedule)?;
        let keeps_gain = compute_estimate_ratio(problem, &config, default) <= entry.max_estimate_ratio;
        (keeps_gain && allows_workspace(problem, config.get_workspace_bytes())).then_some(config)
    };
    memoize(&RESULTS, (*problem, *preference, cache.generation), || Ok(find_config())).ok()?
}

/// The problem's candidate that equals `schedule` except in block_m, which follows the shape. So no cache can select
/// what the planner could not.
fn match_candidate(problem: &Problem, preference: &Preference, schedule: &Schedule) -> Option<LaunchConfig> {
    preference.allows(schedule.kernel).then_some(())?;
    list_configs(problem, &Preference { kernel: Some(schedule.kernel), ..*preference })
        .into_iter()
        .filter(|config| Schedule { tile_rows: schedule.tile_rows, ..config.schedule } == *schedule)
        .min_by_key(|config| config.schedule.tile_rows.abs_diff(schedule.tile_rows))
}
