//! Parallel loops on threads that live for one call.
//!
//! A persistent pool would have no workers in a forked child, such as a data loader's, which would then hang.

use std::sync::Mutex;
use std::thread;

use crate::problem::error::Result;

/// The element operations that amortize the start of a thread, or an access to the shared iterator.
const MIN_WORK_PER_THREAD: usize = 1 << 16;
const MAX_ITEMS_PER_FETCH: usize = 1024;

/// The threads for this many element operations.
pub(super) fn get_thread_count(total_work: usize) -> usize {
    match total_work / MIN_WORK_PER_THREAD {
        0 | 1 => 1,
        limit => thread::available_parallelism().map_or(1, usize::from).min(limit),
    }
}

/// Calls `body` on each of about `item_count` items, each of which takes about `work_per_item` element operations.
pub(super) fn try_for_each<Item>(
    mut items: impl Iterator<Item = Item> + Send,
    item_count: usize,
    work_per_item: usize,
    body: impl Fn(Item) -> Result<()> + Sync,
) -> Result<()> {
    let thread_count = get_thread_count(item_count.saturating_mul(work_per_item)).min(item_count);
    if thread_count <= 1 {
        return items.try_for_each(body);
    }
    let (items, fetch_count) = (Mutex::new(items), (MIN_WORK_PER_THREAD / work_per_item).clamp(1, MAX_ITEMS_PER_FETCH));
    let run_worker = || loop {
        let fetched = Vec::from_iter(items.lock().expect("another worker panicked").by_ref().take(fetch_count));
        if fetched.is_empty() {
            return Ok(());
        }
        fetched.into_iter().try_for_each(&body)?;
    };
    thread::scope(|scope| {
        // If a thread cannot start, the others do its work.
        let workers = Vec::from_iter(
            (1..thread_count).map_while(|_| thread::Builder::new().spawn_scoped(scope, run_worker).ok()),
        );
        let result = run_worker();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked")).and(result)
    })
}
