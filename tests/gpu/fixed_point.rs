//! The FixedPoint mode: its slicing and combine kernels, around every int8 kernel.

use anyhow::{Context, Result, ensure};
use gemm_bi::reference::{self, HostMatrix};
use gemm_bi::{
    Activation, DeviceBuffer, ElementType, Family, GemmDescriptor, GemmPlan, Generation, Graph, Kernel, Layout, Linear,
    MathMode, Order, Preference, Ragged, SlicedWeights, Stream, WeightLayout, tuning,
};
use gemm_bi_capi::bindings::*;
use gemm_bi_harness::c::check_status;
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::sampling::ORDERS;
use gemm_bi_harness::{compute_digest, fuzz, golden};

use crate::Suite;

type Check = fn(&Stream, ElementType) -> Result<()>;

const GROUPINGS: [Option<Ragged>; 3] = [None, Some(Ragged::M), Some(Ragged::K)];

pub(crate) fn add_tests(suite: &mut Suite) {
    for &input in MathMode::FixedPoint.inputs() {
        let checks: [(_, Check); _] = [
            ("every_int8_kernel", check_every_kernel),
            ("every_order_and_alignment", check_orders),
            ("every_schedule_of_large_tiles", check_large_tiles),
            ("the_longest_segment", check_longest_segment),
            ("tiles_and_rounds", check_small_workspaces),
            ("partials_and_fold", check_partials),
            ("sliced_weights", check_sliced_weights),
            ("graph_replay", check_graph_replay),
        ];
        for (name, check) in checks {
            suite.add(format!("fixed_point::{name}::{input}"), move |stream| check(stream, input));
        }
    }
    suite.add("fixed_point::diagonals", check_diagonals);
    suite.add("fixed_point::random_cases", |stream| {
        (0..300).try_for_each(|index| fuzz::check_fixed_point_case(stream, &mut fuzz::create_rng(1, index)))
    });
    suite.add("fixed_point::golden_digests", |stream| {
        golden::check_fixed_point_cases(|case| {
            let inputs = case.generate_inputs();
            let mut operands = inputs.upload(stream, [Placement::DENSE; 6])?;
            operands.run(&operands.select_plan(&Preference::default())?, true)?;
            Ok(compute_digest(&operands.d.download(stream)?))
        })
    });
}

/// It has zero, subnormal, huge and non-finite rows, and an f32 result, whose rounding hides nothing.
fn build_case([m, n, k]: [usize; 3], input: ElementType, segment: usize) -> Case {
    let descriptor = GemmDescriptor::new(m, n, k, input).with_math(MathMode::FixedPoint).with_segment(segment);
    Case { distribution: Distribution::Special, ..Case::new(descriptor.with_output(ElementType::F32)) }
}

/// Makes it a batch or groups, with every operand of the epilogue.
fn extend_case(case: Case, batch: usize, ragged: Option<Ragged>) -> Case {
    let descriptor = case.descriptor.with_bias(case.descriptor.input).with_activation(Activation::Silu);
    let descriptor = ragged.map_or(descriptor.with_batch(batch), |ragged| descriptor.with_groups(batch, ragged));
    Case { descriptor, alpha: 0.3, beta: -0.7, c: Addend::InPlace, keeps_pre_activation: true, ..case }
}

/// A `max_workspace` of 0 stands for the minimum that the planner accepts.
fn check_inputs(stream: &Stream, inputs: &Inputs, placement: Placement, preference: Preference) -> Result<()> {
    let mut operands = inputs.upload(stream, [placement; 6])?;
    let expected = inputs.compute_expected(Generation::Hopper)?;
    // On sm_90, only the portable kernels are sure to take the combine kernel.
    let has_two_families = stream.device().info().sm90_kernels && preference.kernel.is_none();
    for family in [None].into_iter().chain(has_two_families.then_some(Some(Family::Portable))) {
        let mut preference = Preference { family, ..preference };
        if preference.max_workspace == 0 {
            let message = operands.select_plan(&preference).err().context("a plan took no workspace")?.to_string();
            preference.max_workspace = message.rsplit(' ').nth(1).context("the error names no size")?.parse()?;
        }
        let plan = operands.select_plan(&preference)?;
        ensure!(plan.workspace_size() <= preference.max_workspace, "{} bytes of workspace", plan.workspace_size());
        operands.run_and_verify(&plan, true, &expected)?;
    }
    Ok(())
}

fn check_every_kernel(stream: &Stream, input: ElementType) -> Result<()> {
    let int8 = GemmDescriptor::new(1, 1, 1, ElementType::S8);
    for kernel in Kernel::all().filter(|kernel| kernel.serves(stream.device().info(), &int8)) {
        // With few SMs, each block takes several tiles.
        let preference = Preference { kernel: Some(kernel), max_sms: Some(4), ..Preference::default() };
        for ragged in GROUPINGS.into_iter().filter(|&ragged| kernel.is_ragged() == (ragged == Some(Ragged::M))) {
            for order in ORDERS {
                let mut case = extend_case(build_case([109, 141, 600], input, 256), 2, ragged);
                case.descriptor.d_order = order;
                check_inputs(stream, &case.generate_inputs(), Placement::ALIGNED, preference)?;
            }
        }
    }
    Ok(())
}

/// On four SMs of sm_90, the planner takes the kernel with an accumulator for each diagonal at this size.
fn check_large_tiles(stream: &Stream, input: ElementType) -> Result<()> {
    for (d_order, slices_weights, broadcasts_a) in [(ORDERS[0], false, true), (ORDERS[1], true, false)] {
        let mut case = Case { slices_weights, ..extend_case(build_case([370, 363, 1100], input, 512), 2, None) };
        (case.descriptor.d_order, case.broadcasts[0]) = (d_order, broadcasts_a);
        let (inputs, preference) = (case.generate_inputs(), Preference { max_sms: Some(4), ..Preference::default() });
        let (expected, mut operands) =
            (inputs.compute_expected(Generation::Hopper)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
        let kernel = operands.select_plan(&preference)?.sku().schedule.map(|schedule| schedule.kernel);
        let candidates =
            tuning::candidates(stream.device().info(), &case.descriptor, &Preference { kernel, ..preference })?;
        ensure!(!candidates.is_empty(), "{kernel:?} has no schedule");
        for schedule in candidates.iter().map(|candidate| Some(candidate.schedule())) {
            operands.run_and_verify(&operands.select_plan(&Preference { schedule, ..preference })?, true, &expected)?;
        }
    }
    Ok(())
}

/// The extents of K give each row from 1 to 256 threads, and from one step to several.
fn check_orders(stream: &Stream, input: ElementType) -> Result<()> {
    for (index, k) in [1, 16, 33, 100, 512, 1001, 4104, 9000].into_iter().enumerate() {
        for (placement, offset) in [(Placement::ALIGNED, 0), (Placement::MISALIGNED, 3), (Placement::ODD_STRIDE, 5)] {
            let mut case = build_case([19, 42, k], input, GemmDescriptor::DEFAULT_SEGMENT);
            let [a, b, d] = [0, 1, 2].map(|bit| ORDERS[(index + offset) >> bit & 1]);
            case.descriptor = case.descriptor.with_orders(a, b, d);
            let preference = Preference { max_sms: (offset > 0).then_some(2), ..Preference::default() };
            check_inputs(stream, &case.generate_inputs(), placement, preference)?;
        }
    }
    Ok(())
}

/// Every digit is near −128, so that the i32 sums are at their largest.
fn check_longest_segment(stream: &Stream, input: ElementType) -> Result<()> {
    let (k, value) = (32_768 + 5, if input == ElementType::F32 { -0x7E_8080 } else { -0x7E80 });
    let (rows, cols) = (65, if input == ElementType::F32 { 110 } else { 5 });
    let generate = |rows| HostMatrix::from_fn(input, rows, k, |_, _| value.into());
    let inputs = Inputs {
        a: generate(rows)?,
        weights: generate(cols)?,
        ..build_case([rows, cols, k], input, 32_768).generate_inputs()
    };
    // With one SM, sm_90 takes the fused kernels.
    [None, Some(1)].into_iter().try_for_each(|max_sms| {
        check_inputs(stream, &inputs, Placement::ALIGNED, Preference { max_sms, ..Preference::default() })
    })
}

fn check_small_workspaces(stream: &Stream, input: ElementType) -> Result<()> {
    for (ragged, batch) in [(None, 1), (None, 3), (None, 7), (Some(Ragged::M), 4), (Some(Ragged::K), 9)] {
        for (max_workspace, order) in
            [(usize::MAX, ORDERS[1]), (900_000, ORDERS[0]), (120_000, ORDERS[1]), (0, ORDERS[0])]
        {
            let mut case = extend_case(build_case([70, 75, 700], input, 128), batch, ragged);
            (case.descriptor.d_order, case.broadcasts[1]) = (order, batch == 7);
            let preference = Preference { max_workspace, ..Preference::default() };
            check_inputs(stream, &case.generate_inputs(), Placement::ALIGNED, preference)?;
        }
    }
    Ok(())
}

/// On one SM, the planner computes only f32's diagonals at this size.
fn check_diagonals(stream: &Stream) -> Result<()> {
    for (ragged, order) in GROUPINGS.into_iter().flat_map(|ragged| ORDERS.map(|order| (ragged, order))) {
        let m = if ragged == Some(Ragged::M) { 270 } else { 131 };
        let mut case = extend_case(build_case([m, 133, 520], ElementType::F32, 256), 2, ragged);
        case.slices_weights = order == Order::ColMajor && ragged != Some(Ragged::K);
        case.descriptor = case.descriptor.with_orders(order, order, order);
        check_inputs(
            stream,
            &case.generate_inputs(),
            Placement::ALIGNED,
            Preference { max_sms: Some(1), ..Preference::default() },
        )?;
    }
    Ok(())
}

fn check_partials(stream: &Stream, input: ElementType) -> Result<()> {
    for (batch, max_workspace, d_order) in
        [(1, usize::MAX, ORDERS[0]), (2, 70_000, ORDERS[1]), (5, usize::MAX, ORDERS[1])]
    {
        let mut case = extend_case(build_case([37, 50, 400], input, 128), batch, None);
        case.descriptor.d_order = d_order;
        let inputs = case.generate_inputs();
        let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
        let plan = operands.select_plan(&Preference { max_workspace, ..Preference::default() })?;
        operands.reset_for_plan(&plan)?;
        let layout = Layout::row_major(4 * 37, 50).with_batch(batch);
        let mut partials = GuardedMatrix::poisoned(stream, ElementType::F32, layout, Placement::ODD_STRIDE)?;
        let ([a, b], output, workspace) = operands.get_arguments();
        plan.run_partials(stream, a, b, partials.view_mut(), Some(workspace.workspace()))?;
        plan.fold(stream, partials.view(), output)?;
        operands.verify(&inputs.compute_expected(Generation::Hopper)?)?;

        let mut expected = Vec::new();
        for index in 0..batch {
            let (a, weights) = (inputs.a.matrix(index)?, inputs.weights.matrix(index)?);
            let single = case.descriptor.with_batch(1);
            expected
                .extend(reference::compute_partials(Generation::Hopper, &single, &a, &weights.transposed())?.bytes());
        }
        partials.verify(stream, &HostMatrix::from_bytes(expected, ElementType::F32, layout)?)?;
    }
    Ok(())
}

fn check_sliced_weights(stream: &Stream, input: ElementType) -> Result<()> {
    for (ragged, batch, max_workspace) in
        [(None, 1, usize::MAX), (None, 2, 0), (None, 5, usize::MAX), (Some(Ragged::M), 3, 0)]
    {
        let case = Case { slices_weights: true, ..extend_case(build_case([40, 75, 420], input, 128), batch, ragged) };
        check_inputs(
            stream,
            &case.generate_inputs(),
            Placement::ALIGNED,
            Preference { max_workspace, ..Preference::default() },
        )?;
    }

    // dX sums over the outputs, so it takes the slices of the weights' transpose.
    let mut case = build_case([9, 50, 300], input, 256);
    case.descriptor.b_order = Order::RowMajor;
    let inputs = case.generate_inputs();
    let (expected, mut operands) =
        (inputs.compute_expected(Generation::Hopper)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
    let sliced = SlicedWeights::slice(stream, operands.b.view().transposed(), 256)?;
    let linear = Linear::new(WeightLayout::OutIn).with_math(MathMode::FixedPoint).with_segment(256);
    linear.backward_dx(stream, operands.a.view(), sliced.transposed(), operands.d.view_mut())?;
    operands.verify(&expected)?;

    operands.poison_outputs()?;
    let (matrix, mut call) = (gemm_bi_harness::c::transposed(operands.b.to_c(stream)?), operands.to_c()?);
    let (mut layer, mut bytes, raw_stream) = (gemm_bi_linear::default(), 0, stream.as_raw().cast());
    // SAFETY: the structs are live, and the buffers wait for this stream before they are freed.
    unsafe {
        check_status(gemm_bi_sliced_weights_query(&matrix, 256, &mut call.b_sliced, &mut bytes))?;
        let mut memory = DeviceBuffer::<u8>::zeros(stream, bytes)?;
        (call.b, call.b_sliced.data) = (Default::default(), memory.mut_ptr_on(stream)?.cast());
        check_status(gemm_bi_slice_weights(stream.device().ordinal(), &matrix, &call.b_sliced, raw_stream))?;
        check_status(gemm_bi_linear_init(&mut layer, size_of_val(&layer), stream.device().ordinal()))?;
        (layer.math, layer.segment) = (GEMM_BI_MATH_FIXED_POINT, 256);
        check_status(gemm_bi_forward(&layer, &call, raw_stream))?;
    }
    operands.verify(&expected)
}

/// The graph must take its scales and its groups from the data at the time of each replay.
fn check_graph_replay(stream: &Stream, input: ElementType) -> Result<()> {
    for ragged in GROUPINGS {
        let case = extend_case(build_case([30, 20, 300], input, 128), 3, ragged);
        let captured = case.generate_inputs();
        let new = Case { seed: 7, ..case }.generate_inputs();
        let replayed = Inputs { a: new.a, offsets: new.offsets, ..captured.clone() };
        let mut operands = captured.upload(stream, [Placement::ALIGNED; 6])?;
        let plan = GemmPlan::select(stream.device().info(), &case.descriptor, &Preference::default())?;
        operands.reset_for_plan(&plan)?;
        let mut graph = Graph::capture(stream.device(), |capture| operands.enqueue(capture, &plan, true))?;
        operands.a.set_matrix(stream, &replayed.a)?;
        for (buffer, offsets) in operands.offsets.iter_mut().zip(&replayed.offsets) {
            buffer.write(stream, 0, offsets)?;
        }
        graph.launch(stream)?;
        operands.verify(&replayed.compute_expected(Generation::Hopper)?)?;
    }
    Ok(())
}
