// Stores a warp tile of mma.sync accumulators from registers, when the epilogue only rounds them. Each group of four
// lanes writes one 32-byte sector.
#pragma once

#include "epilogue/global_memory.cuh"
#include "epilogue/operators.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/thread.cuh"

namespace gbi::sm80 {

template <class WarpMma>
class DirectStore {
 public:
  // `params` is the launch's, and `gemm` the tile's problem.
  GBI_INLINE static bool is_supported(const gbi_gemm_params& params, const gbi_gemm_params& gemm,
                                      const TileBounds& bounds, Segment segment) {
    const gbi_epilogue& epilogue = gemm.epilogue;
    const bool only_rounds =
        params.has_identity_epilogue && segment.is_first && segment.is_last && !epilogue.bias.data &&
        !epilogue.pre_activation.data && epilogue.activation == GBI_IDENTITY &&
        (!kIsInteger || (has_integer_output<WarpMma::kArithmetic>(epilogue) && !epilogue.scales[0].data));
    const bool has_whole_vectors = gemm.d_is_m_major
                                       ? !is_32_bit(epilogue.d.type) && bounds.row_count == WarpMma::kWarpM
                                       : bounds.col_count == WarpMma::kWarpN;
    return only_rounds && has_whole_vectors && epilogue.d.vector_length >= 4;
  }

  GBI_INLINE static void store(const gbi_gemm_params& gemm, const typename WarpMma::Accumulators& accumulators,
                               const TileBounds& bounds) {
    const gbi_matrix& d = gemm.epilogue.d;
    const TileBounds tile = bounds.transpose_if(gemm.d_is_m_major);
    const int lane = reload_lane_id(), outer_extent = tile.row_count - lane / 4;
    const int64_t offset = tile.partial * gemm.scheduler.partial_stride + tile.batch * d.batch_stride +
                           (tile.row + lane / 4) * d.outer_stride + tile.col;
    if (kIsInteger || is_32_bit(d.type)) {
      store_32_bit(static_cast<float*>(d.data) + offset + lane % 4 * 2, d.outer_stride, outer_extent, accumulators);
      return;
    }
    uint16_t* origin = static_cast<uint16_t*>(d.data) + offset + lane % 2 * 8 + lane / 2 % 2 * 4;
    static_switch<GBI_F16 + 1, GBI_BF16>(d.type, [&](auto type) {
      static_switch<2>(gemm.d_is_m_major, [&](auto is_m_major) {
        store_16_bit<gbi_type(type.value), is_m_major.value>(origin, d.outer_stride, outer_extent, accumulators);
      });
    });
  }

 private:
  using Accumulators = typename WarpMma::Accumulators;
  static constexpr bool kIsInteger = WarpMma::kArithmetic == GBI_INTEGER;

  // Two adjacent columns of the 8 by 8 block at (block_row, block_col). The contract adds +0 to a float.
  GBI_INLINE static float2 get_pair(const Accumulators& accumulators, int block_row, int block_col) {
    const float* pair = accumulators.values[block_row / 2] + 4 * block_col + block_row % 2 * 2;
    return kIsInteger ? float2{pair[0], pair[1]} : float2{pair[0] + 0.0f, pair[1] + 0.0f};
  }

  GBI_INLINE static void store_32_bit(float* row, int64_t stride, int outer_extent, const Accumulators& accumulators) {
#pragma unroll
    for (int outer = 0; outer < WarpMma::kWarpM / 8; ++outer, row += 8 * stride) {
#pragma unroll
      for (int inner = 0; inner < WarpMma::kWarpN / 8; ++inner) {
        if (8 * outer < outer_extent)
          *reinterpret_cast<float2*>(row + 8 * inner) = get_pair(accumulators, outer, inner);
      }
    }
  }

  template <gbi_type kType, bool kIsMMajor>
  GBI_INLINE static void store_16_bit(uint16_t* row, int64_t stride, int outer_extent,
                                      const Accumulators& accumulators) {
    const bool is_odd = reload_lane_id() % 2;
    const auto round_block = [&](int outer, int inner) {
      const float2 pair = kIsMMajor ? get_pair(accumulators, inner, outer) : get_pair(accumulators, outer, inner);
      const uint32_t rounded = round_pair<kType>(pair.x, pair.y);
      return kIsMMajor ? transpose_fragment(rounded) : rounded;
    };
#pragma unroll
    for (int outer = 0; outer < (kIsMMajor ? WarpMma::kWarpN : WarpMma::kWarpM) / 8; ++outer, row += 8 * stride) {
#pragma unroll
      for (int inner = 0; inner < (kIsMMajor ? WarpMma::kWarpM : WarpMma::kWarpN) / 8; inner += 2) {
        // An even lane gets four elements of the first block, and an odd lane four of the second.
        const uint32_t first = round_block(outer, inner), second = round_block(outer, inner + 1),
                       received = __shfl_xor_sync(kFullWarpMask, is_odd ? first : second, 1);
        if (8 * outer < outer_extent)
          *reinterpret_cast<uint2*>(row + 8 * inner) = is_odd ? uint2{received, second} : uint2{first, received};
      }
    }
  }
};

}  // namespace gbi::sm80
