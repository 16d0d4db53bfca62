//! Split-K across blocks in bounded workspace.
//!
//! A round computes the partials of a range of segments, and folds them into a running accumulator. The rounds ascend
//! along K, so the order of the fold is the contract's.

use std::ops::Range;

use super::problem::Problem;
use crate::problem::shape::Shape;

/// The workspace holds the partials, then the running accumulator if there are several rounds, then any segment table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounds {
    pub count: u32,
    /// The K of each round but the last. Groups run the segments that start in it.
    k_per_round: usize,
    /// For groups along K, the entries of the segment table, each of which has one matrix of partials.
    pub entry_count: usize,
    pub accumulator_offset: usize,
    pub table_offset: usize,
    pub bytes: usize,
}

impl Rounds {
    /// The fewest rounds that fit in `max_bytes`. A segment has `tile_count` work items, and `wave_size` of those run
    /// at once.
    pub fn new(
        problem: &Problem,
        segment: usize,
        tile_count: usize,
        wave_size: usize,
        max_bytes: usize,
    ) -> Option<Self> {
        const INDEX_BYTES: usize = size_of::<u32>();
        let Shape { element, layout } = problem.get_partial_shape();
        let matrix_bytes = layout.lines() * layout.leading * element.size();
        let (output_bytes, segment_count) = (matrix_bytes * layout.batch, problem.descriptor.k.div_ceil(segment));
        // Each group can add a partial segment, and the table has a leading entry.
        let (extra_entries, partial_bytes, table_bytes_per_entry) = match problem.is_grouped() {
            true => (layout.batch + 1, matrix_bytes, INDEX_BYTES),
            false => (0, output_bytes, 0),
        };
        let bytes_per_segment = partial_bytes + table_bytes_per_entry;
        let partial_start_bytes = extra_entries * INDEX_BYTES;
        let available_bytes = max_bytes.checked_sub(extra_entries * bytes_per_segment + partial_start_bytes)?;

        let (segments_per_round, accumulator_bytes) = if segment_count <= available_bytes / bytes_per_segment {
            (segment_count, 0)
        } else {
            let capacity = available_bytes.checked_sub(output_bytes)? / bytes_per_segment;
            // An associative reduction has no fixed segments, and its partials already fill one wave.
            (capacity >= 2 && !problem.splits_freely()).then_some(())?;
            let in_whole_waves = capacity * tile_count / wave_size * wave_size / tile_count;
            (if in_whole_waves >= 2 { in_whole_waves } else { capacity }, output_bytes)
        };
        let entry_count = segments_per_round + extra_entries;
        let accumulator_offset = entry_count * partial_bytes;
        let table_offset = accumulator_offset + accumulator_bytes;
        Some(Self {
            count: segment_count.div_ceil(segments_per_round) as u32,
            k_per_round: segments_per_round * segment,
            entry_count,
            accumulator_offset,
            table_offset,
            bytes: table_offset + entry_count * table_bytes_per_entry + partial_start_bytes,
        })
    }

    /// The part of `k` in which the segments of round `index` start.
    pub fn get_k_range(&self, index: u32, k: usize) -> Range<usize> {
        let begin = index as usize * self.k_per_round;
        begin..k.min(begin + self.k_per_round)
    }

    /// The GEMM that computes the partials of round `index`, from the start of its K range.
    pub fn get_problem(&self, index: u32, problem: &Problem, segment: usize) -> Problem {
        let mut descriptor = problem.descriptor;
        let k_range = self.get_k_range(index, descriptor.k);
        if problem.is_grouped() {
            // A group's last segment can end past the range.
            descriptor.k = descriptor.k.min(k_range.end + segment) - k_range.start;
            descriptor.batch = k_range.len().div_ceil(segment) + descriptor.batch + 1;
        } else {
            descriptor.k = k_range.len();
        }
        Problem { descriptor, ..*problem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::test_support::*;

    #[test]
    fn rounds_cover_k_in_order_within_the_workspace() {
        let dw = GemmDescriptor::new(16, 16, 100 * 128 + 1, Bf16).with_segment(128);
        for problem in [dw, dw.with_batch(3), dw.with_groups(5, Ragged::K)].map(build_problem) {
            for max_bytes in [20 << 10, 64 << 10, 1 << 20] {
                let rounds = Rounds::new(&problem, 128, 1, 4, max_bytes).unwrap();
                let ranges = Vec::from_iter((0..rounds.count).map(|index| rounds.get_k_range(index, dw.k)));
                assert!(rounds.bytes <= max_bytes && (rounds.count == 1) == (max_bytes == 1 << 20), "{rounds:?}");
                assert!(
                    ranges.iter().cloned().flatten().eq(0..dw.k) && ranges.iter().all(|range| range.start % 128 == 0)
                );
            }
            assert!(Rounds::new(&problem, 128, 1, 4, 2 << 10).is_none());
        }
    }

    #[test]
    fn a_round_is_whole_waves() {
        let problem = build_problem(GemmDescriptor::new(256, 256, 1 << 22, Bf16).with_segment(4096));
        assert_eq!(Rounds::new(&problem, 4096, 4, 132, 128 << 20).unwrap().entry_count, 15 * 132 / 4);
    }
}
