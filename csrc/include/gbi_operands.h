// The inputs of a GEMM problem: MMA operands, block scales and groups.
#ifndef GBI_OPERANDS_H
#define GBI_OPERANDS_H

#include "gbi_types.h"

// A batch of `row_count` by K matrices.
typedef struct gbi_operand {
  const void* data;
  int64_t stride_bytes;  // Between rows if `k_major`, else between K indices.
  int64_t batch_stride_bytes;
  uint32_t row_count;  // M for mma_a, N for mma_b.
  uint32_t alignment;  // In bytes, at most 16, of each tile's first element at every outer index.
  bool k_major;
} gbi_operand;

// One scale for every 128 K indices and 2^log2_block_rows rows of an fp8 operand. Absent when `data` is null.
typedef struct gbi_block_scales {
  const float* data;
  int64_t batch_stride, row_stride, k_stride;
  uint32_t log2_block_rows;
} gbi_block_scales;

// A ragged group's end counts rows of mma_b or, with `along_k`, K indices; the group index is its batch index.
// A list entry's end counts work items.
typedef struct gbi_groups {
  const int32_t* ends;  // In device memory, and not trusted.
  const struct gbi_list_entry* list;
  uint32_t count, limit;
  bool along_k;
} gbi_groups;

#endif
