// The Split mode's decomposition of an f32 into three bf16 pieces, largest first. The CPU reference
// (gemm-bi/src/reference/split.rs) repeats each operation.
#pragma once

#include "common/stage_layout.cuh"
#include "ptx/arithmetic.cuh"
#include "ptx/mma_sync.cuh"
#include "ptx/thread.cuh"

namespace gbi {

constexpr int kPieces = 3, kPieceProducts = 6;
// The tensor core accumulates all piece products over this K extent, and the result is then added in f32.
constexpr int kSplitBlockK = 64, kSplitMmaSteps = kSplitBlockK / 16;

// The piece of the caller's A, or B, in `product`. The smallest products come first.
GBI_CONSTEXPR int get_piece_index(bool is_a, int product) { return (is_a ? 0x001102 : 0x010120) >> 4 * product & 3; }

// The residual of a pair after subtracting its pieces, which is exact.
GBI_INLINE float2 subtract_pieces(float2 pair, uint32_t pieces) {
  return {pair.x - __uint_as_float(pieces << 16), pair.y - __uint_as_float(pieces & 0xFFFF0000)};
}

GBI_INLINE uint32_t round_to_pieces(float2 pair) { return round_pair<GBI_BF16>(pair.x, pair.y); }

// An infinity or NaN becomes (±1, 0, itself), so that it is multiplied only by the other operand's first piece. A first
// piece is therefore zero only for a zero, and never infinite.
GBI_INLINE void split_pair_slow_path(float2 pair, uint32_t& first, uint32_t& second, uint32_t& third) {
  const auto clamp_to_bf16 = [](float x) {
    const float magnitude = fmin(fmax(fabs(x), x == 0 ? 0 : 0x1p-133f), 0x1.FEp127f);
    return copysignf(isfinite(x) ? magnitude : 1.f, x);
  };
  const auto select_if_finite = [&](float2 finite_value, float2 fallback) {
    return float2{isfinite(pair.x) ? finite_value.x : fallback.x, isfinite(pair.y) ? finite_value.y : fallback.y};
  };
  first = round_to_pieces({clamp_to_bf16(pair.x), clamp_to_bf16(pair.y)});
  const float2 residual = select_if_finite(subtract_pieces(pair, first), {});
  second = round_to_pieces(residual);
  third = round_to_pieces(select_if_finite(subtract_pieces(residual, second), pair));
}

// subtract_pieces for two pairs. The tensor core adds `pieces` times the negated identity matrix, which is equally
// exact and replaces eight instructions with one. An infinity or NaN also corrupts other lanes' results.
GBI_INLINE void subtract_by_mma(float2 (&pairs)[2], const uint32_t* pieces) {
  const int lane = get_lane_id();
  const uint32_t minus_identity = lane / 8 == lane % 4 ? 0xBF80u << (lane & 4) * 4 : 0;
  mma_sync_bf16_k8(pairs, pieces[0], pieces[1], minus_identity);
}

// The threads that split together: one thread, a warp, or a warp that subtracts on its underused tensor core.
enum class SplitScope { kThread, kWarp, kTensorCore };

// Splits load(i) for i in [0, kPairs). The fast path leaves a residual that is exactly a bf16, unless a value is tiny,
// or is not finite and so leaves the NaN 0x7FFFFFFF.
template <SplitScope kSplitScope, int kPairs, class Load>
GBI_INLINE void split_pairs(Load load, uint32_t (&pieces)[kPieces][kPairs]) {
  constexpr int kPairsPerStep = kSplitScope == SplitScope::kTensorCore ? 2 : 1;
  uint32_t residual_bits = 0;
#pragma unroll
  for (int first = 0; first < kPairs; first += kPairsPerStep) {
    float2 residual[kPairsPerStep];
#pragma unroll
    for (int i = 0; i < kPairsPerStep; ++i) residual[i] = load(first + i);
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
#pragma unroll
      for (int i = 0; i < kPairsPerStep; ++i) pieces[piece][first + i] = round_to_pieces(residual[i]);
      if constexpr (kSplitScope == SplitScope::kTensorCore) {
        subtract_by_mma(residual, pieces[piece] + first);
      } else {
        residual[0] = subtract_pieces(residual[0], pieces[piece][first]);
      }
    }
#pragma unroll
    for (int i = 0; i < kPairsPerStep; ++i) {
      pieces[2][first + i] = __byte_perm(__float_as_uint(residual[i].x), __float_as_uint(residual[i].y), 0x7632);
      residual_bits |= __float_as_uint(residual[i].x) | __float_as_uint(residual[i].y);
    }
  }
  const bool needs_slow_path = residual_bits & 0xFFFF;
  if (kSplitScope == SplitScope::kThread ? needs_slow_path : __any_sync(kFullWarpMask, needs_slow_path)) {
    // Reloading is cheaper than keeping the values in registers, and only a real barrier makes ptxas reload.
    if constexpr (kSplitScope != SplitScope::kThread) __syncwarp();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) split_pair_slow_path(load(i), pieces[0][i], pieces[1][i], pieces[2][i]);
  }
}

// Splits a warp's fragments of 8 * kRowGroups rows by kSplitBlockK, in MMA register order. Rows from `row_count` on are
// uninitialized and could trigger the slow path, so they repeat the last valid row.
template <StageLayout kLayout, int kRowGroups, SplitScope kSplitScope = SplitScope::kWarp>
GBI_INLINE void split_fragments(const char* stage, int row_count,
                                uint32_t (&pieces)[kPieces][2 * kRowGroups * kSplitMmaSteps]) {
  constexpr StageLayout kLocalLayout = kLayout;
  const int lane = reload_lane_id();
  const auto load = [&](int i) {
    const int row = lane / 4 + i % kRowGroups * 8;
    const char* first = kLocalLayout.add_offsets(
        kLocalLayout.add_offsets(stage,
                                 kLocalLayout.get_pair_offset(kLayout.k_major ? min(row, row_count - 1) : row, lane)),
        kLocalLayout.get_offset(0, i / kRowGroups * 8));
    if constexpr (kLayout.k_major) return *reinterpret_cast<const float2*>(first);
    const char* second = kLocalLayout.add_offsets(first, kLocalLayout.get_offset(0, 1));
    return float2{*reinterpret_cast<const float*>(first), *reinterpret_cast<const float*>(second)};
  };
  split_pairs<kSplitScope>(load, pieces);
}

}  // namespace gbi
