//! The tuning cache's file, which several processes, devices and library builds can share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use gemm_bi_sys as sys;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

use super::fitted::{CORRECTION, FITTED};
use super::kernel::Kernel;
use super::schedule::Schedule;
use super::tuning_cache::{Entries, Entry, add_entries, merge_entries};
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::{Error, Result};

const ENVIRONMENT_VARIABLE: &str = "GEMM_BI_TUNING_CACHE";
const VERSION: u32 = 1;
/// Over 10,000 layers.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// The field that identifies a cache file of any version.
#[derive(Deserialize)]
struct Header {
    gemm_bi_tuning_cache_version: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    gemm_bi_tuning_cache_version: u32,
    /// By device key, and then by build key.
    devices: BTreeMap<String, BTreeMap<String, Entries<String>>>,
}

impl Default for Contents {
    fn default() -> Self {
        Self { gemm_bi_tuning_cache_version: VERSION, devices: BTreeMap::new() }
    }
}

/// GPUs of one model, in one MIG configuration, have equal keys.
fn format_device_key(device: &DeviceInfo) -> String {
    format!("{device:?}")
}

/// It covers all that an entry depends on: the kernels' code, which of them the build has, and the cost model.
fn format_build_key() -> String {
    let kernel_names = Vec::from_iter(Kernel::all().map(|kernel| kernel.to_string()));
    let model: [&[u8]; 2] = [bytemuck::bytes_of(&FITTED), bytemuck::bytes_of(&CORRECTION.outputs)];
    format!("{}+{:016x}", env!("CARGO_PKG_VERSION"), FxBuildHasher.hash_one((sys::SOURCE_DIGEST, kernel_names, model)))
}

fn create_error(path: &Path, cause: impl Display) -> Error {
    Error::TuningCache { path: path.into(), cause: cause.to_string() }
}

fn create_corruption_error(cause: impl Display) -> io::Error {
    io::Error::other(format!("it is corrupt, or another kind of file ({cause}); delete it or use another path"))
}

/// An empty file, as `mktemp` creates, is an empty cache.
fn read_contents(path: &Path) -> io::Result<Contents> {
    // Reading a FIFO or a device could block.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it must be a regular file of at most {MAX_FILE_BYTES} bytes")));
    }
    let bytes = fs::read(path)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if json.is_empty() {
        return Ok(Contents::default());
    }
    match serde_json::from_slice::<Header>(json).map_err(create_corruption_error)?.gemm_bi_tuning_cache_version {
        VERSION => serde_json::from_slice(json).map_err(create_corruption_error),
        version => Err(io::Error::other(format!(
            "its format version is {version}, but this library reads version {VERSION}; use another path"
        ))),
    }
}

fn convert_schedules<S, T>(entries: &Entries<S>, convert: impl Fn(&S) -> io::Result<T>) -> io::Result<Entries<T>> {
    let mut converted = Entries::new();
    for (layer_key, buckets) in entries {
        let converted_buckets = converted.entry(layer_key.clone()).or_default();
        for (&bucket, entry) in buckets {
            let converted_entry = match *entry {
                Some(Entry { ref schedule, max_estimate_ratio }) => {
                    Some(Entry { schedule: convert(schedule)?, max_estimate_ratio })
                }
                None => None,
            };
            converted_buckets.insert(bucket, converted_entry);
        }
    }
    Ok(converted)
}

fn parse_schedules(entries: &Entries<String>) -> io::Result<Entries> {
    let kernels = FxHashMap::from_iter(Kernel::all().map(|kernel| (kernel.to_string(), kernel)));
    convert_schedules(entries, |text| {
        Schedule::parse(text, &kernels)
            .ok_or_else(|| create_corruption_error(format_args!("{text:?} is not a schedule")))
    })
}

fn read_entries(device: &DeviceInfo, path: &Path) -> io::Result<Entries> {
    let (contents, build_key) = (read_contents(path)?, format_build_key());
    let builds = contents.devices.get(&format_device_key(device)).ok_or_else(|| {
        let DeviceInfo { major, minor, sm_count, .. } = device;
        io::Error::other(format!(
            "it has no entry for this GPU (sm_{major}{minor}, {sm_count} SMs), and entries for {} other kinds; tune on this GPU",
            contents.devices.len()
        ))
    })?;
    parse_schedules(builds.get(&build_key).ok_or_else(|| {
        let builds = Vec::from_iter(builds.keys());
        io::Error::other(format!(
            "it is stale: its entries are for the builds {builds:?}, but this is {build_key}; tune again"
        ))
    })?)
}

/// Makes later plans for `device`, in all threads, use the schedules that [`tune`](crate::tune) saved at `path`. Returns
/// the number of token buckets that the file covers. It needs no GPU.
///
/// If the file is corrupt, or has nothing for this device and this build of the library, it fails with
/// [`Error::TuningCache`] and loads nothing. No cache changes a bit of any result.
pub fn load_tuning_cache(device: &DeviceInfo, path: impl AsRef<Path>) -> Result<usize> {
    let entries = read_entries(device, path.as_ref()).map_err(|cause| create_error(path.as_ref(), cause))?;
    add_entries(device, &entries);
    Ok(entries.values().map(BTreeMap::len).sum())
}

/// Loads the file that the environment names, once for each kind of device.
pub(crate) fn load_from_environment(device: &DeviceInfo) {
    static ATTEMPTED_DEVICES: Mutex<Vec<DeviceInfo>> = Mutex::new(Vec::new());
    let Some(path) = std::env::var_os(ENVIRONMENT_VARIABLE).filter(|path| !path.is_empty()) else { return };
    let mut attempted_devices = ATTEMPTED_DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if !attempted_devices.contains(device) {
        attempted_devices.push(*device);
        if let Err(error) = load_tuning_cache(device, path) {
            // An unmodified program has no other channel. Unlike `eprintln!`, this does not panic if the write fails.
            let _ = writeln!(io::stderr(), "gemm-bi: ignoring {ENVIRONMENT_VARIABLE}: {error}");
        }
    }
}

/// Merges `entries` into the file at `path`, which it creates if it is missing. It replaces only a valid cache.
pub(crate) fn save_entries(device: &DeviceInfo, path: &Path, entries: &Entries) -> Result<()> {
    merge_under_lock(device, path, entries).map_err(|cause| create_error(path, cause))
}

fn merge_under_lock(device: &DeviceInfo, path: &Path, entries: &Entries) -> io::Result<()> {
    // The rename must replace a symbolic link's target, which must therefore exist.
    if !fs::exists(path)? {
        File::options().create(true).append(true).open(path)?;
    }
    let path = &fs::canonicalize(path)?;
    // No lock file is left beside an unrelated file.
    read_contents(path)?;

    // The rename replaces the cache's inode, so the lock is on another file. NFS needs that to be open for writing.
    let lock_file = File::options().create(true).append(true).open(path.with_added_extension("lock"))?;
    lock_file.lock()?;
    let result = read_contents(path).and_then(|mut contents| {
        let (device_key, build_key) = (format_device_key(device), format_build_key());
        contents.devices.get(&device_key).and_then(|builds| builds.get(&build_key)).map(parse_schedules).transpose()?;
        if !entries.is_empty() {
            let saved_entries = contents.devices.entry(device_key).or_default().entry(build_key).or_default();
            merge_entries(saved_entries, convert_schedules(entries, |schedule| Ok(schedule.to_string()))?);
        }
        replace_file(path, &serde_json::to_vec_pretty(&contents)?)
    });
    // Closing would not release the lock while a forked child has the descriptor.
    result.and(lock_file.unlock())
}

/// A reader sees the old contents or the new, even after a crash.
fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it would exceed {MAX_FILE_BYTES} bytes; use another path")));
    }
    let (mut file, temporary_path) = create_temporary_file(path)?;
    let mut write_and_rename = || {
        file.set_permissions(fs::metadata(path)?.permissions())?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&temporary_path, path)
    };
    write_and_rename().inspect_err(|_| drop(fs::remove_file(&temporary_path)))
}

/// Beside `path`, since a rename cannot cross file systems.
fn create_temporary_file(path: &Path) -> io::Result<(File, PathBuf)> {
    let mut index = 0u64;
    loop {
        let temporary_path = path.with_added_extension(format!("{index}.tmp"));
        match File::create_new(&temporary_path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => index += 1,
            file => return Ok((file?, temporary_path)),
        }
    }
}
