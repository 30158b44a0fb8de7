//! The nodes of a state tree.

use std::fmt;
use std::hash::{Hash, Hasher};

use indexmap::map::Entry;
use indexmap::{Equivalent, IndexMap};

use super::Int;
use crate::base::error::{Result, err};

use crate::flow::LazyBlob;

/// A node of a [`State`](crate::State).
///
/// Equality compares floats by their bits, and blobs by what they refer to, not by their values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// Nothing, as Python's `None`.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer of any size.
    Int(Int),
    /// A float, kept to the bit.
    Float(f64),
    /// Text.
    Str(String),
    /// A short run of bytes. It is stored in the index, so put bulk data in a blob.
    Bytes(Vec<u8>),
    /// Values in order.
    List(Vec<Value>),
    /// Values by key, in the order of insertion.
    Map(Map),
    /// A blob.
    Blob(LazyBlob),
    /// One value for each of the ranks that saved the state.
    PerRank(Vec<Value>),
    /// A type name and a value, for types of other languages such as Python's tuple.
    /// The tag is no part of a flat name.
    Tagged(String, Box<Value>),
}

impl Value {
    /// A value under a type name.
    pub fn tagged(name: impl Into<String>, value: impl Into<Value>) -> Self {
        Self::Tagged(name.into(), Box::new(value.into()))
    }

    /// The value inside any tags.
    pub fn untagged(&self) -> &Value {
        let mut value = self;
        while let Self::Tagged(_, inner) = value {
            value = inner;
        }
        value
    }

    pub(crate) fn description(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a bool",
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Str(_) => "a string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
            Self::Blob(_) => "a blob",
            Self::PerRank(_) => "a value per rank",
            Self::Tagged(..) => "a tagged value",
        }
    }

    pub(crate) fn holds_a_blob(&self) -> bool {
        let mut found = false;
        self.each_blob(&mut |_| found = true);
        found
    }

    pub(crate) fn each_blob<'a>(&'a self, visit: &mut impl FnMut(&'a LazyBlob)) {
        match self.untagged() {
            Self::Blob(blob) => visit(blob),
            Self::List(items) | Self::PerRank(items) => {
                items.iter().for_each(|item| item.each_blob(visit))
            }
            Self::Map(map) => map.entries.values().for_each(|item| item.each_blob(visit)),
            _ => {}
        }
    }

    pub(crate) fn each_blob_mut(&mut self, visit: &mut impl FnMut(&mut LazyBlob)) {
        match self {
            Self::Blob(blob) => visit(blob),
            Self::List(items) | Self::PerRank(items) => {
                items.iter_mut().for_each(|item| item.each_blob_mut(visit))
            }
            Self::Map(map) => map.entries.values_mut().for_each(|item| item.each_blob_mut(visit)),
            Self::Tagged(_, inner) => inner.each_blob_mut(visit),
            _ => {}
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Str(a), Self::Str(b)) => a == b,
            (Self::Bytes(a), Self::Bytes(b)) => a == b,
            (Self::List(a), Self::List(b)) | (Self::PerRank(a), Self::PerRank(b)) => a == b,
            (Self::Map(a), Self::Map(b)) => a == b,
            (Self::Blob(a), Self::Blob(b)) => {
                a.is_tied_to(b)
                    && a.shape() == b.shape()
                    && a.version() == b.version()
                    && a.strides() == b.strides()
            }
            (Self::Tagged(tag_a, a), Self::Tagged(tag_b, b)) => tag_a == tag_b && a == b,
            _ => false,
        }
    }
}

/// The key of a [`Map`] entry. It prints as it appears in a flat name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Key {
    /// Nothing.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer, which is not the same key as its digits in a string.
    Int(Int),
    /// A float, compared by its bits.
    Float(f64),
    /// Text.
    Str(String),
    /// Bytes.
    Bytes(Vec<u8>),
    /// Several keys, as in a Python tuple.
    List(Vec<Key>),
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Str(a), Self::Str(b)) => a == b,
            _ => Value::from(self.clone()) == Value::from(other.clone()),
        }
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Null => {}
            Self::Bool(value) => value.hash(state),
            Self::Int(value) => value.hash(state),
            Self::Float(value) => value.to_bits().hash(state),
            // The same as `str`'s, so that a lookup needs no `String`.
            Self::Str(value) => value.hash(state),
            Self::Bytes(value) => value.hash(state),
            Self::List(value) => value.hash(state),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Str(value) => f.write_str(value),
            Self::Bytes(value) => write!(f, "{}", value.escape_ascii()),
            Self::List(keys) => {
                f.write_str("(")?;
                keys.iter().enumerate().try_for_each(|(at, key)| {
                    write!(f, "{}{key}", if at == 0 { "" } else { "," })
                })?;
                f.write_str(")")
            }
        }
    }
}

impl From<Key> for Value {
    fn from(key: Key) -> Self {
        match key {
            Key::Null => Self::Null,
            Key::Bool(value) => Self::Bool(value),
            Key::Int(value) => Self::Int(value),
            Key::Float(value) => Self::Float(value),
            Key::Str(value) => Self::Str(value),
            Key::Bytes(value) => Self::Bytes(value),
            Key::List(keys) => Self::List(keys.into_iter().map(Self::from).collect()),
        }
    }
}

impl TryFrom<Value> for Key {
    type Error = crate::Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(value),
            Value::Int(value) => Self::Int(value),
            Value::Float(value) => Self::Float(value),
            Value::Str(value) => Self::Str(value),
            Value::Bytes(value) => Self::Bytes(value),
            Value::List(items) => {
                Self::List(items.into_iter().map(Self::try_from).collect::<Result<_>>()?)
            }
            other => return Err(err!(Unsupported, "{} cannot be a key", other.description())),
        })
    }
}

/// Values by [`Key`], in the order of insertion.
#[derive(Clone, Default)]
pub struct Map {
    pub(super) entries: IndexMap<Key, Value>,
    /// Whether the map has a key that cannot be looked up from its text. Finding a flat name then
    /// means printing every key.
    pub(super) has_unusual_keys: bool,
}

impl Map {
    /// An empty map.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self { entries: IndexMap::with_capacity(capacity), has_unusual_keys: false }
    }

    /// Adds an entry. A key that is already there is [`AlreadyExists`](crate::ErrorKind::AlreadyExists),
    /// since one value would be lost.
    pub fn insert(&mut self, key: impl Into<Key>, value: impl Into<Value>) -> Result<()> {
        match self.entries.entry(key.into()) {
            Entry::Occupied(entry) => {
                Err(err!(AlreadyExists, "the key is there twice").in_blob(&entry.key().to_string()))
            }
            Entry::Vacant(entry) => {
                self.has_unusual_keys |= !is_usual(entry.key());
                entry.insert(value.into());
                Ok(())
            }
        }
    }

    /// Adds an entry, or takes the place of one and returns its value.
    pub fn replace(&mut self, key: impl Into<Key>, value: impl Into<Value>) -> Option<Value> {
        let key = key.into();
        self.has_unusual_keys |= !is_usual(&key);
        self.entries.insert(key, value.into())
    }

    /// The value under a key.
    pub fn get(&self, key: impl Into<Key>) -> Option<&Value> {
        self.entries.get(&key.into())
    }

    /// The value under a key, to change.
    pub fn get_mut(&mut self, key: impl Into<Key>) -> Option<&mut Value> {
        self.entries.get_mut(&key.into())
    }

    /// Takes an entry out, keeping the order of the rest.
    pub fn remove(&mut self, key: impl Into<Key>) -> Option<Value> {
        self.entries.shift_remove(&key.into())
    }

    /// The entries in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Key, &Value)> {
        self.entries.iter()
    }

    /// The entries in order, by value.
    pub fn into_entries(self) -> impl ExactSizeIterator<Item = (Key, Value)> {
        self.entries.into_iter()
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn get_str(&self, key: &str) -> Option<&Value> {
        #[derive(Hash)]
        struct Text<'a>(&'a str);
        impl Equivalent<Key> for Text<'_> {
            fn equivalent(&self, key: &Key) -> bool {
                matches!(key, Key::Str(text) if text == self.0)
            }
        }
        self.entries.get(&Text(key))
    }
}

pub(super) fn is_usual(key: &Key) -> bool {
    matches!(key, Key::Str(_)) || matches!(key, Key::Int(int) if int.to::<usize>().is_some())
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.entries.fmt(f)
    }
}
