//! The exported functions. Each collects its arguments for the runtime, with a closure that forwards the call.

use crate::constants::*;
use crate::mapping::arguments::{Address, Arguments};
use crate::mapping::gemm::Addressing;
use crate::runtime::dispatch::dispatch_call;
use crate::runtime::library::CallSites;

/// What an entry point does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine {
    /// One GEMM, or a batch.
    Gemm,
    /// Batches of different shapes.
    GroupedGemm,
    /// One GEMV, or a batch.
    Gemv,
    /// `cublasLtMatmul`.
    Matmul,
    /// It is forwarded, and its workspace is recorded, since cuBLAS has no function that returns it.
    SetWorkspace,
    /// It is forwarded, and the handle's workspace is forgotten.
    ResetWorkspace,
}

/// An exported function.
#[derive(Debug)]
pub struct EntryPoint {
    /// Its symbol.
    pub name: &'static str,
    /// What it does.
    pub routine: Routine,
    /// The name and size of each parameter. All are integers or pointers.
    pub parameters: &'static [(&'static str, usize)],
    /// Names the values of `parameters`.
    pub parse_arguments: fn(&[i64]) -> Arguments,
    /// The function, without its parameter types.
    pub function: unsafe extern "C" fn(),
}

/// Defines one exported function in a module of its own. `Index` in a parameter's type is `int` or `int64_t`.
macro_rules! define_entry_point {
    ($name:ident, $index:ty, $routine:ident, $addressing:ident, ($($types:expr),*), ($($parameter:ident: $type:ty),*)) => {
        #[expect(non_snake_case)]
        mod $name {
            use super::*;

            type Index = $index;

            pub static ENTRY_POINT: EntryPoint = EntryPoint {
                name: stringify!($name),
                routine: Routine::$routine,
                parameters: &[$((stringify!($parameter), size_of::<$type>())),*],
                parse_arguments,
                function: pass_return_address,
            };

            fn parse_arguments(values: &[i64]) -> Arguments {
                let &[$($parameter),*] = values else { panic!("{} has other parameters", ENTRY_POINT.name) };
                Arguments {
                    $($parameter: $parameter as $type as _,)*
                    addressing: Addressing::$addressing,
                    has_64_bit_indices: size_of::<Index>() == size_of::<i64>(),
                    ..Arguments::of_types($($types),*)
                }
            }

            /// The return address identifies the caller, and so its cuBLAS. It is passed in the first floating-point
            /// register, which no parameter uses, so that the stack arguments stay where they are.
            #[unsafe(naked)]
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn pass_return_address() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(".cfi_startproc", "movq xmm0, qword ptr [rsp]", "jmp {}", ".cfi_endproc", sym run_call);
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(".cfi_startproc", "fmov d0, x30", "b {}", ".cfi_endproc", sym run_call);
            }

            unsafe extern "C" fn run_call($($parameter: $type,)* return_address: f64) -> Status {
                static CALL_SITES: CallSites = CallSites::new();
                let forward_call = |function: Address| {
                    // SAFETY: `function` is cuBLAS's function of this name, and gets the caller's own arguments.
                    unsafe { std::mem::transmute::<Address, unsafe extern "C" fn($($type),*) -> Status>(function)($($parameter),*) }
                };
                let (values, caller) = ([$($parameter as i64),*], return_address.to_bits() as Address);
                // SAFETY: the caller's arguments are valid as cuBLAS specifies.
                unsafe { dispatch_call(&ENTRY_POINT, &CALL_SITES, caller, &values, &forward_call) }
            }
        }
    };
}

/// Each family is a routine, its addressing, its parameters, and its members. A member has a name, optionally the name of
/// its `_64` form, and its default types of A and B, of C, and of the computation.
macro_rules! define_entry_points {
    ($($routine:ident $addressing:ident $parameters:tt { $($name:ident $(| $name_64:ident)? => $types:tt)* })*) => {
        $($(define_entry_points!(@member $routine $addressing $parameters $types $name $($name_64)?);)*)*

        /// Every exported function.
        pub static ENTRY_POINTS: &[&EntryPoint] = &[$($(&$name::ENTRY_POINT, $(&$name_64::ENTRY_POINT,)?)*)*];
    };
    (@member $routine:ident $addressing:ident $parameters:tt $types:tt $name:ident $($name_64:ident)?) => {
        define_entry_point!($name, i32, $routine, $addressing, $types, $parameters);
        $(define_entry_point!($name_64, i64, $routine, $addressing, $types, $parameters);)?
    };
}

const F16: i32 = CUDA_R_16F;
const BF16: i32 = CUDA_R_16BF;
const F32: i32 = CUDA_R_32F;
const F64: i32 = CUDA_R_64F;
// The complex routines are exported so that they are reported, like any other GEMM that runs on cuBLAS.
const C32: i32 = CUDA_C_32F;
const C64: i32 = CUDA_C_64F;
/// A type that a parameter or a descriptor gives, or that the routine does not have.
const ANY: i32 = -1;

define_entry_points! {
    Gemm Strided (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        lda: Index, b: Address, ldb: Index, beta: Address, c: Address, ldc: Index
    ) {
        cublasSgemm_v2 | cublasSgemm_v2_64 => (F32, F32, F32)
        cublasDgemm_v2 | cublasDgemm_v2_64 => (F64, F64, F64)
        cublasHgemm | cublasHgemm_64 => (F16, F16, F16)
        cublasCgemm_v2 | cublasCgemm_v2_64 => (C32, C32, C32)
        cublasZgemm_v2 | cublasZgemm_v2_64 => (C64, C64, C64)
        cublasCgemm3m | cublasCgemm3m_64 => (C32, C32, C32)
        cublasZgemm3m | cublasZgemm3m_64 => (C64, C64, C64)
    }
    Gemm Strided (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        a_type: i32, lda: Index, b: Address, b_type: i32, ldb: Index, beta: Address, c: Address, c_type: i32,
        ldc: Index
    ) {
        cublasSgemmEx | cublasSgemmEx_64 => (ANY, ANY, F32)
        cublasCgemmEx | cublasCgemmEx_64 => (ANY, ANY, C32)
        cublasCgemm3mEx | cublasCgemm3mEx_64 => (ANY, ANY, C32)
    }
    Gemm Strided (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        a_type: i32, lda: Index, b: Address, b_type: i32, ldb: Index, beta: Address, c: Address, c_type: i32,
        ldc: Index, compute_type: i32, algo: i32
    ) {
        cublasGemmEx | cublasGemmEx_64 => (ANY, ANY, ANY)
    }
    Gemm Strided (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        lda: Index, stride_a: i64, b: Address, ldb: Index, stride_b: i64, beta: Address, c: Address, ldc: Index,
        stride_c: i64, batch_count: Index
    ) {
        cublasSgemmStridedBatched | cublasSgemmStridedBatched_64 => (F32, F32, F32)
        cublasDgemmStridedBatched | cublasDgemmStridedBatched_64 => (F64, F64, F64)
        cublasHgemmStridedBatched | cublasHgemmStridedBatched_64 => (F16, F16, F16)
        cublasCgemmStridedBatched | cublasCgemmStridedBatched_64 => (C32, C32, C32)
        cublasZgemmStridedBatched | cublasZgemmStridedBatched_64 => (C64, C64, C64)
        cublasCgemm3mStridedBatched | cublasCgemm3mStridedBatched_64 => (C32, C32, C32)
    }
    Gemm Strided (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        a_type: i32, lda: Index, stride_a: i64, b: Address, b_type: i32, ldb: Index, stride_b: i64, beta: Address,
        c: Address, c_type: i32, ldc: Index, stride_c: i64, batch_count: Index, compute_type: i32, algo: i32
    ) {
        cublasGemmStridedBatchedEx | cublasGemmStridedBatchedEx_64 => (ANY, ANY, ANY)
    }
    Gemm PointerArray (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        lda: Index, b: Address, ldb: Index, beta: Address, c: Address, ldc: Index, batch_count: Index
    ) {
        cublasSgemmBatched | cublasSgemmBatched_64 => (F32, F32, F32)
        cublasDgemmBatched | cublasDgemmBatched_64 => (F64, F64, F64)
        cublasHgemmBatched | cublasHgemmBatched_64 => (F16, F16, F16)
        cublasCgemmBatched | cublasCgemmBatched_64 => (C32, C32, C32)
        cublasZgemmBatched | cublasZgemmBatched_64 => (C64, C64, C64)
        cublasCgemm3mBatched | cublasCgemm3mBatched_64 => (C32, C32, C32)
    }
    Gemm PointerArray (
        handle: Address, transa: i32, transb: i32, m: Index, n: Index, k: Index, alpha: Address, a: Address,
        a_type: i32, lda: Index, b: Address, b_type: i32, ldb: Index, beta: Address, c: Address, c_type: i32,
        ldc: Index, batch_count: Index, compute_type: i32, algo: i32
    ) {
        cublasGemmBatchedEx | cublasGemmBatchedEx_64 => (ANY, ANY, ANY)
    }
    GroupedGemm PointerArray (
        handle: Address, transa: Address, transb: Address, m: Address, n: Address, k: Address, alpha: Address,
        a: Address, lda: Address, b: Address, ldb: Address, beta: Address, c: Address, ldc: Address,
        group_count: Index, group_size: Address
    ) {
        cublasSgemmGroupedBatched | cublasSgemmGroupedBatched_64 => (F32, F32, F32)
        cublasDgemmGroupedBatched | cublasDgemmGroupedBatched_64 => (F64, F64, F64)
    }
    GroupedGemm PointerArray (
        handle: Address, transa: Address, transb: Address, m: Address, n: Address, k: Address, alpha: Address,
        a: Address, a_type: i32, lda: Address, b: Address, b_type: i32, ldb: Address, beta: Address, c: Address,
        c_type: i32, ldc: Address, group_count: Index, group_size: Address, compute_type: i32
    ) {
        cublasGemmGroupedBatchedEx | cublasGemmGroupedBatchedEx_64 => (ANY, ANY, ANY)
    }
    Gemv Strided (
        handle: Address, trans: i32, m: Index, n: Index, alpha: Address, a: Address, lda: Index, x: Address,
        incx: Index, beta: Address, y: Address, incy: Index
    ) {
        cublasSgemv_v2 | cublasSgemv_v2_64 => (F32, F32, F32)
        cublasDgemv_v2 | cublasDgemv_v2_64 => (F64, F64, F64)
        cublasCgemv_v2 | cublasCgemv_v2_64 => (C32, C32, C32)
        cublasZgemv_v2 | cublasZgemv_v2_64 => (C64, C64, C64)
    }
    Gemv Strided (
        handle: Address, trans: i32, m: Index, n: Index, alpha: Address, a: Address, lda: Index, stride_a: i64,
        x: Address, incx: Index, stride_x: i64, beta: Address, y: Address, incy: Index, stride_y: i64,
        batch_count: Index
    ) {
        cublasSgemvStridedBatched | cublasSgemvStridedBatched_64 => (F32, F32, F32)
        cublasDgemvStridedBatched | cublasDgemvStridedBatched_64 => (F64, F64, F64)
        cublasHSHgemvStridedBatched | cublasHSHgemvStridedBatched_64 => (F16, F16, F32)
        cublasHSSgemvStridedBatched | cublasHSSgemvStridedBatched_64 => (F16, F32, F32)
        cublasTSTgemvStridedBatched | cublasTSTgemvStridedBatched_64 => (BF16, BF16, F32)
        cublasTSSgemvStridedBatched | cublasTSSgemvStridedBatched_64 => (BF16, F32, F32)
        cublasCgemvStridedBatched | cublasCgemvStridedBatched_64 => (C32, C32, C32)
        cublasZgemvStridedBatched | cublasZgemvStridedBatched_64 => (C64, C64, C64)
    }
    Gemv PointerArray (
        handle: Address, trans: i32, m: Index, n: Index, alpha: Address, a: Address, lda: Index, x: Address,
        incx: Index, beta: Address, y: Address, incy: Index, batch_count: Index
    ) {
        cublasSgemvBatched | cublasSgemvBatched_64 => (F32, F32, F32)
        cublasDgemvBatched | cublasDgemvBatched_64 => (F64, F64, F64)
        cublasHSHgemvBatched | cublasHSHgemvBatched_64 => (F16, F16, F32)
        cublasHSSgemvBatched | cublasHSSgemvBatched_64 => (F16, F32, F32)
        cublasTSTgemvBatched | cublasTSTgemvBatched_64 => (BF16, BF16, F32)
        cublasTSSgemvBatched | cublasTSSgemvBatched_64 => (BF16, F32, F32)
        cublasCgemvBatched | cublasCgemvBatched_64 => (C32, C32, C32)
        cublasZgemvBatched | cublasZgemvBatched_64 => (C64, C64, C64)
    }
    Matmul Strided (
        handle: Address, compute_desc: Address, alpha: Address, a: Address, a_desc: Address, b: Address,
        b_desc: Address, beta: Address, c: Address, c_desc: Address, d: Address, d_desc: Address, algo: Address,
        workspace: Address, workspace_size_in_bytes: usize, stream: Address
    ) {
        cublasLtMatmul => (ANY, ANY, ANY)
    }
    SetWorkspace Strided (
        handle: Address, workspace: Address, workspace_size_in_bytes: usize
    ) {
        cublasSetWorkspace_v2 => (ANY, ANY, ANY)
    }
    ResetWorkspace Strided (
        handle: Address, stream: Address
    ) {
        cublasSetStream_v2 => (ANY, ANY, ANY)
    }
    ResetWorkspace Strided (
        handle: Address
    ) {
        cublasDestroy_v2 => (ANY, ANY, ANY)
    }
}
