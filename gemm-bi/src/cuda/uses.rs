//! The allocations that one submission accesses.

use std::sync::Arc;

use super::allocation::{Access, Allocation};
use super::timeline::Timeline;
use super::view::Memory;
use crate::problem::error::Result;

/// Keeps its allocations alive, sorted by address. Each has one entry: a write, if there was any.
#[derive(Debug, Default)]
pub(crate) struct Uses(Vec<(Arc<Allocation>, Access)>);

impl Uses {
    pub(super) fn new(mut uses: Vec<(Arc<Allocation>, Access)>) -> Self {
        uses.sort_by_key(|(allocation, access)| (Arc::as_ptr(allocation), *access));
        uses.dedup_by_key(|(allocation, _)| Arc::as_ptr(allocation));
        Self(uses)
    }

    /// For work that is enqueued on `stream` at once or, if that is `None`, on any stream later.
    pub(super) fn collect<'a>(
        memory: impl IntoIterator<Item = (Memory<'a>, Access)>,
        stream: Option<&Timeline>,
    ) -> Result<Self> {
        let mut uses = Vec::new();
        for (memory, access) in memory {
            uses.extend(memory.get_allocation(stream)?.map(|allocation| (allocation.clone(), access)));
        }
        Ok(Self::new(uses))
    }

    /// For work that is recorded now, and enqueued on any stream later.
    pub fn record<'a>(memory: impl IntoIterator<Item = (Memory<'a>, Access)>) -> Result<Self> {
        Self::collect(memory, None)
    }

    pub(super) fn as_slice(&self) -> &[(Arc<Allocation>, Access)] {
        &self.0
    }
}
