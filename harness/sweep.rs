//! Checks a random case on a forced kernel, under several of its schedules.

use anyhow::{Context, Result, ensure};
use gemm_bi::{
    DeviceInfo, ElementType, Error, Family, GemmDescriptor, GemmList, Kernel, MathMode, Order, Preference, Schedule,
    Segments, Semiring, Stream, WeightFormat, tuning,
};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::case::{Case, Inputs, Operands};
use crate::list_all_modes;
use crate::sampling::{self, CaseKind, sample_placements};

/// A linear layer in this mode, with packed weights if `kernel` needs them.
pub fn describe_layer(kernel: Kernel, [m, n, k]: [usize; 3], (input, math): (ElementType, MathMode)) -> GemmDescriptor {
    let layer = GemmDescriptor::new(m, n, k, input).with_math(math);
    if kernel.reads_packed_weights() { layer.with_weights(WeightFormat::MXFP4) } else { layer }
}

/// Lists the input types and modes that `kernel` supports on `device`.
pub fn list_kernel_modes(device: &DeviceInfo, kernel: Kernel) -> Vec<(ElementType, MathMode)> {
    let is_supported = |&(input, math): &(ElementType, MathMode)| {
        kernel.serves(device, &describe_layer(kernel, [1; 3], (input, math)))
            && !(kernel.is_ragged() && math.semiring().is_some())
    };
    list_all_modes().into_iter().filter(is_supported).collect()
}

/// Lists the planner's candidate schedules for `case`.
pub fn list_schedules(stream: &Stream, case: &Case, preference: &Preference) -> Result<Vec<Schedule>> {
    let candidates = tuning::candidates(stream.device().info(), &case.descriptor, preference)?;
    Ok(candidates.iter().map(tuning::Candidate::schedule).collect())
}

/// The parameters of one kernel's sweep.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Sweep<'a> {
    pub stream: &'a Stream,
    pub kernel: Kernel,
    pub kind: CaseKind,
    /// The maximum tile count along M and along N.
    pub max_tiles: f64,
    pub schedule_count: usize,
}

impl Sweep<'_> {
    /// Samples a case with the descriptor's mode and orders, and compares its result bitwise. Some cases are
    /// repeated on packed weights.
    pub fn check_random_case(&self, mut descriptor: GemmDescriptor, rng: &mut ChaCha8Rng) -> Result<()> {
        // A semiring's small-M kernels need one K-major operand.
        if descriptor.math.semiring().is_some() && self.kernel.tile()[0] <= 8 && descriptor.b_order == Order::RowMajor {
            descriptor.a_order = Order::RowMajor;
        }
        if self.kernel.reads_packed_weights() {
            return self
                .check_packed_case(descriptor.with_orders(Order::RowMajor, Order::ColMajor, descriptor.d_order), rng);
        }
        let mut case = self.sample_case(descriptor, rng);
        if self.kernel.is_listed() {
            return self.check_list(case, rng);
        }
        if self.kernel.is_ragged() || rng.random_bool(0.3) {
            sampling::sample_batch_or_groups(self.kernel.is_ragged(), Some(self.kernel), &mut case, rng);
        }
        self.check_plans(case, rng)?;
        // A separate generator leaves the sequence of dense cases as it is.
        let rng = &mut ChaCha8Rng::seed_from_u64(case.seed);
        let packed_case = sampling::sample_quantization(case, rng).filter(|_| rng.random_bool(0.25));
        packed_case.map_or(Ok(()), |case| self.check_plans(case, rng))
    }

    /// Samples until the grouping and the format suit a kernel that dequantizes.
    fn check_packed_case(&self, descriptor: GemmDescriptor, rng: &mut ChaCha8Rng) -> Result<()> {
        loop {
            let mut case = self.sample_case(descriptor, rng);
            if self.kernel.is_ragged() || rng.random_bool(0.3) {
                sampling::sample_batch_or_groups(self.kernel.is_ragged(), Some(self.kernel), &mut case, rng);
            }
            let is_served = |case: &Case| {
                case.descriptor.a_order == Order::RowMajor
                    && self.kernel.serves(self.stream.device().info(), &case.descriptor)
            };
            if let Some(case) = sampling::sample_quantization(case, rng).filter(is_served) {
                return self.check_plans(case, rng);
            }
        }
    }

    fn sample_case(&self, descriptor: GemmDescriptor, rng: &mut ChaCha8Rng) -> Case {
        let [rows, cols, block_k_bytes] = self.kernel.tile().map(|extent| extent as usize);
        let bits = if descriptor.math == MathMode::Semiring(Semiring::OrAnd) { 1 } else { descriptor.input.bits() };
        let [rows, cols] = [rows, cols].map(|extent| (self.max_tiles * extent as f64).ceil() as usize);
        sampling::sample_case(self.kind, descriptor, [rows, cols, block_k_bytes * 8 / bits], rng)
    }

    /// Checks a list of GEMMs like `first`, each with a different shape, alpha and beta.
    fn check_list(&self, mut first: Case, rng: &mut ChaCha8Rng) -> Result<()> {
        let Self { stream, kernel, kind, .. } = *self;
        let is_hopper = kernel.family() == Family::Hopper;
        if is_hopper && first.descriptor.math == MathMode::Tf32 {
            (first.descriptor.a_order, first.descriptor.b_order) = (Order::RowMajor, Order::ColMajor);
        }
        let inputs: Vec<_> = (0..5)
            .map(|index| {
                let sampled = self.sample_case(first.descriptor, rng);
                let GemmDescriptor { m, n, k, .. } = sampled.descriptor;
                let descriptor =
                    first.descriptor.with_shape(m.div_ceil(2), n.div_ceil(2), if index == 1 { 0 } else { k });
                let alpha = if index == 2 && kind != CaseKind::Layer { 0.0 } else { sampled.alpha };
                Case { descriptor, alpha, keeps_pre_activation: first.keeps_pre_activation, ..sampled }
                    .generate_inputs()
            })
            .collect();
        let expected = inputs.iter().map(|inputs| inputs.compute_expected_on(stream)).collect::<Result<Vec<_>>>()?;
        let upload = |inputs| Inputs::upload(inputs, stream, sample_placements(kernel.requires_alignment(), rng));
        let mut operands = inputs.iter().map(upload).collect::<Result<Vec<_>>>()?;

        let mut run_count = 0;
        for _ in 0..400 {
            let schedule = Schedule {
                kernel,
                swapped: rng.random(),
                tile_rows: kernel.tile()[0] - if is_hopper && rng.random() { 32.min(kernel.tile()[0] / 2) } else { 0 },
                cluster: if is_hopper {
                    *[[1, 1], [2, 1], [1, 2], [2, 2], [4, 1]].choose(rng).unwrap()
                } else {
                    [1, 1]
                },
                blocks_per_sm: 1,
                segments: *[Segments::InBlock, Segments::InBlockViaWorkspace].choose(rng).unwrap(),
                packs: false,
            };
            let max_sms = rng.random_bool(0.7).then(|| rng.random_range(4..=8));
            let preference = Preference { schedule: Some(schedule), max_sms, ..Preference::default() };
            let gemms = operands.iter_mut().map(Operands::to_listed_gemm).collect::<Result<_, _>>()?;
            let mut list = match GemmList::prepare(stream, gemms, &preference) {
                Err(Error::UnsupportedCombination { .. }) => continue,
                list => list?,
            };
            operands.iter_mut().try_for_each(Operands::poison_outputs)?;
            list.run(stream)?;
            for ((operands, expected), inputs) in operands.iter().zip(&expected).zip(&inputs) {
                operands.verify(expected).with_context(|| format!("{schedule} in {:?}", inputs.case))?;
            }
            run_count += 1;
            if run_count == self.schedule_count {
                break;
            }
        }
        ensure!(run_count > 0, "no schedule for a list like {first:?}");
        Ok(())
    }

    fn check_plans(&self, case: Case, rng: &mut ChaCha8Rng) -> Result<()> {
        let Self { stream, kernel, kind, .. } = *self;
        let placements = sample_placements(kind == CaseKind::Layer, rng);
        let max_sms = (kind == CaseKind::Layer || rng.random()).then(|| rng.random_range(4..=8));
        let preference = Preference { kernel: Some(kernel), max_sms, ..Preference::default() };

        let inputs = case.generate_inputs();
        let (expected, mut operands) = (inputs.compute_expected_on(stream)?, inputs.upload(stream, placements)?);
        let mut schedules = list_schedules(stream, &case, &preference)?;
        schedules.shuffle(rng);
        // The candidates assume dense operands, so a schedule may still have to pack these.
        let plans: Vec<_> = (schedules.into_iter())
            .filter_map(|schedule| {
                let plan = |packs| {
                    operands.select_plan(&Preference { schedule: Some(Schedule { packs, ..schedule }), ..preference })
                };
                plan(schedule.packs).or_else(|_| plan(true)).ok()
            })
            .take(self.schedule_count)
            .collect();
        ensure!(!plans.is_empty(), "no schedule for {case:?}");
        plans
            .iter()
            .try_for_each(|plan| operands.run_and_verify(plan, true, &expected))
            .with_context(|| format!("{placements:?}"))
    }
}
