// The wgmma kernels that combine the FixedPoint mode's slice products in registers. Each has the traits of a kernel of
// the `sm90_integer` unit, so that the planner's launch configuration for that kernel serves it.
#include <span>
#include <tuple>

#include "kernels/fixed_point.h"
#include "kernels/sm90_fixed_point_diagonals.cuh"
#include "kernels/sm90_fixed_point_pairs.cuh"

namespace gbi::sm90 {
namespace {

KernelList list_fused_kernels(gbi_slice_fusion fusion) {
  if (fusion == GBI_FUSED_DIAGONALS_2) return list_kernels<SliceDiagonalsGemm<2>>();
  if (fusion == GBI_FUSED_DIAGONALS_3) return list_kernels<SliceDiagonalsGemm<3>>();
  return list_kernels<SlicePairsGemm<kSingle, 8, 4>, SlicePairsGemm<kSingle, 16, 4>, SlicePairsGemm<kSingle, 32, 2>,
                      SlicePairsGemm<kSingle, 64, 2>, SlicePairsGemm<kCooperative, 64>,
                      SlicePairsGemm<kCooperative, 128>, SlicePairsGemm<kCooperative, 192>,
                      SlicePairsGemm<kPingPong, 128>, SlicePairsGemm<kPingPong, 128, 1, GBI_SCHEDULER_RAGGED>,
                      SlicePairsGemm<kSingle, 16, 4, GBI_SCHEDULER_RAGGED>>();
}

}  // namespace
}  // namespace gbi::sm90

const void* gbi::find_fused_kernel(gbi_slice_fusion fusion, const gbi_kernel_traits& traits) {
  const KernelList kernels = sm90::list_fused_kernels(fusion);
  const auto get_key = [](const gbi_kernel_traits& kernel) {
    return std::tuple(kernel.scheduler_kind, kernel.is_ping_pong, kernel.block_m, kernel.block_n, kernel.block_k_bytes,
                      kernel.scratch_bytes);
  };
  for (const KernelEntry& kernel : std::span(kernels.entries, kernels.count)) {
    if (get_key(kernel.traits) == get_key(traits)) return kernel.function;
  }
  return nullptr;
}
