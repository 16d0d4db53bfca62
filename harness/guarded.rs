//! Device matrices with poisoned guard bands.

use anyhow::{Result, bail};
use gemm_bi::reference::HostMatrix;
use gemm_bi::{DeviceBuffer, ElementType, Layout, MatrixMut, MatrixRef, Order, Stream};
use gemm_bi_capi::bindings::gemm_bi_matrix;

/// The fill byte. In every float type it gives a NaN other than the one that gemm-bi writes.
pub const POISON: u8 = 0xFF;

/// The offset and strides of a matrix in its buffer, in storage units of its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The length of the guard band before the matrix, and of the one after it.
    pub guard: usize,
    /// The leading dimension is rounded up to a multiple of this.
    pub leading_multiple: usize,
    /// Added to the leading dimension after the rounding.
    pub padding: usize,
    /// Added to the batch stride.
    pub batch_padding: usize,
}

impl Placement {
    /// No padding and no guard bands, so that a memory checker detects any out-of-bounds access.
    pub const DENSE: Self = Self { guard: 0, leading_multiple: 1, padding: 0, batch_padding: 0 };
    /// An aligned leading dimension, and a buffer that ends at the last element, possibly inside a vector.
    pub const UNGUARDED: Self = Self { leading_multiple: 16, ..Self::DENSE };
    /// Guard bands and padding on every side, with all strides aligned.
    pub const ALIGNED: Self = Self { guard: 512, leading_multiple: 16, padding: 16, batch_padding: 16 };
    /// Like `ALIGNED`, offset by one element.
    pub const MISALIGNED: Self = Self { guard: 513, ..Self::ALIGNED };
    /// An aligned base address, but an odd leading dimension.
    pub const ODD_STRIDE: Self = Self { padding: 1, ..Self::ALIGNED };
    /// A leading dimension that is aligned to only two elements.
    pub const EVEN_STRIDE: Self = Self { padding: 2, ..Self::ALIGNED };
    /// Only the first matrix of a batch is aligned.
    pub const ODD_BATCH_STRIDE: Self = Self { batch_padding: 1, ..Self::ALIGNED };

    /// Applies the placement's strides to a `dense` layout.
    pub fn get_layout(&self, element: ElementType, dense: Layout) -> Layout {
        let dense = dense.packed(element);
        let layout = dense.with_leading(dense.leading.next_multiple_of(self.leading_multiple) + self.padding);
        layout.with_batch_stride(layout.lines() * layout.leading + self.batch_padding)
    }
}

/// A matrix that owns its buffer.
#[derive(Debug)]
pub struct GuardedMatrix {
    /// The matrix, its padding and its guard bands.
    pub buffer: DeviceBuffer<u8>,
    element: ElementType,
    guard: usize,
    layout: Layout,
}

impl GuardedMatrix {
    /// Allocates a matrix that is filled with poison.
    pub fn poisoned(stream: &Stream, element: ElementType, dense: Layout, placement: Placement) -> Result<Self> {
        let layout = placement.get_layout(element, dense);
        let len = layout.stored(element).span().unwrap_or(usize::MAX) + 2 * placement.guard;
        let mut buffer = DeviceBuffer::zeros(stream, len * element.size())?;
        buffer.fill_bytes(stream, POISON)?;
        Ok(Self { buffer, element, guard: placement.guard, layout })
    }

    /// Uploads `matrix` in this `order`.
    pub fn new(stream: &Stream, matrix: &HostMatrix<'_>, order: Order, placement: Placement) -> Result<Self> {
        let dense = Layout::dense(matrix.layout().rows, matrix.layout().cols, order).with_batch(matrix.layout().batch);
        let mut guarded = Self::poisoned(stream, matrix.element(), dense, placement)?;
        guarded.set_matrix(stream, matrix)?;
        Ok(guarded)
    }

    /// Overwrites the matrix, and restores the poison around it.
    pub fn set_matrix(&mut self, stream: &Stream, matrix: &HostMatrix<'_>) -> Result<()> {
        let image = self.build_buffer_image(matrix);
        Ok(self.buffer.write(stream, 0, &image)?)
    }

    /// A read-only view of the matrix.
    pub fn view(&self) -> MatrixRef<'_> {
        self.buffer.view_as(self.element, self.guard, self.layout).expect("the buffer was sized for the layout")
    }

    /// A mutable view of the matrix.
    pub fn view_mut(&mut self) -> MatrixMut<'_> {
        self.buffer.view_as_mut(self.element, self.guard, self.layout).expect("the buffer was sized for the layout")
    }

    /// Describes the matrix for C. The buffer must have been used only on `stream`.
    pub fn to_c(&self, stream: &Stream) -> Result<gemm_bi_matrix> {
        let data = self.buffer.ptr_on(stream)?.wrapping_add(self.guard * self.element.size());
        Ok(gemm_bi_matrix::new(data.cast(), self.element, self.layout))
    }

    /// Downloads the matrix as dense and row-major.
    pub fn download(&self, stream: &Stream) -> Result<HostMatrix<'static>> {
        let bytes = self.buffer.to_vec(stream)?;
        Ok(HostMatrix::from_bytes(&bytes[self.guard * self.element.size()..], self.element, self.layout)?
            .to_dense(Order::RowMajor)?)
    }

    /// Compares the matrix with `expected` bitwise, and checks that the poison around it is intact.
    pub fn verify(&self, stream: &Stream, expected: &HostMatrix<'_>) -> Result<()> {
        let (actual_bytes, expected_bytes, size) =
            (self.buffer.to_vec(stream)?, self.build_buffer_image(expected), self.element.size());
        if actual_bytes == expected_bytes {
            return Ok(());
        }
        let pairs = actual_bytes.chunks(size).zip(expected_bytes.chunks(size)).enumerate();
        let mismatches: Vec<_> =
            pairs.filter(|(_, (actual_bytes, expected_bytes))| actual_bytes != expected_bytes).collect();
        let format_hex = |bytes: &[u8]| bytes.iter().rev().map(|byte| format!("{byte:02x}")).collect::<String>();
        let (index, (actual_bytes, expected_bytes)) = mismatches[0];
        let (index, leading) = (index as isize - self.guard as isize, self.layout.leading.max(1) as isize);
        bail!(
            "{} elements differ; the first, at outer index {} and contiguous index {}, is {}, expected {}",
            mismatches.len(),
            index.div_euclid(leading),
            index.rem_euclid(leading),
            format_hex(actual_bytes),
            format_hex(expected_bytes)
        )
    }

    fn build_buffer_image(&self, matrix: &HostMatrix<'_>) -> Vec<u8> {
        assert_eq!(
            (matrix.layout().batch, matrix.layout().rows, matrix.layout().cols, matrix.element()),
            (self.layout.batch, self.layout.rows, self.layout.cols, self.element)
        );
        let mut image = vec![POISON; self.buffer.len()];
        matrix
            .copy_to(&mut image[self.guard * self.element.size()..], self.layout)
            .expect("the buffer was sized for the layout");
        image
    }
}
