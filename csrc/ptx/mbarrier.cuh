// The mbarrier operations that cuda::ptx lacks.
#pragma once

#include <cuda/ptx>

#include "ptx/shared_memory.cuh"

namespace gbi {

namespace ptx = cuda::ptx;

GBI_INLINE void wait_mbarrier(uint64_t& barrier, uint32_t phase) {
  while (!ptx::mbarrier_try_wait_parity(&barrier, phase)) {
  }
}

// Arrives at `barrier` in the cluster's block `rank`. cuda::ptx offers this only at cluster scope, whose fence would
// wait for the thread's global stores. No data passes from consumer to producer, so no cluster-scope release is needed.
GBI_INLINE void arrive_remote_mbarrier(uint64_t& barrier, uint32_t rank) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(get_shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

}  // namespace gbi
