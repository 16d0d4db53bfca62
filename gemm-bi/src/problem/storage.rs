//! The Rust types that matrices hold, including those of 8 bits or fewer.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::element::ElementType;
use super::error::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that matrices can hold: one [unit](ElementType::size).
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// Its run-time name.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($rust:ty => $name:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$name;
        }
    )*};
}

elements!(bf16 => Bf16, f16 => F16, f32 => F32, f64 => F64, i32 => I32, i8 => S8, u8 => U8);
elements!(S4x2 => S4, U4x2 => U4, B1x8 => B1, E4m3 => E4m3, E5m2 => E5m2, Bool => Bool);

macro_rules! byte {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);
    };
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident) => {
        byte!($(#[$doc])* $name);

        impl $name {
            /// Rounds to nearest even, and saturates.
            pub fn from_f32(value: f32) -> Self {
                Self(Self::TYPE.encode(value.into()) as u8)
            }

            /// The exact value.
            pub fn to_f32(self) -> f32 {
                Self::TYPE.decode(self.0.into()) as f32
            }
        }
    };
}

macro_rules! packed {
    ($(#[$doc:meta])* $name:ident of $value:ty, $from_number:expr) => {
        byte!($(#[$doc])* $name);

        impl $name {
            /// Packs lines of `width` values. Each line starts a new byte, as in a dense matrix.
            pub fn pack(values: &[$value], width: usize) -> Result<Vec<Self>> {
                pack(values, width)
            }

            /// The values of lines of `width`.
            pub fn unpack(bytes: &[Self], width: usize) -> Result<Vec<$value>> {
                Ok(unpack(bytes, width)?.map($from_number).collect())
            }
        }
    };
}

byte!(
    /// A [boolean](crate::ElementType::Bool). Unlike a `bool`, it may hold any byte.
    Bool
);
fp8!(
    /// The bits of an [e4m3](crate::ElementType::E4m3) value.
    E4m3
);
fp8!(
    /// The bits of an [e5m2](crate::ElementType::E5m2) value.
    E5m2
);
packed!(
    /// Two int4 values from −8 to 7, the first in the low four bits.
    S4x2 of i8, |value| value as i8
);
packed!(
    /// Two int4 values from 0 to 15, the first in the low four bits.
    U4x2 of u8, |value| value as u8
);
packed!(
    /// Eight bits, the first in the lowest.
    B1x8 of bool, |value| value != 0.0
);

fn split_lines<'a, T>(name: &'static str, items: &'a [T], width: usize) -> Result<impl Iterator<Item = &'a [T]>> {
    match items.len().is_multiple_of(width) {
        true => Ok(items.chunks(width.max(1))),
        false => Err(Error::invalid(name, items.len(), format_args!("a multiple of the {width} in a line"))),
    }
}

fn pack<T: Element, V: Copy + Into<i32>>(values: &[V], width: usize) -> Result<Vec<T>> {
    let (element, range) = (T::TYPE, T::TYPE.range().expect("only integers are packed"));
    if let Some(value) = values.iter().map(|&value| value.into()).find(|value| !range.contains(value)) {
        let expected = format_args!("from {} to {} for {element}", range.start(), range.end());
        return Err(Error::invalid("a value to pack", value, expected));
    }
    let mask = (1 << element.bits()) - 1;
    let byte = |values: &[V]| values.iter().rfold(0, |byte, &value| byte << element.bits() | value.into() & mask) as u8;
    let bytes = split_lines("the number of values", values, width)?.flat_map(|line| line.chunks(element.per_unit()));
    Ok(bytes.map(|values| bytemuck::cast(byte(values))).collect())
}

fn unpack<T: Element>(bytes: &[T], width: usize) -> Result<impl Iterator<Item = f64>> {
    let (element, per_byte) = (T::TYPE, T::TYPE.per_unit());
    let lines = split_lines("the number of bytes", bytemuck::cast_slice::<T, u8>(bytes), width.div_ceil(per_byte))?;
    Ok(lines.flat_map(move |line| {
        (0..width)
            .map(move |index| element.decode(u64::from(line[index / per_byte]) >> (index % per_byte * element.bits())))
    }))
}
