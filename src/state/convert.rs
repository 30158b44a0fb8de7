//! Rust values into a state tree, and the tree as text.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Int, Key, Map, State, Value};
use crate::base::error::{escape, print_unheard};
use crate::blob::Blob;
use crate::flow::LazyBlob;
use crate::types::element::Contents;

/// Makes a list, and warns once if it is a long list of numbers. That is most likely meant as a
/// blob, and costs a node and a hundred bytes for each number. It is not turned into one, since a
/// value must load as the kind that it was saved as.
pub(super) fn list(items: Vec<Value>, remedy: &str) -> Value {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    let is_number = |item: &Value| matches!(item, Value::Float(_) | Value::Int(_));
    if items.len() >= 10_000 && items.iter().all(is_number) && !HAS_TOLD.swap(true, Relaxed) {
        print_unheard(format_args!(
            "warning: {} numbers are stored as separate values, which is slow and large; {remedy}",
            items.len()
        ));
    }
    Value::List(items)
}

macro_rules! conversions {
    ($target:ident: $($variant:ident from $($type:ty),+;)+) => {$($(
        impl From<$type> for $target {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

conversions! { Key:
    Int from Int, i32, i64, u32, u64, usize;
    Str from String, &String, &str;
}

conversions! { Value:
    Bool from bool;
    Int from Int, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize;
    Float from f32, f64;
    Str from String, &String, &str;
    Bytes from &[u8];
    Map from Map;
    Blob from LazyBlob;
}

impl<T: Contents> From<&Blob<T>> for Value {
    fn from(blob: &Blob<T>) -> Self {
        Self::Blob(blob.into())
    }
}

impl<T: Contents> From<Blob<T>> for Value {
    fn from(blob: Blob<T>) -> Self {
        Self::Blob(LazyBlob::detached(&blob))
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        list(
            items.into_iter().map(T::into).collect(),
            "`Blob::from(vec)` makes one blob of them, with no copy",
        )
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}

impl<T: Into<Value>, const N: usize> From<[T; N]> for Value {
    fn from(items: [T; N]) -> Self {
        Vec::from(items).into()
    }
}

macro_rules! from_tuples {
    ($($($type:ident $at:tt),+;)+) => {$(
        impl<$($type: Into<Value>),+> From<($($type,)+)> for Value {
            /// A list, which Python reads as a tuple.
            fn from(items: ($($type,)+)) -> Self {
                Self::tagged("tuple", Self::List(vec![$(items.$at.into()),+]))
            }
        }
    )+};
}

from_tuples! {
    A 0, B 1;
    A 0, B 1, C 2;
    A 0, B 1, C 2, D 3;
}

impl<K: Into<Key>, V: Into<Value>> From<BTreeMap<K, V>> for Value {
    fn from(entries: BTreeMap<K, V>) -> Self {
        Map::from_iter(entries).into()
    }
}

impl<K: Into<Key>, V: Into<Value>, S> From<HashMap<K, V, S>> for Value {
    /// In the order of the keys' text, so that each run saves the same bytes.
    fn from(entries: HashMap<K, V, S>) -> Self {
        let mut map = Map::from_iter(entries);
        map.entries.sort_by_cached_key(|key, _| key.to_string());
        map.into()
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    /// A list.
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Vec::from_iter(items).into()
    }
}

impl<K: Into<Key>, V: Into<Value>> Extend<(K, V)> for Map {
    /// As in the standard maps, a later value takes the place of an earlier one of its key.
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        entries.into_iter().for_each(|(key, value)| drop(self.replace(key, value)));
    }
}

impl<K: Into<Key>, V: Into<Value>> FromIterator<(K, V)> for Map {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut map = Self::new();
        map.extend(entries);
        map
    }
}

impl<K: Into<Key>, V: Into<Value>> FromIterator<(K, V)> for State {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self::from_root(Map::from_iter(entries))
    }
}

impl fmt::Display for Value {
    /// One line that is safe to print. A blob shows its type and shape, and is not read.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = |at: usize| if at == 0 { "" } else { ", " };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => fmt::Debug::fmt(value, f),
            Self::Str(text) => write!(f, "\"{}\"", escape(text)),
            Self::Bytes(bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            Self::Blob(blob) => blob.form.fmt(f),
            Self::Tagged(tag, inner) => write!(f, "{}({inner})", escape(tag)),
            Self::List(items) | Self::PerRank(items) => {
                f.write_str("[")?;
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(at, item)| write!(f, "{}{item}", separator(at)))?;
                f.write_str("]")
            }
            Self::Map(map) => {
                f.write_str("{")?;
                for (at, (key, item)) in map.iter().enumerate() {
                    write!(f, "{}{}: {item}", separator(at), Self::from(key.clone()))?;
                }
                f.write_str("}")
            }
        }
    }
}
