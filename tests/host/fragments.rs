//! Element k of a step must be at index k of the MMA. Hopper gives the same bits if both operands have the same
//! permutation, and Ampere does not, so these tests check against the PTX manual's fragment layouts.

use gemm_bi_harness::kernels::{
    StageLayout, harness_fragment_element, harness_fragment_pair, harness_ldmatrix_line, harness_mma_padding,
    harness_stage_join, harness_stage_offset,
};

/// Lists padded and swizzled layouts.
fn list_layouts(element_bytes: i32) -> impl Iterator<Item = StageLayout> {
    let shapes = [16, 32, 64, 128]
        .into_iter()
        .flat_map(|rows| [64, 128, 256, 512, 1024].map(|block_k_bytes| (rows, block_k_bytes)));
    shapes.flat_map(move |(rows, block_k_bytes)| {
        [true, false].into_iter().flat_map(move |k_major| {
            let conflict_padding = harness_mma_padding(element_bytes, k_major);
            [(conflict_padding, 0), (0, conflict_padding)].map(|(padding, swizzle)| StageLayout {
                rows,
                block_k_bytes,
                element_bytes,
                k_major,
                padding,
                swizzle,
            })
        })
    })
}

fn list_coordinates(layout: &StageLayout) -> impl Iterator<Item = (i32, i32)> {
    (0..layout.rows).flat_map(|row| (0..layout.block_k_bytes / layout.element_bytes).map(move |k| (row, k)))
}

/// The offset that `ldmatrix` reads into one half of a lane's register. Operands that are not K-major use `.trans`.
fn get_ldmatrix_offset(layout: &StageLayout, is_operand_a: bool, lane: i32, register: i32, half: i32) -> i32 {
    let (group, index_in_group) = (lane / 4, lane % 4 * 2 + half);
    let (outer_index, contiguous_index) =
        if layout.k_major { (group, index_in_group) } else { (index_in_group, group) };
    harness_ldmatrix_line(layout, is_operand_a, register * 8 + outer_index) + 2 * contiguous_index
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn sixteen_bit_fragments_preserve_k_order() {
    for layout in list_layouts(2) {
        for (lane, register, half) in (0..256).map(|index| (index / 8, index / 2 % 4, index % 2)) {
            let (group, k) = (lane / 4, lane % 4 * 2 + half);
            let a_offset = harness_stage_offset(&layout, group + register % 2 * 8, k + register / 2 * 8);
            assert_eq!(get_ldmatrix_offset(&layout, true, lane, register, half), a_offset, "{layout:?}");
            // Two MMAs' fragments, of two registers each.
            let b_offset = harness_stage_offset(&layout, group + register / 2 * 8, k + register % 2 * 8);
            assert_eq!(get_ldmatrix_offset(&layout, false, lane, register, half), b_offset, "{layout:?}");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn tf32_and_f64_fragments_preserve_k_order() {
    for layout in list_layouts(4).chain(list_layouts(8)) {
        for lane in 0..32 {
            let (group, k) = (lane / 4, lane % 4);
            for (is_operand_a, register, row, k) in [
                (true, 0, group, k),
                (true, 1, group + 8, k),
                (true, 2, group, k + 4),
                (true, 3, group + 8, k + 4),
                (false, 0, group, k),
                (false, 1, group, k + 4),
            ] {
                assert_eq!(
                    harness_fragment_element(&layout, is_operand_a, lane, register),
                    harness_stage_offset(&layout, row, k)
                );
            }
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn split_fragments_preserve_k_order() {
    for layout in list_layouts(4) {
        for (lane, row) in (0..64).map(|index| (index / 2, index / 8 + index % 2 * 8)) {
            assert_eq!(harness_fragment_pair(&layout, row, lane), harness_stage_offset(&layout, row, lane % 4 * 2));
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn ldmatrix_has_no_bank_conflicts() {
    for layout in list_layouts(2) {
        for (is_operand_a, block) in (0..8).map(|index| (index < 4, index % 4)) {
            let banks = (0..8).fold(0, |banks, outer_index| {
                banks | 1 << (harness_ldmatrix_line(&layout, is_operand_a, block * 8 + outer_index) / 16 % 8)
            });
            assert_eq!(banks, 0xFF, "{layout:?}");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn each_element_has_a_unique_offset() {
    for layout in list_layouts(2).chain(list_layouts(4)).filter(|layout| layout.swizzle > 0) {
        let mut offsets =
            Vec::from_iter(list_coordinates(&layout).map(|(row, k)| harness_stage_offset(&layout, row, k)));
        offsets.sort();
        assert!(
            offsets.into_iter().eq((0..layout.rows * layout.block_k_bytes).step_by(layout.element_bytes as usize)),
            "{layout:?}"
        );
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn lane_and_fragment_offsets_compose() {
    for layout in list_layouts(2).chain(list_layouts(4)) {
        let offset = |row, k| harness_stage_offset(&layout, row, k);
        for (row, k) in list_coordinates(&layout) {
            let joined = harness_stage_join(&layout, offset(row % 8, k % 8), offset(row / 8 * 8, k / 8 * 8));
            assert_eq!(joined, offset(row, k), "{layout:?}");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn tf32_loads_have_no_bank_conflicts() {
    for layout in list_layouts(4) {
        for register in 0..4 {
            let bank = |lane| harness_fragment_element(&layout, true, lane, register) / 4 % 32;
            assert_eq!((0..32).fold(0, |banks, lane| banks | 1 << bank(lane)), u32::MAX, "{layout:?}");
        }
    }
}
