//! Deleting the files that no live step needs.
//!
//! A commit may refer only to its own new files and to those that the root before it keeps. So
//! a file that a root has dropped never comes back, and neither does one whose writer has let go
//! of it without committing it.

use std::collections::HashSet;

use super::log::{Log, View, root_number};
use super::names::{self, Kind};
use super::root;
use crate::error::Result;
use crate::wire::pb;

/// Older roots are there to fall back on if the newest is damaged.
const ROOTS_KEPT: u64 = 3;

#[derive(Default)]
pub(super) struct Collected {
    pub files: usize,
    pub bytes: u64,
}

pub(super) struct Collector<'a> {
    pub log: &'a Log,
    pub dry_run: bool,
    /// Whether to look up the size of what is deleted.
    pub measures: bool,
}

impl Collector<'_> {
    /// `view` is the store without the `dropped` steps, or would be after a dry run.
    pub fn run(&self, view: &View, dropped: &[pb::Step]) -> Result<Collected> {
        let storage = &self.log.storage;
        let mut collected = Collected::default();
        if !view.damaged.is_empty() {
            return Ok(collected);
        }
        let kept = kept_files(&view.root);
        let committed = root::live_files(dropped);
        let mut doomed = Vec::new();
        let mut claims = Vec::new();
        let mut old_roots = Vec::new();
        for name in view.names.iter().filter(|name| !kept.contains(&name[..])) {
            match names::kind(name) {
                None => {}
                Some(Kind::Root(number))
                    if view.root.number.saturating_sub(number) >= ROOTS_KEPT =>
                {
                    old_roots.push(name)
                }
                Some(Kind::Root(_)) => {}
                Some(_) if committed.contains(&name[..]) => doomed.push(name),
                // Each claim may hold a descriptor. The rest wait for the next collection.
                Some(_) if claims.len() >= 256 => {}
                Some(kind) => claims
                    .extend(storage.claim(name, kind != Kind::Part)?.map(|claim| (name, claim))),
            }
        }
        if !claims.is_empty() {
            // A writer may have committed, and let go, since the root was read.
            let now = self.log.view()?;
            let kept = kept_files(&now.root);
            let unwanted = |name: &&String| now.damaged.is_empty() && !kept.contains(&name[..]);
            doomed.extend(claims.iter().map(|(name, _)| *name).filter(unwanted));
        }
        if !self.dry_run && (!doomed.is_empty() || !old_roots.is_empty()) {
            // The root that we go by may be another writer's, and not yet durable.
            storage.sync()?;
            old_roots.sort_by_key(|name| root_number(name));
            old_roots.into_iter().try_for_each(|name| storage.remove(name))?;
        }
        for name in doomed {
            if self.measures {
                collected.bytes += storage.open(name.as_ref()).map_or(0, |file| file.len() as u64);
            }
            if !self.dry_run {
                storage.remove(name)?;
            }
            collected.files += 1;
        }
        Ok(collected)
    }
}

fn kept_files(root: &pb::Root) -> HashSet<&str> {
    let mut kept = root::live_files(&root.steps);
    kept.extend(root.spared.iter().map(String::as_str));
    kept
}
