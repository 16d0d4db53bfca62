//! The CPU reference's use of host memory and threads. An instrumented allocator measures and limits the memory.

use std::alloc::{GlobalAlloc, Layout as AllocationLayout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{ElementType, GemmDescriptor, Generation, Layout, MathMode, Order, Reduction};
use gemm_bi_capi::bindings::*;
use gemm_bi_harness::list_all_modes;

struct CountingAllocator;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);
static MAX_ALLOCATION_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);
static TEST_LOCK: Mutex<()> = Mutex::new(());

// SAFETY: it forwards to the system allocator, or fails.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: AllocationLayout) -> *mut u8 {
        if layout.size() > MAX_ALLOCATION_BYTES.load(Relaxed) {
            return std::ptr::null_mut();
        }
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: AllocationLayout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Zeroed operands in host memory.
struct Operands {
    descriptor: GemmDescriptor,
    memory: [Vec<u64>; 3],
}

impl Operands {
    fn new(descriptor: GemmDescriptor) -> Self {
        let allocate = |(element, layout): (ElementType, Layout)| {
            vec![0; (layout.stored(element).span().unwrap() * element.size()).div_ceil(8)]
        };
        Self { descriptor, memory: Self::describe(&descriptor).map(allocate) }
    }

    fn describe(descriptor: &GemmDescriptor) -> [(ElementType, Layout); 3] {
        [
            (descriptor.input, descriptor.a_layout()),
            (descriptor.b_input, descriptor.b_layout()),
            (descriptor.output, descriptor.d_layout()),
        ]
    }

    fn run_reference(&mut self) -> gemm_bi_status {
        let matrices = Self::describe(&self.descriptor);
        let [a, b, d] = [0, 1, 2].map(|index| {
            gemm_bi_matrix::new(self.memory[index].as_mut_ptr().cast(), matrices[index].0, matrices[index].1)
        });
        let operands =
            gemm_bi_operands { size: size_of::<gemm_bi_operands>(), a, b, d, alpha: 1.0, ..Default::default() };
        // SAFETY: the matrices lie in `self.memory`.
        unsafe { gemm_bi_reference(90, &(&self.descriptor).into(), &operands) }
    }
}

/// Lists shapes with extreme aspect ratios, and a long batch of tiny GEMMs.
fn list_thin_descriptors() -> impl Iterator<Item = GemmDescriptor> {
    const LENGTH: usize = 1 << 18;
    list_all_modes().into_iter().flat_map(|(input, math)| {
        let k = if input == ElementType::B1 { 8 } else { 1 };
        let tiny = GemmDescriptor::new(1, 1, k, input).with_math(math);
        let (row_major, col_major) = (Order::RowMajor, Order::ColMajor);
        let large_n = tiny.with_shape(2, LENGTH / 2, k).with_orders(row_major, col_major, col_major);
        [tiny.with_shape(LENGTH, 1, k), large_n, tiny.with_shape(1, 1, 32_000), tiny.with_batch(LENGTH / 8)]
    })
}

#[test]
fn the_reference_takes_at_most_twice_its_operands() {
    let _guard = TEST_LOCK.lock();
    let thread_bytes = std::thread::available_parallelism().unwrap().get() * (128 << 10);
    for descriptor in list_thin_descriptors() {
        let mut operands = Operands::new(descriptor);
        // The planner's cache grows in the first call.
        operands.run_reference();
        let baseline_bytes = LIVE_BYTES.load(Relaxed);
        PEAK_BYTES.store(baseline_bytes, Relaxed);
        assert_eq!(operands.run_reference(), GEMM_BI_OK);
        let (peak_bytes, operand_bytes) =
            (PEAK_BYTES.load(Relaxed) - baseline_bytes, 8 * operands.memory.iter().map(Vec::len).sum::<usize>());
        assert!(
            peak_bytes <= 2 * operand_bytes + thread_bytes,
            "{peak_bytes} bytes for {operand_bytes}: {descriptor:?}"
        );
    }
}

#[test]
fn full_tiles_take_at_most_3_mib_for_each_thread() {
    let _guard = TEST_LOCK.lock();
    let thread_count = std::thread::available_parallelism().unwrap().get();
    for (math, k) in [(MathMode::FixedPoint, 1100), (MathMode::Split, 256)] {
        // The reference halves its tiles unless each thread has two.
        let descriptor = GemmDescriptor::new(256, 512 * thread_count, k, ElementType::F32).with_math(math);
        let mut operands = Operands::new(descriptor);
        let baseline_bytes = LIVE_BYTES.load(Relaxed) + size_of_val(&operands.memory[2][..]);
        PEAK_BYTES.store(0, Relaxed);
        assert_eq!(operands.run_reference(), GEMM_BI_OK);
        let peak_bytes = PEAK_BYTES.load(Relaxed) - baseline_bytes;
        assert!(peak_bytes <= thread_count * (3 << 20), "{peak_bytes} bytes in {math} math");
    }
}

#[test]
fn exhausted_memory_is_an_error() {
    const LIMIT: usize = 2 << 20;
    let _guard = TEST_LOCK.lock();
    let long = GemmDescriptor::new(LIMIT, 1, 1, ElementType::F32);
    let mut operands = Vec::from_iter(
        [long, long.with_shape(1, 1, 1).with_batch(LIMIT), GemmDescriptor::new(2 * LIMIT, 1, 1, ElementType::Bool)]
            .map(Operands::new),
    );
    let values = vec![0f32; LIMIT];
    let (column, one) =
        (HostMatrix::row_major(&values, LIMIT, 1).unwrap(), HostMatrix::row_major(&values, 1, 1).unwrap());

    MAX_ALLOCATION_BYTES.store(LIMIT, Relaxed);
    let statuses = Vec::from_iter(operands.iter_mut().map(Operands::run_reference));
    let errors = [
        reference::gemm(Generation::Hopper, &long, &column, &one, &Epilogue::default()).err(),
        reference::compute_partials(Generation::Hopper, &long, &column, &one).err(),
        reference::reduce_rows(Reduction::Sum, &column, ElementType::F32, None, None).err(),
        column.to_vec::<f32>().err(),
    ];
    MAX_ALLOCATION_BYTES.store(usize::MAX, Relaxed);
    assert_eq!(statuses, [GEMM_BI_INVALID_ARGUMENT; 3]);
    assert!(
        errors.iter().all(|error| error.as_ref().is_some_and(|error| error.to_string().contains("host memory"))),
        "{errors:?}"
    );
}

#[test]
fn the_reference_returns_in_a_forked_child() {
    const TIMEOUT_SECONDS: u32 = 20;
    let _guard = TEST_LOCK.lock();
    // Large enough to run on several threads.
    let layer = GemmDescriptor::new(256, 256, 64, ElementType::Bf16);
    let mut operands = [layer, layer.with_math(MathMode::FixedPoint)].map(Operands::new);
    let x = HostMatrix::from_fn(ElementType::F32, 512, 512, |_, _| 1.0).unwrap();
    let mut run = || {
        operands.iter_mut().all(|operands| operands.run_reference() == GEMM_BI_OK)
            && reference::reduce_rows(Reduction::Softmax, &x, ElementType::F32, None, None).is_ok()
    };
    assert!(run());
    let mut wait_status = -1;
    // SAFETY: glibc's allocator is fork-safe, and the child exits without returning to the test harness.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(TIMEOUT_SECONDS);
                libc::_exit(i32::from(!run()));
            }
            child => assert_eq!(libc::waitpid(child, &mut wait_status, 0), child),
        }
    }
    assert_eq!(wait_status, 0);
}
