//! The one error type.

use std::ffi::CStr;
use std::fmt::Display;

use gemm_bi_sys as sys;

use super::element::ElementType;

/// The result of a gemm-bi call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Except after [`Error::Cuda`], it has written nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A CUDA call failed.
    #[error("cannot {operation}: {}", describe_cuda(*code))]
    Cuda {
        /// What was being done.
        operation: &'static str,
        /// The `cudaError_t`.
        code: i32,
    },
    /// The NVIDIA driver is older than the CUDA runtime in this build needs.
    #[error(
        "the NVIDIA driver supports CUDA {}.{}, but this gemm-bi was built with CUDA {}.{}; upgrade the driver (CUDA 13 \
         needs 580 or newer)",
        driver.0, driver.1, runtime.0, runtime.1
    )]
    DriverTooOld {
        /// The major and minor numbers of the newest CUDA that the driver supports.
        driver: (u32, u32),
        /// Those of the runtime.
        runtime: (u32, u32),
    },
    /// No compiled kernel runs on the device.
    #[error("the device is sm_{major}{minor}; gemm-bi needs sm_80 or newer, and a build whose GEMM_BI_ARCHS covers it")]
    UnsupportedArchitecture {
        /// The compute capability's major number.
        major: u32,
        /// Its minor number.
        minor: u32,
    },
    /// An operand's elements are not of the type that the descriptor names.
    #[error("{operand} holds {given}, but must hold {needed}")]
    TypeMismatch {
        /// Which operand.
        operand: &'static str,
        /// The actual type.
        given: ElementType,
        /// The expected type.
        needed: ElementType,
    },
    /// A shape, stride or value is invalid, or exceeds a limit.
    #[error("{operand} is {given}, but must be {needed}")]
    InvalidProblem {
        /// Which operand or field.
        operand: &'static str,
        /// The actual value.
        given: String,
        /// The expected value.
        needed: String,
    },
    /// Each setting is valid, but their combination is not.
    #[error("{given} is not supported: {needed}")]
    UnsupportedCombination {
        /// The requested combination.
        given: String,
        /// The cause, or a supported alternative.
        needed: String,
    },
    /// The workspace is smaller than the plan asked for.
    #[error("the workspace has {given} bytes, but the plan needs {needed}; pass that many")]
    WorkspaceTooSmall {
        /// Its size in bytes.
        given: usize,
        /// [`GemmPlan::workspace_size`](crate::GemmPlan::workspace_size).
        needed: usize,
    },
    /// In [`self_test`](crate::self_test), the GPU's bits differ from the expected ones.
    #[error(
        "this GPU does not reproduce the reference in {sku}; do not rely on that mode here, and report this message"
    )]
    SelfTestFailed {
        /// The GEMM, and the kernel that ran it.
        sku: String,
    },
    /// A tuning cache cannot be read or written, or is corrupt, stale or for another GPU. The file is unchanged.
    #[error("cannot use the tuning cache {path:?}: {cause}")]
    TuningCache {
        /// The file.
        path: std::path::PathBuf,
        /// What is wrong with it.
        cause: String,
    },
}

const OUT_OF_MEMORY: i32 = 2;
const STUB_LIBRARY: i32 = 34;
pub(crate) const INSUFFICIENT_DRIVER: i32 = 35;
const NO_DEVICE: i32 = 100;
pub(crate) const NOT_SUPPORTED: i32 = 801;

impl Error {
    /// Whether the machine has no NVIDIA driver or no GPU. A driver that is too old does not count.
    pub fn is_no_gpu(&self) -> bool {
        matches!(self, Self::Cuda { code: STUB_LIBRARY | INSUFFICIENT_DRIVER | NO_DEVICE, .. })
    }

    /// Whether an allocation failed because memory is exhausted, or the device has no memory pools.
    pub(crate) fn is_memory_unavailable(&self) -> bool {
        matches!(self, Self::Cuda { code: OUT_OF_MEMORY | NOT_SUPPORTED, .. })
    }

    pub(crate) fn invalid(operand: &'static str, actual: impl Display, expected: impl Display) -> Self {
        Self::InvalidProblem { operand, given: actual.to_string(), needed: expected.to_string() }
    }

    pub(crate) fn unsupported(feature: impl Display, cause: impl Display) -> Self {
        Self::UnsupportedCombination { given: feature.to_string(), needed: cause.to_string() }
    }
}

pub(crate) fn check(operation: &'static str, code: sys::gbi_status) -> Result<()> {
    (code == 0).ok_or(Error::Cuda { operation, code })
}

/// `length` copies of `value`. The length comes from the caller, so exhausted host memory is an error and not an abort.
pub(crate) fn allocate_vec<T: Clone>(length: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(length).map_err(|_| {
        let bytes = length.saturating_mul(size_of::<T>());
        Error::invalid("a host allocation", format_args!("{bytes} bytes"), "small enough for the free host memory")
    })?;
    values.resize(length, value);
    Ok(values)
}

fn describe_cuda(code: i32) -> String {
    if !cfg!(feature = "cuda") {
        return format!("CUDA error {code}");
    }
    // SAFETY: both calls return a static C string for any code.
    let [name, text] =
        unsafe { [sys::gbi_get_status_name(code), sys::gbi_get_status_text(code)].map(|s| CStr::from_ptr(s)) };
    let hint = match code {
        OUT_OF_MEMORY => "; free device memory or ask for less",
        STUB_LIBRARY | INSUFFICIENT_DRIVER => "; install the NVIDIA driver (CUDA 13 needs 580 or newer)",
        NO_DEVICE => "; check nvidia-smi and CUDA_VISIBLE_DEVICES",
        _ => "",
    };
    format!("{} ({}){hint}", text.to_string_lossy(), name.to_string_lossy())
}
