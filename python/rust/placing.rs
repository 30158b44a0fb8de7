//! Loading a state into new objects, whose tensors may belong on an accelerator.
//!
//! Those are made there first, and filled as the targets of one load. So the host never holds the
//! whole state.

use std::collections::{HashMap, HashSet};

use parablob::{Error, LazyBlob, State, Value};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::errors::Raise;
use crate::from_python::Storages;
use crate::to_python::{Prepared, to_object, to_object_with};
use crate::waiting::interruptible;

/// Each blob, with the tag that is next to it.
fn find_blobs<'a>(
    value: &'a Value,
    tag: Option<&'a str>,
    found: &mut Vec<(Option<&'a str>, &'a LazyBlob)>,
) {
    match value {
        Value::Blob(blob) => found.push((tag, blob)),
        Value::Tagged(tag, inner) => find_blobs(inner, Some(tag), found),
        Value::List(items) | Value::PerRank(items) => {
            items.iter().for_each(|item| find_blobs(item, None, found))
        }
        Value::Map(map) => map.iter().for_each(|(_, item)| find_blobs(item, None, found)),
        _ => {}
    }
}

/// `decoder` is the `Decoder` of `_decode.py`. `under` is the name of a state that is a part of a file.
pub fn load<'py>(
    state: &State,
    under: Option<&str>,
    decoder: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = decoder.py();
    let named_in_full = |error: Error| match (under, error.blob().map(String::from)) {
        (Some(name), _) if matches!(state.root().untagged(), Value::Blob(_)) => error.in_blob(name),
        (Some(name), Some(inner)) => error.in_blob(&format!("{name}.{inner}")),
        _ => error,
    };
    if decoder.call_method0("reads_one_at_a_time")?.is_truthy()? {
        return to_object(state.root(), decoder);
    }
    let placer = decoder.call_method0("placer")?;
    if placer.is_none() {
        return to_object(
            interruptible(py, || state.load().map_err(named_in_full))?.root(),
            decoder,
        );
    }

    let mut blobs = Vec::new();
    find_blobs(state.root(), None, &mut blobs);
    let (mut prepared, mut storages) = (Prepared::default(), Storages::default());
    let (mut sources, mut targets) = (Selection::new(state), Vec::new());
    let (mut for_the_host, mut host_blobs) = (Selection::new(state), Vec::new());
    for (tag, blob) in blobs {
        let placed = placer.call_method1("place", (tag, Buffer::from(blob.clone())))?;
        let Some((tensor, target)) = placed.extract::<Option<(_, Option<Bound<'_, PyAny>>)>>()?
        else {
            for_the_host.add(blob).raise()?;
            host_blobs.push(blob);
            continue;
        };
        prepared.insert(blob, Buffer::placed(blob.clone(), tensor));
        // A tensor that is tied to an earlier one has no target of its own.
        if let Some(target) = target {
            let name = sources.add(blob).raise()?;
            targets.push((name.clone(), storages.target(&target, &name)?));
        }
    }
    placer.call_method0("before_filling")?;
    let (sources, for_the_host) = (sources.flat, for_the_host.flat);
    let on_the_host = interruptible(py, || {
        sources.load_into(targets).and_then(|()| for_the_host.load()).map_err(named_in_full)
    })?;
    placer.call_method0("after_filling")?;
    for (blob, (_, loaded)) in host_blobs.into_iter().zip(on_the_host.blobs()) {
        prepared.insert(blob, loaded.clone().into());
    }
    to_object_with(state.root(), decoder, prepared)
}

/// Some blobs of a tree, in a flat state under the names that errors should give.
struct Selection {
    names: HashMap<*const LazyBlob, String>,
    taken: HashSet<String>,
    flat: State,
}

impl Selection {
    fn new(tree: &State) -> Self {
        let names = tree.blobs().into_iter().map(|(name, blob)| (std::ptr::from_ref(blob), name));
        Self { names: names.collect(), taken: HashSet::new(), flat: State::new() }
    }

    fn add(&mut self, blob: &LazyBlob) -> parablob::Result<String> {
        let mut name = self.names.remove(&std::ptr::from_ref(blob)).unwrap_or_default();
        // The keys 1 and "1" give one flat name.
        while !self.taken.insert(name.clone()) {
            name.push('\'');
        }
        self.flat.insert(name.clone(), blob.clone()).map(|()| name)
    }
}
