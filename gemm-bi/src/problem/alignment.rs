//! The strides and alignment that vector loads and TMA require.

use super::element::ElementType;
use super::layout::Layout;
use super::shape::Shape;

/// The alignment that TMA and 16-byte `cp.async` require of an address and a stride.
pub(crate) const VECTOR_BYTES: usize = 16;

/// The outer stride in bytes. An outer extent of 1 has no stride, so it gets an aligned one.
pub(crate) fn get_stride_bytes(Shape { element, layout }: Shape) -> usize {
    if layout.lines() > 1 {
        layout.leading * element.size()
    } else {
        (layout.stored(element).width() * element.size()).next_multiple_of(VECTOR_BYTES)
    }
}

/// The bytes between a batch's matrices.
pub(crate) fn get_batch_bytes(Shape { element, layout }: Shape) -> usize {
    if layout.is_broadcast() { 0 } else { layout.batch_stride * element.size() }
}

/// Whether TMA can read the matrix in place.
pub(crate) fn is_aligned(address: usize, shape: Shape) -> bool {
    if shape.layout.is_empty() {
        return true;
    }
    let (stride, batch_stride) = (get_stride_bytes(shape), get_batch_bytes(shape));
    (address | stride | batch_stride).is_multiple_of(VECTOR_BYTES)
        && (shape.layout.stored(shape.element).width() * shape.element.size()..1 << 40).contains(&stride)
        && batch_stride < 1 << 40
}

/// Pads the leading dimension to whole cache lines, or to whole vectors if that would be mostly padding.
pub(crate) fn pad_layout(element: ElementType, dense: Layout) -> Shape {
    let (width, size) = (dense.stored(element).width(), element.size());
    let alignment = if width.saturating_mul(size) >= 1024 { 128 } else { VECTOR_BYTES };
    let leading = width.checked_next_multiple_of(alignment / size).unwrap_or(usize::MAX);
    Shape { element, layout: dense.with_leading(leading).with_batch(dense.batch) }
}

/// The alignment of the workspace, and of each allocation within it.
pub(crate) const WORKSPACE_ALIGNMENT: usize = 256;

/// The largest power of two, up to 16, that divides both.
pub(crate) fn get_alignment(address: usize, stride_bytes: usize) -> usize {
    (address | stride_bytes | VECTOR_BYTES).isolate_lowest_one()
}
