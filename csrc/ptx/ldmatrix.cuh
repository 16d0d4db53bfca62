// `ldmatrix`, `stmatrix` and `movmatrix`: 8 by 8 matrices of 16-bit elements in the layout of MMA fragments.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// Loads kMatrices (2 or 4) matrices, so that each lane holds two elements that are adjacent along K.
template <bool kKMajor, int kMatrices>
GBI_INLINE void ldmatrix(uint32_t address, uint32_t* registers) {
#define GBI_LDMATRIX(suffix)                                                                      \
  if constexpr (kMatrices == 4) {                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];"     \
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3]) \
                 : "r"(address)                                                                   \
                 : "memory");                                                                     \
  } else {                                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" suffix ".shared.b16 {%0, %1}, [%2];"             \
                 : "=r"(registers[0]), "=r"(registers[1])                                         \
                 : "r"(address)                                                                   \
                 : "memory");                                                                     \
  }
  if constexpr (kKMajor) {
    GBI_LDMATRIX("")
  } else {
    GBI_LDMATRIX(".trans")
  }
#undef GBI_LDMATRIX
}

// Transposes the matrix of which each lane holds one fragment register.
GBI_INLINE uint32_t transpose_fragment(uint32_t fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// Stores four matrices. Each register holds two 16-bit elements.
template <bool kTranspose>
GBI_INLINE void stmatrix(uint32_t address, float r0, float r1, float r2, float r3) {
#define GBI_STMATRIX(suffix)                                                                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(r0), \
               "f"(r1), "f"(r2), "f"(r3)                                                                             \
               : "memory")
  if constexpr (kTranspose) GBI_STMATRIX(".trans");
  if constexpr (!kTranspose) GBI_STMATRIX("");
#undef GBI_STMATRIX
}

}  // namespace gbi
