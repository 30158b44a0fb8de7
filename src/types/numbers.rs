//! The values of any element type, as `f64`.

use half::{bf16, f16};

use crate::base::simd::vectorised;
use crate::types::dtype::DType;
use crate::types::element::sealed::Widen;

/// A multiple of every type's width, whose numbers fit in the first-level cache.
pub(crate) const BLOCK_BYTES: usize = 3 << 11;

/// Replaces `out` with the numbers in `bytes`. A complex element gives two.
pub(crate) fn widen(dtype: DType, bytes: &[u8], out: &mut Vec<f64>) {
    out.clear();
    macro_rules! each {
        ($type:ty) => {{
            let words = bytes.as_chunks().0;
            out.resize(words.len(), 0.0);
            vectorised(
                #[inline(always)]
                || {
                    for (number, word) in out.iter_mut().zip(words) {
                        *number = <$type>::from_le_bytes(*word).as_f64();
                    }
                },
            )
        }};
    }
    match dtype {
        DType::F32 | DType::C64 => each!(f32),
        DType::F64 | DType::C128 => each!(f64),
        DType::F16 => each!(f16),
        DType::BF16 => each!(bf16),
        DType::Bool | DType::U8 => each!(u8),
        DType::U16 => each!(u16),
        DType::U32 => each!(u32),
        DType::U64 => each!(u64),
        DType::I8 => each!(i8),
        DType::I16 => each!(i16),
        DType::I32 => each!(i32),
        DType::I64 => each!(i64),
        _ => {
            let values: [f64; 256] = std::array::from_fn(|code| small_float(dtype, code as u8));
            out.extend(small_codes(dtype, bytes).map(|code| values[usize::from(code)]));
        }
    }
}

/// The bit patterns of a type of 8 bits or fewer. The first is in the lowest bits.
pub(crate) fn small_codes(dtype: DType, bytes: &[u8]) -> impl Iterator<Item = u8> {
    let bits = dtype.bits();
    (0..dtype.count_in(bytes.len())).map(move |element| {
        let byte = element * bits / 8;
        let shift = element * bits % 8;
        let pair = u16::from_le_bytes([bytes[byte], bytes.get(byte + 1).copied().unwrap_or(0)]);
        (pair >> shift & ((1 << bits) - 1)) as u8
    })
}

/// The value of one bit pattern of a float of 8 bits or fewer.
pub(crate) fn small_float(dtype: DType, code: u8) -> f64 {
    let (mantissa_bits, bias) = match (dtype, code) {
        (DType::F8E4M3, 0x7f | 0xff)
        | (DType::F8E4M3Fnuz | DType::F8E5M2Fnuz, 0x80)
        | (DType::F8E8M0, 0xff) => return f64::NAN,
        (DType::F8E8M0, _) => return power_of_two(i32::from(code) - 127),
        (DType::F8E5M2, _) => return f16::from_bits(u16::from(code) << 8).as_f64(),
        (DType::F8E4M3, _) => (3, 7),
        (DType::F8E4M3Fnuz, _) => (3, 8),
        (DType::F8E5M2Fnuz, _) => (2, 16),
        (DType::F6E2M3, _) => (3, 1),
        (DType::F6E3M2, _) => (2, 3),
        (DType::F4, _) => (1, 1),
        _ => unreachable!("{dtype} is not a small float"),
    };
    let sign_bit = 1 << (dtype.bits() - 1);
    let magnitude = i32::from(code) & (sign_bit - 1);
    let exponent = magnitude >> mantissa_bits;
    let fraction = magnitude & ((1 << mantissa_bits) - 1);
    let significand = if exponent == 0 { fraction } else { fraction + (1 << mantissa_bits) };
    let value = f64::from(significand) * power_of_two(exponent.max(1) - bias - mantissa_bits);
    if i32::from(code) & sign_bit == 0 { value } else { -value }
}

pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Adds `factor` times `from` or, without it, multiplies by `factor`, as the kernel `combine` does.
/// Types narrower than `f64` work in `f32`, and are rounded once at the end.
pub(crate) fn combine(dtype: DType, to: &mut [u8], factor: f64, from: Option<&[u8]>) {
    macro_rules! combine {
        ($type:ty, $wide:ty, $narrow:expr) => {{
            let factor = factor as $wide;
            let widen = |bytes| <$wide>::from(<$type>::from_le_bytes(bytes));
            let to = to.as_chunks_mut().0.iter_mut();
            match from {
                Some(from) => to.zip(from.as_chunks().0).for_each(|(to, from)| {
                    *to = $narrow(widen(*to) + factor * widen(*from)).to_le_bytes()
                }),
                None => to.for_each(|to| *to = $narrow(widen(*to) * factor).to_le_bytes()),
            }
        }};
    }
    vectorised(
        #[inline(always)]
        || match dtype {
            DType::F16 => combine!(f16, f32, f16::from_f32),
            DType::BF16 => combine!(bf16, f32, bf16::from_f32),
            DType::F32 => combine!(f32, f32, f32::from),
            _ => combine!(f64, f64, f64::from),
        },
    );
}
