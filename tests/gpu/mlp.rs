//! The MLP epilogues, fused and composed.

use anyhow::{Result, bail, ensure};
use gemm_bi::ElementType::{Bf16, F16, F32, I32};
use gemm_bi::reference::{self, HostMatrix};
use gemm_bi::{
    Activation, Device, DeviceBuffer, Error, Family, GemmDescriptor, Graph, Kernel, Linear, MlpEpilogue, MlpInputs,
    MlpPlan, Order, Preference, Ragged, Stream, WeightLayout,
};
use gemm_bi_capi::bindings::*;
use gemm_bi_capi::versioned::Versioned;
use gemm_bi_harness::case::{Case, get_generation};
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::mlp::{MlpCase, MlpOperands, WeightStorage, check_golden_cases};
use gemm_bi_harness::sampling::{ORDERS, sample_choice};
use gemm_bi_harness::{FIXED_POINT_MODES, MODES, c, kernels};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Suite, has_hopper_rounding};

const ACTIVATIONS: [Activation; 5] =
    [Activation::Identity, Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu];
const PLACEMENTS: [Placement; 5] =
    [Placement::ALIGNED, Placement::DENSE, Placement::MISALIGNED, Placement::ODD_STRIDE, Placement::ODD_BATCH_STRIDE];
const ALIGNED: [Placement; 4] = [Placement::ALIGNED; 4];

type EpilogueTest = fn(&Stream, MlpEpilogue) -> Result<()>;

pub(crate) fn add_tests(suite: &mut Suite) {
    let can_fuse = |device: &Device| device.info().sm90_kernels;
    for (index, kernel) in Kernel::all_fused().enumerate() {
        suite.add_if(format!("mlp::{kernel}"), can_fuse, move |stream| sweep_kernel(stream, kernel, index as u64));
    }
    suite.add_if("mlp::golden_digests", has_hopper_rounding, check_golden_digests);
    suite.add("mlp::alternating_and_shared_weights", check_overlapping_weights);
    let tests: [(_, EpilogueTest); 7] = [
        ("random_modes_and_layouts", check_random_layouts),
        ("a_small_workspace_slices_n", check_slices),
        ("empty_extents", check_empty_extents),
        ("invalid_offsets_are_clamped", check_invalid_offsets),
        ("a_missing_workspace_writes_nothing", check_missing_workspace),
        ("waits_for_the_previous_kernel", check_dependent_launch),
        ("through_linear_a_graph_and_c", check_interfaces),
    ];
    for (name, test) in tests {
        for epilogue in MlpEpilogue::ALL {
            suite.add(format!("mlp::{name}::{epilogue:?}"), move |stream| test(stream, epilogue));
        }
    }
}

fn describe_layer(m: usize, n: usize, k: usize) -> GemmDescriptor {
    GemmDescriptor::new(m, n, k, Bf16).with_activation(Activation::Silu)
}

fn generate_case(epilogue: MlpEpilogue, descriptor: GemmDescriptor) -> Result<MlpCase> {
    MlpCase::generate(epilogue, Case { keeps_pre_activation: true, ..Case::new(descriptor) })
}

/// The default preference, and one that composes.
fn list_preferences() -> [Preference; 2] {
    [None, Some(Family::Portable)].map(|family| Preference { family, ..Preference::default() })
}

fn check_plan(
    stream: &Stream,
    case: &MlpCase,
    storage: WeightStorage,
    placements: [Placement; 4],
    preference: &Preference,
) -> Result<MlpPlan> {
    let mut operands = case.upload(stream, storage, placements)?;
    operands.check_plan(preference, &operands.compute_expected()?)
}

fn sample_case(epilogue: MlpEpilogue, descriptor: GemmDescriptor, rng: &mut ChaCha8Rng) -> Result<MlpCase> {
    let output = sample_choice(descriptor.outputs(), rng);
    let case = Case {
        keeps_pre_activation: rng.random_bool(0.4),
        broadcasts: [rng.random_bool(0.2), rng.random_bool(0.2), false, false],
        distribution: sample_choice(&[Distribution::Normal, Distribution::Normal, Distribution::Special], rng),
        seed: rng.random(),
        ..Case::new(descriptor.with_output(output).with_activation(sample_choice(&ACTIVATIONS, rng)))
    };
    MlpCase::generate(epilogue, case)
}

/// Few SMs give each block several tiles, and so deferred stores.
fn sweep_kernel(stream: &Stream, kernel: Kernel, seed: u64) -> Result<()> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    for index in 0..24 {
        let (m, n) = (rng.random_range(1..=[20, 300, 600][index % 3]), rng.random_range(1..480usize));
        let (epilogue, n, b_order) = match kernel.to_string().contains("-gated") {
            true => (MlpEpilogue::Gate, n.next_multiple_of(8), Order::ColMajor),
            false => (
                sample_choice(&MlpEpilogue::ALL[1..], &mut rng),
                n.next_multiple_of(1 << (index % 4)),
                sample_choice(&ORDERS, &mut rng),
            ),
        };
        let k = sample_choice(&[1, 64, 200, 256, 1024, 1100], &mut rng);
        let descriptor = GemmDescriptor::new(m, n, k, [Bf16, F16][index / 12]).with_orders(
            Order::RowMajor,
            b_order,
            Order::RowMajor,
        );
        let descriptor = match kernel.is_ragged() {
            true => descriptor.with_groups(rng.random_range(1..8), Ragged::M),
            false => descriptor.with_batch(sample_choice(&[1, 1, 2], &mut rng)),
        };
        let case = sample_case(epilogue, descriptor, &mut rng)?;
        let [d, pre_activation] = [(); 2].map(|()| sample_choice(&PLACEMENTS, &mut rng));
        let input_placement = sample_choice(&[Placement::ALIGNED, Placement::UNGUARDED], &mut rng);
        let storage = sample_choice(&WeightStorage::ALL, &mut rng);
        let mut operands = case.upload(stream, storage, [input_placement, input_placement, d, pre_activation])?;
        let max_sms = sample_choice(&[None, Some(4)], &mut rng);
        let preference = Preference { kernel: Some(kernel), max_sms, ..Preference::default() };
        let (mut schedules, expected) =
            (operands.select_plan(&preference)?.list_fused_schedules(), operands.compute_expected()?);
        ensure!(!schedules.is_empty(), "no fused schedule for {descriptor:?}");
        schedules.shuffle(&mut rng);
        for schedule in schedules.into_iter().take(6) {
            operands.check_plan(&Preference { schedule: Some(schedule), ..preference }, &expected)?;
        }
    }
    Ok(())
}

fn check_random_layouts(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let mut rng = ChaCha8Rng::seed_from_u64(epilogue as u64);
    for (input, math) in MODES.repeat(20).into_iter().chain(FIXED_POINT_MODES.repeat(8)) {
        let [m, n, k] = [70, 90, 300].map(|limit| rng.random_range(1..limit));
        let [a_order, b_order] = [(); 2].map(|()| sample_choice(&ORDERS, &mut rng));
        let descriptor =
            (GemmDescriptor::new(m, n, k, input).with_math(math).with_orders(a_order, b_order, Order::RowMajor))
                .with_segment(sample_choice(&[128, GemmDescriptor::DEFAULT_SEGMENT], &mut rng));
        let groupings = [descriptor, descriptor.with_batch(3), descriptor.with_groups(5, Ragged::M)];
        let case = sample_case(epilogue, sample_choice(&groupings, &mut rng), &mut rng)?;
        let placements = [(); 4].map(|()| sample_choice(&PLACEMENTS, &mut rng));
        check_plan(stream, &case, sample_choice(&WeightStorage::ALL, &mut rng), placements, &Preference::default())?;
    }
    Ok(())
}

fn check_golden_digests(stream: &Stream) -> Result<()> {
    // Only the composed schedule takes misaligned operands.
    [Placement::ALIGNED, Placement::MISALIGNED].into_iter().try_for_each(|placement| {
        check_golden_cases(|case| {
            let mut operands = case.upload(stream, WeightStorage::Separate, [placement; 4])?;
            operands.run(&operands.select_plan(&Preference::default())?)?;
            operands.d.download(stream)
        })
    })
}

/// A last slice of one column has no stride between columns.
fn check_slices(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let preference = Preference { max_workspace: 100_000, ..list_preferences()[1] };
    for descriptor in [describe_layer(33, 1025, 72), describe_layer(33, 1000, 72).with_groups(3, Ragged::M)] {
        let plan =
            check_plan(stream, &generate_case(epilogue, descriptor)?, WeightStorage::Stacked, ALIGNED, &preference)?;
        ensure!((1..=preference.max_workspace).contains(&plan.workspace_size()), "{plan:?}");
    }
    Ok(())
}

fn check_empty_extents(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let (layer, no_k) = (describe_layer(5, 16, 64), describe_layer(5, 16, 0));
    let [no_m, no_n] = [describe_layer(0, 16, 64), describe_layer(5, 0, 64)];
    for descriptor in
        [no_m, no_n, no_k, no_k.with_groups(2, Ragged::M), layer.with_batch(0), layer.with_groups(0, Ragged::M)]
    {
        check_plan(
            stream,
            &generate_case(epilogue, descriptor)?,
            WeightStorage::Separate,
            ALIGNED,
            &Preference::default(),
        )?;
    }
    Ok(())
}

fn check_invalid_offsets(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let mut case = generate_case(epilogue, describe_layer(50, 24, 64).with_groups(4, Ragged::M))?;
    for offsets in [[30, 10, 40, 35], [-5, 20, i32::MAX, 0], [i32::MIN; 4]] {
        case.offsets = Some(offsets.into());
        for preference in list_preferences() {
            check_plan(stream, &case, WeightStorage::Stacked, ALIGNED, &preference)?;
        }
    }
    Ok(())
}

/// Some checkpoints alternate the rows of the gate and up weights. A tensor map does not address one matrix twice.
fn check_overlapping_weights(stream: &Stream) -> Result<()> {
    let descriptor @ GemmDescriptor { m, n, k, .. } = describe_layer(9, 40, 136).with_output(F32);
    let MlpCase { a, b: stacked, .. } = generate_case(MlpEpilogue::Gate, describe_layer(m, 2 * n, k))?;
    let (a_buffer, buffer) =
        (DeviceBuffer::from_slice(stream, a.bytes())?, DeviceBuffer::from_slice(stream, stacked.bytes())?);
    let (layout, info) = (descriptor.b_layout().with_leading(2 * k), stream.device().info());
    for (up_offset, is_fusable) in [(k, true), (0, false)] {
        let [gate, up] =
            [0, up_offset].map(|offset| HostMatrix::from_bytes(&stacked.bytes()[2 * offset..], Bf16, layout));
        let expected =
            reference::mlp_gemm(get_generation(stream)?, &descriptor, MlpEpilogue::Gate, [&a, &gate?, &up?], None)?;
        let [gate, up] = [0, up_offset].map(|offset| buffer.view_as(Bf16, offset, layout));
        let inputs = MlpInputs::gate(a_buffer.view_as(Bf16, 0, a.layout())?, gate?, up?);
        let plan = MlpPlan::select_for(info, &descriptor, &Preference::default(), inputs)?;
        ensure!(plan.fused_schedule().is_some() == (is_fusable && info.sm90_kernels), "{plan:?}");
        let mut d = GuardedMatrix::poisoned(stream, F32, descriptor.d_layout(), Placement::ALIGNED)?;
        let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
        plan.run(stream, inputs, d.view_mut(), Some(workspace.workspace()))?;
        d.verify(stream, &expected.d)?;
    }
    Ok(())
}

/// The plan is for aligned operands, so on sm_90 it asks for no workspace.
fn check_missing_workspace(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let case = generate_case(epilogue, describe_layer(9, 40, 64))?;
    let plan = MlpPlan::select(stream.device().info(), &case.case.descriptor, epilogue, &Preference::default())?;
    let mut operands = case.upload(stream, WeightStorage::Stacked, [Placement::MISALIGNED; 4])?;
    let (poison, outcome) =
        (operands.d.download(stream)?, operands.enqueue(&plan, &mut DeviceBuffer::zeros(stream, 0)?));
    let Err(Error::WorkspaceTooSmall { given: 0, needed: required_bytes }) = outcome else {
        bail!("the outcome is {outcome:?}")
    };
    operands.d.verify(stream, &poison)?;
    operands.enqueue(&plan, &mut DeviceBuffer::zeros(stream, required_bytes)?)?;
    operands.verify(&operands.compute_expected()?)
}

/// The previous kernel launches its dependents, and only later writes one of the inputs.
fn check_dependent_launch(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let case = generate_case(epilogue, describe_layer(9, 40, 264))?;
    for (preference, index) in
        list_preferences().into_iter().flat_map(|preference| [0, 1, 2].map(|index| (preference, index)))
    {
        let mut operands = case.upload(stream, WeightStorage::Separate, ALIGNED)?;
        let plan = operands.select_plan(&preference)?;
        let (mut workspace, inputs) = (DeviceBuffer::zeros(stream, plan.workspace_size())?, &mut operands.inputs);
        let delayed = [&mut inputs.a, &mut inputs.b].into_iter().chain(&mut inputs.up_or_z).nth(index);
        let delayed = &mut delayed.expect("separate weights make three inputs").buffer;
        let source = DeviceBuffer::from_slice(stream, &delayed.to_vec(stream)?)?;
        delayed.fill_bytes(stream, 0)?;
        kernels::launch_delayed_copy(stream, delayed, &source, 300)?;
        operands.enqueue(&plan, &mut workspace)?;
        operands.verify(&operands.compute_expected()?)?;
    }
    Ok(())
}

/// B is `[inputs, outputs]` for a gate, and `[outputs, inputs]` for a gradient. This uses the other layout of each.
fn run_through_linear(stream: &Stream, operands: &mut MlpOperands<'_>) -> gemm_bi::Result<()> {
    let (epilogue, (inputs, output)) = (operands.case.epilogue, operands.get_arguments());
    let (a, b, up_or_z) =
        (inputs.a.view(), inputs.b.view().transposed(), inputs.up_or_z.as_ref().map(GuardedMatrix::view));
    let gated = Linear::new(WeightLayout::OutIn).with_activation(Activation::Silu);
    match up_or_z {
        None => gated.forward_gated(stream, a, gated.unstack(b)?, output),
        Some(up) if epilogue == MlpEpilogue::Gate => gated.forward_gated(stream, a, [b, up.transposed()], output),
        Some(z) => Linear::new(WeightLayout::InOut).backward_dz(stream, a, b, Activation::Silu, z, output),
    }
}

fn run_through_c(stream: &Stream, operands: &MlpOperands<'_>) -> Result<()> {
    let is_gate = operands.case.epilogue == MlpEpilogue::Gate;
    let linear = gemm_bi_linear {
        size: size_of::<gemm_bi_linear>(),
        device: stream.device().ordinal(),
        weights: if is_gate { GEMM_BI_IN_OUT } else { GEMM_BI_OUT_IN },
        activation: if is_gate { GEMM_BI_SILU } else { GEMM_BI_IDENTITY },
        ..Versioned::get_defaults()
    };
    let convert = |matrix: &Option<GuardedMatrix>| matrix.as_ref().map(|matrix| matrix.to_c(stream)).transpose();
    let offsets = operands
        .offsets
        .as_ref()
        .map(|ends| ends.ptr_on(stream).map(|data| gemm_bi_matrix::new(data.cast(), I32, ends.row().layout())));
    let raw = gemm_bi_operands {
        size: size_of::<gemm_bi_operands>(),
        a: operands.inputs.a.to_c(stream)?,
        b: operands.inputs.b.to_c(stream)?,
        d: operands.d.to_c(stream)?,
        pre_activation: convert(&operands.pre_activation)?.unwrap_or_default(),
        offsets: offsets.transpose()?.unwrap_or_default(),
        ..Versioned::get_defaults()
    };
    let up_or_z = convert(&operands.inputs.up_or_z)?;
    let (up_or_z, stream) = (up_or_z.as_ref().map_or(std::ptr::null(), std::ptr::from_ref), stream.as_raw().cast());
    // SAFETY: the pointers are null or to live values, and the buffers wait for this stream before they are freed.
    c::check_status(unsafe {
        match is_gate {
            true => gemm_bi_forward_gated(&linear, &raw, up_or_z, stream),
            false => gemm_bi_backward_dz(&linear, &raw, GEMM_BI_SILU, up_or_z, stream),
        }
    })
}

fn check_interfaces(stream: &Stream, epilogue: MlpEpilogue) -> Result<()> {
    let layer = describe_layer(21, 48, 72);
    let composed = describe_layer(21, 45, 71).with_orders(Order::ColMajor, Order::RowMajor, Order::RowMajor);
    for descriptor in [layer, layer.with_groups(3, Ragged::M), composed] {
        let case = generate_case(epilogue, descriptor)?;
        for storage in [WeightStorage::Stacked, WeightStorage::Separate] {
            let mut operands = case.upload(stream, storage, ALIGNED)?;
            let expected = operands.compute_expected()?;
            Graph::capture(stream.device(), |stream| run_through_linear(stream, &mut operands))?.launch(stream)?;
            operands.verify(&expected)?;
            operands.poison_outputs()?;
            run_through_c(stream, &operands)?;
            operands.verify(&expected)?;
        }
    }
    Ok(())
}
