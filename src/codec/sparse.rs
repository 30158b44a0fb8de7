//! `CODEC_SPARSE`: the places of the words that changed, and a delta of those alone.

use super::words::{Transform, for_width};
use super::{Workspace, places};
use crate::base::error::Result;
use crate::base::simd::vectorised;
use crate::memory::resize_buffer;
use crate::types::dtype::DType;

/// Calls `visit` with a flag for each word of a tile, which is 1 if it changed, and the tile's place.
#[inline(always)]
fn compare(width: usize, values: &[u8], previous: &[u8], mut visit: impl FnMut(&[u8], usize)) {
    const TILE: usize = 4096;
    let mut flags = [0; TILE];
    let tiles = values.chunks(TILE * width).zip(previous.chunks(TILE * width));
    for (number, (values, previous)) in tiles.enumerate() {
        macro_rules! flag {
            ($word:ty, $signed:ty, $width:literal) => {{
                let pairs =
                    values.as_chunks::<$width>().0.iter().zip(previous.as_chunks::<$width>().0);
                for (flag, (new, old)) in flags.iter_mut().zip(pairs) {
                    *flag = u8::from(<$word>::from_le_bytes(*new) != <$word>::from_le_bytes(*old));
                }
            }};
        }
        for_width!(width, flag);
        visit(&flags[..values.len() / width], number * TILE);
    }
}

pub(super) fn count_changes(width: usize, values: &[u8], previous: &[u8]) -> usize {
    let mut count = 0;
    vectorised(
        #[inline(always)]
        || {
            compare(
                width,
                values,
                previous,
                #[inline(always)]
                |flags, _| {
                    count += usize::from(
                        flags.iter().fold(0u16, |sum, &flag| sum.wrapping_add(flag.into())),
                    );
                },
            )
        },
    );
    count
}

fn gather<'a>(
    width: usize,
    values: &[u8],
    places: &[u32],
    room: &'a mut Vec<u8>,
) -> Result<&'a mut [u8]> {
    let words = resize_buffer(room, width * places.len())?;
    macro_rules! gather {
        ($word:ty, $signed:ty, $width:literal) => {{
            let values = values.as_chunks::<$width>().0;
            for (word, &place) in words.as_chunks_mut().0.iter_mut().zip(places) {
                *word = values[place as usize];
            }
        }};
    }
    for_width!(width, gather);
    Ok(words)
}

pub(super) fn encode(
    work: &mut Workspace,
    dtype: DType,
    values: &[u8],
    previous: &[u8],
    out: &mut Vec<u8>,
) -> Result<()> {
    let Workspace { streams, places, buffers: [new, old, _] } = work;
    let transform = Transform::new(dtype, true);
    places.clear();
    vectorised(
        #[inline(always)]
        || {
            compare(
                transform.width,
                values,
                previous,
                #[inline(always)]
                |flags, first| places::find(flags, first, places),
            )
        },
    );
    streams.put_places(places, out)?;
    let new = gather(transform.width, values, places, new)?;
    let old = gather(transform.width, previous, places, old)?;
    streams.put_planes(transform, new, Some(old), out)
}

pub(super) fn decode(
    work: &mut Workspace,
    dtype: DType,
    encoded: &mut &[u8],
    values: &mut [u8],
) -> Result<()> {
    let Workspace { streams, places, buffers: [room, ..] } = work;
    let transform = Transform::new(dtype, true);
    streams.take_places(encoded, values.len() / transform.width, places)?;
    let words = gather(transform.width, values, places, room)?;
    streams.take_planes(transform, encoded, words)?;
    macro_rules! scatter {
        ($word:ty, $signed:ty, $width:literal) => {{
            let values = values.as_chunks_mut::<$width>().0;
            for (word, &place) in words.as_chunks().0.iter().zip(&*places) {
                values[place as usize] = *word;
            }
        }};
    }
    for_width!(transform.width, scatter);
    Ok(())
}
