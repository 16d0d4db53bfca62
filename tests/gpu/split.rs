//! The Split mode: its special values, its pieces, and its error compared with SGEMM's.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use gemm_bi::ElementType::{Bf16, F32, F64};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{
    DeviceBuffer, GemmDescriptor, GemmPlan, Layout, Linear, MathMode, Order, Preference, Stream, WeightLayout,
};
use gemm_bi_harness::case::{Case, Inputs};
use gemm_bi_harness::cublaslt::CublasLt;
use gemm_bi_harness::data::Distribution;
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use gemm_bi_harness::sampling::ORDERS;
use gemm_bi_harness::sweep::list_schedules;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::numerics::check_every_kernel;
use crate::{Suite, has_cublas_on_hopper};

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add("split::every_pair_of_special_values", check_special_pairs);
    suite.add("split::pieces_give_the_same_bits", check_pieces);
    suite.add("split::small_m_under_every_intra_block_split_k_schedule", check_small_m);
    suite.add_if("split::error_is_at_most_sgemms", has_cublas_on_hopper, check_error_against_sgemm);
}

fn build_descriptor(m: usize, n: usize, k: usize) -> GemmDescriptor {
    GemmDescriptor::new(m, n, k, F32).with_math(MathMode::Split)
}

/// Ties of each piece, among subnormals, ordinary values, the largest ones, infinities and NaNs.
fn check_special_pairs(stream: &Stream) -> Result<()> {
    let highs = [0, 0x0001, 0x007F, 0x0080, 0x0880, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FFF];
    let lows = [0, 1, 0x0080, 0x7FFF, 0x8000, 0x8001, 0xFFFF];
    let bits = |row: usize| (row as u64 % 2) << 31 | highs[row / 2 % 10] << 16 | lows[row / 20];
    let column = HostMatrix::from_bits(F32, Layout::row_major(140, 1), |_, row, _| bits(row))?;
    check_every_kernel(
        stream,
        &Inputs { a: column.clone(), weights: column, ..Case::new(build_descriptor(140, 140, 1)).generate_inputs() },
    )
}

/// Covers block tiles of one warp tile and of many, with and without K folded into spare MMA rows. K ends inside a
/// partial sum, a stage or a pipeline phase, or reuses the partial sums' slots many times.
fn check_small_m(stream: &Stream) -> Result<()> {
    let huge_stride = Placement { padding: 1 << 23, ..Placement::ALIGNED };
    let mut tested_tile_rows = BTreeSet::new();
    for (m, k, segment, a) in [
        (1, 64, 128, Placement::ALIGNED),
        (1, 768, 32_768, Placement::DENSE),
        (1, 1091, 384, Placement::MISALIGNED),
        (1, 20_004, 32_768, Placement::ALIGNED),
        (2, 200, 32_768, Placement::UNGUARDED),
        (2, 2880, 1152, Placement::ALIGNED),
        (3, 1024, 32_768, huge_stride),
        (4, 9000, 4096, Placement::ODD_STRIDE),
        (19, 4100, 32_768, Placement::ALIGNED),
    ] {
        for (b_order, (d_order, distribution)) in ORDERS.into_iter().flat_map(|b_order| {
            ORDERS.into_iter().zip([Distribution::Normal, Distribution::Special]).map(move |rest| (b_order, rest))
        }) {
            let descriptor =
                build_descriptor(m, 77, k).with_segment(segment).with_orders(Order::RowMajor, b_order, d_order);
            let inputs = Case { distribution, ..Case::with_all_operands(descriptor) }.generate_inputs();
            let mut placements = [Placement::ALIGNED; 6];
            placements[0] = a;
            let (expected, mut operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, placements)?);
            // Fewer SMs make the planner choose more rows for each tile.
            for max_sms in [None, Some(4), Some(1)] {
                let preference = Preference { max_sms, ..Preference::default() };
                let candidates = list_schedules(stream, &inputs.case, &preference)?;
                for schedule in candidates.into_iter().filter(|schedule| schedule.kernel.to_string().ends_with("-deep"))
                {
                    let plan = operands.select_plan(&Preference { schedule: Some(schedule), ..preference })?;
                    operands.run_and_verify(&plan, true, &expected)?;
                    tested_tile_rows.insert(schedule.tile_rows);
                }
            }
        }
    }
    ensure!(
        tested_tile_rows.is_superset(&[2, 6, 8, 10, 16, 20, 24, 64, 80].into()),
        "only tiles of {tested_tile_rows:?} rows ran"
    );
    Ok(())
}

fn check_pieces(stream: &Stream) -> Result<()> {
    for (b_order, batch, placement) in
        ORDERS.into_iter().flat_map(|order| [(order, 1, Placement::ALIGNED), (order, 3, Placement::MISALIGNED)])
    {
        let descriptor =
            build_descriptor(150, 203, 300).with_batch(batch).with_orders(Order::RowMajor, b_order, Order::RowMajor);
        let inputs = Case { distribution: Distribution::Special, ..Case::new(descriptor) }.generate_inputs();
        let mut placements = [Placement::ALIGNED; 6];
        placements[1] = placement;
        let (expected, mut operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, placements)?);
        let layout = operands.b.view().layout().pieces();
        let mut pieces = DeviceBuffer::<gemm_bi::bf16>::zeros(stream, layout.span().context("too large")?)?;
        gemm_bi::split(stream, operands.b.view(), pieces.view_as_mut(Bf16, 0, layout)?)?;

        let mut saves_a_pack = false;
        for schedule in list_schedules(stream, &inputs.case, &Preference::default())?
            .into_iter()
            .filter(|schedule| schedule.cluster == [1, 1])
        {
            let (a, b) = (operands.a.view(), operands.b.view().with_pieces(pieces.view(0, layout)?));
            let preference =
                Preference { schedule: Some(gemm_bi::Schedule { packs: true, ..schedule }), ..Preference::default() };
            let plan = GemmPlan::select_for(stream.device().info(), &descriptor, &preference, a, b)?;
            saves_a_pack |= plan.workspace_size() < operands.select_plan(&preference)?.workspace_size();
            let mut d = GuardedMatrix::poisoned(stream, F32, descriptor.d_layout(), Placement::ALIGNED)?;
            let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
            plan.run(stream, a, b, d.view_mut(), Some(workspace.workspace()))?;
            d.verify(stream, &expected.d).with_context(|| schedule.to_string())?;
        }
        ensure!(saves_a_pack == stream.device().info().sm90_kernels);
        let weights = operands.b.view().with_pieces(pieces.view(0, layout)?).transposed();
        Linear::new(WeightLayout::OutIn).with_math(MathMode::Split).forward(
            stream,
            operands.a.view(),
            weights,
            operands.d.view_mut(),
        )?;
        operands.verify(&expected)?;
    }
    Ok(())
}

/// Compares relative Frobenius errors. The f64 kernels give the exact result.
fn check_error_against_sgemm(stream: &Stream) -> Result<()> {
    const SIZE: usize = 2048;
    type Sampler = fn(&mut ChaCha8Rng) -> f32;
    let normal: Sampler = |rng| (0..4).map(|_| rng.random_range(-1.0..1.0)).sum();
    let distributions: [(&str, Sampler); 3] = [
        ("normal", normal),
        ("positive", |rng| rng.random()),
        ("wide", |rng| rng.random_range(-1.0..1.0) * rng.random_range(-20.0..20f32).exp2()),
    ];
    let (cublas, linear) = (CublasLt::load()?, Linear::new(WeightLayout::OutIn));
    for (name, sample) in distributions {
        let mut values = vec![0f32; 2 * SIZE * 65_536];
        values.par_chunks_mut(65_536).enumerate().for_each(|(seed, values)| {
            let mut rng = ChaCha8Rng::seed_from_u64(seed as u64);
            values.fill_with(|| sample(&mut rng));
        });
        let f32_values = DeviceBuffer::<u8>::from_slice(stream, bytemuck::cast_slice(&values))?;
        let f64_values =
            DeviceBuffer::from_slice(stream, &Vec::from_par_iter(values.par_iter().map(|&value| f64::from(value))))?;
        let (mut exact, mut d) =
            (DeviceBuffer::<f64>::zeros(stream, SIZE * SIZE)?, DeviceBuffer::<u8>::zeros(stream, 4 * SIZE * SIZE)?);
        for k in [256, 1024, 4096, 16_384, 65_536] {
            let (operand, result) = (Layout::row_major(SIZE, k), Layout::row_major(SIZE, SIZE));
            linear.forward(
                stream,
                f64_values.view_as(F64, 0, operand)?,
                f64_values.view(SIZE * k, operand)?,
                exact.view_mut(0, result)?,
            )?;
            let exact = exact.to_vec(stream)?;
            let measure_error = |d: &DeviceBuffer<u8>| {
                let actual: Vec<f32> = bytemuck::pod_collect_to_vec(&d.to_vec(stream)?);
                let squares = actual.iter().zip(&exact).map(|(&actual, exact)| (f64::from(actual) - exact).powi(2));
                anyhow::Ok((squares.sum::<f64>() / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt())
            };
            let mut sgemm =
                cublas.prepare(stream, &GemmDescriptor::new(SIZE, SIZE, k, F32), None, None)?.context("no SGEMM")?;
            sgemm.run(stream, (&f32_values, 0), (&f32_values, SIZE * k), (&mut d, 0))?;
            let sgemm_error = measure_error(&d)?;
            let [split, strict, tf32] = [MathMode::Split, MathMode::Strict, MathMode::Tf32].map(|math| {
                let (x, w) = (f32_values.view_as(F32, 0, operand)?, f32_values.view_as(F32, SIZE * k, operand)?);
                linear.with_math(math).forward(stream, x, w, d.view_as_mut(F32, 0, result)?)?;
                measure_error(&d)
            });
            let split = split?;
            println!(
                "{name} K={k}: split {split:.1e}, SGEMM {sgemm_error:.1e}, strict {:.1e}, tf32 {:.1e}",
                strict?, tf32?
            );
            ensure!(split <= sgemm_error, "{name} data with K = {k}: {split:e} against {sgemm_error:e}");
        }
    }
    Ok(())
}
