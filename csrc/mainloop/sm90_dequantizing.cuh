// The mainloop of packed weights, which are mma_a: each warp dequantizes its rows in registers, between RS wgmmas or,
// for few tokens, `mma.sync`. One warp's instruction issue often sets the pace, so nothing is waited for as it is
// issued.
#pragma once

#include "common/stage_layout.cuh"
#include "common/weight_registers.cuh"
#include "mainloop/sm90_wgmma_ss.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma_sync.cuh"

namespace gbi::sm90 {

// With kWarpRows = 8, two warps share a row block, and half of the MMA's rows are unused. That halves each warp's
// instructions, for weights whose tiles would otherwise leave SMs idle.
template <class Base, int kWarpRows>
struct PackedWeightMainloop : Base {
  using Base::kAtomsK, Base::kBlockN, Base::kMmaTilesM;
  static constexpr gbi_arithmetic kArithmetic = GBI_TENSOR;
  static constexpr bool kReadsPackedWeights = true, kPreparesEpilogueEarly = kBlockN <= 64;
  static constexpr int kSpareRegisters = 0, kChunksPerStage = kAtomsK * kMmaStepsPerAtom / kChunkSteps;
  static_assert(kAtomsK * kMmaStepsPerAtom % kChunkSteps == 0,
                "atoms_k must be even, so that a stage has whole chunks");
  static constexpr int kBlockM = Base::kBlockM / kChunkRows * kWarpRows;
  static_assert(kWarpRows == kChunkRows || kWarpRows == kChunkRows / 2, "kWarpRows must be 16 or 8");
  static_assert(kBlockN > 16 || kMmaTilesM == 1, "mma.sync supports one MMA tile along M per warp");
  static_assert(!Base::kIsPingPong && !Base::kIsSplitK, "only single and cooperative consumers are supported");

  static constexpr gbi_input_traits get_input_traits(int, gbi_type type) { return get_dequantizing_input_traits(type); }

  GBI_INLINE static TileBounds get_warp_tile(const TileBounds& tile, int warp, int mma_index) {
    return tile.get_subtile(get_first_row(warp, mma_index), 0, kWarpRows, kBlockN);
  }

  template <class Scheduler, class AfterKBlock, class BeforeDrain>
  GBI_INLINE static void run(Pipeline& pipeline, int warp, Segment segment, int,
                             typename Base::Accumulators& accumulators, AfterKBlock, BeforeDrain before_drain) {
    // ptxas cannot keep register operands in flight past the switch, so this overlaps the first stage's loads instead.
    before_drain();
    if (Scheduler::kIsGrouped && segment.k_extent == 0) return Base::zero_accumulators(accumulators);
    static_switch<kWeightVariants>(get_weight_variant(pipeline.gemm), [&](auto variant) {
      accumulate_segment<WeightRegistersFor<variant.value>>(pipeline, warp, segment.k_extent, accumulators);
    });
  }

 private:
  GBI_INLINE static uint32_t get_first_row(uint32_t warp, int mma_index) {
    return (Base::get_wgmma_tile_index(warp, mma_index) * kWarpgroupWarps + warp % kWarpgroupWarps) * kWarpRows;
  }

  // A wgmma from registers takes 13 issue cycles however small its N, so few tokens take mma.sync instead.
  static constexpr bool kUsesMmaSync = kBlockN <= 16;
  // The unit is half of a chunk. Two consumers with short stages hide each other's loads, and have too few stages to
  // wait for the next one early.
  static constexpr int kUnitSteps = kChunkSteps / 2, kUnits = 2 * kChunksPerStage,
                       kLookahead = kUnits > 2 || Base::kWarpgroups == 1 ? 2 : 1;
  using WeightFragments = uint32_t[kUnitSteps * kMmaTilesM][4];
  using TokenFragments = uint32_t[kUsesMmaSync ? kBlockN / 8 : 1][2 * kUnitSteps];

  // A use that ptxas neither removes nor moves: a store that never executes.
  GBI_INLINE static void keep_live(const uint32_t (&a)[4], uint32_t nonzero) {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %4, 0; @p st.shared.v4.b32 [%4], {%0, %1, %2, %3};}" ::"r"(a[0]),
                 "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(nonzero)
                 : "memory");
  }

  // MMAs have consumed every load from `stage`, so this needs no proxy fence. Only the first lanes arrive, so the warp
  // barrier orders the other lanes' loads before them.
  GBI_INLINE static void release_stage(const Pipeline& pipeline, uint32_t stage) {
    __syncwarp();
    pipeline.consumer_release(stage);
  }

  // A unit of mma_b is one swizzle atom.
  GBI_INLINE static void load_tokens(uint32_t mma_b, int unit, const uint32_t (&lane_offsets)[2], TokenFragments& b) {
#pragma unroll
    for (int i = 0; i < kBlockN / 4; ++i)
      ldmatrix<true, 4>(mma_b + lane_offsets[i % 2] + (unit * kBlockN + i / 2 * 8) * kSwizzleAtomBytes,
                        b[i / 2] + i % 2 * 4);
  }

  template <gbi_type kType>
  GBI_INLINE static void multiply(const WeightFragments& a, const TokenFragments& b, uint32_t mma_b, int unit,
                                  typename Base::Accumulators& accumulators) {
    if constexpr (kUsesMmaSync) {
#pragma unroll
      for (int i = 0; i < kUnitSteps * kBlockN / 8; ++i) {
        const int step = i / (kBlockN / 8), j = i % (kBlockN / 8);
        mma_sync<kType>(accumulators[0] + 4 * j, a[step], b[j] + 2 * step);
      }
    } else {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kUnitSteps * kMmaTilesM; ++i) {
        const uint32_t offset = get_descriptor_offset<kAtomsK, true>(kBlockN, 0, unit * kUnitSteps + i / kMmaTilesM);
        wgmma<kBlockN, WgmmaTraits<kType>>(accumulators[i % kMmaTilesM], a[i],
                                           make_descriptor(make_descriptor_low<kAtomsK>(mma_b) + offset),
                                           /*accumulate=*/true);
      }
      wgmma_commit();
    }
  }

  // While one unit is multiplied, the next is dequantized and the one after it is loaded.
  template <class Registers>
  GBI_INLINE static void accumulate_segment(Pipeline& pipeline, int warp, uint32_t k_extent,
                                            typename Base::Accumulators& accumulators) {
    const gbi_gemm_params& gemm = pipeline.gemm;
    const int lane = reload_lane_id();
    typename Registers::Offsets offsets(gemm.mma_a_chunks.log2_group_size, lane);
    offsets.pin();
    constexpr StageLayout kAtomLayout{kBlockN, kSwizzleAtomBytes, sizeof(uint16_t), true, 0, 16};
    uint32_t token_offsets[] = {uint32_t(kAtomLayout.get_ldmatrix_offset(0, lane / 8 * 8, lane)),
                                uint32_t(kAtomLayout.get_ldmatrix_offset(0, 2 * kStepK + lane / 8 * 8, lane))};
    if (kUsesMmaSync) pin_registers(token_offsets);
    Registers packed[2][kMmaTilesM];
    WeightFragments a[2] = {};
    TokenFragments b[2];
    // Units from kUnits on are in the stage at `next`.
    uint32_t current = pipeline.get_stage_address(), next = current;
    const auto load_weights = [&](int unit) {
#pragma unroll
      for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index) {
        const uint32_t chunk = get_first_row(warp, mma_index) / kChunkRows * kChunksPerStage + unit % kUnits / 2,
                       address = (unit < kUnits ? current : next) + chunk * gemm.mma_a_chunks.bytes;
        packed[unit % 2][mma_index].load(static_cast<const char*>(__cvta_shared_to_generic(address)), offsets,
                                         unit % 2);
      }
    };
    const auto prepare_fragments = [&](int unit) {
      if constexpr (kUsesMmaSync)
        load_tokens((unit < kUnits ? current : next) + gemm.mma_b_loads.stage_offset, unit % kUnits, token_offsets,
                    b[unit % 2]);
#pragma unroll
      for (int i = 0; i < kUnitSteps * kMmaTilesM; ++i) {
        if constexpr (kWarpRows == kChunkRows) {
          packed[unit % 2][i % kMmaTilesM].dequantize(i / kMmaTilesM, a[unit % 2][i]);
        } else {
          packed[unit % 2][i % kMmaTilesM].dequantize_row(i / kMmaTilesM, warp & 1, a[unit % 2][i]);
        }
        fence_operands(a[unit % 2][i]);
        // Otherwise ptxas sinks each conversion to its MMA, and stalls before and after it.
        if (kUsesMmaSync && kWarpRows == kChunkRows) keep_live(a[unit % 2][i], k_extent);
      }
    };
    pipeline.consumer_wait();
    load_weights(0);
    if (kLookahead > 1) load_weights(1);
    prepare_fragments(0);
    Base::zero_accumulators(accumulators);

#pragma unroll
    for (int mma_index = 0; mma_index < kMmaTilesM; ++mma_index) fence_operands(accumulators[mma_index]);
    if (!kUsesMmaSync) wgmma_fence();
    const uint32_t k_block_count = pipeline.count_k_blocks(k_extent);
    uint32_t k_block = 0, stage = 0;
#pragma unroll 1
    do {
      const uint32_t previous_stage = stage;
      if (kUsesMmaSync && k_block > 0) release_stage(pipeline, previous_stage);
      stage = pipeline.stage, current = next;
      // The last stage is read again, since ptxas serializes the wgmmas if a branch skips those loads.
      pipeline.advance(k_block + 1 < k_block_count);
      next = pipeline.get_stage_address();
      bool is_next_full = false;
      static_for<kUnits>([&](auto unit) {
        multiply<Registers::kType>(a[unit.value % 2], b[unit.value % 2], current + gemm.mma_b_loads.stage_offset,
                                   unit.value, accumulators);
        if constexpr (!kUsesMmaSync) {
          wgmma_wait<1>();
          if (unit.value == 0 && k_block > 0) release_stage(pipeline, previous_stage);
          // Without a use after the wait, ptxas treats the operands of a wgmma that crosses the loop's back edge as
          // live from the kernel's entry, and so reserves separate registers for each variant.
#pragma unroll
          for (int i = 0; unit.value == 0 && i < kUnitSteps * kMmaTilesM; ++i) keep_live(a[1][i], k_extent);
        }
        // With two stages, the next one is filled only after the release of the previous one.
        if (unit.value + kLookahead + 1 == kUnits) is_next_full = pipeline.is_stage_full();
        if (unit.value + kLookahead == kUnits && !is_next_full) [[unlikely]]
          pipeline.consumer_wait();
        load_weights(unit.value + kLookahead);
        prepare_fragments(unit.value + 1);
      });
    } while (++k_block < k_block_count);
    if (kUsesMmaSync) {
      release_stage(pipeline, stage);
    } else {
      __syncwarp();
      Base::drain(pipeline, false, stage, accumulators);
    }
    pipeline.advance();
  }
};

template <class Base>
using DequantizingMainloop = PackedWeightMainloop<Base, 16>;
template <class Base>
using HalfTileDequantizingMainloop = PackedWeightMainloop<Base, 8>;

}  // namespace gbi::sm90
