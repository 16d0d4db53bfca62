//! The low-precision types, and the exact modes against plain loops.

use gemm_bi::ElementType::{self, *};
use gemm_bi::{B1x8, GemmDescriptor, Generation, MathMode, S4x2, U4x2};
use gemm_bi_harness::QUANTISED_MODES;
use gemm_bi_harness::case::{Addend, Case};
use gemm_bi_harness::data::Distribution;
use proptest::prelude::*;
use proptest::sample::select;

#[test]
fn every_low_precision_value_round_trips() {
    for element in ElementType::ALL.into_iter().filter(|element| element.bits() <= 16 && *element != Bool) {
        for bits in (0..1 << element.bits()).filter(|&bits| element.decode(bits).is_finite()) {
            assert_eq!(element.encode(element.decode(bits)), bits, "{element}");
        }
    }
}

#[test]
fn low_precision_values_round_to_even_and_saturate() {
    for (element, value, expected) in [
        (S8, 2.5, 2.0),
        (S8, -3.5, -4.0),
        (S8, -1e9, -128.0),
        (U8, 255.5, 255.0),
        (S4, 7.5, 7.0),
        (U4, -1.0, 0.0),
        (S8, f64::NAN, 0.0),
        (E4m3, 17.0, 16.0),
        (E4m3, 19.0, 20.0),
        (E4m3, f64::INFINITY, 448.0),
        (E4m3, 0.5f64.powi(10), 0.0),
        (E5m2, -1e9, -57_344.0),
    ] {
        assert_eq!(element.decode(element.encode(value)), expected, "{value} as {element}");
    }
}

#[test]
fn the_first_value_is_in_the_lowest_bits() {
    assert_eq!(S4x2::pack(&[1, -2, -8], 3), Ok(vec![S4x2(0xE1), S4x2(0x08)]));
    assert_eq!(B1x8::pack(&[true, false, true, false, false, true], 3), Ok(vec![B1x8(5), B1x8(4)]));
    assert!(U4x2::pack(&[16], 1).unwrap_err().to_string().contains("from 0 to 15"));
    assert!(U4x2::pack(&[1; 5], 2).is_err() && U4x2::unpack(&[U4x2(0); 3], 4).is_err());
}

proptest! {
    #![proptest_config(crate::get_seeded_config(100))]

    #[test]
    fn unpacking_undoes_packing(
        (width, values) in (1..20usize).prop_flat_map(|width| (Just(width), prop::collection::vec(-8..8i8, 3 * width))),
    ) {
        prop_assert_eq!(&S4x2::unpack(&S4x2::pack(&values, width)?, width)?, &values);
        let bits = Vec::from_iter(values.iter().map(|&value| value < 0));
        prop_assert_eq!(B1x8::unpack(&B1x8::pack(&bits, width)?, width)?, bits);
    }

    #[test]
    fn an_exact_sum_is_a_plain_loop((input, math) in select(&QUANTISED_MODES[..6]), bytes in 0..80usize, seed: u64) {
        let descriptor = GemmDescriptor::new(4, 19, 8 * bytes, input).with_math(math).with_segment(128);
        let inputs = Case {
            distribution: Distribution::Extreme,
            seed,
            beta: (seed % 2) as f64,
            c: Addend::InPlace,
            ..Case::new(descriptor)
        }
        .generate_inputs();
        let d = inputs.compute_expected(Generation::Ampere).unwrap().d;
        for (i, j) in (0..76).map(|index| (index / 19, index % 19)) {
            let pairs = (0..descriptor.k)
                .map(|k| (inputs.a.get(i, k).unwrap() as i64, inputs.weights.get(j, k).unwrap() as i64));
            let sum: i64 = pairs.map(|(a, b)| if math == MathMode::Xor { a ^ b } else { a * b }).sum();
            let addend = (inputs.case.beta * inputs.c.as_ref().unwrap().get(i, j).unwrap()) as i32;
            prop_assert_eq!(d.get(i, j), Some(addend.wrapping_add(sum as i32).into()));
        }
    }
}
