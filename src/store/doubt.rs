//! Signs that the newest root does not describe the folder.
//!
//! People copy a store in any order, stop half way, and merge two runs into one folder. While there
//! is a sign of that, nothing is deleted, and a resume may fall back on a step that is not listed.

use super::engine::Engine;
use super::entry::Entry;
use super::log::{REPAIR, View};
use super::names;
use crate::base::error::{Error, ErrorKind, Result, err};

impl Engine {
    /// The doubt that the root lists a file which is not in the folder, if that is so.
    pub fn missing_file(&self, view: &View) -> Result<Option<Error>> {
        let mut unseen: Vec<_> =
            view.root.live_files().into_iter().filter(|name| !view.names.contains(*name)).collect();
        unseen.sort_unstable();
        for name in unseen {
            // The listing was taken before the root was read, so the file may have come since.
            if self.log.directory.modified(name)?.is_none() {
                let error = err!(
                    NotFound,
                    "the store lists this file, and it is missing; finish copying the store, or {REPAIR}"
                );
                return Ok(Some(error.in_file(self.log.directory.path_of(name.as_ref()))));
            }
        }
        Ok(None)
    }

    /// The doubt that the folder also has the roots of another run, if that is so.
    pub fn other_run(&self, view: &View) -> Result<Option<Error>> {
        for number in view.older_roots() {
            match self.log.read_root(number) {
                Ok(older) if !view.root.continues(&older) => {
                    let error = err!(
                        Damaged,
                        "the folder holds two runs: {} does not follow from {}; to choose one, {REPAIR}",
                        names::root(view.root.number),
                        names::root(number)
                    );
                    return Ok(Some(error.in_file(&self.log.path)));
                }
                Err(error) if !error.is_loss() => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// The first reason to delete nothing: a damaged newest root, a listed file that is missing, or
    /// the roots of two runs.
    pub fn doubt(&self, view: &View) -> Result<Option<Error>> {
        if let Some((_, error)) = view.damaged.first() {
            return Ok(Some(
                error.clone().context("leave this root in place, and the next save gets past it"),
            ));
        }
        if let Some(missing) = self.missing_file(view)? {
            return Ok(Some(missing));
        }
        self.other_run(view)
    }

    /// Fails if there is a [doubt](Self::doubt).
    pub fn expect_no_doubt(&self, view: &View) -> Result<()> {
        self.doubt(view)?.map_or(Ok(()), Err)
    }

    /// Fails if the folder holds two runs, since "the latest step" could then mean either's.
    pub fn expect_one_run(&self, view: &View) -> Result<()> {
        self.other_run(view)?.map_or(Ok(()), Err)
    }

    /// Whether a file of a listed step is missing or cut short, as after an interrupted copy.
    pub fn is_partial(&self, view: &View, entry: &Entry) -> bool {
        self.check_structure(&view.root, entry).is_err_and(|error| suggests_partial_copy(&error))
    }

    /// The unlisted steps of this run that a resume may fall back on when the store was copied only
    /// in part, in ascending order.
    ///
    /// A step above the latest may be one that the user has rewound past. It is offered only if
    /// every listed step is incomplete.
    pub fn fallbacks(&self, view: &View) -> Result<Vec<Entry>> {
        let has_a_step = view.root.on_branch().rev().any(|entry| !self.is_partial(view, entry));
        let highest = match view.root.latest() {
            Some(latest) if has_a_step => latest.number(),
            _ => u64::MAX,
        };
        let mut files = self.unlisted_steps(view)?;
        files.retain(|file| {
            file.store_id == Some(view.root.store_id) && file.entry.number() <= highest
        });
        files.sort_by_key(|file| (file.entry.number(), file.entry.commit));
        Ok(files.iter().map(|file| file.entry.clone()).collect())
    }
}

/// Whether a failure to read a listed step is what an interrupted copy would cause.
pub(super) fn suggests_partial_copy(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Truncated)
}
