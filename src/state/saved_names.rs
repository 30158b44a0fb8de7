//! Every node of a saved tree under its flat name, and which of them a load has used.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::companions::is_companion;
use super::names::{LONE_ROOT, is_bookkeeping};
use super::{Key, Value};
use crate::base::error::{Result, err};

/// Given a container's flat name and value, says whether it counts as one value, because its parts
/// mean nothing alone.
pub(super) type IsWhole<'a> = &'a dyn Fn(&str, &Value) -> bool;

struct Node {
    /// `None` once a key or a renaming has left the node out.
    name: Option<String>,
    parent: usize,
    /// Its place among its parent's children.
    position: usize,
    /// One past its last descendant. Nodes are listed parents first.
    end: usize,
    is_leaf: bool,
    is_used: bool,
    is_in_companion: bool,
}

pub(super) struct SavedNames {
    tree: Value,
    nodes: Vec<Node>,
    /// The node that has no name, unless a key has chosen a part of a flat file.
    root: Option<usize>,
    /// `None` for a name that several nodes have.
    by_name: HashMap<String, Option<usize>>,
    /// The named leaves in the order of their names, so that those under a prefix lie together.
    sorted_leaves: OnceLock<Vec<usize>>,
    /// What PyTorch noted of each module, by the module's flat name.
    module_notes: HashMap<String, Value>,
}

fn joined(parent: &str, part: impl std::fmt::Display) -> String {
    if parent.is_empty() { part.to_string() } else { format!("{parent}.{part}") }
}

/// What follows `prefix` and a dot in a name. It is empty for the prefix itself.
fn rest_after<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let rest = name.strip_prefix(prefix)?;
    if rest.is_empty() || prefix.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

impl SavedNames {
    pub fn new(tree: &Value, is_whole: IsWhole<'_>) -> Self {
        let mut names = Self {
            tree: tree.clone(),
            nodes: Vec::new(),
            root: Some(0),
            by_name: HashMap::new(),
            sorted_leaves: OnceLock::new(),
            module_notes: HashMap::new(),
        };
        names.add(tree, None, (0, 0), is_whole);
        names.index();
        names
    }

    fn add(
        &mut self,
        value: &Value,
        name: Option<String>,
        (parent, position): (usize, usize),
        is_whole: IsWhole<'_>,
    ) {
        let at = self.nodes.len();
        let is_in_companion =
            at > 0 && (self.nodes[parent].is_in_companion || parent == 0 && is_companion(value));
        let node = Node {
            name: None,
            parent,
            position,
            end: 0,
            is_leaf: false,
            is_used: false,
            is_in_companion,
        };
        self.nodes.push(node);
        let child = |part: &dyn std::fmt::Display| match &name {
            Some(name) => Some(format!("{name}.{part}")),
            None => Some(part.to_string()),
        };
        let mut is_container = !is_whole(name.as_deref().unwrap_or(""), value);
        match value.untagged() {
            Value::List(items) | Value::PerRank(items) if is_container => {
                for (position, item) in items.iter().enumerate() {
                    self.add(item, child(&position), (at, position), is_whole);
                }
            }
            Value::Map(map) if is_container => {
                for (position, (key, item)) in map.iter().enumerate() {
                    if is_bookkeeping(key, item) {
                        self.add_module_notes(name.as_deref().unwrap_or(""), item);
                    } else {
                        self.add(item, child(key), (at, position), is_whole);
                    }
                }
            }
            _ => is_container = false,
        }
        let end = self.nodes.len();
        let node = &mut self.nodes[at];
        node.end = end;
        // An empty container is a value, except at the root.
        node.is_leaf = end == at + 1 && (at > 0 || !is_container);
        node.name = name.or_else(|| node.is_leaf.then(|| LONE_ROOT.to_owned()));
    }

    fn add_module_notes(&mut self, module: &str, notes: &Value) {
        let Value::Map(notes) = notes.untagged() else { return };
        for (path, note) in notes.iter() {
            let name = match path {
                Key::Str(path) if path.is_empty() => module.to_owned(),
                path => joined(module, path),
            };
            self.module_notes.insert(name, note.clone());
        }
    }

    fn index(&mut self) {
        self.sorted_leaves.take();
        self.by_name = HashMap::with_capacity(self.nodes.len());
        for (at, node) in self.nodes.iter().enumerate() {
            if let Some(name) = &node.name {
                self.by_name.entry(name.clone()).and_modify(|one| *one = None).or_insert(Some(at));
            }
        }
    }

    /// Keeps what lies under `key`, without that prefix. Returns whether anything does.
    pub fn keep_under(&mut self, key: &str) -> Result<bool> {
        self.root = self.find(Some(key))?;
        let mut has_any = false;
        for node in &mut self.nodes {
            let rest = node.name.as_deref().and_then(|name| rest_after(name, key));
            has_any |= rest.is_some();
            node.is_in_companion = false;
            node.name = match rest {
                Some("") => node.is_leaf.then(|| LONE_ROOT.to_owned()),
                rest => rest.map(str::to_owned),
            };
        }
        let notes = std::mem::take(&mut self.module_notes).into_iter();
        self.module_notes = notes
            .filter_map(|(name, note)| Some((rest_after(&name, key)?.to_owned(), note)))
            .collect();
        self.index();
        Ok(has_any)
    }

    /// Renames the leaves. Each container, and each module's notes, follow the leaves in them.
    pub fn rename(
        &mut self,
        mut new_name: impl FnMut(&str) -> Result<Option<String>>,
    ) -> Result<()> {
        let mut containers = HashMap::new();
        for node in self.nodes.iter_mut().filter(|node| node.is_leaf && !node.is_in_companion) {
            let Some(old) = node.name.take() else { continue };
            node.name = new_name(&old)?;
            if let Some(new) = &node.name {
                note_containers(&old, new, &mut containers);
            }
        }
        for node in self.nodes.iter_mut().filter(|node| !node.is_leaf && !node.is_in_companion) {
            node.name = node.name.take().and_then(|old| containers.get(&old).cloned());
        }
        let moved: Vec<_> = (self.module_notes.iter())
            .filter_map(|(old, note)| Some((containers.get(old)?.clone(), note.clone())))
            .collect();
        self.module_notes.extend(moved);
        self.index();
        Ok(())
    }

    /// The node with this name, or with none the root.
    pub fn find(&self, name: Option<&str>) -> Result<Option<usize>> {
        let Some(name) = name else { return Ok(self.root) };
        match self.by_name.get(name) {
            Some(None) => {
                Err(err!(InvalidInput, "several values have this flat name").in_blob(name))
            }
            found => Ok(found.copied().flatten()),
        }
    }

    pub fn value(&self, at: usize) -> &Value {
        if at == 0 {
            return &self.tree;
        }
        let Node { parent, position, .. } = self.nodes[at];
        match self.value(parent).untagged() {
            Value::List(items) | Value::PerRank(items) => &items[position],
            Value::Map(map) => &map.entries[position],
            _ => unreachable!("a node's parent is a container"),
        }
    }

    /// Marks a node as used, with all that is in it, or only its plain values.
    pub fn mark_used(&mut self, at: usize, blobs_too: bool) {
        for inner in at..self.nodes[at].end {
            if blobs_too || self.nodes[inner].is_leaf && !self.value(inner).holds_a_blob() {
                self.nodes[inner].is_used = true;
            }
        }
    }

    fn unused_leaf(&self, at: usize) -> Option<&str> {
        let node = &self.nodes[at];
        node.name.as_deref().filter(|_| node.is_leaf && !node.is_used && !node.is_in_companion)
    }

    /// The leaves that nothing has used, in the tree's order.
    pub fn unused(&self) -> impl Iterator<Item = (&str, &Value)> {
        (0..self.nodes.len()).filter_map(|at| Some((self.unused_leaf(at)?, self.value(at))))
    }

    /// The names of the unused leaves that start with `prefix`.
    pub fn unused_with(&self, prefix: &str) -> Vec<&str> {
        let name = |at: &usize| self.nodes[*at].name.as_deref().unwrap_or_default();
        let sorted = self.sorted_leaves.get_or_init(|| {
            let mut leaves =
                Vec::from_iter((0..self.nodes.len()).filter(|&at| self.nodes[at].is_leaf));
            leaves.sort_by_key(name);
            leaves
        });
        let from = sorted.partition_point(|at| name(at) < prefix);
        let matching = sorted[from..].iter().take_while(|at| name(at).starts_with(prefix));
        let mut found = Vec::from_iter(matching.copied());
        found.sort_unstable();
        found.into_iter().filter_map(|at| self.unused_leaf(at)).collect()
    }

    pub fn module_note(&self, module: &str) -> Option<&Value> {
        self.module_notes.get(module)
    }
}

/// Works out the new names of the containers above a leaf, from the leaf's old and new names. If
/// `a.b.w` becomes `c.b.w`, the names end alike, so `a.b` becomes `c.b` and `a` becomes `c`. If it
/// becomes `a.b.v`, they start alike, so `a` and `a.b` keep their names.
fn note_containers(old: &str, new: &str, containers: &mut HashMap<String, String>) {
    let [old, new] = [old, new].map(|name| name.split('.').collect::<Vec<_>>());
    let mut note = |old: &[&str], new: &[&str]| {
        containers.entry(old.join(".")).or_insert_with(|| new.join("."));
    };
    let shared_end = old.iter().rev().zip(new.iter().rev()).take_while(|(a, b)| a == b).count();
    for cut in 1..=shared_end {
        note(&old[..old.len() - cut], &new[..new.len() - cut]);
    }
    let shared_start = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    for kept in 1..=shared_start.min(old.len() - 1) {
        note(&old[..kept], &old[..kept]);
    }
}
