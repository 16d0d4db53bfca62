//! Conversion of the caller's matrices to views.

use std::ffi::{c_int, c_void};

use gemm_bi::{ElementType, Error, Input, Layout, MatrixMut, MatrixRef, Order, Output, Result};

use crate::bindings::*;
use crate::boundary::{self, invalid_argument, read, run_ffi_call, write};
use crate::enums::Enum;
use crate::versioned::{Versioned, write_sized};

impl gemm_bi_matrix {
    /// Describes the matrix at `data`.
    pub fn new(data: *const c_void, element: ElementType, layout: Layout) -> Self {
        let Layout { rows, cols, order, leading, batch, batch_stride } = layout;
        Self { data, type_: element.to_c(), order: order.to_c(), rows, cols, leading, batch, batch_stride }
    }

    pub(crate) fn if_present(&self) -> Option<&Self> {
        (self.type_ != GEMM_BI_NONE).then_some(self)
    }

    /// Calls `build` with the element type and layout, and adds the matrix's `name` to its errors.
    pub(crate) fn with_layout<T>(
        &self,
        name: &'static str,
        build: impl FnOnce(ElementType, Layout) -> Result<T>,
    ) -> Result<T> {
        let Self { rows, cols, leading, batch, batch_stride, .. } =
            *self.if_present().ok_or_else(|| invalid_argument(name, "absent", "present"))?;
        let try_build = || {
            let layout =
                Layout { rows, cols, order: Enum::from_c("its order", self.order)?, leading, batch, batch_stride };
            build(Enum::from_c("its type", self.type_)?, layout)
        };
        try_build().map_err(|error| match error {
            Error::InvalidProblem { operand, given: actual, needed: expected } => {
                invalid_argument(name, format_args!("wrong: {operand} is {actual}"), expected)
            }
            other => other,
        })
    }

    pub(crate) unsafe fn view<'a>(&self, name: &'static str) -> Result<MatrixRef<'a>> {
        // SAFETY: the caller keeps the memory valid until the work completes.
        self.with_layout(name, |element, layout| unsafe { MatrixRef::from_raw(self.data, element, layout) })
    }

    pub(crate) unsafe fn view_mut<'a>(&self, name: &'static str) -> Result<MatrixMut<'a>> {
        // SAFETY: the caller keeps the memory valid, and does not access it, until the work completes.
        self.with_layout(name, |element, layout| unsafe { MatrixMut::from_raw(self.data.cast_mut(), element, layout) })
    }

    pub(crate) unsafe fn view_if_present<'a>(&self, name: &'static str) -> Result<Option<MatrixRef<'a>>> {
        // SAFETY: as for `view`.
        self.if_present().map(|matrix| unsafe { matrix.view(name) }).transpose()
    }
}

impl gemm_bi_operands {
    pub(crate) unsafe fn view_inputs<'a>(&self) -> Result<[Input<'a>; 2]> {
        let build_input = |(name, matrix, addressing): (_, &gemm_bi_matrix, &gemm_bi_addressing), scales, pieces| {
            // SAFETY: the caller keeps the matrix's memory valid until the work completes.
            unsafe {
                match (scales, pieces) {
                    (None, None) => Ok(addressing.view(name, matrix)?.into()),
                    (Some(scales), None) if addressing.is_strided() => Ok(matrix.view(name)?.with_block_scales(scales)),
                    (None, Some(pieces)) if addressing.is_strided() => Ok(matrix.view(name)?.with_pieces(pieces)),
                    _ => Err(invalid_argument(
                        name,
                        "passed with more than one of block scales, pieces and addressing",
                        "passed with at most one of them",
                    )),
                }
            }
        };
        // SAFETY: the caller keeps the matrices' memory valid until the work completes.
        unsafe {
            Ok([
                build_input(
                    ("a", &self.a, &self.a_addressing),
                    self.a_block_scales.view_if_present("a_block_scales")?,
                    self.a_pieces.view_if_present("a_pieces")?,
                )?,
                if self.b_weights.is_present() || self.b_sliced.is_present() {
                    let dense =
                        [("b", &self.b), ("b_block_scales", &self.b_block_scales), ("b_pieces", &self.b_pieces)];
                    if let Some((name, _)) = dense.iter().find(|(_, matrix)| matrix.if_present().is_some()) {
                        return Err(invalid_argument(name, "present", "absent if b_weights is present, or b_sliced"));
                    }
                    self.b_addressing.check_strided("b_addressing", "with b_weights or b_sliced")?;
                    match (self.b_weights.is_present(), self.b_sliced.is_present()) {
                        (true, true) => {
                            return Err(invalid_argument("b_sliced", "present", "absent if b_weights is present"));
                        }
                        (true, false) => self.b_weights.view_input()?,
                        (false, _) => self.b_sliced.view_input()?,
                    }
                } else {
                    build_input(
                        ("b", &self.b, &self.b_addressing),
                        self.b_block_scales.view_if_present("b_block_scales")?,
                        self.b_pieces.view_if_present("b_pieces")?,
                    )?
                },
            ])
        }
    }

    /// Returns C, unless `beta` is 0.
    pub(crate) fn get_addend(&self) -> Result<Option<&gemm_bi_matrix>> {
        let absent = || invalid_argument("c", "absent", "present unless beta is 0; it may be d");
        self.may_read_c().then(|| self.c.if_present().ok_or_else(absent)).transpose()
    }

    fn may_read_c(&self) -> bool {
        self.beta != 0.0 || self.device_beta.if_present().is_some()
    }

    fn is_in_place(&self) -> bool {
        (self.c, self.c_addressing) == (self.d, self.d_addressing)
    }

    /// For calls that read A and B as plain matrices.
    pub(crate) fn check_strided_inputs(&self, context: &str) -> Result<()> {
        self.a_addressing.check_strided("a_addressing", context)?;
        self.b_addressing.check_strided("b_addressing", context)
    }

    pub(crate) unsafe fn view_output<'a>(&self) -> Result<Output<'a>> {
        // SAFETY: the caller keeps the matrices' memory valid until the work completes.
        unsafe {
            let mut output = self.d_addressing.view_output("d", &self.d)?.alpha(self.alpha);
            if let Some(c) = self.get_addend()? {
                output = match self.is_in_place() {
                    true => output.accumulate(self.beta),
                    false => output.plus_batch(self.beta, self.c_addressing.view("c", c)?),
                };
            }
            if let Some(pre_activation) = self.pre_activation.if_present() {
                output = output.keep_pre_activation(pre_activation.view_mut("pre_activation")?);
            }
            output = self.bias.view_if_present("bias")?.into_iter().fold(output, Output::bias);
            output = self.offsets.view_if_present("offsets")?.into_iter().fold(output, Output::offsets);
            output = self.row_scales.view_if_present("row_scales")?.into_iter().fold(output, Output::row_scales);
            output =
                self.column_scales.view_if_present("column_scales")?.into_iter().fold(output, Output::column_scales);
            output = self.device_alpha.view_if_present("device_alpha")?.into_iter().fold(output, Output::device_alpha);
            output = self.device_beta.view_if_present("device_beta")?.into_iter().fold(output, Output::device_beta);
            self.check_aliasing()?;
            Ok(output)
        }
    }

    /// Rejects a D with another operand's address. Matrices may interleave, so other overlaps are not detected.
    fn check_aliasing(&self) -> Result<()> {
        let c = (!self.is_in_place() && self.may_read_c()).then_some(&self.c);
        let has_elements = |matrix: &&gemm_bi_matrix| {
            matrix.if_present().is_some() && matrix.rows.min(matrix.cols).min(matrix.batch) > 0
        };
        let mut others = [&self.a, &self.b, &self.pre_activation].into_iter().chain(c).filter(has_elements);
        let is_in_weights = self.b_weights.is_present() && self.b_weights.data == self.d.data
            || self.b_sliced.is_present() && self.b_sliced.data == self.d.data;
        match has_elements(&&self.d) && (is_in_weights || others.any(|other| other.data == self.d.data)) {
            true => Err(invalid_argument(
                "d",
                "in another operand's memory",
                "disjoint from every operand except a c that equals d in every field",
            )),
            false => Ok(()),
        }
    }
}

crate::export! {
    fn gemm_bi_dense(
        data: *const c_void, element: gemm_bi_type, order: gemm_bi_order, rows: usize, cols: usize,
    ) -> gemm_bi_matrix {
        // An unknown `element` or `order` is kept, and the call that receives the matrix rejects it.
        let known_element = Enum::from_c("", element).unwrap_or(ElementType::U8);
        let layout =
            Layout::dense(rows, cols, Enum::from_c("", order).unwrap_or(Order::RowMajor)).packed(known_element);
        gemm_bi_matrix { type_: element, order, ..gemm_bi_matrix::new(data, known_element, layout) }
    }

    fn gemm_bi_operands_init(operands: *mut gemm_bi_operands, size: usize) -> gemm_bi_status {
        // SAFETY: the caller passes a pointer that is null or valid.
        run_ffi_call(|| unsafe { write_sized(operands, size, Versioned::get_defaults()) })
    }

    fn gemm_bi_pieces_of(
        matrix: *const gemm_bi_matrix, pieces: *mut gemm_bi_matrix, bytes: *mut usize,
    ) -> gemm_bi_status {
        // SAFETY: the caller passes pointers that are null or valid.
        run_ffi_call(|| unsafe {
            let layout = read("the matrix", matrix)?.with_layout("the matrix", |_, layout| Ok(layout.pieces()))?;
            let size = layout.span().and_then(|span| span.checked_mul(2));
            boundary::check_pointer("pieces", pieces)?;
            write("bytes", bytes, || {
                size.ok_or_else(|| invalid_argument("the batch of pieces", layout, "below 2^64 bytes"))
            })?;
            write("pieces", pieces, || Ok(gemm_bi_matrix::new(std::ptr::null(), ElementType::Bf16, layout)))
        })
    }

    fn gemm_bi_split(
        device: c_int, matrix: *const gemm_bi_matrix, pieces: *const gemm_bi_matrix, stream: gemm_bi_stream,
    ) -> gemm_bi_status {
        // SAFETY: the pointers are null or valid, and the caller keeps the memory and the stream valid for the work.
        run_ffi_call(|| unsafe {
            let matrix = read("the matrix", matrix)?.view("the matrix")?;
            let pieces = read("pieces", pieces)?.view_mut("pieces")?;
            gemm_bi::split(&boundary::wrap_stream(&boundary::get_device(device)?, stream), matrix, pieces)
        })
    }
}
