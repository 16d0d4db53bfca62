//! Parses a CSV file of benchmark cases.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gemm_bi::{Activation, ElementType, GemmDescriptor, Linear, MathMode, Order, Ragged};
use gemm_bi_harness::scales::Scaling;
use gemm_bi_harness::weights::Quantization;
use gemm_bi_harness::{data, list_all_modes};
use serde::{Deserialize, Serialize};

use crate::weights::parse_quantization;

const DEFAULT_CASES: &str = include_str!("cases.csv");
pub const COLUMNS: [&str; 10] = ["suite", "op", "input", "output", "math", "batch", "m", "n", "k", "epilogue"];

/// `m`, `n` and `k` are the layer's tokens, outputs and inputs, for every op.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Case {
    pub suite: String,
    pub op: String,
    input: String,
    output: String,
    math: String,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    epilogue: String,
}

pub fn read_cases(path: Option<&Path>) -> Result<Vec<Case>> {
    let text = match path {
        Some(path) => &std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?,
        None => DEFAULT_CASES,
    };
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
    let header: csv::StringRecord = reader.headers()?.iter().map(str::to_lowercase).collect();
    for column in COLUMNS {
        ensure!(
            header.iter().any(|name| name == column),
            "the first line has no column {column:?}; it must name {}, with commas between them",
            COLUMNS.join(",")
        );
    }
    let mut cases = Vec::new();
    for record in reader.records() {
        let record = record?;
        if record.iter().any(|field| !field.is_empty()) {
            let line = record.position().map_or(0, csv::Position::line);
            cases.push(parse_case(&header, &record).with_context(|| format!("line {line} is not a case"))?);
        }
    }
    Ok(cases)
}

fn parse_case(header: &csv::StringRecord, record: &csv::StringRecord) -> Result<Case> {
    for (column, value) in header.iter().zip(record) {
        match column {
            "batch" | "m" | "n" | "k" => {
                ensure!(
                    value.parse::<NonZeroUsize>().is_ok(),
                    "{column} is {value:?}, but must be a positive number in plain digits"
                );
            }
            // The value is copied to the results, where a spreadsheet must not parse it as a formula.
            "suite" | "op" | "input" | "output" | "math" => {
                ensure!(
                    value.starts_with(char::is_alphanumeric),
                    "{column} is {value:?}, but must start with a letter or digit"
                );
            }
            _ => {}
        }
    }
    let mut case: Case = record.deserialize(Some(header))?;
    for field in [&mut case.op, &mut case.input, &mut case.output, &mut case.math, &mut case.epilogue] {
        field.make_ascii_lowercase();
    }
    case.descriptor()?.validate()?;
    if case.is_gated() {
        crate::gated::check_case(&case)?;
    }
    Ok(case)
}

impl Case {
    pub fn is_dw(&self) -> bool {
        self.op.split('_').any(|word| word == "dw")
    }

    pub fn has_sliced_weights(&self) -> bool {
        self.op == "forward_sliced"
    }

    /// If so, the descriptor is that of the GEMM on the gate and up weights together.
    pub fn is_gated(&self) -> bool {
        self.epilogue.ends_with("swiglu")
    }

    /// The end offsets of a grouped GEMM's experts. Skewed routing sends half of the tokens to one expert.
    pub fn generate_offsets(&self) -> Option<Vec<i32>> {
        let hot_fraction = if self.op.ends_with("_skewed") { 0.5 } else { 0.0 };
        self.op.starts_with("grouped").then(|| data::generate_routed_offsets(self.batch, self.m, hot_fraction, 5))
    }

    pub fn get_scaling(&self) -> Option<Scaling> {
        match self.epilogue.split_once("_scale")?.0 {
            "tensor" => Some(Scaling::Tensor),
            "vector" => Some(Scaling::Vector),
            "block" => Some(Scaling::Block),
            _ => None,
        }
    }

    pub fn get_quantization(&self) -> Option<Quantization> {
        parse_quantization(&self.input)
    }

    /// The descriptor of the case's GEMM. With packed weights, the activations are f16 if the output is, and else bf16.
    pub fn descriptor(&self) -> Result<GemmDescriptor> {
        let Some(quantization) = self.get_quantization() else { return self.describe_dense_gemm(&self.input) };
        ensure!(
            !self.is_dw(),
            "op {:?} is not supported with input {:?}, whose weights are frozen",
            self.op,
            self.input
        );
        let dense = self.describe_dense_gemm(if self.output == "f16" { "f16" } else { "bf16" })?;
        let layout = quantization.describe_tensors([1, self.n, self.k]).packed_layout(dense.input)?;
        Ok(dense.with_weights(layout.format()))
    }

    fn describe_dense_gemm(&self, input_name: &str) -> Result<GemmDescriptor> {
        use Order::{ColMajor, RowMajor};
        let Self { m, n, k, .. } = *self;
        // A semiring is named in the `op` column, and `tensor` also names an integer type's default mode.
        let semiring = MathMode::ALL
            .into_iter()
            .find(|math| math.semiring().is_some() && math.to_string() == self.op.trim_end_matches("_kn"));
        let is_named = |input: ElementType, math: MathMode| {
            if let Some(semiring) = semiring {
                return math == semiring;
            }
            math.to_string() == self.math
                || self.math == "tensor" && input.is_integer() && math == MathMode::default_for(input)
        };
        let (input, math) = (list_all_modes().into_iter())
            .find(|&(input, math)| input.to_string() == input_name && is_named(input, math))
            .with_context(|| format!("input {:?} in {:?} math is not supported", self.input, self.math))?;
        let mut layer = GemmDescriptor::new(m, n, k, input).with_math(math);
        let output = *(layer.outputs().iter())
            .find(|output| output.to_string() == self.output)
            .with_context(|| format!("output {:?} is not supported with input {:?}", self.output, self.input))?;
        (layer.output, layer.block_scaled) = (output, self.get_scaling() == Some(Scaling::Block));
        let op = self.op.strip_suffix("_skewed").filter(|_| self.op.starts_with("grouped")).unwrap_or(&self.op);
        let problem = match op.strip_prefix("grouped_").unwrap_or(op) {
            "forward" | "batched" | "grouped" => layer,
            _ if self.has_sliced_weights() && math == MathMode::FixedPoint => layer,
            _ if self.has_sliced_weights() => bail!("op {:?} requires fixed math, not {:?}", self.op, self.math),
            _ if semiring.is_some() && !op.ends_with("_kn") => layer,
            _ if semiring.is_some() || op == "forward_kn" => layer.with_orders(RowMajor, RowMajor, RowMajor),
            "dx" => layer.with_shape(m, k, n).with_orders(RowMajor, RowMajor, RowMajor),
            "dw" => layer
                .with_shape(n, k, m)
                .with_orders(ColMajor, RowMajor, RowMajor)
                .with_segment(Linear::DEFAULT_TOKEN_SEGMENT),
            _ => bail!("op {:?} is unknown", self.op),
        };
        let problem = match op.starts_with("grouped") {
            true => problem.with_groups(self.batch, if self.is_dw() { Ragged::K } else { Ragged::M }),
            false => problem.with_batch(self.batch),
        };
        let epilogue = match self.epilogue.split_once("_scale") {
            Some((_, rest)) if self.get_scaling().is_some() => rest.trim_start_matches('_'),
            _ => &self.epilogue,
        };
        let bias = if output.is_quantised() { ElementType::F32 } else { output };
        let (biased, activation) = match epilogue.strip_prefix("bias") {
            Some(rest) => (problem.with_bias(bias), rest.strip_prefix('_').unwrap_or(rest)),
            None => (problem, epilogue),
        };
        Ok(biased.with_activation(match activation {
            "" | "none" | "swiglu" => Activation::Identity,
            "relu" => Activation::Relu,
            // cuBLASLt has only the tanh form.
            "gelu" => Activation::GeluTanh,
            "gelu_erf" => Activation::Gelu,
            "silu" => Activation::Silu,
            _ => bail!("epilogue {:?} is unknown", self.epilogue),
        }))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { suite, op, input, output, math, batch, m, n, k, epilogue } = self;
        let types = format!("{input}>{output}");
        write!(out, "{suite:<8} {op:<10} {types:<9} {math:<6} {batch:>5} {m:>5} {n:>6} {k:>5} {epilogue:<12}")
    }
}
