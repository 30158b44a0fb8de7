//! A whole `torch.nn.Module` in a pickle, as the state dict that it would give.

use super::Converter;
use crate::base::error::Result;
use crate::interop::pytorch::pickle::{Id, Object};
use crate::interop::tags;
use crate::state::{Map, State, Value};

const TABLES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

impl Converter<'_, '_, '_> {
    /// Converts the pickle's tree, with each module as its state dict.
    pub fn state(mut self, root: Id) -> Result<State> {
        self.flattens_modules = true;
        Ok(State::from_root(self.value(root)?))
    }

    pub(super) fn is_module(&self, id: Id) -> bool {
        TABLES.iter().all(|name| self.pickle.get(id, name).is_some())
    }

    pub(super) fn state_dict(&mut self, module: Id) -> Result<Value> {
        let mut entries = Map::new();
        let mut left_out = Vec::new();
        self.gather(module, "", &mut entries, &mut left_out)?;
        self.importer.warn_of_unlisted("not in the module's state_dict", &left_out);
        Ok(Value::tagged(tags::ORDERED_DICT, entries))
    }

    fn holds_a_tensor(&mut self, id: Id, depth: usize) -> Result<bool> {
        let pickle = self.pickle;
        if pickle.call(id).is_some_and(|(callee, ..)| callee.starts_with("torch._utils._rebuild")) {
            return Ok(true);
        }
        let Some(depth) = depth.checked_sub(1) else { return Ok(false) };
        let values = pickle.pairs(id).iter().map(|[_, value]| value);
        for &item in pickle.sequence(id).unwrap_or_default().iter().chain(values) {
            self.count()?;
            if self.holds_a_tensor(item, depth)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn gather(
        &mut self,
        module: Id,
        prefix: &str,
        entries: &mut Map,
        left_out: &mut Vec<String>,
    ) -> Result<()> {
        let pickle = self.pickle;
        let members = |table: &str| {
            let pairs = pickle.get(module, table).map_or(&[][..], |table| pickle.pairs(table));
            pairs.iter().filter(|[_, value]| !matches!(pickle.objects[*value], Object::None))
        };
        let transient = match pickle.get(module, "_non_persistent_buffers_set") {
            Some(set) => self.value(set)?.untagged().clone(),
            None => Value::Null,
        };
        self.count()?;
        self.charge(prefix.len())?;
        for &[key, tensor] in members("_parameters").chain(members("_buffers")) {
            let key = pickle.text(key)?;
            let name = format!("{prefix}{key}");
            if matches!(&transient, Value::List(names) if names.contains(&key.into())) {
                left_out.push(name);
                continue;
            }
            let tensor = self.child(&name, |this| this.value(tensor))?;
            let detached = if matches!(tensor.untagged(), Value::Blob(_)) {
                tensor.untagged()
            } else {
                &tensor
            };
            entries.insert(name, detached.clone())?;
        }
        for &[key, attribute] in pickle.pairs(module) {
            let is_table = pickle.text(key).is_ok_and(|key| TABLES.contains(&key));
            if !is_table && self.holds_a_tensor(attribute, 3)? {
                left_out.push(format!("{prefix}{}", pickle.text(key)?));
            }
        }
        for &[key, child] in members("_modules") {
            let name = format!("{prefix}{}", pickle.text(key)?);
            if !self.is_module(child) || self.open.contains(&child) {
                // A quantized layer pickles itself in a way of its own.
                let value = self.child(&name, |this| this.value(child))?;
                entries.insert(name, value)?;
                continue;
            }
            self.open.push(child);
            let gathered = self.gather(child, &format!("{name}."), entries, left_out);
            self.open.pop();
            gathered?;
        }
        Ok(())
    }
}
