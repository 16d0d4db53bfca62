// Activations from IEEE operations alone. The CPU reference (gemm-bi/src/reference/activation.rs) repeats each
// operation.
#pragma once

#include "common/polynomials.cuh"

namespace gbi {

template <class T>
struct FloatTraits;

template <>
struct FloatTraits<float> {
  // Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
  static constexpr float kRounder = 0x1.8p23f + 127;
  static constexpr float kLog2E = 1.442695f, kLog2ELow = 1.925963e-8f;
  // exp(-kUnderflow) is computed as zero.
  static constexpr float kUnderflow = 88;

  GBI_INLINE static float exp2(float rounded, float fraction) {
    return exp2_f32(fraction) * __uint_as_float(__float_as_uint(rounded) << 23);
  }

  // One cubic Newton step: as accurate as a division, without its slow path.
  GBI_INLINE static float invert_one_plus(float e) {
    const float estimate = reciprocal_f32(e), error = fma(-e, estimate, 1 - estimate);
    return fma(estimate, fma(error, error, error), estimate);
  }
};

template <>
struct FloatTraits<double> {
  static constexpr double kRounder = 0x1.8p52 + 1023;
  static constexpr double kLog2E = 1.4426950408889634, kLog2ELow = 2.0355273740931033e-17;
  static constexpr double kUnderflow = 709;

  GBI_INLINE static double exp2(double rounded, double fraction) {
    return exp2_f64(fraction) * __longlong_as_double(uint64_t(__double_as_longlong(rounded)) << 52);
  }

  GBI_INLINE static double invert_one_plus(double e) { return 1 / (1 + e); }
};

// exp(-z) for z >= 0.
template <class T>
GBI_INLINE T compute_exp_negative(T z) {
  using Traits = FloatTraits<T>;
  const T x = -fmin(z, Traits::kUnderflow), rounded = fma(x, Traits::kLog2E, Traits::kRounder);
  return Traits::exp2(rounded, fma(x, Traits::kLog2ELow, fma(x, Traits::kLog2E, Traits::kRounder - rounded)));
}

struct Relu {
  template <class T>
  GBI_INLINE T operator()(T x) const {
    return x < 0 ? T(0) : x;
  }
};

// |x|, clamped where the normal distribution's tail is zero.
template <class T>
GBI_INLINE T clamp_gelu_magnitude(T x) {
  return fmin(fabs(x), T(sizeof(T) == 4 ? 12 : 40));
}

GBI_INLINE float compute_normal_tail(float magnitude) {
  using Traits = FloatTraits<float>;
  const float power = fmax(log2_tail_f32(magnitude), -127.f), rounded = power + Traits::kRounder;
  return Traits::exp2(rounded, power + (Traits::kRounder - rounded));
}

GBI_INLINE double compute_normal_tail(double magnitude) {
  const double inverse = 1 / (magnitude + 4);
  return compute_exp_negative(0.5 * magnitude * magnitude) * (scaled_tail_f64((magnitude - 4) * inverse) * inverse);
}

// gelu(x) = relu(x) - |x| * tail(|x|).
template <class T>
GBI_INLINE T compute_gelu(T x) {
  const T magnitude = clamp_gelu_magnitude(x);
  return fma(-magnitude, compute_normal_tail(magnitude), Relu{}(x));
}

// x * sigmoid(linear * x + cubic * x^3), which is both SiLU and the tanh form of GELU.
template <class T>
struct SigmoidGate {
  T linear, cubic;

  GBI_INLINE explicit SigmoidGate(gbi_activation activation)
      : linear(activation == GBI_SILU ? T(1) : T(1.5957691216057308)),
        cubic(activation == GBI_SILU ? T(0) : T(0.07135481627260025)) {}

  GBI_INLINE T operator()(T x) const {
    const T magnitude = fmin(fabs(x), FloatTraits<T>::kUnderflow),
            e = compute_exp_negative(magnitude * fma(magnitude * magnitude, cubic, linear));
    return (x < 0 ? -magnitude * e : x) * FloatTraits<T>::invert_one_plus(e);
  }
};

// Calls body(function) unless the activation is the identity.
template <class T, class Body>
GBI_INLINE void dispatch_activation(gbi_activation activation, Body body) {
  if (activation == GBI_IDENTITY) return;
  if (activation == GBI_RELU) {
    body(Relu{});
  } else if (activation == GBI_GELU) {
    body([](T x) { return compute_gelu(x); });
  } else {
    body(SigmoidGate<T>(activation));
  }
}

}  // namespace gbi
