//! Checks a GEMM, and computes its tiles in parallel.

use std::ops::Range;
use std::sync::Mutex;

use super::epilogue::Epilogue;
use super::k_reduction::{LANES, split_range};
use super::matrix::HostMatrix;
use super::tile::Tile;
use super::{parallel, semiring, sum_of_products};
use crate::problem::descriptor::{GemmDescriptor, Ragged};
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::generation::Generation;
use crate::problem::layout::Layout;
use crate::problem::operand_checks::{check_addends, check_block_scales, check_presence, validate_scales};
use crate::problem::weight_format::WeightFormat;

/// Larger tiles convert each operand less often, and smaller ones occupy more threads.
const MAX_TILE_EXTENT: usize = 256;
const MIN_TILE_SHAPE: [usize; 2] = [4, 2 * LANES];

/// Computes D, row-major and dense. The operands may be in any order, since order changes no bit. Rows that
/// belong to no group are omitted.
///
/// If the descriptor has packed weights, B is their [dequantized](super::dequantize) values.
///
/// `generation` matters only in the tensor-core modes. The pre-activation is the result with no
/// activation, and a segment's partials are the result of its part of K in the accumulator's type.
pub fn gemm(
    generation: Generation,
    descriptor: &GemmDescriptor,
    a: &HostMatrix<'_>,
    b: &HostMatrix<'_>,
    epilogue: &Epilogue<'_>,
) -> Result<HostMatrix<'static>> {
    descriptor.validate()?;
    a.shape().check_input("A", descriptor.input, descriptor.a_layout())?;
    b.shape().check_input("B", descriptor.b_input, descriptor.b_layout())?;
    let shape = |matrix: Option<&HostMatrix<'_>>| matrix.map(HostMatrix::shape);
    check_addends(descriptor, [epilogue.alpha, epilogue.beta], shape(epilogue.c), shape(epilogue.bias))?;
    check_block_scales(descriptor, epilogue.block_scales.map(shape))?;
    let layouts = match epilogue.scales {
        [None, Some(global)] if descriptor.weights.is_some_and(WeightFormat::has_global_scale) => {
            let expected = Layout::row_major(1, 1).with_batch(descriptor.batch);
            global.shape().check_input("the global scale", ElementType::F32, expected)?;
            [None, Some(global.layout())]
        }
        scales => validate_scales(descriptor, scales.map(shape))?,
    };
    let scales = [0, 1]
        .map(|index| epilogue.scales[index].zip(layouts[index]).map(|(scales, layout)| scales.with_layout(layout)));
    check_presence("the row of offsets", epilogue.offsets.is_some(), descriptor.ragged.is_some())?;
    let GemmDescriptor { m, n, k, batch, ragged, output, .. } = *descriptor;
    let offsets = epilogue.offsets.map(|offsets| HostMatrix::row_major(offsets, 1, offsets.len())).transpose()?;
    let expected = Layout::row_major(1, batch);
    offsets.iter().try_for_each(|offsets| offsets.shape().check("the row of offsets", ElementType::I32, expected))?;

    let list_groups = || groups(epilogue.offsets.unwrap_or(&[]), descriptor.ragged_extent());
    let rows = if ragged == Some(Ragged::M) { list_groups().last().map_or(0, |last| last.end) } else { m };
    let mut d = HostMatrix::zeros(output, Layout::row_major(rows, n).with_batch(descriptor.d_layout().batch))?;
    if d.layout().is_empty() {
        return Ok(d);
    }

    let (b_transposed, epilogue) =
        (&b.transposed(), &Epilogue { scales: scales.each_ref().map(Option::as_ref), ..*epilogue });
    let work_per_element = if ragged == Some(Ragged::K) { k / batch } else { k } + 1;
    let ([tile_rows, tile_cols], tile_count) = select_tile_shape(d.layout(), work_per_element);
    let tiles = (0..batch).zip(list_groups().chain(std::iter::repeat(0..0))).flat_map(|(batch_index, tokens)| {
        let [rows, k_range] = match ragged {
            None => [0..m, 0..k],
            Some(Ragged::M) => [tokens, 0..k],
            Some(Ragged::K) => [0..m, tokens],
        };
        let ranges = split_range(rows, tile_rows)
            .flat_map(move |rows| split_range(0..n, tile_cols).map(move |cols| (rows.clone(), cols)));
        ranges.map(move |(rows, cols)| Tile {
            descriptor,
            a,
            b_transposed,
            epilogue,
            batch_index,
            rows,
            cols,
            k_range: k_range.clone(),
        })
    });
    let shared_d = Mutex::new(&mut d);
    parallel::try_for_each(tiles, tile_count, tile_rows * tile_cols * work_per_element, |tile| {
        let results = match descriptor.math.semiring() {
            Some(semiring) => semiring::compute_tile(semiring, &tile),
            None => sum_of_products::compute_tile(generation, &tile),
        }?;
        let matrix = if ragged == Some(Ragged::M) { 0 } else { tile.batch_index };
        let mut d = shared_d.lock().expect("another worker panicked");
        tile.list_vectors().zip(&results).for_each(|((row, cols), bits)| d.initialize(matrix, row, cols, bits));
        Ok(())
    })?;
    Ok(d)
}

/// The rows and columns of a tile, and the number of tiles in `d`.
fn select_tile_shape(d: Layout, work_per_element: usize) -> ([usize; 2], usize) {
    let thread_count = parallel::get_thread_count((d.batch * d.rows * d.cols).saturating_mul(work_per_element));
    let mut shape = [d.rows, d.cols].map(|extent| extent.next_power_of_two().min(MAX_TILE_EXTENT));
    loop {
        let tile_count = d.batch * d.rows.div_ceil(shape[0]) * d.cols.div_ceil(shape[1]);
        let axis = usize::from(shape[1] > shape[0].max(MIN_TILE_SHAPE[1]));
        if thread_count == 1 || tile_count >= 2 * thread_count || shape[axis] <= MIN_TILE_SHAPE[axis] {
            return (shape, tile_count);
        }
        shape[axis] /= 2;
    }
}

/// The tokens of each group, as [`Output::offsets`](crate::Output::offsets) defines them.
pub fn groups(offsets: &[i32], tokens: usize) -> impl Iterator<Item = Range<usize>> {
    offsets.iter().scan(0, move |end, &offset| {
        let begin = std::mem::replace(end, usize::try_from(offset).unwrap_or(0).clamp(*end, tokens));
        Some(begin..*end)
    })
}
