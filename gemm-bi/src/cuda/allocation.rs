//! A device allocation that tracks the streams that may still access it.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use gemm_bi_sys as sys;

use super::handle::{Handle, lock};
use super::timeline::Timeline;
use crate::problem::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Write,
    Read,
}

#[derive(Debug)]
pub(crate) struct Allocation {
    device: i32,
    data: Handle,
    users: Mutex<Users>,
    /// Held from [`order_access`](Self::order_access) until the work is enqueued. Otherwise another stream could wait
    /// for this one before that work is in it.
    submission_lock: RwLock<()>,
}

pub(super) struct SubmissionGuard<'a> {
    _read: Option<RwLockReadGuard<'a, ()>>,
    _write: Option<RwLockWriteGuard<'a, ()>>,
}

#[derive(Debug, Default)]
struct Users {
    writer: Option<Arc<Timeline>>,
    /// Streams that have been ordered after the last write, the writer's among them.
    since_write: Vec<Arc<Timeline>>,
}

impl Allocation {
    pub fn new(device: i32, bytes: usize) -> Result<Self> {
        // SAFETY: `raw` is writable.
        let data =
            Handle::create("allocate device memory", |raw| unsafe { sys::gbi_malloc(device, bytes.max(1), raw) })?;
        Ok(Self { device, data, users: Mutex::default(), submission_lock: RwLock::default() })
    }

    pub fn device(&self) -> i32 {
        self.device
    }

    pub fn data(&self) -> *mut c_void {
        self.data.0
    }

    /// Readers share the lock, so that threads can launch on the same weights concurrently.
    pub(super) fn lock_submission(&self, access: Access) -> SubmissionGuard<'_> {
        let lock = &self.submission_lock;
        SubmissionGuard {
            _read: (access == Access::Read).then(|| lock.read().unwrap_or_else(PoisonError::into_inner)),
            _write: (access == Access::Write).then(|| lock.write().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    /// Orders `stream`'s next work after conflicting work on other streams. Staying on one stream costs no CUDA call.
    pub(super) fn order_access(&self, stream: &Arc<Timeline>, access: Access) -> Result<()> {
        let mut users = lock(&self.users);
        let is_ordered = |user: &Arc<Timeline>| Arc::ptr_eq(user, stream) && !stream.is_per_thread();
        match access {
            Access::Read if users.since_write.iter().any(is_ordered) => return Ok(()),
            Access::Read => {
                users.writer.iter().try_for_each(|writer| stream.wait_for(writer))?;
                users.since_write.retain(|user| !user.is_finished() && !Arc::ptr_eq(user, stream));
            }
            Access::Write => {
                users.since_write.iter().filter(|user| !is_ordered(user)).try_for_each(|user| stream.wait_for(user))?;
                users.since_write.clear();
                users.writer = Some(stream.clone());
            }
        }
        users.since_write.push(stream.clone());
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(&self.users).since_write.iter().for_each(|user| user.drain());
        // SAFETY: every use was either drained just now or ordered before one that was.
        unsafe { sys::gbi_free(self.device, self.data.0) };
    }
}
