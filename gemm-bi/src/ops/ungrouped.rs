//! The rows of a grouped GEMM's output that no group covers.

use gemm_bi_sys as sys;

use crate::cuda::allocation::Access;
use crate::cuda::stream::Stream;
use crate::cuda::view::{MatrixMut, MatrixRef};
use crate::problem::element::ElementType;
use crate::problem::error::{Error, Result, check};
use crate::problem::layout::Layout;

/// Enqueues the zeroing of the rows of `d` past the last group, which a GEMM with these
/// [`offsets`](crate::Output::offsets) leaves as they were. `d` is one dense, row-major matrix.
pub fn zero_ungrouped_rows(stream: &Stream, offsets: MatrixRef<'_>, d: MatrixMut<'_>) -> Result<()> {
    let (offsets, d) = (offsets.0, d.0);
    let count = offsets.layout.rows.saturating_mul(offsets.layout.cols);
    let offsets = offsets.validate("the row of offsets", ElementType::I32, Layout::row_major(1, count))?;
    let d = d.validate("D", d.element, Layout::row_major(d.layout.rows, d.layout.cols))?;
    if d.layout.is_empty() {
        return Ok(());
    }
    let width = d.layout.stored(d.element).width();
    if d.layout.rows > 1 && d.layout.leading != width {
        return Err(Error::invalid("D", d.layout, "rows with no gaps between them"));
    }
    let to_count = |name, value: usize| {
        i32::try_from(value).map(i32::cast_unsigned).map_err(|_| Error::invalid(name, value, "at most 2147483647"))
    };
    let groups = sys::gbi_groups {
        ends: offsets.memory.as_ptr().cast(),
        count: to_count("the number of groups", count)?,
        limit: to_count("the number of rows", d.layout.rows)?,
        ..Default::default()
    };
    let (device, row_bytes) = (stream.device().info(), (width * d.element.size()) as u64);
    let queue = sys::gbi_queue { uses_pdl: device.sm90_kernels, ..stream.get_queue() };
    stream.submit([(offsets.memory, Access::Read), (d.memory, Access::Write)], || {
        // SAFETY: the kernel reads the offsets and, for any values of them, writes only within D. The stream has
        // acquired both.
        let status =
            unsafe { sys::gbi_launch_zero_tail_rows(&queue, d.memory.as_ptr(), row_bytes, &groups, device.sm_count) };
        check("launch the kernel that zeroes rows", status)
    })
}
