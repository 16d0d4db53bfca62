//! Selects a launch configuration: problem → candidates → cost → selection → tuning cache. It times nothing, and needs no GPU.

pub mod candidates;
pub mod coarse_cost;
pub mod config;
pub mod cost;
pub mod cost_constants;
pub mod fitted;
pub mod fixed_point;
pub mod fixed_point_strategy;
pub mod fusion;
pub mod kernel;
pub mod list_table;
pub mod memo;
pub mod mma_operand;
pub mod preference;
pub mod problem;
pub mod ranking;
pub mod repack;
pub mod reranker;
pub mod rounds;
pub mod schedule;
pub mod selection;
pub mod slicing;
pub mod stage;
#[cfg(test)]
mod test_support;
pub mod tiling;
pub mod token_bucket;
pub mod tuner;
pub mod tuning;
pub mod tuning_cache;
pub mod tuning_file;
pub mod variant;
pub mod warp_split_k;
