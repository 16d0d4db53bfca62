// Grid-stride kernels that write constants to memory. On sm_90 they use PDL.
#include "kernels/auxiliary.h"
#include "ptx/pdl.cuh"
#include "scheduler/grouped.cuh"

namespace gbi {
namespace {

__global__ void __launch_bounds__(kAuxiliaryThreads)
    fill_kernel(uint64_t* data, uint64_t pattern, uint64_t word_count) {
  wait_grid_dependency();
  launch_dependents();
  const uint64_t stride = uint64_t(gridDim.x) * kAuxiliaryThreads;
  for (uint64_t word = blockIdx.x * uint64_t(kAuxiliaryThreads) + threadIdx.x; word < word_count; word += stride)
    data[word] = pattern;
}

// Zeroes the rows of a dense matrix that follow those that GroupedScheduler covers.
__global__ void __launch_bounds__(kAuxiliaryThreads)
    zero_tail_rows_kernel(char* data, uint64_t row_bytes, const gbi_groups groups) {
  wait_grid_dependency();
  launch_dependents();
  const uint32_t first_row = count_grouped_rows(groups);
  const uint64_t bytes = (groups.limit - first_row) * row_bytes,
                 thread_index = blockIdx.x * uint64_t(kAuxiliaryThreads) + threadIdx.x;
  data += first_row * row_bytes;
  const uint64_t head_bytes = min(-reinterpret_cast<uintptr_t>(data) % 16, bytes),
                 vector_count = (bytes - head_bytes) / 16;
  if (thread_index < head_bytes) data[thread_index] = 0;
  for (uint64_t vector = thread_index; vector < vector_count; vector += uint64_t(gridDim.x) * kAuxiliaryThreads)
    reinterpret_cast<uint4*>(data + head_bytes)[vector] = {};
  if (head_bytes + 16 * vector_count + thread_index < bytes) data[head_bytes + 16 * vector_count + thread_index] = 0;
}

}  // namespace

const void* get_fill_kernel() { return reinterpret_cast<const void*>(fill_kernel); }
const void* get_zero_tail_rows_kernel() { return reinterpret_cast<const void*>(zero_tail_rows_kernel); }

}  // namespace gbi
