//! `cargo xtask`: each command installs what it needs under `target/tools`.

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

mod bindings;
mod build;
mod bundle;
mod candle;
mod cublas;
mod dist;
mod glibc;
mod lint;
mod local;
mod packages;
mod tools;

use build::PACKAGES;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install NVIDIA's compiler wheels, unless there is an nvcc.
    Setup,
    /// Run a layer at several batch sizes and print one row's digest at each.
    Demo {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Run all tests, the GPU ones when there is a GPU.
    Test {
        /// Passed to the test binaries, such as a name to filter by.
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Check formatting, lints, docs and the committed bindings.
    Lint,
    /// Format all source.
    Format,
    /// Write programs for a GPU host without Rust to target/bundle.
    Bundle,
    /// Write the C header, the libraries and the cuBLAS interposer to target/dist and a tarball, and the kernels to
    /// target/kernels.
    Dist,
    /// Write the Python package to target/wheels.
    Wheel,
    /// Use the C library, the cuBLAS interposer, the crates and the Python package from outside the checkout.
    TestPackages,
    /// Regenerate the Rust bindings of both headers.
    Bindgen,
}

fn main() -> Result<()> {
    let task = Task::parse();
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?);
    if !matches!(task, Task::Format | Task::Bindgen | Task::Demo { .. } | Task::Test { .. }) {
        tools::ensure_nvcc(&shell)?;
    }
    match task {
        Task::Setup => {}
        Task::Demo { arguments } => {
            let features = local::configure_build(&shell, &[])?;
            cmd!(shell, "cargo run --release {features...} --bin demo -- {arguments...}").run()?
        }
        Task::Test { arguments } => {
            // The planner's tests plan for an H100.
            let features = local::configure_build(&shell, &["90"])?;
            cmd!(shell, "cargo test {PACKAGES...} {features...} --no-fail-fast -- {arguments...}").run()?
        }
        Task::Lint => lint::check(&shell)?,
        Task::Format => lint::format(&shell)?,
        Task::Bundle => bundle::write_bundle(&shell)?,
        Task::Dist => drop(dist::write_distribution(&shell, &build::Build::run(&shell)?)?),
        Task::Wheel => drop(dist::write_wheel(&shell)?),
        Task::TestPackages => packages::check_packages(&shell)?,
        Task::Bindgen => bindings::write(&shell)?,
    }
    Ok(())
}
