//! GPUs and their scratch pools.

use std::ffi::CStr;
use std::sync::{Arc, Mutex};

use gemm_bi_sys as sys;

use super::handle::{Handle, lock};
use crate::planner::tuning_file::load_from_environment;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::{Error, INSUFFICIENT_DRIVER, Result, check};

/// A GPU, used through its primary context. Clones share it.
#[derive(Clone, Debug)]
pub struct Device(Arc<State>);

#[derive(Debug)]
struct State {
    ordinal: i32,
    name: String,
    info: DeviceInfo,
    scratch_pool: Mutex<Option<Handle>>,
}

impl Device {
    /// The free scratch memory, in bytes, that the pool keeps across a synchronization.
    pub const SCRATCH_RELEASE_THRESHOLD: usize = 256 << 20;

    /// The number of GPUs. It fails if there is none; see [`Error::is_no_gpu`].
    pub fn count() -> Result<usize> {
        // SAFETY: `count` is writable.
        query_runtime(|count| unsafe { sys::gbi_get_device_count(count) })
    }

    /// The CUDA ordinal of the calling thread's current GPU, as `cudaGetDevice` reports it.
    pub fn get_current_ordinal() -> Result<usize> {
        // SAFETY: `ordinal` is writable.
        query_runtime(|ordinal| unsafe { sys::gbi_get_current_device(ordinal) })
    }

    /// Opens the GPU with this CUDA ordinal. It [loads the tuning cache](crate::load_tuning_cache) that
    /// `GEMM_BI_TUNING_CACHE` names, if any, and reports a failure to do so on standard error.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::invalid("the device ordinal", ordinal, format_args!("below {count}")));
        }
        let ordinal = ordinal as i32;
        let mut raw = sys::gbi_device_info::default();
        // SAFETY: `raw` is writable.
        check("query the GPU", unsafe { sys::gbi_query_device(ordinal, &mut raw) })?;
        if !raw.has_image {
            return Err(Error::UnsupportedArchitecture { major: raw.major, minor: raw.minor });
        }
        let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&raw.name)).unwrap_or_default();
        let info = DeviceInfo {
            major: raw.major,
            minor: raw.minor,
            sm_count: raw.sm_count,
            shared_per_block: raw.shared_per_block,
            shared_per_sm: raw.shared_per_sm,
            l2_bytes: raw.l2_bytes,
            sm90_kernels: raw.has_sm90_image,
            sms_in_pairs: raw.sms_in_clusters_of_2,
            sms_in_quartets: raw.sms_in_clusters_of_4,
            memory_bandwidth_mb_per_s: DeviceInfo::compute_memory_bandwidth(raw.memory_clock_khz, raw.memory_bus_bits),
            sm_clock_khz: raw.sm_clock_khz,
        };
        load_from_environment(&info);
        Ok(Self(Arc::new(State { ordinal, name: name.to_string_lossy().into(), info, scratch_pool: Mutex::default() })))
    }

    /// The same, but opened once and kept for the life of the process, which makes later calls fast.
    pub fn shared(ordinal: usize) -> Result<Self> {
        static OPENED: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let mut opened = lock(&OPENED);
        if let Some(device) = opened.iter().find(|device| device.ordinal() as usize == ordinal) {
            return Ok(device.clone());
        }
        Self::open(ordinal).inspect(|device| opened.push(device.clone()))
    }

    /// The CUDA ordinal.
    pub fn ordinal(&self) -> i32 {
        self.0.ordinal
    }

    /// The device name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What the planner needs.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Returns the scratch pool's free memory above `max_bytes` to the driver, and reports the bytes that it still
    /// holds.
    ///
    /// A call's scratch counts as free once its stream has been synchronized.
    pub fn trim_scratch(&self, max_bytes: usize) -> Result<usize> {
        let mut reserved_bytes = 0;
        if let Some(pool) = *lock(&self.0.scratch_pool) {
            // SAFETY: the pool lives as long as `self`, and `reserved_bytes` is writable.
            let status = unsafe { sys::gbi_pool_trim(self.ordinal(), pool.0, max_bytes, &mut reserved_bytes) };
            check("trim the scratch pool", status)?;
        }
        Ok(reserved_bytes as usize)
    }

    pub(super) fn scratch_pool(&self) -> Result<Handle> {
        let (mut pool, threshold) = (lock(&self.0.scratch_pool), Self::SCRATCH_RELEASE_THRESHOLD as u64);
        let create = || {
            // SAFETY: `raw` is writable.
            Handle::create("create a memory pool", |raw| unsafe {
                sys::gbi_pool_create(self.ordinal(), threshold, raw)
            })
        };
        let handle = pool.map_or_else(create, Ok)?;
        Ok(*pool.insert(handle))
    }
}

/// Makes a query that may be the first use of CUDA.
fn query_runtime(query: impl FnOnce(&mut i32) -> sys::gbi_status) -> Result<usize> {
    cfg!(feature = "cuda")
        .ok_or_else(|| Error::unsupported("using a GPU in this build", "enable gemm-bi's `cuda` feature"))?;
    let mut value = 0;
    let status = query(&mut value);
    if status == INSUFFICIENT_DRIVER {
        check_driver_version()?;
    }
    check("find a GPU", status).map(|()| value as usize)
}

/// CUDA gives one status for a driver that is missing and one that is too old.
fn check_driver_version() -> Result<()> {
    let (mut driver_version, mut runtime_version) = (0, 0);
    // SAFETY: both are writable.
    let status = unsafe { sys::gbi_query_versions(&mut driver_version, &mut runtime_version) };
    let [driver, runtime] =
        [driver_version, runtime_version].map(|version| (version as u32 / 1000, version as u32 % 1000 / 10));
    (status != 0 || driver_version == 0).ok_or(Error::DriverTooOld { driver, runtime })
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(pool) = *lock(&self.scratch_pool) {
            // SAFETY: nothing else holds the pool, and CUDA defers this until its memory is no longer in use.
            unsafe { sys::gbi_pool_destroy(self.ordinal, pool.0) };
        }
    }
}
