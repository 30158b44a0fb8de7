//! The names that a step goes by.

use std::path::Path;

use super::{Goal, Store};
use crate::base::error::{Result, err};
use crate::checkpoint::Checkpoint;

/// What may follow the `@` in `STORE@STEP`: a number, `latest`, or `best:METRIC:min` (or `max`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepName<'a> {
    /// The step with this number.
    Number(u64),
    /// The step that the run has reached, whether it verifies or not.
    Latest,
    /// The best step by the rule that follows `best:`.
    Best(&'a str),
}

impl<'a> StepName<'a> {
    /// `None` for text that names no step.
    pub fn parse(text: &'a str) -> Option<Self> {
        if text == "latest" {
            return Some(Self::Latest);
        }
        text.strip_prefix("best:").map(Self::Best).or_else(|| text.parse().ok().map(Self::Number))
    }

    /// The store and the step in `STORE@STEP`, unless a file has this very name.
    pub fn split(path: &'a Path) -> Option<(&'a str, Self)> {
        let text = path.to_str().filter(|_| !crate::backend::is_on_the_web(path))?;
        // A metric may hold an `@`, as `recall@5` does.
        let at = text.rfind("@best:").or_else(|| text.rfind('@'))?;
        let step = Self::parse(&text[at + 1..])?;
        (!path.exists()).then_some((&text[..at], step))
    }

    /// The number that this name stands for in a store. Nothing of the step is read.
    ///
    /// # Errors
    /// [`Missing`](crate::ErrorKind::Missing) if no step is the latest or the best, and those of
    /// [reading](crate::ErrorKind#reading).
    pub fn number(&self, store: &Store) -> Result<u64> {
        let rule = match *self {
            Self::Number(step) => return Ok(step),
            Self::Latest => {
                store.wait()?;
                let engine = &store.engine;
                let view = engine.log.view()?;
                engine.expect_one_run(&view)?;
                return Ok(engine.log.expect_latest(&view.root)?.number());
            }
            Self::Best(rule) => rule,
        };
        let (metric, goal) = match rule.rsplit_once(':') {
            Some((metric, "min")) => (metric, Goal::Min),
            Some((metric, "max")) => (metric, Goal::Max),
            _ => {
                let error = err!(InvalidInput, "write best:METRIC:min or best:METRIC:max");
                return Err(error.in_file(store.path()));
            }
        };
        let missing = || err!(Missing, "no step has the metric \"{metric}\"").in_file(store.path());
        Ok(store.best(metric, goal)?.ok_or_else(missing)?.step)
    }

    /// Opens the step, as [`Store::open_step`] does.
    pub fn open(&self, store: &Store) -> Result<Checkpoint> {
        match self {
            Self::Latest => store.open_listed(None, true),
            _ => store.open_step(self.number(store)?),
        }
    }
}
