//! The state tree as a flat table of nodes.

use std::slice;

use bytes::Bytes;

use super::index;
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::base::wire::pb::node::Kind;
use crate::base::wire::{self, pb};
use crate::flow::{LazyBlob, total_bytes};
use crate::state::{Int, Key, Map, State, Value};
use crate::types::shape::Form;

/// Counts what the limits bound, in the same way for the writer and the reader.
pub(super) struct Budget {
    limits: Limits,
    nodes: usize,
    /// A long key over many values makes flat names that are far larger than the index.
    name_bytes: usize,
}

/// A node's depth, and a bound on the length of its flat name.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    depth: usize,
    name_bytes: usize,
}

impl Position {
    pub fn child(self, key: Option<&Key>) -> Self {
        let part = match key {
            Some(Key::Str(text)) => text.len(),
            Some(other) => other.to_string().len(),
            None => 0,
        };
        Self { depth: self.depth + 1, name_bytes: self.name_bytes + part + 1 }
    }
}

impl Budget {
    pub fn new(limits: &Limits) -> Self {
        Self { limits: *limits, nodes: 0, name_bytes: 0 }
    }

    pub fn count(&mut self, position: Position) -> Result<()> {
        self.nodes += 1;
        self.name_bytes += position.name_bytes;
        self.limits.check_nesting(position.depth)?;
        self.limits.check_entries(self.nodes)?;
        self.limits.check_index_bytes(self.name_bytes)
    }

    /// Checks a tree before anything else walks it, since a deep one would overflow the stack.
    pub fn count_tree(&mut self, value: &Value, position: Position) -> Result<()> {
        self.count(position)?;
        match value {
            Value::List(items) | Value::PerRank(items) => {
                items.iter().try_for_each(|item| self.count_tree(item, position.child(None)))
            }
            Value::Tagged(_, inner) => self.count_tree(inner, position.child(None)),
            Value::Map(map) => {
                map.iter().try_for_each(|(key, item)| self.count_entry(key, item, position))
            }
            Value::Blob(blob) => self.limits.check_rank(blob.shape().len()),
            _ => Ok(()),
        }
    }

    pub fn count_entry(&mut self, key: &Key, value: &Value, map: Position) -> Result<()> {
        if !matches!(key, Key::Str(_)) {
            self.count_tree(&key.clone().into(), map.child(None))?;
        }
        self.count_tree(value, map.child(Some(key)))
    }
}

/// Checks that a state could be saved, and so that it is safe to walk.
pub(crate) fn check_limits(state: &State, limits: &Limits) -> Result<()> {
    Budget::new(limits).count_tree(state.root(), Position::default())
}

/// About the most that a state's values take in a file. One past the limits is not walked.
pub(crate) fn size_hint(state: &State, limits: &Limits) -> usize {
    check_limits(state, limits).map_or(0, |()| total_bytes(&state.blobs()))
}

/// Appends nodes. `storage_of` gives each blob's storage in turn, with that storage's shape.
pub(crate) struct TreeWriter<'a, F> {
    pub out: &'a mut Vec<u8>,
    pub storage_of: F,
}

impl<'s, F: FnMut() -> (usize, &'s [usize])> TreeWriter<'_, F> {
    pub fn put_entry(&mut self, key: &Key, value: &Value) {
        match key {
            Key::Str(name) => self.put(Some(name.clone()), value),
            other => {
                self.put(None, &other.clone().into());
                self.put(None, value);
            }
        }
    }

    pub fn put(&mut self, name: Option<String>, value: &Value) {
        let mut node = pb::Node { name, ..Default::default() };
        let mut children: &[Value] = &[];
        node.kind = Some(match value {
            Value::Null => Kind::Null(true),
            Value::Bool(value) => Kind::Boolean(*value),
            Value::Int(int) => {
                int.to().map_or_else(|| Kind::BigInteger(int.to_le_bytes().into()), Kind::Integer)
            }
            Value::Float(value) => Kind::Real(*value),
            Value::Str(text) => Kind::Text(text.clone()),
            Value::Bytes(bytes) => Kind::Binary(Bytes::copy_from_slice(bytes)),
            Value::List(items) | Value::PerRank(items) => {
                children = items;
                if matches!(value, Value::List(_)) {
                    Kind::List(items.len() as u64)
                } else {
                    Kind::PerRank(items.len() as u64)
                }
            }
            Value::Map(map) => Kind::Map(map.len() as u64),
            Value::Tagged(tag, inner) => {
                children = slice::from_ref(inner);
                Kind::Tag(tag.clone())
            }
            Value::Blob(blob) => {
                let (storage, dims) = (self.storage_of)();
                node.shape = (dims != blob.shape()).then(|| pb::Shape {
                    dims: blob.shape().iter().map(|&dim| dim as u64).collect(),
                });
                node.version = blob.version();
                node.strides = bytemuck::cast_slice(blob.strides().unwrap_or_default()).to_vec();
                Kind::Blob(storage as u64)
            }
        });
        wire::put_message(self.out, index::NODE, &node);
        children.iter().for_each(|child| self.put(None, child));
        if let Value::Map(map) = value {
            map.iter().for_each(|(key, item)| self.put_entry(key, item));
        }
    }
}

/// Builds the tree from encoded nodes. `storage` gives a blob over the storage at a position.
pub(crate) fn read_tree(
    nodes: &[&[u8]],
    storages: usize,
    limits: &Limits,
    storage: impl Fn(usize) -> Result<LazyBlob>,
) -> Result<Value> {
    let mut reader = TreeReader {
        nodes: nodes.iter(),
        budget: Budget::new(limits),
        storage,
        storages,
        storages_seen: 0,
        promised: 0,
    };
    let node = reader.next_node()?;
    let root = reader.value(node, Position::default())?;
    ensure!(reader.nodes.len() == 0, Damaged, "the index has nodes outside the tree");
    ensure!(reader.storages_seen == storages, Damaged, "the index has blobs outside the tree");
    Ok(root)
}

struct TreeReader<'a, F> {
    nodes: slice::Iter<'a, &'a [u8]>,
    budget: Budget,
    storage: F,
    storages: usize,
    storages_seen: usize,
    /// Children that open containers have declared and not yet got.
    promised: usize,
}

impl<F: Fn(usize) -> Result<LazyBlob>> TreeReader<'_, F> {
    fn next_node(&mut self) -> Result<pb::Node> {
        wire::decode(*self.nodes.next().ok_or_else(|| err!(Damaged, "the tree ends early"))?)
    }

    fn next_child(&mut self) -> Result<pb::Node> {
        self.promised -= 1;
        self.next_node()
    }

    /// Checks a number of children against the nodes that are left, before it sizes anything.
    fn promise(&mut self, children: u64) -> Result<usize> {
        self.promised = self.promised.saturating_add(children as usize);
        ensure!(self.promised <= self.nodes.len(), Damaged, "the tree ends early");
        Ok(children as usize)
    }

    fn items(&mut self, count: u64, position: Position) -> Result<Vec<Value>> {
        let mut items = Vec::with_capacity(self.promise(count)?);
        for _ in 0..count {
            let node = self.next_child()?;
            items.push(self.value(node, position.child(None))?);
        }
        Ok(items)
    }

    fn map(&mut self, count: u64, position: Position) -> Result<Map> {
        let mut map = Map::with_capacity(self.promise(count)?);
        for _ in 0..count {
            let mut node = self.next_child()?;
            let key = match node.name.take() {
                Some(name) => Key::Str(name),
                None => {
                    let key = self.value(node, position.child(None))?;
                    node = self.next_node()?;
                    key.try_into().map_err(|cause| err!(Damaged, "{cause}"))?
                }
            };
            let value = self.value(node, position.child(Some(&key)))?;
            map.insert(key, value).map_err(|cause| err!(Damaged, "{cause}"))?;
        }
        Ok(map)
    }

    fn value(&mut self, node: pb::Node, position: Position) -> Result<Value> {
        self.budget.count(position)?;
        Ok(match node.kind.ok_or_else(|| err!(TooNew, "a value's kind needs a later release"))? {
            Kind::Null(_) => Value::Null,
            Kind::Boolean(value) => Value::Bool(value),
            Kind::Integer(value) => value.into(),
            Kind::BigInteger(bytes) => Int::from_le_bytes(&bytes).into(),
            Kind::Real(value) => Value::Float(value),
            Kind::Text(text) => Value::Str(text),
            Kind::Binary(bytes) => Value::Bytes(bytes.into()),
            Kind::List(count) => Value::List(self.items(count, position)?),
            Kind::PerRank(count) => Value::PerRank(self.items(count, position)?),
            Kind::Map(count) => Value::Map(self.map(count, position)?),
            Kind::Tag(tag) => Value::tagged(tag, self.items(1, position)?.remove(0)),
            Kind::Blob(storage) => {
                let mut blob = self.blob(storage as usize, node.shape, node.version)?;
                if !node.strides.is_empty() {
                    self.budget.limits.check_rank(node.strides.len())?;
                    blob.set_strides(bytemuck::cast_slice(&node.strides))
                        .map_err(|cause| err!(Damaged, "{cause}"))?;
                }
                Value::Blob(blob)
            }
        })
    }

    fn blob(
        &mut self,
        storage: usize,
        shape: Option<pb::Shape>,
        version: Option<i64>,
    ) -> Result<LazyBlob> {
        ensure!(
            storage <= self.storages_seen && storage < self.storages,
            Damaged,
            "the tree names blob {storage} out of turn"
        );
        self.storages_seen = self.storages_seen.max(storage + 1);
        let mut blob = (self.storage)(storage)?;
        blob.version = version;
        if let Some(shape) = shape {
            self.budget.limits.check_rank(shape.dims.len())?;
            let form = Form::stored(blob.dtype(), bytemuck::cast_slice(&shape.dims))?;
            ensure!(form.bytes == blob.size(), Damaged, "{form} is tied to {}", blob.form);
            blob.form = form;
        }
        Ok(blob)
    }
}
