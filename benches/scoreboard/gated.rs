//! The epilogue `swiglu`: a gated GEMM on stacked weights, against cuBLASLt and one elementwise kernel.

use anyhow::{Context, Result, ensure};
use gemm_bi::reference;
use gemm_bi::{
    Activation, DeviceBuffer, DeviceInfo, ElementType, GemmDescriptor, MlpEpilogue, MlpInputs, MlpPlan, Output,
    Preference,
};
use gemm_bi_harness::case::get_generation;
use gemm_bi_harness::cublaslt::Matmul;
use gemm_bi_harness::guarded::POISON;
use gemm_bi_harness::mlp::launch_baseline_swiglu;

use crate::baseline::select_fastest_heuristic;
use crate::bench::{Bench, Replay, RotatingMatrix, measure_median_times};
use crate::cases::Case;
use crate::verify::{gather_rows, select_indices};
use crate::{ROUND_COUNT, ROUND_MICROSECONDS, Scoreboard, find_schedule};

/// The rows, and the columns, that are checked against the reference.
const SAMPLE_EXTENT: usize = 16;

pub fn check_case(case: &Case) -> Result<()> {
    let stacked = case.descriptor()?;
    ensure!(!case.is_dw() && !case.op.ends_with("dx"), "op {:?} has no epilogue \"swiglu\"", case.op);
    ensure!(case.get_scaling().is_none(), "the epilogue \"swiglu\" takes no scales");
    ensure!(stacked.input != ElementType::F64, "the epilogue \"swiglu\" has no baseline for f64");
    ensure!(stacked.n.is_multiple_of(2), "n is {}, but must be even: it counts gate and up together", stacked.n);
    select_plan(&DeviceInfo::H100, stacked, &Preference::default()).map(drop)
}

pub fn select_plan(device: &DeviceInfo, stacked: GemmDescriptor, preference: &Preference) -> Result<MlpPlan> {
    let descriptor = stacked.with_shape(stacked.m, stacked.n / 2, stacked.k).with_activation(Activation::Silu);
    Ok(MlpPlan::select(device, &descriptor, MlpEpilogue::Gate, preference)?)
}

pub fn format_schedule(plan: &MlpPlan) -> String {
    plan.fused_schedule().map_or("composed".into(), |schedule| schedule.to_string())
}

/// `bench.d` is the baseline's intermediate result.
struct GatedBench<'a> {
    bench: Bench<'a>,
    descriptor: GemmDescriptor,
    output: RotatingMatrix,
    workspace: DeviceBuffer<u8>,
}

impl GatedBench<'_> {
    fn capture_gemm_bi(&mut self, plan: &MlpPlan, call_count: usize) -> Result<Replay> {
        let n = self.descriptor.n;
        self.bench.capture(call_count, |Bench { a, b, offsets, .. }, stream, call_index| {
            let (b, output) = (b.view(call_index)?, Output::new(self.output.view_mut(0)?));
            let output = offsets.iter().map(|(_, offsets)| offsets.row()).fold(output, Output::offsets);
            let inputs = MlpInputs::gate(a.view(0)?, b.cols(0..n)?, b.cols(n..2 * n)?);
            Ok(plan.run(stream, inputs, output, Some(self.workspace.workspace()))?)
        })
    }

    fn capture_baseline(&mut self, matmul: &mut Matmul<'_>, call_count: usize) -> Result<Replay> {
        self.bench.capture(call_count, |Bench { a, b, d, .. }, stream, call_index| {
            matmul.run(stream, (&a.buffer, 0), (&b.buffer, b.get_offset(call_index)), (&mut d.buffer, 0))?;
            launch_baseline_swiglu(stream, &self.descriptor, &d.buffer, &mut self.output.buffer)
        })
    }

    /// Compares a sample of the last GEMM that has rows with the reference. The replay must be a single call.
    fn check(&mut self, replay: &mut Replay, library_name: &str, is_match: impl Fn(f64, f64) -> bool) -> Result<()> {
        let (Bench { stream, a, b, offsets, .. }, output) = (&self.bench, &mut self.output);
        let GemmDescriptor { m, n, k, batch, .. } = self.descriptor;
        output.buffer.fill_bytes(stream, POISON)?;
        replay.graph.launch(stream)?;
        let groups = offsets.iter().flat_map(|(ends, _)| reference::groups(ends, m).enumerate());
        let (index, tokens) = groups.filter(|(_, tokens)| !tokens.is_empty()).last().unwrap_or((batch - 1, 0..m));
        let rows = Vec::from_iter(select_indices(tokens.len(), SAMPLE_EXTENT).iter().map(|row| tokens.start + row));
        let cols = select_indices(n, SAMPLE_EXTENT);
        let [gate, up] = [0, n].map(|offset| {
            let cols = Vec::from_iter(cols.iter().map(|col| offset + col));
            gather_rows(stream, &b.buffer, (b.element, b.layout.transposed()), index, &cols, 0..k)
        });
        let expected = reference::mlp_gemm(
            get_generation(stream)?,
            &self.descriptor.with_shape(rows.len(), cols.len(), k).with_batch(1),
            MlpEpilogue::Gate,
            [
                &gather_rows(stream, &a.buffer, (a.element, a.layout), index, &rows, 0..k)?,
                &gate?.transposed(),
                &up?.transposed(),
            ],
            None,
        )?;
        let result = gather_rows(stream, &output.buffer, (output.element, output.layout), index, &rows, 0..n)?;
        for (i, row) in rows.iter().enumerate() {
            for (j, col) in cols.iter().enumerate() {
                let (actual, expected) =
                    result.get(i, *col).zip(expected.d.get(i, j)).context("the sample is outside D")?;
                ensure!(
                    is_match(actual, expected),
                    "{library_name} computed {actual} at ({index}, {row}, {col}), expected {expected}"
                );
            }
        }
        Ok(())
    }
}

impl Scoreboard {
    pub fn run_gated(&mut self, case: &Case, stacked: GemmDescriptor) -> Result<()> {
        // The reranker is compared only on ordinary GEMMs.
        let Some(cublas) = &self.cublas else { return Ok(()) };
        let (stream, info) = (&self.stream, self.stream.device().info());
        let mut plan = select_plan(info, stacked, &self.preference)?;
        if let Some(words) = &self.schedule {
            let schedule = Some(find_schedule(plan.list_fused_schedules(), words)?);
            plan = select_plan(info, stacked, &Preference { schedule, ..self.preference })?;
        }
        let descriptor = *plan.descriptor();
        let mut gated = GatedBench {
            bench: Bench::new(stream, case, (stacked, stacked.input), (None, None), self.interleave)?,
            descriptor,
            output: RotatingMatrix::new(stream, [descriptor.output; 2], descriptor.d_layout(), false, 3)?,
            workspace: DeviceBuffer::zeros(stream, plan.workspace_size())?,
        };
        let call_count =
            gated.bench.estimate_call_count(ROUND_MICROSECONDS).next_multiple_of(gated.bench.get_rotation_length());
        let mut once = gated.capture_gemm_bi(&plan, 1)?;
        gated.check(&mut once, "gemm-bi", |actual, expected| actual.to_bits() == expected.to_bits())?;
        let mut replays = vec![gated.capture_gemm_bi(&plan, call_count)?];
        if let Some(baseline) = &mut cublas.prepare(stream, &stacked, None, None)? {
            if !self.once {
                select_fastest_heuristic(&mut gated.bench, baseline)?;
            }
            // Both factors have a standard deviation of √k.
            let tolerance = 0.01 * stacked.k as f64;
            let mut once = gated.capture_baseline(baseline, 1)?;
            gated.check(&mut once, "the baseline", |actual, expected| {
                actual == expected || (actual - expected).abs() <= tolerance + 0.02 * expected.abs()
            })?;
            replays.push(gated.capture_baseline(baseline, call_count)?);
        }
        if self.once {
            return Ok(());
        }
        let times = measure_median_times(stream, &mut replays, ROUND_COUNT)?;
        // D has half of the stacked GEMM's columns.
        let bytes = gated.bench.count_bytes() - gated.output.buffer.len() as f64;
        self.report(case, [stacked.flops(), bytes], &times, &format_schedule(&plan))
    }
}
