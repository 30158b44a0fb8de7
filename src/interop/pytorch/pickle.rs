//! Pickle's opcodes, as a graph of inert objects. Nothing is imported, and nothing is called:
//! a call is only written down.

use std::collections::HashMap;

use super::opcodes::*;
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
}

struct Machine<'c, 'a> {
    cursor: &'c mut Cursor<'a>,
    limits: Limits,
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
    loop {
        match machine.cursor.array()? {
            [STOP] => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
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
        limits.check_index_bytes(machine.cursor.position - start + machine.joined_bytes)?;
    }
}

fn malformed() -> crate::Error {
    err!(Damaged, "the pickle is malformed")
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
            // Python 2 wrote an int of more than 32 bits as text.
            INT => Object::Int(self.line()?.parse::<i64>().map_err(|_| malformed())?.into()),
            BINFLOAT => Object::Float(f64::from_be_bytes(self.cursor.array()?)),
            SHORT_BINUNICODE => self.text(1)?,
            BINUNICODE => self.text(4)?,
            BINUNICODE8 => self.text(8)?,
            // Python 2's `str` is text or bytes.
            SHORT_BINSTRING | BINSTRING => {
                String::from_utf8(self.counted(if opcode == SHORT_BINSTRING { 1 } else { 4 })?)
                    .map_or_else(|bytes| Object::Bytes(bytes.into_bytes()), Object::Str)
            }
            SHORT_BINBYTES => Object::Bytes(self.counted(1)?),
            BINBYTES => Object::Bytes(self.counted(4)?),
            BINBYTES8 => Object::Bytes(self.counted(8)?),
            BYTEARRAY8 => Object::ByteArray(self.counted(8)?),
            EMPTY_TUPLE => Object::Tuple(Vec::new()),
            TUPLE1..=TUPLE3 => Object::Tuple(self.pop_many(usize::from(opcode - TUPLE1 + 1))?),
            TUPLE => Object::Tuple(self.pop_to_mark()?),
            EMPTY_LIST => Object::List(Vec::new()),
            LIST => Object::List(self.pop_to_mark()?),
            EMPTY_DICT => Object::Dict(Vec::new()),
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
                Object::Call(
                    Call {
                        callee: parts[0],
                        arguments: parts[1],
                        state: parts.get(2).copied(),
                        items: Vec::new(),
                        entries: Vec::new(),
                    }
                    .into(),
                )
            }
            _ => return self.change(opcode),
        };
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
            BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = if opcode == MEMOIZE {
                    self.memo.len()
                } else {
                    self.number(if opcode == BINPUT { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            BINGET | LONG_BINGET => {
                let key = self.number(if opcode == BINGET { 1 } else { 4 })?;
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
            FLOAT
            | LONG
            | PERSID
            | STRING
            | UNICODE
            | DICT
            | GET
            | INST
            | OBJ
            | PUT
            | EXT1..=EXT4
            | NEXT_BUFFER
            | READONLY_BUFFER => {
                return Err(err!(
                    Unsupported,
                    "pickle's opcode {opcode:#04x} is not one that torch.save writes with protocols 2 to 5"
                ));
            }
            _ => return Err(err!(Damaged, "the pickle has the unknown opcode {opcode:#04x}")),
        }
        Ok(())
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

    fn line(&mut self) -> Result<String> {
        let len = self
            .cursor
            .peek(1024)?
            .iter()
            .take(1024)
            .position(|&byte| byte == b'\n')
            .ok_or_else(malformed)?;
        Ok(String::from_utf8_lossy(&self.cursor.bytes(len + 1)?[..len]).into_owned())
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

/// Readers of objects that must be of one kind.
impl Pickle {
    pub fn sequence(&self, id: Id) -> Result<&[Id]> {
        match &self.objects[id] {
            Object::Tuple(items) | Object::List(items) => Ok(items),
            _ => Err(err!(Damaged, "the pickle has something else where a tuple belongs")),
        }
    }

    pub fn text(&self, id: Id) -> Result<&str> {
        match &self.objects[id] {
            Object::Str(text) | Object::Global(text) => Ok(text),
            _ => Err(err!(Damaged, "the pickle has something else where a name belongs")),
        }
    }

    pub fn size(&self, id: Id) -> Result<usize> {
        let size = if let Object::Int(int) = &self.objects[id] { int.to() } else { None };
        size.ok_or_else(|| {
            err!(Damaged, "a size, a stride or an offset is negative, or no integer")
        })
    }

    pub fn sizes(&self, id: Id, limits: &Limits) -> Result<Vec<usize>> {
        // It may be a `torch.Size`.
        let id = match self.call(id) {
            Some((_, &[inner], _)) => inner,
            _ => id,
        };
        limits.check_rank(self.sequence(id)?.len())?;
        self.sequence(id)?.iter().map(|&item| self.size(item)).collect()
    }

    pub fn is_true(&self, id: Id) -> bool {
        matches!(self.objects[id], Object::Bool(true))
    }

    /// The name of what was called, and its arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id], &Call)> {
        let Object::Call(call) = &self.objects[id] else { return None };
        // A whole module in a legacy file has its class as ("module", class, file, source).
        let callee = match self.objects[call.callee] {
            Object::Persistent(id) => *self.sequence(id).ok()?.get(1)?,
            _ => call.callee,
        };
        Some((self.text(callee).unwrap_or("object"), self.sequence(call.arguments).ok()?, call))
    }
}
