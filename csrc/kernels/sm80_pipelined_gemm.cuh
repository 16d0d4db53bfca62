// The portable family's kernel for aligned operands: persistent blocks with a software-pipelined
// mma.sync mainloop. The next tile's first stages load during the epilogue, which borrows the last stage.
#pragma once

#include "epilogue/sm80_direct_store.cuh"
#include "kernels/sm80_gemm.cuh"
#include "mainloop/sm80_software_pipeline.cuh"

namespace gbi::sm80 {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    pipelined_gemm_kernel(const __grid_constant__ gbi_gemm_params params) {
  extern __shared__ __align__(128) char dynamic_shared[];
  char* shared = make_uniform_shared_pointer(get_shared_address(dynamic_shared));
  wait_grid_dependency();

  typename Kernel::Scheduler scheduler(params);
  if (scheduler.is_done()) return;
  uint32_t k = scheduler.get_k_range().k_begin;
  const auto get_segment = [&] { return scheduler.get_k_range().get_segment(params, k); };
  const auto get_warp_bounds = [&] { return Kernel::get_warp_bounds(scheduler.get_tile(), reload_warp_id()); };
  const auto make_pipeline = [&] {
    return SoftwarePipeline<Kernel>(params, scheduler.get_problem(), scheduler.get_tile(), k, get_segment().k_extent,
                                    shared);
  };
  make_pipeline().load_prologue();

  do {
    prefetch_bias_and_scales<Kernel::kArithmetic>(scheduler.get_problem(), get_warp_bounds());
    typename Kernel::Accumulators accumulators = {};
    make_pipeline().accumulate(accumulators);
    __syncthreads();

    const gbi_gemm_params& gemm = scheduler.get_problem();
    const TileBounds bounds = get_warp_bounds();
    const Segment segment = get_segment();
    const int warp = reload_warp_id();
    if (segment.is_last) scheduler.advance();
    if (scheduler.is_done()) {
      launch_dependents();
    } else {
      k = segment.is_last ? scheduler.get_k_range().k_begin : k + params.segment;
      make_pipeline().load_prologue();
    }
    using Store = DirectStore<typename Kernel::WarpMma>;
    if (Store::is_supported(params, gemm, bounds, segment)) {
      Store::store(gemm, accumulators, bounds);
      continue;
    }
    auto* last_stage = reinterpret_cast<typename Kernel::Acc*>(shared + (Kernel::kStages - 1) * Kernel::kStageBytes);
    fold_warp_tile<Kernel::kArithmetic, Kernel::kWarps>(gemm, accumulators, bounds, segment, warp, shared,
                                                        last_stage + warp * kSubtileElements);
  } while (!scheduler.is_done());
}

template <class WarpMma, Config kConfig, int kStages_, gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
struct PipelinedGemm : Gemm<WarpMma, kConfig, kSchedulerKind> {
  using Base = Gemm<WarpMma, kConfig, kSchedulerKind>;
  static constexpr int kStages = kStages_;
  static_assert(!Base::kIsWarpSpecialized, "every warp both loads and multiplies");
  static_assert(Base::kScratchBytes <= Base::kStageBytes, "the epilogue's subtile buffers must fit one stage");

  static KernelEntry get_entry() {
    gbi_kernel_traits traits = Base::get_traits();
    traits.is_software_pipelined = traits.operands[0].requires_alignment = traits.operands[1].requires_alignment = true;
    traits.concurrent_stages = traits.max_stages = kStages;
    return {reinterpret_cast<const void*>(pipelined_gemm_kernel<PipelinedGemm>), traits};
  }
};

}  // namespace gbi::sm80
