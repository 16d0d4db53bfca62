// The MLP epilogues on accumulators in workspace, for the problems that no fused kernel serves. On sm_90 it uses PDL.
#include "epilogue/mlp.cuh"
#include "kernels/auxiliary.h"
#include "ptx/pdl.cuh"
#include "scheduler/grouped.cuh"

namespace gbi {
namespace {

template <gbi_arithmetic kArithmetic, class Acc>
__global__ void __launch_bounds__(kAuxiliaryThreads)
    elementwise_kernel(const __grid_constant__ gbi_elementwise params) {
  const gbi_epilogue& epilogue = params.epilogue;
  wait_grid_dependency();
  launch_dependents();
  const uint32_t row_count = params.groups.ends ? count_grouped_rows(params.groups) : params.row_count;
  const uint64_t vectors_per_row = ceil_div(params.col_count, 4u), stride = uint64_t(gridDim.x) * kAuxiliaryThreads;
  for (uint64_t vector = blockIdx.x * uint64_t(kAuxiliaryThreads) + threadIdx.x;
       vector < vectors_per_row * row_count * params.batch_count; vector += stride) {
    const ThreadSlice slice = locate_vector(vector, params.batch_count, row_count, params.col_count);
    VectorFragment<kArithmetic, Acc, 1> sums{slice}, up{slice};
    load_raw(params.sums, 0, slice, sums.vectors);
    if (!params.up_sums.data) {
      store_gradient(epilogue, params.up_offset, sums);
      continue;
    }
    load_raw(params.up_sums, 0, slice, up.vectors);
    if (epilogue.pre_activation.data) {
      store_vectors(epilogue.pre_activation, 0, slice, sums.vectors);
      store_vectors(epilogue.pre_activation, 0, get_up_slice(slice, params.up_offset), up.vectors);
    }
    apply_gate(epilogue.activation, sums, up);
    store_vectors(epilogue.d, 0, slice, sums.vectors);
  }
}

}  // namespace

const void* get_elementwise_kernel(gbi_type accumulator) {
  return reinterpret_cast<const void*>(accumulator == GBI_F64 ? elementwise_kernel<GBI_FMA_64, double>
                                                              : elementwise_kernel<GBI_TENSOR, float>);
}

}  // namespace gbi
