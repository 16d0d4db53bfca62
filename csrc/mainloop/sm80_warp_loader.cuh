// One warp's cp.async loads of its f32 K blocks, for warp split-K.
#pragma once

#include <bit>

#include "common/bf16x3.cuh"
#include "mainloop/sm80_cp_async_loader.cuh"

namespace gbi::sm80 {

// An operand's rows in one tile.
struct OperandTile {
  const gbi_operand& operand;
  const char* origin;
  int row_count;

  GBI_INLINE OperandTile(const gbi_operand& operand, uint32_t batch, uint32_t first, int row_count)
      : operand(operand),
        origin(static_cast<const char*>(operand.data) + batch * operand.batch_stride_bytes +
               first * (operand.k_major ? operand.stride_bytes : int64_t(sizeof(float)))),
        row_count(row_count) {}

  // Prefetches about `block_count` K blocks of each row into L2. The warps cover `k_per_round` K indices at a time, so
  // if that is more, fewer rows are prefetched for a whole round. The whole block calls this.
  GBI_INLINE void prefetch(uint32_t k, uint32_t remaining, uint32_t block_count, uint32_t k_per_round) const {
    constexpr int kElementBytes = sizeof(float);
    const bool k_major = operand.k_major;
    const uint32_t requested_k = min(block_count * kSplitBlockK, remaining),
                   k_extent = k_major ? min(max(requested_k, k_per_round), remaining) : requested_k;
    prefetch_rows(origin + k * (k_major ? kElementBytes : operand.stride_bytes), operand.stride_bytes,
                  !k_major                 ? k_extent
                  : requested_k < k_extent ? ceil_div(row_count * requested_k, k_extent)
                                           : row_count,
                  (k_major ? k_extent : row_count) * kElementBytes, blockDim.x / kWarpSize);
  }
};

// Loads one MMA tile per stage. A stage has kSplitBlockK K indices, and stacks 2^kLog2KParts K blocks along its rows.
// Elements outside the tile or the segment are zero.
template <StageLayout kLayout, int kLog2KParts>
class WarpLoader {
 public:
  GBI_INLINE WarpLoader(const OperandTile& tile, uint32_t k, int segment_k_extent)
      : stride_(tile.operand.stride_bytes),
        has_vectors_(tile.operand.alignment == 16 && (kLayout.k_major ? segment_k_extent : tile.row_count) % 4 == 0) {
    constexpr StageLayout kLocalLayout = kLayout;
    const int vector_length = has_vectors_ ? 4 : 1,
              log2_inner_lanes = has_vectors_ ? kLog2InnerLanes<4> : kLog2InnerLanes<1>;
    const int outer = reload_lane_id() >> log2_inner_lanes,
              inner = (reload_lane_id() & (1 << log2_inner_lanes) - 1) * vector_length;
    const Element lane_first = get_element(outer, inner);
    shared_offset_ = kLocalLayout.get_byte_offset(outer, inner * kElementBytes);
    source_ = tile.origin + get_offset({lane_first.row, 0}) + (k + lane_first.k) * get_k_stride();
    row_count_ = tile.row_count - lane_first.row, k_ = lane_first.k;
  }

  // Loads the MMA tile at the tile's `row` and at `k` past the first K index, from where `remaining` indices are valid.
  GBI_INLINE void load(uint32_t stage, int row, int k, int remaining) const {
    const char* source = source_ + get_offset({row, k});
    if (has_vectors_) {
      copy<4>(stage, source, row_count_ - row, remaining - k_);
    } else {
      copy<1>(stage, source, row_count_ - row, remaining - k_);
    }
  }

 private:
  static constexpr int kElementBytes = sizeof(float), kInnerExtent = kLayout.get_inner_bytes() / kElementBytes;
  // One copy instruction has 2^kLog2InnerLanes lanes along the contiguous dimension, which cover up to 128 bytes.
  template <int kVectorLength>
  static constexpr int kLog2InnerLanes = std::countr_zero(unsigned(std::min(kInnerExtent, kWarpSize) / kVectorLength));

  struct Element {
    int row, k;
  };

  // The results for a lane and for a pass can be added, since their outer indices have no set bit in common.
  GBI_CONSTEXPR static Element get_element(int outer, int inner) {
    constexpr int kMmaTileRows = kLayout.row_count >> kLog2KParts;
    const int row = kLayout.k_major ? outer : inner, k = kLayout.k_major ? inner : outer;
    return {row % kMmaTileRows, row / kMmaTileRows * kSplitBlockK + k};
  }

  GBI_INLINE int64_t get_k_stride() const { return kLayout.k_major ? kElementBytes : stride_; }
  GBI_INLINE int64_t get_offset(Element coord) const {
    return coord.row * (kLayout.k_major ? stride_ : kElementBytes) + coord.k * get_k_stride();
  }

  template <int kVectorLength>
  GBI_INLINE void copy(uint32_t stage, const char* source, int row_count, int remaining) const {
    constexpr StageLayout kLocalLayout = kLayout;
    constexpr int kUnroll = kVectorLength == 4 ? kLocalLayout.get_outer_extent() : 4;
#pragma unroll kUnroll
    for (int outer = 0; outer < kLocalLayout.get_outer_extent(); outer += kWarpSize >> kLog2InnerLanes<kVectorLength>) {
      const Element first = get_element(outer, 0);
      const int valid_k = first.row < row_count ? remaining - first.k : 0;
#pragma unroll
      for (int inner = 0; inner < kInnerExtent; inner += kWarpSize) {
        cp_async_zero_fill<kVectorLength * kElementBytes>(
            kLocalLayout.add_offsets(stage + shared_offset_, kLocalLayout.get_byte_offset(outer, 0)) +
                inner * kElementBytes,
            source + get_offset(first) + inner * kElementBytes, inner < valid_k);
      }
    }
  }

  int64_t stride_;
  bool has_vectors_;
  // This lane's first copy: its destination, its source, the rows that remain from its row on, and its K offset.
  uint32_t shared_offset_;
  const char* source_;
  int row_count_, k_;
};

}  // namespace gbi::sm80
