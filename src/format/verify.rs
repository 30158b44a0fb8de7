//! Checking every byte of a file, chunk by chunk as it lies.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

use super::PblobFile;
use super::stored::StoredBlob;
use crate::error::{Error, Result, ensure};
use crate::hash::Hasher;
use crate::parallel::{self, lock};
use crate::progress;
use crate::state::{Scratch, Source, batches};
use crate::wire::pb::Codec;

/// Chunks that were found good, so that those which many steps share are read once.
#[derive(Default)]
pub(crate) struct GoodChunks(Mutex<HashSet<u128>>);

/// A blob, one of its pieces, and one of that piece's chunks.
type Chunk = (Arc<StoredBlob>, usize, usize);

impl PblobFile {
    /// One error for each damaged blob; or, if those are whole, one for damage between them.
    pub fn verify(self: &Arc<Self>, bytes: usize, good: Option<&GoodChunks>) -> Result<Vec<Error>> {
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
        let threads = parallel::threads_for(self.settings().threads, bytes);
        parallel::for_each(threads, batches(chunks, size), |batch, scratch: &mut Scratch| {
            for (slot, chunk) in batch {
                if let Err(error) = chunk.and_then(|chunk| self.verify_chunk(chunk, good, scratch))
                {
                    let error = self.own().locate(self.explain(error)).in_blob(&self.name(slot));
                    if !error.is_loss() {
                        return Err(error);
                    }
                    lock(&damage).entry(slot).or_insert(error);
                }
            }
            Ok(())
        })?;
        let damage: Vec<_> = std::mem::take(&mut *lock(&damage)).into_values().collect();
        if damage.is_empty() { Error::losses(self.verify_framing()) } else { Ok(damage) }
    }

    fn verify_chunk(
        &self,
        (blob, piece, chunk): Chunk,
        good: Option<&GoodChunks>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let piece = &blob.pieces[piece];
        let length = piece.cuts.length_of(chunk);
        let mut read = || {
            scratch.with_buffer(length, |values, scratch| {
                blob.read_chunk(piece, chunk, values, scratch)?;
                blob.form.dtype.check_values(values)
            })
        };
        if let Some(GoodChunks(good)) = good {
            let table = piece.table(self)?;
            let mut identity = Hasher::new();
            identity.write(&table.hash(chunk).to_le_bytes());
            for place in table.chain(chunk) {
                identity.write(self.file_name(place.file)?.as_bytes());
                identity.write(bytemuck::bytes_of(&[
                    place.offset,
                    place.length,
                    blob.form.dtype as usize,
                ]));
            }
            if !lock(good).contains(&identity.finish_128()) {
                read()?;
                lock(good).insert(identity.finish_128());
            }
        } else {
            read()?;
        }
        progress::advance(self.settings().progress.as_ref(), length)
    }

    /// Checks the bytes that no other hash covers. Coded chunks are among them, since a zstd
    /// frame has bits that do not affect what it decodes to.
    pub fn verify_framing(self: &Arc<Self>) -> Result<()> {
        let verify = || {
            let mut hasher = Hasher::new();
            let mut position = 0;
            let mut buffer = vec![0; 1 << 18];
            let mut scratch = Scratch::default();
            for (offset, length) in self.separately_hashed()? {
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
        verify().map_err(|error| self.own().locate(error))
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
