//! Element types, as Rust types.

use std::fmt::Debug;

use half::{bf16, f16};

use crate::types::dtype::DType;

pub(crate) mod sealed {
    pub trait Sealed {}

    pub trait Widen: Copy {
        fn as_f64(self) -> f64;
    }
}

/// What a [`Blob`](crate::Blob) can be a blob of: an [`Element`], or [`Untyped`]. Sealed.
pub trait Contents: sealed::Sealed + Send + Sync + 'static {
    /// What a view is a slice of: the element itself, or `u8` for an untyped blob.
    type Item: Element;
}

/// A Rust type that a blob can hold. Sealed.
// Unsafe code relies on every implementor having no padding, being valid when zeroed, and being
// valid for all bytes that `DType::check_values` accepts.
pub trait Element: Contents<Item = Self> + Copy + Default + PartialEq + Debug {
    /// This type, as a value.
    const DTYPE: DType;
}

/// An [`Element`] that is a real number, and so can be summed. Sealed.
pub trait Real: Element + sealed::Widen {}

/// `f16`, `bf16`, `f32` or `f64`. Sealed.
pub trait Float: Real {}

impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}
impl Float for f64 {}

/// Marks a blob whose element type is known only at run time: see [`AnyBlob`](crate::AnyBlob).
#[derive(Debug)]
pub enum Untyped {}

impl sealed::Sealed for Untyped {}

impl Contents for Untyped {
    type Item = u8;
}

/// A complex number, laid out as in C, NumPy and PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Contents for $type {
            type Item = Self;
        }
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(bool => Bool, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
elements!(Complex<f32> => C64, Complex<f64> => C128);

macro_rules! reals {
    ($($type:ty),+: |$value:ident| $widened:expr) => {$(
        impl Real for $type {}
        impl sealed::Widen for $type {
            #[inline(always)]
            fn as_f64(self) -> f64 {
                let $value = self;
                $widened
            }
        }
    )+};
}

reals!(u8, u16, u32, i8, i16, i32, f32: |value| f64::from(value));
reals!(u64, i64: |value| value as f64);
reals!(f64: |value| value);
reals!(bf16: |value| f64::from(f32::from_bits(u32::from(value.to_bits()) << 16)));
// `half`'s own conversion branches, which stops loops from vectorising.
reals!(f16: |value| {
    let bits = u32::from(value.to_bits());
    let magnitude = bits & 0x7fff;
    let widened = match magnitude {
        0..0x400 => magnitude as f32 / (1 << 24) as f32,
        0x400..0x7c00 => f32::from_bits((magnitude << 13) + (112 << 23)),
        _ => f32::from_bits(magnitude << 13 | 0x7f80_0000),
    };
    f64::from(f32::from_bits(widened.to_bits() | (bits & 0x8000) << 16))
});

pub(crate) fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: elements have no padding, so all their bytes are initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

#[cfg(test)]
mod tests {
    use super::sealed::Widen;
    use super::*;

    #[test]
    fn every_half_precision_pattern_widens_exactly() {
        for bits in 0..=u16::MAX {
            let half = f16::from_bits(bits);
            let brain = bf16::from_bits(bits);
            for (ours, theirs) in [(half.as_f64(), half.to_f64()), (brain.as_f64(), brain.to_f64())]
            {
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
            }
        }
    }
}
