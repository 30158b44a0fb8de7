//! Loading a state into new memory, or by name into blobs that exist.

use std::collections::HashSet;

use super::{FromValue, State, Target};
use crate::base::error::{ErrorKind, Result, err};

use crate::flow::{LazyBlob, distinct, fill_targets, read_all};

/// The names that [`State::load_matching`] could not pair up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// Targets that the state has no value for. They are unchanged.
    pub missing: Vec<String>,
    /// Blobs of the state that went into no target.
    pub unused: Vec<String>,
}

fn listed(names: &[String]) -> String {
    let shown: Vec<_> = names.iter().take(5).map(|name| format!("\"{name}\"")).collect();
    let more = if names.len() > shown.len() {
        format!(" and {} more", names.len() - shown.len())
    } else {
        String::new()
    };
    shown.join(", ") + &more
}

impl State {
    /// Reads every blob into memory, in parallel, and returns the same tree over that memory.
    /// Tied blobs come back as aliases.
    ///
    /// Small blobs share allocations of up to 32 MiB, each of which is freed with its last blob.
    /// It fails as [reading](ErrorKind#reading) does.
    pub fn load(&self) -> Result<State> {
        let blobs = self.blobs();
        let references: Vec<_> = blobs.iter().map(|(_, blob)| *blob).collect();
        let (storages, ties) = distinct(blobs);
        let memories = read_all(&storages)?;
        let loaded = references
            .iter()
            .zip(ties)
            .map(|(blob, storage)| blob.in_memory(memories[storage].alias()));
        Ok(Self { unlisted: self.unlisted.clone(), ..self.with_blobs(loaded) })
    }

    /// Fills blobs or slices that you already have, by flat name, and sets their versions.
    ///
    /// Every target must be in the state with its type and shape, and every blob of the state
    /// must have a target; that is checked before anything is written. A target that lives on
    /// a GPU is filled there. Running out of memory changes no target. If a read or a copy fails,
    /// the targets hold a mixture of values that they had before, new ones and zeros, but from a
    /// `.pblob` file never a damaged one.
    ///
    /// It fails with [`Mismatch`](ErrorKind::Mismatch) for names, types or shapes that disagree, and
    /// otherwise as [reading](ErrorKind#reading) or [a view](ErrorKind#views) does.
    ///
    /// ```
    /// # use parablob::{Blob, State, Target};
    /// # let mut saved = State::new();
    /// # saved.insert("weight", Blob::from(vec![1.0f32, 2.0]))?;
    /// # saved.insert("seen", Blob::from(vec![7i64]))?;
    /// let (mut weight, mut seen) = (Blob::<f32>::zeros([2])?, Blob::<i64>::zeros([1])?);
    /// saved.load_into([("weight", Target::from(&mut weight)), ("seen", Target::from(&mut seen))])?;
    /// assert_eq!(seen.to_vec()?, [7]);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn load_into<'t>(
        &self,
        targets: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Target<'t>>)>,
    ) -> Result<()> {
        self.load_targets(
            targets
                .into_iter()
                .map(|(name, target)| (name.as_ref().to_owned(), target.into()))
                .collect(),
            true,
        )
        .map(drop)
    }

    /// As [`load_into`](Self::load_into), but names that only one side has are reported and
    /// passed over. A wrong type or shape is still an error.
    pub fn load_matching<'t>(
        &self,
        targets: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Target<'t>>)>,
    ) -> Result<LoadReport> {
        self.load_targets(
            targets
                .into_iter()
                .map(|(name, target)| (name.as_ref().to_owned(), target.into()))
                .collect(),
            false,
        )
    }

    fn load_targets(&self, targets: Vec<(String, Target<'_>)>, strict: bool) -> Result<LoadReport> {
        let mut report = LoadReport::default();
        let mut pairs = Vec::with_capacity(targets.len());
        for (name, target) in targets {
            match self.value(&name).and_then(LazyBlob::from_value) {
                Ok(blob) => {
                    target.expect(&blob.form).map_err(|error| blob.locate(error).in_blob(&name))?;
                    pairs.push((name, blob, target));
                }
                Err(error) if error.kind() == ErrorKind::Missing => report.missing.push(name),
                Err(error) => return Err(error.in_blob(&name)),
            }
        }
        // A second name for a storage that is loaded anyway is not left out.
        let used: HashSet<_> = pairs.iter().map(|(_, blob, _)| blob.identity()).collect();
        let all = self.own_blobs();
        report.unused = all
            .iter()
            .filter(|(_, blob)| !used.contains(&blob.identity()))
            .map(|(name, _)| name.clone())
            .collect();
        if strict && report != LoadReport::default() {
            let parts = [
                ("missing from the state", &report.missing),
                ("in the state but not loaded", &report.unused),
            ];
            let parts: Vec<_> = parts
                .iter()
                .filter(|(_, names)| !names.is_empty())
                .map(|(what, names)| format!("{what}: {}", listed(names)))
                .collect();
            let error = err!(Mismatch, "{}", parts.join("; "));
            return Err(match all.first().and_then(|(_, blob)| blob.origin()) {
                Some(origin) => origin.locate(error),
                None => error,
            });
        }
        let sources =
            pairs.iter().map(|(name, blob, target)| ((name.clone(), blob), target.blob()));
        fill_targets(sources.collect())?;
        pairs.into_iter().for_each(|(_, blob, mut target)| target.set_version(blob.version()));
        Ok(report)
    }
}
