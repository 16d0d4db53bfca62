// Conversions between f32 and the types of 16 bits or fewer.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/dtype.cuh"
#include "common/vector.cuh"
#include "ptx/arithmetic.cuh"

namespace gbi {

GBI_INLINE float upcast_16_bit(uint16_t bits, gbi_type type) {
  return type == GBI_BF16 ? __uint_as_float(uint32_t(bits) << 16) : __half2float(__ushort_as_half(bits));
}

// Converts two fp8 values to two f16 values, exactly.
GBI_INLINE uint32_t upcast_fp8_pair(uint32_t pair, gbi_type type) {
  const uint32_t high_bytes = __byte_perm(pair, 0, 0x1404);
  if (type == GBI_E5M2) return high_bytes;
  uint32_t upcast;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(upcast) : "h"(uint16_t(pair)));
#else
  // Reinterpreted as f16, a value is 256 times too small. Only a NaN's magnitude carries into the exponent's top bit.
  const uint32_t magnitudes = high_bytes >> 1 & 0x3F803F80, nans = (magnitudes + 0x00800080) & 0x40004000;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(upcast) : "r"(magnitudes | nans | high_bytes & 0x80008000), "r"(0x5C005C00));
#endif
  return upcast;
}

// Unpacks a word's even or odd int4 elements to the high halves of bytes. That needs no sign extension, and the zero
// bits reduce tensor core power. An integer sum is exact in any K order, so in each 32 elements the even ones come
// first.
GBI_INLINE uint32_t unpack_int4_high(uint32_t packed_int4, bool is_odd) {
  return packed_int4 << (is_odd ? 0 : 4) & 0xF0F0F0F0;
}

// Converts the element of 8 bits or fewer in the low bits of `bits`.
GBI_INLINE float upcast_byte(uint32_t bits, gbi_type type) {
  if (type <= GBI_E5M2) return upcast_16_bit(upcast_fp8_pair(bits, type), GBI_F16);
  const int unused_bits = 32 - get_element_bits(type);
  return is_signed(type) ? int(bits << unused_bits) >> unused_bits : int(bits << unused_bits >> unused_bits);
}

// Rounds to nearest even and saturates. A NaN becomes integer 0, or fp8 0x7F. Each result occupies one byte.
GBI_INLINE uint32_t round_to_bytes(const Vector4<float>& vector, gbi_type type) {
  if (type <= GBI_E5M2) {
    const float4 values{vector.data[0], vector.data[1], vector.data[2], vector.data[3]};
    return type == GBI_E4M3 ? __nv_fp8x4_e4m3(values).__x : __nv_fp8x4_e5m2(values).__x;
  }
  const int mask = type == GBI_BOOL ? 1 : (1 << get_element_bits(type)) - 1, max_value = mask >> is_signed(type);
  uint32_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    bytes |= (min(max(__float2int_rn(vector.data[i]), max_value - mask), max_value) & mask) << 8 * i;
  return bytes;
}

}  // namespace gbi
