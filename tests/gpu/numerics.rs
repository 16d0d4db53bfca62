//! Bitwise results: against the golden digests and cuBLAS, and in the edge cases of each rounding.

use anyhow::{Result, ensure};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{Activation, DeviceInfo, ElementType, GemmDescriptor, Kernel, Layout, MathMode, Preference, Stream};
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::cublaslt::CublasLt;
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::guarded::Placement;
use gemm_bi_harness::{MODES, compute_digest, golden};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Suite, has_cublas_on_hopper, has_hopper_rounding};

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add_if("numerics::golden_digests", has_hopper_rounding, check_golden_digests);
    suite.add_if("numerics::equals_cublas_at_4096_cubed", has_cublas_on_hopper, check_equals_cublas);
    suite.add("numerics::a_reordered_sum_is_detected", check_reordered_sum_is_detected);
    suite.add("numerics::activations_on_all_kinds_of_value", check_activations);
    suite.add("numerics::tf32_rounds_to_nearest_even", check_tf32_rounding);
    suite.add("numerics::a_zero_sum_is_positive", check_zero_sums);
    suite.add("numerics::planning_as_a_smaller_device_keeps_the_bits", check_smaller_devices);
}

fn check_golden_digests(stream: &Stream) -> Result<()> {
    let listing = golden::format_listing(|case| {
        let inputs = case.generate_inputs();
        let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
        operands.run(&operands.select_plan(&Preference::default())?, true)?;
        Ok(compute_digest(&operands.d.download(stream)?))
    })?;
    golden::check_listing(gemm_bi_harness::case::get_generation(stream)?, &listing)
}

fn check_equals_cublas(stream: &Stream) -> Result<()> {
    let cublas = CublasLt::load()?;
    for input in [ElementType::Bf16, ElementType::F16] {
        for output in [input, ElementType::F32] {
            let descriptor = GemmDescriptor::new(4096, 4096, 4096, input).with_output(output);
            let inputs = Case::new(descriptor).generate_inputs();
            let mut operands = inputs.upload(stream, [Placement::DENSE; 6])?;
            let mut matmul = cublas.prepare(stream, &descriptor, None, None)?.expect("cuBLASLt supports a plain GEMM");
            matmul.run(stream, (&operands.a.buffer, 0), (&operands.b.buffer, 0), (&mut operands.d.buffer, 0))?;
            let baseline = operands.d.download(stream)?;
            operands.run(&operands.select_plan(&Preference::default())?, true)?;
            operands.d.verify(stream, &baseline)?;
        }
    }
    Ok(())
}

/// A different K reduction order must fail the comparison that every other test relies on.
fn check_reordered_sum_is_detected(stream: &Stream) -> Result<()> {
    const K: usize = 2048;
    for (input, math) in MODES {
        let descriptor = GemmDescriptor::new(17, 64, K, input).with_math(math).with_output(input.accumulator());
        let inputs = Case::new(descriptor).generate_inputs();
        let expected = inputs.compute_expected_on(stream)?;
        let swap_steps = |matrix: &HostMatrix<'_>| {
            HostMatrix::from_fn(input, matrix.layout().rows, K, |row, k| matrix.get(row, k ^ 16).unwrap())
        };
        let swapped = Inputs { a: swap_steps(&inputs.a)?, weights: swap_steps(&inputs.weights)?, ..inputs.clone() };
        let split_k = Inputs { case: Case::new(descriptor.with_segment(K / 2)), ..inputs.clone() };
        for (inputs, should_match) in [(&inputs, true), (&swapped, false), (&split_k, false)] {
            let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
            operands.run(&operands.select_plan(&Preference::default())?, true)?;
            ensure!(
                operands.verify(&expected).is_ok() == should_match,
                "{input} {math}: the comparison should give {should_match}"
            );
        }
    }
    Ok(())
}

fn check_activations(stream: &Stream) -> Result<()> {
    use Activation::*;
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for element in [ElementType::Bf16, ElementType::F16, ElementType::F32, ElementType::F64] {
        // Random bit patterns, then a fine grid over the range in which the functions are nonlinear or underflow.
        let mut bytes: Vec<u8> = (0..(512 << 10) * element.size()).map(|_| rng.random()).collect();
        let grid = |row, col| ((row * 1024 + col) as f64 / 262_144.0 - 1.0).powi(3) * 760.0;
        bytes.extend(HostMatrix::from_fn(element, 512, 1024, grid)?.bytes());
        let c = HostMatrix::from_bytes(bytes, element, Layout::row_major(1024, 1024))?;
        for activation in [Identity, Relu, Gelu, GeluTanh, Silu] {
            let descriptor = GemmDescriptor::new(1024, 1024, 0, element).with_activation(activation);
            let case = Case { beta: 1.0, c: Addend::InPlace, ..Case::new(descriptor) };
            let inputs = Inputs { c: Some(c.clone()), ..case.generate_inputs() };
            let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
            operands.run_and_verify(
                &operands.select_plan(&Preference::default())?,
                false,
                &inputs.compute_expected_on(stream)?,
            )?;
        }
    }
    Ok(())
}

pub(crate) fn check_every_kernel(stream: &Stream, inputs: &Inputs) -> Result<()> {
    let (expected, mut operands) =
        (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
    for kernel in Kernel::all().filter(|kernel| {
        !kernel.is_ragged() && !kernel.is_listed() && kernel.serves(stream.device().info(), &inputs.case.descriptor)
    }) {
        let plan = operands.select_plan(&Preference { kernel: Some(kernel), ..Preference::default() })?;
        operands.run_and_verify(&plan, true, &expected)?;
    }
    Ok(())
}

/// Ties, near-ties, subnormals, overflow, and NaNs whose payload lies in the bits that tf32 drops.
fn check_tf32_rounding(stream: &Stream) -> Result<()> {
    let mut patterns = Vec::new();
    for high in
        [0u32, 0x0000_2000, 0x007F_E000, 0x3F80_0000, 0x3F80_2000, 0x3FFF_E000, 0x7F7F_E000, 0x7F80_0000, 0x7FFF_E000]
    {
        for low in [0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF] {
            patterns.extend([high | low, 1 << 31 | high | low]);
        }
    }
    let count = patterns.len();
    let column = HostMatrix::from_bytes(
        bytemuck::cast_slice(&patterns).to_vec(),
        ElementType::F32,
        Layout::row_major(count, 1),
    )?;
    let case = Case::new(GemmDescriptor::new(count, count, 1, ElementType::F32).with_math(MathMode::Tf32));
    check_every_kernel(stream, &Inputs { a: column.clone(), weights: column, ..case.generate_inputs() })
}

/// Terms of −0, and negative terms that underflow, must not give a sum of −0, however K is padded.
fn check_zero_sums(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        for (k, biased) in [(1, false), (1, true), (256, false), (256, true)] {
            let tiny = 2f64.powi(input.min_exponent());
            let fill = |values: [f64; 2]| HostMatrix::from_fn(input, 8, k, move |row, _| values[row % 2]);
            let descriptor = GemmDescriptor::new(8, 8, k, input).with_math(math);
            let case = Case::new(if biased { descriptor.with_bias(input) } else { descriptor });
            let bias_column = biased.then(|| HostMatrix::from_fn(input, 8, 1, |_, _| -0.0)).transpose()?;
            check_every_kernel(
                stream,
                &Inputs { a: fill([-0.0, -tiny])?, weights: fill([1.0, tiny])?, bias_column, ..case.generate_inputs() },
            )?;
        }
    }
    Ok(())
}

fn check_smaller_devices(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        for (m, n, k) in [(3, 700, 40_000), (900, 1100, 300)] {
            let case = Case {
                distribution: Distribution::Extreme,
                ..Case::new(GemmDescriptor::new(m, n, k, input).with_math(math))
            };
            let inputs = case.generate_inputs();
            let (expected, mut operands) =
                (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
            let default_plan = operands.select_plan(&Preference::default())?;
            operands.run_and_verify(&default_plan, true, &expected)?;
            for device in [DeviceInfo::A100, DeviceInfo::A10, DeviceInfo::L40] {
                let plan = operands.select_plan(&Preference { plan_as: Some(device), ..Preference::default() })?;
                ensure!(
                    plan.sku().shared_bytes <= device.shared_per_block
                        && plan.precision_guarantee() == default_plan.precision_guarantee()
                );
                operands.run_and_verify(&plan, true, &expected)?;
                operands.run_and_verify(&plan, false, &expected)?;
            }
        }
    }
    Ok(())
}
