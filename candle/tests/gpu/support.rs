//! Seeded tensors, and the results that they must give.

use candle_core::{DType, Device, Result, Tensor};
use fastrand::Rng;
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{ElementType, GemmDescriptor, Layout, MathMode};

/// Each dtype's default mode first, and then the others.
pub const MODES: [(DType, MathMode); 7] = [
    (DType::BF16, MathMode::TensorCore),
    (DType::F16, MathMode::TensorCore),
    (DType::F32, MathMode::Strict),
    (DType::F64, MathMode::Strict),
    (DType::BF16, MathMode::Strict),
    (DType::F32, MathMode::Tf32),
    (DType::F32, MathMode::Split),
];

const ELEMENT_TYPES: [(DType, ElementType); 7] = [
    (DType::BF16, ElementType::Bf16),
    (DType::F16, ElementType::F16),
    (DType::F32, ElementType::F32),
    (DType::F64, ElementType::F64),
    (DType::I32, ElementType::I32),
    (DType::U8, ElementType::U8),
    (DType::F8E4M3, ElementType::E4m3),
];

pub fn open_gpu() -> Device {
    Device::new_cuda(0).expect("these tests require a GPU")
}

pub fn get_element_type(dtype: DType) -> ElementType {
    ELEMENT_TYPES.iter().find(|pair| pair.0 == dtype).unwrap().1
}

/// A CPU tensor of uniform values in `[-1, 1)`.
pub fn generate_tensor(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| 2.0 * rng.f64() - 1.0));
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)
}

/// Uploads a CPU tensor with a random order of dimensions, and random guard bands of NaN along each.
pub fn upload_with_random_strides(rng: &mut Rng, tensor: &Tensor, gpu: &Device) -> Result<Tensor> {
    let mut order = Vec::from_iter(0..tensor.rank());
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let mut padded = tensor.permute(order.clone())?;
    let offsets = Vec::from_iter(order.iter().map(|_| rng.usize(0..3)));
    for (axis, &offset) in offsets.iter().enumerate().filter(|(_, offset)| **offset > 0) {
        let mut shape = padded.dims().to_vec();
        shape[axis] = offset;
        let guard = Tensor::full(f64::NAN, shape, &Device::Cpu)?.to_dtype(tensor.dtype())?;
        padded = Tensor::cat(&[&guard, &padded, &guard], axis)?;
    }
    let mut uploaded = padded.contiguous()?.to_device(gpu)?;
    for (axis, (&source_axis, offset)) in order.iter().zip(offsets).enumerate() {
        uploaded = uploaded.narrow(axis, offset, tensor.dim(source_axis)?)?;
    }
    uploaded
        .permute(Vec::from_iter((0..order.len()).map(|axis| order.iter().position(|&source| source == axis).unwrap())))
}

/// Frees NaNs to the stream's pool, so that the next outputs do not start with the values of an earlier call.
pub fn poison_pool(gpu: &Device) -> Result<()> {
    Tensor::from_vec(vec![u8::MAX; 1 << 20], 1 << 20, gpu).map(drop)
}

pub fn read_bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    tensor.to_device(&Device::Cpu)?.write_bytes(&mut bytes)?;
    Ok(bytes)
}

#[track_caller]
pub fn assert_same_bits(actual: &Tensor, expected: &Tensor, case: impl std::fmt::Debug) {
    assert_eq!((actual.dtype(), actual.dims()), (expected.dtype(), expected.dims()), "{case:?}");
    let [actual_bytes, expected_bytes] = [actual, expected].map(|tensor| read_bytes(tensor).unwrap());
    let mismatch = actual_bytes.iter().zip(&expected_bytes).position(|(actual, expected)| actual != expected);
    let index = mismatch.map(|byte_index| byte_index / actual.dtype().size_in_bytes());
    assert_eq!(index, None, "the index of the first element that differs in {:?}, for {case:?}", actual.dims());
}

/// A matrix, or a vector as one row.
pub fn convert_to_host_matrix(tensor: &Tensor) -> Result<HostMatrix<'static>> {
    let (rows, cols) = if tensor.rank() == 2 { tensor.dims2()? } else { (1, tensor.elem_count()) };
    Ok(HostMatrix::from_bytes(read_bytes(tensor)?, get_element_type(tensor.dtype()), Layout::row_major(rows, cols))
        .unwrap())
}

pub fn convert_to_tensor(matrix: &HostMatrix<'_>) -> Result<Tensor> {
    let dtype = ELEMENT_TYPES.iter().find(|pair| pair.1 == matrix.element()).unwrap().0;
    Tensor::from_raw_buffer(matrix.bytes(), dtype, &[matrix.layout().rows, matrix.layout().cols], &Device::Cpu)
}

/// `a·b` by the CPU reference, for the GPU's generation. `configure` sets what differs from the default numerics.
pub fn compute_reference(
    a: &Tensor,
    b: &Tensor,
    epilogue: Epilogue<'_>,
    configure: impl FnOnce(GemmDescriptor) -> GemmDescriptor,
) -> Result<Tensor> {
    let generation = gemm_bi::Device::shared(0).unwrap().info().generation().expect("the reference models this GPU");
    let descriptor = GemmDescriptor::new(a.dim(0)?, b.dim(1)?, a.dim(1)?, get_element_type(a.dtype()));
    let mut descriptor = configure(descriptor);
    descriptor.bias = epilogue.bias.map(HostMatrix::element);
    let (a, b) = (convert_to_host_matrix(a)?, convert_to_host_matrix(b)?);
    convert_to_tensor(&reference::gemm(generation, &descriptor, &a, &b, &epilogue).unwrap())
}

/// The same in the mode `math`, with no epilogue.
pub fn multiply_on_cpu(a: &Tensor, b: &Tensor, math: MathMode) -> Result<Tensor> {
    compute_reference(a, b, Epilogue::default(), |descriptor| descriptor.with_math(math))
}
