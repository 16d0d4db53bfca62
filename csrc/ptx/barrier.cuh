// Named barriers (`barrier.sync`, `barrier.arrive`).
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// A named barrier that completes once kThreads threads have waited or arrived at it.
template <int kThreads>
GBI_INLINE void sync_named_barrier(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
GBI_INLINE void arrive_named_barrier(int barrier) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Waits for all threads of the block, which may call this from different instructions.
template <int kBarrier>
GBI_INLINE void sync_block() {
  asm volatile("barrier.sync %0;" ::"n"(kBarrier) : "memory");
}

}  // namespace gbi
