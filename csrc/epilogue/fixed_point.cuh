// The FixedPoint mode's only rounding of a segment's sum, and the epilogue of its fused kernels.
#pragma once

#include "epilogue/vector_fragment.cuh"

namespace gbi {

// `low`, `middle` and `high` are the sums of the slice products of weight 1, 256 and 65536; the segment's length keeps
// each within i32. Their total is below 2^47 and `scale` is a power of two or NaN, so only the conversion to f32
// rounds.
GBI_INLINE float round_slice_sums(int low, int middle, int high, double scale) {
  // Adding to the significand of 1.5 * 2^52 is faster than a conversion from i64.
  const int64_t biased = 0x4338000000000000 + low + int64_t(middle) * 256 + int64_t(high) * 65536;
  return float((__longlong_as_double(biased) - 0x1.8p52) * scale);
}

// The high word of inverse scale `first + index` of mma_a (0) or mma_b (1), or 0 from `count` on. It holds all of a
// power of two or a NaN.
GBI_INLINE int load_scale_word(const gbi_gemm_params& gemm, int operand, uint32_t batch, uint32_t first, int index,
                               int count) {
  const gbi_matrix& scales = gemm.epilogue.scales[operand];
  const double* scale = static_cast<const double*>(scales.data) + batch * scales.batch_stride + first + index;
  return index < count ? reinterpret_cast<const int*>(scale)[1] : 0;
}

GBI_INLINE double multiply_scale_words(int first, int second) {
  return __hiloint2double(first, 0) * __hiloint2double(second, 0);
}

// Folds a fragment of sums into C, and stores either the running accumulator or the finished result.
template <int kVectorCount>
GBI_INLINE void finish_segment(const gbi_gemm_params& gemm, VectorFragment<GBI_FMA_32, float, kVectorCount>& fragment) {
  fragment.fold(gemm.epilogue, {.k_extent = 1, .is_first = true}, [](int) { return Vector4<float>{}; });
  if (gemm.running_accumulator) {
    store_raw(gemm.epilogue.d, 0, fragment.slice, fragment.vectors);
  } else {
    fragment.finish(gemm.epilogue, 0);
  }
}

}  // namespace gbi
