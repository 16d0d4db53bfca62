//! Batched GEMMs on n-dimensional arrays, with NumPy's broadcasting rules.

use super::linear::{Linear, WeightLayout};
use crate::cuda::buffer::DeviceBuffer;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef, View};
use crate::launch::batches::{Batch, BatchMut, BatchRef};
use crate::launch::operands::Output;
use crate::problem::addressing::NestedLayout;
use crate::problem::descriptor::GemmDescriptor;
use crate::problem::error::{Error, Result};
use crate::problem::layout::{Layout, Order};
use crate::problem::math::MathMode;
use crate::problem::storage::Element;

/// As in NumPy.
const MAX_DIMENSIONS: usize = 64;

/// An array on the GPU, of any number of dimensions, that [`matmul`] reads.
#[derive(Clone, Debug)]
pub struct ArrayRef<'a> {
    first: View<'a>,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<T: Element> DeviceBuffer<T> {
    /// The first elements as a dense array whose last index is contiguous.
    pub fn array(&self, shape: &[usize]) -> Result<ArrayRef<'_>> {
        ArrayRef::new(self.row(), shape, &get_dense_strides(shape))
    }
}

fn get_dense_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = Vec::from_iter(
        shape
            .iter()
            .rev()
            .scan(1, |next: &mut usize, &extent| Some(std::mem::replace(next, next.saturating_mul(extent)))),
    );
    strides.reverse();
    strides
}

impl<'a> ArrayRef<'a> {
    /// An array within `memory`, which is one contiguous row. The strides count elements, and one of the last two is 1.
    pub fn new(memory: MatrixRef<'a>, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let (element, layout) = (memory.element(), memory.layout());
        if element.per_unit() > 1 {
            return Err(Error::unsupported(format_args!("an array of {element}"), "use a batch of matrices"));
        }
        let row = memory.0.validate("the array's memory", element, Layout::row_major(1, layout.cols))?;
        if shape.len() > MAX_DIMENSIONS || strides.len() != shape.len() {
            let actual = format_args!("of {} dimensions with {} strides", shape.len(), strides.len());
            return Err(Error::invalid(
                "the array",
                actual,
                format_args!("of at most {MAX_DIMENSIONS} dimensions, with one stride for each"),
            ));
        }
        let get_max_offset = |(extent, stride): (&usize, &usize)| (extent - 1).saturating_mul(*stride);
        if !shape.contains(&0)
            && shape.iter().zip(strides).map(get_max_offset).fold(0, usize::saturating_add) >= layout.cols
        {
            let actual = format_args!("{shape:?} with strides {strides:?}");
            return Err(Error::invalid(
                "the array",
                actual,
                format_args!("within the {} elements that there are", layout.cols),
            ));
        }
        Ok(Self { first: row, shape: shape.into(), strides: strides.into() })
    }

    /// Its extents.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The same memory with the last two dimensions exchanged.
    pub fn transposed(mut self) -> Self {
        let last_two = self.shape.len().saturating_sub(2)..;
        self.shape[last_two.clone()].reverse();
        self.strides[last_two].reverse();
        self
    }

    /// Its strides in an array of `dimensions` dimensions, with 0 wherever it is broadcast.
    fn get_broadcast_strides(&self, dimensions: usize) -> Vec<usize> {
        let strides =
            self.shape.iter().zip(&self.strides).map(|(&extent, &stride)| if extent == 1 { 0 } else { stride });
        std::iter::repeat_n(0, dimensions - self.shape.len()).chain(strides).collect()
    }

    /// A batch that lies within the array. Each pair is an extent and its stride.
    fn get_batch_view(&self, offset: usize, [batch, rows, cols]: [(usize, usize); 3]) -> Result<View<'a>> {
        let is_empty = [batch, rows, cols].iter().any(|&(extent, _)| extent == 0);
        let is_contiguous = |(extent, stride)| extent == 1 || stride == 1 || is_empty;
        let layout = match (is_contiguous(cols), is_contiguous(rows)) {
            (true, _) => Layout::dense(rows.0, cols.0, Order::RowMajor).with_leading(rows.1),
            (false, true) => Layout::dense(rows.0, cols.0, Order::ColMajor).with_leading(cols.1),
            (false, false) => {
                let actual = format_args!("{:?} with strides {:?}", self.shape, self.strides);
                return Err(Error::invalid("the array", actual, "contiguous along its rows or its columns"));
            }
        };
        let memory = self.first.memory.offset(if is_empty { 0 } else { offset * self.first.element.size() });
        Ok(View { memory, layout: layout.with_batch(batch.0).with_batch_stride(batch.1), ..self.first })
    }
}

fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let dimensions = a.len().max(b.len());
    let get_extent = |shape: &[usize], index: usize| {
        (index + shape.len()).checked_sub(dimensions).map_or(1, |local_index| shape[local_index])
    };
    let extent = |index| match (get_extent(a, index), get_extent(b, index)) {
        (1, other) | (other, 1) => Some(other),
        (first, second) => (first == second).then_some(first),
    };
    (0..dimensions).map(extent).collect()
}

/// The shape of [`matmul`]'s result, as in `numpy.matmul`.
///
/// The last two dimensions are a matrix's, and the others broadcast. A 1-D operand is a row on the left and a column on
/// the right, and the result lacks that dimension.
///
/// ```
/// assert_eq!(gemm_bi::product_shape(&[2, 1, 5, 7], &[3, 7, 4])?, [2, 3, 5, 4]);
/// assert_eq!(gemm_bi::product_shape(&[7], &[3, 7, 4])?, [3, 4]);
/// # Ok::<(), gemm_bi::Error>(())
/// ```
pub fn product_shape(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let mismatch = |expected| Error::invalid("the pair of shapes", format_args!("{a:?} and {b:?}"), expected);
    let (a_batch, m, a_k) = match a {
        [] => return Err(mismatch("of one dimension or more")),
        [k] => (&[][..], None, k),
        [batch @ .., m, k] => (batch, Some(m), k),
    };
    let (b_batch, b_k, n) = match b {
        [] => return Err(mismatch("of one dimension or more")),
        [k] => (&[][..], k, None),
        [batch @ .., k, n] => (batch, k, Some(n)),
    };
    if a_k != b_k {
        return Err(mismatch("such that A has as many columns as B has rows"));
    }
    let mut shape = broadcast_shapes(a_batch, b_batch).ok_or_else(|| mismatch("equal or 1 in each batch dimension"))?;
    shape.extend(m.into_iter().chain(n));
    Ok(shape)
}

/// A dimension of the result, with its stride in A, B, C and D.
#[derive(Clone, Copy)]
struct Dimension {
    extent: usize,
    strides: [usize; 4],
}

impl Dimension {
    const SINGLE: Self = Self { extent: 1, strides: [0; 4] };

    /// Coalesces two dimensions into one, if every array's strides allow it.
    fn coalesce(self, inner: Self) -> Option<Self> {
        let is_uniform = inner.strides.map(|stride| stride.saturating_mul(inner.extent)) == self.strides;
        let extent = self.extent.saturating_mul(inner.extent);
        match (self.extent, inner.extent) {
            (_, 1) => Some(self),
            _ => (self.extent == 1 || is_uniform).then_some(Self { extent, ..inner }),
        }
    }
}

/// Removes and returns the dimension with the largest extent, if `is_accepted` accepts that extent.
fn remove_longest(dimensions: &mut Vec<Dimension>, is_accepted: impl Fn(usize) -> bool) -> Dimension {
    let longest = (0..dimensions.len()).max_by_key(|&index| dimensions[index].extent);
    (longest.filter(|&index| is_accepted(dimensions[index].extent)))
        .map_or(Dimension::SINGLE, |index| dimensions.remove(index))
}

/// Whether one indirect GEMM is faster than `launch_count` launches of `descriptor`. It launches a second kernel, and
/// has fewer tiles to select from and a table entry for each GEMM, so it only gains on short launches.
fn is_launch_bound(descriptor: &GemmDescriptor, launch_count: usize) -> bool {
    launch_count >= 4
        && descriptor.batch <= 128
        && descriptor.bytes() < 12e6
        && descriptor.flops() < 2e9
        && descriptor.with_indirect_operands().validate().is_ok()
}

/// `outer_count` copies of `inner`, which must all lie within their array.
fn nest_batch(inner: View<'_>, (outer_count, outer_stride): (usize, usize)) -> Result<Batch<'_>> {
    if outer_count == 1 {
        return Ok(Batch::strided(inner));
    }
    let nested = NestedLayout { inner: inner.layout, outer_count, outer_stride };
    let (layout, addressing) = nested.flatten(inner.element, usize::MAX)?;
    Ok(Batch { view: View { layout, ..inner }, addressing })
}

/// Enqueues `D = A·B + C` in any mode, on arrays whose shapes broadcast as [`product_shape`] says.
///
/// `d` is a contiguous row, which receives the dense result. `c` broadcasts to the result's shape; a semiring reduces
/// it into A·B. Dimensions that all arrays step through evenly share a launch. Without C, so does a second batch
/// dimension of small float GEMMs.
pub fn matmul<'a>(
    stream: &Stream,
    math: MathMode,
    a: &ArrayRef<'a>,
    b: &ArrayRef<'a>,
    c: Option<&ArrayRef<'_>>,
    d: MatrixMut<'a>,
) -> Result<()> {
    let shape = product_shape(&a.shape, &b.shape)?;
    if let Some(c) = c.filter(|c| broadcast_shapes(&c.shape, &shape).as_ref() != Some(&shape)) {
        return Err(Error::invalid(
            "C's shape",
            format_args!("{:?}", c.shape),
            format_args!("one that broadcasts to {shape:?}"),
        ));
    }
    let d = ArrayRef::new(MatrixRef(d.0), &shape, &get_dense_strides(&shape))?;
    let (k, has_m, has_n) = (a.shape[a.shape.len() - 1], a.shape.len() > 1, b.shape.len() > 1);
    let descriptor = GemmDescriptor::new(0, 0, k, a.first.element).with_math(math).with_output(d.first.element);
    descriptor.validate()?;
    if shape.contains(&0) {
        return Ok(());
    }

    // Remove K from A and B, and give each the other's dimension, so that their strides align with the result's.
    let outer = shape.len() - usize::from(has_m) - usize::from(has_n);
    let mut a_strides = a.get_broadcast_strides(outer + 1 + usize::from(has_m));
    let mut b_strides = b.get_broadcast_strides(outer + 1 + usize::from(has_n));
    let k_dimensions = [(k, a_strides.remove(a_strides.len() - 1)), (k, b_strides.remove(outer))];
    a_strides.extend(has_n.then_some(0));
    b_strides.splice(outer..outer, has_m.then_some(0));
    let [c_strides, d_strides] = [c.unwrap_or(&d), &d].map(|array| array.get_broadcast_strides(shape.len()));
    let all = [a_strides, b_strides, c_strides, d_strides];
    let dimension =
        |axis: usize| Dimension { extent: shape[axis], strides: all.each_ref().map(|strides| strides[axis]) };
    let mut rows = if has_m { dimension(outer) } else { Dimension::SINGLE };
    let cols = if has_n { dimension(shape.len() - 1) } else { Dimension::SINGLE };

    let mut batches = Vec::<Dimension>::new();
    for inner in (0..outer).map(dimension) {
        match batches.last().and_then(|last| last.coalesce(inner)) {
            Some(coalesced) => *batches.last_mut().expect("it was just read") = coalesced,
            None => batches.push(inner),
        }
    }
    // A batch that shares one B is coalesced into M, if each row stays contiguous.
    let has_whole_rows = (k_dimensions[0].1 == 1 || k == 1) && (cols.strides[2] == 1 || cols.extent == 1);
    if let Some(coalesced) =
        batches.last().filter(|last| last.strides[1] == 0 && has_whole_rows).and_then(|last| last.coalesce(rows))
    {
        (rows, _) = (coalesced, batches.pop());
    }
    let batch = remove_longest(&mut batches, |_| true);
    let descriptor = descriptor.with_shape(rows.extent, cols.extent, k).with_batch(batch.extent);
    let outer_batch = remove_longest(&mut batches, |extent| c.is_none() && is_launch_bound(&descriptor, extent));

    let linear = Linear::new(WeightLayout::InOut).with_math(math);
    for mut call in 0..batches.iter().map(|dimension| dimension.extent).product() {
        let mut offsets = [0usize; 4];
        for Dimension { extent, strides } in &batches {
            // Only an empty array's strides can wrap, and its offset is not used.
            offsets =
                std::array::from_fn(|array| strides[array].wrapping_mul(call % extent).wrapping_add(offsets[array]));
            call /= extent;
        }
        let [outer_batch, batch, rows, cols] = [outer_batch, batch, rows, cols]
            .map(|dimension| dimension.strides.map(|stride| (dimension.extent, stride)));
        let get_batch = |array: &ArrayRef<'a>, index: usize, [rows, cols]: [(usize, usize); 2]| {
            nest_batch(array.get_batch_view(offsets[index], [batch[index], rows, cols])?, outer_batch[index])
        };
        let mut output = Output::from(BatchMut(get_batch(&d, 3, [rows[3], cols[3]])?));
        if let Some(c) = c {
            // A layout needs a stride of 1, so a broadcast dimension gets an extent of 1 in place of a stride of 0.
            let [rows, cols] =
                [rows[2], cols[2]].map(|(extent, stride)| (if stride == 0 { 1 } else { extent }, stride));
            let c = MatrixRef(c.get_batch_view(offsets[2], [batch[2], rows, cols])?);
            output = Output { broadcasts_c: true, ..output.plus(1.0, c) };
        }
        let a = BatchRef(get_batch(a, 0, [rows[0], k_dimensions[0]])?);
        linear.forward(stream, a, BatchRef(get_batch(b, 1, [k_dimensions[1], cols[1]])?), output)?;
    }
    Ok(())
}
