//! Philox4x32-10, and the steps from its bits to numbers: pure functions of an address.
//!
//! `kernels/parablob_philox.h` has the same arithmetic for GPUs, operation for operation. Saved
//! runs depend on every bit of it, so it never changes.

mod fill;
mod floats;

pub(crate) use fill::{Distribution, fill};
pub(crate) use floats::{largest_at_most, ln, narrow, normal_pair, open_unit, unit};

/// One block of 128 random bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address {
    pub key: u64,
    pub stream: u64,
    pub block: u64,
}

impl Address {
    #[inline(always)]
    pub fn plus(self, blocks: u64) -> Self {
        Self { block: self.block.wrapping_add(blocks), ..self }
    }

    #[inline(always)]
    pub fn words(self) -> [u32; 4] {
        // Each word is the low half of a `u64`. Vector units multiply exactly those halves, so
        // loops over blocks compile to few instructions.
        let multiply = |word: u64, by: u32| u64::from(word as u32) * u64::from(by);
        let mut words = [self.block, self.block >> 32, self.stream, self.stream >> 32];
        let mut key = [self.key, self.key >> 32];
        for _ in 0..10 {
            let first = multiply(words[0], 0xD251_1F53);
            let second = multiply(words[2], 0xCD9E_8D57);
            words =
                [second >> 32 ^ words[1] ^ key[0], second, first >> 32 ^ words[3] ^ key[1], first];
            key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
        }
        [words[0] as u32, words[1] as u32, words[2] as u32, words[3] as u32]
    }

    /// A number below `span`, which is at most 2^64, from all 128 bits, so that no bias can be measured.
    #[inline]
    pub fn below(self, span: u128) -> u64 {
        let [low, high] =
            bytemuck::cast::<_, [u64; 2]>(self.words()).map(|half| u128::from(half) * span);
        ((high + (low >> 64)) >> 64) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers published with Random123.
    #[test]
    fn philox_gives_the_known_answers() {
        let answers = [
            (0, 0, 0, [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]),
            (!0, !0, !0, [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]),
            (
                0x85a308d3_243f6a88,
                0x03707344_13198a2e,
                0x299f31d0_a4093822,
                [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1],
            ),
        ];
        for (block, stream, key, words) in answers {
            assert_eq!(Address { key, stream, block }.words(), words);
        }
    }

    #[test]
    fn our_logarithm_and_circle_are_accurate() {
        let words = (0..100_000).map(|block| Address { block, ..Default::default() }.words());
        for [first, second, ..] in words.chain([[0; 4], [u32::MAX; 4]]) {
            let exact = f64::from(open_unit(first)).ln();
            assert!((f64::from(ln(open_unit(first))) - exact).abs() <= 3e-7 * exact.abs());
            let [x, y] = normal_pair(first, second).map(f64::from);
            assert!((x * x + y * y + 2.0 * exact).abs() <= 2e-6 * exact.abs());
        }
    }
}
