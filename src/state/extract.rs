//! Rust values out of a state tree.

use super::{Int, State, Value};
use crate::base::error::{Error, Result, err};
use crate::blob::{AnyBlob, Blob, expect_dtype};
use crate::flow::LazyBlob;
use crate::types::element::Element;

/// A type that [`State::get`] can return. Implement it for your own types.
pub trait FromValue: Sized {
    /// Converts a value, or fails with [`Mismatch`](crate::ErrorKind::Mismatch).
    fn from_value(value: &Value) -> Result<Self>;
}

fn mismatch(expected: &str, found: &Value) -> Error {
    err!(Mismatch, "expected {expected}, found {}", found.description())
}

macro_rules! from_variant {
    ($($type:ty: $variant:ident, $description:literal;)+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self> {
                match value.untagged() {
                    Value::$variant(inner) => Ok(inner.to_owned()),
                    other => Err(mismatch($description, other)),
                }
            }
        }
    )+};
}

from_variant! {
    bool: Bool, "a bool";
    Int: Int, "an integer";
    f64: Float, "a float";
    String: Str, "a string";
    LazyBlob: Blob, "a blob";
}

macro_rules! from_int {
    ($($type:ty),+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self> {
                let int = Int::from_value(value)?;
                int.to().ok_or_else(|| err!(Mismatch, "{int} does not fit in {}", stringify!($type)))
            }
        }
    )+};
}

from_int!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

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
}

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
        expect_dtype(T::DTYPE, blob.dtype()).map_err(|error| blob.locate(error))?;
        blob.read()?.into_typed()
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Result<Self> {
        if matches!(value, Value::Null) { Ok(None) } else { T::from_value(value).map(Some) }
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    /// The items of a list, the value of each rank, or the bytes of a byte string.
    fn from_value(value: &Value) -> Result<Self> {
        match value.untagged() {
            Value::List(items) | Value::PerRank(items) => items.iter().map(T::from_value).collect(),
            Value::Bytes(bytes) => bytes.iter().map(|&byte| T::from_value(&byte.into())).collect(),
            other => Err(mismatch("a list", other)),
        }
    }
}
