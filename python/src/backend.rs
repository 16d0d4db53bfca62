//! Where a call runs: on a GPU's current stream, or on the CPU reference.

use std::sync::atomic::{AtomicU32, Ordering};

use gemm_bi::{Device, DeviceInfo, Generation, Stream, Workspace};
use pyo3::prelude::*;

use crate::error::{Result, reject};
use crate::tensor::Tensor;

/// 0 while the reference mode is off.
static REFERENCE_ARCHITECTURE: AtomicU32 = AtomicU32::new(0);

/// Runs CPU tensors on the reference of this architecture, such as 90, or rejects them if it is `None`.
#[pyfunction]
pub fn set_reference_architecture(architecture: Option<u32>) -> Result<()> {
    architecture.map(|architecture| DeviceInfo::for_architecture(architecture.into())).transpose()?;
    REFERENCE_ARCHITECTURE.store(architecture.unwrap_or(0), Ordering::Relaxed);
    Ok(())
}

pub enum Backend {
    Gpu(Stream),
    Reference(DeviceInfo, Generation),
}

impl Backend {
    /// The backend of the tensor's device.
    pub fn select(tensor: &Tensor<'_>) -> Result<Self> {
        if let Some((ordinal, raw_stream)) = tensor.get_cuda_stream()? {
            // SAFETY: the stream is the current one of a PyTorch device, which PyTorch keeps alive.
            return Ok(Self::Gpu(unsafe { Stream::from_raw(&Device::shared(ordinal)?, raw_stream) }));
        }
        match REFERENCE_ARCHITECTURE.load(Ordering::Relaxed) {
            architecture @ 1.. if tensor.is_on_cpu() => {
                let info = DeviceInfo::for_architecture(architecture.into())?;
                Ok(Self::Reference(info, info.generation().expect("each named architecture is modelled")))
            }
            _ => reject(format!(
                "{} is on {}, but must be on a CUDA device, or on the CPU within reference_mode()",
                tensor.name,
                tensor.object.getattr("device")?
            )),
        }
    }

    pub fn get_device_info(&self) -> &DeviceInfo {
        match self {
            Self::Gpu(stream) => stream.device().info(),
            Self::Reference(info, _) => info,
        }
    }
}

/// Calls `launch` with workspace from PyTorch's allocator, on the device of `like`. If that is out of
/// memory, it tries without, which gives the same bits.
pub fn with_workspace(
    like: &Tensor<'_>,
    bytes: usize,
    launch: impl FnOnce(Option<Workspace<'_>>) -> gemm_bi::Result<()>,
) -> Result<()> {
    if bytes == 0 {
        return Ok(launch(None)?);
    }
    // A pluggable allocator need not align its blocks.
    let (py, torch) = (like.object.py(), like.object.py().import("torch")?);
    let dtype = torch.getattr(pyo3::intern!(py, "uint8"))?;
    let memory =
        match like.allocate("the workspace", &[bytes + Workspace::ALIGNMENT], Some(&dtype)).map_err(PyErr::from) {
            Err(error) if error.is_instance(py, &torch.getattr("OutOfMemoryError")?) => {
                return launch(None).map_err(|_| error.into());
            }
            memory => memory?,
        };
    let data = memory.data.map_addr(|address| address.next_multiple_of(Workspace::ALIGNMENT));
    // SAFETY: the allocator reuses this memory only for later work on the same stream.
    Ok(launch(Some(unsafe { Workspace::from_raw(data, bytes) }?))?)
}
