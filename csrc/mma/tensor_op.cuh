// The WarpMma for bf16, f16, tf32 and f64: `ldmatrix` or scalar loads, then `mma.sync`.
#pragma once

#include "mma/block_mma.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma_sync.cuh"
#include "ptx/thread.cuh"

namespace gbi {

// Rounds to tf32, to nearest even. The MMA ignores the 13 low bits, so a NaN must keep a high mantissa bit.
GBI_INLINE uint32_t convert_operand(uint32_t f32) {
  return isnan(__uint_as_float(f32)) ? 0x7FFFFFFF : f32 + 0xFFF + (f32 >> 13 & 1);
}

GBI_INLINE double convert_operand(double value) { return value; }

template <class Acc, int kWarpM_, int kWarpN_>
struct TensorOpMma : WarpMmaDefaults {
  using InputTypes = FloatTypes<Acc>;
  static constexpr int kWarpM = kWarpM_, kWarpN = kWarpN_, kMmaTilesM = kWarpM / 16, kMmaTilesN = kWarpN / 8;
  static constexpr bool kIsF64 = sizeof(Acc) == 8;
  static constexpr gbi_family kFamily = GBI_PORTABLE;
  static constexpr gbi_arithmetic kArithmetic = kIsF64 ? GBI_FMA_64 : GBI_TENSOR;

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    if (!InputTypes::contains(type)) return {};
    return make_input_traits(type, type == GBI_F32 ? GBI_K_MAJOR_PREFERRED : GBI_ANY_MAJOR);
  }

  struct Accumulators : WarpAccumulators<Acc, kMmaTilesM, 16, kWarpN, kMaxSubtileN> {
    GBI_INLINE static Coord get_coord(const gbi_gemm_params&, int lane, int value) {
      return get_mma_coord(lane, value);
    }
  };

  using Register = std::conditional_t<kIsF64, double, uint32_t>;

  GBI_CONSTEXPR static bool can_swizzle(bool) { return true; }
  GBI_CONSTEXPR static int get_padding(int element_bytes, bool k_major) {
    return get_mma_padding(element_bytes, k_major);
  }

  // The operands of one MMA step, which is 32 bytes of K, or 64 for f64.
  struct Fragments {
    Register a[kMmaTilesM][4], b[2 * kMmaTilesN];
  };

  template <class Operands>
  GBI_INLINE static void multiply(Acc* d, const Register* a, const Register* b) {
    mma_sync<Operands::kType>(d, a, b);
  }

  // `Mma` is this type, or a derived one with another `multiply`.
  template <class Operands, class Mma = TensorOpMma>
  GBI_INLINE static void accumulate_stage(const char* mma_a, const char* mma_b, Accumulators& accumulators) {
    constexpr int kMmaK = get_mma_k<Operands>();
    const int lane = reload_lane_id();
    // Further unrolling would spill for large f64 tiles, and for tf32 with the largest block_k.
    constexpr int kUnroll = kIsF64 && kMmaTilesM * kMmaTilesN >= 16 ? 2
                            : kMmaK == 16                           ? 32
                            : Operands::kBlockK > 128               ? 4
                                                                    : 16;
#pragma unroll kUnroll
    for (int k = 0; k < Operands::kBlockK; k += kMmaK) {
      Fragments fragments;
      load_fragments<Operands>(mma_a, mma_b, lane, k, fragments);
      multiply_fragments<Operands, Mma>(fragments, accumulators);
    }
  }

  template <class Operands>
  GBI_CONSTEXPR static int get_mma_k() {
    return Operands::kElementBytes == 2 ? 16 : 8;
  }

  template <class Operands>
  GBI_INLINE static void load_fragments(const char* mma_a, const char* mma_b, int lane, int k, Fragments& fragments) {
    constexpr StageLayout kMmaALayout = Operands::get_mma_a_layout(), kMmaBLayout = Operands::get_mma_b_layout();
    auto& [a, b] = fragments;
    if constexpr (get_mma_k<Operands>() == 16) {
#pragma unroll
      for (int i = 0; i < kMmaTilesM; ++i) {
        ldmatrix<kMmaALayout.k_major, 4>(
            kMmaALayout.add_offsets(
                kMmaALayout.add_offsets(get_shared_address(mma_a), kMmaALayout.get_ldmatrix_a_offset(lane)),
                kMmaALayout.get_offset(16 * i, k)),
            a[i]);
      }
#pragma unroll
      for (int j = 0; j < kMmaTilesN; j += 2) {
        ldmatrix<kMmaBLayout.k_major, kMmaTilesN == 1 ? 2 : 4>(
            kMmaBLayout.add_offsets(
                kMmaBLayout.add_offsets(get_shared_address(mma_b), kMmaBLayout.get_ldmatrix_b_offset(lane)),
                kMmaBLayout.get_offset(8 * j, k)),
            b + 2 * j);
      }
    } else {
      const auto load = [](const char* address) {
        return convert_operand(*reinterpret_cast<const Register*>(address));
      };
#pragma unroll
      for (int i = 0; i < 4 * kMmaTilesM; ++i)
        a[i / 4][i % 4] =
            load(kMmaALayout.add_offsets(kMmaALayout.add_offsets(mma_a, kMmaALayout.get_a_element_offset(lane, i % 4)),
                                         kMmaALayout.get_offset(i / 4 * 16, k)));
#pragma unroll
      for (int j = 0; j < 2 * kMmaTilesN; ++j)
        b[j] =
            load(kMmaBLayout.add_offsets(kMmaBLayout.add_offsets(mma_b, kMmaBLayout.get_b_element_offset(lane, j % 2)),
                                         kMmaBLayout.get_offset(j / 2 * 8, k)));
    }
  }

  template <class Operands, class Mma>
  GBI_INLINE static void multiply_fragments(const Fragments& fragments, Accumulators& accumulators) {
#pragma unroll
    for (int i = 0; i < kMmaTilesM; ++i) {
#pragma unroll
      for (int j = 0; j < kMmaTilesN; ++j)
        Mma::template multiply<Operands>(accumulators.values[i] + 4 * j, fragments.a[i], fragments.b + 2 * j);
    }
  }
};

// For kernels that need one element size.
template <int kWarpM, int kWarpN>
struct HalfPrecisionMma : TensorOpMma<float, kWarpM, kWarpN> {
  using InputTypes = TypeList<GBI_BF16, GBI_F16>;

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    return InputTypes::contains(type) ? make_input_traits(type) : gbi_input_traits{};
  }
};

}  // namespace gbi
