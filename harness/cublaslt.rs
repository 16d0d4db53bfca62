//! The cuBLASLt baseline. Only benchmarks and tests load it, at run time.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, bail, ensure};
use gemm_bi::{Activation, DeviceBuffer, ElementType, GemmDescriptor, Layout, MathMode, Order, Stream};
use libloading::Library;

use crate::scales::{Scales, Scaling};

const WORKSPACE_BYTES: usize = 32 << 20;
const MAX_HEURISTIC_COUNT: usize = 16;

// From cublasLt.h and cublas_api.h.
const DESC_TRANSA: c_int = 3;
const DESC_TRANSB: c_int = 4;
const DESC_EPILOGUE: c_int = 7;
const DESC_BIAS_POINTER: c_int = 8;
const DESC_BIAS_DATA_TYPE: c_int = 26;
const DESC_BIAS_BATCH_STRIDE: c_int = 10;
const DESC_SCALE_POINTERS: [c_int; 2] = [17, 18];
const DESC_SCALE_MODES: [c_int; 2] = [31, 32];
const SCALE_SCALAR: i32 = 0;
const SCALE_OUTER_VECTOR: i32 = 3;
const SCALE_VECTOR_128: i32 = 4;
const SCALE_BLOCK_128: i32 = 5;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const EPILOGUE_NONE: u32 = 1;
const EPILOGUE_RELU: u32 = 2;
const EPILOGUE_BIAS: u32 = 4;
const EPILOGUE_GELU: u32 = 32;
const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_PEDANTIC: c_int = 69;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32I: c_int = 72;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const STATUS_NOT_SUPPORTED: c_int = 15;

type Handle = *mut c_void;
type Pointer = *const c_void;

#[repr(C)]
#[derive(Clone, Default)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

macro_rules! api {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct Api {
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Api {
            fn load(library: &Library) -> Result<Self> {
                // SAFETY: the signatures are those of cublasLt.h.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name))?,)* } })
            }
        }
    };
}

api! {
    cublasLtCreate(*mut Handle);
    cublasLtDestroy(Handle);
    cublasLtMatmulDescCreate(*mut Handle, c_int, c_int);
    cublasLtMatmulDescSetAttribute(Handle, c_int, Pointer, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(Handle, c_int, Pointer, usize);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, c_int, Pointer, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int);
    cublasLtMatmul(
        Handle, Handle, Pointer, Pointer, Handle, Pointer, Handle, Pointer, Pointer, Handle, *mut c_void, Handle,
        Pointer, *mut c_void, usize, Handle
    );
}

fn check_status(status: c_int) -> Result<()> {
    ensure!(status == 0, "a cuBLASLt call failed with status {status}");
    Ok(())
}

/// A cuBLASLt object and its destructor.
struct OwnedHandle(Handle, unsafe extern "C" fn(Handle) -> c_int);

impl OwnedHandle {
    fn new(destroy: unsafe extern "C" fn(Handle) -> c_int, create: impl FnOnce(*mut Handle) -> c_int) -> Result<Self> {
        let mut handle = null_mut();
        check_status(create(&mut handle))?;
        Ok(Self(handle, destroy))
    }
}

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        // SAFETY: the handle came from the matching constructor, and the library outlives it.
        unsafe { self.1(self.0) };
    }
}

/// The loaded library. The fields drop in this order.
pub struct CublasLt {
    handle: OwnedHandle,
    api: Api,
    library: Library,
}

impl CublasLt {
    /// Loads cuBLASLt from the dynamic linker's search path.
    pub fn load() -> Result<Self> {
        // SAFETY: the library's initialisers have no preconditions.
        let library = unsafe { Library::new("libcublasLt.so.13") }
            .context("cannot load cuBLASLt; add the directory of libcublasLt.so.13 to LD_LIBRARY_PATH")?;
        let api = Api::load(&library)?;
        // SAFETY: the handle is writable.
        let handle = OwnedHandle::new(api.cublasLtDestroy, |handle| unsafe { (api.cublasLtCreate)(handle) })?;
        Ok(Self { handle, api, library })
    }

    /// Returns the version, such as 130100.
    pub fn get_version(&self) -> Result<usize> {
        // SAFETY: the signature is that of cublasLt.h.
        Ok(unsafe { self.library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?() })
    }

    /// Prepares the first 16 heuristics' algorithms for dense operands, a row-major D and 32 MiB of workspace. Returns `None`
    /// if cuBLASLt does not support the problem.
    pub fn prepare<'a>(
        &'a self,
        stream: &Stream,
        descriptor: &GemmDescriptor,
        bias: Option<&'a DeviceBuffer<u8>>,
        scales: Option<&'a Scales>,
    ) -> Result<Option<Matmul<'a>>> {
        ensure!(descriptor.d_order == Order::RowMajor && descriptor.bias.is_some() == bias.is_some());
        let is_plain_s8 = (descriptor.input, descriptor.b_input, descriptor.output)
            == (ElementType::S8, ElementType::S8, ElementType::I32);
        let has_unsupported_type = descriptor.input.is_integer() && !is_plain_s8 || descriptor.output.is_quantised();
        if descriptor.ragged.is_some()
            || descriptor.math.semiring().is_some()
            || has_unsupported_type
            || scales.is_some() && descriptor.batch > 1
        {
            return Ok(None);
        }
        let compute = match (descriptor.math, descriptor.input) {
            (_, ElementType::F64) => COMPUTE_64F,
            (MathMode::Exact, _) => COMPUTE_32I,
            (MathMode::Tf32, _) => COMPUTE_32F_FAST_TF32,
            (MathMode::Strict, ElementType::Bf16 | ElementType::F16) => COMPUTE_32F_PEDANTIC,
            _ => COMPUTE_32F,
        };
        let activation = match descriptor.activation {
            Activation::Identity => 0,
            Activation::Relu => EPILOGUE_RELU,
            Activation::GeluTanh => EPILOGUE_GELU,
            _ => return Ok(None),
        };
        let epilogue = (activation | if bias.is_some() { EPILOGUE_BIAS } else { 0 }).max(EPILOGUE_NONE);
        let api = &self.api;

        // SAFETY: each call gets live handles, and each attribute value has the size that is passed with it.
        unsafe {
            let scale = get_data_type(descriptor.input.accumulator());
            let operation = OwnedHandle::new(api.cublasLtMatmulDescDestroy, |raw| {
                (api.cublasLtMatmulDescCreate)(raw, compute, scale)
            })?;
            let set_attribute = |attribute, value: &[u8]| {
                check_status((api.cublasLtMatmulDescSetAttribute)(
                    operation.0,
                    attribute,
                    value.as_ptr().cast(),
                    value.len(),
                ))
            };
            // cuBLAS is column-major, so it computes Dᵀ = Bᵀ·Aᵀ.
            set_attribute(DESC_TRANSA, &i32::from(descriptor.b_order == Order::ColMajor).to_ne_bytes())?;
            set_attribute(DESC_TRANSB, &i32::from(descriptor.a_order == Order::ColMajor).to_ne_bytes())?;
            set_attribute(DESC_EPILOGUE, &epilogue.to_ne_bytes())?;
            if let Some((bias, element)) = bias.zip(descriptor.bias) {
                set_attribute(DESC_BIAS_POINTER, &(bias.ptr_on(stream)? as usize).to_ne_bytes())?;
                set_attribute(DESC_BIAS_BATCH_STRIDE, &descriptor.bias_layout().batch_stride.to_ne_bytes())?;
                set_attribute(DESC_BIAS_DATA_TYPE, &get_data_type(element).to_ne_bytes())?;
            }
            for (scales, operand) in scales.into_iter().flat_map(|scales| [(scales, 0), (scales, 1)]) {
                let mode = match scales.scaling {
                    Scaling::Tensor => SCALE_SCALAR,
                    Scaling::Vector => SCALE_OUTER_VECTOR,
                    Scaling::Block => [SCALE_VECTOR_128, SCALE_BLOCK_128][operand],
                };
                set_attribute(
                    DESC_SCALE_POINTERS[1 - operand],
                    &(scales.buffers[operand].ptr_on(stream)? as usize).to_ne_bytes(),
                )?;
                set_attribute(DESC_SCALE_MODES[1 - operand], &mode.to_ne_bytes())?;
            }
            let create_layout = |element, layout: Layout| {
                let (contiguous_extent, outer_extent) = (layout.width() as u64, layout.lines() as u64);
                let matrix = OwnedHandle::new(api.cublasLtMatrixLayoutDestroy, |raw| {
                    (api.cublasLtMatrixLayoutCreate)(
                        raw,
                        get_data_type(element),
                        contiguous_extent,
                        outer_extent,
                        layout.leading as i64,
                    )
                })?;
                let set_attribute = |attribute, value: &[u8]| {
                    check_status((api.cublasLtMatrixLayoutSetAttribute)(
                        matrix.0,
                        attribute,
                        value.as_ptr().cast(),
                        value.len(),
                    ))
                };
                set_attribute(LAYOUT_BATCH_COUNT, &(layout.batch as i32).to_ne_bytes())?;
                set_attribute(LAYOUT_STRIDED_BATCH_OFFSET, &layout.batch_stride.to_ne_bytes())?;
                anyhow::Ok(matrix)
            };
            let (a, b) = (
                create_layout(descriptor.input, descriptor.a_layout())?,
                create_layout(descriptor.b_input, descriptor.b_layout())?,
            );
            let d = create_layout(descriptor.output, descriptor.d_layout())?;

            let preference =
                OwnedHandle::new(api.cublasLtMatmulPreferenceDestroy, |raw| (api.cublasLtMatmulPreferenceCreate)(raw))?;
            let max_workspace = (WORKSPACE_BYTES as u64).to_ne_bytes();
            check_status((api.cublasLtMatmulPreferenceSetAttribute)(
                preference.0,
                PREF_MAX_WORKSPACE_BYTES,
                max_workspace.as_ptr().cast(),
                8,
            ))?;
            let (mut heuristics, mut result_count) = (vec![Heuristic::default(); MAX_HEURISTIC_COUNT], 0);
            let status = (api.cublasLtMatmulAlgoGetHeuristic)(
                self.handle.0,
                operation.0,
                b.0,
                a.0,
                d.0,
                d.0,
                preference.0,
                MAX_HEURISTIC_COUNT as c_int,
                heuristics.as_mut_ptr(),
                &mut result_count,
            );
            heuristics.truncate(result_count as usize);
            // A result's other fields are valid only if its own status is success.
            heuristics.retain(|heuristic| heuristic.status == 0);
            match (status, heuristics.len()) {
                (STATUS_NOT_SUPPORTED, _) | (0, 0) => return Ok(None),
                (0, _) => {}
                _ => bail!("cuBLASLt's heuristic failed with status {status}"),
            }
            let workspace = DeviceBuffer::zeros(stream, WORKSPACE_BYTES)?;
            Ok(Some(Matmul {
                library: self,
                descriptor: *descriptor,
                operation,
                a,
                b,
                d,
                heuristics,
                heuristic_index: 0,
                workspace,
            }))
        }
    }
}

fn get_data_type(element: ElementType) -> c_int {
    match element {
        ElementType::F64 => 1,
        ElementType::F16 => 2,
        ElementType::S8 => 3,
        ElementType::I32 => 10,
        ElementType::Bf16 => 14,
        ElementType::E4m3 => 28,
        ElementType::E5m2 => 29,
        _ => 0,
    }
}

/// A prepared GEMM.
pub struct Matmul<'a> {
    library: &'a CublasLt,
    descriptor: GemmDescriptor,
    operation: OwnedHandle,
    a: OwnedHandle,
    b: OwnedHandle,
    d: OwnedHandle,
    heuristics: Vec<Heuristic>,
    /// The algorithm that [`run`](Self::run) uses, in the order of the heuristics. It starts at 0.
    pub heuristic_index: usize,
    workspace: DeviceBuffer<u8>,
}

impl Matmul<'_> {
    /// The number of algorithms, from 1 to 16.
    pub fn get_heuristic_count(&self) -> usize {
        self.heuristics.len()
    }

    /// Enqueues the GEMM. Each operand is a buffer and an offset in elements, which must be 256-byte aligned.
    pub fn run(
        &mut self,
        stream: &Stream,
        (a, a_offset): (&DeviceBuffer<u8>, usize),
        (b, b_offset): (&DeviceBuffer<u8>, usize),
        (d, d_offset): (&mut DeviceBuffer<u8>, usize),
    ) -> Result<()> {
        let GemmDescriptor { input, output, .. } = self.descriptor;
        a.view_as(input, a_offset, self.descriptor.a_layout())?;
        b.view_as(input, b_offset, self.descriptor.b_layout())?;
        d.view_as(output, d_offset, self.descriptor.d_layout())?;
        let a = a.ptr_on(stream)?.wrapping_add(a_offset * input.size()).cast();
        let b = b.ptr_on(stream)?.wrapping_add(b_offset * input.size()).cast();
        let d: *mut c_void = d.mut_ptr_on(stream)?.wrapping_add(d_offset * output.size()).cast();
        let (one, zero) = (input.accumulator().encode(1.0), 0u64);
        let alpha: Pointer = (&raw const one).cast();
        let (algorithm, workspace) = (
            self.heuristics[self.heuristic_index].algorithm.as_ptr().cast(),
            self.workspace.mut_ptr_on(stream)?.cast(),
        );
        let (handle, beta) = (self.library.handle.0, (&raw const zero).cast());
        // SAFETY: the operands were just checked against the layouts, and acquired on the stream.
        check_status(unsafe {
            (self.library.api.cublasLtMatmul)(
                handle,
                self.operation.0,
                alpha,
                b,
                self.b.0,
                a,
                self.a.0,
                beta,
                d,
                self.d.0,
                d,
                self.d.0,
                algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream.as_raw(),
            )
        })
    }
}
