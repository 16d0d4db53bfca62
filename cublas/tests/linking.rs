//! How the shared library binds, forwards and reports, in C programs on a test double of cuBLAS. They need no GPU.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::Suite;

const SOURCES: [(&str, &str); 4] = [
    ("cublas_subset.h", include_str!("clients/cublas_subset.h")),
    ("double.c", include_str!("clients/double.c")),
    ("client.c", include_str!("clients/client.c")),
    ("loader.c", include_str!("clients/loader.c")),
];
const FORWARDED: &str =
    "gemm-bi: cublasGemmEx ran on cuBLAS, which is not batch-invariant: a complex A is not supported\n";

pub fn add_tests(suite: &mut Suite) {
    let has_compiler = Command::new("cc").arg("--version").output().is_ok();
    let tests: [(_, fn(&Clients) -> _); 5] = [
        ("linked_before_cublas", check_linked_program),
        ("preloaded", check_preloaded_program),
        ("strict", check_strict_mode),
        ("two_local_versions", check_local_versions),
        ("no_cublas", check_missing_cublas),
    ];
    for (name, test) in tests {
        let interposer = suite.interposer.clone().filter(|_| has_compiler);
        suite.add(format!("linking::{name}"), interposer.is_some(), move || test(&Clients::new(&interposer.unwrap())?));
    }
}

/// What `client.c` prints if every call that gemm-bi does not run reaches this version of the double.
fn get_forwarded_output(version: u32) -> String {
    let gemm = format!("{version}: GemmEx 1 0 2 3 4 11 12 4 5 13 4 6 14 15 4 7 68 -1\ncomplex: 0\n");
    format!("{gemm}{gemm}{version}: Sgemm\ninvalid: 7\nempty: 0\nnull handle: 1\n{version}: LtMatmul\ninternal: 0\n")
}

struct Clients {
    directory: TempDir,
    interposer: PathBuf,
}

impl Clients {
    fn new(interposer: &Path) -> Result<Self> {
        let clients = Self { directory: tempfile::tempdir()?, interposer: interposer.canonicalize()? };
        SOURCES.iter().try_for_each(|(name, text)| std::fs::write(clients.directory.path().join(name), text))?;
        std::os::unix::fs::symlink(&clients.interposer, clients.directory.path().join("libgemm_bi_cublas.so"))?;
        Ok(clients)
    }

    fn compile(&self, arguments: &str) -> Result<()> {
        let mut command = Command::new("cc");
        command.args(["-std=c11", "-Wall", "-Werror", "-fPIC", "-L."]).args(arguments.split(' '));
        ensure!(command.current_dir(&self.directory).status()?.success(), "cc {arguments} failed");
        Ok(())
    }

    /// Builds both libraries with cuBLAS's SONAMEs and symbol versions.
    fn build_double(&self, version: u32) -> Result<()> {
        for (name, flags) in [("cublasLt", "-DLT".into()), ("cublas", format!("-l:libcublasLt.so.{version}"))] {
            let soname = format!("lib{name}.so.{version}");
            std::fs::write(self.directory.path().join("exports.map"), format!("{soname} {{ global: cublas*; }};"))?;
            let linker_flags = format!("-Wl,-soname,{soname},--version-script=exports.map,-Bsymbolic");
            self.compile(&format!("-shared -DVERSION={version} double.c {flags} {linker_flags} -o {soname}"))?;
        }
        Ok(())
    }

    fn build_program(&self, libraries: &str) -> Result<()> {
        self.build_double(13)?;
        self.compile(&format!("-DMAIN client.c {libraries} -Wl,-rpath-link=. -o program"))
    }

    fn check_output(&self, arguments: &[&str], variables: &[(&str, &str)], expected: [&str; 2]) -> Result<()> {
        let search_path = std::env::join_paths([self.directory.path(), self.interposer.parent().unwrap()])?;
        let output = Command::new(self.directory.path().join("program"))
            .args(arguments)
            .env_clear()
            .env("LD_LIBRARY_PATH", search_path)
            .envs(variables.iter().copied())
            .output()?;
        let actual = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success() && actual == expected, "{}: {actual:#?}, not {expected:#?}", output.status);
        Ok(())
    }
}

const PRELOAD: (&str, &str) = ("LD_PRELOAD", "libgemm_bi_cublas.so");

fn check_linked_program(clients: &Clients) -> Result<()> {
    clients.build_program("-lgemm_bi_cublas -l:libcublas.so.13")?;
    clients.check_output(&[], &[], [&get_forwarded_output(13), FORWARDED])
}

fn check_preloaded_program(clients: &Clients) -> Result<()> {
    clients.build_program("-l:libcublas.so.13")?;
    clients.check_output(&[], &[PRELOAD, ("GEMM_BI_CUBLAS_STRICT", "0")], [&get_forwarded_output(13), FORWARDED])
}

/// cuBLAS's own call of `cublasLtMatmul` still reaches cuBLASLt.
fn check_strict_mode(clients: &Clients) -> Result<()> {
    clients.build_program("-l:libcublas.so.13")?;
    let stdout = "complex: 15\ncomplex: 15\ninvalid: 7\nempty: 0\nnull handle: 1\n13: LtMatmul\ninternal: 0\n";
    let stderr = "gemm-bi: cublasGemmEx failed: a complex A is not supported\n\
                  gemm-bi: cublasSgemm_v2 failed: lda is 1, but must be at least 2\n\
                  gemm-bi: cublasSgemm_v2 failed: the handle is not initialized\n";
    clients.check_output(&[], &[PRELOAD, ("GEMM_BI_CUBLAS_STRICT", "1")], [stdout, stderr])
}

/// Two plugins, loaded with `RTLD_LOCAL` as Python's modules are, each reach their own version. The double aborts on a
/// handle of the other.
fn check_local_versions(clients: &Clients) -> Result<()> {
    for version in [12, 13] {
        clients.build_double(version)?;
        clients.compile(&format!("-shared client.c -l:libcublas.so.{version} -o plugin{version}.so"))?;
    }
    clients.compile("loader.c -ldl -o program")?;
    let stdout = [13, 12, 13].map(get_forwarded_output).concat();
    clients.check_output(&["plugin13.so", "plugin12.so", "plugin13.so"], &[PRELOAD], [&stdout, FORWARDED])
}

fn check_missing_cublas(clients: &Clients) -> Result<()> {
    let source = "#include \"cublas_subset.h\"\nint main(void) { return cublasDestroy_v2(0) != 1; }";
    std::fs::write(clients.directory.path().join("alone.c"), source)?;
    clients.compile("alone.c -lgemm_bi_cublas -o program")?;
    let stderr = "gemm-bi: cublasDestroy_v2 failed: no loaded cuBLAS has it; link libcublas after libgemm_bi_cublas\n";
    clients.check_output(&[], &[], ["", stderr])
}
