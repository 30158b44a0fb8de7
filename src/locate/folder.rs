//! Opening a folder as one checkpoint.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::run_folder::{TRAINER_STATE, step_number};
use super::{OpenOptions, weights};
use crate::backend::{self, Directory};
use crate::base::error::{Error, ErrorKind, Result, err};
use crate::base::listing::some_of;
use crate::base::warning::warning;
use crate::checkpoint::Checkpoint;
use crate::interop::{Format, Imported, json};
use crate::state::{COMPANION, Key, Map, State, Value};
use crate::store::Store;

const PIPELINE: &str = "model_index.json";
/// The file in which DeepSpeed names the subfolder of its newest checkpoint.
const LATEST: &str = "latest";
/// Where accelerate puts a model that FSDP has sharded.
const SHARDED_MODEL: &str = "pytorch_model_fsdp_0";
/// Where Lightning puts all but the tensors of a sharded checkpoint.
const UNSHARDED_REST: &str = "meta.pt";
const ADAPTER: &str = "adapter_config.json";

pub(super) struct Folder<'a> {
    options: &'a OpenOptions,
    names: Vec<String>,
    directory: Arc<dyn Directory>,
    /// How many folders were entered to reach this one. It is bounded, since links can make a loop.
    depth: usize,
}

/// Puts a part into the whole, under a key.
fn join(whole: &mut Imported, key: &str, part: Imported, tag: Option<&str>) -> Result<()> {
    whole.warnings.extend(part.warnings.iter().map(|warning| warning.context(key)));
    // A text file has no checksum, and no blob that would need one.
    whole.has_checksums &= part.has_checksums || part.state.blobs().is_empty();
    let value = match tag {
        Some(tag) => Value::tagged(tag, part.state),
        None => part.state.into(),
    };
    entries(&mut whole.state)?.insert(key, value)
}

fn entries(state: &mut State) -> Result<&mut Map> {
    let mut root = state.root_mut();
    while let Value::Tagged(_, inner) = root {
        root = inner;
    }
    let Value::Map(map) = root else { return Err(err!(Unsupported, "the weights are not a map")) };
    Ok(map)
}

impl<'a> Folder<'a> {
    pub fn new(
        options: &'a OpenOptions,
        mut names: Vec<String>,
        directory: Arc<dyn Directory>,
    ) -> Self {
        names.sort();
        Self { options, names, directory, depth: 0 }
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    fn path(&self) -> PathBuf {
        self.directory.path_of("".as_ref()).components().as_path().into()
    }

    fn add_location(&self, error: Error) -> Error {
        error.in_file(self.path())
    }

    fn subfolder(&self, name: &str) -> Result<Self> {
        backend::confined(name).map_err(|error| self.add_location(error))?;
        if self.depth == 3 {
            return Err(self.add_location(err!(Limit, "its folders refer to ever deeper ones")));
        }
        let directory = self.directory.subfolder(name)?;
        Ok(Self { depth: self.depth + 1, ..Self::new(self.options, directory.list()?, directory) })
    }

    fn file(&self, name: &str, options: &OpenOptions) -> Result<Checkpoint> {
        options.open_file(self.directory.open(name.as_ref())?, &self.directory)
    }

    fn small_file(&self, name: &str) -> Result<Vec<u8>> {
        let input = self.directory.open(name.as_ref())?;
        self.options.files_read.add(&input);
        self.options
            .settings
            .limits
            .check_index_bytes(input.len())
            .map_err(|error| input.add_location(error))?;
        input.read_vec(0, input.len())
    }

    fn json(&self, name: &str) -> Result<Value> {
        json::parse(&self.small_file(name)?)
            .map_err(|error| error.in_file(self.directory.path_of(name.as_ref())))
    }

    pub fn open(&self) -> Result<Checkpoint> {
        let mut weights = self.weights()?.ok_or_else(|| self.add_location(self.why_none()))?;
        let mut others = Vec::from_iter(
            self.names.iter().filter(|name| weights::is_further_model(name)).cloned(),
        );
        if self.has(ADAPTER) {
            others.extend(self.adapters());
        }
        others.retain(|name| !weights.path().ends_with(name));
        if !others.is_empty() {
            weights.warn(warning!(
                NotRead,
                "these hold other models, which open by their own names: {}",
                some_of(&others)
            ));
        }
        Ok(if self.has(TRAINER_STATE) { self.with_companions(weights) } else { weights })
    }

    /// The folders in which PEFT has put adapters that have names.
    fn adapters(&self) -> Vec<String> {
        let is_adapter = |name: &&String| {
            !name.starts_with("checkpoint-")
                && self.subfolder(name).is_ok_and(|folder| folder.has(ADAPTER))
        };
        self.names
            .iter()
            .filter(|name| Path::new(name).extension().is_none())
            .filter(is_adapter)
            .cloned()
            .collect()
    }

    fn changed(
        &self,
        checkpoint: Checkpoint,
        change: impl FnOnce(&mut Imported) -> Result<()>,
    ) -> Result<Checkpoint> {
        let format = checkpoint.format();
        let path = checkpoint.path().to_owned();
        let mut whole = checkpoint.into_imported();
        change(&mut whole).map_err(|error| self.add_location(error))?;
        Ok(Checkpoint::from_import(whole, format, &path, &self.options.settings))
    }

    /// Opens a subfolder in which accelerate has saved a sharded state under one key, and takes
    /// that key off.
    fn unwrapped(&self, name: &str, key: &str) -> Result<Checkpoint> {
        self.changed(self.subfolder(name)?.open()?, |whole| {
            if entries(&mut whole.state).is_ok_and(|map| map.len() == 1 && map.get(key).is_some()) {
                whole.state = whole.state.subtree(key)?;
            }
            Ok(())
        })
    }

    fn with_unsharded_rest(&self, sharded: Checkpoint) -> Result<Checkpoint> {
        if !self.has(UNSHARDED_REST) {
            return Ok(sharded);
        }
        let mut rest = self.companion(UNSHARDED_REST)?;
        self.changed(sharded, |whole| {
            whole.warnings.append(&mut rest.warnings);
            let known = entries(&mut whole.state)?;
            for (key, value) in entries(&mut rest.state)?.iter() {
                // Lightning writes a state that has no sharded values into both places.
                if known.get(key.clone()).is_none() {
                    known.insert(key.clone(), value.clone())?;
                }
            }
            Ok(())
        })
    }

    fn weights(&self) -> Result<Option<Checkpoint>> {
        let distributed = Format::of_folder(&self.names);
        let is_asked_for = |format| self.options.format == Some(format);
        let wants_tag = is_asked_for(Format::DeepSpeed) && self.has(LATEST);
        let usual = weights::usual(&self.names)
            .filter(|_| !wants_tag && !distributed.is_some_and(|(format, _)| is_asked_for(format)));
        let found = if let Some(name) = usual {
            self.file(name, self.options)
        } else if Store::is_among(&self.names) {
            Err(self.add_location(err!(
                InvalidInput,
                "this is a store; name a step, as in {}@latest",
                self.path().display()
            )))
        } else if let Some((format, name)) = distributed {
            self.file(name, &self.options.clone().format(self.options.format.unwrap_or(format)))
                .and_then(|sharded| self.with_unsharded_rest(sharded))
        } else if self.has(PIPELINE) {
            self.pipeline()
        } else if self.has(LATEST)
            && let Ok(tag) = self.small_file(LATEST)
            && tag.len() < 256
        {
            self.subfolder(String::from_utf8_lossy(&tag).trim())?.open()
        } else if self.has(SHARDED_MODEL) {
            self.unwrapped(SHARDED_MODEL, "model")
        } else if let Some(only) =
            weights::only(&self.names).map_err(|error| self.add_location(error))?
        {
            self.file(only, self.options)
        } else {
            match &self.adapters()[..] {
                [] => return Ok(None),
                [only] => self.subfolder(only)?.open(),
                all => Err(self.add_location(err!(
                    InvalidInput,
                    "the folder has several adapters; name one of {}",
                    some_of(all)
                ))),
            }
        };
        found.map(Some)
    }

    fn why_none(&self) -> Error {
        let ending = |ending| self.names.iter().find(|name| name.ends_with(ending));
        let unread = |what| err!(Unsupported, "this is {what}, which parablob does not read");
        if ["_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"].iter().any(|name| self.has(name))
        {
            unread("a checkpoint of Orbax")
        } else if ending(".h5").is_some() {
            unread("a folder whose weights are HDF5")
        } else if self.has("saved_model.pb") {
            unread("a SavedModel of TensorFlow")
        } else if self.names.iter().any(|name| step_number(name).is_some() || name == "checkpoints")
        {
            err!(
                Foreign,
                "this is a run's folder, with no weights of its own; name a step, as in {}@latest",
                self.path().display()
            )
        } else if self.names.is_empty() {
            err!(Foreign, "this is an empty folder")
        } else {
            err!(
                Foreign,
                "this is a folder with no file of weights; it holds {}",
                some_of(&self.names)
            )
        }
    }

    /// A pipeline of diffusers: each component that has weights, under its folder's name.
    fn pipeline(&self) -> Result<Checkpoint> {
        let mut whole = Imported { has_checksums: true, ..Default::default() };
        let mut format = None;
        let Value::Map(components) = self.json(PIPELINE)? else {
            return Err(self.add_location(err!(Damaged, "{PIPELINE} is not an object")));
        };
        for (key, class) in components.iter() {
            let (Key::Str(name), Value::List(class)) = (key, class) else { continue };
            let [Value::Str(_), Value::Str(class)] = &class[..] else { continue };
            let is_no_model = ["Scheduler", "Tokenizer", "Processor", "FeatureExtractor"]
                .iter()
                .any(|word| class.contains(word));
            // A list of models, such as ControlNets, goes on as `NAME_1`.
            let further = (1..)
                .map(|number| format!("{name}_{number}"))
                .take_while(|name| self.has(name) && components.get(name).is_none());
            for name in [name.clone()].into_iter().chain(further) {
                if is_no_model && !self.has(&name) {
                    continue;
                }
                let folder = self.subfolder(&name)?;
                // A component that is named like a tokenizer may still be a model. Only a model has
                // a `config.json`.
                let is_model = folder.has("config.json");
                match if is_no_model && !is_model { None } else { folder.weights()? } {
                    Some(part) => {
                        format.get_or_insert(part.format());
                        join(&mut whole, &name, part.into_imported(), None)?;
                    }
                    None if !is_no_model && (is_model || folder.names.is_empty()) => {
                        return Err(folder.add_location(folder.why_none()));
                    }
                    None => {}
                }
            }
        }
        let format = format.ok_or_else(|| {
            self.add_location(err!(Foreign, "no component of the pipeline has weights"))
        })?;
        Ok(Checkpoint::from_import(
            whole,
            format,
            &self.directory.path_of(PIPELINE.as_ref()),
            &self.options.settings,
        ))
    }

    fn companion(&self, name: &str) -> Result<Imported> {
        if name.ends_with(".json") {
            let state = State::from_root(self.json(name)?);
            return Ok(Imported { state, ..Default::default() });
        }
        if name == weights::SHARDED_OPTIMIZER {
            return self.unwrapped(name, "optimizer").map(Checkpoint::into_imported);
        }
        let mut options = self.options.clone();
        options.format = None;
        let mut part = self.file(name, &options)?.into_imported();
        // `training_args.bin` always holds classes of transformers, so a warning of unknown classes
        // would come with every folder.
        part.warnings.retain(|_| !name.starts_with("training_args"));
        Ok(part)
    }

    /// Adds the optimizer and the other companions to the weights. One that cannot be read is left
    /// out, so that it does not keep anyone from the weights.
    fn with_companions(&self, weights: Checkpoint) -> Checkpoint {
        if weights.format() == Format::Pblob {
            return weights;
        }
        let format = weights.format();
        let path = weights.path().to_owned();
        let mut whole = weights.into_imported();
        let mut damage = Vec::new();
        for (name, key) in
            self.names.iter().filter_map(|name| Some((name, weights::companion(name)?)))
        {
            match self.companion(name).and_then(|part| join(&mut whole, key, part, Some(COMPANION)))
            {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    whole.warnings.push(warning!(
                        NotRead,
                        "{name} is not read, since the state has a \"{key}\" already"
                    ))
                }
                Err(error) => {
                    whole.warnings.push(warning!(NotRead, "{name} is not read: {error}"));
                    damage.extend(Some(error.foreign_as_damage()).filter(Error::is_damage));
                }
                Ok(()) => {}
            }
        }
        Checkpoint::from_import(whole, format, &path, &self.options.settings).lacking(damage)
    }
}
