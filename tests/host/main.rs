//! The tests that need no GPU.

mod accuracy;
mod build_check;
mod c_abi;
mod exact;
mod fixed_point;
mod fragments;
mod indirect;
mod kernel_table;
mod layering;
mod mlp;
mod model;
mod planner;
mod reductions;
mod semirings;
mod tensor_core;
mod tuning;
mod tuning_file;
mod typed;
mod validation;
mod weight_fragments;
mod weights;
mod workspace;

use gemm_bi::{ElementType, Layout, MatrixMut, MatrixRef};
use proptest::test_runner::{Config, RngSeed};

/// A fixed seed gives the same cases on every run.
fn get_seeded_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: gemm_bi::Result<T>, message: &str) {
    assert_eq!(result.unwrap_err().to_string(), message);
}

/// Creates a view of a fake pointer, for checks that launch nothing.
fn create_fake_view(element: ElementType, layout: Layout, offset: usize) -> MatrixRef<'static> {
    // SAFETY: the fake pointer is never dereferenced, since no work is enqueued on it.
    unsafe { MatrixRef::from_raw((4096 + offset * element.size()) as *const _, element, layout) }.unwrap()
}

fn create_fake_view_mut(element: ElementType, layout: Layout) -> MatrixMut<'static> {
    // SAFETY: the fake pointer is never dereferenced, since no work is enqueued on it.
    unsafe { MatrixMut::from_raw(4096 as *mut _, element, layout) }.unwrap()
}
