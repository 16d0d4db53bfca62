//! A program on `gemm-bi` with only the `cuda` feature, which `cargo xtask test-packages` runs.

use gemm_bi::{DeviceInfo, ElementType, GemmDescriptor, GemmPlan, MathMode, Preference, Semiring};

fn main() {
    let select = |input, math| {
        let descriptor = GemmDescriptor::new(64, 64, 64, input).with_math(math);
        GemmPlan::select(&DeviceInfo::A100, &descriptor, &Preference::default())
    };
    select(ElementType::Bf16, MathMode::TensorCore).unwrap();
    for (input, math, feature) in [
        (ElementType::F64, MathMode::Strict, "`f32-f64`"),
        (ElementType::F32, MathMode::Split, "`f32-f64`"),
        (ElementType::E4m3, MathMode::TensorCore, "`low-precision`"),
        (ElementType::Bool, MathMode::Semiring(Semiring::OrAnd), "`low-precision`"),
        (ElementType::I32, MathMode::Semiring(Semiring::MinPlus), "`semirings`"),
    ] {
        let message = select(input, math).unwrap_err().to_string();
        assert!(message.contains(feature), "{message}");
    }
}
