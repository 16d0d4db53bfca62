//! A linear layer's forward and backward passes.

use super::mlp::MlpPlan;
use super::plan::GemmPlan;
use crate::cuda::scratch::Scratch;
use crate::cuda::stream::Stream;
use crate::cuda::view::MatrixRef;
use crate::launch::mlp::MlpInputs;
use crate::launch::operands::{Input, Output};
use crate::planner::preference::Preference;
use crate::problem::descriptor::{Activation, GemmDescriptor, Ragged};
use crate::problem::error::{Error, Result};
use crate::problem::layout::{Layout, Order};
use crate::problem::math::MathMode;

/// How a layer's weights, and so their gradient, are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightLayout {
    /// `[outputs, inputs]`, as in PyTorch: `Y = X·Wᵀ`.
    OutIn,
    /// `[inputs, outputs]`: `Y = X·W`.
    InOut,
}

/// The GEMMs of a linear layer. Shapes, types and orders come from each call's operands.
///
/// Each call plans itself and takes any scratch that makes it faster from a stream-ordered pool. If the pool has
/// none, the call runs without, with the same bits. It can be captured in a graph. X, Y and their gradients have a row
/// for each token.
///
/// With batches for operands it is a batch of layers. With [`Output::offsets`] it is a mixture of experts: the tokens
/// are sorted by expert, and the weights, the bias and their gradients are batches with a matrix for each expert.
///
/// [Packed weights](crate::PackedWeights) are `OutIn`, and serve the forward pass and dX.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Linear {
    weights: WeightLayout,
    math: Option<MathMode>,
    activation: Activation,
    segment: usize,
    token_segment: usize,
    preference: Preference,
}

impl Linear {
    /// The default segment of the sums over tokens.
    pub const DEFAULT_TOKEN_SEGMENT: usize = 4096;

    /// A layer with no activation, in its type's default mode.
    pub fn new(weights: WeightLayout) -> Self {
        Self {
            weights,
            math: None,
            activation: Activation::Identity,
            segment: GemmDescriptor::DEFAULT_SEGMENT,
            token_segment: Self::DEFAULT_TOKEN_SEGMENT,
            preference: Preference::default(),
        }
    }

    /// Sets the math mode of every pass.
    pub fn with_math(self, math: MathMode) -> Self {
        Self { math: Some(math), ..self }
    }

    /// Sets the forward pass's activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets the segment of the forward pass and dX. It changes the bits.
    pub fn with_segment(self, segment: usize) -> Self {
        Self { segment, ..self }
    }

    /// Sets the segment of dW and the bias gradient. It changes the bits.
    pub fn with_token_segment(self, token_segment: usize) -> Self {
        Self { token_segment, ..self }
    }

    /// Limits the planner's choices.
    pub fn with_preference(self, preference: Preference) -> Self {
        Self { preference, ..self }
    }

    /// `Y = act(X·Wᵀ + bias)`. A row's bits do not depend on the other rows.
    pub fn forward<'a, 'x, 'w>(
        &self,
        stream: &Stream,
        x: impl Into<Input<'x>>,
        weights: impl Into<Input<'w>>,
        y: impl Into<Output<'a>>,
    ) -> Result<()> {
        let (x, b) = (x.into(), self.as_out_in(weights.into()).transposed());
        check_extent("the number of inputs in X", x.matrix.layout.cols, b.matrix.layout.rows, "the weights")?;
        self.run_gemm(stream, x, b, y.into(), Ragged::M, self.activation)
    }

    /// `dX = dY·W`, where `dy` is the gradient before the activation. A row's bits do not depend on the other rows.
    pub fn backward_dx<'a, 'y, 'w>(
        &self,
        stream: &Stream,
        dy: impl Into<Input<'y>>,
        weights: impl Into<Input<'w>>,
        dx: impl Into<Output<'a>>,
    ) -> Result<()> {
        let (dy, b) = (dy.into(), self.as_out_in(weights.into()));
        check_extent("the number of outputs in dY", dy.matrix.layout.cols, b.matrix.layout.rows, "the weights")?;
        self.run_gemm(stream, dy, b, dx.into(), Ragged::M, Activation::Identity)
    }

    /// `Y = act(X·W_gateᵀ) ⊙ (X·W_upᵀ)`, rounded once. Where its [`MlpPlan`] is composed, it cannot run without scratch.
    pub fn forward_gated<'a, 'i>(
        &self,
        stream: &Stream,
        x: MatrixRef<'i>,
        gate_and_up: [MatrixRef<'i>; 2],
        y: impl Into<Output<'a>>,
    ) -> Result<()> {
        let [gate, up] = gate_and_up.map(|weights| self.as_out_in_matrix(weights).transposed());
        check_extent("the number of inputs in X", x.layout().cols, gate.layout().rows, "the weights")?;
        self.run_mlp_gemm(stream, MlpInputs::gate(x, gate, up), y.into(), self.activation)
    }

    /// The gate and up weights in a `stacked` matrix, such as a checkpoint's `gate_up_proj`: the first half of its
    /// outputs, and the second.
    pub fn unstack<'a>(&self, stacked: MatrixRef<'a>) -> Result<[MatrixRef<'a>; 2]> {
        let stacked = self.as_out_in_matrix(stacked);
        let outputs = stacked.layout().rows;
        if !outputs.is_multiple_of(2) {
            return Err(Error::invalid("the number of outputs in the stacked weights", outputs, "even"));
        }
        let halves = [stacked.rows(0..outputs / 2)?, stacked.rows(outputs / 2..outputs)?];
        Ok(halves.map(|half| self.as_out_in_matrix(half)))
    }

    /// `dZ = (dY·W) ⊙ activation′(Z)`, rounded once, where the previous layer made X of its pre-activation `z`.
    ///
    /// If `z` has twice X's columns, that layer was gated. It needs scratch as [`forward_gated`](Self::forward_gated) does.
    pub fn backward_dz<'a, 'i>(
        &self,
        stream: &Stream,
        dy: MatrixRef<'i>,
        weights: MatrixRef<'i>,
        activation: Activation,
        z: MatrixRef<'i>,
        dz: impl Into<Output<'a>>,
    ) -> Result<()> {
        let b = self.as_out_in_matrix(weights);
        check_extent("the number of outputs in dY", dy.layout().cols, b.layout().rows, "the weights")?;
        self.run_mlp_gemm(stream, MlpInputs::gradient(dy, b, z), dz.into(), activation)
    }

    /// `dW = dYᵀ·X`, shaped like the weights.
    ///
    /// With [`Output::accumulate`] into f32, calls on micro-batches that are whole segments give the bits of
    /// one call on all the tokens.
    pub fn backward_dw<'a>(
        &self,
        stream: &Stream,
        dy: MatrixRef<'_>,
        x: MatrixRef<'_>,
        dw: impl Into<Output<'a>>,
    ) -> Result<()> {
        check_extent("the number of tokens in X", x.layout().rows, dy.layout().rows, "dY")?;
        let dw: Output<'_> = dw.into();
        if dw.bias.is_some() {
            return Err(Error::unsupported("a bias on dW", "add it as C"));
        }
        // dY is always A: the Split mode and the scales do not treat A and B alike.
        let dw = if self.weights == WeightLayout::OutIn { dw } else { dw.transposed() };
        self.run_gemm(stream, dy.transposed().into(), x.into(), dw, Ragged::K, Activation::Identity)
    }

    /// The `1 × outputs` sums of dY's columns: dW against an input of ones.
    pub fn backward_bias<'a>(&self, stream: &Stream, dy: MatrixRef<'_>, db: impl Into<Output<'a>>) -> Result<()> {
        let (element, tokens) = (dy.element(), dy.layout().rows);
        let math = self.math.unwrap_or(MathMode::default_for(element));
        if math.semiring().is_some() || math == MathMode::Xor {
            return Err(Error::unsupported(format_args!("a bias gradient in {math} math"), "it is a sum of products"));
        }
        GemmDescriptor::new(1, dy.layout().cols, tokens, element).validate()?;
        let db = db.into();
        // An expert's first token must be aligned too.
        let spacing = if db.offsets.is_some() { 16 / element.size() } else { 1 };
        let ones = Scratch::ones(stream, element, tokens * spacing)?;
        let ones = ones.matrix(element, Layout::dense(1, tokens, Order::ColMajor).with_leading(spacing))?;
        self.run_gemm(stream, ones.into(), dy.into(), db, Ragged::K, Activation::Identity)
    }

    fn as_out_in<'a>(&self, weights: Input<'a>) -> Input<'a> {
        if self.weights == WeightLayout::OutIn { weights } else { weights.transposed() }
    }

    fn as_out_in_matrix<'a>(&self, weights: MatrixRef<'a>) -> MatrixRef<'a> {
        MatrixRef(self.as_out_in(weights.into()).matrix)
    }

    fn run_mlp_gemm(
        &self,
        stream: &Stream,
        inputs: MlpInputs<'_>,
        output: Output<'_>,
        activation: Activation,
    ) -> Result<()> {
        let math = self.math.unwrap_or(MathMode::default_for(inputs.a.element));
        let descriptor = inputs.describe_gemm(math, &output).with_segment(self.segment).with_activation(activation);
        let plan = MlpPlan::select_for(stream.device().info(), &descriptor, &self.preference, inputs)?;
        let bytes = plan.workspace_size();
        let mut scratch = (bytes > 0).then(|| Scratch::new(stream, bytes)).transpose()?;
        plan.run(stream, inputs, output, scratch.as_mut().map(Scratch::workspace))
    }

    fn run_gemm(
        &self,
        stream: &Stream,
        a: Input<'_>,
        b: Input<'_>,
        output: Output<'_>,
        tokens: Ragged,
        activation: Activation,
    ) -> Result<()> {
        let math = self.math.unwrap_or(MathMode::default_for(a.matrix.element));
        let descriptor = GemmDescriptor::of(math, a, b, &output)
            .with_segment(if tokens == Ragged::K { self.token_segment } else { self.segment })
            .with_activation(activation);
        let descriptor =
            output.offsets.map_or(descriptor, |offsets| descriptor.with_groups(offsets.layout.cols, tokens));
        let plan = GemmPlan::select_for(stream.device().info(), &descriptor, &self.preference, a, b)?;
        let bytes = plan.workspace_size();
        let mut scratch = match (bytes > 0).then(|| Scratch::from_pool(stream, bytes)).transpose() {
            Err(error) if error.is_memory_unavailable() => {
                let needs_scratch = plan.can_implement(a, b, &output, None).is_err();
                needs_scratch.then(|| Scratch::new(stream, bytes)).transpose()?
            }
            scratch => scratch?,
        };
        plan.run(stream, a, b, output, scratch.as_mut().map(Scratch::workspace))
    }
}

fn check_extent(parameter: &'static str, actual: usize, expected: usize, source: &str) -> Result<()> {
    (actual == expected).ok_or_else(|| Error::invalid(parameter, actual, format_args!("{expected}, as in {source}")))
}
