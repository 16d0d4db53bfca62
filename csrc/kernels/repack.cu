// Repacks an operand that a mainloop cannot read: realigns, converts or transposes it, or counts its set bits.
// blockIdx.y selects the operand. On sm_90 these kernels use PDL.
#include "common/bf16x3.cuh"
#include "common/convert.cuh"
#include "common/utility.cuh"
#include "kernels/auxiliary.h"
#include "ptx/pdl.cuh"

namespace gbi {
namespace {

GBI_INLINE const char* get_source(const gbi_repack_operand& operand, uint64_t batch, uint64_t outer) {
  return static_cast<const char*>(operand.source) + batch * operand.source_batch_stride + outer * operand.source_stride;
}

GBI_INLINE char* get_destination(const gbi_repack_operand& operand, uint64_t batch, uint64_t outer) {
  return static_cast<char*>(operand.destination) + batch * operand.destination_batch_stride +
         outer * operand.destination_stride;
}

// The word at byte `inner` of `row`, with zeros past `row_bits`.
GBI_INLINE uint32_t load_word_guarded(const char* row, uint64_t inner, uint64_t row_bits) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= (8 * (inner + i) < row_bits ? uint8_t(row[inner + i]) : 0u) << 8 * i;
  return row_bits - 8 * inner < 32 ? word & ((1u << (row_bits - 8 * inner)) - 1) : word;
}

// Reads rows of any alignment, `bytes` (4, 8 or 16) at a time, with zeros past their ends.
class RowReader {
 public:
  GBI_INLINE RowReader(const gbi_repack_operand& operand, int bytes) : operand_(operand), bytes_(bytes) {
    const uint64_t bits = uint64_t(operand.inner_extent) * get_element_bits(operand.source_type),
                   row_bytes = ceil_div<uint64_t>(bits, 8);
    const int shift = __ffs(8 * bytes) - 1;
    last_index_ = bits - 1 >> shift, last_bits_ = bits - (uint64_t(last_index_) << shift);
    is_aligned_ =
        (reinterpret_cast<uintptr_t>(operand.source) | operand.source_stride | operand.source_batch_stride) % 16 == 0;
    is_contiguous_ = operand.source_stride == row_bytes &&
                     (operand.batch_count == 1 || operand.source_batch_stride == operand.outer_extent * row_bytes);
    contiguous_bytes_ = is_contiguous_ ? row_bytes * operand.outer_extent * operand.batch_count : row_bytes;
  }

  GBI_INLINE uint32_t get_reads_per_row() const { return last_index_ + 1; }

  GBI_INLINE uint4 read(uint32_t batch, uint32_t outer, uint32_t index) const {
    const uint64_t inner = uint64_t(index) * bytes_;
    const char* first = get_source(operand_, batch, outer) + inner;
    const int bits = index == last_index_ ? last_bits_ : 8 * bytes_;
    if (is_aligned_ && bits == 8 * bytes_) {
      if (bytes_ == 16) return *reinterpret_cast<const uint4*>(first);
      if (bytes_ == 4) return {*reinterpret_cast<const uint32_t*>(first)};
      const uint2 pair = *reinterpret_cast<const uint2*>(first);
      return {pair.x, pair.y};
    }
    // The enclosing aligned vectors are loaded only if all of their bytes belong to the operand.
    const int misalignment = reinterpret_cast<uintptr_t>(first) % 16,
              vector_count = 8 * misalignment + bits > 128 ? 2 : 1;
    const int64_t contiguous_offset =
        (is_contiguous_ ? first - static_cast<const char*>(operand_.source) : inner) - misalignment;
    if (contiguous_offset < 0 || contiguous_offset + 16 * vector_count > contiguous_bytes_) {
      const auto load_word = [&](int i) { return load_word_guarded(first, 4 * i, bits); };
      return {load_word(0), load_word(1), load_word(2), load_word(3)};
    }
    const uint4* aligned_vectors = reinterpret_cast<const uint4*>(first - misalignment);
    const uint4 realigned =
        extract_unaligned_vector(aligned_vectors[0], aligned_vectors[vector_count - 1], misalignment);
    const auto mask = [&](int i) { return __funnelshift_lc(~0u, 0, max(bits - 32 * i, 0)); };
    return {realigned.x & mask(0), realigned.y & mask(1), realigned.z & mask(2), realigned.w & mask(3)};
  }

 private:
  const gbi_repack_operand& operand_;
  int bytes_, last_bits_;
  uint32_t last_index_;
  bool is_aligned_, is_contiguous_;
  int64_t contiguous_bytes_;
};

// A flat vector index as (batch, outer, inner), so that a grid-stride loop needs no division.
struct VectorIndex {
  uint32_t batch, outer, inner;

  GBI_INLINE VectorIndex(uint32_t count, uint32_t inner_count, uint32_t outer_extent)
      : batch(count / inner_count / outer_extent),
        outer(count / inner_count % outer_extent),
        inner(count % inner_count) {}

  GBI_INLINE void add(const VectorIndex& other, uint32_t inner_count, uint32_t outer_extent) {
    batch += other.batch, outer += other.outer, inner += other.inner;
    if (inner >= inner_count) inner -= inner_count, ++outer;
    if (outer >= outer_extent) outer -= outer_extent, ++batch;
  }
};

// One bit for each nonzero byte.
GBI_INLINE uint32_t pack_bits(uint32_t bytes) { return (__vsetne4(bytes, 0) * 0x01020408) >> 24; }

enum Conversion { kCopy, kUpcast, kUnpackInt4, kPackBits, kSplit };

// A thread reads 16 bytes, except with kUpcast, where it writes 16 so that a warp's stores coalesce. With kUnpackInt4,
// two threads read the same bytes.
template <Conversion kConversion>
__global__ void __launch_bounds__(kAuxiliaryThreads) realign_kernel(const __grid_constant__ gbi_repack params) {
  const gbi_repack_operand& operand = params.operands[blockIdx.y];
  const RowReader reader(operand, kConversion != kUpcast ? 16 : get_element_bits(operand.source_type) == 8 ? 4 : 8);
  const uint32_t inner_count = reader.get_reads_per_row() << (kConversion == kUnpackInt4);
  const VectorIndex stride(gridDim.x * kAuxiliaryThreads, inner_count, operand.outer_extent);
  for (VectorIndex position(blockIdx.x * kAuxiliaryThreads + threadIdx.x, inner_count, operand.outer_extent);
       position.batch < operand.batch_count; position.add(stride, inner_count, operand.outer_extent)) {
    // The grid dependency wait follows the divisions, so that they overlap the previous kernel.
    wait_grid_dependency();
    launch_dependents();
    const uint32_t batch = position.batch, outer = position.outer, inner = position.inner;
    const uint4 words = reader.read(batch, outer, inner >> (kConversion == kUnpackInt4));
    const auto store = [&](auto value, uint64_t matrix) {
      reinterpret_cast<decltype(value)*>(get_destination(operand, matrix, outer))[inner] = value;
    };
    if constexpr (kConversion == kCopy) {
      store(words, batch);
    } else if constexpr (kConversion == kPackBits) {
      store(uint16_t(pack_bits(words.x) | pack_bits(words.y) << 4 | pack_bits(words.z) << 8 | pack_bits(words.w) << 12),
            batch);
    } else if constexpr (kConversion == kSplit) {
      float2 pairs[2];
      memcpy(pairs, &words, sizeof(pairs));
      uint32_t pieces[kPieces][2];
      split_pairs<SplitScope::kThread>([&](int i) { return pairs[i]; }, pieces);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) store(uint2{pieces[i][0], pieces[i][1]}, uint64_t(batch) * kPieces + i);
    } else if constexpr (kConversion == kUnpackInt4) {
      const auto unpack = [&](uint32_t packed_int4) { return unpack_int4_high(packed_int4, inner % 2); };
      store(uint4{unpack(words.x), unpack(words.y), unpack(words.z), unpack(words.w)}, batch);
    } else {
      const auto value = [&](int i) {
        return get_element_bits(operand.source_type) == 8
                   ? upcast_byte(words.x >> 8 * i, operand.source_type)
                   : upcast_16_bit((i < 2 ? words.x : words.y) >> i % 2 * 16, operand.source_type);
      };
      store(Vector4<float>{value(0), value(1), value(2), value(3)}, batch);
    }
  }
}

// Transposes the kCount by kCount elements in `words`, by swapping successively smaller off-diagonal blocks.
template <int kCount>
GBI_INLINE void transpose_square(uint32_t (&words)[kCount]) {
#pragma unroll
  for (int shift = 16; shift >= 32 / kCount; shift /= 2) {
    const int distance = shift * kCount / 32;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const uint32_t difference = (words[i] >> shift ^ words[i + distance]) & 0xFFFFFFFF / ((1u << shift) + 1);
      words[i] ^= difference << shift, words[i + distance] ^= difference;
    }
  }
}

// A word holds kCount elements, and a tile is kSide by kSide squares of them.
template <int kCount, int kSide>
__global__ void __launch_bounds__(kAuxiliaryThreads) transpose_kernel(const __grid_constant__ gbi_repack params) {
  constexpr int kPerPass = kAuxiliaryThreads / kSide, kTileExtent = kCount * kSide;
  __shared__ uint32_t tile[kCount][kSide][kSide + 1];
  const gbi_repack_operand& operand = params.operands[blockIdx.y];
  wait_grid_dependency();
  launch_dependents();
  const uint64_t row_bits = uint64_t(operand.inner_extent) * (32 / kCount),
                 inner_count = ceil_div<uint32_t>(operand.inner_extent, kTileExtent);
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(operand.source) | operand.source_stride | operand.source_batch_stride) % 4 == 0;
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const uint64_t tile_count = inner_count * ceil_div<uint32_t>(operand.outer_extent, kTileExtent);
  for (uint64_t index = blockIdx.x; index < tile_count * operand.batch_count; index += gridDim.x) {
    const uint32_t batch = index / tile_count, outer = index % tile_count / inner_count * kTileExtent,
                   inner = index % inner_count * kTileExtent;
    const uint64_t byte = (inner / kCount + x) * uint64_t(4);
    const char* source = get_source(operand, batch, outer + y * kCount);
    const int outer_extent = operand.outer_extent - outer - y * kCount;
    uint32_t words[kSide / kPerPass][kCount];
    const auto load = [&](auto load_word) {
#pragma unroll
      for (int i = 0; i < kTileExtent / kPerPass; ++i) {
        const int outer_offset = i / kCount * kPerPass * kCount + i % kCount;
        words[i / kCount][i % kCount] =
            outer_offset < outer_extent ? load_word(source + outer_offset * operand.source_stride) : 0;
      }
    };
    if (is_aligned && byte + 4 <= row_bits / 8) {
      load([&](const char* row) { return *reinterpret_cast<const uint32_t*>(row + byte); });
    } else {
      load([&](const char* row) { return load_word_guarded(row, byte, row_bits); });
    }
#pragma unroll
    for (int pass = 0; pass < kSide / kPerPass; ++pass) {
      transpose_square(words[pass]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) tile[i][x][y + pass * kPerPass] = words[pass][i];
    }
    __syncthreads();
    char* destination = get_destination(operand, batch, inner + y * kCount);
    // Unpacked int4 elements are written in whole groups of four words.
    const bool unpacks_int4 = kCount == 8 && operand.destination_type != operand.source_type;
    const int remaining = outer + (unpacks_int4 ? x & ~3 : x) * kCount < operand.outer_extent
                              ? int(operand.inner_extent - inner) - y * kCount
                              : 0;
#pragma unroll
    for (int i = 0; i < kTileExtent / kPerPass; ++i) {
      const int outer_offset = i / kCount * kPerPass * kCount + i % kCount;
      const uint32_t word = tile[i % kCount][y + i / kCount * kPerPass][x];
      char* row = destination + outer_offset * operand.destination_stride;
      if (outer_offset >= remaining) continue;
      if (unpacks_int4) {
        uint32_t* unpacked = reinterpret_cast<uint32_t*>(row) + 2 * (outer / kCount + (x & ~3));
        unpacked[x % 4] = unpack_int4_high(word, false), unpacked[4 + x % 4] = unpack_int4_high(word, true);
      } else {
        reinterpret_cast<uint32_t*>(row)[outer / kCount + x] = word;
      }
    }
    __syncthreads();
  }
}

// One warp for each row.
__global__ void __launch_bounds__(kAuxiliaryThreads) popcount_kernel(const __grid_constant__ gbi_repack params) {
  constexpr int kWarps = kAuxiliaryThreads / kWarpSize;
  const gbi_repack_operand& operand = params.operands[blockIdx.y];
  wait_grid_dependency();
  launch_dependents();
  for (uint64_t index = blockIdx.x * uint64_t(kWarps) + get_warp_id();
       index < uint64_t(operand.outer_extent) * operand.batch_count; index += gridDim.x * kWarps) {
    const char* row = get_source(operand, index / operand.outer_extent, index % operand.outer_extent);
    const uint32_t vector_count = operand.inner_extent / 128;
    int count = get_lane_id() < 4
                    ? __popc(load_word_guarded(row, vector_count * 16 + get_lane_id() * 4, operand.inner_extent))
                    : 0;
#pragma unroll 8
    for (uint32_t inner = get_lane_id(); inner < vector_count; inner += kWarpSize) {
      const uint4 bits = reinterpret_cast<const uint4*>(row)[inner];
      count += __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    }
    count = __reduce_add_sync(kFullWarpMask, count);
    if (get_lane_id() == 0) static_cast<int*>(operand.destination)[index] = count;
  }
}

}  // namespace

const void* get_repack_kernel(gbi_repack_kind kind, const gbi_repack_operand& operand) {
  const auto kernel = [&] {
    const int bits = get_element_bits(operand.source_type);
    if (kind == GBI_POPCOUNT) return popcount_kernel;
    if (kind == GBI_TRANSPOSE) {
      return bits == 32  ? transpose_kernel<1, 64>
             : bits == 8 ? transpose_kernel<4, 32>
             : bits == 4 ? transpose_kernel<8, 32>
                         : transpose_kernel<32, 16>;
    }
    if (operand.destination_type == operand.source_type) return realign_kernel<kCopy>;
    if (bits == 4 && operand.destination_type != GBI_F32) return realign_kernel<kUnpackInt4>;
    return operand.destination_type == GBI_B1 ? realign_kernel<kPackBits>
           : bits == 32                       ? realign_kernel<kSplit>
                                              : realign_kernel<kUpcast>;
  }();
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace gbi
