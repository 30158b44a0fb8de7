//! A state tree as a pickle that `torch.load(weights_only=True)` accepts.
//!
//! That reader takes part of protocol 2, and calls only a short list of names. A tagged value that
//! the list has no name for is written as what is under its tag.

use std::collections::HashMap;

use super::Storages;
use crate::base::error::{Result, err};
use crate::interop::pytorch::keys::equal_key;
use crate::interop::pytorch::opcodes::*;
use crate::interop::pytorch::tensors::dtype_named;
use crate::interop::tags;
use crate::state::{Int, Key, Map, Value};

/// `torch.device` refuses a kind of device that it does not know, and the whole load would fail.
const DEVICES: [&str; 8] = ["cpu", "cuda", "mps", "xpu", "xla", "hpu", "mtia", "meta"];

pub(super) struct Pickler<'a> {
    out: Vec<u8>,
    pub storages: &'a Storages<'a>,
    /// The number under which the pickle remembers each global.
    globals: HashMap<String, u32>,
}

pub(super) fn pickle(root: &Value, storages: &Storages<'_>) -> Result<Vec<u8>> {
    let mut pickler = Pickler { out: vec![PROTO, 2], storages, globals: HashMap::new() };
    pickler.value(root)?;
    pickler.out.push(STOP);
    Ok(pickler.out)
}

fn is_attribute(value: &Value) -> bool {
    matches!(value, Value::Tagged(tag, _) if tag == tags::ATTRIBUTE)
}

/// Whether what we write for the value can be in a set.
fn is_hashable(value: &Value) -> bool {
    match value {
        Value::Tagged(tag, inner) if tag == tags::TUPLE => {
            matches!(&**inner, Value::List(items) if items.iter().all(is_hashable))
        }
        Value::Null | Value::Bool(_) | Value::Int(_) | Value::Float(_) => true,
        Value::Str(_) | Value::Bytes(_) => true,
        _ => false,
    }
}

pub(super) fn are_lengths(items: &[Value]) -> bool {
    items.iter().all(|item| matches!(item, Value::Int(int) if int.to::<i64>().is_some()))
}

fn is_device(text: &str) -> bool {
    let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
    DEVICES.contains(&kind) && index.parse::<i8>().is_ok_and(|n| n >= 0 && n.to_string() == index)
}

impl Pickler<'_> {
    pub fn opcode(&mut self, opcode: u8) {
        self.out.push(opcode);
    }

    pub fn bool(&mut self, value: bool) {
        self.opcode(if value { NEWTRUE } else { NEWFALSE });
    }

    pub fn int(&mut self, int: &Int) -> Result<()> {
        if let Some(byte) = int.to::<u8>() {
            self.out.extend([BININT1, byte]);
        } else if let Some(word) = int.to::<i32>() {
            self.opcode(BININT);
            self.out.extend(word.to_le_bytes());
        } else {
            let bytes = int.to_le_bytes();
            // torch's reader has no opcode for a longer integer.
            let Ok(len) = u8::try_from(bytes.len()) else { return self.text(&int.to_string()) };
            self.out.extend([LONG1, len]);
            self.out.extend(bytes);
        }
        Ok(())
    }

    pub fn text(&mut self, text: &str) -> Result<()> {
        let len = u32::try_from(text.len())
            .map_err(|_| err!(Limit, "a pickle holds no string of {} bytes", text.len()))?;
        self.opcode(BINUNICODE);
        self.out.extend(len.to_le_bytes());
        self.out.extend(text.bytes());
        Ok(())
    }

    /// `name` is a module and a name in it, joined by a dot.
    pub fn global(&mut self, name: &str) {
        if let Some(number) = self.globals.get(name) {
            self.out.push(LONG_BINGET);
            self.out.extend(number.to_le_bytes());
            return;
        }
        let (module, own) = name.rsplit_once('.').expect("it has a module");
        let number = self.globals.len() as u32;
        self.opcode(GLOBAL);
        self.out.extend(format!("{module}\n{own}\n").bytes());
        self.opcode(LONG_BINPUT);
        self.out.extend(number.to_le_bytes());
        self.globals.insert(name.into(), number);
    }

    /// A tuple of whatever `items` writes.
    pub fn tuple(&mut self, items: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.opcode(MARK);
        items(self)?;
        self.opcode(TUPLE);
        Ok(())
    }

    pub fn call(
        &mut self,
        callee: &str,
        arguments: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.global(callee);
        self.tuple(arguments)?;
        self.opcode(REDUCE);
        Ok(())
    }

    pub fn values<'v>(&mut self, items: impl IntoIterator<Item = &'v Value>) -> Result<()> {
        items.into_iter().try_for_each(|item| self.value(item))
    }

    fn list(&mut self, items: &[Value]) -> Result<()> {
        self.out.extend([EMPTY_LIST, MARK]);
        self.values(items)?;
        self.opcode(APPENDS);
        Ok(())
    }

    fn key(&mut self, key: &Key) -> Result<()> {
        match key {
            Key::Str(text) => self.text(text),
            Key::List(keys) => self.tuple(|this| keys.iter().try_for_each(|key| this.key(key))),
            scalar => self.value(&scalar.clone().into()),
        }
    }

    /// Adds entries to the dict that was written last.
    fn entries<'v>(&mut self, entries: impl Iterator<Item = (&'v Key, &'v Value)>) -> Result<()> {
        self.opcode(MARK);
        for (key, value) in entries {
            self.key(key)?;
            self.value(value)?;
        }
        self.opcode(SETITEMS);
        Ok(())
    }

    /// Writes a plain dict. Entries that stand for attributes, such as `_metadata`, are left out: a
    /// plain dict cannot have attributes, and as keys they would break `load_state_dict`.
    fn dict(&mut self, map: &Map) -> Result<()> {
        self.opcode(EMPTY_DICT);
        self.entries(map.iter().filter(|(_, value)| !is_attribute(value)))
    }

    fn ordered_dict(&mut self, map: &Map) -> Result<()> {
        self.call("collections.OrderedDict", |_| Ok(()))?;
        self.entries(map.iter().filter(|(_, value)| !is_attribute(value)))?;
        let mut attributes = map.iter().filter(|(_, value)| is_attribute(value)).peekable();
        if attributes.peek().is_some() {
            self.opcode(EMPTY_DICT);
            self.entries(attributes)?;
            self.opcode(BUILD);
        }
        Ok(())
    }

    pub fn value(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::Null => self.opcode(NONE),
            Value::Bool(value) => self.bool(*value),
            Value::Int(int) => self.int(int)?,
            Value::Float(value) => {
                self.opcode(BINFLOAT);
                self.out.extend(value.to_be_bytes());
            }
            Value::Str(text) => self.text(text)?,
            // Protocol 2 has no bytes, so Python writes them as Latin-1 text.
            Value::Bytes(bytes) => self.call("_codecs.encode", |this| {
                this.text(&String::from_iter(bytes.iter().copied().map(char::from)))?;
                this.text("latin1")
            })?,
            Value::List(items) | Value::PerRank(items) => self.list(items)?,
            Value::Map(map) => self.dict(map)?,
            Value::Blob(blob) => self.tensor(blob, false)?,
            Value::Tagged(tag, inner) => self.tagged(value, tag, inner)?,
        }
        Ok(())
    }

    fn tagged(&mut self, whole: &Value, tag: &str, inner: &Value) -> Result<()> {
        match (tag, inner) {
            (tags::TUPLE, Value::List(items)) => self.tuple(|this| this.values(items)),
            (_, Value::Map(fields)) if tag.starts_with("parablob.namedtuple:") => {
                self.tuple(|this| this.values(fields.iter().map(|(_, value)| value)))
            }
            (tags::SIZE, Value::List(dims)) if are_lengths(dims) => {
                self.call("torch.Size", |this| this.tuple(|this| this.values(dims)))
            }
            (tags::SET | tags::FROZENSET, Value::List(items)) if items.iter().all(is_hashable) => {
                self.call("builtins.set", |this| this.list(items))
            }
            (tags::COMPLEX, Value::List(parts))
                if matches!(parts[..], [Value::Float(_), Value::Float(_)]) =>
            {
                self.call("builtins.complex", |this| this.values(parts))
            }
            (tags::BYTEARRAY, Value::Bytes(_)) => {
                self.call("builtins.bytearray", |this| this.value(inner))
            }
            (tags::ORDERED_DICT, Value::Map(map)) => self.ordered_dict(map),
            (tags::COUNTER, Value::Map(map)) => {
                self.call("collections.Counter", |this| this.dict(map))
            }
            (tags::DTYPE, Value::Str(name)) if dtype_named(&format!("torch.{name}")).is_some() => {
                self.global(&format!("torch.{name}"));
                Ok(())
            }
            (tags::DEVICE, Value::Str(text)) if is_device(text) => {
                self.call("torch.device", |this| this.text(text))
            }
            // A metric or a learning rate is of more use as a number than as a tensor.
            (tags::NUMPY_SCALAR, Value::Blob(blob)) if blob.shape().is_empty() => {
                match equal_key(whole) {
                    Some(number) => self.key(&number),
                    None => self.value(inner),
                }
            }
            _ => self.tagged_tensor(tag, inner),
        }
    }
}
