// The producer warps, one for each operand, which issue a block's TMA loads and multicast them within its cluster.
#pragma once

#include "common/utility.cuh"
#include "mainloop/sm90_pipeline.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

namespace gbi::sm90 {

GBI_INLINE gbi_tma_offset add_tma_offset(const gbi_tma_offset& from, const gbi_tma_offset& step, uint32_t times = 1) {
  return {from.x + step.x * times, from.y + step.y * times, from.z + step.z * times, from.bytes + step.bytes * times};
}

// launch_dependents runs this many stages before the end, so that the next kernel's prefetch keeps memory busy when
// this kernel's loads stop.
constexpr uint32_t kLaunchDependentsStages = 5;

// This block's share of the TMA loads of one operand's tile. With kIsGated, that operand is interleaved gate and up
// weights.
template <class Kernel, bool kIsGated = false>
class TmaLoader {
 public:
  using Scheduler = typename Kernel::Scheduler;
  // Otherwise one elected thread runs the producer.
  static constexpr bool kUsesWholeWarp = Scheduler::kIsGrouped;

  GBI_INLINE TmaLoader(const gbi_gemm_params& params, bool is_mma_a, const CUtensorMap* maps)
      : is_mma_a_(is_mma_a),
        k_major_(is_mma_a ? params.mma_a.k_major : params.mma_b.k_major),
        loads_(is_mma_a ? params.mma_a_loads : params.mma_b_loads),
        maps_(maps),
        map_(maps),
        per_copy_(loads_.per_copy),
        copy_count_(loads_.copy_count),
        transaction_bytes_(loads_.stage_bytes),
        uses_evict_first_(loads_.evict_first) {
    const Cluster cluster{params.scheduler};
    // An mma_a tile is multicast along N (a row of the cluster), and an mma_b tile along M (a column).
    const uint32_t cluster_m = params.scheduler.cluster_m, column_mask = (1 << cluster_m) - 1;
    const uint32_t row_mask = (cluster_m == 1   ? 0b1111
                               : cluster_m == 2 ? 0b0101
                                                : 0b0001) &
                              ((1 << cluster.get_size()) - 1);
    multicast_mask_ = is_mma_a ? row_mask << cluster.get_rank_m() : column_mask << cluster.get_rank_n() * cluster_m;
  }

  // Moves to the scheduler's current tile.
  GBI_INLINE void set_tile(const Pipeline& pipeline, const Scheduler& scheduler) {
    const Cluster cluster{pipeline.gemm.scheduler};
    const KRange k_range = scheduler.get_k_range();
    const TileBounds tile = scheduler.get_tile();
    const uint32_t first_row = is_mma_a_ ? tile.row : tile.col,
                   rank = is_mma_a_ ? cluster.get_rank_n() : cluster.get_rank_m();
    k_block_count_ = pipeline.count_k_blocks(k_range.k_end - k_range.k_begin);
    offset_ = add_tma_offset(
        {k_major_ ? 0 : first_row, k_major_ ? first_row : 0, tile.batch * loads_.per_batch, loads_.stage_offset},
        loads_.per_rank, rank);
    if constexpr (Scheduler::kIsGrouped) {
      if constexpr (Scheduler::kSchedulerKind == GBI_SCHEDULER_LIST) {
        map_ = reinterpret_cast<const CUtensorMap*>(is_mma_a_ ? scheduler.get_list_entry().mma_a_map
                                                              : scheduler.get_list_entry().mma_b_map);
        if (k_block_count_ > 0) acquire_tensor_map(map_);
      }
      // Only a ragged K has a nonzero k_begin here, and its operands are never K-major.
      offset_.y += k_range.k_begin;
      if (loads_.has_variable_block_n) {
        const uint32_t box_count = ceil_div(max(tile.col_count, 0), int(GBI_VARIABLE_N_BOX_ROWS)),
                       multicast_count = cluster.scheduler.cluster_m;
        copy_count_ = (box_count + multicast_count - 1 - rank) >> multicast_count / 2,
        transaction_bytes_ = box_count * loads_.per_rank.bytes;
      }
    } else {
      offset_ = add_tma_offset(offset_, loads_.per_stage, pipeline.count_k_blocks(k_range.k_begin));
      if (loads_.box_rows) {
        const int row_count = max(is_mma_a_ ? tile.row_count : tile.col_count, 0),
                  local_rows = row_count - int(rank * loads_.per_rank.y);
        transaction_bytes_ = row_count * loads_.row_bytes, copy_count_ = local_rows > 0 ? loads_.copy_count : 0;
        map_ = maps_ + (local_rows > 0 && local_rows < int(loads_.box_rows));
      }
    }
  }

  // The clusters that read the same rows prefetch their first stages round-robin. L2 is coherent, so this is safe even
  // while the previous kernel writes the operand.
  GBI_INLINE void prefetch(uint32_t cluster_index) const {
    const uint32_t prefetch_count = min(loads_.prefetch_stages, k_block_count_);
    prefetch_tensor_map(map_);
#pragma unroll 1
    for (uint32_t step = cluster_index; step < prefetch_count && cluster_index < loads_.prefetch_clusters;
         step += loads_.prefetch_clusters) {
      prefetch_stage(step);
    }
  }

  GBI_INLINE uint32_t get_k_block_count() const { return k_block_count_; }

  GBI_INLINE void load_next(const Pipeline& pipeline) {
    if (!kUsesWholeWarp || elect_one())
      load_stage(pipeline.get_stage_address(), pipeline.barriers.full[pipeline.stage]);
    offset_ = add_tma_offset(offset_, loads_.per_stage);
  }

 protected:
  GBI_INLINE void prefetch_stage(uint32_t step) const {
    gbi_tma_offset offset = add_tma_offset(offset_, loads_.per_stage, step);
#pragma unroll 1
    for (uint32_t copy = 0; copy < copy_count_; ++copy, offset = add_tma_offset(offset, per_copy_)) {
      if (uses_evict_first_) {
        tma_prefetch<true, kIsGated>(map_, offset.x, offset.y, offset.z, evict_first_policy_);
      } else {
        tma_prefetch<false, kIsGated>(map_, offset.x, offset.y, offset.z, evict_first_policy_);
      }
    }
  }

  GBI_INLINE void load_stage(uint32_t stage, uint64_t& barrier) const {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier, transaction_bytes_);
    if (copy_count_ == 0) return;
    const uint32_t full_barrier = get_shared_address(&barrier);
    gbi_tma_offset offset = offset_;
    uint32_t copy = 0;
#pragma unroll 1
    do {
      if (multicast_mask_ & (multicast_mask_ - 1)) {
        if (uses_evict_first_) {
          tma_load<true, true, kIsGated>(map_, offset.x, offset.y, offset.z, stage + offset.bytes, full_barrier,
                                         multicast_mask_, evict_first_policy_);
        } else {
          tma_load<true, false, kIsGated>(map_, offset.x, offset.y, offset.z, stage + offset.bytes, full_barrier,
                                          multicast_mask_, evict_first_policy_);
        }
      } else {
        if (uses_evict_first_) {
          tma_load<false, true, kIsGated>(map_, offset.x, offset.y, offset.z, stage + offset.bytes, full_barrier,
                                          multicast_mask_, evict_first_policy_);
        } else {
          tma_load<false, false, kIsGated>(map_, offset.x, offset.y, offset.z, stage + offset.bytes, full_barrier,
                                           multicast_mask_, evict_first_policy_);
        }
      }
      offset = add_tma_offset(offset, per_copy_);
    } while (++copy < copy_count_);
  }

  bool is_mma_a_, k_major_;
  const gbi_load_params& loads_;
  const CUtensorMap *maps_, *map_;
  gbi_tma_offset per_copy_, offset_;
  uint32_t copy_count_, transaction_bytes_, k_block_count_;
  // Even evict_normal keeps L2 from merging the requests of adjacent SMs, so shared data gets no cache hint.
  bool uses_evict_first_;
  uint16_t multicast_mask_;
  uint64_t evict_first_policy_ = create_evict_first_policy();
};

template <class Loader>
GBI_INLINE void load_tile(Pipeline& pipeline, Loader& loader, bool is_last_tile) {
  const uint32_t launch_dependents_at = is_last_tile ? kLaunchDependentsStages : 0;
#pragma unroll 1
  for (uint32_t remaining = loader.get_k_block_count(); remaining > 0; --remaining) {
    if (remaining <= launch_dependents_at) launch_dependents();
    pipeline.producer_acquire();
    loader.load_next(pipeline);
    pipeline.advance();
  }
}

// `Loader` is a TmaLoader, a ChunkLoader or a BlockScaleLoader.
template <class Kernel, class Loader>
GBI_INLINE void run_producer(Pipeline pipeline, Loader loader, bool is_mma_a) {
  using Scheduler = typename Kernel::Scheduler;
  if constexpr (Scheduler::kIsGrouped) {
    pipeline.sync_barrier_init();
    wait_grid_dependency();
    for (Scheduler scheduler(pipeline.gemm); !scheduler.is_done();) {
      loader.set_tile(pipeline, scheduler);
      scheduler.advance();
      load_tile(pipeline, loader, scheduler.is_done());
    }
  } else {
    Scheduler scheduler(pipeline.gemm);
    loader.set_tile(pipeline, scheduler);
    const ClusterCoord coord = scheduler.get_cluster_coord();
    if (elect_one()) loader.prefetch(is_mma_a ? coord.n : coord.m);
    pipeline.sync_barrier_init();
    if (!loader.kUsesWholeWarp && !elect_one()) return;
    wait_grid_dependency();
    for (;; loader.set_tile(pipeline, scheduler)) {
      scheduler.advance();
      load_tile(pipeline, loader, scheduler.is_done());
      if (scheduler.is_done()) break;
    }
  }

  // The block must not exit before the other blocks of its cluster have arrived at its empty barriers.
  if (Cluster{pipeline.gemm.scheduler}.get_size() > 1) {
#pragma unroll 1
    for (uint32_t stage = 0; stage < pipeline.gemm.stage_count; ++stage, pipeline.advance()) {
      pipeline.producer_acquire();
    }
  }
}

}  // namespace gbi::sm90
