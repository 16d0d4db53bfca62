//! The CPU reference: the same bits as the GPU, for every mode and modelled generation, on all cores.
//!
//! Use it to audit a GPU's result on any machine. The library never falls back to it. Beside its result, it
//! takes at most 3 MiB for each thread.
//!
//! ```
//! use gemm_bi::reference::{self, Epilogue, HostMatrix};
//! use gemm_bi::{ElementType, GemmDescriptor, Generation, bf16};
//!
//! let x = HostMatrix::row_major(&[bf16::ONE; 6], 2, 3)?;
//! let w = HostMatrix::row_major(&[bf16::NEG_ONE; 12], 4, 3)?;
//! let layer = GemmDescriptor::new(2, 4, 3, ElementType::Bf16);
//! let y = reference::gemm(Generation::Hopper, &layer, &x, &w.transposed(), &Epilogue::default())?;
//! assert_eq!(y.to_vec::<bf16>()?, [bf16::from_f32(-3.0); 8]);
//! # Ok::<(), gemm_bi::Error>(())
//! ```

mod activation;
mod dequantize;
mod epilogue;
mod exact;
mod fixed_point;
mod gemm;
mod integer_gemm;
mod k_reduction;
mod matrix;
mod mlp;
mod parallel;
mod polynomials;
mod reduction;
mod semiring;
mod split;
mod split_k;
mod strict;
mod sum_of_products;
mod tensor_core;
mod tile;

pub use self::dequantize::{dequantize, get_global_scales};
pub use self::epilogue::Epilogue;
pub use self::gemm::{gemm, groups};
pub use self::matrix::HostMatrix;
pub use self::mlp::{MlpResults, mlp_gemm};
pub use self::reduction::{ReducedRows, reduce_rows};
pub use self::split_k::{compute_partials, fold_partials};
pub use crate::problem::tensor_core::{TensorCore, TensorInput};
