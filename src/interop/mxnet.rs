//! MXNet's list of arrays: `.params` and `.nd`.

use std::io::Write;

use super::cursor::Cursor;
use super::flat::{Flat, write_values};
use super::import::Importer;
use super::readers::{Data, Sparse};
use super::{Imported, Opening};
use crate::base::error::{IoContext, Result, ensure, err};
use crate::format::WriteSettings;
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::state::{Map, Value};
use crate::types::dtype::DType::{self, *};
use crate::types::shape::Form;

pub(super) const HANDLER: Handler = Handler::new(
    KnownBy::Contents(|probe| Ok(probe.head.starts_with(&MAGIC))),
    read,
    Writing::Plain(write),
);

const MAGIC: [u8; 8] = 0x112u64.to_le_bytes();
const V1: u32 = 0xF993_FAC8;
const V2: u32 = 0xF993_FAC9;
const V3: u32 = 0xF993_FACA;
/// By their codes. MXNet 1.9 loads only the first eight.
const TYPES: [DType; 13] = [F32, F64, F16, U8, I32, I8, I64, Bool, I16, U16, U32, U64, BF16];

struct Parser<'a> {
    cursor: Cursor<'a>,
    importer: Importer<'a>,
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut parser =
        Parser { cursor: Cursor::new(opening.input), importer: Importer::new(opening) };
    if parser.cursor.peek(2)?.starts_with(b"PK") {
        return super::numpy::read_npz(opening);
    }
    ensure!(parser.cursor.array()? == MAGIC, Foreign, "this is not MXNet's list of arrays");
    let _reserved = parser.cursor.usize()?;
    let count = parser.cursor.usize()?;
    parser.importer.limits.check_entries(count)?;
    // The names come last, so until then an array is known by its number.
    let arrays =
        (0..count).map(|at| parser.array().map_err(|error| error.in_blob(&at.to_string())));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let Parser { mut cursor, mut importer } = parser;
    let names = cursor.usize()?;
    ensure!(names == 0 || names == count, Damaged, "there are {count} arrays and {names} names");
    let mut map = Map::new();
    for (at, array) in arrays.into_iter().enumerate() {
        let name = match names {
            0 => at.to_string(),
            _ => cursor
                .usize()
                .and_then(|len| cursor.skip(len))
                .and_then(|range| cursor.text(range))?,
        };
        let blob = array.map(|(form, data)| importer.blob(&name, form, data)).transpose()?;
        map.insert(name, blob)?;
    }
    ensure!(cursor.left() == 0, Damaged, "{} bytes follow the last name", cursor.left());
    let is_list = names == 0 && count > 0;
    Ok(importer.finish(if is_list {
        Value::List(map.into_entries().map(|(_, value)| value).collect())
    } else {
        map.into()
    }))
}

impl Parser<'_> {
    /// `None` for a shape that is unknown.
    fn shape(&mut self) -> Result<Option<Vec<usize>>> {
        let Ok(rank) = usize::try_from(self.cursor.u32()? as i32) else { return Ok(None) };
        self.importer.limits.check_rank(rank)?;
        let dims = (0..rank).map(|_| self.cursor.usize()).collect::<Result<Vec<_>>>()?;
        Ok((!dims.contains(&usize::MAX)).then_some(dims))
    }

    fn known_shape(&mut self) -> Result<Vec<usize>> {
        self.shape()?.ok_or_else(|| err!(Damaged, "part of a sparse array has no shape"))
    }

    fn dtype(&mut self) -> Result<DType> {
        let code = self.cursor.u32()?;
        TYPES
            .get(code as usize)
            .copied()
            .ok_or_else(|| err!(Unsupported, "MXNet's element type {code} is unknown"))
    }

    fn values(&mut self, dtype: DType, dims: &[usize]) -> Result<Data> {
        let range = self.cursor.skip(self.importer.form(dtype, dims)?.bytes)?;
        Data::raw(self.cursor.input, range.start, range.len())
    }

    /// `None` for MXNet's "none" array.
    fn array(&mut self) -> Result<Option<(Form, Data)>> {
        let version = self.cursor.u32()?;
        let index_arrays = if matches!(version, V2 | V3) { self.cursor.u32()? } else { 0 };
        // An array that is none has the storage type -1.
        ensure!(
            matches!(index_arrays, 0..=2 | u32::MAX),
            Unsupported,
            "MXNet's storage type {index_arrays} is unknown"
        );
        let stored_dims = matches!(index_arrays, 1 | 2).then(|| self.known_shape()).transpose()?;
        let dims = match version {
            V1 | V2 | V3 => self.shape()?,
            rank => {
                self.importer.limits.check_rank(rank as usize)?;
                Some((0..rank).map(|_| Ok(self.cursor.u32()? as usize)).collect::<Result<_>>()?)
            }
        };
        let Some(dims) = dims.filter(|dims| version == V3 || !dims.is_empty()) else {
            return Ok(None);
        };
        let _context = self.cursor.skip(8)?;
        let dtype = self.dtype()?;
        let form = self.importer.form(dtype, &dims)?;
        let Some(stored_dims) = stored_dims else {
            return Ok(Some((form, self.values(dtype, &dims)?)));
        };
        let headers = (0..index_arrays)
            .map(|_| Ok((self.dtype()?, self.known_shape()?)))
            .collect::<Result<Vec<_>>>()?;
        let values = self.values(dtype, &stored_dims)?;
        let parts =
            headers.into_iter().map(|(dtype, dims)| Ok((dtype, self.values(dtype, &dims)?)));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let indices = parts.pop().expect("there are one or two");
        let dense = Sparse { form: form.clone(), values, indices, row_pointers: parts.pop() }
            .into_dense(&mut self.importer)?;
        Ok(Some((form, dense)))
    }
}

fn write(flat: &Flat<'_>, out: &mut dyn Write, settings: &WriteSettings) -> Result<()> {
    let headers = flat.each(|_, form| {
        let code = TYPES[..8].iter().position(|&dtype| dtype == form.dtype);
        let code = code.ok_or_else(|| {
            err!(Unsupported, "MXNet 1.x cannot load {}; cast it first", form.dtype)
        })?;
        ensure!(
            !form.dims.is_empty(),
            Unsupported,
            "MXNet's V2 cannot hold a scalar; leave it out"
        );
        let dense = 0;
        let cpu = [1, 0];
        let start = [V2, dense, form.dims.len() as u32];
        Ok([
            bytemuck::cast_slice(&start),
            bytemuck::cast_slice(&form.dims),
            bytemuck::cast_slice::<u32, u8>(&[cpu[0], cpu[1], code as u32]),
        ]
        .concat())
    })?;
    out.write_all(&[MAGIC, [0; 8], headers.len().to_le_bytes()].concat()).cannot("write")?;
    write_values(&flat.blobs, out, settings, |out, at| {
        out.write_all(&headers[at]).cannot("write")
    })?;
    let is_unnamed = flat.is_list();
    let named = if is_unnamed { &[] } else { &flat.blobs[..] };
    let mut names = named.len().to_le_bytes().to_vec();
    named
        .iter()
        .for_each(|(name, _)| names.extend(name.len().to_le_bytes().iter().chain(name.as_bytes())));
    out.write_all(&names).cannot("write")
}
