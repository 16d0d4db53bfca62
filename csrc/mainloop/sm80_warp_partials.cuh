// The partial sums of warp split-K, which are buffered in shared memory and added in ascending K.
#pragma once

#include "common/static_dispatch.cuh"
#include "common/vector.cuh"
#include "mma/accumulators.cuh"
#include "ptx/thread.cuh"

namespace gbi::sm80 {

// Each slot holds one K block's partial sums of the tile, in D's order. A thread reduces one 4-element vector.
class WarpPartials {
 public:
  // `row_count` is the tile's M extent, rounded up to whole MMA tiles.
  GBI_INLINE WarpPartials(const gbi_gemm_params& gemm, const TileBounds& tile, int row_count, int log2_k_parts,
                          uint32_t address)
      : d_bounds_(tile.transpose_if(gemm.d_is_m_major)),
        pitch_(ceil_div(gemm.d_is_m_major ? row_count : tile.col_count, 4) * 4 * kElementBytes),
        bytes_(pitch_ * (gemm.d_is_m_major ? tile.col_count : row_count)),
        row_bytes_(gemm.d_is_m_major ? kElementBytes : pitch_),
        col_bytes_(gemm.d_is_m_major ? pitch_ : kElementBytes),
        address_(address) {
    const Coord coord = get_mma_coord(get_lane_id(), get_first_kept_value(log2_k_parts));
    const int k_part = coord.row << log2_k_parts >> 4, col = coord.col & (8 >> log2_k_parts) - 1;
    lane_offset_ = k_part * bytes_ + (coord.row & (16 >> log2_k_parts) - 1) * row_bytes_ + col * col_bytes_;
    col_count_ = k_part == coord.col << log2_k_parts >> 3 ? tile.col_count - col : 0;
  }

  GBI_INLINE int get_bytes() const { return bytes_; }

  // Stores a lane's fragment of the MMA tile at the tile's `row`, into 2^kLog2KParts slots from `slot` on.
  template <int kLog2KParts, int kValues>
  GBI_INLINE void store_partial(int slot, int row, const float (&fragment)[kValues]) const {
#pragma unroll
    for (int i = 0; i < (kLog2KParts == 0 ? kValues : kLog2KParts < 3 ? 2 : 1); ++i) {
      const Coord delta = get_mma_coord(0, i);
      const uint32_t offset = slot * bytes_ + (row + delta.row) * row_bytes_ + delta.col * col_bytes_;
      const int kept = get_first_kept_value(kLog2KParts);
      const auto select_column = [&](int first) { return kept & 1 ? fragment[first | 1] : fragment[first]; };
      if (delta.col < col_count_)
        get_shared<float>(address_ + offset + lane_offset_) = kept & 2 ? select_column(i | 2) : select_column(i);
    }
  }

  GBI_INLINE bool is_reducing_thread() const { return get_thread_offset() < bytes_; }

  GBI_INLINE ThreadSlice get_thread_slice() const {
    const uint32_t outer = uint32_t(get_thread_offset()) / pitch_,
                   inner = (get_thread_offset() - outer * pitch_) / kElementBytes;
    return {d_bounds_.batch,
            d_bounds_.row + outer,
            d_bounds_.col + inner,
            1,
            d_bounds_.row_count - int(outer),
            d_bounds_.col_count - int(inner)};
  }

  // The sum of the first `count` slots, in order.
  GBI_INLINE Vector4<float> sum_slots(int count) const {
    uint32_t next = address_ + get_thread_offset();
    Vector4<float> sum = {};
    // Batching hides the latency of the loads.
    static_for<3>([&](auto round) {
      constexpr int kBatch = 16 >> 2 * round.value;
#pragma unroll 1
      for (; count >= kBatch; count -= kBatch) {
#pragma unroll
        for (int slot = 0; slot < kBatch; ++slot, next += bytes_) {
          // Otherwise multiples of `bytes_` occupy registers throughout the mainloop.
          asm volatile("" : "+r"(next));
          const auto partial = get_shared<Vector4<float>>(next);
#pragma unroll
          for (int i = 0; i < 4; ++i) sum.data[i] += partial.data[i];
        }
      }
    });
    return sum;
  }

  // Replaces slot 0 with the sum of the first `count` slots.
  GBI_INLINE void merge_slots(int count) const {
    get_shared<Vector4<float>>(address_ + get_thread_offset()) = sum_slots(count);
  }

 private:
  static constexpr int kElementBytes = sizeof(float);

  template <class T>
  GBI_INLINE static T& get_shared(uint32_t address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
  }

  // The first of a lane's accumulators whose row and column can belong to the same K block.
  GBI_INLINE static int get_first_kept_value(int log2_k_parts) {
    return log2_k_parts ? get_lane_id() & 2 | (log2_k_parts == 3 && get_lane_id() & 8) : 0;
  }

  GBI_INLINE static int get_thread_offset() { return reload_thread_id() * sizeof(Vector4<float>); }

  TileBounds d_bounds_;
  int pitch_, bytes_, row_bytes_, col_bytes_;
  uint32_t address_;
  // The offset of this lane's first result, and the columns that remain from its column on.
  int lane_offset_, col_count_;
};

}  // namespace gbi::sm80
