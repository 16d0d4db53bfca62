//! A row's bits at every batch size, through this crate and through candle's own matmul under the cuBLAS interposer.

use candle_core::{DType, Module, Result, Tensor, WithDType};
use fastrand::Rng;
use gemm_bi::{DeviceBuffer, Element, MathMode, Stream, WeightLayout, bf16, f16};
use gemm_bi_candle::{Linear, matmul};

use crate::support::{assert_same_bits, generate_tensor, get_element_type, multiply_on_cpu, open_gpu};

const BATCH_SIZES: [usize; 14] = [1, 2, 3, 7, 8, 16, 17, 33, 64, 100, 128, 257, 512, 1024];
const TOKENS: usize = 1024;
const OUTPUTS: usize = 520;
const INPUTS: usize = 2048;

fn run_native_layer<T: Element>(x: &[T], weight: &[T]) -> gemm_bi::Result<Vec<T>> {
    let stream = Stream::new(&gemm_bi::Device::shared(0)?)?;
    let (x, weight) = (DeviceBuffer::from_slice(&stream, x)?, DeviceBuffer::from_slice(&stream, weight)?);
    let (x, weight) = (x.matrix(TOKENS, INPUTS)?, weight.matrix(OUTPUTS, INPUTS)?);
    let mut y = DeviceBuffer::<T>::zeros(&stream, TOKENS * OUTPUTS)?;
    gemm_bi::Linear::new(WeightLayout::OutIn).forward(&stream, x, weight, y.matrix_mut(TOKENS, OUTPUTS)?)?;
    y.to_vec(&stream)
}

/// `forward` takes X and `[outputs, inputs]` weights.
fn check_batch_sizes<T: Element + WithDType>(forward: impl Fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<()> {
    let (gpu, rng, dtype) = (open_gpu(), &mut Rng::with_seed(1), T::DTYPE);
    let (x, weight) =
        (generate_tensor(rng, dtype, &[TOKENS, INPUTS])?, generate_tensor(rng, dtype, &[OUTPUTS, INPUTS])?);
    let native = run_native_layer::<T>(&x.flatten_all()?.to_vec1()?, &weight.flatten_all()?.to_vec1()?).unwrap();
    let native = Tensor::from_vec(native, (TOKENS, OUTPUTS), x.device())?;
    let reference =
        multiply_on_cpu(&x.narrow(0, 0, 16)?, &weight.t()?, MathMode::default_for(get_element_type(dtype)))?;
    assert_same_bits(&native.narrow(0, 0, 16)?, &reference, dtype);

    let (x, weight) = (x.to_device(&gpu)?, weight.to_device(&gpu)?);
    for (batch_size, start) in BATCH_SIZES.into_iter().flat_map(|size| [(size, 0), (size, TOKENS - size)]) {
        let y = forward(&x.narrow(0, start, batch_size)?, &weight)?;
        assert_same_bits(&y, &native.narrow(0, start, batch_size)?, (dtype, batch_size, start));
    }
    Ok(())
}

fn check_every_dtype(forward: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Copy) -> Result<()> {
    check_batch_sizes::<bf16>(forward)?;
    check_batch_sizes::<f16>(forward)?;
    check_batch_sizes::<f32>(forward)?;
    check_batch_sizes::<f64>(forward)
}

#[test]
fn linear_has_the_native_bits() -> Result<()> {
    check_every_dtype(|x, weight| Linear::new(weight.clone(), None).forward(x))
}

#[test]
fn matmul_has_the_native_bits() -> Result<()> {
    check_every_dtype(|x, weight| matmul(x, &weight.t()?))
}

#[test]
#[ignore = "requires LD_PRELOAD=libgemm_bi_cublas.so"]
fn interposed_matmul_has_the_native_bits() -> Result<()> {
    check_every_dtype(|x, weight| x.matmul(&weight.t()?))
}

#[test]
#[ignore = "requires LD_PRELOAD=libgemm_bi_cublas.so"]
fn interposed_batches_match_this_crate() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(2));
    for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
        let mut upload = |shape: &[usize]| generate_tensor(rng, dtype, shape)?.to_device(&gpu);
        // Attention in decode, where cuBLAS itself sums in another order.
        let (scores, values) = (upload(&[2, 4, 1, 3000])?, upload(&[2, 4, 3000, 64])?);
        assert_same_bits(&scores.matmul(&values)?, &matmul(&scores, &values)?, dtype);
    }
    Ok(())
}
