// Lookup in the table of GEMM kernels.
#pragma once

#include "kernels/kernel_entry.h"

namespace gbi {

// Null if `id` is not below gbi_get_kernel_count().
const KernelEntry* find_kernel(uint32_t id);

}  // namespace gbi
