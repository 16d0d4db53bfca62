// Aligned vectors of elements, and a thread's slice of a matrix.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T data[kCount];
};

template <class T>
using Vector4 = Vector<T, 4>;

template <class Acc, int kVectorCount, class Body>
GBI_INLINE void for_each_value(Vector4<Acc> (&vectors)[kVectorCount], Body body) {
#pragma unroll
  for (int i = 0; i < 4 * kVectorCount; ++i) body(vectors[i / 4].data[i % 4], i / 4, i % 4);
}

// Vector v of a thread starts at (outer + v * outer_step, inner). Its element i is in bounds if v * outer_step <
// outer_extent and i < inner_extent.
struct ThreadSlice {
  uint32_t batch, outer, inner;
  int outer_step, outer_extent, inner_extent;
};

// The slice of one 4-element vector, by its index among all the vectors of a batch of matrices.
GBI_INLINE ThreadSlice locate_vector(uint64_t index, uint32_t batch_count, uint32_t outer_extent,
                                     uint32_t inner_extent) {
  const uint64_t vectors_per_row = (inner_extent + 3) / 4, outer = index / vectors_per_row;
  const uint32_t batch = batch_count > 1 ? outer / outer_extent : 0, inner = (index - outer * vectors_per_row) * 4;
  return {batch, uint32_t(outer) - batch * outer_extent, inner, 1, 1, int(inner_extent - inner)};
}

}  // namespace gbi
