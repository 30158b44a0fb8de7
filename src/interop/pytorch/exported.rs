//! The `.pt2` archives of `torch.export`, of which the state dicts are read.

use indexmap::IndexMap;
use serde::Deserialize;

use super::read_other;
use super::views::View;
use super::zipped::{Archive, folder_of};
use crate::base::error::{Result, ensure, err};
use crate::interop::archive::{self, Entry};
use crate::interop::detect::Probe;
use crate::interop::handler::{Handler, KnownBy};
use crate::interop::import::Importer;
use crate::interop::{Imported, Opening};
use crate::state::{Map, State, Value};
use crate::types::dtype::DType::{self, *};

pub(in crate::interop) const HANDLER: Handler = Handler::of_trees(KnownBy::Contents(is_own), read);

const LANDMARK: &str = "archive_format";

/// Up to torch 2.7. The first versions named it as JSON, which it never was.
fn is_old_state_dict(name: &str) -> bool {
    matches!(name, "serialized_state_dict.pt" | "serialized_state_dict.json")
}

fn is_own(probe: &Probe<'_>) -> Result<bool> {
    let names = probe.zip_names()?.unwrap_or_default();
    Ok(folder_of(LANDMARK, names.iter()).is_some()
        || names.iter().any(|name| is_old_state_dict(name)))
}

#[derive(Deserialize)]
struct Config {
    config: IndexMap<String, Payload>,
}

#[derive(Deserialize)]
struct Payload {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<TensorForm>,
}

#[derive(Deserialize)]
struct TensorForm {
    dtype: u32,
    sizes: Vec<Size>,
    strides: Vec<Size>,
    storage_offset: Size,
}

#[derive(Deserialize)]
struct Size {
    as_int: usize,
}

/// By the numbers of the export's schema, which are not those of torch's own enum.
fn dtype(number: u32) -> Result<DType> {
    const FROM_1: [DType; 8] = [U8, I8, I16, I32, I64, F16, F32, F64];
    const FROM_10: [DType; 4] = [C64, C128, Bool, BF16];
    const FROM_28: [DType; 8] = [U16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, U32, U64];
    match number as usize {
        at @ 1..=8 => Ok(FROM_1[at - 1]),
        at @ 10..=13 => Ok(FROM_10[at - 10]),
        at @ 28..=35 => Ok(FROM_28[at - 28]),
        _ => Err(err!(Unsupported, "the element type {number} is unknown")),
    }
}

fn saved(
    opening: &Opening<'_>,
    importer: &mut Importer<'_>,
    name: &str,
    entry: &Entry,
) -> Result<Value> {
    let imported =
        read_other(opening, &entry.open(importer)?).map_err(|error| error.context(name))?;
    Ok(importer.adopt(name, imported).into())
}

/// The tensors of each model, from the folder of the weights or that of the constants.
fn models(
    opening: &Opening<'_>,
    importer: &mut Importer<'_>,
    archive: &Archive,
    kind: &str,
) -> Result<Map> {
    let folder = format!("data/{kind}");
    let mut views = archive.storages(&folder, &importer.limits)?;
    let mut models = Map::new();
    for (path, entry) in &archive.entries {
        let Some(file) = path.strip_prefix(&folder).and_then(|rest| rest.strip_prefix('/')) else {
            continue;
        };
        // Torch 2.8.
        if let Some(model) = file.strip_suffix(".pt") {
            models.insert(model, saved(opening, importer, path, entry)?)?;
        }
        let Some(model) = file.strip_suffix(&format!("_{kind}_config.json")) else { continue };
        let Config { config } = serde_json::from_slice(&archive.read(path, &importer.limits)?)
            .map_err(|cause| err!(Damaged, "{path} is not valid: {cause}"))?;
        let mut tensors = Map::new();
        for (name, Payload { path_name, use_pickle, tensor_meta }) in config {
            let value = || match tensor_meta {
                None => Ok(importer.unreadable(&name, "it is an object, and no tensor")),
                Some(_) if use_pickle => saved(
                    opening,
                    importer,
                    &path_name,
                    archive.entry(&format!("{folder}/{path_name}"))?,
                ),
                Some(TensorForm { dtype: number, sizes, strides, storage_offset }) => {
                    ensure!(
                        sizes.len() == strides.len(),
                        Damaged,
                        "its strides do not fit its shape"
                    );
                    let axes = sizes
                        .iter()
                        .zip(&strides)
                        .map(|(size, stride)| (size.as_int, stride.as_int));
                    let view = View {
                        key: path_name,
                        dtype: dtype(number)?,
                        offset: storage_offset.as_int,
                        axes: axes.collect(),
                        signs: [false; 2],
                    };
                    views.blob(importer, &name, view).map(Value::from)
                }
            };
            tensors.insert(&name, value().map_err(|error| error.in_blob(&name))?)?;
        }
        models.insert(model, tensors)?;
    }
    Ok(models)
}

/// Most archives hold one model, whose name says nothing.
fn unwrapped(models: Map) -> Value {
    match models.len() {
        1 => models.into_entries().next().expect("there is one").1,
        _ => models.into(),
    }
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let verify = opening.settings.verify;
    let (weights, constants, has_checksums) =
        if archive::names(opening.input)?.iter().any(|name| is_old_state_dict(name)) {
            let entries = archive::entries(&mut importer, verify)?;
            let mut part = |stem: &str| match entries
                .iter()
                .find(|(name, entry)| name.starts_with(stem) && entry.len > 0)
            {
                Some((name, entry)) => saved(opening, &mut importer, name, entry),
                None => Ok(Map::new().into()),
            };
            (part("serialized_state_dict.")?, part("serialized_constants.")?, true)
        } else {
            let archive = Archive::open(&mut importer, verify, LANDMARK)?;
            let weights = models(opening, &mut importer, &archive, "weights")?;
            ensure!(
                !weights.is_empty(),
                Unsupported,
                "the archive holds compiled code, and no exported program's weights"
            );
            let constants = models(opening, &mut importer, &archive, "constants")?;
            (unwrapped(weights), unwrapped(constants), archive.has_checksums)
        };
    let constants = State::from_root(constants);
    let names: Vec<_> = constants.blobs().into_iter().map(|(name, _)| name).collect();
    importer.warn_of_unlisted("the program's constants", &names);
    let state = State::from_root(weights).with_unlisted(constants.into());
    Ok(Imported { has_checksums, ..importer.finish_with(state) })
}
