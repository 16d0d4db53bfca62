//! Split-K for a sharded K: the partials, and their fold.

use super::activation;
use super::activation::Real;
use super::epilogue::Epilogue;
use super::gemm::gemm;
use super::k_reduction::split_range;
use super::matrix::HostMatrix;
use crate::problem::descriptor::{Activation, GemmDescriptor};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result, allocate_vec};
use crate::problem::generation::Generation;
use crate::problem::layout::Layout;
use crate::problem::operand_checks::check_addends;

/// Checks the descriptor, and returns the layout of its partials.
fn get_partials_layout(descriptor: &GemmDescriptor) -> Result<Layout> {
    descriptor.validate()?;
    let is_supported = descriptor.batch == 1 && descriptor.ragged.is_none() && descriptor.math.semiring().is_none();
    if !is_supported || descriptor.is_quantised() {
        return Err(Error::unsupported(
            "sharding this GEMM in the reference",
            "use one sum of floats of 16 bits or more",
        ));
    }
    Ok(Layout::row_major(descriptor.segments() * descriptor.m, descriptor.n))
}

/// Computes what [`GemmPlan::run_partials`](crate::GemmPlan::run_partials) writes, for one GEMM of floats of 16 bits or
/// more.
pub fn compute_partials(
    generation: Generation,
    descriptor: &GemmDescriptor,
    a: &HostMatrix<'_>,
    b: &HostMatrix<'_>,
) -> Result<HostMatrix<'static>> {
    let (layout, GemmDescriptor { m, n, k, segment, input, .. }) = (get_partials_layout(descriptor)?, *descriptor);
    a.shape().check("A", input, descriptor.a_layout())?;
    b.shape().check("B", input, descriptor.b_layout())?;
    let plain =
        GemmDescriptor { bias: None, activation: Activation::Identity, output: input.accumulator(), ..*descriptor };
    let partial_bytes = m * n * plain.output.size();
    let mut bytes = allocate_vec(partial_bytes.saturating_mul(descriptor.segments()), 0)?;
    for (range, partial) in split_range(0..k, segment).zip(bytes.chunks_mut(partial_bytes.max(1))) {
        let (shard, a, b) = (plain.with_shape(m, n, range.len()), a.part(0..m, range.clone())?, b.part(range, 0..n)?);
        partial.copy_from_slice(gemm(generation, &shard, &a, &b, &Epilogue::default())?.bytes());
    }
    HostMatrix::from_bytes(bytes, plain.output, layout)
}

/// Computes what [`GemmPlan::fold`](crate::GemmPlan::fold) writes for such a GEMM, with alpha 1 and no C.
pub fn fold_partials(
    descriptor: &GemmDescriptor,
    partials: &HostMatrix<'_>,
    bias: Option<&HostMatrix<'_>>,
) -> Result<HostMatrix<'static>> {
    fn fold<T: Real>(descriptor: &GemmDescriptor, terms: impl Iterator<Item = f64>) -> f64 {
        activation::apply(descriptor.activation, terms.fold(T::zero(), |total, term| total + T::from_f64(term))).into()
    }
    partials.shape().check("the partials", descriptor.input.accumulator(), get_partials_layout(descriptor)?)?;
    check_addends(descriptor, [1.0, 0.0], None, bias.map(HostMatrix::shape))?;
    HostMatrix::from_fn(descriptor.output, descriptor.m, descriptor.n, |row, col| {
        let segment_sums =
            (0..descriptor.segments()).map(|segment| partials.get_value(segment * descriptor.m + row, col));
        let terms = segment_sums.chain(bias.map(|bias| bias.get_value(0, col)));
        if descriptor.input == ElementType::F64 {
            fold::<f64>(descriptor, terms)
        } else {
            fold::<f32>(descriptor, terms)
        }
    })
}
