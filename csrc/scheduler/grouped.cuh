// The persistent tile scheduler of grouped GEMMs. Each warp derives its tiles from the groups' ends, which the previous
// kernel may have written. All lanes of the warp must take part in every call.
#pragma once

#include "common/utility.cuh"
#include "ptx/thread.cuh"
#include "scheduler/persistent.cuh"

namespace gbi {

// An inclusive scan over the lanes, for a `combine` whose identity is 0.
template <class Combine>
GBI_INLINE uint32_t scan_warp(uint32_t value, int lane, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kFullWarpMask, value, distance);
    value = combine(value, lane >= distance ? earlier : 0);
  }
  return value;
}

// The rows that GroupedScheduler covers, if the groups partition rows.
GBI_INLINE uint32_t count_grouped_rows(const gbi_groups& groups) {
  int max_end = 0;
  for (uint32_t group = get_lane_id(); group < groups.count; group += kWarpSize)
    max_end = max(max_end, groups.ends[group]);
  return min(uint32_t(__reduce_max_sync(kFullWarpMask, max_end)), groups.limit);
}

// A ragged mma_b is divided into equal tiles, whose N extent is a multiple of kBlockNStep.
template <bool kIsList, int kBlockN, int kBlockNStep>
class GroupedScheduler {
 public:
  static constexpr gbi_scheduler_kind kSchedulerKind = kIsList ? GBI_SCHEDULER_LIST : GBI_SCHEDULER_RAGGED;
  static constexpr bool kIsGrouped = true;

  GBI_INLINE explicit GroupedScheduler(const gbi_gemm_params& params)
      : params_(params), item_(Cluster{params.scheduler}.get_index()) {
    seek_group();
  }

  GBI_INLINE bool is_done() const { return group_ >= int(params_.groups.count); }

  GBI_INLINE void advance() {
    item_ += Cluster{params_.scheduler}.get_count();
    seek_group();
  }

  GBI_INLINE const gbi_list_entry& get_list_entry() const { return params_.groups.list[group_]; }
  GBI_INLINE const gbi_gemm_params& get_problem() const { return kIsList ? get_list_entry().gemm : params_; }

  GBI_INLINE KRange get_k_range() const {
    if (is_ragged_k()) return {begin_, end_};
    return {0, kIsList ? __shfl_sync(kFullWarpMask, get_list_entry().gemm.k, 0) : params_.k};
  }

  GBI_INLINE TileBounds get_tile() const {
    const gbi_gemm_params& problem = get_problem();
    const bool is_ragged_n = !kIsList && !is_ragged_k();
    const uint32_t clusters_along_n = is_ragged_n ? count_tiles_n(end_ - begin_) : problem.scheduler.clusters_along_n;
    const uint32_t items_per_raster_group = problem.scheduler.raster_group_size.value * clusters_along_n,
                   raster_group = item_ / items_per_raster_group;
    const uint32_t block_n = is_ragged_n && kBlockNStep < kBlockN
                                 ? ceil_div(end_ - begin_, clusters_along_n * kBlockNStep) * kBlockNStep
                                 : kBlockN;
    return ClusterCoord(problem.scheduler, raster_group, item_ - raster_group * items_per_raster_group,
                        clusters_along_n)
        .get_tile(problem, is_ragged_n ? begin_ : 0, is_ragged_n ? end_ : problem.mma_b.row_count, block_n,
                  kIsList ? 0 : group_, 0);
  }

 private:
  GBI_INLINE bool is_ragged_k() const { return !kIsList && params_.groups.along_k; }

  GBI_INLINE static uint32_t count_tiles_n(uint32_t extent) { return ceil_div<uint32_t>(extent, kBlockN); }

  // A list's ends count work items.
  GBI_INLINE uint32_t count_items(uint32_t extent) const {
    const uint32_t items_per_tile_n = params_.scheduler.items_per_partial.value;
    return kIsList ? extent : is_ragged_k() ? items_per_tile_n : items_per_tile_n * count_tiles_n(extent);
  }

  // Advances, 32 groups at a time, until `item_` lies in the current group. Each end is clamped between the previous
  // end and `limit`, so that groups neither overlap nor exceed the operands.
  GBI_INLINE void seek_group() {
    const gbi_groups& groups = params_.groups;
    uint32_t group_items = group_ < 0 ? 0 : count_items(end_ - begin_);
    // Usually the item is in the next group, which needs no scan.
    if (!kIsList && item_ >= group_items && group_ + 1 < int(groups.count)) {
      const uint32_t end =
          min(max(__shfl_sync(kFullWarpMask, groups.ends[group_ + 1], 0), int(end_)), int(groups.limit));
      item_ -= group_items, ++group_, begin_ = end_, end_ = end;
      group_items = count_items(end_ - begin_);
    }
    while (item_ >= group_items && !is_done()) {
      item_ -= group_items;
      const int lane = reload_lane_id(), raw_end = groups.ends[min(group_ + 1 + lane, int(groups.count) - 1)];
      const uint32_t end = scan_warp(min(max(raw_end, int(end_)), int(groups.limit)), lane,
                                     [](uint32_t left, uint32_t right) { return max(left, right); });
      const uint32_t previous = __shfl_up_sync(kFullWarpMask, end, 1), begin = lane ? previous : end_;
      const uint32_t lane_items = count_items(end - begin);
      const uint32_t cumulative_items =
          scan_warp(lane_items, lane, [](uint32_t left, uint32_t right) { return left + right; });
      const int found_lane = min(__popc(__ballot_sync(kFullWarpMask, cumulative_items <= item_)), kWarpSize - 1);
      group_ += 1 + found_lane;
      begin_ = __shfl_sync(kFullWarpMask, begin, found_lane);
      end_ = __shfl_sync(kFullWarpMask, end, found_lane);
      item_ -= __shfl_sync(kFullWarpMask, cumulative_items - lane_items, found_lane);
      group_items = count_items(end_ - begin_);
    }
  }

  const gbi_gemm_params& params_;
  uint32_t item_;  // Relative to the group's first item.
  int group_ = -1;
  uint32_t begin_ = 0, end_ = 0;
};

template <gbi_scheduler_kind kSchedulerKind, int kBlockN, int kBlockNStep = kBlockN>
using SchedulerFor = std::conditional_t<kSchedulerKind == GBI_SCHEDULER_BATCHED, PersistentScheduler<kBlockN>,
                                        GroupedScheduler<kSchedulerKind == GBI_SCHEDULER_LIST, kBlockN, kBlockNStep>>;

}  // namespace gbi
