//! Tensors that several ranks share, of which one rank's `torch.save` holds only its own part.

use crate::base::listing::some_of;
use crate::interop::import::Importer;
use crate::state::{State, Value};

/// Whether a pickled class is `DTensor` or `ShardedTensor`, which torch has moved between modules.
fn is_shared_class(name: &str) -> bool {
    name.starts_with("torch.distributed.")
        && (name.ends_with(".DTensor") || name.ends_with(".ShardedTensor"))
}

/// Whether a value that a pickle's unknown call gave is an object of such a class.
fn is_share(value: &Value) -> bool {
    let Value::Tagged(tag, given) = value else { return false };
    match (tag.strip_prefix("pickle:"), &**given) {
        (Some(callee), _) if is_shared_class(callee) => true,
        // A tensor's subclass is the second argument of `_rebuild_from_type_v2`.
        (Some(_), Value::List(arguments)) => {
            matches!(arguments.get(1).map(Value::untagged), Some(Value::Str(class)) if is_shared_class(class))
        }
        _ => false,
    }
}

fn collect(value: &Value, path: &mut Vec<String>, names: &mut Vec<String>) {
    let mut descend = |part: String, child: &Value, path: &mut Vec<String>| {
        path.push(part);
        collect(child, path, names);
        path.pop();
    };
    let may_hold_one =
        |child: &Value| matches!(child, Value::Tagged(..) | Value::Map(_) | Value::List(_));
    match value {
        _ if is_share(value) => names.push(path.join(".")),
        Value::Tagged(_, inner) => collect(inner, path, names),
        Value::Map(map) => {
            for (key, child) in map.iter().filter(|(_, child)| may_hold_one(child)) {
                descend(key.to_string(), child, path);
            }
        }
        Value::List(items) => {
            for (at, child) in items.iter().enumerate().filter(|(_, child)| may_hold_one(child)) {
                descend(at.to_string(), child, path);
            }
        }
        _ => {}
    }
}

pub(super) fn warn_of(state: &State, importer: &mut Importer<'_>) {
    let mut names = Vec::new();
    collect(state.root(), &mut Vec::new(), &mut names);
    if !names.is_empty() {
        importer.warn(format!(
            "the file holds only one rank's share of these distributed tensors, so it is not the whole model; save them with parablob.dcp or torch.distributed.checkpoint: {}",
            some_of(&names)
        ));
    }
}
