//! Benchmarks gemm-bi against cuBLASLt. `docs/performance.md` gives the method.

mod baseline;
mod bench;
mod cases;
mod fit;
mod gated;
mod sliced;
mod sweep;
mod train;
mod verify;
mod weights;

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gemm_bi::{
    Device, ElementType, Family, GemmDescriptor, GemmPlan, Kernel, Preference, Schedule, Stream, TuneOptions, tuning,
};
use gemm_bi_harness::cublaslt::CublasLt;
use gemm_bi_harness::kernels;
use gemm_bi_harness::scales::Scales;

use crate::bench::{Bench, measure_median_times};
use crate::cases::Case;
use crate::verify::SampledReference;

const ROUND_COUNT: usize = 11;
/// In a sweep, the selected plan's time only scales the candidates' times, so fewer rounds suffice.
const SWEEP_ROUND_COUNT: usize = 3;
const ROUND_MICROSECONDS: f64 = 2500.0;
/// `tune` gives one token bucket about this much of its default budget.
const TUNE_BUDGET: Duration = Duration::from_millis(50);
/// The reranker is worth keeping at this geometric mean of its speedups.
const MIN_RERANKER_SPEEDUP: f64 = 1.02;

/// Benchmarks gemm-bi against cuBLASLt. A ratio above 1 means that gemm-bi is faster.
#[derive(Parser)]
struct Arguments {
    /// A CSV file of cases to run instead of the built-in ones.
    #[arg(long, value_name = "FILE")]
    cases: Option<PathBuf>,
    /// Run only this suite. May be repeated.
    #[arg(long, value_name = "NAME")]
    suite: Vec<String>,
    /// Write the results to this CSV file.
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Launch a small kernel without PDL between calls, as a model would. Both times include it.
    #[arg(long)]
    interleave: bool,
    /// Use only this family: hopper, portable or simt.
    #[arg(long, value_parser = parse_family)]
    family: Option<Family>,
    /// Force the top-ranked schedule whose description has all these words.
    #[arg(long, value_name = "WORDS")]
    schedule: Option<String>,
    /// Autotune each case before it is timed.
    #[arg(long, conflicts_with_all = ["family", "schedule", "sweep", "once", "dry_run"])]
    tune: bool,
    /// Use the planner without its reranker network as the baseline, on the cases that the network serves.
    #[arg(long, conflicts_with_all = ["schedule", "sweep", "tune", "once"])]
    compare_reranker: bool,
    /// Also time the planner's other candidates, and write the times to this CSV file.
    #[arg(long, value_name = "FILE")]
    sweep: Option<PathBuf>,
    /// The time budget for each case's candidates, which run in order of estimated cost.
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 500)]
    sweep_budget: u64,
    /// Check each case with one call of each library, and time nothing. For profilers.
    #[arg(long)]
    once: bool,
    /// Fit the cost model to these sweeps, and print it as Rust. Needs no GPU.
    #[arg(long, value_name = "FILE", num_args = 1..)]
    fit: Vec<PathBuf>,
    /// Keep the constants that all kinds of kernel share, as when the sweeps hold only some kinds.
    #[arg(long, requires = "fit")]
    keep_shared: bool,
    /// Read the cases and print their plans for an H100. Needs no GPU.
    #[arg(long)]
    dry_run: bool,
}

fn parse_family(name: &str) -> Result<Family, &'static str> {
    Kernel::all().map(Kernel::family).find(|family| family.to_string() == name).ok_or("this build has no such family")
}

struct Scoreboard {
    stream: Stream,
    /// `None` if the baseline is the planner without its reranker.
    cublas: Option<CublasLt>,
    tune: bool,
    preference: Preference,
    schedule: Option<String>,
    interleave: bool,
    once: bool,
    results: Option<csv::Writer<File>>,
    sweep: Option<(csv::Writer<File>, Duration)>,
    /// Each suite's ratios, or Top/s where there is no baseline, in the order of the cases.
    suites: Vec<((String, &'static str), Vec<f64>)>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if !arguments.fit.is_empty() {
        return fit::fit(&arguments.fit, !arguments.keep_shared);
    }
    let mut cases = cases::read_cases(arguments.cases.as_deref())?;
    for suite in &arguments.suite {
        let known: BTreeSet<_> = cases.iter().map(|case| &case.suite).collect();
        ensure!(known.contains(suite), "there is no suite {suite:?}; there are {known:?}");
    }
    cases.retain(|case| arguments.suite.is_empty() || arguments.suite.contains(&case.suite));

    let preference = Preference { family: arguments.family, ..Preference::default() };
    let runnable = cases.iter().map(|case| Ok((case, case.descriptor()?))).collect::<Result<Vec<_>>>()?;
    ensure!(!runnable.is_empty(), "there is no case to run");
    if arguments.dry_run {
        for (case, descriptor) in runnable {
            if case.is_gated() {
                let plan = gated::select_plan(&gemm_bi::DeviceInfo::H100, descriptor, &preference)?;
                println!("{case} {}", gated::format_schedule(&plan));
                continue;
            }
            let plan = GemmPlan::select(&gemm_bi::DeviceInfo::H100, &descriptor, &preference)?;
            println!("{case} {}", plan.sku().schedule.context("the case is empty")?);
            if arguments.compare_reranker
                && let Some(schedule) =
                    tuning::select_without_correction(&gemm_bi::DeviceInfo::H100, &descriptor, &preference)?
            {
                println!("  without the reranker: {schedule}");
            }
        }
        return Ok(());
    }

    let device = Device::open(0)?;
    // A cache from GEMM_BI_TUNING_CACHE would change what is measured.
    gemm_bi::unload_tuning_cache(device.info());
    let sweep_columns = ["us", "peer_us", "schedule"];
    let mut scoreboard = Scoreboard {
        stream: Stream::new(&device)?,
        cublas: (!arguments.compare_reranker).then(CublasLt::load).transpose()?,
        tune: arguments.tune,
        preference,
        schedule: arguments.schedule,
        interleave: arguments.interleave,
        once: arguments.once,
        results: create_csv_writer(arguments.csv.as_deref(), &["ours_us", "peer", "peer_us", "ratio", "tops"])?,
        sweep: create_csv_writer(arguments.sweep.as_deref(), &sweep_columns)?
            .map(|file| (file, Duration::from_millis(arguments.sweep_budget))),
        suites: Vec::new(),
    };
    let baseline_name = match &scoreboard.cublas {
        Some(cublas) => format!("cuBLASLt {}", cublas.get_version()?),
        None => "the planner without its reranker".into(),
    };
    println!("{} with {} SMs, {baseline_name}", device.name(), device.info().sm_count);
    println!(
        "suite    op         types     math   batch     m      n     k epilogue      gemm-bi µs baseline µs  ratio   Top/s  TB/s  schedule"
    );
    for (case, descriptor) in runnable {
        let run = if case.is_gated() { Scoreboard::run_gated } else { Scoreboard::run };
        run(&mut scoreboard, case, descriptor).with_context(|| case.to_string())?;
    }
    println!("\nsuite          measure cases  geomean    worst");
    for ((suite, measure), scores) in &scoreboard.suites {
        let geomean = compute_geomean(scores);
        let min_score = scores.iter().copied().fold(f64::MAX, f64::min);
        println!("{suite:<14} {measure:<7} {:>5} {geomean:>8.3} {min_score:>8.3}", scores.len());
    }
    if arguments.compare_reranker {
        let ratios = Vec::from_iter(scoreboard.suites.into_iter().flat_map(|(_, scores)| scores));
        ensure!(!ratios.is_empty(), "the reranker serves none of these cases on this GPU");
        let (speedup, count) = (compute_geomean(&ratios), ratios.len());
        let comparison = if speedup >= MIN_RERANKER_SPEEDUP { "at least" } else { "less than" };
        println!("\nthe reranker's speedup over {count} cases is {speedup:.3}: {comparison} {MIN_RERANKER_SPEEDUP}");
    }
    Ok(())
}

fn compute_geomean(scores: &[f64]) -> f64 {
    (scores.iter().map(|score| score.ln()).sum::<f64>() / scores.len() as f64).exp()
}

fn create_csv_writer(path: Option<&Path>, measures: &[&str]) -> Result<Option<csv::Writer<File>>> {
    let Some(path) = path else { return Ok(None) };
    let writer = csv::WriterBuilder::new().has_headers(false).from_path(path);
    let mut writer = writer.with_context(|| format!("cannot write {}", path.display()))?;
    writer.write_record(cases::COLUMNS.iter().chain(measures))?;
    Ok(Some(writer))
}

/// Returns the first of `schedules` whose text contains each of the space-separated `words`.
fn find_schedule(schedules: impl IntoIterator<Item = Schedule>, words: &str) -> Result<Schedule> {
    let has_words = |schedule: &Schedule| {
        words.split_whitespace().all(|word| schedule.to_string().split(' ').any(|token| token == word))
    };
    schedules.into_iter().find(has_words).with_context(|| format!("no schedule has the words {words:?}"))
}

impl Scoreboard {
    fn run(&mut self, case: &Case, descriptor: GemmDescriptor) -> Result<()> {
        let stream = &self.stream;
        let (info, mut preference) = (stream.device().info(), self.preference);
        let analytic_schedule = match self.cublas {
            Some(_) => None,
            None => match tuning::select_without_correction(info, &descriptor, &preference)? {
                None => return Ok(()),
                schedule => schedule,
            },
        };
        if self.tune {
            let mut options = TuneOptions::default();
            (options.min_tokens, options.time_budget) = (descriptor.token_count(), TUNE_BUDGET);
            gemm_bi::tune(stream, &[descriptor], &options, |_| ControlFlow::Continue(()))?;
        }
        let bias = descriptor
            .bias
            .map(|element| kernels::generate_normal(stream, [element; 2], descriptor.batch * descriptor.n, 4))
            .transpose()?;
        let scales = case.get_scaling().map(|scaling| Scales::new(stream, &descriptor, scaling)).transpose()?;
        let create_bench = |problem| {
            Bench::new(stream, case, (problem, descriptor.input), (bias.as_ref(), scales.as_ref()), self.interleave)
        };
        let mut bench = create_bench(descriptor)?;
        if let Some(words) = &self.schedule {
            preference.schedule = Some(find_schedule(tuning::rank_schedules(info, &descriptor, &preference)?, words)?);
        }
        let plan = GemmPlan::select(info, &descriptor, &preference)?;
        // cuBLASLt has no int4, so the baseline gets the same values as int8.
        let mut baseline_descriptor = descriptor;
        if descriptor.input == ElementType::S4 {
            (baseline_descriptor.input, baseline_descriptor.b_input) = (ElementType::S8, ElementType::S8);
        }
        let mut baseline = (self.cublas.as_ref())
            .map(|cublas| cublas.prepare(stream, &baseline_descriptor, bias.as_ref(), scales.as_ref()))
            .transpose()?
            .flatten();

        let (sample, call_count) = (
            SampledReference::new(&bench)?,
            bench.estimate_call_count(ROUND_MICROSECONDS).next_multiple_of(bench.get_rotation_length()),
        );
        let mut once = bench.capture_gemm_bi(&plan, 1)?;
        sample.check_gemm_bi(&mut bench, &mut once)?;
        let mut replays = vec![bench.capture_gemm_bi(&plan, call_count)?];
        if let Some(baseline) = &mut baseline {
            let mut baseline_bench =
                (baseline_descriptor != descriptor).then(|| create_bench(baseline_descriptor)).transpose()?;
            let bench = baseline_bench.as_mut().unwrap_or(&mut bench);
            if !self.once {
                baseline::select_fastest_heuristic(bench, baseline)?;
            }
            let mut once = bench.capture_baseline(baseline, 1)?;
            sample.check_baseline(bench, &mut once)?;
            replays.push(bench.capture_baseline(baseline, call_count.next_multiple_of(bench.get_rotation_length()))?);
        }
        if analytic_schedule.is_some() {
            let plan = GemmPlan::select(info, &descriptor, &Preference { schedule: analytic_schedule, ..preference })?;
            replays.push(bench.capture_gemm_bi(&plan, call_count)?);
        }
        if self.once {
            return Ok(());
        }
        let times = measure_median_times(
            stream,
            &mut replays,
            if self.sweep.is_some() { SWEEP_ROUND_COUNT } else { ROUND_COUNT },
        )?;

        let (gemm_bi_time, baseline_time) = (times[0], times.get(1).copied());
        if let Some((file, budget)) = &mut self.sweep {
            for (schedule, time) in sweep::time_candidates(&mut bench, &plan, gemm_bi_time, &self.preference, *budget)?
            {
                file.serialize((
                    case,
                    format_fixed(Some(time), 3),
                    format_fixed(baseline_time, 3),
                    schedule.to_string(),
                ))?;
            }
            file.flush()?;
        }
        let schedule = plan.sku().schedule.context("the case is empty")?;
        self.report(case, [descriptor.flops(), bench.count_bytes()], &times, &schedule.to_string())
    }

    /// Prints and records the times of one call, which has these `flops` and moves these `bytes`.
    fn report(&mut self, case: &Case, [flops, bytes]: [f64; 2], times: &[f64], schedule: &str) -> Result<()> {
        let (gemm_bi_time, baseline_time) = (times[0], times.get(1).copied());
        let (ratio, tops) =
            (baseline_time.map(|baseline_time| baseline_time / gemm_bi_time), flops / gemm_bi_time / 1e6);
        let bandwidth = bytes / gemm_bi_time / 1e6;
        println!(
            "{case} {gemm_bi_time:>11.2} {:>11} {:>6} {tops:>7.1} {bandwidth:>5.2}  {schedule}",
            format_fixed(baseline_time, 2),
            format_fixed(ratio, 3)
        );
        if let Some(results) = &mut self.results {
            let name = baseline_time.map_or("none", |_| if self.cublas.is_some() { "cublaslt" } else { "analytic" });
            results.serialize((
                case,
                format_fixed(Some(gemm_bi_time), 3),
                name,
                format_fixed(baseline_time, 3),
                format_fixed(ratio, 4),
                format_fixed(Some(tops), 3),
            ))?;
            results.flush()?;
        }
        let key = (case.suite.clone(), if ratio.is_some() { "ratio" } else { "tops" });
        match self.suites.iter_mut().find(|(known, _)| *known == key) {
            Some((_, scores)) => scores.push(ratio.unwrap_or(tops)),
            None => self.suites.push((key, vec![ratio.unwrap_or(tops)])),
        }
        Ok(())
    }
}

fn format_fixed(value: Option<f64>, digits: usize) -> String {
    value.map_or(String::new(), |value| format!("{value:.digits$}"))
}
