//! Counting NaNs and infinities, eight bytes at a time. The host and the hashing kernel use one rule.

use bytemuck::{Pod, Zeroable};

use super::dtype::DType;
use crate::base::simd::vectorised;

/// How many values are not finite. A complex element counts as its two parts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct NonFinite {
    pub nans: u64,
    pub infinities: u64,
}

impl NonFinite {
    pub fn exceeds(self, earlier: Self) -> bool {
        self.nans > earlier.nans || self.infinities > earlier.infinities
    }

    /// As `exceeds`, but a blob that was resized, as masks are, gains only a kind that it lacked.
    pub fn is_gain_over(self, earlier: Self, is_resized: bool) -> bool {
        let is_more = |now: u64, was: u64| now > was && (!is_resized || was == 0);
        is_more(self.nans, earlier.nans) || is_more(self.infinities, earlier.infinities)
    }

    pub fn any(self) -> bool {
        self.exceeds(Self::default())
    }
}

impl std::iter::Sum for NonFinite {
    /// Saturates, since the counts may come from a file.
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |total, next| Self {
            nans: total.nans.saturating_add(next.nans),
            infinities: total.infinities.saturating_add(next.infinities),
        })
    }
}

/// How to find the values that are not finite among the floats of one 64-bit word.
///
/// Without its sign, a float's bits are ordered as its magnitude is, and the NaNs come last. So a
/// sum carries into a float's sign bit exactly if its magnitude is large enough, and never into the
/// next float. Each field is repeated for every float of the word, and all are 0 for other types.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Marks {
    signs: u64,
    /// Makes a magnitude carry if it is an infinity's or a NaN's.
    non_finite_addend: u64,
    nan_addend: u64,
    /// The bits to invert first, for the types whose one NaN has the magnitude zero.
    inverted: u64,
    /// The sign bits, unless a value counts only when its sign is set.
    either_sign: u64,
}

impl Marks {
    pub fn of(dtype: DType) -> Self {
        let with = |bits: u32, least_non_finite: u64, least_nan: u64| {
            let in_each_float = u64::MAX / (u64::MAX >> (64 - bits));
            let sign = 1u64 << (bits - 1);
            Self {
                signs: sign * in_each_float,
                non_finite_addend: (sign - least_non_finite) * in_each_float,
                nan_addend: (sign - least_nan) * in_each_float,
                inverted: 0,
                either_sign: sign * in_each_float,
            }
        };
        let ieee = |bits, infinity| with(bits, infinity, infinity + 1);
        let only_0xff = Self { either_sign: 0, ..with(8, 0x7f, 0x7f) };
        match dtype {
            DType::F64 | DType::C128 => ieee(64, 0x7ff0_0000_0000_0000),
            DType::F32 | DType::C64 => ieee(32, 0x7f80_0000),
            DType::BF16 => ieee(16, 0x7f80),
            DType::F16 => ieee(16, 0x7c00),
            DType::F8E5M2 => ieee(8, 0x7c),
            DType::F8E4M3 => with(8, 0x7f, 0x7f),
            DType::F8E8M0 => only_0xff,
            DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => {
                Self { inverted: !only_0xff.signs, ..only_0xff }
            }
            _ => Self::default(),
        }
    }

    /// One bit for each float that the addend makes carry. A word of zeros has none.
    #[inline(always)]
    fn mark(&self, word: [u8; 8], addend: u64) -> u64 {
        let word = u64::from_le_bytes(word) ^ self.inverted;
        ((word & !self.signs) + addend) & self.signs & (word | self.either_sign)
    }

    /// A complex element counts as its two parts.
    pub fn count(&self, values: &[u8]) -> NonFinite {
        if self.signs == 0 {
            return NonFinite::default();
        }
        let (words, rest) = values.as_chunks::<8>();
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        let mark = |word| self.mark(word, self.non_finite_addend);
        let any = vectorised(
            #[inline(always)]
            || words.iter().fold(mark(last), |any, &word| any | mark(word)),
        );
        if any == 0 {
            return NonFinite::default();
        }
        let [all, nans]: [u64; 2] = [self.non_finite_addend, self.nan_addend].map(|addend| {
            let marked = words.iter().chain([&last]).map(|&word| self.mark(word, addend));
            marked.map(|marks| u64::from(marks.count_ones())).sum()
        });
        NonFinite { nans, infinities: all - nans }
    }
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
                assert_eq!(Marks::of(dtype).count(&bytes), expected, "{count} of {dtype}");
            }
        }
    }
}
