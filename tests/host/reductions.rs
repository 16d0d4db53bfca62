//! The row reductions without a GPU: the reference's accuracy and invariances, validation, and the C interface.

use gemm_bi::reference::{self, HostMatrix};
use gemm_bi::{ElementType, Layout, Order, Reduction, ReductionOutput};
use gemm_bi_capi::bindings::*;
use gemm_bi_capi::enums::Enum;
use gemm_bi_harness::c::{check_status, get_last_error};
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::reduction::{ReductionCase, check_golden_digests};
use proptest::prelude::*;

use crate::{create_fake_view, create_fake_view_mut, get_seeded_config};

fn reduce_row(reduction: Reduction, element: ElementType, values: &[f64]) -> Vec<f64> {
    let x = HostMatrix::from_fn(element, 1, values.len(), |_, index| values[index]).unwrap();
    let y = reference::reduce_rows(reduction, &x, element, None, None).unwrap().y;
    Vec::from_iter((0..y.layout().cols).map(|index| y.get(0, index).unwrap()))
}

fn generate_row(length: usize, scale: f64, seed: u64) -> Vec<f64> {
    let values =
        data::generate_matrix(Distribution::Normal, ElementType::F32, 1, length, seed).to_vec::<f32>().unwrap();
    Vec::from_iter(values.into_iter().map(|value| f64::from((f64::from(value) * scale + 0.5) as f32)))
}

/// Neumaier's summation, whose error is far below an f64 pairwise sum's.
fn sum_compensated(terms: impl Iterator<Item = f64>) -> f64 {
    let (sum, compensation) = terms.fold((0.0f64, 0.0), |(sum, compensation), term| {
        let (larger, smaller) = if sum.abs() >= term.abs() { (sum, term) } else { (term, sum) };
        (sum + term, compensation + ((larger - (sum + term)) + smaller))
    });
    sum + compensation
}

fn evaluate_textbook_formula(reduction: Reduction, x: &[f64]) -> Vec<f64> {
    let sum = |term: &dyn Fn(f64) -> f64| sum_compensated(x.iter().map(|&value| term(value)));
    let map = |function: &dyn Fn(f64) -> f64| Vec::from_iter(x.iter().map(|&value| function(value)));
    let (length, maximum) = (x.len() as f64, x.iter().copied().fold(f64::MIN, f64::max));
    let (mean, squares) = (sum(&|value| value) / length, sum(&|value| value * value));
    let (deviations, exponentials) = (sum(&|value| (value - mean).powi(2)), sum(&|value| (value - maximum).exp()));
    match reduction {
        Reduction::Sum => vec![mean * length],
        Reduction::Mean => vec![mean],
        Reduction::L1Norm => vec![sum(&f64::abs)],
        Reduction::L2Norm => vec![squares.sqrt()],
        Reduction::Variance { correction } => vec![deviations / (length - correction)],
        Reduction::StandardDeviation { correction } => vec![(deviations / (length - correction)).sqrt()],
        Reduction::LogSumExp => vec![maximum + exponentials.ln()],
        Reduction::Softmax => map(&|value| (value - maximum).exp() / exponentials),
        Reduction::LogSoftmax => map(&|value| value - maximum - exponentials.ln()),
        Reduction::RmsNorm { epsilon } => map(&|value| value / (squares / length + epsilon).sqrt()),
        Reduction::LayerNorm { epsilon } => map(&|value| (value - mean) / (deviations / length + epsilon).sqrt()),
        _ => unimplemented!("{reduction:?} has no formula"),
    }
}

#[test]
fn reference_matches_golden_digests() {
    check_golden_digests().unwrap();
}

#[test]
fn reference_is_within_six_roundings_of_the_largest_result() {
    for (length, scale) in [(2, 1.0), (77, 0.1), (4096, 3.0), (50_257, 8.0)] {
        let x = generate_row(length, scale, 1);
        for reduction in Reduction::ALL {
            let expected = evaluate_textbook_formula(reduction, &x);
            let magnitude = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            for element in [ElementType::F32, ElementType::F64] {
                let tolerance = 6.0 * magnitude * 0.5f64.powi(element.precision() as i32);
                for (actual, expected) in reduce_row(reduction, element, &x).into_iter().zip(&expected) {
                    assert!(
                        (actual - expected).abs() <= tolerance,
                        "{reduction:?} {element} {length}: {actual}, {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn non_finite_and_empty_rows_follow_pytorch() {
    use Reduction::*;
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let cases: [(Reduction, &[f64], &[f64]); 12] = [
        (Sum, &[], &[0.0]),
        (Sum, &[-0.0, -0.0], &[0.0]),
        (Mean, &[], &[nan]),
        (Variance { correction: 1.0 }, &[3.0], &[nan]),
        (LogSumExp, &[], &[-inf]),
        (LogSumExp, &[-inf, -inf], &[-inf]),
        (LogSumExp, &[1.0, inf], &[inf]),
        (LogSumExp, &[nan, inf], &[nan]),
        (Softmax, &[-inf, 5.0], &[0.0, 1.0]),
        (Softmax, &[-inf, -inf], &[nan, nan]),
        (LogSoftmax, &[-inf, 5.0], &[-inf, 0.0]),
        (LogSoftmax, &[1.0, nan], &[nan, nan]),
    ];
    for (reduction, x, expected) in cases {
        for element in Reduction::INPUT_TYPES {
            assert_eq!(
                format!("{:?}", reduce_row(reduction, element, x)),
                format!("{expected:?}"),
                "{reduction:?} of {x:?}"
            );
        }
    }
}

proptest! {
    #![proptest_config(get_seeded_config(24))]

    #[test]
    fn trailing_masked_entries_change_no_bit(length in 1..20_000usize, padding in 1..20_000usize, seed: u64) {
        use Reduction::*;
        let (x, lowest) = (generate_row(length, 4.0, seed), f64::from(f32::MIN));
        for (reduction, fill) in [(Sum, 0.0), (L2Norm, 0.0), (LogSumExp, lowest), (Softmax, lowest), (LogSoftmax, -f64::INFINITY)] {
            let padded = reduce_row(reduction, ElementType::F32, &[&x[..], &vec![fill; padding]].concat());
            prop_assert!(padded.starts_with(&reduce_row(reduction, ElementType::F32, &x)), "{reduction:?}");
        }
    }
}

#[test]
fn invalid_operands_are_named() {
    use ElementType::*;
    let (rows, column, row) = (Layout::row_major(3, 8), Layout::row_major(3, 1), Layout::row_major(1, 8));
    let (x, norm) = (create_fake_view(Bf16, rows, 0), Reduction::RmsNorm { epsilon: 0.0 });
    let output = |element, layout| ReductionOutput::new(create_fake_view_mut(element, layout));
    let too_many_rows = create_fake_view(Bf16, Layout::row_major(1 << 31, 1), 0);
    for (reduction, x, output, message) in [
        (Reduction::Sum, create_fake_view(I32, rows, 0), output(I32, column), "reducing i32 rows"),
        (Reduction::Sum, x, output(F16, column), "Y holds f16"),
        (Reduction::Sum, x, output(F32, rows), "Y is 3 × 8, but must be 3 × 1"),
        (Reduction::Sum, too_many_rows, output(F32, column), "the row count of X is 2147483648"),
        (Reduction::Softmax, x, output(F32, rows).weight(create_fake_view(F32, row, 0)), "the weight with softmax"),
        (Reduction::Mean, x, output(F32, column).keep_mean(create_fake_view_mut(F32, column)), "the mean with mean"),
        (norm, x, output(F32, rows).bias(x), "the bias is 3 × 8, but must be 1 × 8"),
        (norm, x, output(F32, rows).keep_mean(create_fake_view_mut(Bf16, column)), "the mean holds bf16"),
    ] {
        let error = output.check(reduction, x).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn workspace_is_a_small_fraction_of_the_input() {
    for (rows, cols) in [(1, 1 << 34), (1 << 20, 16_385), (1 << 24, 257), (3, 1 << 30), (4097, 65)] {
        for (order, offset) in [(Order::RowMajor, 0), (Order::ColMajor, 0), (Order::ColMajor, 1)] {
            let x = create_fake_view(ElementType::Bf16, Layout::dense(rows, cols, order), offset);
            assert!(Reduction::Sum.workspace_size(x).unwrap() <= rows * cols * 2 / 16, "{}", x.layout());
        }
    }
}

#[test]
fn c_reference_matches_rust() {
    for reduction in Reduction::ALL {
        let case = ReductionCase::new(reduction.with_parameter(0.25), ElementType::F32, Layout::row_major(3, 50));
        let ((x, [weight, bias]), expected) = (case.build_inputs().unwrap(), case.compute_expected().unwrap());
        let (mut y, mut statistics) = (vec![f32::NAN; expected.y.bytes().len() / 4], [[f32::NAN; 3]; 2]);
        let describe =
            |matrix: &HostMatrix<'_>| gemm_bi_matrix::new(matrix.bytes().as_ptr().cast(), case.input, matrix.layout());
        let (mut arguments, mut workspace_size, mut fingerprint) = (gemm_bi_reduction::default(), 1, 0);
        // SAFETY: every pointer is to live host memory of the described size.
        unsafe {
            check_status(gemm_bi_reduction_init(&mut arguments, size_of::<gemm_bi_reduction>(), reduction.to_c()))
                .unwrap();
            (arguments.correction, arguments.epsilon, arguments.x) = (0.25, 0.25, describe(&x));
            arguments.y = gemm_bi_matrix::new(y.as_mut_ptr().cast(), case.output, expected.y.layout());
            if let (Some(weight), Some(bias)) = (&weight, &bias) {
                (arguments.weight, arguments.bias) = (describe(weight), describe(bias));
                [arguments.mean, arguments.inverse_deviation] = statistics
                    .each_mut()
                    .map(|column| gemm_bi_dense(column.as_mut_ptr().cast(), GEMM_BI_F32, GEMM_BI_ROW_MAJOR, 3, 1));
            }
            check_status(gemm_bi_reduce_reference(&arguments)).unwrap();
            check_status(gemm_bi_reduction_query(&arguments, &mut workspace_size, &mut fingerprint)).unwrap();
            arguments.kind = 99;
            assert_eq!(gemm_bi_reduce_reference(&arguments), GEMM_BI_INVALID_ARGUMENT);
        }
        assert!(get_last_error().contains("kind is 99"));
        assert_eq!(y, expected.y.to_vec::<f32>().unwrap());
        for (actual, expected) in statistics.iter().zip(expected.statistics.iter().flatten()) {
            assert_eq!(actual[..], expected.to_vec::<f32>().unwrap());
        }
        assert_eq!((workspace_size, fingerprint), (0, reduction.fingerprint(case.input, case.output).0));
    }
}
