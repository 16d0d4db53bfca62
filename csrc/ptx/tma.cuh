// The tensor memory accelerator (TMA): `cp.async.bulk.tensor` with coordinates (x, y, z).
#pragma once

#include <cuda.h>

#include "gbi_launch.h"
#include "ptx/prefetch.cuh"
#include "ptx/shared_memory.cuh"

namespace gbi {

GBI_INLINE void prefetch_tensor_map(const CUtensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Must precede the first use of a map that lies in global memory.
GBI_INLINE void acquire_tensor_map(const CUtensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// With kIsGated the map has five dimensions (see gbi_tensor_map), and `y` is a multiple of 2 * GBI_GATE_ROWS.
#define GBI_TMA_WITH_RANK(instruction, ...)                                        \
  if constexpr (kIsGated) {                                                        \
    instruction("5d", "{%1, 0, 0, %2, %3}", y / (2 * GBI_GATE_ROWS), __VA_ARGS__); \
  } else {                                                                         \
    instruction("3d", "{%1, %2, %3}", y, __VA_ARGS__);                             \
  }

// In all these functions, `policy` is used only with kHasCacheHint.
template <bool kHasCacheHint, bool kIsGated>
GBI_INLINE void tma_prefetch(const CUtensorMap* map, uint32_t x, uint32_t y, uint32_t z, uint64_t policy) {
#define GBI_TMA_PREFETCH(rank, coordinates, row, hint, hint_operand)                                         \
  asm volatile("cp.async.bulk.prefetch.tensor." rank ".L2.global" hint " [%0, " coordinates "]" hint_operand \
               ";" ::"l"(map),                                                                               \
               "r"(x), "r"(row), "r"(z), "l"(policy)                                                         \
               : "memory")
  if constexpr (kHasCacheHint) GBI_TMA_WITH_RANK(GBI_TMA_PREFETCH, ".L2::cache_hint", ", %4");
  if constexpr (!kHasCacheHint) GBI_TMA_WITH_RANK(GBI_TMA_PREFETCH, "", "");
#undef GBI_TMA_PREFETCH
}

// Completes the box's bytes on the mbarrier at `barrier`, and with kMulticast in every block of `multicast_mask`.
template <bool kMulticast, bool kHasCacheHint, bool kIsGated>
GBI_INLINE void tma_load(const CUtensorMap* map, uint32_t x, uint32_t y, uint32_t z, uint32_t destination,
                         uint32_t barrier, uint16_t multicast_mask, uint64_t policy) {
#define GBI_TMA_LOAD(rank, coordinates, row, modifiers, operands)                                            \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
               " [%4], [%0, " coordinates "], [%5]" operands ";" ::"l"(map),                                 \
               "r"(x), "r"(row), "r"(z), "r"(destination), "r"(barrier), "h"(multicast_mask), "l"(policy)    \
               : "memory")
  if constexpr (kMulticast && kHasCacheHint)
    GBI_TMA_WITH_RANK(GBI_TMA_LOAD, ".multicast::cluster.L2::cache_hint", ", %6, %7");
  if constexpr (kMulticast && !kHasCacheHint) GBI_TMA_WITH_RANK(GBI_TMA_LOAD, ".multicast::cluster", ", %6");
  if constexpr (!kMulticast && kHasCacheHint) GBI_TMA_WITH_RANK(GBI_TMA_LOAD, ".L2::cache_hint", ", %7");
  if constexpr (!kMulticast && !kHasCacheHint) GBI_TMA_WITH_RANK(GBI_TMA_LOAD, "", "");
#undef GBI_TMA_LOAD
}

#undef GBI_TMA_WITH_RANK

// A copy without a tensor map. Both addresses and `bytes` are multiples of 16.
template <bool kHasCacheHint>
GBI_INLINE void bulk_load(const void* source, uint32_t bytes, uint32_t destination, uint32_t barrier, uint64_t policy) {
#define GBI_BULK_LOAD(hint, hint_operand)                                                        \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" hint          \
               " [%2], [%0], %1, [%3]" hint_operand ";" ::"l"(__cvta_generic_to_global(source)), \
               "r"(bytes), "r"(destination), "r"(barrier), "l"(policy)                           \
               : "memory")
  if constexpr (kHasCacheHint) GBI_BULK_LOAD(".L2::cache_hint", ", %4");
  if constexpr (!kHasCacheHint) GBI_BULK_LOAD("", "");
#undef GBI_BULK_LOAD
}

template <bool kHasCacheHint>
GBI_INLINE void tma_store(const CUtensorMap* map, uint32_t x, uint32_t y, uint32_t z, uint32_t source,
                          uint64_t policy) {
#define GBI_TMA_STORE(hint, hint_operand)                                                                            \
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group" hint " [%0, {%1, %2, %3}], [%4]" hint_operand \
               ";" ::"l"(map),                                                                                       \
               "r"(x), "r"(y), "r"(z), "r"(source), "l"(policy)                                                      \
               : "memory")
  if constexpr (kHasCacheHint) GBI_TMA_STORE(".L2::cache_hint", ", %5");
  if constexpr (!kHasCacheHint) GBI_TMA_STORE("", "");
#undef GBI_TMA_STORE
}

GBI_INLINE void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last kPending store groups have read their shared memory. The block may exit after that.
template <int kPending>
GBI_INLINE void wait_tma_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

}  // namespace gbi
