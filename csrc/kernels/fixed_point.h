// The kernels of the FixedPoint mode.
#pragma once

#include "kernels/auxiliary.h"

namespace gbi {

const void* get_slice_kernel(const gbi_slice& params);
const void* get_combine_kernel(gbi_product_layout product_layout);
const void* get_row_ends_kernel();
// The twin of an int8 wgmma kernel that combines slice products in its epilogue, or null.
const void* find_fused_kernel(gbi_slice_fusion fusion, const gbi_kernel_traits& traits);

}  // namespace gbi
