//! Deterministic, batch-invariant GEMM on NVIDIA GPUs.
//!
//! gemm-bi computes `D = act(alpha·A·B + beta·C + bias)`. The bits of `D[i, j]` depend on row `i` of A,
//! column `j` of B, that element's epilogue inputs and the plan's numerics, and on nothing else: not on
//! the batch size, the row's position, layout, alignment, kernel, workspace or run.
//!
//! [`Linear`] is the simplest entry point:
//!
//! ```no_run
//! use gemm_bi::{Device, DeviceBuffer, Linear, Output, Stream, WeightLayout, bf16};
//!
//! let (tokens, inputs, outputs) = (8, 4096, 1024);
//! let stream = Stream::new(&Device::open(0)?)?;
//! let x = DeviceBuffer::from_slice(&stream, &vec![bf16::ONE; tokens * inputs])?;
//! let w = DeviceBuffer::from_slice(&stream, &vec![bf16::ONE; outputs * inputs])?;
//! let bias = DeviceBuffer::<f32>::zeros(&stream, outputs)?;
//! let mut y = DeviceBuffer::<bf16>::zeros(&stream, tokens * outputs)?;
//!
//! let output = Output::new(y.matrix_mut(tokens, outputs)?).bias(bias.row());
//! Linear::new(WeightLayout::OutIn).forward(&stream, x.matrix(tokens, inputs)?, w.matrix(outputs, inputs)?, output)?;
//! assert_eq!(y.to_vec(&stream)?[0].to_f32(), 4096.0);
//! # Ok::<(), gemm_bi::Error>(())
//! ```
//!
//! [`GemmPlan`] is the general GEMM: single, batched or grouped. [`GemmList`] runs GEMMs of different shapes in one
//! launch, [`matmul`] broadcasts as NumPy does, [`reduce_rows`] has the sums, softmax and norms between a model's
//! GEMMs, [`PackedWeights`] holds quantized weights, and [`mod@reference`] computes the same bits on the CPU.
//! [`typed`] checks the element types of a call at compile time.

// Each module imports only from those before it in this order: problem, reference, planner, cuda, launch, ops, typed.
mod cuda;
mod launch;
mod ops;
mod planner;
mod problem;
pub mod reference;
pub mod typed;

pub use half::{bf16, f16};

pub use cuda::buffer::DeviceBuffer;
#[cfg(feature = "cudarc")]
pub use cuda::cudarc;
pub use cuda::device::Device;
pub use cuda::event::Event;
pub use cuda::graph::Graph;
pub use cuda::scratch::Scratch;
pub use cuda::stream::Stream;
pub use cuda::view::{MatrixMut, MatrixRef, Workspace};
pub use launch::batches::{BatchMut, BatchRef};
pub use launch::mlp::MlpInputs;
pub use launch::operands::{Input, Output};
pub use launch::packed_weights::PackedWeightsRef;
pub use launch::sliced_weights::SlicedWeightsRef;
pub use ops::linear::{Linear, WeightLayout};
pub use ops::list::{GemmList, ListedGemm};
pub use ops::matmul::{ArrayRef, matmul, product_shape};
pub use ops::mlp::MlpPlan;
pub use ops::pieces::split;
pub use ops::plan::GemmPlan;
pub use ops::reduction::{ReductionOutput, reduce_rows};
pub use ops::self_test::{SelfTest, self_test};
pub use ops::sku::Sku;
pub use ops::sliced_weights::{SlicedWeights, slice_weights};
pub use ops::tune::tune;
pub use ops::ungrouped::zero_ungrouped_rows;
pub use ops::weights::{PackedWeights, dequantize, pack_weights};
pub use planner::kernel::{Family, Kernel};
pub use planner::preference::Preference;
pub use planner::schedule::{Schedule, Segments};
pub use planner::tuner::{TuneOptions, TuneProgress, TunedBucket};
pub use planner::tuning;
pub use planner::tuning_cache::unload_tuning_cache;
pub use planner::tuning_file::load_tuning_cache;
pub use problem::addressing::NestedLayout;
pub use problem::checkpoint::{Checkpoint, CheckpointFormat};
pub use problem::descriptor::{Activation, GemmDescriptor, Ragged};
pub use problem::device_info::DeviceInfo;
pub use problem::element::ElementType;
pub use problem::error::{Error, Result};
pub use problem::generation::Generation;
pub use problem::guarantee::{ErrorBound, Fingerprint, Invariance, PrecisionGuarantee, SameBitsOn};
pub use problem::layout::{Layout, Order};
pub use problem::math::{MathMode, Semiring};
pub use problem::mlp::MlpEpilogue;
pub use problem::packed_layout::PackedLayout;
pub use problem::reduction::Reduction;
pub use problem::sliced_layout::SlicedLayout;
pub use problem::storage::{B1x8, Bool, E4m3, E5m2, Element, S4x2, U4x2};
pub use problem::weight_format::{WeightCode, WeightFormat};
