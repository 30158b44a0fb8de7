//! Rounding an `f64` to a narrower float, in one step.

use crate::types::dtype::DType;
use crate::types::numbers::power_of_two;

/// A signed float type, by its bit patterns.
pub(crate) struct Rounding {
    mantissa_bits: i32,
    bias: i32,
    sign: u64,
    largest: u64,
    /// The pattern after the largest, or else the largest itself.
    infinity: u64,
    nan: u64,
}

impl Rounding {
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, largest, has_infinity, nan) = match dtype {
            DType::F32 => (23, 127, 0x7f7f_ffff, true, 0x7fc0_0000),
            DType::F16 => (10, 15, 0x7bff, true, 0x7e00),
            DType::BF16 => (7, 127, 0x7f7f, true, 0x7fc0),
            DType::F8E5M2 => (2, 15, 0x7b, true, 0x7f),
            DType::F8E4M3 => (3, 7, 0x7e, false, 0x7f),
            DType::F8E4M3Fnuz => (3, 8, 0x7f, false, 0x80),
            DType::F8E5M2Fnuz => (2, 16, 0x7f, false, 0x80),
            _ => return None,
        };
        Some(Self {
            mantissa_bits,
            bias,
            sign: 1 << (dtype.bits() - 1),
            largest,
            infinity: largest + u64::from(has_infinity),
            nan,
        })
    }

    /// The nearest pattern, and whether the number was too large for any.
    pub fn round(&self, number: f64) -> (u64, bool) {
        if number.is_nan() {
            return (self.nan, false);
        }
        let lowest = 1 - self.bias;
        let exponent = ((number.abs().to_bits() >> 52) as i32 - 1023).clamp(lowest, 200);
        let steps =
            (number.abs() * power_of_two(self.mantissa_bits - exponent)).round_ties_even() as u64;
        // Patterns count up through the subnormals and each exponent in turn, so a carry is right.
        let magnitude = steps.saturating_add(((exponent - lowest) as u64) << self.mantissa_bits);
        let overflows =
            magnitude > self.largest && (number.is_finite() || self.infinity == self.largest);
        // Where the negative zero's pattern is NaN, there is no negative zero.
        let is_negative = number.is_sign_negative() && (magnitude > 0 || self.nan != self.sign);
        (magnitude.min(self.infinity) | if is_negative { self.sign } else { 0 }, overflows)
    }
}
