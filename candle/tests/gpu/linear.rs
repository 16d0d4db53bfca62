//! `Linear` and its gradients.

use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use fastrand::Rng;
use gemm_bi::reference::Epilogue;
use gemm_bi::{GemmDescriptor, MathMode};
use gemm_bi_candle::Linear;

use crate::support::{
    MODES, assert_same_bits, compute_reference, convert_to_host_matrix, generate_tensor, get_element_type,
    multiply_on_cpu, open_gpu, poison_pool, upload_with_random_strides,
};

fn compute_forward(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, math: MathMode) -> Result<Tensor> {
    let bias = bias.map(convert_to_host_matrix).transpose()?;
    let epilogue = Epilogue { bias: bias.as_ref(), ..Epilogue::default() };
    compute_reference(x, &weight.t()?, epilogue, |descriptor| descriptor.with_math(math))
}

#[test]
fn random_shapes_and_strides_match_the_reference() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(1));
    for (dtype, math) in MODES.into_iter().cycle().take(140) {
        let token_shape = Vec::from_iter((0..rng.usize(0..4)).map(|_| rng.usize(1..7)));
        let [outputs, inputs] = [80, 200].map(|max| if rng.u8(0..6) == 0 { 1 } else { rng.usize(1..max) });
        let x = generate_tensor(rng, dtype, &[&token_shape[..], &[inputs]].concat())?;
        let weight = generate_tensor(rng, dtype, &[outputs, inputs])?;
        let bias_dtype = if dtype != DType::F64 && rng.bool() { DType::F32 } else { dtype };
        let bias = rng.bool().then(|| generate_tensor(rng, bias_dtype, &[outputs])).transpose()?;
        let expected = compute_forward(&x.reshape(((), inputs))?, &weight, bias.as_ref(), math)?;

        let mut upload = |tensor: &Tensor| upload_with_random_strides(rng, tensor, &gpu);
        let layer = Linear::new(upload(&weight)?, bias.as_ref().map(&mut upload).transpose()?).with_math(math);
        let x = upload(&x)?;
        poison_pool(&gpu)?;
        let expected = expected.reshape([&token_shape[..], &[outputs]].concat())?;
        assert_same_bits(&layer.forward(&x)?, &expected, (math, x.layout(), layer.weight().layout()));
    }
    Ok(())
}

#[test]
fn gradients_match_the_reference() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(2));
    let (outputs, inputs) = (24, 40);
    // The last count spans two segments of tokens.
    for ((dtype, math), tokens) in MODES.into_iter().flat_map(|mode| [1, 37, 4200].map(|tokens| (mode, tokens))) {
        let bias_dtype = if dtype == DType::F16 { DType::F32 } else { dtype };
        let mut create_variable =
            |dtype, shape: &[usize]| Var::from_tensor(&generate_tensor(rng, dtype, shape)?.to_device(&gpu)?);
        let (x, weight) = (create_variable(dtype, &[1, tokens, inputs])?, create_variable(dtype, &[outputs, inputs])?);
        let bias = create_variable(bias_dtype, &[outputs])?;
        let dy = generate_tensor(rng, dtype, &[tokens, outputs])?;
        let layer = Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone())).with_math(math);
        let gradients = layer.forward(&x)?.mul(&dy.unsqueeze(0)?.to_device(&gpu)?)?.backward()?;

        let sum_over_tokens = |a: &Tensor, b: &Tensor, dtype| {
            compute_reference(a, b, Epilogue::default(), |descriptor: GemmDescriptor| {
                let descriptor = descriptor.with_math(math).with_output(get_element_type(dtype));
                descriptor.with_segment(gemm_bi::Linear::DEFAULT_TOKEN_SEGMENT)
            })
        };
        let ones = Tensor::ones((1, tokens), dtype, &Device::Cpu)?;
        for (name, variable, expected) in [
            ("dX", &x, multiply_on_cpu(&dy, &weight, math)?.unsqueeze(0)?),
            ("dW", &weight, sum_over_tokens(&dy.t()?, &x.squeeze(0)?, dtype)?),
            ("db", &bias, sum_over_tokens(&ones, &dy, bias_dtype)?.squeeze(0)?),
        ] {
            assert_same_bits(gradients.get(variable).unwrap(), &expected, (name, dtype, math, tokens));
        }
    }
    Ok(())
}

#[test]
fn a_frozen_weight_gets_no_gradient() -> Result<()> {
    let gpu = open_gpu();
    let (x, layer) = (Var::ones((2, 8), DType::F32, &gpu)?, Linear::new(Tensor::ones((4, 8), DType::F32, &gpu)?, None));
    let gradients = layer.forward(&x)?.backward()?;
    assert_eq!(gradients.get(&x).unwrap().to_vec2::<f32>()?, [[4.0; 8]; 2]);
    assert!(gradients.get(layer.weight()).is_none());
    Ok(())
}

/// Only the forward pass: candle's `backward` fails on an empty CUDA tensor.
#[test]
fn an_empty_dimension_gives_an_empty_result_or_the_bias() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(4));
    for [tokens, outputs, inputs] in [[0, 4, 8], [3, 0, 8], [3, 4, 0]] {
        let bias = generate_tensor(rng, DType::F32, &[outputs])?;
        let layer = Linear::new(Tensor::zeros((outputs, inputs), DType::F32, &gpu)?, Some(bias.to_device(&gpu)?));
        poison_pool(&gpu)?;
        let y = layer.forward(&Tensor::zeros((2, tokens, inputs), DType::F32, &gpu)?)?;
        assert_same_bits(&y, &bias.broadcast_left((2, tokens))?, [tokens, outputs, inputs]);
    }
    Ok(())
}

/// A graph holds only the work of the captured stream, so a replay on new inputs shows that the layer used it.
#[test]
fn a_graph_of_the_device_stream_replays_the_layer() -> Result<()> {
    let (gpu, rng) = (Device::new_cuda_with_stream(0)?, &mut Rng::with_seed(3));
    let stream = gpu.as_cuda_device()?.cuda_stream();
    // SAFETY: only one stream uses this device's tensors.
    unsafe { stream.context().disable_event_tracking() };
    let mut upload = |shape: &[usize]| generate_tensor(rng, DType::BF16, shape)?.to_device(&gpu);
    let (layer, x, y) = (Linear::new(upload(&[64, 512])?, Some(upload(&[64])?)), upload(&[5, 512])?, upload(&[5, 64])?);
    layer.forward(&x)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    y.slice_set(&layer.forward(&x)?, 0, 0)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    for replay in 0..2 {
        x.slice_set(&upload(&[5, 512])?, 0, 0)?;
        graph.launch().unwrap();
        assert_same_bits(&y, &compute_forward(&x, layer.weight(), layer.bias(), MathMode::TensorCore)?, replay);
    }
    Ok(())
}
