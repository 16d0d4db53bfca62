//! `cublasLtMatmul`.

use gemm_bi::{Activation, ElementType, GemmDescriptor, Layout, Order};

use super::arguments::{Address, Arguments};
use super::gemm::{Addressing, Gemm, Matrix, Scalar};
use super::numerics::{Modes, get_element_type};
use super::operands::{add_batch, check_at_least, check_gemm, check_not_null, is_transposed, read_scalar};
use super::rejection::{Rejection, Result};
use crate::constants::*;

const WORKSPACE_ALIGNMENT: usize = 256;
/// The stride of 128 × 128 block scales is a multiple of this.
const BLOCK_SCALE_PADDING: usize = 4;
/// The default of an attribute that holds a `cudaDataType`.
const UNSET_TYPE: i32 = -1;

/// Reads the attributes of cuBLASLt's opaque descriptors. Each read takes about 20 ns, so the mapping reads only the
/// attributes that can affect the call.
pub trait Descriptors {
    /// Fills `value` with an attribute of a `cublasLtMatmulDesc_t`. It stays 0 if the library lacks that attribute.
    fn read_matmul_attribute(&self, descriptor: Address, attribute: i32, value: &mut [u8]);

    /// The same for a `cublasLtMatrixLayout_t`.
    fn read_layout_attribute(&self, descriptor: Address, attribute: i32, value: &mut [u8]);

    /// The result of `cublasLtGetVersion`.
    fn get_version(&self) -> usize;
}

/// One descriptor's attributes.
struct Attributes<F>(F);

impl<F: Fn(i32, &mut [u8])> Attributes<F> {
    fn read<const BYTES: usize>(&self, attribute: i32) -> [u8; BYTES] {
        let mut value = [0; BYTES];
        self.0(attribute, &mut value);
        value
    }

    fn get_i32(&self, attribute: i32) -> i32 {
        i32::from_ne_bytes(self.read(attribute))
    }

    fn get_i64(&self, attribute: i32) -> i64 {
        i64::from_ne_bytes(self.read(attribute))
    }

    fn get_address(&self, attribute: i32) -> Address {
        Address::from_ne_bytes(self.read(attribute))
    }

    /// Rejects the call if any of these 64-bit attributes is set.
    fn reject_attributes(&self, attributes: &[(i32, &str)]) -> Result<()> {
        let set = attributes.iter().find(|(attribute, _)| self.get_i64(*attribute) != 0);
        set.map_or(Ok(()), |(_, name)| Err(Rejection::unsupported(format_args!("CUBLASLT_MATMUL_DESC_{name}"))))
    }
}

/// A mapped `cublasLtMatmul`.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    /// `None` is a quick return.
    pub gemm: Option<Gemm>,
    /// The number of SMs to use, or 0 for all.
    pub sm_count_target: i32,
}

/// Describes a matrix as it is stored. Only C may have a leading dimension of 0, which broadcasts it.
fn read_matrix(descriptors: &impl Descriptors, name: &str, descriptor: Address, address: Address) -> Result<Matrix> {
    (descriptor != 0).ok_or_else(|| Rejection::invalid(&format!("{name}desc"), "null", "a matrix layout"))?;
    let attributes =
        Attributes(|attribute, value: &mut [u8]| descriptors.read_layout_attribute(descriptor, attribute, value));
    let name_attribute =
        |rejection: Rejection| Rejection { cause: format!("in {name}desc, {}", rejection.cause), ..rejection };
    let element = get_element_type(name, attributes.get_i32(CUBLASLT_MATRIX_LAYOUT_TYPE))?;
    let read_layout = || {
        let addressing = match attributes.get_i32(CUBLASLT_MATRIX_LAYOUT_BATCH_MODE) {
            CUBLASLT_BATCH_MODE_STRIDED => Addressing::Strided,
            CUBLASLT_BATCH_MODE_POINTER_ARRAY => Addressing::PointerArray,
            mode => return Err(Rejection::unsupported(format_args!("batch mode {mode}"))),
        };
        let order = match attributes.get_i32(CUBLASLT_MATRIX_LAYOUT_ORDER) {
            CUBLASLT_ORDER_COL => Order::ColMajor,
            CUBLASLT_ORDER_ROW => Order::RowMajor,
            order => return Err(Rejection::unsupported(format_args!("order {order}"))),
        };
        let rows = check_at_least("rows", attributes.get_i64(CUBLASLT_MATRIX_LAYOUT_ROWS), 0)?;
        let cols = check_at_least("cols", attributes.get_i64(CUBLASLT_MATRIX_LAYOUT_COLS), 0)?;
        let (dense, leading) = (Layout::dense(rows, cols, order), attributes.get_i64(CUBLASLT_MATRIX_LAYOUT_LD));
        let is_unused = dense.lines() <= 1 || name == "C" && leading == 0;
        let layout = dense.with_leading(check_at_least("ld", leading, if is_unused { 0 } else { dense.leading })?);
        let batch =
            check_at_least("the batch count", attributes.get_i32(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT).into(), 0)?;
        let is_strided = batch > 1 && addressing == Addressing::Strided;
        let stride = if is_strided { attributes.get_i64(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) } else { 0 };
        Ok(Matrix { address, element, layout: add_batch(layout, batch, ("batch offset", stride))?, addressing })
    };
    read_layout().map_err(name_attribute)
}

fn check_shape(name: &str, matrix: &Matrix, [batch, rows, cols]: [usize; 3]) -> Result<()> {
    let layout = matrix.layout;
    ([layout.batch, layout.rows, layout.cols] == [batch, rows, cols]).ok_or_else(|| {
        let actual = format_args!("a batch of {}, each {} × {}", layout.batch, layout.rows, layout.cols);
        Rejection::invalid(name, actual, format_args!("a batch of {batch}, each {rows} × {cols}"))
    })
}

/// Maps `D = act(alpha·op(A)·op(B) + beta·C + bias)`. The algorithm is ignored, since no schedule changes a bit.
///
/// # Safety
///
/// In a host pointer mode, alpha and beta must be null or point to values of the scale type.
pub unsafe fn map_matmul(modes: &Modes, descriptors: &impl Descriptors, arguments: &Arguments) -> Result<Matmul> {
    if arguments.handle == 0 {
        return Err(Rejection { status: CUBLAS_STATUS_NOT_INITIALIZED, cause: "lightHandle is null".into() });
    }
    let descriptor = check_not_null("computeDesc", arguments.compute_desc)?;
    let attributes =
        Attributes(|attribute, value: &mut [u8]| descriptors.read_matmul_attribute(descriptor, attribute, value));
    if arguments.workspace_size_in_bytes > 0
        && !check_not_null("workspace", arguments.workspace)?.is_multiple_of(WORKSPACE_ALIGNMENT)
    {
        return Err(Rejection::invalid("workspace", "misaligned", format_args!("a multiple of {WORKSPACE_ALIGNMENT}")));
    }
    let apply_operation = |parameter, attribute, matrix: Matrix| {
        is_transposed(parameter, attributes.get_i32(attribute).into())
            .map(|transposes| if transposes { matrix.transposed() } else { matrix })
    };
    let a = read_matrix(descriptors, "A", arguments.a_desc, arguments.a)?;
    let b = read_matrix(descriptors, "B", arguments.b_desc, arguments.b)?;
    let a = apply_operation("transa", CUBLASLT_MATMUL_DESC_TRANSA, a)?;
    let b = apply_operation("transb", CUBLASLT_MATMUL_DESC_TRANSB, b)?;
    let d = read_matrix(descriptors, "D", arguments.d_desc, arguments.d)?;
    let c = match arguments.c_desc {
        c_desc if c_desc == 0 || c_desc == arguments.d_desc => Matrix { address: arguments.c, ..d },
        c_desc => read_matrix(descriptors, "C", c_desc, arguments.c)?,
    };
    let (Layout { rows: m, cols: n, batch, .. }, k) = (d.layout, a.layout.cols);
    check_shape("op(A)", &a, [batch, m, k])?;
    check_shape("op(B)", &b, [batch, k, n])?;
    check_shape("C", &c, [batch, m, n])?;
    reject_unsupported_attributes(&attributes, descriptors.get_version(), &d)?;

    let compute_type = attributes.get_i32(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
    let numerics = modes.select_numerics(compute_type, [a.element, b.element, d.element], true)?;
    let scale_type = get_element_type("scale type", attributes.get_i32(CUBLASLT_MATMUL_DESC_SCALE_TYPE))?;
    if scale_type != numerics.scalar {
        let expected = format_args!("{} for these types with compute type {compute_type}", numerics.scalar);
        return Err(Rejection::invalid("the scale type", scale_type, expected));
    }
    let mut gemm = Gemm { c: Some(c), ..Gemm::new(numerics.math, [Scalar::Host(1.0), Scalar::Host(0.0)], [a, b, d]) };
    // SAFETY: the caller guarantees that host scalars are valid.
    unsafe { add_scalars(&mut gemm, &attributes, arguments, scale_type) }?;
    add_epilogue(&mut gemm, &attributes, c.element)?;
    // A column-major D is a row-major program's transpose, unless the block scales show which operand has the tokens.
    let transposes = add_scales(&mut gemm, &attributes)?.unwrap_or(d.layout.order == Order::ColMajor);
    let gemm = check_gemm(gemm, ["A", "B", "C", "D"])?;
    if gemm.is_some_and(|gemm| gemm.c.is_some()) && c.element != d.element {
        return Err(Rejection::unsupported(format_args!("adding {} C to {} D", c.element, d.element)));
    }
    Ok(Matmul {
        gemm: if transposes { gemm.map(Gemm::transposed) } else { gemm },
        sm_count_target: attributes.get_i32(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET),
    })
}

fn reject_unsupported_attributes(
    attributes: &Attributes<impl Fn(i32, &mut [u8])>,
    version: usize,
    d: &Matrix,
) -> Result<()> {
    if attributes.get_i32(CUBLASLT_MATMUL_DESC_TRANSC) != CUBLAS_OP_N {
        return Err(Rejection::unsupported("transposing C"));
    }
    if attributes.get_i32(CUBLASLT_MATMUL_DESC_FILL_MODE) != CUBLAS_FILL_MODE_FULL {
        return Err(Rejection::unsupported("a triangular fill mode"));
    }
    attributes.reject_attributes(&[
        (CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, "C_SCALE_POINTER"),
        (CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, "D_SCALE_POINTER"),
        (CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, "AMAX_D_POINTER"),
    ])?;
    if d.element.is_fp8() {
        attributes.reject_attributes(&[(CUBLASLT_MATMUL_DESC_D_OUT_SCALE_POINTER, "D_OUT_SCALE_POINTER")])?;
    }
    if version < 130_000 {
        attributes.reject_attributes(&[
            (CUBLASLT_MATMUL_DESC_ATOMIC_SYNC_IN_COUNTERS_POINTER, "ATOMIC_SYNC_IN_COUNTERS_POINTER"),
            (CUBLASLT_MATMUL_DESC_ATOMIC_SYNC_OUT_COUNTERS_POINTER, "ATOMIC_SYNC_OUT_COUNTERS_POINTER"),
        ])?;
    } else if d.layout.batch > 1 {
        attributes.reject_attributes(&[
            (CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE, "ALPHA_BATCH_STRIDE"),
            (CUBLASLT_MATMUL_DESC_BETA_BATCH_STRIDE, "BETA_BATCH_STRIDE"),
        ])?;
    }
    Ok(())
}

/// Sets alpha and beta. A vector of alphas becomes the scales of D's rows.
unsafe fn add_scalars(
    gemm: &mut Gemm,
    attributes: &Attributes<impl Fn(i32, &mut [u8])>,
    arguments: &Arguments,
    element: ElementType,
) -> Result<()> {
    let mode = attributes.get_i32(CUBLASLT_MATMUL_DESC_POINTER_MODE);
    let is_on_device = mode == CUBLAS_POINTER_MODE_DEVICE;
    // SAFETY: it is called only for scalars, which are of the scale type.
    let read = |parameter, address| unsafe { read_scalar(parameter, address, element, is_on_device) };
    match mode {
        CUBLAS_POINTER_MODE_HOST | CUBLAS_POINTER_MODE_DEVICE => {
            (gemm.alpha, gemm.beta) = (read("alpha", arguments.alpha)?, read("beta", arguments.beta)?);
        }
        CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO | CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST
            if gemm.a.element.is_quantised() && element == ElementType::F32 =>
        {
            let Layout { rows, batch, .. } = gemm.d.layout;
            let stride = ("alpha batch stride", attributes.get_i64(CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE));
            let layout = add_batch(Layout::row_major(1, rows), batch, stride)?;
            gemm.scales[0] = Some(Matrix::new(check_not_null("alpha", arguments.alpha)?, element, layout));
            if mode == CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST {
                gemm.beta = read("beta", arguments.beta)?;
            }
        }
        _ => return Err(Rejection::unsupported(format_args!("pointer mode {mode} with {} inputs", gemm.a.element))),
    }
    Ok(())
}

fn add_epilogue(gemm: &mut Gemm, attributes: &Attributes<impl Fn(i32, &mut [u8])>, c_type: ElementType) -> Result<()> {
    let (epilogue, d) = (attributes.get_i32(CUBLASLT_MATMUL_DESC_EPILOGUE), gemm.d);
    gemm.activation = match epilogue {
        CUBLASLT_EPILOGUE_DEFAULT | CUBLASLT_EPILOGUE_BIAS => Activation::Identity,
        CUBLASLT_EPILOGUE_RELU | CUBLASLT_EPILOGUE_RELU_BIAS => Activation::Relu,
        CUBLASLT_EPILOGUE_GELU
        | CUBLASLT_EPILOGUE_GELU_BIAS
        | CUBLASLT_EPILOGUE_GELU_AUX
        | CUBLASLT_EPILOGUE_GELU_AUX_BIAS => Activation::GeluTanh,
        _ => return Err(Rejection::unsupported(format_args!("epilogue {epilogue}"))),
    };
    let get_type = |parameter, attribute, default| match attributes.get_i32(attribute) {
        UNSET_TYPE => Ok(default),
        data_type => get_element_type(parameter, data_type),
    };
    let read_batch = |layout, parameter, attribute| match d.layout.batch {
        1 => Ok(layout),
        batch => add_batch(layout, batch, (parameter, attributes.get_i64(attribute))),
    };
    if epilogue & CUBLASLT_EPILOGUE_BIAS != 0 {
        let default_type = match (gemm.a.element, d.element) {
            (ElementType::S8, _) => ElementType::F32,
            (input, _) if input.is_fp8() && c_type == ElementType::F16 => ElementType::F16,
            (input, _) if input.is_fp8() => ElementType::Bf16,
            (_, output) => output,
        };
        let layout = Layout::dense(d.layout.rows, 1, Order::ColMajor);
        gemm.bias = Some(Matrix::new(
            check_not_null("the bias pointer", attributes.get_address(CUBLASLT_MATMUL_DESC_BIAS_POINTER))?,
            get_type("bias", CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, default_type)?,
            read_batch(layout, "bias batch stride", CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE)?,
        ));
    }
    if matches!(epilogue, CUBLASLT_EPILOGUE_GELU_AUX | CUBLASLT_EPILOGUE_GELU_AUX_BIAS) {
        attributes.reject_attributes(&[
            (CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_POINTER, "EPILOGUE_AUX_SCALE_POINTER"),
            (CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER, "EPILOGUE_AUX_AMAX_POINTER"),
        ])?;
        let element = get_type("auxiliary output", CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, d.element)?;
        if element != d.element || element.is_fp8() || d.layout.order == Order::RowMajor {
            let feature = format_args!("{element} auxiliary output for a {} {} D", d.layout.order, d.element);
            return Err(Rejection::unsupported(feature));
        }
        let leading = attributes.get_i64(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
        let layout = d.layout.with_leading(check_at_least("the auxiliary ld", leading, d.layout.rows)?);
        gemm.pre_activation = Some(Matrix::new(
            check_not_null("the auxiliary pointer", attributes.get_address(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER))?,
            element,
            read_batch(layout, "auxiliary batch stride", CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE)?,
        ));
    }
    Ok(())
}

/// Adds the fp8 scales of A and B. For block scales, it returns whether the GEMM must be transposed, since gemm-bi
/// scales A by 1 × 128 blocks and B by 128 × 128 blocks.
fn add_scales(gemm: &mut Gemm, attributes: &Attributes<impl Fn(i32, &mut [u8])>) -> Result<Option<bool>> {
    let addresses = [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER]
        .map(|attribute| attributes.get_address(attribute));
    if !gemm.a.element.is_fp8() {
        let expected = format_args!("null for {} inputs", gemm.a.element);
        return (addresses == [0, 0])
            .ok_or_else(|| Rejection::invalid("a scale pointer", "set", expected))
            .map(|()| None);
    }
    let modes = [CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE]
        .map(|attribute| attributes.get_i32(attribute));
    let Layout { rows, cols, batch, .. } = gemm.d.layout;
    let block_count = gemm.a.layout.cols.div_ceil(GemmDescriptor::BLOCK);
    // Each layout of block scales is that of A, or of B's transpose.
    let describe = |index: usize| {
        let extent = [rows, cols][index];
        let layout = match modes[index] {
            CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F => Layout::row_major(1, 1),
            CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F => Layout::row_major(1, extent),
            CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F => Layout::dense(extent, block_count, Order::ColMajor),
            _ => Layout::row_major(extent.div_ceil(GemmDescriptor::BLOCK), block_count)
                .with_leading(block_count.next_multiple_of(BLOCK_SCALE_PADDING)),
        };
        (addresses[index] != 0).then(|| Matrix::new(addresses[index], ElementType::F32, layout))
    };
    const SCALAR: i32 = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    const OUTER: i32 = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    const VECTOR: i32 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    const BLOCK: i32 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    match modes {
        // cuBLAS does not document where a batch's further scales are.
        _ if batch > 1 && modes != [SCALAR; 2] => {
            Err(Rejection::unsupported("a batch with vectors or blocks of scales"))
        }
        [SCALAR | OUTER, SCALAR | OUTER] if gemm.scales[0].is_none() || addresses[0] == 0 => {
            gemm.scales = [gemm.scales[0].or(describe(0)), describe(1)];
            Ok(None)
        }
        [SCALAR | OUTER, SCALAR | OUTER] => Err(Rejection::unsupported("a vector of alphas with a scale for A")),
        [VECTOR, BLOCK] | [BLOCK, VECTOR] => {
            addresses.into_iter().try_for_each(|address| check_not_null("a block scale pointer", address).map(drop))?;
            gemm.block_scales = [describe(0), describe(1).map(Matrix::transposed)];
            Ok(Some(modes[1] == VECTOR))
        }
        [a_mode, b_mode] => Err(Rejection::unsupported(format_args!("scale mode {a_mode} for A with {b_mode} for B"))),
    }
}
