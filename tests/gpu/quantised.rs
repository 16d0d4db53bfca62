//! fp8, int8, int4 and 1-bit inputs.

use anyhow::{Context, Result, ensure};
use gemm_bi::ElementType::{self, *};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{
    DeviceBuffer, Error, GemmDescriptor, GemmPlan, Layout, Linear, MathMode, Order, Output, Preference, Ragged, Stream,
    WeightLayout,
};
use gemm_bi_harness::QUANTISED_MODES;
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::guarded::{GuardedMatrix, POISON, Placement};
use gemm_bi_harness::sweep::list_schedules;

use crate::Suite;
use crate::numerics::check_every_kernel;

type Test = fn(&Stream, GemmDescriptor) -> Result<()>;

pub(crate) fn add_tests(suite: &mut Suite) {
    let tests: [(&str, Test); 5] = [
        ("a_row_is_the_same_in_any_batch", check_rows),
        ("every_order_and_alignment", check_orders),
        ("tiny_and_empty_shapes", check_tiny_and_empty_shapes),
        ("experts_through_linear", check_experts),
        ("sharding_keeps_the_bits", check_shards),
    ];
    for (input, math) in QUANTISED_MODES {
        for (name, test) in tests {
            let descriptor = GemmDescriptor::new(0, 0, 0, input).with_math(math);
            suite.add(format!("quantised::{name}::{input}_{math}"), move |stream| test(stream, descriptor));
        }
    }
    suite.add("quantised::the_largest_sums_fit", check_largest_sums);
    suite.add("quantised::the_largest_int4_sums_fit", check_largest_int4_sums);
    suite.add("quantised::every_pair_of_fp8_values", check_every_fp8_pair);
    suite.add("quantised::quantised_outputs_round_and_saturate", check_quantised_outputs);
    suite.add("quantised::tiles_that_start_inside_a_vector", check_short_tiles);
    suite.add("quantised::a_missing_workspace_is_named", check_missing_workspace);
}

/// Builds a case with all the scales that its type supports.
fn build_scaled_case(descriptor: GemmDescriptor) -> Case {
    Case { distribution: Distribution::Extreme, c: Addend::Absent, ..Case::with_all_operands(descriptor) }
}

fn check_placements(stream: &Stream, inputs: &Inputs, placements: &[Placement]) -> Result<()> {
    let expected = inputs.compute_expected_on(stream)?;
    placements.iter().try_for_each(|&placement| {
        let mut operands = inputs.upload(stream, [placement; 6])?;
        operands
            .run_and_verify(&operands.select_plan(&Preference::default())?, true, &expected)
            .with_context(|| format!("{placement:?}"))
    })
}

fn check_rows(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let (max_rows, n) = (4200, 392);
    let inputs = build_scaled_case(descriptor.with_shape(max_rows, n, 2176)).generate_inputs();
    let (expected, operands) = (inputs.compute_expected_on(stream)?.d, inputs.upload(stream, [Placement::DENSE; 6])?);
    let linear = Linear::new(WeightLayout::OutIn).with_math(descriptor.math);
    for m in (1..=70).chain([127, 128, 129, 257, 777, 1024, 3000, max_rows]) {
        let first = (m * 37 % 101).min(max_rows - m);
        let mut y = GuardedMatrix::poisoned(stream, expected.element(), Layout::row_major(m, n), Placement::ALIGNED)?;
        let (x, mut output) = (operands.a.view().rows(first..first + m)?, Output::new(y.view_mut()));
        if let ([Some(rows), Some(cols)], Some(bias)) = (&operands.scales, &operands.bias) {
            output =
                output.row_scales(rows.view().rows(first..first + m)?).column_scales(cols.view()).bias(bias.view());
        }
        let x = match &operands.block_scales[0] {
            Some(scales) => x.with_block_scales(scales.view().rows(first..first + m)?),
            None => x.into(),
        };
        linear.forward(stream, x, operands.view_inputs()[1].transposed(), output)?;
        y.verify(stream, &expected.part(first..first + m, 0..n)?).with_context(|| format!("{m} rows"))?;
    }
    Ok(())
}

/// The shapes span several of the pack kernel's tiles in each dimension.
fn check_orders(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    use Order::{ColMajor, RowMajor};
    let odd = usize::from(descriptor.input != B1);
    for (m, a_order, b_order) in
        [(8, RowMajor, RowMajor), (520, ColMajor, RowMajor), (520, ColMajor, ColMajor), (520, RowMajor, ColMajor)]
    {
        let descriptor = descriptor.with_shape(m + odd, 1048 + odd, 1320 + odd).with_orders(a_order, b_order, RowMajor);
        let placements =
            [Placement::ALIGNED, Placement::DENSE, Placement::UNGUARDED, Placement::MISALIGNED, Placement::ODD_STRIDE];
        check_placements(
            stream,
            &Case { distribution: Distribution::Extreme, ..Case::new(descriptor.with_batch(2)) }.generate_inputs(),
            &placements,
        )?;
    }
    Ok(())
}

fn check_tiny_and_empty_shapes(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    for (m, n, k) in [(1, 1, 1), (9, 1, 2048), (1, 9, 20_000), (33, 70, 1), (8, 8, 8), (5, 7, 0), (0, 7, 8), (5, 0, 8)]
    {
        for order in [Order::RowMajor, Order::ColMajor] {
            let multiple = if descriptor.input == B1 { 8 } else { 1 };
            let [m, n, k] = [m, n, k].map(|extent: usize| extent.next_multiple_of(multiple));
            let descriptor = descriptor.with_shape(m, n, k).with_orders(order, order, order);
            let quantised_output = Case {
                alpha: 0.1,
                beta: 0.5,
                c: Addend::InPlace,
                ..Case::new(descriptor.with_output(descriptor.input))
            };
            let zero_alpha = Case { alpha: 0.0, ..build_scaled_case(descriptor) };
            for case in [Case::new(descriptor), build_scaled_case(descriptor), quantised_output, zero_alpha]
                .into_iter()
                .take(if multiple == 8 { 1 } else { 4 })
            {
                for descriptor in [case.descriptor, case.descriptor.with_groups(3, Ragged::M)] {
                    if descriptor.validate().is_ok() {
                        check_placements(
                            stream,
                            &Case { descriptor, ..case }.generate_inputs(),
                            &[Placement::ALIGNED, Placement::DENSE],
                        )?;
                    }
                }
            }
        }
    }
    Ok(())
}

fn check_experts(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let linear = Linear::new(WeightLayout::OutIn).with_math(descriptor.math);
    for (tokens, offsets) in [(3268, [162, 162, 2739, 3185, 3185, 3268]), (40, [7, -1, 9, 8, 33, i32::MAX])] {
        for b_order in [Order::ColMajor, Order::RowMajor] {
            let descriptor =
                descriptor.with_shape(tokens, 264, 520).with_orders(Order::RowMajor, b_order, Order::RowMajor);
            let inputs = Inputs {
                offsets: Some(offsets.into()),
                ..build_scaled_case(descriptor.with_groups(6, Ragged::M)).generate_inputs()
            };
            let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
            let ([x, b], output, _) = operands.get_arguments();
            match b_order {
                Order::ColMajor => linear.forward(stream, x, b.transposed(), output)?,
                Order::RowMajor => linear.backward_dx(stream, x, b, output)?,
            }
            operands.verify(&inputs.compute_expected_on(stream)?)?;
        }
    }
    Ok(())
}

fn check_shards(stream: &Stream, descriptor: GemmDescriptor) -> Result<()> {
    let (m, n, k, segment) = (70, 200, 4096, 1024);
    let inputs = build_scaled_case(descriptor.with_shape(m, n, k).with_segment(segment)).generate_inputs();
    let (expected, mut operands) =
        (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
    let full_plan = operands.select_plan(&Preference::default())?;
    for shard_count in [1, 2, 4] {
        let (partials_layout, shard_k) = (Layout::row_major(k / segment * m, n), k / shard_count);
        let mut partials =
            GuardedMatrix::poisoned(stream, descriptor.input.accumulator(), partials_layout, Placement::ALIGNED)?;
        for first in (0..k).step_by(shard_k) {
            let [a, weights] =
                [(operands.a.view(), 0), (operands.b.view().transposed(), 1)].map(|(matrix, operand)| {
                    let slice = matrix.cols(first..first + shard_k).unwrap();
                    let blocks = operands.block_scales[operand]
                        .as_ref()
                        .map(|scales| scales.view().cols(first / 128..(first + shard_k) / 128).unwrap());
                    blocks.map_or(slice.into(), |blocks| slice.with_block_scales(blocks))
                });
            let shard = GemmPlan::select(
                stream.device().info(),
                &full_plan.descriptor().with_shape(m, n, shard_k),
                &Preference::default(),
            )?;
            let mut workspace = DeviceBuffer::<u8>::zeros(stream, shard.workspace_bound())?;
            let local_partials = partials.view_mut().rows(first / segment * m..(first + shard_k) / segment * m)?;
            shard.run_partials(stream, a, weights.transposed(), local_partials, Some(workspace.workspace()))?;
        }
        operands.poison_outputs()?;
        full_plan.fold(stream, partials.view(), operands.get_arguments().1)?;
        operands.verify(&expected).with_context(|| format!("{shard_count} shards"))?;
    }
    Ok(())
}

fn check_largest_sums(stream: &Stream) -> Result<()> {
    for (input, b_input) in [(S8, S8), (S8, U8), (U8, S8), (U8, U8)] {
        let descriptor = GemmDescriptor::new(2, 2, 0, input).with_b_input(b_input);
        let k = descriptor.max_k();
        let limits = |element: ElementType| HostMatrix::from_fn(element, 2, k, |row, _| [f64::MIN, f64::MAX][row]);
        for output in [I32, F32] {
            let case = Case::new(descriptor.with_shape(2, 2, k).with_output(output));
            let inputs = Inputs { a: limits(input)?, weights: limits(b_input)?, ..case.generate_inputs() };
            let d = inputs.compute_expected_on(stream)?.d;
            ensure!((0..4).any(|index| d.get(index / 2, index % 2).is_some_and(|sum| sum.abs() > 2.147e9)));
            check_every_kernel(stream, &inputs)?;
        }
    }
    Ok(())
}

/// wgmma accumulates int4 products scaled by 256, so its K reduction has a lower length limit.
fn check_largest_int4_sums(stream: &Stream) -> Result<()> {
    for (input, value) in [(S4, -8.0), (U4, 15.0)] {
        let limit = GemmDescriptor::new(0, 0, 0, input).max_k() / 256;
        for k in [limit, limit + 1] {
            let matrix = HostMatrix::from_fn(input, 2, k, |_, _| value)?;
            let case = Case::new(GemmDescriptor::new(2, 2, k, input));
            let inputs = Inputs { a: matrix.clone(), weights: matrix, ..case.generate_inputs() };
            let (expected, mut operands) =
                (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
            for schedule in list_schedules(stream, &case, &Preference::default())?
                .into_iter()
                .filter(|schedule| schedule.cluster == [1, 1])
            {
                operands.run_and_verify(
                    &operands.select_plan(&Preference { schedule: Some(schedule), ..Preference::default() })?,
                    true,
                    &expected,
                )?;
            }
        }
    }
    Ok(())
}

fn check_every_fp8_pair(stream: &Stream) -> Result<()> {
    for (input, b_input) in [(E4m3, E4m3), (E4m3, E5m2), (E5m2, E4m3), (E5m2, E5m2)] {
        for math in [MathMode::TensorCore, MathMode::Widened] {
            let all_values =
                |element| HostMatrix::from_bits(element, Layout::row_major(256, 1), |_, row, _| row as u64);
            let case = Case::new(GemmDescriptor::new(256, 256, 1, input).with_b_input(b_input).with_math(math));
            check_every_kernel(
                stream,
                &Inputs { a: all_values(input)?, weights: all_values(b_input)?, ..case.generate_inputs() },
            )?;
        }
    }
    Ok(())
}

/// The bias supplies every f16 value and its adjacent f32 values, including ties, limits, infinities and NaN.
fn check_quantised_outputs(stream: &Stream) -> Result<()> {
    let n = 3 << 16;
    let get_bias_bits =
        |_, row: usize, _| F32.encode(F16.decode(row as u64 / 3)).wrapping_add(row as u64 % 3).wrapping_sub(1);
    for output in [S8, U8, S4, U4, E4m3, E5m2] {
        let case = Case::new(GemmDescriptor::new(1, n, 16, output).with_output(output).with_bias(F32));
        let bias_column = Some(HostMatrix::from_bits(F32, Layout::row_major(n, 1), get_bias_bits)?);
        let inputs =
            Inputs { a: HostMatrix::from_fn(output, 1, 16, |_, _| 0.0)?, bias_column, ..case.generate_inputs() };
        check_every_kernel(stream, &inputs)?;
    }
    Ok(())
}

/// D is aligned, but a tile of 8, 40 or 72 rows starts at any multiple of 8 elements, in either dimension of D.
fn check_short_tiles(stream: &Stream) -> Result<()> {
    for (input, output) in [(S8, S8), (S8, Bf16), (S4, U8), (E4m3, E4m3), (E4m3, F16), (E4m3, F32)] {
        let case = Case { alpha: 0.01, ..Case::new(GemmDescriptor::new(304, 304, 256, input).with_output(output)) };
        let inputs = case.generate_inputs();
        let (expected, mut operands) =
            (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
        let mut seen = std::collections::HashSet::new();
        for schedule in list_schedules(stream, &case, &Preference::default())?
            .into_iter()
            .filter(|schedule| seen.insert((schedule.kernel, schedule.swapped)))
        {
            for removed_rows in [0, 16, 24, 56] {
                let tile_rows = schedule.kernel.tile()[0].saturating_sub(removed_rows);
                let schedule = Some(gemm_bi::Schedule { tile_rows, ..schedule });
                if let Ok(plan) =
                    operands.select_plan(&Preference { schedule, max_sms: Some(2), ..Preference::default() })
                {
                    operands.run_and_verify(&plan, true, &expected)?;
                }
            }
        }
    }
    Ok(())
}

fn check_missing_workspace(stream: &Stream) -> Result<()> {
    let descriptor =
        GemmDescriptor::new(16, 64, 256, S8).with_orders(Order::RowMajor, Order::RowMajor, Order::RowMajor);
    let inputs = Case::new(descriptor).generate_inputs();
    let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
    let plan = operands.select_plan(&Preference::default())?;
    let error = operands.enqueue(stream, &plan, false).unwrap_err();
    ensure!(
        matches!(error, Error::UnsupportedCombination { .. })
            && error.to_string().contains(&plan.workspace_size().to_string())
    );
    ensure!(operands.d.buffer.to_vec(stream)?.iter().all(|&byte| byte == POISON), "a rejected call wrote to D");
    Ok(())
}
