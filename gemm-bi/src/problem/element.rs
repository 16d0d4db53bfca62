//! Element types.

use std::fmt;
use std::ops::RangeInclusive;

use gemm_bi_sys as sys;
use half::{bf16, f16};

/// The type of a matrix's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// A signed 32-bit integer.
    I32,
    /// A signed byte.
    S8,
    /// An unsigned byte.
    U8,
    /// A signed int4. A byte holds two, the first in its low half.
    S4,
    /// An unsigned int4, likewise.
    U4,
    /// A bit. A byte holds eight, the first in its lowest bit.
    B1,
    /// fp8 with 4 exponent bits and no infinity, up to 448.
    E4m3,
    /// fp8 with 5 exponent bits, up to 57,344.
    E5m2,
    /// A byte that is true unless it is 0.
    Bool,
}

impl ElementType {
    /// Every type.
    pub const ALL: [Self; 13] = {
        use ElementType::*;
        [Bf16, F16, F32, F64, I32, S8, U8, S4, U4, B1, E4m3, E5m2, Bool]
    };

    /// Bits in one element.
    pub const fn bits(self) -> usize {
        match self {
            Self::B1 => 1,
            Self::S4 | Self::U4 => 4,
            Self::S8 | Self::U8 | Self::E4m3 | Self::E5m2 | Self::Bool => 8,
            Self::Bf16 | Self::F16 => 16,
            Self::F32 | Self::I32 => 32,
            Self::F64 => 64,
        }
    }

    /// An element with every bit set.
    pub(crate) const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    /// Bytes in one *unit*, which is what strides and offsets count: an element, or a byte of int4 values or bits.
    pub const fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Elements in one unit.
    pub const fn per_unit(self) -> usize {
        8usize.div_ceil(self.bits())
    }

    /// Whether it is e4m3 or e5m2.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E5m2)
    }

    /// Whether its values are whole numbers.
    pub const fn is_integer(self) -> bool {
        self.range().is_some()
    }

    /// Whether it has 8 bits or fewer.
    pub const fn is_quantised(self) -> bool {
        self.bits() <= 8
    }

    /// An integer type's values.
    pub const fn range(self) -> Option<RangeInclusive<i32>> {
        match self {
            Self::I32 | Self::S8 | Self::S4 => Some(i32::MIN >> (32 - self.bits())..=i32::MAX >> (32 - self.bits())),
            Self::U8 | Self::U4 | Self::B1 => Some(0..=(1 << self.bits()) - 1),
            Self::Bool => Some(0..=1),
            _ => None,
        }
    }

    /// The type in which products of this type are summed.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F64 => self,
            _ if self.is_integer() => Self::I32,
            _ => Self::F32,
        }
    }

    /// Bits in the significand, the hidden one included; or in an integer.
    pub const fn precision(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::E5m2 => 3,
            Self::E4m3 => 4,
            Self::Bf16 => 8,
            Self::F16 => 11,
            Self::F32 => 24,
            Self::F64 => 53,
            _ => self.bits() as u32,
        }
    }

    /// The exponent of the smallest normal number.
    pub const fn min_exponent(self) -> i32 {
        match self {
            Self::E4m3 => -6,
            Self::F16 | Self::E5m2 => -14,
            Self::Bf16 | Self::F32 => -126,
            Self::F64 => -1022,
            _ => 0,
        }
    }

    /// The exact value of the element in the low `bits`.
    #[inline(always)]
    pub fn decode(self, bits: u64) -> f64 {
        let (half, unused_bits) = (|bits: u64| f64::from(f16::from_bits(bits as u16).to_f32()), 64 - self.bits());
        match self {
            Self::Bf16 => bf16::from_bits(bits as u16).to_f32().into(),
            Self::F16 => half(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
            Self::E5m2 => half(bits << 8),
            Self::E4m3 if bits & 0x7F == 0x7F => f64::NAN,
            Self::E4m3 => 256.0 * half((bits & 0x80) << 8 | (bits & 0x7F) << 7),
            Self::I32 | Self::S8 | Self::S4 => ((bits << unused_bits) as i64 >> unused_bits) as f64,
            Self::U8 | Self::U4 | Self::B1 => (bits << unused_bits >> unused_bits) as f64,
            Self::Bool => f64::from(bits as u8 != 0),
        }
    }

    /// The bits that a GEMM would store for `value`: rounded to nearest even, through f32 if this is a narrower float.
    /// Integers and fp8 saturate. A NaN becomes integer 0, or all bits but the sign.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u64 {
        let mask = self.mask();
        if let Some(range) = self.range() {
            return (value.round_ties_even() as i32).clamp(*range.start(), *range.end()) as u64 & mask;
        }
        match self {
            _ if value.is_nan() => mask >> 1,
            Self::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            Self::F16 => f16::from_f32(value as f32).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            _ => {
                let magnitude = (value as f32).abs().min(if self == Self::E4m3 { 448.0 } else { 57_344.0 });
                let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(self.min_exponent());
                let fraction = self.precision() as i32 - 1;
                // The hidden bit, and any carry, add to the exponent.
                let significand = (magnitude * 2f32.powi(fraction - exponent)).round_ties_even() as i32;
                u64::from(value.is_sign_negative()) << 7
                    | (((exponent - self.min_exponent()) << fraction) + significand) as u64
            }
        }
    }

    /// A scalar such as alpha, as the epilogue holds it.
    pub(crate) fn round_scalar(self, value: f64) -> f64 {
        if self == Self::F64 { value } else { f64::from(value as f32) }
    }
}

pub(crate) fn get_abi_type(element: ElementType) -> sys::gbi_type {
    match element {
        ElementType::Bf16 => sys::GBI_BF16,
        ElementType::F16 => sys::GBI_F16,
        ElementType::F32 => sys::GBI_F32,
        ElementType::F64 => sys::GBI_F64,
        ElementType::I32 => sys::GBI_I32,
        ElementType::S8 => sys::GBI_S8,
        ElementType::U8 => sys::GBI_U8,
        ElementType::Bool => sys::GBI_BOOL,
        ElementType::S4 => sys::GBI_S4,
        ElementType::U4 => sys::GBI_U4,
        ElementType::B1 => sys::GBI_B1,
        ElementType::E4m3 => sys::GBI_E4M3,
        ElementType::E5m2 => sys::GBI_E5M2,
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}
