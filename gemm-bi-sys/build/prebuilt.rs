//! A kernel library that was compiled elsewhere.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// Names a directory that holds the kernels and the CUDA runtime that they were compiled for.
pub const VARIABLE: &str = "GEMM_BI_KERNELS_DIR";
pub const LIBRARY: &str = "gemm_bi_kernels";

/// A digest of the CUDA sources and the manifest, since the host relies on more of them than the ABI headers.
pub fn abi_version(csrc: &Path) -> io::Result<String> {
    let mut digest = Sha256::new();
    for entry in walkdir::WalkDir::new(csrc).follow_links(true).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| ["cu", "cuh", "h", "toml"].map(OsStr::new).contains(&extension)) {
            digest.update(fs::read(path)?);
        }
    }
    Ok(digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The path of the directory's kernel library, if that has this ABI version.
pub fn check(directory: &Path, abi: &str) -> Result<PathBuf, String> {
    const MARKER: &[u8] = b"gemm-bi kernel ABI ";
    let [library, runtime] = [LIBRARY, "cudart_static"].map(|name| directory.join(format!("lib{name}.a")));
    if !directory.is_absolute() || !runtime.exists() || !library.exists() {
        return Err(format!(
            "{VARIABLE} is {directory:?}, but must be the absolute path of a directory with lib{LIBRARY}.a and \
             libcudart_static.a; `cargo xtask dist` writes one to target/kernels"
        ));
    }
    let bytes = fs::read(&library).map_err(|error| format!("cannot read {library:?}: {error}"))?;
    let actual = bytes.windows(MARKER.len() + abi.len()).find_map(|window| window.strip_prefix(MARKER));
    match actual.map_or("none".into(), String::from_utf8_lossy) {
        actual if actual == abi => Ok(library),
        actual => Err(format!(
            "{library:?} has ABI version {actual}, but this gemm-bi needs {abi}; build it from the same sources, or \
             unset {VARIABLE}"
        )),
    }
}
