// An operand's shared-memory layout in a pipeline stage, and the lane-to-element maps of MMA fragments. This also
// compiles for the host, where a test checks the order along K.
#pragma once

#include "ptx/shared_memory.cuh"

namespace gbi {

// A stage keeps the operand's major order. Either padding or a swizzle avoids bank conflicts. The swizzle suits
// cp.async, which reads 1.5 times as many sectors when its destination is padded.
struct StageLayout {
  int row_count, block_k_bytes, element_bytes;
  bool k_major;
  int padding;
  int swizzle = 0;  // The size of the units that are permuted within 128 bytes, or 0.

  GBI_CONSTEXPR int get_outer_extent() const { return k_major ? row_count : block_k_bytes / element_bytes; }
  GBI_CONSTEXPR int get_inner_bytes() const { return k_major ? block_k_bytes : row_count * element_bytes; }
  GBI_CONSTEXPR int get_pitch() const { return get_inner_bytes() + padding; }
  GBI_CONSTEXPR int get_bytes() const { return get_outer_extent() * get_pitch(); }

  GBI_CONSTEXPR int get_byte_offset(int outer, int byte) const {
    const int unswizzled = outer * get_pitch() + byte,
              swizzle_bytes = get_inner_bytes() < 128 ? get_inner_bytes() : 128;
    return unswizzled ^ ((swizzle_bytes < 128 ? unswizzled >> 7 : outer) * swizzle & swizzle_bytes - 1);
  }

  GBI_CONSTEXPR int get_offset(int row, int k) const {
    return k_major ? get_byte_offset(row, k * element_bytes) : get_byte_offset(k, row * element_bytes);
  }

  // The offset of the sum of two coordinates that have no set bit in common, from their offsets.
  GBI_CONSTEXPR int add_offsets(int first, int second) const {
    return swizzle ? (first ^ (second & 0x70)) + (second & ~0x70) : first + second;
  }

  GBI_INLINE const char* add_offsets(const char* first, int second) const {
    return swizzle ? static_cast<const char*>(__cvta_shared_to_generic(add_offsets(get_shared_address(first), second)))
                   : first + second;
  }

  // The offset that `lane` passes to ldmatrix for the 8 by 8 matrix at (row, k).
  GBI_CONSTEXPR int get_ldmatrix_offset(int row, int k, int lane) const {
    return k_major ? get_offset(row + lane % 8, k) : get_offset(row, k + lane % 8);
  }

  // m16n8k16. Operand A's four matrices are ordered along M first, and operand B's along K first.
  GBI_CONSTEXPR int get_ldmatrix_a_offset(int lane) const {
    return get_ldmatrix_offset(lane / 8 % 2 * 8, lane / 16 * 8, lane);
  }
  GBI_CONSTEXPR int get_ldmatrix_b_offset(int lane) const {
    return get_ldmatrix_offset(lane / 16 * 8, lane / 8 % 2 * 8, lane);
  }

  // m16n8k8, for tf32 and f64, whose registers are loaded one at a time. With fp8 pairs as elements, also m16n8k16.
  GBI_CONSTEXPR int get_a_element_offset(int lane, int register_index) const {
    return get_offset(lane / 4 + register_index % 2 * 8, lane % 4 + register_index / 2 * 4);
  }
  GBI_CONSTEXPR int get_b_element_offset(int lane, int register_index) const {
    return get_offset(lane / 4, lane % 4 + register_index * 4);
  }

  // m16n8k16 from f32 values, for either operand: a lane's two adjacent elements among 8 K indices.
  GBI_CONSTEXPR int get_pair_offset(int row, int lane) const { return get_offset(row, lane % 4 * 2); }
};

// The padding, or swizzle unit, that makes these loads free of bank conflicts.
GBI_CONSTEXPR int get_mma_padding(int element_bytes, bool k_major) {
  return element_bytes >= (k_major ? 8 : 4) ? 32 : 16;
}
GBI_CONSTEXPR int get_split_padding(bool k_major) { return k_major ? 32 : 16; }

}  // namespace gbi
