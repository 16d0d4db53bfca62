//! Invalid calls.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use gemm_bi::Semiring;
use gemm_bi_candle::{Checkpoint, CheckpointFormat, Linear, MathMode, QuantizedLinear, matmul, matmul_with_math};

use crate::support::open_gpu;

#[track_caller]
fn assert_error<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error with {expected:?}") };
    assert!(error.to_string().contains(expected), "expected {expected:?} in: {error}");
}

#[test]
fn matmul_names_the_cause() -> Result<()> {
    let gpu = open_gpu();
    let a = Tensor::zeros((4, 4), DType::BF16, &gpu)?;
    let on_cpu = a.to_device(&Device::Cpu)?;
    assert_error(matmul(&on_cpu, &on_cpu), "requires tensors on a CUDA device");
    assert_error(matmul(&a, &on_cpu), "device mismatch");
    assert_error(matmul(&a, &Tensor::zeros((4, 4), DType::F16, &gpu)?), "f16");
    assert_error(matmul(&Tensor::zeros((4, 4), DType::U8, &gpu)?, &a), "but got U8");
    assert_error(matmul(&a, &Tensor::zeros((4, 4), DType::I64, &gpu)?), "cannot read the dtype I64");
    assert_error(matmul(&a, &a.narrow(0, 0, 3)?), "[4, 4] and [3, 4]");
    assert_error(matmul(&a.get(0)?.get(0)?, &a), "[] and [4, 4]");
    assert_error(matmul_with_math(&a, &a, MathMode::Tf32), "bf16");
    let repeated = a.get(0)?.broadcast_as((1 << 40, 4))?;
    assert_error(matmul(&repeated, &repeated.t()?), "overflows usize");
    Ok(())
}

#[test]
fn linear_names_the_cause() -> Result<()> {
    let gpu = open_gpu();
    let create_zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, &gpu).unwrap();
    let (x, weight) = (create_zeros(&[2, 8]), create_zeros(&[4, 8]));
    let layer = Linear::new(weight.clone(), None);
    assert_error(layer.forward(&create_zeros(&[8, 2])), "8 inputs, but x has the shape [8, 2]");
    assert_error(layer.forward(&create_zeros(&[])), "x has the shape []");
    assert_error(layer.forward(&Tensor::zeros((2, 8), DType::F64, &gpu)?), "f64");
    assert_error(Linear::new(create_zeros(&[8]), None).forward(&x), "[outputs, inputs], but has [8]");
    assert_error(Linear::new(weight.clone(), Some(create_zeros(&[2]))).forward(&x), "shape [4], but has [2]");
    assert_error(
        Linear::new(weight.to_device(&Device::Cpu)?, None).forward(&x.to_device(&Device::Cpu)?),
        "CUDA device",
    );
    Ok(())
}

#[test]
fn quantized_linear_names_the_cause() -> Result<()> {
    let gpu = open_gpu();
    let (codes, scales) = (Tensor::zeros((8, 128), DType::U8, &gpu)?, Tensor::ones((8, 1), DType::F32, &gpu)?);
    let pack = |format, codes: Tensor, dtype| {
        QuantizedLinear::new(&Checkpoint::new(format, codes, scales.clone()), None, dtype)
    };
    assert_error(pack(CheckpointFormat::Awq, codes.clone(), DType::F16), "the tensor of codes");
    assert_error(pack(CheckpointFormat::Int8, codes.clone(), DType::F32), "f32");
    assert_error(pack(CheckpointFormat::Int8, codes.unsqueeze(0)?, DType::F16), "has the shape [1, 8, 128]");
    assert_error(pack(CheckpointFormat::Int8, codes.to_device(&Device::Cpu)?, DType::F16), "CUDA device");
    let layer = pack(CheckpointFormat::Int8, codes, DType::F16)?;
    assert_error(
        layer.forward(&Tensor::zeros((1, 128), DType::BF16, &gpu)?),
        "BF16, but the weights were packed for F16",
    );
    Ok(())
}

#[test]
fn an_unsupported_gradient_is_an_error() -> Result<()> {
    let (a, math) = (Var::ones((4, 4), DType::F32, &open_gpu())?, MathMode::Semiring(Semiring::MinPlus));
    let layer = Linear::new(a.as_tensor().clone(), None);
    assert_error(matmul_with_math(&a, &a, math)?.backward(), "has no gradients");
    assert_error(layer.clone().with_math(math).forward(&a)?.backward(), "has no gradients");
    assert_error(layer.forward(&a)?.backward()?.get(&a).unwrap().backward(), "gemm-bi linear gradient");
    Ok(())
}
