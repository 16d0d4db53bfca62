//! candle's CUDA storage as gemm-bi's views.

use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView, DeviceRepr};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CudaDevice, CudaStorage, DType, Error, Result, Storage, Tensor, bail};
use gemm_bi::cudarc::Scope;
use gemm_bi::{Device, E4m3, Element, ElementType, Layout, MatrixMut, MatrixRef, bf16, f16};

pub(crate) fn convert_error(error: gemm_bi::Error) -> Error {
    Error::Cuda(Box::new(error)).bt()
}

pub(crate) fn create_device_error() -> Error {
    Error::msg("gemm-bi requires tensors on a CUDA device; move them with `to_device`").bt()
}

/// The element type of a GEMM whose tensors have this `dtype`.
pub(crate) fn get_element_type(dtype: DType) -> Result<ElementType> {
    Ok(match dtype {
        DType::BF16 => ElementType::Bf16,
        DType::F16 => ElementType::F16,
        DType::F32 => ElementType::F32,
        DType::F64 => ElementType::F64,
        _ => bail!("gemm-bi requires the dtype BF16, F16, F32 or F64, but got {dtype:?}"),
    })
}

pub(crate) fn get_cuda_storage(storage: &Storage) -> Result<&CudaStorage> {
    let Storage::Cuda(storage) = storage else { return Err(create_device_error()) };
    Ok(storage)
}

/// The layout of a tensor's last two dimensions, if one of them has stride 1. A vector is one row.
fn get_matrix_layout(layout: &candle_core::Layout) -> Option<Layout> {
    let mut dimensions = layout.dims().iter().copied().zip(layout.stride().iter().copied()).rev();
    let [(cols, col_stride), (rows, row_stride)] = [(); 2].map(|()| dimensions.next().unwrap_or((1, 0)));
    if col_stride == 1 || cols <= 1 || rows == 0 {
        Some(Layout::row_major(rows, cols).with_leading(if rows > 1 { row_stride } else { cols }))
    } else {
        (row_stride == 1).then(|| Layout::row_major(cols, rows).with_leading(col_stride).transposed())
    }
}

/// `tensor` itself if the kernels can read its strides, and otherwise a contiguous copy.
pub(crate) fn ensure_unit_stride(tensor: &Tensor) -> Result<Tensor> {
    if get_matrix_layout(tensor.layout()).is_some() { Ok(tensor.clone()) } else { tensor.contiguous() }
}

macro_rules! define_elements {
    ($($variant:ident($element:ty)),+) => {
        /// A storage's elements, from a tensor's first one on.
        enum Elements<'a> {
            $($variant(CudaView<'a, $element>),)+
        }

        impl Elements<'_> {
            fn get_type(&self) -> ElementType {
                match self {
                    $(Self::$variant(_) => <$element>::TYPE,)+
                }
            }

            /// Views them with `layout`, or all of them as one row.
            fn view<'s, 'env>(&'env self, scope: &'s Scope<'env>, layout: Option<Layout>) -> gemm_bi::Result<MatrixRef<'s>> {
                match self {
                    $(Self::$variant(slice) => scope.view(slice, layout.unwrap_or(Layout::row_major(1, slice.len()))),)+
                }
            }
        }
    };
}

define_elements!(Bf16(bf16), F16(f16), F32(f32), F64(f64), I32(i32), S8(i8), U8(u8), E4m3(E4m3));

/// A tensor that a call reads.
pub(crate) struct Operand<'a> {
    elements: Elements<'a>,
    pub layout: &'a candle_core::Layout,
}

impl<'a> Operand<'a> {
    pub fn new(storage: &'a CudaStorage, layout: &'a candle_core::Layout) -> Result<Self> {
        fn skip_elements<T>(slice: &CudaSlice<T>, count: usize) -> CudaView<'_, T> {
            // An empty tensor can start past the end of its storage.
            slice.slice(count.min(slice.len())..)
        }
        let offset = layout.start_offset();
        let elements = match &storage.slice {
            CudaStorageSlice::BF16(slice) => Elements::Bf16(skip_elements(slice, offset)),
            CudaStorageSlice::F16(slice) => Elements::F16(skip_elements(slice, offset)),
            CudaStorageSlice::F32(slice) => Elements::F32(skip_elements(slice, offset)),
            CudaStorageSlice::F64(slice) => Elements::F64(skip_elements(slice, offset)),
            CudaStorageSlice::I32(slice) => Elements::I32(skip_elements(slice, offset)),
            CudaStorageSlice::U8(slice) | CudaStorageSlice::F8E8M0(slice) => Elements::U8(skip_elements(slice, offset)),
            CudaStorageSlice::F8E4M3(slice) => Elements::E4m3(reinterpret_bytes(skip_elements(slice, offset))),
            _ => bail!("gemm-bi cannot read the dtype {:?}", candle_core::backend::BackendStorage::dtype(storage)),
        };
        Ok(Self { elements, layout })
    }

    /// Reads U8 elements as i8, for which candle has no dtype.
    pub fn into_signed(self) -> Self {
        match self.elements {
            Elements::U8(bytes) => Self { elements: Elements::S8(reinterpret_bytes(bytes)), ..self },
            _ => self,
        }
    }

    /// The storage as one row that starts at the tensor's first element.
    pub fn view_memory<'s, 'env>(&'env self, scope: &'s Scope<'env>) -> gemm_bi::Result<MatrixRef<'s>> {
        self.elements.view(scope, None)
    }

    /// The type and layout of a tensor that has at most 2 dimensions, and has passed [`ensure_unit_stride`].
    pub fn describe_matrix(&self) -> (ElementType, Layout) {
        (self.elements.get_type(), get_matrix_layout(self.layout).expect("the tensor has a unit stride"))
    }

    /// Such a tensor as a matrix.
    pub fn view_matrix<'s, 'env>(&'env self, scope: &'s Scope<'env>) -> gemm_bi::Result<MatrixRef<'s>> {
        self.elements.view(scope, Some(self.describe_matrix().1))
    }
}

fn reinterpret_bytes<S, T: Element>(view: CudaView<'_, S>) -> CudaView<'_, T> {
    const { assert!(size_of::<S>() == 1 && size_of::<T>() == 1) };
    // SAFETY: both types are one byte, and every bit pattern is a valid `Element`.
    unsafe { view.transmute(view.len()) }.expect("the two types have equal sizes")
}

/// Allocates a row-major matrix on the stream of `device`, and calls `enqueue`, which must write every element.
///
/// `dtype` is U8 or passes [`get_element_type`]. `inputs` is passed through so that the scope can borrow from it.
pub(crate) fn write_new_storage<I: ?Sized>(
    device: &CudaDevice,
    dtype: DType,
    [rows, cols]: [usize; 2],
    inputs: &I,
    enqueue: impl for<'env> FnOnce(&Scope<'env>, &'env I, MatrixMut<'_>) -> gemm_bi::Result<()>,
) -> Result<CudaStorage> {
    // A broadcast operand can have any shape, and cudarc does not check the size in bytes for overflow.
    if rows.checked_mul(cols).and_then(|count| count.checked_mul(dtype.size_in_bytes())).is_none() {
        bail!("the size of a {dtype:?} result of {rows} × {cols} elements overflows usize");
    }
    let layout = Layout::row_major(rows, cols);
    match dtype {
        DType::BF16 => write_new_slice::<bf16, I>(device, layout, inputs, enqueue),
        DType::F16 => write_new_slice::<f16, I>(device, layout, inputs, enqueue),
        DType::F32 => write_new_slice::<f32, I>(device, layout, inputs, enqueue),
        DType::F64 => write_new_slice::<f64, I>(device, layout, inputs, enqueue),
        _ => write_new_slice::<u8, I>(device, layout, inputs, enqueue),
    }
}

fn write_new_slice<T: Element + CudaDType + DeviceRepr, I: ?Sized>(
    device: &CudaDevice,
    layout: Layout,
    inputs: &I,
    enqueue: impl for<'env> FnOnce(&Scope<'env>, &'env I, MatrixMut<'_>) -> gemm_bi::Result<()>,
) -> Result<CudaStorage> {
    let stream = device.cuda_stream();
    let gpu = Device::shared(stream.context().ordinal()).map_err(convert_error)?;
    // SAFETY: the slice is returned only after `enqueue` has written every element.
    let mut slice = unsafe { device.alloc::<T>(layout.rows * layout.cols) }?;
    let output = &mut slice;
    gemm_bi::cudarc::scope(&gpu, &stream, |scope| enqueue(scope, inputs, scope.view_mut(output, layout)?))
        .map_err(convert_error)?;
    Ok(CudaStorage::wrap_cuda_slice(slice, device.clone()))
}
