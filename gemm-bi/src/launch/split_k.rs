//! Lowers the [rounds](crate::planner::rounds) of split-K across blocks.

use gemm_bi_sys as sys;

use super::epilogue::{Partials, lower_fold, lower_partials_epilogue};
use super::kernel_params::{Destination, lower_gemm};
use super::launches::Launches;
use super::operands::{Input, Output};
use crate::cuda::view::{Memory, View};
use crate::planner::config::LaunchConfig;
use crate::planner::problem::Problem;
use crate::planner::rounds::Rounds;
use crate::problem::shape::Shape;

pub(crate) struct SplitK<'a> {
    pub problem: &'a Problem,
    pub config: &'a LaunchConfig,
    pub rounds: Rounds,
    /// A and the transpose of B, after any repack.
    pub inputs: [Input<'a>; 2],
    pub output: &'a Output<'a>,
    pub groups: sys::gbi_groups,
    /// The workspace that `rounds` describes.
    pub memory: Memory<'a>,
}

impl SplitK<'_> {
    pub fn lower_round(&self, index: u32, shared_limit: u32) -> Launches {
        let Self { problem, rounds, memory, .. } = *self;
        let (round, config) = self.config.get_round(problem, &rounds, index);
        let view_at = |offset, Shape { element, layout }| View { memory: memory.offset(offset), element, layout };
        let k_begin = rounds.get_k_range(index, problem.descriptor.k).start;
        let inputs = self.inputs.map(|input| input.slice_k(k_begin..k_begin + round.descriptor.k));

        // A segment of a group is one matrix of the round's batch; any other segment is a whole batch.
        let (partials, segment_table) =
            (view_at(0, round.get_partial_shape()), self.describe_segment_table(&round, index));
        let layout = if problem.is_grouped() { partials.layout.with_batch(1) } else { partials.layout };
        let stride = layout.batch * layout.lines() * layout.leading;
        let groups = segment_table.map_or(self.groups, |table| sys::gbi_groups {
            ends: table.segment_ends,
            count: table.entry_count,
            limit: round.descriptor.k as u32,
            ..self.groups
        });
        let epilogue = lower_partials_epilogue(&round.descriptor, &partials);
        let destination = Destination { epilogue, order: layout.order, partial_stride: stride, groups };
        let gemm = lower_gemm(&round, &config, inputs, destination, true, shared_limit);

        let (accumulator, is_last) =
            (view_at(rounds.accumulator_offset, problem.get_partial_shape()), index + 1 == rounds.count);
        let mut output = Output { d: if is_last { self.output.d } else { accumulator }, ..*self.output };
        if index > 0 {
            (output.beta, output.c) = (1.0, Some(accumulator));
        }
        let round_partials =
            Partials { first: View { layout, ..partials }, stride, count: config.partial_count as usize };
        let (mut fold, block_count) = lower_fold(problem, Some(round_partials), &output);
        fold.stores_accumulator = !is_last;
        fold.partial_starts = segment_table.map_or(std::ptr::null(), |table| table.partial_starts);
        Launches { segment_table, gemm: Some(gemm), fold: Some((fold, block_count)), ..Launches::default() }
    }

    fn describe_segment_table(&self, round: &Problem, index: u32) -> Option<sys::gbi_segment_table> {
        self.problem.is_grouped().then(|| {
            let (k_range, table) = (
                self.rounds.get_k_range(index, self.problem.descriptor.k),
                self.memory.offset(self.rounds.table_offset),
            );
            sys::gbi_segment_table {
                groups: self.groups,
                segment: self.config.segment as u32,
                k_begin: k_range.start as u32,
                k_end: k_range.end as u32,
                entry_count: round.descriptor.batch as u32,
                segment_ends: table.as_ptr().cast(),
                partial_starts: table.offset(self.rounds.entry_count * size_of::<i32>()).as_ptr().cast(),
            }
        })
    }
}
