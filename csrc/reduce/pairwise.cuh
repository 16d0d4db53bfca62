// Pairwise sums and maxima, within a thread and over a warp.
#pragma once

#include "common/utility.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/thread.cuh"

namespace gbi {

// Adds adjacent pairs, then pairs of those, and so on.
template <int kCount, int kFirst = 0, class Term>
GBI_INLINE auto sum_pairwise(Term term) {
  if constexpr (kCount == 1) {
    return term(kFirst);
  } else {
    const auto lower_half = sum_pairwise<kCount / 2, kFirst>(term);
    return lower_half + sum_pairwise<kCount / 2, kFirst + kCount / 2>(term);
  }
}

// Combines the values of each aligned group of `lane_count` lanes pairwise, and gives all of them the result.
template <class Acc, class Combine>
GBI_INLINE Acc reduce_lanes(Acc value, int lane_count, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lane_count) value = combine(value, __shfl_xor_sync(kFullWarpMask, value, distance));
  }
  return value;
}

struct Add {
  template <class Acc>
  GBI_INLINE Acc operator()(Acc a, Acc b) const {
    return a + b;
  }
};

struct MaxOrNan {
  template <class Acc>
  GBI_INLINE Acc operator()(Acc a, Acc b) const {
    return max_or_nan(a, b);
  }
};

// A warp's pairwise sum of term(0) to term(count - 1). Like a binary counter, lane i keeps the finished subtree of
// 2^i iterations until its sibling arrives. More terms for each lane take more registers and fewer iterations.
template <class Acc, int kTermsPerLane, class Term>
GBI_INLINE Acc sum_over_warp(uint32_t count, Term term) {
  const uint32_t iteration_count = ceil_div<uint32_t>(count, kTermsPerLane * kWarpSize);
  Acc subtree = 0, total = 0;
  for (uint32_t iteration = 0; iteration < iteration_count; ++iteration) {
    const uint32_t first = (iteration * kWarpSize + get_lane_id()) * kTermsPerLane;
    Acc sum = sum_pairwise<kTermsPerLane>([&](int i) { return first + i < count ? term(first + i) : Acc(0); });
    sum = reduce_lanes(sum, kWarpSize, Add{});
    int level = 0;
    for (; iteration >> level & 1; ++level) sum += __shfl_sync(kFullWarpMask, subtree, level);
    if (get_lane_id() == level) subtree = sum;
  }
  for (int level = 0; iteration_count >> level; ++level) {
    if (iteration_count >> level & 1) total += __shfl_sync(kFullWarpMask, subtree, level);
  }
  return total;
}

}  // namespace gbi
