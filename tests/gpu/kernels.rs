//! The sweeps that every compiled kernel must pass.

use anyhow::Result;
use gemm_bi::{Activation, Device, ElementType, Family, GemmDescriptor, Kernel, Order, Preference, Stream};
use gemm_bi_harness::case::Case;
use gemm_bi_harness::sampling::{self, CaseKind, ORDERS};
use gemm_bi_harness::sweep::{Sweep, list_kernel_modes};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::{Suite, check_every_schedule};

pub(crate) fn add_tests(suite: &mut Suite) {
    for (index, kernel) in Kernel::all().enumerate() {
        let is_supported = |device: &Device| !list_kernel_modes(device.info(), kernel).is_empty();
        suite.add_if(format!("kernels::{kernel}"), is_supported, move |stream| {
            sweep_kernel(stream, kernel, index as u64)
        });
    }
    suite.add_if(
        "kernels::deferred_stores_overlap_a_long_mainloop",
        |device| device.info().sm90_kernels,
        check_long_mainloops,
    );
}

/// Deferred stores, activations and TMA stores each take a different code path when K is long and D is far larger than
/// L2.
fn check_long_mainloops(stream: &Stream) -> Result<()> {
    use ElementType::*;
    let mut small_cache = *stream.device().info();
    small_cache.l2_bytes = 1 << 16;
    let preference = Preference {
        family: Some(Family::Hopper),
        max_sms: Some(2),
        plan_as: Some(small_cache),
        ..Preference::default()
    };
    let layer = |input, output| GemmDescriptor::new(520, 648, 2688, input).with_output(output);
    for descriptor in [
        layer(Bf16, Bf16).with_bias(Bf16).with_activation(Activation::GeluTanh),
        layer(F16, F32).with_activation(Activation::Gelu),
        layer(S8, I32),
        layer(E4m3, F32).with_activation(Activation::Silu),
    ] {
        check_every_schedule(stream, &Case::new(descriptor).generate_inputs(), preference)?;
    }
    Ok(())
}

fn sweep_kernel(stream: &Stream, kernel: Kernel, seed: u64) -> Result<()> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    for mode in list_kernel_modes(stream.device().info(), kernel) {
        let mut orders = Vec::from_iter(ORDERS.into_iter().flat_map(|a| ORDERS.map(|b| (a, b))));
        // For quantised inputs, only the pack kernel depends on the operand orders.
        if mode.0.is_quantised() && kernel.family() != Family::Simt {
            orders = vec![(Order::RowMajor, Order::ColMajor), sampling::sample_choice(&orders, &mut rng)];
        }
        for (a_order, b_order) in orders {
            for kind in CaseKind::ALL {
                let mut descriptor = sampling::sample_orders(mode, &mut rng);
                (descriptor.a_order, descriptor.b_order) = (a_order, b_order);
                // The semirings are many, and their reference is slow.
                let max_tiles = if mode.1.semiring().is_some() {
                    2.0
                } else if kind == CaseKind::Layer {
                    5.0
                } else {
                    3.0
                };
                Sweep { stream, kernel, kind, max_tiles, schedule_count: 4 }.check_random_case(descriptor, &mut rng)?;
            }
        }
    }
    Ok(())
}
