//! Links for an older glibc than the host's, with Zig's stub libraries.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

/// The minor version of the oldest supported glibc, which is that of PyTorch's wheels.
pub const MIN_MINOR_VERSION: u32 = 28;

/// Installs Zig, and returns its path.
pub fn install_zig(shell: &Shell) -> Result<PathBuf> {
    let directory = tools::install(shell, "zig", &["ziglang==0.17.1"])?;
    shell.set_var("ZIG_GLOBAL_CACHE_DIR", directory.join("cache"));
    Ok(directory.join("ziglang/zig"))
}

/// Fails if the shared library needs a symbol of a newer glibc.
pub fn check_symbol_versions(shell: &Shell, library: &Path) -> Result<()> {
    let versions = cmd!(shell, "readelf --version-info {library}").read()?;
    for version in versions.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_2.")) {
        let minor_version: u32 =
            version.split(|character: char| !character.is_ascii_digit()).next().unwrap_or("").parse()?;
        ensure!(
            minor_version <= MIN_MINOR_VERSION,
            "{library:?} needs glibc 2.{minor_version}, not 2.{MIN_MINOR_VERSION}"
        );
    }
    Ok(())
}
