//! The cuBLAS interposer's part of the bundle and of the package tests.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::Build;
use crate::{dist, tools};

pub const SONAME: &str = "libgemm_bi_cublas.so.1";
const LIBRARY: &str = "libgemm_bi_cublas.so";

fn list_exports(shell: &Shell, library: &Path) -> Result<Vec<String>> {
    let symbols = cmd!(shell, "nm --dynamic --defined-only --format=just-symbols {library}").read()?;
    Ok(symbols.lines().map(String::from).collect())
}

/// Lists the functions that cargo's own build of the library exports, sorted.
pub fn list_entry_points(shell: &Shell, build: &Build) -> Result<Vec<String>> {
    list_exports(shell, &build.find_library(LIBRARY)?)
}

/// Adds what `cublas-tests` looks for beside itself, and the PyTorch test.
pub fn add_to_bundle(shell: &Shell, build: &Build, directory: &Path) -> Result<()> {
    shell.copy_file(build.find_library(LIBRARY)?, directory)?;
    shell.copy_file("python/tests/test_cublas_preload.py", directory)?;
    // The adapter's cuBLAS functions stay undefined until the test preloads them.
    let (toolkit, runtime) = (tools::find_toolkit_directory()?, build.find_library("libcudart_static.a")?);
    Ok(cmd!(
        shell,
        "cc -std=c11 -O2 -Wall -Werror -shared -fPIC -isystem {toolkit}/include cublas/tests/clients/netlib_adapter.c
         {runtime} -Wl,--exclude-libs,ALL -ldl -lrt -lpthread -o {directory}/libnetlib_adapter.so"
    )
    .quiet()
    .run()?)
}

/// Tests the library in `directory` on a test double, and on the cuBLAS of each PyTorch environment. It also sets the
/// variable with which the Python tests find the library.
pub fn check_interposer(
    shell: &Shell,
    root: &Path,
    build: &Build,
    directory: &Path,
    environments: &[PathBuf],
) -> Result<()> {
    let (library, tests) = (directory.join(LIBRARY), build.find_program("cublas-tests")?);
    let exports = list_exports(shell, &library)?;
    let has_only_cublas_names = exports.iter().all(|name| name.starts_with("cublas"));
    ensure!(has_only_cublas_names && exports == list_entry_points(shell, build)?, "{LIBRARY} exports {exports:?}");
    dist::check_dynamic_section(shell, directory, SONAME)?;
    shell.set_var("GEMM_BI_CUBLAS_LIBRARY", &library);
    cmd!(shell, "{tests} linking::").run()?;

    let toolkit = tools::find_toolkit_directory()?;
    for cublas in environments.iter().map(|environment| environment.join("nvidia/cu13")) {
        let _library_path = shell.push_env("LD_LIBRARY_PATH", std::env::join_paths([directory, &cublas.join("lib")])?);
        let _headers = shell.push_env("GEMM_BI_CUBLAS_HEADERS", cublas.join("include"));
        for filter in ["headers::", "mapping::real_descriptors", "gpu::"] {
            cmd!(shell, "{tests} --format=terse {filter}").run()?;
        }
        cmd!(
            shell,
            "cc -std=c11 -Wall -Wextra -Werror -isystem {cublas}/include -isystem {toolkit}/include
             {root}/cublas/tests/clients/lt_client.c -L {directory} -L {cublas}/lib -lgemm_bi_cublas
             -l:libcublasLt.so.13 -o lt_client"
        )
        .run()?;
        cmd!(shell, "./lt_client").env("GEMM_BI_CUBLAS_STRICT", "1").run()?;
    }
    Ok(())
}
