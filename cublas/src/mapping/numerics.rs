//! Maps data types, compute types and math modes to gemm-bi's element types and modes.

use gemm_bi::ElementType::{self, *};
use gemm_bi::MathMode;

use super::rejection::{Rejection, Result};
use crate::constants::*;

/// The state of a handle and of the environment that selects the arithmetic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Modes {
    /// The handle's `cublasPointerMode_t`.
    pub pointer_mode: i32,
    /// The handle's `cublasMath_t`.
    pub math_mode: i32,
    /// `NVIDIA_TF32_OVERRIDE=0`.
    pub disables_tf32: bool,
    /// `CUBLAS_EMULATE_SINGLE_PRECISION=1`.
    pub emulates_f32: bool,
}

/// A call's types and mode.
#[derive(Clone, Copy, Debug)]
pub(super) struct Numerics {
    pub math: MathMode,
    /// The type of alpha and beta.
    pub scalar: ElementType,
}

/// Converts a `cudaDataType`.
pub(super) fn get_element_type(parameter: &str, data_type: i32) -> Result<ElementType> {
    Ok(match data_type {
        CUDA_R_32F => F32,
        CUDA_R_64F => F64,
        CUDA_R_16F => F16,
        CUDA_R_16BF => Bf16,
        CUDA_R_8I => S8,
        CUDA_R_32I => I32,
        CUDA_R_8F_E4M3 => E4m3,
        CUDA_R_8F_E5M2 => E5m2,
        CUDA_C_32F | CUDA_C_64F => return Err(Rejection::unsupported(format_args!("a complex {parameter}"))),
        _ => return Err(Rejection::unsupported(format_args!("cudaDataType {data_type} for {parameter}"))),
    })
}

impl Modes {
    /// The handle's math mode without its flags.
    fn get_base_math_mode(&self) -> i32 {
        self.math_mode & !(CUBLAS_FP64_EMULATED_FIXEDPOINT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
    }

    /// Converts a `cudaDataType` in place of a compute type, as `cublasMigrateComputeType` does.
    fn migrate_compute_type(&self, compute_type: i32) -> i32 {
        let [default, pedantic] = match compute_type {
            CUDA_R_16F => [CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_16F_PEDANTIC],
            CUDA_R_32F => [CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC],
            CUDA_R_64F => [CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC],
            CUDA_R_32I => [CUBLAS_COMPUTE_32I, CUBLAS_COMPUTE_32I_PEDANTIC],
            _ => return compute_type,
        };
        if self.get_base_math_mode() == CUBLAS_PEDANTIC_MATH { pedantic } else { default }
    }

    /// The mode for f32 inputs. cuBLAS lets a `FAST` type use TF32, which has at least its precision and range.
    fn select_f32_math(&self, compute_type: i32) -> MathMode {
        let reduced = if self.disables_tf32 { MathMode::Strict } else { MathMode::Tf32 };
        match (compute_type, self.get_base_math_mode()) {
            (CUBLAS_COMPUTE_32F, CUBLAS_TF32_TENSOR_OP_MATH | CUBLAS_TENSOR_OP_MATH) => reduced,
            (CUBLAS_COMPUTE_32F, CUBLAS_FP32_EMULATED_BF16X9_MATH) => MathMode::Split,
            (CUBLAS_COMPUTE_32F, CUBLAS_DEFAULT_MATH) if self.emulates_f32 => MathMode::Split,
            (CUBLAS_COMPUTE_32F | CUBLAS_COMPUTE_32F_PEDANTIC, _) => MathMode::Strict,
            (CUBLAS_COMPUTE_32F_EMULATED_16BFX9, _) => MathMode::Split,
            _ => reduced,
        }
    }

    /// Follows the table of `cublasGemmEx`. With `is_lt`, it adds the rows that only `cublasLtMatmul` has.
    pub(super) fn select_numerics(&self, compute_type: i32, types: [ElementType; 3], is_lt: bool) -> Result<Numerics> {
        let compute_type = self.migrate_compute_type(compute_type);
        let accumulator = match compute_type {
            CUBLAS_COMPUTE_16F | CUBLAS_COMPUTE_16F_PEDANTIC => F16,
            CUBLAS_COMPUTE_32F
            | CUBLAS_COMPUTE_32F_PEDANTIC
            | CUBLAS_COMPUTE_32F_FAST_16F
            | CUBLAS_COMPUTE_32F_FAST_16BF
            | CUBLAS_COMPUTE_32F_FAST_TF32
            | CUBLAS_COMPUTE_32F_EMULATED_16BFX9 => F32,
            CUBLAS_COMPUTE_64F | CUBLAS_COMPUTE_64F_PEDANTIC | CUBLAS_COMPUTE_64F_EMULATED_FIXEDPOINT => F64,
            CUBLAS_COMPUTE_32I | CUBLAS_COMPUTE_32I_PEDANTIC => I32,
            _ => return Err(Rejection::unsupported(format_args!("compute type {compute_type}"))),
        };
        let is_pedantic = matches!(compute_type, CUBLAS_COMPUTE_16F_PEDANTIC | CUBLAS_COMPUTE_32F_PEDANTIC);
        let half_math = if is_pedantic { MathMode::Strict } else { MathMode::TensorCore };
        let (math, scalar) = match (accumulator, types) {
            (F16, [F16, F16, F16]) => (half_math, F16),
            (F32, [F16, F16, F16 | F32] | [Bf16, Bf16, Bf16 | F32]) => (half_math, F32),
            (F32, [F32, F32, F32]) => (self.select_f32_math(compute_type), F32),
            (F64, [F64, F64, F64]) => (MathMode::Strict, F64),
            (I32, [S8, S8, I32]) => (MathMode::Exact, I32),
            (F32, [S8, S8, F32]) => (MathMode::Exact, F32),
            (I32, [S8, S8, S8]) if is_lt => (MathMode::Exact, F32),
            (
                F32,
                [E4m3, E4m3 | E5m2, F32 | F16 | Bf16 | E4m3 | E5m2] | [E5m2, E4m3, F32 | F16 | Bf16 | E4m3 | E5m2],
            ) if is_lt => (MathMode::TensorCore, F32),
            (_, [a, b, output]) => {
                let feature = format_args!("{a} × {b} into {output} with compute type {compute_type}");
                return Err(Rejection::unsupported(feature));
            }
        };
        Ok(Numerics { math, scalar })
    }
}
