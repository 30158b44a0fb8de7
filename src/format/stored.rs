//! Reading any range of a stored blob, whatever pieces it was written in.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;

use super::PblobFile;
use super::chunks::Place;
use super::layout::ALIGNMENT;
use super::piece::Piece;
use crate::base::error::{Error, Result, ensure, err};
use crate::base::hash::{Hasher, hash};
use crate::base::wire::{self, pb::Codec};
use crate::blob::ProtoFields;
use crate::codec::{self, Output};
use crate::flow::Wanted;
use crate::flow::{ChunkKey, Wait};
use crate::flow::{Reader, Scratch};
use crate::memory::HostBuffer;
use crate::types::shape::{Form, check_tiling};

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
struct Stretch {
    piece: usize,
    offset: usize,
    length: usize,
}

/// The bytes of one piece that a read wants from one of its chunks.
struct Want {
    piece: usize,
    chunk: usize,
    bytes: Range<usize>,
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

    fn run_at(&self, offset: usize) -> Result<Stretch> {
        if self.pieces.len() == 1 {
            return Ok(Stretch { piece: 0, offset, length: self.form.bytes - offset });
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
        Ok(Stretch {
            piece,
            offset: dtype.bytes_for(inner)?,
            length: dtype.bytes_for(run - inner % run)?,
        })
    }

    fn failed_checksum(&self, piece: &Piece, chunk: usize) -> Result<Error> {
        let last = *piece.table(&self.file)?.chain(chunk).last().expect("a chain has a place");
        Ok(self.file.input(last.file)?.add_location(err!(
            Damaged,
            "chunk {chunk}, at byte {}, fails its checksum",
            last.offset
        )))
    }

    /// The same for a chunk in all the steps that share it.
    pub fn identity(&self, piece: &Piece, chunk: usize) -> Result<u128> {
        let table = piece.table(&self.file)?;
        let mut identity = Hasher::new();
        identity.write(&table.hash(chunk).to_le_bytes());
        for place in table.chain(chunk) {
            identity.write(self.file.file_name(place.file)?.as_bytes());
            identity.write(bytemuck::bytes_of(&[
                place.offset,
                place.length,
                self.form.dtype as usize,
            ]));
        }
        Ok(identity.finish_128())
    }

    /// Fails at once if the blob has a chunk that another step was found to have lost.
    pub fn expect_no_known_loss(&self) -> Result<()> {
        let findings = self.file.settings().known.findings.as_ref();
        let Some(findings) = findings.filter(|findings| findings.has_losses()) else {
            return Ok(());
        };
        for piece in &self.pieces {
            for chunk in 0..piece.cuts.chunks() {
                findings.expect_no_loss(self.identity(piece, chunk)?)?;
            }
        }
        Ok(())
    }

    /// A failure here is left for the read to meet.
    pub fn announce_chunk(&self, piece: &Piece, chunk: usize, wanted: &mut Wanted) {
        for place in piece.table(&self.file).iter().flat_map(|table| table.chain(chunk)) {
            if !self.is_in_target(&place)
                && let Ok(input) = self.file.input(place.file)
            {
                input.announce(place.offset, place.length, wanted);
            }
        }
    }

    /// Decodes one whole chunk and, unless the user said not to, verifies it.
    pub fn read_chunk(
        &self,
        piece: &Piece,
        chunk: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        self.decode_chunk(piece, chunk, to, scratch).inspect_err(|error| {
            if let Some(findings) =
                self.file.settings().known.findings.as_ref().filter(|_| error.is_damage())
                && let Ok(identity) = self.identity(piece, chunk)
            {
                findings.note_loss(identity, error);
            }
        })
    }

    fn decode_chunk(
        &self,
        piece: &Piece,
        chunk: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let table = piece.table(&self.file)?;
        let chain = table.chain(chunk);
        if !self.file.settings().verify {
            return self.apply(&chain, to, scratch);
        }
        let found = match &chain[..] {
            [only] => self.read_hashed(only, to, scratch)?,
            links => self.apply(links, to, scratch).map(|()| hash(to))?,
        };
        if found != table.hash(chunk) {
            return Err(self.failed_checksum(piece, chunk)?);
        }
        Ok(())
    }

    /// Decodes a chunk that has no deltas, and hashes its values on their way to `to`.
    fn read_hashed(&self, place: &Place, to: &mut [u8], scratch: &mut Scratch) -> Result<u128> {
        let input = self.file.input(place.file)?;
        if place.codec == Codec::Raw {
            return input.read_hashed(place.offset, to, scratch);
        }
        scratch.with_buffer(place.length, |encoded, scratch| {
            input.read_buffered(place.offset, encoded, scratch)?;
            let mut hasher = Hasher::new();
            let is_cold = scratch.is_cold(to);
            let output = Output { values: to, is_cold, inspect: &mut |tile| hasher.write(tile) };
            codec::decode_to(place.codec, self.form.dtype, encoded, output)
                .map_err(|error| input.add_location(error))?;
            Ok(hasher.finish_128())
        })
    }

    /// Decodes links of a chain, each onto what the one before left in `to`.
    fn apply(&self, links: &[Place], to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        for place in links {
            let input = self.file.input(place.file)?;
            if place.codec == Codec::Raw {
                input.read_buffered(place.offset, to, scratch)?;
                continue;
            }
            scratch.with_buffer(place.length, |encoded, scratch| {
                input.read_buffered(place.offset, encoded, scratch)?;
                codec::decode(place.codec, self.form.dtype, encoded, to)
                    .map_err(|error| input.add_location(error))
            })?;
        }
        Ok(())
    }

    /// Whether the target has most likely had this link of a chain applied to it.
    fn is_in_target(&self, place: &Place) -> bool {
        let files = self.file.settings().known.files_in_targets.as_ref();
        files.is_some_and(|files| {
            self.file.file_name(place.file).is_ok_and(|name| files.contains(name))
        })
    }

    /// Tries to make `to` the chunk without reading the links that it has had. Which those are is
    /// only a guess, so the hash alone says whether that worked.
    fn catch_up(&self, want: &Want, to: &mut [u8], scratch: &mut Scratch) -> Result<bool> {
        let table = self.pieces[want.piece].table(&self.file)?;
        let is_current = |values: &[u8]| hash(values) == table.hash(want.chunk);
        let chain = table.chain(want.chunk);
        let applied = chain.iter().take_while(|place| self.is_in_target(place)).count();
        Ok(is_current(to)
            || (1..chain.len()).contains(&applied)
                && self.apply(&chain[applied..], to, scratch).is_ok()
                && is_current(to))
    }

    /// The usual read, of exactly one chunk of the only piece, which needs no plan.
    fn whole_chunk(&self, range: Range<usize>) -> Option<(&Piece, usize)> {
        let [piece] = &self.pieces[..] else { return None };
        let chunk = range.start / piece.cuts.chunk_bytes;
        let is_whole = range.start == chunk * piece.cuts.chunk_bytes
            && range.len() == piece.cuts.length_of(chunk);
        (is_whole && !range.is_empty()).then_some((piece, chunk))
    }

    /// What a range of the blob needs of each chunk under it. Each chunk is named once.
    fn plan(&self, range: Range<usize>) -> Result<SmallVec<[Want; 2]>> {
        let Form { dtype, dims, .. } = &self.form;
        let mut wants = SmallVec::new();
        let mut position = range.start;
        let mut unplanned = range.len();
        while unplanned > 0 {
            let run = self.run_at(position)?;
            let Piece { region, cuts, .. } = &self.pieces[run.piece];
            let before =
                |offset| dtype.bytes_for(region.count_before(dims, dtype.count_in(offset)));
            // A piece is planned whole, at the first of its runs in the range.
            if position == range.start || before(range.start)? == run.offset {
                let is_last_run = run.length >= range.end - position;
                let end = if is_last_run {
                    run.offset + range.end - position
                } else {
                    before(range.end)?
                };
                unplanned -= end - run.offset;
                for chunk in run.offset / cuts.chunk_bytes..end.div_ceil(cuts.chunk_bytes) {
                    let start = chunk * cuts.chunk_bytes;
                    let bytes = start.max(run.offset)..end.min(start + cuts.chunk_bytes);
                    wants.push(Want { piece: run.piece, chunk, bytes });
                }
            }
            position += run.length;
        }
        Ok(wants)
    }

    fn read(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        if let Some((piece, chunk)) = self.whole_chunk(offset..offset + to.len()) {
            return self.read_chunk(piece, chunk, to, scratch);
        }
        // Threads that want the same chunks each decode those that the others have not begun.
        let mut deferred = Vec::new();
        for want in self.plan(offset..offset + to.len())? {
            if !self.serve(&want, Wait::No, offset, to, scratch)? {
                deferred.push(want);
            }
        }
        deferred
            .iter()
            .try_for_each(|want| self.serve(want, Wait::Yes, offset, to, scratch).map(drop))
    }

    /// Puts the wanted bytes in their places in `to`, which holds the blob from `offset` on.
    fn serve(
        &self,
        want: &Want,
        wait: Wait,
        offset: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<bool> {
        let Form { dtype, dims, .. } = &self.form;
        let piece = &self.pieces[want.piece];
        let length = piece.cuts.length_of(want.chunk);
        if want.bytes.len() == length && to.len() == length {
            return self.read_chunk(piece, want.chunk, to, scratch).map(|()| true);
        }
        let scatter = |values: &[u8]| {
            let run = dtype.bytes_for(piece.region.run_length(dims))?;
            let mut at = want.bytes.start;
            while at < want.bytes.end {
                let len = (run - at % run).min(want.bytes.end - at);
                let place = dtype.bytes_for(piece.region.to_outer(dims, dtype.count_in(at)))?;
                to[place - offset..][..len]
                    .copy_from_slice(&values[at % piece.cuts.chunk_bytes..][..len]);
                at += len;
            }
            Ok(want.bytes.len())
        };
        let key = ChunkKey {
            file: self.file.id(),
            slot: self.slot,
            piece: want.piece,
            chunk: want.chunk,
        };
        let cache = scratch.chunks.clone();
        let decode = |values: &mut [u8]| self.read_chunk(piece, want.chunk, values, scratch);
        cache.visit(key, length, self.pieces_abreast(piece), wait, decode, scatter)
    }

    /// About how many pieces a read passes through before it returns to this one.
    fn pieces_abreast(&self, piece: &Piece) -> usize {
        let across = |dims: &[usize]| dims.iter().skip(1).product::<usize>();
        across(&self.form.dims).div_ceil(across(&piece.region.extent)).min(self.pieces.len())
    }
}

impl Reader for StoredBlob {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.read(offset, to, scratch).map_err(|error| self.file.explain(error))
    }

    fn refresh_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let length = to.len();
        match self.plan(offset..offset + length).as_deref() {
            Ok([want])
                if self.pieces[want.piece].cuts.length_of(want.chunk) == length
                    && self.catch_up(want, to, scratch).unwrap_or(false) =>
            {
                Ok(())
            }
            _ => self.read_at(offset, to, scratch),
        }
    }

    /// Equal values in two places have different fingerprints, since one copy may be damaged.
    fn fingerprint(&self, range: Range<usize>) -> Option<u128> {
        let mut print = Hasher::new();
        print.write(self.file.own().path().parent()?.as_os_str().as_encoded_bytes());
        if let Some((piece, chunk)) = self.whole_chunk(range.clone()) {
            print.write(&self.identity(piece, chunk).ok()?.to_le_bytes());
            return Some(print.finish_128());
        }
        print.write(bytemuck::cast_slice(&self.form.dims));
        print.write(bytemuck::bytes_of(&[range.start, range.end]));
        for Want { piece, chunk, .. } in self.plan(range).ok()? {
            let Piece { region, cuts, .. } = &self.pieces[piece];
            print.write(&self.identity(&self.pieces[piece], chunk).ok()?.to_le_bytes());
            print.write(bytemuck::bytes_of(&[chunk, cuts.chunk_bytes]));
            print.write(bytemuck::cast_slice(&region.origin));
            print.write(bytemuck::cast_slice(&region.extent));
        }
        Some(print.finish_128())
    }

    fn announce(&self, range: Range<usize>, wanted: &mut Wanted) {
        if let Some((piece, chunk)) = self.whole_chunk(range.clone()) {
            return self.announce_chunk(piece, chunk, wanted);
        }
        for want in self.plan(range).unwrap_or_default() {
            // The read that comes first to a chunk is most likely the one that decodes it.
            let piece = &self.pieces[want.piece];
            if want.bytes.start.is_multiple_of(piece.cuts.chunk_bytes) {
                self.announce_chunk(piece, want.chunk, wanted);
            }
        }
    }

    fn span_end(&self, offset: usize) -> Option<usize> {
        let run = self.run_at(offset).ok()?;
        let piece = &self.pieces[run.piece];
        let chunk_bytes = piece.cuts.chunk_bytes;
        let end = offset + run.length.min(chunk_bytes - run.offset % chunk_bytes);
        (self.pieces_abreast(piece) == 1).then_some(end)
    }

    fn mapped(&self) -> Option<HostBuffer> {
        let [piece] = &self.pieces[..] else { return None };
        let table = self.file.own().is_mapped().then(|| piece.table(&self.file))?.ok()?;
        let (file, offset) = table.stretch()?;
        let input = self.file.input(file).ok()?;
        let pages = input.mapped(offset, self.form.bytes, ALIGNMENT)?;
        self.file.claim_pages(&input, offset..offset + pages.len(), self.slot).then_some(pages)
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
