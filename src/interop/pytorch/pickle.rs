//! Pickle's opcodes, as a graph of inert objects. Nothing is imported, and nothing is called:
//! a call is only written down.

use std::collections::HashMap;

use crate::error::{Result, ensure, err};
use crate::interop::cursor::Cursor;
use crate::limits::Limits;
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
            [b'.'] => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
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
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'K' => Object::Int(self.number(1)?.into()),
            b'M' => Object::Int(self.number(2)?.into()),
            b'J' => Object::Int((self.number(4)? as i32).into()),
            0x8a | 0x8b => Object::Int(Int::from_le_bytes(&self.counted(if opcode == 0x8a {
                1
            } else {
                4
            })?)),
            // Python 2 wrote an int of more than 32 bits as text.
            b'I' => Object::Int(self.line()?.parse::<i64>().map_err(|_| malformed())?.into()),
            b'G' => Object::Float(f64::from_be_bytes(self.cursor.array()?)),
            0x8c => self.text(1)?,
            b'X' => self.text(4)?,
            0x8d => self.text(8)?,
            // Python 2's `str` is text or bytes.
            b'U' | b'T' => String::from_utf8(self.counted(if opcode == b'U' { 1 } else { 4 })?)
                .map_or_else(|bytes| Object::Bytes(bytes.into_bytes()), Object::Str),
            b'C' => Object::Bytes(self.counted(1)?),
            b'B' => Object::Bytes(self.counted(4)?),
            0x8e => Object::Bytes(self.counted(8)?),
            0x96 => Object::ByteArray(self.counted(8)?),
            b')' => Object::Tuple(Vec::new()),
            0x85..=0x87 => Object::Tuple(self.pop_many(usize::from(opcode - 0x84))?),
            b't' => Object::Tuple(self.pop_to_mark()?),
            b']' => Object::List(Vec::new()),
            b'l' => Object::List(self.pop_to_mark()?),
            b'}' => Object::Dict(Vec::new()),
            0x8f => Object::Set(Vec::new()),
            0x91 => Object::FrozenSet(self.pop_to_mark()?),
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.pop_many(2)?.iter().map(|&id| &self.objects[id]).collect::<Vec<_>>()
                [..]
            {
                [Object::Str(module), Object::Str(name)] => {
                    self.joined_bytes += module.len() + name.len();
                    Object::Global(format!("{module}.{name}"))
                }
                _ => return Err(malformed()),
            },
            b'Q' => Object::Persistent(self.pop()?),
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_many(if opcode == 0x92 { 3 } else { 2 })?;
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
            0x80 => {
                let protocol = self.number(1)?;
                ensure!(protocol <= 5, TooNew, "pickle protocol {protocol} is unknown");
            }
            0x95 => drop(self.number(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_to_mark()?),
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len()
                } else {
                    self.number(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            b'a' | b'e' | 0x90 | b's' | b'u' | b'b' => {
                let mut added = match opcode {
                    b'a' | b'b' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                let target = self.top()?;
                let are_pairs = added.len().is_multiple_of(2);
                match (opcode, &mut self.objects[target]) {
                    (b'a' | b'e', Object::List(items)) | (0x90, Object::Set(items)) => {
                        items.append(&mut added)
                    }
                    (b's' | b'u', Object::Dict(entries)) if are_pairs => entries.append(&mut added),
                    (b'a' | b'e' | 0x90, Object::Call(call)) => call.items.append(&mut added),
                    (b's' | b'u', Object::Call(call)) if are_pairs => {
                        call.entries.append(&mut added)
                    }
                    (b'b', Object::Call(call)) => call.state = added.pop(),
                    _ => return Err(malformed()),
                }
            }
            b'F'
            | b'L'
            | b'P'
            | b'S'
            | b'V'
            | b'd'
            | b'g'
            | b'i'
            | b'o'
            | b'p'
            | 0x82..=0x84
            | 0x97
            | 0x98 => {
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
