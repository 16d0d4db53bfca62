//! Host-side benchmarks: planning, launch overhead, and the CPU reference.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use gemm_bi::{
    Device, DeviceInfo, ElementType, GemmDescriptor, GemmPlan, Generation, Linear, Preference, Stream, WeightLayout,
};
use gemm_bi_capi::bindings::gemm_bi_run;
use gemm_bi_harness::c::check_status;
use gemm_bi_harness::case::Case;
use gemm_bi_harness::cublaslt::CublasLt;
use gemm_bi_harness::guarded::Placement;
use gemm_bi_harness::{MODES, find_gpu};

/// The timer starts after the CUDA context exists, and before any gemm-bi kernel is loaded.
fn bench_first_result(_: &mut Criterion) {
    if Device::count().is_err() {
        return eprintln!("skipping the time to the first result: there is no GPU");
    }
    let inputs = Case::new(GemmDescriptor::new(64, 768, 768, ElementType::Bf16)).generate_inputs();
    let (_context, start) = (cudarc::driver::CudaContext::new(0).unwrap(), Instant::now());
    let stream = &Stream::new(&Device::open(0).unwrap()).unwrap();
    let mut operands = inputs.upload(stream, [Placement::DENSE; 6]).unwrap();
    operands.run(&operands.select_plan(&Preference::default()).unwrap(), true).unwrap();
    stream.synchronize().unwrap();
    println!("first result: {:.1?}", start.elapsed());
}

fn bench_select(criterion: &mut Criterion) {
    let plan = |m, n| {
        GemmPlan::select(
            &DeviceInfo::H100,
            black_box(&GemmDescriptor::new(m, n, 4096, ElementType::Bf16)),
            &Preference::default(),
        )
    };
    for m in [1, 47, 777, 8192] {
        // More shapes than the thread-local plan cache holds.
        let mut widths = (2048..8192).cycle();
        criterion
            .bench_function(&format!("select/new/{m}"), |bencher| bencher.iter(|| widths.next().map(|n| plan(m, n))));
    }
    criterion.bench_function("select/repeated", |bencher| bencher.iter(|| plan(47, 4096)));
}

/// Times calls in bursts that fit the launch queue, so that GPU execution time is excluded.
fn measure_enqueue_time(criterion: &mut Criterion, name: &str, stream: &Stream, mut call: impl FnMut()) {
    const BURST_LENGTH: u64 = 100;
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|call_count| {
            let mut total = Duration::ZERO;
            for first in (0..call_count).step_by(BURST_LENGTH as usize) {
                let start = Instant::now();
                (first..call_count.min(first + BURST_LENGTH)).for_each(|_| call());
                total += start.elapsed();
                stream.synchronize().unwrap();
            }
            total
        })
    });
}

fn bench_enqueue(criterion: &mut Criterion) {
    let Ok(device) = find_gpu().unwrap() else { return eprintln!("skipping the queue benchmarks: there is no GPU") };
    let (stream, descriptor) = (&Stream::new(&device).unwrap(), GemmDescriptor::new(64, 3072, 768, ElementType::Bf16));
    let inputs = Case::new(descriptor).generate_inputs();
    let mut operands = inputs.upload(stream, [Placement::DENSE; 6]).unwrap();
    let plan = operands.select_plan(&Preference::default()).unwrap();
    measure_enqueue_time(criterion, "queue/run", stream, || operands.enqueue(stream, &plan, false).unwrap());

    let (c_plan, c_operands, raw_stream) =
        (operands.create_c_plan().unwrap(), operands.to_c().unwrap(), stream.as_raw().cast());
    measure_enqueue_time(criterion, "queue/c", stream, || {
        // SAFETY: the operands outlive the work.
        check_status(unsafe { gemm_bi_run(c_plan.0, &c_operands, std::ptr::null_mut(), 0, raw_stream) }).unwrap()
    });

    let (a, b, d, linear) = (&operands.a, &operands.b, &mut operands.d, Linear::new(WeightLayout::OutIn));
    measure_enqueue_time(criterion, "queue/linear", stream, || {
        linear.forward(stream, a.view(), b.view().transposed(), d.view_mut()).unwrap()
    });

    let cublas = CublasLt::load().unwrap();
    let mut matmul = cublas.prepare(stream, &descriptor, None, None).unwrap().unwrap();
    measure_enqueue_time(criterion, "queue/cublaslt", stream, || {
        matmul.run(stream, (&a.buffer, 0), (&b.buffer, 0), (&mut d.buffer, 0)).unwrap()
    });
}

fn bench_reference(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reference");
    group.sample_size(10).throughput(Throughput::Elements(256 * 256 * 1024));
    for (input, math) in MODES {
        let inputs = Case::new(GemmDescriptor::new(256, 256, 1024, input).with_math(math)).generate_inputs();
        group.bench_function(format!("{input}-{math}"), |bencher| {
            bencher.iter(|| inputs.compute_expected(Generation::Hopper))
        });
    }
}

criterion_group!(benches, bench_first_result, bench_select, bench_enqueue, bench_reference);
criterion_main!(benches);
