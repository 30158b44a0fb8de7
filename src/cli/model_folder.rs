//! `convert --to transformers`: the folder that `save_pretrained` would have written.
//!
//! A step of our Trainer has `files`, from a name to its bytes, and `weights`, from the name of a
//! safetensors file to a map from each name in it to a flat name of the step.

use std::io::Write;
use std::path::{Path, PathBuf};

use crate::backend;
use crate::base::error::IoContext;
use crate::{DType, Error, ErrorKind, Format, Key, Result, SaveOptions, State, Value, escape};

/// If one of these is left from another model, transformers may load that.
const DECISIVE: [&str; 3] =
    ["model.safetensors", "model.safetensors.index.json", "adapter_config.json"];

const TORCH_NAMES: [(DType, &str); 4] = [
    (DType::F64, "float64"),
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
];

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn entries<'a>(map: &'a Value, what: &str) -> Result<Vec<(&'a str, &'a Value)>> {
    let named = |(key, value): (&'a Key, &'a Value)| match key {
        Key::Str(name) => Some((name.as_str(), value.untagged())),
        _ => None,
    };
    match map.untagged() {
        Value::Map(map) => map.iter().map(named).collect(),
        _ => None,
    }
    .ok_or_else(|| invalid(format!("\"{}\" is not a map of names", escape(what))))
}

fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain =
        |part: &str| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']);
    match name.split('/').all(is_plain) {
        true => Ok(joined(folder, name)),
        false => Err(invalid(format!("the file name \"{}\" would leave the folder", escape(name)))),
    }
}

/// An address has slashes on every system.
fn joined(folder: &Path, name: &str) -> PathBuf {
    match backend::is_remote(folder) {
        true => format!("{}/{name}", folder.to_string_lossy().trim_end_matches('/')).into(),
        false => folder.join(name),
    }
}

fn make_parent(path: &Path) -> Result<()> {
    backend::resolve(path)?.0.prepare()
}

pub struct ModelFolder {
    files: Vec<(PathBuf, Vec<u8>)>,
    weights: Vec<(PathBuf, State)>,
}

impl ModelFolder {
    /// Checks every name, and writes nothing.
    pub fn plan(step: &State, folder: &Path) -> Result<Self> {
        let part = |name| match step.value(name) {
            Ok(map) => entries(map, name),
            Err(_) => Err(invalid(
                "it is no step of parablob.transformers.Trainer, so it has no config".into(),
            )),
        };
        let mut plan = Self { files: Vec::new(), weights: Vec::new() };
        for (name, bytes) in part("files")? {
            let Value::Blob(bytes) = bytes else {
                return Err(invalid(format!("the file \"{}\" is not a blob", escape(name))));
            };
            plan.files.push((inside(folder, name)?, bytes.read()?.into_typed::<u8>()?.into_vec()?));
        }
        let blobs: std::collections::HashMap<_, _> = step.blobs().into_iter().collect();
        for (file, names) in part("weights")? {
            let mut weights = State::new();
            weights.metadata_mut().insert("format".into(), "pt".into());
            for (name, source) in entries(names, file)? {
                let blob = if let Value::Str(flat) = source { blobs.get(flat) } else { None };
                let blob = blob.ok_or_else(|| {
                    invalid(format!("\"{}\" is not a plain tensor", escape(name)))
                })?;
                weights.insert(name, (*blob).clone())?;
            }
            plan.weights.push((inside(folder, file)?, weights));
        }
        Ok(plan)
    }

    /// transformers casts the weights to the type that the config names.
    pub fn declare(&mut self, dtype: DType) {
        let Some((_, new)) = TORCH_NAMES.iter().find(|(known, _)| *known == dtype) else { return };
        for (_, bytes) in self.files.iter_mut().filter(|(path, _)| path.ends_with("config.json")) {
            // A config may hold `Infinity`, which no JSON reader of ours takes.
            let mut text = String::from_utf8_lossy(bytes).into_owned();
            for key in ["dtype", "torch_dtype"] {
                let entry = |name| format!("\"{key}\": \"{name}\"");
                for (_, old) in TORCH_NAMES {
                    text = text.replace(&entry(old), &entry(new));
                }
            }
            *bytes = text.into_bytes();
        }
    }

    pub fn write(
        self,
        folder: &Path,
        shard_size: Option<u64>,
        options: &SaveOptions,
        mut change: impl FnMut(State) -> Result<State>,
    ) -> Result<()> {
        // PEFT reads no shards.
        let shards = |path: &Path| shard_size.filter(|_| path == joined(folder, DECISIVE[0]));
        let written =
            |path: &PathBuf| shards(path).map_or(path.clone(), |_| joined(folder, DECISIVE[1]));
        let weights = self.weights.iter().map(|(path, _)| written(path));
        let ours: Vec<_> = weights.chain(self.files.iter().map(|(path, _)| path.clone())).collect();
        let directory = backend::directory(folder)?;
        for name in DECISIVE {
            let other = joined(folder, name);
            if !ours.contains(&other) && directory.modified(name)?.is_some() {
                let other = other.display();
                return Err(invalid(format!("{other} is there, and would be loaded instead")));
            }
        }
        for (path, weights) in self.weights {
            make_parent(&path)?;
            let weights = change(weights)?;
            match shards(&path) {
                Some(size) => options.export_shards(&weights, &path, size as usize)?,
                None => options.export(&weights, &path, Format::Safetensors)?,
            };
        }
        self.files.iter().try_for_each(|(path, bytes)| {
            make_parent(path)?;
            let mut upload = backend::create(path, true)?;
            let written = upload.write_all(bytes).cannot("write");
            written.and_then(|()| upload.commit()).map_err(|error| error.in_file(path))
        })
    }
}
