//! Safe wrappers of `kernels.cu` and `fragments.cu`.

use std::ffi::{c_int, c_void};

use anyhow::{Result, ensure};
use gemm_bi::{DeviceBuffer, ElementType, Stream};

/// Mirrors `gbi::StageLayout`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct StageLayout {
    pub rows: c_int,
    pub block_k_bytes: c_int,
    pub element_bytes: c_int,
    pub k_major: bool,
    pub padding: c_int,
    pub swizzle: c_int,
}

unsafe extern "C" {
    fn harness_fill_normal(
        stream: *mut c_void,
        data: *mut u8,
        count: u64,
        bits: c_int,
        precision: c_int,
        is_integer: bool,
        seed: u64,
    ) -> c_int;
    fn harness_touch(stream: *mut c_void, word: *mut u32) -> c_int;
    fn harness_hog(stream: *mut c_void, words: *mut u32, count: u64, blocks: c_int, cycles: i64) -> c_int;
    fn harness_copy_byte_early(stream: *mut c_void, destination: *mut u8, source: *const u8) -> c_int;
    fn harness_late_copy(
        stream: *mut c_void,
        destination: *mut u8,
        source: *const u8,
        bytes: u64,
        cycles: i64,
    ) -> c_int;

    /// The padding in bytes of the leading dimension of a stage that `mma.sync` reads.
    pub safe fn harness_mma_padding(element_bytes: c_int, k_major: bool) -> c_int;
    /// The byte offset of an element in a stage.
    pub safe fn harness_stage_offset(layout: &StageLayout, row: c_int, k: c_int) -> c_int;
    /// The byte offset of the sum of two coordinates, from the offset of each.
    pub safe fn harness_stage_join(layout: &StageLayout, first: c_int, second: c_int) -> c_int;
    /// The byte offset that a lane passes to `ldmatrix`.
    pub safe fn harness_ldmatrix_line(layout: &StageLayout, is_operand_a: bool, lane: c_int) -> c_int;
    /// The byte offset from which a lane loads a tf32 or f64 register.
    pub safe fn harness_fragment_element(
        layout: &StageLayout,
        is_operand_a: bool,
        lane: c_int,
        register: c_int,
    ) -> c_int;
    /// The byte offset of the first of two f32 values that a lane splits.
    pub safe fn harness_fragment_pair(layout: &StageLayout, row: c_int, lane: c_int) -> c_int;
}

/// Converts a launch's `cudaError_t` to an error.
pub fn check_launch(status: c_int) -> Result<()> {
    ensure!(status == 0, "a kernel launch failed with CUDA error {status}");
    Ok(())
}

/// Generates `count` storage units of `storage_type` that hold normally distributed values of `value_type`. The types
/// differ only for int4 values stored in bytes.
pub fn generate_normal(
    stream: &Stream,
    [value_type, storage_type]: [ElementType; 2],
    count: usize,
    seed: u64,
) -> Result<DeviceBuffer<u8>> {
    let mut buffer = DeviceBuffer::zeros(stream, count.saturating_mul(storage_type.size()))?;
    let (data, bits, precision) =
        (buffer.mut_ptr_on(stream)?, storage_type.bits() as c_int, value_type.precision() as c_int);
    // SAFETY: the kernel writes the buffer's `count` units.
    check_launch(unsafe {
        harness_fill_normal(stream.as_raw(), data, count as u64, bits, precision, storage_type.is_integer(), seed)
    })?;
    Ok(buffer)
}

/// Launches a minimal kernel without programmatic dependent launch.
pub fn launch_minimal_kernel(stream: &Stream, word: &mut DeviceBuffer<u32>) -> Result<()> {
    ensure!(!word.is_empty());
    // SAFETY: the kernel writes the buffer's first word.
    check_launch(unsafe { harness_touch(stream.as_raw(), word.mut_ptr_on(stream)?) })
}

/// Launches a copy that calls `launch_dependents`, and then spins for about `microseconds` before it copies.
pub fn launch_delayed_copy(
    stream: &Stream,
    destination: &mut DeviceBuffer<u8>,
    source: &DeviceBuffer<u8>,
    microseconds: i64,
) -> Result<()> {
    ensure!(destination.len() == source.len());
    let (destination_pointer, source_pointer) = (destination.mut_ptr_on(stream)?, source.ptr_on(stream)?);
    // SAFETY: the kernel stays within two buffers of this length.
    check_launch(unsafe {
        harness_late_copy(
            stream.as_raw(),
            destination_pointer,
            source_pointer,
            source.len() as u64,
            microseconds * 2000,
        )
    })
}

/// Copies the first byte as soon as the previous kernel launches its dependents. It needs sm_90.
pub fn copy_byte_early(stream: &Stream, destination: &mut DeviceBuffer<u8>, source: &DeviceBuffer<u8>) -> Result<()> {
    ensure!(!destination.is_empty() && !source.is_empty());
    // SAFETY: the kernel accesses the first byte of each buffer.
    check_launch(unsafe {
        harness_copy_byte_early(stream.as_raw(), destination.mut_ptr_on(stream)?, source.ptr_on(stream)?)
    })
}

/// Occupies three quarters of the SMs, and much of the memory bandwidth, for about `microseconds`.
pub fn launch_background_load(stream: &Stream, words: &mut DeviceBuffer<u32>, microseconds: i64) -> Result<()> {
    ensure!(!words.is_empty());
    let (blocks, count) = (stream.device().info().sm_count as c_int * 3 / 4, words.len() as u64);
    // SAFETY: the kernel stays within the buffer.
    check_launch(unsafe { harness_hog(stream.as_raw(), words.mut_ptr_on(stream)?, count, blocks, microseconds * 2000) })
}
