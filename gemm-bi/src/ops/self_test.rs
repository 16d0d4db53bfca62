//! Tests that the user's GPU satisfies the numerical contract.

use super::plan::GemmPlan;
use super::reduction::reduce_rows;
use super::weights::{PackedWeights, dequantize};
use crate::cuda::buffer::DeviceBuffer;
use crate::cuda::device::Device;
use crate::cuda::stream::Stream;
use crate::launch::operands::Input;
use crate::planner::kernel::Kernel;
use crate::planner::preference::Preference;
use crate::problem::checkpoint::{Checkpoint, CheckpointFormat};
use crate::problem::descriptor::{Activation, GemmDescriptor};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::generation::Generation;
use crate::problem::layout::{Layout, Order};
use crate::problem::math::{MathMode, Semiring};
use crate::problem::reduction::Reduction;
use crate::reference::{self, Epilogue, HostMatrix};

/// What [`self_test`] verified.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SelfTest {
    /// The GEMMs that were run.
    pub products: usize,
    /// The modes whose bits the reference does not model on this GPU. Their kernels only agree with each other.
    pub unmodelled: Vec<MathMode>,
}

/// Runs a GEMM in each mode and type on each of the GPU's kernels for it, and compares every bit with the CPU
/// reference, and likewise each type of quantized weights and each row reduction. It takes about two seconds.
/// The kernels for groups, lists and MLP epilogues share their K reduction, and are not run.
pub fn self_test(device: &Device) -> Result<SelfTest> {
    let (stream, mut report) = (Stream::new(device)?, SelfTest::default());
    for math in MathMode::ALL {
        // Only the tensor-core modes depend on the generation.
        let generation = device.info().generation().or((!math.follows_generation()).then_some(Generation::Hopper));
        report.unmodelled.extend(generation.is_none().then_some(math));
        for &input in math.inputs() {
            // Partial edge tiles, and more than one segment.
            let mut descriptor = GemmDescriptor::new(19, 70, 584, input).with_math(math).with_segment(512);
            if math.semiring().is_none() && !input.is_integer() {
                descriptor = descriptor.with_output(input.accumulator()).with_activation(Activation::Gelu);
            }
            let weights = generate_matrix(&descriptor, descriptor.n)?;
            let buffer = DeviceBuffer::from_slice(&stream, weights.bytes())?;
            let b = buffer.view_as(input, 0, descriptor.b_layout())?.into();
            report.products += check_kernels(&stream, generation, &descriptor, (b, &weights), &Epilogue::default())?;
        }
    }
    for &input in MathMode::FixedPoint.inputs() {
        report.products += check_fixed_point(&stream, input)?;
    }
    for checkpoint in generate_checkpoints()? {
        for input in [ElementType::Bf16, ElementType::F16] {
            report.products += check_packed_weights(&stream, &checkpoint, input)?;
        }
    }
    for input in Reduction::INPUT_TYPES {
        check_reductions(&stream, input)?;
    }
    Ok(report)
}

/// Values of both signs and several sizes, with every bit in use.
fn generate_matrix(descriptor: &GemmDescriptor, rows: usize) -> Result<HostMatrix<'static>> {
    HostMatrix::from_bits(descriptor.input, Layout::row_major(rows, descriptor.k), |_, row, col| {
        let mix = |state: u64| (state ^ state >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let bits = mix(mix((rows << 40 | row << 20 | col) as u64));
        match descriptor.input {
            _ if descriptor.math == MathMode::Semiring(Semiring::OrAnd) => u64::from(bits >> 60 == 0),
            integer if integer.is_integer() => bits >> 32,
            float => float.encode((bits as i64 as f64) / 2f64.powi(62 + (bits >> 32 & 3) as i32)),
        }
    })
}

/// One checkpoint for each type of code, with partial chunks along both dimensions.
fn generate_checkpoints() -> Result<[Checkpoint<HostMatrix<'static>>; 6]> {
    use CheckpointFormat as Format;
    use ElementType::*;
    let (n, k) = (72, 576);
    let generate = |element, rows, cols| generate_matrix(&GemmDescriptor::new(0, 0, cols, element), rows);
    let int4 = Checkpoint::new(Format::CompressedTensors, generate(I32, n, k / 8)?, generate(F16, n, k / 64)?);
    let exponents = HostMatrix::from_fn(U8, n, k / 32, |row, col| (120 + (row + col) % 9) as f64)?;
    Ok([
        int4.clone().with_zero_points(generate(I32, n / 8, k / 64)?),
        int4,
        Checkpoint::new(Format::Int8, generate(S8, n, k)?, generate(F32, n, 1)?),
        Checkpoint::new(Format::E4m3, generate(E4m3, n, k)?, generate(F32, n, 1)?),
        Checkpoint::new(Format::Mxfp4, generate(U8, n, k / 2)?, exponents),
        Checkpoint::new(Format::Nvfp4, generate(U8, n, k / 2)?, generate(E4m3, n, k / 16)?)
            .with_global_scale(generate(F32, 1, 1)?),
    ])
}

/// Returns the number of kernels.
fn check_packed_weights(stream: &Stream, checkpoint: &Checkpoint<HostMatrix<'_>>, input: ElementType) -> Result<usize> {
    let buffers = checkpoint.try_map(|tensor| {
        DeviceBuffer::from_slice(stream, tensor.bytes()).map(|buffer| (buffer, tensor.element(), tensor.layout()))
    })?;
    let tensors = buffers.try_map(|(buffer, element, layout)| buffer.view_as(*element, 0, *layout))?;
    let (packed, weights) = (PackedWeights::pack(stream, &tensors, input)?, reference::dequantize(checkpoint, input)?);
    let (layout, mut dense) = (packed.layout(), DeviceBuffer::<u8>::zeros(stream, weights.bytes().len())?);
    dequantize(stream, &packed, dense.view_as_mut(input, 0, weights.layout())?)?;
    if dense.to_vec(stream)? != weights.bytes() {
        return Err(Error::SelfTestFailed { sku: format!("dequantizing {} to {input}", layout.format()) });
    }
    let layer = GemmDescriptor::new(19, layout.outputs(), layout.inputs(), input).with_weights(layout.format());
    let global_scales = reference::get_global_scales(checkpoint)?;
    let epilogue = Epilogue { scales: [None, global_scales.as_ref()], ..Epilogue::default() };
    let descriptor = layer.with_output(ElementType::F32).with_segment(512);
    check_kernels(stream, stream.device().info().generation(), &descriptor, (packed.transposed(), &weights), &epilogue)
}

/// `weights` is the transpose of `b` on the host, and `epilogue` is the reference's. Returns the number of kernels.
fn check_kernels(
    stream: &Stream,
    generation: Option<Generation>,
    descriptor: &GemmDescriptor,
    (b, weights): (Input<'_>, &HostMatrix<'_>),
    epilogue: &Epilogue<'_>,
) -> Result<usize> {
    let (info, GemmDescriptor { m, n, input, output, .. }) = (stream.device().info(), *descriptor);
    let a = generate_matrix(descriptor, m)?;
    let compute_reference = |generation| reference::gemm(generation, descriptor, &a, &weights.transposed(), epilogue);
    let mut expected = generation.map(compute_reference).transpose()?.map(|d| d.bytes().to_vec());

    let a = DeviceBuffer::from_slice(stream, a.bytes())?;
    let a = a.view_as(input, 0, descriptor.a_layout())?;
    let mut d = DeviceBuffer::<u8>::zeros(stream, m * n * output.size())?;
    let mut workspace = DeviceBuffer::<u8>::zeros(stream, 0)?;
    let is_fixed_point = descriptor.math == MathMode::FixedPoint;
    let kernel_descriptor = if is_fixed_point { &GemmDescriptor::new(m, n, 1, ElementType::S8) } else { descriptor };
    let kernels = Kernel::all()
        .filter(|kernel| !kernel.is_ragged() && !kernel.is_listed() && kernel.serves(info, kernel_descriptor));
    for kernel in kernels.clone() {
        let plan = GemmPlan::select(info, descriptor, &Preference { kernel: Some(kernel), ..Preference::default() })?;
        if workspace.len() < plan.workspace_size() {
            workspace = DeviceBuffer::zeros(stream, plan.workspace_size())?;
        }
        d.fill_bytes(stream, 0xFF)?;
        plan.run(stream, a, b, d.view_as_mut(output, 0, descriptor.d_layout())?, Some(workspace.workspace()))?;
        let actual = d.to_vec(stream)?;
        if *expected.get_or_insert_with(|| actual.clone()) != actual {
            return Err(Error::SelfTestFailed { sku: plan.sku().to_string() });
        }
    }
    Ok(kernels.count())
}

/// Checks what the small GEMMs leave out: slicing across the major order, special rows, and the kernels for large
/// GEMMs, which the planner selects at this size for one SM. Returns the number of GEMMs.
fn check_fixed_point(stream: &Stream, input: ElementType) -> Result<usize> {
    let (size, info) = (250, stream.device().info());
    let descriptor =
        GemmDescriptor::new(size, size, 500, input).with_math(MathMode::FixedPoint).with_output(ElementType::F32);
    let descriptor = descriptor.with_orders(Order::ColMajor, Order::RowMajor, Order::RowMajor);
    if !Kernel::all().any(|kernel| kernel.serves(info, &GemmDescriptor::new(1, 1, 1, ElementType::S8))) {
        return Ok(0);
    }
    let (values, min_normal) = (generate_matrix(&descriptor, size)?, 2f64.powi(input.min_exponent()));
    let b = HostMatrix::from_fn(input, descriptor.k, size, |k, col| {
        let factor = [0.0, min_normal, 1.0 / min_normal, f64::INFINITY].get(col).copied().unwrap_or(1.0);
        factor * values.get(col, k).expect("the indices are in bounds")
    })?;
    let expected = reference::gemm(Generation::Hopper, &descriptor, &b.transposed(), &b, &Epilogue::default())?;

    let plan = GemmPlan::select(info, &descriptor, &Preference { max_sms: Some(1), ..Preference::default() })?;
    let buffer = DeviceBuffer::from_slice(stream, b.bytes())?;
    let b = buffer.view_as(input, 0, b.layout())?;
    let mut d = DeviceBuffer::<f32>::zeros(stream, size * size)?;
    let mut workspace = DeviceBuffer::<u8>::zeros(stream, plan.workspace_size())?;
    plan.run(stream, b.transposed(), b, d.matrix_mut(size, size)?, Some(workspace.workspace()))?;
    let is_equal = bytemuck::cast_slice::<_, u8>(&d.to_vec(stream)?) == expected.bytes();
    is_equal.then_some(1).ok_or_else(|| Error::SelfTestFailed { sku: plan.sku().to_string() })
}

fn check_reductions(stream: &Stream, input: ElementType) -> Result<()> {
    // Two chunks for each row; the transpose has short, column-major rows.
    let x = generate_matrix(&GemmDescriptor::new(0, 0, Reduction::CHUNK_LENGTH + 200, input), 3)?;
    let buffer = DeviceBuffer::from_slice(stream, x.bytes())?;
    let mut y = DeviceBuffer::<u8>::zeros(stream, x.bytes().len())?;
    for x in [x.clone(), x.transposed().part(0..40, 0..3)?] {
        for reduction in Reduction::ALL {
            let expected = reference::reduce_rows(reduction, &x, input, None, None)?.y;
            y.fill_bytes(stream, 0xFF)?;
            let output = y.view_as_mut(input, 0, expected.layout())?;
            reduce_rows(stream, reduction, buffer.view_as(input, 0, x.layout())?, output, None)?;
            if !y.to_vec(stream)?.starts_with(expected.bytes()) {
                return Err(Error::SelfTestFailed { sku: format!("{} of {input}, {}", reduction.name(), x.layout()) });
            }
        }
    }
    Ok(())
}
