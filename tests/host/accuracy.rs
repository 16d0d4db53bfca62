//! The reference, and so the GPU, against f64 arithmetic.

use gemm_bi::reference::HostMatrix;
use gemm_bi::{Activation, DeviceInfo, ElementType, GemmDescriptor, GemmPlan, Generation, MathMode, Preference};
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::{FIXED_POINT_MODES, MODES, QUANTISED_MODES};
use proptest::prelude::*;
use proptest::sample::select;

const ACTIVATIONS: [Activation; 5] =
    [Activation::Identity, Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu];

fn evaluate_in_f64(activation: Activation, x: f64) -> f64 {
    let gate = |z: f64| x / (1.0 + (-z).exp());
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::Gelu => 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2),
        Activation::GeluTanh => gate((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))),
        Activation::Silu => gate(x),
        _ => x,
    }
}

fn apply_activation(activation: Activation, element: ElementType, values: &[f64]) -> Vec<(f64, f64)> {
    let descriptor = GemmDescriptor::new(1, values.len(), 0, element).with_activation(activation);
    let c = HostMatrix::from_fn(element, 1, values.len(), |_, col| values[col]).unwrap();
    let inputs = Inputs { c: Some(c.clone()), ..Case { beta: 1.0, ..Case::new(descriptor) }.generate_inputs() };
    let d = inputs.compute_expected(Generation::Hopper).unwrap().d;
    (0..values.len()).map(|col| (c.get(0, col).unwrap(), d.get(0, col).unwrap())).collect()
}

fn generate_grid() -> Vec<f64> {
    (-200_000..=200_000).map(|step| (f64::from(step) / 200_000.0).powi(3) * 100.0).collect()
}

/// The textbook formulas in f32, with correctly rounded `erf`, `tanh` and `exp`, are the best case of PyTorch's.
#[test]
fn f32_activations_are_as_accurate_as_the_textbook_formulas() {
    type Formula = fn(f32) -> f32;
    let formulas: [(Activation, Formula); 3] = [
        (Activation::Gelu, |x| 0.5 * x * (1.0 + libm::erf((x * std::f32::consts::FRAC_1_SQRT_2).into()) as f32)),
        (Activation::GeluTanh, |x| 0.5 * x * (1.0 + f64::from(0.797_884_6 * (x + 0.044715 * x * x * x)).tanh() as f32)),
        (Activation::Silu, |x| x / (1.0 + f64::from(-x).exp() as f32)),
    ];
    for (activation, formula) in formulas {
        let results = apply_activation(activation, ElementType::F32, &generate_grid());
        let get_max_error = |result: &dyn Fn(f64, f64) -> f64| {
            let errors =
                results.iter().map(|&(x, actual)| ((result(x, actual) - evaluate_in_f64(activation, x)) / x).abs());
            errors.fold(0.0, f64::max) * 2f64.powi(24)
        };
        let (actual, textbook) = (get_max_error(&|_, actual| actual), get_max_error(&|x, _| formula(x as f32).into()));
        println!("{activation:?}: {actual:.2} against {textbook:.2} roundings of |x|");
        assert!(actual <= textbook + 0.25, "{activation:?}: {actual} against {textbook}");
    }
}

#[test]
fn activations_stay_accurate_in_the_negative_tail() {
    for (element, min_x, tolerance) in [(ElementType::F32, -5.0, 4e-3), (ElementType::F64, -20.0, 1e-12)] {
        for activation in ACTIVATIONS {
            let tolerance =
                if activation == Activation::Silu { 5.0 / 2f64.powi(element.precision() as i32) } else { tolerance };
            for (x, actual) in
                apply_activation(activation, element, &generate_grid()).into_iter().filter(|&(x, _)| x > min_x)
            {
                let exact = evaluate_in_f64(activation, x);
                assert!(
                    (actual - exact).abs() <= tolerance * exact.abs(),
                    "{activation:?}({x}) in {element} is {actual}, not {exact}"
                );
            }
        }
    }
}

#[test]
fn activations_pass_nan_and_reach_their_limits() {
    for element in [ElementType::F32, ElementType::F64] {
        for activation in &ACTIVATIONS[1..] {
            let results =
                apply_activation(*activation, element, &[f64::NAN, f64::INFINITY, 3e38, 0.0, -3e38, f64::NEG_INFINITY]);
            assert!(results[0].1.is_nan());
            assert!(results[1..].iter().all(|&(x, y)| y == x.max(0.0)), "{activation:?} in {element}: {results:?}");
        }
    }
}

/// Includes the smallest and the largest values, whose pieces could be zero or infinite.
#[test]
fn split_has_infinities_and_nans_where_strict_has_them() {
    let magnitudes = [0.0, 1e-45, 1e-38, 1.0, 1.003, f32::MAX, f32::INFINITY, f32::NAN];
    let column =
        HostMatrix::from_fn(ElementType::F32, 16, 1, |row, _| f64::from(magnitudes[row / 2]) * [1.0, -1.0][row % 2])
            .unwrap();
    for generation in [Generation::Ampere, Generation::Hopper] {
        let [split, strict] = [MathMode::Split, MathMode::Strict].map(|math| {
            let case = Case::new(GemmDescriptor::new(16, 16, 1, ElementType::F32).with_math(math));
            Inputs { a: column.clone(), weights: column.clone(), ..case.generate_inputs() }
                .compute_expected(generation)
                .unwrap()
                .d
        });
        for (i, j) in (0..256).map(|index| (index / 16, index % 16)) {
            let (actual, expected) = (split.get(i, j).unwrap(), strict.get(i, j).unwrap());
            if i.max(j) >= 12 {
                assert_eq!(actual.to_bits(), expected.to_bits(), "at {i}, {j}");
            } else if expected.is_finite() {
                assert!(actual.is_finite(), "{actual} at {i}, {j}");
            }
        }
    }
}

/// A compensated dot product, whose error is far below f64's rounding error.
fn compute_compensated_dot(operand_pairs: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (mut sum, mut compensation) = (0.0, 0.0);
    for (a, b) in operand_pairs {
        let (product, previous_sum) = (a * b, sum);
        sum += product;
        let added = sum - previous_sum;
        compensation += a.mul_add(b, -product) + (previous_sum - (sum - added)) + (product - added);
    }
    sum + compensation
}

proptest! {
    #![proptest_config(crate::get_seeded_config(800))]

    #[test]
    fn results_are_within_the_guarantees_bound(
        (input, math) in select([&MODES[..], &QUANTISED_MODES, &FIXED_POINT_MODES].concat()).prop_filter("raw", |(input, _)| input.bits() > 1),
        device in select(&[DeviceInfo::A100, DeviceInfo::H100]),
        k in prop_oneof![0..40usize, 0..5000usize],
        segment in select(&[128, 4096]),
        distribution in select(&[Distribution::Normal, Distribution::Positive, Distribution::Extreme]),
        activation in select(&ACTIVATIONS),
        (alpha, beta) in (select(&[1.0, -0.0390625, 37.0]), select(&[0.0, 1.0, -0.75])),
        (is_accumulator_output, seed) in any::<(bool, u64)>(),
    ) {
        let accumulator = if input.is_quantised() { ElementType::F32 } else { input.accumulator() };
        let output = if is_accumulator_output {
            accumulator
        } else if input.is_quantised() {
            ElementType::Bf16
        } else {
            input
        };
        let descriptor = GemmDescriptor::new(5, 6, k, input).with_math(math).with_segment(segment).with_output(output);
        let descriptor = descriptor.with_bias(output).with_activation(activation);
        let bound =
            GemmPlan::select(&device, &descriptor, &Preference::default())?.precision_guarantee().error_bound.unwrap();
        let inputs =
            Case { alpha, beta, c: Addend::InPlace, distribution, seed, ..Case::new(descriptor) }.generate_inputs();
        let d = inputs.compute_expected(device.generation().unwrap()).unwrap().d;

        let min_magnitude = match math {
            MathMode::Strict | MathMode::Exact | MathMode::FixedPoint => 0.0,
            MathMode::Split => 2f64.powi(-110),
            _ => 2f64.powi(input.min_exponent()),
        };
        let get_magnitude = |value: f64| if value == 0.0 { 0.0 } else { value.abs().max(min_magnitude) };
        for (i, j) in (0..30).map(|index| (index / 6, index % 6)) {
            let operand_pairs = (0..k).map(|k| (inputs.a.get(i, k).unwrap(), inputs.weights.get(j, k).unwrap()));
            let (c, bias) = (
                inputs.c.as_ref().unwrap().get(i, j).unwrap(),
                inputs.bias_column.as_ref().unwrap().get(j, 0).unwrap(),
            );
            // In the FixedPoint mode, a value counts as the largest of its row or column in its segment.
            let pairs = Vec::from_iter(operand_pairs.clone().map(|(a, b)| [a, b].map(get_magnitude)));
            let sum: f64 = (pairs.chunks(if math == MathMode::FixedPoint { segment } else { 1 }))
                .map(|pairs| {
                    let [a, b] = [0, 1].map(|operand| pairs.iter().fold(0.0, |max, pair| pair[operand].max(max)));
                    pairs.len() as f64 * a * b
                })
                .sum();
            let magnitudes = alpha.abs() * sum + (beta * c).abs() + bias.abs();
            let max_magnitude = 2f64.powi(-output.min_exponent());
            if sum < max_magnitude && magnitudes < max_magnitude {
                let exact = evaluate_in_f64(
                    activation,
                    compute_compensated_dot(
                        [(alpha, compute_compensated_dot(operand_pairs)), (beta, c), (1.0, bias)].into_iter(),
                    ),
                );
                let error = (d.get(i, j).unwrap() - exact).abs();
                prop_assert!(
                    error <= bound.limit(alpha, magnitudes, exact),
                    "an error of {error:e} in {exact:e}, past {bound:?}"
                );
            }
        }
    }
}
