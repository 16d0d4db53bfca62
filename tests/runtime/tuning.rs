//! The autotuner's use of the device, and the cache that the environment names.

use std::ffi::{CString, c_int, c_void};
use std::ops::ControlFlow;
use std::process::Command;
use std::ptr::{null, null_mut};

use gemm_bi::ElementType::Bf16;
use gemm_bi::tuning::{Timer, Trial, tune_with_timer};
use gemm_bi::{Device, DeviceInfo, GemmDescriptor, GemmPlan, Graph, Preference, Stream, TuneOptions};
use gemm_bi_capi::bindings::*;
use gemm_bi_harness::sampling::{sample_packed_case, sample_unforced_case};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::create_stream;
use crate::double::{self, OUT_OF_MEMORY, list_operation_names, with_state};

const LAYER: GemmDescriptor = GemmDescriptor::new(4, 4096, 4096, Bf16);

fn tune_briefly(stream: &Stream, descriptors: &[GemmDescriptor]) -> gemm_bi::Result<()> {
    let mut options = TuneOptions::default();
    options.time_budget = std::time::Duration::ZERO;
    gemm_bi::tune(stream, descriptors, &options, |_| ControlFlow::Continue(())).map(drop)
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn an_h100s_attributes_give_its_preset() {
    let _guard = double::reset();
    assert_eq!(*Device::open(0).unwrap().info(), DeviceInfo::H100);
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn each_timed_gemm_is_in_a_graph_and_precedes_another_kernel() {
    let _guard = double::reset();
    tune_briefly(&create_stream(&Device::open(0).unwrap()), &[LAYER]).unwrap();
    let operations = with_state(|state| state.operations.clone());
    assert!(operations.iter().all(|operation| operation.is_captured == ["gemm", "fill"].contains(&operation.name)));
    let names = list_operation_names();
    assert!(names.contains(&"gemm") && names.array_windows().all(|&[name, next]| name != "gemm" || next == "fill"));
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn every_kind_of_gemm_gets_valid_operands() {
    let (_guard, rng) = (double::reset(), &mut ChaCha8Rng::seed_from_u64(1));
    let stream = create_stream(&Device::open(0).unwrap());
    tune_briefly(&stream, &[LAYER.with_shape(4, 64, 64).with_batch(3).with_indirect_operands()]).unwrap();
    for index in 0..60 {
        let descriptor = if index % 4 == 0 { sample_packed_case(rng) } else { sample_unforced_case(rng) }.0.descriptor;
        if descriptor.flops() > 0.0 && descriptor.batch > 0 && descriptor.math != gemm_bi::MathMode::FixedPoint {
            let mut passes = vec![descriptor];
            passes.extend(descriptor.list_backward_passes());
            tune_briefly(&stream, &passes).unwrap_or_else(|error| panic!("{descriptor:?}: {error}"));
            with_state(|state| (state.operations, state.capturing_streams) = Default::default());
        }
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn a_capture_or_exhausted_memory_is_an_error_before_any_launch() {
    let (_guard, device) = (double::reset(), Device::open(0).unwrap());
    let error = Graph::capture(&device, |stream| tune_briefly(stream, &[LAYER])).unwrap_err();
    assert!(error.to_string().contains("tuning in a graph capture"), "{error}");

    with_state(|state| state.capturing_streams.push(0x100));
    // SAFETY: the double never dereferences a stream.
    let foreign_stream = unsafe { Stream::from_raw(&device, std::ptr::without_provenance_mut(0x100)) };
    assert_eq!(tune_briefly(&foreign_stream, &[LAYER]), Err(error));

    with_state(|state| state.failures.insert("malloc", OUT_OF_MEMORY));
    assert!(tune_briefly(&create_stream(&device), &[LAYER]).unwrap_err().to_string().contains("free device memory"));
    assert!(list_operation_names().is_empty());
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn the_c_interface_tunes_saves_and_loads() {
    unsafe extern "C" fn record_progress(completed_count: usize, total_count: usize, log: *mut c_void) -> c_int {
        // SAFETY: `user_data` is the vector below.
        unsafe { &mut *log.cast::<Vec<[usize; 2]>>() }.push([completed_count, total_count]);
        (completed_count == 4).into()
    }
    let (_guard, directory) = (double::reset(), tempfile::tempdir().unwrap());
    let path = CString::new(directory.path().join("tuning.json").to_str().unwrap()).unwrap();
    let (mut options, mut log, mut count) = (gemm_bi_tune_options::default(), Vec::<[usize; 2]>::new(), usize::MAX);
    let layer = gemm_bi_descriptor::from(&LAYER);
    // SAFETY: each pointer is null or valid.
    unsafe {
        assert_eq!(gemm_bi_load_tuning_cache(0, path.as_ptr(), &mut count), GEMM_BI_TUNING_CACHE_ERROR);
        assert_eq!(gemm_bi_load_tuning_cache(0, null(), &mut count), GEMM_BI_INVALID_ARGUMENT);
        assert_eq!(gemm_bi_tune(0, null(), 1, null(), &mut count, null_mut()), GEMM_BI_INVALID_ARGUMENT);
        assert_eq!(gemm_bi_tune_options_init(&mut options, size_of_val(&options)), GEMM_BI_OK);
        let invalid = gemm_bi_tune_options { budget_seconds: f64::NAN, ..options };
        assert_eq!(gemm_bi_tune(0, &layer, 1, &invalid, &mut count, null_mut()), GEMM_BI_INVALID_ARGUMENT);
        assert_eq!(count, usize::MAX);

        (options.cache_path, options.tunes_backward, options.budget_seconds) = (path.as_ptr(), 1, 0.0);
        options.report_progress = Some(record_progress);
        options.user_data = (&raw mut log).cast();
        assert_eq!(gemm_bi_tune(0, &layer, 1, &options, &mut count, null_mut()), GEMM_BI_OK);
        assert_eq!((count, log), (0, Vec::from_iter((0..=4).map(|count| [count, 9]))));
        assert_eq!((gemm_bi_load_tuning_cache(0, path.as_ptr(), &mut count), count), (GEMM_BI_OK, 4));
        assert_eq!(gemm_bi_unload_tuning_cache(0), GEMM_BI_OK);
    }
}

/// Each schedule of a trial is faster than the one before it.
struct DescendingTimer;

impl Timer for DescendingTimer {
    fn measure_times(&mut self, trial: &Trial<'_>) -> gemm_bi::Result<Vec<Vec<f64>>> {
        Ok((1..=trial.schedules.len()).map(|rank| vec![1.0 / rank as f64; trial.round_count]).collect())
    }

    fn get_elapsed_time(&self) -> std::time::Duration {
        std::time::Duration::ZERO
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn opening_a_device_loads_the_cache_that_the_environment_names() {
    const NAME: &str = "tuning::opening_a_device_loads_the_cache_that_the_environment_names";
    const CHILD_VARIABLE: &str = "GEMM_BI_TEST_PRINT_SCHEDULE";
    let _guard = double::reset();
    let select_schedule =
        |device: &DeviceInfo| GemmPlan::select(device, &LAYER, &Preference::default()).unwrap().sku().schedule.unwrap();
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        let devices = [(); 2].map(|()| Device::open(0).unwrap());
        return eprintln!("[{}]", select_schedule(devices[1].info()));
    }
    let (directory, mut options) = (tempfile::tempdir().unwrap(), TuneOptions::default());
    let path = directory.path().join("tuning.json");
    let run_child = || {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", NAME, "--no-capture"]).env(CHILD_VARIABLE, "1").env("GEMM_BI_TUNING_CACHE", &path);
        String::from_utf8(child.output().unwrap().stderr).unwrap()
    };
    options.cache_path = Some(path.clone());
    tune_with_timer(&DeviceInfo::H100, &[LAYER], &options, &mut DescendingTimer, |_| ControlFlow::Continue(()))
        .unwrap();
    let tuned = select_schedule(&DeviceInfo::H100);
    gemm_bi::unload_tuning_cache(&DeviceInfo::H100);
    let default = select_schedule(&DeviceInfo::H100);
    assert_ne!(tuned, default);
    assert_eq!(run_child(), format!("[{tuned}]\n"));

    std::fs::write(&path, "{").unwrap();
    let output = run_child();
    assert!(output.matches("it is corrupt").count() == 1 && output.ends_with(&format!("[{default}]\n")), "{output}");
}
