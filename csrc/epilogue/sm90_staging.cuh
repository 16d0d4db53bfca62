// Writes a subtile of wgmma accumulators to a warp's staging buffer in shared memory. A subtile is up to 16 words per
// lane: 16 rows by 64 columns of a 16-bit type, or by 32 columns of another type. Each outer index of D is staged as
// 128 bytes or, if D is M-major, as 16 elements.
#pragma once

#include "common/convert.cuh"
#include "common/static_dispatch.cuh"
#include "mma/accumulators.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/shared_memory.cuh"

namespace gbi::sm90 {

constexpr int kStoreSubtileWords = 16, kStoreSubtileBytes = kStoreSubtileWords * 4 * kWarpSize;

// The 128-byte swizzle, which avoids bank conflicts. It distributes over XOR.
GBI_INLINE uint32_t apply_swizzle(uint32_t byte) { return byte ^ (byte >> 7 & 7) << 4; }

template <int kElementBytes, bool kIsMMajor>
GBI_INLINE uint32_t get_staged_offset(int row, int col) {
  return apply_swizzle(kIsMMajor ? (col * 16 + row) * kElementBytes : row * 128 + col * kElementBytes);
}

// Rounds the accumulators from kFirst on to 16-bit pairs. `words` has type float so that it can share their registers.
template <int kFirst, int kAccumulatorCount, int kWords>
GBI_INLINE void round_pairs(gbi_type type, const float (&accumulators)[kAccumulatorCount], float (&words)[kWords]) {
  static_switch<GBI_F16 + 1, GBI_BF16>(type, [&](auto constant) {
#pragma unroll
    for (int i = 0, index = kFirst; i < kWords; ++i, index += 2)
      words[i] =
          index < kAccumulatorCount
              ? __uint_as_float(round_pair<gbi_type(constant.value)>(accumulators[index], accumulators[index + 1]))
              : 0;
  });
}

// Stages kWords words of 16-bit pairs.
template <int kWords>
GBI_INLINE void stage_pairs(bool is_m_major, const float* words, char* staging, int lane) {
  static_switch<2>(is_m_major, [&](auto m_major) {
    constexpr auto get_offset = get_staged_offset<2, m_major.value>;
    // Each lane supplies the address of one row of one of four 8 by 8 matrices.
    const uint32_t lane_offset =
        m_major.value ? get_offset(lane & 8, lane % 8 + lane / 16 * 8) : get_offset(lane % 16, lane / 16 * 8);
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      stmatrix<m_major.value>(get_shared_address(staging) + (lane_offset ^ get_offset(0, i * 4)), words[i],
                              words[i + 1], words[i + 2], words[i + 3]);
    }
  });
}

// Stages a lane's values individually, or in pairs where those are adjacent.
template <int kCount, class T>
GBI_INLINE void stage_values(bool is_m_major, const T* values, char* staging, int lane) {
  static_switch<2>(is_m_major, [&](auto m_major) {
    constexpr auto get_offset = get_staged_offset<sizeof(T), m_major.value>;
    const Coord lane_coord = get_mma_coord(lane, 0);
    const auto get_address = [&](int i) {
      return staging + (get_offset(lane_coord.row, lane_coord.col) ^
                        get_offset(get_mma_coord(0, i).row, get_mma_coord(0, i).col));
    };
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (m_major.value) {
        *reinterpret_cast<T*>(get_address(i)) = values[i];
        *reinterpret_cast<T*>(get_address(i + 1)) = values[i + 1];
      } else {
        *reinterpret_cast<Vector<T, 2>*>(get_address(i)) = {values[i], values[i + 1]};
      }
    }
  });
}

template <int kCount>
GBI_INLINE void stage_bytes(bool is_m_major, const float* values, gbi_type type, char* staging, int lane) {
  uint8_t bytes[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const uint32_t rounded = round_to_bytes({values[i], values[i + 1], values[i + 2], values[i + 3]}, type);
    memcpy(bytes + i, &rounded, sizeof(rounded));
  }
  stage_values<kCount>(is_m_major, bytes, staging, lane);
}

}  // namespace gbi::sm90
