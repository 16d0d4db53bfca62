// The split-K reduction: folds the partials in ascending K, and applies the epilogue. With no partials it serves K = 0
// and alpha = 0. On sm_90 it uses PDL.
#include "common/utility.cuh"
#include "epilogue/vector_fragment.cuh"
#include "kernels/auxiliary.h"
#include "ptx/pdl.cuh"

namespace gbi {
namespace {

template <gbi_arithmetic kArithmetic, class Acc = float>
__global__ void __launch_bounds__(kAuxiliaryThreads)
    split_k_reduce_kernel(const __grid_constant__ gbi_split_k_reduce params) {
  // Loads in flight for each thread.
  constexpr int kBatch = 32 / sizeof(Acc);
  const uint64_t vectors_per_row = ceil_div(params.inner_extent, 4u), stride = uint64_t(gridDim.x) * kAuxiliaryThreads;
  for (uint64_t vector = blockIdx.x * uint64_t(kAuxiliaryThreads) + threadIdx.x;
       vector < vectors_per_row * params.outer_extent * params.batch_count; vector += stride) {
    const ThreadSlice slice = locate_vector(vector, params.batch_count, params.outer_extent, params.inner_extent);
    const uint32_t batch = slice.batch;
    // The grid dependency wait follows the divisions, so that they overlap the previous kernel.
    wait_grid_dependency();
    launch_dependents();
    const ScalePair<float> tensor_scales = load_tensor_scales<kArithmetic>(params.epilogue, batch);
    VectorFragment<kArithmetic, Acc, 1> fragment{slice};
    const auto fold = [&](Segment segment, Vector4<Acc> accumulators) {
      const Vector4<Acc> running = fragment.vectors[0];
      fragment.vectors[0] = accumulators;
      fold_segment(params.epilogue, segment, tensor_scales, fragment,
                   [&](auto body) { fragment.for_each({running}, body); });
    };
    // An empty first segment starts the running accumulator. Exact sums are instead added, and folded once.
    if constexpr (is_semiring(kArithmetic))
      fragment.transform([&](Acc) { return Semiring<Acc>{params.epilogue.semiring}.get_identity(); });
    if (kArithmetic != GBI_INTEGER) fold({.is_first = true}, fragment.vectors[0]);
    const uint32_t partial_end = params.partial_starts ? params.partial_starts[batch + 1] : params.partial_count;
#pragma unroll 1
    for (uint32_t first = params.partial_starts ? params.partial_starts[batch] : 0; first < partial_end;
         first += kBatch) {
      Vector4<Acc> partials[kBatch][1];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < partial_end) load_raw(params.partials, (first + i) * params.partial_stride, slice, partials[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= partial_end) continue;
        if constexpr (kArithmetic == GBI_INTEGER) {
          fragment.for_each(partials[i],
                            [&](int index, float sum) { fragment[index] = add_integer_bits(fragment[index], sum); });
        } else {
          fold({.k_extent = 1}, partials[i][0]);
        }
      }
    }
    if (kArithmetic == GBI_INTEGER) fold({.k_extent = params.partial_count, .is_first = true}, fragment.vectors[0]);
    if (params.stores_accumulator) {
      store_raw(params.epilogue.d, 0, slice, fragment.vectors);
    } else {
      fragment.finish(params.epilogue, 0);
    }
  }
}

}  // namespace

const void* get_split_k_reduce_kernel(gbi_arithmetic arithmetic) {
  const auto kernel = [&] {
    switch (arithmetic) {
      case GBI_FMA_64:
        return split_k_reduce_kernel<GBI_FMA_64, double>;
      case GBI_SEMIRING_F32:
        return split_k_reduce_kernel<GBI_SEMIRING_F32>;
      case GBI_SEMIRING_F64:
        return split_k_reduce_kernel<GBI_SEMIRING_F64, double>;
      case GBI_SEMIRING_I32:
        return split_k_reduce_kernel<GBI_SEMIRING_I32, int>;
      case GBI_INTEGER:
        return split_k_reduce_kernel<GBI_INTEGER>;
      default:
        return is_quantized(arithmetic) ? split_k_reduce_kernel<GBI_NATIVE_FP8> : split_k_reduce_kernel<GBI_TENSOR>;
    }
  }();
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace gbi
