// Addressing of fp8 block scales.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// The K extent of one block scale. The tensor core's fp8 accumulator restarts from zero after each block.
constexpr int kScaleBlockK = 128;

GBI_INLINE int64_t get_element_offset(const gbi_block_scales& scales, uint32_t batch, uint32_t row, uint32_t block) {
  return batch * scales.batch_stride + (row >> scales.log2_block_rows) * scales.row_stride + block * scales.k_stride;
}

}  // namespace gbi
