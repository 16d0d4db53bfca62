// Scales each row by its largest magnitude, rounds it to integers, and writes their int8 slices K-major. The values of
// a short row stay in registers between the two passes. On sm_90 it uses PDL.
#include "common/convert.cuh"
#include "common/utility.cuh"
#include "kernels/fixed_point.h"
#include "ptx/pdl.cuh"
#include "ptx/thread.cuh"

namespace gbi {
namespace {

constexpr int kChunkK = GBI_SLICE_CHUNK_K;

GBI_CONSTEXPR int get_slice_count(gbi_type type) { return type == GBI_F32 ? 3 : 2; }
// The integer that has `digit` in each slice.
GBI_CONSTEXPR uint32_t repeat_digit(gbi_type type, uint32_t digit) {
  return digit * ((1u << 8 * get_slice_count(type)) - 1) / 255;
}

// kChunkK indices of kRowCount rows, as the 16-byte vectors in which they lie in memory.
template <gbi_type kType, bool kKMajor>
struct Chunk {
  using Bits = std::conditional_t<kType == GBI_F32, uint32_t, uint16_t>;
  static constexpr int kVectorLength = 16 / sizeof(Bits), kRowCount = kKMajor ? 1 : kVectorLength;
  static constexpr int kVectorCount = kChunkK * kRowCount / kVectorLength, kWordLength = kVectorLength / 4;

  Vector4<uint32_t> vectors[kVectorCount];

  // Elements from `row_count` or `k_count` on are zero. `stride_bytes` is between K indices.
  GBI_INLINE void load(const char* source, int64_t stride_bytes, int row_count, int k_count) {
    const int64_t vector_stride = kKMajor ? 16 : stride_bytes;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(source) | vector_stride) % 16 == 0;
    if (is_aligned && row_count >= kRowCount && (!kKMajor || k_count % kVectorLength == 0 || k_count >= kChunkK)) {
#pragma unroll
      for (int v = 0; v < kVectorCount; ++v, source += vector_stride) {
        vectors[v] = v * kChunkK / kVectorCount < k_count ? *reinterpret_cast<const Vector4<uint32_t>*>(source)
                                                          : Vector4<uint32_t>{};
      }
      return;
    }
    // Each iteration shifts one element into every vector. Unrolled, its loads would take too many registers.
#pragma unroll 1
    for (int i = kVectorLength - 1; i >= 0; --i) {
      const char* element = source + i * sizeof(Bits);
#pragma unroll
      for (int v = 0; v < kVectorCount; ++v, element += vector_stride) {
        const bool is_in_bounds = kKMajor ? v * kVectorLength + i < k_count : v < k_count && i < row_count;
        const uint32_t bits = is_in_bounds ? *reinterpret_cast<const Bits*>(element) : 0;
        uint32_t (&words)[4] = vectors[v].data;
#pragma unroll
        for (int word = 3; word > 0; --word)
          words[word] = kWordLength == 1 ? words[word - 1] : __funnelshift_l(words[word - 1], words[word], 16);
        words[0] = kWordLength == 1 ? bits : words[0] << 16 | bits;
      }
    }
  }

  GBI_INLINE float get_value(int row, int k) const {
    const int index = k * kRowCount + row;
    const uint32_t word = vectors[index / kVectorLength].data[index / kWordLength % 4];
    if (kType == GBI_BF16) return __uint_as_float(index % 2 ? word & 0xFFFF0000 : word << 16);
    return kType == GBI_F32 ? __uint_as_float(word) : upcast_16_bit(word >> index % 2 * 16, GBI_F16);
  }

  // Writes the slices of one row, scaled by 2^exponent, from the low one at `destination`.
  GBI_INLINE void store_slices(int row, int exponent, int8_t* destination, int slice_stride) const {
    // The scale can exceed f32. If the first product is inexact, it is subnormal, and the integer is 0 regardless.
    const float first_factor = __int_as_float((127 + (exponent >> 1)) << 23),
                second_factor = __int_as_float((127 + exponent - (exponent >> 1)) << 23);
    Vector4<uint32_t> slices[get_slice_count(kType)];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      // With 128 added to each digit, the digits are the bytes.
      uint32_t biased[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        biased[i] =
            __float2int_rn(get_value(row, 4 * word + i) * first_factor * second_factor) + repeat_digit(kType, 128);
#pragma unroll
      for (int slice = 0; slice < get_slice_count(kType); ++slice) {
        const uint32_t pair_selector = 0x5140 + slice / 2 * 0x2222;
        slices[slice].data[word] =
            0x80808080 ^ __byte_perm(__byte_perm(biased[0], biased[1], pair_selector),
                                     __byte_perm(biased[2], biased[3], pair_selector), 0x5410 + slice % 2 * 0x2222);
      }
    }
#pragma unroll
    for (int slice = 0; slice < get_slice_count(kType); ++slice)
      *reinterpret_cast<Vector4<uint32_t>*>(destination + slice * slice_stride) = slices[slice];
  }
};

// Replaces each value by its maximum over the threads whose indices differ only in the bits of `thread_mask`.
template <int kCount>
GBI_INLINE void reduce_maxima(uint32_t (&maxima)[kCount], uint32_t thread_mask) {
  __shared__ uint32_t shared_maxima[kCount][kAuxiliaryThreads];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (!(thread_mask & distance)) continue;
#pragma unroll
    for (uint32_t& value : maxima) value = max(value, __shfl_xor_sync(kFullWarpMask, value, distance));
  }
  if (thread_mask < kWarpSize) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared_maxima[i][threadIdx.x] = maxima[i];
  __syncthreads();
#pragma unroll
  for (int distance = kWarpSize; distance < kAuxiliaryThreads; distance += kWarpSize) {
    if (distance & ~thread_mask) continue;
#pragma unroll
    for (int i = 0; i < kCount; ++i) maxima[i] = max(maxima[i], shared_maxima[i][threadIdx.x ^ distance]);
  }
  __syncthreads();
}

// The exponent of the largest power of two that keeps a finite `max_magnitude` at or below the maximum integer.
template <gbi_type kType>
GBI_INLINE int get_scale_exponent(float max_magnitude) {
  // The difference of the bits borrows from the exponent if the maximum integer has the smaller significand.
  return (__double_as_longlong(repeat_digit(kType, 127)) - __double_as_longlong(max_magnitude)) >> 52;
}

template <gbi_type kType, bool kKMajor>
GBI_INLINE void slice_operand(const gbi_slice& params, const gbi_slice_operand& operand) {
  using RowChunk = Chunk<kType, kKMajor>;
  constexpr int kRowCount = RowChunk::kRowCount, kChunkCount = kKMajor ? GBI_SLICE_K_MAJOR_CHUNKS : 1;
  constexpr int kSliceCount = get_slice_count(kType), kElementBytes = get_element_bytes(kType);

  // A row group is the rows of one chunk. Consecutive threads advance along the source's contiguous dimension.
  const uint32_t k_threads = 1u << operand.log2_k_threads,
                 groups_per_block = kAuxiliaryThreads >> operand.log2_k_threads;
  const uint32_t k_thread = kKMajor ? threadIdx.x % k_threads : threadIdx.x / groups_per_block,
                 local_group = kKMajor ? threadIdx.x >> operand.log2_k_threads : threadIdx.x % groups_per_block;
  const uint32_t groups_per_entry = ceil_div<uint32_t>(operand.row_count, kRowCount);
  const uint64_t group_count = uint64_t(groups_per_entry) * operand.entry_count;
  const int padded_k = params.padded_k, chunk_stride = k_threads * kChunkK, k_per_step = kChunkCount * chunk_stride;
  const int64_t k_stride = kKMajor ? kElementBytes : operand.stride_bytes,
                row_stride = kKMajor ? operand.stride_bytes : kElementBytes;
  // The GEMM kernel may prefetch its weights while this kernel still waits.
  launch_dependents();
  wait_grid_dependency();

  for (uint64_t first_group = uint64_t(blockIdx.x) * groups_per_block; first_group < group_count;
       first_group += uint64_t(gridDim.x) * groups_per_block) {
    // A thread past the last group loads and stores nothing, but takes part in the reduction.
    const bool is_in_bounds = first_group + local_group < group_count;
    const uint64_t group = is_in_bounds ? first_group + local_group : first_group;
    const uint32_t entry = operand.entry_count > 1 ? group / groups_per_entry : 0,
                   first_row = (uint32_t(group) - entry * groups_per_entry) * kRowCount;
    const int row_count = is_in_bounds ? operand.row_count - first_row : 0;
    const int k_begin = params.segment_ends ? params.segment_ends[entry] : 0,
              k_count = !is_in_bounds         ? 0
                        : params.segment_ends ? max(params.segment_ends[entry + 1] - k_begin, 0)
                                              : params.k;
    const char* source = static_cast<const char*>(operand.source) + entry * operand.entry_stride_bytes +
                         first_row * row_stride + k_begin * k_stride;

    RowChunk chunks[kChunkCount] = {};
    const auto load_step = [&](int step_k) {
#pragma unroll
      for (int c = 0; c < kChunkCount; ++c) {
        const int k = step_k + c * chunk_stride + k_thread * kChunkK;
        chunks[c].load(source + k * k_stride, k_stride, row_count, max(k_count - k, 0));
      }
    };

    // The bits of magnitudes order as the magnitudes do, and those of a NaN are above all others.
    uint32_t maxima[kRowCount] = {};
    int step_k = 0;
#pragma unroll 1
    for (;; step_k += k_per_step) {
      load_step(step_k);
#pragma unroll
      for (int i = 0; i < kChunkCount * kChunkK * kRowCount; ++i) {
        const float value = chunks[i / kRowCount / kChunkK].get_value(i % kRowCount, i / kRowCount % kChunkK);
        maxima[i % kRowCount] = max(maxima[i % kRowCount], __float_as_uint(value) & 0x7FFFFFFF);
      }
      if (step_k + k_per_step >= padded_k) break;
    }
    reduce_maxima(maxima, kKMajor ? k_threads - 1 : kAuxiliaryThreads - groups_per_block);

    int exponents[kRowCount];
#pragma unroll
    for (int row = 0; row < kRowCount; ++row) {
      // A row of zeros may have any scale, and the slices of a row that is not finite do not matter.
      const bool is_finite = maxima[row] < 0x7F800000;
      exponents[row] = is_finite ? get_scale_exponent<kType>(__uint_as_float(max(maxima[row], 1u))) : 0;
      const int64_t biased_exponent = 1023 - exponents[row] + 8 * (kSliceCount - 2);
      if (k_thread == 0 && row < row_count) {
        operand.inverse_scales[uint64_t(entry) * operand.scales_per_entry + first_row + row] =
            __longlong_as_double(is_finite ? biased_exponent << 52 : INT64_MAX);
      }
    }

    const int slice_stride = operand.is_high_slice_first ? -padded_k : padded_k;
    int8_t* low_slices = operand.slices + (uint64_t(entry) * operand.row_count + first_row) * kSliceCount * padded_k +
                         (operand.is_high_slice_first ? (kSliceCount - 1) * padded_k : 0);
    // The second pass descends, so that it starts with the values in registers and then those most recently cached.
#pragma unroll 1
    for (;; load_step(step_k -= k_per_step)) {
#pragma unroll
      for (int i = 0; i < kChunkCount * kRowCount; ++i) {
        const int c = i / kRowCount, row = i % kRowCount, k = step_k + c * chunk_stride + k_thread * kChunkK;
        if (k < padded_k && row < row_count)
          chunks[c].store_slices(row, exponents[row], low_slices + row * kSliceCount * padded_k + k, slice_stride);
      }
      if (step_k == 0) break;
    }
  }
}

// blockIdx.y is the operand. Transposing in registers takes several times as many, so only some kernels can.
template <gbi_type kType, bool kCanTranspose>
__global__ void __launch_bounds__(kAuxiliaryThreads, kCanTranspose      ? 2
                                                     : kType == GBI_F32 ? 3
                                                                        : 4)
    slice_kernel(const __grid_constant__ gbi_slice params) {
  const gbi_slice_operand& operand = params.operands[blockIdx.y];
  if constexpr (kCanTranspose) {
    if (!operand.k_major) return slice_operand<kType, false>(params, operand);
  }
  slice_operand<kType, true>(params, operand);
}

template <bool kCanTranspose>
const void* select_slice_kernel(gbi_type type) {
  return reinterpret_cast<const void*>(type == GBI_F32    ? slice_kernel<GBI_F32, kCanTranspose>
                                       : type == GBI_BF16 ? slice_kernel<GBI_BF16, kCanTranspose>
                                                          : slice_kernel<GBI_F16, kCanTranspose>);
}

}  // namespace

const void* get_slice_kernel(const gbi_slice& params) {
  const bool is_k_major = params.operands[0].k_major && params.operands[params.operand_count - 1].k_major;
  return is_k_major ? select_slice_kernel<false>(params.type) : select_slice_kernel<true>(params.type);
}

}  // namespace gbi
