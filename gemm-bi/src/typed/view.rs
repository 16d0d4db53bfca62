//! Borrowed device matrices of a known element type.

use std::marker::PhantomData;
use std::ops::Range;

use crate::cuda::view as erased;
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result};
use crate::problem::layout::Layout;
use crate::problem::storage::Element;

/// A [`MatrixRef`](crate::MatrixRef) of `T`. `into` erases the type, and `try_from` checks it.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct MatrixRef<'a, T: Element>(pub(super) erased::MatrixRef<'a>, PhantomData<T>);

/// A [`MatrixMut`](crate::MatrixMut) of `T`. `into` erases the type, and `try_from` checks it.
#[derive(Debug)]
#[repr(transparent)]
pub struct MatrixMut<'a, T: Element>(pub(super) erased::MatrixMut<'a>, PhantomData<T>);

pub(super) fn check_element<T: Element>(operand: &'static str, actual: ElementType) -> Result<()> {
    (actual == T::TYPE).ok_or(Error::TypeMismatch { operand, given: actual, needed: T::TYPE })
}

macro_rules! define_view_methods {
    ($view:ident) => {
        impl<'a, T: Element> $view<'a, T> {
            /// `view` must hold `T`.
            pub(super) fn new(view: erased::$view<'a>) -> Self {
                Self(view, PhantomData)
            }

            /// The shape and strides.
            pub fn layout(&self) -> Layout {
                self.0.layout()
            }

            /// The transpose of each matrix, in the same memory.
            pub fn transposed(self) -> Self {
                Self::new(self.0.transposed())
            }

            /// Some of the batch's matrices.
            pub fn matrices(self, matrices: Range<usize>) -> Result<Self> {
                self.0.matrices(matrices).map(Self::new)
            }

            /// Some of the rows.
            pub fn rows(self, rows: Range<usize>) -> Result<Self> {
                self.0.rows(rows).map(Self::new)
            }

            /// Some of the columns.
            pub fn cols(self, cols: Range<usize>) -> Result<Self> {
                self.0.cols(cols).map(Self::new)
            }
        }

        impl<'a, T: Element> From<$view<'a, T>> for erased::$view<'a> {
            fn from(view: $view<'a, T>) -> Self {
                view.0
            }
        }

        impl<'a, T: Element> TryFrom<erased::$view<'a>> for $view<'a, T> {
            type Error = Error;

            fn try_from(view: erased::$view<'a>) -> Result<Self> {
                check_element::<T>("the view", view.element()).map(|()| Self::new(view))
            }
        }
    };
}

define_view_methods!(MatrixRef);
define_view_methods!(MatrixMut);

impl<T: Element> MatrixMut<'_, T> {
    /// The rows before `row`, and the rest, which can be written independently.
    pub fn split_at_row(self, row: usize) -> Result<(Self, Self)> {
        self.0.split_at_row(row).map(|(first, second)| (Self::new(first), Self::new(second)))
    }

    /// The same view, for one call.
    pub fn reborrow(&mut self) -> MatrixMut<'_, T> {
        MatrixMut::new(self.0.reborrow())
    }

    /// The same matrix, for reading.
    pub fn as_ref(&self) -> MatrixRef<'_, T> {
        MatrixRef::new(self.0.as_ref())
    }
}
