// The WarpMma for the semirings, on the register tiles of SimtFma.
#pragma once

#include "common/semiring.cuh"
#include "mma/simt_fma.cuh"

namespace gbi {

// The fast path of i32 min-plus and max-plus takes one instruction per K index, and requires that no sum wraps. That
// holds while every weight so far is within ±kFastPathLimit or is the identity (no edge), which is replaced by
// ±kSentinel. Both paths give the same bits.
template <class Base>
struct IntegerPathAccumulators : Base {
  static constexpr uint32_t kFastPathLimit = 1 << 28, kSentinel = (1 << 30) - 1;
  bool uses_fast_path;

  // The whole block calls this on each stage.
  template <class Kernel>
  GBI_INLINE void prepare_stage(const gbi_gemm_params& gemm, const TileBounds& tile, char* stage) {
    if (!uses_fast_path) return;
    const auto swap_in_stage = [&] {
      return swap_sentinels<Kernel>(gemm, Kernel::make_layout(Kernel::kBlockM, 4, gemm.mma_a.k_major), tile.row_count,
                                    stage) |
             swap_sentinels<Kernel>(gemm, Kernel::make_layout(Kernel::kBlockN, 4, gemm.mma_b.k_major), tile.col_count,
                                    stage + Kernel::kMmaABytes);
    };
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      if (!__syncthreads_or(swap_in_stage())) break;
      leave_fast_path(gemm.epilogue.semiring);
    }
  }

  // Converts sums that include a sentinel back to the identity.
  GBI_INLINE void leave_fast_path(gbi_semiring kind) {
    if (!uses_fast_path) return;
    uses_fast_path = false;
    this->for_each([&](int& sum) {
      sum = sum + 2 * kFastPathLimit < 4 * kFastPathLimit ? sum : Semiring<int>{kind}.get_identity();
    });
  }

 private:
  // Swaps the identity and the sentinel, so a second call restores the stage. Returns whether this thread read a weight
  // outside ±kFastPathLimit.
  template <class Kernel>
  GBI_INLINE static bool swap_sentinels(const gbi_gemm_params& gemm, const StageLayout& layout, int row_count,
                                        char* stage) {
    const Semiring<int> semiring{gemm.epilogue.semiring};
    const int identity = semiring.get_identity(), sentinel = semiring.is_min_reduction() ? kSentinel : -kSentinel,
              shift = __ffs(layout.get_inner_bytes()) - 1;
    bool has_large_weight = false;
#pragma unroll 2
    for (int byte = 16 * reload_thread_id(); byte < (layout.k_major ? row_count : layout.get_outer_extent()) << shift;
         byte += 16 * Kernel::kThreads) {
      auto& stored = *reinterpret_cast<Vector4<int>*>(stage + byte + (byte >> shift) * layout.padding);
      Vector4<int> weights = stored;
      uint32_t range_bits = 0;
#pragma unroll
      for (int weight : weights.data) range_bits |= weight + kFastPathLimit;
      if (range_bits < 2 * kFastPathLimit) continue;
#pragma unroll
      for (int& weight : weights.data) {
        has_large_weight |= weight != identity && weight + kFastPathLimit >= 2 * kFastPathLimit;
        weight = weight == identity ? sentinel : weight == sentinel ? identity : weight;
      }
      stored = weights;
    }
    return has_large_weight;
  }
};

template <class Acc, int kThreadM, int kThreadN, int kUnroll, bool kIsSmallM_ = false, bool kIsSingleRow = false>
struct SemiringMma : SimtFma<Acc, kThreadM, kThreadN, kUnroll, kIsSingleRow> {
  using Base = SimtFma<Acc, kThreadM, kThreadN, kUnroll, kIsSingleRow>;
  static constexpr bool kIsSmallM = kIsSmallM_, kIsInteger = std::is_integral_v<Acc>;
  static constexpr gbi_arithmetic kArithmetic = kIsInteger     ? GBI_SEMIRING_I32
                                                : Base::kIsF64 ? GBI_SEMIRING_F64
                                                               : GBI_SEMIRING_F32;
  using InputTypes =
      std::conditional_t<kIsSmallM && !kIsInteger, TypeList<GBI_F32, GBI_BF16, GBI_F16, GBI_E4M3, GBI_E5M2>,
                         TypeList<kIsInteger     ? GBI_I32
                                  : Base::kIsF64 ? GBI_F64
                                                 : GBI_F32>>;
  static constexpr int kVariants = GBI_PLUS_MAX + 1;

  static constexpr gbi_input_traits get_input_traits(int operand, gbi_type type) {
    const bool is_upcast =
        kArithmetic == GBI_SEMIRING_F32 && TypeList<GBI_BF16, GBI_F16, GBI_E4M3, GBI_E5M2>::contains(type);
    if (!InputTypes::contains(type)) return is_upcast ? make_input_traits(GBI_F32) : gbi_input_traits{};
    return make_input_traits(type, kIsSmallM && operand == 0 ? GBI_K_MAJOR_ONLY : GBI_ANY_MAJOR);
  }

  GBI_INLINE static int get_variant(const gbi_gemm_params& gemm) { return gemm.epilogue.semiring; }

  struct Accumulators : std::conditional_t<kIsInteger, IntegerPathAccumulators<typename Base::Accumulators>,
                                           typename Base::Accumulators> {
    GBI_INLINE void set_tile(const gbi_gemm_params& params, const TileBounds&, uint32_t, uint32_t) {
      const Semiring<Acc> semiring{params.epilogue.semiring};
      // A single row reuses each weight too little to amortize prepare_stage.
      if constexpr (kIsInteger) this->uses_fast_path = semiring.adds_weights() && !kIsSingleRow;
      this->for_each([&](Acc& sum) { sum = semiring.get_identity(); });
    }
  };

  template <class Operands>
  GBI_INLINE static void accumulate_stage(const char* mma_a, const char* mma_b, Accumulators& accumulators) {
    using Operators = Semiring<Acc>;
    constexpr auto kKind = gbi_semiring(Operands::kVariant);
    const auto accumulate = [](Acc a, Acc b, Acc accumulator) {
      return Operators{kKind}.reduce(accumulator, Operators{kKind}.combine(a, b));
    };
    if constexpr (kIsInteger && Operators{kKind}.adds_weights()) {
      if (accumulators.uses_fast_path) {
        return Base::template accumulate_stage_with<Operands>(
            mma_a, mma_b, accumulators,
            [](int a, int b, int accumulator) { return Operators{kKind}.reduce(accumulator, a + b); });
      }
    }
    // Overflow checks take many instructions, so that loop covers one K index per iteration.
    constexpr bool kChecksOverflow = kIsInteger && !kIsSingleRow && kKind != GBI_MAX_MIN && kKind != GBI_MIN_MAX;
    Base::template accumulate_stage_with<Operands, kChecksOverflow ? 1 : 16 / sizeof(Acc)>(mma_a, mma_b, accumulators,
                                                                                           accumulate);
  }
};

}  // namespace gbi
