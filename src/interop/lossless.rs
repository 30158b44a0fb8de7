//! Whether a state would come back from another format as it is.

use std::borrow::Cow;

use super::{Flat, Format, safetensors, tags};
use crate::base::error::{Result, ensure, err};
use crate::base::listing::some_of;
use crate::flow::distinct;
use crate::format::WriteSettings;
use crate::state::{Key, State, Value};

/// The state to give to the format's writer. `Unsupported` says what would be lost; the writer
/// may still refuse a type or a name.
pub(crate) fn without_loss<'a>(
    state: &'a State,
    format: Format,
    settings: &WriteSettings,
) -> Result<Cow<'a, State>> {
    ensure!(format.can_be_written(), Unsupported, "parablob does not write it from a state alone");
    let flat = Flat::new(state, settings).map_err(|cause| err!(Unsupported, "{cause}"))?;
    let left_out = flat.left_out(format);
    ensure!(left_out.is_empty(), Unsupported, "it cannot hold {}", some_of(&left_out));
    let storages = distinct(flat.blobs.clone()).0.len();
    ensure!(storages == flat.blobs.len(), Unsupported, "it cannot hold ties");
    let values = match format {
        Format::Npy | Format::SingaBlob | Format::CaffeBlob => vec![state.root()],
        _ => named_values(state.root(), format)?,
    };
    let are_bare = values.iter().all(|value| matches!(value, Value::Blob(_)));
    let are_arrays = values.iter().all(|value| is_array(value));
    let has_mark = state.metadata().contains_key(safetensors::ARRAYS);
    match format {
        Format::Npy | Format::Npz => {
            ensure!(are_arrays, Unsupported, "it holds only NumPy arrays, with no nesting");
        }
        Format::Safetensors if has_mark => {
            return Err(err!(Unsupported, "the metadata {} is reserved", safetensors::ARRAYS));
        }
        Format::Safetensors if are_arrays && !are_bare => {
            let mut marked = state.clone();
            marked.metadata_mut().insert(safetensors::ARRAYS.into(), "numpy".into());
            return Ok(Cow::Owned(marked));
        }
        _ => {
            ensure!(
                are_bare,
                Unsupported,
                "it holds only plain tensors of one kind, with no nesting"
            );
            // A protobuf message has no magic, so it is known by its values.
            let is_known = matches!(format, Format::Safetensors | Format::Mxnet)
                || flat.blobs.iter().any(|(_, blob)| blob.size() > 0);
            ensure!(is_known, Unsupported, "it cannot be empty");
        }
    }
    Ok(Cow::Borrowed(state))
}

fn is_array(value: &Value) -> bool {
    matches!(value, Value::Tagged(tag, inner) if tag == tags::NDARRAY && matches!(**inner, Value::Blob(_)))
}

/// The values of a map with string keys. PyTorch's state dict is one to safetensors: a module
/// loads the same from a plain dict, with no `_metadata`.
fn named_values(root: &Value, format: Format) -> Result<Vec<&Value>> {
    let (root, is_state_dict) = match root {
        Value::Tagged(tag, inner) if tag == tags::ORDERED_DICT && format == Format::Safetensors => {
            (&**inner, true)
        }
        other => (other, false),
    };
    let Value::Map(map) = root else {
        return Err(err!(Unsupported, "it holds a plain map, and this is {}", root.description()));
    };
    let mut values = Vec::with_capacity(map.len());
    for (key, value) in map.iter() {
        let Key::Str(name) = key else {
            return Err(err!(Unsupported, "its keys are strings, and {key} is not one"));
        };
        let is_bookkeeping = is_state_dict
            && name == "_metadata"
            && matches!(value, Value::Tagged(tag, _) if tag == tags::ATTRIBUTE)
            && State::from_root(value.clone()).blobs().is_empty();
        values.extend((!is_bookkeeping).then_some(value));
    }
    Ok(values)
}
