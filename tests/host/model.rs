//! The reference against the definitions in the numerical contract, and against the bits of an H100.

use gemm_bi::reference::{self, Epilogue, HostMatrix, TensorCore, TensorInput};
use gemm_bi::{ElementType, GemmDescriptor, Generation, MathMode};
use gemm_bi_harness::case::{Addend, Case};
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::{FIXED_POINT_MODES, MODES, compute_digest, golden};
use proptest::prelude::*;
use proptest::sample::select;

const GENERATIONS: [Generation; 2] = [Generation::Ampere, Generation::Hopper];

#[test]
fn the_reference_gives_the_golden_digests() {
    for generation in [Generation::Hopper, Generation::Blackwell] {
        let listing =
            golden::format_listing(|case| Ok(compute_digest(&case.generate_inputs().compute_expected(generation)?.d)));
        golden::check_listing(generation, &listing.unwrap()).unwrap();
    }
}

#[test]
fn the_reference_gives_the_shared_layers_digest() {
    let (descriptor, [x, w]) = golden::build_shared_layer(1).unwrap();
    let y = reference::gemm(Generation::Hopper, &descriptor, &x, &w.transposed(), &Epilogue::default()).unwrap();
    golden::check_shared_layer(y.bytes()).unwrap();
}

#[test]
fn special_values_follow_the_model() {
    let (infinity, exp2) = (f32::INFINITY, |exponent| 2f32.powi(exponent));
    for generation in GENERATIONS {
        let dot = |operand_pairs: &[(f32, f32)], c| {
            TensorCore::new(generation, TensorInput::Bf16).dot(operand_pairs.to_vec(), c).to_bits()
        };
        assert_eq!(dot(&[(infinity, 0.0)], 0.0), 0x7FFF_FFFF);
        assert_eq!(dot(&[(infinity, 1.0)], -infinity), 0x7FFF_FFFF);
        assert_eq!(dot(&[(infinity, -1.0), (exp2(127), exp2(127))], 0.0), (-infinity).to_bits());
        // Products are exact, so these overflow only if their sum does.
        assert_eq!(dot(&[(exp2(100), exp2(100)), (-exp2(100), exp2(100))], 0.0), 0);
        assert_eq!(dot(&[(exp2(64), exp2(64))], 0.0), infinity.to_bits());
        assert_eq!(dot(&[(-0.0, 1.0)], -0.0), 0);
        assert_eq!(dot(&[(-exp2(-126), exp2(-126))], 0.0), 0);
        assert_eq!(dot(&[(exp2(-70), 1.5 * exp2(-79))], 0.0), 1);
    }
}

#[test]
fn the_generations_differ_in_their_last_kept_bit() {
    let operand_pairs = [(1.0, 1.0)].into_iter().chain([(2f32.powi(-25), 1.0); 4]);
    let sums =
        GENERATIONS.map(|generation| TensorCore::new(generation, TensorInput::Bf16).dot(operand_pairs.clone(), 0.0));
    assert_eq!(sums, [1.0, 1.0 + f32::EPSILON]);
}

proptest! {
    #![proptest_config(crate::get_seeded_config(64))]

    #[test]
    fn strict_is_a_loop_of_fmas(
        input in select(&[ElementType::Bf16, ElementType::F16, ElementType::F32]),
        (m, n, k) in (1..5usize, 1..20usize, 0..400usize),
        distribution in select(&[Distribution::Normal, Distribution::Special]),
        seed: u64,
    ) {
        let descriptor =
            GemmDescriptor::new(m, n, k, input).with_math(MathMode::Strict).with_segment(128).with_bias(input);
        let inputs = Case { alpha: 0.3, beta: -1.7, c: Addend::InPlace, distribution, seed, ..Case::new(descriptor) }
            .generate_inputs();
        let get_f32 = |matrix: &HostMatrix<'_>, row, col| matrix.get(row, col).unwrap() as f32;
        let expected = HostMatrix::from_fn(input, m, n, |i, j| {
            let mut t = -1.7 * get_f32(inputs.c.as_ref().unwrap(), i, j);
            for first in (0..k).step_by(128) {
                let p = (first..k.min(first + 128))
                    .fold(0.0, |p, k| get_f32(&inputs.a, i, k).mul_add(get_f32(&inputs.weights, j, k), p));
                t = 0.3f32.mul_add(p + 0.0, t);
            }
            (t + get_f32(inputs.bias_column.as_ref().unwrap(), j, 0)).into()
        })?;
        for generation in GENERATIONS {
            prop_assert_eq!(compute_digest(&inputs.compute_expected(generation).unwrap().d), compute_digest(&expected));
        }
    }

    #[test]
    fn an_element_ignores_its_neighbours_and_zero_padding(
        (input, math) in select([&MODES[..], &FIXED_POINT_MODES].concat()),
        generation in select(&GENERATIONS),
        (row, col, k, padding) in (0..6usize, 0..40usize, 1..300usize, 0..70usize),
        seed: u64,
    ) {
        let descriptor = GemmDescriptor::new(6, 40, k, input).with_math(math).with_output(input.accumulator());
        let inputs = Case { distribution: Distribution::Special, seed, ..Case::new(descriptor) }.generate_inputs();
        let padded = |matrix: &HostMatrix<'_>, row| {
            HostMatrix::from_fn(input, 1, k + padding, |_, k| matrix.get(row, k).unwrap_or(0.0))
        };
        let (a, w) = (padded(&inputs.a, row)?, padded(&inputs.weights, col)?);
        let single_element = reference::gemm(
            generation,
            &descriptor.with_shape(1, 1, k + padding),
            &a,
            &w.transposed(),
            &Epilogue::default(),
        )?;
        prop_assert_eq!(
            compute_digest(&single_element),
            compute_digest(&inputs.compute_expected(generation).unwrap().d.part(row..row + 1, col..col + 1)?)
        );
    }

    /// The bias gradient passes its ones as A, and must equal a dW whose X is all ones.
    #[test]
    fn a_and_b_can_be_swapped_unless_both_are_split(
        (input, math) in select([&MODES[..], &FIXED_POINT_MODES].concat()),
        generation in select(&GENERATIONS),
        distribution in select(&[Distribution::Normal, Distribution::Special]),
        (k, seed) in (1..600usize, any::<u64>()),
    ) {
        let run_gemm = |a: &HostMatrix<'_>, w: &HostMatrix<'_>| {
            let descriptor = GemmDescriptor::new(a.layout().rows, w.layout().rows, k, input).with_math(math);
            let descriptor = descriptor.with_segment(256).with_output(input.accumulator());
            reference::gemm(generation, &descriptor, a, &w.transposed(), &Epilogue::default()).unwrap()
        };
        let (a, w) = (
            data::generate_matrix(distribution, input, 9, k, seed),
            data::generate_matrix(distribution, input, 5, k, !seed),
        );
        let w = if math == MathMode::Split { HostMatrix::from_fn(input, 1, k, |_, _| 1.0)? } else { w };
        let swapped = run_gemm(&w, &a);
        let swapped = HostMatrix::from_fn(swapped.element(), 9, w.layout().rows, |i, j| swapped.get(j, i).unwrap())?;
        prop_assert_eq!(compute_digest(&run_gemm(&a, &w)), compute_digest(&swapped));
    }
}
