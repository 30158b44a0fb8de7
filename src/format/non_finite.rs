//! Counting the NaNs and infinities of a chunk while it is in the cache for hashing.

use crate::base::simd::vectorised;
use crate::flow::NonFinite;
use crate::types::dtype::DType;

/// A complex element counts as its two parts.
pub(crate) fn count_non_finite(dtype: DType, values: &[u8]) -> NonFinite {
    // Without its sign, a float's bits are ordered as its magnitude is, and the NaNs come last.
    let (bits, infinity) = match dtype {
        DType::F64 | DType::C128 => (64, 0x7ff0_0000_0000_0000),
        DType::F32 | DType::C64 => (32, 0x7f80_0000),
        DType::BF16 => (16, 0x7f80),
        DType::F16 => (16, 0x7c00),
        DType::F8E5M2 => (8, 0x7c),
        DType::F8E4M3 => return only_nans(count_from(values, 8, 0x7f)),
        DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => return only_nans(count_byte(values, 0x80)),
        DType::F8E8M0 => return only_nans(count_byte(values, 0xff)),
        _ => return NonFinite::default(),
    };
    let all = count_from(values, bits, infinity);
    let nans = if all == 0 { 0 } else { count_from(values, bits, infinity + 1) };
    NonFinite { nans, infinities: all - nans }
}

fn only_nans(nans: u64) -> NonFinite {
    NonFinite { nans, infinities: 0 }
}

fn count_byte(values: &[u8], wanted: u8) -> u64 {
    values.iter().filter(|&&byte| byte == wanted).count() as u64
}

/// Counts the floats of `bits` bits whose magnitude, as an integer, is at least `least`.
fn count_from(values: &[u8], bits: u32, least: u64) -> u64 {
    // Eight bytes are handled at once. A sum carries into a float's sign bit exactly if its
    // magnitude is large enough, and never into the next float.
    let in_each_float = u64::MAX / (u64::MAX >> (64 - bits));
    let sign = 1u64 << (bits - 1);
    let signs = sign * in_each_float;
    let addend = (sign - least) * in_each_float;
    let marks = |word: [u8; 8]| ((u64::from_le_bytes(word) & !signs) + addend) & signs;

    let (words, rest) = values.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    let any = vectorised(
        #[inline(always)]
        || words.iter().fold(marks(last), |any, &word| any | marks(word)),
    );
    if any == 0 {
        return 0;
    }
    words.iter().chain([&last]).map(|&word| u64::from(marks(word).count_ones())).sum()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::types::numbers::widen;

    #[test]
    fn the_counts_of_every_type_agree_with_its_values() {
        let mut random = StdRng::seed_from_u64(1);
        let edges = [0, 0, 1, 0x7b, 0x7c, 0x7e, 0x7f, 0x7f, 0x80, 0xef, 0xf0, 0xfc, 0xff];
        for &dtype in DType::ALL {
            for count in [0, 4, 12, 5004] {
                let length = dtype.bytes_for(count).unwrap();
                let mut bytes: Vec<u8> =
                    (0..length).map(|_| *edges.choose(&mut random).unwrap()).collect();
                if dtype.word_bytes() == 8 && count > 0 {
                    bytes[..8].copy_from_slice(&f64::NEG_INFINITY.to_le_bytes());
                }
                let mut numbers = Vec::new();
                widen(dtype, &bytes, &mut numbers);
                let those = |test: fn(f64) -> bool| numbers.iter().filter(|&&x| test(x)).count();
                let expected = NonFinite {
                    nans: those(f64::is_nan) as u64,
                    infinities: those(f64::is_infinite) as u64,
                };
                assert_eq!(count_non_finite(dtype, &bytes), expected, "{count} of {dtype}");
            }
        }
    }
}
