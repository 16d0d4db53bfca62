//! The golden cases, whose digests keep the result bits fixed from release to release.

use std::hash::Hasher;

use gemm_bi::reference::HostMatrix;
use gemm_bi::{Activation, CheckpointFormat, ElementType, GemmDescriptor, Generation, Layout, MathMode, Order};

use crate::case::{Addend, Case, ScaleMode};
use crate::data::Distribution;
use crate::weights::{Granularity, Quantization};
use crate::{FIXED_POINT_MODES, MODES, QUANTISED_MODES, list_semiring_modes};

/// The digests measured on an H100: one `name digest` line for each case.
const HOPPER: &str = include_str!("../tests/golden/hopper.txt");

fn list_float_cases(modes: &[(ElementType, MathMode)]) -> Vec<(String, Case)> {
    let mut cases = Vec::new();
    for &(input, math) in modes {
        let layer = GemmDescriptor::new(37, 53, 1000, input).with_math(math);
        let accumulator_output = layer.with_output(input.accumulator());
        let mut add_case = |name: &str, case: Case| cases.push((format!("{input}-{math}-{name}"), case));
        add_case("layer", Case::new(layer.with_bias(input)));
        add_case("special", Case { distribution: Distribution::Special, ..Case::new(accumulator_output) });
        add_case(
            "long",
            Case { distribution: Distribution::Positive, ..Case::new(accumulator_output.with_shape(5, 19, 70_000)) },
        );
        add_case(
            "segments",
            Case { alpha: 0.3, beta: -1.7, c: Addend::InPlace, ..Case::new(accumulator_output.with_segment(256)) },
        );
        for activation in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
            let descriptor = accumulator_output.with_bias(input.accumulator()).with_activation(activation);
            add_case(&format!("{activation:?}").to_lowercase(), Case { alpha: 0.25, ..Case::new(descriptor) });
        }
    }
    cases
}

/// Lists the cases with their names.
pub fn list_cases() -> Vec<(String, Case)> {
    let mut cases = list_float_cases(&MODES);
    for (input, math) in QUANTISED_MODES {
        let layer = GemmDescriptor::new(37, 153, 1000, input).with_math(math);
        let mut add_case = |name: &str, case: Case| cases.push((format!("{input}-{math}-{name}"), case));
        add_case("layer", Case::new(layer));
        add_case("special", Case { distribution: Distribution::Special, ..Case::new(layer) });
        let Some(&b_input) = layer.b_inputs().iter().find(|&&other| other != input) else { continue };
        add_case("mixed", Case::new(layer.with_b_input(b_input)));
        let build_scaled_case = |descriptor| Case {
            alpha: 0.3,
            beta: -1.7,
            c: Addend::InPlace,
            scales: [ScaleMode::Each; 2],
            ..Case::new(descriptor)
        };
        add_case(
            "scaled",
            build_scaled_case(
                layer.with_output(ElementType::F32).with_bias(input.accumulator()).with_activation(Activation::Gelu),
            ),
        );
        add_case(
            "narrow",
            Case {
                alpha: if input.is_fp8() { 20.0 } else { 0.5f64.powi(input.bits() as i32 + 4) },
                ..build_scaled_case(layer.with_output(input))
            },
        );
        if input.is_fp8() {
            add_case("blocks", Case::new(layer.with_block_scales().with_segment(384)));
        }
    }
    for (input, math) in list_semiring_modes() {
        let layer = Case::new(GemmDescriptor::new(37, 53, 300, input).with_math(math).with_segment(128));
        cases.push((format!("{input}-{math}-layer"), layer));
        let special = Case {
            distribution: Distribution::Special,
            beta: 1.0,
            c: Addend::InPlace,
            ..Case::new(layer.descriptor.with_shape(37, 53, 3))
        };
        cases.push((format!("{input}-{math}-special"), special));
    }
    cases
}

/// Lists the cases with packed weights.
fn list_packed_cases() -> Vec<(String, Case)> {
    let act_order =
        Quantization { granularity: Granularity::ActOrder(64), ..Quantization::new(CheckpointFormat::Gptq) };
    let blocks = Quantization { granularity: Granularity::Block, ..Quantization::new(CheckpointFormat::E4m3) };
    let formats = CheckpointFormat::ALL.map(|format| (format.name(), Quantization::new(format)));
    let mut cases = Vec::new();
    for (name, quantization) in formats.into_iter().chain([("gptq_act_order", act_order), ("e4m3_blocks", blocks)]) {
        for input in [ElementType::Bf16, ElementType::F16] {
            let layer = GemmDescriptor::new(9, 153, 600, input).with_output(ElementType::F32);
            let dx = layer.with_orders(Order::RowMajor, Order::RowMajor, Order::RowMajor).with_segment(256);
            for (pass, case) in [
                ("layer", Case::new(layer.with_bias(input))),
                ("special", Case { distribution: Distribution::Special, ..Case::new(layer) }),
                ("dx", Case { alpha: 0.3, ..Case::new(dx) }),
            ] {
                cases.push((format!("{name}-{input}-{pass}"), case.with_quantization(quantization)));
            }
        }
    }
    cases
}

/// Compares the result of `get_digest` for each case with packed weights with its digest under Hopper's rounding.
pub fn check_packed_cases(get_digest: impl FnMut(Case) -> anyhow::Result<String>) -> anyhow::Result<()> {
    check_listing_against(
        include_str!("../tests/golden/weights.txt"),
        &format_digests(list_packed_cases(), get_digest)?,
    )
}

/// Compares the result of `get_digest` for each case of the FixedPoint mode with its digest, which holds on every GPU.
pub fn check_fixed_point_cases(get_digest: impl FnMut(Case) -> anyhow::Result<String>) -> anyhow::Result<()> {
    let listing = format_digests(list_float_cases(&FIXED_POINT_MODES), get_digest)?;
    check_listing_against(include_str!("../tests/golden/fixed_point.txt"), &listing)
}

/// Builds the descriptor, X and weights of the bf16 layer that the C and C++ examples and the Rust and Python tests
/// share.
pub fn build_shared_layer(rows: usize) -> anyhow::Result<(GemmDescriptor, [HostMatrix<'static>; 2])> {
    let descriptor = GemmDescriptor::new(rows, 512, 1024, ElementType::Bf16);
    let build_matrix = |rows, seed: usize| {
        HostMatrix::from_bits(descriptor.input, Layout::row_major(rows, descriptor.k), |_, row, col| {
            let hash = ((seed + row * descriptor.k + col) as u32).wrapping_mul(2_654_435_761);
            u64::from((0x3C00 + (hash >> 23)) | (hash >> 7 & 0x8000))
        })
    };
    Ok((descriptor, [build_matrix(rows, 0)?, build_matrix(descriptor.n, 1 << 24)?]))
}

/// Checks `row` against that layer's first row on an H100. The digest is 64-bit FNV-1a, which is short to write in C.
pub fn check_shared_layer(row: &[u8]) -> anyhow::Result<()> {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(row);
    let digest = format!("{:016x}", hasher.finish());
    anyhow::ensure!(digest == include_str!("../tests/golden/layer.txt").trim(), "the digest is {digest}");
    Ok(())
}

/// Formats a digest file, calling `get_digest` for each case.
pub fn format_listing(get_digest: impl FnMut(Case) -> anyhow::Result<String>) -> anyhow::Result<String> {
    format_digests(list_cases(), get_digest)
}

fn format_digests(
    cases: Vec<(String, Case)>,
    mut get_digest: impl FnMut(Case) -> anyhow::Result<String>,
) -> anyhow::Result<String> {
    cases.into_iter().map(|(name, case)| Ok(format!("{name} {}\n", get_digest(case)?))).collect()
}

/// Compares `listing` with the golden digests. To add cases, set `GEMM_BI_WRITE_GOLDEN` to a path to write it to.
pub fn check_listing(generation: Generation, listing: &str) -> anyhow::Result<()> {
    // Blackwell has Hopper's digests, but runs fp8 as Widened.
    let get_line = |line: &str| {
        let name = line.split(' ').next().unwrap_or_default();
        if generation == Generation::Hopper || !name.starts_with("e4m3-tensor") && !name.starts_with("e5m2-tensor") {
            return format!("{line}\n");
        }
        let widened_name = name.replace("tensor", "widened") + " ";
        format!("{name} {}\n", HOPPER.lines().find_map(|line| line.strip_prefix(&widened_name)).unwrap_or_default())
    };
    check_listing_against(&String::from_iter(HOPPER.lines().map(get_line)), listing)
}

/// Compares `listing` with the digest file `golden`.
pub fn check_listing_against(golden: &str, listing: &str) -> anyhow::Result<()> {
    if let Some(path) = std::env::var_os("GEMM_BI_WRITE_GOLDEN") {
        std::fs::write(path, listing)?;
    }
    let changed: Vec<_> = listing.lines().filter(|line| !golden.contains(line)).collect();
    anyhow::ensure!(listing == golden, "{} digests changed, first {:?}", changed.len(), changed.first());
    Ok(())
}
