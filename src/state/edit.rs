//! Changes to a state that keep its tree and its ties.

use std::collections::HashMap;

use super::{Key, State, Value, names};
use crate::base::error::{Result, ensure};
use crate::flow::{self, LazyBlob};

/// # Edits
///
/// Those that take a flat name fail as [`value`](Self::value) does.
impl State {
    /// Puts another value, or a subtree, in the place of the one with this flat name, and returns
    /// the old one. A blob that was tied to it stays as it was.
    pub fn replace(&mut self, name: &str, value: impl Into<Value>) -> Result<Value> {
        let path = self.path_to(name)?;
        Ok(std::mem::replace(descend(self.root_mut(), &path), value.into()))
    }

    /// Takes out the value, or the subtree, with this flat name. In a list, null takes its place,
    /// so that the others keep their names.
    pub fn remove(&mut self, name: &str) -> Result<Value> {
        let path = self.path_to(name)?;
        if let Some((&at, above)) = path.split_last()
            && let Value::Map(map) = untagged_mut(descend(self.root_mut(), above))
        {
            return Ok(map.entries.shift_remove_index(at).expect("it was just found").1);
        }
        Ok(std::mem::replace(descend(self.root_mut(), &path), Value::Null))
    }

    /// The same tree with other blobs. `change` is called once for each storage, with its first
    /// name, and the blobs that were tied stay tied. If they differ in shape, the new blob must have
    /// as many elements as the old: else it is [`Mismatch`](crate::ErrorKind::Mismatch).
    pub fn map_blobs(
        &self,
        mut change: impl FnMut(&str, &LazyBlob) -> Result<LazyBlob>,
    ) -> Result<State> {
        let mut changed = HashMap::<_, (&LazyBlob, LazyBlob)>::new();
        let mut blobs = Vec::new();
        for (name, blob) in self.blobs() {
            let new = match changed.get(&blob.identity()) {
                Some((first, new)) if first.shape() == blob.shape() => Ok(new.clone()),
                Some((first, new)) if new.is_tied_to(first) => Ok(blob.clone()),
                Some((_, new)) => reshaped(new, blob.shape()),
                None => change(&name, blob),
            };
            let new = new.map_err(|error| error.in_blob(&name))?;
            changed.entry(blob.identity()).or_insert_with(|| (blob, new.clone()));
            blobs.push(new);
        }
        Ok(self.with_blobs(blobs))
    }

    /// The same tree, with other keys. `new_key` is given the flat name of a map, which is empty
    /// for the root, and one of its string keys. Two keys of a map that become the same are
    /// [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    ///
    /// ```
    /// # use parablob::State;
    /// let state = State::from_iter([("model", State::from_iter([("module.w", 1)]))]);
    /// let renamed = state.rename_keys(|_, key| key.trim_start_matches("module.").into())?;
    /// assert_eq!(renamed.get::<State>("model")?.get::<u8>("w")?, 1);
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn rename_keys(&self, mut new_key: impl FnMut(&str, &str) -> String) -> Result<State> {
        let mut state = self.clone();
        rename_under(state.root_mut(), "", &mut new_key).map(|()| state)
    }

    /// A state whose values stay as they are now, whatever becomes of the blobs in this one.
    ///
    /// Host memory is copied only when it is next written. Values that are on a GPU, computed, or in
    /// another library's memory are copied now. It fails as [a view](crate::ErrorKind#views) does.
    pub fn snapshot(&self) -> Result<State> {
        Ok(self.with_blobs(flow::snapshot_all(&self.blobs())?))
    }

    /// The position at each level of the value with this flat name.
    fn path_to(&self, name: &str) -> Result<Vec<usize>> {
        let mut path = Vec::new();
        find_path(&self.root, names::find(&self.root, name)?, &mut path);
        Ok(path)
    }
}

fn reshaped(blob: &LazyBlob, shape: &[usize]) -> Result<LazyBlob> {
    let count: usize = shape.iter().product();
    ensure!(
        blob.count() == count,
        Mismatch,
        "it is tied under the shape {shape:?} to what is now {}",
        blob.form
    );
    blob.reshaped(shape)
}

fn find_path(value: &Value, wanted: &Value, path: &mut Vec<usize>) -> bool {
    let mut leads_there = |(at, child)| {
        path.push(at);
        find_path(child, wanted, path) || path.pop().is_none()
    };
    match value.untagged() {
        _ if std::ptr::eq(value, wanted) => true,
        Value::List(items) | Value::PerRank(items) => {
            items.iter().enumerate().any(&mut leads_there)
        }
        Value::Map(map) => map.entries.values().enumerate().any(&mut leads_there),
        _ => false,
    }
}

fn untagged_mut(value: &mut Value) -> &mut Value {
    match value {
        Value::Tagged(_, inner) => untagged_mut(inner),
        other => other,
    }
}

fn descend<'a>(root: &'a mut Value, path: &[usize]) -> &'a mut Value {
    path.iter().fold(root, |parent, &at| match untagged_mut(parent) {
        Value::List(items) | Value::PerRank(items) => &mut items[at],
        Value::Map(map) => &mut map.entries[at],
        _ => unreachable!("a path goes through containers"),
    })
}

fn rename_under(
    value: &mut Value,
    name: &str,
    new_key: &mut impl FnMut(&str, &str) -> String,
) -> Result<()> {
    let child = |part: &dyn std::fmt::Display| {
        if name.is_empty() { part.to_string() } else { format!("{name}.{part}") }
    };
    match untagged_mut(value) {
        Value::List(items) | Value::PerRank(items) => items
            .iter_mut()
            .enumerate()
            .try_for_each(|(at, item)| rename_under(item, &child(&at), new_key)),
        Value::Map(map) => std::mem::take(map).into_entries().try_for_each(|(key, mut item)| {
            if names::is_bookkeeping(&key, &item) {
                return map.insert(key, item);
            }
            rename_under(&mut item, &child(&key), new_key)?;
            let key = if let Key::Str(text) = &key { new_key(name, text).into() } else { key };
            let renamed = child(&key);
            map.insert(key, item).map_err(|error| error.in_blob(&renamed))
        }),
        _ => Ok(()),
    }
}
