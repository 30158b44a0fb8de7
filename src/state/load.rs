//! Loading a state into new memory, or by name into blobs that exist.

use super::{LoadPlan, LoadReport, State, Target};
#[cfg(doc)]
use crate::base::error::ErrorKind;
use crate::base::error::{Result, err};
use crate::base::listing::some_of;
use crate::flow::{distinct, read_all, visit_unordered};

fn quoted(names: &[String]) -> Vec<String> {
    names.iter().map(|name| format!("\"{name}\"")).collect()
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

    /// Reads every blob, and so verifies it, in bounded memory. It fails as
    /// [reading](ErrorKind#reading) does.
    pub fn check(&self) -> Result<()> {
        let (storages, _) = distinct(self.blobs());
        let threads = storages.first().map_or(0, |(_, blob)| blob.settings().threads);
        visit_unordered(&storages, threads, |_, values| values.map(drop))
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
        let mut plan = self.plan(targets)?;
        let LoadReport { missing, unused } = plan.report()?;
        let lists = [("missing from the state", missing), ("in the state but not loaded", unused)];
        let complaints: Vec<_> = (lists.iter().filter(|(_, names)| !names.is_empty()))
            .map(|(what, names)| format!("{what}: {}", some_of(&quoted(names))))
            .collect();
        if !complaints.is_empty() {
            return Err(plan.add_location(err!(Mismatch, "{}", complaints.join("; "))));
        }
        plan.run()
    }

    /// As [`load_into`](Self::load_into), but names that only one side has are reported and
    /// passed over. A wrong type or shape is still an error.
    pub fn load_matching<'t>(
        &self,
        targets: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Target<'t>>)>,
    ) -> Result<LoadReport> {
        let mut plan = self.plan(targets)?;
        let report = plan.report()?;
        plan.run().map(|()| report)
    }

    fn plan<'t>(
        &self,
        targets: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Target<'t>>)>,
    ) -> Result<LoadPlan<'t>> {
        let mut plan = LoadPlan::new(self);
        for (name, target) in targets {
            plan.fill(name.as_ref(), target)?;
        }
        Ok(plan)
    }
}
