//! Autotuning, and its cache.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use gemm_bi::{Result, TuneOptions, TuneProgress};

use crate::bindings::*;
use crate::boundary::{check_pointer, get_device, invalid_argument, run_ffi_call, wrap_stream, write};
use crate::descriptors::convert_descriptor;
use crate::versioned::{Versioned, read_sized, read_sized_element, write_sized};

// SAFETY: it starts with `size`, and holds only integers, a float, raw pointers and a nullable function pointer.
unsafe impl Versioned for gemm_bi_tune_options {
    const NAME: &'static str = "the struct of tuning options";
    const MIN_SIZE: usize = 56;

    fn get_defaults() -> Self {
        let TuneOptions { min_tokens, time_budget, .. } = TuneOptions::default();
        Self { min_tokens, budget_seconds: time_budget.as_secs_f64(), ..Self::default() }
    }
}

unsafe fn read_path<'a>(path: *const c_char) -> Result<&'a Path> {
    check_pointer("the path", path)?;
    // SAFETY: a pointer that is not null is to a C string.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref())
}

/// Runs `compute`, and writes its result to `count` unless that is null.
unsafe fn write_optional_count(
    name: &'static str,
    count: *mut usize,
    compute: impl FnOnce() -> Result<usize>,
) -> Result<()> {
    // SAFETY: the caller passes a pointer that is null or valid.
    if count.is_null() { compute().map(drop) } else { unsafe { write(name, count, compute) } }
}

unsafe fn convert_options(raw: &gemm_bi_tune_options) -> Result<TuneOptions> {
    let mut options = TuneOptions::default();
    // SAFETY: the caller passes a pointer that is null or valid.
    let cache_path = (!raw.cache_path.is_null()).then(|| unsafe { read_path(raw.cache_path) }).transpose()?;
    (options.cache_path, options.min_tokens) = (cache_path.map(Path::to_owned), raw.min_tokens);
    options.time_budget = Duration::try_from_secs_f64(raw.budget_seconds)
        .map_err(|_| invalid_argument("budget_seconds", raw.budget_seconds, "from 0 to 2^63"))?;
    Ok(options)
}

crate::export! {
    fn gemm_bi_tune_options_init(options: *mut gemm_bi_tune_options, size: usize) -> gemm_bi_status {
        // SAFETY: the caller passes a pointer that is null or valid.
        run_ffi_call(|| unsafe { write_sized(options, size, Versioned::get_defaults()) })
    }

    fn gemm_bi_tune(
        device: c_int, descriptors: *const gemm_bi_descriptor, descriptor_count: usize,
        options: *const gemm_bi_tune_options, improved_count: *mut usize, stream: gemm_bi_stream,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, and the stream and the callback's data outlive the call.
        run_ffi_call(|| unsafe {
            let raw = if options.is_null() { Versioned::get_defaults() } else { read_sized(options)? };
            let (options, mut gemms) = (convert_options(&raw)?, Vec::new());
            for index in 0..descriptor_count {
                let descriptor = convert_descriptor(read_sized_element(descriptors, index)?)?;
                gemms.push(descriptor);
                if raw.tunes_backward != 0 {
                    gemms.extend(descriptor.list_backward_passes());
                }
            }
            let report_progress = |TuneProgress { completed_count, total_count, .. }| {
                match raw.report_progress.map_or(0, |callback| callback(completed_count, total_count, raw.user_data)) {
                    0 => ControlFlow::Continue(()),
                    _ => ControlFlow::Break(()),
                }
            };
            write_optional_count("improved_count", improved_count, || {
                let buckets = gemm_bi::tune(&wrap_stream(&get_device(device)?, stream), &gemms, &options, report_progress)?;
                Ok(buckets.iter().filter(|bucket| bucket.schedule.is_some()).count())
            })
        })
    }

    fn gemm_bi_load_tuning_cache(device: c_int, path: *const c_char, bucket_count: *mut usize) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid.
        run_ffi_call(|| unsafe {
            let path = read_path(path)?;
            write_optional_count("bucket_count", bucket_count, || gemm_bi::load_tuning_cache(get_device(device)?.info(), path))
        })
    }

    fn gemm_bi_unload_tuning_cache(device: c_int) -> gemm_bi_status {
        run_ffi_call(|| get_device(device).map(|device| gemm_bi::unload_tuning_cache(device.info())))
    }
}
