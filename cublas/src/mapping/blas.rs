//! The routines that take a `cublasHandle_t`: GEMM, grouped GEMM and GEMV.
//!
//! # Safety
//!
//! Each function reads the host pointers among its arguments, which must be null or valid as cuBLAS specifies.

use gemm_bi::{ElementType, Layout, MathMode, Order};

use super::arguments::{Address, Arguments};
use super::gemm::{Addressing, Gemm, Matrix, Scalar};
use super::numerics::{Modes, Numerics, get_element_type};
use super::operands::{add_batch, check_at_least, check_gemm, check_not_null, is_transposed, read_host, read_scalar};
use super::rejection::{Rejection, Result};
use crate::constants::*;

const VECTOR_BYTES: usize = 16;

fn select_types(modes: &Modes, arguments: &Arguments) -> Result<([ElementType; 3], Numerics)> {
    let types = [
        get_element_type("A", arguments.a_type)?,
        get_element_type("B", arguments.b_type)?,
        get_element_type("C", arguments.c_type)?,
    ];
    Ok((types, modes.select_numerics(arguments.compute_type, types, false)?))
}

unsafe fn read_scalars(modes: &Modes, arguments: &Arguments, element: ElementType) -> Result<[Scalar; 2]> {
    let is_on_device = modes.pointer_mode == CUBLAS_POINTER_MODE_DEVICE;
    // SAFETY: in host mode, alpha and beta are host values of the compute type's scalar type.
    let read = |parameter, address| unsafe { read_scalar(parameter, address, element, is_on_device) };
    Ok([read("alpha", arguments.alpha)?, read("beta", arguments.beta)?])
}

/// The layout of `op(X)`, which is `rows × cols`, for a column-major X.
fn describe_matrix(rows: usize, cols: usize, is_transposed: bool, (parameter, leading): (&str, i64)) -> Result<Layout> {
    let dense = Layout::dense(rows, cols, if is_transposed { Order::RowMajor } else { Order::ColMajor });
    Ok(dense.with_leading(check_at_least(parameter, leading, dense.leading.max(1))?))
}

/// The host cannot read a pointer array. For 16-bit and TF32 GEMMs, cuBLAS requires its addresses to be multiples of 16
/// bytes if k elements are. This relies on that only if the leading dimensions are too, as in cuBLAS's vectorized kernels.
fn infer_pointer_alignment(math: MathMode, matrices @ [a, ..]: &[Matrix; 3]) -> Option<usize> {
    let is_aligned = |matrix: &Matrix, length: usize| length.is_multiple_of(VECTOR_BYTES / matrix.element.size());
    let has_aligned_extents = a.layout.cols > 0
        && is_aligned(a, a.layout.cols)
        && matrices.iter().all(|matrix| is_aligned(matrix, matrix.layout.leading));
    let uses_tensor_cores = matches!(math, MathMode::TensorCore | MathMode::Tf32);
    (a.addressing == Addressing::PointerArray && uses_tensor_cores && has_aligned_extents).then_some(VECTOR_BYTES)
}

/// Maps `C = alpha·op(A)·op(B) + beta·C`, alone or in a batch. `None` is a quick return.
///
/// # Safety
///
/// See the module.
pub unsafe fn map_gemm(modes: &Modes, arguments: &Arguments) -> Result<Option<Gemm>> {
    let Arguments { addressing, algo, .. } = *arguments;
    let transposes_a = is_transposed("transa", arguments.transa)?;
    let transposes_b = is_transposed("transb", arguments.transb)?;
    let m = check_at_least("m", arguments.m, 0)?;
    let n = check_at_least("n", arguments.n, 0)?;
    let k = check_at_least("k", arguments.k, 0)?;
    let a = describe_matrix(m, k, transposes_a, ("lda", arguments.lda))?;
    let b = describe_matrix(k, n, transposes_b, ("ldb", arguments.ldb))?;
    let c = describe_matrix(m, n, false, ("ldc", arguments.ldc))?;
    let batch = check_at_least("batchCount", arguments.batch_count, 0)?;
    // On sm_80 and newer, a valid algorithm has no effect.
    matches!(
        i32::try_from(algo),
        Ok(
            CUBLAS_GEMM_DEFAULT..=CUBLAS_GEMM_ALGO23
            | CUBLAS_GEMM_DEFAULT_TENSOR_OP..=CUBLAS_GEMM_ALGO15_TENSOR_OP
            | CUBLAS_GEMM_AUTOTUNE,
        )
    )
    .ok_or_else(|| Rejection::invalid("algo", algo, "a cublasGemmAlgo_t"))?;
    let ([a_type, b_type, c_type], numerics) = select_types(modes, arguments)?;
    let describe_batch = |address, element, layout, stride| -> Result<Matrix> {
        Ok(Matrix { address, element, layout: add_batch(layout, batch, stride)?, addressing })
    };
    let matrices = [
        describe_batch(arguments.a, a_type, a, ("strideA", arguments.stride_a))?,
        describe_batch(arguments.b, b_type, b, ("strideB", arguments.stride_b))?,
        describe_batch(arguments.c, c_type, c, ("strideC", arguments.stride_c))?,
    ];
    if matrices[2].layout.is_empty() {
        return Ok(None);
    }
    // SAFETY: the caller guarantees that the host pointers are valid.
    let scalars = unsafe { read_scalars(modes, arguments, numerics.scalar) }?;
    let pointer_alignment = infer_pointer_alignment(numerics.math, &matrices);
    let gemm = Gemm { pointer_alignment, ..Gemm::new(numerics.math, scalars, matrices) };
    Ok(check_gemm(gemm, ["A", "B", "C", "C"])?.map(Gemm::transposed))
}

/// Maps each group to a batch. A rejection of any group rejects the call.
///
/// # Safety
///
/// See the module.
pub unsafe fn map_grouped_gemm(modes: &Modes, arguments: &Arguments) -> Result<Vec<Gemm>> {
    let group_count = check_at_least("group_count", arguments.group_count, 0)?;
    if modes.pointer_mode != CUBLAS_POINTER_MODE_HOST {
        return Err(Rejection::unsupported("CUBLAS_POINTER_MODE_DEVICE in a grouped GEMM"));
    }
    let scalar_bytes = select_types(modes, arguments)?.1.scalar.size();
    let (mut gemms, mut first_problem) = (Vec::new(), 0usize);
    for group in 0..group_count {
        let read_integer = |parameter, array: i64, is_64_bit: bool| {
            let array = array as Address;
            // SAFETY: each host array has `group_count` elements of this width.
            unsafe {
                if is_64_bit {
                    read_host(parameter, array, group)
                } else {
                    read_host::<i32>(parameter, array, group).map(i64::from)
                }
            }
        };
        let read_index = |parameter, array| read_integer(parameter, array, arguments.has_64_bit_indices);
        let locate_scalar = |parameter, array| check_not_null(parameter, array).map(|_| array + group * scalar_bytes);
        let locate_pointers = |array: Address| match array {
            0 => 0,
            _ => array.wrapping_add(first_problem.wrapping_mul(size_of::<Address>())),
        };
        let group_size = read_index("group_size", arguments.group_size as i64)?;
        let batch = Arguments {
            transa: read_integer("transa_array", arguments.transa, false)?,
            transb: read_integer("transb_array", arguments.transb, false)?,
            m: read_index("m_array", arguments.m)?,
            n: read_index("n_array", arguments.n)?,
            k: read_index("k_array", arguments.k)?,
            lda: read_index("lda_array", arguments.lda)?,
            ldb: read_index("ldb_array", arguments.ldb)?,
            ldc: read_index("ldc_array", arguments.ldc)?,
            alpha: locate_scalar("alpha_array", arguments.alpha)?,
            beta: locate_scalar("beta_array", arguments.beta)?,
            a: locate_pointers(arguments.a),
            b: locate_pointers(arguments.b),
            c: locate_pointers(arguments.c),
            batch_count: group_size,
            ..*arguments
        };
        first_problem = first_problem.wrapping_add(check_at_least("group_size", group_size, 0)?);
        // SAFETY: alpha and beta point into their host arrays.
        gemms.extend(unsafe { map_gemm(modes, &batch) }?);
    }
    Ok(gemms)
}

/// Maps `y = alpha·op(A)·x + beta·y` to the GEMM with `n = 1`, whose bits it has. `None` is a quick return.
///
/// # Safety
///
/// See the module.
pub unsafe fn map_gemv(modes: &Modes, arguments: &Arguments) -> Result<Option<Gemm>> {
    let transposes = is_transposed("trans", arguments.trans)?;
    let (m, n) = (check_at_least("m", arguments.m, 0)?, check_at_least("n", arguments.n, 0)?);
    let stored = describe_matrix(m, n, false, ("lda", arguments.lda))?;
    for (parameter, increment) in [("incx", arguments.incx), ("incy", arguments.incy)] {
        (increment != 0).ok_or_else(|| Rejection::invalid(parameter, 0, "nonzero"))?;
    }
    let batch = check_at_least("batchCount", arguments.batch_count, 0)?;
    let ([a_type, x_type, y_type], numerics) = select_types(modes, arguments)?;
    // Unlike GEMM with k = 0, this does not scale y.
    if stored.is_empty() || batch == 0 {
        return Ok(None);
    }
    // SAFETY: the caller guarantees that the host pointers are valid.
    let scalars = unsafe { read_scalars(modes, arguments, numerics.scalar) }?;
    let describe_vector = |address, element, length: usize, increment: i64, stride| -> Result<Matrix> {
        let is_reversed = increment < 0 && length > 1;
        let is_single = batch == 1 && arguments.addressing == Addressing::Strided;
        if is_reversed && !(is_single && matches!(element, ElementType::F32 | ElementType::F64)) {
            return Err(Rejection::unsupported("a negative increment in a batched GEMV"));
        }
        let layout = match increment.unsigned_abs() as usize {
            spacing @ 2.. if length > 1 => Layout::row_major(length, 1).with_leading(spacing),
            _ => Layout::dense(length, 1, Order::ColMajor),
        };
        let addressing = if is_reversed { Addressing::Reversed } else { arguments.addressing };
        Ok(Matrix { address, element, layout: add_batch(layout, batch, stride)?, addressing })
    };
    let a = add_batch(if transposes { stored.transposed() } else { stored }, batch, ("strideA", arguments.stride_a))?;
    let matrices = [
        Matrix { address: arguments.a, element: a_type, layout: a, addressing: arguments.addressing },
        describe_vector(arguments.x, x_type, a.cols, arguments.incx, ("stridex", arguments.stride_x))?,
        describe_vector(arguments.y, y_type, a.rows, arguments.incy, ("stridey", arguments.stride_y))?,
    ];
    Ok(check_gemm(Gemm::new(numerics.math, scalars, matrices), ["A", "x", "y", "y"])?.map(Gemm::transposed))
}
