//! Checking every byte of a file, chunk by chunk as it lies.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::PblobFile;
use super::stored::StoredBlob;
use crate::base::error::{Error, Result, ensure};
use crate::base::hash::Hasher;
use crate::base::parallel;
use crate::base::progress;
use crate::base::sync::lock;
use crate::base::wire::pb::Codec;
use crate::flow::Wanted;
use crate::flow::{Scratch, Source, batches};

/// A blob, one of its pieces, and one of that piece's chunks.
type Chunk = (Arc<StoredBlob>, usize, usize);

impl PblobFile {
    /// One error for each damaged blob; or, if those are whole, one for damage between them.
    pub fn verify(self: &Arc<Self>, bytes: usize) -> Result<Vec<Error>> {
        let chunks = (0..self.storages()).flat_map(|slot| {
            let blob = StoredBlob::open(self.clone(), slot).map(Arc::new);
            let failure = blob.as_ref().err().cloned();
            let chunks = blob.into_iter().flat_map(|blob| {
                (0..blob.pieces.len()).flat_map(move |piece| {
                    let blob = blob.clone();
                    (0..blob.pieces[piece].cuts.chunks())
                        .map(move |chunk| (blob.clone(), piece, chunk))
                })
            });
            chunks.map(Ok).chain(failure.map(Err)).map(move |chunk| (slot, chunk))
        });
        let size = |(_, chunk): &(usize, Result<Chunk>)| {
            chunk
                .as_ref()
                .map_or(0, |(blob, piece, chunk)| blob.pieces[*piece].cuts.length_of(*chunk))
        };
        let damage = Mutex::new(BTreeMap::new());
        let threads = self.settings().threads;
        parallel::for_each_read(
            threads,
            bytes,
            batches(chunks, size),
            |batch, scratch: &mut Scratch| {
                let mut wanted = Wanted::default();
                for (blob, piece, chunk) in batch.iter().flat_map(|(_, chunk)| chunk) {
                    blob.announce_chunk(&blob.pieces[*piece], *chunk, &mut wanted);
                }
                scratch.gatherer.plan(wanted);
                for (slot, chunk) in batch {
                    if let Err(error) = chunk.and_then(|chunk| self.verify_chunk(chunk, scratch)) {
                        let error =
                            self.own().add_location(self.explain(error)).in_blob(&self.name(slot));
                        if !error.is_loss() && !error.is_bad_sector() {
                            return Err(error);
                        }
                        lock(&damage).entry(slot).or_insert(error);
                    }
                }
                Ok(())
            },
        )?;
        let damage: Vec<_> = std::mem::take(&mut *lock(&damage)).into_values().collect();
        if damage.is_empty() { Error::faults(self.verify_framing()) } else { Ok(damage) }
    }

    fn verify_chunk(&self, (blob, piece, chunk): Chunk, scratch: &mut Scratch) -> Result<()> {
        let piece = &blob.pieces[piece];
        let length = piece.cuts.length_of(chunk);
        let mut read = || {
            scratch.with_buffer(length, |values, scratch| {
                blob.read_chunk(piece, chunk, values, scratch)?;
                blob.form.dtype.check_values(values)
            })
        };
        match &self.settings().known.findings {
            Some(findings) => findings.check_once(blob.identity(piece, chunk)?, read)?,
            None => read()?,
        }
        progress::advance(self.settings().progress.as_ref(), length)
    }

    /// Checks the bytes that no other hash covers. Coded chunks are among them, since a zstd
    /// frame has bits that do not affect what it decodes to.
    pub fn verify_framing(self: &Arc<Self>) -> Result<()> {
        let verify = || {
            let mut hasher = Hasher::new();
            let mut position = 0;
            let mut planned = 0;
            let mut buffer = vec![0; 1 << 18];
            let mut scratch = Scratch::default();
            let ranges = self.separately_hashed()?;
            for (at, &(offset, length)) in ranges.iter().enumerate() {
                // The gaps between small chunks are read with those chunks, a block at a time.
                if position < offset && position >= planned {
                    let ends = ranges[at..].iter().map(|(offset, _)| *offset);
                    let near = ends.take_while(|end| end - position <= self.own().read_ahead() / 2);
                    planned = near.last().unwrap_or(offset);
                    let mut wanted = Wanted::default();
                    self.own().announce(position, planned - position, &mut wanted);
                    scratch.gatherer.plan(wanted);
                }
                ensure!(
                    offset.saturating_add(length) <= self.index_offset,
                    Damaged,
                    "a chunk lies past the start of the index"
                );
                while position < offset {
                    let gap = &mut buffer[..(offset - position).min(1 << 18)];
                    self.own().read_buffered(position, gap, &mut scratch)?;
                    hasher.write(gap);
                    position += gap.len();
                }
                position = position.max(offset + length);
            }
            ensure!(
                self.framing_hash[..] == hasher.finish_128().to_le_bytes(),
                Damaged,
                "the framing or padding around the values fails its checksum"
            );
            Ok(())
        };
        verify().map_err(|error| self.own().add_location(error))
    }

    /// The offset and length of each raw chunk and outside table in this file, in order, and
    /// then the start of the index.
    fn separately_hashed(self: &Arc<Self>) -> Result<Vec<(usize, usize)>> {
        let mut ranges = vec![(self.index_offset, 0)];
        for slot in 0..self.storages() {
            let blob = StoredBlob::open(self.clone(), slot)?;
            for piece in blob.pieces.iter().filter(|piece| self.is_own(piece.first_file)) {
                ranges.extend(
                    piece
                        .outside
                        .iter()
                        .map(|table| (table.offset as usize, table.length as usize)),
                );
                let table = piece.table(self)?;
                let places = (0..piece.cuts.chunks()).flat_map(|chunk| table.chain(chunk));
                let raw =
                    places.filter(|place| self.is_own(place.file) && place.codec == Codec::Raw);
                ranges.extend(raw.map(|place| (place.offset, place.length)));
            }
        }
        ranges.sort_unstable();
        Ok(ranges)
    }
}
