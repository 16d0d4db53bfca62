// The producer and consumer of GBI_FUSED_DIAGONALS. A stage holds one slice of both operands, so a K block takes a
// stage for each slice, and loads it once for all of its products. Products of equal weight share an accumulator.
#pragma once

#include "kernels/sm90_fixed_point_pairs.cuh"

namespace gbi::sm90 {

template <int kSliceCount, class Base = WgmmaMainloop<kCooperative, 128, 1, 128, false>>
struct SliceDiagonalsConsumer : WgmmaConsumer<IntegerMainloop<Base>> {
  using Staging = typename WgmmaConsumer<IntegerMainloop<Base>>::Staging;

  template <class Scheduler>
  GBI_INLINE static void consume(Pipeline pipeline, int warp, char*, Staging& staging, const CUtensorMap&) {
    const gbi_gemm_params& gemm = pipeline.gemm;
    wait_grid_dependency();
    for (Scheduler scheduler(gemm); !scheduler.is_done(); scheduler.advance()) {
      Scales scales;
      scales.load(gemm, Base::get_warp_tile(scheduler.get_tile(), warp, 0));
      Sums sums = {};
      run_mainloop(pipeline, warp, sums);

      WgmmaAccumulators<Base::kBlockN> accumulators;
      const int lane = reload_lane_id();
#pragma unroll
      for (int i = 0; i < kSumCount; ++i) {
        const int col_word = __shfl_sync(kFullWarpMask, scales.cols[i / 16], get_mma_coord(lane, i % 16).col);
        accumulators.values[0][i] = round_slice_sums(sums[0][i], sums[1][i], sums[2][i],
                                                     multiply_scale_words(scales.rows[i / 2 % 2], col_word));
      }
      for_each_subtile<GBI_FMA_32>(gemm, accumulators, Base::get_warp_tile(scheduler.get_tile(), warp, 0),
                                   reinterpret_cast<float*>(staging.bytes),
                                   [&](int, int, auto& fragment) { finish_segment(gemm, fragment); });
    }
  }

 private:
  static constexpr int kSumCount = Base::kBlockN / 2;
  using Sums = int[3][kSumCount];

  // From load_scale_word. The sums leave few registers, so the lanes divide the columns.
  struct Scales {
    int rows[2], cols[Base::kBlockN / kWarpSize];

    GBI_INLINE void load(const gbi_gemm_params& gemm, const TileBounds& tile) {
      const int lane = reload_lane_id();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows[i] = load_scale_word(gemm, 0, tile.batch, tile.row, lane / 4 + 8 * i, tile.row_count);
#pragma unroll
      for (int i = 0; i < Base::kBlockN / kWarpSize; ++i)
        cols[i] = load_scale_word(gemm, 1, tile.batch, tile.col, i * kWarpSize + lane, tile.col_count);
    }
  };

  // Commits a group of the products that have a low slice, or of all others. `stages` has each slice's stage.
  template <bool kHasLowSlice>
  GBI_INLINE static void issue_products(const Pipeline& pipeline, int warp, const uint32_t (&stages)[kSliceCount],
                                        Sums& sums) {
    const gbi_gemm_params& gemm = pipeline.gemm;
    const auto get_descriptor = [&](int slice, uint32_t offset) {
      return make_descriptor(make_descriptor_low<1>(pipeline.base + stages[slice] * gemm.stage_bytes) + offset);
    };
    wgmma_fence();
#pragma unroll
    for (int pair = 0; pair < kSliceCount * kSliceCount; ++pair) {
      const int i = pair / kSliceCount, j = pair % kSliceCount, weight = i + j - 2 * (kSliceCount - 2);
      if (weight < 0 || (i == 0 || j == 0) != kHasLowSlice) continue;
#pragma unroll
      for (int step = 0; step < kMmaStepsPerAtom; ++step) {
        wgmma<Base::kBlockN, WgmmaTraits<GBI_S8, GBI_S8>>(
            sums[weight], get_descriptor(i, get_descriptor_offset<1, true>(0, warp / kWarpgroupWarps, step)),
            get_descriptor(j, gemm.mma_b_loads.stage_offset / 16 + get_descriptor_offset<1, true>(0, 0, step)), true);
      }
    }
    wgmma_commit();
  }

  // The low slice arrives last, and only it and the high slice outlast the first group. Four stages can be held at
  // once.
  GBI_INLINE static void run_mainloop(Pipeline& pipeline, int warp, Sums& sums) {
    constexpr int kHigh = kSliceCount - 1;
    uint32_t stages[kSliceCount] = {};
    const auto wait_slice = [&](int slice) {
      pipeline.consumer_wait();
      stages[slice] = pipeline.stage;
      pipeline.advance();
    };
#pragma unroll
    for (auto& diagonal : sums) fence_operands(diagonal);
#pragma unroll 1
    for (uint32_t k = 0; k < pipeline.gemm.k; k += kSwizzleAtomBytes) {
      const uint32_t previous_high_stage = stages[kHigh];
#pragma unroll
      for (int slice = 1; slice < kSliceCount; ++slice) wait_slice(slice);
      issue_products<false>(pipeline, warp, stages, sums);
      wgmma_wait<1>();
      if (k > 0) pipeline.consumer_release(previous_high_stage), pipeline.consumer_release(stages[0]);
      wait_slice(0);
      issue_products<true>(pipeline, warp, stages, sums);
      if constexpr (kSliceCount == 3) wgmma_wait<1>(), pipeline.consumer_release(stages[1]);
    }
    wgmma_wait<0>();
    pipeline.consumer_release(stages[kHigh]), pipeline.consumer_release(stages[0]);
#pragma unroll
    for (auto& diagonal : sums) fence_operands(diagonal);
  }
};

template <int kSliceCount>
using SliceDiagonalsGemm = GemmKernel<SliceDiagonalsConsumer<kSliceCount>, GBI_SCHEDULER_BATCHED>;

// Loads slices 1 to kSliceCount - 1 of each K block, and then slice 0. The slice is along the tensor map's z.
template <int kSliceCount>
class TmaLoader<SliceDiagonalsGemm<kSliceCount>> : public TmaLoader<SlicePairsGemm<kCooperative, 128>> {
  using Base = TmaLoader<SlicePairsGemm<kCooperative, 128>>;

 public:
  using Base::Base;

  GBI_INLINE uint32_t get_k_block_count() const { return kSliceCount * Base::get_k_block_count(); }

  GBI_INLINE void load_next(const Pipeline& pipeline) {
    slice_ = slice_ == kSliceCount - 1 ? 0 : slice_ + 1;
    offset_.z += slice_;
    load_stage(pipeline.get_stage_address(), pipeline.barriers.full[pipeline.stage]);
    offset_.z -= slice_;
    if (slice_ == 0) offset_.x += kSwizzleAtomBytes;
  }

 private:
  uint32_t slice_ = 0;
};

}  // namespace gbi::sm90
