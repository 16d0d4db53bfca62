// The WarpMma for Widened fp8: operands are upcast in registers and multiplied by the f16 `mma.sync`.
#pragma once

#include "common/block_scales.cuh"
#include "common/convert.cuh"
#include "mma/tensor_op.cuh"

namespace gbi {

template <int kWarpM, int kWarpN>
struct Fp8UpcastMma : TensorOpMma<float, kWarpM, kWarpN> {
  using Base = TensorOpMma<float, kWarpM, kWarpN>;
  using Base::kMmaTilesN, Base::kMmaTilesM;
  using InputTypes = TypeList<GBI_E4M3, GBI_E5M2>;
  static constexpr gbi_arithmetic kArithmetic = GBI_WIDENED_FP8;
  static constexpr int kVariants = 4;

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    if (!InputTypes::contains(type)) return {};
    return make_input_traits(type, GBI_K_MAJOR_BY_REPACK);
  }

  GBI_CONSTEXPR static bool can_swizzle(bool) { return false; }

  GBI_INLINE static int get_variant(const gbi_gemm_params& gemm) {
    return (gemm.mma_a_type - GBI_E4M3) * 2 + gemm.mma_b_type - GBI_E4M3;
  }

  // The accumulators also track the position of their block scales.
  struct Accumulators : Base::Accumulators {
    const gbi_gemm_params* gemm;
    TileBounds bounds;
    uint32_t k, k_end;

    GBI_INLINE void set_tile(const gbi_gemm_params& params, const TileBounds& warp_bounds, uint32_t first_k,
                             uint32_t k_extent) {
      gemm = &params, bounds = warp_bounds, k = first_k, k_end = first_k + k_extent;
    }

    // A block past `k_end` is all zeros, so it gets a scale of 1.
    GBI_INLINE float load_scale(const gbi_block_scales& scales, uint32_t row) const {
      if (!scales.data || k >= k_end) return 1;
      return scales.data[get_element_offset(scales, bounds.batch, row, k / kScaleBlockK)];
    }
  };

  template <class Operands>
  GBI_INLINE static void accumulate_stage(const char* mma_a, const char* mma_b, Accumulators& accumulators) {
    constexpr StageLayout kMmaALayout = Operands::get_mma_a_layout(), kMmaBLayout = Operands::get_mma_b_layout();
    constexpr int kBlockPairs = kScaleBlockK / 2;
    const int lane = reload_lane_id();
    const auto load = [](const char* pair, bool is_e5m2) {
      return upcast_fp8_pair(*reinterpret_cast<const uint16_t*>(pair), is_e5m2 ? GBI_E5M2 : GBI_E4M3);
    };
#pragma unroll 1
    for (int block = 0; block < Operands::kBlockK; block += kBlockPairs, accumulators.k += kScaleBlockK) {
      const TileBounds& bounds = accumulators.bounds;
      float a_scales[2 * kMmaTilesM], b_scales[2 * kMmaTilesN], block_sums[kMmaTilesM][4 * kMmaTilesN] = {};
#pragma unroll
      for (int i = 0; i < 2 * kMmaTilesM; ++i)
        a_scales[i] = accumulators.load_scale(accumulators.gemm->mma_a_scales,
                                              bounds.row + min(lane / 4 + 8 * i, bounds.row_count - 1));
#pragma unroll
      for (int j = 0; j < 2 * kMmaTilesN; ++j)
        b_scales[j] = accumulators.load_scale(accumulators.gemm->mma_b_scales,
                                              bounds.col + min(lane % 4 * 2 + j % 2 + j / 2 * 8, bounds.col_count - 1));

#pragma unroll 4
      for (int k = block; k < block + kBlockPairs; k += 8) {
        uint32_t a[kMmaTilesM][4], b[2 * kMmaTilesN];
#pragma unroll
        for (int i = 0; i < 4 * kMmaTilesM; ++i)
          a[i / 4][i % 4] =
              load(mma_a + kMmaALayout.get_a_element_offset(lane, i % 4) + kMmaALayout.get_offset(i / 4 * 16, k),
                   Operands::kVariant & 2);
#pragma unroll
        for (int j = 0; j < 2 * kMmaTilesN; ++j)
          b[j] = load(mma_b + kMmaBLayout.get_b_element_offset(lane, j % 2) + kMmaBLayout.get_offset(j / 2 * 8, k),
                      Operands::kVariant & 1);
#pragma unroll
        for (int index = 0; index < kMmaTilesM * kMmaTilesN; ++index)
          mma_sync<GBI_F16>(block_sums[index / kMmaTilesN] + index % kMmaTilesN * 4, a[index / kMmaTilesN],
                            b + index % kMmaTilesN * 2);
      }
#pragma unroll
      for (int index = 0; index < kMmaTilesM * 4 * kMmaTilesN; ++index) {
        const int i = index / (4 * kMmaTilesN), j = index % (4 * kMmaTilesN);
        accumulators.values[i][j] =
            fma(a_scales[2 * i + j / 2 % 2] * b_scales[j / 4 * 2 + j % 2], block_sums[i][j], accumulators.values[i][j]);
      }
    }
  }
};

}  // namespace gbi
