//! Tunes gemm-bi for this machine's GPU. `docs/tuning.md` describes it.

use std::process::ExitCode;

fn main() -> ExitCode {
    // SIGINT's default action is safe, since the cache is replaced atomically after each layer.
    gemm_bi_tune::run_command(std::env::args_os(), || false).into()
}
