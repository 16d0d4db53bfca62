//! Selects the kernels that multiply a FixedPoint GEMM's slices. A *diagonal* is the sum of the slice products of one
//! weight.

use std::sync::LazyLock;

use super::kernel::{Family, Kernel};
use super::preference::Preference;
use super::problem::Problem;
use super::schedule::Segments;
use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::device_info::DeviceInfo;
use crate::problem::element::ElementType;
use crate::problem::fixed_point::get_slice_count;

/// The block_m, block_n and block_k of [`Strategy::FusedDiagonals`].
const DIAGONALS_TILE_EXTENT: usize = 128;

/// The kernels that turn a round's slices into its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Strategy {
    /// One GEMM, whose rows and columns are the slices, computes every product. The combine kernel follows.
    Pairs,
    /// The same GEMM on two slices, by a wgmma kernel that combines the products in its registers.
    FusedPairs,
    /// Three GEMMs along concatenated slices compute only the 6 products that f32 uses. The combine kernel follows.
    Diagonals,
    /// One wgmma kernel with an accumulator for each diagonal, which loads each slice once for all of its products.
    FusedDiagonals,
}

impl Strategy {
    pub fn is_fused(self) -> bool {
        matches!(self, Self::FusedPairs | Self::FusedDiagonals)
    }
}

/// The int8 kernel whose twin runs [`Strategy::FusedDiagonals`].
pub(super) fn find_diagonals_kernel() -> Option<Kernel> {
    static KERNEL: LazyLock<Option<Kernel>> = LazyLock::new(|| {
        let int8 = GemmDescriptor::new(1, 1, 1, ElementType::S8);
        Kernel::all().find(|kernel| {
            kernel.serves(&DeviceInfo::H100, &int8)
                && kernel.uses_wgmma()
                && kernel.tile() == [DIAGONALS_TILE_EXTENT as u32; 3]
                && !kernel.get_traits().is_ping_pong
        })
    });
    *KERNEL
}

impl Problem {
    /// Whether omitting a third of the products gains more than two launches and a second read of the slices cost.
    pub fn prefers_diagonals(&self) -> bool {
        let GemmDescriptor { m, n, batch, ragged, input, .. } = self.descriptor;
        let typical_m = if ragged == Some(Ragged::M) { m / batch } else { m };
        let is_long = self.descriptor.flops() >= f64::from(self.device.sm_count) * (1 << 24) as f64;
        input == ElementType::F32 && typical_m.min(n) > 128 && is_long
    }

    /// Whether the outputs fill enough of its waves of tiles. Beside pairs, it saves f32 a third of the products and the
    /// combine kernel, but 16-bit inputs only half of their loads.
    fn prefers_fused_diagonals(&self) -> bool {
        let GemmDescriptor { m, n, batch, input, .. } = self.descriptor;
        // The slices of all rows of a batch are numbered by an i32 coordinate of a tensor map.
        if self.is_grouped() || batch * m.max(n) * get_slice_count(input) > i32::MAX as usize {
            return false;
        }
        let tile_count = batch * m.div_ceil(DIAGONALS_TILE_EXTENT) * n.div_ceil(DIAGONALS_TILE_EXTENT);
        let slot_count = tile_count.next_multiple_of(self.device.sm_count.max(1) as usize);
        let utilization = (batch * m * n) as f64 / (slot_count * DIAGONALS_TILE_EXTENT.pow(2)) as f64;
        utilization >= if input == ElementType::F32 { 0.4 } else { 0.75 }
    }

    /// The fused strategy, if one suits the problem and `preference` allows its kernels.
    pub fn select_fused_strategy(&self, preference: &Preference) -> Option<Strategy> {
        let forced_kernel = preference.schedule.map(|schedule| schedule.kernel).or(preference.kernel);
        let families = [preference.family, forced_kernel.map(Kernel::family)];
        if !self.device.sm90_kernels
            || self.descriptor.ragged == Some(Ragged::K)
            || families.iter().flatten().any(|&family| family != Family::Hopper)
            || preference.schedule.is_some_and(|schedule| schedule.segments != Segments::InBlock)
        {
            None
        } else if self.prefers_fused_diagonals()
            && (forced_kernel.is_none() || forced_kernel == find_diagonals_kernel())
        {
            Some(Strategy::FusedDiagonals)
        } else {
            (get_slice_count(self.descriptor.input) == 2).then_some(Strategy::FusedPairs)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::test_support::*;

    #[test]
    fn only_full_waves_take_fused_diagonals() {
        for (m, input, expected) in [
            (2048, Bf16, Some(Strategy::FusedDiagonals)),
            (640, Bf16, Some(Strategy::FusedPairs)),
            (8, F16, Some(Strategy::FusedPairs)),
            (640, F32, Some(Strategy::FusedDiagonals)),
            (8, F32, None),
        ] {
            let problem = build_problem(GemmDescriptor::new(m, 4096, 4096, input).with_math(MathMode::FixedPoint));
            assert_eq!(problem.select_fused_strategy(&Preference::default()), expected, "m = {m}, {input}");
            let portable = Preference { family: Some(Family::Portable), ..Preference::default() };
            assert_eq!(problem.select_fused_strategy(&portable), None);
        }
    }
}
