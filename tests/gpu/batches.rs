//! Strided batches, and lists of GEMMs.

use anyhow::{Context, Result, ensure};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{
    Activation, DeviceBuffer, ElementType, GemmDescriptor, GemmList, GemmPlan, Graph, Layout, Linear, ListedGemm,
    MathMode, Order, Preference, Semiring, Stream, WeightLayout,
};
use gemm_bi_harness::MODES;
use gemm_bi_harness::case::{Addend, Case, Operands};
use gemm_bi_harness::guarded::{GuardedMatrix, POISON, Placement};

use crate::{Suite, check_case, list_families};

const BF16: ElementType = ElementType::Bf16;

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add("batches::batch_count_exceeds_grid_limit", check_large_batch);
    suite.add("batches::empty_shapes_and_zero_alpha", check_empty_shapes);
    suite.add("batches::a_zero_stride_broadcasts_an_input", check_zero_strides);
    suite.add("batches::interleaved_heads", check_interleaved_heads);
    suite.add("batches::a_stride_past_32_bits", check_huge_stride);
    suite.add("batches::partials_fold_to_the_same_bits", check_partials);
    suite.add("batches::a_list_runs_again_on_new_data", check_list_reruns);
    suite.add("batches::a_long_list_of_any_alignment", check_long_list);
    suite.add("batches::a_list_writes_parts_of_one_buffer", check_list_in_one_buffer);
}

fn check_large_batch(stream: &Stream) -> Result<()> {
    let modes = [
        (ElementType::S4, MathMode::Exact),
        (ElementType::E4m3, MathMode::TensorCore),
        (ElementType::B1, MathMode::Xor),
        (ElementType::F32, MathMode::Split),
        (ElementType::F16, MathMode::Semiring(Semiring::MinPlus)),
    ];
    let others =
        modes.map(|(input, math)| (GemmDescriptor::new(4, 8, 8, input).with_math(math), Preference::default()));
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(16, 16, 8, BF16)).chain(others) {
        let inputs = Case::new(descriptor.with_batch(66_000)).generate_inputs();
        let mut operands = inputs.upload(stream, [Placement::DENSE; 6])?;
        operands.run_and_verify(&operands.select_plan(&preference)?, true, &inputs.compute_expected_on(stream)?)?;
    }
    Ok(())
}

fn check_empty_shapes(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        for (batch, m, k, alpha) in [(0, 5, 8, 1.0), (3, 0, 8, 1.0), (3, 5, 0, 1.0), (3, 5, 8, 0.0), (3, 1, 1, 1.0)] {
            let descriptor = GemmDescriptor::new(m, 7, k, input).with_math(math).with_bias(input).with_batch(batch);
            let case = Case::new(descriptor.with_activation(Activation::Relu));
            check_case(stream, Case { alpha, beta: 0.5, c: Addend::InPlace, ..case }, Placement::ALIGNED)?;
        }
    }
    Ok(())
}

fn check_zero_strides(stream: &Stream) -> Result<()> {
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(70, 72, 136, BF16).with_batch(5)) {
        for broadcasts in [[true, false, false, false], [false, true, false, false]] {
            let inputs = Case { broadcasts, ..Case::new(descriptor) }.generate_inputs();
            let mut operands = inputs.upload(stream, [Placement::DENSE; 6])?;
            let [a, b] = [(&operands.a, broadcasts[0]), (&operands.b, broadcasts[1])].map(|(guarded, broadcasts)| {
                let layout = guarded.view().layout();
                guarded.buffer.view_as(
                    BF16,
                    0,
                    if broadcasts { layout.with_batch(5).with_batch_stride(0) } else { layout },
                )
            });
            GemmPlan::select(stream.device().info(), &descriptor, &preference)?.run(
                stream,
                a?,
                b?,
                operands.d.view_mut(),
                None,
            )?;
            operands.verify(&inputs.compute_expected_on(stream)?)?;
        }
    }
    Ok(())
}

/// The layout is `[tokens, heads, features]`, and each head has separate weights.
fn check_interleaved_heads(stream: &Stream) -> Result<()> {
    let (tokens, heads, inputs, outputs) = (150, 6, 64, 40);
    let interleaved_layout =
        |width| Layout::row_major(tokens, width).with_leading(heads * width).with_batch(heads).with_batch_stride(width);
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(tokens * heads, outputs, inputs, BF16)) {
        let generated = Case::new(descriptor.with_batch(heads)).generate_inputs();
        let operands = generated.upload(stream, [Placement::DENSE; 6])?;
        let mut y = DeviceBuffer::<u8>::zeros(stream, 2 * tokens * heads * outputs)?;
        let (x, weights) =
            (operands.a.buffer.view_as(BF16, 0, interleaved_layout(inputs))?, operands.b.view().transposed());
        let linear = Linear::new(WeightLayout::OutIn).with_math(descriptor.math).with_preference(preference);
        linear.forward(stream, x, weights, y.view_as_mut(BF16, 0, interleaved_layout(outputs))?)?;

        let mut reference_inputs = generated.clone();
        reference_inputs.case.descriptor.m = tokens;
        reference_inputs.a = HostMatrix::from_bytes(generated.a.bytes().to_vec(), BF16, interleaved_layout(inputs))?;
        let actual = HostMatrix::from_bytes(y.to_vec(stream)?, BF16, interleaved_layout(outputs))?;
        let to_bits = |matrix: &HostMatrix<'_>| matrix.to_vec::<gemm_bi::bf16>().map(bytemuck::cast_vec::<_, u16>);
        ensure!(to_bits(&actual)? == to_bits(&reference_inputs.compute_expected_on(stream)?.d)?, "{preference:?}");
    }
    Ok(())
}

fn check_huge_stride(stream: &Stream) -> Result<()> {
    let stride = (1 << 31) + 64;
    let [mut a, mut d] = [(); 2].map(|()| DeviceBuffer::<u8>::zeros(stream, 2 * (stride + 4096)).unwrap());
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(24, 40, 104, BF16).with_batch(2)) {
        let inputs = Case::new(descriptor).generate_inputs();
        let (expected, operands) =
            (inputs.compute_expected_on(stream)?.d, inputs.upload(stream, [Placement::DENSE; 6])?);
        for index in 0..2 {
            a.write(stream, 2 * index * stride, inputs.a.matrix(index)?.bytes())?;
            d.write(stream, 2 * index * stride, &[POISON; 2 * 24 * 40])?;
        }
        let a = a.view_as(BF16, 0, descriptor.a_layout().with_batch_stride(stride))?;
        let output = d.view_as_mut(BF16, 0, descriptor.d_layout().with_batch_stride(stride))?;
        GemmPlan::select(stream.device().info(), &descriptor, &preference)?.run(
            stream,
            a,
            operands.b.view(),
            output,
            None,
        )?;
        for index in 0..2 {
            let mut actual = [0; 2 * 24 * 40];
            d.read(stream, 2 * index * stride, &mut actual)?;
            ensure!(actual == expected.matrix(index)?.bytes(), "matrix {index} differs under {preference:?}");
        }
    }
    Ok(())
}

fn check_partials(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        let descriptor = GemmDescriptor::new(33, 50, 600, input).with_math(math).with_segment(256).with_batch(3);
        let inputs = Case::new(descriptor).generate_inputs();
        let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
        let (plan, partials_layout) =
            (operands.select_plan(&Preference::default())?, Layout::row_major(3 * 33, 50).with_batch(3));
        let mut partials = GuardedMatrix::poisoned(stream, input.accumulator(), partials_layout, Placement::ALIGNED)?;
        plan.run_partials(stream, operands.a.view(), operands.b.view(), partials.view_mut(), None)?;
        plan.fold(stream, partials.view(), operands.d.view_mut())?;
        operands.verify(&inputs.compute_expected_on(stream)?)?;
    }
    Ok(())
}

fn prepare_list(stream: &Stream, operands: &mut [Operands<'_>], preference: &Preference) -> gemm_bi::Result<GemmList> {
    GemmList::prepare(stream, operands.iter_mut().map(Operands::to_listed_gemm).collect::<Result<_, _>>()?, preference)
}

/// Runs a list eagerly, and then from a graph on another stream after the list is dropped.
fn check_list_reruns(stream: &Stream) -> Result<()> {
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(0, 0, 0, BF16).with_segment(512)) {
        let generate = |seed| {
            let shapes = [(300, 520, 256), (0, 8, 8), (1, 1024, 1536), (77, 8, 0), (640, 264, 72)];
            shapes.map(|(m, n, k)| Case { seed, ..Case::new(descriptor.with_shape(m, n, k)) }.generate_inputs())
        };
        let (first, second, other) = (generate(1), generate(2), Stream::new(stream.device())?);
        let mut operands =
            first.iter().map(|inputs| inputs.upload(stream, [Placement::ALIGNED; 6])).collect::<Result<Vec<_>>>()?;
        let mut list = prepare_list(stream, &mut operands, &preference)?;
        ensure!(list.schedule().map(|schedule| schedule.kernel.family()) == preference.family);
        list.run(stream)?;
        for (operands, (first, second)) in operands.iter_mut().zip(first.iter().zip(&second)) {
            operands.verify(&first.compute_expected_on(stream)?)?;
            operands.a.set_matrix(stream, &second.a)?;
            operands.b.set_matrix(stream, &second.weights.transposed())?;
        }
        let mut graph = Graph::capture(stream.device(), |stream| list.run(stream))?;
        drop(list);
        graph.launch(&other)?;
        operands
            .iter()
            .zip(&second)
            .try_for_each(|(operands, inputs)| operands.verify(&inputs.compute_expected_on(stream)?))?;
    }
    Ok(())
}

fn check_long_list(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        for (placement, b_order) in [(Placement::ALIGNED, Order::ColMajor), (Placement::DENSE, Order::RowMajor)] {
            let descriptor = GemmDescriptor::new(0, 0, 0, input).with_math(math).with_orders(
                Order::RowMajor,
                b_order,
                Order::RowMajor,
            );
            let inputs: Vec<_> = (0..100)
                .map(|index| Case::new(descriptor.with_shape(index * 7 % 90, 1 + index * 11 % 150, index * 13 % 200)))
                .map(|case| {
                    Case { alpha: case.descriptor.m as f64, beta: case.descriptor.k as f64, c: Addend::InPlace, ..case }
                        .generate_inputs()
                })
                .collect();
            let mut operands =
                inputs.iter().map(|inputs| inputs.upload(stream, [placement; 6])).collect::<Result<Vec<_>>>()?;
            operands.iter_mut().try_for_each(Operands::poison_outputs)?;
            prepare_list(stream, &mut operands, &Preference::default())?.run(stream)?;
            for (operands, inputs) in operands.iter().zip(&inputs) {
                operands.verify(&inputs.compute_expected_on(stream)?).with_context(|| format!("{:?}", inputs.case))?;
            }
        }
    }
    Ok(())
}

fn check_list_in_one_buffer(stream: &Stream) -> Result<()> {
    let inputs = Case::new(GemmDescriptor::new(200, 96, 128, BF16)).generate_inputs();
    let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
    let (a, b, descriptor) = (operands.a.view(), operands.b.view(), inputs.case.descriptor);
    let (upper, lower) = operands.d.view_mut().split_at_row(33)?;
    let gemms = vec![
        ListedGemm::new(&descriptor.with_shape(33, 96, 128), a.rows(0..33)?, b, upper)?,
        ListedGemm::new(&descriptor.with_shape(167, 96, 128), a.rows(33..200)?, b, lower)?,
    ];
    GemmList::prepare(stream, gemms, &Preference::default())?.run(stream)?;
    operands.verify(&inputs.compute_expected_on(stream)?)?;

    let get_error = |gemms| GemmList::prepare(stream, gemms, &Preference::default()).unwrap_err().to_string();
    ensure!(get_error(Vec::new()).contains("the number of GEMMs in the list is 0"));
    let (a, b, (upper, lower)) =
        (operands.a.view().rows(0..100)?, operands.b.view(), operands.d.view_mut().split_at_row(100)?);
    let half = descriptor.with_shape(100, 96, 128);
    let mismatched = vec![ListedGemm::new(&half, a, b, upper)?, ListedGemm::new(&half.with_segment(128), a, b, lower)?];
    ensure!(get_error(mismatched).contains("GEMM 1 differs from the first"));
    Ok(())
}
