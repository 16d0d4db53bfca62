// The WarpMma for the Split mode: both f32 operands are split into bf16 pieces in registers, for `mma.sync`.
#pragma once

#include "common/bf16x3.cuh"
#include "mma/tensor_op.cuh"

namespace gbi {

// Tensor cores before sm_90 are slower, and subtraction on them is untested.
#if __CUDA_ARCH__ >= 900
constexpr SplitScope kSplitScope = SplitScope::kTensorCore;
#else
constexpr SplitScope kSplitScope = SplitScope::kWarp;
#endif

template <int kWarpM, int kWarpN>
struct Bf16x3Mma : TensorOpMma<float, kWarpM, kWarpN> {
  using Base = TensorOpMma<float, kWarpM, kWarpN>;
  using Base::kMmaTilesN, Base::kMmaTilesM;
  using InputTypes = TypeList<GBI_F32>;
  static constexpr gbi_arithmetic kArithmetic = GBI_SPLIT;

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    if (!InputTypes::contains(type)) return {};
    return make_input_traits(type);
  }

  GBI_CONSTEXPR static bool can_swizzle(bool) { return true; }
  GBI_CONSTEXPR static int get_padding(int, bool k_major) { return get_split_padding(k_major); }

  struct Accumulators : Base::Accumulators {
    int row_count, col_count;
    bool swap_ab;

    GBI_INLINE void set_tile(const gbi_gemm_params& params, const TileBounds& bounds, uint32_t, uint32_t) {
      row_count = bounds.row_count, col_count = bounds.col_count, swap_ab = params.swap_ab;
    }
  };

  using MmaAPieces = uint32_t[kPieces][4 * kSplitMmaSteps];
  using MmaBPieces = uint32_t[kMmaTilesN][kPieces][2 * kSplitMmaSteps];
  using Fragment = float[4 * kMmaTilesN];

  template <class Operands>
  GBI_INLINE static void accumulate_stage(const char* mma_a, const char* mma_b, Accumulators& accumulators) {
    constexpr StageLayout kMmaALayout = Operands::get_mma_a_layout();
    MmaBPieces b;
#pragma unroll
    for (int i = 0; i < kMmaTilesM; ++i) {
      MmaAPieces a;
      split_mma_a<Operands>(mma_a + kMmaALayout.get_offset(16 * i, 0), accumulators.row_count - 16 * i, a);
      // The larger split comes first, while registers are available for it.
      if (i == 0) split_mma_b<Operands>(mma_b, accumulators.col_count, b);
      Fragment partial_sums;
      multiply_pieces(a, b, accumulators.swap_ab, partial_sums);
#pragma unroll
      for (int j = 0; j < 4 * kMmaTilesN; ++j) accumulators.values[i][j] += partial_sums[j];
    }
  }

  template <class Operands>
  GBI_INLINE static void split_mma_a(const char* mma_tile, int row_count, MmaAPieces& a) {
    static_assert(Operands::kBlockK == kSplitBlockK, "block_k must equal kSplitBlockK");
    split_fragments<Operands::get_mma_a_layout(), 2, kSplitScope>(mma_tile, row_count, a);
  }

  template <class Operands>
  GBI_INLINE static void split_mma_b(const char* stage, int col_count, MmaBPieces& b) {
    constexpr StageLayout kMmaBLayout = Operands::get_mma_b_layout();
#pragma unroll
    for (int j = 0; j < kMmaTilesN; ++j)
      split_fragments<kMmaBLayout, 1, kSplitScope>(stage + kMmaBLayout.get_offset(8 * j, 0), col_count - 8 * j, b[j]);
  }

  // Accumulates one K block, starting from +0.
  GBI_INLINE static void multiply_pieces(const MmaAPieces& a, const MmaBPieces& b, bool swap_ab,
                                         Fragment& partial_sums) {
#pragma unroll
    for (float& value : partial_sums) value = 0;
    static_switch<2>(swap_ab, [&](auto is_swapped) {
#pragma unroll
      for (int index = 0; index < kPieceProducts * kSplitMmaSteps * kMmaTilesN; ++index) {
        const int product = index / kMmaTilesN / kSplitMmaSteps, step = index / kMmaTilesN % kSplitMmaSteps,
                  j = index % kMmaTilesN;
        mma_sync<GBI_BF16>(partial_sums + 4 * j, a[get_piece_index(!is_swapped.value, product)] + 4 * step,
                           b[j][get_piece_index(is_swapped.value, product)] + 2 * step);
      }
    });
  }
};

}  // namespace gbi
