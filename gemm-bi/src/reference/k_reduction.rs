//! The K reduction of a math mode.

use std::ops::Range;

use super::activation::Real;

/// Columns computed together, so that the compiler can vectorize over them.
pub(super) const LANES: usize = 16;

/// The terms of [`LANES`] columns at one index of K.
pub(super) trait TermVector<Term>: Copy {
    fn splat(term: Term) -> Self;
    fn set_lane(&mut self, lane: usize, term: Term);
}

impl<Term: Copy> TermVector<Term> for [Term; LANES] {
    fn splat(term: Term) -> Self {
        [term; LANES]
    }

    fn set_lane(&mut self, lane: usize, term: Term) {
        self[lane] = term;
    }
}

/// One math mode's K reduction.
pub(super) trait KReduction: Sync {
    type Accumulator: Real;
    type Term: Copy + Send + Sync;
    type Vector: TermVector<Self::Term>;

    fn convert_term(&self, input: f64) -> Self::Term;

    /// Continues the ascending K reduction in `accumulators`, for each column of `panel`.
    fn accumulate(
        &self,
        row: &[Self::Term],
        panel: &[Self::Vector],
        accumulators: [Self::Accumulator; LANES],
    ) -> [Self::Accumulator; LANES];
}

pub(super) fn split_range(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    range.clone().step_by(length).map(move |first| first..first.saturating_add(length).min(range.end))
}
