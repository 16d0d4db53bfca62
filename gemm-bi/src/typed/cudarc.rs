//! Typed views of cudarc's slices.

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::view::{MatrixMut, MatrixRef};
use crate::cuda::cudarc::Scope;
use crate::problem::error::Result;
use crate::problem::layout::Layout;
use crate::problem::storage::Element;

impl<'env> Scope<'env> {
    /// [`view`](Self::view), for [typed calls](crate::typed).
    pub fn typed_view<T: Element>(&self, slice: &'env impl DevicePtr<T>, layout: Layout) -> Result<MatrixRef<'_, T>> {
        self.view(slice, layout).map(MatrixRef::new)
    }

    /// [`view_mut`](Self::view_mut), for [typed calls](crate::typed).
    pub fn typed_view_mut<T: Element>(
        &self,
        slice: &'env mut impl DevicePtrMut<T>,
        layout: Layout,
    ) -> Result<MatrixMut<'_, T>> {
        self.view_mut(slice, layout).map(MatrixMut::new)
    }
}
