//! Conversions between the header's enums and the Rust types.

use std::ffi::c_uint;

use gemm_bi::{
    Activation, CheckpointFormat, ElementType, MathMode, MlpEpilogue, Order, Ragged, Reduction, Result, Semiring,
    WeightCode, WeightLayout,
};

use crate::bindings::*;
use crate::boundary::invalid_argument;

/// A Rust type that has an enum in C.
pub trait Enum: Copy + PartialEq + 'static {
    /// The C enum's name, for error messages.
    const NAME: &str;
    /// Each C value with its Rust value.
    const VALUES: &[(c_uint, Self)];

    /// Converts to the C value.
    fn to_c(self) -> c_uint {
        Self::VALUES.iter().find(|(_, candidate)| *candidate == self).expect("the header has every value").0
    }

    /// Converts the C `value` of `field`, or rejects it if it is unknown.
    fn from_c(field: &'static str, value: c_uint) -> Result<Self> {
        let variant = Self::VALUES.iter().find(|(candidate, _)| *candidate == value).map(|(_, rust_value)| *rust_value);
        variant.ok_or_else(|| invalid_argument(field, value, format_args!("a {}", Self::NAME)))
    }
}

macro_rules! enums {
    ($($name:literal for $type:ty { $($value:ident => $rust_value:expr,)* })*) => {$(
        impl Enum for $type {
            const NAME: &str = $name;
            const VALUES: &[(c_uint, Self)] = &[$(($value, $rust_value)),*];
        }
    )*};
}

enums! {
    "gemm_bi_type other than GEMM_BI_NONE" for ElementType {
        GEMM_BI_BF16 => Self::Bf16,
        GEMM_BI_F16 => Self::F16,
        GEMM_BI_F32 => Self::F32,
        GEMM_BI_F64 => Self::F64,
        GEMM_BI_I32 => Self::I32,
        GEMM_BI_S8 => Self::S8,
        GEMM_BI_U8 => Self::U8,
        GEMM_BI_S4 => Self::S4,
        GEMM_BI_U4 => Self::U4,
        GEMM_BI_B1 => Self::B1,
        GEMM_BI_E4M3 => Self::E4m3,
        GEMM_BI_E5M2 => Self::E5m2,
        GEMM_BI_BOOL => Self::Bool,
    }
    "gemm_bi_mlp_epilogue" for MlpEpilogue {
        GEMM_BI_GATE => Self::Gate,
        GEMM_BI_ACTIVATION_GRADIENT => Self::ActivationGradient,
        GEMM_BI_GATE_GRADIENT => Self::GateGradient,
    }
    "gemm_bi_math" for MathMode {
        GEMM_BI_MATH_TENSOR_CORE => Self::TensorCore,
        GEMM_BI_MATH_STRICT => Self::Strict,
        GEMM_BI_MATH_TF32 => Self::Tf32,
        GEMM_BI_MATH_WIDENED => Self::Widened,
        GEMM_BI_MATH_EXACT => Self::Exact,
        GEMM_BI_MATH_XOR => Self::Xor,
        GEMM_BI_MATH_SPLIT => Self::Split,
        GEMM_BI_MATH_MIN_PLUS => Self::Semiring(Semiring::MinPlus),
        GEMM_BI_MATH_MAX_PLUS => Self::Semiring(Semiring::MaxPlus),
        GEMM_BI_MATH_MAX_MIN => Self::Semiring(Semiring::MaxMin),
        GEMM_BI_MATH_MIN_MAX => Self::Semiring(Semiring::MinMax),
        GEMM_BI_MATH_PLUS_MAX => Self::Semiring(Semiring::PlusMax),
        GEMM_BI_MATH_OR_AND => Self::Semiring(Semiring::OrAnd),
        GEMM_BI_MATH_FIXED_POINT => Self::FixedPoint,
    }
    "gemm_bi_activation" for Activation {
        GEMM_BI_IDENTITY => Self::Identity,
        GEMM_BI_RELU => Self::Relu,
        GEMM_BI_GELU => Self::Gelu,
        GEMM_BI_GELU_TANH => Self::GeluTanh,
        GEMM_BI_SILU => Self::Silu,
    }
    "gemm_bi_reduction_kind" for Reduction {
        GEMM_BI_REDUCE_SUM => Self::Sum,
        GEMM_BI_REDUCE_MEAN => Self::Mean,
        GEMM_BI_REDUCE_L1_NORM => Self::L1Norm,
        GEMM_BI_REDUCE_L2_NORM => Self::L2Norm,
        GEMM_BI_REDUCE_VARIANCE => Self::Variance { correction: 1.0 },
        GEMM_BI_REDUCE_STANDARD_DEVIATION => Self::StandardDeviation { correction: 1.0 },
        GEMM_BI_REDUCE_LOG_SUM_EXP => Self::LogSumExp,
        GEMM_BI_REDUCE_SOFTMAX => Self::Softmax,
        GEMM_BI_REDUCE_LOG_SOFTMAX => Self::LogSoftmax,
        GEMM_BI_REDUCE_RMS_NORM => Self::RmsNorm { epsilon: 1e-5 },
        GEMM_BI_REDUCE_LAYER_NORM => Self::LayerNorm { epsilon: 1e-5 },
    }
    "gemm_bi_order" for Order {
        GEMM_BI_ROW_MAJOR => Self::RowMajor,
        GEMM_BI_COL_MAJOR => Self::ColMajor,
    }
    "gemm_bi_grouping" for Ragged {
        GEMM_BI_GROUPED_M => Self::M,
        GEMM_BI_GROUPED_K => Self::K,
    }
    "gemm_bi_weight_layout" for WeightLayout {
        GEMM_BI_OUT_IN => Self::OutIn,
        GEMM_BI_IN_OUT => Self::InOut,
    }
    "gemm_bi_weight_code" for WeightCode {
        GEMM_BI_CODE_INT4 => Self::Int4,
        GEMM_BI_CODE_INT4_WITH_ZERO_POINTS => Self::Int4WithZeroPoints,
        GEMM_BI_CODE_E2M1 => Self::E2m1,
        GEMM_BI_CODE_INT8 => Self::Int8,
        GEMM_BI_CODE_E4M3 => Self::E4m3,
    }
    "gemm_bi_checkpoint_format" for CheckpointFormat {
        GEMM_BI_CHECKPOINT_GPTQ => Self::Gptq,
        GEMM_BI_CHECKPOINT_GPTQ_V2 => Self::GptqV2,
        GEMM_BI_CHECKPOINT_AWQ => Self::Awq,
        GEMM_BI_CHECKPOINT_COMPRESSED_TENSORS => Self::CompressedTensors,
        GEMM_BI_CHECKPOINT_COMPRESSED_TENSORS_INT8 => Self::CompressedTensorsInt8,
        GEMM_BI_CHECKPOINT_INT8 => Self::Int8,
        GEMM_BI_CHECKPOINT_E4M3 => Self::E4m3,
        GEMM_BI_CHECKPOINT_MXFP4 => Self::Mxfp4,
        GEMM_BI_CHECKPOINT_NVFP4 => Self::Nvfp4,
    }
}

/// Converts an enum whose 0 means none or the default.
pub(crate) fn convert_optional<T: Enum>(field: &'static str, value: c_uint) -> Result<Option<T>> {
    (value != 0).then(|| T::from_c(field, value)).transpose()
}
