//! The caller's constraints on the planner.

use super::kernel::{Family, Kernel};
use super::schedule::Schedule;
use crate::problem::device_info::DeviceInfo;

/// Constraints on the planner's selection. None of them changes a bit of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Preference {
    /// Use only this family.
    pub family: Option<Family>,
    /// Use only this kernel.
    pub kernel: Option<Kernel>,
    /// Use exactly this schedule, such as one from [`tuning::candidates`](crate::tuning::candidates).
    pub schedule: Option<Schedule>,
    /// Plan within this device's limits. The bits still follow the actual GPU.
    pub plan_as: Option<DeviceInfo>,
    /// The maximum number of SMs to occupy.
    pub max_sms: Option<u32>,
    /// The maximum workspace, in bytes.
    pub max_workspace: usize,
    /// Programmatic dependent launch (PDL): a kernel may start while the previous one drains. It still waits before it
    /// accesses memory.
    pub dependent_launch: bool,
}

impl Default for Preference {
    fn default() -> Self {
        Self {
            family: None,
            kernel: None,
            schedule: None,
            plan_as: None,
            max_sms: None,
            max_workspace: usize::MAX,
            dependent_launch: true,
        }
    }
}

impl Preference {
    pub(crate) fn allows(&self, kernel: Kernel) -> bool {
        self.kernel.is_none_or(|only| only == kernel) && self.family.is_none_or(|only| only == kernel.family())
    }
}
