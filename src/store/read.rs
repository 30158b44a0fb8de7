//! Listing, opening and verifying steps.

use super::engine::Engine;
use super::entry::Entry;
use super::log::{MOST_TRIES, View, root_numbers};
use super::retention::best_of;
use super::{Goal, Step, Store, names};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::warning::{Warning, warning};
use crate::checkpoint::Checkpoint;

/// What [`Store::audit`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreVerification {
    /// Every step, with an error for each of its damaged blobs. A chunk that several steps share
    /// is reported under each.
    pub steps: Vec<(Step, Vec<Error>)>,
    /// An error for each damaged root, and one if the roots are of two runs.
    pub roots: Vec<Error>,
    /// A note on each step that no root lists. These are not read, and are no damage.
    pub strays: Vec<Warning>,
}

impl StoreVerification {
    /// Fails with the first damage, if there is any.
    pub fn into_result(self) -> Result<()> {
        let of_steps = self.steps.into_iter().flat_map(|(_, damage)| damage);
        self.roots.into_iter().chain(of_steps).next().map_or(Ok(()), Err)
    }

    /// Whether nothing is damaged.
    pub fn is_whole(&self) -> bool {
        self.roots.is_empty() && self.steps.iter().all(|(_, damage)| damage.is_empty())
    }
}

impl Engine {
    fn stray_warnings(&self, view: &View) -> Vec<Warning> {
        match self.unlisted(view, None) {
            Ok(unlisted) => {
                unlisted.strays.iter().map(|stray| self.stray_warning(stray, view)).collect()
            }
            Err(error) => vec![warning!(Unlisted, "{error}")],
        }
    }

    /// The unlisted step with this number, if a resume could have fallen back on it. Whatever a
    /// resume gives must also open by its number.
    fn fallback(&self, view: &View, step: u64) -> Result<Option<Entry>> {
        let is_partial = |entry| self.is_partial(view, entry);
        let mut above = view.root.on_branch().filter(|entry| entry.number() >= step);
        if !above.any(is_partial) && !view.root.on_branch().rev().all(is_partial) {
            return Ok(None);
        }
        Ok(self.fallbacks(view)?.into_iter().rfind(|entry| entry.number() == step))
    }
}

/// # Reading
///
/// All but [`steps`](Self::steps) and [`warnings`](Self::warnings) first wait for this handle's
/// background saves. They fail as [reading](crate::ErrorKind#reading) does.
impl Store {
    /// The committed steps in ascending order, with those that are [set aside](Step::set_aside).
    /// If the newest root is damaged, they are those of the one before: [`warnings`](Self::warnings) says so.
    pub fn steps(&self) -> Result<Vec<Step>> {
        Ok(self.engine.log.view()?.root.steps.into_iter().map(|entry| entry.info).collect())
    }

    /// The step that the run has reached: the highest that is not [set aside](Step::set_aside),
    /// whether it verifies or not. A folder that holds two runs is [`Damaged`](ErrorKind::Damaged).
    pub fn latest(&self) -> Result<Option<Step>> {
        self.wait()?;
        let view = self.engine.log.view()?;
        self.engine.expect_one_run(&view)?;
        Ok(view.root.latest().map(|entry| entry.info.clone()))
    }

    /// The step with the best value of a metric, and of equals the earliest. NaN never wins, nor
    /// does a step that is set aside or known to be damaged. `None` if no step is left.
    pub fn best(&self, metric: &str, goal: Goal) -> Result<Option<Step>> {
        self.wait()?;
        let view = self.engine.log.view()?;
        Ok(best_of(&view.root.steps, metric, goal).map(|entry| entry.info.clone()))
    }

    /// Why [`steps`](Self::steps) may not be the whole truth: a damaged root that is passed over,
    /// a listed file that is missing, the roots of another run, or steps that no root lists.
    pub fn warnings(&self) -> Result<Vec<Warning>> {
        let engine = &self.engine;
        for _ in 0..MOST_TRIES {
            let view = engine.log.view()?;
            if !view.damaged.is_empty() {
                return Ok(view.warnings());
            }
            let doubts = engine.missing_file(&view)?.into_iter().chain(engine.other_run(&view)?);
            let doubts = doubts.map(|doubt| warning!(Unlisted, "{doubt}"));
            let warnings: Vec<_> = doubts.chain(engine.stray_warnings(&view)).collect();
            if warnings.is_empty() || !engine.log.has_moved_on(&view)? {
                return Ok(warnings);
            }
        }
        Err(engine.log.contended())
    }

    /// Opens a step, reading only its index. If it is pruned while you read, each read either
    /// succeeds or fails with [`NotFound`](ErrorKind::NotFound). A step that the store does not
    /// have is [`Missing`](ErrorKind::Missing).
    ///
    /// This counts as a load: if the step is not the latest, and this handle's next save is at or
    /// below the latest, the run has [gone back](Self#going-back). To look at a step without that,
    /// use [`peek_step`](Self::peek_step).
    pub fn open_step(&self, step: u64) -> Result<Checkpoint> {
        self.open_listed(Some(step), true)
    }

    /// As [`open_step`](Self::open_step), for a step that the run will not go on from.
    pub fn peek_step(&self, step: u64) -> Result<Checkpoint> {
        self.open_listed(Some(step), false)
    }

    /// Opens a step, or with `None` the latest, whether it verifies or not. `is_a_load` says that a
    /// branch may begin from it.
    pub(super) fn open_listed(&self, step: Option<u64>, is_a_load: bool) -> Result<Checkpoint> {
        self.wait()?;
        let engine = &self.engine;
        let log = &engine.log;
        for _ in 0..MOST_TRIES {
            let view = log.view()?;
            let mut warnings = view.warnings();
            let step = match (step, engine.other_run(&view)?) {
                (Some(step), other_run) => {
                    warnings.extend(other_run.map(|doubt| warning!(Unlisted, "{doubt}")));
                    step
                }
                (None, Some(other_run)) => return Err(other_run),
                (None, None) => log.expect_latest(&view.root)?.number(),
            };
            let entry = match log.expect_step(&view.root, step) {
                Ok(entry) => entry.clone(),
                Err(missing) => engine
                    .fallback(&view, step)?
                    .inspect(|entry| warnings.push(engine.fallback_warning(entry)))
                    .ok_or(missing)?,
            };
            let mut checkpoint = match log.open_step(&entry, &log.reading) {
                Err(error)
                    if error.kind() == ErrorKind::NotFound && engine.has_gone(&view, &entry)? =>
                {
                    continue;
                }
                other => other?,
            };
            warnings.into_iter().for_each(|warning| checkpoint.warn(warning));
            if is_a_load {
                engine.note_load(step, &view.root);
            }
            return Ok(checkpoint);
        }
        Err(log.contended())
    }

    /// Reads and checks every root and every step, and fails with the first damage.
    /// [`audit`](Self::audit) reports all of it.
    pub fn verify(&self) -> Result<StoreVerification> {
        let found = self.audit()?;
        found.clone().into_result().map(|()| found)
    }

    /// Reads and checks every root and every step. A chunk that steps share is read once.
    /// Damage is reported in the result, so an error means that the check could not be made.
    pub fn audit(&self) -> Result<StoreVerification> {
        self.wait()?;
        let engine = &self.engine;
        let log = &engine.log;
        let view = match log.view() {
            Err(error) if error.is_damage() => {
                let roots = vec![error];
                return Ok(StoreVerification { steps: Vec::new(), roots, strays: Vec::new() });
            }
            view => view?,
        };
        let mut found = StoreVerification {
            steps: Vec::new(),
            roots: engine.other_run(&view)?.into_iter().collect(),
            strays: engine.stray_warnings(&view),
        };
        for number in root_numbers(&view.names) {
            // A damaged root that is spared has been reported by the commit that spared it.
            if !view.root.spared.contains(&names::root(number)) {
                let faults = Error::faults(log.read_root(number).map(drop))?;
                found
                    .roots
                    .extend(faults.into_iter().filter(|error| error.kind() != ErrorKind::NotFound));
            }
        }
        let reading = Engine::reading_each_chunk_once(log.reading.clone());
        for entry in &view.root.steps {
            let damage = engine.verify_step(entry, &reading)?;
            if damage.is_empty() || !engine.has_gone(&view, entry)? {
                found.steps.push((entry.info.clone(), damage));
            }
        }
        Ok(found)
    }
}
