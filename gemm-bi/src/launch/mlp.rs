//! Validates the operands of a GEMM with an MLP epilogue, and lowers its fused kernel or its elementwise one.

use std::ops::Range;

use gemm_bi_sys as sys;

use super::auxiliary::{AUXILIARY_THREADS, limit_auxiliary_blocks};
use super::epilogue::{lower_epilogue, lower_matrix};
use super::gemm::lower_groups;
use super::kernel_params::{Destination, lower_gemm};
use super::launches::Launches;
use super::operands::{Input, Output};
use crate::cuda::view::{MatrixRef, View};
use crate::planner::config::LaunchConfig;
use crate::planner::problem::Problem;
use crate::problem::addressing::Addressing;
use crate::problem::alignment::{VECTOR_BYTES, get_batch_bytes, get_stride_bytes};
use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::layout::{Layout, Order};
use crate::problem::math::MathMode;
use crate::problem::mlp::{MlpEpilogue, reject_features};
use crate::problem::operand_checks::check_presence;

/// A tensor map's strides are below this.
const TMA_STRIDE_LIMIT: usize = 1 << 40;

/// What an [`MlpPlan`](crate::MlpPlan) reads.
#[derive(Clone, Copy, Debug)]
pub struct MlpInputs<'a> {
    pub(crate) epilogue: MlpEpilogue,
    pub(crate) a: View<'a>,
    pub(crate) b: View<'a>,
    pub(crate) up_or_z: View<'a>,
}

impl<'a> MlpInputs<'a> {
    /// For [`MlpEpilogue::Gate`]. Both `gate` and `up` are `k × n`, and may be parts of one matrix.
    pub fn gate(a: MatrixRef<'a>, gate: MatrixRef<'a>, up: MatrixRef<'a>) -> Self {
        Self { epilogue: MlpEpilogue::Gate, a: a.0, b: gate.0, up_or_z: up.0 }
    }

    /// For [`MlpEpilogue::GateGradient`] if the row-major `z` has twice the columns of `b`, and otherwise for
    /// [`MlpEpilogue::ActivationGradient`]. It has the inputs' type or the accumulator's.
    pub fn gradient(a: MatrixRef<'a>, b: MatrixRef<'a>, z: MatrixRef<'a>) -> Self {
        Self { epilogue: MlpEpilogue::for_gradient(b.layout().cols, z.layout().cols), a: a.0, b: b.0, up_or_z: z.0 }
    }

    /// The GEMM of these operands, as [`GemmDescriptor::of`] gives it, with any groups of `output`.
    pub fn describe_gemm(&self, math: MathMode, output: &Output<'_>) -> GemmDescriptor {
        let descriptor = GemmDescriptor::of(math, MatrixRef(self.a), MatrixRef(self.b), output);
        let descriptor = GemmDescriptor { d_order: Order::RowMajor, ..descriptor };
        output.offsets.map_or(descriptor, |offsets| descriptor.with_groups(offsets.layout.cols, Ragged::M))
    }

    pub(crate) fn validate(self, descriptor: &GemmDescriptor, epilogue: MlpEpilogue) -> Result<Self> {
        let validate_b = |name, b: View<'a>| b.validate_input(name, descriptor.b_input, descriptor.b_layout());
        let (a, b) = (self.a.validate_input("A", descriptor.input, descriptor.a_layout())?, validate_b("B", self.b)?);
        let up_or_z = match (self.epilogue == MlpEpilogue::Gate, epilogue == MlpEpilogue::Gate) {
            (true, true) => validate_b("the up matrix", self.up_or_z)?,
            (false, false) => {
                epilogue.check_gradient_input(descriptor, self.up_or_z.shape())?;
                View { layout: self.up_or_z.shape().in_order("Z", Order::RowMajor)?, ..self.up_or_z }
            }
            _ => {
                let expected = format_args!("{epilogue:?}, as in the plan");
                return Err(Error::invalid("the inputs' epilogue", format_args!("{:?}", self.epilogue), expected));
            }
        };
        Ok(Self { epilogue, a, b, up_or_z })
    }

    /// The B of each GEMM.
    pub(crate) fn list_weights(&self) -> impl Iterator<Item = View<'a>> {
        [self.b, self.up_or_z].into_iter().take(1 + usize::from(self.epilogue == MlpEpilogue::Gate))
    }

    /// The fused kernel's A and B; `None` if one tensor map cannot address the gate and up weights. Their B describes
    /// only that map: its columns are not at its leading dimension.
    pub(crate) fn get_fused_operands(&self) -> Option<[Input<'a>; 2]> {
        let b = if self.epilogue == MlpEpilogue::Gate { self.interleave_weights()? } else { self.b };
        Some([self.a, b].map(|view| MatrixRef(view).into()))
    }

    fn interleave_weights(&self) -> Option<View<'a>> {
        let (gate, up, distance) = (self.b, self.up_or_z, self.get_weight_distance());
        let get_strides = |view: View<'_>| (get_stride_bytes(view.shape()), get_batch_bytes(view.shape()));
        let is_addressable = get_strides(gate) == get_strides(up)
            && get_strides(gate).0 < TMA_STRIDE_LIMIT / sys::GBI_GATE_ROWS as usize
            && (1..TMA_STRIDE_LIMIT).contains(&distance)
            && distance.is_multiple_of(VECTOR_BYTES);
        let first = if self.is_up_first() { up } else { gate };
        is_addressable.then_some(View { layout: Layout { cols: 2 * first.layout.cols, ..first.layout }, ..first })
    }

    fn get_weight_distance(&self) -> usize {
        self.b.memory.address.abs_diff(self.up_or_z.memory.address)
    }

    fn is_up_first(&self) -> bool {
        self.up_or_z.memory.address < self.b.memory.address
    }
}

/// The validated arguments of one call. A gradient's Z is the output's C.
pub(crate) struct MlpCall<'a> {
    pub inputs: MlpInputs<'a>,
    pub output: Output<'a>,
}

impl<'a> MlpCall<'a> {
    pub fn validate(
        descriptor: &GemmDescriptor,
        epilogue: MlpEpilogue,
        inputs: MlpInputs<'a>,
        output: &Output<'a>,
    ) -> Result<Self> {
        let (inputs, is_gate) = (inputs.validate(descriptor, epilogue)?, epilogue == MlpEpilogue::Gate);
        reject_features([
            ("an alpha other than 1", output.alpha != 1.0),
            ("C", output.c.is_some()),
            ("a bias", output.bias.is_some()),
            ("scales", output.scales.iter().any(Option::is_some)),
            (
                "indirect operands",
                output.addressing[0] != Addressing::Strided || output.device_scalars.iter().any(Option::is_some),
            ),
            ("a gradient and a pre-activation to write", !is_gate && output.pre_activation.is_some()),
        ])?;
        check_presence("the row of offsets", output.offsets.is_some(), descriptor.ragged.is_some())?;
        let validate = |name, view: Option<View<'a>>, element, layout| {
            view.map(|view| view.validate(name, element, layout)).transpose()
        };
        let output = Output {
            d: output.d.validate("D", descriptor.output, epilogue.d_layout(descriptor))?,
            c: (!is_gate).then_some(inputs.up_or_z),
            pre_activation: validate(
                "the pre-activation",
                output.pre_activation,
                descriptor.output,
                epilogue.pre_activation_layout(descriptor),
            )?,
            offsets: validate(
                "the row of offsets",
                output.offsets,
                ElementType::I32,
                Layout::row_major(1, descriptor.batch),
            )?,
            ..*output
        };
        Ok(Self { inputs, output })
    }

    /// `problem` and `config` are those of the [fused operands](MlpInputs::get_fused_operands).
    pub fn lower_fused(
        &self,
        problem: &Problem,
        config: &LaunchConfig,
        [a, b]: [Input<'_>; 2],
        shared_limit: u32,
    ) -> Launches {
        let (epilogue, up_offset, groups) = self.lower_epilogue(&problem.descriptor, 0);
        let destination = Destination { epilogue, order: Order::RowMajor, partial_stride: 0, groups };
        let mut launch = lower_gemm(problem, config, [a, b.transposed()], destination, true, shared_limit);
        launch.gemm.up_offset = up_offset;
        if self.inputs.epilogue == MlpEpilogue::Gate {
            let weight_maps = match config.schedule.swapped {
                true => [&mut launch.mma_a_map, &mut launch.mma_a_edge_map],
                false => [&mut launch.mma_b_map, &mut launch.mma_b_edge_map],
            };
            weight_maps.into_iter().for_each(|map| map.gate_stride = self.inputs.get_weight_distance() as u64);
            launch.gemm.is_up_first = self.inputs.is_up_first();
        }
        Launches { gemm: Some(launch), ..Launches::default() }
    }

    /// The kernel that applies the epilogue to the `sums` of each GEMM's columns `cols`.
    pub fn lower_elementwise(&self, problem: &Problem, sums: &[View<'_>], cols: Range<usize>) -> Launches {
        let (Layout { batch, rows, .. }, (epilogue, up_offset, groups)) =
            (self.output.d.layout, self.lower_epilogue(&problem.descriptor, cols.start));
        let [sums, up_sums] = [0, 1].map(|index| lower_matrix(sums.get(index).copied(), Order::RowMajor));
        let [batch_count, row_count, col_count] = [batch, rows, cols.len()].map(|extent| extent as u32);
        let params =
            sys::gbi_elementwise { sums, up_sums, epilogue, up_offset, batch_count, row_count, col_count, groups };
        let block_count = (batch * rows * cols.len().div_ceil(4)).div_ceil(AUXILIARY_THREADS);
        Launches { elementwise: Some((params, limit_auxiliary_blocks(problem, block_count))), ..Launches::default() }
    }

    /// The epilogue of the columns from `first_col` on, its `up_offset`, and the groups.
    fn lower_epilogue(
        &self,
        descriptor: &GemmDescriptor,
        first_col: usize,
    ) -> (sys::gbi_epilogue, u32, sys::gbi_groups) {
        let output = self.output.slice(&[0..usize::MAX, 0..usize::MAX, first_col..usize::MAX]);
        let mut epilogue = lower_epilogue(descriptor, &output);
        let up_offset =
            if self.inputs.epilogue == MlpEpilogue::ActivationGradient { 0 } else { self.inputs.b.layout.cols };
        if !up_offset.is_multiple_of(4) {
            [&mut epilogue.d, &mut epilogue.c, &mut epilogue.pre_activation]
                .into_iter()
                .for_each(|matrix| matrix.vector_length = 1);
        }
        (
            epilogue,
            up_offset as u32,
            output.offsets.map(|offsets| lower_groups(descriptor, &offsets, true)).unwrap_or_default(),
        )
    }
}
