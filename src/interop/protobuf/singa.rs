//! Apache SINGA: a lone `BlobProto`, a checkpoint of `BlobProtos`, and a 1.x snapshot.

use std::io::Write;
use std::ops::Range;

use super::Signature;
use super::fields::{self, Field};
use super::repeated::{Repeated, Scalar};
use super::{check_size, expect_signature};
use crate::base::error::{IoContext, Result, ensure, err};
use crate::base::wire;
use crate::base::wire::{DELIMITED, FIXED32, VARINT};
use crate::blob::ProtoFields;
use crate::flow::LazyBlob;
use crate::format::WriteSettings;
use crate::interop::cursor::Cursor;
use crate::interop::flat::{Flat, write_values};
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::interop::import::Importer;
use crate::interop::{Format, Imported, Opening};
use crate::state::Map;
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(in crate::interop) const LONE_BLOB: Handler = Handler::new(
    KnownBy::Fields(Signature {
        allows: |tag| {
            matches!(
                tag,
                (1, VARINT | DELIMITED)
                    | (2, DELIMITED | FIXED32)
                    | (16 | 18, VARINT)
                    | (17, DELIMITED)
            )
        },
        needs_one_of: &[(1, VARINT), (2, DELIMITED), (2, FIXED32), (16, VARINT)],
    }),
    read_blob,
    Writing::Plain(write_blob),
);

pub(in crate::interop) const CHECKPOINT: Handler = Handler {
    holds_versions: true,
    ..Handler::new(
        KnownBy::Fields(Signature {
            allows: |tag| matches!(tag, (2 | 3, VARINT | DELIMITED) | (4 | 5, DELIMITED)),
            needs_one_of: &[(4, DELIMITED)],
        }),
        read_checkpoint,
        Writing::Plain(write_checkpoint),
    )
};

pub(in crate::interop) const SNAPSHOT: Handler = Handler::new(
    KnownBy::Contents(|probe| Ok(is_snapshot(&probe.head))),
    read_snapshot,
    Writing::No,
);

/// Field numbers of `BlobProtos`.
const VERSION: u64 = 3;
const NAME: u64 = 4;
const BLOB: u64 = 5;
/// The field of `BlobProto` that has the values.
const DATA: u64 = 2;

/// SINGA's `BlobProto`, with the fields that `Blob::to_proto` adds.
fn blob(
    cursor: &mut Cursor<'_>,
    importer: &mut Importer<'_>,
    name: &str,
    message: &Range<usize>,
) -> Result<LazyBlob> {
    let mut dims = Vec::new();
    let mut dtype = DType::F32;
    let mut raw_data = None;
    let mut version = None;
    fields::each(cursor, message, |cursor, number, field| {
        match (number, field) {
            (1, field) => fields::push_dims(cursor, field, &mut dims, &importer.limits)?,
            (16, Field::Varint(code)) => dtype = DType::from_code(code)?,
            (17, Field::Delimited(range)) => raw_data = Some(Repeated::raw(cursor.input, range)),
            (18, Field::Varint(zigzag)) => version = Some(wire::unzigzag(zigzag)),
            (DATA | 19.., _) => {}
            _ => {
                return Err(err!(
                    Foreign,
                    "this is not SINGA's BlobProto: its field {number} suggests Caffe's"
                ));
            }
        }
        Ok(())
    })?;
    let floats = Repeated::find(cursor, message, DATA, Scalar::Fixed(4))?;
    ensure!(
        floats.len == 0 || dtype == DType::F32 && raw_data.is_none(),
        Damaged,
        "a BlobProto of {dtype} has f32 data"
    );
    let mut blob = importer.blob(
        name,
        importer.form(dtype, &dims)?,
        raw_data.unwrap_or(floats).into_data()?,
    )?;
    blob.version = version;
    Ok(blob)
}

fn read_blob(opening: &Opening<'_>) -> Result<Imported> {
    expect_signature(opening, Format::SingaBlob)?;
    let mut importer = Importer::new(opening);
    let blob =
        blob(&mut Cursor::new(opening.input), &mut importer, "blob", &(0..opening.input.len()))?;
    Ok(importer.finish(blob))
}

fn read_checkpoint(opening: &Opening<'_>) -> Result<Imported> {
    expect_signature(opening, Format::SingaCheckpoint)?;
    let mut cursor = Cursor::new(opening.input);
    let mut importer = Importer::new(opening);
    let mut versions = Vec::new();
    let mut names = Vec::new();
    let mut blobs = Vec::new();
    let limits = importer.limits;
    fields::each(&mut cursor, &(0..opening.input.len()), |cursor, number, field| {
        match (number, field) {
            (VERSION, field) => fields::each_integer(cursor, field, |version| {
                versions.push(i64::from(version as i32));
                limits.check_entries(versions.len())
            })?,
            (NAME, Field::Delimited(range)) => names.push(range),
            (BLOB, Field::Delimited(range)) => blobs.push(range),
            _ => {}
        }
        limits.check_entries(names.len().max(blobs.len()))
    })?;
    let are_parallel = names.len() == blobs.len() && [0, names.len()].contains(&versions.len());
    ensure!(
        are_parallel,
        Damaged,
        "there are {} versions, {} names and {} blobs",
        versions.len(),
        names.len(),
        blobs.len()
    );
    let mut map = Map::new();
    for (at, (name, message)) in names.into_iter().zip(blobs).enumerate() {
        let name = cursor.text(name)?;
        let mut blob = blob(&mut cursor, &mut importer, &name, &message)
            .map_err(|error| error.in_blob(&name))?;
        blob.version = versions.get(at).copied();
        map.insert(name, blob)?;
    }
    importer.finish_nonempty(map, "SINGA's BlobProtos")
}

fn is_snapshot(head: &[u8]) -> bool {
    matches!(head, [b's', b'g', 0 | 1, 0, ..])
}

fn read_snapshot(opening: &Opening<'_>) -> Result<Imported> {
    let mut cursor = Cursor::new(opening.input);
    let mut importer = Importer::new(opening);
    let mut map = Map::new();
    // A length has 4 or 8 bytes, as the writer's `size_t` had. Zeros in its fifth to eighth bytes
    // mean 8, since no key or message starts with four zeros.
    let are_wide = cursor.peek(12)?.get(8..12) == Some(&[0; 4]);
    let stretch = |cursor: &mut Cursor<'_>| {
        let len = if are_wide { cursor.usize()? as u32 } else { cursor.u32()? };
        cursor.skip(len as usize)
    };
    while cursor.left() > 0 {
        let magic: [u8; 4] = cursor.array()?;
        ensure!(
            is_snapshot(&magic),
            Damaged,
            "no record of a SINGA snapshot starts at byte {}",
            cursor.position - 4
        );
        let name = if magic[2] == 1 {
            stretch(&mut cursor).and_then(|key| cursor.text(key))?
        } else {
            map.len().to_string()
        };
        let message = stretch(&mut cursor).map_err(|error| error.in_blob(&name))?;
        if name == "SINGA_VERSION" {
            map.insert(name, cursor.text(message.clone())?)?;
        } else {
            let blob = tensor(&mut cursor, &mut importer, &name, &message)
                .map_err(|error| error.in_blob(&name))?;
            map.insert(name, blob)?;
        }
        cursor.position = message.end;
    }
    importer.finish_nonempty(map, "a SINGA snapshot")
}

fn tensor(
    cursor: &mut Cursor<'_>,
    importer: &mut Importer<'_>,
    name: &str,
    message: &Range<usize>,
) -> Result<LazyBlob> {
    let mut dims = Vec::new();
    let mut code = 0;
    let mut strides = Vec::new();
    fields::each(cursor, message, |cursor, number, field| {
        match (number, field) {
            (1, field) => fields::push_dims(cursor, field, &mut dims, &importer.limits)?,
            (2, Field::Varint(value)) => code = value,
            (3, field) => fields::push_dims(cursor, field, &mut strides, &importer.limits)?,
            _ => {}
        }
        Ok(())
    })?;
    let (dtype, number, scalar) = match code {
        0 => (DType::F32, 4, Scalar::Fixed(4)),
        2 => (DType::I32, 6, Scalar::Varint(4)),
        4 => (DType::F64, 5, Scalar::Fixed(8)),
        _ => return Err(err!(Unsupported, "SINGA cannot have saved its element type {code}")),
    };
    let data = Repeated::find(cursor, message, number, scalar)?.into_data()?;
    // To SINGA, a tensor with no axes has no elements.
    let form = importer.form(dtype, if dims.is_empty() && data.len == 0 { &[0] } else { &dims })?;
    ensure!(
        data.len == form.bytes,
        Damaged,
        "{form} needs {} bytes of data, found {}",
        form.bytes,
        data.len
    );
    // Before 1.2, field 3 was a flag for a transposed matrix.
    let data = match (&dims[..], &strides[..]) {
        (&[rows, _], [1]) => data.strided(dtype.word_bytes(), 0, &dims, &[1, rows])?,
        (_, [_, _, ..]) => data.strided(dtype.word_bytes(), 0, &dims, &strides)?,
        _ => data,
    };
    importer.blob(name, form, data)
}

/// A `BlobProto` up to its values.
fn blob_head(form: &Form) -> Result<Vec<u8>> {
    ensure!(
        form.dtype == DType::F32,
        Unsupported,
        "SINGA's BlobProto holds only f32, not {}; cast it first",
        form.dtype
    );
    ensure!(
        form.dims.iter().all(|&dim| dim <= i32::MAX as usize),
        Unsupported,
        "SINGA cannot hold the shape of {form}"
    );
    let mut head = Vec::new();
    ProtoFields::put(&mut head, form);
    if form.bytes > 0 {
        wire::put_header(&mut head, DATA, form.bytes);
    }
    check_size(head.len() + form.bytes).map(|()| head)
}

fn write_blob(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    flat.only_blob()?;
    let heads = flat.each(|_, form| blob_head(form))?;
    write_values(&flat.blobs, out, settings, |out, at| out.write_all(&heads[at]).cannot("write"))
}

fn write_checkpoint(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    ensure!(!flat.blobs.is_empty(), Unsupported, "a SINGA checkpoint needs at least one blob");
    let heads = flat.each(|_, form| {
        let head = blob_head(form)?;
        let mut field = Vec::new();
        wire::put_header(&mut field, BLOB, head.len() + form.bytes);
        Ok([field, head].concat())
    })?;
    let mut lists = Vec::new();
    for (name, blob) in &flat.blobs {
        // SINGA would throw away the values of a blob whose version is below 0, and initialise it.
        let version = i32::try_from(blob.version().unwrap_or(0));
        let version = version
            .map_err(|_| err!(Unsupported, "SINGA's versions have 32 bits").in_blob(name))?;
        wire::put_varint_field(&mut lists, VERSION, i64::from(version) as u64);
    }
    flat.blobs.iter().for_each(|(name, _)| wire::put_bytes(&mut lists, NAME, name.as_bytes()));
    check_size(
        lists.len()
            + heads.iter().map(Vec::len).sum::<usize>()
            + crate::flow::total_bytes(&flat.blobs),
    )?;
    out.write_all(&lists).cannot("write")?;
    write_values(&flat.blobs, out, settings, |out, at| out.write_all(&heads[at]).cannot("write"))
}
