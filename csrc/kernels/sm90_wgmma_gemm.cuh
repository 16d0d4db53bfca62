// The consumer of sm90_gemm.cuh for every wgmma kernel: the tile loop around a mainloop, and an epilogue in registers
// with deferred or TMA stores.
#pragma once

#include "epilogue/prefetch.cuh"
#include "epilogue/shared_memory_epilogue.cuh"
#include "epilogue/sm90_warp_tile_writer.cuh"
#include "epilogue/sm90_wgmma_fragment.cuh"
#include "kernels/sm90_gemm.cuh"
#include "mainloop/sm90_wgmma_ss.cuh"

namespace gbi::sm90 {

// A mainloop derives from WgmmaMainloop, and may redefine its traits. Its device function
//   run<Scheduler>(pipeline, warp, segment, n_step_index, accumulators, after_k_block, before_drain)
// sets the accumulators to one segment's sums, in the first (n_step_index + 1) * kBlockNStep columns or more. It calls
// before_drain() once, where it can overlap a wait; with ping-pong, after its last wgmma is issued. If it has spare
// registers, it calls after_k_block(remaining) after each stage.
template <class Mainloop>
concept WgmmaMainloopTraits = requires(int operand, gbi_type type) {
  typename Mainloop::Accumulators;
  { Mainloop::kArithmetic } -> std::convertible_to<gbi_arithmetic>;
  // How it reads mma_a (0) or mma_b (1) of an element type.
  { Mainloop::get_input_traits(operand, type) } -> std::same_as<gbi_input_traits>;
};

template <WgmmaMainloopTraits Mainloop>
struct WgmmaConsumer : Mainloop {
  using Mainloop::kArithmetic, Mainloop::kBlockN, Mainloop::kBlockNStep, Mainloop::kIsPingPong, Mainloop::kMmaTilesM,
      Mainloop::kSpareRegisters, Mainloop::kTmaStore, Mainloop::kWarps;
  // The spare registers that hold results for deferred stores. A single consumer seldom has a next tile.
  static constexpr int kDeferredRegisters =
      Mainloop::kWarpgroups > 1 && kMmaTilesM == 1 && kSpareRegisters >= kBlockN / 4 ? kSpareRegisters : 0;
  static constexpr int kRunningValuesInMemory = kMmaTilesM * kBlockN / 2 - kSpareRegisters,
                       kRunningAccumulatorBytes = kWarps * kWarpSize * kRunningValuesInMemory * sizeof(float);

  // Ping-pong consumers can wait for their TMA stores; the others stage a whole tile of 16-bit results.
  static constexpr bool kStagesWholeTile = kTmaStore == GBI_TMA_STORE_EVERY_TILE && !kIsPingPong;
  static constexpr int kSubtilesPerBuffer = kStagesWholeTile ? ceil_div(kBlockN, 64) : 1 + kIsPingPong,
                       kBuffers = kStagesWholeTile ? kMmaTilesM : 1;
  struct alignas(16) Staging {
    char bytes[std::max({kBuffers * kSubtilesPerBuffer * kStoreSubtileBytes, Mainloop::kMinStagingBytes,
                         is_quantized(kArithmetic) * kSubtileElements * int(sizeof(float))})];
  };
  // The staging buffers follow the stages.
  static_assert(kWarps * sizeof(Staging) >= kWgmmaM * kSwizzleAtomBytes,
                "the staging buffers must cover what wgmma reads past a partial mma_a tile in the last stage");

  // Scalar code is slow in a single warp, so whatever can be delayed runs while the last stage's wgmmas are in flight.
  template <class Scheduler>
  GBI_INLINE static void consume(Pipeline pipeline, int warp, char* shared, Staging& staging,
                                 const CUtensorMap& d_map) {
    constexpr bool kMayUseTma = has_tma_store<WgmmaConsumer>(Scheduler::kSchedulerKind);
    // The operand loads and the writer's setup run as early as registers allow. Neither delays the order barrier.
    constexpr bool kPreparesEarly =
                       Mainloop::kPreparesEpilogueEarly && !(Scheduler::kIsGrouped && kMmaTilesM * kBlockN >= 256),
                   kLoadsBiasFirst = kPreparesEarly && !kIsPingPong && kBlockN <= 192,
                   kLoadsScalesFirst = !Mainloop::kPreparesEpilogueEarly && kMmaTilesM * kBlockN < 256;
    const gbi_gemm_params& params = pipeline.gemm;
    typename Mainloop::Accumulators accumulators = {};
    Writer writer;
    // The previous tile's deferred results until the first segment ends, and then the running accumulator.
    float spare[kSpareRegisters ? kSpareRegisters : 1] = {};
    wait_grid_dependency();

    uint32_t item = 0;
    for (Scheduler scheduler(params); !scheduler.is_done(); ++item) {
      if (Mainloop::skip_peer_tile(pipeline, scheduler, warp, item)) continue;
      const KRange k_range = scheduler.get_k_range();
      const gbi_gemm_params& gemm = scheduler.get_problem();
      const gbi_epilogue& epilogue = gemm.epilogue;
      BroadcastVector<kBlockN> bias[kMmaTilesM];
      if (kLoadsBiasFirst) load_bias(params, gemm, scheduler.get_tile(), warp, bias);
      ScalePair<float> tensor_scales;
      if (kLoadsScalesFirst) tensor_scales = load_tensor_scales<kArithmetic>(epilogue, scheduler.get_tile().batch);
      if (!Mainloop::kPreparesEpilogueEarly && (epilogue.bias.data || has_scale_vectors<kArithmetic>(epilogue)))
        prefetch_vectors(gemm, scheduler.get_tile(), warp);
      const int n_step_index =
          kBlockNStep < kBlockN ? __shfl_sync(kFullWarpMask, scheduler.get_tile().col_count - 1, 0) / kBlockNStep : 0;
      Mainloop::wait_order_barrier(pipeline, warp, item);

      TileBounds tile;
      bool is_identity, uses_tma;
      for (uint32_t k = k_range.k_begin;; k += params.segment) {
        const Segment segment = k_range.get_segment(params, k);
        const auto after_k_block = [&](uint32_t remaining) {
          writer.write_deferred_subtile(spare, staging.bytes, remaining);
        };
        Mainloop::template run<Scheduler>(pipeline, warp, segment, n_step_index, accumulators, after_k_block, [&] {
          if (segment.is_last) Mainloop::arrive_order_barrier(pipeline, warp);
          writer.write_deferred(spare, staging.bytes);
          tile = scheduler.get_tile();
          if (kPreparesEarly && !kLoadsBiasFirst) load_bias(params, gemm, tile, warp, bias);
          is_identity =
              kArithmetic == GBI_TENSOR && params.has_identity_epilogue && segment.is_first && segment.is_last;
          if (segment.is_last) scheduler.advance();
          uses_tma = kMayUseTma && params.has_d_map && (kTmaStore == GBI_TMA_STORE_EVERY_TILE || scheduler.is_done());
          if (kPreparesEarly && !uses_tma)
            writer.set_tile(gemm, params.epilogue.pre_activation.data ? epilogue.pre_activation : epilogue.d,
                            Mainloop::get_warp_tile(tile, warp, 0));
        });
        if (is_identity) break;
        if (!kLoadsScalesFirst) tensor_scales = load_tensor_scales<kArithmetic>(epilogue, tile.batch);
        fold_tile(params, gemm, tile, segment, tensor_scales, warp, shared, spare, accumulators);
        if (segment.is_last || kArithmetic == GBI_INTEGER) break;
      }

      if (!kPreparesEarly) load_bias(params, gemm, tile, warp, bias);
      // Each MMA tile is moved into the first one's registers, so that they share one copy of the code.
#pragma unroll 1
      for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index) {
        const TileBounds warp_tile = Mainloop::get_warp_tile(tile, warp, mma_index);
        WgmmaFragment<kArithmetic, kBlockN, kActivationBatch> fragment{gemm, warp_tile, accumulators[0], bias[0]};
        bool is_tile_set = kPreparesEarly && mma_index == 0;
        const auto store = [&](bool is_d) {
          if (uses_tma) return;
          const gbi_matrix& matrix = is_d ? epilogue.d : epilogue.pre_activation;
          if constexpr (is_quantized(kArithmetic)) {
            if (!Writer::can_write(gemm, warp_tile)) [[unlikely]] {
              store_bytes(gemm, matrix, warp_tile, accumulators[0], staging);
              // Tells the compiler that these registers were dead.
#pragma unroll
              for (float& word : spare) word = 0;
              writer = {};
              return;
            }
          }
          if (!is_tile_set) writer.set_tile(gemm, matrix, Mainloop::get_warp_tile(tile, warp, mma_index));
          writer.write(accumulators[0], staging.bytes, is_d && !scheduler.is_done(), spare);
          is_tile_set = false;
        };
        finish_fragment(params.epilogue, fragment, store, is_identity);
        if constexpr (kMayUseTma && kTmaStore == GBI_TMA_STORE_EVERY_TILE) {
          if (uses_tma)
            store_with_tma<kBlockN, kSubtilesPerBuffer, kBuffers>(
                params, d_map, Mainloop::get_warp_tile(tile, warp, mma_index), accumulators[0],
                staging.bytes + mma_index % kBuffers * kSubtilesPerBuffer * kStoreSubtileBytes);
        } else if constexpr (kMayUseTma) {
          if (uses_tma)
            return store_last_warp_tile(params, d_map, Mainloop::get_warp_tile(tile, warp, mma_index), accumulators[0],
                                        shared, warp);
        }
        bias[0] = bias[kMmaTilesM - 1];
#pragma unroll
        for (int i = 0; i < kBlockN / 2; ++i) accumulators[0][i] = accumulators[kMmaTilesM - 1][i];
      }
      // Tells the compiler that these registers were dead.
#pragma unroll
      for (int i = kDeferredRegisters; i < kSpareRegisters; ++i) spare[i] = 0;
    }
    if (kMayUseTma && kTmaStore == GBI_TMA_STORE_EVERY_TILE) wait_tma_store_reads<0>();
  }

 private:
  using Writer = WarpTileWriter<kBlockN, kDeferredRegisters, is_quantized(kArithmetic)>;

  // A large block_n has the most accumulators to rotate, and the registers for a larger batch.
  static constexpr int kActivationBatch =
      Mainloop::kPreparesEpilogueEarly && Mainloop::kWarpgroups == 2 && kMmaTilesM == 1 && kBlockN >= 160 ? 32 : 16;

  GBI_INLINE static void load_bias(const gbi_gemm_params& params, const gbi_gemm_params& gemm, const TileBounds& tile,
                                   int warp, BroadcastVector<kBlockN> (&bias)[kMmaTilesM]) {
#pragma unroll
    for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index) {
      bias[mma_index] = {};
      if (params.epilogue.bias.data)
        bias[mma_index].load(gemm.epilogue.bias, Mainloop::get_warp_tile(tile, warp, mma_index), is_bias_along_m(gemm));
    }
  }

  GBI_INLINE static void prefetch_vectors(const gbi_gemm_params& gemm, const TileBounds& tile, int warp) {
#pragma unroll 1
    for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index)
      prefetch_bias_and_scales<kArithmetic>(gemm, Mainloop::get_warp_tile(tile, warp, mma_index));
  }

  // Between segments, the first values of the running accumulator stay in `spare`, and the others in memory.
  GBI_INLINE static void fold_tile(const gbi_gemm_params& params, const gbi_gemm_params& gemm, const TileBounds& tile,
                                   Segment segment, ScalePair<float> tensor_scales, int warp, char* shared,
                                   float* spare, typename Mainloop::Accumulators& accumulators) {
    static_assert(kSpareRegisters % 4 == 0, "the running accumulator is stored as 4-element vectors");
    Vector4<float>* slot = get_running_accumulator_slot<float>(params, shared, kRunningAccumulatorBytes) +
                           reload_thread_id() / kWarpSize * kRunningValuesInMemory * 8 + reload_lane_id();
    static_for<kMmaTilesM>([&](auto mma_index) {
      constexpr int kInRegisters = mma_index.value == 0 && kArithmetic != GBI_INTEGER ? kSpareRegisters : 0;
      constexpr int kLoadBatch = kBlockN < 48                                      ? kBlockN / 2
                                 : kInRegisters < 24                               ? 16
                                 : kInRegisters < 48 || Mainloop::kWarpgroups == 3 ? 24
                                 : kBlockN < 256                                   ? 44
                                                                                   : 32;
      auto& values = accumulators[mma_index.value];
      WgmmaFragment<kArithmetic, kBlockN, kLoadBatch> fragment{
          gemm, Mainloop::get_warp_tile(tile, warp, mma_index.value), values, {}};
      fold_segment(gemm.epilogue, segment, tensor_scales, fragment, [&](auto body) {
#pragma unroll
        for (int i = 0; i < kInRegisters; ++i) body(i, spare[i]);
#pragma unroll
        for (int i = kInRegisters; i < kBlockN / 2; i += 4) {
          const Vector4<float> running = slot[(i - kInRegisters) / 4 * kWarpSize];
#pragma unroll
          for (int j = 0; j < 4; ++j) body(i + j, running.data[j]);
        }
      });
#pragma unroll
      for (int i = 0; i < kInRegisters; ++i) move_register(spare[i], values[i]);
      if (!segment.is_last && kArithmetic != GBI_INTEGER) {
#pragma unroll
        for (int i = kInRegisters; i < kBlockN / 2; i += 4)
          slot[(i - kInRegisters) / 4 * kWarpSize] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      }
      slot += (kBlockN / 2 - kInRegisters) * 8;
    });
  }

  // The outputs that the writer cannot store.
  GBI_INLINE static void store_bytes(const gbi_gemm_params& gemm, const gbi_matrix& matrix, const TileBounds& warp_tile,
                                     const float (&values)[kBlockN / 2], Staging& staging) {
    WgmmaAccumulators<kBlockN> accumulators;
    memcpy(accumulators.values, values, sizeof(values));
    for_each_subtile<kArithmetic>(
        gemm, accumulators, warp_tile, reinterpret_cast<float*>(staging.bytes),
        [&](int, int, const auto& fragment) { store_byte_vectors(matrix, fragment.slice, fragment.vectors); });
  }

  GBI_INLINE static void store_last_warp_tile(const gbi_gemm_params& gemm, const CUtensorMap& map,
                                              const TileBounds& warp_tile, const float (&accumulators)[kBlockN / 2],
                                              char* stages, int warp) {
    // After this barrier, no warp's wgmma reads the stages.
    sync_consumers<kWarps * kWarpSize>(0);
    const int subtile_count = is_32_bit(gemm.epilogue.d.type) ? ceil_div(kBlockN, 32) : ceil_div(kBlockN, 64);
    store_with_tma<kBlockN, 2, 0>(gemm, map, warp_tile, accumulators,
                                  stages + warp * subtile_count * kStoreSubtileBytes);
    wait_tma_store_reads<0>();
  }
};

// Tells the compiler that the previous tile's accumulators are dead. The fence keeps the moves before the order
// barrier.
template <int kMmaTilesM, int kCount>
GBI_INLINE void clear_accumulators(float (&accumulators)[kMmaTilesM][kCount]) {
#pragma unroll
  for (auto& values : accumulators) {
#pragma unroll
    for (float& value : values) value = 0;
    fence_operands(values);
  }
}

using enum ConsumerSchedule;

// The named parameters of the wgmma kernels in manifest.toml.
struct WgmmaConfig {
  ConsumerSchedule schedule;  // Also sets block_m.
  int block_n;
  int atoms_k = 1;                 // block_k of mma_b, in swizzle atoms of 128 bytes.
  int block_n_step = block_n;      // A smaller value makes block_n variable.
  bool stages_whole_tile = false;  // Takes shared memory from the pipeline, so that TMA stores every tile.
};

template <template <class> class Mainloop, WgmmaConfig kConfig,
          gbi_scheduler_kind kSchedulerKind = GBI_SCHEDULER_BATCHED>
using WgmmaGemm = GemmKernel<WgmmaConsumer<Mainloop<WgmmaMainloop<kConfig.schedule, kConfig.block_n, kConfig.atoms_k,
                                                                  kConfig.block_n_step, kConfig.stages_whole_tile>>>,
                             kSchedulerKind>;

}  // namespace gbi::sm90
