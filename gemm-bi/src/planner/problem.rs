//! The planner's input: everything that its selection depends on.

use gemm_bi_sys as sys;

use super::kernel::Fusion;
use super::preference::Preference;
use crate::problem::alignment::{VECTOR_BYTES, WORKSPACE_ALIGNMENT, is_aligned};
use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::device_info::DeviceInfo;
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::layout::{Layout, Order};
use crate::problem::shape::Shape;

const MAX_SMS: u32 = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub descriptor: GemmDescriptor,
    /// After the preference's limits.
    pub device: DeviceInfo,
    /// Whether the grid must stay within `device.sm_count` blocks.
    pub is_sm_limited: bool,
    /// Of A and B.
    pub operands: [OperandProperties; 2],
    /// The descriptor represents a list of problems: it has their typical M and N, and their maximum K.
    pub is_listed: bool,
    pub fusion: Option<Fusion>,
    pub max_workspace: usize,
    /// The split-K partials go to the caller, and are not folded.
    pub writes_partials: bool,
}

/// The properties of a call's A or B that the descriptor lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OperandProperties {
    pub is_aligned: bool,
    /// Whether the whole batch shares one matrix.
    pub is_broadcast: bool,
    /// Whether it comes with the Split mode's pieces, or as the FixedPoint mode's slices.
    pub has_pieces: bool,
}

impl OperandProperties {
    pub fn new(address: usize, shape: Shape, has_pieces: bool) -> Self {
        Self { is_aligned: is_aligned(address, shape), is_broadcast: shape.layout.is_broadcast(), has_pieces }
    }
}

/// A or B, as a matrix of `rows` by K.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Operand {
    pub rows: usize,
    pub k_major: bool,
    pub is_aligned: bool,
    /// The distinct matrices in its batch.
    pub matrix_count: usize,
    pub element: ElementType,
}

/// The workspace bytes of a dense batch.
pub(crate) fn get_workspace_bytes(shape: Option<Shape>) -> usize {
    // Larger than any device memory, and small enough that sums do not overflow.
    const MAX_BYTES: usize = 1 << 56;
    let bytes = |Shape { element, layout }| {
        (layout.lines() * layout.leading * element.size()).saturating_mul(layout.batch).min(MAX_BYTES)
    };
    shape.map_or(0, bytes).next_multiple_of(WORKSPACE_ALIGNMENT)
}

impl Problem {
    /// For dense operands at aligned addresses.
    pub fn new(device: &DeviceInfo, descriptor: &GemmDescriptor, preference: &Preference) -> Result<Self> {
        descriptor.validate()?;
        if device.major < 8 {
            return Err(Error::UnsupportedArchitecture { major: device.major, minor: device.minor });
        }
        let mut limited = preference.plan_as.map_or(*device, |other| device.limited_to(&other));
        limited.sm_count = limited.sm_count.min(preference.max_sms.unwrap_or(u32::MAX));
        if !(1..=MAX_SMS).contains(&limited.sm_count) {
            return Err(Error::invalid("the number of SMs", limited.sm_count, format_args!("from 1 to {MAX_SMS}")));
        }
        let mut operands = [(descriptor.input, descriptor.a_layout()), (descriptor.b_input, descriptor.b_layout())]
            .map(|(element, layout)| OperandProperties::new(0, Shape { element, layout }, false));
        operands[1].is_aligned |= descriptor.weights.is_some();
        Ok(Self {
            descriptor: *descriptor,
            device: limited,
            is_sm_limited: limited.sm_count < device.sm_count,
            operands,
            is_listed: descriptor.indirect,
            fusion: None,
            max_workspace: preference.max_workspace,
            writes_partials: false,
        })
    }

    pub fn with_workspace(self, bytes: usize) -> Self {
        Self { max_workspace: self.max_workspace.min(bytes), ..self }
    }

    /// The tile scheduler that the kernel must have.
    pub fn get_scheduler_kind(&self) -> sys::gbi_scheduler_kind {
        match (self.is_listed, self.descriptor.ragged) {
            (true, _) => sys::GBI_SCHEDULER_LIST,
            (false, Some(_)) => sys::GBI_SCHEDULER_RAGGED,
            (false, None) => sys::GBI_SCHEDULER_BATCHED,
        }
    }

    pub fn is_grouped(&self) -> bool {
        self.get_scheduler_kind() != sys::GBI_SCHEDULER_BATCHED
    }

    /// Whether no GEMM kernel is needed. Only GEMM kernels resolve groups, so groups need one even if K is 0.
    pub fn is_trivial(&self) -> bool {
        self.descriptor.d_layout().is_empty()
            || self.descriptor.batch == 0
            || self.descriptor.k == 0 && !self.is_grouped()
    }

    /// Whether the planner may split K at any index, or not at all.
    pub fn splits_freely(&self) -> bool {
        self.descriptor.math.is_associative() && !self.writes_partials
    }

    /// Whether a dense D's leading dimension is a whole number of vectors.
    pub fn has_aligned_output(&self) -> bool {
        let GemmDescriptor { m, n, d_order, output, .. } = self.descriptor;
        (Layout::dense(m, n, d_order).width() * output.size()).is_multiple_of(VECTOR_BYTES)
    }

    /// The K of a typical problem.
    pub fn get_typical_k(&self) -> usize {
        let GemmDescriptor { k, batch, ragged, .. } = self.descriptor;
        if ragged == Some(Ragged::K) { k.div_ceil(batch) } else { k }.max(1)
    }

    /// The expected counts of nonempty groups and of their tiles of `block_n` rows, if tokens are routed at random.
    pub fn estimate_group_tiles(&self, block_n: u32) -> [f32; 2] {
        let (tokens, groups) = (self.descriptor.m as f32, self.descriptor.batch as f32);
        let active = (-groups * (-tokens / groups).exp_m1()).max(1.0);
        [active, active.max(tokens / block_n as f32 + active / 2.0)]
    }

    /// A (0) or B (1).
    #[inline]
    pub fn get_operand(&self, index: usize) -> Operand {
        let descriptor = &self.descriptor;
        let (rows, k_major, element) = match index {
            0 => (descriptor.m, descriptor.a_order == Order::RowMajor, descriptor.input),
            _ => (descriptor.n, descriptor.b_order == Order::ColMajor, descriptor.b_input),
        };
        let matrix_count = if self.operands[index].is_broadcast { 1 } else { descriptor.batch };
        Operand { rows, k_major, is_aligned: self.operands[index].is_aligned, matrix_count, element }
    }

    /// Whether A (0) or B (1) is packed weights.
    #[inline]
    pub fn is_packed(&self, index: usize) -> bool {
        index == 1 && self.descriptor.weights.is_some()
    }

    /// Whether groups start at arbitrary, so unaligned, inner indices of A (0) or B (1).
    pub fn has_unaligned_groups(&self, index: usize, k_major: bool) -> bool {
        match self.descriptor.ragged {
            None => false,
            Some(Ragged::M) => index == 0 && !k_major,
            Some(Ragged::K) => k_major,
        }
    }

    /// One split-K partial in workspace.
    pub fn get_partial_shape(&self) -> Shape {
        let dense = self.descriptor.d_layout();
        let layout = dense.with_leading(dense.width().next_multiple_of(4)).with_batch(dense.batch);
        Shape { element: self.descriptor.input.accumulator(), layout }
    }
}
