//! Runs one layer at several batch sizes, and prints the same row's digest at each.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{
    Device, DeviceBuffer, ElementType, Event, GemmDescriptor, Generation, Graph, Layout, Linear, Output, Stream,
    WeightLayout, bf16,
};
use gemm_bi_harness::data::{self, Distribution};
use gemm_bi_harness::{compute_digest, find_gpu};

const INPUTS: usize = 2048;
const OUTPUTS: usize = 2048;
const BATCH_SIZES: [usize; 7] = [1, 2, 7, 32, 129, 512, 2048];
const MAX_ROWS: usize = BATCH_SIZES[BATCH_SIZES.len() - 1];

/// Runs one layer at several batch sizes, and prints the same row's digest at each.
#[derive(Parser)]
struct Arguments {
    /// Use the CPU reference's model of this generation, even if there is a GPU.
    #[arg(long)]
    cpu: Option<Model>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    Hopper,
    Ampere,
}

/// A batch is the last rows of X, so the compared row is always last, at a different index in each batch.
struct Layer {
    x: HostMatrix<'static>,
    weights: HostMatrix<'static>,
    bias: HostMatrix<'static>,
}

fn main() -> Result<()> {
    let Arguments { cpu } = Arguments::parse();
    let generate = |rows, cols, seed| data::generate_matrix(Distribution::Normal, ElementType::Bf16, rows, cols, seed);
    let layer = Layer {
        x: generate(MAX_ROWS, INPUTS, 1),
        weights: generate(OUTPUTS, INPUTS, 2),
        bias: generate(1, OUTPUTS, 3),
    };
    println!("Y = X·Wᵀ + bias in bf16, with {INPUTS} inputs, {OUTPUTS} outputs and f32 results");

    let generation = match cpu {
        Some(Model::Hopper) => Generation::Hopper,
        Some(Model::Ampere) => Generation::Ampere,
        None => match find_gpu()? {
            Ok(device) => return run_on_gpu(&layer, &device),
            Err(reason) => {
                println!("There is no GPU ({reason}).");
                Generation::Hopper
            }
        },
    };
    println!("Computing on the CPU reference, with the bits of the {generation:?} generation");
    report_digests(|rows| {
        let descriptor = GemmDescriptor::new(rows, OUTPUTS, INPUTS, ElementType::Bf16)
            .with_output(ElementType::F32)
            .with_bias(ElementType::Bf16);
        let (x, start) = (layer.x.part(MAX_ROWS - rows..MAX_ROWS, 0..INPUTS)?, Instant::now());
        let epilogue = Epilogue { bias: Some(&layer.bias), ..Epilogue::default() };
        Ok((reference::gemm(generation, &descriptor, &x, &layer.weights.transposed(), &epilogue)?, start.elapsed()))
    })
}

fn run_on_gpu(layer: &Layer, device: &Device) -> Result<()> {
    const CALL_COUNT: u32 = 100;
    let info = device.info();
    println!(
        "Computing on {} (sm_{}{}); times are means of {CALL_COUNT} calls in a graph",
        device.name(),
        info.major,
        info.minor
    );
    let stream = Stream::new(device)?;
    let upload = |matrix: &HostMatrix<'_>| DeviceBuffer::from_slice(&stream, &matrix.to_vec::<bf16>()?);
    let (x, weights, bias) = (upload(&layer.x)?, upload(&layer.weights)?, upload(&layer.bias)?);
    let (x, weights) = (x.matrix(MAX_ROWS, INPUTS)?, weights.matrix(OUTPUTS, INPUTS)?);
    let linear = Linear::new(WeightLayout::OutIn);

    report_digests(|rows| {
        let mut y = DeviceBuffer::<f32>::zeros(&stream, rows * OUTPUTS)?;
        let mut graph = Graph::capture(device, |stream| {
            (0..CALL_COUNT).try_for_each(|_| {
                let output = Output::new(y.matrix_mut(rows, OUTPUTS)?).bias(bias.row());
                linear.forward(stream, x.rows(MAX_ROWS - rows..MAX_ROWS)?, weights, output)
            })
        })?;
        graph.launch(&stream)?;
        let start = Event::record(&stream)?;
        graph.launch(&stream)?;
        let time = Event::record(&stream)?.since(&start)? / CALL_COUNT;
        let bytes: Vec<u8> = bytemuck::pod_collect_to_vec(&y.to_vec(&stream)?);
        Ok((HostMatrix::from_bytes(bytes, ElementType::F32, Layout::row_major(rows, OUTPUTS))?, time))
    })
}

fn report_digests(mut run: impl FnMut(usize) -> Result<(HostMatrix<'static>, Duration)>) -> Result<()> {
    println!("\nbatch  last row's digest       time");
    let mut digests = Vec::new();
    for rows in BATCH_SIZES {
        let (y, time) = run(rows)?;
        let digest = compute_digest(&y.part(rows - 1..rows, 0..OUTPUTS)?);
        println!("{rows:>5}   {digest} {time:>10.1?}");
        digests.push(digest);
    }
    digests.dedup();
    anyhow::ensure!(digests.len() == 1, "the row's bits changed with the batch size");
    println!("\nThe row has the same bits in every batch.");
    Ok(())
}
