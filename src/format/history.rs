//! What an earlier file offers to the one being written: chunks to refer to, and bases for deltas.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::PblobFile;
use super::chunks::Chain;
use super::records::SMALL_PIECE;
use super::stored::StoredBlob;
use crate::base::error::Result;
use crate::flow::{Scratch, chunk_bytes, distinct};
use crate::state::State;
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// How a save may lean on an earlier one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sharing {
    pub reuse: bool,
    /// Whether a chunk is read and verified before it is referred to.
    pub read_back: bool,
    /// The most deltas in one chain. 0 turns them off.
    pub deltas: usize,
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
    shunned: HashSet<usize>,
}

impl History {
    /// `is_live` says whether a file would be kept even if nothing referred to its chunks.
    pub fn new(
        file: Arc<PblobFile>,
        state: &State,
        sharing: Sharing,
        is_live: impl Fn(&str) -> bool,
    ) -> Self {
        let mut blobs = Vec::new();
        let mut by_name = HashMap::new();
        let mut by_hash = HashMap::new();
        let mut used = HashMap::<usize, HashMap<usize, usize>>::new();
        let storages = distinct(state.blobs()).0.into_iter().enumerate();
        for (slot, (name, _)) in storages.filter(|(_, (_, blob))| blob.size() >= SMALL_PIECE) {
            let Ok(blob) = StoredBlob::open(file.clone(), slot) else { continue };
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
            Ok(used >= file.input(position)?.len() / 2 || is_live(file.file_name(position)?))
        };
        let shunned = used
            .into_iter()
            .filter(|(position, places)| {
                !is_worth_keeping(*position, places.values().sum()).unwrap_or(false)
            })
            .map(|(position, _)| position)
            .collect();
        Self { file, sharing, blobs, by_name, by_hash, shunned }
    }

    /// The name of a file that a chain from here refers to.
    pub(super) fn file_name(&self, position: usize) -> Result<&str> {
        self.file.file_name(position)
    }

    /// Where a chunk with this hash is already.
    pub(super) fn find(
        &self,
        hash: u128,
        dtype: DType,
        length: usize,
        scratch: &mut Scratch,
    ) -> Option<Chain> {
        let address = *self.by_hash.get(&(hash, dtype)).filter(|_| self.sharing.reuse)?;
        let chain = self.chain(address, length)?;
        if self.sharing.read_back {
            scratch
                .with_buffer(length, |values, scratch| self.read(address, values, scratch))
                .ok()?;
        }
        Some(chain)
    }

    pub(super) fn offers_deltas(&self) -> bool {
        self.sharing.deltas > 0
    }

    /// Reads what the blob of this name had in the chunk at `offset`, if a delta may build on it.
    pub(super) fn previous(
        &self,
        name: &str,
        form: &Form,
        offset: usize,
        to: &mut [u8],
        scratch: &mut Scratch,
    ) -> Option<Chain> {
        let blob = *self.by_name.get(name)?;
        let StoredBlob { form: earlier, pieces, .. } = &self.blobs[blob];
        let cut = chunk_bytes(form.dtype).min(form.bytes);
        if earlier != form || pieces.len() != 1 || pieces[0].cuts.chunk_bytes != cut {
            return None;
        }
        let address = Address { blob, piece: 0, chunk: offset / cut };
        let chain =
            self.chain(address, to.len()).filter(|chain| chain.len() <= self.sharing.deltas)?;
        self.read(address, to, scratch).ok().map(|()| chain)
    }

    fn chain(&self, Address { blob, piece, chunk }: Address, length: usize) -> Option<Chain> {
        let piece = &self.blobs[blob].pieces[piece];
        let chain = piece.table(&self.file).ok()?.chain(chunk);
        let usable = piece.cuts.length_of(chunk) == length
            && chain.iter().all(|place| !self.shunned.contains(&place.file));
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
