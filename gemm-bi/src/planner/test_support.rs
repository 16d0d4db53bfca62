//! What the planner's unit tests share.

use super::preference::Preference;
use super::problem::Problem;
pub use crate::problem::descriptor::{GemmDescriptor, Ragged};
pub use crate::problem::device_info::DeviceInfo;
pub use crate::problem::element::ElementType::*;
pub use crate::problem::layout::Order::{ColMajor, RowMajor};
pub use crate::problem::math::MathMode;

/// For dense, aligned operands on an H100.
pub fn build_problem(descriptor: GemmDescriptor) -> Problem {
    Problem::new(&DeviceInfo::H100, &descriptor, &Preference::default()).unwrap()
}
