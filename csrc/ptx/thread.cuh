// Thread, lane and warp indices, and `elect.sync`.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

GBI_INLINE int get_lane_id() { return threadIdx.x % kWarpSize; }

// A volatile read, so that the compiler cannot hoist derived values and keep them in registers through a mainloop.
GBI_INLINE int reload_thread_id() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 1024;
}

GBI_INLINE int reload_lane_id() { return reload_thread_id() % kWarpSize; }
GBI_INLINE int reload_warp_id() { return reload_thread_id() / kWarpSize; }

// The shuffle tells the compiler that the result is warp-uniform.
GBI_INLINE int get_warp_id() { return __shfl_sync(kFullWarpMask, threadIdx.x / kWarpSize, 0); }

// Needs sm_90. Unlike a test of the lane index, this lets the compiler keep the guarded code in uniform registers.
GBI_INLINE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

}  // namespace gbi
