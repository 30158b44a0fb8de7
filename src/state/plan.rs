//! The one plan of every load into things that exist: which saved value goes where, and how.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::saved_names::SavedNames;
use super::{FromValue, State, Target, Value, names};
use crate::base::error::{Error, Result, ensure, err};
use crate::base::listing::some_of;
use crate::base::warning::Warning;
use crate::flow::{LazyBlob, Origin, Overflows, Scales, expect_same_values, fill_targets};

/// The names that a load could not pair up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// Targets that the state has no value for. They are unchanged.
    pub missing: Vec<String>,
    /// Blobs of the state that went into no target.
    pub unused: Vec<String>,
}

/// Pairs a state's blobs with targets by flat name, checks each pair, and then moves them all.
///
/// [`State::load_into`] is the short way. A plan also chooses a part of the state, renames, casts,
/// fills boxes of a blob, and keeps count of the values that you restore yourself. Nothing is
/// written before [`run`](Self::run).
///
/// ```
/// use parablob::{Blob, LoadPlan, State, bf16};
///
/// let model = State::from_iter([("module.w", Blob::from(vec![1f32, 2.0, 3.0, 4.0]))]);
/// let saved = State::from_iter([("model", model)]);
/// let mut second_half = Blob::<bf16>::zeros([2])?;
///
/// let mut plan = LoadPlan::new(&saved);
/// plan.key("model")?;
/// plan.rename(|name| Ok(name.strip_prefix("module.").map(String::from)))?;
/// plan.allow_casts(true);
/// plan.fill_box("w", &[4], &[2], &mut second_half)?;
/// assert!(plan.report()?.missing.is_empty());
/// plan.run()?;
/// drop(plan);
/// assert_eq!(second_half.sum()?, 7.0);
/// # Ok::<(), parablob::Error>(())
/// ```
pub struct LoadPlan<'t> {
    saved: SavedNames,
    unlisted: Option<Arc<Value>>,
    origin: Option<Arc<Origin>>,
    allows_casts: bool,
    /// The pairs that the next run moves.
    pairs: Vec<Pair<'t>>,
    /// The targets that have been filled, or have no saved value. They are kept alive because an
    /// identity is an address, which a later target could otherwise be given too.
    idle: Vec<Target<'t>>,
    /// What each target's memory gets, by its identity. Tied targets have one entry.
    claims: HashMap<u128, Claim>,
    /// The storages that are loaded, under any of their names.
    loaded: HashSet<[usize; 4]>,
    /// Names that have no saved value. A target among them may be tied to one that has.
    absent: Vec<(String, Option<u128>)>,
    /// The saved blobs that are cast.
    cast: Vec<(String, LazyBlob)>,
    overflows: Overflows,
}

struct Pair<'t> {
    name: String,
    source: LazyBlob,
    target: Target<'t>,
    /// Whether the target is tied to an earlier one. That one gets the values, and this one only
    /// their version.
    is_repeat: bool,
}

struct Claim {
    name: String,
    source: LazyBlob,
    /// The saved storage, and the box of it unless that is the whole.
    place: ([usize; 4], Vec<Range<usize>>),
}

impl<'t> LoadPlan<'t> {
    /// A plan with no targets yet.
    pub fn new(state: &State) -> Self {
        Self::with_whole_values(state, |_, _| false)
    }

    /// As [`new`](Self::new). A container that `is_whole` accepts, by its flat name and its value,
    /// counts as one value, as a sparse tensor's map of parts should.
    pub fn with_whole_values(state: &State, is_whole: impl Fn(&str, &Value) -> bool) -> Self {
        let mut origin = None;
        state.root.each_blob(&mut |blob| origin = origin.take().or(blob.origin().cloned()));
        Self {
            saved: SavedNames::new(&state.root, &is_whole),
            unlisted: state.unlisted.clone(),
            origin,
            allows_casts: false,
            pairs: Vec::new(),
            idle: Vec::new(),
            claims: HashMap::new(),
            loaded: HashSet::new(),
            absent: Vec::new(),
            cast: Vec::new(),
            overflows: Overflows::default(),
        }
    }

    /// Goes on with one part of the state, such as `model`, and takes that prefix off its names.
    /// A part that is not there is [`Missing`](crate::ErrorKind::Missing).
    pub fn key(&mut self, key: &str) -> Result<()> {
        let first_part = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
        let mut parts = Vec::from_iter(self.saved.unused().map(|(name, _)| first_part(name)));
        parts.dedup();
        self.unlisted = None;
        if self.saved.keep_under(key)? {
            return Ok(());
        }
        Err(self.add_location(err!(Missing, "there is no \"{key}\"; it holds {}", some_of(&parts))))
    }

    /// Gives each saved value another name, or with `None` leaves it out.
    pub fn rename(&mut self, new_name: impl FnMut(&str) -> Result<Option<String>>) -> Result<()> {
        self.unlisted = None;
        self.saved.rename(new_name)
    }

    /// Whether values take their targets' types. Default: false, and another type is an error.
    ///
    /// Floats are rounded as by [`State::cast`], with [warnings](Self::warnings) of what is lost.
    /// A value that an integer target cannot hold fails the run.
    pub fn allow_casts(&mut self, allowed: bool) {
        self.allows_casts = allowed;
    }

    /// The saved value or subtree with this name, or with no name the root. Nothing is read.
    /// A name that several values have is [`InvalidInput`](crate::ErrorKind::InvalidInput).
    pub fn saved(&self, name: Option<&str>) -> Result<Option<&Value>> {
        Ok(self
            .saved
            .find(name)
            .map_err(|error| self.add_location(error))?
            .map(|at| self.saved.value(at)))
    }

    /// What PyTorch noted of the module with this flat name, such as its version.
    pub fn module_note(&self, module: &str) -> Option<&Value> {
        self.saved.module_note(module)
    }

    /// As [`saved`](Self::saved), for a value that you restore yourself. It counts as loaded, or
    /// its name as missing.
    pub fn take(&mut self, name: Option<&str>) -> Result<Option<&Value>> {
        let Some(at) = self.saved.find(name).map_err(|error| self.add_location(error))? else {
            self.absent.push((name.unwrap_or_default().to_owned(), None));
            return Ok(None);
        };
        self.saved.mark_used(at, true);
        let value = self.saved.value(at);
        value.each_blob(&mut |blob| {
            self.loaded.insert(blob.identity());
        });
        Ok(Some(value))
    }

    /// Counts the plain values under this name as loaded, though they are not wanted.
    pub fn pass_over(&mut self, name: Option<&str>) -> Result<()> {
        if let Some(at) = self.saved.find(name)? {
            self.saved.mark_used(at, false);
        }
        Ok(())
    }

    /// Plans to fill a target with the blob of this name, or notes that there is none.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if the type or the shape differs, or if the target
    /// is tied to another whose saved values differ.
    pub fn fill(&mut self, name: &str, target: impl Into<Target<'t>>) -> Result<()> {
        let planned = self.pair(name, None, target.into());
        planned.map_err(|error| self.add_location(error).in_blob(name))
    }

    /// As [`fill`](Self::fill), for the box at `origin` of a blob that must have the shape `whole`.
    /// The box has the target's shape, and only the chunks under it are read.
    pub fn fill_box(
        &mut self,
        name: &str,
        whole: &[usize],
        origin: &[usize],
        target: impl Into<Target<'t>>,
    ) -> Result<()> {
        let planned = self.pair(name, Some((whole, origin)), target.into());
        planned.map_err(|error| self.add_location(error).in_blob(name))
    }

    /// Whether the saved blob has this target's type and shape, and no other is to go there.
    pub fn fits(&self, name: &str, target: &Target<'_>) -> bool {
        let Ok(Some(Value::Blob(blob))) =
            self.saved(Some(name)).map(|found| found.map(Value::untagged))
        else {
            return false;
        };
        let claim = self.claims.get(&target.footprint().identity);
        target.expect(&blob.form).is_ok()
            && claim.is_none_or(|claim| claim.place == (blob.identity(), Vec::new()))
    }

    fn blob(&mut self, name: &str) -> Result<Option<LazyBlob>> {
        let value = match self.saved.find(Some(name))? {
            Some(at) => {
                self.saved.mark_used(at, true);
                Some(self.saved.value(at))
            }
            None => self.unlisted.as_deref().and_then(|tree| names::find(tree, name).ok()),
        };
        value.map(LazyBlob::from_value).transpose()
    }

    fn pair(
        &mut self,
        name: &str,
        part: Option<(&[usize], &[usize])>,
        target: Target<'t>,
    ) -> Result<()> {
        let identity = target.footprint().identity;
        let Some(saved) = self.blob(name)? else {
            self.absent.push((name.to_owned(), Some(identity)));
            self.idle.push(target);
            return Ok(());
        };
        self.loaded.insert(saved.identity());
        let ranges = part.map_or(Ok(Vec::new()), |part| box_of(&saved, part, &target))?;
        let mut source = if ranges.is_empty() { saved.clone() } else { saved.slice(&ranges)? };
        let dtype = target.form().dtype;
        if self.allows_casts && dtype != saved.dtype() {
            source = source.cast(name, dtype, &self.overflows)?;
            self.cast.push((name.to_owned(), saved.clone()));
        }
        target.expect(&source.form).map_err(|error| saved.add_location(error))?;

        let place = (saved.identity(), ranges);
        let is_repeat = match self.claims.entry(identity) {
            Entry::Vacant(vacant) => {
                vacant.insert(Claim { name: name.to_owned(), source: source.clone(), place });
                false
            }
            Entry::Occupied(first) => {
                // Tied targets share memory, so they must get the same values. Two saved blobs that
                // are equal will do, since flat formats hold tied weights once for each name.
                let first = first.get();
                if first.place != place {
                    let first = (first.name.clone(), &first.source);
                    expect_same_values(&(name.to_owned(), &source), &first)?;
                }
                true
            }
        };
        self.pairs.push(Pair { name: name.to_owned(), source, target, is_repeat });
        Ok(())
    }

    /// The names that start with `prefix`, of the saved values that nothing has used so far.
    pub fn names_left(&self, prefix: &str) -> Vec<&str> {
        self.saved.unused_with(prefix)
    }

    /// The names of the plain values that nothing has used. [`report`](Self::report) has the blobs.
    pub fn unused_values(&self) -> Vec<String> {
        let plain = self.saved.unused().filter(|(_, value)| !value.holds_a_blob());
        plain.map(|(name, _)| name.to_owned()).collect()
    }

    /// The names that are not paired so far. One name of a tied pair is enough, on either side.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if a quantized weight is cast and its scale is not
    /// loaded, since the values that it would get are not the model's.
    pub fn report(&self) -> Result<LoadReport> {
        let mut report = LoadReport::default();
        let mut left = Vec::new();
        for (name, value) in self.saved.unused() {
            let known = left.len();
            value.each_blob(&mut |blob| {
                if !self.loaded.contains(&blob.identity()) {
                    left.push((name.to_owned(), blob));
                }
            });
            if left.len() > known {
                report.unused.push(name.to_owned());
            }
        }
        left.extend(self.cast.iter().map(|(name, blob)| (name.clone(), blob)));
        let scales = Scales::among(&left);
        if let Some((name, _)) =
            self.cast.iter().find(|(name, blob)| scales.is_quantized(name, blob))
        {
            let error = err!(Mismatch, "it is quantized, and a cast would not apply its scale");
            return Err(self.add_location(error).in_blob(name));
        }
        for (name, identity) in &self.absent {
            if identity.is_none_or(|identity| !self.claims.contains_key(&identity)) {
                report.missing.push(name.clone());
            }
        }
        Ok(report)
    }

    /// Fills the targets that were added since the last run, in parallel, and sets their versions.
    /// It fails as [`State::load_into`] does.
    pub fn run(&mut self) -> Result<()> {
        let mut pairs = std::mem::take(&mut self.pairs);
        let moved = pairs.iter_mut().filter(|pair| !pair.is_repeat);
        fill_targets(
            moved.map(|pair| ((pair.name.clone(), &pair.source), pair.target.sink())).collect(),
        )?;
        for Pair { source, mut target, .. } in pairs {
            target.set_version(source.version());
            self.idle.push(target);
        }
        Ok(())
    }

    /// What the casts have lost so far, beyond rounding.
    pub fn warnings(&self) -> Vec<Warning> {
        self.overflows.warnings()
    }

    /// Adds the state's file to an error.
    pub(super) fn add_location(&self, error: Error) -> Error {
        match &self.origin {
            Some(origin) => origin.add_location(error),
            None => error,
        }
    }
}

/// The ranges of a box. They are empty for the whole blob, which is then loaded as itself, so that
/// its ties are still seen.
fn box_of(
    saved: &LazyBlob,
    (whole, origin): (&[usize], &[usize]),
    target: &Target<'_>,
) -> Result<Vec<Range<usize>>> {
    ensure!(
        saved.shape() == whole,
        Mismatch,
        "it has the shape {whole:?}, and was saved as {}",
        saved.form
    );
    let extent = &target.form().dims;
    ensure!(
        [origin.len(), extent.len()] == [whole.len(); 2],
        InvalidInput,
        "the box {extent:?} at {origin:?} does not have the axes of {whole:?}"
    );
    if extent[..] == *whole && origin.iter().all(|&start| start == 0) {
        return Ok(Vec::new());
    }
    Ok(origin
        .iter()
        .zip(extent)
        .map(|(&start, &length)| start..start.saturating_add(length))
        .collect())
}

impl fmt::Debug for LoadPlan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadPlan").field("targets", &self.pairs.len()).finish_non_exhaustive()
    }
}
