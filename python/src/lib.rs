//! Runs gemm-bi on PyTorch's tensors, allocator and current stream, or on the CPU reference.

mod backend;
mod checkpoint;
mod error;
mod gemm;
mod mlp;
mod numerics;
mod reduction;
mod split_k;
mod tensor;
mod tuning;
mod weights;

use pyo3::prelude::*;

type Object<'py> = Bound<'py, PyAny>;

#[pymodule]
mod _native {
    use gemm_bi::{GemmDescriptor, Linear, MathMode};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        backend::set_reference_architecture,
        checkpoint::{describe_checkpoint, pack_checkpoint},
        gemm::gemm,
        mlp::{gated_gemm, gradient_gemm},
        numerics::{check_numerics, get_fingerprint},
        reduction::{normalize, reduce},
        split_k::{compute_partials, fold_partials},
        tuning::{RecordedGemms, load_tuning_cache, record_gemms, run_tune_command, unload_tuning_cache},
        weights::dequantize,
    };

    #[pymodule_export]
    const SEGMENT: usize = GemmDescriptor::DEFAULT_SEGMENT;
    #[pymodule_export]
    const TOKEN_SEGMENT: usize = Linear::DEFAULT_TOKEN_SEGMENT;

    /// Checks, in about a second, that a GPU reproduces the CPU reference in each mode, and raises an error if not.
    /// Returns the modes that have no model for it, and whose kernels were only compared with each other.
    #[pyfunction]
    #[pyo3(signature = (device = 0))]
    fn self_test(py: Python<'_>, device: usize) -> crate::error::Result<Vec<String>> {
        let report = py.detach(|| gemm_bi::self_test(&gemm_bi::Device::shared(device)?))?;
        Ok(report.unmodelled.iter().map(MathMode::to_string).collect())
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
