//! The release build that the other commands share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use cargo_metadata::{Artifact, Message};
use xshell::{Shell, cmd};

/// Every command selects these packages, so that cargo builds them once. maturin builds the Python package.
pub const PACKAGES: [&str; 6] = ["--release", "--workspace", "--exclude", "xtask", "--exclude", "gemm-bi-python"];

pub struct Build {
    artifacts: Vec<Artifact>,
    library_directories: Vec<PathBuf>,
}

impl Build {
    pub fn run(shell: &Shell) -> Result<Self> {
        let targets = ["--lib", "--bins", "--test=gpu", "--test=cublas-tests", "--bench=cublas-benchmark"];
        let command = cmd!(shell, "cargo build {PACKAGES...} {targets...} --message-format=json-render-diagnostics");
        let mut build = Self { artifacts: Vec::new(), library_directories: Vec::new() };
        for message in Message::parse_stream(command.read()?.as_bytes()) {
            match message? {
                Message::CompilerArtifact(artifact) => build.artifacts.push(artifact),
                Message::BuildScriptExecuted(script) => {
                    let directories =
                        script.linked_paths.iter().map(|path| path.as_str().trim_start_matches("native=").into());
                    build.library_directories.extend(directories);
                }
                _ => {}
            }
        }
        Ok(build)
    }

    /// Finds the executable of a target.
    pub fn find_program(&self, name: &str) -> Result<PathBuf> {
        let mut artifacts = self.artifacts.iter().filter(|artifact| artifact.target.name == name);
        let program = artifacts.find_map(|artifact| artifact.executable.as_ref());
        program.map(PathBuf::from).with_context(|| format!("the build has no {name}"))
    }

    /// Finds a library that cargo built, or that a build script links.
    pub fn find_library(&self, name: &str) -> Result<PathBuf> {
        let built = self.artifacts.iter().flat_map(|artifact| &artifact.filenames).map(PathBuf::from);
        let mut candidates = built.chain(self.library_directories.iter().map(|directory| directory.join(name)));
        candidates
            .find(|path| path.ends_with(name) && path.exists())
            .with_context(|| format!("the build has no {name}"))
    }
}
