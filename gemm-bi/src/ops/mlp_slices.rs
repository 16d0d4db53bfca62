//! The GEMMs of a composed [`MlpPlan`](crate::MlpPlan), which write their sums to workspace one slice of N at a time.

use std::ops::Range;

use super::plan::GemmPlan;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef, View, Workspace};
use crate::launch::mlp::{MlpCall, MlpInputs};
use crate::launch::operands::Output;
use crate::planner::preference::Preference;
use crate::planner::problem::get_workspace_bytes;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::{Error, Result};
use crate::problem::shape::Shape;

/// The sums of one slice fit in this, unless the slice is a single `SLICE_UNIT`.
const MAX_SUM_BYTES: usize = 256 << 20;
/// Slices start at multiples of this, which keeps their alignment.
const SLICE_UNIT: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct SlicedGemms {
    /// Of a full slice, and of the last.
    plans: [GemmPlan; 2],
    /// The GEMMs of each slice.
    gemm_count: usize,
}

/// The sums of one GEMM's slice, in whole vectors.
fn get_sum_shape(descriptor: &GemmDescriptor, width: usize) -> Shape {
    let dense = GemmDescriptor { n: width, ..*descriptor }.d_layout();
    Shape {
        element: descriptor.input.accumulator(),
        layout: dense.with_leading(width.next_multiple_of(4)).with_batch(dense.batch),
    }
}

fn get_sum_bytes(descriptor: &GemmDescriptor, width: usize) -> usize {
    get_workspace_bytes(Some(get_sum_shape(descriptor, width)))
}

fn slice_columns(view: View<'_>, cols: Range<usize>) -> MatrixRef<'_> {
    MatrixRef(view.slice([0..view.layout.batch, 0..view.layout.rows, cols]))
}

impl SlicedGemms {
    /// D must have elements. Without `inputs`, it plans for dense, aligned operands.
    pub fn select(
        device: &DeviceInfo,
        descriptor: &GemmDescriptor,
        preference: &Preference,
        gemm_count: usize,
        inputs: Option<&MlpInputs<'_>>,
    ) -> Result<Self> {
        let (n, max_workspace) = (descriptor.n, preference.max_workspace);
        let unit_count = max_workspace.min(MAX_SUM_BYTES) / (gemm_count * get_sum_bytes(descriptor, SLICE_UNIT));
        let slice_n = n.div_ceil(n.div_ceil(unit_count.max(1) * SLICE_UNIT)).next_multiple_of(SLICE_UNIT).min(n);
        let sum_bytes = gemm_count * get_sum_bytes(descriptor, slice_n);
        let free_bytes = max_workspace.checked_sub(sum_bytes);
        let max_workspace = free_bytes.ok_or(Error::WorkspaceTooSmall { given: max_workspace, needed: sum_bytes })?;
        let preference = Preference { max_workspace, ..*preference };
        let select = |width| {
            let descriptor = GemmDescriptor { n: width, ..descriptor.to_sums() };
            let Some(inputs) = inputs else { return GemmPlan::select(device, &descriptor, &preference) };
            let plans = inputs.list_weights().map(|b| {
                GemmPlan::select_for(device, &descriptor, &preference, MatrixRef(inputs.a), slice_columns(b, 0..width))
            });
            plans
                .reduce(|gate, up| Ok(std::cmp::max_by_key(gate?, up?, GemmPlan::workspace_size)))
                .expect("there is a B")
        };
        Ok(Self { plans: [select(slice_n)?, select((n - 1) % slice_n + 1)?], gemm_count })
    }

    /// Of one GEMM's full slice.
    fn get_slice_bytes(&self) -> usize {
        get_sum_bytes(self.plans[0].descriptor(), self.plans[0].descriptor().n)
    }

    pub fn get_workspace_bytes(&self) -> usize {
        self.gemm_count * self.get_slice_bytes() + self.plans[0].workspace_size().max(self.plans[1].workspace_size())
    }

    /// Enqueues each slice's GEMMs, and then calls `finish` with their sums and columns.
    pub fn run(
        &self,
        stream: &Stream,
        MlpCall { inputs, output }: &MlpCall<'_>,
        workspace: Option<Workspace<'_>>,
        finish: impl Fn(&[View<'_>], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (bytes, required_bytes) =
            (workspace.as_ref().map_or(0, |workspace| workspace.bytes), self.get_workspace_bytes());
        let Some(Workspace { memory, .. }) = workspace.filter(|_| bytes >= required_bytes) else {
            return Err(Error::WorkspaceTooSmall { given: bytes, needed: required_bytes });
        };
        let (descriptor, n, slice_bytes) = (self.plans[0].descriptor(), inputs.b.layout.cols, self.get_slice_bytes());
        let sum_bytes = self.gemm_count * slice_bytes;
        for begin in (0..n).step_by(descriptor.n) {
            let cols = begin..n.min(begin + descriptor.n);
            let Shape { element, layout } = get_sum_shape(descriptor, cols.len());
            let sums = Vec::from_iter((0..self.gemm_count).map(|index| View {
                memory: memory.offset(index * slice_bytes),
                element,
                layout,
            }));
            for (b, d) in inputs.list_weights().zip(&sums) {
                self.plans[usize::from(cols.end == n)].run(
                    stream,
                    MatrixRef(inputs.a),
                    slice_columns(b, cols.clone()),
                    Output { offsets: output.offsets, ..Output::new(MatrixMut(*d)) },
                    Some(Workspace { memory: memory.offset(sum_bytes), bytes: bytes - sum_bytes }),
                )?;
            }
            finish(&sums, cols)?;
        }
        Ok(())
    }
}
