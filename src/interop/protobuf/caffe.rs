//! Caffe: `.caffemodel`, `.binaryproto` and `.solverstate`, with NVCaffe's raw data.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;

use super::Signature;
use super::fields::{self, Field};
use super::repeated::{Repeated, Scalar};
use super::{check_size, expect_signature};
use crate::backend::Input;
use crate::base::error::{IoContext, Result, ensure, err};
use crate::base::wire;
use crate::base::wire::{DELIMITED, FIXED32, FIXED64, VARINT};
use crate::flow::LazyBlob;
use crate::format::WriteSettings;
use crate::interop::cursor::Cursor;
use crate::interop::flat::{Flat, write_values};
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::interop::import::Importer;
use crate::interop::{Format, Imported, Opening};
use crate::state::{Map, Value};
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(in crate::interop) const BLOB: Handler = Handler::new(
    KnownBy::Fields(Signature {
        allows: |tag| {
            matches!(
                tag,
                (1..=5 | 10 | 11, VARINT)
                    | (5..=9 | 12 | 13, DELIMITED)
                    | (5 | 6, FIXED32)
                    | (8 | 9, FIXED64)
            )
        },
        needs_one_of: &[
            (5, DELIMITED),
            (5, FIXED32),
            (6, DELIMITED),
            (7, DELIMITED),
            (8, DELIMITED),
            (8, FIXED64),
            (12, DELIMITED),
        ],
    }),
    read_blob,
    Writing::Plain(write_blob),
);

pub(in crate::interop) const MODEL: Handler = Handler::new(
    KnownBy::Fields(Signature {
        allows: |tag| matches!(tag, (1..=4 | 6 | 8, DELIMITED) | (4 | 5 | 7, VARINT) | (9.., _)),
        needs_one_of: &[(2, DELIMITED), (100, DELIMITED)],
    }),
    read_model,
    Writing::FromTemplate(write_model),
);

pub(in crate::interop) const SOLVER: Handler = Handler {
    holds_plain_values: true,
    ..Handler::new(
        KnownBy::Fields(Signature {
            allows: |tag| matches!(tag, (1 | 4, VARINT) | (2 | 3, DELIMITED)),
            needs_one_of: &[(3, DELIMITED)],
        }),
        read_solver,
        Writing::No,
    )
};

/// Field numbers of `BlobProto`.
const DATA: u64 = 5;
const SHAPE: u64 = 7;
const DOUBLE_DATA: u64 = 8;

/// A blob, and where its values lie if they do so in one stretch.
type Located = (LazyBlob, Option<Range<usize>>);

fn blob(
    cursor: &mut Cursor<'_>,
    importer: &mut Importer<'_>,
    name: &str,
    message: &Range<usize>,
) -> Result<Located> {
    let mut parse = || -> Result<Located> {
        let mut four_axes = None;
        let mut dims = Vec::new();
        let mut raw_type = None;
        let mut raw_data = None;
        fields::each(cursor, message, |cursor, number, field| {
            match (number, field) {
                (1..=4, Field::Varint(dim)) => {
                    four_axes.get_or_insert([0; 4])[number as usize - 1] = dim as usize
                }
                (1..=4, _) => {
                    return Err(err!(
                        Foreign,
                        "this is not Caffe's BlobProto: its field {number} suggests SINGA's"
                    ));
                }
                (DATA, Field::Varint(_)) => {
                    return Err(err!(
                        Unsupported,
                        "this is the five-axis blob of the C3D fork of Caffe"
                    ));
                }
                (6 | 9 | 13, _) => {
                    importer.warn("the gradients (diff) that the file holds are not read".into())
                }
                (SHAPE, Field::Delimited(shape)) => {
                    fields::each(cursor, &shape, |cursor, number, field| match number {
                        1 => fields::push_dims(cursor, field, &mut dims, &importer.limits),
                        _ => Ok(()),
                    })?
                }
                (10, Field::Varint(code)) => {
                    raw_type = [DType::F64, DType::F32, DType::F16].get(code as usize).copied()
                }
                (12, Field::Delimited(range)) => {
                    raw_data = Some(Repeated::raw(cursor.input, range))
                }
                _ => {}
            }
            Ok(())
        })?;
        let doubles = Repeated::find(cursor, message, DOUBLE_DATA, Scalar::Fixed(8))?;
        let floats = Repeated::find(cursor, message, DATA, Scalar::Fixed(4))?;
        let (dtype, values) = match raw_data {
            _ if doubles.len > 0 => (DType::F64, doubles),
            Some(raw) if floats.len == 0 => (
                raw_type.ok_or_else(|| {
                    err!(Unsupported, "NVCaffe's raw data is not of a float type")
                })?,
                raw,
            ),
            _ => (DType::F32, floats),
        };
        let form = importer.form(dtype, four_axes.as_ref().map_or(&dims[..], |dims| dims))?;
        let stretch = values.stretch.clone();
        Ok((importer.blob(name, form, values.into_data()?)?, stretch))
    };
    parse().map_err(|error| error.in_blob(name))
}

fn read_blob(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    expect_signature(opening, Format::CaffeBlob)?;
    let (blob, _) =
        blob(&mut Cursor::new(opening.input), &mut importer, "blob", &(0..opening.input.len()))?;
    Ok(importer.finish(blob))
}

fn model_blobs(
    opening: &Opening<'_>,
    importer: &mut Importer<'_>,
) -> Result<Vec<(String, Located)>> {
    expect_signature(opening, Format::CaffeModel)?;
    let mut found = Vec::<(String, Located)>::new();
    let mut layer =
        |cursor: &mut Cursor<'_>, message: &Range<usize>, name_field: u64, blobs_field: u64| {
            let layer = fields::text(cursor, message, name_field)?;
            let first = found.len();
            fields::each_delimited(cursor, message, blobs_field, |cursor, message| {
                let name = format!("{layer}.{}", found.len() - first);
                blob(cursor, importer, &name, &message).map(|blob| found.push((name, blob)))
            })
        };
    fields::each(
        &mut Cursor::new(opening.input),
        &(0..opening.input.len()),
        |cursor, number, field| match (number, field) {
            (100, Field::Delimited(current)) => layer(cursor, &current, 1, 7),
            (2, Field::Delimited(v1)) => {
                layer(cursor, &v1, 4, 6)?;
                fields::each_delimited(cursor, &v1, 1, |cursor, v0| layer(cursor, &v0, 1, 50))
            }
            _ => Ok(()),
        },
    )?;
    Ok(found)
}

fn read_model(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let mut map = Map::new();
    model_blobs(opening, &mut importer)?
        .into_iter()
        .try_for_each(|(name, (blob, _))| map.insert(name, blob))?;
    importer.finish_nonempty(map, "a .caffemodel")
}

fn read_solver(opening: &Opening<'_>) -> Result<Imported> {
    expect_signature(opening, Format::CaffeSolver)?;
    let mut importer = Importer::new(opening);
    let mut map = Map::new();
    let mut history = Vec::<Value>::new();
    fields::each(
        &mut Cursor::new(opening.input),
        &(0..opening.input.len()),
        |cursor, number, field| match (number, field) {
            (1, Field::Varint(value)) => map.insert("iter", value as i32),
            (2, Field::Delimited(path)) => map.insert("learned_net", cursor.text(path)?),
            (3, Field::Delimited(message)) => {
                blob(cursor, &mut importer, &format!("history.{}", history.len()), &message)
                    .map(|(blob, _)| history.push(blob.into()))
            }
            (4, Field::Varint(value)) => map.insert("current_step", value as i32),
            _ => Ok(()),
        },
    )?;
    map.insert("history", history)?;
    importer.finish_nonempty(map, "a .solverstate")
}

fn write_blob(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    let (name, LazyBlob { form, .. }) = flat.only_blob()?;
    let mut head = Vec::new();
    let mut dims = Vec::new();
    let mut shape = Vec::new();
    let mut tail = Vec::new();
    match form.dtype {
        DType::F32 => wire::put_header(&mut head, DATA, form.bytes),
        DType::F64 if form.bytes > 0 => wire::put_header(&mut head, DOUBLE_DATA, form.bytes),
        _ => {
            return Err(
                err!(Unsupported, "Caffe cannot hold {form}; cast it to f32 first").in_blob(name)
            );
        }
    }
    form.dims.iter().for_each(|&dim| wire::put_varint(&mut dims, dim as u64));
    if !dims.is_empty() {
        wire::put_bytes(&mut shape, 1, &dims);
        wire::put_bytes(&mut tail, SHAPE, &shape);
    }
    check_size(head.len() + form.bytes + tail.len())?;
    write_values(&flat.blobs, out, settings, |out, _| out.write_all(&head).cannot("write"))?;
    out.write_all(&tail).cannot("write")
}

/// Caffe pads a shape with ones on the left.
fn fits(ours: &Form, theirs: &Form) -> bool {
    let unpadded =
        |form: &Form| form.dims.iter().copied().skip_while(|&dim| dim == 1).collect::<Vec<_>>();
    ours.dtype == theirs.dtype && unpadded(ours) == unpadded(theirs)
}

/// Copies the template with new values in place of the old, so that every other byte is kept.
/// Returns the names of the template's blobs that kept their values.
fn write_model(
    flat: &Flat<'_>,
    template: &Opening<'_>,
    out: &mut dyn Write,
    settings: &WriteSettings,
) -> Result<Vec<String>> {
    let theirs = model_blobs(template, &mut Importer::new(template))
        .map_err(|error| template.input.add_location(error))?;
    let mut ours: HashMap<_, _> = flat.blobs.iter().map(|(name, blob)| (name, *blob)).collect();
    let mut replacements = Vec::new();
    let mut kept = Vec::new();
    for (name, (old, stretch)) in &theirs {
        let Some(new) = ours.remove(name) else {
            kept.push(name.clone());
            continue;
        };
        let check = || {
            ensure!(
                fits(&new.form, &old.form),
                Mismatch,
                "the template has {}, and the new blob is {}",
                old.form,
                new.form
            );
            stretch.clone().ok_or_else(|| {
                err!(Unsupported, "the template's values are not packed, as Caffe packs them")
            })
        };
        replacements.push((check().map_err(|error| error.in_blob(name))?, (name.clone(), new)));
    }
    if let Some(name) = ours.keys().min() {
        return Err(err!(Mismatch, "the template has no such blob; rename it or leave it out")
            .in_blob(name));
    }
    replacements.sort_by_key(|(stretch, _)| stretch.start);
    let (stretches, blobs): (Vec<_>, Vec<_>) = replacements.into_iter().unzip();
    let end_before = |at: usize| at.checked_sub(1).map_or(0, |before| stretches[before].end);
    write_values(&blobs, out, settings, |out, at| {
        copy(template.input, end_before(at)..stretches[at].start, out)
    })?;
    copy(template.input, end_before(blobs.len())..template.input.len(), out).map(|()| kept)
}

fn copy(input: &Input, range: Range<usize>, out: &mut dyn Write) -> Result<()> {
    const PART: usize = 1 << 20;
    range.clone().step_by(PART).try_for_each(|start| {
        out.write_all(&input.read_vec(start, PART.min(range.end - start))?).cannot("write")
    })
}
