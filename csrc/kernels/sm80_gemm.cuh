// The GEMM kernel of the portable and simt families, for sm_80 and later: persistent blocks with a multistage cp.async
// pipeline. A WarpMma from mma/ supplies the arithmetic. Tiles for small M are warp-specialized, with dedicated loader
// warps. On sm_90 it uses PDL, and those warps prefetch into L2 before the grid dependency wait.
#pragma once

#include "common/semiring.cuh"
#include "epilogue/prefetch.cuh"
#include "epilogue/shared_memory_epilogue.cuh"
#include "kernels/kernel_entry.h"
#include "mainloop/sm80_chunk_loader.cuh"
#include "mainloop/sm80_cp_async_loader.cuh"
#include "mma/block_mma.cuh"
#include "ptx/pdl.cuh"
#include "scheduler/grouped.cuh"

namespace gbi::sm80 {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ gbi_gemm_params params) {
  using Scheduler = typename Kernel::Scheduler;
  extern __shared__ __align__(128) char dynamic_shared[];
  char* shared = make_uniform_shared_pointer(get_shared_address(dynamic_shared));
  constexpr bool kIsPacked = Kernel::kReadsPackedWeights, kIsKMajor = is_quantized(Kernel::kArithmetic) || kIsPacked;
  const int warp = get_warp_id(),
            element_bytes =
                kIsKMajor ? Kernel::WarpMma::InputTypes::kMinElementBytes : get_element_bytes(params.mma_a_type),
            block_k = Kernel::kBlockKBytes / element_bytes;
  const uint32_t stage_bytes = kIsPacked ? params.stage_bytes : Kernel::kStageBytes,
                 mma_b_offset = kIsPacked ? params.mma_b_loads.stage_offset : Kernel::kMmaABytes;
  const bool is_loader = !Kernel::kIsWarpSpecialized || warp >= Kernel::kWarps;
  const auto make_mma_a_loader = [&](const gbi_gemm_params& gemm, const TileBounds& tile, uint32_t k) {
    if constexpr (kIsPacked) {
      return ChunkLoader<Kernel>(gemm, tile, k);
    } else {
      return CpAsyncLoader<Kernel, Kernel::kBlockM>(gemm.mma_a, kIsKMajor || params.mma_a.k_major, element_bytes,
                                                    tile.batch, tile.row, tile.row_count, k);
    }
  };
  const auto make_mma_b_loader = [&](const gbi_gemm_params& gemm, const TileBounds& tile, uint32_t k) {
    return CpAsyncLoader<Kernel, Kernel::kBlockN>(gemm.mma_b, kIsKMajor || params.mma_b.k_major, element_bytes,
                                                  tile.batch, tile.col, tile.col_count, k);
  };
  if constexpr (Kernel::kIsWarpSpecialized && !Scheduler::kIsGrouped) {
    const Scheduler first_item(params);
    const KRange k_range = first_item.get_k_range();
    const auto get_prefetch_k = [&](const gbi_load_params& load_params) {
      return min(load_params.prefetch_stages * block_k, k_range.k_end - k_range.k_begin);
    };
    if (is_loader && params.mma_a_loads.prefetch_stages)
      make_mma_a_loader(params, first_item.get_tile(), k_range.k_begin).prefetch(get_prefetch_k(params.mma_a_loads));
    if (is_loader && params.mma_b_loads.prefetch_stages)
      make_mma_b_loader(params, first_item.get_tile(), k_range.k_begin).prefetch(get_prefetch_k(params.mma_b_loads));
  }
  wait_grid_dependency();

  for (Scheduler scheduler(params); !scheduler.is_done();) {
    const gbi_gemm_params& gemm = scheduler.get_problem();
    const KRange k_range = scheduler.get_k_range();
    const TileBounds tile = scheduler.get_tile(), bounds = Kernel::get_warp_bounds(tile, warp);
    const bool is_math_warp = warp < Kernel::kWarps && !bounds.empty();
    if (is_math_warp) prefetch_bias_and_scales<Kernel::kArithmetic>(gemm, bounds);
    scheduler.advance();

    for (uint32_t k = k_range.k_begin;; k += params.segment) {
      auto mma_a = make_mma_a_loader(gemm, tile, k);
      auto mma_b = make_mma_b_loader(gemm, tile, k);
      const Segment segment = k_range.get_segment(params, k);
      typename Kernel::Accumulators accumulators;
      Kernel::initialize(accumulators, params, bounds, k, segment.k_extent);

      // Each iteration loads one stage and, once the pipeline is full, computes the oldest.
      const int k_extent = segment.k_extent, prologue_k = (params.stage_count - 1) * block_k;
      uint32_t stage_index = 0;
#pragma unroll 1
      for (int loaded_k = 0; loaded_k < k_extent + prologue_k; loaded_k += block_k) {
        if (loaded_k >= prologue_k) {
          if (is_loader) wait_for_cp_async(params.stage_count - 2);
          __syncthreads();
        }
        if (is_loader) {
          if (loaded_k < k_extent) {
            const uint32_t k_padding = get_k_padding<Kernel::kArithmetic>(params.epilogue.semiring);
            mma_a.load_next(shared + stage_index * stage_bytes, k_extent - loaded_k, k_padding);
            mma_b.load_next(shared + stage_index * stage_bytes + mma_b_offset, k_extent - loaded_k, k_padding);
          }
          cp_async_commit();
        }
        if (Kernel::kIsWarpSpecialized && loaded_k >= k_extent && segment.is_last && scheduler.is_done())
          launch_dependents();
        if (++stage_index == params.stage_count) stage_index = 0;
        if (loaded_k < prologue_k) continue;
        char* stage = shared + stage_index * stage_bytes;
        if constexpr (Kernel::kArithmetic == GBI_SEMIRING_I32)
          accumulators.template prepare_stage<Kernel>(params, tile, stage);
        if (!is_math_warp) continue;
        Kernel::dispatch_operands(
            params, [&](auto operands) { operands.accumulate_stage(stage, stage + mma_b_offset, warp, accumulators); });
      }
      if constexpr (Kernel::kArithmetic == GBI_SEMIRING_I32) accumulators.leave_fast_path(params.epilogue.semiring);

      // The epilogue's subtile buffers alias the stages.
      if (segment.is_last && scheduler.is_done()) launch_dependents();
      __syncthreads();
      if (is_math_warp) {
        auto* subtile_buffer = reinterpret_cast<typename Kernel::Acc*>(shared) + warp * kSubtileElements;
        fold_warp_tile<Kernel::kArithmetic, Kernel::kWarps>(gemm, accumulators, bounds, segment, warp, shared,
                                                            subtile_buffer);
      }
      __syncthreads();
      if (segment.is_last) break;
    }
  }
}

// The maximum size of an operand in a stage, over both major orders and all input types.
template <class Base>
constexpr int get_operand_bytes(int row_count) {
  if (is_quantized(Base::kArithmetic)) return Base::make_layout(row_count, 1, true).get_bytes();
  if (Base::kReadsPackedWeights) return Base::make_layout(row_count, 2, true).get_bytes();
  int max_bytes = 0;
  for (int element_bytes = Base::WarpMma::InputTypes::kMinElementBytes;
       element_bytes <= Base::WarpMma::InputTypes::kMaxElementBytes; element_bytes *= 2) {
    max_bytes = std::max({max_bytes, Base::make_layout(row_count, element_bytes, true).get_bytes(),
                          Base::make_layout(row_count, element_bytes, false).get_bytes()});
  }
  return max_bytes;
}

// A tile for small M has too few math warps to hide load latency, so it adds kDedicatedLoaderWarps, which only load.
template <class WarpMma, int kWarpsM, int kWarpsN, int kBlockKBytes, int kBlocksPerSm_, int kDedicatedLoaderWarps = 0,
          gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
struct GemmKernel : BlockMma<WarpMma, kWarpsM, kWarpsN, kBlockKBytes> {
  using Base = BlockMma<WarpMma, kWarpsM, kWarpsN, kBlockKBytes>;
  using Scheduler = SchedulerFor<kSchedulerKind, Base::kBlockN>;
  static constexpr bool kIsWarpSpecialized = kDedicatedLoaderWarps > 0;
  static constexpr int kLoaderWarps = kIsWarpSpecialized ? kDedicatedLoaderWarps : Base::kWarps;
  static constexpr int kThreads = (Base::kWarps + kDedicatedLoaderWarps) * kWarpSize, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kMmaABytes = Base::kReadsPackedWeights ? 0 : get_operand_bytes<Base>(Base::kBlockM);
  static constexpr int kStageBytes = kMmaABytes + get_operand_bytes<Base>(Base::kBlockN);
  static constexpr int kScratchBytes = Base::kWarps * kSubtileElements * sizeof(typename Base::Acc);

  static KernelEntry get_entry() { return {reinterpret_cast<const void*>(gemm_kernel<GemmKernel>), get_traits()}; }

  static gbi_kernel_traits get_traits() {
    gbi_kernel_traits traits = make_common_traits<GemmKernel>(WarpMma::kFamily, WarpMma::kArithmetic);
    traits.unaligned_load = CpAsyncLoader<GemmKernel, Base::kBlockM>::get_unaligned_load_kind();
    traits.max_stages = kMaxStages;
    traits.stage_bytes = kStageBytes;
    traits.scratch_bytes = kScratchBytes;
    return traits;
  }
};

struct Config {
  int warps_m, warps_n;  // Math warps along M and N.
  int block_k_bytes;
  int blocks_per_sm;  // For __launch_bounds__.
  int loader_warps = 0;
};

template <class WarpMma, Config kConfig, gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
using Gemm = GemmKernel<WarpMma, kConfig.warps_m, kConfig.warps_n, kConfig.block_k_bytes, kConfig.blocks_per_sm,
                        kConfig.loader_warps, kSchedulerKind>;

}  // namespace gbi::sm80
