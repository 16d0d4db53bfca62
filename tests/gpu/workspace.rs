//! Bounded workspace: split-K in rounds, GEMMs in slices, and the scratch pool.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{
    Activation, Device, DeviceBuffer, ElementType, Family, GemmDescriptor, GemmPlan, Input, Layout, Linear, MathMode,
    Order, Output, Preference, Ragged, Segments, Semiring, Stream, WeightLayout, bf16,
};
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::sweep::list_schedules;
use gemm_bi_harness::{MODES, kernels, list_all_modes};

use crate::{Suite, check_case, list_descriptors_per_mainloop};

const SEGMENT: usize = 128;

pub(crate) fn add_tests(suite: &mut Suite) {
    let has_segments = |math: MathMode| {
        !matches!(math, MathMode::Exact | MathMode::Xor | MathMode::FixedPoint)
            && math.semiring().is_none_or(|semiring| semiring == Semiring::PlusMax)
    };
    for (input, math) in list_all_modes().into_iter().filter(|&(_, math)| has_segments(math)) {
        let descriptor = GemmDescriptor::new(70, 88, 9 * SEGMENT - 40, input).with_math(math).with_segment(SEGMENT);
        suite.add(format!("workspace::rounds::{input}_{math}"), move |stream| check_plain_rounds(stream, descriptor));
    }
    for (input, math) in MODES {
        let descriptor = GemmDescriptor::new(40, 72, 60 * SEGMENT + 9, input).with_math(math).with_segment(SEGMENT);
        suite.add(format!("workspace::grouped_rounds::{input}_{math}"), move |stream| {
            check_grouped_rounds(stream, descriptor)
        });
    }
    suite.add("workspace::a_negative_zero_survives_the_rounds", check_negative_zero);
    suite.add("workspace::dw_past_the_limit_equals_one_block_per_tile", check_long_dw);
    suite.add("workspace::slices_have_the_same_bits", check_slices);
    suite.add("workspace::slices_take_pieces_and_write_partials", check_sliced_partials);
    suite.add("workspace::thin_operands_run_in_slices", |stream| {
        check_case(stream, Case::new(GemmDescriptor::new(20_000_000, 1, 1, ElementType::Bool)), Placement::DENSE)?;
        check_case(
            stream,
            Case::new(GemmDescriptor::new(3, 3, 1, ElementType::Bool).with_batch(3_000_000)),
            Placement::DENSE,
        )
    });
    suite.add("workspace::the_pool_returns_its_peak", check_pool);
}

/// Runs split-K across blocks on each kernel: in one round, and with `removed_count` fewer matrices of workspace.
fn check_rounds(stream: &Stream, inputs: &Inputs, removed_count: usize) -> Result<()> {
    let (expected, mut operands) =
        (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
    let descriptor = inputs.case.descriptor;
    let removed_bytes = removed_count * descriptor.m * descriptor.n * descriptor.input.accumulator().size();
    let mut kernels = HashSet::new();
    for schedule in list_schedules(stream, &inputs.case, &Preference::default())? {
        if schedule.segments == Segments::AcrossBlocks
            && kernels.insert((schedule.kernel, schedule.swapped, schedule.cluster == [1, 1]))
        {
            let preference = Preference { schedule: Some(schedule), ..Preference::default() };
            let one_round = operands.select_plan(&preference)?;
            operands.run_and_verify(&one_round, true, &expected)?;
            let max_workspace = one_round.workspace_size() - removed_bytes;
            let plan = operands.select_plan(&Preference { max_workspace, ..preference })?;
            operands
                .run_and_verify(&plan, true, &expected)
                .with_context(|| format!("in rounds, offsets {:?}", inputs.offsets))?;
        }
    }
    ensure!(!kernels.is_empty(), "no kernel splits {descriptor:?}");
    Ok(())
}

fn build_case(descriptor: GemmDescriptor) -> Case {
    if descriptor.math.semiring().is_some() {
        return Case { c: Addend::InPlace, ..Case::with_all_operands(descriptor) };
    }
    Case {
        alpha: -0.3,
        beta: 1.7,
        c: Addend::InPlace,
        ..Case::with_all_operands(descriptor.with_activation(Activation::Gelu))
    }
}

fn check_plain_rounds(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    check_rounds(stream, &build_case(descriptor).generate_inputs(), 5)?;
    let batch = descriptor.with_batch(2).with_orders(Order::ColMajor, Order::RowMajor, Order::ColMajor);
    check_rounds(stream, &Case { distribution: Distribution::Special, ..Case::new(batch) }.generate_inputs(), 2 * 6)
}

fn check_grouped_rounds(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let token_count = descriptor.k as i32;
    let many_groups = data::generate_uneven_offsets(37, descriptor.k, 1);
    let invalid = [-5, 3000, 100, 3001, i32::MAX, 7];
    let all_offsets: [&[i32]; 5] =
        [&[162, 162, 2739, 3185, 3185, token_count], &[1024, 2048, 4096], &[0, 0], &invalid, &many_groups];
    for (index, offsets) in all_offsets.into_iter().enumerate() {
        let a_order = if index == 1 { Order::RowMajor } else { Order::ColMajor };
        let grouped =
            descriptor.with_groups(offsets.len(), Ragged::K).with_orders(a_order, Order::RowMajor, a_order.flipped());
        let case = Case { alpha: if index == 2 { 0.0 } else { -0.3 }, ..build_case(grouped) };
        // About seven segments remain in each round.
        check_rounds(stream, &Inputs { offsets: Some(offsets.into()), ..case.generate_inputs() }, 54 - offsets.len())?;
    }
    Ok(())
}

/// With a negative alpha, zero sums and a bias of −0, only an exact running accumulator keeps the sign of C.
fn check_negative_zero(stream: &Stream) -> Result<()> {
    let descriptor = GemmDescriptor::new(8, 8, 9 * SEGMENT, ElementType::F32).with_segment(SEGMENT);
    let case = Case { alpha: -1.0, ..Case::with_all_operands(descriptor) };
    let fill = |rows, cols, value| HostMatrix::from_fn(ElementType::F32, rows, cols, move |_, _| value);
    let inputs = Inputs {
        a: fill(8, descriptor.k, 0.0)?,
        c: Some(fill(8, 8, -0.0)?),
        bias_column: Some(fill(8, 1, -0.0)?),
        ..case.generate_inputs()
    };
    ensure!(inputs.compute_expected_on(stream)?.d.get(0, 0).is_some_and(f64::is_sign_negative));
    check_rounds(stream, &inputs, 5)
}

fn check_long_dw(stream: &Stream) -> Result<()> {
    let (width, token_count) = (256, 2_097_152 + 4096);
    let [dy, x] =
        [1, 2].map(|seed| kernels::generate_normal(stream, [ElementType::Bf16; 2], width * token_count, seed));
    let (dy, x, layout) = (dy?, x?, Layout::row_major(token_count, width));
    let (dy, x) = (dy.view_as(ElementType::Bf16, 0, layout)?, x.view_as(ElementType::Bf16, 0, layout)?);
    let offsets = DeviceBuffer::from_slice(stream, &[5000, 5000, 2_000_001, token_count as i32])?;
    for group_count in [1, 4] {
        let compute = |max_workspace| -> Result<Vec<u32>> {
            let mut dw = DeviceBuffer::from_slice(stream, &vec![u32::MAX; group_count * width * width])?;
            let output = Output::new(dw.view_as_mut(
                ElementType::F32,
                0,
                Layout::row_major(width, width).with_batch(group_count),
            )?);
            let output = if group_count > 1 { output.offsets(offsets.row()) } else { output };
            let linear =
                Linear::new(WeightLayout::OutIn).with_preference(Preference { max_workspace, ..Preference::default() });
            linear.backward_dw(stream, dy, x, output)?;
            Ok(dw.to_vec(stream)?)
        };
        ensure!(compute(usize::MAX)? == compute(0)?, "{group_count} groups");
    }
    Ok(())
}

/// A forced kernel that must pack its operands has only slicing to reduce its workspace.
fn check_slices(stream: &Stream) -> Result<()> {
    let mut sliced_count = 0;
    for descriptor in list_descriptors_per_mainloop(1000, 776, 136) {
        let col_major = descriptor.with_orders(Order::ColMajor, Order::RowMajor, Order::ColMajor);
        for descriptor in [descriptor, col_major, col_major.with_shape(24, 40, 136).with_batch(11)] {
            let inputs = Case {
                broadcasts: [false, descriptor.input.is_integer(), false, false],
                ..Case::with_all_operands(descriptor)
            }
            .generate_inputs();
            let (expected, mut operands) =
                (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ODD_STRIDE; 6])?);
            let kernel =
                list_schedules(stream, &inputs.case, &Preference::default())?.last().context("no kernel")?.kernel;
            let preference = Preference { kernel: Some(kernel), ..Preference::default() };
            let unsliced = operands.select_plan(&preference)?;
            let plan =
                operands.select_plan(&Preference { max_workspace: unsliced.workspace_size() * 2 / 5, ..preference })?;
            sliced_count += usize::from(plan.workspace_size() > 0);
            operands.run_and_verify(&plan, true, &expected)?;
        }
    }
    ensure!(sliced_count >= 20, "only {sliced_count} cases ran in slices");
    Ok(())
}

fn check_sliced_partials(stream: &Stream) -> Result<()> {
    let descriptor = GemmDescriptor::new(777, 515, 3 * SEGMENT - 1, ElementType::F32)
        .with_math(MathMode::Split)
        .with_segment(SEGMENT);
    for descriptor in [descriptor, descriptor.with_shape(20, 24, descriptor.k).with_batch(7)] {
        let inputs = Case::new(descriptor).generate_inputs();
        let (expected, mut operands) =
            (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::DENSE; 6])?);
        let layout = operands.b.view().layout().pieces();
        let mut pieces = DeviceBuffer::<bf16>::zeros(stream, layout.span().context("too large")?)?;
        gemm_bi::split(stream, operands.b.view(), pieces.view_mut(0, layout)?)?;
        let (a, b) = (operands.a.view(), operands.b.view().with_pieces(pieces.view(0, layout)?));
        // Half of A does not hold a repacked copy of it.
        let max_workspace = descriptor.batch * descriptor.m * descriptor.k * size_of::<f32>() / 2;
        let family = stream.device().info().sm90_kernels.then_some(Family::Hopper);
        let preference = Preference { family, max_workspace, ..Preference::default() };
        let plan = GemmPlan::select_for(stream.device().info(), &descriptor, &preference, Input::from(a), b)?;
        let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
        let partials_layout = Layout::row_major(3 * descriptor.m, descriptor.n).with_batch(descriptor.batch);
        let mut partials = GuardedMatrix::poisoned(stream, ElementType::F32, partials_layout, Placement::ODD_STRIDE)?;
        plan.run_partials(stream, a, b, partials.view_mut(), Some(workspace.workspace()))?;
        plan.fold(stream, partials.view(), operands.d.view_mut())?;
        operands.verify(&expected).with_context(|| plan.sku().to_string())?;
    }
    Ok(())
}

fn check_pool(stream: &Stream) -> Result<()> {
    // A separately opened `Device` has a separate pool.
    let stream = Stream::new(&Device::open(stream.device().ordinal() as usize)?)?;
    let (rows, length) = (128, 5_000_000);
    let (x, mut y) =
        (DeviceBuffer::<i8>::zeros(&stream, rows * length)?, DeviceBuffer::<i32>::zeros(&stream, length * 8)?);
    // An integer operand that is not contiguous along K must be transposed.
    let (a, b) = (x.matrix(rows, length)?.transposed(), x.matrix(8, rows)?);
    Linear::new(WeightLayout::OutIn).forward(&stream, a, b, y.matrix_mut(length, 8)?)?;
    let get_reserved_bytes = || stream.device().trim_scratch(usize::MAX);
    ensure!(get_reserved_bytes()? >= rows * length, "the call took less scratch than expected");
    stream.synchronize()?;
    ensure!(get_reserved_bytes()? <= Device::SCRATCH_RELEASE_THRESHOLD, "{} bytes stay", get_reserved_bytes()?);
    ensure!(stream.device().trim_scratch(0)? == 0);
    Ok(())
}
