// Copies staged subtiles from shared memory to D with the warp's own stores.
#pragma once

#include "epilogue/sm90_staging.cuh"
#include "ptx/thread.cuh"

namespace gbi::sm90 {

// The constructor makes all decisions, so that each subtile takes few instructions.
class SubtileCopier {
 public:
  SubtileCopier() = default;

  GBI_INLINE SubtileCopier(const gbi_gemm_params& gemm, const gbi_matrix& d, int log2_element_bytes,
                           const TileBounds& warp_tile, int subtile_n) {
    const TileBounds d_bounds = warp_tile.transpose_if(gemm.d_is_m_major);
    is_m_major_ = gemm.d_is_m_major;
    stride_ = d.outer_stride << log2_element_bytes;
    pitch_shift_ = gemm.d_is_m_major ? 4 + log2_element_bytes : 7;
    subtile_outer_extent_ = gemm.d_is_m_major ? subtile_n : 16;
    subtile_inner_bytes_ = (gemm.d_is_m_major ? 16 : subtile_n) << log2_element_bytes;
    is_vectorized_ = d.vector_length == 8 && (d_bounds.col_count << log2_element_bytes) % 16 == 0;
    subtile_count_ = warp_tile.empty() ? 0 : (warp_tile.col_count + subtile_n - 1) >> (subtile_n == 64 ? 6 : 5);

    const int first = reload_lane_id() * (is_vectorized_ ? 16 : 2), outer = first >> pitch_shift_,
              inner_byte = first - (outer << pitch_shift_);
    destination_ =
        static_cast<char*>(d.data) +
        ((warp_tile.batch * d.batch_stride + warp_tile.partial * gemm.scheduler.partial_stride + d_bounds.col)
         << log2_element_bytes) +
        (d_bounds.row + outer) * stride_ + inner_byte;
    remaining_outer_ = d_bounds.row_count;
    remaining_inner_bytes_ = d_bounds.col_count << log2_element_bytes;
  }

  GBI_INLINE int get_subtile_count() const { return subtile_count_; }

  GBI_INLINE bool is_m_major() const { return is_m_major_; }

  GBI_INLINE void copy_subtile(const char* staging, int lane) {
    const int first = lane * (is_vectorized_ ? 16 : 2), outer = first >> pitch_shift_,
              inner_byte = first - (outer << pitch_shift_);
    const int outer_extent = min(remaining_outer_, subtile_outer_extent_) - outer,
              bytes = min(remaining_inner_bytes_, subtile_inner_bytes_) - inner_byte;
    __syncwarp();
    if (is_vectorized_) {
      copy_vectors(staging, lane, outer_extent, bytes);
    } else {
#pragma unroll 1
      for (int inner_offset = 0; inner_offset < bytes; inner_offset += 2 * kWarpSize)
        copy_16_bit_column(staging, lane, outer_extent, inner_offset);
    }
    __syncwarp();
    destination_ += is_m_major_ ? subtile_outer_extent_ * stride_ : subtile_inner_bytes_;
    remaining_outer_ -= is_m_major_ ? subtile_outer_extent_ : 0;
    remaining_inner_bytes_ -= is_m_major_ ? 0 : subtile_inner_bytes_;
  }

 private:
  // In both copy paths, four loads are in flight before the first store.
  GBI_INLINE void copy_vectors(const char* staging, int lane, int outer_extent, int bytes) const {
    constexpr int kPassBytes = 16 * kWarpSize;
    uint4 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_shared_volatile(get_shared_address(staging) + (apply_swizzle(lane * 16) ^ apply_swizzle(i * kPassBytes)),
                           values[i]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A pass covers whole rows.
      const int outer_offset = i * kPassBytes >> pitch_shift_;
      if (outer_offset < outer_extent && bytes > 0)
        *reinterpret_cast<uint4*>(destination_ + outer_offset * stride_) = values[i];
    }
  }

  // Copies two bytes at `inner_offset` for each of the lane's outer indices.
  GBI_INLINE void copy_16_bit_column(const char* staging, int lane, int outer_extent, int inner_offset) const {
    const int step = max(1 << pitch_shift_, 2 * kWarpSize), first = 2 * lane + inner_offset,
              end = first + (outer_extent << pitch_shift_);
    char* destination = destination_ + inner_offset;
    // Otherwise multiples of `stride` occupy registers throughout the mainloop.
    int64_t stride = stride_;
    asm volatile("" : "+l"(stride));
#pragma unroll 1
    for (int byte = first; byte < end;) {
      uint16_t values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        load_shared_volatile(get_shared_address(staging) + apply_swizzle(byte + i * step), values[i]);
#pragma unroll
      for (int i = 0; i < 4; ++i, byte += step, destination += stride << (pitch_shift_ < 6))
        if (byte < end) *reinterpret_cast<uint16_t*>(destination) = values[i];
    }
  }

  int64_t stride_;
  int pitch_shift_, subtile_outer_extent_, subtile_inner_bytes_, subtile_count_;
  bool is_vectorized_, is_m_major_;
  char* destination_;  // This lane's address in the next subtile.
  int remaining_outer_, remaining_inner_bytes_;
};

}  // namespace gbi::sm90
