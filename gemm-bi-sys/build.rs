//! Compiles `csrc` into a static library that holds a fatbin, and links the CUDA runtime.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, thread};

#[path = "build/architectures.rs"]
mod architectures;
#[path = "build/manifest.rs"]
mod manifest;
#[path = "build/nvcc.rs"]
mod nvcc;
#[path = "build/prebuilt.rs"]
mod prebuilt;

use architectures::Architectures;
use manifest::Manifest;

fn main() {
    if cfg!(feature = "cuda") {
        nvcc::run_build_script(build);
    } else {
        write_device_function_names();
    }
}

/// Lists the functions that `src/without_cuda.rs` defines as stubs: all but those of the kernel table.
fn write_device_function_names() {
    let names =
        include_str!("src/bindings.rs").split("pub fn ").skip(1).filter_map(|rest| Some(rest.split_once('(')?.0));
    let names = Vec::from_iter(names.filter(|name| !name.starts_with("gbi_get_kernel_")));
    let path = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("device_functions.rs");
    std::fs::write(path, format!("define_stubs!({});", names.join(", "))).expect("OUT_DIR is writable");
}

fn build() -> Result<(), String> {
    println!("cargo::rerun-if-changed=csrc");
    println!("cargo::rerun-if-env-changed={}", prebuilt::VARIABLE);
    let abi = prebuilt::abi_version("csrc".as_ref()).map_err(|error| format!("cannot read csrc: {error}"))?;
    println!("cargo::rustc-env=GEMM_BI_SOURCE_DIGEST={abi}");
    let runtime_directory = match env::var_os(prebuilt::VARIABLE).filter(|directory| !directory.is_empty()) {
        Some(directory) => {
            let library = prebuilt::check(directory.as_ref(), &abi)?;
            println!("cargo::rerun-if-changed={}", library.display());
            println!("cargo::rustc-link-lib=static={}", prebuilt::LIBRARY);
            println!("cargo::rustc-link-lib=stdc++");
            directory.into()
        }
        None => compile(&abi)?,
    };
    println!("cargo::rustc-link-search=native={}", runtime_directory.display());
    println!("cargo::rustc-link-lib=static=cudart_static");
    for library in ["dl", "rt", "pthread"] {
        println!("cargo::rustc-link-lib={library}");
    }
    Ok(())
}

/// Returns the directory of the CUDA runtime that the kernels were compiled for.
fn compile(abi: &str) -> Result<PathBuf, String> {
    println!("cargo::rerun-if-env-changed={}", Architectures::VARIABLE);
    let architectures = Architectures::parse(env::var(Architectures::VARIABLE).ok().as_deref())?;
    let nvcc = nvcc::Nvcc::find()?;
    let csrc = Path::new("csrc");
    let units = Manifest::read(csrc)?.generate_sources(csrc, &nvcc.output_directory)?;
    let queue =
        Mutex::new(units.iter().filter_map(|unit| Some((&unit.path, architectures.get_flags(unit.target, abi)?))));
    let run_worker = || -> Result<Vec<PathBuf>, String> {
        std::iter::from_fn(|| queue.lock().ok()?.next())
            .map(|(source, flags)| nvcc.compile(source, csrc, &flags))
            .collect::<Result<_, _>>()
            // Draining the queue stops the other workers, so that the error is reported without delay.
            .inspect_err(|_| while queue.lock().is_ok_and(|mut jobs| jobs.next().is_some()) {})
    };
    let job_count = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1).min(units.len());
    let mut objects = thread::scope(|scope| {
        let workers: Vec<_> = (0..job_count).map(|_| scope.spawn(run_worker)).collect();
        workers.into_iter().map(|worker| worker.join().expect("a compile job panicked")).collect::<Result<Vec<_>, _>>()
    })?
    .concat();
    objects.sort();
    nvcc::archive(prebuilt::LIBRARY, &objects)?;
    find_cuda_runtime(&nvcc.path)
}

fn find_cuda_runtime(nvcc: &Path) -> Result<PathBuf, String> {
    let nvcc = nvcc.canonicalize().map_err(|error| format!("{nvcc:?}: {error}"))?;
    let machine = env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default();
    // NVIDIA's installers, its wheels and conda, then Debian.
    let directories = ["lib64".into(), "lib".into(), format!("lib/{machine}-linux-gnu")];
    (nvcc.ancestors().skip(2).take(3))
        .flat_map(|root| directories.iter().map(|directory| root.join(directory)))
        .find(|directory| directory.join("libcudart_static.a").exists())
        .ok_or_else(|| format!("the toolkit of {nvcc:?} has no libcudart_static.a; install its CUDA runtime"))
}
