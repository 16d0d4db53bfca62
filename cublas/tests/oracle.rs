//! What a call must compute, from cuBLAS's definition of its arguments. It shares no code with the mapping.

use anyhow::{Result, ensure};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{Activation, ElementType, GemmDescriptor, Generation, Layout, MathMode};

/// Locates elements in the test's memory.
#[derive(Clone, Debug)]
pub struct Operand {
    pub element: ElementType,
    /// For each matrix, the byte offset of element (0, 0).
    pub origins: Vec<usize>,
    /// In elements, from one row to the next and from one column to the next.
    pub strides: [isize; 2],
}

impl Operand {
    pub fn locate(&self, matrix: usize, row: usize, col: usize) -> std::ops::Range<usize> {
        let (size, index) = (self.element.size(), row as isize * self.strides[0] + col as isize * self.strides[1]);
        let start = self.origins[matrix].strict_add_signed(index * size as isize);
        start..start + size
    }

    pub fn read_bits(&self, memory: &[u8], matrix: usize, row: usize, col: usize) -> u64 {
        memory[self.locate(matrix, row, col)].iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte))
    }

    pub fn read_value(&self, memory: &[u8], matrix: usize, row: usize, col: usize) -> f64 {
        self.element.decode(self.read_bits(memory, matrix, row, col))
    }

    pub fn write_value(&self, memory: &mut [u8], [matrix, row, col]: [usize; 3], value: f64) {
        let bytes = self.element.encode(value).to_le_bytes();
        memory[self.locate(matrix, row, col)].copy_from_slice(&bytes[..self.element.size()]);
    }

    pub fn transposed(&self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self.clone() }
    }
}

/// `D = act(alpha·A·B + beta·C + bias)`, where A is cuBLAS's `op(A)`.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The batch count, m, n and k.
    pub extents: [usize; 4],
    pub math: MathMode,
    /// The largest relative error of a product or a sum that the compute type allows.
    pub roundoff: f64,
    pub alpha: f64,
    pub beta: f64,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub d: Operand,
    /// `m × 1`.
    pub bias: Option<Operand>,
    pub activation: Activation,
    pub auxiliary: Option<Operand>,
    /// `m × 1` and `n × 1`.
    pub scales: [Option<Operand>; 2],
    /// For A and for B's transpose: the rows that share a scale, and a matrix with a column for each 128 of k.
    pub block_scales: Option<[(usize, Operand); 2]>,
    /// Whether the native call has the tokens of cuBLAS's B as its rows.
    pub is_transposed: bool,
}

impl Problem {
    fn list_indices(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, m, n, _] = self.extents;
        (0..batch * m * n).map(move |index| [index / (m * n), index / n % m, index % n])
    }

    /// The activation's argument in f64, and the sum of its terms' magnitudes.
    fn compute_element(&self, memory: &[u8], [matrix, row, col]: [usize; 3]) -> (f64, f64) {
        let read = |operand: &Operand, row, col| operand.read_value(memory, matrix, row, col);
        let mut terms = Vec::new();
        for index in 0..if self.alpha == 0.0 { 0 } else { self.extents[3] } {
            let mut term = self.alpha * read(&self.a, row, index) * read(&self.b, index, col);
            for (side, outer) in [row, col].into_iter().enumerate() {
                term *= self.scales[side].as_ref().map_or(1.0, |scales| read(scales, outer, 0));
                if let Some((extent, scales)) = self.block_scales.as_ref().map(|scales| &scales[side]) {
                    term *= read(scales, outer / extent, index / 128);
                }
            }
            terms.push(term);
        }
        terms.extend((self.beta != 0.0).then(|| self.beta * read(&self.c, row, col)));
        terms.extend(self.bias.as_ref().map(|bias| read(bias, row, 0)));
        (terms.iter().sum(), terms.iter().map(|term| term.abs()).sum())
    }

    /// Checks the outputs in `actual` against a naive f64 GEMM on `initial`.
    pub fn check_error_bound(&self, initial: &[u8], actual: &[u8]) -> Result<()> {
        for indices @ [matrix, row, col] in self.list_indices() {
            let (argument, magnitude) = self.compute_element(initial, indices);
            let gelu_argument = (2.0 / std::f64::consts::PI).sqrt() * (argument + 0.044715 * argument.powi(3));
            let (result, activation_error) = match self.activation {
                Activation::Relu => (argument.max(0.0), 0.0),
                // cuBLAS may use the hardware's tanh, which has 11 bits.
                Activation::GeluTanh => (0.5 * argument * (1.0 + gelu_argument.tanh()), 1e-3 * argument.abs()),
                _ => (argument, 0.0),
            };
            let auxiliary = self.auxiliary.as_ref().map(|auxiliary| (auxiliary, argument));
            for (output, exact) in [(&self.d, result)].into_iter().chain(auxiliary) {
                let element = output.element;
                // cuBLAS may round the product to the output type before it adds C.
                let c = if self.beta == 0.0 { 0.0 } else { self.beta * self.c.read_value(initial, matrix, row, col) };
                let rounding_error = match element {
                    ElementType::I32 => 0.0,
                    ElementType::S8 => 1.0,
                    _ => {
                        (exact.abs() + c.abs()).max(2f64.powi(element.min_exponent()))
                            * 2f64.powi(1 - element.precision() as i32)
                    }
                };
                let sum_error = 2.0 * (self.extents[3] + 4) as f64 * self.roundoff * magnitude;
                let (expected, limit) =
                    (element.decode(element.encode(exact)), sum_error + activation_error + rounding_error);
                let value = output.read_value(actual, matrix, row, col);
                ensure!((value - expected).abs() <= limit, "element {indices:?} is {value}, not {expected} ± {limit}");
            }
        }
        Ok(())
    }

    /// Writes the bits of gemm-bi's own API, as its CPU reference computes them on dense copies of the operands.
    pub fn write_native_result(&self, generation: Generation, initial: &[u8], memory: &mut [u8]) -> Result<()> {
        let [batch, m, n, k] = self.extents;
        for matrix in 0..if m * n == 0 { 0 } else { batch } {
            let copy_dense = |operand: &Operand, rows, cols| {
                let get_bits = |_, row, col| operand.read_bits(initial, matrix, row, col);
                HostMatrix::from_bits(operand.element, Layout::row_major(rows, cols), get_bits)
            };
            let copy_oriented = |operand: &Operand, rows, cols| match self.is_transposed {
                true => copy_dense(&operand.transposed(), cols, rows),
                false => copy_dense(operand, rows, cols),
            };
            let [x_side, w_side] = if self.is_transposed { [1, 0] } else { [0, 1] };
            let (inputs, outer) = ([self.a.clone(), self.b.transposed()], [m, n]);
            let (x, w) =
                (copy_dense(&inputs[x_side], outer[x_side], k)?, copy_dense(&inputs[w_side], outer[w_side], k)?);
            let c = copy_oriented(&self.c, m, n)?;
            let bias = self.bias.as_ref().map(|bias| copy_oriented(bias, m, 1)).transpose()?;
            let [x_scales, w_scales] = [x_side, w_side]
                .map(|side| self.scales[side].as_ref().map(|scales| copy_dense(scales, outer[side], 1).unwrap()));
            let [x_blocks, w_blocks] = [x_side, w_side].map(|side| {
                let (extent, scales) = &self.block_scales.as_ref()?[side];
                Some(copy_dense(scales, outer[side].div_ceil(*extent), k.div_ceil(128)).unwrap())
            });
            let w_blocks = w_blocks.as_ref().map(HostMatrix::transposed);
            let epilogue = Epilogue {
                // An i32 output takes no alpha, and with 0 there is no product.
                alpha: if self.alpha == 0.0 && self.d.element == ElementType::I32 { 1.0 } else { self.alpha },
                beta: self.beta,
                c: (self.beta != 0.0).then_some(&c),
                bias: bias.as_ref(),
                scales: [x_scales.as_ref(), w_scales.as_ref()],
                block_scales: [x_blocks.as_ref(), w_blocks.as_ref()],
                offsets: None,
            };
            let read_k = if epilogue.alpha == self.alpha { k } else { 0 };
            let mut layer = GemmDescriptor::new(outer[x_side], outer[w_side], read_k, x.element())
                .with_math(self.math)
                .with_b_input(w.element())
                .with_output(self.d.element);
            (layer.bias, layer.block_scaled) = (bias.as_ref().map(HostMatrix::element), x_blocks.is_some());
            let (x, w) = (x.part(0..layer.m, 0..read_k)?, w.part(0..layer.n, 0..read_k)?);
            for (output, activation) in
                [(Some(&self.d), self.activation), (self.auxiliary.as_ref(), Activation::Identity)]
            {
                let Some(output) = output else { continue };
                let y =
                    reference::gemm(generation, &layer.with_activation(activation), &x, &w.transposed(), &epilogue)?;
                let output = if self.is_transposed { output.transposed() } else { output.clone() };
                for (index, bytes) in y.bytes().chunks(output.element.size()).enumerate() {
                    memory[output.locate(matrix, index / layer.n, index % layer.n)].copy_from_slice(bytes);
                }
            }
        }
        Ok(())
    }
}
