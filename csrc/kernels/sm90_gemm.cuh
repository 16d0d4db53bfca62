// The GEMM kernel of the hopper family: persistent and warp-specialized, with a TMA producer warp for each operand, up
// to three consumer warpgroups, cluster multicast and PDL. A `Consumer` supplies the mainloop and epilogue. Element
// type, major orders, swap-AB, cluster shape, stage count and block_m are run-time parameters, so there is one kernel
// per tile shape.
#pragma once

#include "epilogue/sm90_tma_store.cuh"
#include "kernels/kernel_entry.h"
#include "kernels/tensor_maps.h"
#include "mainloop/sm90_block_scale_loader.cuh"
#include "mainloop/sm90_chunk_loader.cuh"
#include "mainloop/sm90_tma_producer.cuh"
#include "ptx/registers.cuh"
#include "scheduler/grouped.cuh"

namespace gbi::sm90 {

constexpr int kProducers = 2;

// Its weights are interleaved gate and up weights: mma_a if kGatesMmaA, else mma_b.
template <class Kernel>
concept GatedKernel = requires { Kernel::kGatesMmaA; };

// Lanes cannot initialize mbarriers in parallel, and each takes about 70 cycles, so four warps share the work.
template <class Kernel>
GBI_INLINE void initialize_barriers(const gbi_gemm_params& gemm, PipelineBarriers (&pipelines)[Kernel::kPipelines],
                                    int warp) {
  if (warp >= kWarpgroupWarps || !elect_one()) return;
  const uint32_t consumer_arrivals = Kernel::kWarpsPerStage * Cluster{gemm.scheduler}.get_size();
#pragma unroll
  for (PipelineBarriers& barriers : pipelines) {
#pragma unroll
    for (int first = 0; first < Kernel::kStages; first += kWarpgroupWarps) {
      ptx::mbarrier_init(&barriers.full[first + warp],
                         kProducers / Kernel::kPipelines * (1 + BlockScaleLoader<Kernel>::get_arrival_count(gemm)));
      ptx::mbarrier_init(&barriers.empty[first + warp], consumer_arrivals);
    }
  }
  if (Kernel::kIsPingPong && warp < 2) ptx::mbarrier_init(&pipelines[0].order[warp], int{kWarpgroupWarps});
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  ptx::fence_proxy_async(ptx::space_shared);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ gbi_gemm_params gemm, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<typename Kernel::SharedStorage*>(shared + get_pipeline_bytes(gemm));
  const Pipeline pipeline{gemm, storage.barriers[0], get_shared_address(shared)};
  const int warp = get_warp_id();

  if (warp >= Kernel::kWarps) {
    if constexpr (Kernel::kReallocatesRegisters) decrease_max_registers<Kernel::kProducerRegisters>();
    const bool is_mma_a = warp == Kernel::kWarps;
    if (Kernel::kReadsPackedWeights && is_mma_a) {
      if constexpr (Kernel::kReadsPackedWeights) run_producer<Kernel>(pipeline, ChunkLoader<Kernel>(gemm), true);
    } else if (warp < Kernel::kWarps + kProducers) {
      if constexpr (GatedKernel<Kernel>) {
        if (is_mma_a == Kernel::kGatesMmaA)
          return run_producer<Kernel>(
              pipeline, TmaLoader<Kernel, true>(gemm, is_mma_a, is_mma_a ? maps.mma_a : maps.mma_b), is_mma_a);
      }
      run_producer<Kernel>(Pipeline{gemm, storage.barriers[Kernel::kIsRegisterSourced && is_mma_a], pipeline.base},
                           TmaLoader<Kernel>(gemm, is_mma_a, is_mma_a ? maps.mma_a : maps.mma_b), is_mma_a);
    } else if (BlockScaleLoader<Kernel>::get_arrival_count(gemm) > 0) {
      const bool has_mma_a_scales = warp == Kernel::kWarps + kProducers;
      run_producer<Kernel>(pipeline, BlockScaleLoader<Kernel>(gemm, has_mma_a_scales), has_mma_a_scales);
      cp_async_wait_all();
    } else {
      pipeline.sync_barrier_init();
    }
  } else {
    initialize_barriers<Kernel>(gemm, storage.barriers, warp);
    pipeline.sync_barrier_init();
    if constexpr (Kernel::kReallocatesRegisters) increase_max_registers<Kernel::kConsumerRegisters>();
    Kernel::template consume<typename Kernel::Scheduler>(pipeline, warp, shared, storage.staging[warp], maps.d);
  }
}

template <class Consumer, gbi_scheduler_kind kSchedulerKind>
struct GemmKernel : Consumer {
  using Scheduler = SchedulerFor<kSchedulerKind, Consumer::kBlockN, Consumer::kBlockNStep>;
  // setmaxnreg applies to whole warpgroups, so with several consumers the producers need a whole warpgroup.
  static constexpr bool kReallocatesRegisters = Consumer::kWarps > kWarpgroupWarps;
  static constexpr int kThreads =
      (Consumer::kWarps +
       (kReallocatesRegisters || BlockScaleLoader<Consumer>::kIsEnabled ? kWarpgroupWarps : kProducers)) *
      kWarpSize;
  static constexpr int kProducerRegisters = BlockScaleLoader<Consumer>::kIsEnabled ? 40 : 24;
  // The warpgroups' registers per thread sum to at most 512, each a multiple of 8.
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) * kWarpgroupWarps / Consumer::kWarps / 8 * 8;
  static constexpr int kBlocksPerSm = kReallocatesRegisters ? 1 : 2;
  static constexpr int kPipelines = 1 + Consumer::kIsRegisterSourced, kStages = kMaxStages / kPipelines;
  static_assert(kStages % kWarpgroupWarps == 0, "initialize_barriers divides kStages among four warps");

  struct SharedStorage {
    typename Consumer::Staging staging[Consumer::kWarps];
    PipelineBarriers barriers[kPipelines];
  };

  static KernelEntry get_entry() {
    gbi_kernel_traits traits = make_common_traits<GemmKernel>(GBI_HOPPER, Consumer::kArithmetic);
    traits.uses_wgmma = Consumer::kUsesWgmma;
    if (has_tma_store<Consumer>(kSchedulerKind)) traits.tma_store = Consumer::kTmaStore;
    traits.deferred_store_bytes = Consumer::kDeferredRegisters * Consumer::kWarps * kWarpSize * sizeof(float);
    for (gbi_operand_traits& operand : traits.operands) operand.requires_alignment = true;
    if constexpr (Consumer::kUsesWgmma) {
      traits.operands[0].swizzle_atom_count =
          Consumer::kIsRegisterSourced || Consumer::kReadsPackedWeights ? 0 : Consumer::kAtomsK;
      traits.operands[1].swizzle_atom_count = Consumer::kAtomsK;
      traits.concurrent_stages = Consumer::kIsSplitK ? Consumer::kWarps / kWarpgroupWarps : 1;
    }
    if constexpr (GatedKernel<Consumer>) traits.operands[!Consumer::kGatesMmaA].is_gated = true;
    traits.applies_gradient = requires { Consumer::kAppliesGradient; };
    traits.is_ping_pong = Consumer::kIsPingPong;
    traits.max_stages = kStages;
    traits.k_major_padding = Consumer::get_padding(true);
    traits.mn_major_padding = Consumer::get_padding(false);
    traits.scratch_bytes = sizeof(SharedStorage);
    return {reinterpret_cast<const void*>(gemm_kernel<GemmKernel>), traits};
  }
};

}  // namespace gbi::sm90
