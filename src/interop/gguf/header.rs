//! All that comes before the values in a GGUF file.

use std::collections::BTreeSet;

use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::interop::cursor::Cursor;
use crate::state::{Map, Value};

pub(super) const MAGIC: &[u8] = b"GGUF";

pub(super) struct Header {
    pub is_big_endian: bool,
    pub metadata: Map,
    pub tensors: Vec<Tensor>,
    /// The offsets of all the tensors.
    pub starts: BTreeSet<usize>,
    pub data_start: usize,
}

pub(super) struct Tensor {
    pub name: String,
    /// The outermost first, which is the reverse of the file's order.
    pub dims: Vec<usize>,
    pub kind: u32,
    pub offset: usize,
}

impl Header {
    pub fn count(&self, key: &str) -> Option<usize> {
        if let Value::Int(int) = self.metadata.get(key)? { int.to() } else { None }
    }
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    limits: &'a Limits,
    is_big_endian: bool,
    entries: usize,
}

impl Parser<'_> {
    /// A number's bytes, the lowest first.
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = self.cursor.array()?;
        if self.is_big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn usize(&mut self) -> Result<usize> {
        self.bytes().map(usize::from_le_bytes)
    }

    /// The number of things that follow, each of at least a byte.
    fn count(&mut self) -> Result<usize> {
        let count = self.usize()?;
        self.cursor.input.check_range(self.cursor.position, count)?;
        self.entries += count;
        self.limits.check_entries(self.entries).map(|()| count)
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let len = self.usize()?;
        self.cursor.input.check_range(self.cursor.position, len)?;
        self.limits.check_index_bytes(self.cursor.position + len)?;
        self.cursor.bytes(len)
    }

    fn name(&mut self) -> Result<String> {
        String::from_utf8(self.string()?).map_err(|_| err!(Damaged, "a name is not UTF-8"))
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => u32::from_le_bytes(self.bytes()?).into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            // Some vocabularies have tokens that are parts of a character.
            8 => String::from_utf8(self.string()?)
                .map_or_else(|bytes| Value::Bytes(bytes.into_bytes()), Value::Str),
            9 => {
                self.limits.check_nesting(depth + 1)?;
                let kind = self.u32()?;
                Value::List(
                    (0..self.count()?)
                        .map(|_| self.value(kind, depth + 1))
                        .collect::<Result<_>>()?,
                )
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(err!(Damaged, "{kind} is no type of metadata")),
        })
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let name = self.name()?;
        let rank = self.u32()? as usize;
        self.limits.check_rank(rank).map_err(|error| error.in_blob(&name))?;
        let mut dims = (0..rank).map(|_| self.usize()).collect::<Result<Vec<_>>>()?;
        dims.reverse();
        Ok(Tensor { name, dims, kind: self.u32()?, offset: self.usize()? })
    }
}

pub(super) fn read(input: &Input, limits: &Limits) -> Result<Header> {
    let mut cursor = Cursor::new(input);
    ensure!(cursor.array::<4>()? == MAGIC, Foreign, "this is not a GGUF file");
    let version = cursor.u32()?;
    let is_big_endian = version & 0xffff == 0;
    match if is_big_endian { version.swap_bytes() } else { version } {
        2 | 3 => {}
        old @ (0 | 1) => {
            return Err(err!(Unsupported, "GGUF version {old} is not read; versions 2 and 3 are"));
        }
        new => return Err(err!(TooNew, "GGUF version {new} is unknown")),
    }
    let mut parser = Parser { cursor, limits, is_big_endian, entries: 0 };
    let tensors = parser.count()?;
    let mut metadata = Map::new();
    for _ in 0..parser.count()? {
        let key = parser.name()?;
        let value = parser.u32().and_then(|kind| parser.value(kind, 1));
        metadata.insert(&key, value.map_err(|error| error.in_blob(&key))?)?;
    }
    let tensors = (0..tensors).map(|_| parser.tensor()).collect::<Result<Vec<_>>>()?;
    let starts = tensors.iter().map(|tensor| tensor.offset).collect();
    let mut header = Header { is_big_endian, metadata, tensors, starts, data_start: 0 };
    let alignment = header.count("general.alignment").unwrap_or(32);
    ensure!(alignment.is_power_of_two(), Damaged, "the alignment, {alignment}, is no power of two");
    header.data_start = parser.cursor.position.next_multiple_of(alignment);
    Ok(header)
}
