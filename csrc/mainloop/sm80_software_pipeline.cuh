// The mma.sync mainloop for aligned operands. Each step's MMAs run while the next step's fragments are loaded, across
// stages too, and a stage's cp.async instructions are spread among them.
#pragma once

#include "common/tile_bounds.cuh"
#include "mainloop/sm80_cp_async_loader.cuh"
#include "ptx/registers.cuh"

namespace gbi::sm80 {

// One thread's share of the copies of whole stages, as a pointer that advances by constant strides.
template <class Kernel, int kTileRows>
class VectorLoader {
 public:
  static constexpr int kPassBytes = Kernel::kThreads * 16, kPassCount = kTileRows * Kernel::kBlockKBytes / kPassBytes;

  // Unless `is_enabled`, it copies nothing.
  GBI_INLINE VectorLoader(const CpAsyncLoader<Kernel, kTileRows>& tile, bool is_enabled) {
    const auto& [origin, stride, layout, row_count] = tile.get_source();
    const int byte = reload_thread_id() * 16, shift = __ffs(layout.get_inner_bytes()) - 1;
    const int outer = byte >> shift, inner = byte - (outer << shift), outer_per_pass = kPassBytes >> shift;
    source_ = origin + outer * stride + inner;
    pass_stride_ = outer_per_pass * stride;
    stage_stride_ = layout.k_major ? Kernel::kBlockKBytes - (kPassCount - 1) * pass_stride_ : pass_stride_;
    offset_ = layout.get_byte_offset(outer, inner);
    pass_count_ = !is_enabled      ? 0
                  : layout.k_major ? ceil_div(row_count - outer, kPassBytes / Kernel::kBlockKBytes)
                  : inner < row_count * layout.element_bytes ? kPassCount
                                                             : 0;
  }

  // Whether each pass has the same swizzle.
  GBI_CONSTEXPR static bool supports(StageLayout layout) {
    return kPassCount > 0 && layout.get_byte_offset(kPassBytes / layout.get_inner_bytes(), 0) == kPassBytes;
  }

  // Issues the `part`-th of `part_count` parts of a stage's copies.
  GBI_INLINE void load_part(uint32_t stage, int part, int part_count) {
#pragma unroll
    for (int pass = kPassCount * part / part_count; pass < kPassCount * (part + 1) / part_count; ++pass) {
      cp_async_if_less(stage + offset_ + pass * kPassBytes, source_, pass, pass_count_);
      advance_pointer(source_, pass + 1 < kPassCount ? pass_stride_ : stage_stride_);
    }
  }

 private:
  const char* source_;
  int64_t pass_stride_, stage_stride_;
  uint32_t offset_;
  int pass_count_;
};

// The K reduction of one segment of one tile.
template <class Kernel>
class SoftwarePipeline {
 public:
  // `k` is the segment's first K index.
  GBI_INLINE SoftwarePipeline(const gbi_gemm_params& params, const gbi_gemm_params& gemm, const TileBounds& tile,
                              uint32_t k, int k_extent, char* shared)
      : params_(params), gemm_(gemm), tile_(tile), k_(k), k_extent_(k_extent), shared_(shared) {}

  // Starts to fill all stages but the last.
  GBI_INLINE void load_prologue() const {
#pragma unroll 1
    for (int stage = 0; stage + 1 < kStages; ++stage) {
      load_stage(stage * Kernel::kStageBytes, stage * kBlockK);
      cp_async_commit();
    }
  }

  // Follows load_prologue. It writes the last stage only after a barrier.
  GBI_INLINE void accumulate(typename Kernel::Accumulators& accumulators) const {
    constexpr int kPrologueK = (kStages - 1) * kBlockK;
    const auto has_whole_vectors = [&](const gbi_operand& operand, int row_count) {
      return is_k_major(operand) || row_count * kElementBytes % 16 == 0;
    };
    const bool has_whole_rows =
        has_whole_vectors(params_.mma_a, tile_.row_count) && has_whole_vectors(params_.mma_b, tile_.col_count);
    StageOffsets stages{.read = 0, .write = (kStages - 1) * Kernel::kStageBytes};
    cp_async_wait<kStages - 2>();
    __syncthreads();

    // Usually there are two runs: the iterations that load a whole stage, and those that load nothing. A stage that
    // ends inside K or inside a vector has a run of its own.
#pragma unroll 1
    for (int remaining_k = k_extent_; remaining_k > 0;) {
      const int unloaded_k = remaining_k - kPrologueK;
      const bool is_loading = has_whole_rows && unloaded_k >= kBlockK;
      const int run_k = is_loading ? unloaded_k & -kBlockK : unloaded_k > 0 ? kBlockK : remaining_k;
      if (!is_loading) load_stage(stages.write, k_extent_ - unloaded_k);
      const MmaALoader mma_a(make_loader<0>(k_extent_ - unloaded_k), is_loading);
      const MmaBLoader mma_b(make_loader<1>(k_extent_ - unloaded_k), is_loading);
      Kernel::dispatch_operands(params_, [&]<class Operands>(Operands) {
        run_iterations<Operands>(run_k, mma_a, mma_b, stages, accumulators);
      });
      remaining_k -= run_k;
    }
  }

 private:
  using WarpMma = typename Kernel::WarpMma;
  using MmaALoader = VectorLoader<Kernel, Kernel::kBlockM>;
  using MmaBLoader = VectorLoader<Kernel, Kernel::kBlockN>;
  static constexpr int kStages = Kernel::kStages, kElementBytes = WarpMma::InputTypes::kMinElementBytes,
                       kBlockK = Kernel::kBlockKBytes / kElementBytes;
  static_assert(kElementBytes == WarpMma::InputTypes::kMaxElementBytes, "all input types must have one size");
  static constexpr bool kIsKMajor = is_quantized(Kernel::kArithmetic);

  struct StageOffsets {
    uint32_t read, write;
  };

  GBI_INLINE static bool is_k_major(const gbi_operand& operand) { return kIsKMajor || operand.k_major; }

  // For mma_a (0) or mma_b (1), at `k` within the segment.
  template <int kIndex>
  GBI_INLINE auto make_loader(int k) const {
    gbi_operand operand = kIndex ? gemm_.mma_b : gemm_.mma_a;
    // A constant, so that the loader's other paths are not compiled.
    operand.alignment = 16;
    return CpAsyncLoader<Kernel, kIndex ? Kernel::kBlockN : Kernel::kBlockM>(
        operand, is_k_major(kIndex ? params_.mma_b : params_.mma_a), kElementBytes, tile_.batch,
        kIndex ? tile_.col : tile_.row, kIndex ? tile_.col_count : tile_.row_count, k_ + k);
  }

  // Loads any stage, with zeros past the end of K.
  GBI_INLINE void load_stage(uint32_t offset, int k) const {
    if (k >= k_extent_) return;
    make_loader<0>(k).load_next(shared_ + offset, k_extent_ - k, 0);
    make_loader<1>(k).load_next(shared_ + offset + Kernel::kMmaABytes, k_extent_ - k, 0);
  }

  // Accumulates the stages that hold the next `run_k` of K.
  template <class Operands>
  GBI_INLINE void run_iterations(int run_k, MmaALoader mma_a, MmaBLoader mma_b, StageOffsets& stages,
                                 typename Kernel::Accumulators& accumulators) const {
    constexpr StageLayout kMmaALayout = Operands::get_mma_a_layout(), kMmaBLayout = Operands::get_mma_b_layout();
    constexpr int kMmaK = WarpMma::template get_mma_k<Operands>(), kStepCount = Operands::kBlockK / kMmaK;
    static_assert(MmaALoader::supports(kMmaALayout) && MmaBLoader::supports(kMmaBLayout),
                  "one pass of the threads must cover whole periods of the swizzle");
    static_assert(kStepCount % 2 == 0, "a stage must have an even number of steps, for the two sets of fragments");
    const int lane = reload_lane_id();
    const Coord origin = Kernel::get_warp_origin(reload_warp_id());
    typename WarpMma::Fragments fragments[2];
    const auto load_fragments = [&](int step) {
      const char* stage = shared_ + stages.read;
      WarpMma::template load_fragments<Operands>(stage + kMmaALayout.get_offset(origin.row, 0),
                                                 stage + Kernel::kMmaABytes + kMmaBLayout.get_offset(origin.col, 0),
                                                 lane, step * kMmaK, fragments[step % 2]);
    };
    load_fragments(0);
#pragma unroll 1
    for (; run_k > 0; run_k -= kBlockK) {
#pragma unroll
      for (int step = 0; step < kStepCount; ++step) {
        load_fragments((step + 1) % kStepCount);
        WarpMma::template multiply_fragments<Operands, WarpMma>(fragments[step % 2], accumulators);
        if (step + 1 == kStepCount) continue;
        const uint32_t stage = get_shared_address(shared_) + stages.write;
        mma_a.load_part(stage, step, kStepCount - 1);
        mma_b.load_part(stage + Kernel::kMmaABytes, step, kStepCount - 1);
        if (step + 2 < kStepCount) continue;
        // This stage's last fragments are loaded, so the barrier also frees it.
        cp_async_commit();
        cp_async_wait<kStages - 2>();
        __syncthreads();
        const uint32_t next = stages.read + Kernel::kStageBytes;
        stages = {.read = next == kStages * Kernel::kStageBytes ? 0 : next, .write = stages.read};
      }
    }
  }

  const gbi_gemm_params &params_, &gemm_;
  TileBounds tile_;
  uint32_t k_;
  int k_extent_;
  char* shared_;
};

}  // namespace gbi::sm80
