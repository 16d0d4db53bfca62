// Prefetches into L1 and L2, and cache policies.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

GBI_INLINE void prefetch_l2(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

GBI_INLINE uint64_t create_evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

GBI_INLINE void prefetch_l1(const char* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Needs sm_90. `address` and `bytes` are multiples of 16.
GBI_INLINE void prefetch_l2_bulk(uintptr_t address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

}  // namespace gbi
