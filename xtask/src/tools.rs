//! Tools that come as Python wheels.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use xshell::{Shell, cmd};

#[path = "../../gemm-bi-sys/build/toolkit.rs"]
pub mod toolkit;

/// Installs `packages` in `target/tools/<name>` unless they are already there, and returns that directory.
pub fn install(shell: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let directory = shell.current_dir().join("target/tools").join(name);
    let (stamp, expected) = (directory.join("installed"), packages.join("\n"));
    if !shell.read_file(&stamp).is_ok_and(|installed| installed == expected) {
        shell.remove_path(&directory)?;
        cmd!(shell, "python3 -m pip install --quiet --target {directory} {packages...}")
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .run()
            .with_context(|| format!("cannot install the {name} tools, which needs python3 with pip"))?;
        shell.write_file(stamp, expected)?;
    }
    Ok(directory)
}

/// `.cargo/config.toml` points the build scripts at what this installs.
pub fn ensure_nvcc(shell: &Shell) -> Result<()> {
    let wheels = shell.current_dir().join("target/tools");
    if !toolkit::find_nvcc().is_ok_and(|nvcc| !nvcc.starts_with(wheels)) {
        // The oldest CUDA 13, since a driver cannot compile the PTX of a newer one.
        install(shell, "cuda", &["cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.3"])?;
        // The kernels are tuned to this compiler.
        shell.set_var("GEMM_BI_DENY_SLOW_CODE", "1");
    }
    toolkit::find_nvcc().map(drop).map_err(|message| anyhow!(message))
}

/// The directory of nvcc's toolkit, which has its `include`.
pub fn find_toolkit_directory() -> Result<PathBuf> {
    let nvcc = toolkit::find_nvcc().map_err(|message| anyhow!(message))?.canonicalize()?;
    Ok(nvcc.ancestors().nth(2).context("nvcc is not in a toolkit directory")?.into())
}
