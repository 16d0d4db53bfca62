//! `GemmPlan`: descriptor → validate → select a schedule → lower → launch.

use super::sku::Sku;
use crate::cuda::allocation::Access;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef, View, Workspace};
use crate::launch::epilogue::{Partials, lower_fold};
use crate::launch::gemm::{Call, Emit, Target};
use crate::launch::launches::Launches;
use crate::launch::list::lower_indirect_call;
use crate::launch::operands::{Input, Output};
use crate::planner::config::LaunchConfig;
use crate::planner::list_table::ListTable;
use crate::planner::preference::Preference;
use crate::planner::problem::Problem;
use crate::planner::slicing::Selection;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::{Error, Result};
use crate::problem::guarantee::PrecisionGuarantee;
use crate::problem::layout::Layout;
use crate::problem::weight_format::WeightFormat;

/// A GEMM of one shape, ready to run on any operands of that shape. It owns no device memory.
///
/// The plan's schedule suits dense, aligned operands and the workspace that it requests. A call with other operands or
/// workspace gets the best schedule for those, and the same bits.
#[derive(Clone, Debug)]
pub struct GemmPlan {
    device: DeviceInfo,
    preference: Preference,
    problem: Problem,
    /// `None` if M, N or K is 0.
    selection: Option<Selection>,
    /// Of an indirect GEMM that has a selection.
    table: Option<ListTable>,
}

impl GemmPlan {
    /// Chooses a schedule with a cost model. It needs no GPU, and times nothing.
    pub fn select(device: &DeviceInfo, descriptor: &GemmDescriptor, preference: &Preference) -> Result<Self> {
        Self::for_problem(device, Problem::new(device, descriptor, preference)?, preference)
    }

    /// The same for operands whose strides or addresses may be unaligned, so that
    /// [`workspace_size`](Self::workspace_size) covers repacking them.
    pub fn select_for<'i>(
        device: &DeviceInfo,
        descriptor: &GemmDescriptor,
        preference: &Preference,
        a: impl Into<Input<'i>>,
        b: impl Into<Input<'i>>,
    ) -> Result<Self> {
        let problem = Problem::new(device, descriptor, preference)?;
        let operands = Input::validate(descriptor, a.into(), b.into())?;
        Self::for_problem(device, problem.with_operands(&operands), preference)
    }

    fn for_problem(device: &DeviceInfo, problem: Problem, preference: &Preference) -> Result<Self> {
        let plan_table = || ListTable::new(problem.descriptor.batch, preference.max_workspace);
        let table = (problem.descriptor.indirect && !problem.is_trivial()).then(plan_table).transpose()?;
        let problem = problem.with_workspace(preference.max_workspace - get_table_bytes(table));
        let selection = (!problem.is_trivial()).then(|| Selection::new(&problem, preference)).transpose()?;
        Ok(Self { device: *device, preference: *preference, problem, selection, table })
    }

    /// The descriptor that it was made for.
    pub fn descriptor(&self) -> &GemmDescriptor {
        &self.problem.descriptor
    }

    /// The bytes of workspace with which it runs fastest. Often 0.
    pub fn workspace_size(&self) -> usize {
        get_table_bytes(self.table) + self.selection.as_ref().map_or(0, Selection::get_workspace_bytes)
    }

    /// A size that covers [`workspace_size`](Self::workspace_size) for this and every smaller M.
    pub fn workspace_bound(&self) -> usize {
        get_table_bytes(self.table) + self.problem.get_workspace_bound(&self.preference)
    }

    /// What it will run.
    pub fn sku(&self) -> Sku {
        let config = self.selection.as_ref().map(|selection| &selection.config);
        let get_field = |field: fn(&LaunchConfig) -> u32| config.map_or(0, field);
        Sku {
            descriptor: *self.descriptor(),
            schedule: config.map(|config| config.schedule),
            stages: get_field(|config| config.stage_count),
            blocks: get_field(|config| config.block_count),
            shared_bytes: get_field(|config| config.shared_bytes),
            architecture: self.device.major.saturating_mul(10).saturating_add(self.device.minor),
        }
    }

    /// Its guarantee on the result's bits.
    pub fn precision_guarantee(&self) -> PrecisionGuarantee {
        PrecisionGuarantee::new(self.descriptor(), self.device.major, self.device.minor)
    }

    /// Makes every check of [`run`](Self::run) that needs no stream.
    pub fn can_implement<'i>(
        &self,
        a: impl Into<Input<'i>>,
        b: impl Into<Input<'i>>,
        output: &Output<'_>,
        workspace: Option<&Workspace<'_>>,
    ) -> Result<()> {
        let output = output.validate(self.descriptor())?;
        let operands = Input::validate(self.descriptor(), a.into(), b.into())?;
        self.lower(operands, Target::Folded(&output), workspace, &mut |_| Ok(()))
    }

    /// Enqueues `D = act(alpha·A·B + beta·C + bias)` on `stream`. It neither allocates nor waits.
    ///
    /// `workspace` is at least [`workspace_size`](Self::workspace_size) bytes, or `None` unless the GEMM is indirect.
    pub fn run<'i, 'a>(
        &self,
        stream: &Stream,
        a: impl Into<Input<'i>>,
        b: impl Into<Input<'i>>,
        output: impl Into<Output<'a>>,
        workspace: Option<Workspace<'_>>,
    ) -> Result<()> {
        let (operands, output) =
            (Input::validate(self.descriptor(), a.into(), b.into())?, output.into().validate(self.descriptor())?);
        let reads = Input::list_reads(operands).into_iter().chain(output.list_reads());
        self.launch(stream, reads, output.list_writes(), workspace.as_ref(), |emit| {
            self.lower(operands, Target::Folded(&output), workspace.as_ref(), emit)
        })
    }

    /// Enqueues only the split-K partials, for a K that is sharded at segment boundaries.
    ///
    /// `partials` is row-major in the accumulator's type, with `segments · m` rows: one `m × n` partial for each
    /// segment, for each GEMM of a batch. Stack all shards' partials in the order of K, and [`fold`](Self::fold) them.
    pub fn run_partials<'i>(
        &self,
        stream: &Stream,
        a: impl Into<Input<'i>>,
        b: impl Into<Input<'i>>,
        partials: MatrixMut<'_>,
        workspace: Option<Workspace<'_>>,
    ) -> Result<()> {
        let (operands, partials) =
            (Input::validate(self.descriptor(), a.into(), b.into())?, self.validate_partials(partials.0)?);
        self.launch(stream, Input::list_reads(operands), [Some(partials.first)], workspace.as_ref(), |emit| {
            self.lower(operands, Target::Partials(partials), workspace.as_ref(), emit)
        })
    }

    /// Enqueues the fold (the ordered split-K reduction) and the epilogue, from the `partials` of all of this plan's K.
    /// The bits are those of [`run`](Self::run).
    pub fn fold<'a>(&self, stream: &Stream, partials: MatrixRef<'_>, output: impl Into<Output<'a>>) -> Result<()> {
        let (partials, output) = (self.validate_partials(partials.0)?, output.into().validate(self.descriptor())?);
        let nonempty_partials = (output.alpha != 0.0 && !partials.first.layout.is_empty()).then_some(partials);
        let reads = output.list_reads().into_iter().chain([Some(partials.first)]);
        self.launch(stream, reads, output.list_writes(), None, |emit| {
            emit(&self.lower_epilogue_only(nonempty_partials, &output))
        })
    }

    fn validate_partials<'a>(&self, partials: View<'a>) -> Result<Partials<'a>> {
        let descriptor = self.descriptor();
        if descriptor.ragged.is_some() {
            return Err(Error::unsupported("sharding K of groups", "call it for each group, or shard the experts"));
        }
        if descriptor.indirect {
            return Err(Error::unsupported("sharding K of an indirect GEMM", "use a strided batch and host scalars"));
        }
        if descriptor.weights.is_some_and(WeightFormat::has_global_scale) {
            let cause = "the fold cannot read it; pack the weights without it, and multiply alpha by it";
            return Err(Error::unsupported("sharding K of weights with a global scale", cause));
        }
        let dense = Layout::row_major(descriptor.segments() * descriptor.m, descriptor.n).with_batch(descriptor.batch);
        let first = partials.validate("the partials", descriptor.input.accumulator(), dense)?;
        Ok(Partials { first, stride: descriptor.m.wrapping_mul(first.layout.leading), count: descriptor.segments() })
    }

    fn lower_epilogue_only(&self, partials: Option<Partials<'_>>, output: &Output<'_>) -> Launches {
        let fold = (!output.d.layout.is_empty() && !self.problem.is_grouped())
            .then(|| lower_fold(&self.problem, partials, output));
        Launches { fold, ..Launches::default() }
    }

    /// Every check precedes the first call of `emit`.
    fn lower(
        &self,
        operands: [Input<'_>; 2],
        target: Target<'_>,
        workspace: Option<&Workspace<'_>>,
        emit: Emit<'_>,
    ) -> Result<()> {
        let (actual_bytes, required_bytes) = (workspace.map_or(0, |workspace| workspace.bytes), self.workspace_size());
        if (workspace.is_some() || self.table.is_some()) && actual_bytes < required_bytes {
            return Err(Error::WorkspaceTooSmall { given: actual_bytes, needed: required_bytes });
        }
        let planned = match (&self.selection, &target) {
            (Some(_), Target::Folded(output)) if output.alpha == 0.0 && !self.problem.is_grouped() => {
                return emit(&self.lower_epilogue_only(None, output));
            }
            (Some(selection), _) => selection,
            (None, Target::Folded(output)) => return emit(&self.lower_epilogue_only(None, output)),
            (None, Target::Partials(_)) => return Ok(()),
        };
        let writes_partials = matches!(target, Target::Partials(_));
        let problem = Problem { writes_partials, ..self.problem.with_operands(&operands) };
        let as_planned = problem == self.problem && actual_bytes >= required_bytes;
        let selection =
            if as_planned { planned } else { &self.replan(&problem, actual_bytes - get_table_bytes(self.table))? };
        if let (Some(table), Some(workspace), Target::Folded(output)) = (self.table, workspace, target) {
            let (config, shared_limit) = (&selection.config, self.device.shared_per_block);
            return lower_indirect_call(
                &problem,
                config,
                (operands, output),
                (workspace.memory, table),
                shared_limit,
                emit,
            );
        }
        let call = Call { operands, target, workspace: workspace.map(|workspace| workspace.memory) };
        selection.lower(&problem, &self.preference, call, self.device.shared_per_block, emit)
    }

    fn replan(&self, problem: &Problem, workspace: usize) -> Result<Selection> {
        Selection::new(&problem.with_workspace(workspace), &self.preference).or_else(|_| {
            let required_bytes = Selection::new(problem, &self.preference)?.get_workspace_bytes();
            Err(Error::unsupported(
                format_args!("running on these operands with {workspace} bytes of workspace"),
                format_args!(
                    "they must be repacked, sliced or summed there; pass the {required_bytes} bytes that `select_for` asks for"
                ),
            ))
        })
    }

    fn launch<'r, 'w>(
        &self,
        stream: &Stream,
        reads: impl IntoIterator<Item = Option<View<'r>>>,
        writes: impl IntoIterator<Item = Option<View<'w>>>,
        workspace: Option<&Workspace<'_>>,
        lower: impl FnOnce(Emit<'_>) -> Result<()>,
    ) -> Result<()> {
        check_planned_device(&self.device, stream)?;
        let reads = reads.into_iter().flatten().map(|view| (view.memory, Access::Read));
        let writes = writes.into_iter().flatten().map(|view| (view.memory, Access::Write));
        let workspace = workspace.map(|workspace| (workspace.memory, Access::Write));
        // SAFETY: the launches are lowered from views that lie within their memory and match the descriptor, with a
        // launch configuration that was validated against both. The stream has acquired all of that memory.
        let mut enqueue = |launches: &Launches| unsafe { launches.enqueue(stream, &self.preference) };
        stream.submit(reads.chain(writes).chain(workspace), || lower(&mut enqueue))
    }
}

pub(super) fn check_planned_device(planned: &DeviceInfo, stream: &Stream) -> Result<()> {
    let identity = |info: &DeviceInfo| (info.major, info.minor, info.sm90_kernels, info.shared_per_block);
    (identity(planned) == identity(stream.device().info())).ok_or_else(|| {
        let feature = format_args!("a plan for another kind of GPU (sm_{}{})", planned.major, planned.minor);
        Error::unsupported(feature, "select it with the stream's `Device::info`")
    })
}

fn get_table_bytes(table: Option<ListTable>) -> usize {
    table.map_or(0, |table| table.get_workspace_bytes())
}
