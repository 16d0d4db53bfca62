//! Netlib's BLAS testers, from Debian's `libblas-test`, through `clients/netlib_adapter.c` and the shared library.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::Suite;
use crate::cublas::find_bundled_file;

pub fn add_tests(suite: &mut Suite) {
    let debian_directory = || format!("/usr/lib/{}-linux-gnu/blas", std::env::consts::ARCH).into();
    let directory = std::env::var_os("GEMM_BI_NETLIB_TESTERS").map_or_else(debian_directory, PathBuf::from);
    let adapter = find_bundled_file("libnetlib_adapter.so");
    let libraries = (suite.interposer.clone().zip(adapter).zip(suite.cublas))
        .map(|((interposer, adapter), cublas)| ([interposer, adapter], cublas.soname));
    for (routine, level) in [("SGEMM", 3), ("DGEMM", 3), ("SGEMV", 2), ("DGEMV", 2)] {
        let can_run = suite.device.is_some() && libraries.is_some() && directory.join("xblat3s").exists();
        let (directory, libraries) = (directory.clone(), libraries.clone());
        suite.add(format!("netlib::{routine}"), can_run, move || {
            run_tester(&directory, &libraries.unwrap(), routine, level)
        });
    }
}

fn run_tester(directory: &Path, (libraries, cublas): &([PathBuf; 2], &str), routine: &str, level: u32) -> Result<()> {
    let (prefix, working_directory) = (routine[..1].to_lowercase(), tempfile::tempdir()?);
    // The tester's own input, with the other routines turned off.
    let select_routine = |line: &str| match line.contains("PUT F FOR NO TEST") && !line.starts_with(routine) {
        true => line.replacen(" T PUT", " F PUT", 1) + "\n",
        false => format!("{line}\n"),
    };
    let input = std::fs::read_to_string(directory.join(format!("{prefix}blat{level}.in")))?;
    let input_path = working_directory.path().join("input");
    std::fs::write(&input_path, String::from_iter(input.lines().map(select_routine)))?;
    // LD_PRELOAD cannot hold a path with a space.
    for (library, link) in libraries.iter().zip(["interposer.so", "adapter.so"]) {
        std::os::unix::fs::symlink(library.canonicalize()?, working_directory.path().join(link))?;
    }
    let libraries = format!("./interposer.so ./adapter.so {cublas}");
    // In strict mode no call reaches cuBLAS's GEMM, and the error exits test this library's own checks.
    let output = Command::new(directory.join(format!("xblat{level}{prefix}")))
        .current_dir(&working_directory)
        .stdin(std::fs::File::open(input_path)?)
        .envs([("LD_PRELOAD", libraries.as_str()), ("GEMM_BI_CUBLAS_STRICT", "1"), ("GEMM_BI_CUBLAS_LOG", "1")])
        .output()?;
    let summary = std::fs::read_to_string(working_directory.path().join(format!("{prefix}blat{level}.out")));
    let (summary, stderr) = (summary.unwrap_or_default(), String::from_utf8_lossy(&output.stderr));
    let (gemms, messages): (Vec<_>, Vec<_>) = stderr.lines().partition(|line| line.contains(" ran as "));
    for part in ["TESTS OF ERROR-EXITS", "COMPUTATIONAL TESTS"] {
        let has_passed = output.status.success() && summary.contains(&format!("{routine}  PASSED THE {part}"));
        ensure!(has_passed, "the tester ended with {}:\n{summary}\n{}", output.status, messages.join("\n"));
    }
    ensure!(gemms.len() > 1000, "gemm-bi ran only {} calls", gemms.len());
    Ok(())
}
