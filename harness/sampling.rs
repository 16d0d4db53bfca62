//! Samples random cases, for the kernel sweeps and the fuzzer.

use gemm_bi::{
    Activation, DeviceInfo, ElementType, GemmDescriptor, Kernel, MathMode, Order, Preference, Ragged, WeightFormat,
};
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;

use crate::case::{Addend, Case, Placements, ScaleMode};
use crate::data::Distribution;
use crate::guarded::Placement;
use crate::weights::Quantization;
use crate::{FIXED_POINT_MODES, list_all_modes};

/// Both orders.
pub const ORDERS: [Order; 2] = [Order::RowMajor, Order::ColMajor];

/// What a case exercises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaseKind {
    /// A plain linear layer on few SMs, so that each block runs many tiles.
    Layer,
    /// Every part of the epilogue, special values, and any alignment.
    Epilogue,
    /// Split-K over several segments.
    Segments,
}

impl CaseKind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Layer, Self::Epilogue, Self::Segments];
}

/// Samples one of the `choices` uniformly.
pub fn sample_choice<T: Copy>(choices: &[T], rng: &mut ChaCha8Rng) -> T {
    *choices.choose(rng).expect("choices is not empty")
}

/// Samples the operand orders of an empty descriptor with this type and mode.
pub fn sample_orders((input, math): (ElementType, MathMode), rng: &mut ChaCha8Rng) -> GemmDescriptor {
    let [a, b, d] = [(); 3].map(|()| sample_choice(&ORDERS, rng));
    GemmDescriptor::new(0, 0, 0, input).with_math(math).with_orders(a, b, d)
}

/// Samples a case with the descriptor's mode and orders. M and N are bounded by `max_rows` and `max_cols`, in either
/// order, and K by a multiple of `block_k`.
pub fn sample_case(
    kind: CaseKind,
    descriptor: GemmDescriptor,
    [max_rows, max_cols, block_k]: [usize; 3],
    rng: &mut ChaCha8Rng,
) -> Case {
    let input = descriptor.input;
    let mut shape = [rng.random_range(1..=max_rows), rng.random_range(1..=max_cols)];
    shape.shuffle(rng);
    let segment = block_k.next_multiple_of(128);
    let k = match kind {
        CaseKind::Segments => rng.random_range(segment + 1..=4 * segment),
        _ => rng.random_range(1..=7 * block_k),
    };
    // Extents that are multiples of the vector width or the TMA box take separate code paths.
    let [m, n, k] = [(shape[0], 8), (shape[1], 8), (k, 64)]
        .map(|(extent, multiple)| if rng.random() { extent.next_multiple_of(multiple) } else { extent });
    let round_to_bytes =
        |extent: usize, packed| if input == ElementType::B1 && packed { extent.next_multiple_of(8) } else { extent };
    let [m, n, k] = [
        round_to_bytes(m, descriptor.a_order == Order::ColMajor),
        round_to_bytes(n, descriptor.b_order == Order::RowMajor),
        round_to_bytes(k, true),
    ];

    let mut case = Case::new(descriptor.with_shape(m, n, k));
    case.seed = rng.random();
    if case.distribution != Distribution::Sparse {
        case.distribution = sample_choice(&[Distribution::Normal, Distribution::Special], rng);
    }
    case.descriptor.b_input = sample_choice(descriptor.b_inputs(), rng);
    case.descriptor.block_scaled = input.is_fp8() && descriptor.is_quantised() && rng.random();
    if kind == CaseKind::Segments {
        case.descriptor.segment = segment;
    }
    if kind != CaseKind::Layer || descriptor.is_quantised() && rng.random() {
        case.descriptor.output = sample_choice(descriptor.outputs(), rng);
    }
    let addends = [Addend::Absent, Addend::InPlace, Addend::Separate(ORDERS[0]), Addend::Separate(ORDERS[1])];
    if descriptor.math.semiring().is_some() || case.descriptor.output == ElementType::I32 {
        return Case { c: sample_choice(&addends, rng), beta: 1.0, ..case };
    }
    case.descriptor.bias = rng.random_bool(0.7).then(|| sample_choice(descriptor.biases(), rng));
    if descriptor.is_quantised() {
        case.scales = [(); 2].map(|()| sample_choice(&[ScaleMode::Absent, ScaleMode::One, ScaleMode::Each], rng));
    }
    if kind != CaseKind::Layer {
        use Activation::*;
        case.descriptor.activation = sample_choice(&[Identity, Identity, Relu, Gelu, GeluTanh, Silu], rng);
        case.c = sample_choice(&addends, rng);
        case.alpha = sample_choice(&[1.0, 0.3, -0.11], rng);
        case.beta = sample_choice(&[1.0, -0.7], rng);
        case.keeps_pre_activation = rng.random_bool(0.3);
    }
    // Not every result should saturate.
    if input.is_integer() && case.descriptor.output.is_integer() {
        case.alpha *= 2f64.powi(case.descriptor.output.bits() as i32 + 2 - 2 * input.bits() as i32) / (k as f64).sqrt();
    }
    case
}

/// Makes `case` a batched GEMM, or a grouped GEMM that `kernel` supports.
pub fn sample_batch_or_groups(grouped: bool, kernel: Option<Kernel>, case: &mut Case, rng: &mut ChaCha8Rng) {
    case.broadcasts = [(); 4].map(|()| rng.random_bool(0.25));
    let descriptor = &mut case.descriptor;
    if !grouped {
        return descriptor.batch = rng.random_range(2..=3);
    }
    // A group starts at an aligned address only if each token's values are contiguous.
    let ragged = match (kernel.is_some_and(Kernel::requires_alignment), descriptor.a_order) {
        _ if descriptor.input.is_quantised() => Ragged::M,
        (true, _) if descriptor.math == MathMode::Tf32 => Ragged::M,
        (true, Order::RowMajor) => Ragged::M,
        (true, _) => {
            descriptor.b_order = Order::RowMajor;
            Ragged::K
        }
        _ => sample_choice(&[Ragged::M, Ragged::K], rng),
    };
    *descriptor = descriptor.with_groups(sample_choice(&[1, 3, 6, 40], rng), ragged);
    if descriptor.output.bits() == 4 {
        descriptor.d_order = Order::RowMajor;
    }
    match ragged {
        Ragged::M => descriptor.m *= 2,
        Ragged::K if descriptor.batch > 6 => {
            (descriptor.m, descriptor.n) = (descriptor.m.min(136), descriptor.n.min(72))
        }
        Ragged::K => descriptor.k *= 2,
    }
}

/// Samples placements. With `aligns_operands`, A and B meet TMA's alignment.
pub fn sample_placements(aligns_operands: bool, rng: &mut ChaCha8Rng) -> Placements {
    use Placement as P;
    let choices =
        [P::ALIGNED, P::UNGUARDED, P::DENSE, P::MISALIGNED, P::ODD_STRIDE, P::EVEN_STRIDE, P::ODD_BATCH_STRIDE];
    let mut placements = [(); 6].map(|()| sample_choice(&choices, rng));
    if aligns_operands {
        placements[..2].fill(sample_choice(&choices[..2], rng));
    }
    placements
}

/// Samples any valid case, with a preference that forces no kernel.
pub fn sample_unforced_case(rng: &mut ChaCha8Rng) -> (Case, Placements, Preference) {
    sample_unforced_case_in(&list_all_modes(), rng)
}

/// The same with packed weights.
pub fn sample_packed_case(rng: &mut ChaCha8Rng) -> (Case, Placements, Preference) {
    let modes = [ElementType::Bf16, ElementType::F16].map(|input| (input, MathMode::TensorCore));
    loop {
        let (case, placements, preference) = sample_unforced_case_in(&modes, rng);
        if let Some(case) = sample_quantization(case, rng) {
            return (case, placements, preference);
        }
    }
}

/// Samples a case in the FixedPoint mode. Its preference may force an int8 kernel that `device` has.
pub fn sample_fixed_point_case(device: &DeviceInfo, rng: &mut ChaCha8Rng) -> (Case, Placements, Preference) {
    let (mut case, placements, mut preference) = sample_unforced_case_in(&FIXED_POINT_MODES, rng);
    let GemmDescriptor { ragged, b_order, .. } = case.descriptor;
    case.slices_weights = b_order == Order::ColMajor && ragged != Some(Ragged::K) && rng.random();
    let int8 = GemmDescriptor::new(1, 1, 1, ElementType::S8);
    let is_usable = |kernel: &Kernel| kernel.serves(device, &int8) && kernel.is_ragged() == (ragged == Some(Ragged::M));
    preference.kernel = Vec::from_iter(Kernel::all().filter(is_usable)).choose(rng).copied().filter(|_| rng.random());
    // These limits cut most cases into several tiles or rounds.
    preference.max_workspace = sample_choice(&[usize::MAX, 60_000, 250_000], rng);
    (case, placements, preference)
}

/// Makes B packed weights of any format, or returns `None` if the case's mode or grouping does not allow them.
pub fn sample_quantization(case: Case, rng: &mut ChaCha8Rng) -> Option<Case> {
    let is_allowed = case.descriptor.with_weights(WeightFormat::MXFP4).validate().is_ok();
    is_allowed.then(|| case.with_quantization(Quantization::sample(rng)))
}

fn sample_unforced_case_in(modes: &[(ElementType, MathMode)], rng: &mut ChaCha8Rng) -> (Case, Placements, Preference) {
    let descriptor = sample_orders(sample_choice(modes, rng), rng);
    let [max_rows, max_cols] = sample_choice(&[[1, 1], [1, 600], [8, 8], [16, 300], [70, 70], [200, 200]], rng);
    let max_extents =
        [max_rows, max_cols, sample_choice(&[1, 16, 64, if max_rows * max_cols < 100 { 512 } else { 32 }], rng)];
    let mut case = sample_case(sample_choice(&CaseKind::ALL, rng), descriptor, max_extents, rng);
    if rng.random_bool(0.4) {
        sample_batch_or_groups(descriptor.math.semiring().is_none() && rng.random(), None, &mut case, rng);
    }
    let GemmDescriptor { m, n, k, batch, output, math, .. } = &mut case.descriptor;
    if let Some(extent) = [m, n, k, batch].into_iter().nth(rng.random_range(0..60)) {
        *extent = 0;
    }
    if *output != ElementType::I32 && math.semiring().is_none() && rng.random_bool(0.03) {
        case.alpha = 0.0;
    }
    if rng.random_bool(0.1) {
        case.beta = 0.0;
    }
    let preference = Preference {
        max_sms: rng.random_bool(0.3).then(|| rng.random_range(1..=12)),
        max_workspace: sample_choice(&[usize::MAX, usize::MAX, 0, 20_000], rng),
        plan_as: sample_choice(&[None, None, None, Some(DeviceInfo::A100), Some(DeviceInfo::A10)], rng),
        dependent_launch: rng.random_bool(0.8),
        ..Preference::default()
    };
    (case, sample_placements(rng.random_bool(0.3), rng), preference)
}
