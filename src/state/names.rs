//! Flat names: paths in the tree, joined by dots.

use std::fmt::{Display, Write};

use super::value::is_usual;
use super::{Key, Value};
use crate::base::error::{Result, err};
use crate::flow::Named;

/// The flat name of a root that is not a container.
pub(super) const LONE_ROOT: &str = "blob";

/// Whether this entry is the `_metadata` of a PyTorch state dict. In Python that is an attribute of
/// the dict, and as a key it would break `load_state_dict`. So it stays with its map, as a tag
/// does, and has no flat names.
pub(super) fn is_bookkeeping(key: &Key, value: &Value) -> bool {
    matches!((key, value), (Key::Str(key), Value::Tagged(tag, _)) if key == "_metadata" && tag == "attribute")
        && !value.holds_a_blob()
}

/// Visits, with their tags, the values that have no children. An empty root has none to visit.
pub(super) fn visit_leaves<'a>(
    value: &'a Value,
    name: &mut String,
    is_root: bool,
    visit: &mut dyn FnMut(&str, &'a Value),
) {
    let mut descend = |part: &dyn Display, child: &'a Value| {
        let length = name.len();
        write!(name, "{}{part}", if is_root { "" } else { "." }).expect("a String grows as needed");
        visit_leaves(child, name, false, visit);
        name.truncate(length);
    };
    match value.untagged() {
        Value::List(items) | Value::PerRank(items) if is_root || !items.is_empty() => {
            items.iter().enumerate().for_each(|(at, item)| descend(&at, item))
        }
        Value::Map(map) if is_root || !map.is_empty() => map
            .iter()
            .filter(|(key, item)| !is_bookkeeping(key, item))
            .for_each(|(key, item)| descend(key, item)),
        _ => visit(if is_root { LONE_ROOT } else { name }, value),
    }
}

pub(super) fn blobs(value: &Value, mut name: String, is_root: bool) -> Vec<Named<'_>> {
    let mut found = Vec::new();
    visit_leaves(value, &mut name, is_root, &mut |name, value| {
        if let Value::Blob(blob) = value.untagged() {
            found.push((name.to_owned(), blob));
        }
    });
    found
}

pub(super) fn find<'a>(root: &'a Value, name: &str) -> Result<&'a Value> {
    let is_container =
        matches!(root.untagged(), Value::List(_) | Value::PerRank(_) | Value::Map(_));
    let mut found = if !is_container && name == LONE_ROOT { vec![root] } else { Vec::new() };
    collect_matches(root, name, &mut found);
    match found[..] {
        [value] => Ok(value),
        [] => Err(err!(Missing, "there is no such name").in_blob(name)),
        _ => Err(err!(
            InvalidInput,
            "{} values have this flat name; reach one by its keys, with `get_at`",
            found.len()
        )
        .in_blob(name)),
    }
}

/// Keys may hold dots themselves, so each dot in the name is tried as the end of one.
fn collect_matches<'a>(parent: &'a Value, name: &str, found: &mut Vec<&'a Value>) {
    let ends = name.match_indices('.').map(|(at, _)| at).chain([name.len()]);
    for end in ends {
        let part = &name[..end];
        let mut follow = |child: &'a Value| match name.get(end + 1..) {
            Some(rest) => collect_matches(child, rest, found),
            None => found.push(child),
        };
        let position = part.parse::<usize>().ok().filter(|position| position.to_string() == part);
        match parent.untagged() {
            Value::List(items) | Value::PerRank(items) => {
                if let Some(item) = position.and_then(|at| items.get(at)) {
                    follow(item);
                }
            }
            Value::Map(map) => {
                map.get_str(part)
                    .into_iter()
                    .chain(position.and_then(|at| map.get(at)))
                    .for_each(&mut follow);
                if map.has_unusual_keys {
                    map.iter()
                        .filter(|(key, _)| !is_usual(key) && key.to_string() == part)
                        .for_each(|(_, child)| follow(child));
                }
            }
            _ => return,
        }
    }
}
