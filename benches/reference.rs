//! The CPU reference's speed for each core, in GFLOP/s of the CPU time of all its threads.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use gemm_bi::reference::{self, Epilogue};
use gemm_bi::{GemmDescriptor, Generation, MathMode};
use gemm_bi_harness::case::Case;
use gemm_bi_harness::{FIXED_POINT_MODES, MODES};

fn get_process_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn bench_reference(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reference_per_core");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for (input, math) in MODES.into_iter().chain(FIXED_POINT_MODES) {
        let size = if math == MathMode::FixedPoint { 1024 } else { 512 };
        let descriptor = GemmDescriptor::new(size, size, 4 * size, input).with_math(math);
        group.throughput(Throughput::Elements(descriptor.flops() as u64));
        let generations = [Generation::Hopper, Generation::Ampere];
        for &generation in &generations[..if math.follows_generation() { 2 } else { 1 }] {
            group.bench_function(format!("{math}/{input}/{generation:?}"), |bencher| {
                let inputs = Case::new(descriptor).generate_inputs();
                let (a, b) = (&inputs.a, &inputs.weights.transposed());
                bencher.iter_custom(|iteration_count| {
                    let start = get_process_cpu_time();
                    for _ in 0..iteration_count {
                        reference::gemm(generation, &descriptor, a, b, &Epilogue::default()).unwrap();
                    }
                    get_process_cpu_time() - start
                });
            });
        }
    }
}

criterion_group!(benches, bench_reference);
criterion_main!(benches);
