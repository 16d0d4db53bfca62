// Scalar instructions whose rounding, saturation or NaN rules C++ does not expose.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// Rounds to nearest even. Any NaN becomes 0x7FFF.
template <gbi_type kType>
GBI_INLINE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kType == GBI_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// PTX min and max ignore a NaN operand and order -0 below +0. fmin and fmax do not guarantee the latter.
#define GBI_DEFINE_MIN_MAX(name, op)                             \
  GBI_INLINE int name(int a, int b) { return op(a, b); }         \
  GBI_INLINE float name(float a, float b) {                      \
    float result;                                                \
    asm(#op ".f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                               \
  }                                                              \
  GBI_INLINE double name(double a, double b) {                   \
    double result;                                               \
    asm(#op ".f64 %0, %1, %2;" : "=d"(result) : "d"(a), "d"(b)); \
    return result;                                               \
  }
GBI_DEFINE_MIN_MAX(min_number, min)
GBI_DEFINE_MIN_MAX(max_number, max)
#undef GBI_DEFINE_MIN_MAX

GBI_INLINE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

GBI_INLINE double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

GBI_INLINE int add_saturating(int a, int b) {
  int sum;
  asm("add.sat.s32 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  return sum;
}

}  // namespace gbi
