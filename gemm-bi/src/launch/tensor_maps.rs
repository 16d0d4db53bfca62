//! Lowers the hopper family's TMA tensor maps, and the copies that fill a stage.

use gemm_bi_sys::{self as sys, GBI_VARIABLE_N_BOX_ROWS, gbi_load_params, gbi_tensor_map, gbi_tma_offset as Offset};

use crate::cuda::view::View;
use crate::planner::mma_operand::MmaOperand;
use crate::planner::problem::Problem;
use crate::planner::stage::{SWIZZLE_ATOM_BYTES, WGMMA_M, get_padded_stage_layout, stacks_atoms, stops_at_edge};
use crate::planner::variant::KernelVariant;
use crate::problem::alignment::{VECTOR_BYTES, get_batch_bytes, get_stride_bytes};

const ZERO_OFFSET: Offset = Offset { x: 0, y: 0, z: 0, bytes: 0 };

/// The tensor map and copies of mma_a (0) or mma_b (1).
pub(crate) fn lower_tma_loads(
    problem: &Problem,
    variant: &KernelVariant,
    (index, mma_operand): (usize, &MmaOperand),
    operand: &sys::gbi_operand,
) -> (gbi_tensor_map, gbi_load_params) {
    let (mut map, mut copies) = partition_copies(problem, variant, (index, mma_operand), operand.stride_bytes as u64);
    (map.data, map.element_bytes) = (operand.data, mma_operand.operand.element.size() as u32);
    if stops_at_edge(problem, variant, (index, mma_operand)) {
        (copies.box_rows, copies.row_bytes) = (map.box_[1], mma_operand.stage_bytes / mma_operand.tile_rows);
    }
    map.rounds_to_tf32 = map.swizzled;
    // min and max skip a NaN.
    map.pads_with_nan =
        variant.kernel.get_traits().arithmetic == sys::GBI_SEMIRING_F32 && problem.descriptor.math.is_associative();
    let piece_count = variant.inputs[index].piece_count as usize;
    if mma_operand.operand.matrix_count * piece_count > 1 {
        (map.extents[2], map.strides[1]) =
            ((mma_operand.operand.matrix_count * piece_count) as u64, operand.batch_stride_bytes as u64);
    }
    if mma_operand.operand.matrix_count > 1 {
        copies.per_batch = piece_count as u32;
    }
    (map, copies)
}

/// The map for the rows after the last whole box, if the copies need one.
pub(crate) fn lower_edge_map(map: &gbi_tensor_map, copies: &gbi_load_params) -> gbi_tensor_map {
    match (map.extents[1] as u32).checked_rem(copies.box_rows) {
        None | Some(0) => gbi_tensor_map::default(),
        Some(rows) => gbi_tensor_map { box_: [map.box_[0], rows, 1], ..*map },
    }
}

/// The tensor map of D, whose box is one epilogue subtile of a warp tile.
pub(crate) fn lower_output_map(d: &View<'_>) -> gbi_tensor_map {
    let element_bytes = d.element.size() as u32;
    gbi_tensor_map {
        data: d.memory.as_ptr(),
        extents: [d.layout.width(), d.layout.lines(), d.layout.batch].map(|extent| extent as u64),
        strides: [get_stride_bytes(d.shape()), get_batch_bytes(d.shape()).max(VECTOR_BYTES)]
            .map(|stride| stride as u64),
        box_: [SWIZZLE_ATOM_BYTES / element_bytes, 16, 1],
        element_bytes,
        swizzled: true,
        ..Default::default()
    }
}

/// The fewest copies that divide one matrix's tile evenly among the multicasting blocks. All problems of a list use one
/// problem's copies, so those do not depend on the shape.
fn partition_copies(
    problem: &Problem,
    variant: &KernelVariant,
    (index, mma_operand): (usize, &MmaOperand),
    stride: u64,
) -> (gbi_tensor_map, gbi_load_params) {
    let (kernel, element, rows, multicast_count) =
        (variant.kernel, mma_operand.operand.element, mma_operand.tile_rows, mma_operand.multicast_count);
    let (extent, k) =
        (mma_operand.operand.rows as u64, problem.get_staged_k(variant, index).div_ceil(element.per_unit()) as u64);
    let (element_size, block_k) = (element.size() as u32, (variant.get_block_k() / element.per_unit()) as u32);
    let (atom_count, atom_k) =
        (kernel.get_traits().operands[index].swizzle_atom_count, SWIZZLE_ATOM_BYTES / element_size);
    let make_2d_map = |extents: [u64; 2], copy: [u32; 2]| gbi_tensor_map {
        extents: [extents[0], extents[1], 1],
        strides: [stride; 2],
        box_: [copy[0], copy[1], 1],
        swizzled: kernel.is_swizzled(index),
        ..Default::default()
    };
    let copies = |count, per_stage, per_rank, per_copy| gbi_load_params {
        per_stage,
        per_rank,
        per_copy,
        copy_count: count,
        stage_bytes: mma_operand.stage_bytes,
        ..Default::default()
    };

    if !kernel.is_swizzled(index) {
        // Reading past the tile fills the padding.
        let (outer_extent, pitch) = get_padded_stage_layout(kernel, &mma_operand.operand, rows);
        let (extents, next_stage) = match mma_operand.operand.k_major {
            true => ([k, extent], Offset { x: block_k, ..ZERO_OFFSET }),
            false => ([extent, k], Offset { y: block_k, ..ZERO_OFFSET }),
        };
        let rank_offset =
            Offset { y: outer_extent / multicast_count, bytes: outer_extent / multicast_count * pitch, ..ZERO_OFFSET };
        // TMA is slow to zero-fill out-of-bounds rows, and only a conversion for wgmma reads them.
        let trims = multicast_count == 1 && mma_operand.operand.k_major && !problem.is_listed && !kernel.uses_wgmma();
        let per_block = if trims { outer_extent.min(extent as u32) } else { rank_offset.y };
        let copies = gbi_load_params {
            stage_bytes: per_block * multicast_count * pitch,
            ..copies(1, next_stage, rank_offset, ZERO_OFFSET)
        };
        return (make_2d_map(extents, [pitch / element_size, per_block]), copies);
    }

    let along_outer = |count: u32| Offset { y: count, bytes: count * SWIZZLE_ATOM_BYTES, ..ZERO_OFFSET };

    if variant.holds_pieces(index) {
        if mma_operand.operand.k_major && stacks_atoms(problem, variant, (index, mma_operand)) {
            let map = gbi_tensor_map { box_: [block_k, rows, atom_count], ..make_2d_map([k, extent], [0; 2]) };
            return (map, copies(1, Offset { x: block_k, ..ZERO_OFFSET }, ZERO_OFFSET, ZERO_OFFSET));
        }
        if mma_operand.operand.k_major {
            let next_piece = Offset { z: 1, bytes: rows * SWIZZLE_ATOM_BYTES, ..ZERO_OFFSET };
            let copies = copies(
                atom_count,
                Offset { x: block_k, ..ZERO_OFFSET },
                along_outer(rows / multicast_count),
                next_piece,
            );
            return (make_2d_map([k, extent], [block_k, rows / multicast_count]), copies);
        }
        let along_rows = |count: u32| Offset {
            x: count * WGMMA_M,
            bytes: count * atom_count * block_k * SWIZZLE_ATOM_BYTES,
            ..ZERO_OFFSET
        };
        let per_block = rows.div_ceil(WGMMA_M) / multicast_count;
        let map = gbi_tensor_map { box_: [WGMMA_M, block_k, atom_count], ..make_2d_map([extent, k], [0; 2]) };
        return (map, copies(per_block, Offset { y: block_k, ..ZERO_OFFSET }, along_rows(per_block), along_rows(1)));
    }

    if !mma_operand.operand.k_major {
        let along_rows =
            |count: u32| Offset { x: count * WGMMA_M, bytes: count * block_k * SWIZZLE_ATOM_BYTES, ..ZERO_OFFSET };
        let (mma_tile_count, next_stage) = (rows.div_ceil(WGMMA_M), Offset { y: block_k, ..ZERO_OFFSET });
        return if mma_tile_count.is_multiple_of(multicast_count) {
            (
                make_2d_map([extent, k], [WGMMA_M, block_k]),
                copies(
                    mma_tile_count / multicast_count,
                    next_stage,
                    along_rows(mma_tile_count / multicast_count),
                    along_rows(1),
                ),
            )
        } else {
            (
                make_2d_map([extent, k], [WGMMA_M, block_k / multicast_count]),
                copies(mma_tile_count, next_stage, along_outer(block_k / multicast_count), along_rows(1)),
            )
        };
    }

    if index == 1 && kernel.has_variable_block_n() {
        let (per_block, next_stage) = (along_outer(GBI_VARIABLE_N_BOX_ROWS), Offset { x: block_k, ..ZERO_OFFSET });
        let copies = gbi_load_params {
            has_variable_block_n: true,
            ..copies(0, next_stage, per_block, along_outer(GBI_VARIABLE_N_BOX_ROWS * multicast_count))
        };
        return (make_2d_map([k, extent], [atom_k, GBI_VARIABLE_N_BOX_ROWS]), copies);
    }

    let along_k = |count: u32| Offset { x: count * atom_k, bytes: count * rows * SWIZZLE_ATOM_BYTES, ..ZERO_OFFSET };
    let (per_block, next_stage) = (atom_count / multicast_count, Offset { x: block_k, ..ZERO_OFFSET });
    if !atom_count.is_multiple_of(multicast_count) {
        (
            make_2d_map([k, extent], [atom_k, rows / multicast_count]),
            copies(atom_count, next_stage, along_outer(rows / multicast_count), along_k(1)),
        )
    } else if !stacks_atoms(problem, variant, (index, mma_operand)) {
        (make_2d_map([k, extent], [atom_k, rows]), copies(per_block, next_stage, along_k(per_block), along_k(1)))
    } else {
        let map = gbi_tensor_map {
            extents: [atom_k.into(), extent, k / u64::from(atom_k)],
            strides: [stride, SWIZZLE_ATOM_BYTES.into()],
            box_: [atom_k, rows, per_block],
            swizzled: true,
            ..Default::default()
        };
        (
            map,
            copies(
                1,
                Offset { z: atom_count, ..ZERO_OFFSET },
                Offset { x: 0, z: per_block, ..along_k(per_block) },
                ZERO_OFFSET,
            ),
        )
    }
}
