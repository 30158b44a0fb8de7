//! Private layouts that bring an image's channels together.

use std::any::Any;
use std::sync::Arc;

use super::Layout;
use super::transpose::Transposition;
use crate::base::error::{Result, ensure};
use crate::base::parallel;
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// A [`Layout`] for a blob of the shape `[batch, channels, ...]`, in which the channels of one
/// position lie together. Any two of these convert to each other directly.
///
/// ```
/// use parablob::{Blob, ChannelLayout, DType};
///
/// let image = Blob::from_vec([1, 2, 3], vec![0, 1, 2, 10, 11, 12])?;
/// let layout = ChannelLayout::channels_last(DType::I32, image.shape())?;
/// assert_eq!(*image.private_data(&layout)?, [0, 10, 1, 11, 2, 12]);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChannelLayout {
    kind: &'static str,
    /// The bytes in an element.
    width: usize,
    batch: usize,
    channels: usize,
    positions: usize,
    /// The channels that lie together. At least 1.
    block: usize,
}

impl ChannelLayout {
    /// `[batch, ..., channels]`, also called NHWC.
    pub fn channels_last(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Arc<dyn Layout>> {
        let shape = shape.as_ref();
        Self::build(
            "channels-last",
            dtype,
            shape,
            shape.get(1).map_or(1, |&channels| channels.max(1)),
        )
    }

    /// `[batch, channels / block, ..., block]`, with zeros after the last channel: oneDNN's
    /// `nChw8c` and `nChw16c` for blocks of 8 and 16.
    pub fn blocked(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        block: usize,
    ) -> Result<Arc<dyn Layout>> {
        ensure!(block > 0, InvalidInput, "a block needs at least one channel");
        Self::build("blocked-channels", dtype, shape.as_ref(), block)
    }

    fn build(
        kind: &'static str,
        dtype: DType,
        shape: &[usize],
        block: usize,
    ) -> Result<Arc<dyn Layout>> {
        let form = Form::new(dtype, shape)?;
        ensure!(
            shape.len() >= 2 && dtype.bits() >= 8,
            InvalidInput,
            "{form} has no channels that could be moved"
        );
        let batch = shape[0];
        let channels = shape[1];
        let positions = shape[2..].iter().product();
        Form::new(dtype, &[batch, channels.div_ceil(block), positions, block])?;
        Ok(Arc::new(Self { kind, width: dtype.bits() / 8, batch, channels, positions, block }))
    }

    fn blocks(&self) -> usize {
        self.channels.div_ceil(self.block)
    }

    /// The bytes of so many channels of one image.
    fn bytes(&self, channels: usize) -> usize {
        channels * self.positions * self.width
    }

    /// Visits each block of each image in `out`, whose images have `channels` channels, with the
    /// image's number, the block's first channel, and its number of real channels.
    fn each_block(
        &self,
        out: &mut [u8],
        channels: usize,
        visit: impl Fn(usize, usize, usize, &mut [u8]) + Sync,
    ) {
        if out.is_empty() {
            return;
        }
        let threads = parallel::threads_for(0, out.len());
        let blocks = out.chunks_mut(self.bytes(channels)).enumerate().flat_map(|(image, bytes)| {
            bytes
                .chunks_mut(self.bytes(self.block))
                .zip((0..).step_by(self.block))
                .map(move |block| (image, block))
        });
        parallel::for_all(threads, blocks, |(image, (bytes, first))| {
            visit(image, first, self.block.min(self.channels - first), bytes)
        });
    }

    /// The private form from one channel of one image on.
    fn at<'a>(&self, private: &'a [u8], image: usize, channel: usize) -> &'a [u8] {
        let block = image * self.blocks() + channel / self.block;
        &private[self.bytes(block * self.block) + channel % self.block * self.width..]
    }
}

impl Layout for ChannelLayout {
    fn kind(&self) -> &str {
        self.kind
    }

    fn count(&self) -> usize {
        self.batch * self.blocks() * self.block * self.positions
    }

    fn size(&self) -> usize {
        self.count() * self.width
    }

    fn plain_size(&self) -> usize {
        self.batch * self.channels * self.positions * self.width
    }

    fn fits(&self, dtype: DType, shape: &[usize]) -> bool {
        dtype.bits() == 8 * self.width && shape.starts_with(&[self.batch, self.channels])
    }

    fn same_as(&self, other: &dyn Layout) -> bool {
        (other as &dyn Any)
            .downcast_ref::<Self>()
            .is_some_and(|other| *self == Self { kind: self.kind, ..*other })
    }

    fn pack(&self, plain: &[u8], private: &mut [u8]) {
        self.each_block(private, self.blocks() * self.block, |image, first, real, block| {
            if real < self.block {
                block.fill(0);
            }
            let shape = Transposition {
                rows: real,
                columns: self.positions,
                from_stride: self.positions,
                to_stride: self.block,
            };
            shape.run(self.width, &plain[self.bytes(image * self.channels + first)..], block);
        });
    }

    fn unpack(&self, private: &[u8], plain: &mut [u8]) {
        self.each_block(plain, self.channels, |image, first, real, planes| {
            let shape = Transposition {
                rows: self.positions,
                columns: real,
                from_stride: self.block,
                to_stride: self.positions,
            };
            shape.run(self.width, self.at(private, image, first), planes);
        });
    }

    fn repack(&self, other: &dyn Layout, source: &[u8], private: &mut [u8]) -> bool {
        let fits = |other: &&Self| *self == Self { kind: self.kind, block: self.block, ..**other };
        let Some(other) = (other as &dyn Any).downcast_ref::<Self>().filter(fits) else {
            return false;
        };
        let to_stride = self.block * self.width;
        let from_stride = other.block * self.width;
        self.each_block(private, self.blocks() * self.block, |image, first, real, block| {
            if real < self.block {
                block.fill(0);
            }
            // A few positions at a time, so that a wide block's lines are finished while cached.
            for (stretch, start) in
                block.chunks_mut(64 * to_stride).zip((0..).step_by(64 * from_stride))
            {
                let mut done = 0;
                while done < real {
                    let together = (real - done).min(other.block - (first + done) % other.block);
                    let from = other.at(source, image, first + done)[start..].chunks(from_stride);
                    let runs = stretch[done * self.width..].chunks_mut(to_stride).zip(from);
                    // A length that the compiler knows is a move, and any other a call.
                    match together * self.width {
                        32 => runs.for_each(|(to, from)| to[..32].copy_from_slice(&from[..32])),
                        64 => runs.for_each(|(to, from)| to[..64].copy_from_slice(&from[..64])),
                        run => runs.for_each(|(to, from)| to[..run].copy_from_slice(&from[..run])),
                    }
                    done += together;
                }
            }
        });
        true
    }
}
