// The mainloop of warp (intra-block) split-K. Each warp loads and computes its own K blocks. It splits its block of
// mma_b once and reuses it for each MMA tile along M, so block_m can be whatever distributes the rows evenly over SMs.
//
// With very few rows in mma_b, K is tiled into the MMA: its unused rows and columns take the next 2^kLog2KParts - 1 K
// blocks, and only the results whose row and column belong to the same K block are kept. So even 256 rows of weights
// occupy every SM.
#pragma once

#include "mainloop/sm80_warp_loader.cuh"
#include "mainloop/sm80_warp_partials.cuh"
#include "ptx/pdl.cuh"

namespace gbi::sm80 {

// Computes the K blocks of [k, k + k_extent), and returns the number of slots that remain to be summed. `stage_count`
// counts the warps, each of which double-buffers both operands. The slots lie between those buffers and the running
// accumulator.
template <class Kernel, class Operands, int kLog2KParts>
GBI_INLINE int compute_partials(const gbi_gemm_params& gemm, const OperandTile (&operand_tiles)[2],
                                const WarpPartials& partials, uint32_t k, int k_extent, bool is_last_segment,
                                char* shared) {
  using WarpMma = typename Kernel::WarpMma;
  constexpr int kMmaTileRows = Kernel::kBlockM >> kLog2KParts;
  const int warp = get_warp_id(), blocks_per_round = gemm.stage_count << kLog2KParts,
            k_per_round = blocks_per_round * kSplitBlockK;
  const int warp_k = warp * kSplitBlockK << kLog2KParts, warp_k_extent = k_extent - warp_k;
  const int slot_capacity_bytes = gemm.running_accumulator_offset - gemm.stage_count * Kernel::kWarpBytes;
  const WarpLoader<Operands::get_mma_a_layout(), kLog2KParts> mma_a(operand_tiles[0], k + warp_k, k_extent);
  const WarpLoader<Operands::get_mma_b_layout(), kLog2KParts> mma_b(operand_tiles[1], k + warp_k, k_extent);
  const char *mma_a_stages = shared + warp * Kernel::kWarpBytes, *mma_b_stages = mma_a_stages + 2 * Kernel::kMmaABytes;
  int mma_a_stage_offset = 0, mma_b_stage_offset = 0;
  const auto load = [&](int row, int k_offset) {
    if (k_offset < warp_k_extent) {
      // The grid dependency wait follows loader setup, so that setup overlaps the previous kernel.
      wait_grid_dependency();
      mma_a.load(get_shared_address(mma_a_stages + mma_a_stage_offset), row, k_offset, warp_k_extent - k_offset);
      if (row == 0)
        mma_b.load(get_shared_address(mma_b_stages + mma_b_stage_offset), 0, k_offset, warp_k_extent - k_offset);
    } else if (is_last_segment) {
      // A warp whose range of K is empty has not waited yet.
      wait_grid_dependency();
      launch_dependents();
    }
    cp_async_commit();
    mma_a_stage_offset ^= Kernel::kMmaABytes;
  };

  load(0, 0);
  for (int k_offset = 0, used_slots = 0;;) {
    if (k_offset < warp_k_extent) {
      typename WarpMma::MmaBPieces b;
      const char* mma_b_stage = mma_b_stages + mma_b_stage_offset;
      mma_b_stage_offset ^= Kernel::kMmaBBytes;
#pragma unroll 1
      for (int row = 0; row < operand_tiles[0].row_count; row += kMmaTileRows) {
        const bool is_last_mma_tile = row + kMmaTileRows >= operand_tiles[0].row_count;
        load(is_last_mma_tile ? 0 : row + kMmaTileRows, is_last_mma_tile ? k_offset + k_per_round : k_offset);
        wait_for_cp_async(1);
        __syncwarp();
        if (row == 0) WarpMma::template split_mma_b<Operands>(mma_b_stage, Kernel::kBlockN, b);
        typename WarpMma::MmaAPieces a;
        WarpMma::template split_mma_a<Operands>(mma_a_stages + mma_a_stage_offset, Kernel::kBlockM, a);
        typename WarpMma::Fragment accumulators;
        WarpMma::multiply_pieces(a, b, gemm.swap_ab, accumulators);
        partials.template store_partial<kLog2KParts>(used_slots + (warp << kLog2KParts), row, accumulators);
        __syncwarp();
      }
    }
    used_slots += blocks_per_round, k_offset += k_per_round;
    if (k_offset >= k_extent) return used_slots - (k_offset - k_extent) / kSplitBlockK;
    if ((used_slots + blocks_per_round) * partials.get_bytes() <= slot_capacity_bytes) continue;
    __syncthreads();
    if (partials.is_reducing_thread()) partials.merge_slots(used_slots);
    used_slots = 1;
    __syncthreads();
  }
}

}  // namespace gbi::sm80
