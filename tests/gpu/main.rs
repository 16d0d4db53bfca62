//! The tests that need a GPU. Without one, each is reported as ignored.

mod arrays;
mod batches;
mod blas;
mod capture;
mod edges;
mod experts;
mod fixed_point;
mod indirect;
mod interfaces;
mod invariance;
mod kernels;
mod mlp;
mod numerics;
mod quantised;
mod reductions;
mod semirings;
mod split;
mod streams;
mod training;
mod tuning;
mod typed;
mod weights;
mod workspace;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use gemm_bi::{Device, Family, GemmDescriptor, Generation, MathMode, Preference, Semiring, Stream};
use gemm_bi_harness::case::{Case, Inputs};
use gemm_bi_harness::cublaslt::CublasLt;
use gemm_bi_harness::guarded::Placement;
use gemm_bi_harness::list_all_modes;
use gemm_bi_harness::sweep::list_schedules;
use libtest_mimic::{Arguments, Trial};

struct Suite {
    device: Option<Device>,
    trials: Vec<Trial>,
}

impl Suite {
    /// Adds a test that runs on a new stream.
    fn add(&mut self, name: impl Into<String>, test: impl FnOnce(&Stream) -> Result<()> + Send + 'static) {
        self.add_if(name, |_| true, test);
    }

    /// Like `add`, but the test is ignored unless `can_run` accepts the device.
    fn add_if(
        &mut self,
        name: impl Into<String>,
        can_run: impl FnOnce(&Device) -> bool,
        test: impl FnOnce(&Stream) -> Result<()> + Send + 'static,
    ) {
        let (device, runs) = (self.device.clone(), self.device.as_ref().is_some_and(can_run));
        let trial = Trial::test(name, move || {
            let stream = Stream::new(&device.ok_or("there is no GPU")?)?;
            test(&stream).and_then(|()| Ok(stream.synchronize()?)).map_err(|error| format!("{error:#}").into())
        });
        self.trials.push(trial.with_ignored_flag(!runs));
    }
}

/// Checks a case under the default plan, with and without workspace, and through C.
fn check_case(stream: &Stream, case: Case, placement: Placement) -> Result<()> {
    let inputs = case.generate_inputs();
    let (expected, mut operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, [placement; 6])?);
    let plan = operands.select_plan(&Preference::default())?;
    operands.run_and_verify(&plan, true, &expected)?;
    if runs_without_workspace(&case.descriptor) {
        operands.run_and_verify(&plan, false, &expected)?;
    }
    operands.check_through_c(&expected)
}

/// Checks `inputs` under each schedule that `preference` allows.
fn check_every_schedule(stream: &Stream, inputs: &Inputs, preference: Preference) -> Result<()> {
    let (expected, mut operands) =
        (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
    let schedules = list_schedules(stream, &inputs.case, &preference)?;
    ensure!(!schedules.is_empty(), "no schedule for {:?}", inputs.case.descriptor);
    for schedule in schedules {
        let plan = operands.select_plan(&Preference { schedule: Some(schedule), ..preference })?;
        operands.run_and_verify(&plan, true, &expected)?;
    }
    Ok(())
}

fn runs_without_workspace(descriptor: &GemmDescriptor) -> bool {
    descriptor.input.bits() > 8 && descriptor.math.semiring().is_none() && descriptor.math != MathMode::FixedPoint
}

/// Lists a descriptor of this shape for each type and mode.
fn list_descriptors_per_mode(m: usize, n: usize, k: usize) -> impl Iterator<Item = GemmDescriptor> {
    list_all_modes().into_iter().map(move |(input, math)| GemmDescriptor::new(m, n, k, input).with_math(math))
}

/// Lists a descriptor for each distinct mainloop and pack kernel. The semirings other than OrAnd share one.
fn list_descriptors_per_mainloop(m: usize, n: usize, k: usize) -> impl Iterator<Item = GemmDescriptor> {
    list_descriptors_per_mode(m, n, k)
        .filter(|descriptor| matches!(descriptor.math.semiring(), None | Some(Semiring::MinPlus | Semiring::OrAnd)))
}

/// Lists each kernel family that this GPU has for bf16, with the mode that it supports.
fn list_families(stream: &Stream, descriptor: GemmDescriptor) -> impl Iterator<Item = (GemmDescriptor, Preference)> {
    let hopper = stream.device().info().sm90_kernels.then_some((Family::Hopper, descriptor));
    let others = [(Family::Portable, descriptor), (Family::Simt, descriptor.with_math(MathMode::Strict))];
    hopper
        .into_iter()
        .chain(others)
        .map(|(family, descriptor)| (descriptor, Preference { family: Some(family), ..Preference::default() }))
}

fn has_hopper_rounding(device: &Device) -> bool {
    matches!(device.info().generation(), Some(Generation::Hopper | Generation::Blackwell))
}

fn has_cublas_on_hopper(device: &Device) -> bool {
    device.info().major == 9 && CublasLt::load().is_ok()
}

fn main() -> Result<ExitCode> {
    if let Some(mode) = std::env::var_os(capture::MODE_VARIABLE) {
        return capture::run_child(&mode).map(|()| ExitCode::SUCCESS);
    }
    let arguments = Arguments::from_args();
    let device = gemm_bi_harness::find_gpu()?.inspect_err(|reason| eprintln!("skipping the GPU tests: {reason}")).ok();
    let mut suite = Suite { device, trials: Vec::new() };
    for add_tests in [
        kernels::add_tests,
        arrays::add_tests,
        batches::add_tests,
        blas::add_tests,
        indirect::add_tests,
        experts::add_tests,
        mlp::add_tests,
        numerics::add_tests,
        quantised::add_tests,
        reductions::add_tests,
        semirings::add_tests,
        split::add_tests,
        fixed_point::add_tests,
        interfaces::add_tests,
        invariance::add_tests,
        edges::add_tests,
        streams::add_tests,
        capture::add_tests,
        training::add_tests,
        tuning::add_tests,
        typed::add_tests,
        weights::add_tests,
        workspace::add_tests,
    ] {
        add_tests(&mut suite);
    }
    Ok(libtest_mimic::run(&arguments, suite.trials).exit_code())
}
