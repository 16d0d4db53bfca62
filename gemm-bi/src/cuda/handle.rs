//! Raw CUDA handles, and the locks around them.

use crate::problem::error::{Result, check};

/// A device address or CUDA handle.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handle(pub *mut std::ffi::c_void);

// SAFETY: the host never dereferences it, and CUDA's handles are valid on every thread.
unsafe impl Send for Handle {}
// SAFETY: the host never dereferences it, and CUDA's calls are thread-safe. Graphs, which CUDA does not lock, are only
// used through `&mut`.
unsafe impl Sync for Handle {}

impl Handle {
    /// Calls a function that writes a handle.
    pub fn create(operation: &'static str, call: impl FnOnce(*mut *mut std::ffi::c_void) -> i32) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        check(operation, call(&mut raw))?;
        Ok(Self(raw))
    }
}

/// Ignores poisoning, since no critical section in this crate leaves its data inconsistent.
pub(super) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
