// Builds a gbi_segment_table, for split-K of groups along K, from group offsets that are only in device memory.
#include "kernels/auxiliary.h"
#include "ptx/pdl.cuh"
#include "scheduler/grouped.cuh"

namespace gbi {
namespace {

// One block. Each warp scans all groups, one for each lane, and writes its share of their segments.
__global__ void __launch_bounds__(kAuxiliaryThreads)
    segment_table_kernel(const __grid_constant__ gbi_segment_table table) {
  constexpr int kWarpCount = kAuxiliaryThreads / kWarpSize;
  const int lane = get_lane_id(), warp = get_warp_id();
  const gbi_groups& groups = table.groups;
  wait_grid_dependency();
  launch_dependents();

  uint32_t previous_end = 0, entry_count = 1;
  for (uint32_t base = 0; base < groups.count; base += kWarpSize) {
    // Offsets are clamped as in GroupedScheduler. Lanes past the last group repeat its end, and so are empty.
    const uint32_t group = base + lane;
    const int offset = groups.ends[min(group, groups.count - 1)];
    const uint32_t end = scan_warp(min(max(offset, int(previous_end)), int(groups.limit)), lane,
                                   [](uint32_t left, uint32_t right) { return max(left, right); });
    const uint32_t neighbor_end = __shfl_up_sync(kFullWarpMask, end, 1), begin = lane ? neighbor_end : previous_end;
    const auto count_segments_before = [&](uint32_t k) {
      return ceil_div(min(max(k, begin), end) - begin, table.segment);
    };
    const uint32_t first_segment = count_segments_before(table.k_begin);
    const uint32_t segment_count = count_segments_before(table.k_end) - first_segment;
    const uint32_t entry_end =
        entry_count + scan_warp(segment_count, lane, [](uint32_t left, uint32_t right) { return left + right; });
    const uint32_t first_entry = entry_end - segment_count, first_k = begin + first_segment * table.segment;

    if (warp == 0 && group < groups.count) table.partial_starts[group] = first_entry;
    if (warp == 0 && first_entry == 1 && segment_count > 0) table.segment_ends[0] = first_k - table.k_begin;
    for (uint32_t index = warp; index < segment_count; index += kWarpCount)
      table.segment_ends[first_entry + index] = min(first_k + (index + 1) * table.segment, end) - table.k_begin;
    previous_end = __shfl_sync(kFullWarpMask, end, kWarpSize - 1);
    entry_count = __shfl_sync(kFullWarpMask, entry_end, kWarpSize - 1);
  }
  if (threadIdx.x == 0) table.partial_starts[groups.count] = entry_count;
  // The scheduler clamps an end of 0 to the previous end.
  for (uint32_t entry = (entry_count > 1 ? entry_count : 0) + threadIdx.x; entry < table.entry_count;
       entry += kAuxiliaryThreads)
    table.segment_ends[entry] = 0;
}

}  // namespace

const void* get_segment_table_kernel() { return reinterpret_cast<const void*>(segment_table_kernel); }

}  // namespace gbi
