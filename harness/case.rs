//! A GEMM test case: its inputs, its expected result, and its operands on the GPU.

use anyhow::{Context, Result};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{
    Activation, Checkpoint, DeviceBuffer, ElementType, GemmDescriptor, GemmPlan, Generation, Input, Layout, ListedGemm,
    MathMode, Order, Output, Preference, Semiring, SlicedLayout, SlicedWeightsRef, Stream,
};

use crate::data::{self, Distribution};
use crate::guarded::{GuardedMatrix, POISON, Placement};
use crate::weights::{GuardedWeights, Quantization};

/// The source of C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addend {
    /// No C.
    Absent,
    /// A separate matrix in this order.
    Separate(Order),
    /// D itself.
    InPlace,
}

/// The granularity of the row or column scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ScaleMode {
    Absent,
    One,
    Each,
}

/// The parameters that determine a GEMM's inputs.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Case {
    pub descriptor: GemmDescriptor,
    pub alpha: f64,
    pub beta: f64,
    pub c: Addend,
    pub keeps_pre_activation: bool,
    pub scales: [ScaleMode; 2],
    /// Whether A, B, a separate C and the bias are each broadcast over the batch.
    pub broadcasts: [bool; 4],
    /// The checkpoint from which B is packed. See [`Case::with_quantization`].
    pub quantization: Option<Quantization>,
    /// Whether B, which must be column-major, is passed as sliced weights.
    pub slices_weights: bool,
    pub distribution: Distribution,
    pub seed: u64,
}

impl Case {
    /// A case with normally distributed inputs, alpha 1 and no C.
    pub fn new(descriptor: GemmDescriptor) -> Self {
        Self {
            descriptor,
            alpha: 1.0,
            beta: 0.0,
            c: Addend::Absent,
            keeps_pre_activation: false,
            scales: [ScaleMode::Absent; 2],
            broadcasts: [false; 4],
            quantization: None,
            slices_weights: false,
            distribution: if descriptor.math == MathMode::Semiring(Semiring::OrAnd) {
                Distribution::Sparse
            } else {
                Distribution::Normal
            },
            seed: 1,
        }
    }

    /// A case with every operand that the descriptor's mode supports.
    pub fn with_all_operands(descriptor: GemmDescriptor) -> Self {
        let with_c = |descriptor| Self { beta: 1.0, c: Addend::Separate(Order::RowMajor), ..Self::new(descriptor) };
        match descriptor.input {
            _ if descriptor.math.semiring().is_some() => with_c(descriptor),
            ElementType::B1 => Self::new(descriptor),
            input if descriptor.is_quantised() => {
                let mut case = with_c(descriptor.with_output(ElementType::F32).with_bias(ElementType::F32));
                (case.scales, case.descriptor.block_scaled) = ([ScaleMode::Each; 2], input.is_fp8());
                case
            }
            input => Self { keeps_pre_activation: true, ..with_c(descriptor.with_bias(input)) },
        }
    }

    /// Makes B packed weights. Their format can depend on the shape, so that must be final.
    pub fn with_quantization(self, quantization: Quantization) -> Self {
        let layout = quantization.describe_tensors(self.get_weight_shape()).packed_layout(self.descriptor.input);
        let format = layout.expect("the tensors were described for a 16-bit case").format();
        Self { quantization: Some(quantization), descriptor: self.descriptor.with_weights(format), ..self }
    }

    /// The batch, outputs and inputs of packed weights.
    fn get_weight_shape(&self) -> [usize; 3] {
        let b = self.descriptor.b_layout();
        [if self.broadcasts[1] { 1 } else { b.batch }, b.lines(), b.width()]
    }

    /// Generates the inputs from the seed.
    pub fn generate_inputs(self) -> Inputs {
        let GemmDescriptor { m, n, k, batch, input, b_input, output, bias, ragged, block_scaled, .. } = self.descriptor;
        let generate = |element, batch, rows, cols, index: usize| {
            let batch = if self.broadcasts[index % 4] && (index != 2 || self.c != Addend::InPlace) { 1 } else { batch };
            let seed = (self.seed.wrapping_mul(4) | index as u64).rotate_left(index as u32 / 4 * 32);
            let stacked = data::generate_matrix(self.distribution, element, batch * rows, cols, seed);
            HostMatrix::from_bytes(
                stacked.bytes().to_vec(),
                element,
                Layout::row_major(rows, cols).with_batch(batch).packed(element),
            )
            .expect("the bytes were sized for the layout")
        };
        let [a_blocks, b_blocks] = self.descriptor.block_scale_layouts();
        let checkpoint = (self.quantization).map(|quantization| {
            quantization.generate_checkpoint(self.distribution, self.get_weight_shape(), self.seed)
        });
        let dequantize = |checkpoint| {
            let weights = reference::dequantize(checkpoint, input)?;
            if self.descriptor.b_order == Order::ColMajor {
                Ok(weights)
            } else {
                weights.transposed().to_dense(Order::RowMajor)
            }
        };
        Inputs {
            case: self,
            a: generate(input, self.descriptor.a_layout().batch, m, k, 0),
            weights: match &checkpoint {
                Some(checkpoint) => dequantize(checkpoint).expect("the generated checkpoint is valid"),
                None => generate(b_input, self.descriptor.b_layout().batch, n, k, 1),
            },
            checkpoint,
            c: (self.c != Addend::Absent).then(|| generate(output, self.descriptor.d_layout().batch, m, n, 2)),
            scales: [(0, self.descriptor.a_layout().batch, m), (1, batch, n)].map(|(operand, batch, count)| {
                let count = if self.scales[operand] == ScaleMode::One { 1 } else { count };
                (self.scales[operand] != ScaleMode::Absent)
                    .then(|| generate(ElementType::F32, batch, count, 1, 4 + operand))
            }),
            block_scales: [(6, a_blocks), (7, b_blocks.transposed())].map(|(index, blocks)| {
                block_scaled.then(|| generate(ElementType::F32, blocks.batch, blocks.rows, blocks.cols, index))
            }),
            bias_column: bias.map(|element| generate(element, batch, n, 1, 3)),
            offsets: ragged.map(|_| data::generate_uneven_offsets(batch, self.descriptor.ragged_extent(), self.seed)),
        }
    }
}

/// A case's inputs on the host. B and the bias are stored transposed, so that each column is sampled independently.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Inputs {
    pub case: Case,
    pub a: HostMatrix<'static>,
    pub weights: HostMatrix<'static>,
    /// If present, `weights` holds its dequantized values.
    pub checkpoint: Option<Checkpoint<HostMatrix<'static>>>,
    pub c: Option<HostMatrix<'static>>,
    pub bias_column: Option<HostMatrix<'static>>,
    pub offsets: Option<Vec<i32>>,
    /// The row scales and the column scales, each as a column vector.
    pub scales: [Option<HostMatrix<'static>>; 2],
    /// The block scales of A and of the weights.
    pub block_scales: [Option<HostMatrix<'static>>; 2],
}

/// The reference's results.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Expected {
    pub d: HostMatrix<'static>,
    pub pre_activation: Option<HostMatrix<'static>>,
}

/// The placements of A, B, C, D, the bias and the pre-activation.
pub type Placements = [Placement; 6];

impl Inputs {
    /// Runs the CPU reference.
    pub fn compute_expected(&self, generation: Generation) -> Result<Expected> {
        let (Case { descriptor, alpha, beta, .. }, b) = (self.case, self.weights.transposed());
        let bias = self.bias_column.as_ref().map(HostMatrix::transposed);
        let b_blocks = self.block_scales[1].as_ref().map(HostMatrix::transposed);
        let global_scales = self.checkpoint.as_ref().map_or(Ok(None), reference::get_global_scales)?;
        let epilogue = Epilogue {
            alpha,
            beta,
            c: self.c.as_ref(),
            bias: bias.as_ref(),
            offsets: self.offsets.as_deref(),
            scales: [self.scales[0].as_ref(), self.scales[1].as_ref().or(global_scales.as_ref())],
            block_scales: [self.block_scales[0].as_ref(), b_blocks.as_ref()],
        };
        // Rows that belong to no group keep their previous contents.
        let compute = |activation, initial: Option<&HostMatrix<'_>>| {
            let written = reference::gemm(generation, &descriptor.with_activation(activation), &self.a, &b, &epilogue)?;
            let layout = Layout::row_major(descriptor.m, descriptor.n)
                .with_batch(written.layout().batch)
                .packed(descriptor.output);
            let len = layout.batch * layout.rows * layout.leading * descriptor.output.size();
            let mut bytes = initial.map_or_else(|| vec![POISON; len], |initial| initial.bytes().into());
            bytes[..written.bytes().len()].copy_from_slice(written.bytes());
            HostMatrix::from_bytes(bytes, descriptor.output, layout)
        };
        let pre_activation = self.case.keeps_pre_activation.then(|| compute(Activation::Identity, None)).transpose()?;
        let initial = self.c.as_ref().filter(|_| self.case.c == Addend::InPlace);
        Ok(Expected { d: compute(descriptor.activation, initial)?, pre_activation })
    }

    /// Runs the CPU reference for the stream's GPU.
    pub fn compute_expected_on(&self, stream: &Stream) -> Result<Expected> {
        self.compute_expected(get_generation(stream)?)
    }

    /// Copies the inputs to the GPU.
    pub fn upload<'a>(&'a self, stream: &'a Stream, placements: Placements) -> Result<Operands<'a>> {
        let (descriptor, [a, b, c, d, bias, pre_activation]) = (&self.case.descriptor, placements);
        let allocate_output =
            |placement| GuardedMatrix::poisoned(stream, descriptor.output, descriptor.d_layout(), placement);
        // An odd stride needs a bias that is not contiguous.
        let bias_order = if bias == Placement::ODD_STRIDE { Order::ColMajor } else { Order::RowMajor };
        let order = if self.case.seed.is_multiple_of(2) { Order::RowMajor } else { Order::ColMajor };
        let upload_scales = |scales: &Option<HostMatrix<'_>>| {
            scales.as_ref().map(|scales| GuardedMatrix::new(stream, scales, order, bias)).transpose()
        };
        let dense_b = GuardedMatrix::new(stream, &self.weights.transposed(), descriptor.b_order, b)?;
        let slice_weights = || {
            let (weights, segment) = (dense_b.view().transposed(), descriptor.segment);
            let layout =
                SlicedLayout::new(descriptor.input, weights.layout().batch, descriptor.n, descriptor.k, segment)?;
            let row = Layout::row_major(1, layout.bytes());
            let mut bytes = GuardedMatrix::poisoned(stream, ElementType::U8, row, Placement::ALIGNED)?;
            gemm_bi::slice_weights(stream, weights, segment, bytes.view_mut())?;
            anyhow::Ok((bytes, layout))
        };
        Ok(Operands {
            sliced: self.case.slices_weights.then(slice_weights).transpose()?,
            scales: [upload_scales(&self.scales[0])?, upload_scales(&self.scales[1])?],
            block_scales: [upload_scales(&self.block_scales[0])?, upload_scales(&self.block_scales[1])?],
            inputs: self,
            stream,
            a: GuardedMatrix::new(stream, &self.a, descriptor.a_order, a)?,
            b: dense_b,
            packed: (self.checkpoint.as_ref())
                .map(|checkpoint| GuardedWeights::pack(stream, checkpoint, descriptor.input, order, b))
                .transpose()?,
            c: match (&self.c, self.case.c) {
                (Some(matrix), Addend::Separate(order)) => Some(GuardedMatrix::new(stream, matrix, order, c)?),
                _ => None,
            },
            bias: (self.bias_column.as_ref())
                .map(|column| GuardedMatrix::new(stream, &column.transposed(), bias_order, bias))
                .transpose()?,
            offsets: self.offsets.as_ref().map(|offsets| DeviceBuffer::from_slice(stream, offsets)).transpose()?,
            d: allocate_output(d)?,
            pre_activation: self.case.keeps_pre_activation.then(|| allocate_output(pre_activation)).transpose()?,
            workspace: DeviceBuffer::zeros(stream, 0)?,
        })
    }
}

/// Returns the generation of the stream's GPU.
pub fn get_generation(stream: &Stream) -> Result<Generation> {
    stream.device().info().generation().context("the reference has no model of this GPU")
}

/// A case's operands on the GPU.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Operands<'a> {
    pub inputs: &'a Inputs,
    pub stream: &'a Stream,
    pub a: GuardedMatrix,
    pub b: GuardedMatrix,
    /// If present, a call takes these weights and not `b`.
    pub packed: Option<GuardedWeights>,
    /// Likewise.
    pub sliced: Option<(GuardedMatrix, SlicedLayout)>,
    pub c: Option<GuardedMatrix>,
    pub bias: Option<GuardedMatrix>,
    pub offsets: Option<DeviceBuffer<i32>>,
    pub scales: [Option<GuardedMatrix>; 2],
    pub block_scales: [Option<GuardedMatrix>; 2],
    pub d: GuardedMatrix,
    pub pre_activation: Option<GuardedMatrix>,
    pub workspace: DeviceBuffer<u8>,
}

fn build_inputs<'a>(
    a: &'a GuardedMatrix,
    b: &'a GuardedMatrix,
    packed: &'a Option<GuardedWeights>,
    sliced: &'a Option<(GuardedMatrix, SlicedLayout)>,
    block_scales: &'a [Option<GuardedMatrix>; 2],
) -> [Input<'a>; 2] {
    if let Some((bytes, layout)) = sliced {
        let weights = SlicedWeightsRef::new(bytes.view(), *layout).expect("the bytes were sized for the layout");
        return [a.view().into(), weights.transposed()];
    }
    match (packed, block_scales) {
        (Some(packed), _) if b.view().layout().order == Order::ColMajor => {
            [a.view().into(), packed.view().transposed()]
        }
        (Some(packed), _) => [a.view().into(), packed.view().into()],
        (_, [Some(a_scales), Some(weight_scales)]) => {
            [a.view().with_block_scales(a_scales.view()), b.view().with_block_scales(weight_scales.view().transposed())]
        }
        _ => [a.view().into(), b.view().into()],
    }
}

impl Operands<'_> {
    /// Selects a plan for these operands' strides and alignment.
    pub fn select_plan(&self, preference: &Preference) -> gemm_bi::Result<GemmPlan> {
        let (device, descriptor) = (self.stream.device().info(), &self.inputs.case.descriptor);
        let [a, b] = self.view_inputs();
        GemmPlan::select_for(device, descriptor, preference, a, b)
    }

    /// Returns A and B with their block scales, or B as packed weights.
    pub fn view_inputs(&self) -> [Input<'_>; 2] {
        build_inputs(&self.a, &self.b, &self.packed, &self.sliced, &self.block_scales)
    }

    /// Resizes the workspace for `plan`, and calls [`Self::poison_outputs`].
    pub fn reset_for_plan(&mut self, plan: &GemmPlan) -> Result<()> {
        if self.workspace.len() != plan.workspace_size() {
            self.workspace = DeviceBuffer::zeros(self.stream, plan.workspace_size())?;
        }
        self.poison_outputs()
    }

    /// Poisons the outputs and the workspace. With an in-place C, it then copies C to D.
    pub fn poison_outputs(&mut self) -> Result<()> {
        let outputs = [&mut self.d].into_iter().chain(&mut self.pre_activation).map(|guarded| &mut guarded.buffer);
        outputs.chain([&mut self.workspace]).try_for_each(|buffer| buffer.fill_bytes(self.stream, POISON))?;
        match (&self.inputs.c, self.inputs.case.c) {
            (Some(c), Addend::InPlace) => self.d.set_matrix(self.stream, c),
            _ => Ok(()),
        }
    }

    /// Enqueues only the GEMM.
    pub fn enqueue(&mut self, stream: &Stream, plan: &GemmPlan, with_workspace: bool) -> gemm_bi::Result<()> {
        let ([a, b], output, workspace) = self.get_arguments();
        plan.run(stream, a, b, output, with_workspace.then(|| workspace.workspace()))
    }

    /// Describes the GEMM as an entry of a `GemmList`.
    pub fn to_listed_gemm(&mut self) -> gemm_bi::Result<ListedGemm<'_>> {
        let descriptor = self.inputs.case.descriptor;
        let ([a, b], output, _) = self.get_arguments();
        ListedGemm::new(&descriptor, a, b, output)
    }

    /// Returns the inputs, the output and the workspace of a call.
    pub fn get_arguments(&mut self) -> ([Input<'_>; 2], Output<'_>, &mut DeviceBuffer<u8>) {
        let case = &self.inputs.case;
        let mut output = Output::new(self.d.view_mut()).alpha(case.alpha);
        if let Some(c) = &self.c {
            output = output.plus(case.beta, c.view());
        } else if case.c == Addend::InPlace {
            output = output.accumulate(case.beta);
        }
        if let Some(bias) = &self.bias {
            output = output.bias(bias.view());
        }
        if let Some(pre_activation) = &mut self.pre_activation {
            output = output.keep_pre_activation(pre_activation.view_mut());
        }
        if let Some(offsets) = &self.offsets {
            output = output.offsets(offsets.row());
        }
        output = self.scales[0].iter().map(GuardedMatrix::view).fold(output, Output::row_scales);
        output = self.scales[1].iter().map(GuardedMatrix::view).fold(output, Output::column_scales);
        (build_inputs(&self.a, &self.b, &self.packed, &self.sliced, &self.block_scales), output, &mut self.workspace)
    }

    /// Runs the GEMM on poisoned outputs.
    pub fn run(&mut self, plan: &GemmPlan, with_workspace: bool) -> Result<()> {
        self.reset_for_plan(plan)?;
        Ok(self.enqueue(self.stream, plan, with_workspace)?)
    }

    /// Compares the outputs with `expected` bitwise, and checks their guard bands.
    pub fn verify(&self, expected: &Expected) -> Result<()> {
        self.d.verify(self.stream, &expected.d).context("D")?;
        for (actual, matrix) in self.pre_activation.iter().zip(&expected.pre_activation) {
            actual.verify(self.stream, matrix).context("the pre-activation")?;
        }
        Ok(())
    }

    /// Runs the GEMM, and verifies its outputs.
    pub fn run_and_verify(&mut self, plan: &GemmPlan, with_workspace: bool, expected: &Expected) -> Result<()> {
        let outcome = self.run(plan, with_workspace).and_then(|()| self.verify(expected));
        outcome.with_context(|| format!("{} with workspace: {with_workspace}, in {:?}", plan.sku(), self.inputs.case))
    }
}
