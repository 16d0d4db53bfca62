//! The constraints of the kernels with a fused MLP epilogue, which are otherwise planned as ordinary GEMMs.

use gemm_bi_sys as sys;

use super::kernel::Fusion;
use super::problem::Problem;
use super::schedule::Schedule;
use super::stage::get_row_multiple;
use crate::problem::math::MathMode;

impl Problem {
    /// Whether the kernels of its `fusion` support it.
    pub fn suits_fused_kernels(&self) -> bool {
        let (descriptor, [a, b]) = (&self.descriptor, [0, 1].map(|index| self.get_operand(index)));
        let can_interleave = b.k_major && descriptor.n.is_multiple_of(2 * sys::GBI_GATE_ROWS as usize);
        self.device.sm90_kernels
            && descriptor.math == MathMode::TensorCore
            && (1..=descriptor.segment).contains(&descriptor.k)
            && a.k_major
            && a.is_aligned
            && b.is_aligned
            && (can_interleave || self.fusion != Some(Fusion::Gate))
    }

    #[inline]
    pub fn check_fusion(&self, schedule: &Schedule) -> Result<(), &'static str> {
        (schedule.kernel.get_fusion() == self.fusion).ok_or("the kernel has another epilogue")?;
        let Some(fusion) = self.fusion else { return Ok(()) };
        (self.suits_fused_kernels() && !schedule.packs)
            .ok_or("no fused kernel supports this mode, segment count, major order or alignment")?;
        // The cost model, which is fitted to other kernels, overrates larger clusters.
        (schedule.get_cluster_size() <= 2).ok_or("a fused kernel has clusters of at most 2 blocks")?;
        let (traits, weights_index) = (schedule.kernel.get_traits(), usize::from(!schedule.swapped));
        let row_multiple = 2 * get_row_multiple(traits.block_k_bytes, schedule.cluster[1 - weights_index]);
        (fusion != Fusion::Gate || [schedule.tile_rows, traits.block_n][weights_index].is_multiple_of(row_multiple))
            .ok_or("a TMA box would separate rows of the gate weights from those of the up weights")
    }
}
