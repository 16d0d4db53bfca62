//! The environment variables, which are read once.

use std::sync::LazyLock;

use crate::mapping::numerics::Modes;

pub struct Settings {
    /// Whether a call that gemm-bi does not run fails, and is not forwarded.
    pub is_strict: bool,
    /// Whether each GEMM that gemm-bi runs is printed.
    pub logs_calls: bool,
    /// Those of a new handle.
    pub default_modes: Modes,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let is_enabled = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
    let has_value = |name, expected: &str| std::env::var_os(name).is_some_and(|value| value == expected);
    Settings {
        is_strict: is_enabled("GEMM_BI_CUBLAS_STRICT"),
        logs_calls: is_enabled("GEMM_BI_CUBLAS_LOG"),
        default_modes: Modes {
            disables_tf32: has_value("NVIDIA_TF32_OVERRIDE", "0"),
            emulates_f32: has_value("CUBLAS_EMULATE_SINGLE_PRECISION", "1"),
            ..Modes::default()
        },
    }
});
