//! Where a decoder puts its values. It makes them a tile at a time, so that each is put together,
//! inspected and stored while it is in a core's first cache.

use std::ops::Range;

use crate::base::copy::copy_past_cache;
use crate::base::error::Result;
use crate::memory::resize_buffer;

pub(super) const TILE_BYTES: usize = 16 << 10;

pub(crate) struct Output<'a> {
    pub values: &'a mut [u8],
    /// Whether the values are best written past the processor's caches.
    pub is_cold: bool,
    /// Sees all the values, in order.
    pub inspect: &'a mut dyn FnMut(&[u8]),
}

impl Output<'_> {
    /// Calls `make` on each tile in order, with the positions of its words. All but the last tile
    /// have an even number of words.
    pub(super) fn by_tiles(
        &mut self,
        word_bytes: usize,
        buffer: &mut Vec<u8>,
        mut make: impl FnMut(Range<usize>, &mut [u8]),
    ) -> Result<()> {
        let buffer = resize_buffer(buffer, TILE_BYTES)?;
        for (start, place) in (0..).step_by(TILE_BYTES).zip(self.values.chunks_mut(TILE_BYTES)) {
            let words = start / word_bytes..(start + place.len()) / word_bytes;
            if self.is_cold {
                let tile = &mut buffer[..place.len()];
                make(words, tile);
                (self.inspect)(tile);
                copy_past_cache(place, tile);
            } else {
                make(words, place);
                (self.inspect)(place);
            }
        }
        Ok(())
    }
}
