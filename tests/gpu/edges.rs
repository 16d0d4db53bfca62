//! Edge cases of the kinds that have broken other GEMM libraries.

use anyhow::{Result, ensure};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{
    Activation, Device, DeviceBuffer, DeviceInfo, ElementType, Error, GemmDescriptor, GemmPlan, Layout, Order, Output,
    Preference, Stream, bf16,
};
use gemm_bi_harness::MODES;
use gemm_bi_harness::case::{Addend, Case, Inputs};
use gemm_bi_harness::guarded::{GuardedMatrix, POISON, Placement};

use crate::{Suite, check_case, list_descriptors_per_mainloop, list_families, runs_without_workspace};

const BF16: ElementType = ElementType::Bf16;

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add("edges::tiny_and_empty_shapes", check_tiny_and_empty_shapes);
    suite.add("edges::zero_alpha_or_beta_ignores_its_operands", check_zero_factors);
    suite.add("edges::each_operand_misaligned", check_misaligned_operands);
    suite.add("edges::one_plan_on_other_strides", check_other_strides);
    suite.add("edges::broadcast_rows", check_broadcast_rows);
    suite.add("edges::strides_past_32_bits", check_huge_strides);
    suite.add("edges::an_output_past_32_bits", check_huge_output);
    suite.add("edges::rejected_calls_write_nothing", check_rejected_calls);
    suite.add("edges::out_of_memory_is_recoverable", check_out_of_memory);
}

fn check_tiny_and_empty_shapes(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        for (m, n, k) in [
            (1, 1, 1),
            (9, 1, 2048),
            (1, 9, 2048),
            (33, 70, 1),
            (20, 30, 104),
            (5, 7, 0),
            (0, 7, 8),
            (5, 0, 8),
            (0, 0, 0),
        ] {
            for order in [Order::RowMajor, Order::ColMajor] {
                let descriptor = GemmDescriptor::new(m, n, k, input)
                    .with_math(math)
                    .with_bias(input)
                    .with_orders(order, order, order);
                let fused =
                    Case { beta: 0.5, c: Addend::InPlace, ..Case::new(descriptor.with_activation(Activation::Silu)) };
                for case in [Case::new(descriptor), fused] {
                    check_case(stream, case, Placement::ALIGNED)?;
                    check_case(stream, case, Placement::DENSE)?;
                }
            }
        }
    }
    Ok(())
}

fn check_zero_factors(stream: &Stream) -> Result<()> {
    for (input, math) in MODES {
        let case = Case {
            c: Addend::Separate(Order::RowMajor),
            ..Case::new(GemmDescriptor::new(40, 50, 60, input).with_math(math))
        };
        let nan = |rows, cols| HostMatrix::from_fn(input, rows, cols, |_, _| f64::NAN);
        let zero_beta = Inputs { c: Some(nan(40, 50)?), ..case.generate_inputs() };
        let zero_alpha = Inputs { a: nan(40, 60)?, ..Case { alpha: 0.0, beta: 2.0, ..case }.generate_inputs() };
        for inputs in [zero_beta, zero_alpha] {
            let (expected, mut operands) =
                (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
            ensure!(expected.d.get(0, 0).is_some_and(f64::is_finite));
            operands.run_and_verify(&operands.select_plan(&Preference::default())?, true, &expected)?;
        }
    }
    Ok(())
}

fn check_misaligned_operands(stream: &Stream) -> Result<()> {
    for descriptor in list_descriptors_per_mainloop(264, 392, 520) {
        for inputs in [Case::new(descriptor).generate_inputs(), Case::with_all_operands(descriptor).generate_inputs()] {
            let expected = inputs.compute_expected_on(stream)?;
            for misaligned_index in 0..6 {
                let placements = std::array::from_fn(|index| {
                    if index == misaligned_index { Placement::MISALIGNED } else { Placement::ALIGNED }
                });
                let mut operands = inputs.upload(stream, placements)?;
                let plan = operands.select_plan(&Preference::default())?;
                operands.run_and_verify(&plan, true, &expected)?;
                operands.check_through_c(&expected)?;
                if runs_without_workspace(&descriptor) {
                    operands.run_and_verify(&plan, false, &expected)?;
                }
            }
        }
    }
    Ok(())
}

fn check_other_strides(stream: &Stream) -> Result<()> {
    for descriptor in list_descriptors_per_mainloop(200, 300, 128) {
        let inputs = Case::new(descriptor).generate_inputs();
        let expected = inputs.compute_expected_on(stream)?;
        let mut plan = GemmPlan::select(stream.device().info(), &descriptor, &Preference::default())?;
        if !runs_without_workspace(&descriptor) {
            plan = inputs.upload(stream, [Placement::ODD_STRIDE; 6])?.select_plan(&Preference::default())?;
        }
        for placement in [Placement::DENSE, Placement::EVEN_STRIDE, Placement::ODD_STRIDE, Placement::DENSE] {
            inputs.upload(stream, [placement; 6])?.run_and_verify(&plan, true, &expected)?;
        }
    }
    Ok(())
}

/// A leading dimension of 0 broadcasts a row of A or C.
fn check_broadcast_rows(stream: &Stream) -> Result<()> {
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(1, 72, 128, BF16)) {
        let inputs =
            Case { beta: 1.0, c: Addend::Separate(Order::RowMajor), ..Case::new(descriptor) }.generate_inputs();
        let (row, operands) = (inputs.compute_expected_on(stream)?.d, inputs.upload(stream, [Placement::DENSE; 6])?);
        let broadcast_layout = |cols| Layout::row_major(70, cols).with_leading(0);
        let (a, c) = (
            operands.a.buffer.view_as(BF16, 0, broadcast_layout(128))?,
            operands.c.as_ref().unwrap().buffer.view_as(BF16, 0, broadcast_layout(72))?,
        );
        let plan = GemmPlan::select_for(
            stream.device().info(),
            &descriptor.with_shape(70, 72, 128),
            &preference,
            a,
            operands.b.view(),
        )?;
        let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
        let mut d = GuardedMatrix::poisoned(stream, BF16, Layout::row_major(70, 72), Placement::ALIGNED)?;
        plan.run(stream, a, operands.b.view(), Output::new(d.view_mut()).plus(1.0, c), Some(workspace.workspace()))?;
        d.verify(stream, &HostMatrix::from_bytes(row.bytes(), BF16, broadcast_layout(72))?)?;
    }
    Ok(())
}

/// A and D with rows 2^30 elements apart, or 2^31 bytes if that is more, aligned and not.
fn check_huge_strides(stream: &Stream) -> Result<()> {
    let [mut a, mut d] = [(); 2].map(|()| DeviceBuffer::<u8>::zeros(stream, (1 << 34) + 4096).unwrap());
    let others = list_descriptors_per_mainloop(3, 40, 104).map(|descriptor| (descriptor, Preference::default()));
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(3, 40, 104, BF16)).chain(others) {
        let GemmDescriptor { input, output, .. } = descriptor;
        let other_alpha = if input == BF16 && descriptor.math.semiring().is_none() { 0.5 } else { 1.0 };
        for (odd, alpha) in [(0, 1.0), (0, other_alpha), (1, 1.0)] {
            let leading = (1usize << 30).max((1 << 31) / input.size()) + odd;
            let inputs = Case { alpha, seed: leading as u64, ..Case::new(descriptor) }.generate_inputs();
            let (expected, operands) =
                (inputs.compute_expected_on(stream)?.d, inputs.upload(stream, [Placement::DENSE; 6])?);
            let row_bytes = expected.bytes().len() / 3;
            for (row, bytes) in inputs.a.bytes().chunks(inputs.a.bytes().len() / 3).enumerate() {
                a.write(stream, row * leading * input.size(), bytes)?;
                d.write(stream, row * leading * output.size(), &vec![POISON; row_bytes])?;
            }
            let (a, b) = (a.view_as(input, 0, descriptor.a_layout().with_leading(leading))?, operands.b.view());
            let plan = GemmPlan::select_for(stream.device().info(), &descriptor, &preference, a, b)?;
            let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
            let target =
                Output::new(d.view_as_mut(output, 0, descriptor.d_layout().with_leading(leading))?).alpha(alpha);
            plan.run(stream, a, b, target, Some(workspace.workspace()))?;
            for (row, expected_row) in expected.bytes().chunks(row_bytes).enumerate() {
                let mut actual_row = vec![0; row_bytes];
                d.read(stream, row * leading * output.size(), &mut actual_row)?;
                ensure!(actual_row == expected_row, "row {row} differs in {}", plan.sku());
            }
        }
    }
    Ok(())
}

fn check_huge_output(stream: &Stream) -> Result<()> {
    let (m, n, k) = (66_000, 32_776, 8);
    let mut d = DeviceBuffer::<bf16>::zeros(stream, m * n)?;
    for (descriptor, preference) in list_families(stream, GemmDescriptor::new(m, n, k, BF16)) {
        let inputs = Case::new(descriptor).generate_inputs();
        let a = GuardedMatrix::new(stream, &inputs.a, Order::RowMajor, Placement::DENSE)?;
        let b = GuardedMatrix::new(stream, &inputs.weights.transposed(), Order::ColMajor, Placement::DENSE)?;
        d.fill_bytes(stream, POISON)?;
        GemmPlan::select(stream.device().info(), &descriptor, &preference)?.run(
            stream,
            a.view(),
            b.view(),
            d.matrix_mut(m, n)?,
            None,
        )?;
        for row in [0, (1 << 30) / n, (1 << 31) / n, m - 1] {
            let a = HostMatrix::from_fn(BF16, 1, k, |_, col| inputs.a.get(row, col).unwrap())?;
            let expected_row = Inputs { a, ..Case::new(descriptor.with_shape(1, n, k)).generate_inputs() }
                .compute_expected_on(stream)?
                .d;
            let mut actual_row = vec![bf16::ZERO; n];
            d.read(stream, row * n, &mut actual_row)?;
            ensure!(
                bytemuck::cast_slice::<_, u8>(&actual_row) == expected_row.bytes(),
                "row {row} differs under {preference:?}"
            );
        }
    }
    Ok(())
}

fn check_rejected_calls(stream: &Stream) -> Result<()> {
    let descriptor = GemmDescriptor::new(16, 24, 4096, BF16).with_segment(128);
    let inputs = Case::new(descriptor).generate_inputs();
    let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
    let (info, preference) = (stream.device().info(), Preference::default());
    let other_device = if info.major == 9 { DeviceInfo::A100 } else { DeviceInfo::H100 };
    let mut get_error = |info, descriptor, with_workspace| {
        let plan = GemmPlan::select(info, &descriptor, &preference).unwrap();
        operands.enqueue(stream, &plan, with_workspace).unwrap_err()
    };
    ensure!(matches!(get_error(info, descriptor, true), Error::WorkspaceTooSmall { given: 0, .. }));
    ensure!(matches!(
        get_error(info, descriptor.with_output(ElementType::F32), false),
        Error::TypeMismatch { operand: "D", .. }
    ));
    ensure!(matches!(
        get_error(info, descriptor.with_shape(16, 24, 128), false),
        Error::InvalidProblem { operand: "A", .. }
    ));
    ensure!(matches!(get_error(&other_device, descriptor, false), Error::UnsupportedCombination { .. }));
    ensure!(operands.d.buffer.to_vec(stream)?.iter().all(|&byte| byte == POISON), "a rejected call wrote to D");

    let buffer = &mut operands.d.buffer;
    let len = buffer.len();
    ensure!(buffer.view_as(BF16, 1, Layout::row_major(1, len / 2)).is_err(), "a view past the end");
    ensure!(buffer.view_as_mut(BF16, 0, Layout::row_major(2, 8).with_leading(7)).is_err(), "an overlapping output");
    ensure!(buffer.write(stream, len, &[0]).is_err() && buffer.read(stream, usize::MAX, &mut [0]).is_err());
    ensure!(matches!(Device::open(usize::MAX), Err(Error::InvalidProblem { .. })));
    Ok(())
}

fn check_out_of_memory(stream: &Stream) -> Result<()> {
    let message = DeviceBuffer::<u8>::zeros(stream, 1 << 46).unwrap_err().to_string();
    ensure!(message.contains("out of memory") && message.contains("free device memory"), "{message}");
    ensure!(DeviceBuffer::<f64>::zeros(stream, usize::MAX).is_err());
    check_case(stream, Case::new(GemmDescriptor::new(8, 8, 8, BF16)), Placement::ALIGNED)
}
