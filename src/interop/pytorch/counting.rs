//! Finding that a pickle is past the limit on entries before its objects fill the memory.

use super::opcodes::*;
use super::pickle::{Id, Object, Pickle};
use crate::base::error::Result;
use crate::base::limits::Limits;
use crate::interop::cursor::Cursor;

fn skip_line(cursor: &mut Cursor<'_>) -> Result<()> {
    while cursor.array()? != [b'\n'] {}
    Ok(())
}

fn skip_counted<const WIDTH: usize>(cursor: &mut Cursor<'_>) -> Result<()> {
    let mut len = [0; 8];
    len[..WIDTH].copy_from_slice(&cursor.array::<WIDTH>()?);
    cursor.skip(usize::from_le_bytes(len)).map(drop)
}

fn skip_argument(cursor: &mut Cursor<'_>, opcode: u8) -> Result<()> {
    match opcode {
        BININT1 | BINPUT | BINGET | PROTO => cursor.skip(1).map(drop),
        BININT2 => cursor.skip(2).map(drop),
        BININT | LONG_BINPUT | LONG_BINGET => cursor.skip(4).map(drop),
        BINFLOAT | FRAME => cursor.skip(8).map(drop),
        LONG1 | SHORT_BINUNICODE | SHORT_BINSTRING | SHORT_BINBYTES => skip_counted::<1>(cursor),
        LONG4 | BINUNICODE | BINSTRING | BINBYTES => skip_counted::<4>(cursor),
        BINUNICODE8 | BINBYTES8 | BYTEARRAY8 => skip_counted::<8>(cursor),
        INT | LONG | FLOAT | STRING | UNICODE | PUT | GET => skip_line(cursor),
        GLOBAL | INST => skip_line(cursor).and_then(|()| skip_line(cursor)),
        _ => Ok(()),
    }
}

/// Counts the opcodes of the pickle at the cursor, and keeps nothing of them. Whatever else is
/// wrong with it is left for its reader to say.
pub(super) fn check_opcodes(mut cursor: Cursor<'_>, limits: &Limits) -> Result<()> {
    let [mut objects, mut references, mut marks, mut memos] = [0; 4];
    while let Ok([opcode]) = cursor.array()
        && opcode != STOP
        && skip_argument(&mut cursor, opcode).is_ok()
    {
        let count = match opcode {
            PROTO | FRAME | POP | POP_MARK | BUILD => continue,
            APPEND | APPENDS | ADDITEMS | SETITEM | SETITEMS => continue,
            GET | BINGET | LONG_BINGET | DUP => &mut references,
            MARK => &mut marks,
            PUT | BINPUT | LONG_BINPUT | MEMOIZE => &mut memos,
            _ => &mut objects,
        };
        *count += 1;
        limits.check_entries(*count)?;
    }
    Ok(())
}

/// Counts the values that the plain containers under `root` will become. A container that is
/// referred to twice is converted twice, so these can be far more than the pickle's objects.
pub(super) fn check_values(pickle: &Pickle, root: Id, limits: &Limits) -> Result<()> {
    /// `known` has the count of each object that was reached, and 0 for the others.
    fn count(pickle: &Pickle, id: Id, depth_left: usize, known: &mut [usize]) -> usize {
        use Object::*;
        let (List(items) | Tuple(items) | Set(items) | FrozenSet(items) | Dict(items)) =
            &pickle.objects[id]
        else {
            return 1;
        };
        if known[id] == 0 {
            // This is also what a reference that closes a cycle counts as.
            known[id] = 1;
            if let Some(depth_left) = depth_left.checked_sub(1) {
                let counts = items.iter().map(|&item| count(pickle, item, depth_left, known));
                known[id] = counts.fold(1, usize::saturating_add);
            }
        }
        known[id]
    }
    limits.check_entries(count(pickle, root, limits.nesting, &mut vec![0; pickle.objects.len()]))
}
