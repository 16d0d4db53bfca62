// The consumer of GBI_FUSED_PAIRS: an int8 GEMM whose rows and columns are two slices, and which combines their
// products in its epilogue.
#pragma once

#include "epilogue/fixed_point.cuh"
#include "kernels/sm90_wgmma_gemm.cuh"
#include "mainloop/sm90_integer.cuh"

namespace gbi::sm90 {

// Rows 2i and 2i + 1 of each MMA operand are the low and the high slice of row i, so a warp tile of 16 by kBlockN sums
// has 8 by kBlockN / 2 outputs. A lane takes one row of those, and every fourth column.
template <class Base>
struct SlicePairsConsumer : WgmmaConsumer<IntegerMainloop<Base>> {
  using Staging = typename WgmmaConsumer<IntegerMainloop<Base>>::Staging;

  template <class Scheduler>
  GBI_INLINE static void consume(Pipeline pipeline, int warp, char*, Staging& staging, const CUtensorMap&) {
    const gbi_gemm_params& gemm = pipeline.gemm;
    int sums[kTilesM][kSumCount] = {};
    wait_grid_dependency();

    uint32_t item = 0;
    for (Scheduler scheduler(gemm); !scheduler.is_done(); ++item) {
      if (Base::skip_peer_tile(pipeline, scheduler, warp, item)) continue;
      const TileBounds tile = scheduler.get_tile();
      Scales scales;
      scales.load(gemm, tile, warp);
      Base::wait_order_barrier(pipeline, warp, item);
      const auto issue = [&](uint32_t k_block) {
        Base::template issue_k_block<WgmmaTraits<GBI_S8, GBI_S8>, Base::kBlockN>(pipeline, warp, k_block > 0, sums);
      };
      const uint32_t last_stage = Base::run_k_blocks(pipeline, pipeline.count_k_blocks(gemm.k), issue, [](uint32_t) {});
      Base::arrive_order_barrier(pipeline, warp);
      scheduler.advance();
      Base::drain(pipeline, false, last_stage, sums);

      float values[kValueCount];
      combine_sums(sums, scales, values);
      // Each subtile is moved into the first one's registers, so that they share one copy of the code.
#pragma unroll 1
      for (int index = 0; index < kTilesM * kSubtilesN; ++index) {
        const TileBounds subtile = get_output_tile(tile, warp, index / kSubtilesN)
                                       .get_subtile(0, index % kSubtilesN * kSubtileN, kSubtileM, kSubtileN);
        if (!subtile.empty()) finish_subtile(gemm, subtile, values, staging);
#pragma unroll
        for (int i = kSubtileN / 4; i < kValueCount; ++i) values[i - kSubtileN / 4] = values[i];
      }
    }
  }

 private:
  static constexpr int kTilesM = Base::kMmaTilesM, kSumCount = Base::kBlockN / 2, kColsPerLane = Base::kBlockN / 8,
                       kValueCount = kTilesM * kColsPerLane;
  // The outputs that pass through the staging buffer at once.
  static constexpr int kSubtileM = 8, kSubtileN = Base::kBlockN % 128 == 0 ? 64 : std::min(Base::kBlockN / 2, 32),
                       kSubtilesN = Base::kBlockN / 2 / kSubtileN;
  static constexpr int kVectorCount = ceil_div(kSubtileM * kSubtileN, 4 * kWarpSize);
  static_assert(kVectorCount * kWarpSize * sizeof(Vector4<float>) <= sizeof(Staging),
                "a subtile must fit the staging buffer");

  GBI_INLINE static TileBounds get_output_tile(const TileBounds& tile, int warp, int mma_index) {
    const TileBounds sums = Base::get_warp_tile(tile, warp, mma_index);
    return {sums.row / 2, sums.col / 2, sums.row_count / 2, sums.col_count / 2, sums.batch, 0};
  }

  // A lane has the sums of rows lane / 4 and lane / 4 + 8. Those of a low slice take the first's output.
  GBI_INLINE static int get_output_row(int lane) { return lane / 8 + (lane & 4); }

  // A lane's inverse scales, from load_scale_word.
  struct Scales {
    int rows[kTilesM], cols[kColsPerLane];

    GBI_INLINE void load(const gbi_gemm_params& gemm, const TileBounds& tile, int warp) {
      const int lane = get_lane_id();
#pragma unroll
      for (int mma_index = 0; mma_index < kTilesM; ++mma_index) {
        const TileBounds outputs = get_output_tile(tile, warp, mma_index);
        rows[mma_index] = load_scale_word(gemm, 0, tile.batch, outputs.row, get_output_row(lane), outputs.row_count);
      }
#pragma unroll
      for (int i = 0; i < kColsPerLane; ++i)
        cols[i] = load_scale_word(gemm, 1, tile.batch, tile.col / 2, 4 * i + lane % 4, tile.col_count / 2);
    }
  };

  GBI_INLINE static void combine_sums(const int (&sums)[kTilesM][kSumCount], const Scales& scales,
                                      float (&values)[kValueCount]) {
    const bool has_high_slice = get_lane_id() & 4;
#pragma unroll
    for (int i = 0; i < kValueCount; ++i) {
      const int* lane_sums = &sums[i / kColsPerLane][i % kColsPerLane * 4];
      // The products of mma_a's low and high slice with each slice of mma_b.
      int low[2], high[2];
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
        const int received =
            __shfl_xor_sync(kFullWarpMask, has_high_slice ? lane_sums[slice] : lane_sums[2 + slice], 4);
        low[slice] = has_high_slice ? received : lane_sums[slice];
        high[slice] = has_high_slice ? lane_sums[2 + slice] : received;
      }
      const double scale = multiply_scale_words(scales.rows[i / kColsPerLane], scales.cols[i % kColsPerLane]);
      values[i] = round_slice_sums(low[0], low[1] + high[0], high[1], scale);
    }
  }

  // Converts the first values to vectors along D's contiguous dimension, and applies the epilogue.
  GBI_INLINE static void finish_subtile(const gbi_gemm_params& gemm, const TileBounds& subtile,
                                        const float (&values)[kValueCount], Staging& staging) {
    constexpr int kRowVectors = kSubtileN / 4;
    Vector4<float>* buffer = reinterpret_cast<Vector4<float>*>(staging.bytes);
    const int lane = reload_lane_id(), row = get_output_row(lane);
    const bool is_m_major = gemm.d_is_m_major;
    // The XOR with the row avoids bank conflicts.
    const auto swizzle = [&](int vector) { return is_m_major ? vector : vector ^ vector / kRowVectors % kRowVectors; };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRowVectors; ++i) {
      const int vector = is_m_major ? (4 * i + lane % 4) * (kSubtileM / 4) + row / 4 : row * kRowVectors + i;
      buffer[swizzle(vector)].data[(is_m_major ? row : lane) % 4] = values[i];
    }
    __syncwarp();

    const TileBounds bounds = subtile.transpose_if(is_m_major);
    const int outer = is_m_major ? lane / (kSubtileM / 4) : lane / kRowVectors,
              inner = 4 * (is_m_major ? lane % (kSubtileM / 4) : lane % kRowVectors);
    const ThreadSlice slice{bounds.batch,
                            bounds.row + outer,
                            bounds.col + inner,
                            is_m_major ? kWarpSize / (kSubtileM / 4) : kWarpSize / kRowVectors,
                            bounds.row_count - outer,
                            bounds.col_count - inner};
    VectorFragment<GBI_FMA_32, float, kVectorCount> fragment{slice};
#pragma unroll
    for (int v = 0; v < kVectorCount; ++v) fragment.vectors[v] = buffer[swizzle(v * kWarpSize + lane)];
    finish_segment(gemm, fragment);
  }
};

template <ConsumerSchedule kSchedule, int kBlockN, int kAtomsK = 1,
          gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
using SlicePairsGemm =
    GemmKernel<SlicePairsConsumer<WgmmaMainloop<kSchedule, kBlockN, kAtomsK, kBlockN, false>>, kSchedulerKind>;

}  // namespace gbi::sm90
