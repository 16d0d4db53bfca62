//! The differential fuzzer, and the stress test.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gemm_bi::{Device, Kernel, Stream};
use gemm_bi_harness::{fuzz, stress};

/// The run stops after this many failures.
const MAX_FAILURES: usize = 20;

/// Runs random GEMMs on the GPU, compares the results with the CPU reference bitwise, and checks the guard bands.
#[derive(Parser)]
struct Arguments {
    /// The random seed. With a case's index, it determines the case.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Stop after this many seconds.
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// Start at this case.
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    first: u32,
    /// Stop after this many cases. From index 0, consecutive cases force each kernel once.
    #[arg(long, value_name = "COUNT")]
    cases: Option<u32>,
    /// The number of threads, each with a separate stream.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: u16,
    /// Instead of fuzzing, run this many mixed GEMMs on eight threads, concurrently with a background load.
    #[arg(long, value_name = "COUNT")]
    stress: Option<usize>,
}

fn main() -> Result<()> {
    let Arguments { seed, seconds, first, cases, threads, stress } = Arguments::parse();
    let (device, start) = (Device::open(0)?, Instant::now());
    if let Some(gemm_count) = stress {
        let growth_bytes = stress::run(&device, gemm_count)?;
        println!(
            "{gemm_count} GEMMs were bitwise reproducible in {:.1?}; device memory grew by {growth_bytes} bytes",
            start.elapsed()
        );
        return Ok(());
    }

    let (next_index, end) =
        (AtomicU64::new(first.into()), cases.map_or(u64::MAX, |cases| u64::from(first) + u64::from(cases)));
    let counters = Mutex::new((0, 0, HashSet::new()));
    let run_worker = || {
        let stream = Stream::new(&device)?;
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            if index >= end || start.elapsed().as_secs() >= seconds {
                return anyhow::Ok(());
            }
            let outcome = fuzz::check_case(&stream, seed, index);
            let (passed, failed, forced) = &mut *counters.lock().expect("no thread panics while it holds the lock");
            match outcome {
                Ok(kernel) => (*passed, ()) = (*passed + 1, forced.extend(kernel)),
                Err(error) => {
                    *failed += 1;
                    println!("{error:#}\nReproduce with: gpu-fuzz --seed {seed} --first {index} --cases 1");
                }
            }
            // After a kernel fault, every call fails on every thread.
            if *failed >= MAX_FAILURES || *failed > 0 && stream.synchronize().is_err() {
                return Ok(());
            }
        }
    };
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(run_worker)));
        workers.into_iter().try_for_each(|worker| worker.join().ok().context("a thread panicked")?)
    })?;
    let (passed, failed, forced) = counters.into_inner()?;
    println!(
        "{passed} cases passed and {failed} failed on {} in {:.1?}; {} of {} kernels were forced",
        device.name(),
        start.elapsed(),
        forced.len(),
        Kernel::all().count()
    );
    ensure!(failed == 0, "some cases failed");
    Ok(())
}
