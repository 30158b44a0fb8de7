//! Element types, as values.

use std::fmt;
use std::str::FromStr;

use crate::base::error::{Error, Result, err};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal, $bits:literal;)+) => {
        /// The type of a blob's elements.
        ///
        /// It prints and parses as the variant's name in lower case: `f32`, `bf16`, `f8_e4m3`.
        /// It also parses from the names that torch and NumPy use, such as `bfloat16`, and from `fp16`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant = $code,)+
        }

        impl DType {
            /// Every type.
            pub const ALL: &[DType] = &[$(Self::$variant),+];

            /// The name, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            /// The size of one element in bits.
            pub const fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)+ }
            }

            /// From the value of the schema's `DType`, which is also the discriminant.
            pub(crate) fn from_code(code: u64) -> Result<Self> {
                match code {
                    $($code => Ok(Self::$variant),)+
                    _ => Err(err!(TooNew, "element type {code} needs a later release")),
                }
            }
        }
    };
}

dtypes! {
    /// IEEE 754 single precision.
    F32 = 0, "f32", 32;
    /// IEEE 754 double precision.
    F64 = 1, "f64", 64;
    /// IEEE 754 half precision.
    F16 = 2, "f16", 16;
    /// The upper half of an `f32`.
    BF16 = 3, "bf16", 16;
    /// A byte that is 0 or 1.
    Bool = 4, "bool", 8;
    /// `u8`.
    U8 = 5, "u8", 8;
    /// `u16`.
    U16 = 6, "u16", 16;
    /// `u32`.
    U32 = 7, "u32", 32;
    /// `u64`.
    U64 = 8, "u64", 64;
    /// `i8`.
    I8 = 9, "i8", 8;
    /// `i16`.
    I16 = 10, "i16", 16;
    /// `i32`.
    I32 = 11, "i32", 32;
    /// `i64`.
    I64 = 12, "i64", 64;
    /// Two `f32`: real, then imaginary.
    C64 = 13, "c64", 64;
    /// Two `f64`: real, then imaginary.
    C128 = 14, "c128", 128;
    /// 4 exponent and 3 mantissa bits, without infinities (PyTorch's `float8_e4m3fn`).
    F8E4M3 = 15, "f8_e4m3", 8;
    /// 5 exponent and 2 mantissa bits.
    F8E5M2 = 16, "f8_e5m2", 8;
    /// 4 exponent and 3 mantissa bits, without infinities or a negative zero.
    F8E4M3Fnuz = 17, "f8_e4m3fnuz", 8;
    /// 5 exponent and 2 mantissa bits, without infinities or a negative zero.
    F8E5M2Fnuz = 18, "f8_e5m2fnuz", 8;
    /// An unsigned power of two, used as a block's scale.
    F8E8M0 = 19, "f8_e8m0", 8;
    /// 2 exponent and 3 mantissa bits; four elements fill three bytes.
    F6E2M3 = 20, "f6_e2m3", 6;
    /// 3 exponent and 2 mantissa bits; four elements fill three bytes.
    F6E3M2 = 21, "f6_e3m2", 6;
    /// 2 exponent bits and 1 mantissa bit; two elements fill a byte, the first in its low half.
    F4 = 22, "f4", 4;
}

impl DType {
    /// Whether this is a real floating-point type, of any width.
    pub const fn is_float(self) -> bool {
        use DType::*;
        !matches!(self, Bool | U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 | C64 | C128)
    }

    /// The bytes in one number: an element, or half of a complex one. Packed types give 1.
    pub(crate) const fn word_bytes(self) -> usize {
        match self {
            Self::C64 | Self::C128 => self.bits() / 16,
            _ => self.bits().div_ceil(8),
        }
    }

    /// The bytes in `count` elements, if they fill whole bytes and could be addressed.
    pub(crate) fn bytes_for(self, count: usize) -> Result<usize> {
        let bits = count as u128 * self.bits() as u128;
        if !bits.is_multiple_of(8) {
            return Err(err!(InvalidInput, "{count} elements of {self} do not fill whole bytes"));
        }
        isize::try_from(bits / 8)
            .map(|bytes| bytes as usize)
            .map_err(|_| err!(Limit, "{count} elements of {self} overflow a 64-bit size"))
    }

    /// The whole elements in `bytes` bytes.
    pub(crate) fn count_in(self, bytes: usize) -> usize {
        (bytes as u128 * 8 / self.bits() as u128) as usize
    }

    /// Refuses bytes that are no values of this type. Only `bool` has such bytes.
    pub(crate) fn check_values(self, bytes: &[u8]) -> Result<()> {
        if self == Self::Bool && bytes.iter().fold(0, |all, byte| all | byte) > 1 {
            return Err(err!(Damaged, "a bool is neither 0 nor 1"));
        }
        Ok(())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lower = name.to_ascii_lowercase();
        let own = match lower.strip_prefix("torch.").unwrap_or(&lower) {
            "half" => "f16".into(),
            "float" => "f32".into(),
            "double" => "f64".into(),
            usual => {
                let shortened = LONG_PREFIXES.iter().find_map(|(long, short)| {
                    Some(format!("{short}{}", usual.strip_prefix(long)?))
                });
                let own = shortened.unwrap_or_else(|| usual.into());
                own.trim_end_matches("fnu").trim_end_matches("fn").to_owned()
            }
        };
        Self::ALL.iter().copied().find(|dtype| dtype.name() == own).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            err!(
                InvalidInput,
                "unknown element type \"{name}\"; the types are {}",
                names.join(", ")
            )
        })
    }
}

/// How torch, NumPy and others start the names of types, and how we do.
const LONG_PREFIXES: [(&str, &str); 6] =
    [("float", "f"), ("fp", "f"), ("bfloat", "bf"), ("int", "i"), ("uint", "u"), ("complex", "c")];
