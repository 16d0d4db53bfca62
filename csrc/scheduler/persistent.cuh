// The persistent tile scheduler of batched problems, with a raster swizzle. No block waits for a block outside its
// cluster, so any grid size is valid.
#pragma once

#include "common/tile_bounds.cuh"

namespace gbi {

// A block's position in its cluster of 1, 2 or 4 blocks. Ranks are ordered along M first.
struct Cluster {
  const gbi_scheduler_params& scheduler;

  GBI_INLINE uint32_t get_size() const { return scheduler.cluster_m * scheduler.cluster_n; }
  GBI_INLINE uint32_t get_index() const { return blockIdx.x >> get_size() / 2; }
  GBI_INLINE uint32_t get_count() const { return gridDim.x >> get_size() / 2; }
  GBI_INLINE uint32_t get_rank_m() const { return blockIdx.x & (scheduler.cluster_m - 1); }
  GBI_INLINE uint32_t get_rank_n() const { return blockIdx.x >> scheduler.cluster_m / 2 & (scheduler.cluster_n - 1); }
};

// Returns the quotient, and leaves the remainder in `value`.
GBI_INLINE uint32_t divmod(uint32_t& value, const gbi_divisor& divisor) {
  const uint32_t quotient = __umulhi(2 * value, divisor.multiplier) >> divisor.shift;
  value -= quotient * divisor.value;
  return quotient;
}

// A cluster's coordinates in the output. Raster groups keep a wave's operands in L2, and odd groups run backwards along
// N to reuse the last tiles of mma_b.
struct ClusterCoord {
  uint32_t m, n;

  GBI_INLINE ClusterCoord(const gbi_scheduler_params& scheduler, uint32_t raster_group, uint32_t item,
                          uint32_t clusters_along_n) {
    const uint32_t unswizzled_n =
        divmod(item, raster_group < scheduler.full_raster_groups ? scheduler.raster_group_size
                                                                 : scheduler.last_raster_group_size);
    m = raster_group * scheduler.raster_group_size.value + item;
    n = raster_group % 2 ? clusters_along_n - 1 - unswizzled_n : unswizzled_n;
  }

  // This block's tile, if tiles of `block_n` columns cover the rows [first_col, end_col) of mma_b.
  GBI_INLINE TileBounds get_tile(const gbi_gemm_params& gemm, uint32_t first_col, uint32_t end_col, int block_n,
                                 uint32_t batch, uint32_t partial) const {
    const gbi_scheduler_params& scheduler = gemm.scheduler;
    const uint32_t row = (m * scheduler.cluster_m + Cluster{scheduler}.get_rank_m()) * scheduler.block_m;
    const uint32_t col = first_col + (n * scheduler.cluster_n + Cluster{scheduler}.get_rank_n()) * block_n;
    return {
        row,   col,    min(int(scheduler.block_m), int(gemm.mma_a.row_count - row)), min(block_n, int(end_col - col)),
        batch, partial};
  }
};

// Iterates over this block's tiles. GroupedScheduler has the same interface.
template <int kBlockN>
class PersistentScheduler {
 public:
  static constexpr gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED;
  static constexpr bool kIsGrouped = false;

  GBI_INLINE explicit PersistentScheduler(const gbi_gemm_params& params)
      : params_(params), item_(Cluster{params.scheduler}.get_index()) {}

  GBI_INLINE bool is_done() const { return item_ >= params_.scheduler.item_count; }
  GBI_INLINE void advance() { item_ += Cluster{params_.scheduler}.get_count(); }

  // The problem that the current tile belongs to.
  GBI_INLINE const gbi_gemm_params& get_problem() const { return params_; }

  GBI_INLINE KRange get_k_range() const {
    if (params_.scheduler.partial_count.value == 1) return {0, params_.k};
    const uint32_t k = get_index().partial * params_.segment;
    return {k, min(params_.k, k + params_.segment)};
  }

  GBI_INLINE ClusterCoord get_cluster_coord() const {
    uint32_t item = get_index().item;
    const uint32_t raster_group = divmod(item, params_.scheduler.items_per_raster_group);
    return {params_.scheduler, raster_group, item, params_.scheduler.clusters_along_n};
  }

  GBI_INLINE TileBounds get_tile() const {
    return get_cluster_coord().get_tile(params_, 0, params_.mma_b.row_count, kBlockN, get_index().batch,
                                        get_index().partial);
  }

 private:
  struct WorkIndex {
    uint32_t item, partial, batch;
  };

  GBI_INLINE WorkIndex get_index() const {
    WorkIndex index{item_};
    index.partial = divmod(index.item, params_.scheduler.items_per_partial);
    index.batch = divmod(index.partial, params_.scheduler.partial_count);
    return index;
  }

  const gbi_gemm_params& params_;
  uint32_t item_;
};

}  // namespace gbi
