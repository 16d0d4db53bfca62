//! A schedule: the parameters that the planner selects for one problem.

use std::fmt;

use rustc_hash::FxHashMap;

use super::kernel::Kernel;
use crate::problem::layout::Order;

/// Where the segments (fixed-length split-K slices) are folded, that is, reduced in ascending order of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Segments {
    /// One block runs all segments, and keeps any running accumulator in registers and shared memory.
    InBlock,
    /// The same, with the running accumulator in workspace, which frees shared memory for a large block_n.
    InBlockViaWorkspace,
    /// Split-K: blocks write partials to workspace in parallel, and a second kernel folds them; in rounds, if they do
    /// not all fit.
    AcrossBlocks,
}

/// Everything that the planner selects. None of it changes a bit of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// The kernel.
    pub kernel: Kernel,
    /// Swap-AB: whether B is the MMA's operand A, as is usual for a small M.
    pub swapped: bool,
    /// block_m: the rows of the MMA's operand A in a tile. Some kernels accept fewer than [`Kernel::tile`] has, and
    /// warp split-K kernels more.
    pub tile_rows: u32,
    /// The cluster shape, in tiles along the MMA's M and N.
    pub cluster: [u32; 2],
    /// Blocks that an SM's shared memory is divided among.
    pub blocks_per_sm: u32,
    /// The split-K strategy.
    pub segments: Segments,
    /// Whether operands are first repacked: copied to workspace in an alignment, order and type that suit the kernel.
    pub packs: bool,
}

impl Schedule {
    /// The inverse of `Display`; `None` if the text is malformed, or this build has no such kernel.
    pub(crate) fn parse(text: &str, kernels: &FxHashMap<String, Kernel>) -> Option<Self> {
        let words = Vec::from_iter(text.split(' '));
        let [kernel, tile_rows, cluster, blocks_per_sm, flags @ ..] = &words[..] else { return None };
        let (along_m, along_n) = cluster.strip_prefix("cluster=")?.split_once('x')?;
        let schedule = Self {
            kernel: *kernels.get(*kernel)?,
            swapped: flags.contains(&"swapped"),
            tile_rows: tile_rows.strip_prefix("rows=")?.parse().ok()?,
            cluster: [along_m.parse().ok()?, along_n.parse().ok()?],
            blocks_per_sm: blocks_per_sm.strip_prefix("per-sm=")?.parse().ok()?,
            segments: match (flags.contains(&"carry"), flags.contains(&"split")) {
                (true, _) => Segments::InBlockViaWorkspace,
                (_, true) => Segments::AcrossBlocks,
                _ => Segments::InBlock,
            },
            packs: flags.contains(&"packed"),
        };
        (schedule.to_string() == text).then_some(schedule)
    }

    pub(crate) fn get_cluster_size(&self) -> u32 {
        self.cluster[0] * self.cluster[1]
    }

    /// Whether an output in `d_order` is contiguous along the rows of mma_a.
    pub(crate) fn is_d_m_major(&self, d_order: Order) -> bool {
        self.swapped != (d_order == Order::ColMajor)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, tile_rows, cluster: [along_m, along_n], blocks_per_sm, .. } = self;
        write!(out, "{kernel} rows={tile_rows} cluster={along_m}x{along_n} per-sm={blocks_per_sm}")?;
        let flags = [
            (self.swapped, " swapped"),
            (self.segments == Segments::InBlockViaWorkspace, " carry"),
            (self.segments == Segments::AcrossBlocks, " split"),
            (self.packs, " packed"),
        ];
        flags.iter().filter(|(set, _)| *set).try_for_each(|(_, name)| out.write_str(name))
    }
}

/// The cluster shapes of the hopper family. Other families support only the first.
pub(crate) const CLUSTER_SHAPES: [[u32; 2]; 6] = [[1, 1], [2, 1], [1, 2], [2, 2], [4, 1], [1, 4]];
