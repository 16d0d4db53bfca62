//! Per-thread memoization of planning results.

use std::cell::RefCell;
use std::hash::Hash;
use std::thread::LocalKey;

use rustc_hash::FxHashMap;

use crate::problem::error::Result;

/// A full memo is cleared.
const CAPACITY: usize = 4096;

pub(crate) type Memo<K, V> = RefCell<FxHashMap<K, V>>;

/// The result of `compute`, which must be a pure function of `key`. Errors are not stored.
pub(crate) fn memoize<K: Eq + Hash, V: Copy>(
    memo: &'static LocalKey<Memo<K, V>>,
    key: K,
    compute: impl FnOnce() -> Result<V>,
) -> Result<V> {
    // `try_with` fails during thread-local destruction; plan without the memo.
    if let Ok(Some(value)) = memo.try_with(|memo| memo.borrow().get(&key).copied()) {
        return Ok(value);
    }
    let value = compute()?;
    let _ = memo.try_with(|memo| {
        let mut memo = memo.borrow_mut();
        if memo.len() == CAPACITY {
            memo.clear();
        }
        memo.insert(key, value);
    });
    Ok(value)
}
