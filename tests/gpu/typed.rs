//! The typed calls, against the CPU reference.

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;
use gemm_bi::reference::HostMatrix;
use gemm_bi::typed::math::{self, Supports};
use gemm_bi::typed::{self, Linear, MatrixMut, MatrixRef, Output};
use gemm_bi::{
    Activation, CheckpointFormat, DeviceBuffer, E4m3, E5m2, Element, ElementType, GemmDescriptor, Layout, MathMode,
    Preference, Ragged, Stream, WeightLayout, bf16, f16,
};
use gemm_bi_harness::case::{Addend, Case, Inputs, Operands};
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::weights::Quantization;

use crate::Suite;

const M: usize = 37;
const N: usize = 72;
const K: usize = 384;

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add("typed::forward_with_every_epilogue_operand", check_forward);
    suite.add("typed::backward_passes", check_backward_passes);
    suite.add("typed::a_plan_with_scales_and_groups", check_scaled_plan);
    suite.add("typed::packed_weights_and_pieces", check_prepared_weights);
    suite.add("typed::matmul_on_buffers", |stream| {
        check_matmul::<_, f16, f32>(stream, math::MinPlus)?;
        check_matmul::<_, i8, i32>(stream, math::DefaultMath)
    });
    suite.add("typed::buffer_views_equal_the_erased_views", check_buffer_views);
    suite.add("typed::cudarc_slices", check_cudarc_slices);
}

fn view<T: Element>(matrix: &GuardedMatrix) -> MatrixRef<'_, T> {
    matrix.view().try_into().expect("the matrix holds the descriptor's type")
}

fn view_mut<T: Element>(matrix: &mut GuardedMatrix) -> MatrixMut<'_, T> {
    matrix.view_mut().try_into().expect("the matrix holds the descriptor's type")
}

/// Calls `run` on poisoned outputs, and compares them with the reference.
fn check_call(
    stream: &Stream,
    inputs: &Inputs,
    run: impl FnOnce(&mut Operands<'_>) -> gemm_bi::Result<()>,
) -> Result<()> {
    let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
    operands.poison_outputs()?;
    run(&mut operands)?;
    operands.verify(&inputs.compute_expected_on(stream)?)
}

fn check_forward(stream: &Stream) -> Result<()> {
    let descriptor = GemmDescriptor::new(M, N, K, ElementType::Bf16).with_output(ElementType::F32);
    let descriptor = descriptor.with_math(MathMode::Strict).with_activation(Activation::Gelu).with_segment(128);
    let linear = Linear::new(WeightLayout::InOut).with_activation(Activation::Gelu).with_math(math::Strict);
    let case = Case { alpha: 0.5, beta: 3.0, ..Case::with_all_operands(descriptor) };
    check_call(stream, &case.generate_inputs(), |Operands { a, b, c, d, bias, pre_activation, .. }| {
        let output = Output::new(view_mut::<f32>(d))
            .alpha(case.alpha)
            .bias(view::<bf16>(bias.as_ref().unwrap()))
            .plus(case.beta, view(c.as_ref().unwrap()))
            .keep_pre_activation(view_mut(pre_activation.as_mut().unwrap()));
        linear.with_segment(128).forward(stream, view::<bf16>(a), view::<bf16>(b), output)
    })
}

fn check_backward_passes(stream: &Stream) -> Result<()> {
    let descriptor = GemmDescriptor::new(M, N, K, ElementType::F16).with_output(ElementType::F32);
    let linear = Linear::new(WeightLayout::OutIn).with_token_segment(256);
    check_call(stream, &Case::new(descriptor).generate_inputs(), |Operands { a, b, d, .. }| {
        linear.backward_dx(stream, view::<f16>(a), view::<f16>(b), view_mut::<f32>(d))
    })?;

    let accumulation = Case { beta: 1.0, c: Addend::InPlace, ..Case::new(descriptor.with_segment(256)) };
    check_call(stream, &accumulation.generate_inputs(), |Operands { a, b, d, .. }| {
        let dw = Output::new(view_mut::<f32>(d)).accumulate(1.0);
        linear.backward_dw(stream, view::<f16>(a).transposed(), view::<f16>(b), dw)
    })?;

    let mut column_sums = Case::new(descriptor.with_shape(1, N, K).with_segment(256)).generate_inputs();
    column_sums.a = HostMatrix::from_fn(ElementType::F16, 1, K, |_, _| 1.0)?;
    check_call(stream, &column_sums, |Operands { b, d, .. }| {
        linear.backward_bias(stream, view::<f16>(b), view_mut::<f32>(d))
    })
}

fn check_scaled_plan(stream: &Stream) -> Result<()> {
    let descriptor = typed::GemmDescriptor::<E4m3, f32>::new(M, N, K)
        .with_b_input::<E5m2>()
        .with_bias::<f32>()
        .with_block_scales()
        .with_groups(3, Ragged::M);
    let case = Case { beta: 0.0, c: Addend::Absent, ..Case::with_all_operands(descriptor.into()) };
    check_call(stream, &case.generate_inputs(), |Operands { a, b, d, bias, offsets, scales, block_scales, .. }| {
        let [[row_scales, column_scales], [a_scales, b_scales]] =
            [&*scales, block_scales].map(|pair| pair.each_ref().map(|scales| view(scales.as_ref().unwrap())));
        let a = view::<E4m3>(a).with_block_scales(a_scales);
        let b = view::<E5m2>(b).with_block_scales(b_scales.transposed());
        let output = Output::new(view_mut(d))
            .row_scales(row_scales)
            .column_scales(column_scales)
            .offsets(offsets.as_ref().unwrap().typed().row())
            .bias(view(bias.as_ref().unwrap()));
        let plan = typed::GemmPlan::select_for(stream.device().info(), descriptor, &Preference::default(), a, b)?;
        let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
        plan.run(stream, a, b, output, Some(workspace.workspace()))
    })
}

fn check_prepared_weights(stream: &Stream) -> Result<()> {
    let quantization = Quantization::new(CheckpointFormat::Awq);
    let case = Case::new(GemmDescriptor::new(M, N, K, ElementType::Bf16)).with_quantization(quantization);
    check_call(stream, &case.generate_inputs(), |Operands { a, d, packed, .. }| {
        let weights = typed::Input::<bf16>::try_from(packed.as_ref().unwrap().view())?;
        Linear::new(WeightLayout::OutIn).forward(stream, view::<bf16>(a), weights, view_mut::<bf16>(d))
    })?;

    let case = Case::new(GemmDescriptor::new(M, N, K, ElementType::F32).with_math(MathMode::Split));
    check_call(stream, &case.generate_inputs(), |Operands { a, b, d, .. }| {
        let layout = b.view().layout().pieces();
        let mut pieces = DeviceBuffer::<bf16>::zeros(stream, layout.batch * layout.batch_stride)?;
        gemm_bi::split(stream, b.view(), pieces.view_mut(0, layout)?)?;
        let weights = view(b).with_pieces(pieces.typed().view(0, layout)?);
        Linear::new(WeightLayout::InOut).with_math(math::Split).forward(
            stream,
            view::<f32>(a),
            weights,
            view_mut::<f32>(d),
        )
    })
}

fn check_matmul<Mode: Supports<A, A, D>, A: Element, D: Element>(stream: &Stream, mode: Mode) -> Result<()> {
    let descriptor = GemmDescriptor::from(typed::GemmDescriptor::<A, D>::new(M, N, K).with_math(mode));
    let inputs = Case { beta: 1.0, c: Addend::InPlace, ..Case::new(descriptor) }.generate_inputs();
    let a = DeviceBuffer::from_slice(stream, &inputs.a.to_vec::<A>()?)?;
    let weights = DeviceBuffer::from_slice(stream, &inputs.weights.to_vec::<A>()?)?;
    let c = DeviceBuffer::from_slice(stream, &inputs.c.as_ref().unwrap().to_vec::<D>()?)?;
    let mut d = GuardedMatrix::poisoned(stream, D::TYPE, Layout::row_major(1, M * N), Placement::ALIGNED)?;

    let (a, b) = (a.typed().array(&[1, M, K])?, weights.typed().array(&[N, K])?.transposed());
    let c = typed::ArrayRef::new(c.typed().row(), &[M, N], &[N, 1])?;
    ensure!(b.shape() == [K, N]);
    typed::matmul(stream, mode, &a, &b, Some(&c), view_mut(&mut d))?;
    d.verify(stream, &HostMatrix::row_major(&inputs.compute_expected_on(stream)?.d.to_vec::<D>()?, 1, M * N)?)
}

fn check_buffer_views(stream: &Stream) -> Result<()> {
    let (mut buffer, layout) = (DeviceBuffer::<f64>::zeros(stream, 24)?, Layout::row_major(2, 3).with_leading(5));
    let describe = |view: gemm_bi::MatrixRef<'_>| format!("{view:?}");
    let expected =
        [buffer.matrix(3, 4)?, buffer.matrices(2, 3, 4)?, buffer.row(), buffer.view(7, layout)?].map(describe);
    let typed = buffer.typed();
    let views = [typed.matrix(3, 4)?, typed.matrices(2, 3, 4)?, typed.row(), typed.view(7, layout)?];
    ensure!(views.map(|view| describe(view.into())) == expected);

    let describe_mut = |mut view: MatrixMut<'_, f64>| describe(view.reborrow().as_ref().into());
    ensure!(describe_mut(buffer.typed_mut().matrices(2, 3, 4)?) == expected[1]);
    ensure!(describe_mut(buffer.typed_mut().row()) == expected[2]);
    ensure!(describe_mut(buffer.typed_mut().view(7, layout)?) == expected[3]);
    let (first, second) = buffer.typed_mut().matrix(5, 4)?.split_at_row(3)?;
    ensure!((first.layout().rows, second.layout().rows) == (3, 2));
    ensure!(buffer.typed_mut().matrix(5, 5).is_err(), "a view of 25 elements in a buffer of 24");
    Ok(())
}

fn check_cudarc_slices(stream: &Stream) -> Result<()> {
    let inputs = Case::new(GemmDescriptor::new(M, N, K, ElementType::F32)).generate_inputs();
    let cudarc_stream = CudaContext::new(0)?.new_stream()?;
    let x = cudarc_stream.clone_htod(&inputs.a.to_vec::<f32>()?)?;
    let weights = cudarc_stream.clone_htod(&inputs.weights.to_vec::<f32>()?)?;
    let mut y = cudarc_stream.clone_htod(&[f32::NAN; M * N])?;
    gemm_bi::cudarc::scope(stream.device(), &cudarc_stream, |scope| {
        let x = scope.typed_view(&x, Layout::row_major(M, K))?;
        let weights = scope.typed_view(&weights, Layout::row_major(N, K))?;
        let y = scope.typed_view_mut(&mut y, Layout::row_major(M, N))?;
        Linear::new(WeightLayout::OutIn).forward(scope.stream(), x, weights, y)
    })?;
    ensure!(
        bytemuck::cast_slice::<f32, u8>(&cudarc_stream.clone_dtoh(&y)?)
            == inputs.compute_expected_on(stream)?.d.bytes()
    );
    Ok(())
}
