// Selects the row-reduction kernel for a launch.
#pragma once

#include "gbi_reduce.h"

namespace gbi {

struct ReduceKernel {
  const void* function;
  uint32_t shared_bytes_per_thread;
};

ReduceKernel find_reduce_kernel(const gbi_reduce& params);

}  // namespace gbi
