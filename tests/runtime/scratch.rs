//! Calls whose scratch pool is exhausted or unsupported.

use gemm_bi::{
    Bool, Device, DeviceBuffer, Element, ElementType, Layout, Linear, Reduction, Result, Stream, WeightLayout, bf16,
};
use gemm_bi_capi::bindings::*;

use crate::create_stream;
use crate::double::{self, NOT_SUPPORTED, OUT_OF_MEMORY, with_state};

/// Lists the operations of `call`, on a new device whose runtime injects `failure`.
fn record_operations(failure: Option<(&'static str, i32)>, call: Call) -> Result<Vec<&'static str>> {
    let stream = create_stream(&Device::open(0)?);
    let [input, mut output] = [(); 2].map(|()| DeviceBuffer::<u8>::zeros(&stream, 1 << 30).unwrap());
    with_state(|state| (state.failures, state.operations) = (failure.into_iter().collect(), Vec::new()));
    call(&stream, &input, &mut output).map(|()| double::list_operation_names())
}

type Call = fn(&Stream, &DeviceBuffer<u8>, &mut DeviceBuffer<u8>) -> Result<()>;

fn run_forward<T: Element>(stream: &Stream, input: &DeviceBuffer<u8>, output: &mut DeviceBuffer<u8>) -> Result<()> {
    let x = input.view_as(T::TYPE, 0, Layout::row_major(600, 1001))?;
    let y = output.view_as_mut(T::TYPE, 0, Layout::row_major(600, 600))?;
    Linear::new(WeightLayout::OutIn).forward(stream, x, x, y)
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn a_layer_runs_without_optional_scratch() {
    let _guard = double::reset();
    assert_eq!(record_operations(None, run_forward::<bf16>).unwrap(), ["pack", "gemm"]);
    for failure in [("pool_create", NOT_SUPPORTED), ("pool_create", OUT_OF_MEMORY), ("pool_malloc", OUT_OF_MEMORY)] {
        assert_eq!(record_operations(Some(failure), run_forward::<bf16>).unwrap(), ["gemm"]);
    }
    let illegal_address = 700;
    assert!(record_operations(Some(("pool_malloc", illegal_address)), run_forward::<bf16>).is_err());
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn required_scratch_needs_no_pool() {
    let _guard = double::reset();
    let calls: [Call; 3] = [
        run_forward::<Bool>,
        |stream, input, output| {
            let dy = input.view_as(ElementType::F32, 0, Layout::row_major(64, 64))?;
            let db = output.view_as_mut(ElementType::F32, 0, Layout::row_major(1, 64))?;
            Linear::new(WeightLayout::OutIn).backward_bias(stream, dy, db)
        },
        |stream, input, output| {
            let x = input.view_as(ElementType::F32, 0, Layout::row_major(1, 100_000))?;
            let y = output.view_as_mut(ElementType::F32, 0, Layout::row_major(1, 1))?;
            gemm_bi::reduce_rows(stream, Reduction::Sum, x, y, None)
        },
    ];
    for call in calls {
        let with_pool = record_operations(None, call).unwrap();
        assert_eq!(
            record_operations(Some(("pool_create", NOT_SUPPORTED)), call).unwrap(),
            [&with_pool[..], &["free"]].concat()
        );
        let operations = with_state(|state| state.operations.clone());
        assert!(operations[with_pool.len()].clock.follows(&operations[with_pool.len() - 1].clock), "freed too early");
        let message = record_operations(Some(("pool_malloc", OUT_OF_MEMORY)), call).unwrap_err().to_string();
        assert!(message.contains("out of memory") && double::list_operation_names() == ["free"; 2], "{message}");
    }
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the `cuda` feature")]
fn the_pool_has_a_release_threshold_and_can_be_trimmed() {
    let _guard = double::reset();
    let stream = create_stream(&Device::shared(0).unwrap());
    let [input, mut output] = [(); 2].map(|()| DeviceBuffer::zeros(&stream, 1 << 30).unwrap());
    assert_eq!(stream.device().trim_scratch(4096), Ok(0));
    run_forward::<bf16>(&stream, &input, &mut output).unwrap();
    assert_eq!(with_state(|state| state.release_threshold), 256 << 20);
    let mut reserved_bytes = 0;
    // SAFETY: `reserved_bytes` is writable.
    assert_eq!((unsafe { gemm_bi_trim_scratch(0, 4096, &mut reserved_bytes) }, reserved_bytes), (GEMM_BI_OK, 4096));
}
