//! Orders candidates by estimated time without moving them, since each is several cache lines.

use super::config::LaunchConfig;
use super::cost::Estimate;
use super::reranker::Correction;

/// A sort key: a time, which is not negative, and then an index that breaks ties.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(u64);

impl Rank {
    pub fn new(time: f32, index: usize) -> Self {
        Self(u64::from(time.to_bits()) << 32 | index as u64)
    }

    pub fn get_time(self) -> f32 {
        f32::from_bits((self.0 >> 32) as u32)
    }

    pub fn get_index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The `count` smallest of `ranks`, in ascending order.
pub(crate) fn select_smallest(ranks: &mut [Rank], count: usize) -> &[Rank] {
    let smallest = if count < ranks.len() { ranks.select_nth_unstable(count).0 } else { ranks };
    smallest.sort_unstable();
    smallest
}

/// The [`Correction::TOP_K`] fastest candidates so far. Among equal times, the earlier candidate is first.
pub(crate) struct TopK {
    candidates: Vec<(Estimate, LaunchConfig)>,
    /// Each candidate's time and index, by ascending time.
    ranks: Vec<Rank>,
}

impl TopK {
    pub fn new() -> Self {
        Self { candidates: Vec::with_capacity(Correction::TOP_K), ranks: Vec::with_capacity(Correction::TOP_K) }
    }

    #[inline]
    pub fn insert(&mut self, estimate: &Estimate, config: &LaunchConfig) {
        let (time, mut index) = (estimate.nanoseconds, self.candidates.len());
        if index < Correction::TOP_K {
            self.candidates.push((*estimate, *config));
        } else if let Some(slowest) = self.ranks.pop_if(|slowest| time < slowest.get_time()) {
            index = slowest.get_index();
            self.candidates[index] = (*estimate, *config);
        } else {
            return;
        }
        self.ranks.insert(self.ranks.partition_point(|rank| rank.get_time() <= time), Rank::new(time, index));
    }

    /// By ascending time.
    pub fn iter(&self) -> impl Iterator<Item = &(Estimate, LaunchConfig)> + Clone {
        self.ranks.iter().map(|rank| &self.candidates[rank.get_index()])
    }
}
