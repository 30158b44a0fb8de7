//! Pickle's opcodes, as a graph of inert objects. Nothing is imported, and nothing is called:
//! a call is only written down.

use std::collections::HashMap;
use std::ops::Range;

use super::opcodes::*;
use super::{counting, literals};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::interop::cursor::Cursor;
use crate::state::Int;

/// A position in `Pickle::objects`.
pub(super) type Id = usize;

pub(super) enum Object {
    None,
    Bool(bool),
    Int(Int),
    Float(f64),
    Str(String),
    Bytes(Vec<u8>),
    ByteArray(Vec<u8>),
    /// A long run of bytes, which stays in the file, since it is most likely an array's.
    Long(Range<usize>, LongKind),
    Tuple(Vec<Id>),
    List(Vec<Id>),
    Set(Vec<Id>),
    FrozenSet(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// `module.name`.
    Global(String),
    Persistent(Id),
    Call(Box<Call>),
}

#[derive(Clone, Copy)]
pub(super) enum LongKind {
    Bytes,
    ByteArray,
    /// Python 2's `str`, which is text or bytes.
    OldStr,
}

impl LongKind {
    pub fn object(self, bytes: Vec<u8>) -> Object {
        match self {
            Self::Bytes => Object::Bytes(bytes),
            Self::ByteArray => Object::ByteArray(bytes),
            Self::OldStr => String::from_utf8(bytes)
                .map_or_else(|bytes| Object::Bytes(bytes.into_bytes()), Object::Str),
        }
    }
}

/// What a class or a function was called with, and what was then done to the result.
pub(super) struct Call {
    pub callee: Id,
    /// A tuple.
    pub arguments: Id,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    /// Keys and values in turn.
    pub entries: Vec<Id>,
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
    pub input: Input,
}

struct Machine<'c, 'a> {
    cursor: &'c mut Cursor<'a>,
    limits: Limits,
    /// Where the pickle starts, moved on by the bytes that were left in the file.
    start: usize,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
    /// The text that has been made by joining others.
    joined_bytes: usize,
}

/// Reads one pickle, and leaves the cursor after it.
pub(super) fn read(cursor: &mut Cursor<'_>, limits: &Limits) -> Result<Pickle> {
    let start = cursor.position;
    let mut machine = Machine {
        cursor,
        limits: *limits,
        start,
        objects: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
        joined_bytes: 0,
    };
    /// A pickle that reaches this many opcodes has them all counted against the limits before it
    /// goes on. A shorter one takes little memory, and is not worth reading twice.
    const MANY_OPCODES: usize = 1 << 20;
    let mut opcodes = 0;
    loop {
        opcodes += 1;
        if opcodes == MANY_OPCODES {
            let mut again = Cursor::new(machine.cursor.input);
            again.position = start;
            counting::check_opcodes(again, limits)?;
        }
        match machine.cursor.array()? {
            [STOP] => {
                let input = machine.cursor.input.clone();
                return Ok(Pickle { root: machine.pop()?, objects: machine.objects, input });
            }
            [opcode] => machine.step(opcode)?,
        }
        limits.check_entries(
            machine
                .objects
                .len()
                .max(machine.stack.len())
                .max(machine.marks.len())
                .max(machine.memo.len()),
        )?;
        limits.check_index_bytes(machine.cursor.position - machine.start + machine.joined_bytes)?;
    }
}

fn malformed() -> crate::Error {
    err!(Damaged, "the pickle is malformed")
}

fn call(callee: Id, arguments: Id, state: Option<Id>) -> Object {
    Object::Call(Call { callee, arguments, state, items: Vec::new(), entries: Vec::new() }.into())
}

impl Machine<'_, '_> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            NONE => Object::None,
            NEWTRUE | NEWFALSE => Object::Bool(opcode == NEWTRUE),
            BININT1 => Object::Int(self.number(1)?.into()),
            BININT2 => Object::Int(self.number(2)?.into()),
            BININT => Object::Int((self.number(4)? as i32).into()),
            LONG1 | LONG4 => {
                Object::Int(Int::from_le_bytes(&self.counted(if opcode == LONG1 {
                    1
                } else {
                    4
                })?))
            }
            INT | LONG | FLOAT | STRING | UNICODE => {
                literals::parse(opcode, &self.raw_line()?).ok_or_else(malformed)?
            }
            BINFLOAT => Object::Float(f64::from_be_bytes(self.cursor.array()?)),
            SHORT_BINUNICODE => self.text(1)?,
            BINUNICODE => self.text(4)?,
            BINUNICODE8 => self.text(8)?,
            SHORT_BINSTRING => self.bytes(1, LongKind::OldStr)?,
            BINSTRING => self.bytes(4, LongKind::OldStr)?,
            SHORT_BINBYTES => self.bytes(1, LongKind::Bytes)?,
            BINBYTES => self.bytes(4, LongKind::Bytes)?,
            BINBYTES8 => self.bytes(8, LongKind::Bytes)?,
            BYTEARRAY8 => self.bytes(8, LongKind::ByteArray)?,
            EMPTY_TUPLE => Object::Tuple(Vec::new()),
            TUPLE1..=TUPLE3 => Object::Tuple(self.pop_many(usize::from(opcode - TUPLE1 + 1))?),
            TUPLE => Object::Tuple(self.pop_to_mark()?),
            EMPTY_LIST => Object::List(Vec::new()),
            LIST => Object::List(self.pop_to_mark()?),
            EMPTY_DICT => Object::Dict(Vec::new()),
            DICT => Object::Dict(
                Some(self.pop_to_mark()?).filter(|all| all.len() % 2 == 0).ok_or_else(malformed)?,
            ),
            EMPTY_SET => Object::Set(Vec::new()),
            FROZENSET => Object::FrozenSet(self.pop_to_mark()?),
            GLOBAL => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            STACK_GLOBAL => {
                match self.pop_many(2)?.iter().map(|&id| &self.objects[id]).collect::<Vec<_>>()[..]
                {
                    [Object::Str(module), Object::Str(name)] => {
                        self.joined_bytes += module.len() + name.len();
                        Object::Global(format!("{module}.{name}"))
                    }
                    _ => return Err(malformed()),
                }
            }
            BINPERSID => Object::Persistent(self.pop()?),
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                let parts = self.pop_many(if opcode == NEWOBJ_EX { 3 } else { 2 })?;
                call(parts[0], parts[1], parts.get(2).copied())
            }
            // Instances of Python 2's old classes.
            INST | OBJ => {
                let mut given = self.pop_to_mark()?;
                if opcode == INST {
                    let class = Object::Global(format!("{}.{}", self.line()?, self.line()?));
                    given.insert(0, self.objects.len());
                    self.objects.push(class);
                }
                let (&class, arguments) = given.split_first().ok_or_else(malformed)?;
                self.objects.push(Object::Tuple(arguments.into()));
                call(class, self.objects.len() - 1, None)
            }
            _ => return self.change(opcode),
        };
        ensure!(
            !matches!(&object, Object::Global(name) if name == "joblib.numpy_pickle.NumpyArrayWrapper"),
            Unsupported,
            "this is a file of joblib, which parablob does not read"
        );
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn change(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            PROTO => {
                let protocol = self.number(1)?;
                ensure!(protocol <= 5, TooNew, "pickle protocol {protocol} is unknown");
            }
            FRAME => drop(self.number(8)?),
            MARK => self.marks.push(self.stack.len()),
            POP => drop(self.pop()?),
            POP_MARK => drop(self.pop_to_mark()?),
            DUP => self.stack.push(self.top()?),
            PUT | BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = self.memo_key(opcode)?;
                self.memo.insert(key, self.top()?);
            }
            GET | BINGET | LONG_BINGET => {
                let key = self.memo_key(opcode)?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            APPEND | APPENDS | ADDITEMS | SETITEM | SETITEMS | BUILD => {
                let mut added = match opcode {
                    APPEND | BUILD => self.pop_many(1)?,
                    SETITEM => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                let target = self.top()?;
                let are_pairs = added.len().is_multiple_of(2);
                match (opcode, &mut self.objects[target]) {
                    (APPEND | APPENDS, Object::List(items)) | (ADDITEMS, Object::Set(items)) => {
                        items.append(&mut added)
                    }
                    (SETITEM | SETITEMS, Object::Dict(entries)) if are_pairs => {
                        entries.append(&mut added)
                    }
                    (APPEND | APPENDS | ADDITEMS, Object::Call(call)) => {
                        call.items.append(&mut added)
                    }
                    (SETITEM | SETITEMS, Object::Call(call)) if are_pairs => {
                        call.entries.append(&mut added)
                    }
                    (BUILD, Object::Call(call)) => call.state = added.pop(),
                    _ => return Err(malformed()),
                }
            }
            PERSID | EXT1..=EXT4 | NEXT_BUFFER | READONLY_BUFFER => {
                return Err(err!(
                    Unsupported,
                    "pickle's opcode {opcode:#04x} refers to something outside the file"
                ));
            }
            _ => return Err(err!(Damaged, "the pickle has the unknown opcode {opcode:#04x}")),
        }
        Ok(())
    }

    fn memo_key(&mut self, opcode: u8) -> Result<usize> {
        match opcode {
            MEMOIZE => Ok(self.memo.len()),
            PUT | GET => self.line()?.parse().map_err(|_| malformed()),
            BINPUT | BINGET => self.number(1),
            _ => self.number(4),
        }
    }

    fn bytes(&mut self, width: usize, kind: LongKind) -> Result<Object> {
        const LONG_FROM: usize = 4096;
        let len = self.number(width)?;
        if len < LONG_FROM {
            return Ok(kind.object(self.cursor.bytes(len)?));
        }
        let range = self.cursor.skip(len)?;
        self.start += len;
        Ok(Object::Long(range, kind))
    }

    fn number(&mut self, width: usize) -> Result<usize> {
        Ok(match width {
            1 => u8::from_le_bytes(self.cursor.array()?).into(),
            2 => u16::from_le_bytes(self.cursor.array()?).into(),
            4 => self.cursor.u32()? as usize,
            _ => self.cursor.usize()?,
        })
    }

    /// Bytes that follow their length, which has this width.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let len = self.number(width)?;
        self.cursor.input.check_range(self.cursor.position, len)?;
        self.limits.check_index_bytes(self.cursor.position - self.start + len)?;
        self.cursor.bytes(len)
    }

    fn text(&mut self, width: usize) -> Result<Object> {
        let text = String::from_utf8(self.counted(width)?);
        Ok(Object::Str(text.unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into())))
    }

    fn raw_line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        loop {
            self.cursor.input.check_range(self.cursor.position, 1)?;
            let ahead = self.cursor.peek(1)?;
            let end = ahead.iter().position(|&byte| byte == b'\n');
            let part = &ahead[..end.unwrap_or(ahead.len())];
            line.extend(part);
            self.cursor.position += part.len() + usize::from(end.is_some());
            self.limits.check_index_bytes(line.len())?;
            if end.is_some() {
                return Ok(line);
            }
        }
    }

    fn line(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.raw_line()?).into_owned())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self
            .marks
            .pop()
            .and_then(|mark| self.stack.len().checked_sub(mark))
            .ok_or_else(malformed)?;
        self.pop_many(count)
    }
}
