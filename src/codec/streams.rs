//! The runs of bytes that an encoding is made of, each stored as its length and its coded form.

use super::entropy::Coder;
use super::words::Transform;
use crate::base::error::{Result, err};
use crate::memory::resize_buffer;

#[derive(Default)]
pub(super) struct Streams {
    pub coder: Coder,
    pub buffer: Vec<u8>,
}

pub(super) fn take<'a>(encoded: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    encoded.split_off(..len).ok_or_else(|| err!(Damaged, "a compressed chunk ends early"))
}

pub(super) fn put_count(count: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(&(count as u32).to_le_bytes());
}

pub(super) fn take_count(encoded: &mut &[u8]) -> Result<usize> {
    take(encoded, 4).map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize)
}

impl Coder {
    pub fn put(&mut self, stream: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let stored = self.compress(stream)?.unwrap_or(stream);
        put_count(stored.len(), out);
        out.extend_from_slice(stored);
        Ok(())
    }

    /// The next stream, which is as long as `room`. It is put there unless it is stored as it is.
    pub fn take<'a, 'e: 'a>(
        &mut self,
        encoded: &mut &'e [u8],
        room: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let length = take_count(encoded)?;
        let stored = take(encoded, length)?;
        if length == room.len() {
            Ok(stored)
        } else {
            self.decompress(stored, room).map(|()| &*room)
        }
    }
}

impl Streams {
    pub fn put_plane(
        &mut self,
        transform: Transform,
        values: &[u8],
        previous: Option<&[u8]>,
        significance: usize,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        // A low plane is mostly noise, and stays as it is. So it is made where it will then lie.
        let count = values.len() / transform.width;
        let start = out.len();
        put_count(count, out);
        let plane_start = out.len();
        let mut tile = [0; 4096];
        for first in (0..count).step_by(tile.len()) {
            let tile = &mut tile[..(count - first).min(4096)];
            let skipped = first * transform.width;
            let previous = previous.map(|previous| &previous[skipped..]);
            transform.extract(&values[skipped..], previous, significance, tile);
            out.extend_from_slice(tile);
        }
        if let Some(frame) = self.coder.compress(&out[plane_start..])? {
            out.truncate(start);
            put_count(frame.len(), out);
            out.extend_from_slice(frame);
        }
        Ok(())
    }

    pub fn put_planes(
        &mut self,
        transform: Transform,
        values: &[u8],
        previous: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        (0..transform.width).try_for_each(|significance| {
            self.put_plane(transform, values, previous, significance, out)
        })
    }

    /// The next `stored` planes, of `count` bytes each. The other places are empty.
    pub fn planes<'a, 'e: 'a>(
        &'a mut self,
        encoded: &mut &'e [u8],
        stored: usize,
        count: usize,
    ) -> Result<[&'a [u8]; 8]> {
        let mut room = resize_buffer(&mut self.buffer, count * stored)?;
        let mut planes = [&[][..]; 8];
        for plane in &mut planes[..stored] {
            let room = room.split_off_mut(..count).expect("there is room for every plane");
            *plane = self.coder.take(encoded, room)?;
        }
        Ok(planes)
    }

    /// Makes the values of their planes.
    pub fn take_planes(
        &mut self,
        transform: Transform,
        encoded: &mut &[u8],
        values: &mut [u8],
    ) -> Result<()> {
        let planes = self.planes(encoded, transform.width, values.len() / transform.width)?;
        transform.combine(&planes, values);
        Ok(())
    }
}
