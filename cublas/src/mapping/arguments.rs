//! One form for the arguments of every entry point.

use super::gemm::Addressing;
use crate::constants::*;

/// A host or device pointer, or a handle.
pub type Address = usize;

/// The parameters of all entry points, under the headers' names. Those that an entry point lacks have the values that
/// its name implies.
///
/// In a grouped call, `transa`, `transb`, the extents and the leading dimensions hold the addresses of host arrays.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "cuBLAS documents them")]
pub struct Arguments {
    pub handle: Address,
    pub transa: i64,
    pub transb: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub alpha: Address,
    pub beta: Address,
    pub a: Address,
    pub b: Address,
    pub c: Address,
    pub a_type: i32,
    pub b_type: i32,
    pub c_type: i32,
    pub lda: i64,
    pub ldb: i64,
    pub ldc: i64,
    pub stride_a: i64,
    pub stride_b: i64,
    pub stride_c: i64,
    pub batch_count: i64,
    pub group_count: i64,
    pub group_size: Address,
    pub compute_type: i32,
    pub algo: i64,

    pub trans: i64,
    pub x: Address,
    pub y: Address,
    pub incx: i64,
    pub incy: i64,
    pub stride_x: i64,
    pub stride_y: i64,

    pub compute_desc: Address,
    pub a_desc: Address,
    pub b_desc: Address,
    pub c_desc: Address,
    pub d: Address,
    pub d_desc: Address,
    pub workspace: Address,
    pub workspace_size_in_bytes: usize,
    pub stream: Address,

    /// How the operands' addresses locate their matrices.
    pub addressing: Addressing,
    /// Whether it is a `_64` entry point, whose arrays of extents hold `int64_t`.
    pub has_64_bit_indices: bool,
}

impl Arguments {
    /// The defaults of a routine whose name gives its types. Its compute type is a `cudaDataType`, which follows the
    /// handle's math mode.
    pub fn of_types(input_type: i32, c_type: i32, compute_type: i32) -> Self {
        Self {
            a_type: input_type,
            b_type: input_type,
            c_type,
            compute_type,
            batch_count: 1,
            algo: CUBLAS_GEMM_DEFAULT.into(),
            ..Self::default()
        }
    }
}
