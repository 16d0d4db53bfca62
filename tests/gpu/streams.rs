//! Ordering and lifetimes: programmatic dependent launch, graphs, other streams and threads, and dropped buffers.

use anyhow::{Result, ensure};
use gemm_bi::{DeviceBuffer, ElementType, GemmDescriptor, Graph, Order, Preference, Stream};
use gemm_bi_harness::case::{Addend, Case, Operands};
use gemm_bi_harness::guarded::{GuardedMatrix, POISON, Placement};
use gemm_bi_harness::kernels::{copy_byte_early, launch_delayed_copy};
use gemm_bi_harness::sweep::list_schedules;

use crate::{Suite, check_case, list_descriptors_per_mainloop};

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add("streams::a_dependent_launch_waits_for_the_previous_kernel", check_dependent_launch);
    suite.add_if(
        "streams::no_kernel_launches_dependents_before_it_waits",
        |device| device.info().sm90_kernels,
        check_trigger_order,
    );
    suite.add("streams::a_graph_replays_on_new_data_and_outlives_its_buffers", check_graph_replay);
    suite.add("streams::a_capture_rejects_host_copies", check_capture_rejections);
    suite.add("streams::buffers_may_be_dropped_under_a_running_kernel", check_dropped_buffers);
    suite.add("streams::buffers_order_their_uses_across_streams", check_cross_stream_order);
    suite.add("streams::a_foreign_stream_works", check_foreign_stream);
    suite.add("streams::threads_share_a_device", check_threads);
}

fn build_case() -> Case {
    Case::new(GemmDescriptor::new(40, 264, 520, ElementType::Bf16).with_bias(ElementType::Bf16))
}

fn clone_buffer(stream: &Stream, buffer: &DeviceBuffer<u8>) -> Result<DeviceBuffer<u8>> {
    Ok(DeviceBuffer::from_slice(stream, &buffer.to_vec(stream)?)?)
}

/// The previous kernel writes each input late, or reads D or the workspace late.
fn check_dependent_launch(stream: &Stream) -> Result<()> {
    type GetBuffer = for<'a> fn(&'a mut Operands<'_>) -> Option<&'a mut DeviceBuffer<u8>>;
    let inputs: [GetBuffer; 8] = [
        |operands| Some(&mut operands.a.buffer),
        |operands| Some(&mut operands.b.buffer),
        |operands| operands.c.as_mut().map(|c| &mut c.buffer),
        |operands| operands.bias.as_mut().map(|bias| &mut bias.buffer),
        |operands| operands.scales[0].as_mut().map(|scales| &mut scales.buffer),
        |operands| operands.scales[1].as_mut().map(|scales| &mut scales.buffer),
        |operands| operands.block_scales[0].as_mut().map(|scales| &mut scales.buffer),
        |operands| operands.block_scales[1].as_mut().map(|scales| &mut scales.buffer),
    ];
    let outputs: [GetBuffer; 2] = [|operands| Some(&mut operands.d.buffer), |operands| Some(&mut operands.workspace)];
    let fused = Case { beta: 1.0, c: Addend::Separate(Order::RowMajor), ..build_case() };
    let with_descriptor = |descriptor| Case { descriptor, ..fused };
    let cases = [
        build_case(),
        with_descriptor(fused.descriptor.with_segment(128)),
        with_descriptor(fused.descriptor.with_math(gemm_bi::MathMode::Strict)),
        with_descriptor(fused.descriptor.with_shape(40, 264, 519)),
        Case { alpha: 0.0, ..fused },
    ];
    for case in cases.into_iter().chain(list_descriptors_per_mainloop(40, 264, 512).map(Case::with_all_operands)) {
        let host_inputs = case.generate_inputs();
        let (expected, mut operands) =
            (host_inputs.compute_expected_on(stream)?, host_inputs.upload(stream, [Placement::DENSE; 6])?);
        let mut schedules = list_schedules(stream, &case, &Preference::default())?;
        let mut kinds = std::collections::HashSet::new();
        schedules.retain(|schedule| {
            kinds.insert((schedule.kernel.family(), schedule.segments, schedule.packs, schedule.cluster == [1, 1]))
        });
        for schedule in schedules {
            let plan = operands.select_plan(&Preference { schedule: Some(schedule), ..Preference::default() })?;
            for get_buffer in inputs {
                operands.reset_for_plan(&plan)?;
                let Some(input) = get_buffer(&mut operands) else { continue };
                let original = clone_buffer(stream, input)?;
                input.fill_bytes(stream, POISON)?;
                launch_delayed_copy(stream, input, &original, 300)?;
                operands.enqueue(stream, &plan, true)?;
                operands.verify(&expected)?;
            }
            for get_buffer in outputs {
                operands.reset_for_plan(&plan)?;
                let output = get_buffer(&mut operands).unwrap();
                let mut observed = DeviceBuffer::zeros(stream, output.len())?;
                launch_delayed_copy(stream, &mut observed, output, 300)?;
                operands.enqueue(stream, &plan, true)?;
                ensure!(observed.to_vec(stream)?.iter().all(|&byte| byte == POISON), "{schedule} wrote too early");
            }
        }
    }
    Ok(())
}

/// A third kernel that starts when the GEMM launches its dependents must see the first kernel's write.
fn check_trigger_order(stream: &Stream) -> Result<()> {
    let one = DeviceBuffer::from_slice(stream, &[1u8])?;
    let (mut flag, mut observed) = (DeviceBuffer::zeros(stream, 1)?, DeviceBuffer::zeros(stream, 1)?);
    let mut tested = std::collections::HashSet::new();
    // A short K leaves some warps with no work.
    for descriptor in list_descriptors_per_mainloop(16, 64, 64) {
        for descriptor in [descriptor, descriptor.with_groups(2, gemm_bi::Ragged::M)]
            .into_iter()
            .filter(|descriptor| descriptor.validate().is_ok())
        {
            let inputs = Case::new(descriptor).generate_inputs();
            let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
            for schedule in list_schedules(stream, &inputs.case, &Preference::default())? {
                if !tested.insert((schedule.kernel, schedule.swapped, schedule.tile_rows)) {
                    continue;
                }
                let plan = operands.select_plan(&Preference { schedule: Some(schedule), ..Preference::default() })?;
                // The first launch loads the kernel, which would hide the overlap.
                operands.run(&plan, true)?;
                flag.fill_bytes(stream, 0)?;
                launch_delayed_copy(stream, &mut flag, &one, 300)?;
                operands.enqueue(stream, &plan, true)?;
                copy_byte_early(stream, &mut observed, &flag)?;
                ensure!(observed.to_vec(stream)? == [1], "{schedule} launched its dependents before it waited");
            }
        }
    }
    Ok(())
}

fn check_graph_replay(stream: &Stream) -> Result<()> {
    for descriptor in list_descriptors_per_mainloop(70, 90, 1000) {
        let case = Case::new(
            descriptor.with_shape(70, 90, 1000 + usize::from(descriptor.input != ElementType::B1)).with_segment(256),
        );
        let (first, second) = (case.generate_inputs(), Case { seed: 2, ..case }.generate_inputs());
        let mut operands = first.upload(stream, [Placement::DENSE; 6])?;
        let plan = operands.select_plan(&Preference::default())?;
        operands.reset_for_plan(&plan)?;
        let mut graph = Graph::capture(stream.device(), |stream| operands.enqueue(stream, &plan, true))?;
        graph.launch(stream)?;
        operands.verify(&first.compute_expected_on(stream)?)?;

        operands.a.set_matrix(stream, &second.a)?;
        operands.b.set_matrix(stream, &second.weights.transposed())?;
        let (d, _reused) = (keep_only_d(operands), poison_freed_memory(stream)?);
        graph.launch(stream)?;
        d.verify(stream, &second.compute_expected_on(stream)?.d)?;
    }
    Ok(())
}

fn keep_only_d(operands: Operands<'_>) -> GuardedMatrix {
    operands.d
}

/// Allocates poisoned buffers, which are likely to reuse memory that was just freed.
fn poison_freed_memory(stream: &Stream) -> Result<Vec<DeviceBuffer<u8>>> {
    (9..21).map(|bits| Ok(DeviceBuffer::from_slice(stream, &vec![POISON; 1 << bits])?)).collect()
}

fn check_capture_rejections(stream: &Stream) -> Result<()> {
    let mut buffer = DeviceBuffer::<u8>::zeros(stream, 4)?;
    let message = Graph::capture(stream.device(), |stream| buffer.write(stream, 0, &[1; 4])).unwrap_err().to_string();
    ensure!(message.contains("graph capture"), "{message}");
    ensure!(Graph::capture(stream.device(), |stream| buffer.to_vec(stream).map(drop)).is_err());
    ensure!(Graph::capture(stream.device(), Stream::synchronize).is_err());
    ensure!(buffer.to_vec(stream)? == [0; 4]);
    Ok(())
}

/// Keeps the stream busy for a while. The buffers must outlive the test, since dropping them would wait.
pub(crate) fn stall_stream(stream: &Stream) -> Result<[DeviceBuffer<u8>; 2]> {
    let (mut destination, source) = (DeviceBuffer::zeros(stream, 1)?, DeviceBuffer::zeros(stream, 1)?);
    launch_delayed_copy(stream, &mut destination, &source, 20_000)?;
    Ok([destination, source])
}

fn check_dropped_buffers(stream: &Stream) -> Result<()> {
    let (inputs, other) = (build_case().generate_inputs(), Stream::new(stream.device())?);
    let mut operands = inputs.upload(stream, [Placement::ALIGNED; 6])?;
    let plan = operands.select_plan(&Preference::default())?;
    let _stall = stall_stream(stream)?;
    operands.enqueue(stream, &plan, false)?;
    let (d, _reused) = (keep_only_d(operands), poison_freed_memory(&other)?);
    d.verify(stream, &inputs.compute_expected_on(stream)?.d)
}

fn check_cross_stream_order(stream: &Stream) -> Result<()> {
    let (inputs, other) = (build_case().generate_inputs(), Stream::new(stream.device())?);
    let (expected, mut operands) =
        (inputs.compute_expected_on(stream)?, inputs.upload(stream, [Placement::ALIGNED; 6])?);
    let plan = operands.select_plan(&Preference::default())?;
    let _stall = stall_stream(&other)?;
    operands.enqueue(&other, &plan, false)?;
    // The write of A and the read of D must both be ordered after the GEMM.
    operands.a.buffer.fill_bytes(stream, POISON)?;
    operands.verify(&expected)?;

    operands.a.set_matrix(stream, &inputs.a)?;
    operands.reset_for_plan(&plan)?;
    let _stall = stall_stream(&other)?;
    operands.enqueue(&other, &plan, false)?;
    drop(other);
    operands.verify(&expected)
}

fn check_foreign_stream(stream: &Stream) -> Result<()> {
    // SAFETY: the stream is this device's, outlives the wrapper, and is not being captured.
    let wrapper = unsafe { Stream::from_raw(stream.device(), stream.as_raw()) };
    check_case(&wrapper, build_case(), Placement::ALIGNED)?;
    drop(wrapper);
    check_case(stream, build_case(), Placement::ALIGNED)
}

fn check_threads(stream: &Stream) -> Result<()> {
    let inputs = Case::new(build_case().descriptor.with_shape(700, 1500, 520)).generate_inputs();
    let expected = inputs.compute_expected_on(stream)?;
    let plan = inputs.upload(stream, [Placement::ALIGNED; 6])?.select_plan(&Preference::default())?;
    let run_worker = || {
        let local_stream = Stream::new(stream.device())?;
        let mut operands = inputs.upload(&local_stream, [Placement::ALIGNED; 6])?;
        (0..20).try_for_each(|_| operands.run_and_verify(&plan, true, &expected))
    };
    std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(run_worker)).into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
