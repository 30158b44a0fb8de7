//! Reading any range of a stored blob, whatever pieces it was written in.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;

use super::PblobFile;
use super::piece::Piece;
use super::records::ALIGNMENT;
use crate::blob::ProtoFields;
use crate::codec;
use crate::error::{Error, Result, ensure, err};
use crate::hash::hash;
use crate::memory::HostBuffer;
use crate::shape::{Form, check_tiling};
use crate::state::{Reader, Scratch};
use crate::wire::{self, pb::Codec};

/// The most chunks that a thread keeps while it reads across pieces that lie side by side.
const MOST_CACHED: usize = 32;

pub(crate) struct StoredBlob {
    pub file: Arc<PblobFile>,
    slot: usize,
    pub form: Form,
    /// In the order of their origins, without the empty ones.
    pub pieces: SmallVec<[Piece; 1]>,
    /// Where the search for a piece starts. It is nearly always that one or the next.
    last_piece: AtomicUsize,
}

/// A stretch that is contiguous both in the blob and in one piece. All three are in bytes.
struct Run {
    piece: usize,
    offset: usize,
    length: usize,
}

impl StoredBlob {
    pub fn open(file: Arc<PblobFile>, slot: usize) -> Result<Self> {
        let mut encoded = SmallVec::<[&[u8]; 1]>::new();
        let form = ProtoFields::parse(file.encoded_blob(slot), &file.settings().limits, |piece| {
            encoded.push(piece)
        })?
        .form;
        let mut pieces = SmallVec::<[Piece; 1]>::new();
        for piece in encoded {
            let piece = Piece::new(wire::decode(file.share(piece))?, &form)?;
            if piece.cuts.piece_bytes > 0 {
                pieces.push(piece);
            }
        }
        if !matches!(&pieces[..], [only] if only.cuts.piece_bytes == form.bytes) {
            check_tiling(&form.dims, pieces.iter().map(|piece| &piece.region))
                .map_err(|cause| err!(Damaged, "{cause}"))?;
            pieces.sort_by(|a, b| a.region.origin.cmp(&b.region.origin));
        }
        Ok(Self { file, slot, form, pieces, last_piece: AtomicUsize::new(0) })
    }

    fn run_at(&self, offset: usize) -> Result<Run> {
        if self.pieces.len() == 1 {
            return Ok(Run { piece: 0, offset, length: self.form.bytes - offset });
        }
        let Form { dtype, dims, .. } = &self.form;
        let start = self.last_piece.load(Relaxed);
        let holds = |piece: usize| {
            Some((piece, self.pieces[piece].region.to_inner(dims, dtype.count_in(offset))?))
        };
        let (piece, inner) = (start..self.pieces.len())
            .chain(0..start)
            .find_map(holds)
            .ok_or_else(|| err!(Damaged, "no piece holds byte {offset}"))?;
        self.last_piece.store(piece, Relaxed);
        let run = self.pieces[piece].region.run_length(dims);
        Ok(Run {
            piece,
            offset: dtype.bytes_for(inner)?,
            length: dtype.bytes_for(run - inner % run)?,
        })
    }

    fn failed_checksum(&self, piece: &Piece, chunk: usize) -> Result<Error> {
        let last = *piece.table(&self.file)?.chain(chunk).last().expect("a chain has a place");
        Ok(self.file.input(last.file)?.locate(err!(
            Damaged,
            "chunk {chunk}, at byte {}, fails its checksum",
            last.offset
        )))
    }

    /// Decodes one whole chunk and, unless the user said not to, verifies it.
    pub fn read_chunk(
        &self,
        piece: &Piece,
        chunk: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let table = piece.table(&self.file)?;
        for place in table.chain(chunk) {
            let input = self.file.input(place.file)?;
            match place.codec {
                Codec::Raw => input.read_buffered(place.offset, to, scratch)?,
                coded => scratch.with_buffer(place.length, |encoded, scratch| {
                    input.read_buffered(place.offset, encoded, scratch)?;
                    codec::decode(self.form.dtype, encoded, coded == Codec::Delta, to)
                        .map_err(|error| input.locate(error))
                })?,
            }
        }
        if self.file.settings().verify && hash(to) != table.hash(chunk) {
            return Err(self.failed_checksum(piece, chunk)?);
        }
        Ok(())
    }

    fn read(&self, mut offset: usize, mut to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        while !to.is_empty() {
            let run = self.run_at(offset)?;
            let piece = &self.pieces[run.piece];
            let chunk = run.offset / piece.cuts.chunk_bytes;
            let within = run.offset % piece.cuts.chunk_bytes;
            let chunk_length = piece.cuts.length_of(chunk);
            let part = to
                .split_off_mut(..to.len().min(run.length).min(chunk_length - within))
                .expect("it is within the rest");
            if part.len() == chunk_length {
                self.read_chunk(piece, chunk, part, scratch)?;
            } else {
                let key = [self.file.id(), self.slot, run.piece, chunk];
                let keep = self.pieces_abreast(piece).clamp(2, MOST_CACHED);
                let whole = scratch.cached(key, chunk_length, keep, |whole, scratch| {
                    self.read_chunk(piece, chunk, whole, scratch)
                })?;
                part.copy_from_slice(&whole[within..][..part.len()]);
            }
            offset += part.len();
        }
        Ok(())
    }

    /// About how many pieces a read passes through before it returns to this one.
    fn pieces_abreast(&self, piece: &Piece) -> usize {
        let across = |dims: &[usize]| dims.iter().skip(1).product::<usize>();
        across(&self.form.dims).div_ceil(across(&piece.region.extent))
    }
}

impl Reader for StoredBlob {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.read(offset, to, scratch).map_err(|error| self.file.explain(error))
    }

    fn span_end(&self, offset: usize) -> Option<usize> {
        let run = self.run_at(offset).ok()?;
        let piece = &self.pieces[run.piece];
        let chunk_bytes = piece.cuts.chunk_bytes;
        Some(match self.pieces_abreast(piece).min(MOST_CACHED) {
            1 => offset + run.length.min(chunk_bytes - run.offset % chunk_bytes),
            // The chunks at a span's ends are decoded twice, so take a few from each piece.
            abreast => offset + 2 * abreast * crate::state::chunk_bytes(self.form.dtype),
        })
    }

    fn mapped(&self) -> Option<HostBuffer> {
        let [piece] = &self.pieces[..] else { return None };
        let offset = piece.table(&self.file).ok()?.contiguous_at()?;
        self.file.input(piece.first_file).ok()?.mapped(offset, self.form.bytes, ALIGNMENT)
    }

    fn check_mapped(&self, offset: usize, span: &[u8]) -> Result<()> {
        let piece = &self.pieces[0];
        let chunk = offset / piece.cuts.chunk_bytes;
        ensure!(
            span.len() == piece.cuts.length_of(chunk),
            InvalidInput,
            "a mapped span is not one chunk"
        );
        if self.file.settings().verify && hash(span) != piece.table(&self.file)?.hash(chunk) {
            return Err(self.failed_checksum(piece, chunk)?);
        }
        Ok(())
    }
}
