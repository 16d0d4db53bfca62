//! The reference's vectorized tensor-core model against a scalar statement of it in integers.

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{ElementType, GemmDescriptor, Generation, MathMode};
use gemm_bi_harness::compute_digest;
use proptest::prelude::*;
use proptest::sample::select;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The table of `docs/contract.md`.
struct Model {
    block_length: usize,
    aligned_bits: i32,
    result_bits: i32,
    exponent_floor: i32,
    min_input_exponent: i32,
}

fn get_exponent(value: f64, min_exponent: i32) -> i32 {
    libm::ilogb(value).max(min_exponent)
}

impl Model {
    fn new(generation: Generation, input: ElementType) -> Self {
        let (block_length, aligned_bits, exponent_floor) =
            if generation == Generation::Ampere { (8, 24, -132) } else { (16, 25, -133) };
        let half = Self {
            block_length,
            aligned_bits,
            result_bits: 23,
            exponent_floor,
            min_input_exponent: input.min_exponent(),
        };
        match input {
            ElementType::F32 => Self { block_length: block_length / 2, ..half },
            _ if input.is_fp8() => Self { block_length: 32, aligned_bits: 13, result_bits: 13, ..half },
            _ => half,
        }
    }

    fn add_block(&self, c: f32, factors: &[(f64, f64)]) -> f32 {
        // f64 holds each product exactly.
        let addends = factors.iter().map(|(a, b)| a * b).chain([c.into()]);
        if addends.clone().any(|addend| !addend.is_finite()) {
            return addends.filter(|addend| !addend.is_finite()).sum::<f64>() as f32;
        }
        let max_exponent = (factors.iter().filter(|(a, b)| a * b != 0.0))
            .map(|&(a, b)| get_exponent(a, self.min_input_exponent) + get_exponent(b, self.min_input_exponent))
            .chain((c != 0.0).then(|| get_exponent(c.into(), -126)))
            .fold(self.exponent_floor, i32::max);
        let lsb_exponent = max_exponent - self.aligned_bits;
        // The conversion and the division truncate toward zero.
        let sum: i64 = addends.map(|addend| libm::scalbn(addend, -lsb_exponent) as i64).sum();
        let result_exponent = get_exponent(libm::scalbn(sum as f64, lsb_exponent), -126);
        let unit = 1 << (result_exponent - self.result_bits - lsb_exponent).clamp(0, 62);
        libm::scalbn((sum / unit * unit) as f64, lsb_exponent) as f32 + 0.0
    }
}

/// Each row has its own range of exponents, so that the lanes of one vector take different paths.
fn generate_rows(
    input: ElementType,
    [rows, cols]: [usize; 2],
    center: i32,
    rng: &mut ChaCha8Rng,
) -> HostMatrix<'static> {
    let mut values = Vec::new();
    for _ in 0..rows {
        let (row_kind, spread) = (rng.random_range(0..12), [0, 2, 12, 40][rng.random_range(0..4)]);
        values.extend((0..cols).map(|_| {
            let significand = match row_kind {
                // Sums of the largest significands exceed i32.
                0..3 => return libm::scalbn(2.0 - 0.5f64.powi(input.precision().min(11) as i32 - 1), center),
                3 if rng.random_bool(0.9) => 0,
                4 if rng.random_bool(0.02) => {
                    return [f64::INFINITY, f64::NEG_INFINITY, f64::NAN][rng.random_range(0..3)];
                }
                _ => rng.random_range(-2047..=2047),
            };
            // tf32's subnormals are multiples of 2⁻¹³⁶.
            libm::scalbn(significand.into(), (center - 10 - rng.random_range(0..=spread)).max(-136))
        }));
    }
    HostMatrix::from_fn(input, rows, cols, |row, col| values[row * cols + col]).unwrap()
}

proptest! {
    #![proptest_config(crate::get_seeded_config(1500))]

    #[test]
    fn the_vectorized_model_equals_the_scalar_model(
        input in select(&[ElementType::Bf16, ElementType::F16, ElementType::F32, ElementType::E4m3, ElementType::E5m2]),
        generation in select(&[Generation::Ampere, Generation::Hopper]),
        (n, k) in (1..20usize, 1..=128usize),
        // The products of the middle two straddle the limits of the reference's f32 path.
        center in prop_oneof![Just(0), -50..-40, 45..55, -140..127],
        seed: u64,
    ) {
        let generation = if input.is_fp8() { Generation::Hopper } else { generation };
        let center = if input.min_exponent() == -126 { center } else { center % (4 - input.min_exponent()) };
        let (rng, model) = (&mut ChaCha8Rng::seed_from_u64(seed), Model::new(generation, input));
        let [a, weights] = [3, n].map(|rows| generate_rows(input, [rows, k], center, rng));
        let expected = HostMatrix::from_fn(ElementType::F32, 3, n, |row, col| {
            let factors = Vec::from_iter((0..k).map(|k| (a.get(row, k).unwrap(), weights.get(col, k).unwrap())));
            factors.chunks(model.block_length).fold(0.0, |c, block| model.add_block(c, block)).into()
        })?;
        let math = if input == ElementType::F32 { MathMode::Tf32 } else { MathMode::TensorCore };
        let descriptor = GemmDescriptor::new(3, n, k, input).with_math(math).with_output(ElementType::F32);
        let actual = reference::gemm(generation, &descriptor, &a, &weights.transposed(), &Epilogue::default())?;
        prop_assert_eq!(compute_digest(&actual), compute_digest(&expected));
    }
}
