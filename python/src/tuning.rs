//! Autotuning of the GEMMs that a Python function runs.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gemm_bi::{Device, GemmDescriptor, TuneOptions, TunedBucket};
use pyo3::prelude::*;

use crate::Object;
use crate::backend::Backend;
use crate::error::{Result, reject};

/// A GEMM, and the ordinal of its GPU or `None` for the reference.
type RecordedGemm = (Option<usize>, GemmDescriptor);

/// The recording covers all threads, since autograd runs the backward pass on its own.
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static RECORDING: Mutex<Vec<RecordedGemm>> = Mutex::new(Vec::new());

fn lock_recording() -> MutexGuard<'static, Vec<RecordedGemm>> {
    RECORDING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn record_gemm(backend: &Backend, descriptor: &GemmDescriptor) {
    if IS_RECORDING.load(Ordering::Relaxed) {
        let ordinal = if let Backend::Gpu(stream) = backend { Some(stream.device().ordinal() as usize) } else { None };
        lock_recording().push((ordinal, *descriptor));
    }
}

/// Distinct GEMMs, each at the largest token count to tune.
#[pyclass(frozen)]
pub struct RecordedGemms(Vec<RecordedGemm>);

/// Calls `function`, and returns the nonempty GEMMs that it ran, and with `backward` their dX and dW. Except in a
/// strided batch, each has at least `max_tokens` tokens.
#[pyfunction]
pub fn record_gemms(function: Object<'_>, max_tokens: usize, backward: bool) -> Result<RecordedGemms> {
    if IS_RECORDING.swap(true, Ordering::Relaxed) {
        return reject("tune is already running a function in this process".into());
    }
    lock_recording().clear();
    let result = function.call0();
    let recording = std::mem::take(&mut *lock_recording());
    IS_RECORDING.store(false, Ordering::Relaxed);
    result?;

    let (mut gemms, mut seen) = (Vec::new(), HashSet::new());
    for (ordinal, descriptor @ GemmDescriptor { m, n, k, batch, ragged, .. }) in recording {
        // Attention's batches grow in both M and N, and would not fit in memory with more tokens.
        let min_token_count = if batch > 1 && ragged.is_none() { 0 } else { max_tokens };
        let largest = descriptor.with_token_count(descriptor.token_count().max(min_token_count));
        if ![m, n, k, batch].contains(&0) && descriptor.validate().is_ok() {
            let passes = [largest].into_iter().chain(largest.list_backward_passes().into_iter().filter(|_| backward));
            gemms.extend(passes.map(|pass| (ordinal, pass)).filter(|gemm| seen.insert(*gemm)));
        }
    }
    Ok(RecordedGemms(gemms))
}

type BucketTuple = (usize, usize, usize, usize, Option<String>, f64);

#[pymethods]
impl RecordedGemms {
    /// Each GEMM's batch, M, N and K.
    fn list_shapes(&self) -> Vec<(usize, usize, usize, usize)> {
        self.0.iter().map(|(_, gemm)| (gemm.batch, gemm.m, gemm.n, gemm.k)).collect()
    }

    /// Returns each token bucket's batch, M, N, K, schedule and speedup.
    fn tune(&self, py: Python<'_>, cache: Option<PathBuf>, seconds: f64, progress: bool) -> Result<Vec<BucketTuple>> {
        let Ok(time_budget) = Duration::try_from_secs_f64(seconds) else {
            return reject(format!("seconds is {seconds}, but must be from 0 to 2**63"));
        };
        let Some(ordinals) = self.0.iter().map(|(ordinal, _)| *ordinal).collect::<Option<BTreeSet<_>>>() else {
            return reject("the GEMMs ran on the CPU reference, but tuning needs a GPU".into());
        };
        let (mut options, mut buckets) = (TuneOptions::default(), Vec::new());
        (options.cache_path, options.time_budget) = (cache, time_budget);
        let devices = ordinals.into_iter().map(Device::shared).collect::<gemm_bi::Result<Vec<_>>>()?;
        // GPUs of one kind share their schedules, so the first of each kind times the GEMMs of all.
        let mut tuned_kinds = HashSet::new();
        for device in devices.iter().filter(|device| tuned_kinds.insert(*device.info())) {
            let is_same_kind = |ordinal: &Option<usize>| {
                devices.iter().any(|other| Some(other.ordinal() as usize) == *ordinal && other.info() == device.info())
            };
            let descriptors =
                Vec::from_iter(self.0.iter().filter(|(ordinal, _)| is_same_kind(ordinal)).map(|gemm| gemm.1));
            buckets.extend(run_interruptibly(py, |is_interrupted| {
                gemm_bi_tune::tune_with_progress_bar(device, &descriptors, &options, progress, is_interrupted)
            })??);
        }
        let convert_bucket = |TunedBucket { descriptor: gemm, schedule, speedup, .. }| {
            (gemm.batch, gemm.m, gemm.n, gemm.k, schedule.map(|schedule| schedule.to_string()), speedup)
        };
        Ok(buckets.into_iter().map(convert_bucket).collect())
    }
}

/// Runs `body` without the GIL. Its argument runs Python's signal handlers, and returns whether one has raised.
fn run_interruptibly<T: Send>(py: Python<'_>, body: impl Send + FnOnce(&mut dyn FnMut() -> bool) -> T) -> PyResult<T> {
    py.detach(|| {
        let mut signal_result = Ok(());
        let value = body(&mut || {
            signal_result = Python::attach(|py| py.check_signals());
            signal_result.is_err()
        });
        signal_result.map(|()| value)
    })
}

/// Makes later GEMMs on this kind of GPU use the schedules that tuning saved at `path`, and returns the number of token
/// buckets. It raises a RuntimeError, and loads nothing, if the file is missing, corrupt, stale or for another GPU.
#[pyfunction]
#[pyo3(signature = (path, device = 0))]
pub fn load_tuning_cache(path: PathBuf, device: usize) -> Result<usize> {
    Ok(gemm_bi::load_tuning_cache(Device::shared(device)?.info(), path)?)
}

/// Discards what this process has tuned or loaded for this kind of GPU. It changes no file.
#[pyfunction]
#[pyo3(signature = (device = 0))]
pub fn unload_tuning_cache(device: usize) -> Result<()> {
    gemm_bi::unload_tuning_cache(Device::shared(device)?.info());
    Ok(())
}

/// The entry point of `gemm-bi-tune`. Returns the exit status.
#[pyfunction]
pub fn run_tune_command(py: Python<'_>) -> PyResult<u8> {
    let arguments: Vec<OsString> = py.import("sys")?.getattr("argv")?.extract()?;
    run_interruptibly(py, |is_interrupted| gemm_bi_tune::run_command(arguments, is_interrupted))
}
