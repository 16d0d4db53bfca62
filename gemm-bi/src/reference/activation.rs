//! The activations, operation for operation as in `csrc/epilogue/activation.cuh`, which explains them.

use num_traits::Float;

use super::polynomials::{EXP2_F32, EXP2_F64, LOG2_TAIL_F32, RECIPROCAL_F32, SCALED_TAIL_F64};
use crate::problem::descriptor::Activation;

/// An accumulator type.
pub(super) trait Real: Float + Into<f64> + Send + Sync {
    const ROUNDER: Self;
    const LOG2_E: Self;
    const LOG2_E_LOW: Self;
    const UNDERFLOW: Self;
    const GELU_LIMIT: Self;

    fn from_f64(value: f64) -> Self;
    fn exp2_of_parts(rounded: Self, remainder: Self) -> Self;
    fn reciprocal_of_one_plus(self) -> Self;
    fn compute_normal_tail(self) -> Self;
}

impl Real for f32 {
    const ROUNDER: Self = ((3 << 22) + 127) as f32;
    const LOG2_E: Self = std::f32::consts::LOG2_E;
    const LOG2_E_LOW: Self = 1.925963e-8;
    const UNDERFLOW: Self = 88.0;
    const GELU_LIMIT: Self = 12.0;

    fn from_f64(value: f64) -> Self {
        value as f32
    }

    fn exp2_of_parts(rounded: Self, remainder: Self) -> Self {
        horner(EXP2_F32, remainder) * f32::from_bits(rounded.to_bits() << 23)
    }

    fn reciprocal_of_one_plus(self) -> Self {
        let estimate = horner(RECIPROCAL_F32, self);
        let error = (-self).mul_add(estimate, 1.0 - estimate);
        estimate.mul_add(error.mul_add(error, error), estimate)
    }

    fn compute_normal_tail(self) -> Self {
        let power = horner(LOG2_TAIL_F32, self).max(-127.0);
        let rounded = power + Self::ROUNDER;
        Self::exp2_of_parts(rounded, power + (Self::ROUNDER - rounded))
    }
}

impl Real for f64 {
    const ROUNDER: Self = ((3i64 << 51) + 1023) as f64;
    const LOG2_E: Self = std::f64::consts::LOG2_E;
    const LOG2_E_LOW: Self = 2.0355273740931033e-17;
    const UNDERFLOW: Self = 709.0;
    const GELU_LIMIT: Self = 40.0;

    fn from_f64(value: f64) -> Self {
        value
    }

    fn exp2_of_parts(rounded: Self, remainder: Self) -> Self {
        horner(EXP2_F64, remainder) * f64::from_bits(rounded.to_bits() << 52)
    }

    fn reciprocal_of_one_plus(self) -> Self {
        1.0 / (1.0 + self)
    }

    fn compute_normal_tail(self) -> Self {
        let inverse = 1.0 / (self + 4.0);
        exp_negated(0.5 * self * self) * (horner(SCALED_TAIL_F64, (self - 4.0) * inverse) * inverse)
    }
}

fn horner<T: Real>(coefficients: &[T], x: T) -> T {
    coefficients.iter().rev().fold(T::zero(), |sum, &coefficient| sum.mul_add(x, coefficient))
}

pub(super) fn exp_negated<T: Real>(z: T) -> T {
    let x = -z.min(T::UNDERFLOW);
    let rounded = x.mul_add(T::LOG2_E, T::ROUNDER);
    T::exp2_of_parts(rounded, x.mul_add(T::LOG2_E_LOW, x.mul_add(T::LOG2_E, T::ROUNDER - rounded)))
}

fn relu<T: Real>(x: T) -> T {
    if x < T::zero() { T::zero() } else { x }
}

fn apply_gelu<T: Real>(x: T) -> T {
    let a = x.abs().min(T::GELU_LIMIT);
    (-a).mul_add(a.compute_normal_tail(), relu(x))
}

/// The linear and cubic coefficients of the sigmoid's argument, for `Silu` or `GeluTanh`.
pub(super) fn get_sigmoid_coefficients<T: Real>(activation: Activation) -> [T; 2] {
    if activation == Activation::Silu { [1.0, 0.0] } else { [1.5957691216057308, 0.07135481627260025] }.map(T::from_f64)
}

fn apply_sigmoid_gate<T: Real>(x: T, [linear, cubic]: [T; 2]) -> T {
    let a = x.abs().min(T::UNDERFLOW);
    let e = exp_negated(a * (a * a).mul_add(cubic, linear));
    (if x < T::zero() { -a * e } else { x }) * e.reciprocal_of_one_plus()
}

pub(super) fn apply<T: Real>(activation: Activation, x: T) -> T {
    match activation {
        Activation::Identity => x,
        Activation::Relu => relu(x),
        Activation::Gelu => apply_gelu(x),
        Activation::GeluTanh | Activation::Silu => apply_sigmoid_gate(x, get_sigmoid_coefficients(activation)),
    }
}
