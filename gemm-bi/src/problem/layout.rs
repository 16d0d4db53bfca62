//! Matrix layouts: extents, major order and strides.

use std::fmt;
use std::ops::Range;

use super::element::ElementType;
use super::error::{Error, Result};

/// The major order: which index is contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// Each row is contiguous.
    RowMajor,
    /// Each column is contiguous.
    ColMajor,
}

impl Order {
    /// The order of the transpose.
    pub const fn flipped(self) -> Self {
        match self {
            Self::RowMajor => Self::ColMajor,
            Self::ColMajor => Self::RowMajor,
        }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(if *self == Self::RowMajor { "row-major" } else { "column-major" })
    }
}

/// The shape and strides of a matrix, or of a batch of them. A *line* is the elements at one outer index: a row if it
/// is row-major, else a column.
///
/// With int4 values and bits, every line starts on a byte, and the two strides count bytes: see
/// [`packed`](Self::packed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
    /// Which of them are contiguous.
    pub order: Order,
    /// The leading dimension: elements from one line to the next. An input's lines may overlap; 0 repeats one line.
    pub leading: usize,
    /// The number of matrices.
    pub batch: usize,
    /// Elements from one matrix to the next. An input's matrices may overlap; 0 repeats one matrix.
    pub batch_stride: usize,
}

impl Layout {
    /// A matrix with no padding.
    pub const fn dense(rows: usize, cols: usize, order: Order) -> Self {
        let leading = if matches!(order, Order::RowMajor) { cols } else { rows };
        Self { rows, cols, order, leading, batch: 1, batch_stride: 0 }
    }

    /// A row-major matrix with no padding.
    pub const fn row_major(rows: usize, cols: usize) -> Self {
        Self::dense(rows, cols, Order::RowMajor)
    }

    /// The same shape with no padding, for this type. Only for int4 values and bits does that differ from `dense`.
    pub const fn packed(self, element: ElementType) -> Self {
        self.with_leading(self.width().div_ceil(element.per_unit())).with_batch(self.batch)
    }

    /// The same memory as a matrix of this type's [units](ElementType::size).
    pub const fn stored(self, element: ElementType) -> Self {
        self.with_width(self.width().div_ceil(element.per_unit()))
    }

    pub(crate) const fn with_width(self, width: usize) -> Self {
        if matches!(self.order, Order::RowMajor) { Self { cols: width, ..self } } else { Self { rows: width, ..self } }
    }

    /// The same with another leading dimension.
    pub const fn with_leading(self, leading: usize) -> Self {
        Self { leading, ..self }
    }

    /// `batch` such matrices, each of which starts where the one before would have its next line.
    pub const fn with_batch(self, batch: usize) -> Self {
        Self { batch, batch_stride: if batch > 1 { self.lines().saturating_mul(self.leading) } else { 0 }, ..self }
    }

    /// The same with another distance between the matrices.
    pub const fn with_batch_stride(self, batch_stride: usize) -> Self {
        Self { batch_stride, ..self }
    }

    /// The same memory, with each matrix read as its transpose.
    pub const fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, order: self.order.flipped(), ..self }
    }

    /// The outer extent: the number of lines.
    pub const fn lines(&self) -> usize {
        if matches!(self.order, Order::RowMajor) { self.rows } else { self.cols }
    }

    /// The inner, contiguous extent: the elements in a line.
    pub const fn width(&self) -> usize {
        if matches!(self.order, Order::RowMajor) { self.cols } else { self.rows }
    }

    /// Whether there are no elements.
    pub const fn is_empty(&self) -> bool {
        self.rows == 0 || self.cols == 0 || self.batch == 0
    }

    /// Elements from one row to the next, and from one column to the next.
    pub const fn strides(&self) -> (usize, usize) {
        if matches!(self.order, Order::RowMajor) { (self.leading, 1) } else { (1, self.leading) }
    }

    /// Elements from the first to just past the last, or `None` if that overflows.
    pub fn span(&self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let last_matrix = (self.batch - 1).checked_mul(self.batch_stride)?;
        (self.lines() - 1).checked_mul(self.leading)?.checked_add(self.width())?.checked_add(last_matrix)
    }

    /// Whether the batch is one matrix, which may be broadcast.
    pub(crate) const fn is_broadcast(&self) -> bool {
        self.batch <= 1 || self.batch_stride == 0
    }

    /// The unit that holds an element, and the element's index in that unit.
    pub(crate) fn locate(&self, element: ElementType, row: usize, col: usize) -> (usize, usize) {
        let (outer, inner) = if self.order == Order::RowMajor { (row, col) } else { (col, row) };
        (outer * self.leading + inner / element.per_unit(), inner % element.per_unit())
    }

    /// The same elements described in `order`. Only empty matrices, and vectors of whole units, have both orders.
    pub(crate) fn in_order(self, element: ElementType, order: Order) -> Option<Self> {
        let contiguous_vector = self.lines() == 1 || self.width() == 1 && self.leading == 1;
        if contiguous_vector && element.per_unit() == 1 || self.is_empty() {
            Some(Self {
                batch: self.batch,
                batch_stride: self.batch_stride,
                ..Self::dense(self.rows, self.cols, order)
            })
        } else {
            (self.order == order).then_some(self)
        }
    }

    /// The [location](Self::locate) and layout of a subview of some matrices, rows and columns. An empty subview is at
    /// 0.
    pub(crate) fn part(
        self,
        element: ElementType,
        [batch, rows, cols]: [Range<usize>; 3],
    ) -> Result<((usize, usize), Self)> {
        for (name, range, extent) in [
            ("the range of matrices", &batch, self.batch),
            ("the range of rows", &rows, self.rows),
            ("the range of columns", &cols, self.cols),
        ] {
            if range.start > range.end || range.end > extent {
                return Err(Error::invalid(name, format_args!("{range:?}"), format_args!("within 0..{extent}")));
            }
        }
        let part = Self { batch: batch.len(), rows: rows.len(), cols: cols.len(), ..self };
        if part.is_empty() {
            return Ok(((0, 0), part));
        }
        let (unit, index_in_unit) = self.locate(element, rows.start, cols.start);
        Ok(((batch.start * self.batch_stride + unit, index_in_unit), part))
    }

    /// Checks that the matrix, `offset` units in, lies within `available` units.
    pub(crate) fn check_fits(&self, element: ElementType, offset: usize, available: usize) -> Result<()> {
        let unit = if element.per_unit() > 1 { "byte" } else { "element" };
        match self.stored(element).span().and_then(|span| span.checked_add(offset)) {
            Some(end) if end <= available => Ok(()),
            _ => Err(Error::invalid(
                "the view",
                format_args!("{self} at {unit} {offset}"),
                format_args!("within the {available} {unit}s that there are"),
            )),
        }
    }

    /// Checks that no two elements share memory. Matrices may interleave, as attention heads do.
    pub(crate) fn check_writable(&self, element: ElementType) -> Result<()> {
        let (stored, width) = (self.stored(element), self.stored(element).width());
        if self.lines() > 1 && self.leading < width {
            let expected = format_args!("laid out with a leading dimension of at least {width}");
            return Err(Error::invalid("the output view", self, expected));
        }
        if self.batch <= 1 || self.is_empty() {
            return Ok(());
        }
        let matrix_span = Self { batch: 1, ..stored }.span().unwrap_or(usize::MAX);
        let interleaved_width = (self.batch - 1).saturating_mul(self.batch_stride).saturating_add(width);
        if self.batch_stride < matrix_span && (self.batch_stride < width || self.leading < interleaved_width) {
            let expected = format_args!(
                "laid out with a batch stride of at least {matrix_span}, or one that interleaves the matrices"
            );
            return Err(Error::invalid("the output view", self, expected));
        }
        Ok(())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} × {}, {} with leading dimension {}", self.rows, self.cols, self.order, self.leading)?;
        if self.batch != 1 {
            write!(out, ", in a batch of {} with stride {}", self.batch, self.batch_stride)?;
        }
        Ok(())
    }
}
