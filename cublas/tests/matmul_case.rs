//! Seeded calls of `cublasLtMatmul`.

use gemm_bi::ElementType::{self, *};
use gemm_bi::{Activation, MathMode};
use gemm_bi_cublas::constants::*;
use rand::RngExt;

use crate::case::{Case, Precision, get_data_type, list_precisions};
use crate::oracle::{Operand, Problem};

impl Case {
    pub fn set_attribute<const BYTES: usize>(&mut self, descriptor: &'static str, attribute: i32, value: [u8; BYTES]) {
        self.descriptors.entry(descriptor).or_default().insert(attribute, value.to_vec());
    }

    pub fn set_matmul_i32(&mut self, attribute: i32, value: i32) {
        self.set_attribute("compute_desc", attribute, value.to_ne_bytes());
    }

    pub fn set_matmul_i64(&mut self, attribute: i32, value: i64) {
        self.set_attribute("compute_desc", attribute, value.to_ne_bytes());
    }

    fn sample_matmul_precision(&mut self) -> Precision {
        // A cuBLASLt call has no math mode, and may add its split-K partials in the output type.
        let mut precisions = list_precisions();
        precisions.retain(|row| row.compute_type >= CUBLAS_COMPUTE_16F && row.math_mode != CUBLAS_TF32_TENSOR_OP_MATH);
        let row = self.sample(&precisions);
        let quantized = |input, output, compute_type, math| Precision {
            input,
            output,
            compute_type,
            math,
            scalar: F32,
            bit_count: 13,
            ..row
        };
        match self.rng.random_range(0..10) {
            0 => quantized(S8, S8, CUBLAS_COMPUTE_32I, MathMode::Exact),
            1..=3 => quantized(E4m3, self.sample(&[Bf16, F16, F32, E4m3]), CUBLAS_COMPUTE_32F, MathMode::TensorCore),
            _ if matches!(row.output, F16 | Bf16) => Precision { bit_count: row.output.precision() as i32, ..row },
            _ => row,
        }
    }

    /// Allocates a matrix for an `op(X)` of these extents, and sets its argument and its descriptor.
    fn add_matrix(
        &mut self,
        [name, descriptor]: [&'static str; 2],
        element: ElementType,
        [batch, rows, cols]: [usize; 3],
        (operation, order, batch_mode): (i32, i32, i32),
    ) -> Operand {
        let is_row_major = (operation != CUBLAS_OP_N) != (order == CUBLASLT_ORDER_ROW);
        let (mut operand, mut leading, stride) = match name {
            "d" if is_row_major => {
                let (stored, leading, stride) = self.allocate_matrices(element, [batch, cols, rows]);
                (stored.transposed(), leading, stride)
            }
            "d" => self.allocate_matrices(element, [batch, rows, cols]),
            _ => self.allocate_input(element, [batch, rows, cols], is_row_major.into()),
        };
        if name == "c" && self.rng.random_bool(0.3) {
            (leading, operand.strides[usize::from(!is_row_major)]) = (0, 0);
        }
        let address = match batch_mode {
            CUBLASLT_BATCH_MODE_STRIDED => self.get_address(&operand),
            _ => self.store_pointers(&operand.origins),
        };
        self.arguments.insert(name, address);
        let [rows, cols] = if operation == CUBLAS_OP_N { [rows, cols] } else { [cols, rows] };
        for (attribute, value) in [
            (CUBLASLT_MATRIX_LAYOUT_TYPE, get_data_type(element)),
            (CUBLASLT_MATRIX_LAYOUT_ORDER, order),
            (CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32),
            (CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, batch_mode),
        ] {
            self.set_attribute(descriptor, attribute, value.to_ne_bytes());
        }
        for (attribute, value) in [
            (CUBLASLT_MATRIX_LAYOUT_ROWS, rows as i64),
            (CUBLASLT_MATRIX_LAYOUT_COLS, cols as i64),
            (CUBLASLT_MATRIX_LAYOUT_LD, leading),
            (CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride),
        ] {
            self.set_attribute(descriptor, attribute, value.to_ne_bytes());
        }
        operand
    }

    /// Returns random values, their address and their batch stride.
    fn add_values(&mut self, element: ElementType, extents: [usize; 3], strides: [usize; 2]) -> (Operand, i64, i64) {
        let (operand, stride) = self.allocate_strided(element, extents, strides);
        self.fill_random(&operand, extents);
        let address = self.get_address(&operand);
        (operand, address, stride)
    }

    pub fn generate_matmul(&mut self) {
        let precision = self.sample_matmul_precision();
        let (input, output) = (precision.input, precision.output);
        let has_block_scales = input.is_fp8() && !output.is_fp8() && self.rng.random_bool(0.3);
        let [mut m, n, mut k] = [(); 3].map(|()| self.sample_extent().max(1));
        if has_block_scales {
            (m, k) = (m + self.sample(&[0, 128]), k + self.sample(&[0, 256]));
        }
        let batch = if has_block_scales { 1 } else { self.sample(&[1, 1, 2, 3]) };
        let has_pointer_arrays = !input.is_quantised() && self.rng.random_bool(0.15);
        let batch_mode =
            if has_pointer_arrays { CUBLASLT_BATCH_MODE_POINTER_ARRAY } else { CUBLASLT_BATCH_MODE_STRIDED };
        let (operations, orders) = match self.is_aligned && input.is_quantised() {
            true => ([CUBLAS_OP_T, CUBLAS_OP_N], [CUBLASLT_ORDER_COL; 3]),
            false => (
                [(); 2].map(|()| self.sample(&[CUBLAS_OP_N, CUBLAS_OP_T])),
                [(); 3].map(|()| self.sample(&[CUBLASLT_ORDER_COL, CUBLASLT_ORDER_COL, CUBLASLT_ORDER_ROW])),
            ),
        };
        let b_type = if input.is_fp8() { self.sample(&[E4m3, E5m2]) } else { input };
        let a = self.add_matrix(["a", "a_desc"], input, [batch, m, k], (operations[0], orders[0], batch_mode));
        let b = self.add_matrix(["b", "b_desc"], b_type, [batch, k, n], (operations[1], orders[1], batch_mode));
        let d = self.add_matrix(["d", "d_desc"], output, [batch, m, n], (CUBLAS_OP_N, orders[2], batch_mode));
        let mut problem = self.sample_problem(precision, [batch, m, n, k], [a, b, d]);
        problem.is_transposed = orders[2] == CUBLASLT_ORDER_COL;
        if output.is_fp8() || self.rng.random_bool(0.5) {
            let element = if output.is_fp8() { self.sample(&[Bf16, F16]) } else { output };
            problem.c = self.add_matrix(["c", "c_desc"], element, [batch, m, n], (CUBLAS_OP_N, orders[2], batch_mode));
            problem.beta *= f64::from(element == output);
        } else {
            self.arguments.insert("c", self.arguments["d"]);
            self.descriptors.insert("c_desc", self.descriptors["d_desc"].clone());
        }
        if !input.is_quantised() && self.rng.random_bool(0.25) {
            self.pointer_mode = CUBLAS_POINTER_MODE_DEVICE;
        }
        let has_alpha_vector = output == S8 && self.rng.random_bool(0.5);
        if has_alpha_vector {
            self.pointer_mode = match problem.beta {
                0.0 if batch == 1 => CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO,
                _ => CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST,
            };
        }
        let scalars = [("alpha", problem.alpha), ("beta", problem.beta)]
            .map(|(name, value)| (name, self.store_scalar(precision.scalar, value)));
        self.arguments.extend(scalars.into_iter().chain([("algo", 0)]));
        if has_alpha_vector {
            let (alphas, address, stride) = self.add_values(F32, [batch, m, 1], [1, 0]);
            (problem.alpha, problem.scales[0]) = (1.0, Some(alphas));
            self.arguments.insert("alpha", address);
            self.set_matmul_i64(CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE, if batch > 1 { stride } else { 0 });
        }
        self.set_matmul_i32(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, precision.compute_type);
        self.set_matmul_i32(CUBLASLT_MATMUL_DESC_SCALE_TYPE, get_data_type(precision.scalar));
        self.set_matmul_i32(CUBLASLT_MATMUL_DESC_POINTER_MODE, self.pointer_mode);
        self.set_matmul_i32(CUBLASLT_MATMUL_DESC_TRANSA, operations[0]);
        self.set_matmul_i32(CUBLASLT_MATMUL_DESC_TRANSB, operations[1]);
        if !has_pointer_arrays && (input != S8 || output == S8) {
            self.add_epilogue(&mut problem);
        }
        if has_block_scales {
            self.add_block_scales(&mut problem);
        } else if input.is_fp8() {
            self.add_scales(&mut problem);
        }
        self.add_problem(problem);
    }

    fn add_epilogue(&mut self, problem: &mut Problem) {
        let ([batch, m, n, _], input, output) = (problem.extents, problem.a.element, problem.d.element);
        let has_auxiliary = problem.is_transposed && !output.is_quantised() && self.rng.random_bool(0.2);
        let mut epilogue;
        (epilogue, problem.activation) = match has_auxiliary {
            true => (CUBLASLT_EPILOGUE_GELU_AUX, Activation::GeluTanh),
            false => self.sample(&[
                (0, Activation::Identity),
                (0, Activation::Identity),
                (CUBLASLT_EPILOGUE_RELU, Activation::Relu),
                (CUBLASLT_EPILOGUE_GELU, Activation::GeluTanh),
            ]),
        };
        if has_auxiliary {
            let (auxiliary, leading, stride) = self.allocate_matrices(output, [batch, m, n]);
            self.set_matmul_i64(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, self.get_address(&auxiliary));
            self.set_matmul_i64(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, leading);
            self.set_matmul_i64(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, stride);
            problem.auxiliary = Some(auxiliary);
        }
        if self.rng.random_bool(0.6) {
            epilogue |= CUBLASLT_EPILOGUE_BIAS;
            let element = match (input, problem.c.element) {
                (S8, _) => F32,
                (E4m3, F32) => Bf16,
                (_, c_type) => c_type,
            };
            let (bias, address, stride) = self.add_values(element, [batch, m, 1], [1, 0]);
            self.set_matmul_i64(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address);
            self.set_matmul_i64(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, stride);
            if self.rng.random_bool(0.5) {
                self.set_matmul_i32(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, get_data_type(element));
            }
            problem.bias = Some(bias);
        }
        self.set_matmul_i32(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue.max(CUBLASLT_EPILOGUE_DEFAULT));
    }

    fn set_scale_attributes(&mut self, side: usize, mode: i32, address: i64) {
        self.set_matmul_i32([CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE][side], mode);
        self.set_matmul_i64(
            [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER][side],
            address,
        );
    }

    fn add_scales(&mut self, problem: &mut Problem) {
        let batch = problem.extents[0];
        let are_vectors = batch == 1 && !problem.d.element.is_fp8() && self.rng.random_bool(0.5);
        let mode = match are_vectors {
            true => CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F,
            false => CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F,
        };
        for side in 0..2 {
            if are_vectors || self.rng.random_bool(0.8) {
                let length = if are_vectors { problem.extents[side + 1] } else { 1 };
                let (scales, address, _) = self.add_values(F32, [1, length, 1], [are_vectors.into(), 0]);
                self.set_scale_attributes(side, mode, address);
                problem.scales[side] = Some(Operand { origins: vec![scales.origins[0]; batch], ..scales });
            }
        }
    }

    fn add_block_scales(&mut self, problem: &mut Problem) {
        let (token_side, block_count) = (self.rng.random_range(0..2), problem.extents[3].div_ceil(128));
        problem.is_transposed = token_side == 1;
        problem.block_scales = Some([0, 1].map(|side| {
            let outer = problem.extents[side + 1];
            let (mode, extent, strides) = match side == token_side {
                true => (CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F, 1, [1, outer]),
                false => (CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F, 128, [block_count.next_multiple_of(4), 1]),
            };
            let (scales, address, _) = self.add_values(F32, [1, outer.div_ceil(extent), block_count], strides);
            self.set_scale_attributes(side, mode, address);
            (extent, scales)
        }));
    }
}
