// A block tile whose warps load their operands from a stage into registers, whether cp.async or TMA fills the stage.
#pragma once

#include <concepts>

#include "common/dtype.cuh"
#include "common/stage_layout.cuh"
#include "common/static_dispatch.cuh"
#include "mma/accumulators.cuh"

namespace gbi {

// The arithmetic of one warp. It also has accumulate_stage<Operands>(mma_a, mma_b, accumulators), which accumulates one
// stage in ascending K. If its Accumulators have set_tile(params, bounds, k, k_extent), that precedes each segment.
template <class Mma>
concept WarpMmaTraits = requires(gbi_gemm_params gemm, int operand, gbi_type type, int element_bytes, bool k_major) {
  typename Mma::Accumulators;
  typename Mma::InputTypes;
  requires Mma::kWarpM > 0 && Mma::kWarpN > 0;
  { Mma::kFamily } -> std::convertible_to<gbi_family>;
  { Mma::kArithmetic } -> std::convertible_to<gbi_arithmetic>;
  // How it reads mma_a (0) or mma_b (1) of an element type.
  { Mma::get_input_traits(operand, type) } -> std::same_as<gbi_input_traits>;
  // The padding that makes its loads free of bank conflicts.
  { Mma::get_padding(element_bytes, k_major) } -> std::same_as<int>;
  // Whether it addresses through StageLayout::add_offsets, and so needs no padding.
  { Mma::can_swizzle(k_major) } -> std::same_as<bool>;
  // One of kVariants pairs of types or semirings, which becomes Operands::kVariant.
  { Mma::get_variant(gemm) } -> std::same_as<int>;
  // It reads only a K-major mma_a, whose tile can have fewer than 8 rows.
  { Mma::kIsSmallM } -> std::convertible_to<bool>;
  // mma_a is packed weights, and mma_b is K-major. The variant includes the element type.
  { Mma::kReadsPackedWeights } -> std::convertible_to<bool>;
};

struct WarpMmaDefaults {
  static constexpr int kVariants = 1;
  static constexpr bool kIsSmallM = false, kReadsPackedWeights = false;

  GBI_CONSTEXPR static bool can_swizzle(bool) { return false; }
  GBI_INLINE static int get_variant(const gbi_gemm_params&) { return 0; }
};

template <WarpMmaTraits WarpMma_, int kWarpsM, int kWarpsN, int kBlockKBytes_, bool kMaySwizzle = true>
struct BlockMma {
  using WarpMma = WarpMma_;
  using Accumulators = typename WarpMma::Accumulators;
  using Acc = typename Accumulators::Acc;
  static constexpr int kWarps = kWarpsM * kWarpsN;
  static constexpr int kBlockM = kWarpsM * WarpMma::kWarpM, kBlockN = kWarpsN * WarpMma::kWarpN, kBlockNStep = kBlockN;
  static constexpr gbi_arithmetic kArithmetic = WarpMma::kArithmetic;
  static constexpr bool kReadsPackedWeights = WarpMma::kReadsPackedWeights;
  static constexpr int kBlockKBytes = kBlockKBytes_,
                       kRunningAccumulatorBytes = kWarps * Accumulators::kRunningAccumulatorBytes;

  static constexpr gbi_input_traits get_input_traits(int operand, gbi_type type) {
    return WarpMma::get_input_traits(operand, type);
  }

  GBI_INLINE static void initialize(Accumulators& accumulators, const gbi_gemm_params& params, const TileBounds& bounds,
                                    uint32_t k, uint32_t k_extent) {
    accumulators = {};
    if constexpr (requires { accumulators.set_tile(params, bounds, k, k_extent); })
      accumulators.set_tile(params, bounds, k, k_extent);
  }

  GBI_CONSTEXPR static StageLayout make_layout(int row_count, int element_bytes, bool k_major) {
    const int conflict_free_bytes = WarpMma::get_padding(element_bytes, k_major),
              swizzle = kMaySwizzle && WarpMma::can_swizzle(k_major) ? conflict_free_bytes : 0;
    return {row_count, kBlockKBytes, element_bytes, k_major, conflict_free_bytes - swizzle, swizzle};
  }

  GBI_INLINE static Coord get_warp_origin(int warp) {
    return {warp / kWarpsN * WarpMma::kWarpM, warp % kWarpsN * WarpMma::kWarpN};
  }

  GBI_INLINE static TileBounds get_warp_bounds(const TileBounds& tile, int warp) {
    return tile.get_subtile(get_warp_origin(warp).row, get_warp_origin(warp).col, WarpMma::kWarpM, WarpMma::kWarpN);
  }

  // The compile-time operand properties that WarpMma::accumulate_stage receives.
  template <gbi_type kType_, bool kMmaAKMajor, bool kMmaBKMajor, int kVariant_ = 0>
  struct Operands {
    static constexpr gbi_type kType = kType_;
    static constexpr int kVariant = kVariant_;
    static constexpr int kElementBytes = get_element_bytes(kType), kBlockK = kBlockKBytes / kElementBytes;
    GBI_CONSTEXPR static StageLayout get_mma_a_layout() { return make_layout(kBlockM, kElementBytes, kMmaAKMajor); }
    GBI_CONSTEXPR static StageLayout get_mma_b_layout() { return make_layout(kBlockN, kElementBytes, kMmaBKMajor); }

    GBI_INLINE static void accumulate_stage(const char* mma_a_stage, const char* mma_b_stage, int warp,
                                            Accumulators& accumulators) {
      const Coord origin = get_warp_origin(warp);
      if constexpr (kReadsPackedWeights) {
        mma_a_stage += origin.row / GBI_CHUNK_ROWS * (kBlockK / GBI_CHUNK_K) * accumulators.chunk_bytes;
      } else {
        mma_a_stage += get_mma_a_layout().get_offset(origin.row, 0);
      }
      WarpMma::template accumulate_stage<Operands>(
          mma_a_stage, mma_b_stage + get_mma_b_layout().get_offset(origin.col, 0), accumulators);
    }
  };

  // Calls body(Operands) for the problem's element type and major orders.
  template <class Body>
  GBI_INLINE static void dispatch_operands(const gbi_gemm_params& gemm, Body body) {
    // Without the attribute, a body that holds whole mainloops becomes a call, with its accumulators in local memory.
    static_switch<WarpMma::kVariants>(WarpMma::get_variant(gemm), [&](auto variant) __attribute__((always_inline)) {
      constexpr int kVariant = decltype(variant)::value;
      if constexpr (is_quantized(kArithmetic) || kReadsPackedWeights) {
        // Their fragments are loaded as 16-bit elements.
        body(Operands<GBI_F16, true, true, kVariant>{});
      } else {
        WarpMma::InputTypes::dispatch(gemm.mma_a_type, [&](auto type) {
          static_switch<4, 2 * WarpMma::kIsSmallM>(gemm.mma_a.k_major * 2 + gemm.mma_b.k_major, [&](auto majors) {
            body(Operands<decltype(type)::value, majors.value / 2, majors.value % 2, kVariant>{});
          });
        });
      }
    });
  }
};

}  // namespace gbi
