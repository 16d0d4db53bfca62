//! NumPy-style GEMMs on typed arrays.

use std::marker::PhantomData;

use super::math::Supports;
use super::view::{MatrixMut, MatrixRef};
use crate::cuda::stream::Stream;
use crate::ops::matmul as erased;
use crate::problem::error::Result;
use crate::problem::math::MathMode;
use crate::problem::storage::Element;

/// An [`ArrayRef`](crate::ArrayRef) of `T`.
#[derive(Clone, Debug)]
#[repr(transparent)]
pub struct ArrayRef<'a, T: Element>(erased::ArrayRef<'a>, PhantomData<T>);

impl<'a, T: Element> ArrayRef<'a, T> {
    /// An array within `memory`, which is one contiguous row. The strides count elements, and one of the last two is 1.
    pub fn new(memory: MatrixRef<'a, T>, shape: &[usize], strides: &[usize]) -> Result<Self> {
        erased::ArrayRef::new(memory.0, shape, strides).map(Self::from_erased)
    }

    /// `array` must hold `T`.
    pub(super) fn from_erased(array: erased::ArrayRef<'a>) -> Self {
        Self(array, PhantomData)
    }

    /// Its extents.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The same memory with the last two dimensions exchanged.
    pub fn transposed(self) -> Self {
        Self::from_erased(self.0.transposed())
    }
}

impl<'a, T: Element> From<ArrayRef<'a, T>> for erased::ArrayRef<'a> {
    fn from(array: ArrayRef<'a, T>) -> Self {
        array.0
    }
}

/// Enqueues [`D = A·B + C`](crate::matmul) in the mode `M`, on arrays whose shapes broadcast.
pub fn matmul<M: Supports<A, B, D>, A: Element, B: Element, D: Element>(
    stream: &Stream,
    _math: M,
    a: &ArrayRef<'_, A>,
    b: &ArrayRef<'_, B>,
    c: Option<&ArrayRef<'_, D>>,
    d: MatrixMut<'_, D>,
) -> Result<()> {
    erased::matmul(stream, M::MODE.unwrap_or(MathMode::default_for(A::TYPE)), &a.0, &b.0, c.map(|c| &c.0), d.0)
}
