//! Lowers a selected configuration to kernel parameters, and enqueues the kernels.

pub mod auxiliary;
pub mod batches;
pub mod epilogue;
pub mod fixed_point;
pub mod fixed_point_kernels;
pub mod gemm;
pub mod kernel_params;
pub mod launches;
pub mod list;
pub mod mlp;
pub mod operands;
pub mod packed_weights;
pub mod reduction;
pub mod repack;
pub mod sliced_weights;
pub mod slices;
pub mod split_k;
pub mod subviews;
pub mod tensor_maps;
pub mod weight_kernels;
