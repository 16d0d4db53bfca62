//! The operations that users call.

mod gpu_timer;
pub mod linear;
pub mod list;
pub mod matmul;
pub mod mlp;
mod mlp_slices;
pub mod pieces;
pub mod plan;
pub mod reduction;
pub mod self_test;
pub mod sku;
pub mod sliced_weights;
mod timing_operands;
pub mod tune;
pub mod ungrouped;
pub mod weights;
