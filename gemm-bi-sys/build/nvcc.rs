//! Compiles CUDA files one by one. The build scripts share this file.
//!
//! `cc` would add `--device-c`, which makes ptxas drop setmaxnreg, and `-G` in debug profiles, and it
//! does not track headers. So it only names the host compiler and makes the archive.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[path = "ptxas.rs"]
mod ptxas;
#[path = "toolkit.rs"]
mod toolkit;

/// The compiler, and the directory of its objects and of generated sources.
pub struct Nvcc {
    pub path: PathBuf,
    pub output_directory: PathBuf,
    host_compiler: PathBuf,
}

impl Nvcc {
    pub fn find() -> Result<Self, String> {
        for variable in toolkit::VARIABLES {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let host_compiler = cc::Build::new().cpp(true).try_get_compiler().map_err(|error| error.to_string())?;
        Ok(Self {
            path: toolkit::find_nvcc()?,
            host_compiler: host_compiler.path().into(),
            output_directory: env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?.into(),
        })
    }

    /// Compiles `source` unless its object is up to date. ptxas's performance faults are warnings, since a user's
    /// nvcc may allocate registers differently, unless `GEMM_BI_DENY_SLOW_CODE` is 1.
    pub fn compile(&self, source: &Path, csrc: &Path, flags: &[String]) -> Result<PathBuf, String> {
        let relative_source = source.strip_prefix(&self.output_directory).unwrap_or(source);
        let object =
            self.output_directory.join(relative_source.to_string_lossy().replace(['/', '\\'], "-")).with_extension("o");
        let [stamp, dependencies, report] = ["command", "d", "ptxas"].map(|kind| object.with_extension(kind));
        let mut command = Command::new(&self.path);
        command.args(["-c", "-std=c++20", "-O3", "-fmad=false", "-Xptxas=-v", "--compress-mode=size"]);
        command.arg("-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions").arg("-ccbin").arg(&self.host_compiler);
        command
            .arg("-I")
            .arg(csrc)
            .arg("-I")
            .arg(csrc.join("include"))
            .arg("-I")
            .arg(&self.output_directory)
            .args(flags);
        command.args(["-MMD", "-MT", "object", "-MF"]).arg(&dependencies).arg("-o").arg(&object).arg(source);

        let command_line = format!("{command:?}");
        if fs::read_to_string(&stamp).is_ok_and(|last| last == command_line)
            && self.is_newer_than_inputs(&object, &dependencies).unwrap_or(false)
        {
            return Ok(object);
        }
        let write = |path: &Path, text: &str| fs::write(path, text).map_err(|error| format!("{path:?}: {error}"));
        write(&stamp, "")?;
        let output = command.output().map_err(|error| format!("cannot run {:?}: {error}", self.path))?;
        let messages = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(format!("{command_line} failed:\n{messages}"));
        }
        write(&report, &messages)?;
        let faults = ptxas::find_faults(&messages);
        let denies_faults = env::var_os("GEMM_BI_DENY_SLOW_CODE").is_some_and(|value| value == "1");
        if denies_faults && faults.iter().any(|fault| ptxas::is_for_tuned_architecture(fault)) {
            return Err(format!("{} would run slowly:\n{}", source.display(), faults.join("\n")));
        }
        for fault in faults {
            println!("cargo::warning={} may run slowly: {fault}", source.display());
        }
        write(&stamp, &command_line)?;
        Ok(object)
    }

    fn is_newer_than_inputs(&self, object: &Path, dependencies: &Path) -> std::io::Result<bool> {
        let modified = |path: &Path| fs::metadata(path)?.modified();
        let built = modified(object)?;
        // A make rule: "object : first \", then one input a line.
        for line in fs::read_to_string(dependencies)?.lines() {
            let input = line.trim_start_matches("object :").trim_end_matches('\\').trim().replace("\\ ", " ");
            if !input.is_empty() && modified(input.as_ref())? > built {
                return Ok(false);
            }
        }
        Ok(modified(&self.path)? <= built)
    }
}

/// Links the objects as a static library.
pub fn archive(name: &str, objects: &[PathBuf]) -> Result<(), String> {
    cc::Build::new().cpp(true).objects(objects).try_compile(name).map_err(|error| error.to_string())
}

/// Runs a build script's body, and reports its failure without a panic.
pub fn run_build_script(body: fn() -> Result<(), String>) {
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    if env::var_os("DOCS_RS").is_none()
        && let Err(message) = body()
    {
        eprintln!("{message}");
        std::process::exit(1);
    }
}
