//! Moving a run's folders, so that a crash at any moment leaves each step whole under some name
//! from which [`recover`] brings it back.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::path::{Path, PathBuf};

use super::{FINISHED, folder_of};
use crate::backend;
use crate::base::error::{IoContext, Result, err};
use crate::base::hash::random_id;

const SAVING: &str = "_saving-";
/// A file in a staging folder, which its writer keeps locked.
const CLAIM: &str = "claim";
const REPLACED: &str = "_replaced-";
const REMOVING: &str = "_removing-";

/// Names the action and the path in a failure.
pub(super) fn at<T>(path: &Path, action: &str, outcome: std::io::Result<T>) -> Result<T> {
    outcome.cannot(action).map_err(|error| error.in_file(path))
}

/// A folder that is not there has no names.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == NotFound => return Ok(Vec::new()),
        entries => at(folder, "list the folder", entries)?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    at(folder, "list the folder", names.collect())
}

pub(super) fn sync_folder(folder: &Path) -> Result<()> {
    at(folder, "sync the folder", backend::sync_folder(folder))
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    at(from, "rename", fs::rename(from, to))
}

fn remove_tree(folder: &Path) -> Result<()> {
    at(folder, "remove the folder", fs::remove_dir_all(folder))
}

pub(super) fn new_staging(run: &Path) -> Result<(PathBuf, File)> {
    let folder = run.join(format!("{SAVING}{:016x}", random_id()));
    at(&folder, "create the folder", fs::create_dir_all(&folder))?;
    let claim = at(&folder, "claim the folder", File::create(folder.join(CLAIM)))?;
    // Some network file systems have no locks, so a failure is ignored. Another process may then
    // delete this folder as a dead writer's, which `put_in_place` notices.
    let _ = claim.try_lock();
    Ok((folder, claim))
}

fn is_claimed(staging: &Path) -> bool {
    let claim = File::options().write(true).open(staging.join(CLAIM));
    claim.is_ok_and(|claim| matches!(claim.try_lock(), Err(TryLockError::WouldBlock)))
}

pub(super) fn put_in_place(run: &Path, staged: &Path, step: u64, claim: File) -> Result<()> {
    let staging = staged.parent().expect("it is in a staging folder");
    if !staging.join(CLAIM).exists() {
        let error = err!(Io, "another process cleared this folder away while it was being written");
        return Err(error.in_file(staging));
    }
    let place = folder_of(run, step);
    let is_taken = place.exists();
    if is_taken {
        rename(&place, &run.join(format!("{REPLACED}{step}")))?;
    }
    let placed = rename(staged, &place).and_then(|()| sync_folder(run));
    if is_taken {
        finish_replacing(run, step)?;
    }
    placed?;
    // The run's own folder may be as new as its first step, so its name is synced too. That may
    // fail harmlessly, since the user need not be allowed to open the folder above.
    if let Some(parent) = run.parent() {
        let _ = sync_folder(parent);
    }
    drop(claim);
    // Whatever cannot be removed now is cleared away when the run next starts.
    let _ = remove_tree(staging);
    Ok(())
}

/// Puts the old folder back if no new one took its place. Otherwise the new one is given whatever
/// only the old one has, which callbacks have put there.
fn finish_replacing(run: &Path, step: u64) -> Result<()> {
    let (old, place) = (run.join(format!("{REPLACED}{step}")), folder_of(run, step));
    if !place.exists() {
        return rename(&old, &place);
    }
    move_additions(&old, &place)?;
    remove_tree(&old)
}

fn move_additions(old: &Path, new: &Path) -> Result<()> {
    for entry in at(old, "list the folder", fs::read_dir(old))? {
        let name = at(old, "list the folder", entry)?.file_name();
        let (from, to) = (old.join(&name), new.join(&name));
        if from.is_dir() && to.is_dir() {
            move_additions(&from, &to)?;
        } else if !to.exists() && name != FINISHED {
            rename(&from, &to)?;
        }
    }
    sync_folder(new)
}

/// Deletes a step. It is renamed first, so that a crash cannot leave half a `checkpoint-N`.
pub(super) fn remove_step(run: &Path, step: u64) -> Result<()> {
    let doomed = run.join(format!("{REMOVING}{step}"));
    rename(&folder_of(run, step), &doomed)?;
    sync_folder(run)?;
    remove_tree(&doomed)
}

/// Moves the steps, which are in ascending order, into a new folder. The highest moves last, so
/// after a crash a resume still finds the old run's end and not a step in its middle.
pub(super) fn set_aside(run: &Path, steps: &[u64]) -> Result<Option<PathBuf>> {
    if steps.is_empty() {
        return Ok(None);
    }
    let mut number = 1;
    let aside = loop {
        let aside = run.join(format!("_set-aside.{number}"));
        match fs::create_dir(&aside) {
            Err(error) if error.kind() == AlreadyExists => number += 1,
            made => break at(&aside, "create the folder", made).map(|()| aside)?,
        }
    };
    sync_folder(run)?;
    for &step in steps {
        rename(&folder_of(run, step), &folder_of(&aside, step))?;
    }
    sync_folder(&aside)?;
    sync_folder(run)?;
    Ok(Some(aside))
}

pub(super) fn recover(run: &Path) -> Result<()> {
    for name in names_in(run)? {
        if let Some(step) = name.strip_prefix(REPLACED).and_then(|step| step.parse().ok()) {
            finish_replacing(run, step)?;
        } else if name.starts_with(REMOVING)
            || name.starts_with(SAVING) && !is_claimed(&run.join(&name))
        {
            remove_tree(&run.join(name))?;
        }
    }
    Ok(())
}
