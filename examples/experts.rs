//! One training step of a mixture-of-experts layer. It is captured once, and replayed on new routing.

use anyhow::{Result, ensure};
use gemm_bi::{Device, DeviceBuffer, ElementType, Graph, Linear, Output, Stream, WeightLayout, bf16};
use gemm_bi_harness::data::{self, Distribution};

const EXPERTS: usize = 16;
const TOKENS: usize = 2048;
const INPUTS: usize = 512;
const OUTPUTS: usize = 768;

fn upload_random_matrix(stream: &Stream, rows: usize, cols: usize, seed: u64) -> Result<DeviceBuffer<bf16>> {
    Ok(DeviceBuffer::from_slice(
        stream,
        &data::generate_matrix(Distribution::Normal, ElementType::Bf16, rows, cols, seed).to_vec()?,
    )?)
}

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let (stream, linear) = (&Stream::new(&device)?, Linear::new(WeightLayout::OutIn));
    // The tokens are sorted by expert, with no padding. Each expert has a matrix of weights and a bias.
    let (x, dy) = (upload_random_matrix(stream, TOKENS, INPUTS, 1)?, upload_random_matrix(stream, TOKENS, OUTPUTS, 2)?);
    let (w, bias) = (
        upload_random_matrix(stream, EXPERTS * OUTPUTS, INPUTS, 3)?,
        upload_random_matrix(stream, EXPERTS, OUTPUTS, 4)?,
    );
    let (x, dy) = (x.matrix(TOKENS, INPUTS)?, dy.matrix(TOKENS, OUTPUTS)?);
    let (w, bias) = (w.matrices(EXPERTS, OUTPUTS, INPUTS)?, bias.matrices(EXPERTS, 1, OUTPUTS)?);

    let mut offsets = DeviceBuffer::<i32>::zeros(stream, EXPERTS)?;
    let mut y = DeviceBuffer::<bf16>::zeros(stream, TOKENS * OUTPUTS)?;
    let mut dx = DeviceBuffer::<bf16>::zeros(stream, TOKENS * INPUTS)?;
    let mut dw = DeviceBuffer::<f32>::zeros(stream, EXPERTS * OUTPUTS * INPUTS)?;
    let mut step = Graph::capture(&device, |stream| {
        let grouped = |matrix| Output::new(matrix).offsets(offsets.row());
        linear.forward(stream, x, w, grouped(y.matrix_mut(TOKENS, OUTPUTS)?).bias(bias))?;
        linear.backward_dx(stream, dy, w, grouped(dx.matrix_mut(TOKENS, INPUTS)?))?;
        linear.backward_dw(stream, dy, x, grouped(dw.matrices_mut(EXPERTS, OUTPUTS, INPUTS)?))
    })?;

    let mut single_token_result = DeviceBuffer::<bf16>::zeros(stream, OUTPUTS)?;
    let first_row = single_token_result.matrix_mut(1, OUTPUTS)?;
    linear.forward(stream, x.rows(0..1)?, w.matrices(0..1)?, Output::new(first_row).bias(bias.matrices(0..1)?))?;
    let single_token_result = single_token_result.to_vec(stream)?;

    for first_token_count in [1, 7, 128, 1500, TOKENS] {
        // The end offset of each expert's tokens. A router would write these on the GPU.
        let ends = (0..EXPERTS)
            .map(|expert| (first_token_count + (TOKENS - first_token_count) * expert / (EXPERTS - 1)) as i32);
        offsets.write(stream, 0, &Vec::from_iter(ends))?;
        step.launch(stream)?;
        let is_equal = y
            .to_vec(stream)?
            .iter()
            .zip(&single_token_result)
            .all(|(actual, expected)| actual.to_bits() == expected.to_bits());
        ensure!(is_equal, "the first token's bits changed");
        println!(
            "With {first_token_count:>4} tokens routed to its expert, the first token has the same bits as in a batch of 1."
        );
    }
    Ok(())
}
