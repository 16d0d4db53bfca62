// The consumer of sm90_gemm.cuh for GEMMs of one segment whose epilogue applies an activation's gradient. That epilogue
// is long, so the kernels with large tiles are ping-pong.
#pragma once

#include "epilogue/mlp.cuh"
#include "kernels/sm90_wgmma_gemm.cuh"
#include "mainloop/sm90_tensor_op.cuh"

namespace gbi::sm90 {

template <class Mainloop>
struct GradientConsumer : Mainloop {
  using Mainloop::kArithmetic, Mainloop::kBlockN, Mainloop::kMmaTilesM;
  static constexpr bool kAppliesGradient = true;
  static constexpr gbi_tma_store_kind kTmaStore = GBI_TMA_STORE_NONE;
  static constexpr int kRunningAccumulatorBytes = 0, kDeferredRegisters = 0;
  static_assert(Mainloop::kBlockNStep == kBlockN && kBlockN % kWarpSize == 0, "block_n must be a fixed multiple of 32");

  struct alignas(16) Staging {
    float values[kSubtileElements];
  };

  template <class Scheduler>
  GBI_INLINE static void consume(Pipeline pipeline, int warp, char*, Staging& staging, const CUtensorMap&) {
    const gbi_gemm_params& gemm = pipeline.gemm;
    wait_grid_dependency();

    uint32_t item = 0;
    for (Scheduler scheduler(gemm); !scheduler.is_done(); ++item) {
      if (Mainloop::skip_peer_tile(pipeline, scheduler, warp, item)) continue;
      const TileBounds tile = scheduler.get_tile();
#pragma unroll 1
      for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index)
        prefetch_pre_activation(gemm, Mainloop::get_warp_tile(tile, warp, mma_index));
      typename Mainloop::Accumulators accumulators;
      clear_accumulators(accumulators);
      Mainloop::wait_order_barrier(pipeline, warp, item);
      const auto before_drain = [&] {
        Mainloop::arrive_order_barrier(pipeline, warp);
        scheduler.advance();
      };
      Mainloop::template run<Scheduler>(
          pipeline, warp, {gemm.k, true, true}, 0, accumulators, [](uint32_t) {}, before_drain);

      // Each MMA tile is moved into the first one's registers, so that they share one copy of the code.
#pragma unroll 1
      for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index) {
        WgmmaAccumulators<kBlockN> sums;
        memcpy(sums.values, accumulators[0], sizeof(sums.values));
        for_each_subtile<kArithmetic>(
            gemm, sums, Mainloop::get_warp_tile(tile, warp, mma_index), staging.values,
            [&](int, int, auto& fragment) { store_gradient(gemm.epilogue, gemm.up_offset, fragment); });
#pragma unroll
        for (int i = 0; i < kBlockN / 2; ++i) accumulators[0][i] = accumulators[kMmaTilesM - 1][i];
      }
    }
  }

 private:
  // Prefetches runs of 16 elements into L2. Indices are clamped for the reason given at prefetch_broadcast_vector.
  GBI_INLINE static void prefetch_pre_activation(const gbi_gemm_params& gemm, const TileBounds& warp_tile) {
    if (warp_tile.empty()) return;
    const gbi_matrix& matrix = gemm.epilogue.c;
    const TileBounds bounds = warp_tile.transpose_if(gemm.d_is_m_major);
    const int element_bytes = is_32_bit(matrix.type) ? 4 : 2;
#pragma unroll
    for (int first = 0; first < kBlockN; first += kWarpSize) {
      const int run = first + reload_lane_id(), row = min(gemm.d_is_m_major ? run : run % 16, bounds.row_count - 1),
                col = min(gemm.d_is_m_major ? 0 : run / 16 * 16, bounds.col_count - 1);
      const char* address =
          static_cast<const char*>(matrix.data) +
          get_element_offset(matrix, bounds.batch, bounds.row + row, bounds.col + col) * element_bytes;
      prefetch_l2(address);
      if (gemm.up_offset) prefetch_l2(address + int64_t(gemm.up_offset) * element_bytes);
    }
  }
};

template <WgmmaConfig kConfig, gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
using GradientGemm =
    GemmKernel<GradientConsumer<TensorOpMainloop<
                   WgmmaMainloop<kConfig.schedule, kConfig.block_n, kConfig.atoms_k, kConfig.block_n_step, false>>>,
               kSchedulerKind>;

}  // namespace gbi::sm90
