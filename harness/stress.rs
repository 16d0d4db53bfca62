//! A stress test: many threads, each with a stream, run concurrently with a background load.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaContext;
use gemm_bi::{Device, DeviceBuffer, GemmDescriptor, Linear, Preference, Ragged, Stream, WeightLayout};

use crate::case::{Case, Inputs};
use crate::guarded::Placement;
use crate::{kernels, list_all_modes};

const THREAD_COUNT: usize = 8;
/// The allowed growth of the driver's memory and the scratch pool after every kernel is loaded.
const MAX_GROWTH_BYTES: usize = 64 << 20;

/// Generates problems in every mode, with shapes for small M, clusters, packing, split-K, batches and groups.
fn generate_problems() -> Vec<Inputs> {
    let list_shapes = |layer: GemmDescriptor| {
        let grouped = layer.with_shape(200, 136, 256).with_groups(5, Ragged::M);
        let descriptors = [
            layer.with_shape(3, 1024, 1024),
            layer.with_shape(264, 264, 512),
            layer.with_shape(33, 70, 1000).with_segment(256),
            layer.with_shape(40, 40, 136).with_batch(9),
            grouped,
        ];
        descriptors.into_iter().filter(|descriptor| descriptor.validate().is_ok())
    };
    let layers = list_all_modes().into_iter().map(|(input, math)| GemmDescriptor::new(0, 0, 0, input).with_math(math));
    layers.flat_map(list_shapes).map(|descriptor| Case::with_all_operands(descriptor).generate_inputs()).collect()
}

/// Runs `gemm_count` GEMMs that cycle through `problems`, through plans and `Linear`, and compares every result.
fn run_worker(device: &Device, problems: &[&Inputs], gemm_count: usize) -> Result<()> {
    let (stream, mut prepared) = (&Stream::new(device)?, Vec::new());
    for inputs in problems {
        let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
        let plan = operands.select_plan(&Preference::default())?;
        operands.run_and_verify(&plan, true, &inputs.compute_expected_on(stream)?)?;
        prepared.push((operands.d.buffer.to_vec(stream)?, operands, plan));
    }
    for iteration in 0..gemm_count {
        let (expected, operands, plan) = &mut prepared[iteration % problems.len()];
        operands.poison_outputs()?;
        if (iteration / problems.len()).is_multiple_of(2) {
            operands.enqueue(stream, plan, true)?;
        } else {
            let (([a, b], output, _), GemmDescriptor { math, segment, .. }) =
                (operands.get_arguments(), *plan.descriptor());
            Linear::new(WeightLayout::InOut).with_math(math).with_segment(segment).forward(stream, a, b, output)?;
        }
        ensure!(
            operands.d.buffer.to_vec(stream)? == *expected,
            "iteration {iteration} changed the bits of {}",
            plan.sku()
        );
    }
    Ok(())
}

fn run_workers(device: &Device, problems: &[Inputs], gemm_count: usize) -> Result<()> {
    let (done, stream) = (&AtomicBool::new(false), Stream::new(device)?);
    let mut traffic = DeviceBuffer::zeros(&stream, 64 << 20)?;
    std::thread::scope(|scope| {
        let background = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                (0..4).try_for_each(|_| kernels::launch_background_load(&stream, &mut traffic, 200))?;
                stream.synchronize()?;
            }
            anyhow::Ok(())
        });
        let workers = Vec::from_iter((0..THREAD_COUNT).map(|thread_index| {
            let local_problems = Vec::from_iter(problems.iter().skip(thread_index).step_by(THREAD_COUNT));
            scope.spawn(move || run_worker(device, &local_problems, gemm_count.div_ceil(THREAD_COUNT)))
        }));
        let outcomes = Vec::from_iter(workers.into_iter().map(|worker| worker.join()));
        done.store(true, Ordering::Relaxed);
        outcomes
            .into_iter()
            .chain([background.join()])
            .try_for_each(|outcome| outcome.ok().context("a thread panicked")?)
    })
}

/// Returns the growth of device memory in bytes, which is accurate only if nothing else uses the GPU.
pub fn run(device: &Device, gemm_count: usize) -> Result<usize> {
    let (problems, context) = (generate_problems(), CudaContext::new(device.ordinal() as usize)?);
    run_workers(device, &problems, 4 * problems.len())?;
    let (free_bytes_before, _) = context.mem_get_info()?;
    run_workers(device, &problems, gemm_count)?;
    let growth_bytes = free_bytes_before.saturating_sub(context.mem_get_info()?.0);
    ensure!(growth_bytes <= MAX_GROWTH_BYTES, "device memory grew by {growth_bytes} bytes");
    Ok(growth_bytes)
}
