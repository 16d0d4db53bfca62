//! The workspace of each `cublasHandle_t`.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use crate::mapping::arguments::Address;

/// Device memory that the caller lends for work on one stream. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallerWorkspace {
    pub address: Address,
    pub bytes: usize,
}

/// For each handle, its stream when the workspace was set, and that workspace.
static WORKSPACES: RwLock<BTreeMap<Address, (Address, CallerWorkspace)>> = RwLock::new(BTreeMap::new());

pub fn set_workspace(handle: Address, stream: Address, workspace: CallerWorkspace) {
    WORKSPACES.write().unwrap_or_else(PoisonError::into_inner).insert(handle, (stream, workspace));
}

pub fn reset_workspace(handle: Address) {
    WORKSPACES.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
}

/// Another `stream` means that a `cublasSetStream` bypassed this library, and reset the workspace.
pub fn get_workspace(handle: Address, stream: Address) -> CallerWorkspace {
    match WORKSPACES.read().unwrap_or_else(PoisonError::into_inner).get(&handle) {
        Some(&(recorded_stream, workspace)) if recorded_stream == stream => workspace,
        _ => CallerWorkspace::default(),
    }
}
