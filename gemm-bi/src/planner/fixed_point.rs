//! Plans a FixedPoint GEMM as int8 GEMMs on slices in workspace.
//!
//! D is cut into tiles, and each tile's K into rounds of segments, until a round's slices and their i32 products fit the
//! workspace limit. An *entry* is one segment of one matrix. A round's entries are the batch of its int8 GEMMs, so it has
//! several matrices or several segments, never both.

use std::ops::Range;

use super::config::LaunchConfig;
use super::fixed_point_strategy::{Strategy, find_diagonals_kernel};
use super::kernel::{Family, check_feature};
use super::preference::Preference;
use super::problem::{OperandProperties, Problem};
use super::selection::select_config;
use crate::problem::alignment::{WORKSPACE_ALIGNMENT, pad_layout};
use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::fixed_point::get_slice_count;
use crate::problem::layout::{Layout, Order};
use crate::problem::math::MathMode;
use crate::problem::sliced_layout::{pad_scale_count, pad_slice_k};

/// The smallest M and N to which a tile is cut.
const MIN_TILE_EXTENT: usize = 32;
/// Larger tiles gain nothing, and this keeps every extent of their int8 GEMMs within the limits.
const MAX_TILE_BYTES: usize = 4 << 30;
/// The sums of equal weight that the combine kernel reads with [`Strategy::Diagonals`].
pub(crate) const DIAGONAL_COUNT: usize = 3;

/// The stages that the consumers of [`Strategy::FusedDiagonals`] hold at once.
const DIAGONALS_MIN_STAGES: u32 = 4;

/// The extents of one round of one tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RoundShape {
    /// The matrices or groups, M and N.
    pub extents: [usize; 3],
    pub segment_count: usize,
    /// The K of each segment. For groups along K, the maximum.
    pub k: usize,
}

/// The byte offsets of the parts of the workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkspaceOffsets {
    /// Of A and B.
    pub slices: [usize; 2],
    pub scales: [usize; 2],
    pub products: usize,
    /// Groups along K alternate between the two, since one group's can be written while another's is read.
    pub accumulators: [usize; 2],
    /// The ends of groups along M, or of the segments of groups along K.
    pub ends: usize,
    pub segment_starts: usize,
    /// The int8 GEMMs' own workspace, which is last.
    pub gemm: usize,
}

/// How a FixedPoint GEMM is cut. None of it changes a bit of the result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    /// Of the largest round.
    pub shape: RoundShape,
    pub strategy: Strategy,
    /// The limit on the int8 GEMMs' workspace.
    max_gemm_bytes: usize,
    /// The workspace of the tiles and of their int8 GEMMs.
    pub workspace_bytes: usize,
}

impl Problem {
    /// The segments of all rounds. For groups along K, the maximum over all groups together.
    pub fn count_fixed_point_segments(&self) -> usize {
        let GemmDescriptor { k, segment, batch, ragged, .. } = self.descriptor;
        if ragged == Some(Ragged::K) { k.min(k / segment + batch) } else { k.div_ceil(segment) }
    }

    /// The segments that share rounds, and the K of any shorter last segment, which has a round of its own.
    fn split_segments(&self) -> (usize, Option<usize>) {
        let GemmDescriptor { k, segment, ragged, .. } = self.descriptor;
        match ragged {
            Some(Ragged::K) if k > 0 => (self.count_fixed_point_segments(), None),
            _ => (k / segment, (k == 0 || k % segment > 0).then_some(k % segment)),
        }
    }

    /// The order in which the combine kernel writes.
    pub fn get_combine_order(&self) -> Order {
        if self.writes_partials { Order::RowMajor } else { self.descriptor.d_order }
    }

    /// The entries of A (0) or B (1) in a round.
    pub fn count_entries(&self, operand: usize, shape: &RoundShape) -> usize {
        shape.segment_count * if self.operands[operand].is_broadcast { 1 } else { shape.extents[0] }
    }

    /// The maximum workspace of [`Tiling::new`], for this or a smaller M.
    pub fn get_fixed_point_workspace_bound(&self) -> usize {
        let get_bytes = |shape| Tiling::from_shape(shape, Strategy::Pairs).get_offsets(self).gemm;
        let whole = self.get_whole_shape();
        let [batch, m, n] = whole.extents;
        let extents = [if self.is_grouped() { batch } else { 1 }, m.min(MIN_TILE_EXTENT), n.min(MIN_TILE_EXTENT)];
        let smallest_bytes = get_bytes(RoundShape { extents, segment_count: 1, ..whole });
        let limit = self.get_workspace_limit().max(smallest_bytes).min(self.max_workspace);
        (get_bytes(whole) + self.get_free_split_bound()).min(limit)
    }

    /// The problem that a schedule applies to: in the FixedPoint mode the first int8 GEMM, and otherwise this one.
    pub fn get_scheduled_problem(self, preference: &Preference) -> Result<Self> {
        if self.descriptor.math != MathMode::FixedPoint || self.is_trivial() {
            return Ok(self);
        }
        let (tiling, _) = Tiling::new(&self, preference)?;
        Ok(tiling.select_gemm(&self, preference, &tiling.shape, 0)?.0)
    }

    /// It leaves some of the workspace limit for the int8 GEMMs' split-K.
    fn get_tile_limit(&self) -> usize {
        let limit = self.get_workspace_limit();
        (limit - self.get_free_split_bound().min(limit / 8)).min(MAX_TILE_BYTES)
    }

    fn get_whole_shape(&self) -> RoundShape {
        let k = self.descriptor.k.min(self.descriptor.segment);
        RoundShape { extents: self.get_extents(), segment_count: self.count_fixed_point_segments().max(1), k }
    }

    fn get_slice_bytes(&self, operand: usize, shape: &RoundShape) -> usize {
        (shape.extents[1 + operand] * get_slice_count(self.descriptor.input) * pad_slice_k(shape.k))
            .saturating_mul(self.count_entries(operand, shape))
    }
}

impl Tiling {
    /// Also returns the launch configuration of the first int8 GEMM.
    pub fn new(problem: &Problem, preference: &Preference) -> Result<(Self, LaunchConfig)> {
        /// Up to this K, another launch costs more than idle SMs do.
        const MAX_SERIAL_K: usize = 4096;
        check_feature(&problem.device, &problem.descriptor)?;
        // The fused kernels cannot split K across blocks.
        let is_parallel = |(_, config): &(Self, LaunchConfig)| {
            problem.descriptor.k <= MAX_SERIAL_K || 2 * config.block_count >= problem.device.sm_count
        };
        let plan = |strategy| Self::with_strategy(problem, preference, strategy);
        let unfused = if problem.prefers_diagonals() { Strategy::Diagonals } else { Strategy::Pairs };
        match problem.select_fused_strategy(preference).map(plan) {
            Some(Ok(fused)) if is_parallel(&fused) => Ok(fused),
            // A fused strategy needs the least workspace, so its result also stands if the other fails.
            Some(fused) => plan(unfused).or(fused),
            None => plan(unfused),
        }
    }

    fn with_strategy(problem: &Problem, preference: &Preference, strategy: Strategy) -> Result<(Self, LaunchConfig)> {
        let mut shape = problem.get_whole_shape();
        shape.segment_count = problem.split_segments().0.max(1);
        match problem.descriptor.ragged {
            _ if strategy.is_fused() => shape.segment_count = 1,
            None if shape.extents[0] < shape.segment_count => shape.extents[0] = 1,
            None | Some(Ragged::M) => shape.segment_count = 1,
            Some(Ragged::K) => {}
        }
        let mut tiling = Self::from_shape(shape, strategy);
        while tiling.get_offsets(problem).gemm > problem.get_tile_limit() && tiling.shrink(problem) {}

        let tile_bytes = tiling.get_offsets(problem).gemm;
        (tile_bytes <= problem.max_workspace).ok_or_else(|| {
            Error::unsupported(
                format_args!("{} math with {} bytes of workspace", problem.descriptor.math, problem.max_workspace),
                format_args!("its slices and their products need at least {tile_bytes} bytes"),
            )
        })?;
        if !strategy.is_fused() {
            tiling.max_gemm_bytes =
                problem.get_workspace_limit().saturating_sub(tile_bytes).min(problem.get_free_split_bound());
        }
        // Every shape is planned now, so that lowering cannot fail after its first launch.
        let (mut first_config, mut gemm_bytes) = (None, 0);
        for shape in tiling.list_shapes(problem) {
            for index in 0..tiling.get_gemm_count() {
                let (_, config) = tiling.select_gemm(problem, preference, &shape, index)?;
                gemm_bytes = config.get_workspace_bytes().max(gemm_bytes);
                first_config.get_or_insert(config);
            }
        }
        tiling.workspace_bytes = tile_bytes + gemm_bytes;
        Ok((tiling, first_config.expect("a tiling has a round")))
    }

    fn from_shape(shape: RoundShape, strategy: Strategy) -> Self {
        Self { shape, strategy, max_gemm_bytes: 0, workspace_bytes: 0 }
    }

    /// Halves one extent. It returns false if the round is already the smallest.
    fn shrink(&mut self, problem: &Problem) -> bool {
        let shape = &mut self.shape;
        if shape.extents[0] > 1 && !problem.is_grouped() {
            shape.extents[0] = shape.extents[0].div_ceil(2);
        } else if shape.segment_count > 1 {
            shape.segment_count = shape.segment_count.div_ceil(2);
        } else {
            let get_bytes = |operand: &usize| problem.get_slice_bytes(*operand, shape);
            let whole = RoundShape { extents: problem.get_extents(), ..*shape };
            // If one operand stays whole, neither is sliced twice.
            let larger = usize::from(problem.get_slice_bytes(1, &whole) > problem.get_slice_bytes(0, &whole));
            let keeps_smaller =
                get_bytes(&(1 - larger)) <= problem.get_tile_limit() / 2 && shape.extents[1 + larger] > 1024;
            let divisible = (0..2).filter(|operand| shape.extents[1 + operand] > MIN_TILE_EXTENT);
            let Some(operand) = keeps_smaller.then_some(larger).or(divisible.max_by_key(get_bytes)) else {
                return false;
            };
            let half = shape.extents[1 + operand].div_ceil(2);
            shape.extents[1 + operand] = half.next_multiple_of(if half >= 256 { 128 } else { MIN_TILE_EXTENT });
        }
        true
    }

    /// The segments of each round of a tile, and their K. With K = 0 there is one round, of no segments.
    pub fn list_rounds(&self, problem: &Problem) -> impl Iterator<Item = (Range<usize>, usize)> + Clone + use<> {
        let (shape, (full_count, last_k)) = (self.shape, problem.split_segments());
        let full_rounds = (0..full_count)
            .step_by(shape.segment_count)
            .map(move |first| (first..full_count.min(first + shape.segment_count), shape.k));
        full_rounds.chain(last_k.map(|k| (full_count..full_count + k.min(1), k)))
    }

    /// The distinct shapes of rounds, largest first.
    fn list_shapes(self, problem: &Problem) -> impl Iterator<Item = RoundShape> {
        let list_extents = move |axis: usize| {
            let (full, whole) = (self.shape.extents[axis], problem.get_extents()[axis]);
            [full, whole % full].into_iter().filter(|&extent| extent > 0)
        };
        let (RoundShape { segment_count, k, .. }, (full_count, last_k)) = (self.shape, problem.split_segments());
        let full_rounds =
            [segment_count.min(full_count), full_count % segment_count].into_iter().filter(|&count| count > 0);
        full_rounds.map(move |count| (count, k)).chain(last_k.map(|k| (1, k))).flat_map(move |(segment_count, k)| {
            let pairs = move |batch| list_extents(1).map(move |m| (batch, m));
            list_extents(0).flat_map(pairs).flat_map(move |(batch, m)| {
                list_extents(2).map(move |n| RoundShape { extents: [batch, m, n], segment_count, k })
            })
        })
    }

    pub fn uses_diagonals(&self) -> bool {
        self.strategy == Strategy::Diagonals
    }

    pub fn get_gemm_count(&self) -> usize {
        if self.uses_diagonals() { DIAGONAL_COUNT } else { 1 }
    }

    /// The rows of an int8 GEMM's operand for each row of A or column of B.
    pub fn get_row_factor(&self, problem: &Problem) -> usize {
        if self.uses_diagonals() || self.strategy == Strategy::FusedDiagonals {
            1
        } else {
            get_slice_count(problem.descriptor.input)
        }
    }

    /// Plans int8 GEMM `index` of a round. Diagonal `index` has the weight 256^`index`.
    pub fn select_gemm(
        &self,
        problem: &Problem,
        preference: &Preference,
        shape: &RoundShape,
        index: usize,
    ) -> Result<(Problem, LaunchConfig)> {
        let ([batch, m, n], factor) = (shape.extents, self.get_row_factor(problem));
        let k = pad_slice_k(shape.k.max(1)) * if self.uses_diagonals() { DIAGONAL_COUNT - index } else { 1 };
        let descriptor = GemmDescriptor::new(factor * m, factor * n, k, ElementType::S8).with_orders(
            Order::RowMajor,
            Order::ColMajor,
            problem.get_combine_order(),
        );
        let descriptor = match problem.descriptor.ragged {
            Some(Ragged::M) => descriptor.with_groups(batch, Ragged::M),
            _ => descriptor.with_batch(count_product_matrices(problem, shape)),
        };
        let operands = [0, 1].map(|operand| OperandProperties {
            is_aligned: true,
            is_broadcast: problem.count_entries(operand, shape) == 1,
            has_pieces: false,
        });
        let (mut descriptor, mut device, mut preference) = (descriptor, problem.device, *preference);
        if self.strategy == Strategy::FusedDiagonals {
            preference.kernel = find_diagonals_kernel();
            // Its loads are too few for clusters of four, which leave SMs idle, to gain anything.
            if preference.schedule.is_none() {
                device.sms_in_quartets = 0;
            }
        }
        if self.strategy.is_fused() {
            // The narrow output keeps the cost model from counting stores that these kernels do not make.
            (descriptor.output, preference.family) = (ElementType::Bf16, Some(Family::Hopper));
        }
        let gemm = Problem {
            descriptor,
            device,
            operands,
            max_workspace: self.max_gemm_bytes,
            writes_partials: false,
            ..*problem
        };
        let config = select_config(&gemm, &preference)?;
        if self.strategy == Strategy::FusedDiagonals && config.stage_count < DIAGONALS_MIN_STAGES {
            let cause =
                format_args!("{} stages fit in shared memory, and it needs {DIAGONALS_MIN_STAGES}", config.stage_count);
            return Err(Error::unsupported(format_args!("the schedule {}", config.schedule), cause));
        }
        Ok((gemm, config))
    }

    /// The i32 products of a round, as row-major matrices whose rows run along the inner dimension of `order`.
    pub fn get_products_layout(&self, problem: &Problem, shape: &RoundShape, order: Order) -> Layout {
        let (tile, slice_count) =
            (Layout::dense(shape.extents[1], shape.extents[2], order), get_slice_count(problem.descriptor.input));
        let dense = Layout::row_major(slice_count * tile.lines(), self.get_row_factor(problem) * tile.width());
        pad_layout(ElementType::I32, dense.with_batch(count_product_matrices(problem, shape))).layout
    }

    /// The running accumulators of a tile.
    pub fn get_accumulator_layout(problem: &Problem, shape: &RoundShape) -> Layout {
        let layout = problem.with_extents(shape.extents).get_partial_shape().layout;
        if problem.is_grouped() { layout.with_batch(1) } else { layout }
    }

    pub fn get_offsets(&self, problem: &Problem) -> WorkspaceOffsets {
        // Larger than any device memory, and small enough that sums do not overflow.
        const MAX_BYTES: usize = 1 << 56;
        let (shape, GemmDescriptor { batch, ragged, .. }) = (&self.shape, problem.descriptor);
        let mut end = 0;
        let mut allocate = |count: usize, element_size: usize| {
            let bytes = count.saturating_mul(element_size).min(MAX_BYTES).next_multiple_of(WORKSPACE_ALIGNMENT);
            end += bytes;
            end - bytes
        };
        let count_elements =
            |layout: Layout| layout.lines().saturating_mul(layout.leading).saturating_mul(layout.batch);
        // Sliced weights take no workspace.
        let needs_slices = |operand: usize| usize::from(!problem.operands[operand].has_pieces);
        let segment_count = problem.count_fixed_point_segments();
        let accumulator_count = usize::from(segment_count > 1) * if ragged == Some(Ragged::K) { 2 } else { 1 };
        // `run_partials` has a row-major result, and must fit the same workspace.
        let product_counts = [Order::RowMajor, problem.descriptor.d_order]
            .map(|order| count_elements(self.get_products_layout(problem, shape, order)));
        let [end_count, start_count] = match ragged {
            None => [0, 0],
            Some(Ragged::M) => [batch, 0],
            Some(Ragged::K) => [segment_count + 1, batch + 1],
        };
        WorkspaceOffsets {
            slices: [0, 1].map(|operand| allocate(problem.get_slice_bytes(operand, shape), needs_slices(operand))),
            scales: [0, 1].map(|operand| {
                let count =
                    pad_scale_count(shape.extents[1 + operand]).saturating_mul(problem.count_entries(operand, shape));
                allocate(count, needs_slices(operand) * size_of::<f64>())
            }),
            products: allocate(
                product_counts[0].max(product_counts[1]),
                usize::from(!self.strategy.is_fused()) * size_of::<i32>(),
            ),
            accumulators: [0, 1].map(|index| {
                let element_size = usize::from(index < accumulator_count) * size_of::<f32>();
                allocate(count_elements(Self::get_accumulator_layout(problem, shape)), element_size)
            }),
            ends: allocate(end_count, size_of::<i32>()),
            segment_starts: allocate(start_count, size_of::<u32>()),
            gemm: allocate(0, 0),
        }
    }
}

fn count_product_matrices(problem: &Problem, shape: &RoundShape) -> usize {
    shape.segment_count * if problem.is_grouped() { 1 } else { shape.extents[0] }
}
