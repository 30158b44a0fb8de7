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
        let stored = self.compress(stream)?;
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
        let plane = resize_buffer(&mut self.buffer, values.len() / transform.width)?;
        transform.extract(values, previous, significance, plane);
        self.coder.put(plane, out)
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

    /// Makes the values of their planes. The most significant is `top`, or else is stored too.
    pub fn take_planes(
        &mut self,
        transform: Transform,
        encoded: &mut &[u8],
        top: Option<&[u8]>,
        values: &mut [u8],
    ) -> Result<()> {
        let count = values.len() / transform.width;
        let stored = transform.width - usize::from(top.is_some());
        let mut room = resize_buffer(&mut self.buffer, count * stored)?;
        let mut planes = [top.unwrap_or_default(); 8];
        for plane in &mut planes[..stored] {
            let room = room.split_off_mut(..count).expect("there is room for every plane");
            *plane = self.coder.take(encoded, room)?;
        }
        transform.combine(&planes, values);
        Ok(())
    }
}
