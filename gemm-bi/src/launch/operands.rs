//! A call's operands, and their validation against a descriptor.

use super::batches::{Batch, BatchMut, BatchRef};
use super::packed_weights::{PackedWeightsRef, Packing};
use crate::cuda::view::{MatrixMut, MatrixRef, View};
use crate::planner::problem::{OperandProperties, Problem};
use crate::problem::addressing::Addressing;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::layout::{Layout, Order};
use crate::problem::math::MathMode;
use crate::problem::operand_checks::{
    check_addends, check_block_scales, check_device_scalar, check_direct, check_presence, validate_scales,
};
use crate::problem::pieces::check_pieces;
use crate::problem::shape::Shape;
use crate::problem::sliced_layout::SlicedLayout;
use crate::problem::weight_format::WeightFormat;

/// A or B, and its block scales or pieces if it has any. A [`MatrixRef`] converts to one, as do a
/// [`BatchRef`], [packed weights](crate::PackedWeights) and [sliced weights](crate::SlicedWeights).
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) matrix: View<'a>,
    pub(crate) scales: Option<View<'a>>,
    pub(crate) pieces: Option<View<'a>>,
    /// If present, `matrix` has the shape of the weights, and its elements must not be read.
    pub(crate) packing: Option<Packing>,
    /// Likewise.
    pub(crate) slicing: Option<SlicedLayout>,
    pub(crate) addressing: Addressing,
}

impl<'a> MatrixRef<'a> {
    /// This fp8 matrix with a matrix of f32 `scales`, in any layout, each for one block of it. The blocks are 1 × 128
    /// in A, and 128 × 128 in B; those at the edges may be smaller.
    pub fn with_block_scales(self, scales: MatrixRef<'a>) -> Input<'a> {
        Input { scales: Some(scales.0), ..self.into() }
    }

    /// This f32 matrix with the `pieces` that [`split`](crate::split) made of it as it is now. They save the Split
    /// mode a pass, and give the same bits.
    pub fn with_pieces(self, pieces: MatrixRef<'a>) -> Input<'a> {
        Input { pieces: Some(pieces.0), ..self.into() }
    }
}

impl<'a> From<MatrixRef<'a>> for Input<'a> {
    fn from(matrix: MatrixRef<'a>) -> Self {
        BatchRef::from(matrix).into()
    }
}

impl<'a> From<BatchRef<'a>> for Input<'a> {
    fn from(BatchRef(batch): BatchRef<'a>) -> Self {
        Self {
            matrix: batch.view,
            scales: None,
            pieces: None,
            packing: None,
            slicing: None,
            addressing: batch.addressing,
        }
    }
}

impl<'a> From<PackedWeightsRef<'a>> for Input<'a> {
    fn from(weights: PackedWeightsRef<'a>) -> Self {
        Self { packing: Some(Packing::new(&weights)), ..MatrixRef(weights.get_matrix()).into() }
    }
}

impl<'a> PackedWeightsRef<'a> {
    /// The `[inputs, outputs]` transpose, which is B in the forward pass.
    pub fn transposed(self) -> Input<'a> {
        Input::from(self).transposed()
    }
}

impl<'a> Input<'a> {
    /// The transpose of the matrix, and of its scales or pieces.
    pub fn transposed(self) -> Self {
        let [scales, pieces] = [self.scales, self.pieces].map(|view| view.map(View::transposed));
        Self { matrix: self.matrix.transposed(), scales, pieces, ..self }
    }

    pub(crate) fn list_reads([a, b]: [Self; 2]) -> [Option<View<'a>>; 6] {
        [Some(a.matrix), Some(b.matrix), a.scales, b.scales, a.pieces, b.pieces]
    }

    pub(crate) fn get_batch(&self) -> Batch<'a> {
        Batch { view: self.matrix, addressing: self.addressing }
    }

    fn get_weight_format(&self) -> Option<WeightFormat> {
        self.packing.map(|packing| packing.layout.format())
    }

    fn validate_b(self, descriptor: &GemmDescriptor) -> Result<Self> {
        if self.get_weight_format() != descriptor.weights {
            let describe =
                |format: Option<WeightFormat>| format.map_or("dense".into(), |format| format!("packed {format}"));
            let expected = format_args!("{}, as in the descriptor", describe(descriptor.weights));
            return Err(Error::invalid("B", describe(self.get_weight_format()), expected));
        }
        if self.packing.is_none() {
            return Ok(Self {
                matrix: self.matrix.validate_input("B", descriptor.b_input, descriptor.b_layout())?,
                ..self
            });
        }
        // Unlike a dense vector, a packed one has only one order.
        self.matrix.shape().check_input("B", descriptor.b_input, descriptor.b_layout())?;
        let order = self.matrix.layout.order;
        (order == descriptor.b_order).ok_or_else(|| Error::invalid("B", order, descriptor.b_order)).map(|()| self)
    }

    /// Validates A and B, and converts them to the descriptor's orders.
    pub(crate) fn validate(descriptor: &GemmDescriptor, a: Self, b: Self) -> Result<[Self; 2]> {
        if a.packing.is_some() {
            return Err(Error::unsupported("passing packed weights as A", "pass them as B, and transpose the GEMM"));
        }
        for (operand, input) in [a, b].iter().enumerate() {
            input
                .slicing
                .map_or(Ok(()), |sliced| sliced.check_operand(descriptor, operand, input.matrix.layout.order))?;
        }
        check_direct(descriptor, "A", a.addressing == Addressing::Strided)?;
        check_direct(descriptor, "B", b.addressing == Addressing::Strided)?;
        let checked = [
            Self { matrix: a.matrix.validate_input("A", descriptor.input, descriptor.a_layout())?, ..a },
            b.validate_b(descriptor)?,
        ];
        check_block_scales(descriptor, [a, b].map(|input| input.scales.map(|scales| scales.shape())))?;
        for (Self { matrix, .. }, pieces) in [a, b].into_iter().filter_map(|input| Some((input, input.pieces?))) {
            if descriptor.math != MathMode::Split {
                return Err(Error::unsupported(
                    format_args!("{} math on pieces", descriptor.math),
                    "they are for split math",
                ));
            }
            check_pieces(matrix.shape(), pieces.shape(), pieces.memory.address)?;
        }
        // A vector may have changed its order, which its pieces cannot. A list's table has no address for pieces.
        let is_usable =
            |input: &Self, pieces: &View<'_>| pieces.layout.order == input.matrix.layout.order && !descriptor.indirect;
        Ok(checked.map(|input| Self { pieces: input.pieces.filter(|pieces| is_usable(&input, pieces)), ..input }))
    }
}

/// The epilogue's arguments: D, alpha, scales, beta·C, the bias, the pre-activation and the groups' offsets.
///
/// A [`MatrixMut`] or a [`BatchMut`] converts to an `Output` that is overwritten.
#[derive(Debug)]
#[must_use]
pub struct Output<'a> {
    pub(crate) d: View<'a>,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) c: Option<View<'a>>,
    /// Whether an extent of 1 in C is broadcast over D's rows or columns.
    pub(crate) broadcasts_c: bool,
    pub(crate) bias: Option<View<'a>>,
    pub(crate) pre_activation: Option<View<'a>>,
    pub(crate) offsets: Option<View<'a>>,
    /// For the rows, and for the columns.
    pub(crate) scales: [Option<View<'a>>; 2],
    /// Of D and C.
    pub(crate) addressing: [Addressing; 2],
    /// In place of alpha and beta.
    pub(crate) device_scalars: [Option<View<'a>>; 2],
}

impl<'a> Output<'a> {
    /// Overwrites `d`.
    pub fn new(d: MatrixMut<'a>) -> Self {
        Self {
            d: d.0,
            alpha: 1.0,
            beta: 0.0,
            c: None,
            broadcasts_c: false,
            bias: None,
            pre_activation: None,
            offsets: None,
            scales: [None; 2],
            addressing: [Addressing::Strided; 2],
            device_scalars: [None; 2],
        }
    }

    /// Scales A·B. Alpha is first rounded to f32, unless the inputs are f64; if it is then 0, A and B are not read.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Takes alpha from a `1 × 1` float matrix when the GEMM runs, which makes it
    /// [indirect](GemmDescriptor::indirect). The bits are those of the same value on the host.
    pub fn device_alpha(self, alpha: MatrixRef<'a>) -> Self {
        Self { device_scalars: [Some(alpha.0), self.device_scalars[1]], ..self }
    }

    /// The same for the beta of [`plus`](Self::plus) or [`accumulate`](Self::accumulate), whose own is ignored.
    pub fn device_beta(self, beta: MatrixRef<'a>) -> Self {
        Self { device_scalars: [self.device_scalars[0], Some(beta.0)], ..self }
    }

    /// Scales each row of an fp8 or integer GEMM by an f32 from a vector of `m`, or all by a `1 × 1` matrix.
    ///
    /// Element `(i, j)` has `(alpha · row[i]) · column[j]` in place of alpha. A batch has one vector for each GEMM.
    pub fn row_scales(self, scales: MatrixRef<'a>) -> Self {
        Self { scales: [Some(scales.0), self.scales[1]], ..self }
    }

    /// The same for the `n` columns. A batch can also have one vector for each group.
    pub fn column_scales(self, scales: MatrixRef<'a>) -> Self {
        Self { scales: [self.scales[0], Some(scales.0)], ..self }
    }

    /// Adds `beta·c`. `c` has D's type and shape, in either order. It is not read if beta is 0.
    ///
    /// In a semiring beta is 1, and `c` is reduced into the result. With an i32 output beta is 1, and the sum wraps.
    pub fn plus(self, beta: f64, c: MatrixRef<'a>) -> Self {
        self.plus_batch(beta, c.into())
    }

    /// The same for a C with two batch strides or an array of pointers.
    pub fn plus_batch(self, beta: f64, BatchRef(c): BatchRef<'a>) -> Self {
        Self { beta, c: Some(c.view), addressing: [self.addressing[0], c.addressing], ..self }
    }

    /// Adds beta times what D holds: C is D itself.
    pub fn accumulate(self, beta: f64) -> Self {
        Self { beta, c: Some(self.d), addressing: [self.addressing[0]; 2], ..self }
    }

    /// Adds `bias`: a `1 × n` matrix to every row, or an `m × 1` matrix to every column. A batch has one for each GEMM,
    /// except that groups along M share one `m × 1` matrix.
    pub fn bias(self, bias: MatrixRef<'a>) -> Self {
        Self { bias: Some(bias.0), ..self }
    }

    /// Also stores the activation's argument, which a backward pass needs. It has D's type, shape and order.
    pub fn keep_pre_activation(self, pre_activation: MatrixMut<'a>) -> Self {
        Self { pre_activation: Some(pre_activation.0), ..self }
    }

    /// Partitions the tokens into groups. `offsets` is a row of i32 on the device, and holds where each group ends.
    ///
    /// An end counts as at least the one before it, or 0, and as at most the number of tokens. Tokens past the
    /// last end belong to no group: their rows of D are not written, and they add nothing to a dW.
    pub fn offsets(self, offsets: MatrixRef<'a>) -> Self {
        Self { offsets: Some(offsets.0), ..self }
    }

    /// For the transposed GEMM, which must have no bias.
    pub(crate) fn transposed(self) -> Self {
        let [c, pre_activation] = [self.c, self.pre_activation].map(|view| view.map(View::transposed));
        Self { d: self.d.transposed(), c, pre_activation, scales: [self.scales[1], self.scales[0]], ..self }
    }

    pub(crate) fn list_reads(&self) -> [Option<View<'a>>; 7] {
        let ([row_scales, column_scales], [alpha, beta]) = (self.scales, self.device_scalars);
        [self.c, self.bias, self.offsets, row_scales, column_scales, alpha, beta]
    }

    /// D, C, the bias and the pre-activation.
    pub(crate) fn list_batches(&self) -> [Option<Batch<'a>>; 4] {
        let [d, c] = [(Some(self.d), self.addressing[0]), (self.c, self.addressing[1])]
            .map(|(view, addressing)| Some(Batch { view: view?, addressing }));
        [d, c, self.bias.map(Batch::strided), self.pre_activation.map(Batch::strided)]
    }

    /// For each of D, C, alpha and beta, whether a GEMM that is not indirect can take it.
    fn list_direct_operands(&self) -> [(&'static str, bool); 4] {
        let [d, c] = self.addressing.map(|addressing| addressing == Addressing::Strided);
        let [alpha, beta] = self.device_scalars.map(|scalar| scalar.is_none());
        [("D", d), ("C", c), ("alpha", alpha), ("beta", beta)]
    }

    pub(crate) fn list_writes(&self) -> [Option<View<'a>>; 2] {
        [Some(self.d), self.pre_activation]
    }

    /// Validates every operand, converts D and the pre-activation to the descriptor's order, and drops an unread C.
    pub(crate) fn validate(&self, descriptor: &GemmDescriptor) -> Result<Self> {
        let written = |name, view: View<'a>| view.validate(name, descriptor.output, descriptor.d_layout());
        let offsets = |view: View<'a>| {
            view.validate("the row of offsets", ElementType::I32, Layout::row_major(1, descriptor.batch))
        };
        check_presence("the row of offsets", self.offsets.is_some(), descriptor.ragged.is_some())?;
        self.list_direct_operands()
            .into_iter()
            .try_for_each(|(name, is_direct)| check_direct(descriptor, name, is_direct))?;
        for (name, scalar) in ["alpha", "beta"].into_iter().zip(self.device_scalars) {
            scalar.iter().try_for_each(|scalar| check_device_scalar(name, scalar.shape()))?;
        }
        if self.device_scalars[1].is_some() && self.c.is_none() {
            return Err(Error::invalid("C", "absent", "present if beta is on the device"));
        }
        let shape = |view: Option<View<'a>>| view.map(|view| view.shape());
        let mut c = shape(self.c);
        if let Some(Shape { layout, .. }) = c.as_mut().filter(|_| self.broadcasts_c) {
            let expand = |extent, full_extent| if extent == 1 { full_extent } else { extent };
            (layout.rows, layout.cols) = (expand(layout.rows, descriptor.m), expand(layout.cols, descriptor.n));
        }
        check_addends(descriptor, [self.alpha, self.beta], c, shape(self.bias))?;
        descriptor.check_epilogue_feature("a pre-activation", self.pre_activation.is_some())?;
        let layouts = validate_scales(descriptor, self.scales.map(shape))?;
        // A scalar on the device is lowered as 1, so that the launch has every operand that it could need.
        let [alpha, beta] = [(self.alpha, self.device_scalars[0]), (self.beta, self.device_scalars[1])]
            .map(|(value, on_device)| on_device.map_or(descriptor.input.round_scalar(value), |_| 1.0));
        Ok(Self {
            d: written("D", self.d)?,
            alpha,
            beta,
            c: self.c.filter(|_| beta != 0.0),
            pre_activation: self.pre_activation.map(|view| written("the pre-activation", view)).transpose()?,
            offsets: self.offsets.map(offsets).transpose()?,
            scales: [0, 1]
                .map(|index| self.scales[index].zip(layouts[index]).map(|(view, layout)| View { layout, ..view })),
            ..*self
        })
    }
}

impl<'a> From<MatrixMut<'a>> for Output<'a> {
    fn from(d: MatrixMut<'a>) -> Self {
        Self::new(d)
    }
}

impl<'a> From<BatchMut<'a>> for Output<'a> {
    fn from(BatchMut(d): BatchMut<'a>) -> Self {
        Self { addressing: [d.addressing, Addressing::Strided], ..Self::new(MatrixMut(d.view)) }
    }
}

impl GemmDescriptor {
    /// The GEMM of these operands: their shapes, types, orders and batch. It checks nothing, and has no groups.
    pub fn of<'i>(math: MathMode, a: impl Into<Input<'i>>, b: impl Into<Input<'i>>, output: &Output<'_>) -> Self {
        let (a, b, d) = (a.into(), b.into(), output.d);
        // A vector has both orders, and is read fastest along K.
        let order = |view: View<'_>, along_k| view.layout.in_order(view.element, along_k).unwrap_or(view.layout).order;
        let (a_matrix, b_matrix) = (a.matrix, b.matrix);
        let descriptor = Self::new(a_matrix.layout.rows, b_matrix.layout.cols, a_matrix.layout.cols, a_matrix.element)
            .with_math(math)
            .with_output(d.element)
            .with_batch(d.layout.batch)
            .with_orders(order(a_matrix, Order::RowMajor), order(b_matrix, Order::ColMajor), d.layout.order);
        Self {
            b_input: if descriptor.b_inputs().contains(&b_matrix.element) {
                b_matrix.element
            } else {
                a_matrix.element
            },
            indirect: [a, b].iter().any(|input| input.addressing != Addressing::Strided)
                || output.list_direct_operands().iter().any(|(_, is_direct)| !is_direct),
            weights: b.get_weight_format(),
            b_order: if b.packing.is_some() { b_matrix.layout.order } else { descriptor.b_order },
            block_scaled: a.scales.or(b.scales).is_some(),
            bias: output.bias.map(|bias| bias.element),
            ..descriptor
        }
    }
}

impl Problem {
    /// For the operands of one call.
    pub fn with_operands(self, inputs: &[Input<'_>; 2]) -> Self {
        let describe = |input: Input<'_>| {
            let is_strided = input.addressing == Addressing::Strided;
            let view = if is_strided { input.matrix } else { input.get_batch().get_prototype() };
            let properties = OperandProperties::new(
                view.memory.address,
                view.shape(),
                input.pieces.is_some() || input.slicing.is_some(),
            );
            OperandProperties {
                is_aligned: properties.is_aligned || input.packing.is_some(),
                is_broadcast: properties.is_broadcast && is_strided,
                ..properties
            }
        };
        Self { operands: inputs.map(describe), ..self }
    }
}
