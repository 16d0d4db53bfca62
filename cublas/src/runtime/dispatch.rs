//! Decides whether gemm-bi runs a call, cuBLAS does, or it fails.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::launch::{Failure, Launcher};
use super::library::{CallSites, Library};
use super::messages::{print_message, print_once};
use super::settings::SETTINGS;
use super::workspaces::{self, CallerWorkspace};
use crate::constants::*;
use crate::entry_points::{EntryPoint, Routine};
use crate::mapping::arguments::{Address, Arguments};
use crate::mapping::gemm::Gemm;
use crate::mapping::numerics::Modes;
use crate::mapping::rejection::Rejection;
use crate::mapping::{blas, lt};

/// Runs one call. `forward_call` passes its arguments to the function at an address.
///
/// # Safety
///
/// `values` must be valid arguments of the entry point.
pub unsafe fn dispatch_call(
    entry_point: &EntryPoint,
    call_sites: &CallSites,
    caller: Address,
    values: &[i64],
    forward_call: &dyn Fn(Address) -> Status,
) -> Status {
    let name = entry_point.name;
    let dispatch = || {
        let Some(library) = call_sites.find_library(name, caller) else {
            print_once(format!("{name} failed: no loaded cuBLAS has it; link libcublas after libgemm_bi_cublas"));
            return CUBLAS_STATUS_NOT_INITIALIZED;
        };
        let (arguments, forward) = ((entry_point.parse_arguments)(values), || forward_call(library.function));
        match entry_point.routine {
            // SAFETY: the caller guarantees the handle.
            Routine::SetWorkspace => unsafe { record_workspace(library, &arguments, forward()) },
            Routine::ResetWorkspace => {
                // First, since another thread may get the address of a destroyed handle.
                workspaces::reset_workspace(arguments.handle);
                forward()
            }
            _ if library.is_internal_call => forward(),
            // SAFETY: the caller guarantees the arguments.
            _ => match unsafe { run_gemms(entry_point, library, &arguments) } {
                Ok(()) => CUBLAS_STATUS_SUCCESS,
                Err(Failure::Rejected(rejection)) if !SETTINGS.is_strict => forward_rejected(name, &rejection, forward),
                Err(Failure::Rejected(Rejection { status, cause }) | Failure::Aborted { status, cause }) => {
                    print_once(format!("{name} failed: {cause}"));
                    status
                }
            },
        }
    };
    // The panic hook has printed the cause.
    catch_unwind(AssertUnwindSafe(dispatch)).unwrap_or(CUBLAS_STATUS_INTERNAL_ERROR)
}

/// Invalid calls are forwarded too, so that the status and any message are those of the caller's version of cuBLAS.
fn forward_rejected(name: &str, rejection: &Rejection, forward: impl FnOnce() -> Status) -> Status {
    let status = forward();
    if status == CUBLAS_STATUS_SUCCESS {
        print_once(format!("{name} ran on cuBLAS, which is not batch-invariant: {}", rejection.cause));
    }
    status
}

unsafe fn record_workspace(library: &Library, arguments: &Arguments, status: Status) -> Status {
    // SAFETY: cuBLAS has accepted the handle.
    if let Some(Ok(stream)) = (status == CUBLAS_STATUS_SUCCESS).then(|| unsafe { library.get_stream(arguments.handle) })
    {
        workspaces::set_workspace(arguments.handle, stream, get_workspace_argument(arguments));
    }
    status
}

fn get_workspace_argument(arguments: &Arguments) -> CallerWorkspace {
    CallerWorkspace { address: arguments.workspace, bytes: arguments.workspace_size_in_bytes }
}

unsafe fn run_gemms(entry_point: &EntryPoint, library: &Library, arguments: &Arguments) -> Result<(), Failure> {
    let launch = |gemms: &[Gemm], stream, workspace, sm_count_target| {
        let launcher = Launcher { library, handle: arguments.handle, stream, workspace, sm_count_target };
        // SAFETY: the GEMMs describe the caller's memory, which is valid for work on the stream.
        unsafe { launcher.launch_gemms(gemms) }?;
        if SETTINGS.logs_calls {
            gemms.iter().for_each(|gemm| log_gemm(entry_point.name, gemm));
        }
        Ok(())
    };
    if entry_point.routine == Routine::Matmul {
        // SAFETY: the caller guarantees the descriptors and the scalars.
        let matmul = unsafe { lt::map_matmul(&SETTINGS.default_modes, library, arguments) }?;
        return launch(
            matmul.gemm.as_slice(),
            arguments.stream,
            get_workspace_argument(arguments),
            matmul.sm_count_target,
        );
    }
    // SAFETY: the caller guarantees the handle.
    let state = unsafe { library.get_handle_state(arguments.handle) }?;
    let modes = Modes { pointer_mode: state.pointer_mode, math_mode: state.math_mode, ..SETTINGS.default_modes };
    let workspace = workspaces::get_workspace(arguments.handle, state.stream);
    let launch = |gemms: &[Gemm]| launch(gemms, state.stream, workspace, state.sm_count_target);
    // SAFETY: the caller guarantees the host pointers.
    unsafe {
        match entry_point.routine {
            Routine::GroupedGemm => launch(&blas::map_grouped_gemm(&modes, arguments)?),
            Routine::Gemv => launch(blas::map_gemv(&modes, arguments)?.as_slice()),
            _ => launch(blas::map_gemm(&modes, arguments)?.as_slice()),
        }
    }
}

fn log_gemm(name: &str, gemm: &Gemm) {
    let gemm_bi::GemmDescriptor { m, n, k, batch, input, output, math, .. } = gemm.get_descriptor();
    print_message(&format!(
        "{name} ran as m = {m}, n = {n}, k = {k}, batch = {batch}, {input} to {output}, {math} math"
    ));
}
