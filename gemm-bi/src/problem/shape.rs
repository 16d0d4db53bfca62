//! A matrix's type and layout, without its memory.

use super::element::ElementType;
use super::error::{Error, Result};
use super::layout::{Layout, Order};

/// The properties of a matrix that validation needs.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub element: ElementType,
    pub layout: Layout,
}

impl Shape {
    pub fn check(self, operand: &'static str, element: ElementType, expected: Layout) -> Result<()> {
        if self.element != element {
            return Err(Error::TypeMismatch { operand, given: self.element, needed: element });
        }
        let size = |layout: Layout| (layout.batch, layout.rows, layout.cols);
        let describe = |(batch, rows, cols)| match batch {
            1 => format!("{rows} × {cols}"),
            _ => format!("a batch of {batch}, each {rows} × {cols}"),
        };
        if size(self.layout) != size(expected) {
            return Err(Error::invalid(operand, describe(size(self.layout)), describe(size(expected))));
        }
        Ok(())
    }

    /// The same for an input, where one matrix may be broadcast over the batch.
    pub fn check_input(self, operand: &'static str, element: ElementType, expected: Layout) -> Result<()> {
        self.check(operand, element, if self.layout.batch == 1 { expected.with_batch(1) } else { expected })
    }

    pub fn in_order(self, operand: &'static str, order: Order) -> Result<Layout> {
        self.layout.in_order(self.element, order).ok_or_else(|| Error::invalid(operand, self.layout.order, order))
    }
}
