//! Protobuf's wire format, one field at a time.
//!
//! Generated code builds a whole message before anything can be checked. Stepping through the
//! fields lets us count entries first, skip payload, and copy packed floats in one go.

use crate::base::error::{Result, ensure, err};

/// The messages generated from `proto/`.
#[allow(dead_code, clippy::all)]
pub(crate) mod pb {
    include!(concat!(env!("OUT_DIR"), "/parablob.v1.rs"));
}

pub(crate) const VARINT: u64 = 0;
pub(crate) const FIXED64: u64 = 1;
pub(crate) const DELIMITED: u64 = 2;
pub(crate) const FIXED32: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Field<'a> {
    Varint(u64),
    Fixed64,
    Delimited(&'a [u8]),
    Fixed32(&'a [u8]),
}

#[inline]
pub(crate) fn take_varint(bytes: &mut &[u8]) -> Result<u64> {
    let mut value = 0;
    for (at, &byte) in bytes.iter().enumerate().take(10) {
        value |= u64::from(byte & 0x7f) << (7 * at);
        if byte < 0x80 {
            ensure!(at < 9 || byte < 2, Damaged, "a protobuf number has more than 64 bits");
            *bytes = &bytes[at + 1..];
            return Ok(value);
        }
    }
    ensure!(bytes.len() >= 10, Truncated, "a protobuf message ends inside a number");
    Err(err!(Damaged, "a protobuf number has more than 64 bits"))
}

/// Takes the next field off a message, with its number.
#[inline]
pub(crate) fn take_field<'a>(message: &mut &'a [u8]) -> Result<Option<(u64, Field<'a>)>> {
    if message.is_empty() {
        return Ok(None);
    }
    let tag = take_varint(message)?;
    ensure!(tag >> 3 != 0, Damaged, "a protobuf field has the number 0");
    let take = |message: &mut &'a [u8], length: u64| {
        message
            .split_off(..length as usize)
            .ok_or_else(|| err!(Truncated, "a protobuf message ends inside field {}", tag >> 3))
    };
    let field = match tag & 7 {
        VARINT => Field::Varint(take_varint(message)?),
        FIXED64 => take(message, 8).map(|_| Field::Fixed64)?,
        DELIMITED => {
            let length = take_varint(message)?;
            Field::Delimited(take(message, length)?)
        }
        FIXED32 => Field::Fixed32(take(message, 4)?),
        other => return Err(err!(Damaged, "a protobuf field has the wire type {other}")),
    };
    Ok(Some((tag >> 3, field)))
}

/// Visits the values of a repeated integer, whether it is packed or not.
#[inline]
pub(crate) fn each_varint(
    field: Field<'_>,
    mut visit: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    match field {
        Field::Varint(value) => visit(value),
        Field::Delimited(mut packed) => {
            while !packed.is_empty() {
                visit(take_varint(&mut packed)?)?;
            }
            Ok(())
        }
        _ => Err(err!(Damaged, "a protobuf integer has the wrong wire type")),
    }
}

pub(crate) fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}

pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn put_varint_field(out: &mut Vec<u8>, number: u64, value: u64) {
    put_varint(out, number << 3 | VARINT);
    put_varint(out, value);
}

/// Writes the tag and the length of a field whose `length` bytes are to follow.
pub(crate) fn put_header(out: &mut Vec<u8>, number: u64, length: usize) {
    put_varint(out, number << 3 | DELIMITED);
    put_varint(out, length as u64);
}

pub(crate) fn put_bytes(out: &mut Vec<u8>, number: u64, bytes: &[u8]) {
    put_header(out, number, bytes.len());
    out.extend_from_slice(bytes);
}

pub(crate) fn put_message(out: &mut Vec<u8>, number: u64, message: &impl prost::Message) {
    put_header(out, number, message.encoded_len());
    message.encode(out).expect("a Vec grows as needed");
}

/// Decodes a message that has no repeated submessages, and so cannot inflate much.
pub(crate) fn decode<M: prost::Message + Default>(bytes: impl bytes::Buf) -> Result<M> {
    M::decode(bytes).map_err(|cause| err!(Damaged, "{cause}"))
}
