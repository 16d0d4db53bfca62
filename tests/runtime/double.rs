//! A test double for `csrc/runtime`. The linker takes these definitions in place of the library's.
//!
//! It runs no kernel. It tracks which operations are ordered before which, with a vector clock for each stream.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gemm_bi_sys::*;

pub const OUT_OF_MEMORY: gbi_status = 2;
pub const INSUFFICIENT_DRIVER: gbi_status = 35;
pub const NOT_SUPPORTED: gbi_status = 801;
pub const LEGACY_STREAM: usize = 1;
pub const PER_THREAD_STREAM: usize = 2;

/// A stream's handle, and its thread if it is a per-thread stream.
pub type StreamId = (usize, Option<std::thread::ThreadId>);

/// For each stream, the number of its operations that have been waited for.
#[derive(Clone, Debug, Default)]
pub struct Clock(HashMap<StreamId, usize>);

impl Clock {
    fn merge(&mut self, other: &Self) {
        for (stream, &count) in &other.0 {
            self.0.entry(*stream).and_modify(|known| *known = count.max(*known)).or_insert(count);
        }
    }

    pub fn follows(&self, other: &Self) -> bool {
        other.0.iter().all(|(stream, count)| self.0.get(stream).is_some_and(|known| known >= count))
    }
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub name: &'static str,
    pub is_captured: bool,
    pub clock: Clock,
}

#[derive(Debug, Default)]
pub struct State {
    pub operations: Vec<Operation>,
    /// The result of the calls with these names, if it is not success.
    pub failures: HashMap<&'static str, gbi_status>,
    pub driver_version: i32,
    /// The next operation takes this long to enter its stream.
    pub next_delay: Duration,
    pub capturing_streams: Vec<usize>,
    pub release_threshold: u64,
    streams: HashMap<StreamId, Clock>,
    /// What the host has waited for.
    host_clock: Clock,
    handle_count: usize,
}

static STATE: Mutex<Option<State>> = Mutex::new(None);

pub fn with_state<T>(body: impl FnOnce(&mut State) -> T) -> T {
    body(STATE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default())
}

/// Resets the state, and keeps other tests out while the guard lives.
pub fn reset() -> MutexGuard<'static, ()> {
    static TEST_LOCK: Mutex<()> = Mutex::new(());
    let guard = TEST_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    with_state(|state| *state = State { handle_count: state.handle_count, ..State::default() });
    guard
}

pub fn list_operation_names() -> Vec<&'static str> {
    with_state(|state| state.operations.iter().map(|operation| operation.name).collect())
}

fn get_stream_id(queue: &gbi_queue) -> StreamId {
    (queue.stream.addr(), (queue.stream.addr() == PER_THREAD_STREAM).then(|| std::thread::current().id()))
}

fn get_status(name: &str) -> gbi_status {
    with_state(|state| state.failures.get(name).copied().unwrap_or(0))
}

/// Handles double as addresses, so they lie far apart.
fn create_handle(name: &str, handle: &mut *mut c_void) -> gbi_status {
    *handle = with_state(|state| {
        state.handle_count += 1;
        std::ptr::without_provenance_mut(state.handle_count << 40)
    });
    get_status(name)
}

fn enqueue(name: &'static str, queue: &gbi_queue) -> gbi_status {
    std::thread::sleep(with_state(|state| std::mem::take(&mut state.next_delay)));
    with_state(|state| {
        let (id, is_captured) = (get_stream_id(queue), state.capturing_streams.contains(&queue.stream.addr()));
        let clock = state.streams.entry(id).or_default();
        clock.merge(&state.host_clock);
        *clock.0.entry(id).or_default() += 1;
        state.operations.push(Operation { name, is_captured, clock: clock.clone() });
    });
    get_status(name)
}

macro_rules! define {
    ($($name:ident($($parameter:tt: $type:ty),*) => $body:expr;)*) => {$(
        #[cfg_attr(feature = "cuda", unsafe(no_mangle))]
        extern "C" fn $name($($parameter: $type),*) -> gbi_status {
            $body
        }
    )*};
}

type Pointer = *mut c_void;

define! {
    gbi_query_versions(driver: &mut i32, runtime: &mut i32) => {
        (*driver, *runtime) = (with_state(|state| state.driver_version), 13000);
        0
    };
    gbi_get_device_count(count: &mut i32) => {
        *count = 1;
        get_status("device_count")
    };
    gbi_get_current_device(device: &mut i32) => {
        *device = 0;
        0
    };
    gbi_query_device(_: i32, info: &mut gbi_device_info) => {
        let gemm_bi::DeviceInfo { major, minor, sm_count, shared_per_block, shared_per_sm, l2_bytes, sms_in_pairs, sms_in_quartets, .. } =
            gemm_bi::DeviceInfo::H100;
        let (name, has_image, has_sm90_image) = ([0; 256], true, true);
        *info = gbi_device_info {
            name, major, minor, sm_count, shared_per_block, shared_per_sm, l2_bytes, has_image, has_sm90_image,
            sms_in_clusters_of_2: sms_in_pairs,
            sms_in_clusters_of_4: sms_in_quartets,
            sm_clock_khz: 1_980_000, memory_clock_khz: 2_619_000, memory_bus_bits: 5120,
        };
        0
    };
    gbi_malloc(_: i32, _: usize, data: &mut Pointer) => create_handle("malloc", data);
    gbi_free(_: i32, _: Pointer) => {
        with_state(|state| state.operations.push(Operation { name: "free", is_captured: false, clock: state.host_clock.clone() }));
        0
    };
    gbi_pool_create(_: i32, release_threshold: u64, pool: &mut Pointer) => {
        with_state(|state| state.release_threshold = release_threshold);
        create_handle("pool_create", pool)
    };
    gbi_pool_destroy(_: i32, _: Pointer) => 0;
    gbi_pool_trim(_: i32, _: Pointer, max_bytes: usize, reserved_bytes: &mut u64) => {
        *reserved_bytes = max_bytes as u64;
        0
    };
    gbi_pool_malloc(_: &gbi_queue, _: Pointer, _: usize, data: &mut Pointer) => create_handle("pool_malloc", data);
    gbi_pool_free(_: &gbi_queue, _: Pointer) => 0;
    gbi_stream_create(_: i32, stream: &mut Pointer) => create_handle("stream_create", stream);
    gbi_stream_destroy(_: &gbi_queue) => 0;
    gbi_stream_synchronize(queue: &gbi_queue) => with_state(|state| {
        state.host_clock.merge(state.streams.entry(get_stream_id(queue)).or_default());
        0
    });
    gbi_stream_is_capturing(queue: &gbi_queue, is_capturing: &mut bool) => {
        *is_capturing = with_state(|state| state.capturing_streams.contains(&queue.stream.addr()));
        0
    };
    gbi_stream_wait(queue: &gbi_queue, source: &gbi_queue) => with_state(|state| {
        // An event in the legacy stream follows every per-thread stream.
        let is_source = |id: &StreamId| *id == get_stream_id(source) || source.stream.addr() == LEGACY_STREAM && id.1.is_some();
        let mut event = Clock::default();
        state.streams.iter().filter(|(id, _)| is_source(id)).for_each(|(_, clock)| event.merge(clock));
        state.streams.entry(get_stream_id(queue)).or_default().merge(&event);
        0
    });
    gbi_capture_begin(queue: &gbi_queue) => {
        with_state(|state| state.capturing_streams.push(queue.stream.addr()));
        0
    };
    gbi_capture_end(_: &gbi_queue, graph: &mut Pointer) => create_handle("capture_end", graph);
    gbi_graph_destroy(_: Pointer) => 0;
    gbi_event_record(_: &gbi_queue, event: &mut Pointer) => create_handle("event_record", event);
    gbi_event_elapsed(_: Pointer, _: Pointer, _: &mut f32) => 0;
    gbi_event_destroy(_: Pointer) => 0;
    gbi_encode_list_entry(_: i32, _: Pointer, _: Pointer) => 0;
    gbi_copy(queue: &gbi_queue, _: Pointer, _: Pointer, _: usize) => enqueue("copy", queue);
    gbi_memset(queue: &gbi_queue, _: Pointer, _: u8, _: usize) => enqueue("memset", queue);
    gbi_graph_launch(queue: &gbi_queue, _: Pointer) => enqueue("graph", queue);
    gbi_launch_gemm(queue: &gbi_queue, _: Pointer) => enqueue("gemm", queue);
    gbi_launch_split_k_reduce(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("fold", queue);
    gbi_launch_elementwise(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("elementwise", queue);
    gbi_launch_repack(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("pack", queue);
    gbi_launch_pack_weights(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("pack weights", queue);
    gbi_launch_dequantize(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("dequantize", queue);
    gbi_launch_fill(queue: &gbi_queue, _: Pointer, _: u64, _: u64, _: u32) => enqueue("fill", queue);
    gbi_launch_zero_tail_rows(queue: &gbi_queue, _: Pointer, _: u64, _: Pointer, _: u32) => enqueue("clear_rest", queue);
    gbi_launch_segment_table(queue: &gbi_queue, _: Pointer) => enqueue("segment_table", queue);
    gbi_launch_list_table(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("list_table", queue);
    gbi_launch_slice(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("slice", queue);
    gbi_launch_combine(queue: &gbi_queue, _: Pointer, _: u32) => enqueue("combine", queue);
    gbi_launch_row_ends(queue: &gbi_queue, _: Pointer) => enqueue("row_ends", queue);
    gbi_launch_reduce(queue: &gbi_queue, _: Pointer) => enqueue("reduce", queue);
}
