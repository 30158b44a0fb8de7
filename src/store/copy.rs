//! Mirroring a store. The mirror gets the source's own roots, so it can tell that it follows them.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use super::collect::ROOTS_KEPT;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, Published, View};
use super::root::Root;
use super::survey::StepFile;
use super::{Store, names};
use crate::backend::{self, Directory, WriterLock};
use crate::base::error::{Error, ErrorKind, IoContext, Result, err};
use crate::base::{parallel, progress};
use crate::flow::ReadSettings;
use crate::memory::resize_buffer;

const BLOCK_BYTES: usize = 4 << 20;

/// What [`Store::copy_to`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyReport {
    /// The steps that the mirror now has.
    pub steps: Vec<u64>,
    /// Those of them that are new to it.
    pub added: Vec<u64>,
    /// The steps that it no longer has, since the source has dropped them.
    pub dropped: Vec<u64>,
    /// The number of files copied.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
}

impl Store {
    /// Makes `path` a mirror of this store, which may be in use. Either may be in a bucket.
    ///
    /// Only missing files are copied. Each new step is verified in the mirror before a root lists
    /// it, and only then do the steps go that this store has dropped. So the mirror is a valid store
    /// whenever the copy stops. Nothing else should write to it meanwhile.
    ///
    /// # Errors
    /// [`Mismatch`](ErrorKind::Mismatch) if `path` holds another run, is ahead, or has been changed
    /// since the last copy. [`Damaged`](ErrorKind::Damaged) if a step that it lacks does not verify
    /// here. Otherwise those of [reading](ErrorKind#reading) and [writing](ErrorKind#writing).
    pub fn copy_to(&self, path: impl AsRef<Path>) -> Result<CopyReport> {
        let path = path.as_ref();
        self.copy_on(backend::directory(path)?, path)
    }

    pub(super) fn copy_on(&self, directory: Arc<dyn Directory>, path: &Path) -> Result<CopyReport> {
        self.wait()?;
        let source = self.engine.log.view()?;
        if source.next_number() == 1 && source.root.steps.is_empty() {
            let error = err!(Foreign, "there is nothing to copy: no step was ever saved here");
            return Err(error.in_file(self.path()));
        }
        let to = self.engine.options.engine(directory, path)?;
        let mut copy = Mirroring {
            from: &self.engine,
            reading: Engine::remembering(to.log.checking()),
            to,
            verified: HashSet::new(),
            brought: HashSet::new(),
            report: CopyReport::default(),
        };
        for _ in 0..MOST_TRIES {
            let source = self.engine.log.view()?;
            match copy.bring(&source) {
                Ok(true) => return Ok(copy.report),
                Ok(false) => {}
                // A step was pruned under us.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && self.engine.log.has_moved_on(&source)? => {}
                Err(error) => return Err(error),
            }
        }
        Err(self.engine.log.contended())
    }
}

struct Mirroring<'a> {
    from: &'a Engine,
    to: Engine,
    reading: ReadSettings,
    /// The files of the steps that earlier tries have verified in the mirror.
    verified: HashSet<String>,
    brought: HashSet<String>,
    report: CopyReport,
}

impl Mirroring<'_> {
    /// Whether the mirror now has the source's root.
    fn bring(&mut self, source: &View) -> Result<bool> {
        self.from.doubt(source)?.map_or(Ok(()), Err)?;
        let mut mirror = self.mirror_of(&source.root)?;
        let lacks = |root: &Root, entry: &Entry| {
            root.step(entry.number()).is_none_or(|own| own.file != entry.file)
        };
        let only_in = |a: &Root, b: &Root| -> Vec<u64> {
            a.steps.iter().filter(|entry| lacks(b, entry)).map(Entry::number).collect()
        };
        self.report.steps = source.root.steps.iter().map(Entry::number).collect();
        self.report.added = only_in(&source.root, &mirror.root);
        self.report.dropped = only_in(&mirror.root, &source.root);

        let mut steps: Vec<_> = source.root.steps.iter().collect();
        steps.sort_by_key(|entry| entry.commit);
        for entry in steps {
            let mut is_new = lacks(&mirror.root, entry) && !self.verified.contains(&entry.file);
            for name in last_its_own(&source.root, entry) {
                if mirror.names.insert(name.clone()) {
                    self.copy_file(name)?;
                    is_new = true;
                }
            }
            if is_new || self.to.glance_at(&source.root, entry).is_err() {
                self.make_whole(&source.root, entry)?;
            }
        }
        self.commit(source, &mirror)
    }

    /// The mirror as it is, once it is known to be behind `source` and on its line.
    fn mirror_of(&self, source: &Root) -> Result<View> {
        let log = &self.to.log;
        let is_blank = |view: &View| {
            view.root.store_id != source.store_id
                && view
                    .names
                    .iter()
                    .filter(|name| names::kind(name).is_some())
                    .eq([&names::root(0)])
        };
        let found = match log.view_if_any() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            other => other?,
        };
        if found.as_ref().is_none_or(is_blank) {
            log.directory.prepare()?;
            log.directory.remove(&names::root(0))?;
            let store_id = source.store_id;
            log.publish(&Root { store_id, lineage: vec![0], is_copy: true, ..Root::default() })?;
        }
        let view = log.view()?;
        if let Some(doubt) = view.passed_over().into_iter().next().or(self.to.other_run(&view)?) {
            return Err(doubt.context("nothing was copied"));
        }
        let root = &view.root;
        let is_behind = match source.ancestor(root.number) {
            Some(id) if id != 0 && root.lineage[0] != 0 => id == root.lineage[0],
            // Past the source's memory. A folder that another tool copied has no branch of its own,
            // so there is no proof, and no pinned step is given up.
            _ => {
                let is_kept = |entry: &Entry| {
                    source.step(entry.number()).is_some_and(|own| own.file == entry.file)
                };
                root.is_copy
                    && root.store_id == source.store_id
                    && root.number <= source.number
                    && (root.steps.is_empty() || root.branch == source.branch)
                    && root.steps.iter().all(|entry| !entry.info.pinned || is_kept(entry))
            }
        };
        let cause = match root.store_id == source.store_id {
            _ if is_behind => return Ok(view),
            true => "it has changes that the source lacks",
            false => "it holds another run",
        };
        Err(err!(Mismatch, "nothing was copied, since {cause}; copy to a new place")
            .in_file(&log.path))
    }

    fn copy_file(&mut self, name: &str) -> Result<()> {
        let input = self.from.log.directory.open(name.as_ref())?;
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
        let threads = parallel::threads_for(self.from.log.reading.threads, input.len()).min(8);
        parallel::ordered(threads, (0..input.len()).step_by(BLOCK_BYTES), read, write)
            .and_then(|()| upload.commit())
            .map_err(|error| error.in_file(self.to.log.directory.locate(name.as_ref())))?;
        self.brought.insert(name.into());
        self.report.files += 1;
        self.report.bytes += input.len() as u64;
        Ok(())
    }

    /// Verifies a step in the mirror. If it fails there and not in the source, its files are copied
    /// again: another tool may have left one cut short.
    fn make_whole(&mut self, root: &Root, entry: &Entry) -> Result<()> {
        if self.fault(&self.to, &self.reading, root, entry)?.is_some() {
            if let Some(fault) = self.fault(self.from, &self.from.log.checking(), root, entry)? {
                let step = entry.number();
                return Err(fault.context(format!(
                    "the mirror's steps are unchanged, since step {step} does not verify; remove it"
                )));
            }
            last_its_own(root, entry).try_for_each(|name| self.copy_file(name))?;
            self.reading = Engine::remembering(self.to.log.checking());
            self.fault(&self.to, &self.reading, root, entry)?.map_or(Ok(()), Err)?;
        }
        self.verified.insert(entry.file.clone());
        Ok(())
    }

    fn fault(
        &self,
        store: &Engine,
        reading: &ReadSettings,
        root: &Root,
        entry: &Entry,
    ) -> Result<Option<Error>> {
        progress::advance(self.from.log.reading.progress.as_ref(), 0)?;
        let mut faults = store.verify_step(entry, reading)?;
        faults.extend(Error::faults(store.glance_at(root, entry))?);
        Ok(faults.into_iter().next())
    }

    fn commit(&self, source: &View, mirror: &View) -> Result<bool> {
        let log = &self.to.log;
        let mut root = mirror.root.clone();
        if root.number < source.root.number {
            root = Root {
                is_copy: true,
                spared: mirror.root.spared.clone(),
                dropped: self.superseded(source, mirror)?,
                abandoned: BTreeSet::new(),
                ..source.root.clone()
            };
            if log.has_moved_on(mirror)? || log.publish(&root)? != Published::Yes {
                return Ok(false);
            }
        }
        if root.is_copy {
            log.directory.sync()?;
            let old_roots = mirror.older_roots().chain([mirror.root.number]);
            let old_roots = old_roots.filter(|number| root.number - number >= ROOTS_KEPT);
            let mut doomed = old_roots.map(names::root).chain(root.dropped);
            doomed.try_for_each(|name| log.directory.remove(&name))?;
            log.directory.sweep_temporaries(&Vec::from_iter(mirror.names.iter().cloned()));
        }
        Ok(true)
    }

    /// The mirror's files that the source has dropped: those that the mirror listed, and those that
    /// a copy brought and never came to list. Any other step stays, with what it needs.
    fn superseded(&self, source: &View, mirror: &View) -> Result<BTreeSet<String>> {
        let listed = mirror.root.live_files();
        let live = source.root.live_files();
        let newest = mirror.root.steps.iter().map(|entry| entry.info.time).max();
        let is_later_step = |file: &StepFile| {
            file.store_id == Some(source.root.store_id)
                && !file.entry.info.pinned
                && Some(file.entry.info.time) > newest
        };
        let mut doomed = BTreeSet::new();
        let mut strays = Vec::new();
        for name in &mirror.names {
            if !names::is_data(name) || live.contains(&name[..]) {
                continue;
            }
            let is_spared = mirror.root.spared.contains(name);
            if !is_spared && (listed.contains(&name[..]) || mirror.root.dropped.contains(name)) {
                doomed.insert(name.clone());
                continue;
            }
            let step = match names::kind(name) {
                Some(names::Kind::Step { .. }) => match self.to.step_file(name) {
                    Err(error) if error.is_loss() => continue,
                    opened => Some(opened?),
                },
                _ => None,
            };
            let may_be_left_over = mirror.root.is_copy
                && !is_spared
                && !source.names.contains(name)
                && self.to.writer_lock(name) != WriterLock::Held;
            let is_ours = self.brought.contains(name) || step.as_deref().is_none_or(is_later_step);
            if may_be_left_over && is_ours {
                doomed.insert(name.clone());
            } else {
                strays.extend(step);
            }
        }
        for name in strays.iter().flat_map(|stray| stray.files()) {
            doomed.remove(name);
        }
        Ok(doomed)
    }
}

/// A step's files, in an order in which its own is never there without the others.
fn last_its_own<'a>(root: &'a Root, entry: &'a Entry) -> impl Iterator<Item = &'a String> {
    root.files_of(entry).skip(1).chain([&entry.file])
}
