//! Lossless compression of one chunk: pure functions from bytes to bytes.
//!
//! In trained weights the exponent is predictable and the mantissa is noise. So each number is
//! split into parts, and the parts of one kind form a stream, which is coded alone. Where a part is
//! nearly always small, two share a byte, and the exceptions are listed with their places.

mod bits;
mod choice;
mod entropy;
mod output;
mod pairs;
mod places;
mod scaled;
mod sparse;
mod streams;
#[cfg(test)]
mod tests;
mod words;

use std::cell::RefCell;

use crate::base::error::{Result, ensure};
use crate::base::wire::pb::Codec;
use crate::types::dtype::DType;
use choice::Delta;
pub(crate) use output::Output;
use streams::Streams;
use words::Transform;

/// An encoding is at most this much longer than its chunk: a length for each of eight planes.
pub(crate) const MOST_OVERHEAD: usize = 8 * 4;

/// One thread's buffers.
#[derive(Default)]
struct Workspace {
    streams: Streams,
    places: Vec<u32>,
    buffers: [Vec<u8>; 3],
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

impl Codec {
    /// Whether it changes the values that the chain has so far.
    pub(crate) fn is_delta(self) -> bool {
        matches!(self, Self::Delta | Self::Sparse | Self::Scaled)
    }

    /// The required feature of the files that use it, unless the first release reads it.
    pub(crate) fn feature(self) -> Option<&'static str> {
        match self {
            Self::Raw | Self::Planes | Self::Delta => None,
            Self::Pairs => Some("codec-pairs"),
            Self::Sparse => Some("codec-sparse"),
            Self::Scaled => Some("codec-scaled"),
        }
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..).map_while(|number| Self::try_from(number).ok())
    }
}

/// Puts in `out` an encoding of `values` that is shorter than they are, if there is one.
pub(crate) fn compress(dtype: DType, values: &[u8], out: &mut Vec<u8>) -> Result<Option<Codec>> {
    out.clear();
    let codec = WORKSPACE.with_borrow_mut(|work| pairs::encode(work, dtype, values, out))?;
    Ok((out.len() < values.len()).then_some(codec))
}

/// Puts in `out` the change from `previous`, if that is worth a link in a chain. `compresses` says
/// whether the values would otherwise be compressed.
pub(crate) fn delta(
    dtype: DType,
    values: &[u8],
    previous: &[u8],
    compresses: bool,
    out: &mut Vec<u8>,
) -> Result<Option<Codec>> {
    out.clear();
    let Some(choice) = choice::choose(dtype, values, previous, compresses) else { return Ok(None) };
    let codec = WORKSPACE.with_borrow_mut(|work| match choice.delta {
        Delta::Planes => work
            .streams
            .put_planes(Transform::new(dtype, true), values, Some(previous), out)
            .map(|()| Codec::Delta),
        Delta::Sparse => sparse::encode(work, dtype, values, previous, out).map(|()| Codec::Sparse),
        Delta::Scaled(scale) => {
            scaled::encode(work, scale, values, previous, out).map(|()| Codec::Scaled)
        }
    })?;
    Ok((out.len() <= choice.most_bytes).then_some(codec))
}

/// Decodes into `values`. For a delta they hold the previous values, and are updated in place.
pub(crate) fn decode(codec: Codec, dtype: DType, encoded: &[u8], values: &mut [u8]) -> Result<()> {
    decode_to(codec, dtype, encoded, Output { values, is_cold: false, inspect: &mut |_| {} })
}

/// As [`decode`], and shows the new values to the output's inspector.
pub(crate) fn decode_to(
    codec: Codec,
    dtype: DType,
    mut encoded: &[u8],
    mut output: Output<'_>,
) -> Result<()> {
    let rest = &mut encoded;
    let transform = Transform::new(dtype, codec.is_delta());
    let len = output.values.len();
    WORKSPACE.with_borrow_mut(|work| {
        match codec {
            Codec::Pairs => return pairs::decode(work, dtype, rest, &mut output),
            Codec::Planes => {
                let planes = work.streams.planes(rest, transform.width, len / transform.width)?;
                return output.by_tiles(transform.width, &mut work.buffers[0], |words, tile| {
                    let parts = planes.map(|plane| plane.get(words.clone()).unwrap_or_default());
                    transform.combine(&parts, tile);
                });
            }
            Codec::Raw => output.values.copy_from_slice(streams::take(rest, len)?),
            Codec::Delta => work.streams.take_planes(transform, rest, output.values)?,
            Codec::Sparse => sparse::decode(work, dtype, rest, output.values)?,
            Codec::Scaled => scaled::decode(work, dtype, rest, output.values)?,
        }
        (output.inspect)(output.values);
        Ok(())
    })?;
    ensure!(encoded.is_empty(), Damaged, "a compressed chunk has bytes left over");
    Ok(())
}
