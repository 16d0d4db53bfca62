// The compile-time properties that each GEMM kernel publishes to the planner.
#ifndef GBI_KERNEL_TRAITS_H
#define GBI_KERNEL_TRAITS_H

#include "gbi_types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gbi_family { GBI_HOPPER, GBI_PORTABLE, GBI_SIMT } gbi_family;

typedef enum gbi_scheduler_kind {
  GBI_SCHEDULER_BATCHED,  // One problem, or a batch of problems of one shape.
  GBI_SCHEDULER_RAGGED,   // Groups whose sizes are in device memory.
  GBI_SCHEDULER_LIST      // A list of independent problems.
} gbi_scheduler_kind;

typedef enum gbi_major_order_support {
  GBI_ANY_MAJOR,
  GBI_K_MAJOR_PREFERRED,  // It reads either order, and a repack also transposes to K-major.
  GBI_K_MAJOR_BY_REPACK,  // An MN-major operand must be transposed by a repack.
  GBI_K_MAJOR_ONLY        // It cannot take an MN-major operand.
} gbi_major_order_support;

// How a kernel reads an operand of one element type.
typedef struct gbi_input_traits {
  bool is_supported;
  gbi_type stage_type;  // In shared memory. If it is another type, a repack must convert the operand.
  gbi_major_order_support major_orders;
  uint32_t piece_count;  // Matrices of `stage_type` that represent one input matrix.
  uint32_t value_shift;  // The MMA sees each value shifted left by this many bits.
} gbi_input_traits;

typedef struct gbi_operand_traits {
  gbi_input_traits inputs[GBI_TYPE_COUNT];  // By gbi_type. OrAnd's operands count as GBI_BOOL.
  // 128-byte swizzle atoms in one row of a stage, if wgmma reads it there. 0 if warps load it into registers.
  uint32_t swizzle_atom_count;
  bool requires_alignment;  // The address and strides must be multiples of 16 bytes.
  bool is_packed;           // It is packed weights, which the kernel dequantizes to their `stage_type` in registers.
  bool is_gated;            // It is the interleaved gate and up weights of a gated GEMM.
} gbi_operand_traits;

typedef enum gbi_tma_store_kind {
  GBI_TMA_STORE_NONE,
  GBI_TMA_STORE_LAST_TILE,  // Only a block's last tile, which is staged in the idle pipeline.
  GBI_TMA_STORE_EVERY_TILE
} gbi_tma_store_kind;

// How cp.async kernels load an operand that is not aligned to 16 bytes.
typedef enum gbi_unaligned_load_kind {
  GBI_LOAD_SCALARS,
  GBI_LOAD_REALIGNED_VECTORS,  // If it is K-major, else as scalars.
  GBI_LOAD_BATCHED_SCALARS     // All of a stage's elements are in flight at once.
} gbi_unaligned_load_kind;

typedef struct gbi_kernel_traits {
  gbi_family family;
  gbi_arithmetic arithmetic;
  gbi_scheduler_kind scheduler_kind;
  bool uses_wgmma;
  bool is_ping_pong;  // Two consumers alternate tiles, so that one's epilogue overlaps the other's mainloop.
  // mma.sync with double-buffered fragments. Blocks are persistent, and load the next tile during an epilogue.
  bool is_software_pipelined;
  bool applies_gradient;           // Its epilogue is an activation's gradient.
  gbi_operand_traits operands[2];  // mma_a and mma_b.
  gbi_tma_store_kind tma_store;    // Used if the launch has a tensor map of D.
  gbi_unaligned_load_kind unaligned_load;
  // Intra-block split-K: each warp computes the whole tile for a part of K, `block_m` rows at a time, from two stages
  // of its own. Stage counts then count warps, and `thread_count` is the maximum over all blocks of an SM.
  bool is_warp_split_k;
  // With warp split-K and K-major operands: the most parts of K that share one MMA, in its unused rows and columns.
  uint32_t max_k_parts;
  uint32_t block_m, block_n;
  // If below `block_n`, the tile's N extent is variable: a K-major mma_b tile costs its extent, rounded up to this.
  uint32_t block_n_step;
  uint32_t block_k_bytes;  // Bytes of K in one stage.
  uint32_t thread_count;
  uint32_t math_warp_count;
  uint32_t blocks_per_sm;  // The limit that registers set.
  uint32_t max_stages;
  uint32_t concurrent_stages;  // Stages that are in use at once, and so the minimum stage count.
  uint32_t stage_bytes;        // Without any packed weights. Zero in the hopper family, where TMA boxes set the size.
  // Bytes that TMA loads past each shared-memory row of an operand that wgmma does not read.
  uint32_t k_major_padding, mn_major_padding;
  uint32_t scratch_bytes;         // Shared memory that follows the stages (hopper) or aliases them (other families).
  uint32_t deferred_store_bytes;  // Of a tile's results, stored during the next tile's mainloop.
  uint32_t running_accumulator_bytes;  // Per block, for the fold of the segments so far.
} gbi_kernel_traits;

// These need no device. Kernel ids are consecutive from 0.
uint32_t gbi_get_kernel_count(void);
gbi_kernel_traits gbi_get_kernel_traits(uint32_t id);

#ifdef __cplusplus
}
#endif

#endif
