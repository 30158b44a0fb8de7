//! The header of a `.npy` file: a Python literal with the type, the order and the shape.

use crate::base::error::{Result, ensure, err};
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(in crate::interop) const MAGIC: &[u8] = b"\x93NUMPY";
/// The magic, the version and the longer kind of length.
pub(super) const PREAMBLE_BYTES: usize = 12;
const LONGEST: usize = 1 << 20;

const CODES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::C64),
    ("c16", DType::C128),
];

/// The type of a descriptor such as `<f4`, and whether it is big-endian.
pub(in crate::interop) fn parse_descriptor(descriptor: &str) -> Result<(DType, bool)> {
    let code = descriptor.trim_start_matches(['<', '>', '|', '=']);
    // `b2` is MXNet's own.
    let known = CODES.iter().chain(&[("b2", DType::BF16)]).find(|(known, _)| *known == code);
    let (_, dtype) = known.ok_or_else(|| {
        err!(Unsupported, "NumPy's type {descriptor} is not an array of numbers that we know")
    })?;
    Ok((*dtype, descriptor.starts_with('>')))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Elements {
    Numbers(DType),
    /// Two bytes of no type, which is what NumPy writes for bfloat16.
    Void,
    /// A pickle follows.
    Objects,
}

pub(super) struct Header {
    pub elements: Elements,
    pub is_big_endian: bool,
    pub is_column_major: bool,
    pub dims: Vec<usize>,
}

/// Where the literal starts and ends.
pub(super) fn literal_range(preamble: &[u8]) -> Result<std::ops::Range<usize>> {
    ensure!(preamble.starts_with(MAGIC), Foreign, "this is not a .npy file");
    let (start, len) = match preamble[MAGIC.len()..] {
        [1, _, low, high, ..] => (10, u16::from_le_bytes([low, high]).into()),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        [version @ (0 | 4..), ..] => return Err(err!(TooNew, ".npy version {version} is unknown")),
        _ => return Err(err!(Truncated, "the .npy header is cut short")),
    };
    ensure!(len <= LONGEST, Limit, "the .npy header has {len} bytes, and the most is {LONGEST}");
    Ok(start..start + len)
}

pub(super) fn parse(literal: &[u8]) -> Result<Header> {
    let text: String =
        String::from_utf8_lossy(literal).replace('"', "'").split_whitespace().collect();
    let malformed = || {
        err!(
            Damaged,
            "the .npy header is not valid: {}",
            text.chars().take(100).collect::<String>()
        )
    };
    let after = |key: &str| {
        text.split_once(&format!("'{key}':")).map(|(_, rest)| rest).ok_or_else(malformed)
    };
    ensure!(!after("descr")?.starts_with('['), Unsupported, "it is an array of records");
    let between = |key, open: char, close: char| {
        after(key)?
            .strip_prefix(open)
            .and_then(|rest| rest.split_once(close))
            .map(|(inside, _)| inside)
            .ok_or_else(malformed)
    };
    let (elements, is_big_endian) = match between("descr", '\'', '\'')? {
        "|O" | "|O4" | "|O8" => (Elements::Objects, false),
        "<V2" | "|V2" => (Elements::Void, false),
        other => {
            parse_descriptor(other).map(|(dtype, is_big)| (Elements::Numbers(dtype), is_big))?
        }
    };
    let is_column_major = match after("fortran_order")? {
        rest if rest.starts_with("True") => true,
        rest if rest.starts_with("False") => false,
        _ => return Err(malformed()),
    };
    // Python 2 wrote `3L`.
    let dims = between("shape", '(', ')')?
        .split_terminator(',')
        .map(|dim| dim.trim_end_matches('L').parse().map_err(|_| malformed()));
    Ok(Header { elements, is_big_endian, is_column_major, dims: dims.collect::<Result<_>>()? })
}

/// All that comes before the values.
pub(super) fn encode(form: &Form) -> Result<Vec<u8>> {
    let known = CODES.iter().find(|(_, dtype)| *dtype == form.dtype);
    let (code, _) = known
        .ok_or_else(|| err!(Unsupported, "NumPy has no type for {}; cast it first", form.dtype))?;
    let order = if form.dtype.bits() == 8 { '|' } else { '<' };
    let dims: String = form.dims.iter().map(|dim| format!("{dim}, ")).collect();
    let mut literal =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({dims}), }}")
            .into_bytes();
    literal.resize((10 + literal.len() + 1).next_multiple_of(64) - 11, b' ');
    let len = u16::try_from(literal.len() + 1)
        .map_err(|_| err!(Unsupported, "NumPy cannot hold so many axes"))?;
    Ok([MAGIC, &[1, 0], &len.to_le_bytes(), &literal, b"\n"].concat())
}
