//! Random words to floats, by operations that IEEE 754 defines exactly.

use half::{bf16, f16};

use crate::types::dtype::DType;

/// In [0, 1), from the top 24 bits.
#[inline(always)]
pub(crate) fn unit(word: u32) -> f32 {
    (word >> 8) as i32 as f32 * (1.0 / 16_777_216.0)
}

/// In (0, 1], and as small as 2^-32, which puts the tail of a normal at 6.66 deviations.
#[inline(always)]
pub(crate) fn open_unit(word: u32) -> f32 {
    ((word >> 1) as i32 as f32 + 0.5) * (1.0 / 2_147_483_648.0)
}

/// The natural logarithm of a positive, normal number, by the series of 2 atanh.
#[inline(always)]
pub(crate) fn ln(value: f32) -> f32 {
    const ROOT_HALF: u32 = 0x3f35_04f3;
    let shifted = value.to_bits().wrapping_sub(ROOT_HALF);
    let exponent = (shifted as i32 >> 23) as f32;
    let mantissa = f32::from_bits((shifted & 0x007f_ffff) + ROOT_HALF);
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let z = s * s;
    let series = 2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0))));
    exponent * std::f32::consts::LN_2 + s * series
}

/// Two standard normals, by Box and Muller's method. The low 30 bits of `turn` pick an angle
/// within a quarter of the circle, and the top two pick the quarter.
#[inline(always)]
pub(crate) fn normal_pair(length: u32, turn: u32) -> [f32; 2] {
    let radius = (ln(open_unit(length)) * -2.0).sqrt();
    let x = (turn << 2) as i32 as f32 * (std::f32::consts::FRAC_PI_4 / 2_147_483_648.0);
    let z = x * x;
    let sin = x
        * (1.0
            + z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z * (1.0 / 362_880.0)))));
    let cos = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40_320.0))));
    let radius = f32::from_bits(radius.to_bits() ^ turn & 1 << 31);
    if turn & 1 << 30 == 0 { [radius * cos, radius * sin] } else { [radius * sin, radius * cos] }
}

/// The bits of the nearest value of a float type of 16 bits or more.
#[inline(always)]
pub(crate) fn narrow(dtype: DType, value: f32) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_bits().into(),
        DType::BF16 => bf16::from_f32(value).to_bits().into(),
        DType::F64 => f64::from(value).to_bits(),
        _ => value.to_bits().into(),
    }
}

/// The largest number that is no more than `limit`, and that both `f32` and the type hold.
pub(crate) fn largest_at_most(dtype: DType, limit: f32) -> f32 {
    let widen = match dtype {
        DType::F16 => |bits| f16::from_bits(bits).to_f32(),
        DType::BF16 => |bits| bf16::from_bits(bits).to_f32(),
        _ => return limit,
    };
    let bits = narrow(dtype, limit) as u16;
    // Rounding keeps the sign, and the bits of a negative number grow as it falls.
    widen(if widen(bits) <= limit {
        bits
    } else if limit > 0.0 {
        bits - 1
    } else {
        bits + 1
    })
}
