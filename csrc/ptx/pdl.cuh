// Programmatic dependent launch (PDL): `griddepcontrol`.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// Each thread calls this before its first global memory access. Only the sm_90 image is launched with PDL.
GBI_INLINE void wait_grid_dependency() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start its prologue. Its wait_grid_dependency still waits for this kernel's writes.
GBI_INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace gbi
