// wgmma's shared-memory matrix descriptors for the 128-byte swizzle, its operand traits and its accumulator layout.
#pragma once

#include "common/dtype.cuh"
#include "mma/accumulators.cuh"

namespace gbi::sm90 {

// A swizzle atom spans 128 bytes of K. One wgmma covers a quarter of that.
constexpr int kSwizzleAtomBytes = 128, kMmaStepsPerAtom = 4;
// The M of one wgmma, which is also the rows in one swizzle atom of an MN-major operand.
constexpr int kWgmmaM = 64;

// A descriptor's low word: the start address and the leading dimension byte offset (between tiles of kWgmmaM rows),
// both in units of 16 bytes, so that adding units advances the address. The mask drops the block's cluster rank.
template <int kAtomsK>
GBI_INLINE uint32_t make_descriptor_low(uint32_t address) {
  return (address & 0x3FFFF) / 16 | kAtomsK * kWgmmaM * kSwizzleAtomBytes / 16 << 16;
}

// Adds the high word: the stride byte offset between groups of 8 rows, and the swizzle mode.
GBI_INLINE uint64_t make_descriptor(uint32_t low_word) {
  constexpr uint64_t kGroupStride = 8 * kSwizzleAtomBytes / 16, kSwizzle128 = 1;
  return low_word | kGroupStride << 32 | kSwizzle128 << 62;
}

// The offset, in units of 16 bytes, from an operand's stage to the wgmma of `wgmma_tile` and K step `step`. A stage is
// [atom][row][k] for a K-major operand, and [wgmma_tile][k][row] otherwise.
template <int kAtomsK, bool kKMajor>
GBI_INLINE uint32_t get_descriptor_offset(uint32_t stage_rows, uint32_t wgmma_tile, int step) {
  constexpr uint32_t kUnitsPerRow = kSwizzleAtomBytes / 16;
  if constexpr (kKMajor) {
    return (step / kMmaStepsPerAtom * stage_rows + wgmma_tile * kWgmmaM) * kUnitsPerRow +
           step % kMmaStepsPerAtom * kUnitsPerRow / kMmaStepsPerAtom;
  } else {
    return (wgmma_tile * kAtomsK * kMmaStepsPerAtom + step) * 16 * kUnitsPerRow;
  }
}

// The compile-time operand properties of a wgmma.
template <gbi_type kMmaAType_, gbi_type kMmaBType_ = kMmaAType_, bool kMmaAKMajor_ = true, bool kMmaBKMajor_ = true>
struct WgmmaTraits {
  static constexpr gbi_type kMmaAType = kMmaAType_, kMmaBType = kMmaBType_;
  static constexpr bool kMmaAKMajor = kMmaAKMajor_, kMmaBKMajor = kMmaBKMajor_;
  static_assert(get_element_bytes(kMmaAType) == 2 || (kMmaAKMajor && kMmaBKMajor),
                "wgmma supports MN-major operands only for 16-bit types");
};

template <int kBlockN>
struct WgmmaAccumulators : WarpAccumulators<float, 1, 16, kBlockN, kMaxSubtileN> {
  GBI_INLINE static Coord get_coord(const gbi_gemm_params&, int lane, int value) { return get_mma_coord(lane, value); }
};

}  // namespace gbi::sm90
