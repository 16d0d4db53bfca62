//! Bundles the executables for a host that has only the NVIDIA driver.

use anyhow::Result;
use xshell::Shell;

use crate::build::Build;
use crate::cublas;

const OUTPUT_DIRECTORY: &str = "target/bundle";

pub fn write_bundle(shell: &Shell) -> Result<()> {
    let build = Build::run(shell)?;
    shell.remove_path(OUTPUT_DIRECTORY)?;
    let directory = shell.create_dir(OUTPUT_DIRECTORY)?;
    for target in ["demo", "gemm-bi-tune", "gpu", "gpu-fuzz", "scoreboard", "cublas-tests", "cublas-benchmark"] {
        shell.copy_file(
            build.find_program(target)?,
            directory.join(if target == "gpu" { "gpu-tests" } else { target }),
        )?;
    }
    cublas::add_to_bundle(shell, &build, &directory)?;
    let sizes = shell.read_dir(&directory)?.into_iter().map(|path| Ok(path.metadata()?.len()));
    println!("wrote {:.1} MB to {OUTPUT_DIRECTORY}", sizes.sum::<Result<u64>>()? as f64 / 1e6);
    Ok(())
}
