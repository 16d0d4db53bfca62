//! Lowers a FixedPoint GEMM. Each round of each [tile](crate::planner::fixed_point) slices its operands, multiplies the
//! slices on the int8 kernels, and combines and folds the products.

use std::ops::Range;

use gemm_bi_sys as sys;

use super::auxiliary::{AUXILIARY_THREADS, limit_auxiliary_blocks};
use super::epilogue::{Partials, lower_epilogue, lower_fold, lower_matrix, lower_partials_epilogue};
use super::fixed_point_kernels::{FixedPointKernel, SliceOperand, Slices, lower_slicing};
use super::gemm::{Call, Emit, Target, lower_call, lower_groups};
use super::kernel_params::{Destination, lower_gemm};
use super::launches::Launches;
use super::operands::{Input, Output};
use super::sliced_weights::SlicedWeightsRef;
use super::subviews::Ranges;
use super::tensor_maps::lower_edge_map;
use crate::cuda::view::{MatrixMut, MatrixRef, Memory, View};
use crate::planner::fixed_point::{DIAGONAL_COUNT, RoundShape, Tiling, WorkspaceOffsets};
use crate::planner::fixed_point_strategy::Strategy;
use crate::planner::preference::Preference;
use crate::planner::problem::Problem;
use crate::problem::descriptor::Ragged;
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::fixed_point::get_slice_count;
use crate::problem::layout::{Layout, Order};
use crate::problem::sliced_layout::pad_slice_k;

/// The ranges of the batch, the rows and the segments that an operand's slices in workspace hold.
type SliceRanges = [Range<usize>; 3];

struct Round {
    index: usize,
    tile: Ranges,
    segments: Range<usize>,
    shape: RoundShape,
}

struct Lowering<'a> {
    problem: &'a Problem,
    preference: &'a Preference,
    tiling: &'a Tiling,
    call: Call<'a>,
    workspace: Memory<'a>,
    offsets: WorkspaceOffsets,
    shared_limit: u32,
}

/// `shared_limit` is the actual device's. It fails only if `emit` does.
pub(crate) fn lower_tiles(
    problem: &Problem,
    preference: &Preference,
    tiling: &Tiling,
    call: Call<'_>,
    shared_limit: u32,
    emit: Emit<'_>,
) -> Result<()> {
    let (descriptor, workspace) = (&problem.descriptor, call.workspace.expect("a tiling takes workspace"));
    let offsets = tiling.get_offsets(problem);
    let lowering = Lowering { problem, preference, tiling, call, workspace, offsets, shared_limit };
    let mut multiplies = true;
    let mut groups = None;
    if let Target::Folded(output @ Output { offsets: Some(ends), .. }) = call.target {
        // Only a grouped GEMM reaches here with k = 0 or alpha = 0.
        multiplies = descriptor.k > 0 && output.alpha != 0.0;
        match (descriptor.ragged, multiplies) {
            (Some(Ragged::K), true) => emit(&lowering.lower_segment_table(lower_groups(descriptor, ends, true)))?,
            (Some(Ragged::K), false) => {
                return emit(&Launches { fold: Some(lower_fold(problem, None, output)), ..Launches::default() });
            }
            _ => groups = Some(lower_groups(descriptor, ends, multiplies)),
        }
    }

    let split_axis = |axis: usize| {
        let (extent, step) = (problem.get_extents()[axis], tiling.shape.extents[axis]);
        (0..extent).step_by(step).map(move |first| first..extent.min(first + step))
    };
    let mut sliced_ranges = [None, None];
    for (batch, cols) in split_axis(0).flat_map(|batch| split_axis(2).map(move |cols| (batch.clone(), cols))) {
        for rows in split_axis(1) {
            if let Some(groups) = groups {
                emit(&lowering.lower_row_ends(groups, &rows).into())?;
            }
            let rounds = tiling.list_rounds(problem).filter(|_| multiplies).chain((!multiplies).then_some((0..0, 0)));
            for (index, (segments, k)) in rounds.enumerate() {
                let tile = [batch.clone(), rows.clone(), cols.clone()];
                let shape = RoundShape { extents: tile.each_ref().map(Range::len), segment_count: segments.len(), k };
                let round = Round { index, tile, segments, shape };
                let slices = multiplies.then(|| lowering.emit_slicing(&round, &mut sliced_ranges, emit)).transpose()?;
                let combine = lowering.lower_combine(&round, slices);
                match slices {
                    Some(slices) if tiling.strategy.is_fused() => {
                        emit(&lowering.lower_fused_gemm(&round, &slices, &combine)?)?
                    }
                    _ => {
                        slices.iter().try_for_each(|slices| lowering.emit_gemms(&round, slices, emit))?;
                        emit(&lowering.add_combine_grid(combine).into())?;
                    }
                }
            }
        }
    }
    Ok(())
}

impl From<FixedPointKernel> for Launches {
    fn from(kernel: FixedPointKernel) -> Self {
        Self { fixed_point: Some(kernel), ..Self::default() }
    }
}

/// Extends the tensor maps of the low slices along z, whose step becomes one slice. TMA still zero-fills past each slice's K.
fn add_slice_dimension(launch: &mut sys::gbi_gemm_launch, slice_count: usize) {
    let sys::gbi_gemm_launch { mma_a_map, mma_a_edge_map, mma_b_map, mma_b_edge_map, gemm, .. } = launch;
    for (map, edge_map, loads) in
        [(mma_a_map, mma_a_edge_map, &mut gemm.mma_a_loads), (mma_b_map, mma_b_edge_map, &mut gemm.mma_b_loads)]
    {
        let (slice_bytes, matrix_count) = (u64::from(gemm.k), map.extents[2]);
        let slices_per_matrix = map.strides[1] / slice_bytes;
        (map.extents[2], map.strides[1]) = ((matrix_count - 1) * slices_per_matrix + slice_count as u64, slice_bytes);
        loads.per_batch *= slices_per_matrix as u32;
        *edge_map = lower_edge_map(map, loads);
    }
}

/// Makes a batch of `count` matrices that are `stride` elements apart.
fn repeat_view(view: View<'_>, count: usize, stride: usize) -> View<'_> {
    View { layout: view.layout.with_batch(count).with_batch_stride(stride), ..view }
}

impl<'a> Lowering<'a> {
    fn get_view(&self, offset: usize, element: ElementType, layout: Layout) -> View<'a> {
        View { memory: self.workspace.offset(offset), element, layout }
    }

    fn lower_segment_table(&self, groups: sys::gbi_groups) -> Launches {
        let table = sys::gbi_segment_table {
            groups,
            segment: self.problem.descriptor.segment as u32,
            k_begin: 0,
            k_end: self.problem.descriptor.k as u32,
            entry_count: self.problem.count_fixed_point_segments() as u32 + 1,
            segment_ends: self.workspace.offset(self.offsets.ends).as_ptr().cast(),
            partial_starts: self.workspace.offset(self.offsets.segment_starts).as_ptr().cast(),
        };
        Launches { segment_table: Some(table), ..Launches::default() }
    }

    fn lower_row_ends(&self, groups: sys::gbi_groups, rows: &Range<usize>) -> FixedPointKernel {
        FixedPointKernel::RowEnds(sys::gbi_row_ends {
            groups,
            first_row: rows.start as u32,
            row_count: rows.len() as u32,
            factor: self.tiling.get_row_factor(self.problem) as u32,
            row_ends: self.workspace.offset(self.offsets.ends).as_ptr().cast(),
        })
    }

    /// Returns the slices of A and B, and launches the slicing of those that `sliced_ranges` does not already hold.
    fn emit_slicing(
        &self,
        Round { tile, segments, shape, .. }: &Round,
        sliced_ranges: &mut [Option<SliceRanges>; 2],
        emit: Emit<'_>,
    ) -> Result<[Slices<'a>; 2]> {
        let (descriptor, [a, b]) = (&self.problem.descriptor, self.call.operands);
        let is_ragged_k = descriptor.ragged == Some(Ragged::K);
        let mut pending = [None, None];
        let slices = [(0, a), (1, b.transposed())].map(|(operand, input)| {
            let (batch, rows) = (tile[0].clone(), tile[1 + operand].clone());
            if let Some(layout) = input.slicing {
                let all = SlicedWeightsRef { memory: input.matrix.memory, layout }.get_segment(segments.start);
                let part = all.get_part(batch, rows);
                let repeat = |part, View { layout, .. }| {
                    repeat_view(part, segments.len(), layout.batch * layout.rows * layout.leading)
                };
                return match segments.len() {
                    1 => part,
                    _ => Slices { digits: repeat(part.digits, all.digits), scales: repeat(part.scales, all.scales) },
                };
            }
            let memory =
                [self.offsets.slices, self.offsets.scales].map(|offsets| self.workspace.offset(offsets[operand]));
            let destination = Slices::new(
                memory,
                descriptor.input,
                [self.problem.count_entries(operand, shape), rows.len(), shape.k],
            );
            let batch = if self.problem.operands[operand].is_broadcast { 0..1 } else { batch };
            let ranges = [batch.clone(), rows.clone(), segments.clone()];
            if sliced_ranges[operand].replace(ranges.clone()) != Some(ranges) {
                // The segment table locates the entries of groups along K.
                let k_begin = if is_ragged_k { 0 } else { segments.start * descriptor.segment };
                let mut source = input.matrix.slice([batch, rows, k_begin..usize::MAX]);
                if segments.len() > 1 && !is_ragged_k {
                    source = repeat_view(source, segments.len(), descriptor.segment * source.layout.strides().1);
                }
                // In opposite orders, the slices of equal weight meet along K.
                let is_high_slice_first = operand == 0 && self.tiling.uses_diagonals();
                pending[operand] = Some(SliceOperand { source, destination, is_high_slice_first });
            }
            destination
        });
        let ends = is_ragged_k.then(|| self.workspace.offset(self.offsets.ends + segments.start * size_of::<i32>()));
        if let Some(kernel) = lower_slicing(self.problem, pending.into_iter().flatten(), shape.k, ends) {
            emit(&kernel.into())?;
        }
        Ok(slices)
    }

    fn get_products(&self, shape: &RoundShape) -> View<'a> {
        let layout = self.tiling.get_products_layout(self.problem, shape, self.problem.get_combine_order());
        self.get_view(self.offsets.products, ElementType::I32, layout)
    }

    /// A and the transpose of B of int8 GEMM `index`. A diagonal omits that many low slices: the last of A's, and the
    /// first of B's.
    fn get_gemm_inputs<'b>(
        &self,
        gemm: &Problem,
        shape: &RoundShape,
        slices: &[Slices<'b>; 2],
        index: usize,
    ) -> [Input<'b>; 2] {
        [(gemm.descriptor.m, 0), (gemm.descriptor.n, 1)].map(|(rows, operand)| {
            let View { memory, element, layout } = slices[operand].digits;
            let leading = layout.leading / self.tiling.get_row_factor(self.problem);
            let layout = Layout { rows, cols: gemm.descriptor.k, leading, ..layout };
            MatrixRef(View { memory: memory.offset(operand * index * pad_slice_k(shape.k)), element, layout }).into()
        })
    }

    /// The ends of an int8 GEMM's groups, if it has any.
    fn get_row_ends(&self, gemm: &Problem) -> Option<View<'a>> {
        let layout = Layout::row_major(1, gemm.descriptor.batch);
        gemm.descriptor.ragged.map(|_| self.get_view(self.offsets.ends, ElementType::I32, layout))
    }

    /// One GEMM kernel that also does the work of `combine`.
    fn lower_fused_gemm(
        &self,
        Round { shape, .. }: &Round,
        slices: &[Slices<'_>; 2],
        combine: &sys::gbi_combine,
    ) -> Result<Launches> {
        let (gemm, config) = self.tiling.select_gemm(self.problem, self.preference, shape, 0)?;
        let (mut epilogue, is_last) = (combine.epilogue, combine.segment_end == combine.segment_count);
        epilogue.scales = [0, 1].map(|mma_index| {
            lower_matrix(Some(slices[mma_index ^ usize::from(config.schedule.swapped)].scales), Order::RowMajor)
        });
        if combine.segment_begin > 0 {
            (epilogue.c, epilogue.beta) = (combine.previous_accumulator, 1.0);
        }
        if !is_last {
            epilogue.d = combine.next_accumulator;
        }
        let groups = self.get_row_ends(&gemm).map(|ends| lower_groups(&gemm.descriptor, &ends, true));
        let destination = Destination {
            epilogue,
            order: gemm.descriptor.d_order,
            partial_stride: 0,
            groups: groups.unwrap_or_default(),
        };
        let inputs = self.get_gemm_inputs(&gemm, shape, slices, 0);
        let mut launch = lower_gemm(&gemm, &config, inputs, destination, true, self.shared_limit);
        launch.slice_fusion = match get_slice_count(self.problem.descriptor.input) {
            _ if self.tiling.strategy == Strategy::FusedPairs => sys::GBI_FUSED_PAIRS,
            2 => sys::GBI_FUSED_DIAGONALS_2,
            _ => sys::GBI_FUSED_DIAGONALS_3,
        };
        if self.tiling.strategy == Strategy::FusedDiagonals {
            add_slice_dimension(&mut launch, get_slice_count(self.problem.descriptor.input));
        }
        if !is_last {
            launch.gemm.running_accumulator = epilogue.d.data;
        }
        Ok(Launches { gemm: Some(launch), ..Launches::default() })
    }

    fn emit_gemms(&self, Round { shape, .. }: &Round, slices: &[Slices<'_>; 2], emit: Emit<'_>) -> Result<()> {
        let products = self.get_products(shape);
        for index in 0..self.tiling.get_gemm_count() {
            let (gemm, config) = self.tiling.select_gemm(self.problem, self.preference, shape, index)?;
            let (descriptor, mut d) = (&gemm.descriptor, products);
            let [a, b] = self.get_gemm_inputs(&gemm, shape, slices, index);
            if self.tiling.uses_diagonals() {
                let Layout { rows, leading, .. } = d.layout;
                d.memory = d.memory.offset(index * leading * size_of::<i32>());
                (d.layout.rows, d.layout.leading) = (rows / DIAGONAL_COUNT, leading * DIAGONAL_COUNT);
            }
            let output = Output {
                offsets: self.get_row_ends(&gemm),
                ..Output::new(MatrixMut(if descriptor.d_order == Order::RowMajor { d } else { d.transposed() }))
            };
            let call = Call {
                operands: [a, b.transposed()],
                target: Target::Folded(&output),
                workspace: Some(self.workspace.offset(self.offsets.gemm)),
            };
            lower_call(&gemm, &config, call, self.shared_limit, emit)?;
        }
        Ok(())
    }

    /// Without `slices`, the round has no segments.
    fn lower_combine(
        &self,
        Round { index, tile, segments, shape }: &Round,
        slices: Option<[Slices<'_>; 2]>,
    ) -> sys::gbi_combine {
        let (descriptor, order) = (&self.problem.descriptor, self.problem.get_combine_order());
        let ([batch, m, n], outer_operand) = (shape.extents, usize::from(order == Order::ColMajor));
        let (d, lower) = (Layout::dense(m, n, order), |view| lower_matrix(view, Order::RowMajor));
        let mut params = sys::gbi_combine {
            products: lower(Some(self.get_products(shape))),
            outer_scales: lower(slices.map(|slices| slices[outer_operand].scales.transposed())),
            inner_scales: lower(slices.map(|slices| slices[1 - outer_operand].scales)),
            product_layout: match get_slice_count(descriptor.input) {
                _ if self.tiling.uses_diagonals() => sys::GBI_DIAGONALS,
                2 => sys::GBI_SLICE_PAIRS_2,
                _ => sys::GBI_SLICE_PAIRS_3,
            },
            batch_count: batch as u32,
            outer_extent: d.lines() as u32,
            inner_extent: d.width() as u32,
            ..Default::default()
        };
        match self.call.target {
            Target::Folded(output) => {
                params.epilogue = lower_epilogue(descriptor, &output.slice(tile));
                (params.segment_begin, params.segment_end) = (segments.start as u32, segments.end as u32);
                params.segment_count = slices.map_or(0, |_| descriptor.segments() as u32);
                let layout = Tiling::get_accumulator_layout(self.problem, shape);
                let buffer_count = if descriptor.ragged == Some(Ragged::K) { 2 } else { 1 };
                [params.previous_accumulator, params.next_accumulator] = [*index, index + 1].map(|round| {
                    let offset = self.offsets.accumulators[round % buffer_count];
                    lower_matrix(Some(self.get_view(offset, ElementType::F32, layout)), order)
                });
            }
            // Each entry is a matrix of one segment.
            Target::Partials(Partials { first, stride, .. }) => {
                let mut d = first.slice(tile.clone());
                d.memory = d.memory.offset(segments.start * stride * size_of::<f32>());
                if segments.len() > 1 {
                    d = repeat_view(d, segments.len(), stride);
                }
                params.epilogue = lower_partials_epilogue(descriptor, &d);
                (params.batch_count, params.segment_end, params.segment_count) = (d.layout.batch as u32, 1, 1);
            }
        }
        match descriptor.ragged {
            Some(Ragged::M) => {
                params.row_ends = self.workspace.offset(self.offsets.ends).as_ptr().cast();
                params.row_end_factor = self.tiling.get_row_factor(self.problem) as u32;
                params.has_inner_rows = order == Order::ColMajor;
                (params.group_count, params.batch_count) = (batch as u32, 1);
            }
            Some(Ragged::K) => {
                params.segment_starts = self.workspace.offset(self.offsets.segment_starts).as_ptr().cast()
            }
            None => {}
        }
        params
    }

    fn add_combine_grid(&self, params: sys::gbi_combine) -> FixedPointKernel {
        let row_vectors = params.inner_extent.div_ceil(if params.has_inner_rows { 1 } else { 4 });
        let vector_count = params.batch_count as usize * params.outer_extent as usize * row_vectors as usize;
        FixedPointKernel::Combine(
            params,
            limit_auxiliary_blocks(self.problem, vector_count.div_ceil(AUXILIARY_THREADS)),
        )
    }
}
