//! Lowers a validated GEMM call to kernel launches.

use gemm_bi_sys as sys;

use super::epilogue::{Partials, lower_epilogue, lower_fold, lower_partials_epilogue};
use super::kernel_params::{Destination, lower_gemm};
use super::launches::Launches;
use super::operands::{Input, Output};
use super::split_k::SplitK;
use super::tensor_maps::lower_output_map;
use crate::cuda::view::{Memory, View};
use crate::planner::config::LaunchConfig;
use crate::planner::problem::{Problem, get_workspace_bytes};
use crate::problem::alignment::is_aligned;
use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::error::Result;
use crate::problem::layout::Order;
use crate::problem::shape::Shape;

/// Where a GEMM's accumulators go: through the epilogue, or to the caller as split-K partials.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Folded(&'a Output<'a>),
    Partials(Partials<'a>),
}

/// The validated arguments of one GEMM.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    /// A and B.
    pub operands: [Input<'a>; 2],
    pub target: Target<'a>,
    pub workspace: Option<Memory<'a>>,
}

/// Receives launches in stream order.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(&Launches) -> Result<()>;

/// `shared_limit` is the actual device's. It fails only if `emit` does.
pub(crate) fn lower_call(
    problem: &Problem,
    config: &LaunchConfig,
    Call { operands, target, workspace }: Call<'_>,
    shared_limit: u32,
    emit: Emit<'_>,
) -> Result<()> {
    let (descriptor, schedule) = (&problem.descriptor, &config.schedule);
    let mut launches = Launches::default();
    let mut free = workspace;
    let mut allocate = |bytes: usize| {
        let allocation = free.expect("the launch configuration fits the workspace");
        free = Some(allocation.offset(bytes));
        allocation
    };

    // Only a grouped GEMM reaches here with k = 0 or alpha = 0.
    let multiplies = descriptor.k > 0 && !matches!(target, Target::Folded(output) if output.alpha == 0.0);
    let groups = match target {
        Target::Folded(Output { offsets: Some(offsets), .. }) => lower_groups(descriptor, offsets, multiplies),
        _ => sys::gbi_groups::default(),
    };

    let (kernel, mma_indices) = (schedule.kernel, [0, 1].map(|index| index ^ usize::from(schedule.swapped)));
    let mut inputs = [operands[0], operands[1].transposed()];
    let mut repack_into = |source: &Input<'_>, shape @ Shape { element, layout }| {
        let destination = View { memory: allocate(get_workspace_bytes(Some(shape))), element, layout };
        problem.add_repack(&mut launches, source, &destination);
        destination
    };
    let repacks = [0, 1]
        .map(|index| problem.plan_repack(&config.variant, mma_indices[index]).filter(|_| schedule.packs && multiplies));
    for shapes in [repacks.map(|repack| repack?.intermediate), repacks.map(|repack| Some(repack?.copy))] {
        for (input, shape) in inputs.iter_mut().zip(shapes) {
            if let Some(shape) = shape {
                (input.matrix, input.packing) = (repack_into(input, shape), None);
            }
        }
    }
    if let Some(pieces) = inputs[mma_indices[1]].pieces.filter(|_| config.variant.holds_pieces(1)) {
        let matrix = &mut inputs[mma_indices[1]].matrix;
        *matrix = View { layout: pieces.layout.with_width(matrix.layout.width()), ..pieces };
    }
    let [row_counts, column_counts] = [0, 1].map(|index| {
        Some(repack_into(&inputs[index], problem.get_popcount_shape(kernel, &problem.get_operand(index))?))
    });
    let segment_memory = (config.segment_bytes > 0).then(|| allocate(config.segment_bytes));

    let output = match target {
        Target::Folded(output) => {
            let scales = row_counts.map_or(output.scales, |counts| [Some(counts.transposed()), column_counts]);
            let global_scales = operands[1].packing.and_then(|packing| packing.get_global_scales(&operands[1].matrix));
            Output { scales: [scales[0], scales[1].or(global_scales)], ..*output }
        }
        Target::Partials(Partials { first, stride, .. }) => {
            let epilogue = lower_partials_epilogue(descriptor, &first);
            let destination = Destination { epilogue, order: Order::RowMajor, partial_stride: stride, groups };
            launches.gemm = Some(lower_gemm(problem, config, inputs, destination, true, shared_limit));
            return emit(&launches);
        }
    };
    if let Some((rounds, memory)) = config.rounds.zip(segment_memory) {
        if !multiplies {
            return emit(&Launches { fold: Some(lower_fold(problem, None, &output)), ..launches });
        }
        emit(&launches)?;
        let split_k = SplitK { problem, config, rounds, inputs, output: &output, groups, memory };
        return (0..rounds.count).try_for_each(|index| emit(&split_k.lower_round(index, shared_limit)));
    }

    let destination = Destination {
        epilogue: lower_epilogue(descriptor, &output),
        order: descriptor.d_order,
        partial_stride: 0,
        groups,
    };
    let launch = launches.gemm.insert(lower_gemm(problem, config, inputs, destination, multiplies, shared_limit));
    launch.gemm.running_accumulator = segment_memory.map_or(std::ptr::null_mut(), |memory| memory.as_ptr());
    if let Output { d, pre_activation: None, .. } = &output
        && config.may_store_by_tma(problem)
        && is_aligned(d.memory.address, d.shape())
    {
        (launch.d_map, launch.gemm.has_d_map) = (lower_output_map(d), true);
        let bytes = d.layout.span().unwrap_or(0) * d.element.size();
        launch.gemm.d_evict_first = bytes > 2 * problem.device.l2_bytes as usize;
    }
    emit(&launches)
}

pub(crate) fn lower_groups(descriptor: &GemmDescriptor, offsets: &View<'_>, multiplies: bool) -> sys::gbi_groups {
    let along_k = descriptor.ragged == Some(Ragged::K);
    sys::gbi_groups {
        ends: offsets.memory.as_ptr().cast(),
        count: descriptor.batch as u32,
        limit: if along_k && !multiplies { 0 } else { descriptor.ragged_extent() as u32 },
        along_k,
        ..Default::default()
    }
}
