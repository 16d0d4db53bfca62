//! Calls that must not compile.

/// Defines two doctests that differ only in the type `T`, so that nothing but that type can fail the second.
macro_rules! check_rejection {
    ($($name:ident: $code:literal, $accepted:ty => $rejected:ty, $body:literal;)+) => {$(
        #[doc = check_rejection!(@doctest "no_run", $accepted, $body)]
        #[doc = check_rejection!(@doctest concat!("compile_fail,", $code), $rejected, $body)]
        struct $name;
    )+};
    (@doctest $attributes:expr, $element:ty, $body:literal) => {
        concat!(
            "```", $attributes, "\n",
            "use gemm_bi::typed::{math::*, *};\n",
            "use gemm_bi::{E4m3, Result, Stream, WeightLayout, bf16, f16};\n",
            "type T = ", stringify!($element), ";\n",
            "fn view<E: gemm_bi::Element>() -> MatrixRef<'static, E> { unimplemented!() }\n",
            "fn output<E: gemm_bi::Element>() -> Output<'static, E> { unimplemented!() }\n",
            "fn check(stream: &Stream, linear: Linear) -> Result<()> {", $body, "}\n",
            "```\n"
        )
    };
}

check_rejection! {
    ModeInput: "E0277", f32 => bf16, "linear.with_math(Tf32).forward(stream, view::<T>(), view::<T>(), output::<f32>())";
    DefaultModeInput: "E0277", i8 => i32, "linear.forward(stream, view::<T>(), view::<T>(), output::<i32>())";
    BInput: "E0277", bf16 => f16, "linear.backward_dx(stream, view::<bf16>(), view::<T>(), output::<f32>())";
    OutputType: "E0277", f32 => f16, "linear.backward_dw(stream, view::<bf16>(), view::<bf16>(), output::<T>())";
    BiasType: "E0277", f32 => f64, "linear.forward(stream, view::<f16>(), view::<f16>(), output::<f16>().bias(view::<T>()))";
    BiasOnExactSums: "E0277", f32 => i32,
        "linear.forward(stream, view::<i8>(), view::<u8>(), output::<T>().bias(view::<f32>()))";
    BiasInSemiring: "E0277", Strict => MinPlus,
        "linear.with_math(T::default()).forward(stream, view::<f32>(), view::<f32>(), output::<f32>().bias(view::<f32>()))";
    BiasGradient: "E0277", f32 => f64, "linear.backward_bias(stream, view::<bf16>(), output::<T>())";
    AddendType: "E0308", f32 => bf16, "Ok(drop(output::<f32>().plus(1.0, view::<T>())))";
    OffsetType: "E0308", i32 => f32, "Ok(drop(output::<f32>().offsets(view::<T>())))";
    BlockScales: "E0599", E4m3 => bf16, "let _ = view::<T>().with_block_scales(view()); Ok(())";
    PlanSelection: "E0277", f32 => f16,
        "GemmPlan::select(stream.device().info(), GemmDescriptor::<bf16, T>::new(1, 1, 1), &Default::default()).map(drop)";
    PlanOperand: "E0277", bf16 => f16,
        "let plan: GemmPlan<bf16> = unimplemented!(); plan.run(stream, view::<T>(), view::<bf16>(), output::<bf16>(), None)";
    PlanBias: "E0277", NoBias => f32,
        "let plan: GemmPlan<f32, f32, T> = unimplemented!(); plan.run(stream, view(), view(), output::<f32>(), None)";
    MatmulInput: "E0277", u8 => i8,
        "let d: MatrixMut<T> = unimplemented!(); let a = ArrayRef::new(view::<T>(), &[1], &[1])?; \
         matmul(stream, OrAnd, &a, &a, None, d)";
}
