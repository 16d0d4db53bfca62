//! Batch invariance: a row or column has the same bits whatever else is in the GEMM.

use std::ops::Range;

use anyhow::{Context, Result};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{ElementType, GemmDescriptor, Layout, Linear, Order, Output, Stream, WeightLayout};
use gemm_bi_harness::MODES;
use gemm_bi_harness::case::{Case, Operands};
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};

use crate::Suite;

const MAX_ROWS: usize = 16_384;
const LARGE_BATCH_SIZES: [usize; 12] = [513, 640, 777, 1024, 1500, 2048, 3000, 4096, 6001, 8192, 12_345, MAX_ROWS];

pub(crate) fn add_tests(suite: &mut Suite) {
    let layer = |n, k| GemmDescriptor::new(MAX_ROWS, n, k, ElementType::Bf16).with_bias(ElementType::Bf16);
    let mut layers = vec![
        ("large_n".into(), Case::new(layer(2048, 2048))),
        ("large_n_f32".into(), Case::new(layer(2048, 2048).with_output(ElementType::F32))),
        ("small_n_f32".into(), Case::new(layer(32, 2880).with_output(ElementType::F32))),
        ("segmented".into(), Case::new(layer(200, 1100).with_segment(256))),
    ];
    for (input, math) in MODES {
        // dX is the forward pass of the other weight layout. Adjacent rows hold NaNs and infinities.
        for (pass, b_order) in [("forward", Order::ColMajor), ("dx", Order::RowMajor)] {
            let descriptor =
                GemmDescriptor::new(MAX_ROWS, 264, 520, input).with_math(math).with_output(input.accumulator());
            let case = Case::new(descriptor.with_orders(Order::RowMajor, b_order, Order::RowMajor));
            layers.push((format!("{input}_{math}_{pass}"), Case { distribution: Distribution::Special, ..case }));
        }
    }
    for (name, case) in layers {
        suite.add(format!("invariance::rows::{name}"), move |stream| check_rows(stream, case));
    }
    for (input, math) in MODES {
        let descriptor = GemmDescriptor::new(45, 4096, 1024, input).with_math(math).with_bias(input);
        suite.add(format!("invariance::columns::{input}_{math}"), move |stream| {
            check_columns(stream, Case::new(descriptor))
        });
    }
}

/// Runs a slice of the layer through `Linear`, and compares it with the same slice of `full_result`.
fn check_slice(
    stream: &Stream,
    case: &Case,
    operands: &Operands<'_>,
    full_result: &HostMatrix<'_>,
    rows: Range<usize>,
    cols: Range<usize>,
) -> Result<()> {
    let descriptor = &case.descriptor;
    let placement = Placement { guard: 512, ..Placement::DENSE };
    let mut y =
        GuardedMatrix::poisoned(stream, descriptor.output, Layout::row_major(rows.len(), cols.len()), placement)?;
    let mut output = Output::new(y.view_mut());
    if let Some(bias) = &operands.bias {
        output = output.bias(bias.view().cols(cols.clone())?);
    }
    let linear = Linear::new(WeightLayout::OutIn).with_math(descriptor.math).with_segment(descriptor.segment);
    let (x, b) = (operands.a.view().rows(rows.clone())?, operands.b.view().cols(cols.clone())?);
    match descriptor.b_order {
        Order::ColMajor => linear.forward(stream, x, b.transposed(), output)?,
        Order::RowMajor => linear.backward_dx(stream, x, b, output)?,
    }
    y.verify(stream, &full_result.part(rows.clone(), cols.clone())?)
        .with_context(|| format!("rows {rows:?}, columns {cols:?}"))
}

fn check_rows(stream: &Stream, case: Case) -> Result<()> {
    let inputs = case.generate_inputs();
    let (expected, operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::DENSE; 6])?);
    for m in (1..=512).chain(LARGE_BATCH_SIZES) {
        // The batches overlap at varying offsets, so each row is computed at many indices.
        let first = (m * 37 % 101).min(MAX_ROWS - m);
        check_slice(stream, &case, &operands, &expected.d, first..first + m, 0..case.descriptor.n)?;
    }
    Ok(())
}

fn check_columns(stream: &Stream, case: Case) -> Result<()> {
    let inputs = case.generate_inputs();
    let (expected, operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::DENSE; 6])?);
    for n in [1, 2, 7, 8, 24, 63, 64, 129, 256, 512, 1000, 1024, 2048, 4096] {
        for first in [0, (4096 - n) / 3, 4096 - n] {
            check_slice(stream, &case, &operands, &expected.d, 0..case.descriptor.m, first..first + n)?;
        }
    }
    Ok(())
}
