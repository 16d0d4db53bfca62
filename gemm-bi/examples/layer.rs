//! Runs a linear layer on the first GPU, or on the CPU reference if there is none.

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{Device, DeviceBuffer, ElementType, GemmDescriptor, Generation, Linear, Stream, WeightLayout, bf16};

fn main() -> gemm_bi::Result<()> {
    let (tokens, inputs, outputs) = (8, 256, 64);
    let (x, w) = (vec![bf16::ONE; tokens * inputs], vec![bf16::ONE; outputs * inputs]);
    let y = match Device::open(0) {
        Err(error) if error.is_no_gpu() => {
            println!("Using the CPU reference: {error}");
            let layer = GemmDescriptor::new(tokens, outputs, inputs, ElementType::Bf16);
            let (x, w) = (HostMatrix::row_major(&x, tokens, inputs)?, HostMatrix::row_major(&w, outputs, inputs)?);
            reference::gemm(Generation::Hopper, &layer, &x, &w.transposed(), &Epilogue::default())?.to_vec()?
        }
        device => {
            let stream = Stream::new(&device?)?;
            let (x, w) = (DeviceBuffer::from_slice(&stream, &x)?, DeviceBuffer::from_slice(&stream, &w)?);
            let mut y = DeviceBuffer::<bf16>::zeros(&stream, tokens * outputs)?;
            let (x, w) = (x.matrix(tokens, inputs)?, w.matrix(outputs, inputs)?);
            Linear::new(WeightLayout::OutIn).forward(&stream, x, w, y.matrix_mut(tokens, outputs)?)?;
            y.to_vec(&stream)?
        }
    };
    assert_eq!(y, [bf16::from_f32(256.0); 512]);
    println!("Each of the {} results is {}.", y.len(), y[0]);
    Ok(())
}
