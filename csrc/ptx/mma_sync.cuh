// `mma.sync`: d += a * b on one warp's fragments.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

template <gbi_type kType>
GBI_INLINE void mma_sync(float* d, const uint32_t* a, const uint32_t* b) {
  static_assert(kType == GBI_BF16 || kType == GBI_F16 || kType == GBI_F32, "mma_sync has no instruction for kType");
#define GBI_MMA(shape)                                                                             \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == GBI_BF16) GBI_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (kType == GBI_F16) GBI_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (kType == GBI_F32) GBI_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef GBI_MMA
}

// On sm_90 this equals eight fmas in ascending K.
template <gbi_type kType>
GBI_INLINE void mma_sync(double* d, const double* a, const double* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

// Unpacks the low int4 of each byte to s8.
GBI_INLINE uint32_t unpack_int4_low(uint32_t bytes, bool is_signed) {
  return (bytes & 0x0F0F0F0F) + (bytes & (is_signed ? 0x08080808 : 0)) * 0x1E;
}

// kVariant is 2 if operand A is unsigned, plus 1 if operand B is, plus 4 for int4; or 8 for AND, or 9 for XOR.
template <int kVariant>
GBI_INLINE void mma_sync_integer(int (&d)[4], const uint32_t* a, const uint32_t* b) {
  static_assert(kVariant >= 0 && kVariant <= 9, "mma_sync_integer has no instruction for kVariant");
#define GBI_MMA(variant, shape, types)                                   \
  if constexpr (kVariant == variant)                                     \
  asm("mma.sync.aligned.m16n8k" #shape ".row.col.s32." types             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  GBI_MMA(0, 32, "s8.s8.s32");
  GBI_MMA(1, 32, "s8.u8.s32");
  GBI_MMA(2, 32, "u8.s8.s32");
  GBI_MMA(3, 32, "u8.u8.s32");
#if __CUDA_ARCH__ < 900
  GBI_MMA(4, 64, "s4.s4.s32");
  GBI_MMA(5, 64, "s4.u4.s32");
  GBI_MMA(6, 64, "u4.s4.s32");
  GBI_MMA(7, 64, "u4.u4.s32");
  GBI_MMA(9, 256, "b1.b1.s32.xor.popc");
#else
  // sm_90's own emulation of int4 and XOR is much slower than this. The sum is exact, so even elements may come first.
  if constexpr (kVariant / 4 == 1) {
#pragma unroll
    for (int shift = 0; shift < 8; shift += 4) {
      const auto unpack_a = [&](int i) { return unpack_int4_low(a[i] >> shift, !(kVariant & 2)); };
      const auto unpack_b = [&](int i) { return unpack_int4_low(b[i] >> shift, !(kVariant & 1)); };
      const uint32_t unpacked_a[] = {unpack_a(0), unpack_a(1), unpack_a(2), unpack_a(3)},
                     unpacked_b[] = {unpack_b(0), unpack_b(1)};
      mma_sync_integer<0>(d, unpacked_a, unpacked_b);
    }
  }
  if constexpr (kVariant == 9) {
    const uint32_t not_a[] = {~a[0], ~a[1], ~a[2], ~a[3]}, not_b[] = {~b[0], ~b[1]};
    mma_sync_integer<8>(d, a, not_b);
    mma_sync_integer<8>(d, not_a, b);
  }
#endif
  GBI_MMA(8, 256, "b1.b1.s32.and.popc");
#undef GBI_MMA
}

GBI_INLINE void mma_sync_bf16_k8(float2 (&d)[2], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0].x), "+f"(d[0].y), "+f"(d[1].x), "+f"(d[1].y)
      : "r"(a0), "r"(a1), "r"(b));
}

}  // namespace gbi
