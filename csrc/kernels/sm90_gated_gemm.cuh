// The consumer of sm90_gemm.cuh for gated GEMMs of one segment, on K-major bf16 or f16. The producer interleaves the
// gate and up weights, so the scheduler and the mainloop see an ordinary GEMM with twice D's columns.
#pragma once

#include "epilogue/mlp.cuh"
#include "kernels/sm90_wgmma_gemm.cuh"

namespace gbi::sm90 {

template <class Base, bool kGatesMmaA_>
struct GatedConsumer : Base {
  using Base::kBlockN, Base::kBlockNStep, Base::kMmaTilesM;
  static constexpr bool kGatesMmaA = kGatesMmaA_;
  static constexpr gbi_arithmetic kArithmetic = GBI_TENSOR;
  static constexpr gbi_tma_store_kind kTmaStore = GBI_TMA_STORE_NONE;
  static constexpr int kRunningAccumulatorBytes = 0;
  // A warp tile's results fill half of its rows if the weights are mma_a, else half of its columns.
  static constexpr int kWriterN = kGatesMmaA ? kBlockN : kBlockN / 2;
  static constexpr int kDeferredRegisters =
      Base::kWarpgroups > 1 && kMmaTilesM == 1 ? ceil_div(kWriterN, 64) * kStoreSubtileWords : 0;
  static_assert(kGatesMmaA || kBlockN % 32 == 0, "the writer stages columns in multiples of 16");

  struct alignas(16) Staging {
    char bytes[kStoreSubtileBytes];
  };

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) {
    return type == GBI_BF16 || type == GBI_F16 ? make_input_traits(type, GBI_K_MAJOR_ONLY) : gbi_input_traits{};
  }

  template <class Scheduler>
  GBI_INLINE static void consume(Pipeline pipeline, int warp, char*, Staging& staging, const CUtensorMap&) {
    const gbi_gemm_params& gemm = pipeline.gemm;
    Writer writer;
    float deferred[kDeferredRegisters ? kDeferredRegisters : 1] = {};
    wait_grid_dependency();

    uint32_t item = 0;
    for (Scheduler scheduler(gemm); !scheduler.is_done(); ++item) {
      if (Base::skip_peer_tile(pipeline, scheduler, warp, item)) continue;
      const int n_step_index =
          kBlockNStep < kBlockN ? __shfl_sync(kFullWarpMask, scheduler.get_tile().col_count - 1, 0) / kBlockNStep : 0;
      typename Base::Accumulators accumulators;
      clear_accumulators(accumulators);
      Base::wait_order_barrier(pipeline, warp, item);
      const uint32_t last_stage = issue_k_blocks(pipeline, warp, n_step_index, accumulators, [&](uint32_t remaining) {
        writer.write_deferred_subtile(deferred, staging.bytes, remaining);
      });
      Base::arrive_order_barrier(pipeline, warp);
      writer.write_deferred(deferred, staging.bytes);
      const TileBounds tile = scheduler.get_tile();
      scheduler.advance();
      Base::drain(pipeline, false, last_stage, accumulators);

      // Each MMA tile is moved into the first one's registers, so that they share one copy of the code.
#pragma unroll 1
      for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index) {
        finish_warp_tile(gemm, Base::get_warp_tile(tile, warp, mma_index), accumulators[0],
                         [&](const gbi_matrix& matrix, const TileBounds& bounds, const auto& values, bool is_d) {
                           writer.set_tile(gemm, matrix, bounds);
                           writer.write(values, staging.bytes, is_d && !scheduler.is_done(), deferred);
                         });
#pragma unroll
        for (int i = 0; i < kBlockN / 2; ++i) accumulators[0][i] = accumulators[kMmaTilesM - 1][i];
      }
    }
  }

 private:
  using Writer = WarpTileWriter<kWriterN, kDeferredRegisters>;
  // A lane's results in a warp tile, and the length of its runs of gate or up accumulators.
  static constexpr int kResults = kBlockN / 4, kRun = kGatesMmaA ? 2 : 4;

  // Returns the last stage, whose wgmmas are still in flight.
  template <class AfterKBlock>
  GBI_INLINE static uint32_t issue_k_blocks(Pipeline& pipeline, int warp, int n_step_index,
                                            typename Base::Accumulators& accumulators, AfterKBlock after_k_block) {
    uint32_t last_stage = 0;
    static_switch<GBI_F16 + 1, GBI_BF16>(pipeline.gemm.mma_a_type, [&](auto type) {
      using Traits = WgmmaTraits<gbi_type(type.value)>;
      const auto issue = [&](uint32_t k_block) {
        static_switch<kBlockN / kBlockNStep>(n_step_index, [&](auto index) {
          Base::template issue_k_block<Traits, (index.value + 1) * kBlockNStep>(pipeline, warp, k_block > 0,
                                                                                accumulators);
        });
      };
      last_stage = Base::run_k_blocks(pipeline, pipeline.count_k_blocks(pipeline.gemm.k), issue, after_k_block);
    });
    return last_stage;
  }

  // Calls store(matrix, bounds, values, is_d) for both halves of any pre-activation, and then for D.
  template <class Store>
  GBI_INLINE static void finish_warp_tile(const gbi_gemm_params& gemm, const TileBounds& warp_tile,
                                          const float (&accumulators)[kBlockN / 2], Store store) {
    float gate[kResults], up[kResults];
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const int index = i / kRun * 2 * kRun + i % kRun;
      gate[i] = accumulators[index], up[i] = accumulators[index + kRun];
    }
    // The loop gives all three stores one copy of the code. It exchanges the arrays, so that each stores `gate`.
    enum Part { kGate, kUp, kProduct };
    bool is_exchanged = gemm.is_up_first;
#pragma unroll 1
    for (int part = gemm.epilogue.pre_activation.data ? kGate : kProduct; part <= kProduct; ++part) {
      if (is_exchanged) {
#pragma unroll
        for (int i = 0; i < kResults; ++i) {
          const float first = gate[i];
          move_register(gate[i], up[i]), move_register(up[i], first);
        }
      }
      is_exchanged = true;
      if (part == kProduct) {
        WgmmaFragment<kArithmetic, kBlockN / 2, 16> fragment{gemm, warp_tile, gate, {}};
        apply_gate(gemm.epilogue.activation, fragment, up);
      }
      TileBounds bounds = warp_tile.transpose_if(kGatesMmaA);
      bounds.col = bounds.col / 2 + (part == kUp ? gemm.up_offset : 0);
      bounds.col_count /= 2;
      // With the weights as mma_a, rows 8 to 15 are out of bounds, and repeat rows 0 to 7.
      typename Writer::Fragment values;
#pragma unroll
      for (int i = 0; i < kWriterN / 2; ++i) values[i] = gate[kGatesMmaA ? i / 4 * 2 + i % 2 : i];
      store(part == kProduct ? gemm.epilogue.d : gemm.epilogue.pre_activation, bounds.transpose_if(kGatesMmaA), values,
            part == kProduct);
    }
  }
};

enum GatedOperand { kMmaA, kMmaB };

template <GatedOperand kOperand, WgmmaConfig kConfig, gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
using GatedGemm = GemmKernel<
    GatedConsumer<WgmmaMainloop<kConfig.schedule, kConfig.block_n, kConfig.atoms_k, kConfig.block_n_step, false>,
                  kOperand == kMmaA>,
    kSchedulerKind>;

}  // namespace gbi::sm90
