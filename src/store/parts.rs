//! A step that many writers save together.

use std::collections::{BTreeSet, HashSet};

use prost::Message;

use super::{NewStep, Saved, Store, names, root};
use crate::error::{Result, ensure, err};
use crate::format::{Merger, WriteSettings};
use crate::hash::hash;
use crate::state::State;
use crate::wire::{self, pb};

/// # Many writers
///
/// Each of N processes saves its part and gets a receipt. You carry the receipts to one of them,
/// which commits. Until then the step does not exist; afterwards it is read like any other.
///
/// ```
/// use parablob::{Blob, State, Store, Value};
/// # let folder = tempfile::tempdir().unwrap();
/// # let store = Store::open(folder.path())?;
///
/// let mut receipts = Vec::new();
/// for rank in 0..2 {
///     let row = Blob::from_vec([1, 3], vec![rank as f32; 3])?;
///     let mut state = State::new();
///     state.insert("weight", Value::boxes(&[2, 3], [([rank, 0], &row)])?)?;
///     state.insert("seed", Value::of_this_rank(100 + rank))?;
///     state.insert("epoch", 4)?;
///     receipts.push(store.save_part(10, rank, 2, &state)?);
/// }
/// store.commit_parts(10, &receipts)?;
///
/// let step = store.open_step(10)?;
/// assert_eq!(step.get::<Blob<f32>>("weight")?.to_vec()?, [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
/// assert_eq!(step.get::<Vec<u32>>("seed")?, [100, 101]);
/// # Ok::<(), parablob::Error>(())
/// ```
impl Store {
    /// Writes one rank's part of a step, durably, and returns its receipt.
    ///
    /// The state may hold [boxes](crate::Value::boxes) and
    /// [values of this rank](crate::Value::of_this_rank). Maps are joined, so ranks may have
    /// different keys; anything else must be the same on all the ranks that have it. A part that
    /// is not committed within a day may be collected.
    pub fn save_part(
        &self,
        step: impl Into<NewStep>,
        rank: usize,
        ranks: usize,
        state: &State,
    ) -> Result<Vec<u8>> {
        ensure!(rank < ranks, InvalidInput, "there is no rank {rank} among {ranks}");
        self.wait()?;
        let step = step.into();
        let engine = &self.engine;
        let view = engine.log.view()?;
        // A rank's own last part has its boxes, and is far smaller than the index of all of them.
        let base = root::newest_commit(&view.root.steps)
            .map(|base| if base.parts.len() == ranks { &base.parts[rank][..] } else { &base.file });
        let file = names::new_part(step.step, rank);
        let settings = WriteSettings { progress: step.progress, ..engine.options.writing.clone() };
        let written = engine.write(&file, state, &settings, &view, base)?;
        let receipt = pb::Receipt {
            step: step.step,
            rank: rank as u64,
            ranks: ranks as u64,
            file,
            file_bytes: written.bytes as u64,
            hash: hash(&written.index).to_le_bytes().to_vec().into(),
            index: written.index.into(),
        };
        Ok(receipt.encode_to_vec())
    }

    /// Checks that the receipts, in any order, are of all the ranks and that their boxes cover
    /// each blob exactly. Then commits the step, as [`save`](Self::save) does.
    ///
    /// Ranks may hold the same box if they have the same values for it. If a step that the parts
    /// lean on has been pruned meanwhile, this fails with [`Missing`](crate::ErrorKind::Missing),
    /// and the parts have to be saved again.
    pub fn commit_parts(
        &self,
        step: impl Into<NewStep>,
        receipts: &[impl AsRef<[u8]>],
    ) -> Result<Saved> {
        self.wait()?;
        let step = step.into();
        let log = &self.engine.log;
        let commit = || {
            let receipts = in_rank_order(step.step, receipts)?;
            let view = log.view()?;
            let damaged = self.engine.check_vacant(&step, &view)?;
            let present = HashSet::<_>::from_iter(&view.names);
            let live = root::live_files(&view.root.steps);
            let mut merger = Merger::new(receipts.len(), &self.engine.checking());
            for receipt in &receipts {
                let pb::Receipt { rank, file, .. } = receipt;
                ensure!(
                    present.contains(file),
                    NotFound,
                    "the file of rank {rank}, {file}, is not in this store; do all the ranks see the same folder?"
                );
                ensure!(
                    !live.contains(&file[..]),
                    AlreadyExists,
                    "the receipt of rank {rank} is committed already"
                );
                merger.add(receipt)?;
            }
            let name = names::new_step(step.step);
            let (mut written, bytes) = merger.finish(log.storage.create(&name)?)?;
            written.sink.commit()?;
            let parts: Vec<_> = receipts.iter().map(|receipt| receipt.file.clone()).collect();
            let mut needs = BTreeSet::from_iter(written.needs);
            parts.iter().for_each(|part| drop(needs.take(part)));
            let entry = pb::Step {
                needs: needs.into_iter().collect(),
                parts,
                bytes: bytes as u64,
                added_bytes: receipts.iter().fold(written.bytes as u64, |sum, receipt| {
                    sum.saturating_add(receipt.file_bytes)
                }),
                ..step.entry(name)
            };
            let saved = self.engine.commit(&step, entry, damaged.as_deref(), written.sink)?;
            saved.ok_or_else(|| {
                err!(Missing, "a step that the parts lean on has been pruned; save them again")
            })
        };
        commit().map_err(|error| error.in_file(&log.path))
    }
}

fn in_rank_order(step: u64, encoded: &[impl AsRef<[u8]>]) -> Result<Vec<pb::Receipt>> {
    ensure!(!encoded.is_empty(), InvalidInput, "there are no receipts");
    let decode = |bytes: &[u8]| {
        wire::decode::<pb::Receipt>(bytes).map_err(|error| error.context("this is not a receipt"))
    };
    let mut receipts =
        encoded.iter().map(|bytes| decode(bytes.as_ref())).collect::<Result<Vec<_>>>()?;
    receipts.sort_by_key(|receipt| receipt.rank);
    let ranks = receipts[0].ranks;
    for (expected, receipt) in (0..).zip(&receipts) {
        let rank = receipt.rank;
        ensure!(
            names::kind(&receipt.file) == Some(names::Kind::Part),
            Damaged,
            "this is not a receipt: it names no part"
        );
        ensure!(
            receipt.step == step,
            Mismatch,
            "rank {rank} saved step {}, not {step}",
            receipt.step
        );
        ensure!(
            receipt.ranks == ranks && rank < ranks,
            Mismatch,
            "rank {rank} is one of {}, and rank 0 one of {ranks}",
            receipt.ranks
        );
        ensure!(rank >= expected, Mismatch, "there are two receipts of rank {rank}");
        ensure!(rank == expected, Mismatch, "the receipt of rank {expected} is missing");
    }
    ensure!(
        receipts.len() as u64 == ranks,
        Mismatch,
        "the receipt of rank {} is missing",
        receipts.len()
    );
    Ok(receipts)
}
