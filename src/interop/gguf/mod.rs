//! GGUF: typed metadata, a table of tensors, and their aligned values.

mod blocks;
mod header;
mod kinds;

use kinds::Quantization;

use super::handler::{Handler, KnownBy};
use super::import::Importer;
use super::readers::Data;
use super::{Imported, Opening};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::state::{Map, Value};
use crate::types::dtype::DType;
use header::{Header, Tensor};

pub(super) const HANDLER: Handler =
    Handler::of_trees(KnownBy::Contents(|probe| Ok(probe.head.starts_with(header::MAGIC))), read);

/// The stem of a split file's name: `model` for `model-00002-of-00003.gguf`.
pub(crate) fn split_stem(name: &str) -> Option<&str> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    [number, count]
        .iter()
        .all(|digits| digits.len() == 5 && digits.parse::<u32>().is_ok())
        .then_some(stem)
}

fn tensor(
    importer: &mut Importer<'_>,
    input: &Input,
    header: &Header,
    tensor: &Tensor,
) -> Result<Value> {
    let Tensor { name, dims, kind, offset } = tensor;
    let start = header.data_start.saturating_add(*offset);
    if let Some(dtype) = kinds::plain(*kind) {
        let form = importer.form(dtype, dims)?;
        let data = Data::raw(input, start, form.bytes)?.swapped_if(header.is_big_endian, dtype);
        return importer.blob(name, form, data).map(Value::from);
    }
    ensure!(!header.is_big_endian, Unsupported, "it is quantized, and the file is big-endian");
    let kind = Quantization::numbered(*kind);
    let stored = match kind.stored_shape(dims)? {
        Some(stored) => stored,
        // All that is known of a newer type is where the next tensor starts.
        None => {
            let later = header.starts.range(offset.saturating_add(1)..).next();
            let end = later.map_or(input.len(), |next| header.data_start.saturating_add(*next));
            importer.warn(format!(
                "the type {} is unknown; such tensors are kept as plain bytes",
                kind.name()
            ));
            vec![end.saturating_sub(start)]
        }
    };
    let form = importer.form(DType::U8, &stored)?;
    let data = Data::raw(input, start, form.bytes)?;
    Ok(Value::tagged(kind.tag(), importer.blob(name, form, data)?))
}

fn add_tensors(
    importer: &mut Importer<'_>,
    input: &Input,
    header: &Header,
    root: &mut Map,
) -> Result<()> {
    let mut total = 0usize;
    for each in &header.tensors {
        let value = tensor(importer, input, header, each)
            .map_err(|error| input.add_location(error).in_blob(&each.name))?;
        if let Value::Blob(blob) = value.untagged() {
            total = total.saturating_add(blob.size());
        }
        root.insert(&each.name, value)?;
    }
    // Tensors that overlap can describe far more bytes than the file has, so the excess counts
    // toward the limit on expansion.
    importer.expand(total.saturating_sub(input.len()))
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let mut header = header::read(opening.input, &importer.limits)?;
    let mut root = Map::new();
    let count = header.count("split.count").unwrap_or(0);
    if count < 2 {
        add_tensors(&mut importer, opening.input, &header, &mut root)?;
    } else {
        let name = opening.input.path().file_name().unwrap_or_default().to_string_lossy();
        let stem = split_stem(&name).ok_or_else(|| {
            err!(NotFound, "it is one of {count} files, which must be named as in model-00001-of-{count:05}.gguf")
        })?;
        for at in 0..count {
            let input =
                opening.open_sibling(&format!("{stem}-{:05}-of-{count:05}.gguf", at + 1))?;
            let part = header::read(&input, &importer.limits)
                .map_err(|error| input.add_location(error))?;
            let total = |header: &Header| header.count("split.tensors.count");
            if part.count("split.no") != Some(at) || total(&part) != total(&header) {
                return Err(input.add_location(err!(
                    Damaged,
                    "this is not part {} of the same model",
                    at + 1
                )));
            }
            add_tensors(&mut importer, &input, &part, &mut root)?;
            if at == 0 {
                header = part;
            }
        }
        let expected = header.count("split.tensors.count").unwrap_or(root.len());
        ensure!(
            root.len() == expected,
            Damaged,
            "the files hold {} tensors of {expected}",
            root.len()
        );
    }
    // The `split.` keys describe the files, and the state is the whole model, so they are left out.
    for (key, value) in
        header.metadata.into_entries().filter(|(key, _)| !key.to_string().starts_with("split."))
    {
        root.insert(key, value)?;
    }
    Ok(importer.finish(root))
}
