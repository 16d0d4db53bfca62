//! Planning and lowering, for every architecture.

use std::collections::HashSet;

use gemm_bi::{
    Activation, DeviceInfo, ElementType, Family, GemmDescriptor, GemmPlan, Generation, Kernel, Layout, MathMode, Order,
    Output, Preference, Ragged, SameBitsOn, Schedule, Segments, Semiring, Workspace, tuning,
};
use gemm_bi_harness::{MODES, list_all_modes, sweep};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{create_fake_view, create_fake_view_mut};

const DEVICES: [DeviceInfo; 6] =
    [DeviceInfo::H100, DeviceInfo::A100, DeviceInfo::A10, DeviceInfo::L40, DeviceInfo::B200, DeviceInfo::RTX_5090];

fn any_extent() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0..70usize, 4 => 1..9000usize, 4 => (1..500usize).prop_map(|n| 64 * n), 1 => 1..=GemmDescriptor::MAX_EXTENT]
}

prop_compose! {
    fn any_descriptor()(
        (m, n, k) in (any_extent(), any_extent(), any_extent()),
        (input, math) in prop_oneof![select(&MODES), select(list_all_modes())],
        orders in [(); 3].map(|()| select(&[Order::RowMajor, Order::ColMajor])),
        segment in select(&[128, 384, 4096, 32_768]),
        output: Index,
        batch in prop_oneof![4 => 0..40usize, 1 => 0..=GemmDescriptor::MAX_BATCH, 1 => 0..=GemmDescriptor::MAX_GROUPS],
        grouping in 0..6,
    ) -> GemmDescriptor {
        let descriptor = GemmDescriptor::new(m, n, k, input).with_math(math).with_segment(segment);
        let descriptor = match grouping {
            0 => descriptor.with_batch(batch),
            1 => descriptor.with_groups(batch, Ragged::M),
            2 => descriptor.with_groups(batch, Ragged::K),
            _ => descriptor,
        };
        descriptor.with_orders(orders[0], orders[1], orders[2]).with_output(*output.get(descriptor.outputs()))
    }
}

fn any_valid_descriptor() -> impl Strategy<Value = GemmDescriptor> {
    // FixedPoint's launches grow with its operands, and lowering those of a GEMM that fits no GPU would take minutes.
    let is_too_long =
        |descriptor: &GemmDescriptor| descriptor.math == MathMode::FixedPoint && descriptor.bytes() > 1e11;
    any_descriptor()
        .prop_filter("too many elements", move |descriptor| descriptor.validate().is_ok() && !is_too_long(descriptor))
}

fn needs_workspace(descriptor: &GemmDescriptor) -> bool {
    descriptor.math == MathMode::FixedPoint
        || descriptor.input.is_quantised()
        || descriptor.input.size() == 2 && descriptor.math.semiring().is_some()
}

fn select_plan(device: &DeviceInfo, descriptor: &GemmDescriptor) -> GemmPlan {
    GemmPlan::select(device, descriptor, &Preference::default()).unwrap()
}

fn create_fake_output(descriptor: &GemmDescriptor) -> Output<'static> {
    let output = Output::new(create_fake_view_mut(descriptor.output, descriptor.d_layout()));
    match descriptor.ragged {
        Some(_) => output.offsets(create_fake_view(ElementType::I32, Layout::row_major(1, descriptor.batch), 0)),
        None => output,
    }
}

proptest! {
    #![proptest_config(crate::get_seeded_config(2000))]

    #[test]
    fn every_valid_problem_lowers_within_the_devices_limits(
        device in select(&DEVICES),
        descriptor in any_valid_descriptor(),
        max_sms in proptest::option::of(1..140u32),
        (offset, padding, with_workspace) in (0..3usize, select(&[0, 1, 2, 8]), any::<bool>()),
    ) {
        let plan = GemmPlan::select(&device, &descriptor, &Preference { max_sms, ..Preference::default() })?;
        let sku = plan.sku();
        prop_assert!(sku.shared_bytes <= device.shared_per_block && sku.blocks <= i32::MAX as u32);
        // CUDA reserves 1 KiB for each block, and allocates in units of 128 bytes.
        let blocks_per_sm = sku.schedule.map_or(0, |schedule| schedule.blocks_per_sm);
        prop_assert!((sku.shared_bytes + 1024).next_multiple_of(128) * blocks_per_sm <= device.shared_per_sm);
        prop_assert!(sku.blocks <= max_sms.filter(|&sms| sms < device.sm_count).unwrap_or(u32::MAX));
        prop_assert!(
            device.sm90_kernels || sku.schedule.is_none_or(|schedule| schedule.kernel.family() != Family::Hopper)
        );

        let [a, b] = [descriptor.a_layout(), descriptor.b_layout()]
            .map(|layout| create_fake_view(descriptor.input, layout.with_leading(layout.leading + padding), offset));
        // SAFETY: the fake pointer is never dereferenced, since no work is enqueued on it.
        let workspace = unsafe { Workspace::from_raw(4096 as *mut _, plan.workspace_size()) }?;
        let outcome = plan.can_implement(a, b, &create_fake_output(&descriptor), with_workspace.then_some(&workspace));
        if outcome.is_err() && needs_workspace(&descriptor) {
            let plan = GemmPlan::select_for(&device, &descriptor, &Preference::default(), a, b)?;
            // SAFETY: the fake pointer is never dereferenced, since no work is enqueued on it.
            let workspace = unsafe { Workspace::from_raw(4096 as *mut _, plan.workspace_size()) }?;
            plan.can_implement(a, b, &create_fake_output(&descriptor), Some(&workspace))?;
        } else {
            outcome?;
        }
    }

    #[test]
    fn an_arbitrary_device_is_planned_for_or_rejected(
        descriptor in any_valid_descriptor(),
        limits in [(); 5].map(|()| prop_oneof![0..3000u32, 0..300_000u32, any::<u32>()]),
    ) {
        let mut device = DeviceInfo::H100;
        [device.sm_count, device.shared_per_block, device.shared_per_sm, device.sms_in_pairs, device.sms_in_quartets] =
            limits;
        if let Ok(plan) = GemmPlan::select(&device, &descriptor, &Preference::default()) {
            prop_assert!(plan.sku().shared_bytes <= device.shared_per_block);
            let [a, b] = [descriptor.a_layout(), descriptor.b_layout()]
                .map(|layout| create_fake_view(descriptor.input, layout, 0));
            // SAFETY: the fake pointer is never dereferenced, since no work is enqueued on it.
            let workspace = unsafe { Workspace::from_raw(4096 as *mut _, plan.workspace_size()) }?;
            plan.can_implement(a, b, &create_fake_output(&descriptor), Some(&workspace))?;
        }
    }

    #[test]
    fn numerics_are_independent_of_shape_layout_and_preference(
        device in select(&DEVICES),
        first in any_valid_descriptor(),
        second in any_valid_descriptor(),
    ) {
        let reshaped =
            first.with_shape(second.m, second.n, second.k).with_orders(second.a_order, second.b_order, second.d_order);
        let reshaped = second
            .ragged
            .map_or(reshaped.with_batch(second.batch), |ragged| reshaped.with_groups(second.batch, ragged));
        prop_assume!(reshaped.validate().is_ok());
        let mut preference = Preference { max_sms: Some(3), ..Preference::default() };
        if !needs_workspace(&first) {
            (preference.plan_as, preference.max_workspace) = (Some(DeviceInfo::A10), 0);
        }
        let (one, other) = (
            select_plan(&device, &first).precision_guarantee(),
            GemmPlan::select(&device, &reshaped, &preference)?.precision_guarantee(),
        );
        prop_assert_eq!(
            (one.fingerprint, one.same_bits_on, one.segment),
            (other.fingerprint, other.same_bits_on, other.segment)
        );
    }

    #[test]
    fn one_workspace_bound_covers_every_smaller_batch(
        device in select(&DEVICES),
        descriptor in any_valid_descriptor(),
        m: Index,
    ) {
        let smaller = descriptor.with_shape(m.index(descriptor.m + 1), descriptor.n, descriptor.k);
        // A packed type can require a multiple of M.
        prop_assume!(smaller.validate().is_ok());
        prop_assert!(
            select_plan(&device, &smaller).workspace_size() <= select_plan(&device, &descriptor).workspace_bound()
        );
    }

    #[test]
    fn an_arbitrary_schedule_is_accepted_or_rejected(
        descriptor in any_valid_descriptor(),
        kernel: Index,
        tile_rows in prop_oneof![select(&[8, 16, 64, 72, 128]), any::<u32>()],
        cluster in [(); 2].map(|()| prop_oneof![4 => 0..5u32, 1 => any::<u32>()]),
        blocks_per_sm in 0..4u32,
        segments in select(&[Segments::InBlock, Segments::InBlockViaWorkspace, Segments::AcrossBlocks]),
        (swapped, packs) in any::<(bool, bool)>(),
    ) {
        let kernel = *kernel.get(&Kernel::all().collect::<Vec<_>>());
        let schedule = Schedule { kernel, swapped, tile_rows, cluster, blocks_per_sm, segments, packs };
        match GemmPlan::select(&DeviceInfo::H100, &descriptor, &Preference { schedule: Some(schedule), ..Preference::default() }) {
            Ok(plan) => prop_assert!(plan.sku().schedule.is_none_or(|chosen| chosen == schedule && tile_rows <= kernel.tile()[0])),
            Err(error) => prop_assert!(error.to_string().contains(&kernel.to_string()), "{error}"),
        }
    }
}

#[test]
fn the_fingerprint_distinguishes_numerics() {
    let (mut fingerprints, mut count) = (HashSet::new(), 0);
    for (input, math) in list_all_modes() {
        let base = GemmDescriptor::new(8, 8, 8, input).with_math(math);
        let mut variants = Vec::from_iter(base.outputs().iter().map(|&output| base.with_output(output)));
        variants.extend(base.b_inputs().iter().filter(|&&other| other != input).map(|&other| base.with_b_input(other)));
        variants.extend([base.with_activation(Activation::Gelu), base.with_block_scales()]);
        let resegmented = [base.with_segment(128), base.with_segment(1 << 30)];
        if matches!(math, MathMode::Exact | MathMode::Xor)
            || math.semiring().is_some_and(|semiring| semiring != Semiring::PlusMax)
        {
            let fingerprint = |descriptor| select_plan(&DEVICES[0], &descriptor).precision_guarantee().fingerprint;
            assert_eq!(resegmented.map(fingerprint), [fingerprint(base); 2]);
        } else {
            variants.extend(resegmented);
        }
        variants.retain(|descriptor| descriptor.validate().is_ok());
        for descriptor in variants {
            let [hopper, a100, a10, l40, b200, rtx_5090] =
                DEVICES.map(|device| select_plan(&device, &descriptor).precision_guarantee().fingerprint);
            let is_native_fp8 = input.is_fp8() && math == MathMode::TensorCore;
            let on_blackwell = if is_native_fp8 { descriptor.with_math(MathMode::Widened) } else { descriptor };
            assert_eq!(
                [b200, rtx_5090],
                [select_plan(&DEVICES[0], &on_blackwell).precision_guarantee().fingerprint; 2]
            );
            assert!(a100 == a10 && a10 == l40 && (hopper != a100) == math.follows_generation());
            fingerprints.extend([hopper, a100]);
            // Before sm_90, the two fp8 modes are identical.
            count += if hopper == a100 || math == MathMode::Widened { 1 } else { 2 };
        }
    }
    assert_eq!(fingerprints.len(), count);
}

#[test]
fn the_guarantee_names_the_devices_with_equal_bits() {
    let mut newer = DeviceInfo::A100;
    newer.major = 13;
    let layer = GemmDescriptor::new(8, 8, 8, ElementType::Bf16);
    let get_guarantee = |device, descriptor| select_plan(&device, &descriptor).precision_guarantee();
    assert_eq!(get_guarantee(DeviceInfo::L40, layer).same_bits_on, SameBitsOn::Generation(Generation::Ampere));
    assert_eq!(
        (get_guarantee(newer, layer).same_bits_on, get_guarantee(newer, layer).error_bound),
        (SameBitsOn::Unmodelled { major: 13, minor: 0 }, None)
    );
    let fp8 = GemmDescriptor::new(8, 8, 8, ElementType::E4m3);
    assert_eq!(get_guarantee(DeviceInfo::B200, layer), get_guarantee(DeviceInfo::H100, layer));
    assert_eq!(
        get_guarantee(DeviceInfo::RTX_5090, fp8),
        get_guarantee(DeviceInfo::H100, fp8.with_math(MathMode::Widened))
    );
    assert_eq!(get_guarantee(newer, layer.with_math(MathMode::Strict)).same_bits_on, SameBitsOn::Everything);
}

#[test]
fn every_kernel_has_a_unique_name_and_can_be_forced() {
    let names: HashSet<_> = Kernel::all().map(|kernel| kernel.to_string()).collect();
    assert_eq!(names.len(), Kernel::all().count());
    // Planning a list requires a GPU.
    for kernel in Kernel::all().filter(|kernel| !kernel.is_listed()) {
        let preference = Preference { kernel: Some(kernel), ..Preference::default() };
        let list_candidates = |mode| {
            let layer = sweep::describe_layer(kernel, [512; 3], mode);
            let descriptor = if kernel.is_ragged() { layer.with_groups(3, Ragged::M) } else { layer };
            tuning::candidates(&DeviceInfo::H100, &descriptor, &preference)
        };
        let candidates: Vec<_> = sweep::list_kernel_modes(&DeviceInfo::H100, kernel)
            .into_iter()
            .flat_map(|mode| list_candidates(mode).unwrap())
            .collect();
        assert!(
            !candidates.is_empty() && candidates.iter().all(|candidate| candidate.schedule().kernel == kernel),
            "{kernel}"
        );
    }
}

#[test]
fn plans_can_be_shared_between_threads() {
    let plan = select_plan(&DeviceInfo::H100, &GemmDescriptor::new(8, 4096, 4096, ElementType::Bf16));
    assert_eq!(std::thread::scope(|scope| scope.spawn(|| plan.sku()).join().unwrap()), plan.sku());
}

#[test]
fn estimates_follow_the_devices_bandwidth_and_clock() {
    let estimate = |device: &DeviceInfo, m| {
        let descriptor = GemmDescriptor::new(m, 16_384, 16_384, ElementType::Bf16);
        let candidates = tuning::candidates(device, &descriptor, &Preference::default()).unwrap();
        candidates
            .iter()
            .map(|candidate| candidate.microseconds(&tuning::CostModel::default()))
            .fold(f32::MAX, f32::min)
    };
    let compute_slowdowns = |device| [1, 8192].map(|m| estimate(device, m) / estimate(&DeviceInfo::H100, m));
    let [mut slow_memory, mut slow_clock, mut unknown] = [DeviceInfo::H100; 3];
    slow_memory.memory_bandwidth_mb_per_s /= 2;
    slow_clock.sm_clock_khz /= 2;
    (unknown.memory_bandwidth_mb_per_s, unknown.sm_clock_khz) = (0, 0);
    let slowdowns = [&slow_memory, &slow_clock].map(compute_slowdowns);
    assert_eq!(slowdowns.map(|pair| pair.map(f32::round)), [[2.0, 1.0], [1.0, 2.0]], "{slowdowns:?}");
    assert_eq!(compute_slowdowns(&unknown), [1.0; 2]);
}
