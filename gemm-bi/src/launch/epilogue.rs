//! Lowers the epilogue, for a GEMM kernel or for the split-K reduce kernel.

use gemm_bi_sys as sys;

use super::auxiliary::{AUXILIARY_THREADS, limit_auxiliary_blocks};
use super::operands::Output;
use crate::cuda::view::View;
use crate::planner::kernel::get_arithmetic;
use crate::planner::problem::Problem;
use crate::problem::alignment::{VECTOR_BYTES, get_alignment, get_batch_bytes};
use crate::problem::descriptor::{Activation, GemmDescriptor};
use crate::problem::element::{ElementType, get_abi_type};
use crate::problem::layout::{Layout, Order};
use crate::problem::math::{MathMode, Semiring};

/// Split-K partials: one matrix for each segment.
#[derive(Clone, Copy)]
pub(crate) struct Partials<'a> {
    pub first: View<'a>,
    /// In elements.
    pub stride: usize,
    pub count: usize,
}

/// The split-K reduce kernel and its block count. Without `partials` it runs only the epilogue.
pub(crate) fn lower_fold(
    problem: &Problem,
    partials: Option<Partials<'_>>,
    output: &Output<'_>,
) -> (sys::gbi_split_k_reduce, u32) {
    let (descriptor, d) = (&problem.descriptor, output.d.layout);
    let fold = sys::gbi_split_k_reduce {
        partials: lower_matrix(partials.map(|partials| partials.first), descriptor.d_order),
        partial_stride: partials.map_or(0, |partials| partials.stride as i64),
        partial_count: partials.map_or(0, |partials| partials.count as u32),
        // FixedPoint's kernels are integer ones, but its partials are f32.
        arithmetic: match descriptor.math {
            MathMode::FixedPoint => sys::GBI_FMA_32,
            _ => get_arithmetic(&problem.device, descriptor),
        },
        batch_count: d.batch as u32,
        outer_extent: d.lines() as u32,
        inner_extent: d.width() as u32,
        epilogue: lower_epilogue(descriptor, output),
        ..Default::default()
    };
    (fold, limit_auxiliary_blocks(problem, (d.batch * d.lines() * d.width().div_ceil(4)).div_ceil(AUXILIARY_THREADS)))
}

/// A dimension of extent 1 gets stride 0, which is also how a bias is broadcast.
pub(crate) fn get_broadcast_strides(layout: &Layout) -> [usize; 2] {
    let (row_stride, col_stride) = layout.strides();
    [if layout.rows > 1 { row_stride } else { 0 }, if layout.cols > 1 { col_stride } else { 0 }]
}

pub(crate) fn lower_matrix(view: Option<View<'_>>, d_order: Order) -> sys::gbi_matrix {
    let Some(view) = view else { return sys::gbi_matrix::default() };
    // Kernels count int4 strides in elements, not bytes.
    let per_unit = view.element.per_unit();
    let layout = view.layout.with_leading(view.layout.leading.wrapping_mul(per_unit));
    let [outer_stride, inner_stride] =
        get_broadcast_strides(&if d_order == Order::RowMajor { layout } else { layout.transposed() });
    let (size, batch_stride) = (view.element.size(), get_batch_bytes(view.shape()) / view.element.size());
    let vector_length = match (inner_stride, get_alignment(view.memory.address, (outer_stride | batch_stride) * size)) {
        (1, VECTOR_BYTES) => 8,
        (1, is_aligned) if is_aligned >= 4 * size => 4,
        _ => 1,
    };
    let [batch_stride, outer_stride, inner_stride] =
        [batch_stride.wrapping_mul(per_unit), outer_stride, inner_stride].map(|stride| stride as i64);
    sys::gbi_matrix {
        data: view.memory.as_ptr(),
        batch_stride,
        outer_stride,
        inner_stride,
        type_: get_abi_type(view.element),
        vector_length,
    }
}

fn lower_semiring(descriptor: &GemmDescriptor) -> sys::gbi_semiring {
    match descriptor.math.semiring() {
        Some(Semiring::MinPlus) => sys::GBI_MIN_PLUS,
        Some(Semiring::MaxPlus) => sys::GBI_MAX_PLUS,
        Some(Semiring::MaxMin) => sys::GBI_MAX_MIN,
        Some(Semiring::MinMax) => sys::GBI_MIN_MAX,
        // The other kernels ignore this field.
        Some(Semiring::PlusMax | Semiring::OrAnd) | None => sys::GBI_PLUS_MAX,
    }
}

pub(crate) fn lower_partials_epilogue(descriptor: &GemmDescriptor, partials: &View<'_>) -> sys::gbi_epilogue {
    let d = lower_matrix(Some(*partials), partials.layout.order);
    sys::gbi_epilogue { d, alpha: 1.0, semiring: lower_semiring(descriptor), ..Default::default() }
}

pub(crate) fn lower_epilogue(descriptor: &GemmDescriptor, output: &Output<'_>) -> sys::gbi_epilogue {
    let lower = |view| lower_matrix(view, descriptor.d_order);
    // OrAnd counts its true pairs, adds C, and saturates at 1.
    let element =
        if descriptor.math == MathMode::Semiring(Semiring::OrAnd) { ElementType::Bool } else { output.d.element };
    sys::gbi_epilogue {
        d: lower(Some(View { element, ..output.d })),
        semiring: lower_semiring(descriptor),
        c: lower(output.c),
        bias: lower(output.bias),
        pre_activation: lower(output.pre_activation),
        scales: output.scales.map(lower),
        alpha: output.alpha,
        beta: output.beta,
        activation: match descriptor.activation {
            Activation::Identity => sys::GBI_IDENTITY,
            Activation::Relu => sys::GBI_RELU,
            Activation::Gelu => sys::GBI_GELU,
            Activation::GeluTanh => sys::GBI_GELU_TANH,
            Activation::Silu => sys::GBI_SILU,
        },
    }
}
