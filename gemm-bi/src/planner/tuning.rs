//! The planner's internals: for sweeps, for fitting its cost model, and for tests that force every kernel.

use super::candidates::list_configs;
use super::config::LaunchConfig;
pub use super::cost_constants::CostModel;
use super::fitted::{CORRECTION, FITTED};
use super::preference::Preference;
use super::problem::Problem;
use super::reranker::extract_features;
pub use super::reranker::{Correction, Features};
use super::schedule::Schedule;
use super::selection::find_top_k;
use super::tuner::rank_configs;
pub use super::tuner::{Timer, Trial, tune_with_timer};
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::Result;

/// One valid schedule of one problem.
#[derive(Clone, Debug)]
pub struct Candidate {
    problem: Problem,
    config: LaunchConfig,
}

impl Candidate {
    /// [`Preference::schedule`] forces it.
    pub fn schedule(&self) -> Schedule {
        self.config.schedule
    }

    /// Its time according to `model`.
    pub fn microseconds(&self, model: &CostModel) -> f32 {
        model.scale_to(&self.problem.device).estimate(&self.problem, &self.config).nanoseconds / 1e3
    }

    /// Its inputs to the [`Correction`]; `None` if that does not apply to this problem.
    pub fn features(&self, model: &CostModel) -> Option<Features> {
        let Self { problem, config } = self;
        let model = model.scale_to(&problem.device);
        Correction::applies_to(problem).then(|| extract_features(problem, config, &model.estimate(problem, config)))
    }
}

impl Default for Correction {
    /// The fitted network that the planner uses.
    fn default() -> Self {
        CORRECTION.clone()
    }
}

impl Default for CostModel {
    /// The fitted constants that the planner uses.
    fn default() -> Self {
        FITTED
    }
}

/// Every candidate that the planner could select for dense, aligned operands.
pub fn candidates(device: &DeviceInfo, descriptor: &GemmDescriptor, preference: &Preference) -> Result<Vec<Candidate>> {
    let problem = Problem::new(device, descriptor, preference)?.get_scheduled_problem(preference)?;
    Ok(list_configs(&problem, preference).into_iter().map(|config| Candidate { problem, config }).collect())
}

/// The schedules of [`candidates`], in the order in which [`tune`](crate::tune) times them.
pub fn rank_schedules(
    device: &DeviceInfo,
    descriptor: &GemmDescriptor,
    preference: &Preference,
) -> Result<Vec<Schedule>> {
    let problem = Problem::new(device, descriptor, preference)?.get_scheduled_problem(preference)?;
    let ranked = rank_configs(&problem, preference);
    Ok(ranked.iter().map(|config| config.schedule).collect())
}

/// The schedule that the cost model selects without the [`Correction`]; `None` if that does not apply to this problem.
pub fn select_without_correction(
    device: &DeviceInfo,
    descriptor: &GemmDescriptor,
    preference: &Preference,
) -> Result<Option<Schedule>> {
    let problem = Problem::new(device, descriptor, preference)?;
    let top_k = (!problem.is_trivial() && Correction::applies_to(&problem)).then(|| find_top_k(&problem, preference));
    Ok(top_k.and_then(|top_k| Some(top_k.iter().next()?.1.schedule)))
}
