//! What a mirror lists, and what it may delete.
//!
//! A mirror's root has the number and the ids of the source's root that it was made from, so the
//! next copy can tell whether the source follows on from it. Only its list of steps may differ.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::change::ROOTS_KEPT;
use super::engine::Engine;
use super::entry::Entry;
use super::log::{Published, View};
use super::root::{Descent, Root};
use super::survey::StepFile;
use super::turns::UNKNOWN;
use super::{PruneReport, names};
use crate::backend::WriterLock;
use crate::base::error::{Error, ErrorKind, Result, err};

pub(super) struct Mirror<'a> {
    engine: &'a Engine,
    /// The mirror as it was when the copy began, but for `names`, which follows the files as they
    /// come and go.
    pub view: View,
    source: &'a View,
    /// Whether each step that the source has given up since the last copy was dropped, and not lost.
    has_proof: bool,
}

/// The files in a mirror that neither its root nor the source's mentions.
#[derive(Default)]
struct Unmentioned {
    /// What an earlier copy brought and never listed, and the source has dropped since.
    leftovers: BTreeSet<String>,
    /// Those of the leftovers that open as steps.
    leftover_steps: Vec<Arc<StepFile>>,
    /// The unmentioned steps that are no leftovers. They stay, and so do the files that they lean
    /// on.
    strays: Vec<Arc<StepFile>>,
}

impl<'a> Mirror<'a> {
    /// Makes the mirror if there is none. Fails if the place holds anything but an earlier state
    /// of the source.
    pub fn open(engine: &'a Engine, source: &'a View) -> Result<Self> {
        let log = &engine.log;
        let needs_a_root = match log.view_if_any() {
            Ok(None) => true,
            // A store that has nothing but its first root is no other run worth refusing. `create`
            // makes one, and release 1.1 made one wherever a store was opened.
            Ok(Some(view)) => {
                let own_names = view.names.iter().filter(|name| names::kind(name).is_some());
                view.root.store_id != source.root.store_id && own_names.eq([&names::root(0)])
            }
            Err(error) if error.kind() == ErrorKind::NotFound => true,
            Err(error) if error.is_damage() && holds_only_this_run(engine, source)? => true,
            Err(error) => return Err(error),
        };
        if needs_a_root {
            log.directory.prepare()?;
            log.directory.remove(&names::root(0))?;
            log.publish(&Root {
                store_id: source.root.store_id,
                lineage: vec![UNKNOWN],
                is_copy: true,
                spared: unknown_files(&log.list()?, &[&source.root]),
                ..Root::default()
            })?;
        }
        let view = log.view()?;
        if let Some(doubt) = engine.other_run(&view)? {
            return Err(doubt.context("nothing was copied"));
        }
        let descent = descent(source, &view);
        if descent == Descent::Forked {
            let cause = match view.root.store_id == source.root.store_id {
                true => "it has changes that the source lacks",
                false => "it holds another run",
            };
            let error = err!(Mismatch, "nothing was copied, since {cause}; copy to a new place");
            return Err(error.in_file(&log.path));
        }
        let has_proof =
            descent == Descent::Proven && source.root.accounted_from <= view.root.number;
        Ok(Self { engine, view, source, has_proof })
    }

    /// Deletes the files that interrupted copies left, except the newest step among them, which may
    /// be the best that the mirror has. Without this, copies that keep being interrupted would fill
    /// the disk.
    pub fn remove_old_leftovers(&mut self, brought: &HashSet<String>) -> Result<()> {
        let Unmentioned { mut leftovers, leftover_steps, strays } = self.unmentioned(brought)?;
        let newest = leftover_steps.iter().max_by_key(|file| file.entry.commit);
        for name in strays.iter().chain(newest).flat_map(|file| file.files()) {
            leftovers.remove(name);
        }
        for name in leftovers {
            self.engine.log.directory.remove(&name)?;
            self.view.names.remove(&name);
        }
        Ok(())
    }

    fn unmentioned(&self, brought: &HashSet<String>) -> Result<Unmentioned> {
        let Self { engine, view, source, .. } = self;
        let newest = view.root.steps.iter().map(|entry| entry.info.time).max();
        // A step counts as brought by a copy only if it is newer than all that the mirror lists.
        // The user may have put an older or a pinned step there by hand.
        let was_copied = |file: &StepFile| {
            brought.contains(&file.entry.file)
                || file.store_id == Some(source.root.store_id)
                    && !file.entry.info.pinned
                    && Some(file.entry.info.time) > newest
        };
        let was_dropped = |file: &StepFile| file.entry.commit >= source.root.accounted_from;
        let mut found = Unmentioned::default();
        for name in unknown_files(&view.names, &[&view.root, &source.root]) {
            let is_spared = view.root.spared.contains(&name);
            if view.root.dropped.contains(&name) && !is_spared {
                continue;
            }
            let may_be_left_over = view.root.is_copy
                && view.damaged.is_empty()
                && !is_spared
                && (!source.names.contains(&name) || source.root.dropped.contains(&name))
                && engine.writer_lock(&name) != WriterLock::Held;
            if !matches!(names::kind(&name), Some(names::Kind::Step { .. })) {
                found.leftovers.extend(may_be_left_over.then_some(name));
                continue;
            }
            match engine.step_file(&name) {
                Ok(file) if may_be_left_over && was_copied(&file) && was_dropped(&file) => {
                    found.leftovers.insert(name);
                    found.leftover_steps.push(file);
                }
                Ok(file) => found.strays.push(file),
                Err(error) if error.is_loss() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    /// The mirror's next root: the source's root, with only the steps that are `whole` in the
    /// mirror, and with the steps that the mirror holds. A step that is `damaged` in the source
    /// stays only if the mirror listed it before.
    pub fn next_root(
        &self,
        whole: &HashSet<u64>,
        damaged: &[&Entry],
        brought: &HashSet<String>,
    ) -> Result<Root> {
        let Self { view, source, .. } = self;
        let mut next = Root {
            is_copy: true,
            spared: view.root.spared.clone(),
            dropped: BTreeSet::new(),
            abandoned: BTreeSet::new(),
            ..source.root.clone()
        };
        next.steps.retain(|entry| whole.contains(&entry.number()) || view.root.lists(entry));
        for entry in &mut next.steps {
            entry.is_damaged = !whole.contains(&entry.number());
            entry.is_held &= view.root.step(entry.number()).is_some_and(|own| own.is_held);
        }
        next.trim_needs();
        if !damaged.iter().all(|entry| next.lists(entry)) {
            // This root lacks a step that nobody dropped. A mirror of this mirror must not take
            // that absence as proof that it may drop the step.
            next.accounted_from = next.number + 1;
        }
        let live_in_source: BTreeSet<_> = next.live_files().into_iter().map(String::from).collect();
        next.spared.retain(|name| view.names.contains(name) && !live_in_source.contains(name));
        self.hold_unproven_steps(&mut next);
        self.spare_what_is_in_doubt(&mut next);

        let Unmentioned { leftovers, strays, .. } = self.unmentioned(brought)?;
        let of_the_source =
            source.root.live_files().into_iter().filter(|name| brought.contains(*name));
        let listed = view.root.live_files().into_iter().chain(of_the_source).map(String::from);
        let candidates = listed.chain(view.root.dropped.iter().cloned()).chain(leftovers);
        next.dropped = deletable(candidates, &next, &strays, &view.names);
        Ok(next)
    }

    /// Lists the mirror's steps that the source lacks, unless it is proven that they were dropped.
    fn hold_unproven_steps(&self, next: &mut Root) {
        let Self { view, source, .. } = self;
        for entry in view.root.steps.iter().filter(|entry| !source.root.lists(entry)) {
            let is_proven = self.has_proof || source.root.dropped.contains(&entry.file);
            let files = || view.root.files_of(entry);
            if is_proven && !entry.is_held {
                continue;
            }
            let is_all_here = files().all(|name| view.names.contains(name));
            if source.root.step(entry.number()).is_some() || !is_all_here {
                next.spared.extend(files().filter(|name| view.names.contains(*name)).cloned());
                continue;
            }
            let mut held = Entry { is_held: true, ..entry.clone() };
            // If the source has since saved a lower step, it has gone on from an earlier one, and
            // a resume from the mirror must not take this step.
            held.info.set_aside |= source
                .root
                .on_branch()
                .any(|other| other.number() < entry.number() && other.commit >= entry.commit);
            next.put(held, &Vec::from_iter(view.root.needs.of(entry).cloned()));
        }
    }

    /// Spares whatever a damaged root may have listed, and the roots that would make the mirror
    /// look damaged or like two runs.
    fn spare_what_is_in_doubt(&self, next: &mut Root) {
        let Self { engine, view, source, .. } = self;
        if !view.damaged.is_empty() {
            next.spared.extend(unknown_files(&view.names, &[&view.root, &source.root]));
        }
        let damaged = view.damaged.iter().map(|(number, _)| *number);
        for number in view.older_roots().chain([view.root.number]).chain(damaged) {
            let is_in_line = match engine.log.read_root(number) {
                Ok(older) => next.continues(&older),
                Err(error) => !error.is_damage(),
            };
            if number < next.number && !is_in_line {
                next.spared.insert(names::root(number));
            }
        }
    }

    /// Makes `next` the mirror's root, and deletes what that drops. Returns false if another writer
    /// has changed the mirror.
    pub fn commit(&self, next: &Root) -> Result<bool> {
        let Self { engine, view, .. } = self;
        let log = &engine.log;
        let old = &view.root;
        let listing = |root: &Root| -> Vec<_> {
            root.steps.iter().map(|it| (it.file.clone(), it.is_held, it.is_damaged)).collect()
        };
        let lists_the_same = old.lineage == next.lineage && listing(old) == listing(next);
        if lists_the_same && !old.is_copy {
            // The folder is the source itself, or a copy that another tool made. Its files have
            // been mended, and its root needs no change.
            return Ok(true);
        }
        let is_current =
            lists_the_same && old.spared == next.spared && next.dropped.is_subset(&old.dropped);
        if !is_current {
            if log.has_moved_on(view)? {
                return Ok(false);
            }
            if next.number < view.next_number() {
                log.replace(next)?;
            } else if log.publish(next)? != Published::Yes {
                return Ok(false);
            }
        }
        log.directory.sync()?;
        for number in view.older_roots().chain([old.number]) {
            if next.number - number >= ROOTS_KEPT {
                log.directory.remove(&names::root(number))?;
            }
        }
        next.dropped.iter().try_for_each(|name| log.directory.remove(name))?;
        log.directory.sweep_temporaries(&Vec::from_iter(view.names.iter().cloned()));
        Ok(true)
    }
}

/// Whether the source follows from the mirror's root. If that is unknown the copy may still go on,
/// since it then drops nothing.
fn descent(source: &View, mirror: &View) -> Descent {
    let root = &mirror.root;
    if root.store_id != source.root.store_id || mirror.next_number() > source.root.number + 1 {
        return Descent::Forked;
    }
    let source_has = |entry: &Entry| source.names.contains(&entry.file);
    let copied = || root.steps.iter().filter(|entry| !entry.is_held);
    let is_contradicted =
        |entry: &Entry| source.root.step(entry.number()).is_some() && !source_has(entry);
    match source.root.descent_from(root) {
        Descent::Proven => Descent::Proven,
        // Something was committed in the mirror itself, or another tool made it.
        _ if !root.is_copy => Descent::Forked,
        // The source has lost the root that the mirror got, but still has the step that it added.
        Descent::Forked if copied().max_by_key(|entry| entry.commit).is_some_and(source_has) => {
            Descent::Unknown
        }
        Descent::Unknown if !copied().any(is_contradicted) => Descent::Unknown,
        _ => Descent::Forked,
    }
}

/// Whether a folder with no readable root is what remains of a copy of the source.
fn holds_only_this_run(engine: &Engine, source: &View) -> Result<bool> {
    let mut has_data = false;
    let mut is_known = false;
    for name in engine.log.list()?.iter().filter(|name| names::is_data(name)) {
        has_data = true;
        if source.names.contains(name) {
            is_known = true;
        } else if matches!(names::kind(name), Some(names::Kind::Step { .. })) {
            match engine.step_file(name) {
                Ok(file) if file.store_id == Some(source.root.store_id) => is_known = true,
                Ok(_) => return Ok(false),
                // A damaged file says nothing of its run, but any other failure stops the copy.
                Err(error) => {
                    Error::faults(Err(error))?;
                }
            }
        }
    }
    Ok(is_known || !has_data)
}

/// The files of steps and parts that none of the roots needs.
fn unknown_files(names: &BTreeSet<String>, roots: &[&Root]) -> BTreeSet<String> {
    let live: HashSet<_> = roots.iter().flat_map(|root| root.live_files()).collect();
    names.iter().filter(|name| names::is_data(name) && !live.contains(&name[..])).cloned().collect()
}

/// Those of the candidates that are there, and that neither the root nor a stray needs.
fn deletable(
    candidates: impl Iterator<Item = String>,
    root: &Root,
    strays: &[Arc<StepFile>],
    names: &BTreeSet<String>,
) -> BTreeSet<String> {
    let mut kept = root.live_files();
    let of_strays = strays.iter().flat_map(|stray| stray.files());
    kept.extend(root.spared.iter().chain(of_strays).map(String::as_str));
    candidates.filter(|name| names.contains(name) && !kept.contains(&name[..])).collect()
}

impl Engine {
    /// If this is a mirror that holds the step, lets `edit` change the list, given the step's
    /// position. Otherwise returns `None`. The mirror's root is replaced in place, since a new
    /// commit would make the mirror a fork, which takes no more copies.
    pub fn edit_held(
        &self,
        step: u64,
        edit: impl FnOnce(&mut Vec<Entry>, usize) -> Result<()>,
    ) -> Result<Option<PruneReport>> {
        let view = self.log.view()?;
        let Ok(at) = view.root.position(step) else { return Ok(None) };
        if !(view.root.is_copy && view.root.steps[at].is_held && view.damaged.is_empty()) {
            return Ok(None);
        }
        let mut next = view.root.clone();
        edit(&mut next.steps, at).map_err(|error| error.in_file(&self.log.path))?;
        next.trim_needs();
        let strays = self.unlisted(&view, None)?.strays;
        let listed = view.root.live_files().into_iter().map(String::from);
        let candidates = listed.chain(view.root.dropped.iter().cloned());
        next.dropped = deletable(candidates, &next, &strays, &view.names);
        let report = PruneReport {
            pruned: Vec::from_iter(next.step(step).is_none().then_some(step)),
            kept: next.steps.iter().map(Entry::number).collect(),
            files: next.dropped.len(),
            bytes: next.dropped.iter().map(|name| self.log.size_of(name)).sum(),
        };
        self.log.replace(&next)?;
        next.dropped.iter().try_for_each(|name| self.log.directory.remove(name))?;
        Ok(Some(report))
    }
}
