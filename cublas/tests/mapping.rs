//! The argument mapping, on the CPU reference.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{Activation, Generation, Layout, MathMode};
use gemm_bi_cublas::constants::*;
use gemm_bi_cublas::entry_points::{ENTRY_POINTS, Routine};
use gemm_bi_cublas::mapping::gemm::{Addressing, Gemm, Matrix, Scalar};
use gemm_bi_cublas::mapping::lt::Descriptors;
use gemm_bi_cublas::mapping::numerics::Modes;
use gemm_bi_cublas::mapping::rejection::Rejection;
use gemm_bi_cublas::mapping::{blas, lt};

use crate::Suite;
use crate::case::{Attributes, Case, is_complex, list_served_entry_points};
use crate::cublas::{Cublas, find_entry_point};
use crate::oracle::Operand;

/// The host never dereferences a device address.
const FAKE_BASE: usize = 1 << 40;

pub fn add_tests(suite: &mut Suite) {
    for entry_point in list_served_entry_points() {
        let case_count = if entry_point.routine == Routine::Matmul { 1500 } else { 60 };
        suite.add(format!("mapping::{}", entry_point.name), true, move || {
            (0..case_count).try_for_each(|seed| {
                let case = Case::generate(entry_point, seed, FAKE_BASE);
                check_mapped_gemms(&case, map_case(&case, Modes::default())).with_context(|| case.describe())
            })
        });
    }
    let cublas = suite.cublas;
    suite.add("mapping::real_descriptors", cublas.is_some(), move || check_real_descriptors(cublas.unwrap()));
    suite.add("mapping::invalid_arguments", true, check_invalid_arguments);
    suite.add("mapping::null_pointers", true, check_null_pointers);
    suite.add("mapping::unsupported_blas_calls", true, check_unsupported_blas_calls);
    suite.add("mapping::rejected_attributes", true, check_rejected_attributes);
    suite.add("mapping::environment_overrides", true, check_environment_overrides);
    suite.add("mapping::extreme_arguments", true, check_extreme_arguments);
}

/// Descriptors whose addresses are their indices plus one, with cuBLASLt's defaults.
struct FakeDescriptors<'a>(Vec<&'a Attributes>);

impl Descriptors for FakeDescriptors<'_> {
    fn read_matmul_attribute(&self, descriptor: usize, attribute: i32, value: &mut [u8]) {
        let default = match attribute {
            CUBLASLT_MATMUL_DESC_FILL_MODE => Some(CUBLAS_FILL_MODE_FULL),
            CUBLASLT_MATMUL_DESC_EPILOGUE => Some(CUBLASLT_EPILOGUE_DEFAULT),
            CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE | CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE => Some(-1),
            _ => None,
        };
        default.inspect(|default| value.copy_from_slice(&default.to_ne_bytes()));
        self.read_layout_attribute(descriptor, attribute, value);
    }

    fn read_layout_attribute(&self, descriptor: usize, attribute: i32, value: &mut [u8]) {
        self.0[descriptor - 1].get(&attribute).inspect(|stored| value.copy_from_slice(stored));
    }

    fn get_version(&self) -> usize {
        130_000
    }
}

/// Panics if cuBLASLt has an attribute that has another size than the mapping reads.
struct RealDescriptors(&'static Cublas);

impl RealDescriptors {
    fn read_attribute(&self, name: &str, descriptor: usize, attribute: i32, value: &mut [u8]) {
        let mut size = 0usize;
        let mut call_getter = |value: &mut [u8]| {
            let (buffer, size) = (value.as_mut_ptr().expose_provenance(), (&raw mut size).expose_provenance());
            // SAFETY: the descriptor is alive, and the buffer and the size are writable.
            unsafe {
                self.0.call(name, &[descriptor, attribute as usize, buffer, value.len(), size].map(|word| word as i64))
            }
        };
        if call_getter(&mut []).is_ok() {
            call_getter(value).unwrap();
            assert_eq!(size, value.len(), "the size of attribute {attribute} in {name}");
        }
    }
}

impl Descriptors for RealDescriptors {
    fn read_matmul_attribute(&self, descriptor: usize, attribute: i32, value: &mut [u8]) {
        self.read_attribute("cublasLtMatmulDescGetAttribute", descriptor, attribute, value);
    }

    fn read_layout_attribute(&self, descriptor: usize, attribute: i32, value: &mut [u8]) {
        self.read_attribute("cublasLtMatrixLayoutGetAttribute", descriptor, attribute, value);
    }

    fn get_version(&self) -> usize {
        // SAFETY: it has no parameters, and its result fits in a status.
        unsafe { self.0.find_function("cublasLtGetVersion").unwrap().call(&[]) as usize }
    }
}

fn map_with_descriptors(
    case: &Case,
    modes: Modes,
    descriptors: &impl Descriptors,
    addresses: impl Iterator<Item = i64>,
) -> Result<Vec<Gemm>, Rejection> {
    let mut context = BTreeMap::from([("handle", 1), ("stream", 0), ("workspace", 0), ("workspace_size_in_bytes", 0)]);
    context.extend(case.descriptors.keys().copied().zip(addresses));
    let arguments = (case.entry_point.parse_arguments)(&case.list_values(&context));
    let modes = Modes { pointer_mode: case.pointer_mode, math_mode: case.math_mode, ..modes };
    // SAFETY: the case owns the host memory that its arguments point to.
    unsafe {
        match case.entry_point.routine {
            Routine::GroupedGemm => blas::map_grouped_gemm(&modes, &arguments),
            Routine::Gemv => blas::map_gemv(&modes, &arguments).map(Vec::from_iter),
            Routine::Matmul => {
                lt::map_matmul(&modes, descriptors, &arguments).map(|matmul| Vec::from_iter(matmul.gemm))
            }
            _ => blas::map_gemm(&modes, &arguments).map(Vec::from_iter),
        }
    }
}

fn map_case(case: &Case, modes: Modes) -> Result<Vec<Gemm>, Rejection> {
    map_with_descriptors(case, modes, &FakeDescriptors(case.descriptors.values().collect()), 1..)
}

/// The status of the call in strict mode.
pub fn get_mapped_status(case: &Case) -> Status {
    map_case(case, Modes::default()).map_or_else(|rejection| rejection.status, |_| CUBLAS_STATUS_SUCCESS)
}

/// Interprets a mapped matrix as gemm-bi's runtime does.
fn locate_matrix(case: &Case, Matrix { address, element, layout, addressing }: Matrix) -> Operand {
    let (offset, (row_stride, col_stride)) = (address.wrapping_sub(case.base), layout.strides());
    let get_origin = |index: usize| match addressing {
        _ if layout.is_empty() => 0,
        Addressing::Strided => offset + index * layout.batch_stride * element.size(),
        Addressing::PointerArray => usize::from_ne_bytes(case.memory[offset..].as_chunks().0[index]) - case.base,
        Addressing::Reversed => offset + (layout.cols - 1) * col_stride * element.size(),
    };
    let sign = if addressing == Addressing::Reversed { -1 } else { 1 };
    let origins = Vec::from_iter((0..layout.batch).map(get_origin));
    Operand { element, origins, strides: [row_stride as isize, sign * col_stride as isize] }
}

fn run_on_reference(case: &Case, gemm: &Gemm, memory: &mut [u8]) -> Result<()> {
    let copy_dense = |matrix: Matrix| {
        let operand = locate_matrix(case, matrix);
        let get_bits = |index, row, col| operand.read_bits(&case.memory, index, row, col);
        HostMatrix::from_bits(matrix.element, matrix.layout, get_bits).unwrap()
    };
    let [alpha, beta] = [gemm.alpha, gemm.beta].map(|scalar| match scalar {
        Scalar::Host(value) => value,
        Scalar::Device(address, element) => {
            copy_dense(Matrix::new(address, element, Layout::row_major(1, 1))).get(0, 0).unwrap()
        }
    });
    let ([a, b], [c, bias]) =
        ([gemm.a, gemm.b].map(copy_dense), [gemm.c, gemm.bias].map(|matrix| matrix.map(copy_dense)));
    let [scales, block_scales] = [gemm.scales, gemm.block_scales].map(|pair| pair.map(|scales| scales.map(copy_dense)));
    let [scales, block_scales] = [&scales, &block_scales].map(|pair| pair.each_ref().map(Option::as_ref));
    let epilogue = Epilogue { alpha, beta, c: c.as_ref(), bias: bias.as_ref(), offsets: None, scales, block_scales };
    for (output, activation) in [(Some(gemm.d), gemm.activation), (gemm.pre_activation, Activation::Identity)] {
        let Some(output @ Matrix { layout: Layout { rows, cols, .. }, .. }) = output else { continue };
        let result =
            reference::gemm(Generation::Hopper, &gemm.get_descriptor().with_activation(activation), &a, &b, &epilogue)?;
        let operand = locate_matrix(case, output);
        for (index, bytes) in result.bytes().chunks(output.element.size()).enumerate() {
            memory[operand.locate(index / (rows * cols), index / cols % rows, index % cols)].copy_from_slice(bytes);
        }
    }
    Ok(())
}

/// The fastest kernels need the alignment of a pointer array, and fault if it is overstated.
fn check_pointer_alignment(case: &Case, gemm: &Gemm) -> Result<()> {
    let is_gemm_array = case.has_pointer_arrays() && case.entry_point.routine != Routine::Gemv;
    let is_required = is_gemm_array && case.is_aligned && matches!(gemm.math, MathMode::TensorCore | MathMode::Tf32);
    ensure!(gemm.pointer_alignment == is_required.then_some(16), "the alignment is {:?}", gemm.pointer_alignment);
    Ok(())
}

fn check_mapped_gemms(case: &Case, gemms: Result<Vec<Gemm>, Rejection>) -> Result<()> {
    let mut memory = case.memory.clone();
    for gemm in gemms.map_err(|rejection| anyhow!(rejection.cause))? {
        check_pointer_alignment(case, &gemm)?;
        run_on_reference(case, &gemm, &mut memory)?;
    }
    case.check_error_bound(&memory)?;
    case.check_bits(Generation::Hopper, &memory)
}

fn check_real_descriptors(cublas: &'static Cublas) -> Result<()> {
    for seed in 0..500 {
        let case = Case::generate(find_entry_point("cublasLtMatmul"), seed, FAKE_BASE);
        let objects =
            case.descriptors.iter().map(|(parameter, attributes)| cublas.create_descriptor(parameter, attributes));
        let objects = objects.collect::<Result<Vec<_>>>().with_context(|| case.describe())?;
        let gemms = map_with_descriptors(
            &case,
            Modes::default(),
            &RealDescriptors(cublas),
            objects.iter().map(|object| object.0),
        );
        ensure!(gemms == map_case(&case, Modes::default()), "{gemms:?} for {}", case.describe());
    }
    Ok(())
}

/// Finds an aligned case, with a nonempty problem that reads A, B and C, that `is_suitable` accepts.
fn find_case(name: &str, base: usize, is_suitable: impl Fn(&Case) -> bool) -> Case {
    let reads_operands = |case: &Case| {
        let problem = case.problems.first();
        problem.is_some_and(|problem| problem.alpha * problem.beta != 0.0 && problem.extents[0] > 0)
    };
    let mut cases = (0..100_000).map(|index| Case::generate(find_entry_point(name), 2 * index, base));
    cases.find(|case| reads_operands(case) && is_suitable(case)).expect("the generator covers this kind of case")
}

/// For each documented check of an integer argument, a case that fails only that check.
pub fn list_invalid_cases(base: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    for entry_point in list_served_entry_points().filter(|entry_point| entry_point.routine != Routine::Matmul) {
        for (parameter, _) in entry_point.parameters {
            // A grouped routine does not take a `cudaDataType` as its compute type.
            let has_compute_type = |case: &Case| {
                !case.has_parameter("compute_type") || case.arguments["compute_type"] >= CUBLAS_COMPUTE_16F.into()
            };
            let mut case = find_case(entry_point.name, base, has_compute_type);
            let [_, m, n, k] = case.problems[0].extents.map(|extent| extent as i64);
            let select_rows =
                |operation, [rows, cols]: [i64; 2]| if case.arguments[operation] == 0 { rows } else { cols };
            let value = match (*parameter, entry_point.routine) {
                ("group_count", _) => -1,
                (_, Routine::GroupedGemm) => continue,
                ("m" | "n" | "k" | "batch_count", _) => -1,
                ("trans" | "transa" | "transb", _) => 4,
                ("incx" | "incy", _) => 0,
                ("lda", Routine::Gemv) => case.arguments["m"] - 1,
                ("lda", _) => select_rows("transa", [m, k]) - 1,
                ("ldb", _) => select_rows("transb", [k, n]) - 1,
                ("ldc", _) => m - 1,
                _ => continue,
            };
            case.arguments.insert(parameter, value);
            cases.push(case);
        }
    }
    cases
}

/// Calls with null pointers, unsupported types or invalid descriptors, and the status that cuBLAS gives each.
pub fn list_edge_cases(base: usize) -> Vec<(Case, Status)> {
    const INVALID: Status = CUBLAS_STATUS_INVALID_VALUE;
    const UNSUPPORTED: Status = CUBLAS_STATUS_NOT_SUPPORTED;
    let is_plain_f32 = |case: &Case| {
        let problem = &case.problems[0];
        let has_epilogue = problem.bias.is_some() || problem.activation != Activation::Identity;
        let is_column_major = [&problem.a, &problem.b, &problem.d].iter().all(|operand| operand.strides[0] == 1);
        let is_direct = case.pointer_mode == CUBLAS_POINTER_MODE_HOST && problem.extents[0] == 1;
        let is_strict_f32 = problem.a.element == gemm_bi::ElementType::F32 && problem.math == MathMode::Strict;
        // With other attributes, such as pointer arrays, cuBLASLt can report a missing kernel before an invalid argument.
        let has_default_attributes = case.descriptors.iter().all(|(name, attributes)| match *name {
            "compute_desc" => attributes[&CUBLASLT_MATMUL_DESC_COMPUTE_TYPE] == CUBLAS_COMPUTE_32F.to_ne_bytes(),
            _ => {
                attributes[&CUBLASLT_MATRIX_LAYOUT_ORDER] == CUBLASLT_ORDER_COL.to_ne_bytes()
                    && attributes[&CUBLASLT_MATRIX_LAYOUT_BATCH_MODE] == CUBLASLT_BATCH_MODE_STRIDED.to_ne_bytes()
            }
        });
        is_strict_f32 && is_column_major && is_direct && !has_epilogue && has_default_attributes
    };
    let [gemm, matmul] = ["cublasGemmEx", "cublasLtMatmul"].map(|name| {
        let case = find_case(name, base, is_plain_f32);
        move || Case::generate(case.entry_point, case.seed, base)
    });
    let misaligned = base as i64 + 2;
    let mut cases = Vec::new();
    for (mut case, arguments, status) in [
        (gemm(), &[("a", 0)][..], INVALID),
        (gemm(), &[("b", 0)], INVALID),
        (gemm(), &[("c", 0)], INVALID),
        (gemm(), &[("m", 0), ("alpha", 0)], CUBLAS_STATUS_SUCCESS),
        (gemm(), &[("m", 0), ("ldc", 0)], INVALID),
        (gemm(), &[("algo", 24)], INVALID),
        (gemm(), &[("a", misaligned)], UNSUPPORTED),
        (gemm(), &[("b_type", CUDA_R_64F.into())], UNSUPPORTED),
        (gemm(), &[("m", 0), ("c_type", CUDA_R_16F.into())], UNSUPPORTED),
        (gemm(), &[("compute_type", CUBLAS_COMPUTE_64F.into())], UNSUPPORTED),
        (matmul(), &[("handle", 0)], CUBLAS_STATUS_NOT_INITIALIZED),
        (matmul(), &[("a", 0)], INVALID),
        (matmul(), &[("c", 0)], INVALID),
        (matmul(), &[("d", 0)], INVALID),
        (matmul(), &[("a_desc", 0)], INVALID),
        (matmul(), &[("workspace", 0), ("workspace_size_in_bytes", 256)], INVALID),
        (matmul(), &[("workspace", misaligned), ("workspace_size_in_bytes", 256)], INVALID),
    ] {
        case.arguments.extend(arguments.iter().copied());
        cases.push((case, status));
    }
    let (int32, int64) = (|value: i32| value.to_ne_bytes().to_vec(), |value: i64| value.to_ne_bytes().to_vec());
    for (descriptor, attribute, value, status) in [
        ("compute_desc", CUBLASLT_MATMUL_DESC_TRANSC, int32(CUBLAS_OP_T), UNSUPPORTED),
        ("compute_desc", CUBLASLT_MATMUL_DESC_SCALE_TYPE, int32(CUDA_R_64F), INVALID),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE, int32(CUBLASLT_EPILOGUE_BIAS), INVALID),
        ("compute_desc", CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, int64(base as i64), INVALID),
        ("a_desc", CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32(9), INVALID),
        ("a_desc", CUBLASLT_MATRIX_LAYOUT_LD, int64(15), INVALID),
        ("b_desc", CUBLASLT_MATRIX_LAYOUT_ROWS, int64(1), INVALID),
        ("c_desc", CUBLASLT_MATRIX_LAYOUT_COLS, int64(1), INVALID),
        ("d_desc", CUBLASLT_MATRIX_LAYOUT_LD, int64(0), INVALID),
    ] {
        let mut case = matmul();
        case.descriptors.get_mut(descriptor).unwrap().insert(attribute, value);
        cases.push((case, status));
    }
    cases
}

fn check_rejection(case: &Case, expected_status: Status, expected_cause: &str) -> Result<()> {
    let result = map_case(case, Modes::default());
    let is_expected =
        |rejection: &Rejection| rejection.status == expected_status && rejection.cause.contains(expected_cause);
    ensure!(
        result.as_ref().is_err_and(is_expected),
        "expected {expected_cause:?}, not {result:?}, for {}",
        case.describe()
    );
    Ok(())
}

fn check_invalid_arguments() -> Result<()> {
    let cases = list_invalid_cases(FAKE_BASE);
    ensure!(cases.len() > 400, "there are only {} cases", cases.len());
    cases.iter().try_for_each(|case| check_rejection(case, CUBLAS_STATUS_INVALID_VALUE, ", but must be "))?;
    list_edge_cases(FAKE_BASE).iter().try_for_each(|(case, expected)| {
        let status = get_mapped_status(case);
        ensure!(status == *expected, "the status is {status}, not {expected}, for {}", case.describe());
        Ok(())
    })
}

/// A pointer may be null if and only if BLAS does not read it.
fn check_null_pointers() -> Result<()> {
    for entry_point in list_served_entry_points() {
        let is_grouped = entry_point.routine == Routine::GroupedGemm;
        for (parameter, _) in entry_point.parameters {
            let is_array = is_grouped
                && ["transa", "transb", "m", "n", "k", "lda", "ldb", "ldc", "group_size"].contains(parameter);
            if is_array || ["alpha", "beta", "a", "b", "c", "d", "x", "y", "compute_desc", "a_desc"].contains(parameter)
            {
                let mut case = find_case(entry_point.name, FAKE_BASE, |_| true);
                case.arguments.insert(parameter, 0);
                check_rejection(&case, CUBLAS_STATUS_INVALID_VALUE, " is null")?;
            }
        }
        let mut checked_count = 0;
        for seed in 0..100 {
            let mut case = Case::generate(entry_point, seed, FAKE_BASE);
            let reads_inputs =
                case.problems.iter().any(|problem| problem.alpha != 0.0 && !problem.extents.contains(&0));
            if !reads_inputs && case.pointer_mode == CUBLAS_POINTER_MODE_HOST {
                case.arguments.extend([("a", 0), ("b", 0), ("x", 0)]);
                check_mapped_gemms(&case, map_case(&case, Modes::default())).with_context(|| case.describe())?;
                checked_count += 1;
            }
        }
        ensure!(checked_count > 0, "no case of {} leaves its inputs unread", entry_point.name);
    }
    Ok(())
}

fn check_unsupported_blas_calls() -> Result<()> {
    for entry_point in ENTRY_POINTS.iter().filter(|entry_point| is_complex(entry_point)) {
        let real_name = format!("cublasS{}", &entry_point.name["cublasC".len()..]);
        let real_name = real_name.replace("3m", "").replace("gemm_64", "gemm_v2_64");
        let mut case =
            find_case(if real_name == "cublasSgemm" { "cublasSgemm_v2" } else { &real_name }, FAKE_BASE, |_| true);
        case.entry_point = entry_point;
        case.arguments.insert("a_type", CUDA_C_32F.into());
        check_rejection(&case, CUBLAS_STATUS_NOT_SUPPORTED, "complex")?;
    }
    let is_f32_batch =
        |case: &Case| case.problems[0].a.element == gemm_bi::ElementType::F32 && case.problems[0].extents[0] > 1;
    for (name, parameter, value, cause) in [
        ("cublasGemmStridedBatchedEx", "c_type", CUDA_R_16F, "f32 × f32 into f16"),
        ("cublasGemmStridedBatchedEx", "b_type", CUDA_R_64F, "f32 × f64"),
        ("cublasGemmStridedBatchedEx", "a_type", 33, "cudaDataType 33"),
        ("cublasGemmStridedBatchedEx", "compute_type", CUBLAS_COMPUTE_16F, "compute type 64"),
        ("cublasGemmStridedBatchedEx", "compute_type", 76, "compute type 76"),
        ("cublasGemmStridedBatchedEx", "stride_b", -4096, "negative strideB"),
        ("cublasSgemvBatched", "incy", -1, "negative increment"),
    ] {
        let mut case = find_case(name, FAKE_BASE, is_f32_batch);
        case.arguments.insert(parameter, value.into());
        check_rejection(&case, CUBLAS_STATUS_NOT_SUPPORTED, cause)?;
    }
    let mut case = find_case("cublasSgemmGroupedBatched", FAKE_BASE, |_| true);
    case.pointer_mode = CUBLAS_POINTER_MODE_DEVICE;
    check_rejection(&case, CUBLAS_STATUS_NOT_SUPPORTED, "POINTER_MODE_DEVICE")
}

fn check_rejected_attributes() -> Result<()> {
    const INVALID: Status = CUBLAS_STATUS_INVALID_VALUE;
    const UNSUPPORTED: Status = CUBLAS_STATUS_NOT_SUPPORTED;
    let is_suitable = |case: &Case| {
        let problem = &case.problems[0];
        let has_epilogue = problem.bias.is_some() && problem.auxiliary.is_some();
        has_epilogue && problem.extents[0] > 1 && problem.a.element == gemm_bi::ElementType::F32
    };
    let seed = find_case("cublasLtMatmul", FAKE_BASE, is_suitable).seed;
    let (int32, int64) = (|value: i32| value.to_ne_bytes().to_vec(), |value: i64| value.to_ne_bytes().to_vec());
    for (descriptor, attribute, value, status, cause) in [
        ("compute_desc", CUBLASLT_MATMUL_DESC_TRANSA, int32(3), INVALID, "transa"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_TRANSC, int32(CUBLAS_OP_T), UNSUPPORTED, "transposing C"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_FILL_MODE, int32(0), UNSUPPORTED, "fill mode"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_SCALE_TYPE, int32(CUDA_R_64F), INVALID, "scale type is f64"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_POINTER_MODE, int32(2), UNSUPPORTED, "pointer mode 2"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_POINTER_MODE, int32(4), UNSUPPORTED, "pointer mode 4"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE, int32(130), UNSUPPORTED, "epilogue 130"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE, int32(256), UNSUPPORTED, "epilogue 256"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_BIAS_POINTER, int64(0), INVALID, "bias pointer"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, int64(0), INVALID, "auxiliary pointer"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64(8), INVALID, "auxiliary ld"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, int32(CUDA_R_16F), UNSUPPORTED, "f16 auxiliary"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER, int64(256), UNSUPPORTED, "AUX_AMAX"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, int64(256), INVALID, "scale pointer"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, int64(256), UNSUPPORTED, "C_SCALE"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, int64(256), UNSUPPORTED, "D_SCALE"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, int64(256), UNSUPPORTED, "AMAX_D"),
        ("compute_desc", CUBLASLT_MATMUL_DESC_ALPHA_BATCH_STRIDE, int64(1), UNSUPPORTED, "ALPHA_BATCH_STRIDE"),
        ("a_desc", CUBLASLT_MATRIX_LAYOUT_ORDER, int32(2), UNSUPPORTED, "Adesc, order 2"),
        ("a_desc", CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, int32(2), UNSUPPORTED, "batch mode 2"),
        ("a_desc", CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32(9), INVALID, "op(A)"),
        ("b_desc", CUBLASLT_MATRIX_LAYOUT_ROWS, int64(1), INVALID, "op(B)"),
        ("c_desc", CUBLASLT_MATRIX_LAYOUT_COLS, int64(1), INVALID, "C is"),
        ("c_desc", CUBLASLT_MATRIX_LAYOUT_TYPE, int32(CUDA_R_16F), UNSUPPORTED, "f16 C"),
        ("d_desc", CUBLASLT_MATRIX_LAYOUT_LD, int64(0), INVALID, "Ddesc, ld"),
    ] {
        let mut case = Case::generate(find_entry_point("cublasLtMatmul"), seed, FAKE_BASE);
        case.descriptors.get_mut(descriptor).unwrap().insert(attribute, value);
        check_rejection(&case, status, cause)?;
    }
    for mode in [1, 2, 6, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F] {
        let mut case = find_case("cublasLtMatmul", FAKE_BASE, |case| case.problems[0].block_scales.is_some());
        case.set_matmul_i32(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
        case.set_matmul_i32(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
        check_rejection(&case, UNSUPPORTED, "scale mode")?;
    }
    Ok(())
}

fn check_environment_overrides() -> Result<()> {
    let mut case = find_case("cublasSgemm_v2", FAKE_BASE, |_| true);
    for (math_mode, disables_tf32, emulates_f32, expected) in [
        (CUBLAS_TF32_TENSOR_OP_MATH, true, false, MathMode::Strict),
        (CUBLAS_TF32_TENSOR_OP_MATH, false, true, MathMode::Tf32),
        (CUBLAS_DEFAULT_MATH, false, true, MathMode::Split),
        (CUBLAS_PEDANTIC_MATH, false, true, MathMode::Strict),
    ] {
        case.math_mode = math_mode;
        let gemms = map_case(&case, Modes { disables_tf32, emulates_f32, ..Modes::default() });
        ensure!(gemms.as_ref().is_ok_and(|gemms| gemms[0].math == expected), "expected {expected}, not {gemms:?}");
    }
    Ok(())
}

/// No integer makes the mapping or gemm-bi's validation panic, and a negative extent is never accepted.
fn check_extreme_arguments() -> Result<()> {
    const INTEGERS: [&str; 12] =
        ["m", "n", "k", "lda", "ldb", "ldc", "incx", "incy", "batch_count", "stride_a", "stride_c", "stride_y"];
    for entry_point in list_served_entry_points().filter(|entry_point| entry_point.routine != Routine::GroupedGemm) {
        for seed in 0..if entry_point.routine == Routine::Matmul { 1000 } else { 50 } {
            let mut case = Case::generate(entry_point, seed, FAKE_BASE);
            for _ in 0..3 {
                let value = case.sample(&[i64::MIN, i32::MIN.into(), -1, 0, i32::MAX.into(), 1 << 40, i64::MAX]);
                if entry_point.routine == Routine::Matmul {
                    let descriptor = case.sample(&["a_desc", "b_desc", "c_desc", "d_desc"]);
                    let attribute = case.sample(&[
                        CUBLASLT_MATRIX_LAYOUT_ROWS,
                        CUBLASLT_MATRIX_LAYOUT_COLS,
                        CUBLASLT_MATRIX_LAYOUT_LD,
                    ]);
                    case.set_attribute(descriptor, attribute, value.to_ne_bytes());
                } else {
                    let parameter = case.sample(&INTEGERS);
                    case.arguments.insert(parameter, value);
                }
            }
            for gemm in map_case(&case, Modes::default()).unwrap_or_default() {
                let descriptor = gemm.get_descriptor();
                let extents = [descriptor.m, descriptor.n, descriptor.k, descriptor.batch];
                ensure!(extents.iter().all(|extent| i64::try_from(*extent).is_ok()), "{gemm:?}");
                let is_too_large = extents.iter().any(|extent| *extent >= i32::MAX as usize);
                ensure!(descriptor.validate().is_err() == is_too_large, "{gemm:?}");
            }
        }
    }
    Ok(())
}
