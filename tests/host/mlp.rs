//! The MLP epilogues without a GPU: their reference, validation, planning and C interface.

use std::collections::HashSet;

use gemm_bi::ElementType::{Bf16, F16, F32, F64, S8};
use gemm_bi::MlpEpilogue::{ActivationGradient, Gate, GateGradient};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{
    Activation, DeviceInfo, ElementType, GemmDescriptor, GemmPlan, Generation, Kernel, Layout, MathMode, MlpEpilogue,
    MlpInputs, MlpPlan, Order, Output, Preference, Ragged, Semiring,
};
use gemm_bi_capi::bindings::*;
use gemm_bi_capi::enums::Enum;
use gemm_bi_capi::versioned::Versioned;
use gemm_bi_harness::case::Case;
use gemm_bi_harness::guarded::POISON;
use gemm_bi_harness::mlp::{MlpCase, check_golden_cases};
use gemm_bi_harness::{MODES, c};
use proptest::prelude::*;
use proptest::sample::select;

use crate::{assert_error, create_fake_view, create_fake_view_mut, get_seeded_config};

const ACTIVATIONS: [Activation; 5] =
    [Activation::Identity, Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu];

fn describe_layer(m: usize, n: usize, k: usize) -> GemmDescriptor {
    GemmDescriptor::new(m, n, k, Bf16).with_activation(Activation::Silu)
}

fn select_plan(descriptor: &GemmDescriptor, epilogue: MlpEpilogue) -> gemm_bi::Result<MlpPlan> {
    MlpPlan::select(&DeviceInfo::H100, descriptor, epilogue, &Preference::default())
}

#[track_caller]
fn assert_cause<T: std::fmt::Debug>(result: gemm_bi::Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

/// The derivative at each of `values`: the gradient where the GEMM's result is 1.
fn compute_derivatives(activation: Activation, element: ElementType, values: &[f64]) -> Vec<f64> {
    let descriptor = GemmDescriptor::new(1, values.len(), 1, element).with_activation(activation);
    let [a, b] = [1, values.len()].map(|cols| HostMatrix::from_fn(element, 1, cols, |_, _| 1.0).unwrap());
    let z = HostMatrix::from_fn(element, 1, values.len(), |_, col| values[col]).unwrap();
    let d = reference::mlp_gemm(Generation::Hopper, &descriptor, ActivationGradient, [&a, &b, &z], None).unwrap().d;
    (0..values.len()).map(|col| d.get(0, col).unwrap()).collect()
}

fn differentiate_in_f64(activation: Activation, x: f64) -> f64 {
    let differentiate_gate = |argument: f64, slope: f64| {
        let sigmoid = |argument: f64| 1.0 / (1.0 + (-argument).exp());
        sigmoid(argument) * (1.0 + x * slope * sigmoid(-argument))
    };
    let scale = (8.0 / std::f64::consts::PI).sqrt();
    match activation {
        Activation::Identity => 1.0,
        Activation::Relu => f64::from(x > 0.0),
        Activation::Gelu => {
            0.5 * libm::erfc(-x / std::f64::consts::SQRT_2) + x * (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt()
        }
        Activation::GeluTanh => {
            differentiate_gate(scale * (x + 0.044715 * x.powi(3)), scale * (1.0 + 0.134145 * x * x))
        }
        _ => differentiate_gate(x, 1.0),
    }
}

#[test]
fn derivatives_are_within_a_few_roundings_of_one() {
    let grid = Vec::from_iter((-100_000..=100_000).map(|index| f64::from(index) / 1024.0));
    for (element, max_roundings) in [(F32, 4.0), (F64, 16.0)] {
        for activation in ACTIVATIONS {
            let pairs = grid.iter().zip(compute_derivatives(activation, element, &grid));
            let errors = pairs.map(|(&x, actual)| (actual - differentiate_in_f64(activation, x)).abs());
            let roundings = errors.max_by(f64::total_cmp).unwrap() * 2f64.powi(element.precision() as i32);
            println!("{activation:?} in {element}: {roundings:.2} roundings of 1");
            assert!(roundings <= max_roundings, "{activation:?} in {element}: {roundings}");
        }
    }
}

#[test]
fn derivatives_pass_nan_and_reach_their_limits() {
    for (element, activation) in
        [F32, F64].into_iter().flat_map(|element| ACTIVATIONS[1..].iter().map(move |&activation| (element, activation)))
    {
        let slopes =
            compute_derivatives(activation, element, &[f64::NAN, f64::INFINITY, 3e38, -3e38, f64::NEG_INFINITY]);
        assert!(slopes[0].is_nan() && slopes[1..3] == [1.0; 2], "{activation:?} in {element}: {slopes:?}");
        assert!(slopes[3..].iter().all(|slope| slope.abs() < 1e-30), "{activation:?} in {element}: {slopes:?}");
    }
}

#[test]
fn the_reference_reproduces_the_golden_digests() {
    check_golden_cases(|case| Ok(case.compute_expected(Generation::Hopper)?.d)).unwrap();
}

proptest! {
    #![proptest_config(get_seeded_config(64))]

    #[test]
    fn a_gate_rounds_the_product_of_two_unrounded_gemms(
        (input, math) in select(&MODES), activation in select(&ACTIVATIONS),
        (m, n, k) in (1..6usize, 1..20usize, 0..300usize), seed: u64,
    ) {
        let descriptor = GemmDescriptor::new(m, n, k, input).with_math(math).with_segment(128).with_activation(activation);
        let case = MlpCase::generate(Gate, Case { seed, ..Case::new(descriptor) }).unwrap();
        let [gate, up] = [(&case.b, activation), (&case.up_or_z, Activation::Identity)].map(|(b, activation)| {
            let unrounded = descriptor.with_output(input.accumulator()).with_activation(activation);
            reference::gemm(Generation::Ampere, &unrounded, &case.a, b, &Epilogue::default()).unwrap()
        });
        let expected = HostMatrix::from_fn(input, m, n, |row, col| {
            let product = gate.get(row, col).unwrap() * up.get(row, col).unwrap();
            if input == F64 { product } else { f64::from(product as f32) }
        });
        prop_assert_eq!(case.compute_expected(Generation::Ampere).unwrap().d.bytes().to_vec(), expected.unwrap().bytes().to_vec());
    }

    #[test]
    fn every_problem_has_a_plan_with_bounded_workspace(
        (input, math) in select(&MODES), epilogue in select(&MlpEpilogue::ALL),
        device in select(&[DeviceInfo::H100, DeviceInfo::A100, DeviceInfo::A10]),
        (m, n, k) in (0..40_000usize, 0..40_000usize, 0..40_000usize), multiple in select(&[1, 8]), groups in 0..3usize,
    ) {
        let dense = GemmDescriptor::new(m, n.next_multiple_of(multiple), k.next_multiple_of(multiple), input).with_math(math);
        let descriptor = if groups > 0 { dense.with_groups(groups, Ragged::M) } else { dense };
        let plan = MlpPlan::select(&device, &descriptor, epilogue, &Preference::default()).unwrap();
        let gemm_bound = GemmPlan::select(&device, &descriptor.with_output(input.accumulator()), &Preference::default()).unwrap().workspace_bound();
        prop_assert!(plan.workspace_size() <= (256 << 20) + gemm_bound);
        prop_assert_eq!(plan.workspace_size() == 0, plan.fused_schedule().is_some() || m * n == 0);
    }
}

#[test]
fn only_hopper_fuses_and_only_what_its_kernels_read() {
    let layer = describe_layer(16, 14_336, 4096);
    let with_orders = |a_order, b_order| layer.with_orders(a_order, b_order, Order::RowMajor);
    for (descriptor, expected) in [
        (layer, [true; 3]),
        (describe_layer(8192, 14_336, 4096), [true; 3]),
        (layer.with_groups(8, Ragged::M), [true; 3]),
        (describe_layer(16, 1001, 4096), [false, true, true]),
        (with_orders(Order::RowMajor, Order::RowMajor), [false, true, true]),
        (with_orders(Order::ColMajor, Order::ColMajor), [false; 3]),
        (describe_layer(16, 1024, 4095), [false; 3]),
        (layer.with_segment(2048), [false; 3]),
        (layer.with_math(MathMode::Strict), [false; 3]),
    ] {
        let is_fused = |device, epilogue| {
            MlpPlan::select(device, &descriptor, epilogue, &Preference::default()).unwrap().fused_schedule().is_some()
        };
        assert_eq!(MlpEpilogue::ALL.map(|epilogue| is_fused(&DeviceInfo::H100, epilogue)), expected, "{descriptor:?}");
        assert!(!is_fused(&DeviceInfo::A100, Gate));
    }
}

/// Safe code can force any schedule, and a kernel with the wrong parameters would access invalid addresses.
#[test]
fn a_fused_kernel_runs_only_its_own_epilogue() {
    let mut names = HashSet::new();
    for kernel in Kernel::all_fused() {
        let layer = describe_layer(512, 512, 512);
        let descriptor = if kernel.is_ragged() { layer.with_groups(3, Ragged::M) } else { layer };
        let select = |epilogue, preference| MlpPlan::select(&DeviceInfo::H100, &descriptor, epilogue, &preference);
        let [own, other] =
            if kernel.to_string().contains("-gated") { [Gate, GateGradient] } else { [GateGradient, Gate] };
        let schedule =
            select(own, Preference { kernel: Some(kernel), ..Preference::default() }).unwrap().fused_schedule();
        assert!(schedule.is_some_and(|schedule| schedule.kernel == kernel) && names.insert(kernel.to_string()));
        let forced = Preference { schedule, ..Preference::default() };
        assert_cause(select(other, forced), "the kernel has another epilogue");
        assert_cause(GemmPlan::select(&DeviceInfo::H100, &descriptor, &forced), "the kernel has another epilogue");
    }
    assert!(!names.is_empty());
}

#[test]
fn each_epilogue_has_its_own_fingerprint() {
    let layer = describe_layer(8, 64, 64);
    let ordinary = GemmPlan::select(&DeviceInfo::H100, &layer, &Preference::default()).unwrap().precision_guarantee();
    let fingerprints = MlpEpilogue::ALL.map(|epilogue| {
        let guarantee = select_plan(&layer, epilogue).unwrap().precision_guarantee();
        assert_eq!(select_plan(&describe_layer(999, 7, 3), epilogue).unwrap().precision_guarantee(), guarantee);
        let mut fingerprint = 0;
        // SAFETY: the pointers are to live values.
        c::check_status(unsafe { gemm_bi_mlp_fingerprint(90, &(&layer).into(), epilogue.to_c(), &mut fingerprint) })
            .unwrap();
        assert_eq!(fingerprint, guarantee.fingerprint.0);
        fingerprint ^ ordinary.fingerprint.0
    });
    assert_eq!(fingerprints, [2 << 32, 4 << 32, 6 << 32]);
}

#[test]
fn unsupported_descriptors_are_rejected_with_their_cause() {
    let layer = describe_layer(8, 64, 64);
    for (descriptor, cause) in [
        (layer.with_bias(Bf16), "with a bias"),
        (GemmDescriptor::new(8, 64, 64, S8), "with inputs of 8 bits or fewer"),
        (GemmDescriptor::new(8, 64, 64, F32).with_semiring(Semiring::MinPlus), "with a semiring"),
        (layer.with_weights(gemm_bi::WeightFormat::NVFP4), "with packed weights"),
        (layer.with_indirect_operands(), "with indirect operands"),
        (layer.with_groups(2, Ragged::K), "with groups along K"),
        (layer.with_orders(Order::RowMajor, Order::ColMajor, Order::ColMajor), "with a column-major D"),
        (describe_layer(1, usize::MAX, 1), "must be at most"),
    ] {
        MlpEpilogue::ALL.into_iter().for_each(|epilogue| assert_cause(select_plan(&descriptor, epilogue), cause));
    }
    let preference = Preference { max_workspace: 1000, ..Preference::default() };
    assert_cause(MlpPlan::select(&DeviceInfo::A100, &layer, Gate, &preference), "the plan needs 4096");
}

#[test]
fn mismatched_operands_are_rejected_with_their_cause() {
    let layer = describe_layer(8, 16, 32);
    let [a, b, z] =
        [layer.a_layout(), layer.b_layout(), layer.d_layout()].map(|layout| create_fake_view(Bf16, layout, 0));
    let create_matrix = |cols| create_fake_view_mut(Bf16, Layout::row_major(8, cols));
    let check = |epilogue, inputs, output: Output<'_>| select_plan(&layer, epilogue)?.can_implement(inputs, &output);
    let (gate, gradient) = (MlpInputs::gate(a, b, b), MlpInputs::gradient(a, b, z));
    let create_output = || Output::new(create_matrix(16));
    check(Gate, gate, create_output().keep_pre_activation(create_matrix(32))).unwrap();
    check(ActivationGradient, gradient, create_output()).unwrap();

    assert_error(check(Gate, gate, create_matrix(32).into()), "D is 8 × 32, but must be 8 × 16");
    assert_error(check(GateGradient, gradient, create_matrix(32).into()), "Z is 8 × 16, but must be 8 × 32");
    let f16_z = create_fake_view(F16, layer.d_layout(), 0);
    let transposed_z = create_fake_view(Bf16, Layout::dense(8, 16, Order::ColMajor), 0);
    for (epilogue, inputs, output, cause) in [
        (Gate, gradient, create_output(), "the inputs' epilogue is ActivationGradient"),
        (Gate, MlpInputs::gate(a, b, b.cols(0..8).unwrap()), create_output(), "the up matrix is 32 × 8"),
        (Gate, gate, create_output().keep_pre_activation(create_matrix(16)), "the pre-activation is 8 × 16"),
        (Gate, gate, create_output().alpha(2.0), "an alpha other than 1"),
        (Gate, gate, create_output().accumulate(1.0), "with C"),
        (Gate, gate, create_output().bias(z), "with a bias"),
        (Gate, gate, create_output().row_scales(z), "with scales"),
        (Gate, gate, create_output().device_alpha(z), "with indirect operands"),
        (Gate, gate, create_output().offsets(z), "the row of offsets is present"),
        (
            ActivationGradient,
            gradient,
            create_output().keep_pre_activation(create_matrix(16)),
            "a pre-activation to write",
        ),
        (ActivationGradient, MlpInputs::gradient(a, b, f16_z), create_output(), "Z holds f16"),
        (ActivationGradient, MlpInputs::gradient(a, b, transposed_z), create_output(), "Z is column-major"),
    ] {
        assert_cause(check(epilogue, inputs, output), cause);
    }
}

#[test]
fn the_c_reference_matches_and_rejects_invalid_arguments() {
    let descriptor = describe_layer(9, 11, 40).with_groups(3, Ragged::M);
    for epilogue in MlpEpilogue::ALL {
        let case = MlpCase::generate(epilogue, Case::new(descriptor)).unwrap();
        let expected = case.compute_expected(Generation::Hopper).unwrap();
        let results = Vec::from_iter([&expected.d].into_iter().chain(&expected.pre_activation));
        let mut buffers = Vec::from_iter(
            results.iter().map(|result| vec![u16::from_ne_bytes([POISON; 2]); result.bytes().len() / 2]),
        );
        let mut outputs = (buffers.iter_mut().zip(&results))
            .map(|(buffer, result)| gemm_bi_matrix::new(buffer.as_mut_ptr().cast(), Bf16, result.layout()));
        let convert = |matrix: &HostMatrix<'_>| {
            gemm_bi_matrix::new(matrix.bytes().as_ptr().cast(), matrix.element(), matrix.layout())
        };
        let operands = gemm_bi_operands {
            size: size_of::<gemm_bi_operands>(),
            a: convert(&case.a),
            b: convert(&case.b),
            d: outputs.next().unwrap(),
            pre_activation: outputs.next().unwrap_or_default(),
            offsets: convert(&HostMatrix::row_major(case.offsets.as_ref().unwrap(), 1, 3).unwrap()),
            ..Versioned::get_defaults()
        };
        let run = |epilogue, operands: &gemm_bi_operands, up_or_z| {
            // SAFETY: the pointers are null or to live values, whose matrices are in live host memory.
            c::check_status(unsafe { gemm_bi_mlp_reference(90, &(&descriptor).into(), epilogue, operands, up_or_z) })
        };
        let up_or_z = convert(&case.up_or_z);
        for (outcome, cause) in [
            (run(99, &operands, &up_or_z), "epilogue is 99"),
            (run(epilogue.to_c(), &operands, std::ptr::null()), "up_or_z is null"),
            (run(epilogue.to_c(), &operands, &operands.d), "in another operand's memory"),
            (
                run(epilogue.to_c(), &gemm_bi_operands { a_pieces: operands.a, ..operands }, &up_or_z),
                "a_pieces is present",
            ),
        ] {
            assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{outcome:?}");
        }
        run(epilogue.to_c(), &operands, &up_or_z).unwrap();
        buffers
            .iter()
            .zip(results)
            .for_each(|(buffer, result)| assert_eq!(bytemuck::cast_slice::<_, u8>(buffer), result.bytes()));
    }
}
