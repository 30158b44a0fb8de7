//! A pickle's objects as a state tree. A fixed list of names is understood; any other call
//! becomes a tagged value that holds what it was given.

mod arrays;
mod modules;

use std::collections::{HashMap, HashSet};

use super::keys::{equal_key, stand_in_key};
use super::pickle::{Call, Id, Object, Pickle};
use super::tensors::{self, Tensors};
use crate::base::error::{Result, err};
use crate::base::warning::warning;
use crate::flow::LazyBlob;
use crate::interop::import::Importer;
use crate::interop::tags;
use crate::state::{Key, Map, Value};

pub(in crate::interop::pytorch) struct Converter<'p, 'i, 'a> {
    pickle: &'p Pickle,
    importer: &'i mut Importer<'a>,
    tensors: Tensors<'p>,
    arrays: HashMap<Id, Option<LazyBlob>>,
    /// The objects that are being converted, the outermost first.
    open: Vec<Id>,
    in_cycles: HashSet<Id>,
    /// The flat name so far.
    name: String,
    /// An object that is referred to twice is converted twice, so the results are counted.
    values: usize,
    bytes: usize,
    /// Whether a whole `torch.nn.Module` becomes its state dict.
    flattens_modules: bool,
}

impl<'p, 'i, 'a> Converter<'p, 'i, 'a> {
    pub fn new(pickle: &'p Pickle, importer: &'i mut Importer<'a>, tensors: Tensors<'p>) -> Self {
        Self {
            pickle,
            importer,
            tensors,
            arrays: HashMap::new(),
            open: Vec::new(),
            in_cycles: HashSet::new(),
            name: String::new(),
            values: 0,
            bytes: 0,
            flattens_modules: false,
        }
    }

    /// How often, on average, one object may be referred to. Past this the graph is a bomb.
    const MOST_USES: usize = 64;

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        self.importer.limits.check_index_bytes(self.bytes)
    }

    fn count(&mut self) -> Result<()> {
        self.values += 1;
        self.importer.limits.check_entries(self.values)?;
        self.importer.limits.check_nesting(self.open.len())?;
        if self.values > (1 << 20).max(Self::MOST_USES * self.pickle.objects.len()) {
            return Err(err!(
                Limit,
                "the pickle's shared objects expand more than {} times",
                Self::MOST_USES
            ));
        }
        Ok(())
    }

    pub fn value(&mut self, id: Id) -> Result<Value> {
        let depth = self.open.iter().position(|&open| open == id);
        // Objects that all refer to each other would otherwise be converted along every path.
        if depth.is_some() || self.in_cycles.contains(&id) {
            self.in_cycles.extend(depth.iter().flat_map(|&depth| &self.open[depth..]));
            self.importer.warn(
                "an object contains itself; all but the first reference to it are left out".into(),
            );
            return Ok(Value::tagged("cycle", Value::Null));
        }
        self.count()?;
        self.charge(self.name.len())?;
        self.open.push(id);
        let value = self.convert(id).map_err(|error| {
            if error.blob().is_some() || self.name.is_empty() {
                error
            } else {
                error.in_blob(&self.name)
            }
        });
        self.open.pop();
        value
    }

    fn convert(&mut self, id: Id) -> Result<Value> {
        let long;
        let object = match &self.pickle.objects[id] {
            Object::Long(range, kind) => {
                self.importer.limits.check_index_bytes(range.len())?;
                long = kind.object(self.pickle.input.read_vec(range.start, range.len())?);
                &long
            }
            object => object,
        };
        self.charge(match object {
            Object::Str(text) | Object::Global(text) => text.len(),
            Object::Bytes(bytes) | Object::ByteArray(bytes) => bytes.len(),
            Object::Int(int) if int.to::<i64>().is_none() => int.to_le_bytes().len(),
            _ => 0,
        })?;
        Ok(match object {
            Object::None => Value::Null,
            Object::Bool(value) => Value::Bool(*value),
            Object::Int(value) => value.clone().into(),
            Object::Float(value) => Value::Float(*value),
            Object::Str(text) => text.into(),
            Object::Bytes(bytes) => Value::Bytes(bytes.clone()),
            Object::ByteArray(bytes) => Value::tagged(tags::BYTEARRAY, &bytes[..]),
            Object::List(items) => self.list(items)?,
            Object::Tuple(items) => Value::tagged(tags::TUPLE, self.list(items)?),
            Object::Set(items) => Value::tagged(tags::SET, self.list(items)?),
            Object::FrozenSet(items) => Value::tagged(tags::FROZENSET, self.list(items)?),
            Object::Dict(entries) => self.map(entries)?.into(),
            Object::Global(name) if tensors::dtype_named(name).is_some() => {
                Value::tagged(tags::DTYPE, &name["torch.".len()..])
            }
            Object::Global(name) => Value::tagged("class", name),
            &Object::Persistent(inner) => match self.pickle.sequence(inner)? {
                &[kind, class, ..] if self.pickle.text(kind)? == "module" => self.value(class)?,
                _ => self.tensors.storage(self.importer, &self.name, id)?.into(),
            },
            Object::Long(..) => unreachable!("it was read above"),
            Object::Call(_) if self.flattens_modules && self.is_module(id) => {
                self.state_dict(id)?
            }
            Object::Call(_) => {
                let (callee, arguments, call) = self
                    .pickle
                    .call(id)
                    .ok_or_else(|| err!(Damaged, "a call in the pickle has no arguments"))?;
                self.charge(callee.len())?;
                match self.known(id, callee, arguments, call)? {
                    Some(value) => value,
                    None => self.unknown(callee, arguments, call)?,
                }
            }
        })
    }

    fn child(
        &mut self,
        part: &dyn std::fmt::Display,
        convert: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let length = self.name.len();
        self.name += &format!("{}{part}", if length == 0 { "" } else { "." });
        let value = convert(self);
        self.name.truncate(length);
        value
    }

    fn list(&mut self, items: &[Id]) -> Result<Value> {
        items
            .iter()
            .enumerate()
            .map(|(at, &item)| self.child(&at, |this| this.value(item)))
            .collect::<Result<_>>()
            .map(Value::List)
    }

    fn map(&mut self, entries: &[Id]) -> Result<Map> {
        let mut map = Map::new();
        let mut stand_ins = HashSet::new();
        for (at, pair) in entries.chunks_exact(2).enumerate() {
            let given = self.value(pair[0])?;
            let position = || Key::List(vec!["object".into(), at.into()]);
            let key = equal_key(&given).unwrap_or_else(|| {
                self.importer.warn(
                    "a dict has a key that is an object; its value or its position stands for it"
                        .into(),
                );
                let key = stand_in_key(&given).filter(|key| map.get(key.clone()).is_none());
                stand_ins.extend(key.clone());
                key.unwrap_or_else(position)
            });
            // A real key may equal the stand-in of an earlier one. It then goes by its position, so
            // that neither entry is lost.
            let key = if stand_ins.contains(&key) && map.get(key.clone()).is_some() {
                position()
            } else {
                key
            };
            let value = match key == "_parent".into() && self.is_omegaconf(pair[1]) {
                true => Value::Null,
                false => self.child(&key, |this| this.value(pair[1]))?,
            };
            match map.get_mut(key.clone()) {
                Some(earlier) => *earlier = value,
                None => map.insert(key, value)?,
            }
        }
        Ok(map)
    }

    /// Whether this is a node of an OmegaConf config. Each has a `_parent` that points back up the
    /// tree, and is left out so that it does not warn of a cycle.
    fn is_omegaconf(&self, id: Id) -> bool {
        self.pickle.call(id).is_some_and(|(callee, ..)| callee.starts_with("omegaconf."))
    }

    /// A dict's subclass: its entries may be in its arguments, and its attributes in its state.
    fn dict(&mut self, arguments: &[Id], call: &Call) -> Result<Map> {
        let mut entries = match arguments.first().map(|&id| &self.pickle.objects[id]) {
            Some(Object::Dict(entries)) => entries.clone(),
            // Python 2 passed a list of pairs.
            Some(Object::List(pairs)) => {
                let pairs = pairs.iter().map(|&pair| {
                    self.pickle
                        .sequence(pair)?
                        .first_chunk::<2>()
                        .copied()
                        .ok_or_else(|| err!(Damaged, "a dict's entry is not a pair"))
                });
                pairs.collect::<Result<Vec<_>>>()?.concat()
            }
            _ => Vec::new(),
        };
        entries.extend(&call.entries);
        let mut map = self.map(&entries)?;
        if let Some(Object::Dict(attributes)) = call.state.map(|id| &self.pickle.objects[id]) {
            for (key, value) in self.map(attributes)?.into_entries() {
                if map.insert(key.clone(), Value::tagged(tags::ATTRIBUTE, value)).is_err() {
                    self.importer.warn(format!(
                        "a dict's attribute \"{key}\" is left out, since a key has that name"
                    ));
                }
            }
        }
        Ok(map)
    }

    fn known(
        &mut self,
        id: Id,
        callee: &str,
        arguments: &[Id],
        call: &Call,
    ) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let (module, name) = callee.rsplit_once('.').unwrap_or(("", callee));
        let family = match module {
            "builtins" | "__builtin__" => "builtins",
            "pathlib" | "pathlib._local" => "pathlib",
            _ if module.starts_with("numpy.") => {
                return self.numpy(id, name, arguments, call.state);
            }
            _ => module,
        };
        let graded = |value: Value, flag: Option<&Id>| match flag {
            Some(&flag) if pickle.is_true(flag) => Value::tagged(tags::REQUIRES_GRAD, value),
            _ => value,
        };
        if let ("_rebuild_parameter_with_state" | "_rebuild_from_type_v2", &[_, _, _, state]) =
            (name, arguments)
            && !matches!(&pickle.objects[state], Object::Dict(entries) if entries.is_empty())
            && !matches!(pickle.objects[state], Object::None)
        {
            self.importer.warn("a tensor has attributes of its own, which are left out".into());
        }
        Ok(Some(match (family, name, arguments) {
            ("torch._utils", "_rebuild_tensor_v3", &[_, _, _, _, _, _, dtype, ..])
                if tensors::dtype_named(pickle.text(dtype)?).is_none() =>
            {
                self.charge(pickle.text(dtype)?.len())?;
                self.importer.unreadable(
                    &self.name,
                    format!("its type, {}, is not one of ours", pickle.text(dtype)?),
                )
            }
            (
                "torch._utils",
                "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3",
                _,
            ) => graded(
                self.tensors
                    .tensor(self.importer, &self.name, arguments, name.ends_with('3'))?
                    .into(),
                arguments.get(4),
            ),
            (
                "torch._utils",
                "_rebuild_parameter" | "_rebuild_parameter_with_state",
                &[data, ..],
            ) => Value::tagged(tags::PARAMETER, graded(self.value(data)?, arguments.get(1))),
            (
                "torch._tensor",
                "_rebuild_from_type_v2" | "_rebuild_from_type",
                &[rebuild, _, inner, _],
            ) => match pickle.text(rebuild)? {
                rebuild if rebuild.starts_with("torch._utils._rebuild_tensor") => {
                    return self.known(id, rebuild, pickle.sequence(inner)?, call);
                }
                _ => return Ok(None),
            },
            // Before torch 1.0.
            ("torch.nn.parameter", "Parameter", &[data, ref flag @ ..]) => {
                let tensor = self.value(data)?.untagged().clone();
                let is_trained = flag.first().is_none_or(|&flag| pickle.is_true(flag));
                let tensor =
                    if is_trained { Value::tagged(tags::REQUIRES_GRAD, tensor) } else { tensor };
                Value::tagged(tags::PARAMETER, tensor)
            }
            // TorchScript notes the types of its lists and dicts.
            ("torch.jit._pickle", _, &[inner, ..]) => self.value(inner)?,
            ("jax._src.array", "_reconstruct_array", &[_, _, state, _]) => {
                return self.numpy(id, "_reconstruct", &[], Some(state));
            }
            ("torch", "Size", &[dims]) => {
                Value::tagged(tags::SIZE, self.list(pickle.sequence(dims)?)?)
            }
            ("torch", "device", &[kind]) => Value::tagged(tags::DEVICE, self.value(kind)?),
            ("torch", "device", &[kind, index]) => {
                self.charge(pickle.text(kind)?.len())?;
                Value::tagged(
                    tags::DEVICE,
                    format!("{}:{}", pickle.text(kind)?, pickle.size(index)?),
                )
            }
            ("collections", "OrderedDict", _) => {
                Value::tagged(tags::ORDERED_DICT, self.dict(arguments, call)?)
            }
            ("collections", "Counter", _) => {
                Value::tagged(tags::COUNTER, self.dict(arguments, call)?)
            }
            ("collections", "defaultdict", _) => self.dict(&[], call)?.into(),
            ("argparse", "Namespace", []) => Value::tagged(
                tags::NAMESPACE,
                call.state.map_or(Ok(Map::new().into()), |state| self.value(state))?,
            ),
            ("builtins", "set", &[items]) => {
                Value::tagged(tags::SET, self.list(pickle.sequence(items)?)?)
            }
            ("builtins", "frozenset", &[items]) => {
                Value::tagged(tags::FROZENSET, self.list(pickle.sequence(items)?)?)
            }
            ("builtins", "complex", [_, _]) => Value::tagged(tags::COMPLEX, self.list(arguments)?),
            ("builtins", "bytearray", []) => Value::tagged(tags::BYTEARRAY, &[][..]),
            ("builtins", "bytearray", &[bytes]) => {
                Value::tagged(tags::BYTEARRAY, self.value(bytes)?)
            }
            ("builtins", "bytes", []) | ("_codecs", "encode", _) => {
                let Some(bytes) = pickle.bytes(id) else { return Ok(None) };
                self.charge(bytes.len())?;
                Value::Bytes(bytes.read_vec(0, bytes.len())?)
            }
            ("pathlib", "PosixPath" | "WindowsPath" | "Path", parts) => {
                let parts =
                    parts.iter().map(|&part| pickle.text(part)).collect::<Result<Vec<_>>>()?;
                self.charge(parts.iter().map(|part| part.len() + 1).sum())?;
                Value::tagged(
                    tags::PATH,
                    std::path::PathBuf::from_iter(parts).to_string_lossy().into_owned(),
                )
            }
            _ => return Ok(None),
        }))
    }

    /// A call that we do not know, as a tagged value. It holds the one part that the call has, or a
    /// map of its parts if it has several.
    fn unknown(&mut self, callee: &str, arguments: &[Id], call: &Call) -> Result<Value> {
        let unknown = warning!(
            UnknownClass,
            "{callee} is not known, and was not run; what it was given is kept as a tagged value"
        );
        self.importer.add_warning(unknown.about(callee));
        // A dict whose attributes are its entries is its own state.
        let state = call.state.filter(|state| self.open.last() != Some(state)).filter(
            |&id| !matches!(&self.pickle.objects[id], Object::Dict(entries) if entries.is_empty()),
        );
        let given = [
            ("arguments", !arguments.is_empty()),
            ("state", state.is_some()),
            ("items", !call.items.is_empty()),
            ("entries", !call.entries.is_empty()),
        ];
        let given: Vec<_> =
            given.into_iter().filter_map(|(part, is_given)| is_given.then_some(part)).collect();
        let convert = |this: &mut Self, part: &str| match (part, state) {
            ("arguments", _) => this.list(arguments),
            ("state", Some(state)) => this.value(state),
            ("items", _) => this.list(&call.items),
            _ => this.map(&call.entries).map(Value::Map),
        };
        let inner = match given[..] {
            [] => Value::Null,
            // Without its tag, the attributes of an empty dict would be taken for its entries.
            ["state"] => Value::tagged(tags::PICKLED_STATE, convert(self, "state")?),
            [part] => match convert(self, part)? {
                // A reader would take this map for the call's parts, so it is named as one of two.
                Value::Map(map) if looks_like_parts(&map) => {
                    let mut parts = Map::new();
                    parts.insert("arguments", Value::List(Vec::new()))?;
                    parts.insert(part, map)?;
                    parts.into()
                }
                lone => lone,
            },
            _ => {
                let mut map = Map::new();
                given.iter().try_for_each(|&part| {
                    map.insert(part, self.child(&part, |this| convert(this, part))?)
                })?;
                map.into()
            }
        };
        // The prefix keeps a file from passing off its own name as one of our tags.
        Ok(Value::tagged(format!("pickle:{callee}"), inner))
    }
}

/// Whether a map has the form in which a call with several parts is given.
fn looks_like_parts(map: &Map) -> bool {
    const PARTS: [&str; 4] = ["arguments", "state", "items", "entries"];
    map.len() > 1 && map.iter().all(|(key, _)| PARTS.iter().any(|&part| *key == part.into()))
}
