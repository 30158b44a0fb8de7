//! The values that pickle's first two protocols write as a line of text.

use super::opcodes::{FLOAT, INT, STRING, UNICODE};
use super::pickle::{LongKind, Object};

pub(super) fn parse(opcode: u8, line: &[u8]) -> Option<Object> {
    let text = || str::from_utf8(line).ok();
    Some(match (opcode, line) {
        (INT, b"00" | b"01") => Object::Bool(line == b"01"),
        (FLOAT, _) => Object::Float(text()?.parse().ok()?),
        (STRING, [b'\'' | b'"', inside @ .., b'\'' | b'"']) => {
            LongKind::OldStr.object(string(inside)?)
        }
        (STRING, _) => return None,
        (UNICODE, _) => Object::Str(unicode(line)?),
        _ => Object::Int(text()?.trim_end_matches('L').parse::<i128>().ok()?.into()),
    })
}

fn hex(rest: &mut &[u8], digits: usize) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(rest.split_off(..digits)?).ok()?, 16).ok()
}

/// Python 2's `repr` of a `str`.
fn string(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(rest.len());
    while let Some(&byte) = rest.split_off_first() {
        bytes.push(match byte {
            b'\\' => match *rest.split_off_first()? {
                b'x' => hex(&mut rest, 2)? as u8,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                same @ (b'\\' | b'\'' | b'"') => same,
                _ => return None,
            },
            _ => byte,
        });
    }
    Some(bytes)
}

/// Latin-1, with escapes for all else.
fn unicode(mut rest: &[u8]) -> Option<String> {
    let mut text = String::with_capacity(rest.len());
    while let Some(&byte) = rest.split_off_first() {
        text.push(match (byte, rest) {
            (b'\\', [kind @ (b'u' | b'U'), digits @ ..]) => {
                rest = digits;
                let code = hex(&mut rest, if *kind == b'u' { 4 } else { 8 })?;
                char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
            }
            _ => byte.into(),
        });
    }
    Some(text)
}
