//! What a plan will run.

use std::fmt;

use crate::planner::schedule::Schedule;
use crate::problem::descriptor::GemmDescriptor;

/// A plan's types, layout, epilogue, kernel and architecture, for logs and bug reports.
///
/// It holds for dense, aligned operands and the workspace that the plan asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sku {
    /// The shape, types, orders and epilogue.
    pub descriptor: GemmDescriptor,
    /// The kernel and its tile; `None` if M, N or K is 0. In the FixedPoint mode, those of its first int8 GEMM.
    pub schedule: Option<Schedule>,
    /// Stages in the kernel's pipeline.
    pub stages: u32,
    /// Blocks in its grid.
    pub blocks: u32,
    /// Bytes of shared memory for each block.
    pub shared_bytes: u32,
    /// The compute capability, such as 90.
    pub architecture: u32,
}

impl fmt::Display for Sku {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GemmDescriptor { m, n, k, input, output, math, a_order, b_order, d_order, activation, .. } =
            self.descriptor;
        write!(
            out,
            "sm_{} {m}x{n}x{k} {input}->{output} {math}, A {a_order}, B {b_order}, D {d_order}",
            self.architecture
        )?;
        match self.descriptor.ragged {
            Some(ragged) => write!(out, ", {} groups along {ragged:?}", self.descriptor.batch)?,
            None if self.descriptor.batch != 1 => write!(out, ", batch {}", self.descriptor.batch)?,
            None => {}
        }
        if self.descriptor.b_input != input {
            write!(out, ", {} B", self.descriptor.b_input)?;
        }
        if let Some(format) = self.descriptor.weights {
            write!(out, ", weights {format}")?;
        }
        if self.descriptor.block_scaled {
            out.write_str(", block scales")?;
        }
        if let Some(bias) = self.descriptor.bias {
            write!(out, ", {bias} bias")?;
        }
        write!(out, ", {activation:?}")?;
        self.schedule
            .iter()
            .try_for_each(|schedule| write!(out, ": {schedule} stages={} blocks={}", self.stages, self.blocks))
    }
}
