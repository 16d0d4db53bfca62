//! Finds the caller's cuBLAS, and launches a mapped call or forwards it.

pub mod dispatch;
mod launch;
pub mod library;
mod messages;
mod settings;
mod workspaces;
