//! Formatters and linters, over all code.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::bindings;

const PACKAGES: [&str; 5] = ["clang-format==23.1.8", "ruff==0.17.8", "mypy==2.5.0", "numpy==2.4.6", "mpmath==1.4.1"];

/// PyTorch is too large to install for its types.
const UNTYPED_TORCH: [&str; 4] =
    ["--no-site-packages", "--allow-subclassing-any", "--allow-untyped-decorators", "--no-warn-return-any"];

/// Installs the tools, and returns the directory of their executables.
fn install_tools(shell: &Shell) -> Result<PathBuf> {
    let directory = crate::tools::install(shell, "lint", &PACKAGES)?;
    shell.set_var("PYTHONPATH", &directory);
    Ok(directory.join("bin"))
}

fn list_cuda_sources(shell: &Shell) -> Result<Vec<PathBuf>> {
    let (mut pending, mut sources) =
        (["capi", "csrc", "cublas", "harness", "examples", "tests"].map(PathBuf::from).to_vec(), Vec::new());
    while let Some(directory) = pending.pop() {
        for path in shell.read_dir(directory)? {
            if path.is_dir() {
                pending.push(path);
            } else if path
                .extension()
                .is_some_and(|extension| ["c", "cpp", "cu", "cuh", "h"].iter().any(|suffix| extension == *suffix))
            {
                sources.push(path);
            }
        }
    }
    Ok(sources)
}

pub fn format(shell: &Shell) -> Result<()> {
    let (tools, sources) = (install_tools(shell)?, list_cuda_sources(shell)?);
    cmd!(shell, "cargo fmt --all").run()?;
    cmd!(shell, "{tools}/clang-format -i {sources...}").quiet().run()?;
    Ok(cmd!(shell, "{tools}/ruff format .").run()?)
}

pub fn check(shell: &Shell) -> Result<()> {
    let (tools, sources) = (install_tools(shell)?, list_cuda_sources(shell)?);
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "{tools}/clang-format --dry-run --Werror {sources...}").quiet().run()?;
    cmd!(shell, "{tools}/ruff format --check .").run()?;
    cmd!(shell, "{tools}/ruff check .").run()?;
    let mypy = || cmd!(shell, "{tools}/mypy --strict --ignore-missing-imports");
    mypy().arg("scripts").run()?;
    mypy().args(UNTYPED_TORCH).args(["python/gemm_bi", "python/backend.py", "benches/pytorch"]).run()?;
    bindings::check(shell)?;
    // Neither clippy nor rustdoc links, so the kernels need not be compiled again.
    let _no_kernels = shell.push_env("DOCS_RS", "1");
    let _target_directory = shell.push_env("CARGO_TARGET_DIR", "target/lint");
    cmd!(shell, "cargo clippy --workspace --all-targets -- --deny warnings").run()?;
    Ok(cmd!(
        shell,
        "cargo doc --no-deps --package gemm-bi --features cudarc,cudarc/std,cudarc/cuda-13000,cudarc/dynamic-loading"
    )
    .env("RUSTDOCFLAGS", "--deny warnings")
    .run()?)
}
