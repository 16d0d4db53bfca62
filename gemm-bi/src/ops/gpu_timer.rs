//! Times schedules as a model runs them: in a graph, on weights that are not in L2, with another kernel between calls.

use std::time::{Duration, Instant};

use super::plan::GemmPlan;
use super::timing_operands::TimingOperands;
use crate::cuda::device::Device;
use crate::cuda::event::Event;
use crate::cuda::graph::Graph;
use crate::cuda::stream::Stream;
use crate::planner::preference::Preference;
use crate::planner::tuner::{Timer, Trial};
use crate::problem::error::Result;

/// A shorter graph's time is dominated by its launch.
const MIN_GRAPH_MICROSECONDS: f32 = 200.0;
/// A graph stops short of a whole rotation at this duration. So long a GEMM barely depends on what L2 holds.
const MAX_GRAPH_MICROSECONDS: f32 = 800.0;

pub(super) struct GpuTimer {
    /// Those of the last trial's layer.
    operands: Option<TimingOperands>,
    stream: Stream,
    start: Instant,
}

impl GpuTimer {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { operands: None, stream: Stream::new(device)?, start: Instant::now() })
    }
}

fn count_calls(microseconds_per_call: f32, rotation_length: usize) -> usize {
    let count_calls_in = |microseconds: f32| (microseconds / microseconds_per_call).ceil().max(1.0) as usize;
    let min_count = count_calls_in(MIN_GRAPH_MICROSECONDS);
    min_count.next_multiple_of(rotation_length).min(count_calls_in(MAX_GRAPH_MICROSECONDS))
}

impl Timer for GpuTimer {
    fn measure_times(&mut self, trial: &Trial<'_>) -> Result<Vec<Vec<f64>>> {
        let (stream, device) = (&self.stream, self.stream.device());
        // The previous layer's memory is freed before this one's is allocated.
        let reused = self.operands.take().filter(|operands| operands.largest_descriptor == trial.largest_descriptor);
        let operands =
            self.operands.insert(reused.map_or_else(|| TimingOperands::new(stream, &trial.largest_descriptor), Ok)?);

        let select_plan = |&schedule| {
            let preference = Preference { schedule: Some(schedule), ..Preference::default() };
            GemmPlan::select(device.info(), &trial.descriptor, &preference)
        };
        let plans = trial.schedules.iter().map(select_plan).collect::<Result<Vec<_>>>()?;
        operands.prepare(stream, &trial.descriptor, plans.iter().map(GemmPlan::workspace_size).max().unwrap_or(0))?;
        let call_count = count_calls(trial.estimated_microseconds, operands.get_rotation_length());
        let capture_graph = |plan| {
            Graph::capture(device, |stream| {
                (0..call_count).try_for_each(|index| operands.enqueue_call(stream, plan, index))
            })
        };
        let mut graphs = plans.iter().map(capture_graph).collect::<Result<Vec<_>>>()?;

        // A graph's first launch also uploads it.
        graphs.iter_mut().try_for_each(|graph| graph.launch(stream))?;
        let mut events = vec![Event::record(stream)?];
        for _ in 0..trial.round_count {
            for graph in &mut graphs {
                graph.launch(stream)?;
                events.push(Event::record(stream)?);
            }
        }
        let mut times = vec![Vec::new(); graphs.len()];
        for (index, [start, end]) in events.array_windows().enumerate() {
            times[index % graphs.len()].push(end.since(start)?.as_secs_f64());
        }
        Ok(times)
    }

    fn get_elapsed_time(&self) -> Duration {
        self.start.elapsed()
    }
}
