//! A plan that runs only on operands of its element types.

use std::marker::PhantomData;

use super::descriptor::GemmDescriptor;
use super::math::{NoBias, OptionalBias, Supports};
use super::operands::{Input, Output};
use crate::cuda::stream::Stream;
use crate::cuda::view::Workspace;
use crate::ops::plan as erased;
use crate::planner::preference::Preference;
use crate::problem::device_info::DeviceInfo;
use crate::problem::error::Result;
use crate::problem::storage::Element;

/// A [`GemmPlan`](crate::GemmPlan) whose operands hold `A`, `B`, `D` and `Bias`.
///
/// The mode is checked at selection and is not part of the type, so a program can choose it at run time.
#[derive(Clone, Debug)]
#[repr(transparent)]
pub struct GemmPlan<A, D = A, Bias = NoBias, B = A>(erased::GemmPlan, PhantomData<(A, D, Bias, B)>);

impl<A: Element, D: Element, Bias: OptionalBias, B: Element> GemmPlan<A, D, Bias, B> {
    /// [Chooses a schedule](crate::GemmPlan::select) with a cost model. It needs no GPU.
    pub fn select<M: Supports<A, B, D, Bias>>(
        device: &DeviceInfo,
        descriptor: GemmDescriptor<A, D, Bias, B, M>,
        preference: &Preference,
    ) -> Result<Self> {
        Ok(Self(erased::GemmPlan::select(device, &descriptor.into(), preference)?, PhantomData))
    }

    /// [The same](crate::GemmPlan::select_for) for operands whose strides or addresses may be unaligned.
    pub fn select_for<'i, M: Supports<A, B, D, Bias>>(
        device: &DeviceInfo,
        descriptor: GemmDescriptor<A, D, Bias, B, M>,
        preference: &Preference,
        a: impl Into<Input<'i, A>>,
        b: impl Into<Input<'i, B>>,
    ) -> Result<Self> {
        let plan = erased::GemmPlan::select_for(device, &descriptor.into(), preference, a.into().0, b.into().0)?;
        Ok(Self(plan, PhantomData))
    }

    /// The erased plan, which has the descriptor, the SKU, the precision guarantee and the calls that shard K.
    pub fn as_erased(&self) -> &erased::GemmPlan {
        &self.0
    }

    /// The bytes of workspace with which it runs fastest. Often 0.
    pub fn workspace_size(&self) -> usize {
        self.0.workspace_size()
    }

    /// Makes every check of [`run`](Self::run) that needs no stream.
    pub fn can_implement<'i>(
        &self,
        a: impl Into<Input<'i, A>>,
        b: impl Into<Input<'i, B>>,
        output: &Output<'_, D, Bias>,
        workspace: Option<&Workspace<'_>>,
    ) -> Result<()> {
        self.0.can_implement(a.into().0, b.into().0, &output.0, workspace)
    }

    /// [Enqueues the GEMM](crate::GemmPlan::run) on `stream`. It neither allocates nor waits.
    pub fn run<'i, 'a>(
        &self,
        stream: &Stream,
        a: impl Into<Input<'i, A>>,
        b: impl Into<Input<'i, B>>,
        output: impl Into<Output<'a, D, Bias>>,
        workspace: Option<Workspace<'_>>,
    ) -> Result<()> {
        self.0.run(stream, a.into().0, b.into().0, output.into().0, workspace)
    }
}
