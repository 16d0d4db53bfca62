//! The distribution artifacts: the C library, the cuBLAS interposer, the wheel, and the kernels as a prebuilt library.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::build::Build;
use crate::{cublas, glibc, tools};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Its version changes only if the ABI breaks.
pub const SONAME: &str = "libgemm_bi.so.1";
const MAX_SHARED_BYTES: u64 = 30_000_000;

/// Lists the functions of the C header, sorted.
pub fn list_functions(shell: &Shell) -> Result<Vec<String>> {
    let bindings = shell.read_file("capi/src/bindings.rs")?;
    let mut names =
        Vec::from_iter(bindings.split("pub fn ").skip(1).filter_map(|rest| Some(rest.split_once('(')?.0.to_owned())));
    names.sort();
    Ok(names)
}

/// Writes `target/kernels`, and sets `GEMM_BI_KERNELS_DIR` so that later builds use it.
fn export_kernels(shell: &Shell, build: &Build) -> Result<()> {
    let directory = shell.create_dir("target/kernels")?;
    for name in ["libgemm_bi_kernels.a", "libcudart_static.a"] {
        let library = build.find_library(name)?;
        if !library.starts_with(&directory) {
            cmd!(shell, "cp --preserve=timestamps {library} {directory}").quiet().run()?;
        }
    }
    shell.set_var("GEMM_BI_KERNELS_DIR", directory);
    Ok(())
}

/// Links one object whose only global symbols are `functions`, so that the private CUDA runtime and Rust's standard
/// library cannot conflict with the caller's.
fn link_object(shell: &Shell, archive: &Path, functions: &[String], object: &Path) -> Result<()> {
    let [roots, globals] =
        ["undefined", "keep-global-symbol"].map(|flag| functions.iter().map(move |name| format!("--{flag}={name}")));
    cmd!(shell, "ld --relocatable --force-group-allocation {roots...} {archive} -o {object}").quiet().run()?;
    cmd!(shell, "objcopy {globals...} --strip-debug -R .llvmbc -R .llvmcmd {object}").quiet().run()?;
    Ok(cmd!(shell, "strip --strip-unneeded {object}").quiet().run()?)
}

/// Links `library`, whose file name is its SONAME, for the oldest supported glibc. Returns its size in bytes.
fn link_shared_library(shell: &Shell, object: &Path, export_pattern: &str, library: &Path) -> Result<u64> {
    let (zig, exports) = (glibc::install_zig(shell)?, object.with_extension("map"));
    let target = format!("{}-linux-gnu.2.{}", std::env::consts::ARCH, glibc::MIN_MINOR_VERSION);
    let soname = library.file_name().context("the library has no file name")?;
    shell.write_file(&exports, format!("{{ global: {export_pattern}; local: *; }};"))?;
    cmd!(
        shell,
        "{zig} c++ -target {target} -shared -s -Wl,--version-script={exports} -Wl,--gc-sections,--no-undefined,-z,nodelete
         -Wl,-soname,{soname} {object} -o {library}"
    )
    .quiet()
    .run()?;
    // For the linker, and for programs that were linked when `libgemm_bi.so` was the SONAME.
    std::os::unix::fs::symlink(soname, library.with_extension(""))?;
    glibc::check_symbol_versions(shell, library)?;
    let bytes = library.metadata()?.len();
    ensure!(bytes < MAX_SHARED_BYTES, "{soname:?} has {bytes} bytes, and must stay under {MAX_SHARED_BYTES}");
    Ok(bytes)
}

/// Checks that the library that the linker finds in `directory` has this SONAME, and needs only libc.
pub fn check_dynamic_section(shell: &Shell, directory: &Path, soname: &str) -> Result<()> {
    let library = directory.join(soname).with_extension("");
    let section = cmd!(shell, "readelf --dynamic {library}").read()?;
    ensure!(
        !section.contains("libcu") && !section.contains("libstdc++"),
        "{library:?} needs more than libc:\n{section}"
    );
    ensure!(section.contains(&format!("soname: [{soname}]")), "{library:?} has the wrong SONAME:\n{section}");
    Ok(())
}

/// Writes `target/dist` and its tarball, and returns the tarball.
pub fn write_distribution(shell: &Shell, build: &Build) -> Result<PathBuf> {
    export_kernels(shell, build)?;
    shell.remove_path("target/dist")?;
    let (lib, temp_directory) = (shell.create_dir("target/dist/lib")?, shell.create_temp_dir()?);
    shell.copy_file("capi/include/gemm_bi.h", shell.create_dir("target/dist/include")?)?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        shell.copy_file(licence, "target/dist")?;
    }
    for (directory, name) in [
        ("pkgconfig", "gemm_bi.pc"),
        ("cmake/gemm_bi", "gemm_bi-config.cmake"),
        ("cmake/gemm_bi", "gemm_bi-config-version.cmake"),
    ] {
        let template = shell.read_file(format!("capi/dist/{name}"))?;
        shell.write_file(lib.join(directory).join(name), template.replace("@VERSION@", VERSION))?;
    }

    let (object, archive) = (temp_directory.path().join("gemm_bi.o"), build.find_library("libgemm_bi_capi.a")?);
    link_object(shell, &archive, &list_functions(shell)?, &object)?;
    cmd!(shell, "ar rcsD {lib}/libgemm_bi.a {object}").quiet().run()?;
    let bytes = link_shared_library(shell, &object, "gemm_bi_*", &lib.join(SONAME))?;

    let (object, archive) = (temp_directory.path().join("cublas.o"), build.find_library("libgemm_bi_cublas.a")?);
    link_object(shell, &archive, &cublas::list_entry_points(shell, build)?, &object)?;
    link_shared_library(shell, &object, "cublas*", &lib.join(cublas::SONAME))?;

    let name = format!("gemm-bi-{VERSION}-{}-linux", std::env::consts::ARCH);
    let (tarball, rename) = (shell.current_dir().join(format!("target/{name}.tar.gz")), format!("s,^dist,{name},"));
    cmd!(shell, "tar -czf {tarball} --owner=0 --group=0 --transform {rename} -C target dist").quiet().run()?;
    println!(
        "wrote target/dist, with a shared library of {:.1} MB, target/{name}.tar.gz and target/kernels",
        bytes as f64 / 1e6
    );
    Ok(tarball)
}

/// Writes the wheel to `target/wheels`, and returns it.
pub fn write_wheel(shell: &Shell) -> Result<PathBuf> {
    if shell.var_os("GEMM_BI_KERNELS_DIR").is_none() {
        export_kernels(shell, &Build::run(shell)?)?;
    }
    let maturin = tools::install(shell, "maturin", &["maturin>=1.17,<2"])?.join("bin/maturin");
    // maturin audits the library's symbols against this tag.
    let (zig, platform) = (glibc::install_zig(shell)?, format!("manylinux_2_{}", glibc::MIN_MINOR_VERSION));
    shell.remove_path("target/wheels")?;
    cmd!(
        shell,
        "{maturin} build --release --zig --compatibility {platform} --manifest-path python/Cargo.toml
         --target-dir target/python --out target/wheels"
    )
    .env("CARGO_ZIGBUILD_ZIG_PATH", zig)
    .run()?;
    shell.read_dir("target/wheels")?.pop().context("maturin wrote no wheel")
}
