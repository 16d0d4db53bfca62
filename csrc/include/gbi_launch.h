// The parameters of the GEMM kernels and their auxiliary kernels, and the calls that launch them.
#ifndef GBI_LAUNCH_H
#define GBI_LAUNCH_H

#include "gbi_epilogue.h"
#include "gbi_operands.h"
#include "gbi_runtime.h"
#include "gbi_weights.h"

#ifdef __cplusplus
extern "C" {
#endif

// x / value = (x * multiplier) >> (31 + shift), for x below 2^31.
typedef struct gbi_divisor {
  uint32_t value, multiplier, shift;
} gbi_divisor;

// The tile scheduler's parameters. A work item is one cluster's `cluster_m` by `cluster_n` tiles. A raster group is a
// range of clusters along M, whose items are ordered along M first and then along N.
typedef struct gbi_scheduler_params {
  uint32_t block_m;  // At most the kernel's, except with warp split-K.
  uint32_t cluster_m, cluster_n;
  uint32_t clusters_along_n;
  uint32_t full_raster_groups;
  gbi_divisor raster_group_size, last_raster_group_size;  // In clusters along M.
  gbi_divisor items_per_raster_group, items_per_partial;  // With a ragged mma_b, for one tile along N.
  gbi_divisor partial_count;  // If above 1, each segment is a separate work item, which writes a split-K partial.
  uint32_t item_count;        // Over all partials of the whole batch.
  int64_t partial_stride;
} gbi_scheduler_params;

// An offset in a tensor map's coordinates and in shared memory.
typedef struct gbi_tma_offset {
  uint32_t x, y, z, bytes;
} gbi_tma_offset;

// The rows of mma_b in one TMA box of a kernel with variable block_n.
enum gbi_tma_limits { GBI_VARIABLE_N_BOX_ROWS = 32 };

// A gated kernel's stage alternates between this many rows of the gate weights and of the up weights. An MMA fragment
// repeats after 8 rows and after 8 columns, so one thread then has both accumulators of an output.
enum gbi_gate_limits { GBI_GATE_ROWS = 8 };

// How the blocks that multicast an operand's tile divide the TMA copies of a stage.
// The operand's rows are the map's y if it is K-major, else x.
typedef struct gbi_load_params {
  gbi_tma_offset per_stage, per_rank, per_copy;
  uint32_t per_batch;                  // Along z.
  uint32_t copy_count;                 // Copies that one block issues.
  uint32_t stage_offset, stage_bytes;  // Of the operand within a stage.
  uint32_t prefetch_stages;            // Stages prefetched into L2 before the previous kernel ends.
  uint32_t prefetch_clusters;          // Clusters of the first wave that read the same rows.
  uint32_t box_rows;          // If not 0, out-of-bounds rows are not loaded, since TMA is slow to zero-fill them.
  uint32_t row_bytes;         // With `box_rows`, the bytes of one row in a stage.
  bool evict_first;           // The L2 policy, for an operand that is read once.
  bool has_variable_block_n;  // The multicasting blocks issue boxes round-robin, up to the tile's last row.
} gbi_load_params;

// The chunks of an operand that is packed weights. Its `stride_bytes` is then that of its row blocks.
typedef struct gbi_chunk_params {
  gbi_weight_code code;
  uint32_t bytes, log2_group_size;
} gbi_chunk_params;

typedef struct gbi_gemm_params {
  gbi_operand mma_a, mma_b;
  gbi_load_params mma_a_loads, mma_b_loads;  // Outside the hopper family, only `prefetch_stages` is read.
  gbi_type mma_a_type;                       // f32 means tf32 to a GBI_TENSOR kernel.
  uint32_t k, segment;                       // Only a group's k can be zero.
  uint32_t stage_count;
  uint32_t stage_bytes, log2_block_k;  // For stages of a run-time size. block_k counts elements.
  gbi_scheduler_params scheduler;
  gbi_epilogue epilogue;
  bool d_is_m_major;  // D is contiguous along the rows of mma_a.
  // alpha = 1 and no C, so a single segment's accumulator needs no fold, since wgmma never produces -0.
  bool has_identity_epilogue;
  void* running_accumulator;            // One slot per block, or null to use shared memory.
  uint32_t running_accumulator_offset;  // In that shared memory.
  gbi_groups groups;
  bool has_d_map;
  bool d_evict_first;            // The L2 policy, for a D that is much larger than L2.
  bool swap_ab;                  // mma_a is the caller's B.
  uint32_t block_scales_offset;  // Within a stage of a hopper kernel.
  // The next fields are for quantized kernels.
  gbi_type mma_b_type;
  bool uses_xor;               // Portable family only.
  uint32_t accumulator_shift;  // wgmma reads an int4 as the high half of a byte, which scales the sum.
  gbi_block_scales mma_a_scales, mma_b_scales;
  gbi_chunk_params mma_a_chunks;
  // These are for fused kernels.
  uint32_t up_offset;  // As in gbi_elementwise.
  bool is_up_first;    // The up weights have the lower address.
} gbi_gemm_params;

// One problem of a list. Its types, major orders, stages and load parameters are those of the launch.
typedef struct __attribute__((aligned(128))) gbi_list_entry {
  uint64_t mma_a_map[16], mma_b_map[16];
  gbi_gemm_params gemm;
} gbi_list_entry;

// The arguments of cuTensorMapEncodeTiled, for three dimensions.
typedef struct gbi_tensor_map {
  const void* data;  // Null if the map is unused.
  uint64_t extents[3], strides[2];
  uint32_t box[3];
  uint32_t element_bytes;
  bool swizzled;        // The 128-byte swizzle.
  bool rounds_to_tf32;  // For f32.
  bool pads_with_nan;   // For f32: the out-of-bounds fill is NaN instead of zero.
  // If not 0, y alternates between GBI_GATE_ROWS rows of `data` and as many of a matrix this many bytes later. The map
  // then has five dimensions: x, the row among those, the matrix, y / (2 * GBI_GATE_ROWS), and z.
  uint64_t gate_stride;
} gbi_tensor_map;

// Selects a twin of an int8 wgmma kernel, which also does the work of gbi_combine for one segment. The epilogue's
// `scales` are then the inverse scales of mma_a and mma_b. If `running_accumulator` is not null, D receives the f32
// running accumulator, for the next launch to take as its C.
typedef enum gbi_slice_fusion {
  GBI_NO_FUSION,
  GBI_FUSED_PAIRS,  // Rows 2i and 2i + 1 of each MMA operand are the slices of row i.
  // For the cooperative 128 x 128 tile, with at least 4 stages. Each of 2 or 3 slices is at its own z in a tensor map.
  GBI_FUSED_DIAGONALS_2,
  GBI_FUSED_DIAGONALS_3
} gbi_slice_fusion;

typedef struct gbi_gemm_launch {
  uint32_t kernel_id, block_count, thread_count, shared_bytes;
  uint32_t max_shared_bytes;  // The device's limit, which the kernel opts in to.
  gbi_tensor_map mma_a_map, mma_b_map, d_map;
  gbi_tensor_map mma_a_edge_map, mma_b_edge_map;  // Their box has the rows that remain after the last full box.
  gbi_gemm_params gemm;
  gbi_slice_fusion slice_fusion;
} gbi_gemm_launch;

// Folds `partial_count` split-K partials in order, and applies the epilogue.
typedef struct gbi_split_k_reduce {
  gbi_matrix partials;
  int64_t partial_stride;
  uint32_t partial_count, batch_count, outer_extent, inner_extent;
  gbi_epilogue epilogue;
  gbi_arithmetic arithmetic;
  // If not null, matrix i of the batch folds the partials in [partial_starts[i], partial_starts[i + 1]).
  const uint32_t* partial_starts;
  bool stores_accumulator;  // D receives the running accumulator, for a later launch to take as its C.
} gbi_split_k_reduce;

// An MLP epilogue as a kernel of its own, on row-major batches of `row_count` by `col_count` accumulators. With
// `up_sums`, D = activation(sums) * up_sums. Without, D is the gradient of the pre-activation in C.
typedef struct gbi_elementwise {
  gbi_matrix sums, up_sums;
  gbi_epilogue epilogue;
  // In a gate's pre-activation and its gradient, the columns before those of the up projection. 0 if there is no gate.
  uint32_t up_offset;
  uint32_t batch_count, row_count, col_count;
  gbi_groups groups;  // If it has ends, the rows after the last group are skipped.
} gbi_elementwise;

// Makes a group of each segment that starts in [k_begin, k_end), so that a grouped kernel computes the segments of
// groups along K in parallel. Entry 0 covers the K before the first such segment, and unused entries are empty.
typedef struct gbi_segment_table {
  gbi_groups groups;
  uint32_t segment, k_begin, k_end;
  uint32_t entry_count;
  int32_t* segment_ends;     // `entry_count` offsets from `k_begin`.
  uint32_t* partial_starts;  // Each group's first entry, followed by the last group's end.
} gbi_segment_table;

// A batch of `outer_extent` by `inner_extent` matrices, to be copied to an aligned destination.
typedef struct gbi_repack_operand {
  const void* source;
  void* destination;
  int64_t source_stride, destination_stride, source_batch_stride, destination_batch_stride;  // In bytes.
  uint32_t batch_count, outer_extent, inner_extent;
  // If the two differ, each int4 is unpacked to the high half of a byte. Without a transpose, 16-bit and 8-bit floats
  // can also be upcast to f32, bytes packed to bits, and an f32 matrix split into three matrices of bf16 pieces.
  gbi_type source_type, destination_type;
} gbi_repack_operand;

typedef enum gbi_repack_kind {
  GBI_REALIGN,
  GBI_TRANSPOSE,  // Not for 16-bit or 64-bit elements.
  GBI_POPCOUNT    // Writes one i32 for each aligned row of bits.
} gbi_repack_kind;

// One or two operands of one element size, which get the same conversion.
typedef struct gbi_repack {
  gbi_repack_operand operands[2];
  uint32_t operand_count;
  gbi_repack_kind kind;
} gbi_repack;

// Fills a list entry, in host memory, from the launch that would compute that problem alone.
gbi_status gbi_encode_list_entry(int32_t device, const gbi_gemm_launch* launch, gbi_list_entry* entry);
gbi_status gbi_launch_gemm(const gbi_queue* queue, const gbi_gemm_launch* launch);
gbi_status gbi_launch_split_k_reduce(const gbi_queue* queue, const gbi_split_k_reduce* params, uint32_t block_count);
gbi_status gbi_launch_elementwise(const gbi_queue* queue, const gbi_elementwise* params, uint32_t block_count);
gbi_status gbi_launch_repack(const gbi_queue* queue, const gbi_repack* params, uint32_t block_count);
// Writes `pattern` to `word_count` 64-bit words.
gbi_status gbi_launch_fill(const gbi_queue* queue, void* data, uint64_t pattern, uint64_t word_count,
                           uint32_t block_count);
// Zeroes the rows of a dense matrix from the maximum of `groups->ends` up to `groups->limit`.
gbi_status gbi_launch_zero_tail_rows(const gbi_queue* queue, void* data, uint64_t row_bytes, const gbi_groups* groups,
                                     uint32_t block_count);
gbi_status gbi_launch_segment_table(const gbi_queue* queue, const gbi_segment_table* table);

#ifdef __cplusplus
}
#endif

#endif
