// `cp.async`: asynchronous copies from global to shared memory.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

GBI_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kBytes>
GBI_INLINE void cp_async(uint32_t destination, const char* source) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(destination), "l"(source), "n"(kBytes) : "memory");
  }
}

// If `index` < `count`, copies 16 bytes.
GBI_INLINE void cp_async_if_less(uint32_t destination, const char* source, int index, int count) {
  asm volatile(
      "{.reg .pred p; setp.lt.s32 p, %2, %3; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(destination),
      "l"(source), "r"(index), "r"(count)
      : "memory");
}

// Unless `is_in_bounds`, writes zeros and does not read `source`.
template <int kBytes>
GBI_INLINE void cp_async_zero_fill(uint32_t destination, const char* source, bool is_in_bounds) {
#define GBI_COPY(kind)                                                                                            \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %3, 0; cp.async." kind " [%0], [%1], %2, p; }" ::"r"(destination), \
               "l"(source), "n"(kBytes), "r"(int(is_in_bounds))                                                   \
               : "memory")
  if constexpr (kBytes == 16) {
    GBI_COPY("cg.shared.global.L2::128B");
  } else {
    GBI_COPY("ca.shared.global");
  }
#undef GBI_COPY
}

// If `index` < `count`, copies `source_bytes` (0 or 4) and zero-fills the rest of the word.
GBI_INLINE void cp_async_word_if_less(uint32_t destination, const float* source, uint32_t source_bytes, int index,
                                      int count) {
  asm volatile(
      "{.reg .pred p; setp.lt.s32 p, %3, %4; @p cp.async.ca.shared.global [%0], [%1], 4, %2;}" ::"r"(destination),
      "l"(source), "r"(source_bytes), "r"(index), "r"(count)
      : "memory");
}

template <int kPending>
GBI_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

GBI_INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives at the mbarrier when the thread's earlier copies complete. Its expected count must include this arrival.
GBI_INLINE void cp_async_arrive_mbarrier(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

}  // namespace gbi
