// Combines the slice products of each segment exactly, rounds the sum to f32 once, folds the segments in ascending K,
// and applies the epilogue. On sm_90 it uses PDL.
#include "common/utility.cuh"
#include "epilogue/fixed_point.cuh"
#include "epilogue/vector_fragment.cuh"
#include "kernels/fixed_point.h"
#include "ptx/pdl.cuh"
#include "scheduler/grouped.cuh"

namespace gbi {
namespace {

// The first index below `count` at which `is_before` is false, or `count`. It must be false from there on.
template <class Predicate>
GBI_INLINE uint32_t find_partition_point(uint32_t count, Predicate is_before) {
  uint32_t low = 0, high = count;
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The sums of the outputs of `slice` in one entry, whose index is `slice.batch`.
template <gbi_product_layout kLayout>
GBI_INLINE Vector4<float> combine_products(const gbi_combine& params, const ThreadSlice& slice) {
  constexpr bool kIsDiagonal = kLayout == GBI_DIAGONALS;
  // The rows and columns of `products` that belong to one output.
  constexpr int kRows = kLayout == GBI_SLICE_PAIRS_2 ? 2 : 3, kCols = kIsDiagonal ? 1 : kRows;
  Vector4<int> products[kCols][kRows];
  Vector4<double> inner_scales[1];
#pragma unroll
  for (int v = 0; v < kCols; ++v) {
    const ThreadSlice part{
        slice.batch, slice.outer * kRows, slice.inner * kCols + 4 * v, 1, kRows, slice.inner_extent * kCols - 4 * v};
    load_raw(params.products, 0, part, products[v]);
  }
  load_raw(params.inner_scales, 0, slice, inner_scales);
  const double outer_scale = static_cast<const double*>(
      params.outer_scales.data)[get_element_offset(params.outer_scales, slice.batch, slice.outer, 0)];

  Vector4<float> sums;
#pragma unroll
  for (int output = 0; output < 4; ++output) {
    int diagonals[3] = {};
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i) {
      const int row = i / kCols, col = output * kCols + i % kCols;
      const int weight = row + i % kCols - (kLayout == GBI_SLICE_PAIRS_3 ? 2 : 0);
      if (weight >= 0) diagonals[weight] += products[col / 4][row].data[col % 4];
    }
    sums.data[output] =
        round_slice_sums(diagonals[0], diagonals[1], diagonals[2], outer_scale * inner_scales[0].data[output]);
  }
  return sums;
}

template <gbi_product_layout kLayout>
__global__ void __launch_bounds__(kAuxiliaryThreads, kLayout == GBI_SLICE_PAIRS_3 ? 3 : 4)
    combine_kernel(const __grid_constant__ gbi_combine params) {
  // A vector cannot span the rows of two groups.
  const uint32_t vector_length = params.has_inner_rows ? 1 : 4;
  const uint32_t vectors_per_row = params.has_inner_rows ? params.inner_extent : ceil_div(params.inner_extent, 4u);
  const uint32_t segment_begin = params.segment_begin, segment_end = params.segment_end;
  wait_grid_dependency();
  launch_dependents();

  // Of groups along K, this launch takes those with a segment in its range, and each empty one exactly once.
  uint32_t batch_begin = 0, batch_end = params.batch_count;
  const auto get_first_segment = [&](uint32_t group) { return params.segment_starts[group] - 1; };
  if (params.segment_starts) {
    batch_begin = find_partition_point(segment_begin > 0 ? params.batch_count : 0,
                                       [&](uint32_t group) { return get_first_segment(group + 1) <= segment_begin; });
    batch_end = find_partition_point(params.batch_count, [&](uint32_t group) {
      return get_first_segment(group) < segment_end || get_first_segment(group + 1) <= segment_end;
    });
  }

  const uint64_t vector_count = uint64_t(vectors_per_row) * params.outer_extent * (batch_end - batch_begin);
  for (uint64_t vector = blockIdx.x * uint64_t(kAuxiliaryThreads) + threadIdx.x; vector < vector_count;
       vector += uint64_t(gridDim.x) * kAuxiliaryThreads) {
    const uint64_t flat_outer = vector / vectors_per_row;
    const uint32_t local_batch = params.batch_count > 1 ? flat_outer / params.outer_extent : 0,
                   outer = uint32_t(flat_outer) - local_batch * params.outer_extent,
                   inner = (uint32_t(vector) - uint32_t(flat_outer) * vectors_per_row) * vector_length;
    uint32_t batch = batch_begin + local_batch;
    if (params.row_ends) {
      const int scaled_row = (params.has_inner_rows ? inner : outer) * params.row_end_factor;
      batch = find_partition_point(params.group_count,
                                   [&](uint32_t group) { return params.row_ends[group] <= scaled_row; });
      if (batch == params.group_count) continue;
    }
    const uint32_t first_segment = params.segment_starts ? get_first_segment(batch) : 0,
                   last_segment_end = params.segment_starts ? get_first_segment(batch + 1) : params.segment_count,
                   first_entry = params.segment_starts ? 0 : batch * (segment_end - segment_begin);

    const ThreadSlice slice{batch, outer, inner, 1, 1, int(min(params.inner_extent - inner, vector_length))};
    VectorFragment<GBI_FMA_32, float, 1> fragment{slice};
    const auto fold = [&](Segment segment, Vector4<float> sums) {
      const Vector4<float> running = fragment.vectors[0];
      fragment.vectors[0] = sums;
      fragment.fold(params.epilogue, segment, [&](int) { return running; });
    };
    if (first_segment < segment_begin) {
      load_raw(params.previous_accumulator, 0, slice, fragment.vectors);
    } else {
      // An empty first segment starts the running accumulator.
      fold({.is_first = true}, {});
    }
#pragma unroll 1
    for (uint32_t segment = max(first_segment, segment_begin); segment < min(last_segment_end, segment_end);
         ++segment) {
      ThreadSlice entry_slice = slice;
      entry_slice.batch = first_entry + segment - segment_begin;
      fold({.k_extent = 1}, combine_products<kLayout>(params, entry_slice));
    }
    if (last_segment_end > segment_end) {
      store_raw(params.next_accumulator, 0, slice, fragment.vectors);
    } else {
      fragment.finish(params.epilogue, 0);
    }
  }
}

// One block, whose first warp scans the groups.
__global__ void __launch_bounds__(kAuxiliaryThreads) row_ends_kernel(const __grid_constant__ gbi_row_ends params) {
  const gbi_groups& groups = params.groups;
  const int lane = get_lane_id(), first_row = params.first_row;
  wait_grid_dependency();
  launch_dependents();
  if (threadIdx.x >= kWarpSize) return;

  int previous_end = first_row;
  for (uint32_t base = 0; base < groups.count; base += kWarpSize) {
    const int offset = groups.ends[min(base + lane, groups.count - 1)];
    const uint32_t end = scan_warp(min(max(offset, previous_end), first_row + int(params.row_count)), lane,
                                   [](uint32_t left, uint32_t right) { return max(left, right); });
    if (base + lane < groups.count) params.row_ends[base + lane] = (end - first_row) * params.factor;
    previous_end = __shfl_sync(kFullWarpMask, end, kWarpSize - 1);
  }
}

}  // namespace

const void* get_combine_kernel(gbi_product_layout product_layout) {
  return reinterpret_cast<const void*>(product_layout == GBI_SLICE_PAIRS_2   ? combine_kernel<GBI_SLICE_PAIRS_2>
                                       : product_layout == GBI_SLICE_PAIRS_3 ? combine_kernel<GBI_SLICE_PAIRS_3>
                                                                             : combine_kernel<GBI_DIAGONALS>);
}

const void* get_row_ends_kernel() { return reinterpret_cast<const void*>(row_ends_kernel); }

}  // namespace gbi
