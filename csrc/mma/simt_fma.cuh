// The WarpMma for the Strict mode: one fma per K index on a register tile. The semirings reuse its loop.
#pragma once

#include "common/convert.cuh"
#include "mma/block_mma.cuh"
#include "ptx/thread.cuh"

namespace gbi {

// A lane's elements along M or N, in groups of up to four. They interleave with the other lanes' if the operand is
// K-major, and are adjacent otherwise, so that the loads are vectorized and free of bank conflicts in both cases.
template <int kCount, int kLanes>
struct ThreadAxis {
  static constexpr int kGroupSize = kCount < 4 ? kCount : 4, kGroups = kCount / kGroupSize,
                       kGroupSpan = kGroupSize * kLanes;

  GBI_INLINE static int get_index(bool k_major, int lane, int value) {
    return k_major ? lane + value * kLanes : lane * kGroupSize + value;
  }

  // Loads kStepK K indices of one group.
  template <gbi_type kType, StageLayout kLayout, class Acc, int kStepK>
  GBI_INLINE static void load(const char* stage, int lane, int group, Acc (&values)[kGroupSize][kStepK]) {
    using Stored = std::conditional_t<kLayout.element_bytes == 1, uint8_t,
                                      std::conditional_t<kLayout.element_bytes == 2, uint16_t, Acc>>;
    constexpr int kVectorLength = kLayout.k_major ? kStepK : kGroupSize,
                  kVectorCount = kGroupSize * kStepK / kVectorLength;
    constexpr StageLayout kLocalLayout = kLayout;
    stage += kLocalLayout.get_offset(get_index(kLayout.k_major, lane, 0) + group * kGroupSpan, 0);
#pragma unroll
    for (int vector = 0; vector < kVectorCount; ++vector) {
      const auto stored = *reinterpret_cast<const Vector<Stored, kVectorLength>*>(
          stage + (kLayout.k_major ? kLocalLayout.get_offset(vector * kLanes, 0) : kLocalLayout.get_offset(0, vector)));
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        Acc& value =
            kLayout.k_major ? values[vector % kGroupSize][i % kStepK] : values[i % kGroupSize][vector % kStepK];
        if constexpr (kType == GBI_BF16 && kVectorLength > 1) {
          uint32_t pair;
          memcpy(&pair, &stored.data[i & ~1], sizeof(pair));
          value = __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
        } else if constexpr (kLayout.element_bytes == 2) {
          value = upcast_16_bit(stored.data[i], kType);
        } else if constexpr (kLayout.element_bytes == 1) {
          value = upcast_byte(stored.data[i], kType);
        } else {
          value = stored.data[i];
        }
      }
    }
  }
};

template <class Acc_, int kThreadM, int kThreadN, int kUnroll, bool kIsSingleRow = false>
struct SimtFma : WarpMmaDefaults {
  // A warp is 4 lanes along M by 8 along N, unless kIsSingleRow. Lanes that differ in bit 0 share a column and lanes
  // that differ in bit 1 share a row, which halves the shared-memory wavefronts of a 16-byte load.
  static constexpr int kLanesM = kIsSingleRow ? 1 : 4, kLanesN = kWarpSize / kLanesM;
  GBI_INLINE static int get_lane_m(int lane) { return kIsSingleRow ? 0 : lane % 2 + lane / 16 * 2; }
  GBI_INLINE static int get_lane_n(int lane) { return kIsSingleRow ? lane : lane / 2 % 8; }

  using InputTypes = FloatTypes<Acc_>;
  using AxisM = ThreadAxis<kThreadM, kLanesM>;
  using AxisN = ThreadAxis<kThreadN, kLanesN>;
  static constexpr int kWarpM = kThreadM * kLanesM, kWarpN = kThreadN * kLanesN;
  static constexpr bool kIsF64 = sizeof(Acc_) == 8;
  static constexpr gbi_family kFamily = GBI_SIMT;
  static constexpr gbi_arithmetic kArithmetic = kIsF64 ? GBI_FMA_64 : GBI_FMA_32;

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    if (!InputTypes::contains(type)) return {};
    return make_input_traits(type);
  }

  // Each pair of groups is one epilogue subtile.
  struct Accumulators : WarpAccumulators<Acc_, AxisM::kGroups, AxisM::kGroupSpan, kWarpN, AxisN::kGroupSpan> {
    GBI_INLINE static Coord get_coord(const gbi_gemm_params& gemm, int lane, int value) {
      return {AxisM::get_index(gemm.mma_a.k_major, get_lane_m(lane), value / AxisN::kGroupSize),
              AxisN::get_index(gemm.mma_b.k_major, get_lane_n(lane), value % AxisN::kGroupSize)};
    }
  };

  GBI_CONSTEXPR static int get_padding(int, bool k_major) { return k_major ? 16 : 0; }

  template <class Operands>
  GBI_INLINE static void accumulate_stage(const char* mma_a, const char* mma_b, Accumulators& accumulators) {
    accumulate_stage_with<Operands>(mma_a, mma_b, accumulators,
                                    [](Acc_ a, Acc_ b, Acc_ accumulator) { return fma(a, b, accumulator); });
  }

  // Each iteration covers kStepK K indices.
  template <class Operands, int kStepK = 16 / sizeof(Acc_), class Accumulate>
  GBI_INLINE static void accumulate_stage_with(const char* mma_a, const char* mma_b, Accumulators& accumulators,
                                               Accumulate accumulate) {
    constexpr StageLayout kMmaALayout = Operands::get_mma_a_layout(), kMmaBLayout = Operands::get_mma_b_layout();
    const int lane = reload_lane_id();
#pragma unroll kUnroll
    for (int k = 0; k < Operands::kBlockK; k += kStepK) {
      Acc_ a[AxisM::kGroups][AxisM::kGroupSize][kStepK], b[AxisN::kGroups][AxisN::kGroupSize][kStepK];
#pragma unroll
      for (int group = 0; group < AxisM::kGroups; ++group) {
        AxisM::template load<Operands::kType, kMmaALayout>(mma_a + kMmaALayout.get_offset(0, k), get_lane_m(lane),
                                                           group, a[group]);
      }
#pragma unroll
      for (int group = 0; group < AxisN::kGroups; ++group) {
        AxisN::template load<Operands::kType, kMmaBLayout>(mma_b + kMmaBLayout.get_offset(0, k), get_lane_n(lane),
                                                           group, b[group]);
      }
#pragma unroll
      for (int step = 0; step < kStepK; ++step) {
#pragma unroll
        for (int i = 0; i < kThreadM; ++i) {
#pragma unroll
          for (int serpentine_index = 0; serpentine_index < kThreadN; ++serpentine_index) {
            // Serpentine order keeps an operand in the register reuse cache at the end of each row.
            const int j = i % 2 ? kThreadN - 1 - serpentine_index : serpentine_index;
            const int mma_index = i / AxisM::kGroupSize, row = i % AxisM::kGroupSize, subtile = j / AxisN::kGroupSize,
                      col = j % AxisN::kGroupSize;
            Acc_& accumulator =
                accumulators.values[mma_index][subtile * Accumulators::kSubtileValues + row * AxisN::kGroupSize + col];
            accumulator = accumulate(a[mma_index][row][step], b[subtile][col][step], accumulator);
          }
        }
      }
    }
  }
};

}  // namespace gbi
