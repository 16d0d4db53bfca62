//! The host's use of the CUDA runtime, against a test double. These tests need no GPU.

#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
mod double;
mod driver;
mod ordering;
mod scratch;
mod tuning;

use gemm_bi::{Device, Stream};

fn create_stream(device: &Device) -> Stream {
    Stream::new(device).unwrap()
}
