// The row-reduction kernels. Every sum is pairwise by element index, so the launch configuration changes no bit. On
// sm_90 they use PDL.
#include "kernels/row_reduce.h"
#include "ptx/pdl.cuh"
#include "reduce/chunk.cuh"
#include "reduce/statistics.cuh"

namespace gbi {
namespace {

template <template <class> class Statistic>
constexpr bool kIsExponentials = std::is_same_v<Statistic<float>, Exponentials<float>>;

// The blocks that fit an SM without spills. Bandwidth follows this, since a block loads only when it starts.
template <template <class> class Statistic>
constexpr int get_min_blocks(int elements_per_thread, bool is_vectorized, bool stores_values) {
  if (elements_per_thread == GBI_REDUCE_MIN_ELEMENTS) return 1;
  const bool loads_weights = stores_values && !kIsExponentials<Statistic>;
  return loads_weights && !is_vectorized ? 3 : 4;
}

// The stages GBI_WHOLE_ROWS, GBI_CHUNK_STATISTICS and GBI_APPLY_STATISTICS. `Statistic` is from statistics.cuh.
// kStoresValues is for the stages that write an elementwise result.
template <class T, template <class> class Statistic, int kElements, bool kIsVectorized, bool kStoresValues,
          class Acc = Accumulator<T>>
__global__ void __launch_bounds__(GBI_REDUCE_CHUNK_LENGTH / kElements,
                                  get_min_blocks<Statistic>(kElements, kIsVectorized, kStoresValues))
    reduce_chunks(const __grid_constant__ gbi_reduce params) {
  uint32_t flat_row = blockIdx.x, chunk_index = 0, thread_index = threadIdx.x;
  if (params.stage != GBI_WHOLE_ROWS) {
    // The second pass runs backwards, so that it starts with the chunks that are still in L2.
    const uint32_t block = params.stage == GBI_APPLY_STATISTICS ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    flat_row = block / params.chunk_count;
    chunk_index = block - flat_row * params.chunk_count;
  } else if (params.threads_per_row <= kWarpSize) {
    const int shift = __ffs(params.threads_per_row) - 1;
    flat_row = blockIdx.x * (blockDim.x >> shift) + (threadIdx.x >> shift);
    thread_index &= params.threads_per_row - 1;
  }
  // Groups past the last row stay, with no elements, for their warp's shuffles.
  const bool is_valid = flat_row < params.row_count, is_leader = is_valid && thread_index == 0;
  const uint64_t chunk_start = uint64_t(chunk_index) * GBI_REDUCE_CHUNK_LENGTH;
  const int element_count = is_valid ? min(params.row_length - chunk_start, uint64_t(GBI_REDUCE_CHUNK_LENGTH)) : 0;
  const RowIndex row(flat_row, params.rows_per_matrix);
  Chunk<T, kElements, kIsVectorized> chunk(params, thread_index, element_count);

  wait_grid_dependency();
  launch_dependents();
  chunk.load(get_address<const T>(params.input, row, chunk_start), Statistic<Acc>::kPadding);

  Statistics<Acc> statistics;
  if (kStoresValues && params.stage == GBI_APPLY_STATISTICS) {
    const auto* merged = static_cast<const Statistics<Acc>*>(params.row_statistics);
    statistics =
        kIsExponentials<Statistic> && !merged ? Statistic<Acc>::template merge<1>(params, flat_row) : merged[flat_row];
    Statistic<Acc>::prepare_values(params, chunk, statistics);
  } else {
    statistics = Statistic<Acc>::compute(params, chunk, element_count);
  }

  if constexpr (kStoresValues) {
    Statistic<Acc>::finalize_values(params, chunk, statistics, {row, chunk_start, is_leader && chunk_index == 0});
    dispatch_operand_type<T>(params.output, [&]<class Output>(std::type_identity<Output>) {
      chunk.store(get_address<Output>(params.output, row, chunk_start));
    });
  } else if (is_leader && params.stage == GBI_CHUNK_STATISTICS) {
    static_cast<Statistics<Acc>*>(params.chunk_statistics)[blockIdx.x] = statistics;
  } else if (is_leader) {
    store_scalar(params.output, row, Statistic<Acc>::finalize_scalar(params, statistics));
  }
}

// GBI_MERGE_CHUNKS, with one warp for each row.
template <template <class> class Statistic, class Acc>
__global__ void __launch_bounds__(kWarpSize) merge_chunks(const __grid_constant__ gbi_reduce params) {
  wait_grid_dependency();
  launch_dependents();
  const Statistics<Acc> merged = Statistic<Acc>::template merge<8>(params, blockIdx.x);
  if (get_lane_id() != 0) return;
  if (is_elementwise(params.finalizer)) {
    static_cast<Statistics<Acc>*>(params.row_statistics)[blockIdx.x] = merged;
  } else {
    store_scalar(params.output, RowIndex(blockIdx.x, params.rows_per_matrix),
                 Statistic<Acc>::finalize_scalar(params, merged));
  }
}

// GBI_COLUMN_MAJOR_SUMS. A thread has kLength adjacent rows, and `threads_per_row` threads share a chunk of them.
// The output of a launch with several chunks is the input of the next.
template <class T, int kLength, class Acc = Accumulator<T>>
__global__ void __launch_bounds__(GBI_REDUCE_COLUMN_THREADS)
    sum_column_major(const __grid_constant__ gbi_reduce params) {
  constexpr int kLoads = kLength > 1 ? GBI_REDUCE_COLUMN_VECTOR_LOADS : GBI_REDUCE_COLUMN_SCALAR_LOADS;
  const uint32_t block_width = GBI_REDUCE_COLUMN_THREADS / params.threads_per_row, slice = threadIdx.x / block_width;
  const uint32_t row_block_count = gridDim.x / params.chunk_count, chunk_index = blockIdx.x / row_block_count;
  const uint32_t flat_row = (blockIdx.x % row_block_count * block_width + threadIdx.x % block_width) * kLength;
  const uint64_t first_index = (uint64_t(chunk_index) * params.threads_per_row + slice) * kLoads;
  const bool is_valid = flat_row < params.row_count;
  const RowIndex row(flat_row, params.rows_per_matrix);
  const T* source = get_address<const T>(params.input, row, first_index);

  wait_grid_dependency();
  launch_dependents();
  RawVector<T, kLength> raw[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i, source += params.input.element_stride) {
    raw[i] = raw[i].load_or_fill(source, is_valid && first_index + i < params.row_length, 0);
  }
  Acc sums[kLength];
  dispatch_term<Acc>(params.statistic, [&](auto term) {
#pragma unroll
    for (int j = 0; j < kLength; ++j) sums[j] = sum_pairwise<kLoads>([&](int i) { return term(raw[i][j]); });
  });

  // Each thread writes its sums once, at the level where it is the upper sibling.
  __shared__ Acc upper_sums[kLength][GBI_REDUCE_COLUMN_THREADS];
  for (uint32_t distance = 1; distance < params.threads_per_row; distance *= 2) {
    const uint32_t position = slice & (2 * distance - 1);
#pragma unroll
    for (int j = 0; j < kLength; ++j) {
      if (position == distance) upper_sums[j][threadIdx.x] = sums[j];
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kLength; ++j) {
      if (position == 0) sums[j] += upper_sums[j][threadIdx.x + distance * block_width];
    }
  }
  if (!is_valid || slice != 0) return;

#pragma unroll
  for (Acc& sum : sums) sum = finalize_quotient(params, sum + Acc(0));
  dispatch_output_type<Acc>(params.output, [&]<class Output>(std::type_identity<Output>) {
    Output* destination = get_address<Output>(params.output, row, chunk_index);
    if (params.output.is_vectorized) return RawVector<Output, kLength>::pack(sums).store(destination);
#pragma unroll
    for (int j = 0; j < kLength; ++j) destination[j * params.output.row_stride] = round_to<Output>(sums[j]);
  });
}

const void* erase_type(void (*kernel)(gbi_reduce)) { return reinterpret_cast<const void*>(kernel); }

// Returns body(bool_constant<condition>).
template <class Body>
const void* dispatch_bool(bool condition, Body body) {
  return condition ? body(std::true_type{}) : body(std::false_type{});
}

template <class T, template <class> class Statistic>
ReduceKernel find_row_major_kernel(const gbi_reduce& params) {
  if (params.stage == GBI_MERGE_CHUNKS) return {erase_type(merge_chunks<Statistic, Accumulator<T>>), 0};
  const bool stores_values = is_elementwise(params.finalizer) && params.stage != GBI_CHUNK_STATISTICS;
  const auto is_scalar = [&](const gbi_rows& operand) {
    return stores_values && operand.data && !operand.is_vectorized;
  };
  const bool is_vectorized =
      params.input.is_vectorized && !is_scalar(params.output) && !is_scalar(params.weight) && !is_scalar(params.bias);
  const void* function =
      dispatch_bool(params.elements_per_thread == GBI_REDUCE_MAX_ELEMENTS, [&](auto has_max_elements) {
        return dispatch_bool(is_vectorized, [&](auto vectorized) {
          return dispatch_bool(stores_values, [&](auto stores) {
            constexpr int kElements =
                decltype(has_max_elements)::value && sizeof(T) < 8 ? GBI_REDUCE_MAX_ELEMENTS : GBI_REDUCE_MIN_ELEMENTS;
            return erase_type(
                reduce_chunks<T, Statistic, kElements, decltype(vectorized)::value, decltype(stores)::value>);
          });
        });
      });
  return {function, is_vectorized ? 0 : uint32_t(kVectorLength<T> * sizeof(Accumulator<T>))};
}

template <class T>
ReduceKernel find_for_type(const gbi_reduce& params) {
  if (params.stage == GBI_COLUMN_MAJOR_SUMS) {
    return {erase_type(params.input.is_vectorized ? sum_column_major<T, kVectorLength<T>> : sum_column_major<T, 1>), 0};
  }
  if (params.statistic == GBI_EXPONENTIALS) return find_row_major_kernel<T, Exponentials>(params);
  if (params.statistic == GBI_MOMENTS) return find_row_major_kernel<T, Moments>(params);
  return find_row_major_kernel<T, SingleSum>(params);
}

}  // namespace

ReduceKernel find_reduce_kernel(const gbi_reduce& params) {
  switch (params.input.type) {
    case GBI_BF16:
      return find_for_type<__nv_bfloat16>(params);
    case GBI_F16:
      return find_for_type<__half>(params);
    case GBI_F32:
      return find_for_type<float>(params);
    default:
      return find_for_type<double>(params);
  }
}

}  // namespace gbi
