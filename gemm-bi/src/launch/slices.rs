//! Lowers a GEMM slice by slice.

use super::epilogue::Partials;
use super::fixed_point::lower_tiles;
use super::gemm::{Call, Emit, Target, lower_call};
use super::operands::Input;
use crate::planner::preference::Preference;
use crate::planner::problem::Problem;
use crate::planner::selection::select_config;
use crate::planner::slicing::Selection;
use crate::problem::error::Result;

impl Selection {
    /// Emits the launches of each slice. They reuse one workspace, in stream order.
    pub fn lower(
        &self,
        problem: &Problem,
        preference: &Preference,
        call: Call<'_>,
        shared_limit: u32,
        emit: Emit<'_>,
    ) -> Result<()> {
        if let Some(tiling) = &self.tiling {
            return lower_tiles(problem, preference, tiling, call, shared_limit, emit);
        }
        let extents = problem.get_extents();
        if self.slice_extents == extents {
            return lower_call(problem, &self.config, call, shared_limit, emit);
        }
        let counts: [usize; 3] = std::array::from_fn(|axis| extents[axis].div_ceil(self.slice_extents[axis]));
        for index in 0..counts.iter().product() {
            let indices = [index / counts[2] / counts[1], index / counts[2] % counts[1], index % counts[2]];
            let ranges = std::array::from_fn(|axis| {
                let begin = indices[axis] * self.slice_extents[axis];
                begin..extents[axis].min(begin + self.slice_extents[axis])
            });
            let slice = problem.with_extents(ranges.each_ref().map(ExactSizeIterator::len));
            // The search cannot fail for an edge slice, since its repacked operands are no larger.
            let config = match slice.get_extents() == self.slice_extents {
                true => self.config,
                false => select_config(&slice.with_workspace(self.config.get_workspace_bytes()), preference)?,
            };
            let output;
            let target = match call.target {
                Target::Folded(whole) => {
                    output = whole.slice(&ranges);
                    Target::Folded(&output)
                }
                Target::Partials(partials) => {
                    // The view keeps the later partials' rows, whose alignment also limits the stores.
                    let [batch, rows, cols] = ranges.clone();
                    Target::Partials(Partials {
                        first: partials.first.slice([batch, rows.start..usize::MAX, cols]),
                        ..partials
                    })
                }
            };
            let call = Call { operands: Input::slice_pair(call.operands, &ranges), target, ..call };
            lower_call(&slice, &config, call, shared_limit, emit)?;
        }
        Ok(())
    }
}
