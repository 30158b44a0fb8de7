//! Lossless compression of one chunk: pure functions from bytes to bytes.
//!
//! In trained weights the exponent is predictable and the mantissa is noise. So each number is
//! split into bytes, bytes of the same significance form a plane, and each plane is coded alone.

mod entropy;
mod words;

use std::cell::RefCell;

use crate::base::error::{Result, ensure, err};
use crate::memory::resize_buffer;
use crate::types::dtype::DType;
use entropy::Coder;
use words::Transform;

/// An encoding is at most this much longer than its chunk: a length for each of eight planes.
pub(crate) const MOST_OVERHEAD: usize = 8 * 4;

thread_local! {
    static WORKSPACE: RefCell<(Coder, Vec<u8>)> = RefCell::default();
}

/// Appends the encoding of `values`, or of their difference from `previous`, to `out`.
pub(crate) fn encode(
    dtype: DType,
    values: &[u8],
    previous: Option<&[u8]>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let transform = Transform::new(dtype, previous.is_some());
    WORKSPACE.with_borrow_mut(|(coder, buffer)| {
        let plane = resize_buffer(buffer, values.len() / transform.width)?;
        for significance in 0..transform.width {
            transform.extract(values, previous, significance, plane);
            let stored = coder.compress(plane)?;
            out.extend_from_slice(&(stored.len() as u32).to_le_bytes());
            out.extend_from_slice(stored);
        }
        Ok(())
    })
}

/// Decodes into `values`. For a delta they hold the previous values, and are updated in place.
pub(crate) fn decode(
    dtype: DType,
    mut encoded: &[u8],
    is_delta: bool,
    values: &mut [u8],
) -> Result<()> {
    let transform = Transform::new(dtype, is_delta);
    let count = values.len() / transform.width;
    WORKSPACE.with_borrow_mut(|(coder, buffer)| {
        let mut room = resize_buffer(buffer, values.len())?;
        let mut planes: [&[u8]; 8] = Default::default();
        for plane in &mut planes[..transform.width] {
            let stored = encoded.split_first_chunk().and_then(|(length, rest)| {
                rest.split_at_checked(u32::from_le_bytes(*length) as usize)
            });
            (*plane, encoded) =
                stored.ok_or_else(|| err!(Damaged, "a compressed chunk ends early"))?;
            if plane.len() != count {
                let decoded = room.split_off_mut(..count).expect("there is room for every plane");
                coder.decompress(plane, decoded)?;
                *plane = decoded;
            }
        }
        ensure!(encoded.is_empty(), Damaged, "a compressed chunk has bytes left over");
        transform.combine(&planes, values);
        Ok(())
    })
}
