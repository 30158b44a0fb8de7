//! The folder that transformers' `save_pretrained` would have written, from a Trainer's step.
//!
//! A step is a `checkpoint-N` folder, or is in a store. A store's step has `files`, a map from a
//! file's name to its bytes, and `weights`, a map from the name of a safetensors file to a map from
//! each name in that file to a flat name of the step.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::backend::{self, Directory};
use crate::base::error::{IoContext, Result, ensure, err};
use crate::base::warning::Warning;
use crate::checkpoint::Checkpoint;
use crate::flow::{LazyBlob, Overflows};
use crate::interop::{Format, json};
use crate::locate::{Guard, SaveOptions, describes_a_model};
use crate::state::{Key, State, Value};
use crate::types::dtype::DType;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const CONFIG: &str = "config.json";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The files by which transformers decides what to load from a folder. If one is left there from
/// another model, transformers may load that model in the place of ours.
const PREFERRED_FILES: [&str; 3] = [WEIGHTS, INDEX, ADAPTER_CONFIG];

const TORCH_NAMES: [(DType, &str); 4] = [
    (DType::F64, "float64"),
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
];

impl Checkpoint {
    /// Writes a Trainer's step, or another model's folder, as a folder that transformers'
    /// `from_pretrained` opens, and returns the warnings. What only a resume needs is left behind.
    ///
    /// With `dtype` the weights are [cast](State::cast), except those that the model keeps in
    /// `f32`, and the config names that type. With `shard_bytes` they are written
    /// [in shards](SaveOptions::export_shards).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), before anything is written, if this is no
    /// such step, if the name of one of its files would leave the folder, or if the folder has
    /// other weights that transformers would prefer. Otherwise those of
    /// [reading](crate::ErrorKind#reading) and [writing](crate::ErrorKind#writing).
    pub fn write_model_folder(
        &self,
        folder: impl AsRef<Path>,
        dtype: Option<DType>,
        shard_bytes: Option<usize>,
        options: &SaveOptions,
    ) -> Result<Vec<Warning>> {
        ModelFolder::plan(self, folder.as_ref(), options)?.write(dtype, shard_bytes, Ok)
    }

    /// As [`write_model_folder`](Self::write_model_folder), but writes only the small files: the
    /// configs, and the tokenizer or the processor.
    ///
    /// # Errors
    /// Those of [`write_model_folder`](Self::write_model_folder).
    pub fn write_model_files(&self, folder: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        ModelFolder::plan(self, folder.as_ref(), options)?.write_files()
    }
}

fn entries<'a>(map: &'a Value, what: &str) -> Result<Vec<(&'a str, &'a Value)>> {
    let named = |(key, value): (&'a Key, &'a Value)| match key {
        Key::Str(name) => Some((name.as_str(), value.untagged())),
        _ => None,
    };
    let entries = match map.untagged() {
        Value::Map(map) => map.iter().map(named).collect(),
        _ => None,
    };
    entries.ok_or_else(|| err!(InvalidInput, "\"{what}\" is not a map of names"))
}

fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    // A model's folder travels to other systems, and on Windows a colon names a drive. Each file
    // must also have one spelling, since `expect_no_other_model` compares names.
    let is_plain = |part: &str| !matches!(part, "" | ".") && !part.contains(':');
    ensure!(
        backend::confined(name).is_ok() && name.split('/').all(is_plain),
        InvalidInput,
        "the file name \"{name}\" would leave the folder"
    );
    Ok(backend::join(folder, name))
}

/// The subfolder of this name and what is in it, or `None` for a file.
fn listed(directory: &dyn Directory, name: &str) -> Option<(Arc<dyn Directory>, Vec<String>)> {
    let subfolder = directory.subfolder(name).ok()?;
    let names = subfolder.list().ok()?;
    // A bucket lists nothing under a file's name, and gives no error.
    (subfolder.is_local() || !names.is_empty()).then_some((subfolder, names))
}

fn make_parent(path: &Path) -> Result<()> {
    backend::resolve(path)?.0.prepare()
}

/// Casts a model's weights, but for those that it keeps in `f32`. Only its class knows them for
/// certain. They are taken to be the routers of a mixture of experts, and whatever is still `f32`
/// in a model that is otherwise narrower.
fn cast_weights(weights: &State, dtype: DType) -> Result<(State, Overflows)> {
    let blobs = weights.blobs();
    let floats = blobs.iter().map(|(_, blob)| blob).filter(|blob| blob.dtype().is_float());
    let (wide, narrow): (Vec<&LazyBlob>, Vec<_>) =
        floats.partition(|blob| blob.dtype().bits() > 16);
    let count = |blobs: &[&LazyBlob]| blobs.iter().map(|blob| blob.count() as u128).sum::<u128>();
    let is_mixed = count(&narrow) > count(&wide);
    let mixtures: HashSet<_> =
        blobs.iter().filter_map(|(name, _)| Some(name.split_once(".experts.")?.0)).collect();
    let is_router = |name: &str| {
        name.strip_suffix(".gate.weight").is_some_and(|parent| mixtures.contains(parent))
    };
    weights.cast_keeping(dtype, |name| is_mixed || is_router(name))
}

pub(crate) struct ModelFolder {
    folder: PathBuf,
    options: SaveOptions,
    files: Vec<(PathBuf, Vec<u8>)>,
    weights: Vec<(PathBuf, State)>,
}

impl ModelFolder {
    /// Checks every name, and writes nothing.
    pub fn plan(source: &Checkpoint, folder: &Path, options: &SaveOptions) -> Result<Self> {
        let options = options.clone().sparing(source);
        let mut plan =
            Self { folder: folder.into(), options, files: Vec::new(), weights: Vec::new() };
        let planned = match source.format() {
            Format::Pblob => plan.add_step(source),
            _ if source.value("files").is_ok() && source.value("weights").is_ok() => {
                plan.add_step(source)
            }
            _ => plan.add_folder(source),
        };
        planned.map_err(|error| error.in_file(source.path()))?;
        Ok(plan)
    }

    /// Takes the weights, and the small files that lie beside them.
    fn add_folder(&mut self, source: &Checkpoint) -> Result<()> {
        let (directory, _) = backend::resolve(source.path())?;
        let names = directory.list()?;
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        ensure!(
            has(CONFIG) || has(ADAPTER_CONFIG),
            InvalidInput,
            "it is no step of a Trainer, and has no {CONFIG} beside it"
        );
        let is_adapter = has(ADAPTER_CONFIG)
            && source
                .path()
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with("adapter_"));
        let weights = inside(&self.folder, if is_adapter { ADAPTER_WEIGHTS } else { WEIGHTS })?;
        self.weights.push((weights, source.without_companions().into_owned()));
        for name in names.iter().filter(|name| describes_a_model(name)) {
            let Some((subfolder, names)) = listed(&*directory, name) else {
                self.add_file(&*directory, name, name)?;
                continue;
            };
            // A further adapter, or a module of sentence-transformers, has a config of its own.
            let is_part = names.iter().any(|name| name == CONFIG || name == ADAPTER_CONFIG);
            if is_part || name == "additional_chat_templates" {
                for file in names.iter().filter(|file| listed(&*subfolder, file).is_none()) {
                    self.add_file(&*subfolder, file, &format!("{name}/{file}"))?;
                }
            }
        }
        Ok(())
    }

    fn add_file(&mut self, directory: &dyn Directory, name: &str, new_name: &str) -> Result<()> {
        let input = directory.open(name.as_ref())?;
        self.files.push((inside(&self.folder, new_name)?, input.read_vec(0, input.len())?));
        Ok(())
    }

    fn add_step(&mut self, step: &State) -> Result<()> {
        let part = |name| match step.value(name) {
            Ok(map) => entries(map, name),
            Err(_) => Err(err!(
                InvalidInput,
                "it is no step of parablob.transformers.Trainer, so it has no config"
            )),
        };
        for (name, bytes) in part("files")? {
            let Value::Blob(bytes) = bytes else {
                return Err(err!(InvalidInput, "the file \"{name}\" is not a blob"));
            };
            self.files.push((inside(&self.folder, name)?, bytes.to_vec()?));
        }
        let blobs: HashMap<_, _> = step.blobs().into_iter().collect();
        for (file, names) in part("weights")? {
            let mut weights = State::new();
            for (name, source) in entries(names, file)? {
                let blob = if let Value::Str(flat) = source { blobs.get(flat) } else { None };
                let blob =
                    blob.ok_or_else(|| err!(InvalidInput, "\"{name}\" is not a plain tensor"))?;
                weights.insert(name, (*blob).clone())?;
            }
            self.weights.push((inside(&self.folder, file)?, weights));
        }
        Ok(())
    }

    /// transformers casts the weights to the type that the config names, and those of each part of
    /// a model to the type in that part's own config.
    fn declare(&mut self, dtype: DType) -> Result<()> {
        let Some((_, new)) = TORCH_NAMES.iter().find(|(known, _)| *known == dtype) else {
            return Ok(());
        };
        let retype = |keys: &[String], old: &str| {
            let is_type = keys.last().is_some_and(|key| key == "dtype" || key == "torch_dtype")
                && !keys.iter().any(|key| key == "quantization_config");
            (is_type && TORCH_NAMES.iter().any(|(_, known)| *known == old)).then(|| (*new).into())
        };
        for (path, bytes) in self.files.iter_mut().filter(|(path, _)| path.ends_with(CONFIG)) {
            *bytes = json::replace_texts(bytes, &retype).map_err(|error| error.in_file(path))?;
        }
        Ok(())
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = &LazyBlob> {
        self.weights.iter().flat_map(|(_, weights)| weights.blobs()).map(|(_, blob)| blob)
    }

    /// Adds a file that is written after all the others.
    pub(super) fn ending_with(mut self, name: &str, contents: Vec<u8>) -> Self {
        self.files.push((backend::join(&self.folder, name), contents));
        self
    }

    pub(super) fn expect_no_other_model(&self, is_sharded: bool) -> Result<()> {
        let own = |name| backend::join(&self.folder, name);
        let written = |path: &PathBuf| match is_sharded && *path == own(WEIGHTS) {
            true => own(INDEX),
            false => path.clone(),
        };
        let weights = self.weights.iter().map(|(path, _)| written(path));
        let ours: Vec<_> = weights.chain(self.files.iter().map(|(path, _)| path.clone())).collect();
        let directory = backend::directory(&self.folder)?;
        for name in PREFERRED_FILES {
            ensure!(
                ours.contains(&own(name)) || directory.modified(name)?.is_none(),
                InvalidInput,
                "{} is there, and would be loaded instead",
                own(name).display()
            );
        }
        Ok(())
    }

    /// `change` gets the weights of each file after the cast.
    pub fn write(
        mut self,
        dtype: Option<DType>,
        shard_bytes: Option<usize>,
        change: impl Fn(State) -> Result<State>,
    ) -> Result<Vec<Warning>> {
        self.expect_no_other_model(shard_bytes.is_some())?;
        if let Some(dtype) = dtype {
            self.declare(dtype)?;
        }
        let mut warnings = Vec::new();
        for (path, weights) in &self.weights {
            make_parent(path)?;
            let (weights, losses) = match dtype {
                Some(dtype) => cast_weights(weights, dtype)?,
                None => (weights.clone(), Overflows::default()),
            };
            let weights = change(weights)?;
            // PEFT reads no shards.
            match shard_bytes.filter(|_| *path == backend::join(&self.folder, WEIGHTS)) {
                Some(bytes) => self.options.export_shards(&weights, path, bytes)?,
                None => self.options.export(&weights, path, Format::Safetensors)?,
            };
            warnings.extend(losses.warnings());
        }
        self.write_files().map(|()| warnings)
    }

    fn write_files(&self) -> Result<()> {
        let guard = Guard::new(&self.options.inputs);
        for (path, bytes) in &self.files {
            make_parent(path)?;
            let mut upload = guard.create(path, self.options.settings.durable)?;
            let written = upload.write_all(bytes).cannot("write");
            written.and_then(|()| upload.commit()).map_err(|error| error.in_file(path))?;
        }
        Ok(())
    }
}
