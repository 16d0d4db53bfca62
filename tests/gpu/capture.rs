//! Calls on a stream that its owner captures.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DevicePtr, DriverError};
use gemm_bi::{DeviceBuffer, Graph, Layout, Stream, bf16};
use gemm_bi_capi::bindings::*;
use gemm_bi_harness::c::check_status;

use crate::Suite;

/// If it is set, the test program runs only [`run_child`].
pub(crate) const MODE_VARIABLE: &str = "GEMM_BI_TEST_CAPTURE_MODE";
const FLAGS: CUgraphInstantiate_flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

pub(crate) fn add_tests(suite: &mut Suite) {
    // A global capture, or a device reset, would break concurrent tests.
    for mode in ["global", "thread_local"] {
        suite.add(format!("capture::the_first_call_takes_scratch::{mode}"), move |_| {
            let output = Command::new(std::env::current_exe()?).env(MODE_VARIABLE, mode).output()?;
            ensure!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
            Ok(())
        });
    }
    suite.add("capture::zeros_are_zero_before_the_graph_runs", check_zeros);
    suite.add("capture::a_cudarc_capture_rejects_device_buffers", check_cudarc_capture);
    suite.add("capture::a_cudarc_scope_stops_at_a_recorded_error", check_cudarc_error);
}

pub(crate) fn run_child(mode: &OsStr) -> Result<()> {
    let mode = match mode.to_str() {
        Some("global") => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        _ => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
    };
    capture_forward(mode).context("the first call")?;
    // SAFETY: no allocation, stream or graph of the context is left.
    unsafe { sys::cuDevicePrimaryCtxReset_v2(0) }.result()?;
    capture_forward(mode).context("after a reset")
}

/// An odd K needs scratch for repacking.
fn capture_forward(mode: CUstreamCaptureMode) -> Result<()> {
    let (size, k) = (600, 1001);
    let stream = CudaContext::new(0)?.new_stream()?;
    let (x, mut y) = (stream.clone_htod(&vec![bf16::ONE; size * k])?, stream.alloc_zeros::<f32>(size * size)?);
    let (x_address, y_address) = (x.device_ptr(&stream).0, y.device_ptr(&stream).0);
    let (mut layer, mut operands) = (gemm_bi_linear::default(), gemm_bi_operands::default());
    // SAFETY: the structs are writable.
    unsafe {
        check_status(gemm_bi_linear_init(&mut layer, size_of_val(&layer), 0))?;
        check_status(gemm_bi_operands_init(&mut operands, size_of_val(&operands)))?;
        operands.a = gemm_bi_dense(x_address as *const _, GEMM_BI_BF16, GEMM_BI_ROW_MAJOR, size, k);
        operands.d = gemm_bi_dense(y_address as *const _, GEMM_BI_F32, GEMM_BI_ROW_MAJOR, size, size);
    }
    operands.b = operands.a;
    // SAFETY: `x` and `y` outlive the work, which each download waits for.
    let forward = || check_status(unsafe { gemm_bi_forward(&layer, &operands, stream.cu_stream().cast()) });

    stream.begin_capture(mode)?;
    forward()?;
    stream.end_capture(FLAGS)?.context("the capture is empty")?.launch()?;
    ensure!(stream.clone_dtoh(&y)? == vec![k as f32; size * size], "the graph's result");
    stream.memset_zeros(&mut y)?;
    forward()?;
    ensure!(stream.clone_dtoh(&y)? == vec![k as f32; size * size], "the eager result");
    Ok(())
}

fn check_zeros(stream: &Stream) -> Result<()> {
    // The next allocation probably reuses this memory, which its neighbor keeps mapped.
    let _neighbor = DeviceBuffer::<u8>::zeros(stream, 4096)?;
    drop(DeviceBuffer::from_slice(stream, &[0xA5u8; 4096])?);
    let mut buffer = None;
    Graph::capture(stream.device(), |stream| {
        DeviceBuffer::<u8>::zeros(stream, 4096).map(|zeros| buffer = Some(zeros))
    })?;
    ensure!(buffer.context("no buffer")?.to_vec(stream)? == [0; 4096]);
    Ok(())
}

fn check_cudarc_capture(stream: &Stream) -> Result<()> {
    let (cudarc_stream, mut buffer) = (CudaContext::new(0)?.new_stream()?, DeviceBuffer::<u8>::zeros(stream, 4)?);
    cudarc_stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let result = gemm_bi::cudarc::scope(stream.device(), &cudarc_stream, |scope| buffer.fill_bytes(scope.stream(), 1));
    cudarc_stream.end_capture(FLAGS)?;
    ensure!(result.as_ref().is_err_and(|error| error.to_string().contains("its owner is capturing")), "{result:?}");
    Ok(())
}

fn check_cudarc_error(stream: &Stream) -> Result<()> {
    let context = CudaContext::new(0)?;
    let cudarc_stream = context.new_stream()?;
    let (x, mut y) = (cudarc_stream.alloc_zeros::<f32>(4)?, cudarc_stream.alloc_zeros::<f32>(4)?);
    let record_error = || context.record_err::<()>(Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_HANDLE)));
    let result = gemm_bi::cudarc::scope(stream.device(), &cudarc_stream, |scope| {
        record_error();
        ensure!(scope.view(&x, Layout::row_major(2, 2)).is_err(), "a view after an error");
        record_error();
        ensure!(scope.view_mut(&mut y, Layout::row_major(2, 2)).is_err(), "a mutable view after an error");
        record_error();
        Ok(())
    });
    ensure!(result.as_ref().is_err_and(|error| error.to_string().contains("record the use")), "{result:?}");
    Ok(())
}
