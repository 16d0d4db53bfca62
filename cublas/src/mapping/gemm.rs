//! A gemm-bi problem on raw addresses.

use gemm_bi::{Activation, ElementType, GemmDescriptor, Layout, MathMode};

use super::arguments::Address;

/// How a matrix's elements are located from its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Addressing {
    /// By its layout.
    #[default]
    Strided,
    /// The address is that of a device array, with a pointer to each matrix of the batch.
    PointerArray,
    /// It is one vector, whose layout lists its elements from last to first: a negative increment.
    Reversed,
}

/// A matrix in device memory, or a batch of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// Not null, unless the matrix is empty.
    pub address: Address,
    /// The type of the elements.
    pub element: ElementType,
    /// The shape and strides.
    pub layout: Layout,
    /// The meaning of `address`.
    pub addressing: Addressing,
}

impl Matrix {
    /// A matrix that its layout alone describes.
    pub fn new(address: Address, element: ElementType, layout: Layout) -> Self {
        Self { address, element, layout, addressing: Addressing::Strided }
    }

    /// The transpose, in the same memory.
    pub fn transposed(self) -> Self {
        Self { layout: self.layout.transposed(), ..self }
    }
}

/// Alpha or beta.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A value that was read during the call.
    Host(f64),
    /// A value that is read when the GEMM runs.
    Device(Address, ElementType),
}

/// `D = act(alpha·A·B + beta·C + bias)`, with the operands of [`gemm_bi::Output`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "gemm-bi documents them")]
pub struct Gemm {
    pub math: MathMode,
    pub activation: Activation,
    pub alpha: Scalar,
    pub beta: Scalar,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Option<Matrix>,
    pub d: Matrix,
    pub bias: Option<Matrix>,
    pub pre_activation: Option<Matrix>,
    /// Of the rows, and of the columns. Each is a row vector.
    pub scales: [Option<Matrix>; 2],
    /// Of A, and of B.
    pub block_scales: [Option<Matrix>; 2],
    /// The bytes that every address in a pointer array is a multiple of, if that is more than an element's size.
    pub pointer_alignment: Option<usize>,
}

impl Gemm {
    /// A GEMM whose C is D.
    pub(super) fn new(math: MathMode, [alpha, beta]: [Scalar; 2], [a, b, d]: [Matrix; 3]) -> Self {
        Self {
            math,
            activation: Activation::Identity,
            alpha,
            beta,
            a,
            b,
            c: Some(d),
            d,
            bias: None,
            pre_activation: None,
            scales: [None; 2],
            block_scales: [None; 2],
            pointer_alignment: None,
        }
    }

    /// `Dᵀ = Bᵀ·Aᵀ`, in the same memory.
    ///
    /// Row-major programs pass their weights as cuBLAS's A. The Split mode and the scales are not symmetric in A and
    /// B, so only the transpose has the bits of gemm-bi's own linear layer.
    pub(super) fn transposed(self) -> Self {
        let transpose = |matrix: Option<Matrix>| matrix.map(Matrix::transposed);
        Self {
            a: self.b.transposed(),
            b: self.a.transposed(),
            c: transpose(self.c),
            d: self.d.transposed(),
            bias: transpose(self.bias),
            pre_activation: transpose(self.pre_activation),
            scales: [self.scales[1], self.scales[0]],
            block_scales: [self.block_scales[1], self.block_scales[0]].map(transpose),
            ..self
        }
    }

    /// Drops the operands that BLAS does not read, and which may therefore be null. `None` if D would not change.
    pub(super) fn drop_unread_operands(mut self) -> Option<Self> {
        let Layout { rows, cols, .. } = self.d.layout;
        if self.beta == Scalar::Host(0.0) {
            self.c = None;
        }
        if self.alpha == Scalar::Host(0.0) || self.a.layout.cols == 0 {
            self.a = Matrix::new(0, self.a.element, Layout::row_major(rows, 0));
            self.b = Matrix::new(0, self.b.element, Layout::row_major(0, cols));
            // An i32 output accepts no other alpha.
            (self.alpha, self.scales, self.block_scales) = (Scalar::Host(1.0), [None; 2], [None; 2]);
            let has_epilogue = self.bias.is_some() || self.activation != Activation::Identity;
            if self.beta == Scalar::Host(1.0) && self.c == Some(self.d) && !has_epilogue {
                return None;
            }
        }
        (!self.d.layout.is_empty()).then_some(self)
    }

    /// Its shapes, types and numerics, with gemm-bi's default orders.
    pub fn get_descriptor(&self) -> GemmDescriptor {
        let Layout { rows, cols, batch, .. } = self.d.layout;
        let mut descriptor = GemmDescriptor::new(rows, cols, self.a.layout.cols, self.a.element)
            .with_math(self.math)
            .with_b_input(self.b.element)
            .with_output(self.d.element)
            .with_batch(batch)
            .with_activation(self.activation);
        descriptor.bias = self.bias.map(|bias| bias.element);
        descriptor.block_scaled = self.block_scales[0].is_some();
        descriptor
    }
}
