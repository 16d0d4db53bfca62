//! Borrowed device memory.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use super::allocation::Allocation;
use super::timeline::Timeline;
use crate::problem::alignment::WORKSPACE_ALIGNMENT;
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::layout::{Layout, Order};
use crate::problem::shape::Shape;

/// What keeps the memory valid while enqueued work uses it.
#[derive(Clone, Copy, Debug)]
enum Owner<'a> {
    Allocation(&'a Arc<Allocation>),
    /// It is valid for work that is enqueued on this stream, during the borrow.
    Stream(&'a Timeline),
    Caller,
}

/// A device address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory<'a> {
    pub address: usize,
    owner: Owner<'a>,
}

fn create_wrong_stream_error() -> Error {
    Error::unsupported(
        "taking a view that was lent to one stream to another, to a graph or to a list",
        "use it in calls on that stream",
    )
}

impl<'a> Memory<'a> {
    pub(super) fn owned(allocation: &'a Arc<Allocation>) -> Self {
        Self { address: allocation.data() as usize, owner: Owner::Allocation(allocation) }
    }

    pub(super) fn borrowed_on(stream: &'a Timeline, address: usize) -> Self {
        Self { address, owner: Owner::Stream(stream) }
    }

    fn foreign(address: usize) -> Self {
        Self { address, owner: Owner::Caller }
    }

    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address + bytes, ..self }
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.address as *mut c_void
    }

    /// The allocation to track, if any, for work on `stream`; or on any stream later, if that is `None`.
    pub(super) fn get_allocation(&self, stream: Option<&Timeline>) -> Result<Option<&'a Arc<Allocation>>> {
        match self.owner {
            Owner::Allocation(allocation) => Ok(Some(allocation)),
            Owner::Stream(lender) if !stream.is_some_and(|stream| std::ptr::eq(lender, stream)) => {
                Err(create_wrong_stream_error())
            }
            _ => Ok(None),
        }
    }
}

/// A matrix whose elements all lie inside its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View<'a> {
    pub memory: Memory<'a>,
    pub element: ElementType,
    pub layout: Layout,
}

impl<'a> View<'a> {
    fn foreign(data: *const c_void, element: ElementType, layout: Layout) -> Result<Self> {
        let address = data as usize;
        if !address.is_multiple_of(element.size()) || data.is_null() && !layout.is_empty() {
            let expected = format_args!("a device address that is a multiple of {}", element.size());
            return Err(Error::invalid("the view's address", format_args!("{data:?}"), expected));
        }
        layout.check_fits(element, 0, (isize::MAX as usize).saturating_sub(address) / element.size())?;
        Ok(Self { memory: Memory::foreign(address), element, layout })
    }

    pub fn shape(&self) -> Shape {
        Shape { element: self.element, layout: self.layout }
    }

    /// Checks the view against `dense`, and describes it in that order.
    pub fn validate(self, operand: &'static str, element: ElementType, dense: Layout) -> Result<Self> {
        self.shape().check(operand, element, dense)?;
        Ok(Self { layout: self.shape().in_order(operand, dense.order)?, ..self })
    }

    /// The same for an input, where one matrix may be broadcast over the batch.
    pub fn validate_input(self, operand: &'static str, element: ElementType, dense: Layout) -> Result<Self> {
        self.shape().check_input(operand, element, dense)?;
        Ok(Self { layout: self.shape().in_order(operand, dense.order)?, ..self })
    }

    /// Checks that it is a contiguous row of at least `min_bytes` u8, at a multiple of `alignment`.
    pub fn validate_bytes(self, operand: &'static str, min_bytes: usize, alignment: usize) -> Result<Memory<'a>> {
        let bytes = self.validate(operand, ElementType::U8, Layout::row_major(1, self.layout.cols))?;
        let (length, address) = (bytes.layout.cols, bytes.memory.address);
        if length < min_bytes || !address.is_multiple_of(alignment) {
            let expected = format_args!("at least {min_bytes} bytes at a multiple of {alignment}");
            return Err(Error::invalid(operand, format_args!("{length} bytes at {address:#x}"), expected));
        }
        Ok(bytes.memory)
    }

    pub fn transposed(self) -> Self {
        Self { layout: self.layout.transposed(), ..self }
    }

    pub fn part(self, batch: Range<usize>, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let start = if self.layout.order == Order::RowMajor { cols.start } else { rows.start };
        let ((offset, index_in_unit), layout) = self.layout.part(self.element, [batch, rows, cols])?;
        if index_in_unit > 0 {
            let expected = format_args!(
                "a multiple of {}, so that {} lines start on a byte",
                self.element.per_unit(),
                self.element
            );
            return Err(Error::invalid("the start of the range", start, expected));
        }
        Ok(Self { memory: self.memory.offset(offset * self.element.size()), layout, ..self })
    }
}

/// A matrix on the GPU, or a batch of them, that a call reads.
#[derive(Clone, Copy, Debug)]
pub struct MatrixRef<'a>(pub(crate) View<'a>);

/// A matrix on the GPU, or a batch of them, that a call writes.
#[derive(Debug)]
pub struct MatrixMut<'a>(pub(crate) View<'a>);

macro_rules! view_methods {
    ($view:ident) => {
        impl $view<'_> {
            /// The type of the elements.
            pub fn element(&self) -> ElementType {
                self.0.element
            }

            /// The shape and strides.
            pub fn layout(&self) -> Layout {
                self.0.layout
            }

            /// The transpose of each matrix, in the same memory.
            pub fn transposed(self) -> Self {
                Self(self.0.transposed())
            }

            /// Some of the batch's matrices.
            pub fn matrices(self, matrices: Range<usize>) -> Result<Self> {
                self.0.part(matrices, 0..self.0.layout.rows, 0..self.0.layout.cols).map(Self)
            }

            /// Some of the rows.
            pub fn rows(self, rows: Range<usize>) -> Result<Self> {
                self.0.part(0..self.0.layout.batch, rows, 0..self.0.layout.cols).map(Self)
            }

            /// Some of the columns.
            pub fn cols(self, cols: Range<usize>) -> Result<Self> {
                self.0.part(0..self.0.layout.batch, 0..self.0.layout.rows, cols).map(Self)
            }
        }
    };
}

view_methods!(MatrixRef);
view_methods!(MatrixMut);

impl MatrixRef<'_> {
    /// A view of the caller's memory.
    ///
    /// # Safety
    ///
    /// The matrix must be memory that the stream's GPU can read. It must stay valid, and not be written,
    /// until the work that uses the view has finished.
    pub unsafe fn from_raw(data: *const c_void, element: ElementType, layout: Layout) -> Result<Self> {
        View::foreign(data, element, layout).map(Self)
    }
}

impl MatrixMut<'_> {
    /// A view of the caller's memory.
    ///
    /// # Safety
    ///
    /// The matrix must be memory that the stream's GPU can write. It must stay valid, and not be used
    /// in any other way, until the work that uses the view has finished.
    pub unsafe fn from_raw(data: *mut c_void, element: ElementType, layout: Layout) -> Result<Self> {
        layout.check_writable(element)?;
        View::foreign(data, element, layout).map(Self)
    }

    /// The rows before `row`, and the rest, which can be written independently.
    pub fn split_at_row(self, row: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0).rows(0..row)?, Self(self.0).rows(row..self.0.layout.rows)?))
    }

    /// The same view, for one call.
    pub fn reborrow(&mut self) -> MatrixMut<'_> {
        MatrixMut(self.0)
    }

    /// The same matrix, for reading.
    pub fn as_ref(&self) -> MatrixRef<'_> {
        MatrixRef(self.0)
    }
}

/// Scratch memory for one call. It affects speed, and never changes a bit of the result.
#[derive(Debug)]
pub struct Workspace<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) bytes: usize,
}

impl<'a> Workspace<'a> {
    /// What the address must be a multiple of.
    pub const ALIGNMENT: usize = WORKSPACE_ALIGNMENT;

    /// The caller's memory as a workspace.
    ///
    /// # Safety
    ///
    /// As for [`MatrixMut::from_raw`], over `bytes` bytes.
    pub unsafe fn from_raw(data: *mut c_void, bytes: usize) -> Result<Self> {
        Self::new(Memory::foreign(data as usize), bytes)
    }

    pub(super) fn new(memory: Memory<'a>, bytes: usize) -> Result<Self> {
        let address = memory.address;
        if !address.is_multiple_of(Self::ALIGNMENT) || address == 0 && bytes > 0 {
            let expected = format_args!("a device address that is a multiple of {}", Self::ALIGNMENT);
            return Err(Error::invalid("the workspace's address", format_args!("{address:#x}"), expected));
        }
        Layout::row_major(1, bytes).check_fits(ElementType::U8, 0, (isize::MAX as usize).saturating_sub(address))?;
        Ok(Self { memory, bytes })
    }
}
