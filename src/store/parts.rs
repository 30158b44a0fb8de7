//! A step that many writers save together.

use std::collections::{BTreeSet, HashSet};

use prost::Message;

use super::commit::{Commit, Draft};
use super::engine::Engine;
use super::entry::Entry;
use super::log::View;
use super::{NewStep, Saved, Store, names};
use crate::base::error::{Result, ensure, err};
use crate::base::hash::hash;
use crate::base::wire::{self, pb};
use crate::format::Merger;
use crate::state::State;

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
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a rank out of range, and those of
    /// [writing](crate::ErrorKind#writing).
    pub fn save_part(
        &self,
        step: impl Into<NewStep>,
        rank: usize,
        ranks: usize,
        state: &State,
    ) -> Result<Vec<u8>> {
        ensure!(rank < ranks, InvalidInput, "there is no rank {rank} among {ranks}");
        self.background.wait();
        let step = step.into();
        let engine = &self.engine;
        let settings = engine.write_settings(&step);
        let write = || {
            let view = engine.log.view_or_create()?;
            // A rank compares with its own part of the earlier step. That part has the same boxes,
            // and its index is far smaller than the whole step's.
            let own_part = |base: &Entry| match base.parts.len() == ranks {
                true => base.parts[rank].clone(),
                false => base.file.clone(),
            };
            let may_lean = engine.options.makes_deltas() || !awaits_earlier_parts(&view, step.step);
            let history = if may_lean { engine.history(&view, &step, own_part) } else { None };
            let file = names::part(step.step, rank, engine.log.directory.new_id());
            engine
                .write(&file, Vec::new(), state, &settings, history)
                .map(|written| (file, written))
        };
        let (file, written) = match write() {
            Err(error) if error.is_disk_full() && engine.free_room() => write(),
            outcome => outcome,
        }?;
        let digests = &written.outside_digests;
        let receipt = pb::Receipt {
            step: step.step,
            rank: rank as u64,
            ranks: ranks as u64,
            file,
            file_bytes: written.bytes as u64,
            hash: hash(&written.index).to_le_bytes().to_vec().into(),
            index: written.index.into(),
            table_offsets: digests.iter().map(|(offset, _)| *offset).collect(),
            table_digests: digests.iter().flat_map(|(_, digest)| digest.to_le_bytes()).collect(),
        };
        Ok(receipt.encode_to_vec())
    }

    /// Checks that the receipts, in any order, are of all the ranks and that their boxes cover
    /// each blob exactly. Then commits the step, as [`save`](Self::save) does.
    ///
    /// Ranks may hold the same box if they have the same values for it. After a failure the parts
    /// stay, for another try: [discard](Self::discard_parts) them if there is to be none.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if the ranks disagree, and
    /// [`NotFound`](crate::ErrorKind::NotFound) if a part is not in the store.
    /// [`Missing`](crate::ErrorKind::Missing) if a step that the parts lean on has been pruned
    /// meanwhile: they have to be saved again. Otherwise those of [`save`](Self::save).
    pub fn commit_parts(
        &self,
        step: impl Into<NewStep>,
        receipts: &[impl AsRef<[u8]>],
    ) -> Result<Saved> {
        self.background.wait();
        let step = step.into();
        let saved = in_rank_order(step.step, receipts)
            .and_then(|receipts| self.engine.commit_parts(&step, &receipts));
        self.background.after(saved.map_err(|error| error.in_file(self.path()))?)
    }

    /// Deletes the parts of a save that has failed, which would otherwise stay for a day. Those
    /// that a step has turned out to use are left, so this is safe whatever became of the commit.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) for bytes that are no receipt, and those of
    /// [writing](crate::ErrorKind#writing).
    pub fn discard_parts(&self, receipts: &[impl AsRef<[u8]>]) -> Result<()> {
        let files = receipts.iter().map(|bytes| Ok(decode(bytes.as_ref())?.file));
        let files = files.collect::<Result<Vec<_>>>()?;
        let discard = self.engine.edit(false, &Default::default(), |change| {
            let unlisted = self.engine.unlisted(change.view, None)?;
            let steps = unlisted.strays.iter().chain(&unlisted.in_flight);
            let used: HashSet<_> = steps.flat_map(|file| file.files()).collect();
            let unused: HashSet<_> =
                unlisted.fragments.iter().filter(|name| !used.contains(name)).collect();
            let discarded = files.iter().filter(|name| unused.contains(name));
            change.next.abandoned.extend(discarded.cloned());
            Ok(())
        });
        discard.map(drop)
    }
}

impl Engine {
    fn commit_parts(&self, step: &NewStep, receipts: &[pb::Receipt]) -> Result<Saved> {
        let view = self.log.view()?;
        let replaces = self.check_vacant(step, &view)?;
        let live = view.root.live_files();
        let mut merger = Merger::new(receipts.len(), &self.log.checking());
        for receipt in receipts {
            let pb::Receipt { rank, file, .. } = receipt;
            ensure!(
                view.names.contains(file),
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
        let name = names::step(step.step, self.log.directory.new_id());
        let sink = self.log.directory.create(&name)?;
        let parts = receipts.iter().map(|receipt| receipt.file.clone()).collect();
        let mut entry = step.entry(name, parts, view.next_number());
        entry.info.added_bytes =
            receipts.iter().map(|receipt| receipt.file_bytes).fold(0, u64::saturating_add);
        let mut written = merger.finish(sink, |bytes| {
            entry.info.bytes = bytes as u64;
            self.label(&entry, &view.root).encode()
        })?;
        written.sink.commit()?;
        entry.info.added_bytes = entry.info.added_bytes.saturating_add(written.bytes as u64);
        entry.is_all_finite = written.is_all_finite;
        let mut needs = BTreeSet::from_iter(written.needs);
        for part in &entry.parts {
            needs.remove(part);
        }
        let draft =
            Draft { entry, needs: needs.into_iter().collect(), replaces, _lock: written.sink };
        match self.commit(step, draft)? {
            Commit::Done(saved) => Ok(saved),
            Commit::WriteAgain => Err(err!(
                Missing,
                "a part, or a step that the parts lean on, has been pruned; save them again"
            )),
        }
    }
}

/// Whether the parts of an earlier step are waiting for their commit. That step and `step` will be
/// the two newest, and must share no file. No root says yet which files it leans on, so the caller
/// leans on none.
fn awaits_earlier_parts(view: &View, step: u64) -> bool {
    let latest = view.root.latest().map(Entry::number);
    let live = view.root.live_files();
    view.names.iter().any(|name| match names::kind(name) {
        Some(names::Kind::Part { step: other, .. }) => {
            let is_waiting = !live.contains(&name[..]) && !view.root.condemns(name);
            is_waiting && Some(other) > latest && other < step
        }
        _ => false,
    })
}

fn decode(bytes: &[u8]) -> Result<pb::Receipt> {
    let receipt: pb::Receipt =
        wire::decode(bytes).map_err(|error| error.context("this is not a receipt"))?;
    let names_a_part = matches!(names::kind(&receipt.file), Some(names::Kind::Part { .. }));
    ensure!(names_a_part, Damaged, "this is not a receipt: it names no part");
    Ok(receipt)
}

fn in_rank_order(step: u64, encoded: &[impl AsRef<[u8]>]) -> Result<Vec<pb::Receipt>> {
    ensure!(!encoded.is_empty(), InvalidInput, "there are no receipts");
    let mut receipts =
        encoded.iter().map(|bytes| decode(bytes.as_ref())).collect::<Result<Vec<_>>>()?;
    receipts.sort_by_key(|receipt| receipt.rank);
    let ranks = receipts[0].ranks;
    for (expected, receipt) in (0..).zip(&receipts) {
        let rank = receipt.rank;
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
