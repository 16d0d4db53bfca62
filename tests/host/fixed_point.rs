//! The FixedPoint mode's reference against a plain loop and against f64, and its plans and validation.

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{
    DeviceInfo, ElementType, GemmDescriptor, GemmPlan, Generation, Input, MathMode, Order, Output, Preference, Ragged,
    SameBitsOn, SlicedLayout, SlicedWeightsRef, Workspace, tuning,
};
use gemm_bi_capi::bindings::*;
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::sampling::ORDERS;
use gemm_bi_harness::{c, compute_digest, golden};
use proptest::prelude::*;
use proptest::sample::select;

use crate::{assert_error, create_fake_view, create_fake_view_mut};

const INPUTS: &[ElementType] = MathMode::FixedPoint.inputs();

fn describe_gemm(m: usize, n: usize, k: usize, input: ElementType) -> GemmDescriptor {
    GemmDescriptor::new(m, n, k, input).with_math(MathMode::FixedPoint).with_output(ElementType::F32)
}

fn run_reference(a: &HostMatrix<'_>, weights: &HostMatrix<'_>, segment: usize) -> HostMatrix<'static> {
    let descriptor =
        describe_gemm(a.layout().rows, weights.layout().rows, a.layout().cols, a.element()).with_segment(segment);
    reference::gemm(Generation::Ampere, &descriptor, a, &weights.transposed(), &Epilogue::default()).unwrap()
}

fn select_plan(descriptor: &GemmDescriptor) -> gemm_bi::Result<GemmPlan> {
    GemmPlan::select(&DeviceInfo::H100, descriptor, &Preference::default())
}

fn list_rows(matrix: &HostMatrix<'_>) -> Vec<Vec<f64>> {
    let layout = matrix.layout();
    Vec::from_iter(
        (0..layout.rows).map(|row| Vec::from_iter((0..layout.cols).map(|col| matrix.get(row, col).unwrap()))),
    )
}

fn get_max_magnitude(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |max, value| value.abs().max(max))
}

/// The scale of a segment of one row, and each value's digits from the high one, as `docs/fixed-point.md` defines them.
fn slice_values(values: &[f64], slice_count: usize) -> (f64, Vec<[i64; 3]>) {
    if values.iter().any(|value| !value.is_finite()) {
        return (f64::NAN, vec![[0; 3]; values.len()]);
    }
    let (limit, max_magnitude) = (127.0 * (256f64.powi(slice_count as i32) - 1.0) / 255.0, get_max_magnitude(values));
    let mut scale = 2f64.powi(200);
    while max_magnitude * scale > limit {
        scale /= 2.0;
    }
    let get_digits = |value: &f64| {
        let (mut integer, mut digits) = ((value * scale).round_ties_even() as i64, [0; 3]);
        for digit in digits[..slice_count].iter_mut().rev() {
            *digit = (integer + 128).rem_euclid(256) - 128;
            integer = (integer - *digit) / 256;
        }
        assert_eq!(integer, 0);
        digits
    };
    (scale, values.iter().map(get_digits).collect())
}

fn run_plain_loop(a: &HostMatrix<'_>, weights: &HostMatrix<'_>, segment: usize) -> HostMatrix<'static> {
    let slice_count = if a.element() == ElementType::F32 { 3 } else { 2 };
    let slice_row = |row: Vec<f64>| Vec::from_iter(row.chunks(segment).map(|values| slice_values(values, slice_count)));
    let [a, b] = [a, weights].map(|matrix| Vec::from_iter(list_rows(matrix).into_iter().map(slice_row)));
    let compute_element = |row: usize, col: usize| {
        let mut total = 0f32;
        for ((a_scale, a_digits), (b_scale, b_digits)) in a[row].iter().zip(&b[col]) {
            let mut sum = 0i64;
            for (a, b) in a_digits.iter().zip(b_digits) {
                for (i, j) in [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0)] {
                    sum +=
                        a[i] * b[j] * 256i64.pow((2 * (slice_count - 1) - i - j) as u32 - 2 * (slice_count as u32 - 2));
                }
            }
            total += (sum as f64 * 65_536f64.powi(slice_count as i32 - 2) / a_scale / b_scale) as f32 + 0.0;
        }
        total.into()
    };
    HostMatrix::from_fn(ElementType::F32, a.len(), b.len(), compute_element).unwrap()
}

/// Rows that maximize the i32 sums, the rounding error, or the omitted products, and that straddle a change of scale.
fn generate_adversarial_rows(input: ElementType, cols: usize, exponent: i32) -> HostMatrix<'static> {
    let limit = if input == ElementType::F32 { 0x7F_7F7F } else { 0x7F7F };
    let limit_fraction = f64::from(limit) / f64::from((limit + 1u32).next_power_of_two());
    let (unit, ulp) = (1.0 / f64::from((limit + 1u32).next_power_of_two()), 0.5f64.powi(input.precision() as i32));
    let below_limit = (limit_fraction / ulp).floor() * ulp;
    let get_value = |row: usize, col: usize| match (row, col) {
        (0, _) => below_limit,
        (1, _) => -below_limit,
        (2, _) => below_limit + ulp,
        (3, _) => [below_limit, -below_limit][col % 2],
        // Runs of 4 and 8 such values are at the edge of i32.
        (4, _) => 0.5f64.sqrt(),
        (5, _) => 0.5,
        // One outlier sets the scale. The others are ties, or have low digits of −128 or 127.
        (_, 0) => 0.5,
        (6, _) => 0.5 * unit,
        (7, _) => 1.5 * unit,
        (8, _) => 0.5 - (f64::from(0x8080 & limit >> 8 | 0x80) + 0.5) * unit,
        (9, _) => 0.25 - f64::from(0x8080) * unit,
        _ => f64::from(limit >> 8) * unit,
    };
    HostMatrix::from_fn(input, 11, cols, |row, col| libm::scalbn(get_value(row, col), exponent)).unwrap()
}

fn assert_within_bound(a: &HostMatrix<'_>, weights: &HostMatrix<'_>, segment: usize) -> f64 {
    let descriptor = describe_gemm(1, 1, a.layout().cols, a.element()).with_segment(segment);
    let bound = select_plan(&descriptor).unwrap().precision_guarantee().error_bound.unwrap();
    let (d, b_rows, mut max_ratio) = (run_reference(a, weights, segment), list_rows(weights), 0f64);
    for (row, a) in list_rows(a).iter().enumerate() {
        for (col, b) in b_rows.iter().enumerate() {
            let segments = a.chunks(segment).zip(b.chunks(segment));
            let magnitudes: f64 =
                segments.map(|(a, b)| a.len() as f64 * get_max_magnitude(a) * get_max_magnitude(b)).sum();
            // f64's own error is below 2⁻³⁸ of the magnitudes.
            let exact: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
            let ratio = (d.get(row, col).unwrap() - exact).abs() / bound.limit(1.0, magnitudes, exact);
            if magnitudes < f32::MAX.into() {
                assert!(ratio <= 1.0, "{ratio} times the bound at {row}, {col} of {descriptor:?}");
                max_ratio = max_ratio.max(ratio);
            }
        }
    }
    max_ratio
}

proptest! {
    #![proptest_config(crate::get_seeded_config(150))]

    #[test]
    fn the_reference_equals_a_plain_loop(
        input in select(INPUTS),
        (m, n, k) in (1..12usize, 1..24usize, prop_oneof![0..70usize, 0..2500usize]),
        segment in select(&[128, 1152, 32_768]),
        distribution in select(&[Distribution::Normal, Distribution::Positive, Distribution::Special]),
        orders in [select(&ORDERS), select(&ORDERS)],
        seed: u64,
    ) {
        let [a, weights] = [(m, seed, orders[0]), (n, !seed, orders[1])]
            .map(|(rows, seed, order)| data::generate_matrix(distribution, input, rows, k, seed).to_dense(order).unwrap());
        prop_assert_eq!(compute_digest(&run_reference(&a, &weights, segment)), compute_digest(&run_plain_loop(&a, &weights, segment)));
    }

    #[test]
    fn random_rows_are_within_the_error_bound(
        input in select(INPUTS),
        (k, segment) in (1..700usize, select(&[128, 32_768])),
        distribution in select(&[Distribution::Normal, Distribution::Positive, Distribution::Extreme]),
        seed: u64,
    ) {
        let [a, weights] = [seed, !seed].map(|seed| data::generate_matrix(distribution, input, 8, k, seed));
        assert_within_bound(&a, &weights, segment);
    }

    #[test]
    fn workspace_stays_within_its_limit_or_the_error_names_the_minimum(
        input in select(INPUTS),
        [m, n, k, batch] in [1..400usize, 1..400, 0..3000, 1..6],
        ragged in proptest::option::of(select(&[Ragged::M, Ragged::K])),
        (segment, max_workspace) in (select(&[128, 1024]), 0..600_000usize),
        device in select(&[DeviceInfo::A100, DeviceInfo::H100]),
    ) {
        let descriptor = describe_gemm(m, n, k, input).with_segment(segment).with_batch(batch);
        let descriptor = ragged.map_or(descriptor, |ragged| descriptor.with_groups(batch, ragged));
        let select_within = |max_workspace| GemmPlan::select(&device, &descriptor, &Preference { max_workspace, ..Preference::default() });
        let max_workspace = select_within(max_workspace).map_or_else(
            |error| error.to_string().rsplit(' ').nth(1).unwrap().parse().unwrap(),
            |_| max_workspace,
        );
        let plan = select_within(max_workspace)?;
        prop_assert!(plan.workspace_size() <= plan.workspace_bound() && plan.workspace_bound() <= max_workspace);
    }
}

#[test]
fn adversarial_rows_equal_the_plain_loop_and_approach_the_error_bound() {
    for &input in INPUTS {
        let mut max_ratio = 0f64;
        // The last exponent makes the inputs subnormal, and the one before it the results.
        for (k, exponent) in [
            (32_768, 8),
            (300, -input.min_exponent() / 2 - 3),
            (300, input.min_exponent() / 2 - 8),
            (300, input.min_exponent()),
        ] {
            let rows = generate_adversarial_rows(input, k, exponent);
            assert_eq!(
                compute_digest(&run_reference(&rows, &rows, 32_768)),
                compute_digest(&run_plain_loop(&rows, &rows, 32_768))
            );
            max_ratio = max_ratio.max(assert_within_bound(&rows, &rows, 32_768));
        }
        assert!(max_ratio > 0.3, "the bound for {input} is loose: {max_ratio}");
    }
}

#[test]
fn tiles_of_a_large_gemm_equal_the_plain_loop() {
    let [a, weights] =
        [1, 2].map(|seed| data::generate_matrix(Distribution::Special, ElementType::Bf16, 270, 140, seed));
    assert_eq!(compute_digest(&run_reference(&a, &weights, 128)), compute_digest(&run_plain_loop(&a, &weights, 128)));
}

#[test]
fn a_non_finite_input_makes_only_its_row_and_column_nan() {
    for (&input, value) in INPUTS.iter().zip([f64::INFINITY, f64::NAN, f64::NEG_INFINITY]) {
        let rows =
            HostMatrix::from_fn(input, 3, 200, |row, col| if (row, col) == (1, 150) { value } else { row as f64 });
        let rows = rows.unwrap();
        let nan = 0x7FFF_FFFF;
        let actual = run_reference(&rows, &rows, 128).to_vec::<f32>().unwrap();
        assert_eq!(
            Vec::from_iter(actual.into_iter().map(f32::to_bits)),
            [0, nan, 0, nan, nan, nan, 0, nan, 800f32.to_bits()]
        );
    }
}

#[test]
fn the_reference_gives_the_golden_digests() {
    golden::check_fixed_point_cases(|case| {
        Ok(compute_digest(&case.generate_inputs().compute_expected(Generation::Ampere)?.d))
    })
    .unwrap();
}

#[test]
fn every_architecture_has_one_fingerprint() {
    let mut unmodelled = DeviceInfo::A100;
    unmodelled.major = 13;
    for device in [DeviceInfo::H100, DeviceInfo::A100, DeviceInfo::L40, DeviceInfo::B200, unmodelled] {
        let plan = GemmPlan::select(&device, &describe_gemm(8, 8, 8, ElementType::Bf16), &Preference::default());
        let guarantee = plan.unwrap().precision_guarantee();
        assert_eq!((guarantee.same_bits_on, guarantee.fingerprint.0), (SameBitsOn::Everything, 0x1000_0020_d000_0100));
    }
}

#[test]
fn every_candidate_of_one_segment_can_be_forced() {
    for (&input, device) in INPUTS.iter().flat_map(|input| [(input, DeviceInfo::H100), (input, DeviceInfo::A100)]) {
        let small = describe_gemm(16, 64, 64, input);
        let larger = [describe_gemm(40, 264, 512, input), describe_gemm(2048, 2048, 2048, input)];
        for descriptor in [small, small.with_groups(2, Ragged::M)].into_iter().chain(larger) {
            let candidates = tuning::candidates(&device, &descriptor, &Preference::default()).unwrap();
            assert!(!candidates.is_empty(), "{descriptor:?}");
            for schedule in candidates.iter().map(|candidate| Some(candidate.schedule())) {
                let plan = GemmPlan::select(&device, &descriptor, &Preference { schedule, ..Preference::default() });
                assert_eq!(plan.unwrap().sku().schedule, schedule);
            }
        }
    }
}

#[test]
fn a_longer_segment_or_another_type_is_rejected() {
    assert_error(
        describe_gemm(1, 1, 1, ElementType::F32).with_segment(32_896).validate(),
        "the segment length is 32896, but must be at most 32768 in fixed math",
    );
    assert!(describe_gemm(1, 1, 1, ElementType::F64).validate().unwrap_err().to_string().contains("bf16, f16 or f32"));
}

#[test]
fn sliced_16_bit_weights_exceed_the_originals_only_by_their_scales() {
    let layout = SlicedLayout::new(ElementType::Bf16, 3, 4096, 36_000, 32_768).unwrap();
    assert_eq!(layout.bytes(), 3 * 4096 * (36_000 * 2 + 2 * 8));
}

#[test]
fn sliced_weights_are_rejected_unless_the_gemm_would_make_the_same_slices() {
    let input = ElementType::Bf16;
    let layout = SlicedLayout::new(input, 1, 64, 64, 256).unwrap();
    // SAFETY: the fake pointers are never dereferenced, since no work is enqueued on them.
    let (weights, workspace) = unsafe {
        (
            SlicedWeightsRef::from_raw(8192 as *const _, layout).unwrap(),
            Workspace::from_raw(4096 as *mut _, 1 << 30).unwrap(),
        )
    };
    let layer = describe_gemm(64, 64, 64, input).with_segment(256);
    let dense = Input::from(create_fake_view(input, layer.a_layout(), 0));
    let check_call = |descriptor: GemmDescriptor, a, b| {
        let output = Output::new(create_fake_view_mut(descriptor.output, descriptor.d_layout()));
        select_plan(&descriptor)?.can_implement(a, b, &output, Some(&workspace))
    };
    check_call(layer, dense, weights.transposed()).unwrap();
    for (descriptor, a, b, cause) in [
        (layer.with_segment(128), dense, weights.transposed(), "256, as in the sliced weights"),
        (layer.with_math(MathMode::Strict), dense, weights.transposed(), "strict math on sliced weights"),
        (
            layer.with_orders(Order::RowMajor, Order::RowMajor, Order::RowMajor),
            dense,
            weights.into(),
            "slice the transpose",
        ),
        (layer, weights.into(), dense.transposed(), "sliced weights as A"),
        (layer.with_shape(64, 32, 64), dense, weights.transposed(), "64 × 32"),
    ] {
        let message = check_call(descriptor, a, b).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let too_short = create_fake_view(ElementType::U8, gemm_bi::Layout::row_major(1, layout.bytes() - 1), 0);
    assert!(SlicedWeightsRef::new(too_short, layout).unwrap_err().to_string().contains("at least 8704 bytes"));
}

#[test]
fn c_describes_sliced_weights_and_rejects_a_mismatch() {
    let matrix = gemm_bi_matrix::new(4096 as *const _, ElementType::F32, gemm_bi::Layout::row_major(4, 32));
    let (mut weights, mut bytes) = (gemm_bi_sliced_weights::default(), 0);
    // SAFETY: the structs are live, and each call fails or returns before it uses a fake pointer.
    unsafe {
        assert_eq!(gemm_bi_sliced_weights_query(&matrix, 100, &mut weights, &mut bytes), GEMM_BI_INVALID_ARGUMENT);
        assert_eq!(gemm_bi_sliced_weights_query(&matrix, 128, &mut weights, &mut bytes), GEMM_BI_OK);
        assert_eq!((bytes, weights.outputs, weights.inputs), (4 * (3 * 32 + 8), 4, 32));
        for (weights, cause) in [
            (gemm_bi_sliced_weights { inputs: 16, ..weights }, "another type or shape"),
            (gemm_bi_sliced_weights { data: matrix.data, ..weights }, "disjoint"),
        ] {
            assert_eq!(gemm_bi_slice_weights(0, &matrix, &weights, std::ptr::null_mut()), GEMM_BI_INVALID_ARGUMENT);
            assert!(c::get_last_error().contains(cause), "{}", c::get_last_error());
        }
    }
}
