//! NumPy's `.npy` and `.npz`, which MXNet 2 also uses for its `.params`.

mod header;

use crate::backend::Input;
use std::io::Write;

use indexmap::IndexMap;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::detect::Probe;
pub(super) use header::parse_descriptor;
use header::{Elements, Header};

use super::archive::{self, Entry};
use super::flat::{Flat, write_values};
use super::import::{Importer, laid_out};
use super::readers::{Data, Sparse};
use super::{Imported, Opening};
use crate::base::error::{Error, ErrorKind, IoContext, Result, ensure, err};
use crate::format::WriteSettings;
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::state::{Map, Value};
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(super) const NPY: Handler = Handler::new(
    KnownBy::Contents(|probe| Ok(probe.head.starts_with(header::MAGIC))),
    read_npy,
    Writing::Plain(write_npy),
);

pub(super) const NPZ: Handler = Handler {
    compresses: true,
    ..Handler::new(KnownBy::Contents(is_npz), read_npz, Writing::Plain(write_npz))
};

fn is_npz(probe: &Probe<'_>) -> Result<bool> {
    Ok(probe.zip_names()?.is_some_and(|names| {
        let has_arrays = names.is_empty() || names.iter().any(|name| name.ends_with(".npy"));
        has_arrays && super::pytorch::top_folder(names.iter()).is_none()
    }))
}

/// An array as it lies in its file.
struct Array {
    form: Form,
    /// The values in row-major order.
    data: Data,
    is_column_major: bool,
}

impl Array {
    fn into_value(self, importer: &mut Importer<'_>, name: &str) -> Result<Value> {
        let strides = self.is_column_major.then(|| column_major(&self.form));
        let blob = importer.blob(name, self.form, self.data)?;
        let blob = strides.iter().fold(blob, |blob, strides| laid_out(blob, strides));
        Ok(Value::tagged(super::tags::NDARRAY, blob))
    }
}

fn column_major(form: &Form) -> Vec<usize> {
    let next = |stride: &mut usize, &dim: &usize| Some(std::mem::replace(stride, *stride * dim));
    form.dims.iter().scan(1, next).collect()
}

/// Puts column-major values in row-major order.
fn from_column_major(data: Data, form: &Form) -> Result<Data> {
    ensure!(
        data.len == form.bytes,
        Damaged,
        "{form} needs {} bytes of data, found {}",
        form.bytes,
        data.len
    );
    data.strided(form.dtype.bits() / 8, 0, &form.dims, &column_major(form))
}

/// From a file's first bytes: its header, and where that ends.
fn header(head: impl Fn(usize) -> Result<Vec<u8>>) -> Result<(Header, usize)> {
    let literal = header::literal_range(&head(header::PREAMBLE_BYTES)?)?;
    let head = head(literal.end)?;
    let text =
        head.get(literal.clone()).ok_or_else(|| err!(Truncated, "the .npy header is cut short"))?;
    Ok((header::parse(text)?, literal.end))
}

/// One array, from its header and a way to get what follows that.
fn array(
    importer: &mut Importer<'_>,
    header: &Header,
    rest: impl FnOnce(&Form) -> Result<Data>,
) -> Result<Array> {
    let dtype = match header.elements {
        Elements::Numbers(dtype) => dtype,
        Elements::Void => {
            importer.warn(
                "elements of two bytes with no type are read as bf16, which NumPy saves so".into(),
            );
            DType::BF16
        }
        Elements::Objects => return Err(err!(Unsupported, "it is an array of objects")),
    };
    let form = importer.form(dtype, &header.dims)?;
    let data = rest(&form)?;
    let data = if header.is_column_major { from_column_major(data, &form)? } else { data };
    let data = data.swapped_if(header.is_big_endian, dtype);
    Ok(Array { form, data, is_column_major: header.is_column_major })
}

fn objects(
    importer: &mut Importer<'_>,
    file: &Input,
    header: &Header,
    start: usize,
) -> Result<Value> {
    if header.dims.len() > 1 {
        importer.warn(format!(
            "an array of objects of the shape {:?} is read as one list",
            header.dims
        ));
    }
    let pickled = file.window(start, file.len().saturating_sub(start))?;
    super::pytorch::plain::objects(&pickled, importer, header.dims.is_empty())
}

fn read_npy(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let input = opening.input;
    let (header, start) = header(|len| input.read_vec(0, len.min(input.len())))?;
    if header.elements == Elements::Objects {
        let root = objects(&mut importer, input, &header, start)?;
        return Ok(importer.finish(root));
    }
    let array = array(&mut importer, &header, |form| Data::raw(input, start, form.bytes))?;
    if let extra @ 1.. = input.len() - start - array.form.bytes {
        importer.warn(format!("{extra} bytes follow the array, and are not read"));
    }
    let root = array.into_value(&mut importer, "blob")?;
    Ok(importer.finish(root))
}

fn entry_array(importer: &mut Importer<'_>, entry: &Entry) -> Result<Array> {
    let (header, start) = header(|len| entry.head(len))?;
    array(importer, &header, |_| Ok(entry.data(start)))
}

fn entry_value(importer: &mut Importer<'_>, name: &str, entry: &Entry) -> Result<Value> {
    let (header, start) = header(|len| entry.head(len))?;
    if header.elements != Elements::Objects {
        return array(importer, &header, |_| Ok(entry.data(start)))?.into_value(importer, name);
    }
    // A CRC is checked by reading all of an entry's values, and a pickle is not read that way. So
    // it is checked here.
    entry.data(0).reader.check_whole()?;
    let file = entry.open(importer)?;
    // The CRC has passed, so a pickle that we cannot read is no damage. It becomes `Unsupported`,
    // which costs only this entry and not the whole archive.
    objects(importer, &file, &header, start).map_err(|error| {
        if error.is_damage() || error.kind() == ErrorKind::Limit {
            error.with_kind(ErrorKind::Unsupported)
        } else {
            error
        }
    })
}

pub(super) fn read_npz(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let entries = archive::entries(&mut importer, opening.settings.verify)?;
    let mut root = Map::new();
    for (file, entry) in &entries {
        let name = file.strip_suffix(".npy").unwrap_or(file);
        let is_sparse = |folder: &str| {
            ["format", "shape", "indices"]
                .iter()
                .all(|part| entries.contains_key(&format!("{folder}/{part}.npy")))
        };
        let (name, found) = match name.rsplit_once('/') {
            Some((folder, "data")) if is_sparse(folder) => {
                let array = sparse(&mut importer, &entries, folder);
                (folder, array.and_then(|array| array.into_value(&mut importer, folder)))
            }
            Some((folder, "format" | "shape" | "indices" | "indptr")) if is_sparse(folder) => {
                continue;
            }
            _ => (name, entry_value(&mut importer, name, entry)),
        };
        let value = match found {
            Ok(value) => value,
            // A header that we cannot use may be a damaged one, so the CRC is checked before the
            // entry is passed over as unsupported.
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Foreign) => {
                entry.data(0).reader.check_whole().map_err(|error| error.in_blob(name))?;
                // The stand-in's text has the CRC, so that `diff` tells two such entries apart.
                importer.unreadable(name, format!("{error} (CRC {:08x})", entry.crc.unwrap_or(0)))
            }
            Err(error) => return Err(error.in_blob(name)),
        };
        root.insert(name, value)?;
    }
    Ok(Imported { has_checksums: true, ..importer.finish(root) })
}

/// A folder of arrays, as MXNet 2 writes a sparse one.
fn sparse(
    importer: &mut Importer<'_>,
    entries: &IndexMap<String, Entry>,
    folder: &str,
) -> Result<Array> {
    let mut part = |part: &str| {
        let found =
            entries.get(&format!("{folder}/{part}.npy")).map(|entry| entry_array(importer, entry));
        found.transpose().map(|array| array.map(|array| (array.form.dtype, array.data)))
    };
    let row_pointers = part("indptr")?;
    let mut required =
        |name| part(name)?.ok_or_else(|| err!(Damaged, "a sparse array has no {name}"));
    let (dtype, values) = required("data")?;
    let (shape_type, shape) = required("shape")?;
    let indices = required("indices")?;
    ensure!(shape_type == DType::I64, Unsupported, "the shape of a sparse array is {shape_type}");
    importer.limits.check_rank(shape.len / 8)?;
    let dims: Vec<_> = shape
        .read(0..shape.len)?
        .as_chunks()
        .0
        .iter()
        .map(|&dim| usize::from_le_bytes(dim))
        .collect();
    let form = importer.form(dtype, &dims)?;
    let data = Sparse { form: form.clone(), values, indices, row_pointers }.into_dense(importer)?;
    Ok(Array { form, data, is_column_major: false })
}

fn write_npy(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    let (name, blob) = flat.only_blob()?;
    out.write_all(&header::encode(&blob.form).map_err(|error| error.in_blob(name))?)
        .cannot("write")?;
    write_values(&flat.blobs, out, settings, |_, _| Ok(()))
}

fn write_npz(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    let headers = flat.each(|name, form| {
        let stays_inside =
            crate::backend::confined(&format!("{name}.npy")).is_ok() && name.len() < 65_000;
        ensure!(
            stays_inside,
            Unsupported,
            "this name cannot be that of a file in an archive; rename it"
        );
        header::encode(form)
    })?;
    let failed = |error| Error::io("write", std::io::Error::from(error));
    let method =
        if settings.compress { CompressionMethod::DEFLATE } else { CompressionMethod::STORE };
    let mut archive = ZipWriter::new_stream(out);
    write_values(&flat.blobs, &mut archive, settings, |archive, at| {
        let (name, blob) = &flat.blobs[at];
        let options = SimpleFileOptions::default()
            .compression_method(method)
            .large_file(blob.size() >= 1 << 31);
        archive.start_file(format!("{name}.npy"), options).map_err(failed)?;
        archive.write_all(&headers[at]).cannot("write")
    })?;
    archive.finish().map(drop).map_err(failed)
}
