//! Runs a two-layer network on one row within batches of several sizes, with this crate's layers and with candle's own
//! matmul, and counts the outputs that differ from the native API's.
//!
//! candle's column is all zeros only under `LD_PRELOAD=libgemm_bi_cublas.so`.

use std::error::Error;

use candle_core::{DType, Device, Module, Tensor};
use gemm_bi_candle::Linear;
use gemm_bi_candle::gemm_bi::{self, Activation, DeviceBuffer, Stream, WeightLayout, bf16};

const WIDTH: usize = 4096;

/// `relu(x·w1ᵀ)·w2ᵀ` for one row, without candle's operations.
fn run_native_network(x: &Tensor, weights: &[Tensor; 2]) -> Result<Vec<bf16>, Box<dyn Error>> {
    let stream = Stream::new(&gemm_bi::Device::open(0)?)?;
    let mut row = DeviceBuffer::from_slice(&stream, &x.to_vec1::<bf16>()?)?;
    for (weight, activation) in weights.iter().zip([Activation::Relu, Activation::Identity]) {
        let weight = DeviceBuffer::from_slice(&stream, &weight.flatten_all()?.to_vec1::<bf16>()?)?;
        let mut output = DeviceBuffer::<bf16>::zeros(&stream, WIDTH)?;
        let layer = gemm_bi::Linear::new(WeightLayout::OutIn).with_activation(activation);
        layer.forward(&stream, row.row(), weight.matrix(WIDTH, WIDTH)?, output.row_mut())?;
        row = output;
    }
    Ok(row.to_vec(&stream)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::new_cuda(0)?;
    let generate_matrix =
        |deviation: f32| Tensor::randn(0.0, deviation, (WIDTH, WIDTH), &device)?.to_dtype(DType::BF16);
    let (x, weights) = (generate_matrix(1.0)?, [generate_matrix(0.02)?, generate_matrix(0.02)?]);
    let layers = weights.clone().map(|weight| Linear::new(weight, None));
    let expected = run_native_network(&x.get(0)?, &weights)?;
    let count_differences = |y: Tensor| -> candle_core::Result<usize> {
        let row = y.get(0)?.to_vec1::<bf16>()?;
        Ok(row.iter().zip(&expected).filter(|(actual, expected)| actual.to_bits() != expected.to_bits()).count())
    };

    println!("Outputs of row 0, out of {WIDTH}, that differ from the native API's");
    println!("{:>10} {:>15} {:>15}", "batch size", "gemm-bi-candle", "Tensor::matmul");
    for batch_size in [1, 2, 8, 17, 64, 128, 500, 4096] {
        let batch = x.narrow(0, 0, batch_size)?;
        let layer_count = count_differences(layers[1].forward(&layers[0].forward(&batch)?.relu()?)?)?;
        let matmul_count = count_differences(batch.matmul(&weights[0].t()?)?.relu()?.matmul(&weights[1].t()?)?)?;
        println!("{batch_size:>10} {layer_count:>15} {matmul_count:>15}");
    }
    Ok(())
}
