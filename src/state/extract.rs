//! Rust values out of a state tree.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::hash::{BuildHasher, Hash};

use super::{Int, State, Value};
use crate::base::error::{Error, Result, ensure, err};
use crate::blob::{AnyBlob, Blob, expect_dtype};
use crate::flow::LazyBlob;
use crate::types::element::Element;

/// A type that [`State::get`] can return. Implement it for your own types.
pub trait FromValue: Sized {
    /// Converts a value, or fails with [`Mismatch`](crate::ErrorKind::Mismatch).
    fn from_value(value: &Value) -> Result<Self>;

    /// For `Vec<Self>`, where `Self` is a blob's element.
    #[doc(hidden)]
    fn vec_from_blob(_: &LazyBlob) -> Result<Vec<Self>> {
        Err(err!(Mismatch, "expected a list, found a blob"))
    }
}

/// Converts a value, and puts `name` before the name of whatever fails inside it.
pub(super) fn under<T: FromValue>(name: impl Display, value: &Value) -> Result<T> {
    T::from_value(value).map_err(|error| {
        let is_leaf = matches!(value.untagged(), Value::Blob(_));
        // An error from reading a file already has the blob's whole name in that file, so nothing
        // is put before it.
        match error.blob().filter(|_| !is_leaf) {
            Some(_) if error.file().is_some() => error,
            Some(inner) => {
                let whole = format!("{name}.{inner}");
                error.in_blob(&whole)
            }
            None => error.in_blob(&name.to_string()),
        }
    })
}

/// As `under`, for an item of a container. A blob that fails keeps the name that its file has for it.
fn item<T: FromValue>(name: impl Display, value: &Value) -> Result<T> {
    match value.untagged() {
        Value::Blob(blob) if blob.origin().is_some() => T::from_value(value),
        _ => under(name, value),
    }
}

macro_rules! element {
    () => {
        fn vec_from_blob(blob: &LazyBlob) -> Result<Vec<Self>> {
            blob.to_vec()
        }
    };
}

fn mismatch(expected: &str, found: &Value) -> Error {
    err!(Mismatch, "expected {expected}, found {}", found.description())
}

macro_rules! from_variant {
    ($($type:ty: $variant:ident, $description:literal $(, $element:ident)?;)+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self> {
                match value.untagged() {
                    Value::$variant(inner) => Ok(inner.to_owned()),
                    other => Err(mismatch($description, other)), } }
            $($element!();)?
        }
    )+};
}

from_variant! {
    bool: Bool, "a bool", element;
    Int: Int, "an integer";
    f64: Float, "a float", element;
    String: Str, "a string";
    LazyBlob: Blob, "a blob";
}

macro_rules! from_int {
    ($($type:ty $(: $element:ident)?),+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self> {
                let int = Int::from_value(value)?;
                int.to().ok_or_else(|| err!(Mismatch, "{int} does not fit in {}", stringify!($type)))
            }
            $($element!();)?
        }
    )+};
}

from_int!(i8: element, i16: element, i32: element, i64: element, i128, isize);
from_int!(u8: element, u16: element, u32: element, u64: element, u128, usize);

impl FromValue for f32 {
    /// Only a float that `f32` holds exactly, as one that was saved from an `f32` is.
    fn from_value(value: &Value) -> Result<Self> {
        let wide = f64::from_value(value)?;
        let exact = f64::from(wide as f32) == wide || wide.is_nan();
        if exact {
            Ok(wide as f32)
        } else {
            Err(err!(Mismatch, "{wide} would be rounded in an f32"))
        }
    }

    element!();
}

macro_rules! from_half {
    ($($type:ident),+) => {$(
        impl FromValue for half::$type {
            /// Only a float that this type holds exactly.
            fn from_value(value: &Value) -> Result<Self> {
                let wide = f64::from_value(value)?;
                let narrow = Self::from_f64(wide);
                ensure!(narrow.to_f64() == wide || wide.is_nan(), Mismatch, "{wide} would be rounded in an {}", stringify!($type));
                Ok(narrow)
            }
            element!();
        }
    )+};
}

from_half!(f16, bf16);

impl FromValue for Value {
    fn from_value(value: &Value) -> Result<Self> {
        Ok(value.clone())
    }
}

impl FromValue for State {
    /// The subtree, with no blob read yet.
    fn from_value(value: &Value) -> Result<Self> {
        Ok(Self::from_root(value.clone()))
    }
}

impl FromValue for AnyBlob {
    fn from_value(value: &Value) -> Result<Self> {
        LazyBlob::from_value(value)?.read()
    }
}

impl<T: Element> FromValue for Blob<T> {
    fn from_value(value: &Value) -> Result<Self> {
        let blob = LazyBlob::from_value(value)?;
        expect_dtype(T::DTYPE, blob.dtype()).map_err(|error| blob.add_location(error))?;
        blob.read()?.into_typed()
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Result<Self> {
        if matches!(value, Value::Null) { Ok(None) } else { T::from_value(value).map(Some) }
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    /// The items of a list, the value of each rank, the bytes of a byte string, or the elements of
    /// a blob of `T`, in row-major order.
    fn from_value(value: &Value) -> Result<Self> {
        match value.untagged() {
            Value::List(items) | Value::PerRank(items) => {
                items.iter().enumerate().map(|(at, value)| item(at, value)).collect()
            }
            Value::Blob(blob) => T::vec_from_blob(blob),
            Value::Bytes(bytes) => bytes.iter().map(|&byte| T::from_value(&byte.into())).collect(),
            other => Err(mismatch("a list", other)),
        }
    }
}

impl<T: FromValue, const N: usize> FromValue for [T; N] {
    fn from_value(value: &Value) -> Result<Self> {
        let items = Vec::<T>::from_value(value)?;
        items
            .try_into()
            .map_err(|items: Vec<T>| err!(Mismatch, "expected {N} items, found {}", items.len()))
    }
}

macro_rules! from_list {
    ($($count:literal: $($type:ident $at:literal),+;)+) => {$(
        impl<$($type: FromValue),+> FromValue for ($($type,)+) {
            fn from_value(value: &Value) -> Result<Self> {
                let Value::List(items) = value.untagged() else { return Err(mismatch("a list", value.untagged())) };
                ensure!(items.len() == $count, Mismatch, "expected {} items, found {}", $count, items.len());
                Ok(($(item::<$type>($at, &items[$at])?,)+))
            }
        }
    )+};
}

from_list! {
    2: A 0, B 1;
    3: A 0, B 1, C 2;
    4: A 0, B 1, C 2, D 3;
}

fn entries<K: FromValue, V: FromValue, M: FromIterator<(K, V)>>(value: &Value) -> Result<M> {
    let Value::Map(map) = value.untagged() else { return Err(mismatch("a map", value.untagged())) };
    let entries = map.iter().filter(|(key, value)| !super::names::is_bookkeeping(key, value));
    entries.map(|(key, value)| Ok((under(key, &key.clone().into())?, item(key, value)?))).collect()
}

impl<K: FromValue + Ord, V: FromValue> FromValue for BTreeMap<K, V> {
    fn from_value(value: &Value) -> Result<Self> {
        entries(value)
    }
}

impl<K: FromValue + Eq + Hash, V: FromValue, S: BuildHasher + Default> FromValue
    for HashMap<K, V, S>
{
    fn from_value(value: &Value) -> Result<Self> {
        entries(value)
    }
}
