//! A test case of the MLP epilogues: its inputs, its expected results, its operands on the GPU and its golden digests.

use std::ffi::{c_int, c_void};

use anyhow::{Context, Result, ensure};
use gemm_bi::reference::{self, HostMatrix, MlpResults};
use gemm_bi::{
    Activation, DeviceBuffer, GemmDescriptor, Generation, Layout, MatrixRef, MlpEpilogue, MlpInputs, MlpPlan, Order,
    Output, Preference, Stream,
};

use crate::case::{Case, Inputs, get_generation};
use crate::data::{Distribution, generate_matrix};
use crate::guarded::{GuardedMatrix, POISON, Placement};
use crate::{MODES, compute_digest, golden, kernels};

/// Where a gate's two matrices of weights are in memory. A gradient ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightStorage {
    /// One matrix, with the gate weights first.
    Stacked,
    /// One matrix, with the up weights first.
    Reversed,
    /// Two allocations.
    Separate,
}

impl WeightStorage {
    /// Every variant.
    pub const ALL: [Self; 3] = [Self::Stacked, Self::Reversed, Self::Separate];
}

/// A case's inputs on the host.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct MlpCase {
    pub epilogue: MlpEpilogue,
    pub case: Case,
    pub a: HostMatrix<'static>,
    pub b: HostMatrix<'static>,
    pub up_or_z: HostMatrix<'static>,
    pub offsets: Option<Vec<i32>>,
}

/// The columns of `left`, and then those of `right`.
fn concatenate_columns(left: &HostMatrix<'_>, right: &HostMatrix<'_>) -> Result<HostMatrix<'static>> {
    let (Layout { rows, cols, batch, .. }, mut bytes) = (left.layout(), Vec::new());
    for index in 0..batch {
        for half in [left, right] {
            bytes.extend(half.matrix(index)?.to_dense(Order::ColMajor)?.bytes());
        }
    }
    Ok(HostMatrix::from_bytes(bytes, left.element(), Layout::dense(rows, 2 * cols, Order::ColMajor).with_batch(batch))?)
}

impl MlpCase {
    /// Generates the inputs from the seed. Z has the inputs' type if that seed is odd, and otherwise the accumulator's.
    pub fn generate(epilogue: MlpEpilogue, case: Case) -> Result<Self> {
        let (descriptor, other_seed) = (&case.descriptor, !case.seed);
        let get_b = |weights: HostMatrix<'_>| weights.transposed().to_dense(descriptor.b_order);
        let up_or_z = if epilogue == MlpEpilogue::Gate {
            get_b(Case { seed: other_seed, ..case }.generate_inputs().weights)?
        } else {
            let element = if case.seed % 2 == 1 { descriptor.input } else { descriptor.input.accumulator() };
            let layout = epilogue.pre_activation_layout(descriptor);
            let rows = generate_matrix(case.distribution, element, layout.batch * layout.rows, layout.cols, other_seed);
            HostMatrix::from_bytes(rows.bytes().to_vec(), element, layout)?
        };
        let Inputs { a, weights, offsets, .. } = case.generate_inputs();
        Ok(Self { epilogue, case, a, b: get_b(weights)?, up_or_z, offsets })
    }

    /// Runs the CPU reference. Rows that belong to no group hold poison.
    pub fn compute_expected(&self, generation: Generation) -> Result<MlpResults> {
        let (descriptor, inputs) = (&self.case.descriptor, [&self.a, &self.b, &self.up_or_z]);
        let results = reference::mlp_gemm(generation, descriptor, self.epilogue, inputs, self.offsets.as_deref())?;
        let pad_rows = |written: HostMatrix<'_>| {
            let layout = Layout::row_major(descriptor.m, written.layout().cols).with_batch(written.layout().batch);
            let mut bytes = written.bytes().to_vec();
            bytes.resize(layout.batch * layout.rows * layout.cols * written.element().size(), POISON);
            HostMatrix::from_bytes(bytes, written.element(), layout)
        };
        Ok(MlpResults { d: pad_rows(results.d)?, pre_activation: results.pre_activation.map(pad_rows).transpose()? })
    }

    /// Copies the inputs to the GPU. The placements are those of A, the weights, D, and the pre-activation or Z.
    pub fn upload<'a>(
        &'a self,
        stream: &'a Stream,
        storage: WeightStorage,
        [a, b, d, pre_activation]: [Placement; 4],
    ) -> Result<MlpOperands<'a>> {
        let (descriptor, is_gate) = (&self.case.descriptor, self.epilogue == MlpEpilogue::Gate);
        let upload = |weights: &HostMatrix<'_>| GuardedMatrix::new(stream, weights, descriptor.b_order, b);
        let (weights, up_or_z) = match storage {
            _ if !is_gate => {
                (upload(&self.b)?, Some(GuardedMatrix::new(stream, &self.up_or_z, Order::RowMajor, pre_activation)?))
            }
            WeightStorage::Stacked => (upload(&concatenate_columns(&self.b, &self.up_or_z)?)?, None),
            WeightStorage::Reversed => (upload(&concatenate_columns(&self.up_or_z, &self.b)?)?, None),
            WeightStorage::Separate => (upload(&self.b)?, Some(upload(&self.up_or_z)?)),
        };
        let allocate = |layout, placement| GuardedMatrix::poisoned(stream, descriptor.output, layout, placement);
        Ok(MlpOperands {
            case: self,
            stream,
            inputs: GuardedInputs {
                storage,
                a: GuardedMatrix::new(stream, &self.a, descriptor.a_order, a)?,
                b: weights,
                up_or_z,
            },
            offsets: self.offsets.as_ref().map(|offsets| DeviceBuffer::from_slice(stream, offsets)).transpose()?,
            d: allocate(self.epilogue.d_layout(descriptor), d)?,
            pre_activation: (is_gate && self.case.keeps_pre_activation)
                .then(|| allocate(self.epilogue.pre_activation_layout(descriptor), pre_activation))
                .transpose()?,
        })
    }
}

/// A case's inputs on the GPU. Without `up_or_z`, `b` holds both matrices of weights.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct GuardedInputs {
    pub storage: WeightStorage,
    pub a: GuardedMatrix,
    pub b: GuardedMatrix,
    pub up_or_z: Option<GuardedMatrix>,
}

impl GuardedInputs {
    fn view(&self, epilogue: MlpEpilogue) -> gemm_bi::Result<MlpInputs<'_>> {
        let (b, n) = (self.b.view(), self.b.view().layout().cols / 2);
        let [b, up_or_z]: [MatrixRef<'_>; 2] = match (&self.up_or_z, self.storage) {
            (Some(up_or_z), _) => [b, up_or_z.view()],
            (None, WeightStorage::Reversed) => [b.cols(n..2 * n)?, b.cols(0..n)?],
            (None, _) => [b.cols(0..n)?, b.cols(n..2 * n)?],
        };
        Ok(if epilogue == MlpEpilogue::Gate { MlpInputs::gate } else { MlpInputs::gradient }(self.a.view(), b, up_or_z))
    }
}

/// A case's operands on the GPU.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct MlpOperands<'a> {
    pub case: &'a MlpCase,
    pub stream: &'a Stream,
    pub inputs: GuardedInputs,
    pub offsets: Option<DeviceBuffer<i32>>,
    pub d: GuardedMatrix,
    pub pre_activation: Option<GuardedMatrix>,
}

impl MlpOperands<'_> {
    /// Selects a plan for these operands' strides and alignment.
    pub fn select_plan(&self, preference: &Preference) -> gemm_bi::Result<MlpPlan> {
        let inputs = self.inputs.view(self.case.epilogue)?;
        MlpPlan::select_for(self.stream.device().info(), &self.case.case.descriptor, preference, inputs)
    }

    /// Returns the inputs and the output.
    pub fn get_arguments(&mut self) -> (&GuardedInputs, Output<'_>) {
        let mut output = Output::new(self.d.view_mut());
        output = self.pre_activation.iter_mut().map(GuardedMatrix::view_mut).fold(output, Output::keep_pre_activation);
        (&self.inputs, self.offsets.iter().map(DeviceBuffer::row).fold(output, Output::offsets))
    }

    /// Fills D and the pre-activation with poison.
    pub fn poison_outputs(&mut self) -> gemm_bi::Result<()> {
        let mut outputs = [&mut self.d].into_iter().chain(&mut self.pre_activation);
        outputs.try_for_each(|guarded| guarded.buffer.fill_bytes(self.stream, POISON))
    }

    /// Enqueues only the GEMM.
    pub fn enqueue(&mut self, plan: &MlpPlan, workspace: &mut DeviceBuffer<u8>) -> gemm_bi::Result<()> {
        let (stream, (inputs, output)) = (self.stream, self.get_arguments());
        plan.run(stream, inputs.view(plan.epilogue())?, output, Some(workspace.workspace()))
    }

    /// Runs `plan` on poisoned outputs and workspace.
    pub fn run(&mut self, plan: &MlpPlan) -> gemm_bi::Result<()> {
        let mut workspace = DeviceBuffer::<u8>::zeros(self.stream, plan.workspace_size())?;
        workspace.fill_bytes(self.stream, POISON)?;
        self.poison_outputs()?;
        self.enqueue(plan, &mut workspace)
    }

    /// Runs the CPU reference for the stream's GPU.
    pub fn compute_expected(&self) -> Result<MlpResults> {
        self.case.compute_expected(get_generation(self.stream)?)
    }

    /// Compares the outputs with `expected` bitwise, and checks their guard bands.
    pub fn verify(&self, expected: &MlpResults) -> Result<()> {
        self.d.verify(self.stream, &expected.d).context("D")?;
        let mut pairs = self.pre_activation.iter().zip(&expected.pre_activation);
        pairs.try_for_each(|(actual, matrix)| actual.verify(self.stream, matrix)).context("the pre-activation")
    }

    /// Runs the plan for `preference`, verifies the outputs, and returns the plan.
    pub fn check_plan(&mut self, preference: &Preference, expected: &MlpResults) -> Result<MlpPlan> {
        let plan = self.select_plan(preference)?;
        self.run(&plan).map_err(Into::into).and_then(|()| self.verify(expected)).with_context(|| {
            let (MlpCase { epilogue, case, .. }, storage) = (self.case, self.inputs.storage);
            format!("{epilogue:?} with {:?} on {storage:?} weights, in {case:?}", plan.fused_schedule())
        })?;
        Ok(plan)
    }
}

/// Compares the D that `compute` returns for each golden case with its digest under Hopper's rounding.
pub fn check_golden_cases(mut compute: impl FnMut(&MlpCase) -> Result<HostMatrix<'static>>) -> Result<()> {
    use Activation::*;
    let mut listing = String::new();
    for (epilogue, (input, math)) in
        MlpEpilogue::ALL.into_iter().flat_map(|epilogue| MODES.map(|mode| (epilogue, mode)))
    {
        let layer = GemmDescriptor::new(21, 24, 600, input).with_math(math).with_activation(Silu);
        let accumulator_output = layer.with_output(input.accumulator());
        let activations = [Identity, Relu, Gelu, GeluTanh, Silu]
            .map(|activation| (format!("{activation:?}"), Case::new(accumulator_output.with_activation(activation))));
        let others = [
            ("special".into(), Case { distribution: Distribution::Special, ..Case::new(layer) }),
            ("segments".into(), Case::new(accumulator_output.with_segment(256))),
        ];
        for (name, case) in activations.into_iter().chain(others) {
            let digest = compute_digest(&compute(&MlpCase::generate(epilogue, case)?)?);
            listing += &format!("{epilogue:?}-{input}-{math}-{name} {digest}\n").to_lowercase();
        }
    }
    golden::check_listing_against(include_str!("../tests/golden/mlp.txt"), &listing)
}

unsafe extern "C" {
    fn harness_swiglu(
        stream: *mut c_void,
        stacked: *const u8,
        output: *mut u8,
        row_count: u32,
        col_count: u32,
        precision: c_int,
    ) -> c_int;
}

/// Launches the baseline's elementwise kernel, from the dense pre-activation `stacked` to the dense D of `descriptor`.
pub fn launch_baseline_swiglu(
    stream: &Stream,
    descriptor: &GemmDescriptor,
    stacked: &DeviceBuffer<u8>,
    output: &mut DeviceBuffer<u8>,
) -> Result<()> {
    let (row_count, col_count, element) = (descriptor.d_layout().batch * descriptor.m, descriptor.n, descriptor.output);
    let bytes = row_count * col_count * element.size();
    ensure!(row_count * col_count < 1 << 31, "the baseline's D has 2^31 elements or more");
    ensure!(matches!(element.size(), 2 | 4) && output.len() >= bytes && stacked.len() >= 2 * bytes);
    let (source, destination) = (stacked.ptr_on(stream)?, output.mut_ptr_on(stream)?);
    // SAFETY: the kernel reads `2 * bytes` and writes `bytes`, which the buffers hold.
    kernels::check_launch(unsafe {
        harness_swiglu(
            stream.as_raw(),
            source,
            destination,
            row_count as u32,
            col_count as u32,
            element.precision() as c_int,
        )
    })
}
