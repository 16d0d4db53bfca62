//! Plans the repacks of A and B: the copies that a kernel requires, or is faster with.

use gemm_bi_sys as sys;

use super::kernel::Kernel;
use super::problem::{Operand, Problem, get_workspace_bytes};
use super::variant::KernelVariant;
use crate::problem::alignment::pad_layout;
use crate::problem::element::ElementType;
use crate::problem::layout::{Layout, Order};
use crate::problem::math::MathMode;
use crate::problem::shape::Shape;

/// An operand's copy in workspace, as rows by K. That of packed weights is dequantized.
#[derive(Clone, Copy)]
pub(crate) struct Repack {
    pub copy: Shape,
    /// Bytes are packed to bits before they are transposed.
    pub intermediate: Option<Shape>,
    /// Whether the kernel cannot read the operand in place.
    pub is_required: bool,
}

impl Repack {
    pub fn get_workspace_bytes(&self) -> usize {
        get_workspace_bytes(Some(self.copy)) + get_workspace_bytes(self.intermediate)
    }
}

impl Problem {
    /// The K extent that stages load. Unpacked int4 values are permuted within each 32, so K is rounded up to 32.
    pub fn get_staged_k(&self, variant: &KernelVariant, mma_index: usize) -> usize {
        let element = self.get_operand(variant.get_operand_index(mma_index)).element;
        let is_unpacked = element.bits() == 4 && variant.inputs[mma_index].stage_type.bits() == 8;
        self.descriptor.k.next_multiple_of(if is_unpacked { 32 } else { 1 })
    }

    /// For mma_a (0) or mma_b (1); `None` if it would gain nothing from a copy.
    #[inline]
    pub fn plan_repack(&self, variant: &KernelVariant, mma_index: usize) -> Option<Repack> {
        let (operand_index, input) = (variant.get_operand_index(mma_index), &variant.inputs[mma_index]);
        let (operand, k) = (self.get_operand(operand_index), self.descriptor.k);
        let needs_transpose = !operand.k_major && input.major_orders == sys::GBI_K_MAJOR_BY_REPACK;
        let k_major = operand.k_major || needs_transpose || input.major_orders == sys::GBI_K_MAJOR_PREFERRED;
        // If K ends inside a byte, the rest of A's byte would multiply the rest of B's, unless the kernel unpacks them.
        // Zeroing A's is enough.
        let has_trailing_int4 =
            operand_index == 0 && input.value_shift == 0 && !k.is_multiple_of(operand.element.per_unit());
        if variant.holds_chunks(mma_index) {
            return None;
        }
        let needs_conversion = input.stage_type != operand.element || self.is_packed(operand_index);
        let is_ready = operand.is_aligned && k_major == operand.k_major && !needs_conversion && !has_trailing_int4;
        if is_ready || k == 0 || self.operands[operand_index].has_pieces && variant.holds_pieces(mma_index) {
            return None;
        }
        let get_shape = |k_major| {
            let order = if k_major { Order::RowMajor } else { Order::ColMajor };
            let dense = Layout::dense(operand.rows, self.get_staged_k(variant, mma_index), order);
            pad_layout(input.stage_type, dense.with_batch(operand.matrix_count * input.piece_count as usize))
        };
        let requires_alignment = variant.kernel.get_traits().operands[mma_index].requires_alignment;
        Some(Repack {
            copy: get_shape(k_major),
            intermediate: (needs_conversion && input.stage_type == ElementType::B1 && !operand.k_major)
                .then(|| get_shape(false)),
            is_required: needs_conversion || has_trailing_int4 || needs_transpose || requires_alignment,
        })
    }

    /// The popcount of each of an operand's rows, as one row, if the kernel needs them to convert an AND sum to an XOR
    /// sum.
    pub fn get_popcount_shape(&self, kernel: Kernel, operand: &Operand) -> Option<Shape> {
        let get_layout = || Layout::row_major(1, operand.rows).with_batch(operand.matrix_count);
        (self.descriptor.math == MathMode::Xor && kernel.uses_wgmma() && self.descriptor.k > 0)
            .then(|| Shape { element: ElementType::I32, layout: get_layout() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::test_support::*;

    /// Whether each MMA operand needs a repack, and to which type, for the first such kernel.
    fn list_required_repacks(descriptor: GemmDescriptor, is_selected: fn(Kernel) -> bool) -> [Option<ElementType>; 2] {
        let problem = build_problem(descriptor);
        let kernel = Kernel::all().find(|&kernel| kernel.serves(&problem.device, &descriptor) && is_selected(kernel));
        let variant = KernelVariant::new(kernel.unwrap(), false, &descriptor).unwrap();
        [0, 1].map(|index| {
            problem.plan_repack(&variant, index).filter(|repack| repack.is_required).map(|repack| repack.copy.element)
        })
    }

    #[test]
    fn each_operand_is_converted_to_its_own_stage_type() {
        let mixed = GemmDescriptor::new(64, 64, 256, S4).with_b_input(U4);
        assert_eq!(list_required_repacks(mixed, |kernel| kernel.is_swizzled(0)), [Some(S8), Some(U8)]);
        assert_eq!(list_required_repacks(mixed, Kernel::is_register_sourced), [None, Some(U8)]);
        assert_eq!(list_required_repacks(mixed, |kernel| !kernel.uses_wgmma()), [None, None]);
        let split = GemmDescriptor::new(64, 64, 256, F32).with_math(MathMode::Split);
        assert_eq!(list_required_repacks(split, Kernel::uses_wgmma), [None, Some(Bf16)]);
    }

    #[test]
    fn wgmma_requires_aligned_k_major_floats_and_the_general_kernel_does_not() {
        let tf32 =
            GemmDescriptor::new(64, 64, 256, F32).with_math(MathMode::Tf32).with_orders(ColMajor, ColMajor, RowMajor);
        for (descriptor, expected) in
            [(tf32, [Some(F32), None]), (GemmDescriptor::new(64, 64, 255, Bf16), [Some(Bf16); 2])]
        {
            assert_eq!(list_required_repacks(descriptor, Kernel::uses_wgmma), expected);
            assert_eq!(list_required_repacks(descriptor, |kernel| !kernel.uses_wgmma()), [None, None]);
        }
    }
}
