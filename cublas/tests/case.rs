//! A seeded call of any entry point: its arguments, its memory and the problems that it must compute.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use gemm_bi::ElementType::{self, *};
use gemm_bi::{Activation, Generation, MathMode};
use gemm_bi_cublas::constants::*;
use gemm_bi_cublas::entry_points::{ENTRY_POINTS, EntryPoint, Routine};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::oracle::{Operand, Problem};

/// All of a case's device memory is in one block of at most this size.
pub const MEMORY_BYTES: usize = 1 << 20;
/// A NaN in every float type.
const POISON: u8 = 0xFF;

/// A descriptor's attributes and their values.
pub type Attributes = BTreeMap<i32, Vec<u8>>;

/// One row of the manual's table of modes.
#[derive(Clone, Copy, Debug)]
pub struct Precision {
    pub input: ElementType,
    pub output: ElementType,
    pub scalar: ElementType,
    pub compute_type: i32,
    pub math_mode: i32,
    pub math: MathMode,
    /// The significand bits that cuBLAS must keep.
    pub bit_count: i32,
}

pub fn list_precisions() -> Vec<Precision> {
    use MathMode::*;
    const FLAGS: i32 = CUBLAS_FP64_EMULATED_FIXEDPOINT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    let mut rows = vec![
        (F32, F32, F32, CUDA_R_32F, CUBLAS_DEFAULT_MATH, Strict, 24),
        (F32, F32, F32, CUDA_R_32F, CUBLAS_PEDANTIC_MATH, Strict, 24),
        (F32, F32, F32, CUDA_R_32F, CUBLAS_TF32_TENSOR_OP_MATH, Tf32, 11),
        (F32, F32, F32, CUDA_R_32F, CUBLAS_TENSOR_OP_MATH, Tf32, 11),
        (F32, F32, F32, CUDA_R_32F, CUBLAS_FP32_EMULATED_BF16X9_MATH | FLAGS, Split, 22),
        (F32, F32, F32, CUBLAS_COMPUTE_32F, CUBLAS_DEFAULT_MATH, Strict, 24),
        (F32, F32, F32, CUBLAS_COMPUTE_32F, CUBLAS_TF32_TENSOR_OP_MATH, Tf32, 11),
        (F32, F32, F32, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_TF32_TENSOR_OP_MATH, Strict, 24),
        (F32, F32, F32, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_DEFAULT_MATH, Tf32, 11),
        (F32, F32, F32, CUBLAS_COMPUTE_32F_FAST_16F, CUBLAS_DEFAULT_MATH, Tf32, 11),
        (F32, F32, F32, CUBLAS_COMPUTE_32F_FAST_16BF, CUBLAS_DEFAULT_MATH, Tf32, 8),
        (F32, F32, F32, CUBLAS_COMPUTE_32F_EMULATED_16BFX9, CUBLAS_DEFAULT_MATH, Split, 22),
        (F64, F64, F64, CUDA_R_64F, CUBLAS_TF32_TENSOR_OP_MATH, Strict, 53),
        (F64, F64, F64, CUBLAS_COMPUTE_64F, CUBLAS_DEFAULT_MATH, Strict, 53),
        (F64, F64, F64, CUBLAS_COMPUTE_64F_PEDANTIC, CUBLAS_DEFAULT_MATH, Strict, 53),
        (F16, F16, F16, CUDA_R_16F, CUBLAS_DEFAULT_MATH, TensorCore, 11),
        (F16, F16, F16, CUDA_R_16F, CUBLAS_PEDANTIC_MATH, Strict, 11),
        (F16, F16, F16, CUBLAS_COMPUTE_16F, CUBLAS_DEFAULT_MATH, TensorCore, 11),
        (F16, F16, F16, CUBLAS_COMPUTE_16F_PEDANTIC, CUBLAS_DEFAULT_MATH, Strict, 11),
        (Bf16, Bf16, F32, CUBLAS_COMPUTE_32F_FAST_16BF, CUBLAS_DEFAULT_MATH, TensorCore, 8),
        (S8, I32, I32, CUBLAS_COMPUTE_32I, CUBLAS_DEFAULT_MATH, Exact, 60),
        (S8, F32, F32, CUDA_R_32F, CUBLAS_DEFAULT_MATH, Exact, 24),
    ];
    for (input, output) in [(F16, F16), (F16, F32), (Bf16, Bf16), (Bf16, F32)] {
        // Without this flag, cuBLAS may add its split-K partials in the output type.
        let exact_sums = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        rows.extend([
            (input, output, F32, CUDA_R_32F, exact_sums, TensorCore, 22),
            (input, output, F32, CUDA_R_32F, CUBLAS_PEDANTIC_MATH | exact_sums, Strict, 24),
            (input, output, F32, CUBLAS_COMPUTE_32F, exact_sums, TensorCore, 22),
            (input, output, F32, CUBLAS_COMPUTE_32F_PEDANTIC, exact_sums, Strict, 24),
        ]);
    }
    Vec::from_iter(rows.into_iter().map(|(input, output, scalar, compute_type, math_mode, math, bit_count)| {
        Precision { input, output, scalar, compute_type, math_mode, math, bit_count }
    }))
}

pub fn get_data_type(element: ElementType) -> i32 {
    match element {
        F16 => CUDA_R_16F,
        Bf16 => CUDA_R_16BF,
        F32 => CUDA_R_32F,
        F64 => CUDA_R_64F,
        S8 => CUDA_R_8I,
        I32 => CUDA_R_32I,
        E4m3 => CUDA_R_8F_E4M3,
        E5m2 => CUDA_R_8F_E5M2,
        _ => unreachable!("no case uses {element}"),
    }
}

pub fn is_complex(entry_point: &EntryPoint) -> bool {
    entry_point.name.starts_with("cublasC") || entry_point.name.starts_with("cublasZ")
}

/// The entry points that compute real GEMMs.
pub fn list_served_entry_points() -> impl Iterator<Item = &'static EntryPoint> {
    ENTRY_POINTS.iter().copied().filter(|entry_point| {
        !matches!(entry_point.routine, Routine::SetWorkspace | Routine::ResetWorkspace) && !is_complex(entry_point)
    })
}

pub struct Case {
    pub entry_point: &'static EntryPoint,
    pub seed: u64,
    /// The arguments by name, except handles, streams, workspaces and descriptors.
    pub arguments: BTreeMap<&'static str, i64>,
    pub descriptors: BTreeMap<&'static str, Attributes>,
    pub pointer_mode: i32,
    pub math_mode: i32,
    /// The initial contents of the device memory at `base`.
    pub memory: Vec<u8>,
    pub base: usize,
    pub problems: Vec<Problem>,
    pub rng: ChaCha8Rng,
    /// Half of the cases have the extents and alignment that all of cuBLAS's kernels accept.
    pub is_aligned: bool,
    host_arrays: Vec<Box<[u64]>>,
}

impl Case {
    pub fn generate(entry_point: &'static EntryPoint, seed: u64, base: usize) -> Self {
        let mut case = Self {
            entry_point,
            seed,
            arguments: BTreeMap::new(),
            descriptors: BTreeMap::new(),
            pointer_mode: CUBLAS_POINTER_MODE_HOST,
            math_mode: CUBLAS_DEFAULT_MATH,
            memory: Vec::new(),
            base,
            problems: Vec::new(),
            rng: ChaCha8Rng::seed_from_u64(seed),
            is_aligned: seed.is_multiple_of(2),
            host_arrays: Vec::new(),
        };
        case.rng.set_stream(ENTRY_POINTS.iter().position(|other| other.name == entry_point.name).unwrap() as u64);
        match entry_point.routine {
            Routine::Matmul => case.generate_matmul(),
            _ => case.generate_blas_call(),
        }
        case.allocate(256);
        case
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        self.entry_point.parameters.iter().any(|(parameter, _)| *parameter == name)
    }

    /// Of a routine with a `cublasHandle_t`.
    pub fn has_pointer_arrays(&self) -> bool {
        self.entry_point.name.contains("Batched") && !self.entry_point.name.contains("Strided")
    }

    /// The arguments in order. `context` has those that the case lacks.
    pub fn list_values(&self, context: &BTreeMap<&str, i64>) -> Vec<i64> {
        let get_value = |name| *self.arguments.get(name).unwrap_or_else(|| &context[name]);
        Vec::from_iter(self.entry_point.parameters.iter().map(|(name, _)| get_value(name)))
    }

    pub fn describe(&self) -> String {
        let Self { entry_point, seed, arguments, pointer_mode, math_mode, problems, .. } = self;
        let modes = format!("pointer mode {pointer_mode} and math mode {math_mode}");
        format!("{} with seed {seed}, {modes}: {arguments:?}, {problems:?}", entry_point.name)
    }

    pub fn check_error_bound(&self, actual: &[u8]) -> Result<()> {
        self.problems.iter().try_for_each(|problem| problem.check_error_bound(&self.memory, actual))
    }

    /// Checks that the outputs have the native API's bits, and that no other byte has changed.
    pub fn check_bits(&self, generation: Generation, actual: &[u8]) -> Result<()> {
        let mut expected = self.memory.clone();
        for problem in &self.problems {
            problem.write_native_result(generation, &self.memory, &mut expected)?;
        }
        if let Some(offset) = (0..expected.len()).find(|offset| actual[*offset] != expected[*offset]) {
            bail!("byte {offset} is {:#x}, not {:#x}", actual[offset], expected[offset]);
        }
        Ok(())
    }

    pub fn sample<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())]
    }

    pub fn sample_extent(&mut self) -> usize {
        if self.is_aligned { self.sample(&[16, 32, 48]) } else { self.sample(&[0, 1, 1, 2, 3, 5, 8, 9, 17, 23, 33]) }
    }

    fn sample_padding(&mut self) -> usize {
        self.sample(&[0, 0, 1, 3]) * if self.is_aligned { 16 } else { 1 }
    }

    /// Returns the offset of poisoned memory that follows a guard band.
    fn allocate(&mut self, bytes: usize) -> usize {
        let offset = (self.memory.len() + 64).next_multiple_of(256);
        self.memory.resize(offset + bytes, POISON);
        assert!(self.memory.len() <= MEMORY_BYTES);
        offset
    }

    /// Allocates `batch` column-major matrices. It returns them, their leading dimension and their batch stride.
    pub fn allocate_matrices(&mut self, element: ElementType, [batch, rows, cols]: [usize; 3]) -> (Operand, i64, i64) {
        let leading = rows.max(1) + self.sample_padding();
        if batch > 1 && self.rng.random_bool(0.2) {
            // The matrices interleave, as attention heads do.
            let (first, _) = self.allocate_strided(element, [1, rows, cols], [1, batch * leading]);
            let origins = Vec::from_iter((0..batch).map(|index| first.origins[0] + index * leading * element.size()));
            return (Operand { origins, ..first }, (batch * leading) as i64, leading as i64);
        }
        let (operand, stride) = self.allocate_strided(element, [batch, rows, cols], [1, leading]);
        (operand, leading as i64, stride)
    }

    pub fn allocate_strided(
        &mut self,
        element: ElementType,
        [batch, rows, cols]: [usize; 3],
        strides: [usize; 2],
    ) -> (Operand, i64) {
        let span = (rows * strides[0]).max(cols * strides[1]).max(1);
        let (stride, skipped) = (span + self.sample_padding(), self.sample_padding());
        let start = self.allocate((batch.max(1) * stride + skipped) * element.size());
        let origins =
            Vec::from_iter((0..batch.max(1)).map(|index| start + (skipped + index * stride) * element.size()));
        (Operand { element, origins, strides: strides.map(usize::cast_signed) }, stride as i64)
    }

    pub fn fill_random(&mut self, operand: &Operand, [batch, rows, cols]: [usize; 3]) {
        let scale = if operand.element.is_integer() { 100.0 } else { 1.0 };
        for index in 0..batch * rows * cols {
            let indices = [index / (rows * cols), index / cols % rows, index % cols];
            operand.write_value(&mut self.memory, indices, scale * self.rng.random_range(-1.0..1.0));
        }
    }

    /// Fills the inputs that the problem reads. The others stay poisoned.
    pub fn add_problem(&mut self, problem: Problem) {
        let [batch, m, n, k] = problem.extents;
        if problem.alpha != 0.0 {
            self.fill_random(&problem.a, [batch, m, k]);
            self.fill_random(&problem.b, [batch, k, n]);
        }
        if problem.beta != 0.0 {
            self.fill_random(&problem.c, [batch, m, n]);
        }
        self.problems.push(problem);
    }

    pub fn get_address(&self, operand: &Operand) -> i64 {
        (self.base + operand.origins[0]) as i64
    }

    fn store_on_device(&mut self, bytes: &[u8]) -> i64 {
        let offset = self.allocate(bytes.len());
        self.memory[offset..].copy_from_slice(bytes);
        (self.base + offset) as i64
    }

    pub fn store_pointers(&mut self, origins: &[usize]) -> i64 {
        self.store_on_device(&Vec::from_iter(origins.iter().flat_map(|origin| (self.base + origin).to_ne_bytes())))
    }

    /// Stores the low `size` bytes of each value.
    fn store_on_host(&mut self, values: impl IntoIterator<Item = u64>, size: usize) -> i64 {
        let mut bytes = Vec::from_iter(values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(size)));
        bytes.resize(bytes.len().max(1).next_multiple_of(8), 0);
        self.host_arrays.push(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect());
        self.host_arrays[self.host_arrays.len() - 1].as_ptr().expose_provenance() as i64
    }

    pub fn store_scalar(&mut self, element: ElementType, value: f64) -> i64 {
        match self.pointer_mode {
            CUBLAS_POINTER_MODE_DEVICE => self.store_on_device(&element.encode(value).to_le_bytes()[..element.size()]),
            _ => self.store_on_host([element.encode(value)], element.size()),
        }
    }

    /// A problem with no epilogue whose C is D, with random scalars.
    pub fn sample_problem(&mut self, precision: Precision, extents: [usize; 4], [a, b, d]: [Operand; 3]) -> Problem {
        let [alpha, beta] = match precision.scalar {
            I32 => [self.sample(&[1.0, 1.0, 0.0]), self.sample(&[0.0, 1.0])],
            _ => [self.sample(&[1.0, 1.0, -0.7, 0.3, 0.0]), self.sample(&[0.0, 0.0, 1.0, 1.3])],
        }
        .map(|value| precision.scalar.decode(precision.scalar.encode(value)));
        Problem {
            extents,
            math: precision.math,
            roundoff: 0.5f64.powi(precision.bit_count),
            alpha,
            beta,
            a,
            b,
            c: d.clone(),
            d,
            bias: None,
            activation: Activation::Identity,
            auxiliary: None,
            scales: [None, None],
            block_scales: None,
            is_transposed: true,
        }
    }

    fn sample_precision(&mut self, has_pointer_arrays: bool) -> Precision {
        let prefix = self.entry_point.name["cublas".len()..].split(['g', 'G']).next().unwrap();
        let has_types = self.has_parameter("a_type");
        let is_allowed = |precision: &Precision| {
            let types = (precision.input, precision.output, precision.compute_type);
            let matches_name = match prefix {
                "" => true,
                "S" if has_types => precision.compute_type == CUDA_R_32F,
                "S" => types == (F32, F32, CUDA_R_32F),
                "D" => types == (F64, F64, CUDA_R_64F),
                "H" => types == (F16, F16, CUDA_R_16F),
                "HSH" => types == (F16, F16, CUDA_R_32F),
                "HSS" => types == (F16, F32, CUDA_R_32F),
                "TST" => types == (Bf16, Bf16, CUDA_R_32F),
                "TSS" => types == (Bf16, F32, CUDA_R_32F),
                _ => unreachable!("{prefix} is not a real type"),
            };
            matches_name && !(has_pointer_arrays && precision.input == S8)
        };
        self.sample(&Vec::from_iter(list_precisions().into_iter().filter(is_allowed)))
    }

    fn generate_blas_call(&mut self) {
        let (name, routine) = (self.entry_point.name, self.entry_point.routine);
        let has_pointer_arrays = self.has_pointer_arrays();
        let precision = self.sample_precision(has_pointer_arrays);
        self.math_mode = precision.math_mode;
        if routine != Routine::GroupedGemm && precision.input != S8 && self.rng.random_bool(0.25) {
            self.pointer_mode = CUBLAS_POINTER_MODE_DEVICE;
        }
        let algo = self.sample(&[CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT, 5]);
        let [input_type, output_type] = [precision.input, precision.output].map(get_data_type);
        let types = [("a_type", input_type), ("b_type", input_type), ("c_type", output_type)];
        let options = types.into_iter().chain([("compute_type", precision.compute_type), ("algo", algo)]);
        self.arguments.extend(options.map(|(name, value)| (name, i64::from(value))));

        let group_count = if routine == Routine::GroupedGemm { self.rng.random_range(0..4) } else { 1 };
        let mut groups = Vec::new();
        for _ in 0..group_count {
            let batch = if name.contains("Batched") { self.sample(&[0, 1, 2, 2, 3, 3]) } else { 1 };
            let (mut arguments, problem) = match routine {
                Routine::Gemv => self.generate_gemv(precision, batch),
                _ => self.generate_gemm(precision, batch),
            };
            arguments.insert("batch_count", batch as i64);
            groups.push((arguments, problem));
        }
        if has_pointer_arrays {
            let names = if routine == Routine::Gemv { ["a", "x", "y"] } else { ["a", "b", "c"] };
            for (index, name) in names.into_iter().enumerate() {
                let origins = Vec::from_iter(groups.iter().flat_map(|(_, problem)| {
                    [&problem.a, &problem.b, &problem.d][index].origins[..problem.extents[0]].to_vec()
                }));
                let array = self.store_pointers(&origins);
                self.arguments.insert(name, array);
            }
        }
        if routine == Routine::GroupedGemm {
            for parameter in ["transa", "transb", "m", "n", "k", "lda", "ldb", "ldc", "batch_count"] {
                let size = if name.ends_with("_64") && !parameter.starts_with("trans") { 8 } else { 4 };
                let array = self.store_on_host(groups.iter().map(|(arguments, _)| arguments[parameter] as u64), size);
                self.arguments.insert(if parameter == "batch_count" { "group_size" } else { parameter }, array);
            }
            for (index, parameter) in ["alpha", "beta"].into_iter().enumerate() {
                let values =
                    groups.iter().map(|(_, problem)| precision.scalar.encode([problem.alpha, problem.beta][index]));
                let array = self.store_on_host(values, precision.scalar.size());
                self.arguments.insert(parameter, array);
            }
            self.arguments.insert("group_count", group_count);
        } else {
            let (arguments, problem) = &groups[0];
            let scalars = [("alpha", problem.alpha), ("beta", problem.beta)]
                .map(|(name, value)| (name, self.store_scalar(precision.scalar, value)));
            for (name, value) in arguments.clone().into_iter().chain(scalars) {
                self.arguments.entry(name).or_insert(value);
            }
        }
        groups.into_iter().for_each(|(_, problem)| self.add_problem(problem));
    }

    /// Allocates X for an `op(X)` of these extents. It returns `op(X)`, the leading dimension and the batch stride.
    pub fn allocate_input(
        &mut self,
        element: ElementType,
        [batch, rows, cols]: [usize; 3],
        operation: i32,
    ) -> (Operand, i64, i64) {
        let transposes = operation != CUBLAS_OP_N;
        let (mut stored, leading, mut stride) =
            self.allocate_matrices(element, if transposes { [batch, cols, rows] } else { [batch, rows, cols] });
        if self.rng.random_bool(0.2) {
            (stored.origins, stride) = (vec![stored.origins[0]; stored.origins.len()], 0);
        }
        (if transposes { stored.transposed() } else { stored }, leading, stride)
    }

    fn generate_gemm(&mut self, precision: Precision, batch: usize) -> (BTreeMap<&'static str, i64>, Problem) {
        let [m, n, mut k] = [(); 3].map(|()| self.sample_extent());
        // With such a k, cuBLAS requires aligned addresses in a pointer array.
        k += usize::from(self.has_pointer_arrays() && !self.is_aligned && k > 0 && k.is_multiple_of(4));
        let [transa, transb] = [(); 2].map(|()| self.sample(&[CUBLAS_OP_N, CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C]));
        let (a, lda, stride_a) = self.allocate_input(precision.input, [batch, m, k], transa);
        let (b, ldb, stride_b) = self.allocate_input(precision.input, [batch, k, n], transb);
        let (c, ldc, stride_c) = self.allocate_matrices(precision.output, [batch, m, n]);
        let arguments = [
            [("transa", transa.into()), ("transb", transb.into()), ("k", k as i64)],
            [("m", m as i64), ("n", n as i64), ("a", self.get_address(&a))],
            [("b", self.get_address(&b)), ("c", self.get_address(&c)), ("lda", lda)],
            [("ldb", ldb), ("ldc", ldc), ("stride_a", stride_a)],
        ];
        let arguments = arguments.into_iter().flatten().chain([("stride_b", stride_b), ("stride_c", stride_c)]);
        (arguments.collect(), self.sample_problem(precision, [batch, m, n, k], [a, b, c]))
    }

    fn generate_gemv(&mut self, precision: Precision, batch: usize) -> (BTreeMap<&'static str, i64>, Problem) {
        let [outputs, inputs] = [(); 2].map(|()| self.sample_extent());
        let trans = self.sample(&[CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C]);
        let (a, lda, stride_a) = self.allocate_input(precision.input, [batch, outputs, inputs], trans);
        let [m, n] = if trans == CUBLAS_OP_N { [outputs, inputs] } else { [inputs, outputs] };
        let mut arguments = BTreeMap::from([("trans", trans.into()), ("m", m as i64), ("n", n as i64), ("lda", lda)]);
        arguments.extend([("a", self.get_address(&a)), ("stride_a", stride_a)]);
        let increments: &[isize] = if self.has_parameter("batch_count") { &[1, 1, 2, 3] } else { &[1, 2, -1, -3] };
        let [x, y] = [
            (["x", "incx", "stride_x"], precision.input, inputs),
            (["y", "incy", "stride_y"], precision.output, outputs),
        ]
        .map(|(names, element, length)| {
            let increment = self.sample(increments);
            let (mut vector, stride) =
                self.allocate_strided(element, [batch, length, 1], [increment.unsigned_abs(), 0]);
            arguments.extend(names.into_iter().zip([self.get_address(&vector), increment as i64, stride]));
            if increment < 0 {
                (vector.origins[0], vector.strides[0]) = (vector.locate(0, length.max(1) - 1, 0).start, increment);
            }
            vector
        });
        // BLAS leaves y alone if x is empty.
        let extents = [batch, if inputs == 0 { 0 } else { outputs }, 1, inputs];
        (arguments, self.sample_problem(precision, extents, [a, x, y]))
    }
}
