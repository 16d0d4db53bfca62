//! Finds nvcc. The build scripts and xtask share this file.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The variables that decide which nvcc is found, in order of precedence. `PATH` and
/// `/usr/local/cuda` come before the last.
pub const VARIABLES: [&str; 3] = ["NVCC", "CUDA_HOME", "GEMM_BI_FALLBACK_CUDA_HOME"];

/// The first release with `--compress-mode` and compute_100.
const MIN_VERSION: (u32, u32) = (12, 8);

/// The path of nvcc, or what to do about its absence.
pub fn find_nvcc() -> Result<PathBuf, String> {
    select_nvcc(VARIABLES.map(env::var_os), which::which("nvcc").ok(), "/usr/local/cuda".as_ref())
}

/// An nvcc that is too old is an error if `NVCC` names it, and is otherwise skipped.
pub fn select_nvcc(
    variables: [Option<OsString>; 3],
    on_path: Option<PathBuf>,
    system_toolkit: &Path,
) -> Result<PathBuf, String> {
    let [nvcc, home, fallback] = variables.map(|value| value.filter(|value| !value.is_empty()).map(PathBuf::from));
    if let Some(nvcc) = nvcc {
        return check_version(which::which(&nvcc).map_err(|_| format!("NVCC is {nvcc:?}, which is not a program"))?);
    }
    let find_in = |toolkit: Option<&Path>| which::which(toolkit?.join("bin/nvcc")).ok();
    let candidates = [find_in(home.as_deref()), on_path, find_in(Some(system_toolkit)), find_in(fallback.as_deref())];
    let mut first_error = None;
    for candidate in candidates.into_iter().flatten() {
        match check_version(candidate) {
            Ok(nvcc) => return Ok(nvcc),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(format!(
        "{}. Install the CUDA toolkit and set CUDA_HOME or NVCC, or, in a checkout of gemm-bi, run `cargo xtask setup`",
        first_error.unwrap_or("nvcc was not found".into())
    ))
}

fn check_version(nvcc: PathBuf) -> Result<PathBuf, String> {
    let output =
        Command::new(&nvcc).arg("--version").output().map_err(|error| format!("cannot run {nvcc:?}: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    // "Cuda compilation tools, release 13.0, V13.0.88"
    let parse_version = || {
        let (major, minor) = text.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
        major.parse().ok().zip(minor.parse().ok())
    };
    let (major, minor) = parse_version().ok_or_else(|| format!("{nvcc:?} --version names no release"))?;
    if (major, minor) < MIN_VERSION {
        let (min_major, min_minor) = MIN_VERSION;
        return Err(format!("{nvcc:?} is release {major}.{minor}, but gemm-bi needs {min_major}.{min_minor} or newer"));
    }
    Ok(nvcc)
}
