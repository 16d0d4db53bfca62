//! Builds and lints `gemm-bi-candle`, which is a workspace of its own, without a GPU or a driver.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

/// An nvcc that writes empty outputs. candle's own kernels are slow to compile, and nothing here runs them.
const EMPTY_NVCC: &str = r#"#!/bin/sh
case "$*" in *.cu) ;; *) exec nvcc "$@" ;; esac
for source; do :; done
while [ $# -gt 0 ]; do
  case "$1" in
    -o) exec cc -c -x c /dev/null -o "$2" ;;
    --output-directory) exec touch "$2/$(basename "$source" .cu).ptx" ;;
  esac
  shift
done
exit 1
"#;

/// The libraries that candle links, apart from the driver.
const LIBRARIES: [&str; 5] =
    ["libcublas.so.13", "libcublasLt.so.13", "libcudart.so.13", "libcurand.so.10", "libnvrtc.so.13"];

/// Writes the libraries under the names that the linker looks for: those of a PyTorch `environment`, and a driver stub.
fn write_link_libraries(shell: &Shell, toolkit: &Path, environment: &Path) -> Result<PathBuf> {
    let directory = shell.create_dir("candle-libraries")?;
    for library in LIBRARIES {
        let link = directory.join(library).with_extension("");
        std::os::unix::fs::symlink(environment.join("nvidia/cu13/lib").join(library), link)?;
    }
    let header = cmd!(shell, "cc -E {toolkit}/include/cuda.h").read()?;
    let names = header.split("CUresult").filter_map(|declaration| Some(declaration.split_once('(')?.0.trim()));
    let names = names.filter(|name| name.starts_with("cu") && !name.contains(char::is_whitespace));
    let stubs = BTreeSet::from_iter(names.map(|name| format!("void {name}(void) {{}}\n")));
    cmd!(shell, "cc -shared -fPIC -x c - -o {directory}/libcuda.so").stdin(String::from_iter(stubs)).run()?;
    Ok(directory)
}

/// `shell` is outside the checkout, and has the prebuilt kernels. Its `repository` is a snapshot of the sources.
pub fn check_crate(shell: &Shell, environment: &Path) -> Result<()> {
    let (shell, toolkit) = (shell.clone(), tools::find_toolkit_directory()?);
    let nvcc = shell.current_dir().join("empty-nvcc");
    shell.write_file(&nvcc, EMPTY_NVCC)?;
    cmd!(shell, "chmod +x {nvcc}").run()?;
    shell.set_var("NVCC", nvcc);
    shell.set_var("PATH", format!("{}/bin:{}", toolkit.display(), shell.var("PATH")?));
    shell.set_var("LIBRARY_PATH", write_link_libraries(&shell, &toolkit, environment)?);
    shell.set_var("CUDA_COMPUTE_CAP", "90");
    shell.set_var("CARGO_PROFILE_DEV_DEBUG", "false");
    // clippy as the compiler lints the crate in the same pass that builds it.
    shell.set_var("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
    shell.set_var("CARGO_BUILD_WARNINGS", "deny");
    // Its artifacts must not be mistaken for a complete build of candle.
    shell.set_var("CARGO_TARGET_DIR", Path::new(&shell.var("CARGO_TARGET_DIR")?).join("candle"));

    shell.change_dir("repository/candle");
    cmd!(shell, "cargo fmt --check").run()?;
    cmd!(shell, "cargo build --examples --test gpu --bench linear").run()?;
    cmd!(shell, "cargo test --doc").run()?;
    let example = Path::new(&shell.var("CARGO_TARGET_DIR")?).join("debug/examples/batch_invariance");
    let imports = cmd!(shell, "nm --dynamic --undefined-only {example}").read()?;
    ensure!(
        imports.contains("cublasGemmStridedBatchedEx"),
        "candle does not import the GEMM that the interposer serves"
    );
    Ok(())
}
