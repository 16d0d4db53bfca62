//! The command line, and the GEMMs that it describes.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use gemm_bi::{
    Activation, ElementType, GemmDescriptor, MathMode, Order, Ragged, Result, TuneOptions, WeightCode, WeightFormat,
};

/// Times gemm-bi's kernels for linear layers on this GPU, and saves the fastest schedules. No result changes by a bit.
///
/// A program uses the file if the environment variable GEMM_BI_TUNING_CACHE names it.
#[derive(Parser)]
#[command(name = "gemm-bi-tune", version)]
pub struct Arguments {
    /// Each layer's outputs and inputs, such as 14336x4096.
    #[arg(value_name = "NxK", required = true, value_parser = parse_layer)]
    layers: Vec<[usize; 2]>,
    /// The file into which the results are merged.
    #[arg(long, value_name = "FILE")]
    cache: PathBuf,
    /// The largest M: the tokens in one call or, with --experts, the rows of all experts.
    #[arg(long, value_name = "M", default_value = "8192")]
    max_tokens: NonZeroUsize,
    /// The input type, such as bf16, f16, f32, e4m3 or s8.
    #[arg(long, value_name = "TYPE", default_value = "bf16", value_parser = parse_type)]
    input: ElementType,
    /// The output type. By default it is the input type, or the accumulator's for inputs of 8 bits or fewer.
    #[arg(long, value_name = "TYPE", value_parser = parse_type)]
    output: Option<ElementType>,
    /// The math mode, such as tensor, strict, tf32 or split. By default it is the input type's.
    #[arg(long, value_name = "MODE", value_parser = |name: &str| parse_name(name, &MathMode::ALL))]
    math: Option<MathMode>,
    /// The segment length of the forward pass and dX.
    #[arg(long, value_name = "K", default_value_t = GemmDescriptor::DEFAULT_SEGMENT)]
    segment: usize,
    /// The layers have a fused GELU or SiLU.
    #[arg(long)]
    activation: bool,
    /// The fp8 operands have block scales.
    #[arg(long)]
    block_scales: bool,
    /// The weights are stored as [inputs, outputs].
    #[arg(long, conflicts_with = "weights")]
    in_out: bool,
    /// The weights are packed in this format.
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    weights: Option<Weights>,
    /// The inputs that share a scale, for formats other than mxfp4 and nvfp4. Use 128 for a scale per channel.
    #[arg(long, value_name = "K", default_value_t = 128, requires = "weights")]
    group_size: usize,
    /// Each layer is a strided batch of this many GEMMs.
    #[arg(long, value_name = "COUNT", default_value = "1")]
    batch: NonZeroUsize,
    /// Each layer is a grouped GEMM of this many experts.
    #[arg(long, value_name = "COUNT", conflicts_with = "batch")]
    experts: Option<NonZeroUsize>,
    /// Also tune dX and dW.
    #[arg(long)]
    backward: bool,
    /// The time budget for each GEMM's whole range of M.
    #[arg(long, default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// The CUDA ordinal of the GPU.
    #[arg(long, value_name = "ORDINAL", default_value_t = 0)]
    pub device: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Weights {
    Int4,
    Int4ZeroPoints,
    Int8,
    E4m3,
    Mxfp4,
    Nvfp4,
}

impl Weights {
    fn get_format(self, group_size: usize) -> Result<WeightFormat> {
        match self {
            Self::Int4 => WeightFormat::new(WeightCode::Int4, group_size),
            Self::Int4ZeroPoints => WeightFormat::new(WeightCode::Int4WithZeroPoints, group_size),
            Self::Int8 => WeightFormat::new(WeightCode::Int8, group_size),
            Self::E4m3 => WeightFormat::new(WeightCode::E4m3, group_size),
            Self::Mxfp4 => Ok(WeightFormat::MXFP4),
            Self::Nvfp4 => Ok(WeightFormat::NVFP4),
        }
    }
}

fn parse_layer(text: &str) -> Result<[usize; 2], &'static str> {
    let parse_extent = |extent: &str| extent.parse().ok().map(NonZeroUsize::get);
    let extents = text.split_once(['x', 'X', '×']).and_then(|(n, k)| Some([parse_extent(n)?, parse_extent(k)?]));
    extents.ok_or("expected two positive integers, as in 14336x4096")
}

fn parse_name<T: Copy + Display>(name: &str, values: &[T]) -> Result<T, String> {
    let value = values.iter().find(|value| value.to_string().eq_ignore_ascii_case(name));
    value
        .copied()
        .ok_or_else(|| format!("expected one of {}", Vec::from_iter(values.iter().map(T::to_string)).join(", ")))
}

fn parse_type(name: &str) -> Result<ElementType, String> {
    parse_name(name, &ElementType::ALL)
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("expected a number of seconds that is not negative")
}

impl Arguments {
    /// Each is validated, so that an invalid layer is reported even without a GPU.
    pub fn list_descriptors(&self) -> Result<Vec<GemmDescriptor>> {
        let mut descriptors = Vec::new();
        for &[n, k] in &self.layers {
            let layer = GemmDescriptor::new(self.max_tokens.get(), n, k, self.input).with_segment(self.segment);
            let mut layer = match self.experts {
                Some(experts) => layer.with_groups(experts.get(), Ragged::M),
                None => layer.with_batch(self.batch.get()),
            }
            .with_math(self.math.unwrap_or(layer.math));
            layer.output = self.output.unwrap_or(layer.output);
            layer.activation = if self.activation { Activation::Gelu } else { Activation::Identity };
            layer.block_scaled = self.block_scales;
            layer.b_order = if self.in_out { Order::RowMajor } else { Order::ColMajor };
            layer.weights = self.weights.map(|weights| weights.get_format(self.group_size)).transpose()?;
            layer.validate()?;
            descriptors.push(layer);
            descriptors.extend(layer.list_backward_passes().into_iter().filter(|_| self.backward));
        }
        Ok(descriptors)
    }

    pub fn build_options(&self) -> TuneOptions {
        let mut options = TuneOptions::default();
        (options.cache_path, options.time_budget) = (Some(self.cache.clone()), self.seconds);
        options
    }
}

#[cfg(test)]
mod tests {
    use gemm_bi::ElementType::*;

    use super::*;

    fn parse_descriptors(line: &str) -> Result<Vec<GemmDescriptor>, String> {
        let arguments = Arguments::try_parse_from(format!("gemm-bi-tune --cache tuning.json {line}").split(' '));
        arguments.map_err(|error| error.to_string())?.list_descriptors().map_err(|error| error.to_string())
    }

    #[test]
    fn the_options_describe_each_layer() {
        let layer = GemmDescriptor::new(8192, 512, 256, Bf16);
        assert_eq!(parse_descriptors("512x256 64X32"), Ok(vec![layer, layer.with_shape(8192, 64, 32)]));
        assert_eq!(parse_descriptors("512x256 --backward"), Ok([vec![layer], layer.list_backward_passes()].concat()));
        for (options, expected) in [
            ("--experts 8 --weights NVFP4", layer.with_groups(8, Ragged::M).with_weights(WeightFormat::NVFP4)),
            ("--batch 3 --max-tokens 7", layer.with_batch(3).with_token_count(7)),
            ("--input F32 --math split", GemmDescriptor::new(8192, 512, 256, F32).with_math(MathMode::Split)),
            (
                "--input e4m3 --output bf16 --block-scales",
                GemmDescriptor::new(8192, 512, 256, E4m3).with_output(Bf16).with_block_scales(),
            ),
        ] {
            assert_eq!(parse_descriptors(&format!("512x256 {options}")), Ok(vec![expected]));
        }
    }

    #[test]
    fn an_invalid_argument_is_rejected_with_its_cause() {
        for (line, cause) in [
            ("512", "as in 14336x4096"),
            ("512x0", "two positive integers"),
            ("512x256 --input bf15", "expected one of bf16"),
            ("512x256 --seconds nan", "not negative"),
            ("512x256 --weights int4 --group-size 7", "16, 32, 64 or 128"),
            ("512x256 --experts 2 --batch 2", "cannot be used with"),
            ("3000000000x256", "at most 2000000000"),
        ] {
            let message = parse_descriptors(line).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
