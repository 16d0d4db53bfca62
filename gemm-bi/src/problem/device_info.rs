//! The properties of a GPU that planning depends on.

use super::error::{Error, Result};
use super::generation::Generation;

/// What the planner knows of a GPU. It is plain data, so plans can be made without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The compute capability's major number.
    pub major: u32,
    /// Its minor number.
    pub minor: u32,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// Bytes of shared memory that one block can have.
    pub shared_per_block: u32,
    /// Bytes of shared memory in an SM.
    pub shared_per_sm: u32,
    /// Bytes of L2 cache.
    pub l2_bytes: u32,
    /// Whether the sm_90 build runs: the hopper family, f64 tensor cores and programmatic dependent launch (PDL).
    pub sm90_kernels: bool,
    /// The SMs that clusters of two blocks can fill.
    pub sms_in_pairs: u32,
    /// The SMs that clusters of four blocks can fill.
    pub sms_in_quartets: u32,
    /// The peak memory bandwidth, in MB/s; 0 if it is unknown.
    pub memory_bandwidth_mb_per_s: u32,
    /// The peak SM clock, in kHz; 0 if it is unknown.
    pub sm_clock_khz: u32,
}

impl DeviceInfo {
    /// An H100 SXM.
    pub const H100: Self =
        Self { sm90_kernels: true, sms_in_pairs: 132, sms_in_quartets: 120, ..Self::from_specs(9, 0, 132, 228, 50) }
            .with_rates(Self::compute_memory_bandwidth(2_619_000, 5120), 1980);
    /// An A100 SXM with 80 GB.
    pub const A100: Self = Self::from_specs(8, 0, 108, 164, 40).with_rates(2_039_000, 1410);
    /// An A10.
    pub const A10: Self = Self::from_specs(8, 6, 72, 100, 6).with_rates(600_000, 1695);
    /// An L40.
    pub const L40: Self = Self::from_specs(8, 9, 142, 100, 96).with_rates(864_000, 2490);
    /// A B200.
    pub const B200: Self = Self::from_specs(10, 0, 148, 228, 126).with_rates(7_700_000, 1965);
    /// A GeForce RTX 5090.
    pub const RTX_5090: Self = Self::from_specs(12, 0, 170, 100, 96).with_rates(1_792_000, 2410);

    /// Shared memory that CUDA reserves for each block.
    const RESERVED_SHARED: u32 = 1024;
    /// CUDA rounds a block's shared memory up to a multiple of this.
    const SHARED_ALLOCATION_UNIT: u32 = 128;

    /// The maximum shared memory for each of `blocks_per_sm` resident blocks.
    pub(crate) fn get_shared_budget(&self, blocks_per_sm: u32) -> u32 {
        let bytes_per_block =
            self.shared_per_sm / blocks_per_sm / Self::SHARED_ALLOCATION_UNIT * Self::SHARED_ALLOCATION_UNIT;
        bytes_per_block.saturating_sub(Self::RESERVED_SHARED).min(self.shared_per_block)
    }

    /// A typical GPU of this compute capability: 80, 86, 89, 90, 100 or 120.
    pub fn for_architecture(architecture: i64) -> Result<Self> {
        match architecture {
            80 => Ok(Self::A100),
            86 => Ok(Self::A10),
            89 => Ok(Self::L40),
            90 => Ok(Self::H100),
            100 => Ok(Self::B200),
            120 => Ok(Self::RTX_5090),
            _ => Err(Error::invalid("the architecture", architecture, "80, 86, 89, 90, 100 or 120")),
        }
    }

    const fn from_specs(major: u32, minor: u32, sm_count: u32, shared_kib: u32, l2_mib: u32) -> Self {
        Self {
            major,
            minor,
            sm_count,
            shared_per_block: (shared_kib << 10) - Self::RESERVED_SHARED,
            shared_per_sm: shared_kib << 10,
            l2_bytes: l2_mib << 20,
            sm90_kernels: false,
            sms_in_pairs: 0,
            sms_in_quartets: 0,
            memory_bandwidth_mb_per_s: 0,
            sm_clock_khz: 0,
        }
    }

    const fn with_rates(self, memory_bandwidth_mb_per_s: u32, sm_clock_mhz: u32) -> Self {
        Self { memory_bandwidth_mb_per_s, sm_clock_khz: sm_clock_mhz * 1000, ..self }
    }

    /// The peak bandwidth in MB/s of double-data-rate memory, whose clock and bus width CUDA reports.
    pub(crate) const fn compute_memory_bandwidth(memory_clock_khz: u32, bus_bits: u32) -> u32 {
        (memory_clock_khz as u64 * bus_bits as u64 / (8 * 1000 / 2)) as u32
    }

    /// The time that a byte from memory takes, and that an SM cycle takes, relative to the H100 SXM on which the cost
    /// model was fitted. An unknown rate counts as the H100's.
    pub(crate) fn get_relative_times(&self) -> [f32; 2] {
        // The clamp keeps the cost model's fourth powers within f32.
        let divide = |fitted: u32, actual: u32| match actual {
            0 => 1.0,
            _ => (fitted as f32 / actual as f32).clamp(1.0 / 32.0, 32.0),
        };
        [
            divide(Self::H100.memory_bandwidth_mb_per_s, self.memory_bandwidth_mb_per_s),
            divide(Self::H100.sm_clock_khz, self.sm_clock_khz),
        ]
    }

    /// `None` if the CPU reference has no model of this GPU's tensor cores.
    pub const fn generation(&self) -> Option<Generation> {
        Generation::of(self.major, self.minor)
    }

    /// This GPU with no more resources than `other`.
    pub(crate) fn limited_to(self, other: &Self) -> Self {
        Self {
            sm_count: self.sm_count.min(other.sm_count),
            shared_per_block: self.shared_per_block.min(other.shared_per_block),
            shared_per_sm: self.shared_per_sm.min(other.shared_per_sm),
            l2_bytes: self.l2_bytes.min(other.l2_bytes),
            sm90_kernels: self.sm90_kernels && other.sm90_kernels,
            sms_in_pairs: self.sms_in_pairs.min(other.sms_in_pairs),
            sms_in_quartets: self.sms_in_quartets.min(other.sms_in_quartets),
            memory_bandwidth_mb_per_s: self.memory_bandwidth_mb_per_s.min(other.memory_bandwidth_mb_per_s),
            sm_clock_khz: self.sm_clock_khz.min(other.sm_clock_khz),
            ..self
        }
    }
}
