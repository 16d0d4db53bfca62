//! `MlpPlan`: one fused kernel where there is one, and otherwise ordinary GEMMs and an elementwise kernel.

use super::mlp_slices::SlicedGemms;
use super::plan::check_planned_device;
use crate::cuda::allocation::Access;
use crate::cuda::stream::Stream;
use crate::cuda::view::{View, Workspace};
use crate::launch::launches::Launches;
use crate::launch::mlp::{MlpCall, MlpInputs};
use crate::launch::operands::Output;
use crate::planner::candidates::list_configs;
use crate::planner::config::LaunchConfig;
use crate::planner::kernel::{Family, Fusion};
use crate::planner::preference::Preference;
use crate::planner::problem::Problem;
use crate::planner::schedule::Schedule;
use crate::planner::selection::select_config;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::Result;
use crate::problem::guarantee::PrecisionGuarantee;
use crate::problem::mlp::MlpEpilogue;

/// A GEMM of one shape with an [`MlpEpilogue`], rounded once. It owns no device memory.
///
/// The descriptor's `n` counts the columns of one B. It has floats of 16 bits or more, no bias and a row-major D, and
/// may be a batch or grouped along M.
///
/// On sm_90, one fused kernel serves aligned bf16 and f16 operands with one segment and a row-major A; a gate also
/// needs column-major weights and an `n` that is a multiple of 8. Any other problem is composed of ordinary GEMMs into
/// workspace and an elementwise kernel, with the same bits.
#[derive(Clone, Debug)]
pub struct MlpPlan {
    device: DeviceInfo,
    descriptor: GemmDescriptor,
    epilogue: MlpEpilogue,
    preference: Preference,
    /// The GEMM that a fused kernel would run.
    problem: Problem,
    strategy: Strategy,
}

#[derive(Clone, Debug)]
enum Strategy {
    /// D has no elements, or there is no group.
    Empty,
    Fused(Box<LaunchConfig>),
    Composed(Box<SlicedGemms>),
}

/// A forced kernel decides, so that a fused one that does not suit the problem is an error.
fn should_fuse(problem: &Problem, preference: &Preference) -> bool {
    match preference.schedule.map(|schedule| schedule.kernel).or(preference.kernel) {
        Some(kernel) => kernel.get_fusion().is_some(),
        None => problem.suits_fused_kernels() && preference.family.is_none_or(|family| family == Family::Hopper),
    }
}

impl MlpPlan {
    /// Chooses a schedule for dense, aligned operands. It needs no GPU, and times nothing.
    pub fn select(
        device: &DeviceInfo,
        descriptor: &GemmDescriptor,
        epilogue: MlpEpilogue,
        preference: &Preference,
    ) -> Result<Self> {
        epilogue.validate(descriptor)?;
        Self::for_inputs(device, descriptor, epilogue, preference, None)
    }

    /// The same for the epilogue of these `inputs`, whose strides or addresses may rule out the fused kernels.
    pub fn select_for(
        device: &DeviceInfo,
        descriptor: &GemmDescriptor,
        preference: &Preference,
        inputs: MlpInputs<'_>,
    ) -> Result<Self> {
        let epilogue = inputs.epilogue;
        epilogue.validate(descriptor)?;
        Self::for_inputs(device, descriptor, epilogue, preference, Some(&inputs.validate(descriptor, epilogue)?))
    }

    fn for_inputs(
        device: &DeviceInfo,
        descriptor: &GemmDescriptor,
        epilogue: MlpEpilogue,
        preference: &Preference,
        inputs: Option<&MlpInputs<'_>>,
    ) -> Result<Self> {
        let (fusion, fused_descriptor, gemm_count) = match epilogue {
            MlpEpilogue::Gate => (Fusion::Gate, descriptor.to_stacked(), 2),
            _ => (Fusion::Gradient, *descriptor, 1),
        };
        let dense = Problem { fusion: Some(fusion), ..Problem::new(device, &fused_descriptor, preference)? };
        let problem = inputs.map_or(Some(dense), |inputs| Some(dense.with_operands(&inputs.get_fused_operands()?)));
        let strategy = match problem.filter(|problem| should_fuse(problem, preference)) {
            _ if descriptor.d_layout().is_empty() || descriptor.batch == 0 => Strategy::Empty,
            Some(problem) => Strategy::Fused(select_config(&problem, preference)?.into()),
            None => Strategy::Composed(SlicedGemms::select(device, descriptor, preference, gemm_count, inputs)?.into()),
        };
        let problem = problem.unwrap_or(dense);
        Ok(Self { device: *device, descriptor: *descriptor, epilogue, preference: *preference, problem, strategy })
    }

    /// The descriptor that it was made for.
    pub fn descriptor(&self) -> &GemmDescriptor {
        &self.descriptor
    }

    /// The epilogue that it was made for.
    pub fn epilogue(&self) -> MlpEpilogue {
        self.epilogue
    }

    /// The bytes of workspace that it needs: 0 if it is fused.
    pub fn workspace_size(&self) -> usize {
        if let Strategy::Composed(gemms) = &self.strategy { gemms.get_workspace_bytes() } else { 0 }
    }

    /// The schedule of its fused kernel; `None` if it is composed or empty.
    pub fn fused_schedule(&self) -> Option<Schedule> {
        if let Strategy::Fused(config) = &self.strategy { Some(config.schedule) } else { None }
    }

    /// Every fused schedule of its problem, for [`Preference::schedule`].
    pub fn list_fused_schedules(&self) -> Vec<Schedule> {
        let configs = self.fused_schedule().map_or_default(|_| list_configs(&self.problem, &self.preference));
        configs.iter().map(|config| config.schedule).collect()
    }

    /// Its guarantee on the result's bits. Each epilogue has fingerprints of its own, and no error bound.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        self.epilogue.extend_guarantee(PrecisionGuarantee::new(&self.descriptor, self.device.major, self.device.minor))
    }

    /// Makes the checks of [`run`](Self::run) that need no stream and no workspace.
    pub fn can_implement(&self, inputs: MlpInputs<'_>, output: &Output<'_>) -> Result<()> {
        MlpCall::validate(&self.descriptor, self.epilogue, inputs, output).map(drop)
    }

    /// Enqueues the GEMM on `stream`. It neither allocates device memory nor waits.
    ///
    /// Beside D, `output` may have [offsets](Output::offsets), and for a gate a
    /// [pre-activation](Output::keep_pre_activation). `workspace` has at least [`workspace_size`](Self::workspace_size)
    /// bytes, or for other strides and alignments as many as [`select_for`](Self::select_for) asks for.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        inputs: MlpInputs<'_>,
        output: impl Into<Output<'a>>,
        workspace: Option<Workspace<'_>>,
    ) -> Result<()> {
        let call = MlpCall::validate(&self.descriptor, self.epilogue, inputs, &output.into())?;
        check_planned_device(&self.device, stream)?;
        self.run_call(stream, &call, workspace)
    }

    fn run_call(&self, stream: &Stream, call: &MlpCall<'_>, workspace: Option<Workspace<'_>>) -> Result<()> {
        let Self { device, problem, .. } = self;
        let MlpInputs { a, b, up_or_z, .. } = call.inputs;
        let is_as_planned = |operands: &_| problem.with_operands(operands) == *problem;
        match (&self.strategy, call.inputs.get_fused_operands().filter(is_as_planned)) {
            (Strategy::Empty, _) => Ok(()),
            (Strategy::Fused(config), Some(operands)) => self.submit(
                stream,
                &[a, b, up_or_z],
                call,
                &call.lower_fused(problem, config, operands, device.shared_per_block),
            ),
            (Strategy::Fused(_), None) => {
                let plan =
                    Self::for_inputs(device, &self.descriptor, self.epilogue, &self.preference, Some(&call.inputs))?;
                plan.run_call(stream, call, workspace)
            }
            (Strategy::Composed(gemms), _) => gemms.run(stream, call, workspace, |sums, cols| {
                self.submit(stream, sums, call, &call.lower_elementwise(problem, sums, cols))
            }),
        }
    }

    fn submit(&self, stream: &Stream, reads: &[View<'_>], call: &MlpCall<'_>, launches: &Launches) -> Result<()> {
        let reads =
            reads.iter().chain(&call.output.offsets).chain(&call.output.c).map(|view| (view.memory, Access::Read));
        let writes = call.output.list_writes().into_iter().flatten().map(|view| (view.memory, Access::Write));
        // SAFETY: the launches are lowered from these views, which lie within their memory and match the descriptor.
        // The stream has acquired all of that memory.
        stream.submit(reads.chain(writes), || unsafe { launches.enqueue(stream, &self.preference) })
    }
}
