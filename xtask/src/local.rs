//! Builds for this machine alone: the kernels of its GPUs, or none if it has no GPU.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::tools;

#[expect(dead_code, reason = "the flags are for the build script")]
#[path = "../../gemm-bi-sys/build/architectures.rs"]
mod architectures;

use architectures::Architectures;

/// Sets up the build, and returns its arguments for cargo. With a GPU, it also compiles `extra_architectures`.
pub fn configure_build(shell: &Shell, extra_architectures: &[&str]) -> Result<&'static [&'static str]> {
    let variables = [Architectures::VARIABLE, "GEMM_BI_KERNELS_DIR"];
    if variables.iter().all(|name| shell.var_os(name).is_none()) {
        let query = cmd!(shell, "nvidia-smi --query-gpu=compute_cap --format=csv,noheader").quiet().ignore_stderr();
        let capabilities = query.read().unwrap_or_default().replace('.', "");
        if capabilities.is_empty() {
            eprintln!(
                "nvidia-smi finds no GPU, so no kernel is compiled. To compile them, set {}.",
                Architectures::VARIABLE
            );
            return Ok(&["--no-default-features"]);
        }
        let list = Vec::from_iter(capabilities.lines().chain(extra_architectures.iter().copied())).join(",");
        // Other GPUs run the default build's code or PTX.
        if Architectures::parse(Some(&list)).is_ok() {
            shell.set_var(Architectures::VARIABLE, list);
        }
    }
    tools::ensure_nvcc(shell).map(|()| &[][..])
}
