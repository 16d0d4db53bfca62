//! The typed calls, as far as they need no GPU.

use gemm_bi::ElementType::{Bf16, E4m3, E5m2, F16, F32, I32, S8, U8};
use gemm_bi::typed::{self, math};
use gemm_bi::{
    Activation, DeviceInfo, Element, GemmDescriptor, GemmPlan, Layout, Linear, MathMode, Order, PackedLayout,
    PackedWeightsRef, Preference, Ragged, Result, Semiring, WeightCode, WeightFormat, WeightLayout, bf16, f16,
};
use proptest::prelude::*;

use crate::{assert_error, create_fake_view, create_fake_view_mut, get_seeded_config};

fn create_view<T: Element>(rows: usize, cols: usize) -> typed::MatrixRef<'static, T> {
    create_fake_view(T::TYPE, Layout::row_major(rows, cols), 0).try_into().unwrap()
}

fn create_view_mut<T: Element>(rows: usize, cols: usize) -> typed::MatrixMut<'static, T> {
    create_fake_view_mut(T::TYPE, Layout::row_major(rows, cols)).try_into().unwrap()
}

#[test]
fn wrappers_have_the_size_of_the_erased_types() {
    assert_eq!(size_of::<typed::MatrixRef<'_, f64>>(), size_of::<gemm_bi::MatrixRef<'_>>());
    assert_eq!(size_of::<typed::Output<'_, bf16, f32>>(), size_of::<gemm_bi::Output<'_>>());
    assert_eq!(size_of::<typed::GemmPlan<i8, f32>>(), size_of::<GemmPlan>());
    assert_eq!(size_of::<typed::Linear<math::Split>>(), size_of::<Linear>());
}

#[test]
fn a_conversion_checks_the_element_type() -> Result<()> {
    let layout = Layout::row_major(4, 8);
    assert_error(
        typed::MatrixRef::<bf16>::try_from(create_fake_view(F16, layout, 0)),
        "the view holds f16, but must hold bf16",
    );
    assert_error(
        typed::MatrixMut::<f32>::try_from(create_fake_view_mut(I32, layout)),
        "the view holds i32, but must hold f32",
    );

    let packed = PackedLayout::new(WeightFormat::new(WeightCode::Int4, 128)?, F16, 1, 64, 256)?;
    let weights = PackedWeightsRef::new(create_fake_view(U8, Layout::row_major(1, packed.bytes()), 0), packed)?;
    assert_error(
        typed::Input::<bf16>::try_from(weights),
        "the dequantized weight matrix holds f16, but must hold bf16",
    );
    let descriptor = typed::GemmDescriptor::<f16>::new(3, 64, 256).with_weights(packed.format());
    typed::GemmPlan::select(&DeviceInfo::A100, descriptor, &Preference::default())?.can_implement(
        create_view(3, 256),
        typed::Input::try_from(weights)?.transposed(),
        &create_view_mut(3, 64).into(),
        None,
    )
}

#[test]
fn the_order_of_builder_calls_changes_no_type() {
    let start = typed::GemmDescriptor::<u8, f32>::new(8, 16, 32);
    let expected = GemmDescriptor::new(8, 16, 32, U8).with_b_input(S8).with_output(F32).with_bias(Bf16);
    for descriptor in [
        start.with_math(math::Exact).with_b_input::<i8>().with_bias::<bf16>(),
        start.with_bias::<bf16>().with_math(math::Exact).with_b_input::<i8>(),
        start.with_math(math::OrAnd).with_b_input::<i8>().with_bias::<bf16>().with_math(math::Exact),
    ] {
        assert_eq!(GemmDescriptor::from(descriptor), expected);
    }

    // The erased builder resets the output type when it sets a semiring.
    let semiring = GemmDescriptor::from(typed::GemmDescriptor::<f16, f32>::new(8, 8, 8).with_math(math::MinPlus));
    assert_eq!((semiring.math, semiring.output), (MathMode::Semiring(Semiring::MinPlus), F32));
}

#[test]
fn each_setting_reaches_the_erased_value() {
    let preference = Preference { max_sms: Some(3), ..Preference::default() };
    let layer = typed::Linear::new(WeightLayout::InOut).with_segment(256).with_math(math::Tf32);
    assert_eq!(
        Linear::from(layer.with_token_segment(512).with_activation(Activation::Silu).with_preference(preference)),
        Linear::new(WeightLayout::InOut)
            .with_math(MathMode::Tf32)
            .with_segment(256)
            .with_token_segment(512)
            .with_activation(Activation::Silu)
            .with_preference(preference)
    );

    let descriptor = typed::GemmDescriptor::<gemm_bi::E4m3, bf16>::new(1, 1, 1).with_b_input::<gemm_bi::E5m2>();
    let orders = (Order::ColMajor, Order::RowMajor, Order::ColMajor);
    assert_eq!(
        GemmDescriptor::from(
            descriptor
                .with_shape(2, 3, 4)
                .with_groups(5, Ragged::M)
                .with_block_scales()
                .with_activation(Activation::Relu)
                .with_orders(orders.0, orders.1, orders.2)
        ),
        GemmDescriptor::new(2, 3, 4, E4m3)
            .with_b_input(E5m2)
            .with_output(Bf16)
            .with_groups(5, Ragged::M)
            .with_block_scales()
            .with_activation(Activation::Relu)
            .with_orders(orders.0, orders.1, orders.2)
    );
}

#[test]
fn shapes_are_checked_at_run_time() -> Result<()> {
    let descriptor = typed::GemmDescriptor::<bf16>::new(4, 8, 16).with_bias::<f32>();
    let plan = typed::GemmPlan::select(&DeviceInfo::A100, descriptor, &Preference::default())?;
    let (b, output) =
        (create_view(8, 16).transposed(), typed::Output::new(create_view_mut(4, 8)).bias(create_view(1, 8)));
    plan.can_implement(create_view(4, 16), b, &output, None)?;
    let error = plan.can_implement(create_view(4, 15), b, &output, None).unwrap_err();
    assert!(matches!(error, gemm_bi::Error::InvalidProblem { operand: "A", .. }), "{error}");
    Ok(())
}

proptest! {
    #![proptest_config(get_seeded_config(32))]

    #[test]
    fn a_typed_plan_is_the_erased_plan(
        [m, n, k] in [0..3000usize, 0..3000, 0..9000],
        batch in 1..4usize,
        segment in 0..99usize,
    ) {
        // About half of the segment lengths are invalid.
        let (segment, preference) = (segment * 64, Preference::default());
        let descriptor = typed::GemmDescriptor::<f16, f32>::new(m, n, k).with_batch(batch).with_segment(segment);
        let erased = GemmDescriptor::new(m, n, k, F16).with_output(F32).with_batch(batch).with_segment(segment);
        prop_assert_eq!(
            typed::GemmPlan::select(&DeviceInfo::A100, descriptor, &preference)
                .map(|plan| (plan.as_erased().sku(), plan.workspace_size())),
            GemmPlan::select(&DeviceInfo::A100, &erased, &preference).map(|plan| (plan.sku(), plan.workspace_size()))
        );
    }

    #[test]
    fn a_typed_subview_is_the_erased_subview(start in 0..12usize, end in 0..12usize) {
        let erased = create_fake_view(F32, Layout::row_major(10, 9).with_batch(8), 0);
        let view = typed::MatrixRef::<f32>::try_from(erased).unwrap();
        let describe = |view: gemm_bi::MatrixRef<'_>| format!("{view:?}");
        prop_assert_eq!(
            [view.rows(start..end), view.cols(start..end), view.matrices(start..end)]
                .map(|part| part.map(|part| describe(part.into()))),
            [erased.rows(start..end), erased.cols(start..end), erased.matrices(start..end)]
                .map(|part| part.map(describe))
        );
    }
}
