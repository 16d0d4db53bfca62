//! The `gemm-bi-tune` command and its progress bar, for the binary and for the Python package.

mod arguments;

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::ControlFlow;

use clap::Parser;
use gemm_bi::{Device, GemmDescriptor, Result, Stream, TuneOptions, TunedBucket};
use indicatif::{ProgressBar, ProgressStyle};

use crate::arguments::Arguments;

/// [`gemm_bi::tune`], with a progress bar on standard error if `shows_progress` and that is a terminal. It stops after
/// the bucket at which `is_interrupted` returns true.
pub fn tune_with_progress_bar(
    device: &Device,
    descriptors: &[GemmDescriptor],
    options: &TuneOptions,
    shows_progress: bool,
    mut is_interrupted: impl FnMut() -> bool,
) -> Result<Vec<TunedBucket>> {
    let bar = if shows_progress { ProgressBar::no_length() } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template("tuning {wide_bar} {pos}/{len} token buckets, {eta} left");
    bar.set_style(style.expect("the template is valid"));
    gemm_bi::tune(&Stream::new(device)?, descriptors, options, |progress| {
        bar.set_length(progress.total_count as u64);
        bar.set_position(progress.completed_count as u64);
        if is_interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
}

/// Runs the command, whose name is the first of `arguments`, and returns its exit status.
pub fn run_command(arguments: impl IntoIterator<Item = OsString>, is_interrupted: impl FnMut() -> bool) -> u8 {
    let arguments = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(error) => return error.print().map_or(1, |()| error.exit_code() as u8),
    };
    let run = || -> Result<(), Box<dyn std::error::Error>> {
        let (descriptors, device) = (arguments.list_descriptors()?, Device::open(arguments.device)?);
        let buckets = tune_with_progress_bar(&device, &descriptors, &arguments.build_options(), true, is_interrupted)?;
        Ok(write_report(&mut io::stdout(), &device, &buckets)?)
    };
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0)
}

fn write_report(out: &mut impl Write, device: &Device, buckets: &[TunedBucket]) -> io::Result<()> {
    let improved = Vec::from_iter(buckets.iter().filter_map(|bucket| Some((bucket, bucket.schedule?))));
    for (TunedBucket { descriptor: GemmDescriptor { m, n, k, .. }, speedup, .. }, schedule) in &improved {
        writeln!(out, "{m:>6} x {n:>6} x {k:>6}  {speedup:.2}x  {schedule}")?;
    }
    writeln!(out, "{}: {} of {} token buckets have a faster schedule", device.name(), improved.len(), buckets.len())
}
