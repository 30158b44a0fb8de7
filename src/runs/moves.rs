//! Moving a run's folders, so that a crash at any moment leaves each step whole under some name
//! from which [`recover`] brings it back.

use std::fs;
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::path::{Path, PathBuf};

use super::{FINISHED, folder_of};
use crate::backend;
use crate::base::error::{IoContext, Result};

pub(super) const SAVING: &str = "_saving-";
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

pub(super) fn is_staging(run: &Path, folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    folder.parent() == Some(run) && name.starts_with(SAVING)
}

pub(super) fn put_in_place(run: &Path, staged: &Path, step: u64) -> Result<()> {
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
    // The run's own folder may be as new as its first step.
    run.parent().map(sync_folder);
    remove_tree(staged.parent().expect("it is in a staging folder"))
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

/// The step leaves its name first, so that nobody finds half of it.
pub(super) fn remove_step(run: &Path, step: u64) -> Result<()> {
    let doomed = run.join(format!("{REMOVING}{step}"));
    rename(&folder_of(run, step), &doomed)?;
    sync_folder(run)?;
    remove_tree(&doomed)
}

/// `steps` ascend. The highest moves last, so after a crash a resume still finds the old run's end.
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
        } else if name.starts_with(SAVING) || name.starts_with(REMOVING) {
            remove_tree(&run.join(name))?;
        }
    }
    Ok(())
}
