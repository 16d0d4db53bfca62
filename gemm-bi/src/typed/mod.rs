//! Calls whose element types are checked at compile time.
//!
//! Each type here wraps the type-erased one of the same name at the crate root, has its size, and delegates to it. So
//! the bits are the same, and shapes, layouts and limits are still checked at run time.
//!
//! ```no_run
//! use gemm_bi::typed::{Linear, Output};
//! use gemm_bi::{Device, DeviceBuffer, Stream, WeightLayout, bf16};
//!
//! let stream = Stream::new(&Device::open(0)?)?;
//! let x = DeviceBuffer::<bf16>::zeros(&stream, 8 * 64)?;
//! let w = DeviceBuffer::<bf16>::zeros(&stream, 32 * 64)?;
//! let bias = DeviceBuffer::<f32>::zeros(&stream, 32)?;
//! let mut y = DeviceBuffer::<f32>::zeros(&stream, 8 * 32)?;
//!
//! let output = Output::new(y.typed_mut().matrix(8, 32)?).bias(bias.typed().row());
//! Linear::new(WeightLayout::OutIn).forward(&stream, x.typed().matrix(8, 64)?, w.typed().matrix(32, 64)?, output)?;
//! # Ok::<(), gemm_bi::Error>(())
//! ```
//!
//! [`math::Supports`] is the bound of every call.

mod buffer;
#[cfg(doctest)]
mod compile_errors;
#[cfg(feature = "cudarc")]
mod cudarc;
mod descriptor;
mod linear;
pub mod math;
mod matmul;
mod operands;
mod plan;
mod view;

pub use self::buffer::{BufferMut, BufferRef};
pub use self::descriptor::GemmDescriptor;
pub use self::linear::Linear;
pub use self::math::NoBias;
pub use self::matmul::{ArrayRef, matmul};
pub use self::operands::{Input, Output};
pub use self::plan::GemmPlan;
pub use self::view::{MatrixMut, MatrixRef};
