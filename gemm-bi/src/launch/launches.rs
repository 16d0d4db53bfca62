//! The lowered kernel launches of one call.

use gemm_bi_sys as sys;

use super::fixed_point_kernels::FixedPointKernel;
use crate::cuda::stream::Stream;
use crate::planner::preference::Preference;
use crate::problem::error::{Result, check};

/// The kernel that writes a list's table. `params` lacks its prototype, whose tensor maps the driver must encode.
#[derive(Debug)]
pub(crate) struct ListTableLaunch {
    pub prototype: sys::gbi_gemm_launch,
    pub params: sys::gbi_list_table,
    pub block_count: u32,
}

/// In stream order. Auxiliary kernels are paired with their block counts.
#[derive(Debug, Default)]
pub(crate) struct Launches {
    pub repacks: Vec<(sys::gbi_repack, u32)>,
    pub dequantize: Option<(sys::gbi_dequantize, u32)>,
    pub segment_table: Option<sys::gbi_segment_table>,
    pub list_table: Option<Box<ListTableLaunch>>,
    pub fixed_point: Option<FixedPointKernel>,
    pub gemm: Option<sys::gbi_gemm_launch>,
    pub fold: Option<(sys::gbi_split_k_reduce, u32)>,
    pub elementwise: Option<(sys::gbi_elementwise, u32)>,
}

// SAFETY: the pointers are device addresses, which the host never dereferences.
unsafe impl Send for Launches {}
// SAFETY: the host never dereferences the device addresses, and there is no interior mutability.
unsafe impl Sync for Launches {}

impl Launches {
    /// Two operands with the same repack kind and conversion share a launch.
    pub fn add_repack(&mut self, repack_kind: sys::gbi_repack_kind, operand: sys::gbi_repack_operand, blocks: u32) {
        let converts = |operand: &sys::gbi_repack_operand| operand.source_type != operand.destination_type;
        match self.repacks.last_mut() {
            Some((repacks, max_blocks))
                if (repacks.kind, repacks.operand_count, converts(&repacks.operands[0]))
                    == (repack_kind, 1, converts(&operand)) =>
            {
                (repacks.operands[1], repacks.operand_count, *max_blocks) = (operand, 2, blocks.max(*max_blocks))
            }
            _ => self
                .repacks
                .push((sys::gbi_repack { operands: [operand; 2], operand_count: 1, kind: repack_kind }, blocks)),
        }
    }

    /// # Safety
    ///
    /// All the memory that the kernels address must be valid on `stream` until they finish.
    pub unsafe fn enqueue(&self, stream: &Stream, preference: &Preference) -> Result<()> {
        let uses_pdl = preference.dependent_launch && stream.device().info().sm90_kernels;
        let queue = sys::gbi_queue { uses_pdl, ..stream.get_queue() };
        // SAFETY: the caller guarantees that the memory is valid, and the borrow keeps the stream alive.
        unsafe {
            for (repacks, blocks) in &self.repacks {
                check("launch the repack kernel", sys::gbi_launch_repack(&queue, repacks, *blocks))?;
            }
            if let Some((dequantize, blocks)) = &self.dequantize {
                check("launch the dequantize kernel", sys::gbi_launch_dequantize(&queue, dequantize, *blocks))?;
            }
            if let Some(table) = &self.segment_table {
                check("launch the segment table kernel", sys::gbi_launch_segment_table(&queue, table))?;
            }
            if let Some(table) = &self.list_table {
                let mut params = table.params;
                let status = sys::gbi_encode_list_entry(queue.device, &table.prototype, &mut params.prototype);
                check("describe an operand to the GPU", status)?;
                check("launch the list table kernel", sys::gbi_launch_list_table(&queue, &params, table.block_count))?;
            }
            if let Some(kernel) = &self.fixed_point {
                kernel.enqueue(&queue)?;
            }
            if let Some(gemm) = &self.gemm {
                check("launch the GEMM kernel", sys::gbi_launch_gemm(&queue, gemm))?;
            }
            if let Some((fold, blocks)) = &self.fold {
                check("launch the split-K reduce kernel", sys::gbi_launch_split_k_reduce(&queue, fold, *blocks))?;
            }
            if let Some((params, blocks)) = &self.elementwise {
                check("launch the elementwise kernel", sys::gbi_launch_elementwise(&queue, params, *blocks))?;
            }
        }
        Ok(())
    }
}
