//! The numbered roots of a store: finding the newest, and publishing the next.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::entry::Entry;
use super::root::Root;
use super::{names, root_file};
use crate::backend::Directory;
use crate::base::error::{Error, ErrorKind, IoContext, Result, err};
use crate::base::warning::{Warning, warning};
use crate::checkpoint::Checkpoint;
use crate::flow::ReadSettings;
use crate::format::PblobFile;
use crate::state::State;

/// How often a call starts again because another writer committed first. Each such failure is the
/// other's success, so only a broken file system reaches this number.
pub(super) const MOST_TRIES: usize = 1000;

#[derive(Clone)]
pub(super) struct Log {
    /// The folder, for all that the store reads and writes on its own account.
    pub directory: Arc<dyn Directory>,
    /// The same folder, for the steps that are handed to the user. A forked child may go on reading
    /// those, whereas the files of `directory` are closed in a child.
    for_readers: Arc<dyn Directory>,
    pub path: PathBuf,
    pub reading: ReadSettings,
    /// Whether a folder with no store reads as an empty one. That ends once a root has been seen,
    /// so that a store which vanishes, as with its mount, is not taken for a new one.
    may_be_empty: Arc<AtomicBool>,
    /// The id of the root that this handle last tried to publish.
    last_published: Arc<AtomicU64>,
}

/// The store at one moment.
pub(super) struct View {
    /// The newest root that can be read.
    pub root: Root,
    /// The newer roots that are damaged, the newest first, each with its number.
    pub damaged: Vec<(u64, Error)>,
    /// The folder's files, as they were listed just before the root was read.
    pub names: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Published {
    Yes,
    /// Another writer took the number. Our root never counted.
    No,
    /// So many roots have followed since that the lineage no longer says whether ours counted.
    Unknown,
}

impl Log {
    pub fn new(
        directory: Arc<dyn Directory>,
        path: &Path,
        reading: ReadSettings,
        may_be_missing: bool,
    ) -> Self {
        Self {
            directory: directory.clone().for_saving(),
            for_readers: directory,
            path: path.to_owned(),
            reading,
            may_be_empty: Arc::new(may_be_missing.into()),
            last_published: Arc::default(),
        }
    }

    /// The settings for the store's own reading. It is always verified, and does not count toward
    /// the user's progress.
    pub fn checking(&self) -> ReadSettings {
        ReadSettings { map: None, verify: true, progress: None, ..self.reading.clone() }
    }

    pub fn open_file(&self, name: &str) -> Result<(Arc<PblobFile>, State)> {
        let input = self.directory.open(name.as_ref())?;
        PblobFile::open(input, Some(self.directory.clone()), &self.checking())
            .map_err(Error::foreign_as_damage)
    }

    pub fn open_step(&self, entry: &Entry, reading: &ReadSettings) -> Result<Checkpoint> {
        let input =
            self.for_readers.open_one_of_many(entry.file.as_ref()).map_err(|error| match error
                .kind()
            {
                ErrorKind::NotFound => error.context(format!("step {} is gone", entry.number())),
                _ => error,
            })?;
        let (file, state) =
            PblobFile::open(input.mapped_if(reading.map)?, Some(self.for_readers.clone()), reading)
                .map_err(Error::foreign_as_damage)?;
        entry
            .expect_own(&file.identity(), &reading.limits)
            .map_err(|error| file.own().add_location(error))?;
        Ok(Checkpoint::from_pblob(file, state).into_step(entry.number(), entry.parts.clone()))
    }

    pub fn read_root(&self, number: u64) -> Result<Root> {
        let input = self.directory.open(names::root(number).as_ref())?;
        root_file::read(&input, number, &self.reading.limits)
    }

    pub fn list(&self) -> Result<BTreeSet<String>> {
        // A prefix in a bucket always lists, so there `NotFound` means that the bucket is missing.
        let may_be_missing = self.may_be_empty.load(Relaxed) && self.directory.is_local();
        match self.directory.list() {
            Err(error) if error.kind() == ErrorKind::NotFound && may_be_missing => {
                Ok(BTreeSet::new())
            }
            names => Ok(names?.into_iter().collect()),
        }
    }

    /// The store as it is now, or `None` if the folder has no file of a store.
    pub fn view_if_any(&self) -> Result<Option<View>> {
        let mut rootless = 0;
        'list: for _ in 0..MOST_TRIES {
            let names = self.list()?;
            let mut damaged = Vec::new();
            for number in root_numbers(&names).into_iter().rev() {
                match self.read_root(number) {
                    Ok(root) => {
                        self.may_be_empty.store(false, Relaxed);
                        return Ok(Some(View { root, damaged, names }));
                    }
                    Err(error) if error.is_damage() => damaged.push((number, error)),
                    // Other writers have committed since the listing, and deleted this root as an
                    // old one.
                    Err(error) if error.kind() == ErrorKind::NotFound => continue 'list,
                    Err(error) => return Err(error),
                }
            }
            let error = match damaged.into_iter().next() {
                Some((_, error)) => {
                    error.context(format!("no root of the store can be read; {REPAIR}"))
                }
                None if !names.iter().any(|name| names::is_data(name)) => return Ok(None),
                // A listing takes time, and in a busy store it can miss both the root that goes and
                // the one that comes. So the folder is listed again before this counts as damage.
                None if rootless < 2 => {
                    rootless += 1;
                    continue;
                }
                None => err!(Damaged, "the store has steps and no root; {REPAIR}"),
            };
            return Err(error.in_file(&self.path));
        }
        Err(err!(Io, "a root is listed and cannot be opened").in_file(&self.path))
    }

    pub fn view(&self) -> Result<View> {
        let may_be_empty = self.may_be_empty.load(Relaxed);
        match self.view_if_any()? {
            Some(view) => Ok(view),
            None if may_be_empty => {
                Ok(View { root: Root::first(), damaged: Vec::new(), names: BTreeSet::new() })
            }
            None => Err(self.not_a_store()),
        }
    }

    pub fn not_a_store(&self) -> Error {
        err!(Foreign, "this is not a store: the folder has no roots and no steps")
            .in_file(&self.path)
    }

    /// Whether a root has been published since this view was taken.
    pub fn has_moved_on(&self, view: &View) -> Result<bool> {
        Ok(root_numbers(&self.list()?).last() >= Some(&view.next_number()))
    }

    /// The view for a save, which makes the store if there is none. Many writers may do so at once.
    /// The first root is published before any step is written, so steps with no root always mean
    /// damage.
    pub fn view_or_create(&self) -> Result<View> {
        let view = self.view()?;
        if view.is_of_a_store() {
            return Ok(view);
        }
        self.directory.prepare()?;
        let first = root_file::encode(&view.root, &self.reading.limits)?;
        let is_ours = self.directory.publish(&names::root(0), &first)?;
        if !is_ours {
            self.directory.sync()?;
        }
        let now = self.view_if_any()?.ok_or_else(|| self.not_a_store())?;
        if is_ours && now.root.store_id != view.root.store_id && now.root.number > 0 {
            // Another writer made the store, and has already deleted its root 0 as an old one. Ours
            // took the free name, and would look like the root of a second run.
            self.directory.remove(&names::root(0))?;
            return self.view();
        }
        Ok(now)
    }

    /// The root that is to follow the view's, before anything is changed in it.
    pub fn successor(&self, view: &View) -> Root {
        let is_own = self.last_published.load(Relaxed) == view.root.lineage[0];
        let mut next = view.root.followed_by(view.next_number(), is_own);
        for files in [&mut next.spared, &mut next.dropped, &mut next.abandoned] {
            files.retain(|name| view.names.contains(name));
        }
        next
    }

    /// Tries to make `next` the newest root.
    pub fn publish(&self, next: &Root) -> Result<Published> {
        let encoded = root_file::encode(next, &self.reading.limits).map_err(|error| {
            error.context("the list of steps is too long; prune the store").in_file(&self.path)
        })?;
        self.last_published.store(next.lineage[0], Relaxed);
        let made = self.directory.publish(&names::root(next.number), &encoded)?;
        // `made` alone does not say whether the root counts. The name may have been free only
        // because an old root of that number was deleted, and it may have been taken by our own
        // first try, whose reply was lost. The newest root's lineage decides.
        let now = self.view()?;
        if now.root.number < next.number {
            return match now.damaged.into_iter().find(|(damaged, _)| *damaged == next.number) {
                Some((_, error)) if made => Err(error.context("the new root cannot be read back")),
                _ => Ok(Published::No),
            };
        }
        Ok(match now.root.ancestor(next.number) {
            Some(id) if id == next.lineage[0] => {
                if !made {
                    self.directory.sync()?;
                }
                Published::Yes
            }
            Some(_) => Published::No,
            None => Published::Unknown,
        })
    }

    /// Puts a root in the place of the one with its number, atomically and durably. Only a mirror's
    /// root is ever replaced, and a mirror has one writer.
    pub fn replace(&self, root: &Root) -> Result<()> {
        let name = names::root(root.number);
        let replace = || {
            let encoded = root_file::encode(root, &self.reading.limits)?;
            let mut upload = self.directory.replace(name.as_ref(), true)?;
            upload.write_all(&encoded).cannot("write")?;
            upload.commit()
        };
        replace().map_err(|error| error.in_file(self.directory.path_of(name.as_ref())))
    }

    /// A file's size, for a report. A file that cannot be opened counts as empty.
    pub fn size_of(&self, name: &str) -> u64 {
        self.directory.open(name.as_ref()).map_or(0, |file| file.len() as u64)
    }

    pub fn contended(&self) -> Error {
        err!(Busy, "other writers won the commit {MOST_TRIES} times in a row").in_file(&self.path)
    }

    pub fn expect_latest<'a>(&self, root: &'a Root) -> Result<&'a Entry> {
        let error = match root.latest() {
            Some(latest) => return Ok(latest),
            None if root.steps.is_empty() => err!(Missing, "the store has no steps"),
            None => err!(Missing, "all the steps are set aside; rewind to one, to go on from it"),
        };
        Err(error.in_file(&self.path))
    }

    pub fn expect_step<'a>(&self, root: &'a Root, step: u64) -> Result<&'a Entry> {
        root.step(step).ok_or_else(|| {
            let error = match root.steps.first().zip(root.steps.last()) {
                Some((first, last)) => err!(
                    Missing,
                    "there is no step {step}; the steps run from {} to {}",
                    first.number(),
                    last.number()
                ),
                None => err!(Missing, "there is no step {step}: the store is empty"),
            };
            error.in_file(&self.path)
        })
    }
}

/// The advice that the messages of most doubts end with.
pub(super) const REPAIR: &str = "run `parablob store repair`";

/// The numbers of the roots among these files, in ascending order.
pub(super) fn root_numbers(names: &BTreeSet<String>) -> Vec<u64> {
    let mut numbers: Vec<_> = names.iter().filter_map(|name| names::root_number(name)).collect();
    numbers.sort_unstable();
    numbers
}

impl View {
    /// The number that the next commit takes, which is above those of the damaged roots too.
    pub fn next_number(&self) -> u64 {
        self.damaged.first().map_or(self.root.number, |(number, _)| *number) + 1
    }

    /// Whether a store exists. It is false for the view of a folder in which nothing has been saved
    /// yet.
    pub fn is_of_a_store(&self) -> bool {
        !self.names.is_empty()
    }

    /// The older roots that are not spared, the oldest first.
    pub fn older_roots(&self) -> impl Iterator<Item = u64> {
        let numbers = root_numbers(&self.names).into_iter();
        numbers.filter(|&number| {
            number < self.root.number && !self.root.spared.contains(&names::root(number))
        })
    }

    pub fn warnings(&self) -> Vec<Warning> {
        self.passed_over().iter().map(|error| warning!(Damage, "{error}")).collect()
    }

    /// An error for each damaged root that was passed over.
    pub fn passed_over(&self) -> Vec<Error> {
        self.damaged
            .iter()
            .map(|(_, error)| error.clone().context("an older root is used instead"))
            .collect()
    }
}
