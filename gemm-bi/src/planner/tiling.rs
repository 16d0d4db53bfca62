//! Checks a schedule's tile and cluster against the operands.

use gemm_bi_sys as sys;

use super::kernel::Family;
use super::mma_operand::MmaOperand;
use super::problem::{Problem, get_workspace_bytes};
use super::schedule::{CLUSTER_SHAPES, Schedule};
use super::stage::{WGMMA_M, get_chunk_stage_bytes, get_operand_stage_bytes};
use super::variant::KernelVariant;
use super::warp_split_k::supports_block_m;
use crate::problem::descriptor::Ragged;
use crate::problem::error::Result;
use crate::problem::layout::Order;

/// mma_a and mma_b as a variant reads them, before they are tiled. All of its schedules with this `packs` share them.
pub(crate) fn plan_untiled_operands(
    problem: &Problem,
    variant: &KernelVariant,
    packs: bool,
) -> Result<[MmaOperand; 2], &'static str> {
    (!problem.is_listed || !packs).ok_or("a list's operands are not repacked")?;
    let plan_operand = |index: usize| {
        let (operand_index, input) = (variant.get_operand_index(index), variant.inputs[index]);
        let mut operand = problem.get_operand(operand_index);
        let repack = problem.plan_repack(variant, index);
        (packs || !repack.is_some_and(|repack| repack.is_required))
            .ok_or("it cannot read an operand unless it is repacked")?;
        let repack = repack.filter(|_| packs);
        operand.element = input.stage_type;
        operand.is_aligned |= repack.is_some() || variant.holds_pieces(index);
        // With K = 0 nothing is repacked or read.
        operand.k_major |= input.major_orders == sys::GBI_K_MAJOR_BY_REPACK
            || repack.is_some_and(|repack| repack.copy.layout.order == Order::RowMajor);
        (input.major_orders != sys::GBI_K_MAJOR_ONLY || operand.k_major)
            .ok_or("the kernel needs an operand that is contiguous along K")?;
        if problem.has_unaligned_groups(operand_index, operand.k_major) {
            (!variant.kernel.requires_alignment())
                .ok_or("the kernel needs aligned operands, and a group starts within the contiguous dimension")?;
            operand.is_aligned = false;
        }
        Ok(MmaOperand {
            operand,
            repack_bytes: repack.map_or(0, |repack| repack.get_workspace_bytes()),
            popcount_bytes: get_workspace_bytes(problem.get_popcount_shape(variant.kernel, &operand)),
            tile_rows: 0,
            stage_bytes: 0,
            cluster_count: 0,
            multicast_count: 0,
        })
    };
    Ok([plan_operand(0)?, plan_operand(1)?])
}

/// Tiles the result of [`plan_untiled_operands`]. Neither `blocks_per_sm` nor `segments` affects it.
#[inline]
pub(crate) fn tile_operands(
    problem: &Problem,
    schedule: &Schedule,
    variant: &KernelVariant,
    untiled: &[MmaOperand; 2],
) -> Result<[MmaOperand; 2], &'static str> {
    let traits = schedule.kernel.get_traits();
    let is_hopper = schedule.kernel.family() == Family::Hopper;
    (schedule.cluster == [1, 1] || is_hopper && CLUSTER_SHAPES.contains(&schedule.cluster))
        .ok_or("the kernel has no such cluster")?;

    let ragged_m = problem.descriptor.ragged == Some(Ragged::M);
    (!ragged_m || schedule.swapped && schedule.cluster[1] == 1)
        .ok_or("groups along M require swapped = true and cluster[1] = 1")?;

    // wgmma still reads a whole MMA tile if block_m is reduced; the extra rows are never stored.
    let block_m = schedule.tile_rows;
    let is_reduced = schedule.kernel.is_swizzled(0)
        && block_m.is_multiple_of(8)
        && block_m < traits.block_m
        && traits.block_m - block_m < WGMMA_M;
    let exists = match traits.is_warp_split_k {
        true => supports_block_m(schedule, &problem.get_operand(usize::from(schedule.swapped))),
        false => block_m == traits.block_m || is_reduced,
    };
    exists.ok_or("the kernel has no such tile")?;

    let mut mma_operands = *untiled;
    for (index, mma_operand) in mma_operands.iter_mut().enumerate() {
        let (tile_rows, multicast_count) = ([block_m, traits.block_n][index], schedule.cluster[1 - index]);
        let operand = mma_operand.operand;
        let stage_bytes = match problem.descriptor.weights.filter(|_| variant.holds_chunks(index)) {
            Some(format) if multicast_count == 1 => get_chunk_stage_bytes(variant, format, tile_rows),
            Some(_) => return Err("packed weights cannot be multicast"),
            None if is_hopper => get_operand_stage_bytes(variant, index, &operand, tile_rows, multicast_count)
                .ok_or("the cluster cannot divide a tile")?,
            None => 0,
        };
        let cluster_count = if ragged_m && index == 1 {
            let [active, tiles] = problem.estimate_group_tiles(tile_rows);
            (tiles / active).round() as u32
        } else {
            (operand.rows as u32).div_ceil(tile_rows * schedule.cluster[index])
        };
        *mma_operand = MmaOperand { tile_rows, stage_bytes, cluster_count, multicast_count, ..*mma_operand };
    }
    Ok(mma_operands)
}

pub(crate) fn plan_mma_operands(
    problem: &Problem,
    schedule: &Schedule,
    variant: &KernelVariant,
) -> Result<[MmaOperand; 2], &'static str> {
    tile_operands(problem, schedule, variant, &plan_untiled_operands(problem, variant, schedule.packs)?)
}
