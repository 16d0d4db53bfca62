//! Finds all shortest paths of a graph by repeated min-plus squaring, and checks them.

mod paths;

use anyhow::{Result, ensure};
use gemm_bi::{Device, Stream};

const NODES: usize = 1000;

fn main() -> Result<()> {
    let edges = paths::generate_graph(NODES);
    let distances = paths::solve_by_squaring(&Stream::new(&Device::open(0)?)?, &edges, NODES)?;
    ensure!(distances == paths::solve_by_floyd_warshall(&edges, NODES), "the two methods differ");
    let count = |test: fn(i32) -> bool| distances.iter().filter(|&&length| test(length)).count();
    let (unreachable, negative) = (count(|length| length == paths::NO_PATH), count(|length| length < 0));
    println!(
        "Of {} pairs, {unreachable} have no path and {negative} a negative one. Floyd–Warshall agrees.",
        distances.len()
    );
    Ok(())
}
