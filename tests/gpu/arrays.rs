//! `matmul` on float arrays whose batch dimensions do not coalesce.

use anyhow::{Context, Result};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{ArrayRef, DeviceBuffer, ElementType, GemmDescriptor, Layout, Stream, bf16, matmul};
use gemm_bi_harness::fuzz;
use gemm_bi_harness::guarded::{GuardedMatrix, Placement};
use rand::RngExt;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::Suite;

pub(crate) fn add_tests(suite: &mut Suite) {
    suite.add("arrays::permuted_and_broadcast_batch_dimensions", check_permuted_dimensions);
}

/// An array of three batch dimensions, rows and K, in which only K keeps its position in memory.
struct PermutedArray {
    values: Vec<bf16>,
    shape: [usize; 5],
    strides: [usize; 5],
}

impl PermutedArray {
    fn sample(batch: [usize; 3], rows: usize, k: usize, rng: &mut ChaCha8Rng) -> Self {
        let shape = [batch[0], batch[1], batch[2], rows, k];
        let (mut axes, mut strides, mut length) = ([0, 1, 2, 3], [1; 5], k);
        axes.shuffle(rng);
        for axis in axes {
            let is_broadcast = axis < 3 && rng.random_bool(0.2);
            strides[axis] = if is_broadcast { 0 } else { length };
            length *= if is_broadcast { 1 } else { shape[axis] };
        }
        Self {
            values: Vec::from_iter((0..length).map(|_| bf16::from_f32(rng.random_range(-2.0..2.0)))),
            shape,
            strides,
        }
    }

    fn get_matrix(&self, flat_index: usize) -> Result<HostMatrix<'_>> {
        let get_index = |axis: usize| flat_index / self.shape[axis + 1..3].iter().product::<usize>() % self.shape[axis];
        let offset: usize = (0..3).map(|axis| get_index(axis) * self.strides[axis]).sum();
        let layout = Layout::row_major(self.shape[3], self.shape[4]).with_leading(self.strides[3]);
        Ok(HostMatrix::from_bytes(bytemuck::cast_slice(&self.values[offset..]), ElementType::Bf16, layout)?)
    }
}

fn check_permuted_dimensions(stream: &Stream) -> Result<()> {
    let generation = stream.device().info().generation().context("this GPU has no CPU reference")?;
    for seed in 0..24 {
        let rng = &mut fuzz::create_rng(seed, 0);
        let (batch, [m, n]) =
            ([2, 6, 5].map(|max| rng.random_range(1..=max)), [(); 2].map(|()| rng.random_range(1..40)));
        let k = if rng.random() { 64 } else { rng.random_range(1..50) };
        let [a, b] = [m, n].map(|rows| PermutedArray::sample(batch, rows, k, rng));
        let (descriptor, mut expected) = (GemmDescriptor::new(m, n, k, ElementType::Bf16), Vec::new());
        for index in 0..batch.iter().product() {
            let (a, b) = (a.get_matrix(index)?, b.get_matrix(index)?);
            let d = reference::gemm(generation, &descriptor, &a, &b.transposed(), &Epilogue::default())?;
            expected.extend(d.to_vec::<bf16>()?);
        }

        let (a_buffer, b_buffer) =
            (DeviceBuffer::from_slice(stream, &a.values)?, DeviceBuffer::from_slice(stream, &b.values)?);
        let a_array = ArrayRef::new(a_buffer.row(), &a.shape, &a.strides)?;
        let b_array = ArrayRef::new(b_buffer.row(), &b.shape, &b.strides)?.transposed();
        let row = Layout::row_major(1, expected.len());
        let mut d = GuardedMatrix::poisoned(stream, ElementType::Bf16, row, Placement::ALIGNED)?;
        matmul(stream, descriptor.math, &a_array, &b_array, None, d.view_mut())?;
        let expected = HostMatrix::row_major(&expected, 1, expected.len())?;
        d.verify(stream, &expected).with_context(|| format!("{a_array:?} by {b_array:?}"))?;
    }
    Ok(())
}
