//! The numbered roots of a store: finding the newest, and publishing the next.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::names::{self, Kind};
use super::root;
use crate::error::{Error, ErrorKind, Result, err};
use crate::format::PblobFile;
use crate::hash::random_id;
use crate::state::{ReadSettings, State};
use crate::storage::Storage;
use crate::wire::pb;

/// How many ids a root remembers, by which a writer learns that its own root was built on.
const LINEAGE: usize = 64;
/// Each try that fails is another writer's success, so only a broken storage gets this far.
pub(super) const MOST_TRIES: usize = 1000;

pub(super) struct Log {
    pub storage: Arc<dyn Storage>,
    pub path: PathBuf,
    pub reading: ReadSettings,
}

/// The store at one moment.
pub(super) struct View {
    /// The newest root that is whole.
    pub root: pb::Root,
    /// Newer roots that are not, the newest first.
    pub damaged: Vec<(u64, Error)>,
    /// The files, as listed before the root was read.
    pub names: Vec<String>,
}

pub(super) enum Published {
    Yes(View),
    /// Another writer took the number. Our root never counted.
    No,
    /// So many roots have followed that we cannot tell.
    Unknown,
}

/// What people and systems leave in a folder that is otherwise empty.
fn is_litter(name: &str) -> bool {
    name.starts_with('.') || name == "lost+found"
}

impl Log {
    pub fn open_file(&self, name: &str, reading: &ReadSettings) -> Result<(Arc<PblobFile>, State)> {
        PblobFile::open(self.storage.open(Path::new(name))?, Some(self.storage.clone()), reading)
    }

    pub fn read_root(&self, number: u64) -> Result<pb::Root> {
        root::read(&self.storage.open(names::root(number).as_ref())?, number, &self.reading.limits)
    }

    /// The store as it is now, or `None` if the folder is empty.
    pub fn view_if_any(&self) -> Result<Option<View>> {
        let mut rootless = 0;
        'list: for _ in 0..MOST_TRIES {
            let names = self.storage.list()?;
            let mut numbers: Vec<_> = names.iter().filter_map(|name| root_number(name)).collect();
            numbers.sort_unstable();
            let mut damaged = Vec::new();
            for number in numbers.into_iter().rev() {
                match self.read_root(number) {
                    Ok(root) => return Ok(Some(View { root, damaged, names })),
                    Err(error) if error.is_damage() => damaged.push((number, error)),
                    // Others have moved on since the listing.
                    Err(error) if error.kind() == ErrorKind::NotFound => continue 'list,
                    Err(error) => return Err(error),
                }
            }
            let error =
                match (damaged.into_iter().next(), names.iter().find(|name| !is_litter(name))) {
                    (Some((_, error)), _) => error.context("no root of the store can be read"),
                    (None, None) => return Ok(None),
                    // A listing is not one moment, so a busy store can seem to have no root.
                    _ if names.iter().any(|name| names::is_data(name)) => {
                        rootless += 1;
                        if rootless < 3 {
                            continue;
                        }
                        err!(Damaged, "the store has steps and no root")
                    }
                    (None, Some(name)) => {
                        err!(Foreign, "this is not a store, and not empty: it holds \"{name}\"")
                    }
                };
            return Err(error.in_file(&self.path));
        }
        Err(err!(Io, "a root is listed and cannot be opened").in_file(&self.path))
    }

    pub fn view(&self) -> Result<View> {
        self.view_if_any()?.ok_or_else(|| {
            err!(Foreign, "this is not a store: the folder is empty").in_file(&self.path)
        })
    }

    /// The first root is published before any step is written, so steps without one are damage.
    pub fn create_if_missing(&self) -> Result<()> {
        match self.view_if_any() {
            Ok(Some(_)) => return Ok(()),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => self.storage.prepare()?,
        }
        let mut first = pb::Root { lineage: vec![random_id()], ..Default::default() };
        if !self.storage.publish(&names::root(0), &root::encode(&mut first))? {
            self.storage.sync()?;
        }
        Ok(())
    }

    /// Tries to make `steps` the live ones, in the root that follows `view`.
    pub fn publish(&self, view: &View, steps: Vec<pb::Step>) -> Result<Published> {
        let number = view.next_number();
        let id = random_id();
        // A damaged root's id is unknown, but its place in the line has to be kept.
        let unknown = (view.root.number + 1..number).map(|_| 0);
        let lineage = [id].into_iter().chain(unknown).chain(view.root.lineage.iter().copied());
        let mut next = pb::Root {
            number,
            lineage: lineage.take(LINEAGE).collect(),
            steps,
            spared: self.spared(view),
            ..Default::default()
        };
        let encoded = root::encode(&mut next);
        self.reading.limits.check_index_bytes(encoded.len())?;
        let made = self.storage.publish(&names::root(number), &encoded)?;
        // Winning the name proves nothing if an old root of that number has been collected, and
        // losing it proves nothing if a retry lost to our own first try.
        let now = self.view()?;
        let Some(distance) = now.root.number.checked_sub(number) else {
            return match now.damaged.into_iter().find(|(damaged, _)| *damaged == number) {
                Some((_, error)) if made => Err(error.context("the new root cannot be read back")),
                _ => Ok(Published::No),
            };
        };
        Ok(match now.root.lineage.get(distance as usize) {
            Some(&found) if found == id => {
                if !made {
                    self.storage.sync()?;
                }
                Published::Yes(now)
            }
            Some(_) => Published::No,
            None => Published::Unknown,
        })
    }

    /// What a damaged root listed is unknown, so all that it might have listed is kept for good.
    fn spared(&self, view: &View) -> Vec<String> {
        let present: HashSet<_> = view.names.iter().collect();
        let mut spared = view.root.spared.clone();
        if !view.damaged.is_empty() {
            let live = root::live_files(&view.root.steps);
            spared.extend(view.damaged.iter().map(|(number, _)| names::root(*number)));
            for name in
                view.names.iter().filter(|name| names::is_data(name) && !live.contains(&name[..]))
            {
                spared.push(name.clone());
                if let Ok((file, _)) = self.open_file(name, &self.reading) {
                    spared.extend(file.needs().cloned());
                }
            }
        }
        spared.retain(|name| present.contains(name));
        spared.sort_unstable();
        spared.dedup();
        spared
    }

    pub fn contended(&self) -> Error {
        err!(Busy, "other writers won the commit {MOST_TRIES} times in a row").in_file(&self.path)
    }
}

pub(super) fn root_number(name: &str) -> Option<u64> {
    match names::kind(name)? {
        Kind::Root(number) => Some(number),
        _ => None,
    }
}

impl View {
    pub fn next_number(&self) -> u64 {
        self.damaged.first().map_or(self.root.number, |(number, _)| *number) + 1
    }

    pub fn step(&self, step: u64) -> Option<&pb::Step> {
        root::find(&self.root.steps, step).ok().map(|at| &self.root.steps[at])
    }

    /// The damaged roots that were passed over.
    pub fn warnings(&self) -> Vec<Error> {
        self.damaged
            .iter()
            .map(|(_, error)| error.clone().context("an older root is used instead"))
            .collect()
    }
}
