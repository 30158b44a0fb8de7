//! Whether a format holds all of a state, as a save needs.

use super::handler::Writing;
use super::{Flat, Format, tags};
use crate::base::error::{Result, ensure, err};
use crate::base::listing::some_of;
use crate::flow::distinct;
use crate::format::{WriteSettings, check_limits};
use crate::state::{Key, State, Value};

/// Fails with `Unsupported` if the format would lose part of the state, and says which. The
/// format's writer may still refuse a type or a name.
pub(crate) fn expect_no_loss(
    state: &State,
    format: Format,
    settings: &WriteSettings,
) -> Result<()> {
    check_limits(state, &settings.limits)?;
    if matches!(format.handler().write, Writing::AnyState(_)) {
        return Ok(());
    }
    expect_flat(state, format, settings).map_err(|cause| {
        err!(
            Unsupported,
            "{format} cannot hold all of this state: {cause}; end the name in .pblob, .safetensors or .pt, or name the format to leave the rest out"
        )
    })
}

/// Whether an export in this format loses the state's nesting or its ties.
pub(crate) fn is_flattened_by(format: Format, state: &State, settings: &WriteSettings) -> bool {
    !matches!(format, Format::Pblob | Format::Pytorch)
        && expect_flat(state, format, settings).is_err()
}

fn expect_flat(state: &State, format: Format, settings: &WriteSettings) -> Result<()> {
    let flat = Flat::new(state, settings)?;
    let left_out = flat.left_out(format);
    ensure!(left_out.is_empty(), Unsupported, "it has no place for {}", some_of(&left_out));
    let storages = distinct(flat.blobs.clone()).0.len();
    ensure!(storages == flat.blobs.len(), Unsupported, "it has no ties");
    let values = match (format, state.root()) {
        (Format::Npy | Format::SingaBlob | Format::CaffeBlob, root) => vec![root],
        (_, Value::Map(map)) => {
            if let Some((key, _)) = map.iter().find(|(key, _)| !matches!(key, Key::Str(_))) {
                return Err(err!(Unsupported, "its keys are strings, and {key} is not one"));
            }
            map.iter().map(|(_, value)| value).collect()
        }
        (_, root) => {
            return Err(err!(
                Unsupported,
                "it holds a plain map, and this is {}",
                root.description()
            ));
        }
    };
    ensure!(values.into_iter().all(is_array), Unsupported, "it holds only arrays, with no nesting");
    // The protobuf formats have no magic, and are recognised by their values. A file with none
    // could not be opened again.
    let is_known = matches!(format, Format::Npy | Format::Npz | Format::Mxnet)
        || flat.blobs.iter().any(|(_, blob)| blob.size() > 0);
    ensure!(is_known, Unsupported, "it cannot be empty");
    Ok(())
}

fn is_array(value: &Value) -> bool {
    match value {
        Value::Tagged(tag, inner) => tag == tags::NDARRAY && matches!(**inner, Value::Blob(_)),
        other => matches!(other, Value::Blob(_)),
    }
}
