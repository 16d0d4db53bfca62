//! Stubs of the `.cu` files' functions, for a build without the `cuda` feature. The tests that call them are ignored there.

macro_rules! define_stubs {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            panic!(concat!(stringify!($name), " needs the `cuda` feature"))
        }
    )*};
}

define_stubs! {
    harness_copy_byte_early harness_fill_normal harness_fragment_element harness_fragment_pair harness_hog
    harness_late_copy harness_ldmatrix_line harness_mma_padding harness_stage_join harness_stage_offset harness_touch
    harness_dequantize_step harness_pack_chunks harness_swiglu mlp_relu_backward mlp_round_to_bf16
}
