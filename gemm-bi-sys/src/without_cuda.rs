//! The kernel ABI in a build without the `cuda` feature, which has the kernels' traits but none of their code.

use crate::bindings::*;

include!("kernel_table.rs");

#[unsafe(no_mangle)]
extern "C" fn gbi_get_kernel_count() -> u32 {
    KERNELS.len() as u32
}

#[unsafe(no_mangle)]
extern "C" fn gbi_get_kernel_traits(id: u32) -> gbi_kernel_traits {
    KERNELS.get(id as usize).copied().unwrap_or_default()
}

/// These only satisfy the linker. `gemm-bi` opens no device in this build, so it calls none of them.
macro_rules! define_stubs {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            panic!(concat!(stringify!($name), " needs the `cuda` feature"))
        }
    )*};
}

include!(concat!(env!("OUT_DIR"), "/device_functions.rs"));
