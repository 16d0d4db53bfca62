//! The C interface: a thin layer over the safe crate. `include/gemm_bi.h` documents it, and is the source of its types.
//!
//! # Safety
//!
//! Each function requires its pointers to be null, or valid as the header specifies. Every `unsafe` block relies on
//! that contract.

mod addressing;
#[allow(
    missing_docs,
    non_camel_case_types,
    unpredictable_function_pointer_comparisons,
    clippy::undocumented_unsafe_blocks
)]
pub mod bindings;
mod blas;
mod boundary;
mod descriptors;
pub mod enums;
mod linear;
mod list;
mod mlp;
mod operands;
mod plans;
mod reduction;
mod reference;
mod sliced_weights;
mod tuning;
pub mod versioned;
mod weights;

/// Defines an exported function. It compiles only if its signature matches the header's.
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) $(-> $result)? $body

        const _: [unsafe extern "C" fn($($type),*) $(-> $result)?; 2] = [$name, $crate::bindings::$name];
    )*};
}
use export;
