//! Readers of a pickle's objects that must be of one kind.

use super::pickle::{Call, Id, Object, Pickle};
use crate::backend::Input;
use crate::base::error::{Result, err};
use crate::base::limits::Limits;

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

    /// The keys and values of a dict, of a subclass of one, or of an object's attributes.
    pub fn pairs(&self, id: Id) -> &[[Id; 2]] {
        let dict = |id: Id| match &self.objects[id] {
            Object::Dict(entries) => Some(entries),
            _ => None,
        };
        let entries = match &self.objects[id] {
            Object::Call(call) if call.entries.is_empty() => call.state.and_then(dict),
            Object::Call(call) => Some(&call.entries),
            _ => dict(id),
        };
        entries.map_or(&[], |entries| entries.as_chunks().0)
    }

    /// An entry or an attribute that is there, and is not `None`.
    pub fn get(&self, id: Id, name: &str) -> Option<Id> {
        let is_named =
            |[key, _]: &&[Id; 2]| matches!(&self.objects[*key], Object::Str(key) if key == name);
        let [_, value] = *self.pairs(id).iter().find(is_named)?;
        (!matches!(self.objects[value], Object::None)).then_some(value)
    }

    pub fn field(&self, id: Id, name: &str) -> Result<Id> {
        self.get(id, name).ok_or_else(|| err!(Damaged, "an object in the pickle has no {name}"))
    }

    /// Bytes, in any of the ways in which the protocols write them. Long ones are not read.
    pub fn bytes(&self, id: Id) -> Option<Input> {
        let bytes = match (&self.objects[id], self.call(id)) {
            (Object::Long(range, _), _) => return self.input.window(range.start, range.len()).ok(),
            (Object::Bytes(bytes) | Object::ByteArray(bytes), _) => bytes.clone(),
            (Object::Str(text), _) => text.clone().into_bytes(),
            (_, Some(("_codecs.encode", &[text, _], _))) => self
                .text(text)
                .ok()?
                .chars()
                .map(|c| u8::try_from(c).ok())
                .collect::<Option<_>>()?,
            (_, Some(("builtins.bytes" | "__builtin__.bytes", [], _))) => Vec::new(),
            _ => return None,
        };
        Some(Input::from_bytes(bytes.into(), self.input.path()))
    }
}
