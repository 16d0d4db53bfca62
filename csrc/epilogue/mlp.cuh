// The arithmetic of the MLP epilogues. The CPU reference (gemm-bi/src/reference/mlp.rs) repeats each operation.
#pragma once

#include "epilogue/vector_fragment.cuh"

namespace gbi {

// Replaces `values` by activation(values) * factors.
template <EpilogueFragment Fragment, class Factors>
GBI_INLINE void apply_gate(gbi_activation activation, Fragment& values, Factors& factors) {
  dispatch_activation<typename Fragment::Acc>(activation, [&](auto activate) { values.transform(activate); });
#pragma unroll
  for (int i = 0; i < Fragment::kCount; ++i) values[i] *= factors[i];
}

// Each smooth activation has f(x) - f(-x) = x, so its slope at |x| is 1 less its slope at -|x|. NaN passes through.
template <class T>
GBI_INLINE T reflect_slope(T x, T negative_slope) {
  return x < 0 ? negative_slope : x >= 0 ? 1 - negative_slope : x;
}

template <class T>
GBI_INLINE T compute_gelu_slope(T x) {
  constexpr T kDensityAtZero = 0.3989422804014327;
  const T magnitude = clamp_gelu_magnitude(x),
          density = compute_exp_negative(T(0.5) * magnitude * magnitude) * kDensityAtZero;
  return reflect_slope(x, fma(-magnitude, density, compute_normal_tail(magnitude)));
}

template <class T>
GBI_INLINE T compute_sigmoid_gate_slope(const SigmoidGate<T>& gate, T x) {
  const T magnitude = fmin(fabs(x), FloatTraits<T>::kUnderflow), square = magnitude * magnitude,
          e = compute_exp_negative(magnitude * fma(square, gate.cubic, gate.linear)),
          sigmoid = FloatTraits<T>::invert_one_plus(e);
  return reflect_slope(x, e * sigmoid * fma(-magnitude * fma(square, 3 * gate.cubic, gate.linear), sigmoid, T(1)));
}

// Replaces `values` by the activation's derivative there.
template <EpilogueFragment Fragment>
GBI_INLINE void apply_derivative(gbi_activation activation, Fragment& values) {
  using Acc = typename Fragment::Acc;
  if (activation == GBI_IDENTITY || activation == GBI_RELU) {
    values.transform([&](Acc x) { return activation == GBI_IDENTITY || x > 0 ? Acc(1) : x <= 0 ? Acc(0) : x; });
  } else if (activation == GBI_GELU) {
    values.transform([](Acc x) { return compute_gelu_slope(x); });
  } else {
    values.transform([gate = SigmoidGate<Acc>(activation)](Acc x) { return compute_sigmoid_gate_slope(gate, x); });
  }
}

// The same elements in the second half of a matrix that has the gate's columns and then the up projection's.
GBI_INLINE ThreadSlice get_up_slice(ThreadSlice slice, uint32_t up_offset) {
  slice.inner += up_offset;
  return slice;
}

// Stores the gradient of the pre-activation, which is C, to D. `sums` is the gradient of the activation's result or, if
// `up_offset` is not 0, of the gate's.
template <gbi_arithmetic kArithmetic, class Acc, int kVectorCount>
GBI_INLINE void store_gradient(const gbi_epilogue& epilogue, uint32_t up_offset,
                               VectorFragment<kArithmetic, Acc, kVectorCount>& sums) {
  using Fragment = VectorFragment<kArithmetic, Acc, kVectorCount>;
  Fragment values{sums.slice};
  load_vectors(epilogue.c, sums.slice, values.vectors);
  if (up_offset) {
    const ThreadSlice up_slice = get_up_slice(sums.slice, up_offset);
    Fragment up{up_slice}, up_gradient = values;
    load_vectors(epilogue.c, up_slice, up.vectors);
    apply_gate(epilogue.activation, up_gradient, sums);
    store_vectors(epilogue.d, 0, up_slice, up_gradient.vectors);
#pragma unroll
    for (int i = 0; i < Fragment::kCount; ++i) sums[i] *= up[i];
  }
  apply_derivative(epilogue.activation, values);
#pragma unroll
  for (int i = 0; i < Fragment::kCount; ++i) values[i] *= sums[i];
  store_vectors(epilogue.d, 0, sums.slice, values.vectors);
}

}  // namespace gbi
