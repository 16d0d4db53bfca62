// The kernels that run before and after the int8 GEMMs of the FixedPoint mode. An entry is one segment of one matrix.
#ifndef GBI_FIXED_POINT_H
#define GBI_FIXED_POINT_H

#include "gbi_epilogue.h"
#include "gbi_operands.h"
#include "gbi_runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

// A thread of the slicing kernel converts chunks of GBI_SLICE_CHUNK_K indices, and holds GBI_SLICE_K_MAJOR_CHUNKS of a
// K-major row at once, or one chunk of 16 bytes of rows otherwise.
enum gbi_slice_limits { GBI_SLICE_CHUNK_K = 16, GBI_SLICE_K_MAJOR_CHUNKS = 2 };

// Entries of `row_count` by K values, and their int8 slices, which are [entry][row][slice][padded_k].
typedef struct gbi_slice_operand {
  const void* source;
  int8_t* slices;
  double* inverse_scales;  // [entry][row], each times 256 for f32. NaN for a row that is not finite.
  int64_t stride_bytes;    // Between rows if `k_major`, else between K indices.
  int64_t entry_stride_bytes;
  uint32_t entry_count, row_count;
  uint32_t scales_per_entry;
  uint32_t log2_k_threads;  // The threads of a block that share a row.
  bool k_major;
  bool is_high_slice_first;
} gbi_slice_operand;

typedef struct gbi_slice {
  gbi_slice_operand operands[2];
  uint32_t operand_count;
  gbi_type type;
  uint32_t k, padded_k;  // The padding is zero, and makes a multiple of GBI_SLICE_CHUNK_K.
  // If not null, entry i is the K indices in [segment_ends[i], segment_ends[i + 1]), at most `k` of them.
  const int32_t* segment_ends;
} gbi_slice;

// Where the i32 sums of an output (outer, inner) are.
typedef enum gbi_product_layout {
  GBI_SLICE_PAIRS_2,  // Slices i and j, counted from the low one, are at (2 * outer + i, 2 * inner + j).
  GBI_SLICE_PAIRS_3,  // Likewise with 3. Those with i + j < 2 are not used.
  GBI_DIAGONALS       // The sum of the products of weight 256^i is at (3 * outer + i, inner).
} gbi_product_layout;

// Combines the slice products of the segments in [segment_begin, segment_end), folds them, and applies the epilogue.
typedef struct gbi_combine {
  gbi_matrix products, outer_scales, inner_scales;  // Their batch index is the entry.
  gbi_product_layout product_layout;
  uint32_t batch_count, outer_extent, inner_extent;
  uint32_t segment_begin, segment_end, segment_count;
  // For groups along K, the `partial_starts` of a gbi_segment_table, which numbers the segments of all groups from 1.
  const uint32_t* segment_starts;
  // For groups along M, their ascending end rows, each times `row_end_factor`. A row's group is its batch index.
  const int32_t* row_ends;
  uint32_t group_count, row_end_factor;
  bool has_inner_rows;
  // The f32 running accumulator of a matrix that has earlier segments, and of one that has later segments.
  gbi_matrix previous_accumulator, next_accumulator;
  gbi_epilogue epilogue;
} gbi_combine;

// Clamps groups along M as the schedulers do, intersects them with `row_count` rows from `first_row`, and writes their
// ends relative to that row, times `factor`.
typedef struct gbi_row_ends {
  gbi_groups groups;
  uint32_t first_row, row_count, factor;
  int32_t* row_ends;
} gbi_row_ends;

gbi_status gbi_launch_slice(const gbi_queue* queue, const gbi_slice* params, uint32_t block_count);
gbi_status gbi_launch_combine(const gbi_queue* queue, const gbi_combine* params, uint32_t block_count);
gbi_status gbi_launch_row_ends(const gbi_queue* queue, const gbi_row_ends* params);

#ifdef __cplusplus
}
#endif

#endif
