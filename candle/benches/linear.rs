//! The wall time of a layer's forward pass, beside that of the calls that `candle_nn::Linear` makes.
//!
//! Calls are enqueued back to back, so a small shape measures the host and a large one the GPU.

use std::time::Instant;

use candle_core::{DType, Device, Module, Result, Tensor};
use gemm_bi_candle::{Checkpoint, CheckpointFormat, Linear, QuantizedLinear};

const ROUND_COUNT: usize = 9;
/// Weights rotate through copies of at least this total size, so that they are not in L2, as in a model.
const WEIGHT_BYTES: usize = 512 << 20;
const MAX_COPY_COUNT: usize = 64;

/// Each candidate's median microseconds per call. Rounds alternate between the candidates.
fn measure_median_times<const N: usize>(
    device: &Device,
    call_count: usize,
    candidates: [&dyn Fn(usize) -> Result<Tensor>; N],
) -> Result<[f64; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..ROUND_COUNT {
        for (candidate, samples) in candidates.iter().zip(&mut samples) {
            let run_calls = || {
                (0..call_count).try_for_each(|call| candidate(call).map(drop))?;
                device.synchronize()
            };
            // Without this warm-up, the GPU's clock would follow the power draw of the previous candidate.
            run_calls()?;
            let start = Instant::now();
            run_calls()?;
            samples.push(start.elapsed().as_secs_f64() * 1e6 / call_count as f64);
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(ROUND_COUNT / 2, f64::total_cmp).1))
}

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let generate_tensor = |shape: &[usize]| Tensor::randn(0f32, 1.0, shape, &device)?.to_dtype(DType::BF16);
    println!("bf16, microseconds per call");
    println!("tokens,outputs,inputs,candle,Linear,candle with bias,Linear with bias,QuantizedLinear (int4)");
    for (outputs, inputs) in [(256, 256), (4096, 4096), (14336, 4096), (4096, 14336)] {
        let copy_count = WEIGHT_BYTES.div_ceil(2 * outputs * inputs).min(MAX_COPY_COUNT);
        let (weight, bias) = (generate_tensor(&[outputs, inputs])?, generate_tensor(&[outputs])?);
        let words = (0..outputs * inputs / 8).map(|index| (index as i32).wrapping_mul(0x2545_F491));
        let codes = Tensor::from_iter(words, &device)?.reshape((outputs, inputs / 8))?;
        let checkpoint =
            Checkpoint::new(CheckpointFormat::CompressedTensors, codes, generate_tensor(&[outputs, inputs / 128])?);
        let mut copies = Vec::new();
        for _ in 0..copy_count {
            let weight = weight.copy()?;
            let quantized = QuantizedLinear::new(&checkpoint, None, DType::BF16)?;
            copies.push((Linear::new(weight.clone(), None), Linear::new(weight, Some(bias.clone())), quantized));
        }
        for tokens in [1, 16, 256, 4096] {
            let x = generate_tensor(&[tokens, inputs])?;
            let run_candle = |call: usize| x.matmul(&copies[call % copy_count].0.weight().t()?);
            let times = measure_median_times(
                &device,
                if tokens > 256 { 50 } else { 200 },
                [
                    &run_candle,
                    &|call| copies[call % copy_count].0.forward(&x),
                    &|call| run_candle(call)?.broadcast_add(&bias),
                    &|call| copies[call % copy_count].1.forward(&x),
                    &|call| copies[call % copy_count].2.forward(&x),
                ],
            )?;
            println!("{tokens},{outputs},{inputs},{}", times.map(|time| format!("{time:.1}")).join(","));
        }
    }
    Ok(())
}
