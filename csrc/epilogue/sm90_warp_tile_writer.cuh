// Rounds and stores a warp tile, with deferred stores. All SMs finish their tiles together, and L2 accepts only about
// 16 bytes per cycle from each. So up to kDeferredRegisters results per lane stay in registers, and are stored during
// the next tile's mainloop.
#pragma once

#include "epilogue/sm90_subtile_copier.cuh"
#include "ptx/registers.cuh"

namespace gbi::sm90 {

template <int kBlockN, int kDeferredRegisters = 0, bool kMayWriteBytes = false>
class WarpTileWriter {
 public:
  using Fragment = float[kBlockN / 2];
  static_assert(kDeferredRegisters == 0 || kDeferredRegisters >= kBlockN / 4,
                "kDeferredRegisters must be 0, or hold a whole warp tile of 16-bit results");

  // 8-bit outputs are supported only as whole vectors, and int4 outputs not at all.
  GBI_INLINE static bool can_write(const gbi_gemm_params& gemm, const TileBounds& warp_tile) {
    const gbi_matrix& d = gemm.epilogue.d;
    const TileBounds d_bounds = warp_tile.transpose_if(gemm.d_is_m_major);
    return !is_byte_type(d.type) || (d.type < GBI_S4 && d.vector_length == 8 && !gemm.epilogue.pre_activation.data &&
                                     (d_bounds.col | d_bounds.col_count) % 16 == 0);
  }

  GBI_INLINE void set_tile(const gbi_gemm_params& gemm, const gbi_matrix& matrix, const TileBounds& warp_tile) {
    type_ = matrix.type;
    copier_ =
        SubtileCopier(gemm, matrix, is_32_bit(type_) ? 2 : !is_byte_type(type_), warp_tile, is_16_bit() ? 64 : 32);
  }

  // With `may_defer`, the caller must later call write_deferred.
  template <class Registers>
  GBI_INLINE void write(const Fragment& accumulators, char* staging, bool may_defer, Registers& deferred) {
    const int lane = reload_lane_id();
    const bool is_m_major = copier_.is_m_major();
    may_defer = may_defer && kDeferredRegisters > 0 && !is_byte_type(type_);
    const int immediate_count = !may_defer    ? copier_.get_subtile_count()
                                : is_16_bit() ? 0
                                              : min(copier_.get_subtile_count(), kFirstDeferredSubtile);
    if (is_16_bit()) {
#pragma unroll 1
      for (int subtile = 0; subtile < immediate_count; ++subtile) {
        float words[kPairs];
        static_switch<ceil_div(kBlockN, 64)>(subtile, [&](auto constant) {
          round_pairs<2 * kStoreSubtileWords * constant.value>(type_, accumulators, words);
        });
        stage_pairs<kPairs>(is_m_major, words, staging, lane);
        copier_.copy_subtile(staging, lane);
      }
    } else {
#pragma unroll 1
      for (int subtile = 0; subtile < immediate_count; ++subtile) {
        float values[kValues];
        static_switch<ceil_div(kBlockN, 32)>(subtile, [&](auto constant) {
#pragma unroll
          for (int i = 0, index = constant.value * kValues; i < kValues; ++i, ++index) {
            values[i] = 0;
            if (index < kBlockN / 2) move_register(values[i], accumulators[index]);
          }
        });
        if (is_byte_type(type_)) {
          stage_bytes<kValues>(is_m_major, values, type_, staging, lane);
        } else {
          stage_values<kValues>(is_m_major, values, staging, lane);
        }
        copier_.copy_subtile(staging, lane);
      }
    }
    if constexpr (kDeferredRegisters > 0) {
      deferred_subtiles_ = copier_.get_subtile_count() - immediate_count;
      if (may_defer && is_16_bit()) return round_pairs<0>(type_, accumulators, deferred);
#pragma unroll
      for (int i = 0, index = kFirstDeferredSubtile * kStoreSubtileWords; i < kDeferredRegisters; ++i, ++index)
        move_register(deferred[i], index < kBlockN / 2 ? accumulators[index] : 0);
    }
  }

  // `remaining` counts the stages still to run. One subtile after every stage would exceed L2's bandwidth and stall the
  // mainloop. The subtiles shift through the first registers.
  template <class Registers>
  GBI_INLINE void write_deferred_subtile(Registers& deferred, char* staging, uint32_t remaining = 0) {
    static_assert(kDeferredRegisters == 0 || kDeferredRegisters >= kStoreSubtileWords,
                  "kDeferredRegisters must be 0, or hold at least one subtile");
    if constexpr (kDeferredRegisters > 0) {
      if (deferred_subtiles_ == 0 ||
          (remaining & (remaining >= 4 * deferred_subtiles_ ? 3 : remaining >= 2 * deferred_subtiles_)))
        return;
      const int lane = reload_lane_id();
      if (is_32_bit(type_)) {
        stage_values<kStoreSubtileWords>(copier_.is_m_major(), deferred, staging, lane);
      } else {
        stage_pairs<kStoreSubtileWords>(copier_.is_m_major(), deferred, staging, lane);
      }
      copier_.copy_subtile(staging, lane);
#pragma unroll
      for (int i = 0; i + kStoreSubtileWords < kDeferredRegisters; ++i)
        move_register(deferred[i], deferred[i + kStoreSubtileWords]);
      --deferred_subtiles_;
    }
  }

  template <class Registers>
  GBI_INLINE void write_deferred(Registers& deferred, char* staging) {
#pragma unroll 1
    while (kDeferredRegisters > 0 && deferred_subtiles_ > 0) write_deferred_subtile(deferred, staging);
  }

 private:
  // A lane's words in one subtile, for 16-bit and for other outputs.
  static constexpr int kPairs = std::min(kBlockN / 4, kStoreSubtileWords),
                       kValues = std::min(kBlockN / 2, kStoreSubtileWords);
  // For 32-bit outputs.
  static constexpr int kFirstDeferredSubtile = ceil_div(kBlockN / 2 - kDeferredRegisters, kStoreSubtileWords);

  GBI_INLINE static bool is_byte_type(gbi_type type) { return kMayWriteBytes && type > GBI_F64; }
  GBI_INLINE bool is_16_bit() const { return !is_32_bit(type_) && !is_byte_type(type_); }

  SubtileCopier copier_{};
  gbi_type type_{};
  int deferred_subtiles_ = 0;
};

}  // namespace gbi::sm90
