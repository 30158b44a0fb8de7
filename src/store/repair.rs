//! Bringing the list of steps into line with what the folder holds.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::doubt::suggests_partial_copy;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, Published, View, root_numbers};
use super::root::Root;
use super::survey::StepFile;
use super::turns::UNKNOWN;
use super::{Step, StoreOptions, names};
use crate::backend;
use crate::base::error::{Result, err};
use crate::base::limits::Limits;
use crate::base::progress::Progress;
use crate::flow::ReadSettings;

/// Mends a store that was copied in part, lost a root, or had another run copied over it.
///
/// A repair verifies every step. It adopts those that are whole and that no root lists, and stops
/// listing those whose files are missing. It deletes nothing: a file that it cannot adopt is
/// spared, which means that no later prune deletes it either.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path();
/// # parablob::Store::open(path)?.save(1, &parablob::State::new())?;
/// # std::fs::remove_file(path.join("root-0000000001.pbroot")).unwrap();
/// let report = parablob::Repair::new().run(path)?;
/// assert_eq!(report.adopted[0].step, 1);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Repair {
    dry_run: bool,
    root: Option<u64>,
    options: StoreOptions,
}

/// What a [`Repair`] did, or would do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RepairReport {
    /// The number of the root that was built on, unless none could be read.
    pub root: Option<u64>,
    /// The newest root of each other run in the folder, for [`Repair::root`].
    pub other_roots: Vec<u64>,
    /// The steps that are now listed, and were not.
    pub adopted: Vec<Step>,
    /// The steps that are no longer listed, because a file of theirs is missing.
    pub forgotten: Vec<u64>,
    /// The steps that become [set aside](Step::set_aside), because an adopted step is of a run that
    /// had gone back from them. Saving one of these numbers again replaces that step.
    pub off_branch: Vec<u64>,
    /// The steps that stay listed, and do not verify.
    pub damaged: Vec<u64>,
    /// The files of steps that were not adopted, each with the reason. They are spared: they stay
    /// unlisted until you delete them. This is not the [`set_aside`](Step::set_aside) of a run that
    /// has gone back.
    pub set_aside: Vec<(PathBuf, String)>,
}

impl Repair {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether only to report. Default: false.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }

    /// Where the folder holds several runs, goes on with the one that has this root. The default
    /// is the run that saved last.
    pub fn root(mut self, number: u64) -> Self {
        self.root = Some(number);
        self
    }

    /// Replaces the default limits.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.options = self.options.limits(limits);
        self
    }

    /// Counts the bytes of values verified, and lets the repair be cancelled.
    pub fn progress(mut self, progress: &Progress) -> Self {
        self.options = self.options.progress(progress);
        self
    }

    /// Repairs the store in a folder, in one atomic and durable commit.
    ///
    /// # Errors
    /// [`Foreign`](crate::ErrorKind::Foreign) if the folder has no file of a store, and otherwise
    /// those of [reading](crate::ErrorKind#reading) and [writing](crate::ErrorKind#writing).
    pub fn run(&self, path: impl AsRef<Path>) -> Result<RepairReport> {
        let path = path.as_ref();
        self.run_on(&self.options.engine(backend::directory(path)?, path)?)
    }

    pub(super) fn run_on(&self, engine: &Engine) -> Result<RepairReport> {
        for _ in 0..MOST_TRIES {
            let names = engine.log.list()?;
            let mut number = root_numbers(&names).last().map_or(0, |newest| newest + 1);
            let mut report = RepairReport::default();
            let view = self.choose_run(engine, names, &mut report)?;
            if report.root.is_none() {
                number = number.max(Self::number_after_the_labels(engine, &view));
            }
            let mut mending = Mending {
                engine,
                view: &view,
                next: view.root.followed_by(number, false),
                reading: Engine::reading_each_chunk_once(engine.log.reading.clone()),
                report,
            };
            let is_partial = mending.check_listed()?;
            mending.adopt(is_partial)?;
            let Mending { next, report, .. } = mending;
            if self.dry_run || engine.log.publish(&next)? == Published::Yes {
                return Ok(report);
            }
        }
        Err(engine.log.contended())
    }

    /// Chooses one of the runs in the folder, and returns the view from its newest root. The roots
    /// and the steps of the other runs are spared.
    fn choose_run(
        &self,
        engine: &Engine,
        names: BTreeSet<String>,
        report: &mut RepairReport,
    ) -> Result<View> {
        let log = &engine.log;
        // Each run's newest root, with the names of all its roots and of the files that they list.
        let mut runs = Vec::<(Root, BTreeSet<String>)>::new();
        let mut unreadable = Vec::new();
        for number in root_numbers(&names).into_iter().rev() {
            let root = match log.read_root(number) {
                Err(error) if error.is_loss() => {
                    unreadable.push(names::root(number));
                    continue;
                }
                other => other?,
            };
            let files = root
                .live_files()
                .into_iter()
                .map(String::from)
                .chain([names::root(number)])
                .collect();
            match runs.iter_mut().find(|(newest, _)| newest.continues(&root)) {
                Some((_, known)) => known.extend::<BTreeSet<_>>(files),
                None => runs.push((root, files)),
            }
        }
        // A run that an earlier repair decided against is not chosen, however late it saved.
        let was_spared = |root: &Root| runs[0].0.spared.contains(&names::root(root.number));
        let saved_last = |root: &Root| root.steps.iter().map(|entry| entry.info.time).max();
        let chosen = match self.root {
            Some(number) => {
                let holder =
                    runs.iter().position(|(_, files)| files.contains(&names::root(number)));
                Some(holder.ok_or_else(|| {
                    err!(Missing, "there is no root {number} that can be read").in_file(&log.path)
                })?)
            }
            None => (0..runs.len())
                .rev()
                .max_by_key(|&at| (!was_spared(&runs[at].0), saved_last(&runs[at].0))),
        };
        let (mut root, own) = match chosen {
            Some(at) => runs.remove(at),
            None => (Self::rootless(engine, &names)?, BTreeSet::new()),
        };
        report.root = chosen.map(|_| root.number);
        root.spared.extend(unreadable);
        for (other, files) in runs {
            report.other_roots.push(other.number);
            root.spared.extend(
                files.into_iter().filter(|name| !own.contains(name) || names::is_data(name)),
            );
        }
        for files in [&mut root.spared, &mut root.dropped, &mut root.abandoned] {
            files.retain(|name| names.contains(name));
        }
        Ok(View { root, damaged: Vec::new(), names })
    }

    /// A step's label has the number of the root that it was saved for. If the roots began again at 0,
    /// the next repair would take the old steps for later ones than the new.
    fn number_after_the_labels(engine: &Engine, view: &View) -> u64 {
        /// A label with a higher number than this is taken for wrong.
        const HIGHEST: u64 = 1 << 32;
        let files = view.names.iter().filter_map(|name| engine.step_file(name).ok());
        let own = files.filter(|file| file.store_id == Some(view.root.store_id));
        let commits = own.map(|file| file.entry.commit).filter(|&commit| commit < HIGHEST);
        commits.max().map_or(0, |last| last + 1)
    }

    /// For a folder with no readable root: an empty root with the id of the run that saved last.
    fn rootless(engine: &Engine, names: &BTreeSet<String>) -> Result<Root> {
        if !names.iter().any(|name| names::kind(name).is_some()) {
            return Err(engine.log.not_a_store());
        }
        let files = names.iter().filter_map(|name| engine.step_file(name).ok());
        let latest = files.filter_map(|file| Some((file.entry.info.time, file.store_id?))).max();
        let first = Root::first();
        Ok(Root {
            store_id: latest.map_or(first.store_id, |(_, id)| id),
            lineage: vec![UNKNOWN],
            ..first
        })
    }
}

/// The root that a repair is preparing.
struct Mending<'a> {
    engine: &'a Engine,
    view: &'a View,
    next: Root,
    reading: ReadSettings,
    report: RepairReport,
}

impl Mending<'_> {
    /// Verifies the listed steps. Returns whether the store looks like half a copy.
    fn check_listed(&mut self) -> Result<bool> {
        let View { root, names, .. } = self.view;
        let mut is_partial = false;
        self.next.steps.clear();
        for entry in &root.steps {
            let faults = self.engine.verify_step(entry, &self.reading)?;
            is_partial |= faults.iter().any(suggests_partial_copy);
            if faults.is_empty() || root.files_of(entry).all(|name| names.contains(name)) {
                self.next.steps.push(Entry { is_damaged: !faults.is_empty(), ..entry.clone() });
            } else {
                self.report.forgotten.push(entry.number());
            }
        }
        // Every step that is still listed has verified or has all its files, so it cannot need one
        // that is missing.
        self.next.needs.retain_files(|name| names.contains(name));
        if !self.report.forgotten.is_empty() {
            self.next.accounted_from = self.next.number;
        }
        Ok(is_partial)
    }

    /// Lists the unlisted steps that verify, and spares the rest. In half a copy, the steps that
    /// the root has dropped are candidates too, since they may be the only whole ones.
    fn adopt(&mut self, is_partial: bool) -> Result<()> {
        let View { root, .. } = self.view;
        let live = root.live_files();
        let mut files = self.engine.unlisted_steps(self.view)?;
        if is_partial {
            self.next.dropped.clear();
        } else {
            files.retain(|file| {
                !live.contains(&file.entry.file[..]) && !root.condemns(&file.entry.file)
            });
        }
        files.sort_by_key(|file| std::cmp::Reverse((file.entry.commit, file.entry.info.time)));
        let mut refused = Vec::new();
        let mut adopted = Vec::new();
        for file in files {
            match self.objection(&file)? {
                None => {
                    self.list(&file);
                    adopted.push(file);
                }
                Some(reason) => refused.push((file, reason)),
            }
        }
        if let Some(saved_last) = adopted.first() {
            self.restore_branch(saved_last);
        }
        self.next.trim_needs();
        let needed: BTreeSet<_> = self.next.needs.files().cloned().collect();
        let was_needed: BTreeSet<_> = root.needs.files().collect();
        for (file, reason) in refused {
            // A remnant is the file of a pruned step that stayed only because other steps lean on
            // it. It is not spared, so that it can go with them. That an adopted step leans on a
            // file does not show that the file's own step was pruned, so it also has to fail to
            // verify.
            let is_remnant = needed.contains(&file.entry.file)
                && (was_needed.contains(&file.entry.file)
                    || !self.engine.verify_step(&file.entry, &self.reading)?.is_empty());
            if !is_remnant {
                self.spare(file.files(), reason);
            }
        }
        for step in self.report.forgotten.clone() {
            let entry = root.step(step).expect("it was listed");
            if self.view.names.contains(&entry.file) {
                self.spare(root.files_of(entry), "a file that it needs is missing".into());
            }
        }
        let is_adopted = |entry: &&Entry| adopted.iter().any(|file| file.entry.file == entry.file);
        self.report.adopted =
            self.next.steps.iter().filter(is_adopted).map(|entry| entry.info.clone()).collect();
        self.report.damaged =
            self.next.steps.iter().filter(|entry| entry.is_damaged).map(Entry::number).collect();
        Ok(())
    }

    /// Adopts a step. If a damaged step has its number, that step's files are spared.
    fn list(&mut self, file: &StepFile) {
        let commit = file.entry.commit.min(self.next.number);
        let entry = Entry { commit, is_damaged: false, ..file.entry.clone() };
        for name in entry.own_files() {
            self.next.spared.remove(name);
        }
        if let Some(damaged) = self.next.put(entry, &file.needs) {
            self.next.accounted_from = self.next.number;
            let reason = "a whole file of this step takes its place".into();
            self.spare(self.view.root.files_of(&damaged), reason);
        }
    }

    /// Sets aside the steps that the lost roots had set aside, by the label of the step that was
    /// saved last. A resume would otherwise take a step that the run has gone back from.
    fn restore_branch(&mut self, saved_last: &StepFile) {
        // A root that is newer than the label knows better: it may record a `rewind`.
        if saved_last.entry.commit <= self.view.root.number {
            return;
        }
        let ids: BTreeSet<_> = saved_last.set_aside_ids.iter().copied().collect();
        for entry in &mut self.next.steps {
            if names::id(&entry.file).is_some_and(|id| ids.contains(&id)) && !entry.info.set_aside {
                entry.info.set_aside = true;
                self.report.off_branch.push(entry.number());
            }
        }
    }

    /// Why the step cannot be adopted, or `None` if it can.
    fn objection(&self, file: &StepFile) -> Result<Option<String>> {
        let step = file.entry.number();
        if self.may_be_of_another_run(file) {
            return Ok(Some("it is of another run".into()));
        }
        if self.next.step(step).is_some_and(|listed| !listed.is_damaged) {
            return Ok(Some(format!("the store has another step {step}")));
        }
        if file.files().any(|name| self.next.condemns(name)) {
            return Ok(Some("a file that it needs is being deleted".into()));
        }
        let faults = self.engine.verify_step(&file.entry, &self.reading)?;
        Ok(faults.first().map(|fault| format!("it does not verify: {fault}")))
    }

    fn may_be_of_another_run(&self, file: &StepFile) -> bool {
        let has_other_runs = !self.report.other_roots.is_empty();
        // A fork has this store's id, so its steps are known only by the roots that list them.
        // `choose_run` has spared those.
        let is_listed_by_another = self.view.root.spared.contains(&file.entry.file);
        file.is_of_another_run(self.next.store_id)
            || (has_other_runs && (file.store_id.is_none() || is_listed_by_another))
    }

    /// Keeps a step's files for good, and reports the first of them, which is the step's own.
    fn spare<'f>(&mut self, files: impl Iterator<Item = &'f String>, reason: String) {
        let mut files = files.filter(|name| self.view.names.contains(*name)).peekable();
        if let Some(own) = files.peek() {
            self.report.set_aside.push((self.engine.log.directory.path_of(own.as_ref()), reason));
        }
        for name in files {
            self.next.dropped.remove(name);
            self.next.spared.insert(name.clone());
        }
    }
}
