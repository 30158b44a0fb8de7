//! Finding where a run went wrong.

use indexmap::IndexMap;

use super::Series;
use super::cast::is_count;
use super::explosion::{ExplosionWatch, Norm, StepNorms, is_weight};
use super::series::{Member, Opened};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::warning::Warning;
use crate::flow::{LazyBlob, Measure, Named, NonFinite, StepMeasurer, distinct};
use crate::state::State;

/// The factor by which a norm must change to count as a jump. It is well above the factor of two or
/// three by which Adam's moments wander in a healthy run.
pub(super) const JUMP: f64 = 5.0;

/// What [`Series::health`] found. A file that is no step of a run counts as the step of its
/// position, from 0.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Health {
    /// The steps that were read.
    pub steps: Vec<u64>,
    /// For each blob that gained NaN or infinity, the first time, in the order of the steps.
    pub gains: Vec<Gain>,
    /// The step at which the weights blew up and stayed so, if that came before any gain, with the
    /// weight that grew most.
    pub explosion: Option<Jump>,
    /// The step before the explosion or the first gain, or else the last one. It is the one to
    /// rewind to.
    pub last_good: Option<u64>,
    /// The blobs that had NaN or infinity when they first appeared, such as masks.
    pub from_the_start: Vec<Gain>,
    /// Each time that a blob's norm grew or shrank fivefold, unless it started at zero.
    pub jumps: Vec<Jump>,
    /// The blobs that are the same in all the steps, if there are several.
    pub unchanged: Vec<String>,
    /// Why each other step could not be read.
    pub damage: Vec<Error>,
    /// What opening the checkpoints warned of.
    pub warnings: Vec<Warning>,
}

/// A blob with values that are not finite.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gain {
    /// The step.
    pub step: u64,
    /// The blob's flat name.
    pub name: String,
    /// How many NaNs it has there.
    pub nans: u64,
    /// How many infinities, of either sign.
    pub infinities: u64,
}

/// A sudden change in the Euclidean norm of a blob's finite values.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Jump {
    /// The step.
    pub step: u64,
    /// The blob's flat name.
    pub name: String,
    /// The norm at the step before.
    pub before: f64,
    /// The norm at this one.
    pub after: f64,
}

impl Health {
    /// The first step at which a blob gained NaN or infinity, and the first such blob in it.
    pub fn first_bad(&self) -> Option<&Gain> {
        self.gains.first()
    }

    /// Whether the run has gone wrong: its weights exploded, or a blob gained NaN or infinity.
    pub fn has_diverged(&self) -> bool {
        self.explosion.is_some() || !self.gains.is_empty()
    }
}

/// One step that has been read.
pub(super) struct Visit<'a> {
    pub number: u64,
    pub member: &'a Member,
    pub state: &'a State,
    /// Each storage, under its first name.
    pub blobs: &'a [Named<'a>],
    pub measures: &'a [Measure],
}

/// What is remembered of one blob.
struct Track {
    count: usize,
    last: Measure,
    has_gained: bool,
    /// The number of steps at which it has been as it first was.
    steps_unchanged: usize,
}

/// Keys that hold dots can give two blobs one flat name, so each is numbered among its namesakes.
type Tracks = IndexMap<(String, usize), Track>;

fn numbered(blobs: &[Named<'_>]) -> Vec<(String, usize)> {
    let mut seen = std::collections::HashMap::<&str, usize>::new();
    let mut keys = Vec::with_capacity(blobs.len());
    for (name, _) in blobs {
        keys.push((name.clone(), *seen.entry(name).and_modify(|count| *count += 1).or_default()));
    }
    keys
}

impl Visit<'_> {
    /// The metric `loss`, or else the first that has that word in its name.
    fn loss(&self) -> Option<f64> {
        let metrics = self.member.metrics()?;
        let named = metrics.iter().find(|(name, _)| name.to_lowercase().contains("loss"));
        metrics.get("loss").or(named.map(|(_, loss)| loss)).copied()
    }

    /// `tracks` has a track for each of this step's blobs.
    fn norms(&self, tracks: &Tracks) -> StepNorms {
        let mut norms = vec![None; tracks.len()];
        let blobs = numbered(self.blobs).into_iter().zip(self.blobs).zip(self.measures);
        for ((key, (name, blob)), &Measure { squares, digest, .. }) in blobs {
            if is_weight(name) && !is_count(name, blob) {
                let position = tracks.get_index_of(&key).expect("it has been noted");
                norms[position] = Some(Norm { squares, count: blob.count(), digest });
            }
        }
        StepNorms { step: self.number, norms, loss: self.loss() }
    }
}

impl Health {
    fn note(&mut self, tracks: &mut Tracks, visit: &Visit<'_>) {
        let step = visit.number;
        let blobs = numbered(visit.blobs).into_iter().zip(visit.blobs).zip(visit.measures);
        for ((key, (name, blob)), &now) in blobs {
            let NonFinite { nans, infinities } = now.non_finite;
            let found = || Gain { step, name: name.clone(), nans, infinities };
            let Some(track) = tracks.get_mut(&key) else {
                // A blob that first appears after the first step, as an optimizer's moments may,
                // has gained any NaN that it has.
                let has_gained = nans > 0 && !self.steps.is_empty();
                match now.non_finite.any() {
                    true if has_gained => self.gains.push(found()),
                    true => self.from_the_start.push(found()),
                    false => {}
                }
                let count = blob.count();
                tracks.insert(key, Track { count, last: now, has_gained, steps_unchanged: 1 });
                continue;
            };
            let is_resized = std::mem::replace(&mut track.count, blob.count()) != blob.count();
            if now.non_finite.is_gain_over(track.last.non_finite, is_resized) && !track.has_gained {
                track.has_gained = true;
                self.gains.push(found());
            }
            let before = track.last.squares.sqrt();
            let after = now.squares.sqrt();
            let is_comparable =
                !is_resized && before.is_normal() && now.non_finite == track.last.non_finite;
            if is_comparable
                && !is_count(name, blob)
                && after.max(before) >= JUMP * after.min(before)
            {
                self.jumps.push(Jump { step, name: name.clone(), before, after });
            }
            track.steps_unchanged +=
                usize::from(now.digest == track.last.digest && blob.count() > 0);
            track.last = now;
        }
        if self.gains.is_empty() {
            self.last_good = Some(step);
        }
        self.steps.push(step);
    }
}

impl Series {
    /// Reads the checkpoints in order, in bounded memory. A chunk that a step shares with the one
    /// before is not read again. A step that is pruned meanwhile is left out.
    ///
    /// # Errors
    /// Those of [reading](ErrorKind#reading). Damage is in the result, unless no step is without it.
    pub fn health(&self) -> Result<Health> {
        self.survey(false, |_| Ok(()))
    }

    /// `with_moves` also measures how far each blob moved, for which both steps are read.
    pub(super) fn survey(
        &self,
        with_moves: bool,
        mut visit: impl FnMut(&Visit<'_>) -> Result<()>,
    ) -> Result<Health> {
        let mut health = Health { warnings: self.warnings.clone(), ..Health::default() };
        let mut watch = ExplosionWatch::default();
        let mut tracks = Tracks::new();
        let mut measurer = StepMeasurer::default();
        let mut earlier = IndexMap::<(String, usize), LazyBlob>::new();
        let mut last_failure = None;
        for (position, member) in self.members.iter().enumerate() {
            let read =
                self.open_member(member).and_then(|Opened { state, step, warnings, .. }| {
                    let blobs = distinct(state.blobs()).0;
                    let keys = numbered(&blobs);
                    let was = |at: usize| {
                        earlier.get(&keys[at]).filter(|old| old.form == blobs[at].1.form)
                    };
                    let measures = match measurer.measure(&blobs, was) {
                        // Measuring the moves reads the earlier step too, which may have been
                        // pruned meanwhile. So this step is measured alone before it is blamed.
                        Err(error) if error.is_loss() && !earlier.is_empty() => {
                            measurer.measure(&blobs, |_| None)
                        }
                        other => other,
                    }?;
                    let number = step.unwrap_or(position as u64);
                    let read =
                        Visit { number, member, state: &state, blobs: &blobs, measures: &measures };
                    visit(&read)?;
                    health.note(&mut tracks, &read);
                    // Norms leave out the values that are not finite, so once a blob has gained
                    // some they no longer show an explosion.
                    if health.gains.is_empty() {
                        watch.note(read.norms(&tracks));
                    }
                    health.warnings.extend(warnings);
                    if with_moves {
                        earlier = keys
                            .into_iter()
                            .zip(blobs.iter().map(|(_, blob)| (*blob).clone()))
                            .collect();
                    }
                    Ok(())
                });
            let Err(error) = read else { continue };
            let is_lost =
                error.is_damage() || error.is_loss() && !matches!(member, Member::File(_));
            match error.kind() {
                ErrorKind::Missing | ErrorKind::NotFound if member.has_gone()? => {}
                _ if is_lost => health.damage.push(error.clone().context(member.name().display())),
                _ => return Err(error),
            }
            last_failure = Some(error);
        }
        if let Some(error) = last_failure.filter(|_| health.steps.is_empty()) {
            return Err(error);
        }
        let name_of = |position| tracks.get_index(position).expect("it was noted").0.0.clone();
        if let Some((explosion, step_before)) = watch.verdict(name_of) {
            health.explosion = Some(explosion);
            health.last_good = Some(step_before);
        }
        let steps = health.steps.len();
        let unchanged =
            tracks.into_iter().filter(|(_, track)| steps > 1 && track.steps_unchanged == steps);
        health.unchanged = unchanged.map(|((name, _), _)| name).collect();
        health.warnings.dedup();
        Ok(health)
    }
}
