//! What may follow the `@` in `STORE@STEP`.

use std::path::Path;

use crate::base::error::{Result, err};
use crate::checkpoint::Checkpoint;
use crate::store::{Goal, Store};

pub(super) enum StepName<'a> {
    Number(u64),
    Latest,
    /// `METRIC:min` or `METRIC:max`, if it is well formed.
    Best(&'a str),
}

impl<'a> StepName<'a> {
    /// The store and the step, unless a file has this very name.
    pub fn split(path: &'a Path) -> Option<(&'a str, Self)> {
        let text = path.to_str().filter(|_| !crate::backend::is_on_the_web(path))?;
        // A metric may hold an `@`, as `recall@5` does.
        let found = match (text.rsplit_once("@best:"), text.rsplit_once('@')?) {
            (Some((store, rule)), _) => (store, Self::Best(rule)),
            (_, (store, "latest")) => (store, Self::Latest),
            (_, (store, step)) => (store, Self::Number(step.parse().ok()?)),
        };
        (!path.exists()).then_some(found)
    }

    pub fn open(&self, store: &Store) -> Result<Checkpoint> {
        let (metric, goal) = match *self {
            Self::Number(step) => return store.open_listed(Some(step)),
            Self::Latest => return store.open_listed(None),
            Self::Best(rule) => match rule.rsplit_once(':') {
                Some((metric, "min")) => (metric, Goal::Min),
                Some((metric, "max")) => (metric, Goal::Max),
                _ => {
                    let error = err!(InvalidInput, "write best:METRIC:min or best:METRIC:max");
                    return Err(error.in_file(store.path()));
                }
            },
        };
        let missing = || err!(Missing, "no step has the metric \"{metric}\"").in_file(store.path());
        store.open_step(store.best(metric, goal)?.ok_or_else(missing)?.step)
    }
}
