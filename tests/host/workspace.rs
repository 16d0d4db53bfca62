//! Workspace and estimated time grow no faster than the GEMM.

use gemm_bi::tuning::{self, CostModel};
use gemm_bi::{
    DeviceInfo, ElementType, GemmDescriptor, GemmPlan, Linear, Order, Preference, Ragged, Segments, Workspace,
};
use gemm_bi_harness::{MODES, list_all_modes};
use proptest::prelude::*;
use proptest::sample::select;

use crate::{create_fake_view, create_fake_view_mut};

fn select_plan(device: &DeviceInfo, descriptor: &GemmDescriptor) -> GemmPlan {
    GemmPlan::select(device, descriptor, &Preference::default()).unwrap()
}

fn estimate_microseconds(device: &DeviceInfo, descriptor: &GemmDescriptor) -> f32 {
    let schedule = select_plan(device, descriptor).sku().schedule.unwrap();
    let candidates = tuning::candidates(device, descriptor, &Preference::default()).unwrap();
    candidates.iter().find(|candidate| candidate.schedule() == schedule).unwrap().microseconds(&CostModel::default())
}

#[test]
fn a_small_dw_splits_k_at_any_token_count() {
    for (device, (input, math)) in
        [DeviceInfo::H100, DeviceInfo::A100].into_iter().flat_map(|device| MODES.map(|mode| (device, mode)))
    {
        for (width, token_count) in [(256, 2_097_152), (64, 33_554_432)] {
            let dw = GemmDescriptor::new(width, width, token_count, input)
                .with_math(math)
                .with_segment(Linear::DEFAULT_TOKEN_SEGMENT);
            let dw = dw.with_orders(Order::ColMajor, Order::RowMajor, Order::RowMajor);
            let baseline = estimate_microseconds(&device, &dw.with_shape(width, width, token_count / 4));
            for (descriptor, factor) in [
                (dw, 4.0),
                (dw.with_shape(width, width, token_count + 4096), 4.0),
                (dw.with_shape(width, width, 8 * token_count), 32.0),
            ] {
                let ratio = estimate_microseconds(&device, &descriptor) / baseline / factor;
                assert!(
                    ratio < 1.15,
                    "{ratio} times the time for each token: {}",
                    select_plan(&device, &descriptor).sku()
                );
            }
            let grouped = select_plan(&device, &dw.with_groups(2, Ragged::K)).sku();
            assert!(grouped.schedule.unwrap().segments == Segments::AcrossBlocks && grouped.blocks >= 100, "{grouped}");
        }
    }
}

fn get_thin_shape() -> impl Strategy<Value = [usize; 4]> {
    (0..3usize, 1..100_000_000usize, [1..6usize, 1..6, 1..6, 1..40]).prop_map(|(axis, length, mut shape)| {
        shape[axis] = length;
        shape
    })
}

proptest! {
    #![proptest_config(crate::get_seeded_config(500))]

    #[test]
    fn workspace_is_at_most_the_operands_or_256_mib(
        device in select(&[DeviceInfo::H100, DeviceInfo::A10]),
        (input, math) in select(list_all_modes()),
        [batch, m, n, k] in prop_oneof![Just([77_000_000, 3, 3, 1]), Just([1, 100_000_000, 1, 1]), get_thin_shape(), get_thin_shape()],
        orders in [(); 3].map(|()| select(&[Order::RowMajor, Order::ColMajor])),
    ) {
        let descriptor = GemmDescriptor::new(m, n, k, input)
            .with_math(math)
            .with_batch(batch)
            .with_orders(orders[0], orders[1], orders[2]);
        prop_assume!(descriptor.validate().is_ok() || input != ElementType::B1);
        let plan = select_plan(&device, &descriptor);
        prop_assert!(plan.workspace_size() <= plan.workspace_bound());
        prop_assert!(plan.workspace_bound() <= (descriptor.bytes() as usize).max(256 << 20), "{}", plan.sku());
        let [a, b] = [descriptor.a_layout(), descriptor.b_layout()].map(|layout| create_fake_view(input, layout, 0));
        // SAFETY: the fake pointer is never dereferenced, since no work is enqueued on it.
        let workspace = unsafe { Workspace::from_raw(4096 as *mut _, plan.workspace_size()) }?;
        plan.can_implement(
            a,
            b,
            &create_fake_view_mut(descriptor.output, descriptor.d_layout()).into(),
            Some(&workspace),
        )?;
    }
}
