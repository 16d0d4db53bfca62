//! The dimension of a layer's GEMM that varies from call to call, and the ranges of it that share a tuned schedule.

use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::layout::Order;

impl GemmDescriptor {
    /// Whether it has the form of a layer's dW, `dYᵀ·X`, whose K counts tokens.
    pub(crate) fn reduces_tokens(&self) -> bool {
        let has_dw_orders = (self.a_order, self.b_order) == (Order::ColMajor, Order::RowMajor);
        self.ragged.map_or(has_dw_orders && self.weights.is_none(), |ragged| ragged == Ragged::K)
    }

    /// The extent whose range [`tune`](crate::tune) covers. It is `k` for a layer's dW, which has groups along K or
    /// else a column-major A and a row-major B, and `m` for any other GEMM.
    pub fn token_count(&self) -> usize {
        if self.reduces_tokens() { self.k } else { self.m }
    }

    /// Sets the [token count](Self::token_count).
    pub fn with_token_count(self, token_count: usize) -> Self {
        if self.reduces_tokens() { Self { k: token_count, ..self } } else { Self { m: token_count, ..self } }
    }
}

/// The largest token count of the bucket that holds `token_count`: a power of two or, above 32, 1.5 times one.
pub(crate) fn get_bucket(token_count: usize) -> usize {
    let power = token_count.next_power_of_two();
    if power > 32 && token_count <= power / 4 * 3 { power / 4 * 3 } else { power }
}

/// The token count at which each bucket of `min..=max` is timed: its largest in that range.
pub(crate) fn list_timed_token_counts(min: usize, max: usize) -> impl Iterator<Item = usize> {
    let get_largest = move |first: usize| (first <= max).then(|| get_bucket(first).min(max));
    std::iter::successors(get_largest(min), move |previous| get_largest(previous + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bucket_of_a_range_is_timed_once() {
        assert_eq!(Vec::from_iter(list_timed_token_counts(1, 100)), [1, 2, 4, 8, 16, 32, 48, 64, 96, 100]);
        for (min, max) in [(1, 1), (1, 8192), (33, 33), (49, 777), (770, 777)] {
            let mut expected = Vec::from_iter((min..=max).map(get_bucket));
            expected.dedup();
            assert_eq!(Vec::from_iter(list_timed_token_counts(min, max).map(get_bucket)), expected);
        }
    }
}
