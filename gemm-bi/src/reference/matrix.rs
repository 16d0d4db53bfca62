//! Matrices in host memory.

use std::borrow::Cow;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::parallel;
use crate::problem::element::ElementType;
use crate::problem::error::{Result, allocate_vec};
use crate::problem::layout::{Layout, Order};
use crate::problem::shape::Shape;
use crate::problem::storage::Element;

/// A borrowed or owned matrix, or a batch of them, in host memory.
#[derive(Clone, Debug)]
pub struct HostMatrix<'a> {
    bytes: Cow<'a, [u8]>,
    element: ElementType,
    layout: Layout,
    /// The int4 values or bits before each line's first element, in a subview that starts inside a byte.
    skipped: usize,
}

/// Sets element `index` of `line`, whose bits are all clear, to the low `bits`.
fn initialize_element(line: &mut [u8], element: ElementType, index: usize, bits: u64) {
    let (first_byte, shift) = (index * element.bits() / 8, index * element.bits() % 8);
    let shifted = ((bits & element.mask()) << shift).to_le_bytes();
    line[first_byte..][..element.size()].iter_mut().zip(shifted).for_each(|(byte, value)| *byte |= value);
}

impl<'a> HostMatrix<'a> {
    /// Borrows a dense row-major matrix.
    pub fn row_major<T: Element>(values: &'a [T], rows: usize, cols: usize) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), T::TYPE, Layout::row_major(rows, cols).packed(T::TYPE))
    }

    /// A matrix of any type and layout, over bytes that it borrows or owns.
    pub fn from_bytes(bytes: impl Into<Cow<'a, [u8]>>, element: ElementType, layout: Layout) -> Result<Self> {
        let bytes = bytes.into();
        layout.check_fits(element, 0, bytes.len() / element.size())?;
        Ok(Self { bytes, element, layout, skipped: 0 })
    }

    /// A dense row-major matrix of `value(row, col)`, each [encoded](ElementType::encode) as a result would be.
    pub fn from_fn(
        element: ElementType,
        rows: usize,
        cols: usize,
        value: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<Self> {
        Self::from_bits(element, Layout::row_major(rows, cols), |_, row, col| element.encode(value(row, col)))
    }

    /// Matrices of this shape and order, with no padding, whose elements have the low `bits(matrix, row, col)`.
    pub fn from_bits(
        element: ElementType,
        shape: Layout,
        bits: impl Fn(usize, usize, usize) -> u64 + Sync,
    ) -> Result<Self> {
        let mut result = Self::zeros(element, shape)?;
        let layout = result.layout;
        let lines = result.bytes.to_mut().chunks_mut((layout.leading * element.size()).max(1));
        let line_count = lines.len();
        parallel::try_for_each(lines.enumerate(), line_count, layout.width(), |(flat_line, bytes)| {
            let (matrix, line) = (flat_line / layout.lines(), flat_line % layout.lines());
            for index in 0..layout.width() {
                let (row, col) = if layout.order == Order::RowMajor { (line, index) } else { (index, line) };
                initialize_element(bytes, element, index, bits(matrix, row, col));
            }
            Ok(())
        })?;
        Ok(result)
    }

    /// Matrices of this shape and order, with no padding and all bits clear.
    pub(super) fn zeros(element: ElementType, shape: Layout) -> Result<Self> {
        let layout = shape.packed(element);
        let byte_count = layout.stored(element).span().unwrap_or(usize::MAX).saturating_mul(element.size());
        Self::from_bytes(allocate_vec(byte_count, 0)?, element, layout)
    }

    /// Sets `cols` of one row of a row-major result of [`zeros`](Self::zeros), once, to the low `bits` of each.
    pub(super) fn initialize(&mut self, matrix: usize, row: usize, cols: Range<usize>, bits: &[u64]) {
        fn write_units<const SIZE: usize>(line: &mut [u8], cols: Range<usize>, bits: &[u64]) {
            for (unit, bits) in line.as_chunks_mut::<SIZE>().0[cols].iter_mut().zip(bits) {
                unit.copy_from_slice(&bits.to_le_bytes()[..SIZE]);
            }
        }
        let line_offset = (matrix * self.layout.batch_stride + row * self.layout.leading) * self.element.size();
        let (element, line) = (self.element, &mut self.bytes.to_mut()[line_offset..]);
        match element.bits() {
            16 => write_units::<2>(line, cols, bits),
            32 => write_units::<4>(line, cols, bits),
            _ => cols.zip(bits).for_each(|(col, &bits)| initialize_element(line, element, col, bits)),
        }
    }

    /// A copy with no padding, in this order.
    pub fn to_dense(&self, order: Order) -> Result<HostMatrix<'static>> {
        HostMatrix::from_bits(self.element, Layout { order, ..self.layout }, |matrix, row, col| {
            self.bits(matrix, row, col)
        })
    }

    /// Copies the elements to the first rows of matrices in `bytes`, and leaves every other bit alone.
    pub fn copy_to(&self, bytes: &mut [u8], layout: Layout) -> Result<()> {
        let (element, to) = (self.element, Layout { rows: self.layout.rows.min(layout.rows), ..layout });
        layout.check_fits(element, 0, bytes.len() / element.size())?;
        self.shape().check("the matrix to copy", element, to)?;
        let is_same_order = self.layout.order == to.order && element.per_unit() == 1;
        let dense = (!is_same_order).then(|| self.to_dense(to.order)).transpose()?;
        let (source, bits) = (dense.as_ref().unwrap_or(self), to.width() * element.bits());
        for index in 0..if to.is_empty() { 0 } else { to.batch * to.lines() } {
            let start = |layout: Layout| {
                (index / to.lines() * layout.batch_stride + index % to.lines() * layout.leading) * element.size()
            };
            let (line, source_line) =
                (&mut bytes[start(to)..][..bits.div_ceil(8)], &source.bytes[start(source.layout)..]);
            line[..bits / 8].copy_from_slice(&source_line[..bits / 8]);
            line[bits / 8..]
                .iter_mut()
                .for_each(|shared| *shared = *shared & 0xFF << (bits % 8) | source_line[bits / 8]);
        }
        Ok(())
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The shape and strides.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The memory from the first element to the last.
    pub fn bytes(&self) -> &[u8] {
        let stored = self.layout.with_width(self.layout.width() + self.skipped).stored(self.element);
        &self.bytes[..stored.span().unwrap_or(0) * self.element.size()]
    }

    /// The elements, matrix by matrix and row by row. A row of int4 values or bits starts a new byte.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.shape().check("the matrix", T::TYPE, self.layout)?;
        let dense = self.to_dense(Order::RowMajor)?;
        let mut values = allocate_vec(dense.bytes().len() / size_of::<T>(), T::zeroed())?;
        bytemuck::cast_slice_mut(&mut values).copy_from_slice(dense.bytes());
        Ok(values)
    }

    /// The transpose, in the same memory.
    pub fn transposed(&self) -> HostMatrix<'_> {
        self.with_layout(self.layout.transposed())
    }

    pub(super) fn with_layout(&self, layout: Layout) -> HostMatrix<'_> {
        HostMatrix { bytes: self.bytes().into(), layout, ..*self }
    }

    /// Some rows and columns, in the same memory.
    pub fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Result<HostMatrix<'_>> {
        self.get_subview([0..self.layout.batch, rows, cols])
    }

    /// One matrix of the batch. A single matrix is each of them.
    pub fn matrix(&self, index: usize) -> Result<HostMatrix<'_>> {
        let index = if self.layout.batch == 1 { 0 } else { index };
        self.get_subview([index..index.saturating_add(1), 0..self.layout.rows, 0..self.layout.cols])
    }

    fn get_subview(&self, ranges: [Range<usize>; 3]) -> Result<HostMatrix<'_>> {
        let ((offset, index_in_unit), layout) = self.layout.part(self.element, ranges)?;
        let (skipped, per_unit) =
            (if layout.is_empty() { 0 } else { self.skipped + index_in_unit }, self.element.per_unit());
        let bytes = self.bytes[(offset + skipped / per_unit) * self.element.size()..].into();
        Ok(HostMatrix { bytes, layout, skipped: skipped % per_unit, ..*self })
    }

    /// An element's exact value, in the first matrix, or `None` outside the matrix.
    pub fn get(&self, row: usize, col: usize) -> Option<f64> {
        (self.layout.batch > 0 && row < self.layout.rows && col < self.layout.cols).then(|| self.get_value(row, col))
    }

    /// The element's bits are the low ones.
    pub(super) fn bits(&self, matrix: usize, row: usize, col: usize) -> u64 {
        let (unit, index_in_unit) = self.layout.locate(self.element, row, col);
        let (size, bit) = (self.element.size(), (self.skipped + index_in_unit) * self.element.bits());
        let bytes = &self.bytes[(matrix * self.layout.batch_stride + unit) * size + bit / 8..][..size];
        bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)) >> (bit % 8)
    }

    /// Calls `store(index, value)` for the elements of `cols` in one row. A single matrix serves the whole batch.
    pub(super) fn read_row(&self, matrix: usize, row: usize, cols: Range<usize>, mut store: impl FnMut(usize, f64)) {
        fn read_units<const SIZE: usize>(bytes: &[u8], stride: usize, count: usize, mut store: impl FnMut(usize, u64)) {
            for index in 0..count {
                let mut unit = [0; 8];
                unit[..SIZE].copy_from_slice(&bytes[index * stride * SIZE..][..SIZE]);
                store(index, u64::from_le_bytes(unit));
            }
        }
        let (element, matrix) = (self.element, matrix.min(self.layout.batch - 1));
        let first_unit = matrix * self.layout.batch_stride + self.layout.locate(element, row, cols.start).0;
        let (bytes, stride) = (&self.bytes[first_unit * element.size()..], self.layout.strides().1);
        // With a constant type, `decode` reduces to one or two instructions.
        if element == ElementType::Bf16 {
            return read_units::<2>(bytes, stride, cols.len(), |index, bits| {
                store(index, ElementType::Bf16.decode(bits))
            });
        }
        let mut decode = |index, bits| store(index, element.decode(bits));
        match element.bits() {
            8 => read_units::<1>(bytes, stride, cols.len(), decode),
            16 => read_units::<2>(bytes, stride, cols.len(), decode),
            32 => read_units::<4>(bytes, stride, cols.len(), decode),
            64 => read_units::<8>(bytes, stride, cols.len(), decode),
            _ => cols.enumerate().for_each(|(index, col)| decode(index, self.bits(matrix, row, col))),
        }
    }

    /// Converts `range` of one line of bf16, f16 or f32 values into `buffer`. It is inlined, so that the caller's
    /// instruction set vectorizes it. A single matrix serves the whole batch.
    #[inline(always)]
    pub(super) fn read_line<'b>(
        &self,
        matrix: usize,
        line: usize,
        range: Range<usize>,
        buffer: &'b mut [f32],
    ) -> &'b [f32] {
        let first = matrix.min(self.layout.batch - 1) * self.layout.batch_stride + line * self.layout.leading;
        let (bytes, values) = (&self.bytes[(first + range.start) * self.element.size()..], &mut buffer[..range.len()]);
        if self.element == ElementType::F32 {
            bytemuck::cast_slice_mut(values).copy_from_slice(&bytes[..4 * range.len()]);
        } else if self.element == ElementType::Bf16 {
            for (value, &unit) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(unit)) << 16);
            }
        } else {
            // `bytes` may be unaligned.
            let mut aligned = [f16::ZERO; 256];
            for (values, bytes) in values.chunks_mut(aligned.len()).zip(bytes.chunks(size_of_val(&aligned))) {
                let halves = &mut aligned[..values.len()];
                bytemuck::cast_slice_mut(halves).copy_from_slice(&bytes[..2 * values.len()]);
                halves.convert_to_f32_slice(values);
            }
        }
        values
    }

    pub(super) fn get_value(&self, row: usize, col: usize) -> f64 {
        self.element.decode(self.bits(0, row, col))
    }

    pub(super) fn shape(&self) -> Shape {
        Shape { element: self.element, layout: self.layout }
    }
}
