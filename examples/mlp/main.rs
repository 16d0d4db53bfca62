//! Trains a small MLP twice, eagerly and from a CUDA graph, and compares the weights bit for bit.

mod model;

use anyhow::{Result, ensure};
use gemm_bi::Device;

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let (eager, replayed) = (model::train(&device, false)?, model::train(&device, true)?);
    println!("step  eager loss  replayed loss");
    for ((step, eager), (_, replayed)) in eager.losses.iter().zip(&replayed.losses) {
        println!("{step:>4}  {eager:>10.6}  {replayed:>13.6}");
    }
    ensure!(eager.parameters == replayed.parameters, "the two runs' weights differ");
    println!("After {} steps all {} parameters have the same bits.", model::STEPS, eager.parameters.len());
    Ok(())
}
