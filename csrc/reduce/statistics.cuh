// The arithmetic of the row reductions. gemm-bi/src/reference/reduction.rs repeats each step.
#pragma once

#include "epilogue/activation.cuh"
#include "reduce/elements.cuh"
#include "reduce/pairwise.cuh"

namespace gbi {

// The meanings of the two follow gbi_statistic. A plain sum is in `last`.
template <class Acc>
struct alignas(2 * sizeof(Acc)) Statistics {
  Acc first, last;
};

struct ChunkPosition {
  RowIndex row;
  uint64_t start;
  bool is_row_leader;
};

// Calls body(term), where term maps an element to what a statistic with one accumulator sums.
template <class Acc, class Body>
GBI_INLINE void dispatch_term(gbi_statistic statistic, Body body) {
  if (statistic == GBI_VALUE_SUM) return body([](Acc x) { return x; });
  if (statistic == GBI_ABSOLUTE_SUM) return body([](Acc x) { return fabs(x); });
  body([](Acc x) { return x * x; });
}

// log(x) for a finite x >= 1, from IEEE operations alone: the series of 2 atanh((m - 1) / (m + 1)).
template <class Acc>
GBI_INLINE Acc compute_log(Acc x) {
  int exponent;
  x = frexp(x, &exponent);
  if (x <= Acc(0.7071067811865476)) x *= 2, exponent -= 1;
  Acc series = 0;
  const Acc z = (x - 1) / (x + 1);
#pragma unroll
  for (int i = sizeof(Acc) == 4 ? 4 : 10; i >= 0; --i) series = fma(series, z * z, Acc(2.0 / (2 * i + 1)));
  return fma(Acc(exponent), Acc(0.6931471805599453), z * series);
}

GBI_CONSTEXPR bool is_elementwise(gbi_finalizer finalizer) {
  return finalizer == GBI_NORMALIZE || finalizer == GBI_SOFTMAX || finalizer == GBI_LOG_SOFTMAX;
}

template <class Acc>
GBI_INLINE Acc finalize_quotient(const gbi_reduce& params, Acc sum) {
  const Acc quotient = params.divisor == 1 ? sum : sum / Acc(params.divisor);
  return params.finalizer == GBI_ROOT_OF_QUOTIENT ? sqrt(quotient) : quotient;
}

template <class Acc>
GBI_INLINE void store_scalar(const gbi_rows& output, RowIndex row, Acc value) {
  dispatch_output_type<Acc>(output, [&]<class Output>(std::type_identity<Output>) {
    *get_address<Output>(output, row) = round_to<Output>(value);
  });
}

template <class Acc>
GBI_INLINE const Statistics<Acc>* get_chunk_statistics(const gbi_reduce& params, uint32_t flat_row) {
  return static_cast<const Statistics<Acc>*>(params.chunk_statistics) + uint64_t(flat_row) * params.chunk_count;
}

// Each statistic has these members:
//   kPadding         the value of elements past the row's end
//   compute          a chunk's statistics; it also does prepare_values
//   merge            a row's statistics from its chunks', in every lane of a warp
//   prepare_values   turns the loaded values into those that finalize_values expects
//   finalize_scalar  the result of a finalizer that gives one value for each row
//   finalize_values  the results of an elementwise finalizer

// GBI_VALUE_SUM, GBI_ABSOLUTE_SUM and GBI_SQUARE_SUM.
template <class Acc>
struct SingleSum {
  static constexpr Acc kPadding = 0;

  GBI_INLINE static Statistics<Acc> compute(const gbi_reduce& params, auto& chunk, int) {
    Acc sum;
    dispatch_term<Acc>(params.statistic,
                       [&](auto term) { sum = chunk.compute_sum(0, [&](Acc value, bool) { return term(value); }); });
    return {0, sum};
  }

  template <int kTermsPerLane>
  GBI_INLINE static Statistics<Acc> merge(const gbi_reduce& params, uint32_t flat_row) {
    const auto* chunks = get_chunk_statistics<Acc>(params, flat_row);
    return {0, sum_over_warp<Acc, kTermsPerLane>(params.chunk_count, [&](uint32_t i) { return chunks[i].last; })};
  }

  GBI_INLINE static void prepare_values(const gbi_reduce&, auto&, Statistics<Acc>) {}

  GBI_INLINE static Acc finalize_scalar(const gbi_reduce& params, Statistics<Acc> statistics) {
    return finalize_quotient(params, statistics.last);
  }

  GBI_INLINE static void finalize_values(const gbi_reduce& params, auto& chunk, Statistics<Acc> statistics,
                                         ChunkPosition position) {
    normalize(params, chunk, 0, statistics.last, position);
  }

  // LayerNorm of values from which `mean` has been subtracted, or RMSNorm with a mean of 0.
  template <class Values>
  GBI_INLINE static void normalize(const gbi_reduce& params, Values& chunk, Acc mean, Acc squares,
                                   ChunkPosition position) {
    const Acc inverse_deviation = 1 / sqrt(squares / Acc(params.divisor) + Acc(params.epsilon));
    if (position.is_row_leader) {
      if (params.mean.data) *get_address<Acc>(params.mean, position.row) = round_to<Acc>(mean);
      if (params.inverse_deviation.data) {
        *get_address<Acc>(params.inverse_deviation, position.row) = round_to<Acc>(inverse_deviation);
      }
    }
    chunk.for_each([&](Acc& value) { value *= inverse_deviation; });
    const auto combine_with = [&](const gbi_rows& operand, auto combine) {
      if (!operand.data) return;
      dispatch_operand_type<typename Values::Element>(operand, [&]<class Operand>(std::type_identity<Operand>) {
        const Operand* source = static_cast<const Operand*>(operand.data) + position.start * operand.element_stride;
        chunk.combine_with(operand, source, combine);
      });
    };
    combine_with(params.weight, [](Acc value, Acc weight) { return value * weight; });
    combine_with(params.bias, Add{});
  }
};

template <class Acc>
struct Moments : SingleSum<Acc> {
  GBI_INLINE static Statistics<Acc> compute(const gbi_reduce&, auto& chunk, int element_count) {
    const Acc sum = chunk.compute_sum(0, [](Acc value, bool) { return value; }), mean = sum / Acc(element_count);
    chunk.for_each([&](Acc& value) { value -= mean; });
    return {sum, chunk.compute_sum(1, [](Acc value, bool is_valid) { return is_valid ? value * value : Acc(0); })};
  }

  GBI_INLINE static void prepare_values(const gbi_reduce& params, auto& chunk, Statistics<Acc> statistics) {
    const Acc mean = statistics.first / Acc(params.divisor);
    chunk.for_each([&](Acc& value) { value -= mean; });
  }

  template <int kTermsPerLane>
  GBI_INLINE static Statistics<Acc> merge(const gbi_reduce& params, uint32_t flat_row) {
    constexpr uint64_t kChunkLength = GBI_REDUCE_CHUNK_LENGTH;
    const auto* chunks = get_chunk_statistics<Acc>(params, flat_row);
    const Acc sum = sum_over_warp<Acc, kTermsPerLane>(params.chunk_count, [&](uint32_t i) { return chunks[i].first; });
    const Acc mean = sum / Acc(params.row_length);
    const auto get_squares = [&](uint32_t i) {
      const Acc length = min(params.row_length - i * kChunkLength, kChunkLength);
      const Acc deviation = chunks[i].first / length - mean;
      return fma(length, deviation * deviation, chunks[i].last);
    };
    return {sum, sum_over_warp<Acc, kTermsPerLane>(params.chunk_count, get_squares)};
  }

  GBI_INLINE static void finalize_values(const gbi_reduce& params, auto& chunk, Statistics<Acc> statistics,
                                         ChunkPosition position) {
    Moments::normalize(params, chunk, statistics.first / Acc(params.divisor), statistics.last, position);
  }
};

template <class Acc>
struct Exponentials {
  static constexpr Acc kPadding = -INFINITY;

  GBI_INLINE static Statistics<Acc> compute(const gbi_reduce& params, auto& chunk, int) {
    const Acc maximum = chunk.compute_max(0);
    prepare_values(params, chunk, {maximum});
    if (params.finalizer == GBI_SOFTMAX) return {maximum, chunk.compute_sum(1, [](Acc value, bool) { return value; })};
    return {maximum, chunk.compute_sum(1, [&](Acc value, bool) { return compute_exp_negative(maximum - value); })};
  }

  template <int kTermsPerLane>
  GBI_INLINE static Statistics<Acc> merge(const gbi_reduce& params, uint32_t flat_row) {
    const auto* chunks = get_chunk_statistics<Acc>(params, flat_row);
    Acc maximum = -INFINITY;
#pragma unroll kTermsPerLane
    for (uint32_t i = get_lane_id(); i < params.chunk_count; i += kWarpSize)
      maximum = max_or_nan(maximum, chunks[i].first);
    maximum = reduce_lanes(maximum, kWarpSize, MaxOrNan{});
    const auto rescale = [&](uint32_t i) { return chunks[i].last * compute_exp_negative(maximum - chunks[i].first); };
    return {maximum, sum_over_warp<Acc, kTermsPerLane>(params.chunk_count, rescale)};
  }

  GBI_INLINE static void prepare_values(const gbi_reduce& params, auto& chunk, Statistics<Acc> statistics) {
    if (params.finalizer != GBI_SOFTMAX) return;
    chunk.for_each([&](Acc& value) { value = compute_exp_negative(statistics.first - value); });
  }

  GBI_INLINE static Acc finalize_scalar(const gbi_reduce&, Statistics<Acc> statistics) {
    return statistics.first + (isfinite(statistics.first) ? compute_log(statistics.last) : Acc(0));
  }

  GBI_INLINE static void finalize_values(const gbi_reduce& params, auto& chunk, Statistics<Acc> statistics,
                                         ChunkPosition) {
    if (params.finalizer == GBI_SOFTMAX) {
      const Acc scale = isfinite(statistics.first) ? 1 / statistics.last : Acc(NAN);
      chunk.for_each([&](Acc& value) { value *= scale; });
    } else {
      const Acc log_sum = isfinite(statistics.first) ? compute_log(statistics.last) : Acc(NAN);
      chunk.for_each([&](Acc& value) { value = (value - statistics.first) - log_sum; });
    }
  }
};

}  // namespace gbi
