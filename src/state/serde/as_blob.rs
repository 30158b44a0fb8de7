//! `#[serde(with = "parablob::as_blob")]` stores a `Vec` of numbers as one blob, and not as a list.
//!
//! A state cannot borrow, so [`State::from_serde`](crate::State::from_serde) copies the numbers
//! once; a [`Blob`](crate::Blob) field is not copied. A load reads straight into the new `Vec`. It
//! takes a blob of any shape, or the list that the field was saved as before it had the attribute.

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::handoff;
use crate::blob::Blob;
use crate::flow::LazyBlob;
use crate::state::{FromValue, Value};
use crate::types::element::Element;

/// Writes the numbers as a blob with one axis.
pub fn serialize<T: Element, S: Serializer>(
    values: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let blob = Blob::from_slice([values.len()], values).map_err(ser::Error::custom)?;
    LazyBlob::detached(&blob).serialize(serializer)
}

/// Reads a blob of `T`, in row-major order.
pub fn deserialize<'de, T: Element + FromValue, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let value = match handoff::is_ours() {
        true => Value::deserialize(deserializer)?,
        false => LazyBlob::deserialize(deserializer)?.into(),
    };
    Vec::from_value(&value).map_err(handoff::failed)
}
