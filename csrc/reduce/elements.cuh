// Typed access to the operands of a row reduction.
#pragma once

#include "common/convert.cuh"

namespace gbi {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr int kVectorLength = GBI_REDUCE_VECTOR_BYTES / sizeof(T);

// Calls body(type_identity<U>) for an operand whose type is the input's, T, or its accumulator's.
template <class T, class Body>
GBI_INLINE void dispatch_operand_type(const gbi_rows& operand, Body body) {
  if constexpr (sizeof(T) == 2) {
    if (operand.type == GBI_F32) return body(std::type_identity<float>{});
  }
  body(std::type_identity<T>{});
}

// The same for any type that accumulates in Acc, for a kernel that reads another kernel's accumulators.
template <class Acc, class Body>
GBI_INLINE void dispatch_output_type(const gbi_rows& output, Body body) {
  if constexpr (std::is_same_v<Acc, float>) {
    if (output.type == GBI_BF16) return body(std::type_identity<__nv_bfloat16>{});
    if (output.type == GBI_F16) return body(std::type_identity<__half>{});
  }
  body(std::type_identity<Acc>{});
}

struct RowIndex {
  uint32_t batch, row;

  GBI_INLINE RowIndex(uint32_t flat_index, uint32_t rows_per_matrix)
      : batch(flat_index < rows_per_matrix ? 0 : flat_index / rows_per_matrix),
        row(flat_index - batch * rows_per_matrix) {}
};

template <class T>
GBI_INLINE T* get_address(const gbi_rows& operand, RowIndex row, uint64_t index = 0) {
  return static_cast<T*>(operand.data) + row.batch * operand.batch_stride + row.row * operand.row_stride +
         index * operand.element_stride;
}

// Rounds to nearest even. f32 arithmetic already gives the canonical NaN, but f64 arithmetic keeps payloads.
template <class T>
GBI_INLINE T round_to(Accumulator<T> value) {
  if constexpr (std::is_same_v<T, double>) return value == value ? value : __longlong_as_double(INT64_MAX);
  return T(value);
}

// The header of cuda::std::bit_cast defines a symbol that the static library cannot hide.
template <class To, class From>
GBI_INLINE To cast_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "cast_bits needs types of equal size");
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Reads by words, since the compiler splits a struct of 16-bit members into a register for each.
template <class T, int kLength>
struct RawVector {
  using Word = std::conditional_t<sizeof(T) == 2 && kLength % 2 == 0, uint32_t, T>;
  Vector<Word, kLength * sizeof(T) / sizeof(Word)> words;

  GBI_INLINE static RawVector load_or_fill(const T* source, bool is_in_bounds, Accumulator<T> fill) {
    RawVector vector;
    if (is_in_bounds) {
      vector.words = *reinterpret_cast<const decltype(words)*>(source);
    } else {
      Accumulator<T> values[kLength];
#pragma unroll
      for (auto& value : values) value = fill;
      vector = pack(values);
    }
    return vector;
  }

  GBI_INLINE static RawVector pack(const Accumulator<T> (&values)[kLength]) {
    RawVector vector;
#pragma unroll
    for (int i = 0; i < kLength; i += sizeof(Word) / sizeof(T)) {
      if constexpr (std::is_same_v<Word, T>) {
        vector.words.data[i] = round_to<T>(values[i]);
      } else {
        constexpr gbi_type kType = std::is_same_v<T, __half> ? GBI_F16 : GBI_BF16;
        vector.words.data[i / 2] = round_pair<kType>(values[i], values[i + 1]);
      }
    }
    return vector;
  }

  GBI_INLINE Accumulator<T> operator[](int index) const {
    if constexpr (std::is_same_v<Word, T>) {
      return Accumulator<T>(words.data[index]);
    } else if constexpr (std::is_same_v<T, __half>) {
      return upcast_16_bit(words.data[index / 2] >> index % 2 * 16, GBI_F16);
    } else {
      return __uint_as_float(index % 2 ? words.data[index / 2] & 0xFFFF0000 : words.data[index / 2] << 16);
    }
  }

  GBI_INLINE void store(T* destination) const { *reinterpret_cast<decltype(words)*>(destination) = words; }
};

}  // namespace gbi
