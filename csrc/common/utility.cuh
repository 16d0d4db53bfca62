// Integer division and byte realignment.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

template <class T>
GBI_CONSTEXPR T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// The 16 bytes at `byte_offset` in the concatenation of two aligned vectors.
GBI_INLINE uint4 extract_unaligned_vector(uint4 low, uint4 high, int byte_offset) {
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = byte_offset & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = byte_offset & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], byte_offset % 4 * 8);
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace gbi
