//! The places of a few words among many, stored as the gaps between them.

use super::streams::{Streams, put_count, take_count};
use crate::base::error::{Result, ensure};
use crate::memory::resize_buffer;

/// A gap byte that passes over this many words, and names none.
const SKIP: u8 = u8::MAX;

/// Appends `first + at` for each of `flags` that is 1. The others are 0.
#[inline(always)]
pub(super) fn find(flags: &[u8], first: usize, places: &mut Vec<u32>) {
    let (groups, rest) = flags.as_chunks::<64>();
    for (group, start) in groups.iter().zip((first..).step_by(64)) {
        let words: [u64; 8] = bytemuck::cast(*group);
        if words.iter().fold(0, |any, word| any | word) == 0 {
            continue;
        }
        // The product gathers the low bits of eight bytes in the top one.
        let gathered = words.map(|word| (word.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8);
        let mut set = u64::from_le_bytes(gathered);
        while set != 0 {
            places.push(start as u32 + set.trailing_zeros());
            set &= set - 1;
        }
    }
    let numbered = rest.iter().zip((first + 64 * groups.len()) as u32..);
    places.extend(numbered.filter(|(flag, _)| **flag != 0).map(|(_, place)| place));
}

impl Streams {
    pub fn put_places(&mut self, places: &[u32], out: &mut Vec<u8>) -> Result<()> {
        let most =
            places.len() + places.last().map_or(0, |&last| last as usize / usize::from(SKIP));
        let gaps = resize_buffer(&mut self.buffer, most)?;
        gaps.fill(SKIP);
        let mut used = 0;
        let mut next = 0;
        for &place in places {
            used += ((place - next) / u32::from(SKIP)) as usize;
            gaps[used] = ((place - next) % u32::from(SKIP)) as u8;
            used += 1;
            next = place + 1;
        }
        put_count(used, out);
        self.coder.put(&gaps[..used], out)
    }

    /// The places ascend, and are all below `words`.
    pub fn take_places(
        &mut self,
        encoded: &mut &[u8],
        words: usize,
        places: &mut Vec<u32>,
    ) -> Result<()> {
        let count = take_count(encoded)?;
        ensure!(count <= words, Damaged, "a compressed chunk has more gaps than words");
        let gaps = self.coder.take(encoded, resize_buffer(&mut self.buffer, count)?)?;
        places.resize(count, 0);
        let mut found = 0;
        let mut next = 0;
        for &gap in gaps {
            next += usize::from(gap);
            places[found] = next as u32;
            found += usize::from(gap != SKIP);
            next += usize::from(gap != SKIP);
        }
        places.truncate(found);
        ensure!(next <= words, Damaged, "a compressed chunk names a word past its end");
        Ok(())
    }
}
