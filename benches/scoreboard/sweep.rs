//! Times the planner's candidates, to evaluate its selection and to fit its cost model.

use std::time::{Duration, Instant};

use anyhow::Result;
use gemm_bi::tuning::rank_schedules;
use gemm_bi::{GemmPlan, Preference, Schedule};

use crate::bench::{Bench, Replay, measure_median_times};

/// The GPU's clock drifts, so each group of this many candidates is timed together with the selected plan.
const GROUP_SIZE: usize = 6;
/// The minimum of many single timings is biased by noise, so the top-k candidates are timed again for this many rounds.
const TOP_K_ROUND_COUNT: usize = 3;
/// The duration of the top-k candidates' graphs. The SM assignment of overlapping kernels takes many calls to settle.
const TOP_K_MICROSECONDS: f64 = 800.0;

/// Times schedules in microseconds, normalised to `selected_time`, until `budget` is spent.
pub fn time_candidates(
    bench: &mut Bench<'_>,
    selected: &GemmPlan,
    selected_time: f64,
    preference: &Preference,
    budget: Duration,
) -> Result<Vec<(Schedule, f64)>> {
    let (device, descriptor, stream) = (bench.stream.device().info(), bench.descriptor, bench.stream);
    // Part of a rotation is enough to flush L2, and a long GEMM is insensitive to whether its weights are cached.
    let call_count =
        (bench.get_rotation_length() / 3).clamp(bench.estimate_call_count(150.0), bench.estimate_call_count(300.0));
    let top_k_call_count = bench.estimate_call_count(TOP_K_MICROSECONDS);
    let [mut group_replays, mut top_k_replays] =
        [vec![bench.capture_gemm_bi(selected, call_count)?], vec![bench.capture_gemm_bi(selected, top_k_call_count)?]];
    let mut measure_group = |replays: &mut Vec<Replay>, group: &[Schedule], call_count, round_count| {
        replays.truncate(1);
        for &schedule in group {
            let plan = GemmPlan::select(device, &descriptor, &Preference { schedule: Some(schedule), ..*preference })?;
            replays.push(bench.capture_gemm_bi(&plan, call_count)?);
        }
        let median_times = measure_median_times(stream, replays, round_count)?;
        anyhow::Ok(Vec::from_iter(
            group
                .iter()
                .zip(&median_times[1..])
                .map(|(&schedule, time)| (schedule, time / median_times[0] * selected_time)),
        ))
    };

    let (mut schedules, start) = (rank_schedules(device, &descriptor, preference)?, Instant::now());
    schedules.retain(|&schedule| Some(schedule) != selected.sku().schedule);
    let mut times = Vec::new();
    for group in schedules.chunks(GROUP_SIZE).take_while(|_| start.elapsed() < budget) {
        times.extend(measure_group(&mut group_replays, group, call_count, 1)?);
    }
    times.sort_by(|left, right| left.1.total_cmp(&right.1));
    let top_k: Vec<_> = times.drain(..times.len().min(GROUP_SIZE)).map(|(schedule, _)| schedule).collect();
    times.extend(measure_group(&mut top_k_replays, &top_k, top_k_call_count, TOP_K_ROUND_COUNT)?);
    times.extend(selected.sku().schedule.map(|schedule| (schedule, selected_time)));
    Ok(times)
}
