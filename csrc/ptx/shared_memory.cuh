// Shared-memory addresses, loads and stores.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

GBI_INLINE uint32_t get_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Without the shuffle, ptxas rematerializes this address from a slow special register inside the inner loops.
GBI_INLINE char* make_uniform_shared_pointer(uint32_t address) {
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(kFullWarpMask, address, 0)));
}

// Without volatile, the compiler sinks each load to its store, behind a branch.
GBI_INLINE void load_shared_volatile(uint32_t address, uint4& value) {
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
}

GBI_INLINE void load_shared_volatile(uint32_t address, uint16_t& value) {
  asm volatile("ld.volatile.shared.b16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
}

GBI_INLINE void store_shared_zero_vector(uint32_t address) {
  asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(address) : "memory");
}

}  // namespace gbi
