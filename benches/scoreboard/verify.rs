//! Checks up to 256 elements of a case against the reference before it is timed.

use std::ops::Range;

use anyhow::{Result, ensure};
use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{DeviceBuffer, ElementType, GemmDescriptor, Layout, Order, Ragged, Stream};
use gemm_bi_harness::case::get_generation;
use gemm_bi_harness::guarded::POISON;

use crate::bench::{Bench, Replay};

/// The maximum number of sampled GEMMs in a batch or a grouped GEMM.
const MAX_SAMPLED_GEMMS: usize = 4;
/// A very long K gets fewer sampled elements, which bounds the time of the reference.
const MAX_SAMPLED_TERMS: usize = 1 << 26;

pub struct SampledReference(Vec<Submatrix>);

/// The sampled rows and columns of one matrix of D.
struct Submatrix {
    batch_index: usize,
    rows: Vec<usize>,
    cols: Vec<usize>,
    /// The reference's result for each column.
    expected: Vec<HostMatrix<'static>>,
}

/// Selects up to `count` indices from the first to the last, unevenly spaced so that their offsets within a tile vary.
pub fn select_indices(extent: usize, count: usize) -> Vec<usize> {
    let count = count.min(extent);
    let gaps = (count - 1).max(1);
    (0..count).map(|index| index + (extent - count) * index * index / (gaps * gaps)).collect()
}

/// Downloads the `rows` and `cols` of matrix `batch_index`.
pub fn gather_rows(
    stream: &Stream,
    buffer: &DeviceBuffer<u8>,
    (element, layout): (ElementType, Layout),
    batch_index: usize,
    rows: &[usize],
    cols: Range<usize>,
) -> Result<HostMatrix<'static>> {
    let (size, first) = (element.size(), if layout.batch > 1 { batch_index * layout.batch_stride } else { 0 });
    let read = |outer_index: usize, part: Layout| {
        let mut bytes = vec![0; part.stored(element).span().unwrap_or(0) * size];
        buffer.read(stream, (first + outer_index * layout.leading) * size, &mut bytes)?;
        HostMatrix::from_bytes(bytes, element, part)
    };
    let single_matrix = layout.with_batch(1);
    let build_matrix = |value: &(dyn Fn(usize, usize) -> Option<f64> + Sync)| {
        Ok(HostMatrix::from_fn(element, rows.len(), cols.len(), |row, col| {
            value(row, col).expect("the sampled index is in bounds")
        })?)
    };
    if layout.order == Order::RowMajor {
        let host_rows =
            rows.iter().map(|&row| read(row, Layout { rows: 1, ..single_matrix })).collect::<Result<Vec<_>, _>>()?;
        build_matrix(&|row, col| host_rows[row].get(0, cols.start + col))
    } else {
        let gathered_matrix =
            read(if cols.is_empty() { 0 } else { cols.start }, Layout { cols: cols.len(), ..single_matrix })?;
        build_matrix(&|row, col| gathered_matrix.get(rows[row], col))
    }
}

impl Submatrix {
    fn new(
        bench: &Bench<'_>,
        batch_index: usize,
        rows: Range<usize>,
        k_range: Range<usize>,
        element_count: usize,
    ) -> Result<Self> {
        let Bench { stream, descriptor, a, b, .. } = bench;
        let count = element_count.isqrt().max(element_count / descriptor.n);
        let rows: Vec<_> = select_indices(rows.len(), count).iter().map(|row| rows.start + row).collect();
        let cols = select_indices(descriptor.n, element_count.div_ceil(rows.len()));
        let a = gather_rows(stream, &a.buffer, (a.element, a.layout), batch_index, &rows, k_range.clone())?;
        let weights =
            gather_rows(stream, &b.buffer, (b.element, b.layout.transposed()), batch_index, &cols, k_range.clone())?;
        let bias = (bench.bias.zip(descriptor.bias))
            .map(|(bias, element)| {
                gather_rows(stream, bias, (element, descriptor.bias_layout().transposed()), batch_index, &cols, 0..1)
            })
            .transpose()?;
        let part = descriptor.with_shape(rows.len(), 1, k_range.len()).with_batch(1);
        let part = part.with_orders(Order::RowMajor, Order::ColMajor, Order::RowMajor);

        // The reference runs once for each column, since each has separate block scales.
        let cols_per_scale = if descriptor.block_scaled { GemmDescriptor::BLOCK } else { 1 };
        let gather_scales = |operand: usize, indices: Vec<usize>| {
            let Some(scales) = bench.scales else { return Ok(None) };
            let layout = if operand == 0 { scales.layouts[0] } else { scales.layouts[1].transposed() };
            let indices = Vec::from_iter(indices.iter().map(|index| *index.min(&(layout.rows - 1))));
            gather_rows(stream, &scales.buffers[operand], (ElementType::F32, layout), 0, &indices, 0..layout.cols)
                .map(Some)
        };
        let (a_scales, b_scales) =
            (gather_scales(0, rows.clone())?, gather_scales(1, cols.iter().map(|col| col / cols_per_scale).collect())?);
        let compute_column = |index: usize| {
            let column_slice = [Some(&weights), bias.as_ref(), b_scales.as_ref()].map(|gathered_matrix| {
                gathered_matrix.map(|gathered_matrix| {
                    gathered_matrix.part(index..index + 1, 0..gathered_matrix.layout().cols).expect("it was gathered")
                })
            });
            let [b, bias, b_scales] =
                column_slice.each_ref().map(|column_slice| column_slice.as_ref().map(HostMatrix::transposed));
            let mut epilogue = Epilogue { bias: bias.as_ref(), ..Epilogue::default() };
            *(if descriptor.block_scaled { &mut epilogue.block_scales } else { &mut epilogue.scales }) =
                [a_scales.as_ref(), b_scales.as_ref()];
            Ok(reference::gemm(get_generation(stream)?, &part, &a, b.as_ref().expect("there are weights"), &epilogue)?)
        };
        let expected = (0..cols.len()).map(compute_column).collect::<Result<_>>()?;
        Ok(Self { batch_index, rows, cols, expected })
    }
}

impl SampledReference {
    pub fn new(bench: &Bench<'_>) -> Result<Self> {
        let GemmDescriptor { m, k, batch, ragged, .. } = bench.descriptor;
        let offsets = bench.offsets.as_ref().map_or(&[][..], |(offsets, _)| offsets);
        let groups: Vec<_> = reference::groups(offsets, bench.descriptor.ragged_extent()).collect();
        let gemms: Vec<_> = (0..batch)
            .map(|index| match ragged {
                None => (index, 0..m, 0..k),
                Some(Ragged::M) => (index, groups[index].clone(), 0..k),
                Some(Ragged::K) => (index, 0..m, groups[index].clone()),
            })
            .filter(|(_, rows, _)| !rows.is_empty())
            .collect();
        let chosen = select_indices(gemms.len(), MAX_SAMPLED_GEMMS);
        let submatrices = chosen.iter().map(|&index| {
            let (batch_index, rows, k_range) = gemms[index].clone();
            Submatrix::new(
                bench,
                batch_index,
                rows,
                k_range,
                (MAX_SAMPLED_TERMS / k).clamp(4, 256).div_ceil(chosen.len()),
            )
        });
        submatrices.collect::<Result<_>>().map(Self)
    }

    /// Checks that gemm-bi's result is bitwise equal to the reference's.
    pub fn check_gemm_bi(&self, bench: &mut Bench<'_>, replay: &mut Replay) -> Result<()> {
        self.check(bench, replay, "gemm-bi", |actual, expected| actual.to_bits() == expected.to_bits())
    }

    /// Checks within a tolerance that the baseline computes the same problem.
    pub fn check_baseline(&self, bench: &mut Bench<'_>, replay: &mut Replay) -> Result<()> {
        let tolerance = 0.05 * (bench.descriptor.k as f64).sqrt();
        self.check(bench, replay, "the baseline", |actual, expected| {
            (actual - expected).abs() <= tolerance + 0.01 * expected.abs()
        })
    }

    /// The replay must be a single call.
    fn check(
        &self,
        bench: &mut Bench<'_>,
        replay: &mut Replay,
        library_name: &str,
        is_match: impl Fn(f64, f64) -> bool,
    ) -> Result<()> {
        let Bench { stream, d, .. } = bench;
        d.buffer.fill_bytes(stream, POISON)?;
        replay.graph.launch(stream)?;
        for Submatrix { batch_index, rows, cols, expected } in &self.0 {
            let result = gather_rows(stream, &d.buffer, (d.element, d.layout), *batch_index, rows, 0..d.layout.cols)?;
            for (i, row) in rows.iter().enumerate() {
                for (j, col) in cols.iter().enumerate() {
                    let (actual, expected_value) =
                        result.get(i, *col).zip(expected[j].get(i, 0)).expect("the sampled index is within D");
                    ensure!(
                        is_match(actual, expected_value),
                        "{library_name} computed {actual} at ({batch_index}, {row}, {col}), expected {expected_value}"
                    );
                }
            }
        }
        Ok(())
    }
}
