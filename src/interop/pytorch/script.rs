//! TorchScript archives. The code is never run: it only says which attributes are weights.

use std::collections::HashMap;

use super::zipped::{Archive, top_folder};
use super::{Modules, Unpickled};
use crate::base::error::Result;
use crate::base::limits::Limits;
use crate::interop::detect::Probe;
use crate::interop::handler::{Handler, KnownBy};
use crate::interop::import::Importer;
use crate::interop::{Imported, Opening, tags};
use crate::state::{Map, State, Value};

pub(in crate::interop) const HANDLER: Handler = Handler::of_trees(KnownBy::Contents(is_own), read);

pub(super) fn is_own(probe: &Probe<'_>) -> Result<bool> {
    let names = probe.zip_names()?.unwrap_or_default();
    Ok(top_folder(names.iter())
        .is_some_and(|folder| names.contains(&format!("{folder}constants.pkl"))))
}

/// For each class of module, the names of its parameters and then of its buffers.
type Weights = HashMap<String, Vec<String>>;

fn declared_weights(archive: &Archive, limits: &Limits) -> Result<Weights> {
    let mut classes = Weights::new();
    let mut total = 0usize;
    for (name, entry) in &archive.entries {
        let Some(path) = name.strip_prefix("code/").and_then(|name| name.strip_suffix(".py"))
        else {
            continue;
        };
        total = total.saturating_add(entry.len);
        limits.check_index_bytes(total)?;
        let mut class = String::new();
        for line in String::from_utf8_lossy(&archive.read(name, limits)?).lines() {
            if let Some(rest) = line.strip_prefix("class ") {
                class = format!(
                    "{}.{}",
                    path.replace('/', "."),
                    rest.split(['(', ':']).next().unwrap_or("")
                );
            } else if line.starts_with("  __parameters__ = [")
                || line.starts_with("  __buffers__ = [")
            {
                let names = line.split('"').skip(1).step_by(2).map(str::to_owned);
                classes.entry(class.clone()).or_default().extend(names);
            }
        }
    }
    Ok(classes)
}

#[derive(Default)]
struct Gathered {
    state_dict: Map,
    others: Vec<String>,
}

impl Gathered {
    fn add(&mut self, classes: &Weights, name: &str, value: &Value) -> Result<()> {
        let class = match value {
            Value::Tagged(tag, _) => {
                tag.strip_prefix("pickle:").filter(|class| class.starts_with("__torch__."))
            }
            _ => None,
        };
        let blobs = || State::from_root(Map::from_iter([(name, value.clone())]));
        match (class, value.untagged()) {
            (Some(class), Value::Map(attributes)) if classes.contains_key(class) => {
                let joined = |key: &dyn std::fmt::Display| {
                    format!("{name}{}{key}", if name.is_empty() { "" } else { "." })
                };
                let mut rest = attributes.clone();
                for key in &classes[class] {
                    if let Some(weight) = rest.remove(key).filter(|weight| *weight != Value::Null) {
                        self.state_dict.insert(joined(key), weight.untagged().clone())?;
                    }
                }
                rest.iter().try_for_each(|(key, child)| self.add(classes, &joined(key), child))?;
            }
            // A quantized layer packs its weights in a way of its own.
            (Some(_), _) if !blobs().blobs().is_empty() => {
                self.state_dict.insert(name, value.clone())?
            }
            _ => self.others.extend(blobs().blobs().into_iter().map(|(name, _)| name)),
        }
        Ok(())
    }
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let limits = importer.limits;
    let archive = Archive::open(&mut importer, opening.settings.verify, "data.pkl")?;
    let mut tree = |contents: Unpickled| {
        let root = contents.pickle.root;
        contents.state(root, &mut importer, Modules::AsPickled).map(Value::from)
    };
    let module = tree(archive.unpickle("data", &limits)?)?;
    let constants = tree(archive.unpickle("constants", &limits)?)?;
    // Each class of the archive's own was warned of as unknown.
    importer
        .warnings
        .retain(|warning| !warning.subject().is_some_and(|class| class.starts_with("__torch__.")));

    let mut gathered = Gathered::default();
    gathered.add(&declared_weights(&archive, &limits)?, "", &module)?;
    let Gathered { mut state_dict, mut others } = gathered;
    let mut unlisted = if let Value::Map(attributes) = module.untagged() {
        attributes.clone()
    } else {
        Map::new()
    };
    // Freezing turns the weights into constants, which have only the names that the code uses.
    let is_frozen = state_dict.is_empty();
    if let Value::List(constants) = constants.untagged() {
        for (at, constant) in constants.iter().enumerate() {
            let name = format!("CONSTANTS.c{at}");
            if is_frozen {
                state_dict.insert(name, constant.clone())?;
            } else {
                unlisted.replace(&name, constant.clone());
                others.push(name);
            }
        }
    }
    importer.warn_of_unlisted("not in the module's state_dict", &others);
    let state = State::from_root(Value::tagged(tags::ORDERED_DICT, state_dict))
        .with_unlisted(unlisted.into());
    Ok(Imported { has_checksums: archive.has_checksums, ..importer.finish_with(state) })
}
