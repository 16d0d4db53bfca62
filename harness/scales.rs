//! A benchmark's scales, laid out as cuBLASLt needs them.

use anyhow::Result;
use gemm_bi::{DeviceBuffer, ElementType, GemmDescriptor, Layout, MatrixRef, Order, Stream};

use crate::kernels;

/// The granularity of the scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Scaling {
    Tensor,
    Vector,
    Block,
}

/// The scales of A and of B, each broadcast over the batch.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Scales {
    pub scaling: Scaling,
    pub buffers: [DeviceBuffer<u8>; 2],
    pub layouts: [Layout; 2],
}

impl Scales {
    /// Generates random scales.
    pub fn new(stream: &Stream, descriptor: &GemmDescriptor, scaling: Scaling) -> Result<Self> {
        let shapes = match scaling {
            Scaling::Tensor => [(1, 1); 2],
            Scaling::Vector => [(descriptor.m, 1), (1, descriptor.n)],
            Scaling::Block => descriptor.block_scale_layouts().map(|layout| (layout.rows, layout.cols)),
        };
        let layouts = shapes.map(|(rows, cols)| {
            Layout::dense(rows, cols, Order::ColMajor).with_leading(if scaling == Scaling::Block {
                rows.next_multiple_of(4)
            } else {
                rows
            })
        });
        let generate = |operand: usize| {
            kernels::generate_normal(
                stream,
                [ElementType::F32; 2],
                layouts[operand].leading * layouts[operand].cols,
                6 + operand as u64,
            )
        };
        Ok(Self { scaling, buffers: [generate(0)?, generate(1)?], layouts })
    }

    /// Returns views of the scales of A and of B.
    pub fn get_views(&self) -> [MatrixRef<'_>; 2] {
        [0, 1].map(|operand| {
            self.buffers[operand]
                .view_as(ElementType::F32, 0, self.layouts[operand])
                .expect("the buffer was sized for the layout")
        })
    }
}
