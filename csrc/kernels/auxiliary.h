// The kernels that run before or after a GEMM kernel.
#pragma once

#include "gbi.h"

namespace gbi {

constexpr int kAuxiliaryThreads = 256;

const void* get_split_k_reduce_kernel(gbi_arithmetic arithmetic);
const void* get_repack_kernel(gbi_repack_kind kind, const gbi_repack_operand& operand);
const void* get_pack_weights_kernel();
const void* get_dequantize_kernel(const gbi_packed_weights& weights);
const void* get_elementwise_kernel(gbi_type accumulator);
const void* get_fill_kernel();
const void* get_zero_tail_rows_kernel();
const void* get_segment_table_kernel();
const void* get_list_table_kernel();

}  // namespace gbi
