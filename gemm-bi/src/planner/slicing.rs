//! Bounds the workspace: a GEMM whose repacked operands would not fit runs in slices along the batch, M and N.

use super::candidates::list_variants;
use super::config::{LaunchConfig, MAX_SEGMENT_WORKSPACE};
use super::fixed_point::Tiling;
use super::preference::Preference;
use super::problem::{Problem, get_workspace_bytes};
use super::selection::select_config;
use super::tuning_cache::find_tuned_config;
use super::variant::KernelVariant;
use crate::problem::error::Result;
use crate::problem::layout::Order;
use crate::problem::math::MathMode;

/// The workspace that any GEMM may take, however small its operands.
const MIN_WORKSPACE_LIMIT: usize = 256 << 20;
/// Slices of M and N start at multiples of this, which keeps their alignment and their blocks of scales.
const SLICE_UNIT: usize = 256;

/// A schedule, and the part of the GEMM that each run of it covers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    /// A full slice's batch, M and N.
    pub slice_extents: [usize; 3],
    pub config: LaunchConfig,
    /// In the FixedPoint mode, where `config` is that of the first int8 GEMM.
    pub tiling: Option<Tiling>,
}

impl Problem {
    pub fn get_extents(&self) -> [usize; 3] {
        [self.descriptor.batch, self.descriptor.m, self.descriptor.n]
    }

    pub fn with_extents(mut self, extents: [usize; 3]) -> Self {
        [self.descriptor.batch, self.descriptor.m, self.descriptor.n] = extents;
        self
    }

    /// The host does not know where groups end, and a forced schedule suits one shape.
    fn can_slice(&self, preference: &Preference) -> bool {
        !self.is_grouped() && preference.schedule.is_none()
    }

    /// An associative split-K has at most one 128 × 256 partial for each SM.
    pub fn get_free_split_bound(&self) -> usize {
        self.device.sm_count as usize * 128 * 256 * size_of::<i32>()
    }

    pub fn get_workspace_limit(&self) -> usize {
        (self.descriptor.bytes() as usize).max(MIN_WORKSPACE_LIMIT).min(self.max_workspace)
    }

    /// Whether a schedule may take this much workspace without slices, and within the bound.
    pub fn allows_workspace(&self, bytes: usize) -> bool {
        bytes == 0 || bytes <= self.get_workspace_limit().min(self.get_unsliced_bound())
    }

    /// The maximum workspace of any schedule without slices, for this or a smaller M.
    fn get_unsliced_bound(mut self) -> usize {
        // A column-major A's stride follows M.
        self.operands[0].is_aligned &= self.descriptor.a_order == Order::RowMajor;
        let get_packed_bytes = |variant: KernelVariant| {
            let get_bytes =
                |mma_index| {
                    self.plan_repack(&variant, mma_index).map_or(0, |repack| repack.get_workspace_bytes())
                        + get_workspace_bytes(self.get_popcount_shape(
                            variant.kernel,
                            &self.get_operand(variant.get_operand_index(mma_index)),
                        ))
                };
            get_bytes(0) + get_bytes(1)
        };
        let repack_bytes = list_variants(&self, &Preference::default()).into_iter().map(get_packed_bytes).max();
        let segment_bytes = match self.descriptor.segments() {
            _ if self.splits_freely() => self.get_free_split_bound(),
            0 | 1 => 0,
            _ => MAX_SEGMENT_WORKSPACE,
        };
        (repack_bytes.unwrap_or(0) + segment_bytes).min(self.max_workspace)
    }

    /// The maximum workspace that [`Selection::new`] takes, for this or a smaller M.
    pub fn get_workspace_bound(&self, preference: &Preference) -> usize {
        if self.descriptor.math == MathMode::FixedPoint {
            return self.get_fixed_point_workspace_bound();
        }
        if !self.can_slice(preference) {
            return self.get_unsliced_bound();
        }
        let [_, m, n] = self.get_extents();
        let smallest_slice = self.with_extents([1, m.min(SLICE_UNIT), n.min(SLICE_UNIT)]);
        self.get_unsliced_bound().min(self.get_workspace_limit().max(smallest_slice.get_unsliced_bound()))
    }
}

impl Selection {
    /// It exceeds the workspace limit only if no kernel can run the smallest slice within it.
    pub fn new(problem: &Problem, preference: &Preference) -> Result<Self> {
        if problem.descriptor.math == MathMode::FixedPoint {
            let (tiling, config) = Tiling::new(problem, preference)?;
            return Ok(Self { slice_extents: tiling.shape.extents, config, tiling: Some(tiling) });
        }
        let (limit, mut slice) = (problem.get_workspace_limit(), *problem);
        loop {
            let (slice_extents, fastest) = (slice.get_extents(), select_config(&slice, preference));
            let select = |config| Self { slice_extents, config, tiling: None };
            if fastest.as_ref().is_ok_and(|config| config.get_workspace_bytes() <= limit) {
                let is_whole = slice_extents == problem.get_extents();
                let find_tuned = |config| {
                    let tuned =
                        is_whole.then(|| find_tuned_config(problem, preference, &config, Problem::allows_workspace));
                    tuned.flatten().unwrap_or(config)
                };
                return fastest.map(find_tuned).map(select);
            }
            match (limit > 0 && problem.can_slice(preference)).then(|| halve_slice(&slice, preference)).flatten() {
                Some(smaller) => slice = smaller,
                None => return select_config(&slice.with_workspace(limit), preference).or(fastest).map(select),
            }
        }
    }

    pub fn get_workspace_bytes(&self) -> usize {
        self.tiling.map_or(self.config.get_workspace_bytes(), |tiling| tiling.workspace_bytes)
    }
}

/// Halves the batch, and then the dimension whose operand takes more workspace. `None` if that would save nothing.
fn halve_slice(slice: &Problem, preference: &Preference) -> Option<Problem> {
    let mut extents = slice.get_extents();
    if extents[0] > 1 {
        return Some(slice.with_extents([extents[0].div_ceil(2), extents[1], extents[2]]));
    }
    let config = select_config(&Problem { max_workspace: usize::MAX, ..*slice }, preference).ok()?;
    let get_bytes = |axis: &usize| {
        let mma_operand = &config.mma_operands[(axis - 1) ^ usize::from(config.schedule.swapped)];
        mma_operand.repack_bytes + mma_operand.popcount_bytes
    };
    let axis =
        [1, 2].into_iter().filter(|axis| extents[*axis] > SLICE_UNIT && get_bytes(axis) > 0).max_by_key(get_bytes)?;
    extents[axis] = extents[axis].div_ceil(2).next_multiple_of(SLICE_UNIT);
    Some(slice.with_extents(extents))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::test_support::*;

    fn select_slice_extents(descriptor: GemmDescriptor) -> [usize; 3] {
        Selection::new(&build_problem(descriptor), &Preference::default()).unwrap().slice_extents
    }

    #[test]
    fn only_the_dimension_with_the_large_repack_is_sliced() {
        let tiny = GemmDescriptor::new(1, 1, 1, Bool);
        assert_eq!(select_slice_extents(tiny.with_shape(100_000_000, 1, 1)), [1, 12_500_224, 1]);
        assert_eq!(select_slice_extents(tiny.with_shape(1, 100_000_000, 1)), [1, 1, 12_500_224]);
        assert_eq!(select_slice_extents(tiny.with_shape(3, 3, 1).with_batch(64_000_000)), [8_000_000, 3, 3]);
        assert_eq!(
            select_slice_extents(GemmDescriptor::new(16_384, 16_384, 16_384, F32).with_math(MathMode::Split)),
            [1, 16_384, 16_384]
        );
    }
}
