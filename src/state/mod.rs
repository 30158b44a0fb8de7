//! The tree of values that a checkpoint holds.

mod companions;
mod convert;
mod edit;
mod extract;
mod int;

mod load;
mod names;
mod plan;
mod replicas;
mod saved_names;
mod select;
#[cfg(feature = "serde")]
pub(crate) mod serde;
mod shard;
mod target;

mod value;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use companions::COMPANION;
pub use extract::FromValue;
pub use int::Int;

pub use plan::{LoadPlan, LoadReport};
pub use replicas::Part;

pub(crate) use shard::Share;
pub use target::Target;
pub use value::{Key, Map, Value};

use crate::base::error::{ErrorKind, Result, err};
use crate::flow::{LazyBlob, Named};

/// Named blobs and plain values, nested to any shape, with string metadata.
///
/// A state holds blobs by reference, as a PyTorch `state_dict` does: inserting one copies
/// nothing, and a save writes the blob [as it is by then](crate::Blob#blobs-stay-attached). In a state that comes from a file,
/// blobs are read when they are asked for.
///
/// A value's *flat name* is its path in the tree, joined by dots.
///
/// ```
/// use parablob::{Blob, State};
///
/// let mut adam = State::new();
/// adam.insert("step", 40)?;
/// let mut state = State::new();
/// state.insert("fc.weight", &Blob::<f32>::zeros([4, 4])?)?;
/// state.insert("adam", adam)?;
///
/// assert_eq!(state.get::<u32>("adam.step")?, 40);
/// assert_eq!(state.get::<Blob<f32>>("fc.weight")?.shape(), [4, 4]);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct State {
    root: Value,
    metadata: BTreeMap<String, String>,
    /// Values of a foreign file that can be asked for by name but are not in the tree, such as a
    /// TorchScript module's constants. An edit drops them, since they could show values from before
    /// it.
    unlisted: Option<Arc<Value>>,
}

impl Default for State {
    fn default() -> Self {
        Self::from_root(Map::new())
    }
}

impl State {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    /// A state whose root is any value.
    pub fn from_root(root: impl Into<Value>) -> Self {
        Self { root: root.into(), metadata: BTreeMap::new(), unlisted: None }
    }

    pub(crate) fn with_unlisted(self, unlisted: Value) -> Self {
        Self { unlisted: Some(unlisted.into()), ..self }
    }

    /// Another tree with this state's metadata.
    pub(crate) fn with_root(&self, root: impl Into<Value>) -> Self {
        Self { metadata: self.metadata.clone(), ..Self::from_root(root) }
    }

    /// The whole tree.
    pub fn root(&self) -> &Value {
        &self.root
    }

    /// The whole tree, to change.
    pub fn root_mut(&mut self) -> &mut Value {
        self.unlisted = None;
        &mut self.root
    }

    /// Your own notes, which safetensors calls `__metadata__`.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The metadata, to change.
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.metadata
    }

    /// Adds an entry to the root, which must be a map that lacks the key: else it is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) or [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    ///
    /// A `Vec` becomes a list, with a node for each item. Put numbers in a blob: `Blob::from(vec)`.
    pub fn insert(&mut self, key: impl Into<Key>, value: impl Into<Value>) -> Result<()> {
        match &mut self.root {
            Value::Map(map) => map.insert(key, value),
            other => Err(err!(InvalidInput, "the root is {}, not a map", other.description())),
        }
    }

    /// The value with this flat name. None is [`Missing`](crate::ErrorKind::Missing), and several
    /// are [`InvalidInput`](crate::ErrorKind::InvalidInput): `get_at` reaches each of those.
    pub fn value(&self, name: &str) -> Result<&Value> {
        names::find(&self.root, name).or_else(|error| match &self.unlisted {
            Some(unlisted) if error.kind() == ErrorKind::Missing => names::find(unlisted, name),
            _ => Err(error),
        })
    }

    /// The value with this flat name, as a blob, a number, a string or another [`FromValue`].
    ///
    /// A blob in a file is read and verified now, into memory of its own. A blob that is in
    /// memory comes back as an alias. No type is cast: another is
    /// [`Mismatch`](crate::ErrorKind::Mismatch). Otherwise it fails as [`value`](Self::value) or
    /// [reading](crate::ErrorKind#reading) does, except that what was inserted under this very key
    /// comes before nested values of the same flat name.
    pub fn get<T: FromValue>(&self, name: &str) -> Result<T> {
        let literal = match self.root.untagged() {
            Value::Map(map) if name.contains('.') => map.get_str(name),
            _ => None,
        };
        extract::under(name, literal.map_or_else(|| self.value(name), Ok)?)
    }

    /// As [`get`](Self::get), by the key or the position at each level, so that dots in keys mean
    /// nothing.
    ///
    /// ```
    /// # use parablob::State;
    /// let state = State::from_iter([("a", State::from_iter([("w", 1)]).into()), ("a.w", parablob::Value::from(2))]);
    /// assert_eq!((state.get_at::<u8>(["a", "w"])?, state.get_at::<u8>(["a.w"])?), (1, 2));
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn get_at<T: FromValue>(
        &self,
        path: impl IntoIterator<Item = impl Into<Key>>,
    ) -> Result<T> {
        let keys: Vec<Key> = path.into_iter().map(Into::into).collect();
        let name = keys.iter().map(Key::to_string).collect::<Vec<_>>().join(".");
        let found =
            keys.into_iter().try_fold(&self.root, |parent, key| match (parent.untagged(), key) {
                (Value::Map(map), key) => map.get(key),
                (Value::List(items) | Value::PerRank(items), Key::Int(at)) => {
                    items.get(at.to::<usize>()?)
                }
                _ => None,
            });
        extract::under(
            &name,
            found.ok_or_else(|| err!(Missing, "there is no such name").in_blob(&name))?,
        )
    }

    /// Every blob with its flat name, in the tree's order. Nothing is read.
    pub fn blobs(&self) -> Vec<(String, &LazyBlob)> {
        names::blobs(&self.root, String::new(), true)
    }

    /// Every value that is neither a blob nor a container with something in it, with its flat name.
    pub fn plain_values(&self) -> Vec<(String, &Value)> {
        let mut found = Vec::new();
        names::visit_leaves(&self.root, &mut String::new(), true, &mut |name, value| {
            if !matches!(value.untagged(), Value::Blob(_)) {
                found.push((name.to_owned(), value));
            }
        });
        found
    }

    /// The blobs and then the plain values, without their tags.
    pub(crate) fn leaves(&self) -> Vec<(String, &Value)> {
        let mut found = Vec::new();
        names::visit_leaves(&self.root, &mut String::new(), true, &mut |name, value| {
            found.push((name.to_owned(), value.untagged()))
        });
        found.sort_by_key(|(_, value)| !matches!(value, Value::Blob(_)));
        found
    }

    /// The same tree and metadata, with each blob replaced, in the order of [`State::blobs`].
    pub(crate) fn with_blobs(&self, blobs: impl IntoIterator<Item = LazyBlob>) -> Self {
        let mut state = self.clone();
        let mut blobs = blobs.into_iter();
        state
            .root_mut()
            .each_blob_mut(&mut |blob| *blob = blobs.next().expect("one for each blob"));
        state
    }
}

impl From<State> for Value {
    /// The root. The metadata is left behind.
    fn from(state: State) -> Self {
        state.root
    }
}

/// The blobs under one entry of a root map, with their flat names.
pub(crate) fn blobs_under<'a>(key: &Key, value: &'a Value) -> Vec<Named<'a>> {
    names::blobs(value, key.to_string(), false)
}
