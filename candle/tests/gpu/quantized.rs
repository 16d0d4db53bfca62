//! `QuantizedLinear`.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use fastrand::Rng;
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{ElementType, GemmDescriptor};
use gemm_bi_candle::{Checkpoint, CheckpointFormat, QuantizedLinear};

use crate::support::{
    assert_same_bits, compute_reference, convert_to_host_matrix, convert_to_tensor, generate_tensor, get_element_type,
    open_gpu, poison_pool,
};

const N: usize = 72;
const K: usize = 384;
const GROUPS: usize = K / 128;

/// CPU tensors, with each optional one in some format.
fn generate_checkpoint(rng: &mut Rng, format: CheckpointFormat) -> Result<Checkpoint<Tensor>> {
    use CheckpointFormat::*;
    use DType::{BF16, F8E4M3, F16, F32, I32, U8};
    let byte_rng = &mut rng.fork();
    let mut generate_bytes = |dtype: DType, shape: [usize; 2], range: std::ops::RangeInclusive<u8>| {
        let count = shape[0] * shape[1] * dtype.size_in_bytes();
        Tensor::from_raw_buffer(
            &Vec::from_iter((0..count).map(|_| byte_rng.u8(range.clone()))),
            dtype,
            &shape,
            &Device::Cpu,
        )
    };
    let (codes, scales) = match format {
        Gptq | GptqV2 => (generate_bytes(I32, [K / 8, N], 0..=255), generate_tensor(rng, F16, &[GROUPS, N])),
        Awq => (generate_bytes(I32, [K, N / 8], 0..=255), generate_tensor(rng, F16, &[GROUPS, N])),
        CompressedTensors => (generate_bytes(I32, [N, K / 8], 0..=255), generate_tensor(rng, BF16, &[GROUPS, N])?.t()),
        CompressedTensorsInt8 => (generate_bytes(I32, [N, K / 4], 0..=255), generate_tensor(rng, F32, &[N, 1])),
        Int8 => (generate_bytes(U8, [N, K], 0..=255), generate_tensor(rng, F32, &[N, GROUPS])),
        E4m3 => (generate_bytes(F8E4M3, [N, K], 0x90..=0xC0), generate_tensor(rng, F32, &[])),
        Mxfp4 => (generate_bytes(U8, [N, K / 2], 0..=255), generate_bytes(U8, [N, K / 32], 123..=129)),
        Nvfp4 => (generate_bytes(U8, [N, K / 2], 0..=255), generate_bytes(F8E4M3, [N, K / 16], 0x20..=0x40)),
        _ => unreachable!("no generator for the format {format}"),
    };
    let mut checkpoint = Checkpoint::new(format, codes?, scales?);
    if matches!(format, Gptq | GptqV2 | Awq) {
        checkpoint = checkpoint.with_zero_points(generate_bytes(I32, [GROUPS, N / 8], 0..=255)?);
    }
    Ok(match format {
        GptqV2 => {
            checkpoint.with_group_indices(Tensor::from_iter((0..K).map(|_| rng.i32(0..GROUPS as i32)), &Device::Cpu)?)
        }
        Nvfp4 => checkpoint.with_global_scale(Tensor::new(0.3f32, &Device::Cpu)?),
        _ => checkpoint,
    })
}

#[test]
fn every_format_matches_the_reference() -> Result<()> {
    let (gpu, rng) = (open_gpu(), &mut Rng::with_seed(1));
    for (format, dtype) in
        CheckpointFormat::ALL.into_iter().flat_map(|format| [(format, DType::BF16), (format, DType::F16)])
    {
        let checkpoint = generate_checkpoint(rng, format)?;
        let mut matrices = checkpoint.try_map(convert_to_host_matrix)?;
        if format == CheckpointFormat::Int8 {
            let codes = &matrices.codes;
            matrices.codes = HostMatrix::from_bytes(codes.bytes().to_vec(), ElementType::S8, codes.layout()).unwrap();
        }
        let weight = convert_to_tensor(&reference::dequantize(&matrices, get_element_type(dtype)).unwrap())?;
        let bias = generate_tensor(rng, dtype, &[N])?;
        let tensors = checkpoint.try_map(|tensor| tensor.to_device(&gpu))?;
        poison_pool(&gpu)?;
        let layer = QuantizedLinear::new(&tensors, Some(bias.to_device(&gpu)?), dtype)?;
        assert_same_bits(&layer.dequantize()?, &weight, (format, dtype));

        let (bias, global_scale) = (convert_to_host_matrix(&bias)?, reference::get_global_scales(&matrices).unwrap());
        let epilogue = Epilogue { scales: [None, global_scale.as_ref()], ..Epilogue::default() };
        let set_format = |descriptor: GemmDescriptor| descriptor.with_weights(layer.layout().format());
        for tokens in [1, 16, 300] {
            let (x, dy) = (generate_tensor(rng, dtype, &[tokens, K])?, generate_tensor(rng, dtype, &[tokens, N])?);
            let x = Var::from_tensor(&x.to_device(&gpu)?)?;
            poison_pool(&gpu)?;
            let y = layer.forward(&x)?;
            let expected = compute_reference(&x, &weight.t()?, Epilogue { bias: Some(&bias), ..epilogue }, set_format)?;
            assert_same_bits(&y, &expected, ("Y", format, dtype, tokens));
            let gradients = y.mul(&dy.to_device(&gpu)?)?.backward()?;
            let expected = compute_reference(&dy, &weight, epilogue, set_format)?;
            assert_same_bits(gradients.get(&x).unwrap(), &expected, ("dX", format, dtype, tokens));
        }
    }
    Ok(())
}
