//! Bringing a store's steps to its mirror. `mirror.rs` decides what the mirror then lists and deletes.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use super::Store;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, View};
use super::mirror::Mirror;
use super::root::Root;
use crate::backend::{self, Directory, Input};
use crate::base::error::{Error, ErrorKind, IoContext, Result, err};
use crate::base::{parallel, progress};
use crate::flow::ReadSettings;
use crate::memory::resize_buffer;

const BLOCK_BYTES: usize = 4 << 20;
/// How often the latest step may be pruned while it is being sent, before the copy gives up.
const MOST_LOST_RACES: usize = 10;

/// What [`Store::copy_to`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyReport {
    /// The steps that the mirror now has.
    pub steps: Vec<u64>,
    /// Those of them that are new to it.
    pub added: Vec<u64>,
    /// The steps that it no longer has, since the source has dropped or replaced them.
    pub dropped: Vec<u64>,
    /// The steps that only the mirror has. The source may have lost them, so they stay until you
    /// [remove](Store::remove) them from the mirror.
    pub held: Vec<u64>,
    /// The number of files copied.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
}

impl Store {
    /// Makes `path` a mirror of this store, which may be in use. Either may be in a bucket.
    ///
    /// Only missing files are copied, the latest step first. A step that is pruned before its turn
    /// is left out. Each new step is verified in the mirror before a root lists it, so the mirror is
    /// a valid store whenever the copy stops. Nothing else should write to it meanwhile.
    ///
    /// The mirror drops a step only on proof that this store's rules or its user dropped it.
    /// It [holds](CopyReport::held) any other.
    ///
    /// # Errors
    /// [`Foreign`](ErrorKind::Foreign) if nothing was ever saved here.
    /// [`Mismatch`](ErrorKind::Mismatch) if `path` holds another run or another history of this one.
    /// [`Damaged`](ErrorKind::Damaged) if a step that it lacks does not verify here; unless that is
    /// the latest, the other steps have been copied. Otherwise those of
    /// [reading](ErrorKind#reading) and [writing](ErrorKind#writing).
    pub fn copy_to(&self, path: impl AsRef<Path>) -> Result<CopyReport> {
        let path = path.as_ref();
        self.copy_on(backend::directory(path)?, path)
    }

    pub(super) fn copy_on(&self, directory: Arc<dyn Directory>, path: &Path) -> Result<CopyReport> {
        self.wait()?;
        let to = self.engine.options.engine(directory, path)?;
        let mut copy = Copying {
            from: &self.engine,
            to: &to,
            reading: Engine::reading_each_chunk_once(to.log.checking()),
            verified: HashSet::new(),
            brought: HashSet::new(),
            transfers: 0,
            bytes: 0,
        };
        let mut lost_races = 0;
        for _ in 0..MOST_TRIES {
            let source = self.engine.log.view()?;
            let transfers = copy.transfers;
            match copy.bring(&source) {
                Ok(Some(report)) => return Ok(report),
                Ok(None) => {}
                // A step was pruned while the source was being checked.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && self.engine.log.has_moved_on(&source)? => {}
                Err(error) => return Err(error),
            }
            lost_races += usize::from(copy.transfers > transfers);
            if lost_races == MOST_LOST_RACES {
                let error = err!(
                    Busy,
                    "the latest step was pruned before it could be copied, {MOST_LOST_RACES} times in a row; keep more steps, or pin one"
                );
                return Err(error.in_file(self.path()));
            }
        }
        Err(self.engine.log.contended())
    }
}

struct Copying<'a> {
    from: &'a Engine,
    to: &'a Engine,
    reading: ReadSettings,
    /// The files of the steps that have been verified in the mirror.
    verified: HashSet<String>,
    /// The files that this copy has finished sending.
    brought: HashSet<String>,
    /// How many files this copy has begun to send.
    transfers: usize,
    bytes: u64,
}

/// What became of one of the source's steps.
enum Arrival {
    Whole,
    /// The source has pruned or replaced it meanwhile.
    Gone,
    Damaged(Error),
}

impl Copying<'_> {
    /// Copies the steps of one view of the source, and commits them in the mirror. Returns `None`
    /// if the source or the mirror has changed so that the copy must start again.
    fn bring(&mut self, source: &View) -> Result<Option<CopyReport>> {
        if source.next_number() == 1 && source.root.steps.is_empty() {
            let error = err!(Foreign, "there is nothing to copy: no step was ever saved here");
            return Err(error.in_file(&self.from.log.path));
        }
        self.from.expect_no_doubt(source)?;
        let mut mirror = Mirror::open(self.to, source)?;
        mirror.remove_old_leftovers(&self.brought)?;

        // The latest step matters most, and is the one that the source keeps longest.
        let latest = source.root.latest().map(Entry::number);
        let mut steps: Vec<_> = source.root.steps.iter().collect();
        steps.sort_by_key(|entry| (Some(entry.number()) == latest, entry.commit));
        let mut whole = HashSet::new();
        let mut damaged = Vec::new();
        for entry in steps.into_iter().rev() {
            let step = entry.number();
            match self.bring_step(source, entry, &mut mirror)? {
                Arrival::Whole => {
                    whole.insert(step);
                }
                Arrival::Gone if Some(step) == latest => return Ok(None),
                Arrival::Gone => {}
                Arrival::Damaged(fault) => damaged.push((entry, fault)),
            }
        }
        // The source has dropped older steps in favour of its latest. If that one is damaged, the
        // mirror's older steps may be the only good ones, so nothing is committed.
        if let Some((entry, fault)) =
            damaged.iter().find(|(entry, _)| Some(entry.number()) == latest)
        {
            return Err(fault.clone().context(format!(
                "the mirror's steps are unchanged, since step {} does not verify; remove it",
                entry.number()
            )));
        }

        let spoilt: Vec<_> = damaged.iter().map(|(entry, _)| *entry).collect();
        let root = mirror.next_root(&whole, &spoilt, &self.brought)?;
        if !mirror.commit(&root)? {
            return Ok(None);
        }
        match damaged.into_iter().next() {
            None => Ok(Some(self.report(&mirror.view.root, &root))),
            Some((entry, fault)) => Err(fault.context(format!(
                "the other steps were copied, but step {} does not verify; remove it",
                entry.number()
            ))),
        }
    }

    fn report(&self, before: &Root, after: &Root) -> CopyReport {
        let only_in = |root: &Root, other: &Root| -> Vec<u64> {
            root.steps.iter().filter(|entry| !other.lists(entry)).map(Entry::number).collect()
        };
        CopyReport {
            steps: after.steps.iter().map(Entry::number).collect(),
            added: only_in(after, before),
            dropped: only_in(before, after),
            held: after.steps.iter().filter(|entry| entry.is_held).map(Entry::number).collect(),
            files: self.brought.len(),
            bytes: self.bytes,
        }
    }

    fn bring_step(
        &mut self,
        source: &View,
        entry: &Entry,
        mirror: &mut Mirror<'_>,
    ) -> Result<Arrival> {
        let root = &source.root;
        let failure = match self.copy_and_check(root, entry, mirror) {
            Ok(None) => return Ok(Arrival::Whole),
            Ok(Some(fault)) => fault,
            Err(error) if error.is_loss() || error.is_bad_sector() => error,
            Err(error) => return Err(error),
        };
        let in_source = self.fault(self.from, &self.from.log.checking(), root, entry)?;
        if self.from.has_gone(source, entry)? {
            return Ok(Arrival::Gone);
        }
        if let Some(fault) = in_source {
            return Ok(Arrival::Damaged(fault));
        }
        // The step is whole in the source, so the fault is in the mirror, where another tool may
        // have left a file cut short. All the step's files are sent again.
        self.copy_files(files_in_copying_order(root, entry), mirror)
            .map_err(|error| error.context(format!("while mending the mirror ({failure})")))?;
        self.reading = Engine::reading_each_chunk_once(self.to.log.checking());
        self.fault(self.to, &self.reading, root, entry)?.map_or(Ok(()), Err)?;
        self.verified.insert(entry.file.clone());
        Ok(Arrival::Whole)
    }

    /// Copies the step's missing files, and returns what is then wrong with it in the mirror. A
    /// step that the mirror already had is not read again: only its structure is checked.
    fn copy_and_check(
        &mut self,
        root: &Root,
        entry: &Entry,
        mirror: &mut Mirror<'_>,
    ) -> Result<Option<Error>> {
        let View { root: listing, names, .. } = &mirror.view;
        let missing: Vec<_> =
            files_in_copying_order(root, entry).filter(|name| !names.contains(*name)).collect();
        let was_good = listing
            .step(entry.number())
            .is_some_and(|own| own.file == entry.file && !self.to.is_damaged(own));
        let was_checked = was_good || self.verified.contains(&entry.file);
        if missing.is_empty() && was_checked && self.to.check_structure(root, entry).is_ok() {
            return Ok(None);
        }
        self.copy_files(missing.into_iter(), mirror)?;
        let fault = self.fault(self.to, &self.reading, root, entry)?;
        if fault.is_none() {
            self.verified.insert(entry.file.clone());
        }
        Ok(fault)
    }

    /// Opens all the files before it copies any. On a local disk, an open file can still be read
    /// after the source has pruned it.
    fn copy_files<'n>(
        &mut self,
        names: impl Iterator<Item = &'n String>,
        mirror: &mut Mirror<'_>,
    ) -> Result<()> {
        let directory = &self.from.log.directory;
        let open = |name: &'n String| Ok((name, directory.open_one_of_many(name.as_ref())?));
        for (name, input) in names.map(open).collect::<Result<Vec<_>>>()? {
            self.copy_file(name, &input)?;
            mirror.view.names.insert(name.clone());
        }
        Ok(())
    }

    fn copy_file(&mut self, name: &str, input: &Input) -> Result<()> {
        self.transfers += 1;
        let mut upload = self.to.log.directory.replace(name.as_ref(), true)?;
        upload.expect(&|| input.len());
        let read = |start: usize, block: &mut Vec<u8>, (): &mut ()| {
            let length = BLOCK_BYTES.min(input.len() - start);
            input.read_at(start, resize_buffer(block, length)?).map(|()| length)
        };
        let write = |length: usize, block: &mut Vec<u8>| {
            upload.write_all(&block[..length]).cannot("write")?;
            progress::advance(self.from.log.reading.progress.as_ref(), length)
        };
        let threads = parallel::threads_for(self.from.log.reading.threads, input.len());
        parallel::ordered(threads, (0..input.len()).step_by(BLOCK_BYTES), read, write)
            .and_then(|()| upload.commit())
            .map_err(|error| error.in_file(self.to.log.directory.path_of(name.as_ref())))?;
        self.brought.insert(name.into());
        self.bytes += input.len() as u64;
        Ok(())
    }

    /// The first thing that is wrong with a step in one of the two stores.
    fn fault(
        &self,
        store: &Engine,
        reading: &ReadSettings,
        root: &Root,
        entry: &Entry,
    ) -> Result<Option<Error>> {
        progress::advance(self.from.log.reading.progress.as_ref(), 0)?;
        let mut faults = store.verify_step(entry, reading)?;
        faults.extend(Error::faults(store.check_structure(root, entry))?);
        Ok(faults.into_iter().next())
    }
}

/// A step's files with its own last, so that a copy which stops never leaves a step's file without
/// the files that it leans on.
fn files_in_copying_order<'a>(
    root: &'a Root,
    entry: &'a Entry,
) -> impl Iterator<Item = &'a String> {
    root.files_of(entry).skip(1).chain([&entry.file])
}
