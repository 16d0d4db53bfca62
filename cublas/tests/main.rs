//! The tests of the cuBLAS interposer. One whose needs are not met is reported as ignored; `docs/cublas.md` lists them.

mod case;
mod cublas;
mod gpu;
mod headers;
mod linking;
mod mapping;
mod matmul_case;
mod netlib;
mod oracle;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use gemm_bi::{Device, Error};
use libtest_mimic::{Arguments, Trial};

use crate::cublas::{Cublas, find_interposer};

struct Suite {
    device: Option<Device>,
    cublas: Option<&'static Cublas>,
    /// The shared library.
    interposer: Option<PathBuf>,
    trials: Vec<Trial>,
}

impl Suite {
    fn add(&mut self, name: impl Into<String>, can_run: bool, test: impl FnOnce() -> Result<()> + Send + 'static) {
        let trial = Trial::test(name, move || test().map_err(|error| format!("{error:#}").into()));
        self.trials.push(trial.with_ignored_flag(!can_run));
    }
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let device = match Device::shared(0) {
        // The first is a build without kernels.
        Err(error) if matches!(error, Error::UnsupportedCombination { .. }) || error.is_no_gpu() => None,
        result => Some(result?),
    };
    let mut suite = Suite { device, cublas: Cublas::load(), interposer: find_interposer(), trials: Vec::new() };
    for add_tests in [mapping::add_tests, headers::add_tests, linking::add_tests, gpu::add_tests, netlib::add_tests] {
        add_tests(&mut suite);
    }
    Ok(libtest_mimic::run(&arguments, suite.trials).exit_code())
}
