//! Batch-invariant reductions and normalizations of a matrix's rows.

use super::descriptor::GemmDescriptor;
use super::element::ElementType;
use super::error::{Error, Result};
use super::guarantee::Fingerprint;
use super::layout::Layout;
use super::shape::Shape;

/// A function of each row of a matrix. A row's bits depend on its values alone, on every GPU and on the CPU.
///
/// It accumulates in f32, or in f64 for f64 inputs, and rounds once to the output type.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reduction {
    /// `Σx`.
    Sum,
    /// `Σx / n`.
    Mean,
    /// `Σ|x|`.
    L1Norm,
    /// `√Σx²`.
    L2Norm,
    /// `Σ(x − mean)² / max(n − correction, 0)`.
    Variance {
        /// 1 for the sample variance, 0 for the population's.
        correction: f64,
    },
    /// The square root of the variance.
    StandardDeviation {
        /// As in [`Variance`](Self::Variance).
        correction: f64,
    },
    /// `log Σ exp(x)`.
    LogSumExp,
    /// `exp(x) / Σ exp(x)`, for each element.
    Softmax,
    /// `x − log Σ exp(x)`, for each element.
    LogSoftmax,
    /// `x / √(Σx² / n + epsilon) · weight + bias`, for each element.
    RmsNorm {
        /// Added under the square root.
        epsilon: f64,
    },
    /// `(x − mean) / √(variance + epsilon) · weight + bias`, for each element.
    LayerNorm {
        /// Added under the square root.
        epsilon: f64,
    },
}

impl Reduction {
    /// Every reduction, with PyTorch's default parameters. The order is part of the fingerprints.
    pub const ALL: [Self; 11] = [
        Self::Sum,
        Self::Mean,
        Self::L1Norm,
        Self::L2Norm,
        Self::Variance { correction: 1.0 },
        Self::StandardDeviation { correction: 1.0 },
        Self::LogSumExp,
        Self::Softmax,
        Self::LogSoftmax,
        Self::RmsNorm { epsilon: 1e-5 },
        Self::LayerNorm { epsilon: 1e-5 },
    ];
    /// The input types.
    pub const INPUT_TYPES: [ElementType; 4] = [ElementType::Bf16, ElementType::F16, ElementType::F32, ElementType::F64];
    /// A longer row's variance and exponentials are computed in chunks of this length, and then merged.
    pub const CHUNK_LENGTH: usize = gemm_bi_sys::GBI_REDUCE_CHUNK_LENGTH as usize;

    /// Its name, such as `log_softmax`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::L1Norm => "l1_norm",
            Self::L2Norm => "l2_norm",
            Self::Variance { .. } => "var",
            Self::StandardDeviation { .. } => "std",
            Self::LogSumExp => "logsumexp",
            Self::Softmax => "softmax",
            Self::LogSoftmax => "log_softmax",
            Self::RmsNorm { .. } => "rms_norm",
            Self::LayerNorm { .. } => "layer_norm",
        }
    }

    /// The same reduction with this `correction` or `epsilon`, if it has one.
    pub const fn with_parameter(self, parameter: f64) -> Self {
        match self {
            Self::Variance { .. } => Self::Variance { correction: parameter },
            Self::StandardDeviation { .. } => Self::StandardDeviation { correction: parameter },
            Self::RmsNorm { .. } => Self::RmsNorm { epsilon: parameter },
            Self::LayerNorm { .. } => Self::LayerNorm { epsilon: parameter },
            other => other,
        }
    }

    /// Whether the output has the input's shape. Otherwise it has one column.
    pub const fn is_elementwise(self) -> bool {
        matches!(self, Self::Softmax | Self::LogSoftmax) || self.epsilon().is_some()
    }

    /// Whether it is one sum of elementwise terms. Only these are as fast on column-major as on row-major inputs.
    pub const fn is_single_sum(self) -> bool {
        matches!(self, Self::Sum | Self::Mean | Self::L1Norm | Self::L2Norm)
    }

    /// The output for this input, row-major and dense.
    pub const fn output_layout(self, input: Layout) -> Layout {
        Layout::row_major(input.rows, if self.is_elementwise() { input.cols } else { 1 }).with_batch(input.batch)
    }

    /// Names the numerics. Like a GEMM's alpha, `correction` and `epsilon` count as inputs.
    pub fn fingerprint(self, input: ElementType, output: ElementType) -> Fingerprint {
        let index = Self::ALL.iter().take_while(|other| other.name() != self.name()).count();
        Fingerprint::for_reduction(index, input, output)
    }

    /// `Some` for the normalizations.
    pub(crate) const fn epsilon(self) -> Option<f64> {
        match self {
            Self::RmsNorm { epsilon } | Self::LayerNorm { epsilon } => Some(epsilon),
            _ => None,
        }
    }

    /// What the sums of a row are divided by.
    pub(crate) fn get_divisor(self, row_length: usize) -> f64 {
        match self {
            Self::Mean | Self::RmsNorm { .. } | Self::LayerNorm { .. } => row_length as f64,
            Self::Variance { correction } | Self::StandardDeviation { correction } => {
                (row_length as f64 - correction).max(0.0)
            }
            _ => 1.0,
        }
    }

    /// The checks that the GPU and the reference share. `parameters` are the weight and the bias.
    pub(crate) fn check_operands(self, x: Shape, output: ElementType, parameters: [Option<Shape>; 2]) -> Result<()> {
        check_reduction_input(x)?;
        let check_type = |operand, element| {
            let is_supported = element == x.element || element == x.element.accumulator();
            is_supported.ok_or(Error::TypeMismatch { operand, given: element, needed: x.element })
        };
        check_type("Y", output)?;
        for (operand, shape) in ["the weight", "the bias"].into_iter().zip(parameters) {
            let Some(shape) = shape else { continue };
            self.check_is_normalization(operand)?;
            check_type(operand, shape.element)?;
            shape.check(operand, shape.element, Layout::row_major(1, x.layout.cols))?;
        }
        Ok(())
    }

    pub(crate) fn check_is_normalization(self, operand: &str) -> Result<()> {
        self.epsilon().is_some().ok_or_else(|| {
            Error::unsupported(format_args!("{operand} with {}", self.name()), "it is for rms_norm and layer_norm")
        })
    }
}

pub(crate) fn check_reduction_input(Shape { element, layout }: Shape) -> Result<()> {
    if !Reduction::INPUT_TYPES.contains(&element) {
        return Err(Error::unsupported(format_args!("reducing {element} rows"), "X must be bf16, f16, f32 or f64"));
    }
    let row_count = layout.batch.saturating_mul(layout.rows);
    for (name, actual, limit) in [
        ("the row count of X", row_count, GemmDescriptor::MAX_EXTENT),
        ("the element count of X", row_count.max(1).saturating_mul(layout.cols), GemmDescriptor::MAX_ELEMENTS),
    ] {
        (actual <= limit).ok_or_else(|| Error::invalid(name, actual, format_args!("at most {limit}")))?;
    }
    Ok(())
}
