// Copies an operand's tile into the stages of a multistage cp.async pipeline, from any alignment.
#pragma once

#include "common/dtype.cuh"
#include "common/stage_layout.cuh"
#include "common/static_dispatch.cuh"
#include "common/utility.cuh"
#include "common/vector.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/thread.cuh"

namespace gbi::sm80 {

constexpr int kMaxStages = 8;

GBI_INLINE void wait_for_cp_async(int pending) {
  static_switch<kMaxStages - 1>(pending, [](auto count) { cp_async_wait<count.value>(); });
}

// Prefetches `outer_extent` rows of `bytes` into L2, which is safe even while the previous kernel writes them. The
// block's last `warps` warps call this.
GBI_INLINE void prefetch_rows(const char* first, int64_t stride, int outer_extent, int bytes, int warps) {
  const int threads = warps * kWarpSize, thread = reload_thread_id() - (blockDim.x - threads);
#if __CUDA_ARCH__ >= 900
  if (bytes >= 1024) {
    // A warp's lanes would issue bulk prefetches serially, so only lane 0 does.
#pragma unroll 1
    for (int outer = thread / kWarpSize; thread % kWarpSize == 0 && outer < outer_extent; outer += warps) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(first + outer * stride), misalignment = -start % 16;
      prefetch_l2_bulk(start + misalignment, int(bytes - misalignment) & -16);
    }
    return;
  }
#endif
  constexpr int kCacheLine = 128;
  const int cache_lines_per_row = ceil_div(bytes, kCacheLine);
#pragma unroll 1
  for (int index = thread; index < outer_extent * cache_lines_per_row; index += threads) {
    prefetch_l2(first + index / cache_lines_per_row * stride + index % cache_lines_per_row * kCacheLine);
  }
}

template <class Kernel, int kTileRows>
class CpAsyncLoader {
 public:
  GBI_INLINE CpAsyncLoader(const gbi_operand& operand, bool k_major, int element_bytes, uint32_t batch,
                           uint32_t first_row, int row_count, uint32_t first_k)
      : stride_(operand.stride_bytes),
        alignment_(operand.alignment),
        layout_(Kernel::make_layout(kTileRows, element_bytes, k_major)),
        row_count_(row_count) {
    const int64_t outer = k_major ? first_row : first_k, inner = k_major ? first_k : first_row;
    origin_ = static_cast<const char*>(operand.data) + batch * operand.batch_stride_bytes + outer * stride_ +
              inner * element_bytes;
  }

  struct Source {
    const char* origin;  // The next stage's first element.
    int64_t stride;
    StageLayout layout;
    int row_count;
  };

  GBI_INLINE Source get_source() const { return {origin_, stride_, layout_, row_count_}; }

  GBI_INLINE void prefetch(int k_extent) const {
    prefetch_rows(origin_, stride_, layout_.k_major ? row_count_ : k_extent,
                  (layout_.k_major ? k_extent : row_count_) * layout_.element_bytes, Kernel::kLoaderWarps);
  }

  // `remaining` K indices are valid. Past them the stage holds `k_padding`; past `row_count_` it is undefined.
  GBI_INLINE void load_next(char* stage, int remaining, uint32_t k_padding) {
    const int element_bytes = layout_.element_bytes, shift = __ffs(element_bytes) - 1, block_k = kBlockKBytes >> shift;
    const int k_extent = min(remaining, block_k);
    const bool has_full_vectors = alignment_ == 16 && k_extent == block_k;
    if (has_full_vectors && row_count_ == kTileRows) {
      load_aligned<false>(stage);
    } else if (has_full_vectors && layout_.k_major) {
      load_aligned<true>(stage);
    } else if (kRealignsVectors && alignment_ < 16 && layout_.k_major) {
      load_realigned(stage, min(remaining, 4 * block_k) << shift);
    } else if (kBatchesScalarLoads && element_bytes == 2 &&
               (alignment_ < 16 || (layout_.k_major ? k_extent : row_count_) % 8 != 0)) {
      static_switch<2>(layout_.k_major, [&](auto k_major) { load_scalars_batched<k_major.value>(stage, k_extent); });
    } else {
      const int outer_extent = layout_.k_major ? row_count_ : block_k,
                valid_outer_extent = layout_.k_major ? row_count_ : k_extent;
      const int valid_bytes = (layout_.k_major ? k_extent : row_count_) * element_bytes;
      if (alignment_ == 16) {
        load_predicated<16>(stage, outer_extent, valid_outer_extent, valid_bytes, k_padding);
      } else if (alignment_ >= 4 || Kernel::WarpMma::InputTypes::kMinElementBytes >= 4 || kBatchesScalarLoads) {
        load_predicated<4>(stage, outer_extent, valid_outer_extent, valid_bytes, k_padding);
      } else {
        load_predicated<sizeof(MinElement)>(stage, outer_extent, valid_outer_extent, valid_bytes, k_padding);
      }
    }
    origin_ += layout_.k_major ? kBlockKBytes : block_k * stride_;
    valid_bytes_before_ = 16;
  }

  static constexpr gbi_unaligned_load_kind get_unaligned_load_kind() {
    return kBatchesScalarLoads ? GBI_LOAD_BATCHED_SCALARS
           : kRealignsVectors  ? GBI_LOAD_REALIGNED_VECTORS
                               : GBI_LOAD_SCALARS;
  }

 private:
  static constexpr int kBlockKBytes = Kernel::kBlockKBytes, kThreads = Kernel::kLoaderWarps * kWarpSize;
  using MinElement = std::conditional_t<Kernel::WarpMma::InputTypes::kMinElementBytes == 1, uint8_t, uint16_t>;
  static constexpr int kVectorCount = kTileRows * kBlockKBytes / 16;
  static_assert((kTileRows & (kTileRows - 1)) == 0, "kTileRows must be a power of two");
  static_assert(kTileRows >= 8 || Kernel::WarpMma::kIsSmallM, "kTileRows must be at least 8 without kIsSmallM");
  static_assert(kTileRows <= 2 * kThreads && kBlockKBytes <= 16 * kThreads,
                "one pass of the loader warps must cover a whole row");
  static constexpr int kSwizzle =
      Kernel::make_layout(kTileRows, Kernel::WarpMma::InputTypes::kMinElementBytes, true).swizzle;
  static_assert(kSwizzle == 0 || 4 * kBlockKBytes <= kSwizzle * kThreads,
                "the swizzle pattern must repeat within two passes of load_aligned");

  // With small M, repacking the weights would triple their memory traffic. These tiles' `k_padding` is zero.
  static constexpr bool kRealignsVectors = Kernel::kArithmetic == GBI_TENSOR && Kernel::kBlockN == 8;
  // For a batch of small problems, a repack would cost more than the GEMM. Here each outer index has one 16-bit element
  // per lane.
  static constexpr bool kBatchesScalarLoads =
      Kernel::kArithmetic == GBI_TENSOR && kBlockKBytes == 2 * kThreads && kTileRows == kThreads;

  GBI_INLINE int get_log2_inner_bytes() const { return __ffs(layout_.get_inner_bytes()) - 1; }

  GBI_INLINE static int get_thread_index() { return reload_thread_id() - (Kernel::kThreads - kThreads); }

  template <bool kIsPartialTile>
  GBI_INLINE void load_aligned(char* stage) const {
    const int first = get_thread_index(), outer = first * 16 >> get_log2_inner_bytes(),
              inner = first * 16 & (layout_.get_inner_bytes() - 1);
    const int vector_count = kIsPartialTile ? row_count_ * (kBlockKBytes / 16) : kVectorCount;
    const int outer_per_pass = kThreads * 16 >> get_log2_inner_bytes();
    const char* source = origin_ + outer * stride_ + inner;
    uint32_t destination = get_shared_address(stage) + layout_.get_byte_offset(outer, inner);
#pragma unroll
    for (int vector = 0; vector < kVectorCount; vector += kThreads) {
      if ((!kIsPartialTile && kVectorCount % kThreads == 0) || vector + first < vector_count)
        cp_async<16>(destination, source);
      source += outer_per_pass * stride_;
      destination = layout_.add_offsets(destination, layout_.get_byte_offset(outer_per_pass, 0));
    }
  }

  GBI_INLINE void load_realigned(char* stage, int remaining_bytes) const {
    constexpr int kVectorsPerRow = kBlockKBytes / 16, kOuterPerPass = kThreads / kVectorsPerRow;
    constexpr int kBatch = kTileRows < 4 * kOuterPerPass ? ceil_div(kTileRows, kOuterPerPass) : 4;
    const int inner = get_thread_index() % kVectorsPerRow * 16;
    const bool is_interior = valid_bytes_before_ + inner >= 16 && inner + 32 <= remaining_bytes;
#pragma unroll 1
    for (int first = get_thread_index() / kVectorsPerRow; first < row_count_; first += kBatch * kOuterPerPass) {
      const auto get_outer = [&](int i) { return min(first + i * kOuterPerPass, row_count_ - 1); };
      const auto get_source = [&](int i) { return origin_ + get_outer(i) * stride_ + inner; };
      const auto get_misalignment = [&](int i) { return int(reinterpret_cast<uintptr_t>(get_source(i)) % 16); };
      uint4 low[kBatch] = {}, high[kBatch] = {};
      if (is_interior) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const uint4* aligned = reinterpret_cast<const uint4*>(get_source(i) - get_misalignment(i));
          low[i] = aligned[0], high[i] = aligned[1];
          // These loads are synchronous, so prefetch the later stages into L2.
          if (inner % 128 == 16 && inner + 2 * kBlockKBytes < remaining_bytes)
            prefetch_l2(get_source(i) + 2 * kBlockKBytes);
        }
      } else if (inner < remaining_bytes) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const auto load_16_bits = [&](int j) -> uint32_t {
            return inner + 2 * j < remaining_bytes ? reinterpret_cast<const uint16_t*>(get_source(i))[j] : 0;
          };
          low[i] = {load_16_bits(0) | load_16_bits(1) << 16, load_16_bits(2) | load_16_bits(3) << 16,
                    load_16_bits(4) | load_16_bits(5) << 16, load_16_bits(6) | load_16_bits(7) << 16};
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kOuterPerPass >= row_count_) continue;
        *reinterpret_cast<uint4*>(stage + layout_.get_byte_offset(get_outer(i), inner)) =
            extract_unaligned_vector(low[i], high[i], is_interior ? get_misalignment(i) : 0);
      }
    }
  }

  template <bool kKMajor>
  GBI_INLINE void load_scalars_batched(char* stage, int k_extent) const {
    if constexpr (kBatchesScalarLoads) {
      constexpr StageLayout kLocalLayout = Kernel::make_layout(kTileRows, sizeof(uint16_t), kKMajor);
      const int inner = get_thread_index(),
                outer_extent = inner < (kKMajor ? k_extent : row_count_) ? kKMajor ? row_count_ : k_extent : 0;
      const char* source = origin_ + inner * sizeof(uint16_t);
      uint16_t values[kLocalLayout.get_outer_extent()];
#pragma unroll
      for (int outer = 0; outer < kLocalLayout.get_outer_extent(); ++outer, source += stride_)
        values[outer] = outer < outer_extent ? *reinterpret_cast<const uint16_t*>(source) : 0;
#pragma unroll
      for (int outer = 0; outer < kLocalLayout.get_outer_extent(); ++outer)
        *reinterpret_cast<uint16_t*>(
            stage + kLocalLayout.add_offsets(inner * sizeof(uint16_t), kLocalLayout.get_byte_offset(outer, 0))) =
            values[outer];
    }
  }

  template <int kAccessBytes>
  GBI_INLINE void load_predicated(char* stage, int outer_extent, int valid_outer_extent, int valid_bytes,
                                  uint32_t k_padding) const {
    constexpr int kUnroll = kAccessBytes < 4 ? 4 : 1;
#pragma unroll kUnroll
    for (int byte = get_thread_index() * kAccessBytes; byte < outer_extent << get_log2_inner_bytes();
         byte += kThreads * kAccessBytes) {
      const int outer = byte >> get_log2_inner_bytes(), inner = byte & (layout_.get_inner_bytes() - 1);
      const int valid = outer < valid_outer_extent ? max(0, min(kAccessBytes, valid_bytes - inner)) : 0;
      const char* source = origin_ + outer * stride_ + inner;
      char* destination = stage + layout_.get_byte_offset(outer, inner);
      const auto copy_element = [&](int inner) {
        *reinterpret_cast<MinElement*>(destination + inner) =
            inner < valid ? *reinterpret_cast<const MinElement*>(source + inner) : k_padding >> inner % 4 * 8;
      };
      if constexpr (kAccessBytes < 4) {
        copy_element(0);
      } else if (valid == kAccessBytes) {
        cp_async<kAccessBytes>(get_shared_address(destination), source);
      } else if (valid == 0) {
        Vector<uint32_t, kAccessBytes / 4> words;
#pragma unroll
        for (uint32_t& word : words.data) word = k_padding;
        *reinterpret_cast<decltype(words)*>(destination) = words;
      } else {
        // One cp.async could zero-fill the rest, but memory checkers assume that it reads all of its bytes.
#pragma unroll 1
        for (int word = 0; word < kAccessBytes; word += 4) {
          if (word + 4 <= valid) {
            cp_async<4>(get_shared_address(destination + word), source + word);
          } else {
#pragma unroll
            for (int inner = 0; inner < 4; inner += sizeof(MinElement)) copy_element(word + inner);
          }
        }
      }
    }
  }

  int64_t stride_;
  uint32_t alignment_;
  StageLayout layout_;
  int row_count_;
  int valid_bytes_before_ = 0;  // Bytes before `origin_` that are known to be in the same row.
  const char* origin_;
};

}  // namespace gbi::sm80
