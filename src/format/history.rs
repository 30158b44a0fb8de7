//! What an earlier file offers to the one being written: chunks to refer to, and bases for deltas.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::PblobFile;
use super::chunks::{Chain, Place};
use super::layout::SMALL_PIECE;
use super::patrol::{LeantOn, ReadBack};
use super::recent::{Kept, Recent};
use super::stored::StoredBlob;
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::parallel;
use crate::flow::{Named, Scratch, Span, chunk_bytes, distinct};
use crate::memory::resize_buffer;
use crate::state::State;
use crate::types::dtype::DType;

/// How a save may lean on an earlier one.
#[derive(Clone)]
pub(crate) struct Sharing {
    pub reuse: bool,
    /// Which chunks are read and verified before they are referred to.
    pub read_back: ReadBack,
    /// The most deltas in one chain. 0 turns them off.
    pub deltas: usize,
    /// About how many steps the store keeps at once.
    pub kept_steps: usize,
}

/// Writing small constants again, such as a run's configs, costs less than depending on one more
/// file. Chunks are small below the first size, unless together they reach the second.
const SMALL_CHUNK: usize = 8 << 10;
const MANY_SMALL_CHUNKS: usize = 256 << 10;

impl Sharing {
    /// Whether to keep a file of `length` bytes alive in order not to write `used` bytes.
    ///
    /// Every other step that is kept shares the file. Together they must save seven eighths of its
    /// length, so that a store is never much larger than its steps would be on their own.
    fn pays(&self, used: usize, length: usize) -> bool {
        // With many steps kept, each must still use a sixteenth of the file.
        let kept_steps = self.kept_steps.clamp(2, 28);
        used.saturating_mul(kept_steps) / 2 >= length - length / 8
    }
}

#[derive(Clone, Copy)]
struct Address {
    blob: usize,
    piece: usize,
    chunk: usize,
}

/// Whatever goes wrong in reading the earlier file only means that a chunk is written afresh.
pub(crate) struct History {
    file: Arc<PblobFile>,
    sharing: Sharing,
    blobs: Vec<StoredBlob>,
    by_name: HashMap<String, usize>,
    by_hash: HashMap<(u128, DType), Address>,
    /// Files, by position, that are gone or that should be let go.
    unusable_files: HashSet<usize>,
    recent: Arc<Recent>,
}

/// What a chunk was in the earlier file.
pub(super) struct Base {
    pub values: Vec<u8>,
    chain: Chain,
    /// Of the chain's stored bytes, if the next save could use it.
    digest: Option<u128>,
}

/// The digest of a chain, from that of its earlier links and the bytes of its last.
fn extended(digest: u128, stored: &[u8]) -> u128 {
    hash(bytemuck::bytes_of(&[digest, hash(stored)]))
}

/// Opens the storages in these slots and fetches their chunk tables, which may each need a read.
fn open_all(file: &Arc<PblobFile>, storages: &[(usize, Named<'_>)]) -> Vec<Option<StoredBlob>> {
    /// A table costs about as much as copying this share of its blob.
    const SHARE: usize = 256;
    let bytes = storages.iter().map(|(_, (_, blob))| blob.size() / SHARE).sum();
    let threads = parallel::threads_for(file.settings().threads, bytes);
    let mut opened = Vec::from_iter(storages.iter().map(|_| None));
    parallel::for_all(threads, storages.iter().zip(&mut opened), |((slot, _), place)| {
        *place = StoredBlob::open(file.clone(), *slot).ok();
        for piece in place.iter().flat_map(|blob| &blob.pieces) {
            drop(piece.table(file));
        }
    });
    opened
}

impl History {
    /// `is_live` says whether a file would be kept even if nothing referred to its chunks, and
    /// `is_avoided` whether the new file must not refer to it.
    pub fn new(
        file: Arc<PblobFile>,
        state: &State,
        sharing: Sharing,
        recent: Arc<Recent>,
        is_live: impl Fn(&str) -> bool,
        is_avoided: impl Fn(&str) -> bool,
    ) -> Self {
        let mut blobs = Vec::new();
        let mut by_name = HashMap::new();
        let mut by_hash = HashMap::new();
        let mut used = HashMap::<usize, HashMap<usize, usize>>::new();
        let storages = distinct(state.blobs()).0.into_iter().enumerate();
        let storages: Vec<_> = storages.filter(|(_, (_, it))| it.size() >= SMALL_PIECE).collect();
        let opened = open_all(&file, &storages);
        for ((_, (name, _)), blob) in storages.into_iter().zip(opened) {
            let Some(blob) = blob else { continue };
            for (at, piece) in blob.pieces.iter().enumerate() {
                let Ok(table) = piece.table(&file) else { continue };
                for chunk in 0..piece.cuts.chunks() {
                    let address = Address { blob: blobs.len(), piece: at, chunk };
                    by_hash.insert((table.hash(chunk), blob.form.dtype), address);
                    for place in table.chain(chunk) {
                        used.entry(place.file).or_default().insert(place.offset, place.length);
                    }
                }
            }
            by_name.insert(name, blobs.len());
            blobs.push(blob);
        }
        let is_worth_keeping = |position: usize, used: usize| -> Result<bool> {
            let name = file.file_name(position)?;
            if is_avoided(name) {
                return Ok(false);
            }
            let length = file.input(position)?.len();
            // Without deltas, `paying_files` judges by what the new file uses.
            Ok(sharing.deltas == 0 || used >= length / 2 || is_live(name))
        };
        let unusable_files = used
            .into_iter()
            .filter(|(position, places)| {
                !is_worth_keeping(*position, places.values().sum()).unwrap_or(false)
            })
            .map(|(position, _)| position)
            .collect();
        recent.begin_save();
        Self { file, sharing, blobs, by_name, by_hash, unusable_files, recent }
    }

    /// The name of a file that a chain from here refers to.
    pub(super) fn file_name(&self, position: usize) -> Result<&str> {
        self.file.file_name(position)
    }

    /// Whether a chunk that [`find`](Self::find) gives is neither read back nor known to be worth
    /// reusing. With deltas each chunk is settled at once, since it may become a delta instead.
    pub(super) fn only_proposes(&self) -> bool {
        self.sharing.deltas == 0
    }

    pub(super) fn makes_deltas(&self) -> bool {
        self.sharing.deltas > 0
    }

    fn leant_on(&self, position: usize) -> Option<LeantOn<'_>> {
        let input = self.file.input(position).ok()?;
        let name = self.file.file_name(position).ok()?;
        Some(LeantOn { name, len: input.len(), modified: input.modified() })
    }

    /// The files at these positions as they are now, before any is read back.
    pub(super) fn leant_on_files(&self, positions: &HashSet<usize>) -> HashMap<usize, LeantOn<'_>> {
        positions
            .iter()
            .filter_map(|&position| Some((position, self.leant_on(position)?)))
            .collect()
    }

    /// The offsets at which a file's chunks are to be read back in this save.
    pub(super) fn due_for_reading(&self, file: Option<&LeantOn<'_>>) -> Range<usize> {
        match (&self.sharing.read_back, file) {
            (ReadBack::Nothing, _) => 0..0,
            (ReadBack::InTurns(patrol), Some(file)) => patrol.due(file),
            _ => 0..usize::MAX,
        }
    }

    pub(super) fn note_reading(&self, files: &[LeantOn<'_>], were_intact: bool) {
        if let ReadBack::InTurns(patrol) = &self.sharing.read_back {
            patrol.note(files, were_intact);
        }
    }

    /// Whether what is read back is not read again by the next saves.
    pub(super) fn reads_in_turns(&self) -> bool {
        matches!(self.sharing.read_back, ReadBack::InTurns(_))
    }

    /// The positions of the files that are worth leaning on, for a new file that wants these places.
    pub(super) fn paying_files<'p>(
        &self,
        places: impl Iterator<Item = &'p Place>,
    ) -> HashSet<usize> {
        let mut used = HashMap::<usize, (usize, usize)>::new();
        for place in places {
            let (total, largest) = used.entry(place.file).or_default();
            *total += place.length;
            *largest = place.length.max(*largest);
        }
        used.retain(|&position, &mut (total, largest)| {
            let is_small = largest < SMALL_CHUNK && total < MANY_SMALL_CHUNKS;
            let length = self.file.input(position).map(|input| input.len());
            !is_small && length.is_ok_and(|length| self.sharing.pays(total, length))
        });
        used.into_keys().collect()
    }

    /// Where a chunk with this hash is already.
    pub(super) fn find(&self, span: &Span<'_>, hash: u128, scratch: &mut Scratch) -> Option<Chain> {
        let (_, chain) = self.find_chunk(span, hash)?;
        (self.only_proposes() || self.is_intact(span, hash, scratch)).then_some(chain)
    }

    fn find_chunk(&self, span: &Span<'_>, hash: u128) -> Option<(Address, Chain)> {
        let key = (hash, span.reader.blob.dtype());
        let address = *self.by_hash.get(&key).filter(|_| self.sharing.reuse)?;
        Some((address, self.chain(address, span.range.len())?))
    }

    /// Reads back the chunk with this hash, if the sharing asks for that.
    pub(super) fn is_intact(&self, span: &Span<'_>, hash: u128, scratch: &mut Scratch) -> bool {
        let Some((address, chain)) = self.find_chunk(span, hash) else { return false };
        let kept = (chain.len() > 1).then(|| self.recent.take(span.reader.name, span.range.start));
        let kept = kept.flatten().filter(|kept| kept.hash == hash);
        if !matches!(self.sharing.read_back, ReadBack::Nothing)
            && kept.as_ref().is_none_or(|kept| self.digest(&chain, scratch) != Some(kept.digest))
        {
            let read = |values: &mut [u8], scratch: &mut _| self.read(address, values, scratch);
            if scratch.with_buffer(span.range.len(), read).is_err() {
                return false;
            }
        }
        if let Some(kept) = kept {
            self.recent.keep(span.reader.name, span.range.start, kept);
        }
        true
    }

    /// What the blob of this name had in this chunk, if a delta may build on it. Its stored bytes
    /// are always read, so that no delta leans on damage.
    pub(super) fn previous(&self, span: &Span<'_>, scratch: &mut Scratch) -> Option<Base> {
        let form = &span.reader.blob.form;
        let blob = *self.by_name.get(span.reader.name).filter(|_| self.sharing.deltas > 0)?;
        let StoredBlob { form: earlier, pieces, .. } = &self.blobs[blob];
        let cut = chunk_bytes(form.dtype).min(form.bytes);
        if earlier != form || pieces.len() != 1 || pieces[0].cuts.chunk_bytes != cut {
            return None;
        }
        let address = Address { blob, piece: 0, chunk: span.range.start / cut };
        let chain = self
            .chain(address, span.range.len())
            .filter(|chain| chain.len() <= self.sharing.deltas)?;
        let hash = pieces[0].table(&self.file).ok()?.hash(address.chunk);
        // Values that come from a file are a tool's, which is expected to use little memory. And
        // a chunk that is whole in the earlier file is seldom worth keeping: it may get no delta.
        let may_keep = span.reader.blob.origin().is_none() && chain.len() > 1;
        let digest = may_keep.then(|| self.digest(&chain, scratch)).flatten();
        let mut values = match self.recent.take(span.reader.name, span.range.start) {
            Some(kept) if kept.hash == hash && Some(kept.digest) == digest => {
                return Some(Base { values: kept.values, chain, digest });
            }
            _ if digest.is_some() => Vec::new(),
            _ => scratch.take_buffer(),
        };
        self.read(address, resize_buffer(&mut values, span.range.len()).ok()?, scratch).ok()?;
        values.truncate(span.range.len());
        Some(Base { values, chain, digest })
    }

    /// Ends the use of a base. `delta` is the new values, their hash and their encoding, if they got
    /// one. Returns the base's places.
    pub(super) fn build_on(
        &self,
        Base { mut values, chain, digest }: Base,
        span: &Span<'_>,
        delta: Option<(&[u8], u128, &[u8])>,
        scratch: &mut Scratch,
    ) -> Chain {
        match delta.zip(digest) {
            Some(((new, hash, coded), digest)) if chain.len() < self.sharing.deltas => {
                values.copy_from_slice(new);
                let kept = Kept { values, hash, digest: extended(digest, coded) };
                drop(self.recent.keep(span.reader.name, span.range.start, kept));
            }
            _ if digest.is_none() => scratch.give_back(values),
            _ => {}
        }
        chain
    }

    fn digest(&self, chain: &Chain, scratch: &mut Scratch) -> Option<u128> {
        chain.iter().try_fold(0, |digest, place| {
            let read = |stored: &mut [u8], scratch: &mut _| {
                self.file.input(place.file)?.read_buffered(place.offset, stored, scratch)?;
                Ok(extended(digest, stored))
            };
            scratch.with_buffer(place.length, read).ok()
        })
    }

    fn chain(&self, Address { blob, piece, chunk }: Address, length: usize) -> Option<Chain> {
        let piece = &self.blobs[blob].pieces[piece];
        let chain = piece.table(&self.file).ok()?.chain(chunk);
        let usable = piece.cuts.length_of(chunk) == length
            && chain.iter().all(|place| !self.unusable_files.contains(&place.file));
        usable.then_some(chain)
    }

    fn read(
        &self,
        Address { blob, piece, chunk }: Address,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let blob = &self.blobs[blob];
        blob.read_chunk(&blob.pieces[piece], chunk, to, scratch)
    }
}
