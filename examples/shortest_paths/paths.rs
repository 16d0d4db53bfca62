//! All-pairs shortest paths, on the GPU and by Floyd and Warshall's method.

use gemm_bi::{DeviceBuffer, MathMode, Result, Semiring, Stream, matmul};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The infinity of an i32 min-plus GEMM: adding a weight to it leaves it unchanged.
pub const NO_PATH: i32 = i32::MAX;

/// Generates a sparse graph whose last tenth is unreachable. Some edges are negative, but no cycle is.
pub fn generate_graph(node_count: usize) -> Vec<i32> {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let potentials = Vec::from_iter((0..node_count).map(|_| rng.random_range(0..200)));
    let mut edges = vec![NO_PATH; node_count * node_count];
    for from in 0..node_count {
        for _ in 0..3 {
            let to = rng.random_range(0..node_count - node_count / 10);
            edges[from * node_count + to] = rng.random_range(0..100) + potentials[to] - potentials[from];
        }
        edges[from * node_count + from] = 0;
    }
    edges
}

/// Each squaring doubles the number of edges that a path may have.
pub fn solve_by_squaring(stream: &Stream, edges: &[i32], node_count: usize) -> Result<Vec<i32>> {
    let (mut paths, mut squared) =
        (DeviceBuffer::from_slice(stream, edges)?, DeviceBuffer::zeros(stream, edges.len())?);
    for _ in 0..node_count.next_power_of_two().ilog2() {
        let square = paths.array(&[node_count, node_count])?;
        matmul(stream, MathMode::Semiring(Semiring::MinPlus), &square, &square, None, squared.row_mut())?;
        std::mem::swap(&mut paths, &mut squared);
    }
    paths.to_vec(stream)
}

/// Runs on the CPU, independently of gemm-bi.
pub fn solve_by_floyd_warshall(edges: &[i32], node_count: usize) -> Vec<i32> {
    let mut paths = edges.to_vec();
    for via in 0..node_count {
        let from_via = paths[via * node_count..][..node_count].to_vec();
        for row in paths.chunks_mut(node_count).filter(|row| row[via] != NO_PATH) {
            let to_via = row[via];
            for (path, &rest) in row.iter_mut().zip(&from_via).filter(|(_, rest)| **rest != NO_PATH) {
                *path = (*path).min(to_via + rest);
            }
        }
    }
    paths
}
