//! Stepping through a message that stays in its file.

use std::ops::Range;

use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::base::wire;
use crate::interop::cursor::Cursor;

#[derive(Clone, Debug)]
pub(super) enum Field {
    Varint(u64),
    Fixed32(Range<usize>),
    Fixed64(Range<usize>),
    Delimited(Range<usize>),
}

#[inline]
pub(super) fn varint(cursor: &mut Cursor<'_>) -> Result<u64> {
    let bytes = cursor.peek(10)?;
    let mut rest = bytes;
    let value = wire::take_varint(&mut rest)?;
    cursor.position += bytes.len() - rest.len();
    Ok(value)
}

/// The next field of a message that ends at `end`.
#[inline]
pub(super) fn next(cursor: &mut Cursor<'_>, end: usize) -> Result<(u64, Field)> {
    let tag = varint(cursor)?;
    let field = match tag & 7 {
        wire::VARINT => Field::Varint(varint(cursor)?),
        wire::FIXED32 => Field::Fixed32(cursor.skip(4)?),
        wire::FIXED64 => Field::Fixed64(cursor.skip(8)?),
        wire::DELIMITED => {
            Field::Delimited(varint(cursor).and_then(|len| cursor.skip(len as usize))?)
        }
        other => return Err(err!(Damaged, "a protobuf field has the wire type {other}")),
    };
    ensure!(
        tag >> 3 != 0 && cursor.position <= end,
        Damaged,
        "protobuf field {} does not fit its message",
        tag >> 3
    );
    Ok((tag >> 3, field))
}

/// Visits each field. `visit` may move the cursor.
pub(super) fn each<'a>(
    cursor: &mut Cursor<'a>,
    message: &Range<usize>,
    mut visit: impl FnMut(&mut Cursor<'a>, u64, Field) -> Result<()>,
) -> Result<()> {
    let mut position = message.start;
    while position < message.end {
        cursor.position = position;
        let (number, field) = next(cursor, message.end)?;
        position = cursor.position;
        visit(cursor, number, field)?;
    }
    Ok(())
}

/// Visits the values of a repeated integer, whether it is packed or not.
pub(super) fn each_integer(
    cursor: &mut Cursor<'_>,
    field: Field,
    mut visit: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    match field {
        Field::Varint(value) => visit(value),
        Field::Delimited(packed) => {
            cursor.position = packed.start;
            while cursor.position < packed.end {
                visit(varint(cursor)?)?;
            }
            ensure!(cursor.position == packed.end, Damaged, "a packed field ends inside a number");
            Ok(())
        }
        _ => Err(err!(Damaged, "a protobuf integer has the wrong wire type")),
    }
}

pub(super) fn push_dims(
    cursor: &mut Cursor<'_>,
    field: Field,
    dims: &mut Vec<usize>,
    limits: &Limits,
) -> Result<()> {
    each_integer(cursor, field, |dim| {
        dims.push(dim as usize);
        limits.check_rank(dims.len())
    })
}

/// The last value of a string field, or nothing.
pub(super) fn text(cursor: &mut Cursor<'_>, message: &Range<usize>, wanted: u64) -> Result<String> {
    let mut found = 0..0;
    each_delimited(cursor, message, wanted, |_, range| {
        found = range;
        Ok(())
    })?;
    cursor.text(found)
}

pub(super) fn each_delimited<'a>(
    cursor: &mut Cursor<'a>,
    message: &Range<usize>,
    wanted: u64,
    mut visit: impl FnMut(&mut Cursor<'a>, Range<usize>) -> Result<()>,
) -> Result<()> {
    each(cursor, message, |cursor, number, field| match field {
        Field::Delimited(range) if number == wanted => visit(cursor, range),
        _ => Ok(()),
    })
}
