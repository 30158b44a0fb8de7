//! The parts of DeepSpeed's files that must be of one kind.

use crate::base::error::{Error, Result, err};
use crate::flow::LazyBlob;
use crate::state::{Map, Value};

fn unexpected(found: &Value, wanted: &str) -> Error {
    err!(Damaged, "DeepSpeed's file has {} where {wanted} belongs", found.description())
}

pub(super) trait Fields {
    /// An entry that is there, and is not `None`.
    fn find(&self, key: &str) -> Option<&Value>;
    fn field(&self, key: &str) -> Result<&Value>;
    fn item(&self, at: usize) -> Result<&Value>;
    fn map(&self) -> Result<&Map>;
    fn list(&self) -> Result<&[Value]>;
    fn blob(&self) -> Result<&LazyBlob>;
    fn size(&self) -> Result<usize>;
    fn sizes(&self) -> Result<Vec<usize>>;
    /// Pairs of names, from a dict or, in older versions, a list.
    fn pairs(&self) -> Result<Vec<(String, String)>>;
}

impl Fields for Value {
    fn find(&self, key: &str) -> Option<&Value> {
        self.map().ok()?.get(key).filter(|value| **value != Value::Null)
    }

    fn field(&self, key: &str) -> Result<&Value> {
        self.find(key).ok_or_else(|| err!(Damaged, "DeepSpeed's file has no \"{key}\""))
    }

    fn item(&self, at: usize) -> Result<&Value> {
        self.list()?
            .get(at)
            .ok_or_else(|| err!(Damaged, "DeepSpeed's file has nothing for group {at}"))
    }

    fn map(&self) -> Result<&Map> {
        match self.untagged() {
            Value::Map(map) => Ok(map),
            other => Err(unexpected(other, "a dict")),
        }
    }

    fn list(&self) -> Result<&[Value]> {
        match self.untagged() {
            Value::List(items) => Ok(items),
            other => Err(unexpected(other, "a list")),
        }
    }

    fn blob(&self) -> Result<&LazyBlob> {
        match self.untagged() {
            Value::Blob(blob) => Ok(blob),
            other => Err(unexpected(other, "a tensor")),
        }
    }

    fn size(&self) -> Result<usize> {
        let size = if let Value::Int(int) = self.untagged() { int.to() } else { None };
        size.ok_or_else(|| unexpected(self, "a count"))
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        self.list()?.iter().map(Fields::size).collect()
    }

    fn pairs(&self) -> Result<Vec<(String, String)>> {
        let text = |value: &Value| match value {
            Value::Str(text) => Ok(text.clone()),
            other => Err(unexpected(other, "a name")),
        };
        match self.map() {
            Ok(map) => map.iter().map(|(key, value)| Ok((key.to_string(), text(value)?))).collect(),
            Err(_) => self
                .list()?
                .iter()
                .map(|pair| Ok((text(pair.item(0)?)?, text(pair.item(1)?)?)))
                .collect(),
        }
    }
}
