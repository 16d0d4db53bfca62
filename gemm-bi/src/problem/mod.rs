//! Element types, layouts, descriptors, their validation and their guarantees. Nothing here needs a GPU.

pub mod addressing;
pub mod alignment;
pub mod checkpoint;
pub mod checkpoint_checks;
pub mod descriptor;
pub mod device_info;
pub mod element;
pub mod error;
pub mod fixed_point;
pub mod generation;
pub mod guarantee;
pub mod layout;
pub mod math;
pub mod mlp;
pub mod operand_checks;
pub mod packed_layout;
pub mod packed_offsets;
pub mod pieces;
pub mod reduction;
pub mod shape;
pub mod sliced_layout;
pub mod storage;
mod supported_types;
pub mod tensor_core;
pub mod validation;
pub mod weight_format;
