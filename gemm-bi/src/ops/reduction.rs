//! Runs a row reduction on the GPU.

use gemm_bi_sys as sys;

use crate::cuda::allocation::Access;
use crate::cuda::scratch::Scratch;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef, View, Workspace};
use crate::launch::reduction::{ReductionOperands, get_reduction_workspace_size, lower_reduction};
use crate::problem::error::{Error, Result, check};
use crate::problem::reduction::{Reduction, check_reduction_input};

/// Where a reduction's result goes, and a normalization's other operands. A [`MatrixMut`] converts to one.
#[derive(Debug)]
#[must_use]
pub struct ReductionOutput<'a> {
    y: View<'a>,
    weight: Option<View<'a>>,
    bias: Option<View<'a>>,
    mean: Option<View<'a>>,
    inverse_deviation: Option<View<'a>>,
}

impl<'a> ReductionOutput<'a> {
    /// Overwrites `y`, which has the shape of [`Reduction::output_layout`], in the input's type or its accumulator's.
    pub fn new(y: MatrixMut<'a>) -> Self {
        Self { y: y.0, weight: None, bias: None, mean: None, inverse_deviation: None }
    }

    /// Multiplies each normalized row by a `1 × n` matrix, of the input's type or its accumulator's.
    pub fn weight(self, weight: MatrixRef<'a>) -> Self {
        Self { weight: Some(weight.0), ..self }
    }

    /// Then adds such a matrix.
    pub fn bias(self, bias: MatrixRef<'a>) -> Self {
        Self { bias: Some(bias.0), ..self }
    }

    /// Also stores each row's mean, for a backward pass, as one column in the accumulator's type. It is 0 for RMSNorm.
    pub fn keep_mean(self, mean: MatrixMut<'a>) -> Self {
        Self { mean: Some(mean.0), ..self }
    }

    /// Likewise stores the factor that normalizes each row, `1 / √(variance + epsilon)`.
    pub fn keep_inverse_deviation(self, inverse_deviation: MatrixMut<'a>) -> Self {
        Self { inverse_deviation: Some(inverse_deviation.0), ..self }
    }

    /// Makes every check of [`reduce_rows`] that needs no stream or workspace.
    pub fn check(&self, reduction: Reduction, x: MatrixRef<'_>) -> Result<()> {
        let x = x.0;
        let parameters = [self.weight, self.bias].map(|view| view.map(|view| view.shape()));
        reduction.check_operands(x.shape(), self.y.element, parameters)?;
        self.y.shape().check("Y", self.y.element, reduction.output_layout(x.layout))?;
        for (operand, view) in [("the mean", self.mean), ("the inverse deviation", self.inverse_deviation)] {
            let Some(view) = view else { continue };
            reduction.check_is_normalization(operand)?;
            view.shape().check(operand, x.element.accumulator(), Reduction::Mean.output_layout(x.layout))?;
        }
        Ok(())
    }
}

impl<'a> From<MatrixMut<'a>> for ReductionOutput<'a> {
    fn from(y: MatrixMut<'a>) -> Self {
        Self::new(y)
    }
}

impl Reduction {
    /// The bytes of workspace that [`reduce_rows`] needs for `x`. It is 0 for row-major rows of one chunk.
    pub fn workspace_size(self, x: MatrixRef<'_>) -> Result<usize> {
        check_reduction_input(x.0.shape())?;
        Ok(get_reduction_workspace_size(self, x.0))
    }
}

/// Enqueues `reduction` over each row of `x`, a matrix or a batch in any layout. Transpose `x` to reduce its columns.
///
/// `workspace` has at least [`Reduction::workspace_size`] bytes. If it is `None`, the call takes them from the
/// stream-ordered pool. The call does not wait, and can be captured in a graph.
pub fn reduce_rows<'a>(
    stream: &Stream,
    reduction: Reduction,
    x: MatrixRef<'_>,
    output: impl Into<ReductionOutput<'a>>,
    workspace: Option<Workspace<'_>>,
) -> Result<()> {
    let output = output.into();
    output.check(reduction, x)?;
    let x = x.0;
    let required_bytes = get_reduction_workspace_size(reduction, x);
    let mut scratch =
        (workspace.is_none() && required_bytes > 0).then(|| Scratch::new(stream, required_bytes)).transpose()?;
    let workspace = workspace.or(scratch.as_mut().map(Scratch::workspace));
    if let Some(workspace) = workspace.as_ref().filter(|workspace| workspace.bytes < required_bytes) {
        return Err(Error::WorkspaceTooSmall { given: workspace.bytes, needed: required_bytes });
    }

    let ReductionOutput { y, weight, bias, mean, inverse_deviation } = output;
    let workspace = workspace.map(|workspace| workspace.memory);
    let reads = [Some(x), weight, bias].into_iter().flatten().map(|view| (view.memory, Access::Read));
    let writes = [Some(y), mean, inverse_deviation].into_iter().flatten().map(|view| view.memory).chain(workspace);
    let queue = sys::gbi_queue { uses_pdl: stream.device().info().sm90_kernels, ..stream.get_queue() };
    let operands = ReductionOperands { x, y, weight, bias, mean, inverse_deviation };
    stream.submit(reads.chain(writes.map(|memory| (memory, Access::Write))), || {
        for launch in lower_reduction(reduction, &operands, workspace.map_or(0, |memory| memory.address)) {
            // SAFETY: the launch addresses only the checked views and workspace, which the stream has acquired.
            check("launch the reduction kernel", unsafe { sys::gbi_launch_reduce(&queue, &launch) })?;
        }
        Ok(())
    })
}
