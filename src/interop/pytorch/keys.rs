//! The keys that a pickled dict's own keys become.

use crate::flow::LazyBlob;
use crate::interop::tags;
use crate::state::{Int, Key, Value};
use crate::types::dtype::DType;
use crate::types::numbers::widen;

/// The key that Python would find equal to this value, if there is one: a NumPy scalar equals its
/// number, for example.
pub(super) fn equal_key(value: &Value) -> Option<Key> {
    match value {
        Value::Tagged(tag, inner) if tag == tags::TUPLE || tag == tags::SIZE => equal_key(inner),
        Value::Tagged(tag, inner) if tag == tags::NUMPY_SCALAR => match &**inner {
            Value::Blob(blob) => number(blob),
            _ => None,
        },
        Value::List(items) => items.iter().map(equal_key).collect::<Option<_>>().map(Key::List),
        plain => plain.clone().try_into().ok(),
    }
}

/// A key to stand in for an object that was made from one plain value, as an enum's member or a
/// path is.
pub(super) fn stand_in_key(value: &Value) -> Option<Key> {
    match value.untagged() {
        Value::List(items) if items.len() == 1 => equal_key(&items[0]),
        other => equal_key(other),
    }
}

fn number(blob: &LazyBlob) -> Option<Key> {
    use DType::*;
    let bytes = blob.read().ok()?.cpu_data().ok()?.to_vec();
    let mut numbers = Vec::new();
    Some(match blob.dtype() {
        Bool => Key::Bool(bytes != [0]),
        I8 | I16 | I32 | I64 => Key::Int(Int::from_le_bytes(&bytes)),
        U8 | U16 | U32 | U64 => Key::Int(Int::from_le_bytes(&[&bytes[..], &[0]].concat())),
        dtype @ (F16 | F32 | F64) => {
            widen(dtype, &bytes, &mut numbers);
            Key::Float(*numbers.first()?)
        }
        _ => return None,
    })
}
