//! Devices, streams, memory and graphs.

pub mod allocation;
pub mod buffer;
#[cfg(feature = "cudarc")]
pub mod cudarc;
pub mod device;
pub mod event;
pub mod graph;
pub mod handle;
pub mod scratch;
pub mod stream;
pub mod timeline;
pub mod uses;
pub mod view;
