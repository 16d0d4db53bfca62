// Prefetches of the bias and scale vectors, which overlap the mainloop.
#pragma once

#include "common/tile_bounds.cuh"
#include "epilogue/global_memory.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/thread.cuh"

namespace gbi {

// The index is clamped because a branch on the lane here makes ptxas move the whole mainloop out of uniform registers.
GBI_INLINE void prefetch_broadcast_vector(const gbi_matrix& vector, const TileBounds& d_bounds) {
  if (vector.data && !d_bounds.empty()) {
    const int index = min(reload_lane_id() * 8, (vector.inner_stride ? d_bounds.col_count : d_bounds.row_count) - 1);
    const int64_t offset = get_element_offset(vector, d_bounds.batch, d_bounds.row + index, d_bounds.col + index);
    prefetch_l1(static_cast<const char*>(vector.data) + offset * get_element_bytes(vector.type));
  }
}

template <gbi_arithmetic kArithmetic>
GBI_INLINE void prefetch_bias_and_scales(const gbi_gemm_params& gemm, const TileBounds& bounds) {
  prefetch_broadcast_vector(gemm.epilogue.bias, bounds.transpose_if(gemm.d_is_m_major));
#pragma unroll 1
  for (int operand = 0; is_quantized(kArithmetic) && operand < 2; ++operand)
    prefetch_broadcast_vector(gemm.epilogue.scales[operand], bounds.transpose_if(gemm.d_is_m_major));
}

}  // namespace gbi
