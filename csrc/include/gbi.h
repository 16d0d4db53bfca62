// The ABI between the Rust host and the kernels, and the root header for bindgen. It is private to gemm-bi: callers
// validate, plan and lower every problem first, and nothing here checks a shape. No call throws, prints or aborts.
//
// Kernels compute mma_a * mma_b^T, where mma_a is M by K and mma_b is N by K. These are the MMA instruction's operands:
// with `swap_ab`, mma_a is the caller's B and mma_b is the caller's A. The epilogue addresses its matrices by an outer
// index and an inner index, which is the contiguous one in D.
#ifndef GBI_H
#define GBI_H

#include "gbi_epilogue.h"
#include "gbi_fixed_point.h"
#include "gbi_kernel_traits.h"
#include "gbi_launch.h"
#include "gbi_list_table.h"
#include "gbi_operands.h"
#include "gbi_reduce.h"
#include "gbi_runtime.h"
#include "gbi_types.h"
#include "gbi_weights.h"

#endif
