// The second parameter of the sm_90 GEMM kernel.
#pragma once

#include <cuda.h>

namespace gbi {

struct TensorMaps {
  CUtensorMap mma_a[2], mma_b[2], d;  // An operand's second map is its edge map.
};

}  // namespace gbi
