//! What must hold after each of our own calls.

use super::{Acknowledged, EVERY, FOLDERS, Files, World, open};
use crate::StoreOptions;
use crate::store::entry::Entry;
use crate::store::root::Root;

impl World {
    pub fn root(&self, folder: usize) -> Option<Root> {
        let store = open(&self.disk, &StoreOptions::new().create(false), folder).ok()?;
        Some(store.engine.log.view().ok()?.root)
    }

    pub fn whole(&self, files: &Files) -> Vec<&Acknowledged> {
        let is_whole = |saved: &&Acknowledged| {
            saved.files.iter().all(|(name, bytes)| files.get(name) == Some(bytes))
        };
        self.acknowledged.iter().filter(is_whole).collect()
    }

    #[track_caller]
    pub fn require(&self, holds: bool, what: impl std::fmt::Display) {
        assert!(holds, "{what}\nkeep_last {}\n{}", self.keep_last, self.told.join("\n"));
    }

    /// Runs one of our calls, and checks what it deleted.
    pub fn ours(&mut self, folder: usize, call: impl FnOnce(&mut Self)) {
        let before = self.files(folder);
        let view = open(&self.disk, &StoreOptions::new().create(false), folder)
            .and_then(|store| store.engine.log.view());
        let lacks_a_file = view.as_ref().is_ok_and(|view| {
            view.root.live_files().iter().any(|name| !before.contains_key(*name))
        });
        let has_two_runs = view.as_ref().is_ok_and(|view| {
            let log = &open(&self.disk, &StoreOptions::new(), folder).unwrap().engine.clone().log;
            view.older_roots().any(|number| {
                log.read_root(number).is_ok_and(|older| older.store_id != view.root.store_id)
            })
        });
        call(self);
        let after = self.files(folder);
        if lacks_a_file || has_two_runs {
            let deleted =
                before.keys().find(|name| !name.starts_with('.') && !after.contains_key(*name));
            self.require(deleted.is_none(), format_args!("{deleted:?} was deleted in doubt"));
        }
        let root = view.ok().map(|view| view.root);
        let now = self.root(folder).unwrap_or_default();
        let listed_before = || root.iter().flat_map(|root| &root.steps);
        let unlisted = listed_before().filter(|entry| !now.lists(entry));
        self.dropped.extend(unlisted.map(|entry| entry.file.clone()));
        let run = root.as_ref().map_or(0, |root| root.store_id);
        let left = self.whole(&after);
        for saved in self.whole(&before).into_iter().filter(|saved| !saved.is_given_up) {
            // A damaged byte that no step uses spoils a step only for this model.
            let better = self.acknowledged.iter().filter(|other| {
                // A step that was dropped while the steps above were still wanted may keep its file
                // until after a rewind: its deletion failed, others leaned on it, or it is a copy.
                let was_better = || {
                    other.is_given_up
                        && root.as_ref().is_some_and(|root| {
                            root.step(saved.step).is_none_or(|entry| entry.file != saved.file)
                                && (root.step(other.step).is_some()
                                    || self.dropped.contains(&saved.file))
                        })
                };
                // A store lists one step of each number, and the rules count that one.
                let listed = root.as_ref().and_then(|root| root.step(saved.step));
                let has_its_place = listed
                    .is_some_and(|entry| entry.file == other.file && entry.file != saved.file);
                other.run == run
                    && (other.step > saved.step || has_its_place)
                    && (self.verifies(folder, &after, other) || was_better())
            });
            let is_destroyed = !left.iter().any(|other| other.file == saved.file);
            let is_recent = || {
                self.streak[folder]
                    .iter()
                    .rev()
                    .take(self.keep_last)
                    .any(|file| *file == saved.file)
            };
            let is_set_aside = |entry: &Entry| entry.file == saved.file && entry.info.set_aside;
            let may_go = || {
                saved.run == run
                    && !listed_before().any(is_set_aside)
                    && !saved.pinned
                    && !saved.step.is_multiple_of(EVERY)
                    && !is_recent()
                    && better.count() >= self.keep_last
            };
            self.require(!is_destroyed || may_go(), format_args!("{} was destroyed", saved.file));
        }
    }

    pub fn verifies(&self, folder: usize, files: &Files, saved: &Acknowledged) -> bool {
        let read = || {
            let store = open(&self.disk, &StoreOptions::new().create(false), folder)?;
            store.engine.log.open_file(&saved.file)?.1.load()
        };
        files.contains_key(&saved.file) && read().is_ok()
    }

    /// Destroys each file in turn. If the step just saved is one of the two newest, and both are
    /// whole, one of them must then load.
    pub fn check_redundancy(&self, folder: usize, saved: u64) {
        let root = self.root(folder).unwrap();
        let newest: Vec<_> =
            root.on_branch().rev().filter(|entry| !entry.is_damaged).take(2).collect();
        let loads_without = |victim: Option<&String>| {
            let disk = self.disk.after_kill();
            victim.inspect(|name| disk.put(FOLDERS[folder], name, Some(Vec::new())));
            let engine = StoreOptions::new().engine(disk.folder(FOLDERS[folder]), "".as_ref());
            let log = engine.unwrap().log;
            let loads = |entry: &&&Entry| {
                log.open_step(entry, &log.reading).and_then(|step| step.load()).is_ok()
            };
            newest.iter().filter(loads).count()
        };
        if newest.iter().any(|entry| entry.number() == saved) && loads_without(None) == 2 {
            for name in self.files(folder).keys().filter(|name| name.ends_with(".pblob")) {
                self.require(
                    loads_without(Some(name)) > 0,
                    format_args!("{name} takes both steps"),
                );
            }
        }
    }

    /// Mirrors the other folder in this one. A step that was whole and listed here may be destroyed
    /// only if the rules or the user have dropped it.
    pub fn mirror(&mut self, to: usize) {
        let Ok(source) = self.store(1 - to) else { return };
        let before = self.files(to);
        let listed = self.root(to).unwrap_or_default().steps;
        let report = source.copy_on(self.disk.folder(FOLDERS[to]), FOLDERS[to].as_ref());
        self.told.push(format!("mirror to {to}: {report:?}"));
        self.streak[to].clear();
        let after = self.files(to);
        for saved in self.whole(&before) {
            let must_stay = listed.iter().any(|entry| entry.file == saved.file)
                && !self.dropped.contains(&saved.file);
            let is_destroyed = || !saved.files.keys().all(|name| after.contains_key(name));
            self.require(
                !(must_stay && is_destroyed()),
                format_args!("{} was destroyed", saved.file),
            );
        }
        if report.is_ok() {
            let latest = |root: Root| root.latest().map(Entry::number);
            let [ours, theirs] = [to, 1 - to].map(|folder| self.root(folder).and_then(latest));
            self.require(ours >= theirs, "the mirror lacks the latest step");
        }
    }
}
