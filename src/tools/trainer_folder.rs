//! A step of our Trainer's store as the `checkpoint-N` folder that the stock Trainer resumes from.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde_json::Value as Json;

use super::model_folder::ModelFolder;
use crate::backend;
use crate::base::error::{Result, ensure, err};
use crate::base::warning::{Warning, warning};
use crate::checkpoint::Checkpoint;
use crate::interop::{json, tags};
use crate::locate::{EXACT_RESUME, SaveOptions, TRAINER_STATE};
use crate::state::{Key, Map, State, Value};
use crate::types::dtype::DType;

impl Checkpoint {
    /// Writes a step of our Trainer's store as a `checkpoint-N` folder, from which transformers' own
    /// Trainer resumes exactly, and returns the warnings. It is [the model's
    /// folder](Self::write_model_folder), with the optimizer, the schedule, the random states and
    /// `trainer_state.json`. That comes last, so a folder that has it is whole.
    ///
    /// # Errors
    /// Those of [`write_model_folder`](Self::write_model_folder).
    pub fn write_trainer_folder(
        &self,
        folder: impl AsRef<Path>,
        shard_bytes: Option<usize>,
        options: &SaveOptions,
    ) -> Result<Vec<Warning>> {
        let folder = folder.as_ref();
        let mut warnings = Vec::new();
        let in_step = |error: crate::Error| error.in_file(self.path());
        let progress = trainer_state(self, folder, &mut warnings).map_err(in_step)?;
        let model = ModelFolder::plan(self, folder, options)?;
        let files = files_of_a_resume(self, &model, &mut warnings).map_err(in_step)?;
        model.expect_no_other_model(shard_bytes.is_some())?;

        // `trainer_state.json` is removed first and written last, so that a half-written folder is
        // never taken for a whole step.
        let directory = backend::directory(folder)?;
        directory.prepare()?;
        directory.remove(TRAINER_STATE)?;
        let options = options.clone().sparing(self);
        for (name, state) in files {
            warnings.extend(options.save_with_warnings(&state, backend::join(folder, &name))?);
        }
        let model = model.ending_with(TRAINER_STATE, progress);
        warnings.extend(model.write(None, shard_bytes, Ok)?);
        Ok(warnings)
    }
}

/// The text of the step's `trainer_state.json`. The stock Trainer cannot load `STORE@STEP`, so the
/// best step's name becomes this folder if it is this step, and null otherwise.
fn trainer_state(step: &State, folder: &Path, warnings: &mut Vec<Warning>) -> Result<Vec<u8>> {
    let Ok(Value::Str(text)) = step.value("trainer") else {
        return Err(err!(
            InvalidInput,
            "it is no step of a store of parablob.transformers.Trainer; a checkpoint-N folder needs only to be copied"
        ));
    };
    let fields = State::from_root(json::parse(text.as_bytes())?);
    let Ok(best) = fields.get::<String>("best_model_checkpoint") else {
        return Ok(text.clone().into_bytes());
    };
    let new_name = if best.ends_with(&format!("@{}", fields.get::<u64>("global_step")?)) {
        Json::from(folder.to_string_lossy())
    } else {
        warnings.push(warning!(
            LeftOut,
            "the best step so far is {best}, which the stock Trainer cannot load at the end"
        ));
        Json::Null
    };
    json::replace_texts(text.as_bytes(), &|keys, _| {
        (keys == ["best_model_checkpoint"]).then(|| new_name.clone())
    })
}

/// The files that a resume needs beside the model's, each with its name.
fn files_of_a_resume(
    step: &State,
    model: &ModelFolder,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<(String, State)>> {
    let mut files = Vec::new();
    match step.value("optimizer") {
        Ok(optimizer) => files.push(("optimizer.pt".into(), numbered(optimizer)?)),
        Err(_) => warnings.push(warning!(
            NotRestored,
            "the step has only the model, so a resume starts the optimizer and the schedule afresh"
        )),
    }
    for name in ["scheduler", "scaler"] {
        if let Ok(value) = step.value(name) {
            files.push((format!("{name}.pt"), State::from_root(value.clone())));
        }
    }

    let mut resume = State::new();
    if let Ok(all @ Value::List(ranks)) = step.value("ranks") {
        for rank in 0..ranks.len() {
            let generators = step.subtree(&format!("ranks.{rank}.rng"))?;
            let suffix = if ranks.len() == 1 { String::new() } else { format!("_{rank}") };
            let stock = stock_generators(&generators, ranks.len() > 1)?;
            files.push((format!("rng_state{suffix}.pth"), stock));
        }
        resume.insert("ranks", all.clone())?;
    }
    let held: HashSet<_> = model.blobs().map(|blob| blob.identity()).collect();
    let rest = step.subtree("model")?.select(|_, value| match value.untagged() {
        Value::Blob(blob) => !held.contains(&blob.identity()),
        _ => true,
    });
    resume.insert("model", rest)?;
    files.push((EXACT_RESUME.into(), resume));
    Ok(files)
}

/// An optimizer's state with its parameters numbered in the order of its groups, as torch has them.
/// A sharded model's step has their names instead.
fn numbered(optimizer: &Value) -> Result<State> {
    let mut numbered = State::from_root(optimizer.untagged().clone());
    let Value::Map(parts) = numbered.root_mut() else { return Ok(numbered) };
    let mut numbers = HashMap::new();
    if let Some(Value::List(groups)) = parts.get_mut("param_groups") {
        for group in groups {
            let Value::Map(group) = group else { continue };
            let Some(Value::List(parameters)) = group.get_mut("params") else { continue };
            for parameter in parameters {
                if let Value::Str(name) = parameter {
                    let number = numbers.len();
                    *parameter = (*numbers.entry(Key::from(&name[..])).or_insert(number)).into();
                }
            }
        }
    }
    if let Some(Value::Map(moments)) = parts.get_mut("state").filter(|_| !numbers.is_empty()) {
        let mut by_number = Map::new();
        for (name, own) in moments.iter() {
            let missing = || err!(InvalidInput, "the optimizer has state for {name}, in no group");
            by_number.insert(*numbers.get(name).ok_or_else(missing)?, own.clone())?;
        }
        *moments = by_number;
    }
    Ok(numbered)
}

/// The same value, with each array of words as a tuple of integers. torch's safe reader would make
/// a tensor of it, which neither Python's generator nor NumPy's takes.
fn with_plain_words(value: &Value) -> Result<Value> {
    Ok(match value.untagged() {
        Value::Blob(blob) => {
            let words: Vec<Value> = match blob.dtype() {
                DType::U32 => blob.to_vec::<u32>()?.into_iter().map(Value::from).collect(),
                _ => blob.to_vec::<u64>()?.into_iter().map(Value::from).collect(),
            };
            Value::tagged(tags::TUPLE, words)
        }
        Value::List(items) => {
            let items = items.iter().map(with_plain_words).collect::<Result<Vec<_>>>()?;
            Value::tagged(tags::TUPLE, items)
        }
        Value::Map(map) => {
            let entries = map.iter().map(|(key, item)| Ok((key.clone(), with_plain_words(item)?)));
            Value::Map(entries.collect::<Result<_>>()?)
        }
        plain => plain.clone(),
    })
}

/// What Python's `capture_rng` gave, under the stock Trainer's keys.
fn stock_generators(captured: &State, is_distributed: bool) -> Result<State> {
    let mut stock = State::new();
    for name in ["python", "numpy"] {
        stock.insert(name, with_plain_words(captured.value(name)?)?)?;
    }
    stock.insert("cpu", captured.value("torch")?.clone())?;
    if let Ok(all @ Value::List(devices)) = captured.value("cuda") {
        ensure!(!devices.is_empty(), InvalidInput, "the random state lists no GPU");
        // One process keeps only the generator of its own GPU.
        stock.insert("cuda", if is_distributed { all } else { &devices[0] }.clone())?;
    }
    Ok(stock)
}
