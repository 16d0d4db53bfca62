//! The definitions of the cost model's constants. `fitted.rs` has their values.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use gemm_bi_sys as sys;

use super::kernel::{Family, Kernel};
use super::schedule::CLUSTER_SHAPES;
use crate::problem::device_info::DeviceInfo;

const KERNEL_CLASS_COUNT: usize = 19;

/// Kernels of one class share their constants. Warp split-K kernels have a separate model.
fn get_kernel_class(kernel: Kernel) -> usize {
    match (kernel.family(), kernel.get_traits().arithmetic) {
        // Above 16 tokens, wgmma replaces mma.sync.
        (Family::Hopper, _) if kernel.reads_packed_weights() && kernel.get_traits().block_n > 16 => 16,
        (Family::Hopper, _) if kernel.reads_packed_weights() => 14,
        (_, sys::GBI_TENSOR) if kernel.get_traits().is_software_pipelined => 17,
        (_, _) if kernel.get_traits().is_software_pipelined => 18,
        (_, _) if kernel.reads_packed_weights() => 15,
        (Family::Hopper, sys::GBI_TENSOR) => 0,
        (Family::Hopper, sys::GBI_FMA_32) => 1,
        (Family::Hopper, sys::GBI_FMA_64) => 2,
        (Family::Portable, sys::GBI_TENSOR) => 3,
        (Family::Simt, sys::GBI_FMA_32 | sys::GBI_FMA_64) => 4,
        (Family::Hopper, sys::GBI_INTEGER) if !kernel.is_register_sourced() => 5,
        (Family::Hopper, sys::GBI_NATIVE_FP8) => 6,
        (Family::Portable, sys::GBI_INTEGER | sys::GBI_WIDENED_FP8) => 7,
        (Family::Hopper, sys::GBI_INTEGER) => 8,
        (Family::Hopper, sys::GBI_SEMIRING_F32) => 13,
        (Family::Hopper, _) if kernel.get_traits().concurrent_stages > 1 => 10,
        (Family::Hopper, _) => 9,
        (Family::Portable, _) => 11,
        (Family::Simt, _) => 12,
    }
}

/// The constants of one kernel class.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct KernelCosts {
    /// Launch, prologue and drain.
    pub launch: f32,
    /// For each output of a tile and byte of K.
    pub multiply: f32,
    /// For each byte that the warps read from shared memory, or that they dequantize.
    pub shared_read: f32,
    /// The latency of dependent accumulations, for each byte of K.
    pub accumulate_latency: f32,
    /// For each stage, shared among the blocks of an SM.
    pub stage: f32,
    /// The relative slowdown of an SM that has at most four math warps.
    pub low_occupancy_penalty: f32,
    /// For each byte that one SM receives.
    pub receive: f32,
    /// The latency of a stage's loads.
    pub latency: f32,
    /// The relative DRAM slowdown when a pipeline has half of an SM's shared memory.
    pub shared_sm: f32,
    /// For each tile, apart from its outputs.
    pub tile: f32,
    /// For each output byte of a block's last tile.
    pub store: f32,
}

/// The constants of the warp split-K kernels, which serve the Split mode.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WarpSplitKCosts {
    /// Launch and drain.
    pub launch: f32,
    /// For each wave of blocks: their first loads, and their epilogue.
    pub wave: f32,
    /// For each K tile's result that is then added.
    pub k_tile_reduce: f32,
    /// One warp's latency for one warp tile.
    pub warp_tile_latency: f32,
    /// The time of an SM with enough warps to hide latency: for one warp tile, and for each of its columns.
    pub warp_tile: [f32; 2],
    /// The time to split one column of mma_b into pieces, in warp tiles.
    pub mma_b_split: f32,
    /// For each byte that L2 delivers, over the whole device.
    pub l2_read: f32,
    /// For each byte from DRAM.
    pub memory: f32,
    /// DRAM's idle time between consecutive blocks, at one block per SM.
    pub idle_memory: f32,
    /// The DRAM slowdown for MN-major weights, in contiguous bytes of a tile.
    pub burst: f32,
}

/// The constants of the cost model. Each is positive, and times are in nanoseconds on an H100 SXM.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CostModel {
    pub(crate) kernel_classes: [KernelCosts; KERNEL_CLASS_COUNT],
    pub(crate) warp_split_k: WarpSplitKCosts,
    /// The extra launch cost when the next kernel cannot be resident concurrently (PDL).
    pub(crate) blocked_pdl_launch: f32,
    /// The extra launch cost of clusters of two, and of four.
    pub(crate) cluster_launch: [f32; 2],
    /// The load imbalance of persistent blocks that share SMs, as a fraction of the worst case.
    pub(crate) imbalance: f32,
    /// A factor on wgmma's stage time, indexed by swap-AB and by cluster shape.
    pub(crate) cluster_factors: [[f32; CLUSTER_SHAPES.len()]; 2],
    /// For each out-of-bounds byte, which TMA is slow to zero-fill: MN-major, and K-major.
    pub(crate) zero_fill: [f32; 2],
    /// The relative slowdown of loading an unaligned operand: as scalars, as realigned vectors, and as batched scalars.
    pub(crate) unaligned: [f32; 3],
    /// For each byte that L2 delivers, over the whole device.
    pub(crate) l2_read: f32,
    /// The L2 cost of each additional multicast receiver, as a fraction of a tile.
    pub(crate) multicast: f32,
    /// The relative extra L2 traffic of the weights when several clusters read them.
    pub(crate) shared_weights: f32,
    /// For each byte to or from DRAM.
    pub(crate) memory: f32,
    /// The same through one SM, which cannot saturate DRAM.
    pub(crate) memory_per_sm: f32,
    /// The DRAM slowdown from short contiguous accesses, in bytes.
    pub(crate) burst: f32,
    /// The relative DRAM slowdown from a last wave that leaves SMs idle.
    pub(crate) tail_wave: f32,
    /// For each byte that an SM receives, and that L2 delivers. At the power limit, time is proportional to energy.
    pub(crate) energy: [f32; 2],
    /// The exposed store time of earlier tiles, as a fraction of the last tile's: with one consumer, with deferred
    /// stores, and without them.
    pub(crate) exposed_store: [f32; 3],
    /// The fraction of the store time that remains with TMA stores: of an earlier tile, and of the last one.
    pub(crate) tma_store: [f32; 2],
    /// A factor on a ping-pong consumer's store time: direct stores, and TMA stores.
    pub(crate) ping_pong_store: [f32; 2],
    /// The fractions of its store time, and of its activation time, that the other consumer's mainloop loses.
    pub(crate) contention: [f32; 2],
    /// The relative extra store cost when D is M-major.
    pub(crate) transposed_store: f32,
    /// The relative extra store cost when D's leading dimension is unaligned: N-major, and M-major.
    pub(crate) unaligned_store: [f32; 2],
    /// For each output element that has an activation: cooperative, and ping-pong.
    pub(crate) activation: [f32; 2],
    /// For each segment after the first.
    pub(crate) segment: f32,
    /// For each byte of the running accumulator: cooperative and ping-pong, each in shared memory and in workspace.
    pub(crate) running_accumulator: [[f32; 2]; 2],
    /// For each auxiliary kernel, such as a repack or a split-K reduce.
    pub(crate) auxiliary_launch: f32,
    /// For each byte that is repacked, and that is folded.
    pub(crate) auxiliary_byte: [f32; 2],
}

impl CostModel {
    #[inline]
    pub(crate) fn get_kernel_costs(&self, kernel: Kernel) -> &KernelCosts {
        &self.kernel_classes[get_kernel_class(kernel)]
    }

    /// The constants for `device`: DRAM's times follow its memory bandwidth, and the SMs' and L2's follow its clock.
    /// Launch costs and DRAM's latency are unchanged.
    pub(crate) fn scale_to(&self, device: &DeviceInfo) -> Cow<'_, Self> {
        let [byte_time, cycle_time] = device.get_relative_times();
        if [byte_time, cycle_time] == [1.0; 2] {
            return Cow::Borrowed(self);
        }
        let mut model = *self;
        let dram_times = [&mut model.memory, &mut model.warp_split_k.memory];
        dram_times.into_iter().chain(&mut model.auxiliary_byte).for_each(|time| *time *= byte_time);

        let class_times = model.kernel_classes.iter_mut().flat_map(|costs| {
            let KernelCosts { multiply, shared_read, accumulate_latency, stage, receive, tile, store, .. } = costs;
            [multiply, shared_read, accumulate_latency, stage, receive, tile, store]
        });
        let WarpSplitKCosts { k_tile_reduce, warp_tile_latency, warp_tile, l2_read, .. } = &mut model.warp_split_k;
        class_times
            .chain([k_tile_reduce, warp_tile_latency, l2_read])
            .chain(warp_tile)
            .chain([&mut model.l2_read, &mut model.memory_per_sm, &mut model.segment])
            .chain([&mut model.zero_fill, &mut model.energy, &mut model.activation].into_iter().flatten())
            .chain(model.running_accumulator.as_flattened_mut())
            .for_each(|time| *time *= cycle_time);
        Cow::Owned(model)
    }

    /// For fitting: the constants of the kernel classes and then, if `with_shared`, those that all classes share.
    pub fn constants_mut(&mut self, with_shared: bool) -> &mut [f32] {
        let bytes = if with_shared { size_of::<Self>() } else { std::mem::offset_of!(Self, blocked_pdl_launch) };
        bytemuck::cast_slice_mut(&mut bytemuck::bytes_of_mut(self)[..bytes])
    }
}
