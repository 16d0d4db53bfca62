//! Selects the fastest of cuBLASLt's heuristics.

use anyhow::Result;
use gemm_bi_harness::cublaslt::Matmul;

use crate::bench::{Bench, measure_median_times};

const ROUND_COUNT: usize = 3;
const ROUND_MICROSECONDS: f64 = 800.0;

/// Leaves the fastest selected in `matmul`. These times are discarded, since the minimum of many is biased by noise.
pub fn select_fastest_heuristic(bench: &mut Bench<'_>, matmul: &mut Matmul<'_>) -> Result<()> {
    let call_count = bench.estimate_call_count(ROUND_MICROSECONDS).next_multiple_of(bench.get_rotation_length());
    let (mut indices, mut replays) = (Vec::new(), Vec::new());
    for index in 0..matmul.get_heuristic_count() {
        matmul.heuristic_index = index;
        match bench.capture_baseline(matmul, call_count) {
            Ok(replay) => {
                indices.push(index);
                replays.push(replay);
            }
            Err(error) if index > 0 => eprintln!("skipping cuBLASLt's heuristic {index}: {error}"),
            Err(error) => return Err(error),
        }
    }
    let times = measure_median_times(bench.stream, &mut replays, ROUND_COUNT)?;
    let fastest = indices.into_iter().zip(times).min_by(|left, right| left.1.total_cmp(&right.1));
    matmul.heuristic_index = fastest.map_or(0, |(index, _)| index);
    Ok(())
}
