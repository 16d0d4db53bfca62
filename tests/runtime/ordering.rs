//! The order of a buffer's uses across streams and threads.

use std::thread;
use std::time::Duration;

use gemm_bi::{
    Device, DeviceBuffer, ElementType, GemmDescriptor, GemmList, GemmPlan, Graph, Linear, ListedGemm, MatrixMut,
    Preference, Reduction, Result, Stream, WeightLayout,
};

use crate::create_stream;
use crate::double::{self, PER_THREAD_STREAM, with_state};

/// Runs `first` until it is about to enqueue its first operation, and `second` on another thread meanwhile.
fn interleave(first: impl FnOnce() -> Result<()> + Send, second: impl FnOnce() -> Result<()>) {
    with_state(|state| (state.next_delay, state.operations) = (Duration::from_millis(30), Vec::new()));
    thread::scope(|scope| {
        let first = scope.spawn(first);
        while with_state(|state| !state.next_delay.is_zero()) && !first.is_finished() {
            thread::yield_now();
        }
        second().unwrap();
        first.join().unwrap().unwrap();
    });
}

#[track_caller]
fn assert_last_operation_follows_all() {
    let operations = with_state(|state| state.operations.clone());
    let (last, earlier) = operations.split_last().unwrap();
    assert!(
        !earlier.is_empty() && earlier.iter().all(|operation| last.clock.follows(&operation.clock)),
        "{operations:#?}"
    );
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn a_read_follows_concurrent_writes_of_both_halves() {
    let _guard = double::reset();
    let device = Device::open(0).unwrap();
    let [setup, first, second, reader] = [(); 4].map(|()| create_stream(&device));
    let (input, offsets) =
        (DeviceBuffer::<f32>::zeros(&setup, 64).unwrap(), DeviceBuffer::<i32>::zeros(&setup, 1).unwrap());
    let x = input.matrix(8, 8).unwrap();
    let plan = GemmPlan::select(device.info(), &GemmDescriptor::new(8, 8, 8, ElementType::F32), &Preference::default())
        .unwrap();
    type Writer<'a> = &'a (dyn Fn(&Stream, MatrixMut<'_>) -> Result<()> + Sync);
    let writers: [Writer<'_>; 6] = [
        &|stream, d| plan.run(stream, x, x.transposed(), d, None),
        &|stream, d| plan.run_partials(stream, x, x.transposed(), d, None),
        &|stream, d| plan.fold(stream, x, d),
        &|stream, d| Linear::new(WeightLayout::OutIn).forward(stream, x, x, d),
        &|stream, d| gemm_bi::zero_ungrouped_rows(stream, offsets.row(), d),
        &|stream, d| gemm_bi::reduce_rows(stream, Reduction::Softmax, x, d, None),
    ];
    for write in writers {
        let mut output = DeviceBuffer::<f32>::zeros(&setup, 128).unwrap();
        let (top, bottom) = output.matrix_mut(16, 8).unwrap().split_at_row(8).unwrap();
        interleave(|| write(&first, top), || write(&second, bottom));
        output.to_vec(&reader).unwrap();
        assert_last_operation_follows_all();
    }

    let layout = x.layout().pieces();
    let mut pieces = DeviceBuffer::<gemm_bi::bf16>::zeros(&setup, layout.span().unwrap()).unwrap();
    let pieces_view = pieces.view_mut(0, layout).unwrap();
    let mut graph = Graph::capture(&device, |stream| gemm_bi::split(stream, x, pieces_view)).unwrap();
    interleave(|| gemm_bi::split(&first, x, pieces.view_mut(0, layout)?), || graph.launch(&second));
    assert_last_operation_follows_all();
}

/// A graph or a list borrows nothing, so it can run during any other use of its buffers.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn recorded_work_is_ordered_against_concurrent_calls() {
    let _guard = double::reset();
    let device = Device::open(0).unwrap();
    let [first, second] = [(); 2].map(|()| create_stream(&device));
    let (input, mut output) =
        (DeviceBuffer::<f32>::zeros(&first, 64).unwrap(), DeviceBuffer::<f32>::zeros(&first, 64).unwrap());
    let (x, descriptor) = (input.matrix(8, 8).unwrap(), GemmDescriptor::new(8, 8, 8, ElementType::F32));
    let mut graph = Graph::capture(&device, |stream| output.fill_bytes(stream, 1)).unwrap();
    let listed = ListedGemm::new(&descriptor, x, x.transposed(), output.matrix_mut(8, 8).unwrap()).unwrap();
    let mut list = GemmList::prepare(&first, vec![listed], &Preference::default()).unwrap();

    type Call = fn(&mut DeviceBuffer<f32>, &Stream) -> Result<()>;
    let calls: [Call; 3] = [
        |buffer, stream| buffer.fill_bytes(stream, 0),
        |buffer, stream| buffer.write(stream, 0, &[1.0]),
        |buffer, stream| buffer.to_vec(stream).map(drop),
    ];
    for call in calls {
        interleave(|| call(&mut output, &first), || graph.launch(&second));
        assert_last_operation_follows_all();
        interleave(|| list.run(&second), || call(&mut output, &first));
        assert_last_operation_follows_all();
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn the_per_thread_stream_is_ordered_between_threads() {
    let _guard = double::reset();
    let device = Device::open(0).unwrap();
    // SAFETY: the handle is always valid.
    let stream = unsafe { Stream::from_raw(&device, std::ptr::without_provenance_mut(PER_THREAD_STREAM)) };
    let mut buffer = DeviceBuffer::<u8>::zeros(&stream, 1).unwrap();
    for _ in 0..2 {
        thread::scope(|scope| drop(scope.spawn(|| buffer.fill_bytes(&stream, 1).unwrap())));
        assert_last_operation_follows_all();
    }
    drop(buffer);
    assert_last_operation_follows_all();
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn zeros_in_a_capture_are_written_before_the_graph_runs() {
    let _guard = double::reset();
    let mut buffer = None;
    Graph::capture(&Device::open(0).unwrap(), |stream| {
        DeviceBuffer::<u8>::zeros(stream, 4).map(|zeros| buffer = Some(zeros))
    })
    .unwrap();
    let operations = with_state(|state| {
        Vec::from_iter(state.operations.iter().map(|operation| (operation.name, operation.is_captured)))
    });
    assert_eq!(operations, [("memset", false), ("memset", true)]);
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn a_buffer_stays_out_of_the_callers_capture() {
    let _guard = double::reset();
    let device = Device::open(0).unwrap();
    let [owner, other] = [(); 2].map(|()| create_stream(&device));
    // SAFETY: `owner` outlives the wrapper.
    let foreign = unsafe { Stream::from_raw(&device, owner.as_raw()) };
    let mut buffer = DeviceBuffer::<u8>::zeros(&foreign, 4).unwrap();
    with_state(|state| state.capturing_streams.push(owner.as_raw().addr()));
    // `other` would join the capture by waiting for the buffer's last write.
    for stream in [&foreign, &other] {
        let message = buffer.fill_bytes(stream, 1).unwrap_err().to_string();
        assert!(message.contains("its owner is capturing"), "{message}");
    }
    assert_eq!(double::list_operation_names(), ["memset"]);
}
