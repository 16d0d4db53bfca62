//! The layout of a hopper kernel's pipeline stage.

use super::kernel::Kernel;
use super::mma_operand::MmaOperand;
use super::problem::{Operand, Problem};
use super::variant::KernelVariant;
use crate::problem::weight_format::{CHUNK_K, CHUNK_ROWS, WeightFormat};

/// The width of a swizzle atom, which holds this many bytes of K for every row of a K-major tile.
pub(crate) const SWIZZLE_ATOM_BYTES: u32 = 128;
/// The M extent of one wgmma. An MN-major tile is stored as MMA tiles of this many rows.
pub(crate) const WGMMA_M: u32 = 64;
/// The swizzle pattern repeats after this many rows, so a copy starts on a multiple of it.
const SWIZZLE_ROWS: u32 = 8;

/// The required alignment of a TMA copy's destination.
const COPY_ALIGNMENT: u32 = 128;

/// The bytes of the mma_a (0) or mma_b (1) tile in a stage; `None` if the multicasting blocks cannot divide it.
#[inline]
pub(crate) fn get_operand_stage_bytes(
    variant: &KernelVariant,
    index: usize,
    operand: &Operand,
    rows: u32,
    multicast_count: u32,
) -> Option<u32> {
    let kernel = variant.kernel;
    if !kernel.is_swizzled(index) {
        let (outer_extent, pitch) = get_padded_stage_layout(kernel, operand, rows);
        let divides = multicast_count == 1
            || outer_extent.is_multiple_of(multicast_count)
                && (outer_extent / multicast_count * pitch).is_multiple_of(COPY_ALIGNMENT);
        return divides.then_some(outer_extent * pitch);
    }
    let (block_k_bytes, has_pieces) =
        (kernel.get_traits().operands[index].swizzle_atom_count * SWIZZLE_ATOM_BYTES, variant.holds_pieces(index));
    if !operand.k_major {
        let mma_tile_count = rows.div_ceil(WGMMA_M);
        return (!has_pieces || mma_tile_count.is_multiple_of(multicast_count))
            .then_some(mma_tile_count * WGMMA_M * block_k_bytes);
    }
    rows.is_multiple_of(get_row_multiple(block_k_bytes, multicast_count)).then_some(rows * block_k_bytes)
}

/// The bytes of `rows` rows of packed weights in a stage, of any family.
pub(crate) fn get_chunk_stage_bytes(variant: &KernelVariant, format: WeightFormat, rows: u32) -> u32 {
    (rows as usize / CHUNK_ROWS * variant.get_block_k() / CHUNK_K * format.get_chunk_bytes()) as u32
}

/// The space that an operand takes in a stage, after which the next one is aligned.
pub(crate) fn pad_stage_bytes(kernel: Kernel, stage_bytes: u32) -> u32 {
    stage_bytes.next_multiple_of(if kernel.uses_wgmma() { SWIZZLE_ROWS * SWIZZLE_ATOM_BYTES } else { COPY_ALIGNMENT })
}

/// What block scales add to a stage, which must stay aligned for the swizzle.
pub(crate) fn get_block_scale_bytes(kernel: Kernel) -> u32 {
    let [rows, cols, block_k_bytes] = kernel.tile();
    ((rows + cols) * block_k_bytes / SWIZZLE_ATOM_BYTES * size_of::<f32>() as u32)
        .next_multiple_of(SWIZZLE_ROWS * SWIZZLE_ATOM_BYTES)
}

/// What a K-major wgmma tile's rows must be a multiple of. Multicasting blocks divide it by swizzle atoms if possible,
/// else by rows.
pub(crate) fn get_row_multiple(block_k_bytes: u32, multicast_count: u32) -> u32 {
    if (block_k_bytes / SWIZZLE_ATOM_BYTES).is_multiple_of(multicast_count) {
        SWIZZLE_ROWS
    } else {
        SWIZZLE_ROWS * multicast_count
    }
}

/// The outer extent of a padded stage, and its pitch in bytes.
pub(crate) fn get_padded_stage_layout(kernel: Kernel, operand: &Operand, rows: u32) -> (u32, u32) {
    let (traits, element_size) = (kernel.get_traits(), operand.element.size() as u32);
    if operand.k_major {
        (rows, traits.block_k_bytes + traits.k_major_padding)
    } else {
        (traits.block_k_bytes / element_size, rows * element_size + traits.mn_major_padding)
    }
}

/// Whether one TMA box holds several swizzle atoms of a K-major tile, as a third dimension. TMA cannot then zero-fill
/// part of an atom.
pub(crate) fn stacks_atoms(
    problem: &Problem,
    variant: &KernelVariant,
    (index, mma_operand): (usize, &MmaOperand),
) -> bool {
    let traits = variant.kernel.get_traits();
    if variant.holds_pieces(index) {
        // Consumers of concurrent stages finish a stage faster than the producer issues three copies.
        return mma_operand.multicast_count == 1 && traits.concurrent_stages > 1;
    }
    let (atom_count, atom_k) = (
        traits.operands[index].swizzle_atom_count,
        SWIZZLE_ATOM_BYTES as usize * 8 / mma_operand.operand.element.bits(),
    );
    atom_count.is_multiple_of(mma_operand.multicast_count)
        && atom_count > mma_operand.multicast_count
        && problem.descriptor.k.is_multiple_of(atom_k)
        && mma_operand.operand.matrix_count == 1
        && !problem.is_listed
}

/// Whether the copies stop at the operand's last row. wgmma then reads stale rows past it, whose results are not
/// stored.
pub(crate) fn stops_at_edge(
    problem: &Problem,
    variant: &KernelVariant,
    (index, mma_operand): (usize, &MmaOperand),
) -> bool {
    variant.kernel.is_swizzled(index)
        && mma_operand.operand.k_major
        && !problem.is_grouped()
        && !stacks_atoms(problem, variant, (index, mma_operand))
}
