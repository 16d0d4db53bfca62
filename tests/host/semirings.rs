//! The semirings' reference against their definitions, and NumPy's shapes.

use gemm_bi::ElementType::{self, *};
use gemm_bi::Semiring::{self, *};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{DeviceInfo, GemmDescriptor, GemmPlan, Generation, Preference, product_shape};
use gemm_bi_harness::case::Case;
use proptest::prelude::*;
use proptest::sample::select;

const INFINITY: f64 = f64::INFINITY;

fn compute_dot(semiring: Semiring, element: ElementType, pairs: &[(f64, f64)]) -> f64 {
    let descriptor = GemmDescriptor::new(1, 1, pairs.len(), element).with_semiring(semiring);
    let a = HostMatrix::from_fn(element, 1, pairs.len(), |_, k| pairs[k].0).unwrap();
    let b = HostMatrix::from_fn(element, pairs.len(), 1, |k, _| pairs[k].1).unwrap();
    reference::gemm(Generation::Hopper, &descriptor, &a, &b, &Epilogue::default()).unwrap().get(0, 0).unwrap()
}

#[test]
fn an_empty_k_gives_the_identity() {
    for element in [F32, F64, F16, Bf16, E5m2] {
        let results = [MinPlus, MaxPlus, MaxMin, MinMax, PlusMax].map(|semiring| compute_dot(semiring, element, &[]));
        assert_eq!(results, [INFINITY, -INFINITY, -INFINITY, INFINITY, 0.0], "{element}");
    }
    assert_eq!(
        [compute_dot(MinPlus, E4m3, &[]), compute_dot(MaxMin, I32, &[]), compute_dot(OrAnd, Bool, &[])],
        [448.0, i32::MIN.into(), 0.0]
    );
}

#[test]
fn nans_are_skipped_and_zeros_are_ordered() {
    for element in [F32, F64, F16] {
        assert_eq!(compute_dot(MinPlus, element, &[(INFINITY, -INFINITY), (f64::NAN, 1.0), (2.0, 3.0)]), 5.0);
        assert_eq!(compute_dot(MaxPlus, element, &[(INFINITY, -INFINITY)]), -INFINITY);
        assert_eq!(compute_dot(MaxMin, element, &[(f64::NAN, 4.0)]), 4.0);
        assert!(compute_dot(MinPlus, element, &[(0.0, 0.0), (-0.0, -0.0), (0.0, 0.0)]).is_sign_negative());
        assert!(compute_dot(MaxMin, element, &[(-0.0, 0.0), (0.0, 0.0), (0.0, -0.0)]).is_sign_positive());
    }
}

#[test]
fn the_limits_of_i32_are_its_infinities() {
    let (max, min) = (f64::from(i32::MAX), f64::from(i32::MIN));
    for (semiring, pair, expected) in [
        (MinPlus, (max, 1.0), max),
        (MinPlus, (max, -1000.0), max),
        (MinPlus, (max, min), max),
        (MaxPlus, (max, min), min),
        (MaxPlus, (min, 1000.0), min),
        (MaxPlus, (2e9, 2e9), max),
        (MinPlus, (-2e9, -2e9), min),
    ] {
        assert_eq!(compute_dot(semiring, I32, &[pair]), expected, "{semiring:?} of {pair:?}");
    }
}

#[test]
fn or_and_gives_zero_or_one() {
    assert_eq!(
        [compute_dot(OrAnd, U8, &[(2.0, 4.0), (9.0, 9.0)]), compute_dot(OrAnd, U8, &[(255.0, 0.0), (0.0, 1.0)])],
        [1.0, 0.0]
    );
}

#[test]
fn shapes_follow_numpy() {
    assert_eq!(product_shape(&[2, 1, 5, 7], &[1, 2, 7, 4]), Ok(vec![2, 2, 5, 4]));
    assert_eq!(product_shape(&[0, 5, 7], &[1, 7, 4]), Ok(vec![0, 5, 4]));
    assert_eq!((product_shape(&[3, 5, 7], &[7]), product_shape(&[7], &[7])), (Ok(vec![3, 5]), Ok(vec![])));
    for (a, b) in [(&[2, 5, 7][..], &[3, 7, 4][..]), (&[5, 7], &[1, 4]), (&[], &[4]), (&[3], &[4])] {
        let message = product_shape(a, b).unwrap_err().to_string();
        assert!(message.contains(&format!("{a:?} and {b:?}")), "{message}");
    }
}

proptest! {
    #![proptest_config(crate::get_seeded_config(200))]

    #[test]
    fn results_are_within_the_guarantees_bound(
        semiring in select(&[MinPlus, MaxPlus, MaxMin, MinMax, PlusMax]),
        input in select(&[F32, F16, Bf16, E5m2]),
        k in 1..400usize,
        seed: u64,
    ) {
        let descriptor = GemmDescriptor::new(1, 1, k, input).with_semiring(semiring).with_segment(128);
        let inputs = Case { seed, ..Case::new(descriptor) }.generate_inputs();
        let pairs = (0..k).map(|k| (inputs.a.get(0, k).unwrap(), inputs.weights.get(0, k).unwrap()));
        let exact = match semiring {
            MinPlus => pairs.clone().map(|(a, b)| a + b).fold(INFINITY, f64::min),
            MaxPlus => pairs.clone().map(|(a, b)| a + b).fold(-INFINITY, f64::max),
            MaxMin => pairs.clone().map(|(a, b)| a.min(b)).fold(-INFINITY, f64::max),
            MinMax => pairs.clone().map(|(a, b)| a.max(b)).fold(INFINITY, f64::min),
            _ => pairs.clone().map(|(a, b)| a.max(b)).sum(),
        };
        let bound = GemmPlan::select(&DeviceInfo::A10, &descriptor, &Preference::default())?
            .precision_guarantee()
            .error_bound
            .unwrap();
        let error = (inputs.compute_expected(Generation::Ampere).unwrap().d.get(0, 0).unwrap() - exact).abs();
        prop_assert!(error <= bound.limit(1.0, pairs.map(|(a, b)| a.max(b).abs()).sum(), exact));
    }
}
