//! The parameters of the FixedPoint mode.

use super::element::ElementType;

/// The longest segment. Three slice products of this K fit one i32 accumulator.
pub(crate) const MAX_SEGMENT: usize = 32_768;

/// The signed 8-bit digits of one input value.
pub(crate) const fn get_slice_count(input: ElementType) -> usize {
    if matches!(input, ElementType::F32) { 3 } else { 2 }
}

/// The largest magnitude after scaling: the integer whose digits are all 127.
pub(crate) const fn get_max_integer(input: ElementType) -> u32 {
    127 * ((1 << (8 * get_slice_count(input))) - 1) / 255
}

/// The largest error of one product, as a fraction of the product of its row's and its column's largest magnitudes.
pub(crate) fn get_product_error(input: ElementType) -> f64 {
    // A largest magnitude is scaled to more than this, and rounding moves each factor by at most 1/2.
    let min_integer = f64::from(get_max_integer(input)) / 2.0;
    let rounding_error = 0.5 / min_integer;
    // a₁·b₂ and a₂·b₁ have the weight 256, and a₂·b₂ has 1.
    let omitted_products = if get_slice_count(input) == 3 { 128.0 * 128.0 * (2.0 * 256.0 + 1.0) } else { 0.0 };
    rounding_error * (2.0 + rounding_error) + omitted_products / (min_integer * min_integer)
}
