//! The MLP epilogues, operation for operation as in `csrc/epilogue/mlp.cuh`.

use super::activation::{self, Real, exp_negated};
use super::epilogue::Epilogue;
use super::gemm::gemm;
use super::matrix::HostMatrix;
use crate::problem::descriptor::{Activation, GemmDescriptor};
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::generation::Generation;
use crate::problem::layout::Layout;
use crate::problem::mlp::MlpEpilogue;

/// The results of [`mlp_gemm`], row-major and dense. Rows that belong to no group are omitted.
#[derive(Clone, Debug)]
pub struct MlpResults {
    /// D.
    pub d: HostMatrix<'static>,
    /// Present for a gate.
    pub pre_activation: Option<HostMatrix<'static>>,
}

/// Computes the bits of an [`MlpPlan`](crate::MlpPlan), from A, B, and the up weights or Z.
///
/// Beside its results, it holds the unrounded sums.
pub fn mlp_gemm(
    generation: Generation,
    descriptor: &GemmDescriptor,
    epilogue: MlpEpilogue,
    [a, b, up_or_z]: [&HostMatrix<'_>; 3],
    offsets: Option<&[i32]>,
) -> Result<MlpResults> {
    epilogue.validate(descriptor)?;
    let compute_sums = |b| gemm(generation, &descriptor.to_sums(), a, b, &Epilogue { offsets, ..Epilogue::default() });
    let up_sums = match epilogue {
        MlpEpilogue::Gate => Some(compute_sums(up_or_z)?),
        _ => epilogue.check_gradient_input(descriptor, up_or_z.shape()).map(|()| None)?,
    };
    let (sums, factors) = (compute_sums(b)?, up_sums.as_ref().unwrap_or(up_or_z));
    let GemmDescriptor { n, output, activation, .. } = *descriptor;
    let build = |cols, get_value: &(dyn Fn(usize, usize, usize) -> f64 + Sync)| {
        HostMatrix::from_bits(output, Layout { cols, ..sums.layout() }, |matrix, row, col| {
            output.encode(get_value(matrix, row, col))
        })
    };
    let read = |source: &HostMatrix<'_>, matrix, row, col| source.element().decode(source.bits(matrix, row, col));
    let compute = if output == ElementType::F64 { compute_element::<f64> } else { compute_element::<f32> };
    Ok(MlpResults {
        d: build(epilogue.d_layout(descriptor).cols, &|matrix, row, col| {
            let get_factor = |half: usize| read(factors, matrix, row, half * n + col % n);
            compute(epilogue, activation, col >= n, read(&sums, matrix, row, col % n), &get_factor)
        })?,
        pre_activation: (up_sums.as_ref())
            .map(|up| build(2 * n, &|matrix, row, col| read([&sums, up][col / n], matrix, row, col % n)))
            .transpose()?,
    })
}

/// `get_factor(0)` is the up weights' sum or Z, and `get_factor(1)` is the second half of a gate's Z.
fn compute_element<T: Real>(
    epilogue: MlpEpilogue,
    activation: Activation,
    is_up_half: bool,
    sum: f64,
    get_factor: &dyn Fn(usize) -> f64,
) -> f64 {
    let [sum, factor] = [sum, get_factor(0)].map(T::from_f64);
    match epilogue {
        MlpEpilogue::Gate => activation::apply(activation, sum) * factor,
        MlpEpilogue::ActivationGradient => compute_derivative(activation, factor) * sum,
        MlpEpilogue::GateGradient if is_up_half => activation::apply(activation, factor) * sum,
        MlpEpilogue::GateGradient => compute_derivative(activation, factor) * (sum * T::from_f64(get_factor(1))),
    }
    .into()
}

fn compute_derivative<T: Real>(activation: Activation, x: T) -> T {
    let negative_slope = match activation {
        Activation::Identity => return T::one(),
        Activation::Relu if x == T::zero() => return T::zero(),
        Activation::Relu => T::zero(),
        Activation::Gelu => {
            let a = x.abs().min(T::GELU_LIMIT);
            let density = exp_negated(T::from_f64(0.5) * a * a) * T::from_f64(0.3989422804014327);
            (-a).mul_add(density, a.compute_normal_tail())
        }
        Activation::GeluTanh | Activation::Silu => {
            let ([linear, cubic], a) =
                (activation::get_sigmoid_coefficients::<T>(activation), x.abs().min(T::UNDERFLOW));
            let e = exp_negated(a * (a * a).mul_add(cubic, linear));
            let sigmoid = e.reciprocal_of_one_plus();
            e * sigmoid * (-a * (a * a).mul_add(T::from_f64(3.0) * cubic, linear)).mul_add(sigmoid, T::one())
        }
    };
    if x < T::zero() {
        negative_slope
    } else if x >= T::zero() {
        T::one() - negative_slope
    } else {
        x
    }
}
