// One chunk of a row, held in the registers of a group of threads.
#pragma once

#include "reduce/elements.cuh"
#include "reduce/pairwise.cuh"

namespace gbi {

// A thread holds vectors of adjacent elements. Adjacent lanes hold adjacent vectors, a warp's vectors are consecutive,
// and so are the warps. Every count is a power of two, so each level is a subtree of the row's pairwise sum.
// With kIsVectorized, every operand is, and the other access paths are not compiled.
template <class T, int kElementsPerThread, bool kIsVectorized>
class Chunk {
 public:
  using Element = T;
  using Acc = Accumulator<T>;
  static constexpr int kLength = kVectorLength<T>;
  static constexpr int kVectors = kElementsPerThread / kLength;
  static constexpr int kMaxWarps = GBI_REDUCE_CHUNK_LENGTH / kElementsPerThread / kWarpSize;

  // `thread_index` counts within the group. A group of more than one warp is a whole block.
  GBI_INLINE Chunk(const gbi_reduce& params, int thread_index, int element_count)
      : params_(params),
        lane_count_(min(params.threads_per_row, kWarpSize)),
        warp_start_(thread_index / kWarpSize * kVectors * kWarpSize * kLength),
        element_count_(element_count),
        lane_(thread_index % kWarpSize) {}

  // Calls body(value), also for the padding past `element_count`.
  template <class Body>
  GBI_INLINE void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kElementsPerThread; ++i) body(values_[i / kLength][i % kLength]);
  }

  GBI_INLINE void load(const T* source, Acc padding) {
    if (kIsVectorized || params_.input.is_vectorized) {
      RawVector<T, kLength> raw[kVectors];
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        const int start = get_vector_start(vector);
        raw[vector] = raw[vector].load_or_fill(source + start, start < element_count_, padding);
      }
#pragma unroll
      for (int i = 0; i < kVectors * kLength; ++i) values_[i / kLength][i % kLength] = raw[i / kLength][i % kLength];
      return;
    }
    if constexpr (sizeof(T) == 2) {
      if (can_realign(params_.input)) return load_realigned(source);
    }
    T raw[kVectors][kLength];
    for_each_striped(source, params_.input.element_stride, [&](int vector, int i, const T* address, bool is_valid) {
      raw[vector][i] = is_valid ? *address : T(padding);
    });
#pragma unroll
    for (int i = 0; i < kVectors * kLength; ++i) values_[i / kLength][i % kLength] = raw[i / kLength][i % kLength];
    exchange</*kToStriped=*/false>();
  }

  template <class Output>
  GBI_INLINE void store(Output* destination) {
    if (kIsVectorized || params_.output.is_vectorized) {
      for_each_vector([&](int vector) {
        const int start = get_vector_start(vector);
        if (start < element_count_) RawVector<Output, kLength>::pack(values_[vector]).store(destination + start);
      });
      return;
    }
    if constexpr (sizeof(Output) == 2) {
      if (can_realign(params_.output)) return store_realigned(destination);
    }
    exchange</*kToStriped=*/true>();
    for_each_striped(destination, params_.output.element_stride,
                     [&](int vector, int i, Output* address, bool is_valid) {
                       if (is_valid) *address = round_to<Output>(values_[vector][i]);
                     });
  }

  // Sets each value to combine(value, the element of `operand` at its index).
  template <class Operand, class Combine>
  GBI_INLINE void combine_with(const gbi_rows& operand, const Operand* source, Combine combine) {
    if (!kIsVectorized && !operand.is_vectorized) {
      return for_each_vector([&](int vector) {
        const int start = get_vector_start(vector);
        const Operand* address = source + start * operand.element_stride;
#pragma unroll
        for (int i = 0; i < kLength; ++i, address += operand.element_stride) {
          if (start + i < element_count_) values_[vector][i] = combine(values_[vector][i], Acc(*address));
        }
        // With every vector's loads in flight at once, registers would spill.
        __syncwarp();
      });
    }
    for_each_vector([&](int vector) {
      const int start = get_vector_start(vector);
      const auto raw = RawVector<Operand, kLength>::load_or_fill(source + start, start < element_count_, 0);
#pragma unroll
      for (int i = 0; i < kLength; ++i) values_[vector][i] = combine(values_[vector][i], raw[i]);
    });
  }

  // The pairwise sum of term(value, whether it is not padding). Each reduction of a kernel needs a `slot` of its own, 0
  // or 1.
  template <class Term>
  GBI_INLINE Acc compute_sum(int slot, Term term) {
    Acc sums[kVectors] = {};
    for_each_vector([&](int vector) {
      const int start = get_vector_start(vector);
      sums[vector] = sum_pairwise<kLength>(
          [&](int i) { return term(values_[vector][i], start + (kIsVectorized ? 0 : i) < element_count_); });
    });
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lane_count_) break;
      for_each_vector([&](int vector) { sums[vector] += __shfl_xor_sync(kFullWarpMask, sums[vector], distance); });
    }
    // Adding +0 hides the padding from the sign of a zero.
    return reduce_warps(slot, sum_pairwise<kVectors>([&](int vector) { return sums[vector]; }), 0, Add{}) + Acc(0);
  }

  GBI_INLINE Acc compute_max(int slot) {
    Acc maximum = -INFINITY;
    for_each([&](Acc value) { maximum = max_or_nan(maximum, value); });
    return reduce_warps(slot, reduce_lanes(maximum, lane_count_, MaxOrNan{}), -INFINITY, MaxOrNan{}) + Acc(0);
  }

 private:
  // Otherwise the compiler keeps every vector's index in a register from the load to the store.
  GBI_INLINE void refresh_lane() {
    if constexpr (kElementsPerThread == GBI_REDUCE_MAX_ELEMENTS) lane_ = reload_thread_id() & (lane_count_ - 1);
  }

  GBI_INLINE int get_warp_length() const { return kVectors * lane_count_ * kLength; }

  GBI_INLINE int get_vector_start(int vector) const { return warp_start_ + (vector * lane_count_ + lane_) * kLength; }

  template <class Body>
  GBI_INLINE void for_each_vector(Body body) {
    refresh_lane();
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      body(vector);
    }
  }

  // Scalar accesses of 16 bits are slow, so a warp whose elements all exist shifts aligned vectors instead.
  GBI_INLINE bool can_realign(const gbi_rows& operand) const {
    return operand.element_stride == 1 && lane_count_ == kWarpSize && warp_start_ + get_warp_length() <= element_count_;
  }

  GBI_INLINE static uint4 rotate_lanes(uint4 vector, int distance) {
    const auto rotate = [&](uint32_t word) { return __shfl_sync(kFullWarpMask, word, get_lane_id() + distance); };
    return {rotate(vector.x), rotate(vector.y), rotate(vector.z), rotate(vector.w)};
  }

  // A thread loads the aligned vector that ends its elements, and gets their start from the previous lane.
  GBI_INLINE void load_realigned(const T* source) {
    const int skew = reinterpret_cast<uintptr_t>(source) % sizeof(uint4) / sizeof(T);
    const int head_length = kLength - skew, last_vector = kVectors - 1;
    // The aligned vectors at the warp's two ends reach outside its elements, so one lane reads each element of those.
    const int edge_index = warp_start_ + lane_ - skew + (lane_ < kLength ? 0 : get_warp_length() - kLength);
    const bool is_edge = lane_ >= skew && lane_ < kLength + skew;
    const uint32_t edge = is_edge ? reinterpret_cast<const uint16_t*>(source)[edge_index] : 0;
    uint4 raw[kVectors];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const bool is_in_bounds = vector < last_vector || lane_ != kWarpSize - 1;
      raw[vector] =
          is_in_bounds ? *reinterpret_cast<const uint4*>(source + get_vector_start(vector) + head_length) : uint4{};
    }
    const auto gather_edge = [&](int first_lane) {
      const uint32_t pair = edge | __shfl_down_sync(kFullWarpMask, edge, 1) << 16;
      const auto get_word = [&](int word) { return __shfl_sync(kFullWarpMask, pair, first_lane + 2 * word); };
      return uint4{get_word(0), get_word(1), get_word(2), get_word(3)};
    };
    uint4 previous = gather_edge(0);
    const uint4 tail = gather_edge(kLength);
    for_each_vector([&](int vector) {
      const uint4 high = vector == last_vector && lane_ == kWarpSize - 1 ? tail : raw[vector];
      const uint4 low = rotate_lanes(lane_ == kWarpSize - 1 ? previous : high, -1);
      const auto elements = cast_bits<RawVector<T, kLength>>(extract_unaligned_vector(low, high, skew * sizeof(T)));
      previous = high;
#pragma unroll
      for (int i = 0; i < kLength; ++i) values_[vector][i] = elements[i];
    });
  }

  // A thread stores the aligned vector that starts its elements, whose first part is the previous lane's.
  GBI_INLINE void store_realigned(T* destination) {
    const int skew = reinterpret_cast<uintptr_t>(destination) % sizeof(uint4) / sizeof(T);
    uint4 previous = {};
    for_each_vector([&](int vector) {
      T* address = destination + get_vector_start(vector);
      const uint4 high = cast_bits<uint4>(RawVector<T, kLength>::pack(values_[vector]));
      const uint4 low = rotate_lanes(lane_ == kWarpSize - 1 ? previous : high, -1);
      const bool is_first = vector == 0 && lane_ == 0;
      const bool is_last = vector == kVectors - 1 && lane_ == kWarpSize - 1;
      if (!is_first)
        *reinterpret_cast<uint4*>(address - skew) =
            skew ? extract_unaligned_vector(low, high, (kLength - skew) * sizeof(T)) : high;
      previous = high;
      if (!is_first && !is_last) return;
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (is_first == (i < kLength - skew)) address[i] = round_to<T>(values_[vector][i]);
      }
    });
  }

  // In the striped order, adjacent lanes have adjacent elements, so that scalar accesses coalesce.
  template <class Address, class Body>
  GBI_INLINE void for_each_striped(Address address, int64_t stride, Body body) {
    refresh_lane();
    int index = warp_start_ + lane_;
    address += index * stride;
    const int end = min(element_count_, warp_start_ + get_warp_length());
#pragma unroll
    for (int i = 0; i < kVectors * kLength; ++i, index += lane_count_, address += lane_count_ * stride) {
      body(i / kLength, i % kLength, address, index < end);
    }
  }

  // Converts between the striped order and the vectors, through the warp's own shared memory.
  template <bool kToStriped>
  GBI_INLINE void exchange() {
    extern __shared__ __align__(16) char staging[];
    auto* blocked = reinterpret_cast<Vector<Acc, kLength>*>(staging) + threadIdx.x;
    Acc* striped = blocked[-lane_].data + lane_;
    for_each_vector([&](int vector) {
      Vector<Acc, kLength> buffer;
#pragma unroll
      for (int i = 0; i < kLength; ++i) (kToStriped ? buffer.data[i] : striped[i * lane_count_]) = values_[vector][i];
      if (kToStriped) *blocked = buffer;
      __syncwarp();
      if (!kToStriped) buffer = *blocked;
#pragma unroll
      for (int i = 0; i < kLength; ++i) values_[vector][i] = kToStriped ? striped[i * lane_count_] : buffer.data[i];
      __syncwarp();
    });
  }

  template <class Combine>
  GBI_INLINE Acc reduce_warps(int slot, Acc value, Acc identity, Combine combine) const {
    __shared__ Acc warp_values[2][kMaxWarps];
    if (params_.threads_per_row <= kWarpSize) return value;
    if (lane_ == 0) warp_values[slot][threadIdx.x / kWarpSize] = value;
    __syncthreads();
    const int warp = lane_ % kMaxWarps;
    value = warp * kWarpSize < params_.threads_per_row ? warp_values[slot][warp] : identity;
    return reduce_lanes(value, kMaxWarps, combine);
  }

  const gbi_reduce& params_;
  const int lane_count_, warp_start_, element_count_;
  int lane_;
  Acc values_[kVectors][kLength];
};

}  // namespace gbi
