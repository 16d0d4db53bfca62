//! A driver that is missing or too old.

use gemm_bi::Device;
use gemm_bi_capi::bindings::*;

use crate::double::{self, INSUFFICIENT_DRIVER, with_state};

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn an_old_driver_is_an_error_and_a_missing_one_is_no_gpu() {
    let _guard = double::reset();
    with_state(|state| state.failures.insert("device_count", INSUFFICIENT_DRIVER));
    for (driver_version, is_no_gpu, status) in [(0, true, GEMM_BI_NO_GPU), (12040, false, GEMM_BI_DRIVER_TOO_OLD)] {
        with_state(|state| state.driver_version = driver_version);
        let error = Device::open(0).unwrap_err();
        assert_eq!((error.is_no_gpu(), gemm_bi_harness::find_gpu().is_ok()), (is_no_gpu, is_no_gpu));
        assert!(error.to_string().contains("580"), "{error}");
        // SAFETY: the pointer may be null. No other test has opened device 1.
        assert_eq!(unsafe { gemm_bi_self_test(1, std::ptr::null_mut()) }, status);
    }
    let message = Device::count().unwrap_err().to_string();
    assert!(message.contains("CUDA 12.4") && message.contains("CUDA 13.0"), "{message}");
}
