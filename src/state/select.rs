//! Choosing and renaming a state's values by their flat names.

use super::{COMPANION, Map, State, Value, names};
use crate::base::error::Result;

impl State {
    /// The same tree, with only the blobs and plain values that `keeps` accepts by name.
    /// In a list, null takes the place of what is left out, so that the others keep their names.
    pub fn select(&self, mut keeps: impl FnMut(&str, &Value) -> bool) -> State {
        let mut decisions = Vec::new();
        names::visit_leaves(&self.root, &mut String::new(), true, &mut |name, value| {
            decisions.push(keeps(name, value))
        });
        let root =
            kept(&self.root, &mut decisions.into_iter()).unwrap_or_else(|| Map::new().into());
        self.with_root(root)
    }

    /// One part, such as `model`, with this state's metadata: the value of that flat name, or else
    /// the blobs whose names start with it and a dot. It fails as [`value`](Self::value) does.
    pub fn subtree(&self, name: &str) -> Result<State> {
        match self.value(name) {
            Ok(Value::Tagged(tag, inner)) if tag == COMPANION => {
                Ok(self.with_root((**inner).clone()))
            }
            Ok(value) => Ok(self.with_root(value.clone())),
            Err(missing) => {
                let mut part = Map::new();
                for (full, blob) in self.blobs() {
                    if let Some(rest) =
                        full.strip_prefix(name).and_then(|rest| rest.strip_prefix('.'))
                    {
                        part.insert(rest, blob.clone())?;
                    }
                }
                if part.is_empty() { Err(missing) } else { Ok(self.with_root(part)) }
            }
        }
    }

    /// A *flat* map of the same blobs and plain values under new names; [`rename_keys`](Self::rename_keys)
    /// keeps the tree. Two names that become the same are [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    pub fn rename(&self, mut new_name: impl FnMut(&str) -> String) -> Result<State> {
        let mut map = Map::new();
        let mut outcome = Ok(());
        names::visit_leaves(
            &self.without_companions().root,
            &mut String::new(),
            true,
            &mut |name, value| {
                outcome = outcome.clone().and_then(|()| map.insert(new_name(name), value.clone()));
            },
        );
        outcome?;
        for (key, companion) in self.companions() {
            map.insert(key.clone(), companion.clone())?;
        }
        Ok(self.with_root(map))
    }

    /// The same tree, with the tagged blobs for which `change` gives something else replaced.
    pub(crate) fn replace_tagged(
        &self,
        change: &mut impl FnMut(&str, &Value) -> Result<Option<Value>>,
    ) -> Result<State> {
        let mut changes = Vec::new();
        for (name, value) in self.tagged_blobs() {
            changes.push(change(&name, value)?);
        }
        let mut state = self.clone();
        apply(state.root_mut(), &mut changes.into_iter());
        Ok(state)
    }

    /// The blobs that have tags, with them.
    pub(crate) fn tagged_blobs(&self) -> Vec<(String, &Value)> {
        let mut found = Vec::new();
        names::visit_leaves(&self.root, &mut String::new(), true, &mut |name, value| {
            if is_tagged_blob(value) {
                found.push((name.to_owned(), value));
            }
        });
        found
    }
}

/// What is left of a value, or `None` if nothing is. `decisions` says for each leaf in turn whether
/// it is kept.
fn kept(value: &Value, decisions: &mut impl Iterator<Item = bool>) -> Option<Value> {
    match value {
        Value::Tagged(tag, inner) => kept(inner, decisions).map(|inner| Value::tagged(tag, inner)),
        Value::List(items) | Value::PerRank(items) if !items.is_empty() => {
            let items: Vec<_> = items.iter().map(|item| kept(item, decisions)).collect();
            items.iter().find(|item| item.is_some())?;
            let items = items.into_iter().map(Value::from).collect();
            Some(if matches!(value, Value::List(_)) {
                Value::List(items)
            } else {
                Value::PerRank(items)
            })
        }
        Value::Map(map) if !map.is_empty() => {
            let mut rest = Map::new();
            let mut keeps_any = false;
            for (key, item) in map.iter() {
                let is_bookkeeping = names::is_bookkeeping(key, item);
                let item = if is_bookkeeping { Some(item.clone()) } else { kept(item, decisions) };
                if let Some(item) = item {
                    keeps_any |= !is_bookkeeping;
                    rest.insert(key.clone(), item).expect("the keys of a map differ");
                }
            }
            keeps_any.then(|| rest.into())
        }
        leaf => decisions.next().unwrap_or(true).then(|| leaf.clone()),
    }
}

fn is_tagged_blob(value: &Value) -> bool {
    matches!(value, Value::Tagged(..)) && matches!(value.untagged(), Value::Blob(_))
}

fn apply(value: &mut Value, changes: &mut impl Iterator<Item = Option<Value>>) {
    match value {
        _ if is_tagged_blob(value) => {
            if let Some(new) = changes.next().flatten() {
                *value = new;
            }
        }
        Value::Tagged(_, inner) => apply(inner, changes),
        Value::List(items) | Value::PerRank(items) => {
            items.iter_mut().for_each(|item| apply(item, changes))
        }
        Value::Map(map) => map.entries.values_mut().for_each(|item| apply(item, changes)),
        _ => {}
    }
}
