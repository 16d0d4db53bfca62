//! A kernel together with its binding of the caller's operands.

use super::kernel::{InputTraits, Kernel};
use crate::problem::descriptor::GemmDescriptor;

/// Index 0 is mma_a, and 1 is mma_b.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelVariant {
    pub kernel: Kernel,
    /// Whether mma_a is the caller's B.
    pub swap_ab: bool,
    pub inputs: [InputTraits; 2],
}

impl KernelVariant {
    /// `None` if the kernel cannot read the operands' types in this binding.
    #[inline]
    pub fn new(kernel: Kernel, swap_ab: bool, descriptor: &GemmDescriptor) -> Option<Self> {
        Some(Self { kernel, swap_ab, inputs: kernel.get_inputs(descriptor, swap_ab)? })
    }

    /// 0 for the caller's A, or 1 for B. The mapping is its own inverse.
    #[inline]
    pub fn get_operand_index(&self, mma_index: usize) -> usize {
        mma_index ^ usize::from(self.swap_ab)
    }

    /// The rows of mma_a and of mma_b.
    #[inline]
    pub fn get_extents(&self, descriptor: &GemmDescriptor) -> [u32; 2] {
        let (m, n) = (descriptor.m as u32, descriptor.n as u32);
        if self.swap_ab { [n, m] } else { [m, n] }
    }

    /// The elements of K in one stage.
    #[inline]
    pub fn get_block_k(&self) -> usize {
        self.inputs[0].block_k as usize
    }

    /// `k` elements, in the units that the kernel counts: bytes for int4 and bits.
    pub fn count_k_units(&self, k: usize) -> usize {
        k.div_ceil(self.inputs[0].stage_type.per_unit())
    }

    /// The bits by which the accumulator is too large.
    pub fn get_accumulator_shift(&self) -> u32 {
        u32::from(self.inputs[0].value_shift + self.inputs[1].value_shift)
    }

    /// Whether the operand's stages hold packed weights.
    #[inline]
    pub fn holds_chunks(&self, mma_index: usize) -> bool {
        self.kernel.get_traits().operands[mma_index].is_packed
    }

    /// Whether the operand's stages hold its bf16 pieces.
    pub fn holds_pieces(&self, mma_index: usize) -> bool {
        self.inputs[mma_index].piece_count > 1
    }
}
