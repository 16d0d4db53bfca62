//! `Linear`'s passes, segments across calls and shards, and the example.

#[path = "../../examples/mlp/model.rs"]
mod model;

use anyhow::{Context, Result, ensure};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{
    Activation, DeviceBuffer, ElementType, GemmDescriptor, GemmPlan, Layout, Linear, MathMode, Order, Output,
    Preference, Stream, WeightLayout,
};
use gemm_bi_harness::MODES;
use gemm_bi_harness::case::{Case, get_generation};
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};

use crate::Suite;

pub(crate) fn add_tests(suite: &mut Suite) {
    for (input, math) in MODES {
        suite.add(format!("training::passes::{input}_{math}"), move |stream| check_passes(stream, input, math));
        suite.add(format!("training::micro_batches::{input}_{math}"), move |stream| {
            check_micro_batches(stream, input, math)
        });
        suite.add(format!("training::shards::{input}_{math}"), move |stream| check_shards(stream, input, math));
        suite.add(format!("training::a_million_tokens::{input}_{math}"), move |stream| {
            check_million_tokens(stream, input, math)
        });
    }
    suite.add("training::the_mlp_learns_the_same_weights_from_a_graph", check_mlp);
}

fn upload_matrix(stream: &Stream, matrix: &HostMatrix<'_>) -> Result<GuardedMatrix> {
    GuardedMatrix::new(stream, matrix, Order::RowMajor, Placement::DENSE)
}

fn allocate_poisoned(stream: &Stream, element: ElementType, rows: usize, cols: usize) -> Result<GuardedMatrix> {
    GuardedMatrix::poisoned(stream, element, Layout::row_major(rows, cols), Placement::ALIGNED)
}

/// Computes `a·b` on the reference, in the accumulator's type.
fn compute_reference(
    stream: &Stream,
    math: MathMode,
    segment: usize,
    a: &HostMatrix<'_>,
    b: &HostMatrix<'_>,
) -> Result<HostMatrix<'static>> {
    let descriptor = GemmDescriptor::new(a.layout().rows, b.layout().cols, a.layout().cols, a.element());
    let descriptor = descriptor.with_math(math).with_segment(segment).with_output(a.element().accumulator());
    Ok(reference::gemm(get_generation(stream)?, &descriptor, a, b, &Epilogue::default())?)
}

fn check_passes(stream: &Stream, input: ElementType, math: MathMode) -> Result<()> {
    let (feature_segment, token_segment, accumulator) =
        (GemmDescriptor::DEFAULT_SEGMENT, Linear::DEFAULT_TOKEN_SEGMENT, input.accumulator());
    for (tokens, outputs, inputs) in [(5000, 136, 72), (4500, 257, 67), (1, 33, 64), (0, 8, 8)] {
        let generate = |rows, cols, seed| data::generate_matrix(Distribution::Normal, input, rows, cols, seed);
        let (x, w, dy) = (generate(tokens, inputs, 1), generate(outputs, inputs, 2), generate(tokens, outputs, 3));
        let (x_gpu, dy_gpu) = (upload_matrix(stream, &x)?, upload_matrix(stream, &dy)?);
        let dw = compute_reference(stream, math, token_segment, &dy.transposed(), &x)?;
        for (layout, stored, dw) in
            [(WeightLayout::OutIn, w.clone(), dw.clone()), (WeightLayout::InOut, w.transposed(), dw.transposed())]
        {
            let (linear, w_gpu) = (Linear::new(layout).with_math(math), upload_matrix(stream, &stored)?);
            let mut result = allocate_poisoned(stream, accumulator, tokens, outputs)?;
            linear.forward(stream, x_gpu.view(), w_gpu.view(), result.view_mut())?;
            result
                .verify(stream, &compute_reference(stream, math, feature_segment, &x, &w.transposed())?)
                .context("forward")?;

            let mut result = allocate_poisoned(stream, accumulator, tokens, inputs)?;
            linear.backward_dx(stream, dy_gpu.view(), w_gpu.view(), result.view_mut())?;
            result.verify(stream, &compute_reference(stream, math, feature_segment, &dy, &w)?).context("dX")?;

            let mut result = allocate_poisoned(stream, accumulator, stored.layout().rows, stored.layout().cols)?;
            linear.backward_dw(stream, dy_gpu.view(), x_gpu.view(), result.view_mut())?;
            result.verify(stream, &dw).context("dW")?;

            let (mut result, ones) = (
                allocate_poisoned(stream, accumulator, 1, outputs)?,
                HostMatrix::from_fn(input, tokens, 1, |_, _| 1.0)?,
            );
            linear.backward_bias(stream, dy_gpu.view(), result.view_mut())?;
            result
                .verify(stream, &compute_reference(stream, math, token_segment, &dy.transposed(), &ones)?.transposed())
                .context("the bias gradient")?;
        }
    }
    Ok(())
}

fn check_micro_batches(stream: &Stream, input: ElementType, math: MathMode) -> Result<()> {
    let (outputs, inputs, accumulator) = (384, 520, input.accumulator());
    let (x, dy) = (
        data::generate_matrix(Distribution::Normal, input, 16_384, inputs, 1),
        data::generate_matrix(Distribution::Normal, input, 16_384, outputs, 2),
    );
    let expected = compute_reference(stream, math, Linear::DEFAULT_TOKEN_SEGMENT, &dy.transposed(), &x)?;
    let (x, dy, linear) =
        (upload_matrix(stream, &x)?, upload_matrix(stream, &dy)?, Linear::new(WeightLayout::OutIn).with_math(math));
    let mut bias_gradients = Vec::new();
    for batch in [16_384, 4096] {
        let (mut dw, mut db) = (
            allocate_poisoned(stream, accumulator, outputs, inputs)?,
            allocate_poisoned(stream, accumulator, 1, outputs)?,
        );
        for first in (0..16_384).step_by(batch) {
            let (dy, beta) = (dy.view().rows(first..first + batch)?, f64::from(first > 0));
            linear.backward_dw(
                stream,
                dy,
                x.view().rows(first..first + batch)?,
                Output::new(dw.view_mut()).accumulate(beta),
            )?;
            linear.backward_bias(stream, dy, Output::new(db.view_mut()).accumulate(beta))?;
        }
        dw.verify(stream, &expected).with_context(|| format!("batches of {batch}"))?;
        bias_gradients.push(db.download(stream)?);
    }
    ensure!(
        bias_gradients[0].bytes() == bias_gradients[1].bytes(),
        "the bias gradient depends on the micro-batch size"
    );
    Ok(())
}

fn check_shards(stream: &Stream, input: ElementType, math: MathMode) -> Result<()> {
    let (info, preference, segment) = (stream.device().info(), Preference::default(), 512);
    for (m, n, k, d_order) in
        [(1, 264, 4096, Order::RowMajor), (70, 131, 3999, Order::ColMajor), (300, 520, 4096, Order::RowMajor)]
    {
        let descriptor = GemmDescriptor::new(m, n, k, input).with_math(math).with_segment(segment).with_bias(input);
        let descriptor =
            descriptor.with_activation(Activation::Gelu).with_orders(Order::RowMajor, Order::ColMajor, d_order);
        let inputs = Case { alpha: 0.1, ..Case::new(descriptor) }.generate_inputs();
        let (expected, mut operands) =
            (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::DENSE; 6])?);
        let full_plan = operands.select_plan(&preference)?;
        operands.run_and_verify(&full_plan, true, &expected)?;
        for shard_count in [1, 2, 4, 8] {
            let (mut partials, segments_per_shard) =
                (allocate_poisoned(stream, input.accumulator(), 8 * m, n)?, 8 / shard_count);
            for first in (0..8).step_by(segments_per_shard) {
                let k_range = first * segment..k.min((first + segments_per_shard) * segment);
                let (a, b) = (operands.a.view().cols(k_range.clone())?, operands.b.view().rows(k_range.clone())?);
                let shard = GemmPlan::select_for(info, &descriptor.with_shape(m, n, k_range.len()), &preference, a, b)?;
                let mut workspace = DeviceBuffer::<u8>::zeros(stream, shard.workspace_size())?;
                let local_partials = partials.view_mut().rows(first * m..(first + segments_per_shard) * m)?;
                shard.run_partials(stream, a, b, local_partials, (shard_count != 2).then(|| workspace.workspace()))?;
            }
            operands.reset_for_plan(&full_plan)?;
            let output = Output::new(operands.d.view_mut()).alpha(0.1).bias(operands.bias.as_ref().unwrap().view());
            full_plan.fold(stream, partials.view(), output)?;
            operands.verify(&expected).with_context(|| format!("{shard_count} shards of {descriptor:?}"))?;
        }
    }
    Ok(())
}

fn check_million_tokens(stream: &Stream, input: ElementType, math: MathMode) -> Result<()> {
    let (tokens, width, segment) = (1 << 20, 16, Linear::DEFAULT_TOKEN_SEGMENT);
    let [x, dy] = [1, 2].map(|seed| data::generate_matrix(Distribution::Positive, input, width, tokens, seed));
    let (x_gpu, dy_gpu) = (upload_matrix(stream, &x.transposed())?, upload_matrix(stream, &dy.transposed())?);
    let mut dw = allocate_poisoned(stream, input.accumulator(), width, width)?;
    Linear::new(WeightLayout::OutIn).with_math(math).backward_dw(stream, dy_gpu.view(), x_gpu.view(), dw.view_mut())?;
    dw.verify(stream, &compute_reference(stream, math, segment, &dy, &x.transposed())?)?;

    let descriptor = GemmDescriptor::new(width, width, tokens, input)
        .with_math(math)
        .with_segment(segment)
        .with_output(input.accumulator());
    let bound = GemmPlan::select(stream.device().info(), &descriptor, &Preference::default())?
        .precision_guarantee()
        .error_bound
        .unwrap();
    let actual = dw.download(stream)?;
    for index in 0..width {
        let term = |token| dy.get(index, token).unwrap() * x.get(index, token).unwrap();
        let exact: f64 = (0..tokens).step_by(1024).map(|first| (first..first + 1024).map(term).sum::<f64>()).sum();
        let error = (actual.get(index, index).unwrap() - exact).abs();
        ensure!(error <= bound.limit(1.0, exact, exact) && error < 2e-3 * exact, "an error of {error} in {exact}");
    }
    Ok(())
}

fn check_mlp(stream: &Stream) -> Result<()> {
    let (eager, replayed) = (model::train(stream.device(), false)?, model::train(stream.device(), true)?);
    let losses: Vec<_> = eager.losses.iter().map(|&(_, loss)| loss).collect();
    ensure!(
        losses.is_sorted_by(|earlier, later| later < earlier) && losses[losses.len() - 1] < losses[0] / 3.0,
        "the losses were {losses:?}"
    );
    ensure!(eager.parameters == replayed.parameters, "the weights differ after {} steps", model::STEPS);
    Ok(())
}
