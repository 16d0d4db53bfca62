//! The row reductions against the CPU reference.

use anyhow::{Result, ensure};
use gemm_bi::{DeviceBuffer, ElementType, Error, Graph, Layout, Order, Reduction, Stream, bf16, reduce_rows};
use gemm_bi_harness::fuzz::create_rng;
use gemm_bi_harness::guarded::Placement;
use gemm_bi_harness::reduction::{ReductionCase, list_golden_cases};

use crate::Suite;

pub fn add_tests(suite: &mut Suite) {
    suite.add("reductions::golden_cases", |stream| {
        list_golden_cases().try_for_each(|(_, case)| case.check_on_gpu(stream))
    });
    for seed in 0..8 {
        suite.add(format!("reductions::random_cases_{seed}"), move |stream| {
            (0..150).try_for_each(|index| ReductionCase::sample(&mut create_rng(seed, index)).check_on_gpu(stream))
        });
    }
    suite.add("reductions::empty_shapes", check_empty_shapes);
    suite.add("reductions::every_misalignment", check_every_misalignment);
    suite.add("reductions::many_chunks", check_many_chunks);
    suite.add("reductions::offsets_past_32_bits", check_offsets_past_32_bits);
    suite.add("reductions::graph_replay", check_graph_replay);
    suite.add("reductions::small_workspace", check_small_workspace_is_rejected);
}

fn check_empty_shapes(stream: &Stream) -> Result<()> {
    for (rows, cols) in [(3, 0), (0, 5), (0, 0)] {
        for (reduction, order) in Reduction::ALL.into_iter().zip([Order::RowMajor, Order::ColMajor].repeat(6)) {
            ReductionCase::new(reduction, ElementType::F32, Layout::dense(rows, cols, order)).check_on_gpu(stream)?;
        }
    }
    Ok(())
}

/// An odd length puts the rows at every offset within a vector.
fn check_every_misalignment(stream: &Stream) -> Result<()> {
    for (rows, length) in [(9, 257), (4099, 451), (9, 2049), (1100, 1025), (9, 50_257)] {
        for placement in [Placement::DENSE, Placement::MISALIGNED, Placement::ODD_STRIDE] {
            let case = ReductionCase::new(Reduction::LogSoftmax, ElementType::Bf16, Layout::row_major(rows, length));
            ReductionCase { output: case.input, placements: [placement; 3], ..case }.check_on_gpu(stream)?;
        }
    }
    Ok(())
}

/// Seven iterations of the merge kernel, its launch before an elementwise pass, and three passes of the column-major one.
fn check_many_chunks(stream: &Stream) -> Result<()> {
    let long_row = Layout::row_major(1, 1700 * Reduction::CHUNK_LENGTH + 5);
    for reduction in [Reduction::Mean, Reduction::Variance { correction: 1.0 }, Reduction::LogSumExp] {
        ReductionCase::new(reduction, ElementType::Bf16, long_row).check_on_gpu(stream)?;
    }
    for reduction in [Reduction::Softmax, Reduction::LayerNorm { epsilon: 1e-5 }] {
        let rows = Layout::row_major(2, 33 * Reduction::CHUNK_LENGTH + 3);
        ReductionCase::new(reduction, ElementType::Bf16, rows).check_on_gpu(stream)?;
    }
    let case = ReductionCase::new(Reduction::L2Norm, ElementType::F16, Layout::dense(64, 70_001, Order::ColMajor));
    ReductionCase { output: ElementType::F16, ..case }.check_on_gpu(stream)
}

fn check_offsets_past_32_bits(stream: &Stream) -> Result<()> {
    let (stride, length) = (1 << 30, 5);
    let mut x = DeviceBuffer::<bf16>::zeros(stream, 4 * stride + length)?;
    for index in 0..length {
        x.write(stream, index * stride, &[bf16::from_f32(index as f32); 5])?;
    }
    let (layout, mut y) =
        (Layout::row_major(length, length).with_leading(stride), DeviceBuffer::<f32>::zeros(stream, 5)?);
    for (layout, expected) in [(layout, [0.0, 5.0, 10.0, 15.0, 20.0]), (layout.transposed(), [10.0; 5])] {
        reduce_rows(stream, Reduction::Sum, x.view(0, layout)?, y.matrix_mut(length, 1)?, None)?;
        ensure!(y.to_vec(stream)? == expected, "wrong sums for {layout}");
    }
    Ok(())
}

fn check_graph_replay(stream: &Stream) -> Result<()> {
    let case = ReductionCase::new(Reduction::Softmax, ElementType::F32, Layout::row_major(2, 40_000));
    let x = DeviceBuffer::from_slice(stream, &case.build_inputs()?.0.to_vec::<f32>()?)?;
    let mut y = DeviceBuffer::<f32>::zeros(stream, x.len())?;
    let mut graph = Graph::capture(stream.device(), |stream| {
        reduce_rows(stream, case.reduction, x.matrix(2, 40_000)?, y.matrix_mut(2, 40_000)?, None)
    })?;
    graph.launch(stream)?;
    ensure!(y.to_vec(stream)? == case.compute_expected()?.y.to_vec::<f32>()?, "the replay differs from the reference");
    Ok(())
}

fn check_small_workspace_is_rejected(stream: &Stream) -> Result<()> {
    let (x, mut y) = (DeviceBuffer::<f32>::zeros(stream, 40_000)?, DeviceBuffer::from_slice(stream, &[7.0f32])?);
    let mut workspace = DeviceBuffer::<u8>::zeros(stream, Reduction::Sum.workspace_size(x.row())? - 1)?;
    let result = reduce_rows(stream, Reduction::Sum, x.row(), y.row_mut(), Some(workspace.workspace()));
    ensure!(matches!(result, Err(Error::WorkspaceTooSmall { .. })) && y.to_vec(stream)? == [7.0], "got {result:?}");
    Ok(())
}
