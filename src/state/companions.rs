//! What lies beside a model's weights in a trainer's folder, such as its optimizer.
//!
//! Programs open such a folder to get the weights. So its companions are listed and can be read by
//! name, but they are not in the way of a strict load, nor in a file of weights.

use std::borrow::Cow;

use super::{Key, Map, State, Value};

/// The tag on such an entry of the root.
pub(crate) const COMPANION: &str = "parablob.companion";

pub(super) fn is_companion(value: &Value) -> bool {
    matches!(value, Value::Tagged(tag, _) if tag == COMPANION)
}

impl State {
    pub(super) fn companions(&self) -> Vec<(&Key, &Value)> {
        let Value::Map(map) = self.root.untagged() else { return Vec::new() };
        map.iter().filter(|(_, value)| is_companion(value)).collect()
    }

    /// The keys of the *companions*: the files that lay beside the weights in a Trainer's folder,
    /// such as `optimizer`. [`subtree`](Self::subtree) gives one of them.
    pub fn companion_names(&self) -> Vec<String> {
        self.companions().iter().map(|(key, _)| key.to_string()).collect()
    }

    /// This state without its [companions](Self::companion_names).
    pub fn without_companions(&self) -> Cow<'_, State> {
        match self.root.untagged() {
            Value::Map(map) if !self.companions().is_empty() => {
                let rest = map.iter().filter(|(_, value)| !is_companion(value));
                let rest: Map = rest.map(|(key, value)| (key.clone(), value.clone())).collect();
                Cow::Owned(self.with_root(rest))
            }
            _ => Cow::Borrowed(self),
        }
    }

    /// The blobs that belong to no companion.
    pub(crate) fn own_blobs(&self) -> Vec<crate::flow::Named<'_>> {
        match self.root.untagged() {
            Value::Map(map) if !self.companions().is_empty() => map
                .iter()
                .filter(|(_, value)| !is_companion(value))
                .flat_map(|(key, value)| super::blobs_under(key, value))
                .collect(),
            _ => self.blobs(),
        }
    }
}
