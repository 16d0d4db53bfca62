//! The names of the math modes and activations, and the fingerprint.

use std::sync::LazyLock;

use gemm_bi::{Activation, ElementType, GemmDescriptor, GemmPlan, MathMode, MlpEpilogue, MlpPlan, Preference};
use pyo3::prelude::*;

use crate::Object;
use crate::backend::Backend;
use crate::error::{Result, reject};
use crate::tensor::Tensor;

/// Finds `name` in a table, or raises an error that lists the table's names.
pub fn parse_name<T: Copy>(parameter: &str, name: &str, table: &[(impl AsRef<str>, T)]) -> Result<T> {
    match table.iter().find(|(candidate, _)| candidate.as_ref() == name) {
        Some((_, value)) => Ok(*value),
        None => {
            let names = Vec::from_iter(table.iter().map(|(name, _)| name.as_ref())).join(", ");
            reject(format!("{parameter} is {name:?}, but must be one of {names}"))
        }
    }
}

pub fn parse_math(name: &str, input: ElementType) -> Result<MathMode> {
    static MODES: LazyLock<Vec<(String, Option<MathMode>)>> = LazyLock::new(|| {
        let modes = MathMode::ALL.into_iter().filter(|&mode| mode != MathMode::Xor);
        std::iter::once(("default".into(), None)).chain(modes.map(|mode| (mode.to_string(), Some(mode)))).collect()
    });
    Ok(parse_name("math", name, &MODES)?.unwrap_or(MathMode::default_for(input)))
}

pub fn parse_activation(name: Option<&str>) -> Result<Activation> {
    use Activation::*;
    let activations = [("relu", Relu), ("gelu", Gelu), ("gelu_tanh", GeluTanh), ("silu", Silu)];
    name.map_or(Ok(Identity), |name| parse_name("activation", name, &activations))
}

/// Checks a sum-of-products mode and a segment length. Returns whether the mode accepts the type of `example`.
#[pyfunction]
pub fn check_numerics(math: &str, segment: usize, example: Object<'_>) -> Result<bool> {
    let input = Tensor::new("the example", example)?.element;
    let mode = parse_math(math, input)?;
    if mode.semiring().is_some() {
        return reject(format!("math is {math:?}, but must not be a semiring; use semiring_mm"));
    }
    // The limit on the segment length depends on the mode.
    GemmDescriptor::new(0, 0, 0, mode.inputs()[0]).with_math(mode).with_segment(segment).validate()?;
    Ok(mode.inputs().contains(&input))
}

/// The fingerprint of a GEMM on the device of `a`, for operands of the three tensors' types.
#[pyfunction]
pub fn get_fingerprint(
    examples: [Object<'_>; 3],
    math: &str,
    segment: usize,
    activation: Option<&str>,
    block_scaled: bool,
    mlp_epilogue: Option<&str>,
) -> Result<u64> {
    let [a, b, d] = examples;
    let (a, b, d) = (Tensor::new("a", a)?, Tensor::new("b", b)?, Tensor::new("the result", d)?);
    let mut descriptor = GemmDescriptor::new(0, 0, 0, a.element)
        .with_math(parse_math(math, a.element)?)
        .with_b_input(b.element)
        .with_output(d.element)
        .with_segment(segment)
        .with_activation(parse_activation(activation)?);
    descriptor.block_scaled = block_scaled;
    let backend = Backend::select(&a)?;
    let (device, preference) = (backend.get_device_info(), Preference::default());
    use MlpEpilogue::*;
    let epilogues = [("gate", Gate), ("activation_gradient", ActivationGradient), ("gate_gradient", GateGradient)];
    let guarantee = match mlp_epilogue.map(|name| parse_name("mlp_epilogue", name, &epilogues)).transpose()? {
        Some(epilogue) => MlpPlan::select(device, &descriptor, epilogue, &preference)?.precision_guarantee(),
        None => GemmPlan::select(device, &descriptor, &preference)?.precision_guarantee(),
    };
    Ok(guarantee.fingerprint.0)
}
