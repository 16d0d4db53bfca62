//! The weight-only quantized layer.

use candle_core::op::BackpropOp;
use candle_core::{DType, Module, Result, Storage, Tensor, bail};
use gemm_bi::{Checkpoint, CheckpointFormat, PackedLayout, PackedWeightsRef};

use crate::linear_op::apply_linear;
use crate::storage::{
    Operand, convert_error, ensure_unit_stride, get_cuda_storage, get_element_type, write_new_storage,
};

/// A [`Linear`](crate::Linear) on frozen int4, int8, e4m3, MXFP4 or NVFP4 weights. It has the bits of the dense layer
/// on the [dequantized](Self::dequantize) weights, and gradients for its input and bias.
#[derive(Clone, Debug)]
pub struct QuantizedLinear {
    bytes: Tensor,
    layout: PackedLayout,
    dtype: DType,
    bias: Option<Tensor>,
}

impl QuantizedLinear {
    /// Packs the CUDA tensors of `checkpoint` for activations of `dtype`, BF16 or F16. It keeps none of them.
    ///
    /// Each tensor has at most 2 dimensions, and a vector is one row. The codes of [`CheckpointFormat::Int8`] are U8
    /// tensors of two's-complement bytes.
    pub fn new(checkpoint: &Checkpoint<Tensor>, bias: Option<Tensor>, dtype: DType) -> Result<Self> {
        let element = get_element_type(dtype)?;
        let tensors = checkpoint.try_map(|tensor| {
            if tensor.rank() > 2 {
                bail!("a checkpoint's tensor must have at most 2 dimensions, but has the shape {:?}", tensor.dims());
            }
            ensure_unit_stride(tensor)
        })?;
        let storages = tensors.map(Tensor::storage_and_layout);
        let mut operands = storages.try_map(|(storage, layout)| Operand::new(get_cuda_storage(storage)?, layout))?;
        if checkpoint.format == CheckpointFormat::Int8 {
            operands.codes = operands.codes.into_signed();
        }
        let layout = operands.map(Operand::describe_matrix).packed_layout(element).map_err(convert_error)?;
        let device = tensors.codes.device().as_cuda_device()?;
        let storage =
            write_new_storage(device, DType::U8, [1, layout.bytes()], &operands, |scope, operands, bytes| {
                let views = operands.try_map(|operand| operand.view_matrix(scope))?;
                gemm_bi::pack_weights(scope.stream(), &views, element, bytes).map(drop)
            })?;
        let bytes = Tensor::from_storage(Storage::Cuda(storage), layout.bytes(), BackpropOp::none(), false);
        Ok(Self { bytes, layout, dtype, bias })
    }

    /// The `[outputs, inputs]` weights that the layer multiplies. NVFP4's global scale is not applied.
    pub fn dequantize(&self) -> Result<Tensor> {
        let (storage, layout) = self.bytes.storage_and_layout();
        let storage = get_cuda_storage(&storage)?;
        let (bytes, shape) = (Operand::new(storage, layout)?, [self.layout.outputs(), self.layout.inputs()]);
        let storage = write_new_storage(&storage.device, self.dtype, shape, &bytes, |scope, bytes, weight| {
            gemm_bi::dequantize(scope.stream(), PackedWeightsRef::new(bytes.view_matrix(scope)?, self.layout)?, weight)
        })?;
        Ok(Tensor::from_storage(Storage::Cuda(storage), &shape, BackpropOp::none(), false))
    }

    /// The format, shape and size of the packed weights.
    pub fn layout(&self) -> PackedLayout {
        self.layout
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for QuantizedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.dtype() != self.dtype {
            bail!("x has the dtype {:?}, but the weights were packed for {:?}", x.dtype(), self.dtype);
        }
        apply_linear(x, &self.bytes, self.bias.as_ref(), None, Some(self.layout))
    }
}
