// The WarpMma for exact int8, int4 and 1-bit sums through `mma.sync`. Their fragments have the shared-memory layout of
// the 16-bit types.
#pragma once

#include "mma/tensor_op.cuh"

namespace gbi {

template <int kWarpM, int kWarpN>
struct IntegerMma : TensorOpMma<float, kWarpM, kWarpN> {
  using Base = TensorOpMma<float, kWarpM, kWarpN>;
  using InputTypes = TypeList<GBI_U8>;
  static constexpr gbi_arithmetic kArithmetic = GBI_INTEGER;
  static constexpr int kVariants = 10;

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    if (!TypeList<GBI_S8, GBI_U8, GBI_S4, GBI_U4, GBI_B1, GBI_BOOL>::contains(type)) return {};
    return make_input_traits(type == GBI_BOOL ? GBI_B1 : type, GBI_K_MAJOR_BY_REPACK);
  }

  GBI_INLINE static int get_variant(const gbi_gemm_params& gemm) {
    if (gemm.mma_a_type == GBI_B1) return 8 + gemm.uses_xor;
    return (gemm.mma_a_type >= GBI_S4) * 4 + !is_signed(gemm.mma_a_type) * 2 + !is_signed(gemm.mma_b_type);
  }

  template <class Operands>
  GBI_INLINE static void multiply(float* d, const uint32_t* a, const uint32_t* b) {
    int sums[] = {__float_as_int(d[0]), __float_as_int(d[1]), __float_as_int(d[2]), __float_as_int(d[3])};
    mma_sync_integer<Operands::kVariant>(sums, a, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = __int_as_float(sums[i]);
  }

  template <class Operands>
  GBI_INLINE static void accumulate_stage(const char* mma_a, const char* mma_b,
                                          typename Base::Accumulators& accumulators) {
    Base::template accumulate_stage<Operands, IntegerMma>(mma_a, mma_b, accumulators);
  }
};

}  // namespace gbi
