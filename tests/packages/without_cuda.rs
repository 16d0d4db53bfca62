//! A program on `gemm-bi` with no features, which `cargo xtask test-packages` builds without nvcc.

use gemm_bi::reference::{self, Epilogue, HostMatrix};
use gemm_bi::{Device, DeviceInfo, ElementType, Family, GemmDescriptor, GemmPlan, Generation, Preference, bf16};

fn main() -> gemm_bi::Result<()> {
    let layer = GemmDescriptor::new(4096, 4096, 4096, ElementType::Bf16);
    let plan = GemmPlan::select(&DeviceInfo::H100, &layer, &Preference::default())?;
    assert_eq!(plan.sku().schedule.map(|schedule| schedule.kernel.family()), Some(Family::Hopper));

    let x = HostMatrix::row_major(&[bf16::ONE; 3], 1, 3)?;
    let y = reference::gemm(Generation::Hopper, &layer.with_shape(1, 1, 3), &x, &x.transposed(), &Epilogue::default())?;
    assert_eq!(y.get(0, 0), Some(3.0));
    assert!(Device::open(0).unwrap_err().to_string().contains("`cuda` feature"));
    Ok(())
}
