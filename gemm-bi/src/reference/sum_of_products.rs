//! The contract's steps for every mode that sums products: the K reduction of each segment, the fold, and the epilogue.

use std::ops::Range;

use multiversion::multiversion;

use super::activation::Real;
use super::exact::Exact;
use super::k_reduction::{KReduction, LANES, split_range};
use super::matrix::HostMatrix;
use super::split::Split;
use super::strict::Strict;
use super::tile::{Chunk, Tile};
use super::{activation, fixed_point};
use crate::problem::descriptor::{Activation, GemmDescriptor};
use crate::problem::element::ElementType;
use crate::problem::error::Result;
use crate::problem::generation::Generation;
use crate::problem::math::MathMode;
use crate::problem::tensor_core::TensorCore;

const BLOCK: usize = GemmDescriptor::BLOCK;

/// The bits of the tile's elements, indexed as its accumulators are.
pub(super) fn compute_tile(generation: Generation, tile: &Tile<'_>) -> Result<Vec<[u64; LANES]>> {
    let descriptor = tile.descriptor;
    if descriptor.math == MathMode::FixedPoint {
        return fold_segments::<f32, f32>(tile, |k_range, sums| fixed_point::reduce_segment(tile, k_range, sums));
    }
    let exact = Exact { uses_xor: descriptor.math == MathMode::Xor };
    match (TensorCore::of(generation, descriptor), descriptor.input.accumulator(), descriptor.output) {
        (Some([model, _]), ..) if descriptor.math == MathMode::Split => compute::<f32, _>([&Split(model); 2], tile),
        (Some(models), ..) => compute::<f32, _>(models.each_ref(), tile),
        (_, ElementType::I32, ElementType::I32) => compute::<f64, _>([&exact; 2], tile),
        (_, ElementType::I32, _) => compute::<f32, _>([&exact; 2], tile),
        (_, ElementType::F64, _) => compute::<f64, _>([&Strict::<f64>::default(); 2], tile),
        _ => compute::<f32, _>([&Strict::<f32>::default(); 2], tile),
    }
}

/// An absent scale is 1.
fn get_scale<T: Real>(tile: &Tile<'_>, scales: Option<&HostMatrix<'_>>, row: usize, col: usize) -> T {
    T::from_f64(scales.map_or(1.0, |scales| tile.get_element(scales, row, col)))
}

/// `reductions` convert A and B. `Total` is the type of the running accumulator and the epilogue.
fn compute<Total: Real, C: KReduction>(reductions: [&C; 2], tile: &Tile<'_>) -> Result<Vec<[u64; LANES]>> {
    fold_segments::<Total, C::Accumulator>(tile, |k_range, accumulators| {
        accumulators.fill([C::Accumulator::from_f64(0.0); LANES]);
        let convert = |operand: usize, value| reductions[operand].convert_term(value);
        tile.reduce(k_range, accumulators, convert, |chunk, accumulators| {
            accumulate(reductions[0], tile, chunk, accumulators)
        })
    })
}

/// `reduce_segment` writes the sums of one range of K.
fn fold_segments<Total: Real, Accumulator: Real>(
    tile: &Tile<'_>,
    reduce_segment: impl Fn(Range<usize>, &mut [[Accumulator; LANES]]) -> Result<()>,
) -> Result<Vec<[u64; LANES]>> {
    let (descriptor, epilogue) = (tile.descriptor, tile.epilogue);
    let [alpha, beta, zero] = [epilogue.alpha, epilogue.beta, 0.0].map(Total::from_f64);
    let get_input = |matrix, row, col| Total::from_f64(tile.get_element(matrix, row, col));

    let (mut running_accumulators, mut accumulators) =
        (tile.allocate(zero)?, tile.allocate(Accumulator::from_f64(0.0))?);
    if let Some(c) = epilogue.c.filter(|_| beta != zero) {
        tile.for_each_element(|row, col, index, lane| {
            running_accumulators[index][lane] = beta * get_input(c, row, col)
        });
    }
    // An exact sum is one segment.
    let segment = if descriptor.math.is_associative() { usize::MAX } else { descriptor.segment };
    for k_range in split_range(if alpha == zero { 0..0 } else { tile.k_range.clone() }, segment) {
        reduce_segment(k_range, &mut accumulators)?;
        let mut factors = [alpha; LANES];
        for (((row, cols), totals), sums) in tile.list_vectors().zip(&mut running_accumulators).zip(&accumulators) {
            if epilogue.scales.iter().any(Option::is_some) {
                for (factor, col) in factors.iter_mut().zip(cols) {
                    let [row_scale, column_scale] =
                        epilogue.scales.map(|scales| get_scale::<Total>(tile, scales, row, col));
                    *factor = alpha * row_scale * column_scale;
                }
            }
            fold_lanes(&factors, sums, totals);
        }
    }

    let mut results = tile.allocate(0)?;
    for (((row, cols), totals), results) in tile.list_vectors().zip(&mut running_accumulators).zip(&mut results) {
        let (totals, mut biases) = (&mut totals[..cols.len()], [zero; LANES]);
        if let Some(bias) = epilogue.bias {
            biases.iter_mut().zip(cols).for_each(|(value, col)| *value = get_input(bias, row, col));
        }
        totals.iter_mut().zip(biases).for_each(|(total, bias)| *total = *total + bias);
        if descriptor.activation != Activation::Identity {
            totals.iter_mut().for_each(|total| *total = activation::apply(descriptor.activation, *total));
        }
        let pairs = results.iter_mut().zip(totals.iter().map(|&total| total.into()));
        match descriptor.output {
            // An i32 output wraps when C is added; `encode` would saturate.
            ElementType::I32 => pairs.for_each(|(bits, value)| *bits = (value as i64).cast_unsigned()),
            // With a constant type, `encode` reduces to a few instructions.
            ElementType::Bf16 => pairs.for_each(|(bits, value)| *bits = ElementType::Bf16.encode(value)),
            ElementType::F32 => pairs.for_each(|(bits, value)| *bits = ElementType::F32.encode(value)),
            output => pairs.for_each(|(bits, value)| *bits = output.encode(value)),
        }
    }
    Ok(results)
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn fold_lanes<Total: Real, Sum: Real>(factors: &[Total; LANES], sums: &[Sum; LANES], totals: &mut [Total; LANES]) {
    for lane in 0..LANES {
        totals[lane] = factors[lane].mul_add(Total::from_f64(sums[lane].into()) + Total::zero(), totals[lane]);
    }
}

fn accumulate<C: KReduction>(
    reduction: &C,
    tile: &Tile<'_>,
    chunk: Chunk<'_, C::Term, C::Vector>,
    accumulators: &mut [C::Accumulator; LANES],
) {
    let Some(block_k) = tile.descriptor.get_promotion_interval() else {
        return *accumulators = reduction.accumulate(chunk.row_terms, chunk.panel_terms, *accumulators);
    };
    // Each block starts from +0, and is scaled and added in f32.
    let [a_scales, b_scales] = tile.epilogue.block_scales;
    for block in split_range(0..chunk.row_terms.len(), block_k) {
        let scale_index = (chunk.k_begin + block.start) / BLOCK;
        let scale = get_scale::<C::Accumulator>(tile, a_scales, chunk.row, scale_index)
            * get_scale(tile, b_scales, scale_index, chunk.cols.start / BLOCK);
        let block_sums = reduction.accumulate(
            &chunk.row_terms[block.clone()],
            &chunk.panel_terms[block],
            [C::Accumulator::from_f64(0.0); LANES],
        );
        *accumulators =
            std::array::from_fn(|lane| num_traits::Float::mul_add(scale, block_sums[lane], accumulators[lane]));
    }
}
