//! Where a format's writer puts its bytes, and the fast road for values that lie in a row.

use std::io::{self, Write};

use crate::backend::{Block, PAGE, Upload};
use crate::base::error::{IoContext, Result};
use crate::base::progress;
use crate::flow::{self, Named, Scratch, Span};
use crate::format::WriteSettings;

pub(crate) enum Output<'a> {
    File(&'a mut dyn Upload),
    Stream(&'a mut dyn Write),
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::File(file) => file.write(bytes),
            Self::Stream(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::File(file) => file.flush(),
            Self::Stream(stream) => stream.flush(),
        }
    }
}

/// What a file holds around one blob's values.
#[derive(Default)]
pub(super) struct Frame {
    pub header: Vec<u8>,
    /// The room after the values, for what depends on them.
    pub trailer_bytes: usize,
}

impl Output<'_> {
    /// Writes a block. A file may take it to write later and leave another in its place, so the
    /// caller must not rely on the block's contents afterwards.
    pub fn write_block(&mut self, block: &mut Block) -> io::Result<()> {
        match self {
            Self::File(file) => file.write_block(block),
            Self::Stream(stream) => stream.write_all(block.bytes()),
        }
    }

    /// Writes `head`, and then each blob in its frame, with no gaps.
    ///
    /// Any thread copies a chunk into a block and calls `digest` on the copy, so the bytes that are
    /// summed are the bytes that are written. This thread then calls `note` on each chunk in order,
    /// with the digest and, for a blob's last chunk, the trailer to fill.
    pub(super) fn write_framed<'a, D: Send>(
        &mut self,
        head: &[u8],
        blobs: &'a [Named<'a>],
        frames: &[Frame],
        settings: &WriteSettings,
        digest: impl Fn(&[u8]) -> D + Sync,
        mut note: impl FnMut(&Span<'a>, D, &mut [u8]),
    ) -> Result<()> {
        let mut end = head.len();
        let mut value_offsets = Vec::with_capacity(blobs.len());
        for ((_, blob), frame) in blobs.iter().zip(frames) {
            value_offsets.push(end + frame.header.len());
            end += frame.header.len() + blob.size() + frame.trailer_bytes;
        }
        let header_of = |span: &Span<'_>| match span.range.start {
            0 => &frames[span.blob].header[..],
            _ => &[],
        };
        let trailer_bytes_of =
            |span: &Span<'_>| if span.is_last() { frames[span.blob].trailer_bytes } else { 0 };

        // A disk takes a block as it lies only if it is whole pages of the file. So each block
        // starts with room for the part of a page that the block before it leaves over.
        let fill = |spans: Vec<Span<'a>>, block: &mut Block, scratch: &mut Scratch| {
            let first = &spans[0];
            let start = value_offsets[first.blob] + first.range.start - header_of(first).len();
            let framed_bytes =
                |span: &Span<'_>| header_of(span).len() + span.range.len() + trailer_bytes_of(span);
            if let Some(stream) = spans.iter().find_map(|span| span.reader.stream()) {
                block.pin(stream)?;
            }
            block.reset(start % PAGE + spans.iter().map(framed_bytes).sum::<usize>())?;
            block.grow(start % PAGE);
            let mut offsets = Vec::with_capacity(spans.len());
            let mut trailers = Vec::with_capacity(spans.len());
            for span in &spans {
                let header = header_of(span);
                block.grow(header.len()).copy_from_slice(header);
                offsets.push(block.len());
                block.grow(span.range.len());
                trailers.push(block.len()..block.len() + trailer_bytes_of(span));
                block.grow(trailer_bytes_of(span));
            }
            let mut digests = Vec::with_capacity(spans.len());
            let sum = |values: &[u8]| digests.push(digest(values));
            flow::read_spans(spans.iter().zip(offsets), block.bytes_mut(), scratch, sum)?;
            Ok(Vec::from_iter(spans.into_iter().zip(digests).zip(trailers)))
        };

        let (pages, rest) = head.split_at(head.len() / PAGE * PAGE);
        self.write_all(pages).cannot("write")?;
        let mut left_over = rest.to_vec();
        flow::stream_batches(
            blobs,
            settings.threads,
            false,
            Block::WORTH_A_WRITE,
            fill,
            |filled, block| {
                let mut value_bytes = 0;
                for ((span, digest), trailer) in filled {
                    note(&span, digest, &mut block.bytes_mut()[trailer]);
                    value_bytes += span.range.len();
                }
                block.bytes_mut()[..left_over.len()].copy_from_slice(&left_over);
                let whole_pages = block.len() / PAGE * PAGE;
                left_over = block.bytes()[whole_pages..].to_vec();
                block.truncate(whole_pages);
                self.write_block(block).cannot("write")?;
                progress::advance(settings.progress.as_ref(), value_bytes)
            },
        )?;
        self.write_all(&left_over).cannot("write")
    }
}
