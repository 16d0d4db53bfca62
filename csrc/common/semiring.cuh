// Semiring operators. The CPU reference (gemm-bi/src/reference/semiring.rs) repeats them.
#pragma once

#include "common/dtype.cuh"
#include "ptx/arithmetic.cuh"

namespace gbi {

template <class T>
struct Semiring {
  gbi_semiring kind;

  GBI_CONSTEXPR bool is_min_reduction() const { return kind == GBI_MIN_PLUS || kind == GBI_MIN_MAX; }
  GBI_CONSTEXPR bool adds_weights() const { return kind <= GBI_MAX_PLUS; }

  // The identity of `reduce`: the weight of no path.
  GBI_INLINE T get_identity() const {
    if (kind == GBI_PLUS_MAX) return 0;
    if constexpr (std::is_integral_v<T>) return is_min_reduction() ? INT32_MAX : INT32_MIN;
    return is_min_reduction() ? INFINITY : -INFINITY;
  }

  GBI_INLINE T combine(T a, T b) const {
    return adds_weights() ? add(a, b) : kind == GBI_MAX_MIN ? min_number(a, b) : max_number(a, b);
  }
  GBI_INLINE T reduce(T a, T b) const {
    return kind == GBI_PLUS_MAX ? add(a, b) : is_min_reduction() ? min_number(a, b) : max_number(a, b);
  }

 private:
  // INT32_MAX and INT32_MIN represent the infinities.
  GBI_INLINE T add(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      const int sum = add_saturating(a, b);
      const bool has_max = a == INT32_MAX || b == INT32_MAX, has_min = a == INT32_MIN || b == INT32_MIN;
      return has_max && has_min ? get_identity() : has_max ? INT32_MAX : has_min ? INT32_MIN : sum;
    }
    return a + b;
  }
};

// The word that pads K without changing any result. All ones is a NaN in every float type.
template <gbi_arithmetic kArithmetic>
GBI_INLINE uint32_t get_k_padding(gbi_semiring kind) {
  if (!is_semiring(kArithmetic) || kind == GBI_PLUS_MAX) return 0;
  return kArithmetic == GBI_SEMIRING_I32 ? Semiring<int>{kind}.get_identity() : UINT32_MAX;
}

}  // namespace gbi
