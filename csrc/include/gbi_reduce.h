// The kernel ABI of the row reductions. docs/reductions.md defines their arithmetic.
#ifndef GBI_REDUCE_H
#define GBI_REDUCE_H

#include "gbi_runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gbi_reduce_limits {
  GBI_REDUCE_CHUNK_LENGTH = 8192,  // Elements that one block holds in registers. Part of the numerics.
  // Elements that a thread of the row-major kernel holds: the minimum for latency, or the maximum for bandwidth.
  GBI_REDUCE_MIN_ELEMENTS = 8,
  GBI_REDUCE_MAX_ELEMENTS = 32,
  GBI_REDUCE_VECTOR_BYTES = 16,
  GBI_REDUCE_COLUMN_THREADS = 256,
  // Elements of one row that a thread of the column-major kernel sums, with vector and with scalar loads.
  GBI_REDUCE_COLUMN_VECTOR_LOADS = 8,
  GBI_REDUCE_COLUMN_SCALAR_LOADS = 32
} gbi_reduce_limits;

// The one or two accumulators that summarize a row or a chunk.
typedef enum gbi_statistic {
  GBI_VALUE_SUM,
  GBI_ABSOLUTE_SUM,
  GBI_SQUARE_SUM,
  GBI_MOMENTS,      // The sum, and the sum of squared deviations from the mean.
  GBI_EXPONENTIALS  // The maximum, and the sum of exp(x - maximum).
} gbi_statistic;

// How the output follows from the statistic.
typedef enum gbi_finalizer {
  GBI_QUOTIENT,  // The statistic's last accumulator over `divisor`.
  GBI_ROOT_OF_QUOTIENT,
  GBI_LOG_SUM_EXP,
  // These write one value for each input element.
  GBI_NORMALIZE,
  GBI_SOFTMAX,
  GBI_LOG_SOFTMAX
} gbi_finalizer;

typedef enum gbi_reduce_stage {
  GBI_WHOLE_ROWS,        // input -> output, for rows of one chunk.
  GBI_CHUNK_STATISTICS,  // input -> chunk_statistics.
  GBI_MERGE_CHUNKS,      // chunk_statistics -> output, or row_statistics for an elementwise finalizer.
  GBI_APPLY_STATISTICS,  // input and row_statistics -> output. For GBI_EXPONENTIALS, each warp can merge instead.
  GBI_COLUMN_MAJOR_SUMS  // input -> output, which has one element for each row and chunk.
} gbi_reduce_stage;

// Element (batch, row, index) is data[batch * batch_stride + row * row_stride + index * element_stride].
// Absent when data is null.
typedef struct gbi_rows {
  void* data;
  int64_t batch_stride, row_stride, element_stride;
  gbi_type type;
  bool is_vectorized;  // Along the dimension that the kernel vectorizes: contiguous, aligned, and in whole vectors.
} gbi_rows;

typedef struct gbi_reduce {
  gbi_rows input, output, weight, bias, mean, inverse_deviation;
  void *chunk_statistics, *row_statistics;  // Pairs of accumulators. The second is null if each warp merges the first.
  uint64_t row_length;
  double divisor, epsilon;
  uint32_t row_count;  // Over the whole batch.
  uint32_t rows_per_matrix, chunk_count;
  uint32_t threads_per_row;      // A power of two, or a multiple of the warp size in the row-major kernel.
  uint32_t elements_per_thread;  // GBI_REDUCE_MIN_ELEMENTS or, except for f64, GBI_REDUCE_MAX_ELEMENTS.
  uint32_t block_count, thread_count;
  gbi_statistic statistic;
  gbi_finalizer finalizer;
  gbi_reduce_stage stage;
} gbi_reduce;

gbi_status gbi_launch_reduce(const gbi_queue* queue, const gbi_reduce* reduce);

#ifdef __cplusplus
}
#endif

#endif
