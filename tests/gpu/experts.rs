//! Grouped GEMMs, whose group offsets are in device memory.

use anyhow::{Context, Result, ensure};
use gemm_bi::reference::{self, HostMatrix};
use gemm_bi::{
    Activation, DeviceBuffer, ElementType, GemmDescriptor, GemmList, Graph, Layout, Linear, ListedGemm, Order, Output,
    Preference, Ragged, Stream, WeightLayout,
};
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::{MODES, kernels};

use crate::{Suite, check_case, check_every_schedule, list_families};

const BF16: ElementType = ElementType::Bf16;
/// Groups of 162, 0, 2577, 446, 0 and 83 tokens.
const OFFSETS: [i32; 6] = [162, 162, 2739, 3185, 3185, 3268];
const TOKENS: usize = 3268;

pub(crate) fn add_tests(suite: &mut Suite) {
    for (input, math) in MODES {
        let descriptor = GemmDescriptor::new(TOKENS, 136, 200, input).with_math(math);
        suite.add(format!("experts::each_pass_equals_the_ungrouped_one::{input}_{math}"), move |stream| {
            check_passes(stream, descriptor)
        });
    }
    suite.add("experts::a_row_is_the_same_through_every_call", check_every_call);
    suite.add("experts::invalid_offsets", check_invalid_offsets);
    suite.add("experts::ungrouped_rows_can_be_zeroed", check_ungrouped_rows);
    suite.add("experts::an_empty_groups_dw_is_beta_c", check_empty_dw);
    suite.add("experts::runs_of_empty_groups_on_every_kernel", check_empty_runs);
    suite.add("experts::empty_shapes_and_zero_alpha", check_empty_shapes);
    suite.add("experts::thousands_of_groups", check_many_groups);
    suite.add("experts::a_graph_reads_offsets_after_the_dependency_wait", check_delayed_offsets);
}

fn build_forward_descriptor(group_count: usize, tokens: usize) -> GemmDescriptor {
    GemmDescriptor::new(tokens, 136, 200, BF16).with_groups(group_count, Ragged::M).with_bias(BF16)
}

fn build_dw_descriptor(group_count: usize, tokens: usize) -> GemmDescriptor {
    let descriptor = GemmDescriptor::new(136, 72, tokens, BF16).with_groups(group_count, Ragged::K).with_segment(256);
    descriptor.with_orders(Order::ColMajor, Order::RowMajor, Order::RowMajor).with_output(ElementType::F32)
}

/// Empty groups issue no MMA, so ping-pong consumers pass the order barrier back and forth with nothing in between.
fn check_empty_runs(stream: &Stream) -> Result<()> {
    const GROUP_COUNT: usize = 600;
    let offsets = Vec::from_iter((0..GROUP_COUNT as i32).map(|group| group / 97 * 50));
    let inputs = Inputs {
        offsets: Some(offsets),
        ..Case::new(build_dw_descriptor(GROUP_COUNT, 300).with_shape(8, 8, 300)).generate_inputs()
    };
    check_every_schedule(stream, &inputs, Preference { max_sms: Some(2), ..Preference::default() })
}

fn check_ungrouped_rows(stream: &Stream) -> Result<()> {
    let many_offsets = Vec::from_iter((0..70).map(|group| if group == 40 { 33 } else { group % 9 }));
    let cases: [(&[i32], usize); 6] =
        [(&[], 0), (&[-3], 0), (&[5, 99], 50), (&[49, 7], 49), (&[0, 21], 21), (&many_offsets, 33)];
    for (ends, first) in cases {
        let offsets = DeviceBuffer::from_slice(stream, ends)?;
        for (cols, offset) in [(1, 0), (3, 1), (8, 5), (40_001, 3)] {
            let mut memory = DeviceBuffer::from_slice(stream, &vec![0xA5u8; offset + 50 * cols + 64])?;
            let d = memory.view_mut(offset, Layout::row_major(50, cols))?;
            gemm_bi::zero_ungrouped_rows(stream, offsets.matrix(1, ends.len())?, d)?;
            let zeroed = offset + first * cols..offset + 50 * cols;
            let is_correct = |(index, &byte)| byte == if zeroed.contains(&index) { 0 } else { 0xA5 };
            ensure!(
                memory.to_vec(stream)?.iter().enumerate().all(is_correct),
                "{cols} columns, with the ends {ends:?}"
            );
        }
    }
    let (offsets, mut memory) = (DeviceBuffer::<i32>::zeros(stream, 1)?, DeviceBuffer::from_slice(stream, &[1u8; 64])?);
    for layout in [Layout::row_major(4, 4).with_leading(5), Layout::row_major(4, 4).transposed()] {
        ensure!(gemm_bi::zero_ungrouped_rows(stream, offsets.matrix(1, 1)?, memory.view_mut(0, layout)?).is_err());
    }
    ensure!(memory.to_vec(stream)? == [1; 64]);
    Ok(())
}

/// Checks `inputs` on each kernel family.
fn check_families(stream: &Stream, inputs: &Inputs, placement: Placement) -> Result<()> {
    for (descriptor, preference) in list_families(stream, inputs.case.descriptor) {
        let inputs = Inputs { case: Case { descriptor, ..inputs.case }, ..inputs.clone() };
        let (expected, mut operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, [placement; 6])?);
        let plan = operands.select_plan(&preference)?;
        operands.run_and_verify(&plan, true, &expected).with_context(|| format!("offsets {:?}", inputs.offsets))?;
    }
    Ok(())
}

/// Runs each pass through `Linear`. Expert 3's tokens are all NaN, which must not propagate to adjacent groups.
fn check_passes(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let GemmDescriptor { n, k, input, math, .. } = descriptor;
    let (experts, accumulator) = (OFFSETS.len(), input.accumulator());
    let upload_tokens = |width, seed| {
        let values = data::generate_matrix(Distribution::Normal, input, TOKENS, width, seed);
        let value = |row, col| if (2739..3185).contains(&row) { f64::NAN } else { values.get(row, col).unwrap() };
        GuardedMatrix::new(
            stream,
            &HostMatrix::from_fn(input, TOKENS, width, value)?,
            Order::RowMajor,
            Placement::ALIGNED,
        )
    };
    let (x, dy, offsets) = (upload_tokens(k, 1)?, upload_tokens(n, 2)?, DeviceBuffer::from_slice(stream, &OFFSETS)?);
    let generated = Case::new(descriptor.with_bias(input).with_groups(experts, Ragged::M)).generate_inputs();
    let bias = GuardedMatrix::new(
        stream,
        &generated.bias_column.as_ref().unwrap().transposed(),
        Order::RowMajor,
        Placement::ALIGNED,
    )?;

    for (layout, weights) in
        [(WeightLayout::OutIn, generated.weights.clone()), (WeightLayout::InOut, generated.weights.transposed())]
    {
        let linear = Linear::new(layout).with_math(math).with_activation(Activation::Silu).with_token_segment(1024);
        let (w, shape) = (GuardedMatrix::new(stream, &weights, Order::RowMajor, Placement::ALIGNED)?, weights.layout());
        let allocate_outputs = || {
            let stacked = |rows, cols| (accumulator, Layout::row_major(rows, cols).with_batch(experts));
            [
                (input, Layout::row_major(TOKENS, n)),
                (input, Layout::row_major(TOKENS, k)),
                stacked(shape.rows, shape.cols),
                stacked(1, n),
            ]
            .map(|(element, layout)| GuardedMatrix::poisoned(stream, element, layout, Placement::ALIGNED).unwrap())
        };
        let (mut grouped, mut ungrouped) = (allocate_outputs(), allocate_outputs());
        let [y, dx, dw, db] = grouped.each_mut().map(|guarded| Output::new(guarded.view_mut()).offsets(offsets.row()));
        linear.forward(stream, x.view(), w.view(), y.bias(bias.view()))?;
        linear.backward_dx(stream, dy.view(), w.view(), dx)?;
        linear.backward_dw(stream, dy.view(), x.view(), dw)?;
        linear.backward_bias(stream, dy.view(), db)?;

        for (expert, rows) in reference::groups(&OFFSETS, TOKENS).enumerate() {
            let ([y, dx, dw, db], expert_range) =
                (ungrouped.each_mut().map(GuardedMatrix::view_mut), expert..expert + 1);
            let (x, dy, w) =
                (x.view().rows(rows.clone())?, dy.view().rows(rows.clone())?, w.view().matrices(expert_range.clone())?);
            linear.forward(
                stream,
                x,
                w,
                Output::new(y.rows(rows.clone())?).bias(bias.view().matrices(expert_range.clone())?),
            )?;
            linear.backward_dx(stream, dy, w, dx.rows(rows)?)?;
            linear.backward_dw(stream, dy, x, dw.matrices(expert_range.clone())?)?;
            linear.backward_bias(stream, dy, db.matrices(expert_range)?)?;
        }
        for (name, (grouped, ungrouped)) in ["Y", "dX", "dW", "db"].into_iter().zip(grouped.iter().zip(&ungrouped)) {
            let expected = ungrouped.download(stream)?;
            ensure!(expected.get(0, 0).is_some_and(f64::is_finite));
            grouped.verify(stream, &expected).with_context(|| format!("{name} with {layout:?}"))?;
        }
    }
    Ok(())
}

/// Every group and every matrix of the batch has the same weights, so each call must give the plain result.
fn check_every_call(stream: &Stream) -> Result<()> {
    let (tokens, n, k) = (1536, 392, 1024);
    for (descriptor, preference) in
        list_families(stream, GemmDescriptor::new(tokens, n, k, BF16).with_output(ElementType::F32))
    {
        let inputs = Case { distribution: Distribution::Special, ..Case::new(descriptor) }.generate_inputs();
        let (expected, mut operands) =
            (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::DENSE; 6])?);
        let linear = Linear::new(WeightLayout::OutIn).with_math(descriptor.math).with_preference(preference);
        for group_count in [1, 2, 12, 96, 1536] {
            let stacked = |width| Layout::row_major(tokens / group_count, width).with_batch(group_count);
            operands.poison_outputs()?;
            let (x, w) = (operands.a.buffer.view_as(BF16, 0, stacked(k))?, operands.b.view().transposed());
            linear.forward(stream, x, w, operands.d.buffer.view_as_mut(ElementType::F32, 0, stacked(n))?)?;
            operands.verify(&expected).with_context(|| format!("a batch of {group_count} under {preference:?}"))?;

            let ends = data::generate_routed_offsets(group_count, tokens, 0.5, 1);
            let offsets = DeviceBuffer::from_slice(stream, &ends)?;
            operands.poison_outputs()?;
            let output = Output::new(operands.d.view_mut()).offsets(offsets.row());
            linear.forward(stream, operands.a.view(), operands.b.view().transposed(), output)?;
            operands.verify(&expected).with_context(|| format!("{group_count} groups under {preference:?}"))?;

            operands.poison_outputs()?;
            let (mut rest, mut gemms) = (operands.d.view_mut(), Vec::new());
            for rows in reference::groups(&ends, tokens) {
                let (group_descriptor, d);
                (group_descriptor, (d, rest)) =
                    (descriptor.with_shape(rows.len(), n, k), rest.split_at_row(rows.len())?);
                gemms.push(ListedGemm::new(&group_descriptor, operands.a.view().rows(rows)?, operands.b.view(), d)?);
            }
            GemmList::prepare(stream, gemms, &preference)?.run(stream)?;
            operands.verify(&expected).with_context(|| format!("a list of {group_count} under {preference:?}"))?;
        }
    }
    Ok(())
}

fn check_invalid_offsets(stream: &Stream) -> Result<()> {
    for offsets in [[400, 100, 50, 600], [-5, i32::MIN, 30, -1], [100, 701, i32::MAX, 650], [i32::MAX; 4], [0; 4]] {
        for (descriptor, placement) in [build_forward_descriptor(4, 700), build_dw_descriptor(4, 700)]
            .into_iter()
            .flat_map(|descriptor| [Placement::DENSE, Placement::ALIGNED].map(|placement| (descriptor, placement)))
        {
            check_families(
                stream,
                &Inputs { offsets: Some(offsets.into()), ..Case::new(descriptor).generate_inputs() },
                placement,
            )?;
        }
    }
    Ok(())
}

/// This holds even where a GEMM of zeros would differ: with an infinite alpha, and in the sign of a zero.
fn check_empty_dw(stream: &Stream) -> Result<()> {
    let descriptor = build_dw_descriptor(OFFSETS.len(), TOKENS).with_bias(ElementType::F32);
    for (alpha, c) in [(1.0, Addend::Absent), (1.0, Addend::InPlace), (f64::INFINITY, Addend::InPlace)] {
        let mut inputs = Case { alpha, beta: 1.0, c, distribution: Distribution::Special, ..Case::new(descriptor) }
            .generate_inputs();
        inputs.offsets = Some(OFFSETS.into());
        inputs.bias_column = Some(HostMatrix::from_fn(ElementType::F32, descriptor.n, 1, |_, _| -0.0)?);
        check_families(stream, &inputs, Placement::ALIGNED)?;
    }
    Ok(())
}

fn check_empty_shapes(stream: &Stream) -> Result<()> {
    let shapes = [
        build_forward_descriptor(3, 0),
        build_forward_descriptor(0, 50),
        build_forward_descriptor(3, 50).with_shape(50, 136, 0),
        build_dw_descriptor(3, 0),
        build_dw_descriptor(0, 50),
    ];
    for (descriptor, alpha) in shapes
        .map(|shape| (shape, 1.0))
        .into_iter()
        .chain([(build_forward_descriptor(3, 50), 0.0), (build_dw_descriptor(3, 50), 0.0)])
    {
        let case =
            Case { alpha, beta: 2.0, c: Addend::InPlace, distribution: Distribution::Special, ..Case::new(descriptor) };
        check_case(stream, case, Placement::DENSE)?;
        check_families(stream, &case.generate_inputs(), Placement::ALIGNED)?;
    }
    Ok(())
}

fn check_many_groups(stream: &Stream) -> Result<()> {
    for descriptor in [
        build_forward_descriptor(5000, 900).with_shape(900, 24, 64),
        build_dw_descriptor(3000, 5000).with_shape(8, 24, 5000),
    ] {
        check_families(stream, &Case::new(descriptor).generate_inputs(), Placement::ALIGNED)?;
    }
    Ok(())
}

/// The previous kernel calls `launch_dependents` before it writes the offsets.
fn check_delayed_offsets(stream: &Stream) -> Result<()> {
    for (descriptor, preference) in [build_forward_descriptor(9, 1000), build_dw_descriptor(9, 1000)]
        .into_iter()
        .flat_map(|descriptor| list_families(stream, descriptor))
    {
        let inputs = Case::new(descriptor).generate_inputs();
        let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
        let plan = operands.select_plan(&Preference { max_workspace: 0, ..preference })?;
        let [mut routed, mut offsets] = [(); 2].map(|()| DeviceBuffer::<u8>::zeros(stream, 9 * 4).unwrap());
        let mut graph = Graph::capture(stream.device(), |stream| {
            kernels::launch_delayed_copy(stream, &mut offsets, &routed, 50)?;
            let mut output = Output::new(operands.d.view_mut()).offsets(offsets.view_as(
                ElementType::I32,
                0,
                Layout::row_major(1, 9),
            )?);
            if let Some(bias) = &operands.bias {
                output = output.bias(bias.view());
            }
            anyhow::Ok(plan.run(stream, operands.a.view(), operands.b.view(), output, None)?)
        })?;
        for seed in 0..4 {
            let ends = data::generate_uneven_offsets(9, 1000, seed);
            routed.write(stream, 0, bytemuck::cast_slice(&ends))?;
            operands.poison_outputs()?;
            graph.launch(stream)?;
            operands.verify(&Inputs { offsets: Some(ends), ..inputs.clone() }.compute_expected_on(stream)?)?;
        }
    }
    Ok(())
}
