//! Test cases for the row reductions.

use anyhow::{Context, Result};
use gemm_bi::reference::{self, HostMatrix, ReducedRows};
use gemm_bi::{DeviceBuffer, ElementType, Layout, Order, Reduction, ReductionOutput, Stream};
use gemm_bi_capi::bindings::{gemm_bi_reduce, gemm_bi_reduction};
use gemm_bi_capi::enums::Enum;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::data::{self, Distribution};
use crate::guarded::{GuardedMatrix, POISON, Placement};
use crate::sampling::sample_choice;
use crate::{c, compute_digest, golden};

/// One call, with seeded inputs.
#[derive(Clone, Copy, Debug)]
pub struct ReductionCase {
    /// One of [`Reduction::ALL`].
    pub reduction: Reduction,
    /// The type of X.
    pub input: ElementType,
    /// The type of Y.
    pub output: ElementType,
    /// The shape and order of X.
    pub shape: Layout,
    /// The order of Y.
    pub output_order: Order,
    /// The types of the weight and the bias, which only a normalization uses.
    pub parameter_types: [Option<ElementType>; 2],
    /// The distribution of X.
    pub distribution: Distribution,
    /// The placements of X, of the outputs, and of the weight and the bias.
    pub placements: [Placement; 3],
}

impl ReductionCase {
    /// A case with aligned operands, and with Y in the accumulator's type, where rounding hides nothing.
    pub fn new(reduction: Reduction, input: ElementType, shape: Layout) -> Self {
        Self {
            reduction,
            input,
            output: input.accumulator(),
            shape,
            output_order: Order::RowMajor,
            parameter_types: [Some(input); 2],
            distribution: Distribution::Normal,
            placements: [Placement::ALIGNED; 3],
        }
    }

    /// A random case, biased towards the lengths at which the launch configuration changes.
    pub fn sample(rng: &mut ChaCha8Rng) -> Self {
        use Placement as P;
        let input = sample_choice(&Reduction::INPUT_TYPES, rng);
        let (types, orders) = ([input, input.accumulator()], [Order::RowMajor, Order::ColMajor]);
        let power = 1usize << rng.random_range(0..17);
        let length: usize = (power * sample_choice(&[1usize, 1, 3, 5], rng))
            .saturating_add_signed(sample_choice(&[0, 0, 0, -1, 1, -8, 8], rng));
        let max_rows = (sample_choice(&[1usize << 10, 1 << 17, 1 << 21], rng) / length.max(1)).max(3);
        let rows = rng.random_range(1..=max_rows).next_multiple_of(sample_choice(&[1, 8], rng));
        let shape = Layout::dense(rows, length, sample_choice(&orders, rng)).with_batch(sample_choice(&[1, 1, 3], rng));
        let placements =
            [P::ALIGNED, P::ALIGNED, P::DENSE, P::UNGUARDED, P::MISALIGNED, P::ODD_STRIDE, P::ODD_BATCH_STRIDE];
        Self {
            output: sample_choice(&types, rng),
            output_order: sample_choice(&orders, rng),
            parameter_types: [(); 2].map(|()| sample_choice(&[None, Some(types[0]), Some(types[1])], rng)),
            distribution: sample_choice(
                &[Distribution::Normal, Distribution::Normal, Distribution::Extreme, Distribution::Special],
                rng,
            ),
            placements: [(); 3].map(|()| sample_choice(&placements, rng)),
            ..Self::new(sample_choice(&Reduction::ALL, rng), input, shape)
        }
    }

    /// Generates a row-major X, the weight and the bias.
    pub fn build_inputs(&self) -> Result<(HostMatrix<'static>, [Option<HostMatrix<'static>>; 2])> {
        let Layout { batch, rows, cols, .. } = self.shape;
        let bytes = data::generate_matrix(self.distribution, self.input, batch * rows, cols, 1).bytes().to_vec();
        let x = HostMatrix::from_bytes(bytes, self.input, Layout::row_major(rows, cols).with_batch(batch))?;
        let is_normalization = matches!(self.reduction, Reduction::RmsNorm { .. } | Reduction::LayerNorm { .. });
        let build_parameter = |index: usize| {
            let element = self.parameter_types[index].filter(|_| is_normalization)?;
            Some(data::generate_matrix(Distribution::Normal, element, 1, cols, 2 + index as u64))
        };
        Ok((x, [0, 1].map(build_parameter)))
    }

    /// Runs the CPU reference.
    pub fn compute_expected(&self) -> Result<ReducedRows> {
        let (x, [weight, bias]) = self.build_inputs()?;
        Ok(reference::reduce_rows(self.reduction, &x, self.output, weight.as_ref(), bias.as_ref())?)
    }

    /// Checks the case on poisoned outputs: through Rust with the caller's workspace, and through C with the pool's.
    pub fn check_on_gpu(&self, stream: &Stream) -> Result<()> {
        let ((x, parameters), expected) = (self.build_inputs()?, self.compute_expected()?);
        let x = GuardedMatrix::new(stream, &x, self.shape.order, self.placements[0])?;
        let [weight, bias] = parameters.map(|matrix| {
            matrix.map(|matrix| GuardedMatrix::new(stream, &matrix, self.output_order, self.placements[2])).transpose()
        });
        let (weight, bias) = (weight?, bias?);
        let expected = Vec::from_iter(std::iter::once(&expected.y).chain(expected.statistics.iter().flatten()));
        for interface in ["Rust", "C"] {
            let poison = |matrix: &&HostMatrix<'_>| {
                let layout = Layout { order: self.output_order, ..matrix.layout() };
                GuardedMatrix::poisoned(stream, matrix.element(), layout, self.placements[1])
            };
            let mut outputs = expected.iter().map(poison).collect::<Result<Vec<_>>>()?;
            let run = if interface == "C" { Self::run_through_c } else { Self::run_through_rust };
            run(self, stream, &x, [weight.as_ref(), bias.as_ref()], &mut outputs)
                .and_then(|()| {
                    outputs.iter().zip(&expected).try_for_each(|(actual, matrix)| actual.verify(stream, matrix))
                })
                .with_context(|| format!("through {interface}, in {self:?}"))?;
        }
        Ok(())
    }

    fn run_through_rust(
        &self,
        stream: &Stream,
        x: &GuardedMatrix,
        [weight, bias]: [Option<&GuardedMatrix>; 2],
        outputs: &mut [GuardedMatrix],
    ) -> Result<()> {
        let mut views = outputs.iter_mut().map(GuardedMatrix::view_mut);
        let mut output = ReductionOutput::new(views.next().context("the case has no Y")?);
        output = views.next().into_iter().fold(output, ReductionOutput::keep_mean);
        output = views.next().into_iter().fold(output, ReductionOutput::keep_inverse_deviation);
        output = weight.map(GuardedMatrix::view).into_iter().fold(output, ReductionOutput::weight);
        output = bias.map(GuardedMatrix::view).into_iter().fold(output, ReductionOutput::bias);
        let mut workspace = DeviceBuffer::<u8>::zeros(stream, self.reduction.workspace_size(x.view())?)?;
        workspace.fill_bytes(stream, POISON)?;
        Ok(gemm_bi::reduce_rows(stream, self.reduction, x.view(), output, Some(workspace.workspace()))?)
    }

    fn run_through_c(
        &self,
        stream: &Stream,
        x: &GuardedMatrix,
        [weight, bias]: [Option<&GuardedMatrix>; 2],
        outputs: &mut [GuardedMatrix],
    ) -> Result<()> {
        let describe =
            |guarded: Option<&GuardedMatrix>| guarded.map_or(Ok(Default::default()), |guarded| guarded.to_c(stream));
        let reduction = gemm_bi_reduction {
            size: size_of::<gemm_bi_reduction>(),
            kind: self.reduction.to_c(),
            correction: 1.0,
            epsilon: 1e-5,
            x: x.to_c(stream)?,
            y: describe(outputs.first())?,
            weight: describe(weight)?,
            bias: describe(bias)?,
            mean: describe(outputs.get(1))?,
            inverse_deviation: describe(outputs.get(2))?,
        };
        let (device, raw_stream) = (stream.device().ordinal(), stream.as_raw().cast());
        // SAFETY: the buffers wait for this stream before they are freed.
        c::check_status(unsafe { gemm_bi_reduce(device, &reduction, std::ptr::null_mut(), 0, raw_stream) })
    }
}

/// Lists the golden cases with their names.
pub fn list_golden_cases() -> impl Iterator<Item = (String, ReductionCase)> {
    Reduction::INPUT_TYPES.into_iter().flat_map(|input| {
        Reduction::ALL.into_iter().flat_map(move |reduction| {
            let special = ReductionCase::new(reduction, input, Layout::row_major(40, 300));
            let cases = [
                ("special", ReductionCase { distribution: Distribution::Special, output: input, ..special }),
                ("long", ReductionCase::new(reduction, input, Layout::row_major(5, 50_257))),
            ];
            cases.map(|(name, case)| (format!("{input}-{}-{name}", reduction.name()), case))
        })
    })
}

/// Compares the reference's digests and the fingerprints with the golden ones, which hold for every GPU.
pub fn check_golden_digests() -> Result<()> {
    let format_line = |(name, case): (String, ReductionCase)| {
        let fingerprint = case.reduction.fingerprint(case.input, case.output);
        Ok(format!("{name} {} {fingerprint}\n", compute_digest(&case.compute_expected()?.y)))
    };
    let listing = list_golden_cases().map(format_line).collect::<Result<String>>()?;
    golden::check_listing_against(include_str!("../tests/golden/reductions.txt"), &listing)
}
