// The register layout of a warp's accumulators, and their division into epilogue subtiles.
#pragma once

#include "common/tile_bounds.cuh"
#include "common/utility.cuh"

namespace gbi {

// The maximum shape of a subtile, the unit in which a warp passes its accumulators through shared memory.
constexpr int kMaxSubtileM = 16, kMaxSubtileN = 32;
// The padding avoids bank conflicts in both orientations.
constexpr int kSubtilePitch = 40, kTransposedSubtilePitch = 20;
constexpr int kSubtileElements = kMaxSubtileM * kSubtilePitch;
static_assert(kMaxSubtileN * kTransposedSubtilePitch == kSubtileElements,
              "both orientations of a subtile must occupy kSubtileElements");
constexpr int kVectorsPerLane = kMaxSubtileM * kMaxSubtileN / 4 / kWarpSize;

// kMmaTilesM tiles of kMmaTileM by kWarpN, each divided into subtiles of kSubtileN columns.
template <class Acc_, int kMmaTilesM_, int kMmaTileM_, int kWarpN, int kSubtileN_>
struct WarpAccumulators {
  using Acc = Acc_;
  static constexpr int kMmaTilesM = kMmaTilesM_, kMmaTileM = kMmaTileM_, kSubtileN = kSubtileN_;
  static constexpr int kMmaTileValues = kMmaTileM * kWarpN / kWarpSize,
                       kSubtileValues = kMmaTileM * kSubtileN / kWarpSize;
  static constexpr int kSubtilesN = ceil_div(kWarpN, kSubtileN);
  static_assert(kMmaTileM <= kMaxSubtileM && kSubtileN <= kMaxSubtileN,
                "a subtile must fit kMaxSubtileM by kMaxSubtileN");
  // Running accumulator bytes that the warp keeps between segments.
  static constexpr int kRunningAccumulatorBytes = kMmaTilesM * kSubtilesN * kMaxSubtileM * kMaxSubtileN * sizeof(Acc);

  Acc values[kMmaTilesM][kMmaTileValues];

  template <class Body>
  GBI_INLINE void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kMmaTilesM * kMmaTileValues; ++i) body(values[i / kMmaTileValues][i % kMmaTileValues]);
  }
};

// The coordinates of a lane's accumulator `value` in the D fragment of mma.sync and wgmma.
GBI_INLINE Coord get_mma_coord(int lane, int value) {
  return {lane / 4 + value / 2 % 2 * 8, lane % 4 * 2 + value % 2 + value / 4 * 8};
}

}  // namespace gbi
