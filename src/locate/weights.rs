//! Which of a folder's files holds its weights, by their names alone.

use crate::base::error::{Result, err};
use crate::base::listing::some_of;
use crate::interop::{Format, gguf};

/// The usual names of weights, in the order in which transformers looks for them, so that both read
/// the same file.
const USUAL: [&str; 11] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "model.pblob",
];

/// What our Trainer adds to a stock folder, for an exact resume.
pub(crate) const EXACT_RESUME: &str = "parablob_resume.pblob";

/// Where accelerate puts an optimizer that FSDP has sharded.
pub(super) const SHARDED_OPTIMIZER: &str = "optimizer_0";

/// Whether this is a name that accelerate gives to its second or a later model, such as
/// `model_1.safetensors`.
pub(super) fn is_further_model(name: &str) -> bool {
    let stem = name.strip_suffix(".safetensors").or(name.strip_suffix(".bin")).unwrap_or(name);
    stem.rsplit_once('_').is_some_and(|(kind, number)| {
        ["model", "pytorch_model", "pytorch_model_fsdp"].contains(&kind)
            && number.parse::<u32>().is_ok_and(|number| number > 0)
    })
}

pub(super) fn usual(names: &[String]) -> Option<&String> {
    USUAL.iter().find_map(|usual| names.iter().find(|name| name == usual))
}

/// If a Trainer saves a file of this name beside the weights, the key that it gets in the state.
pub(super) fn companion(name: &str) -> Option<&str> {
    if name == SHARDED_OPTIMIZER {
        return Some("optimizer");
    }
    let (stem, extension) = name.rsplit_once('.')?;
    let is_one = match extension {
        "pt" | "bin" => ["optimizer", "scheduler", "scaler", "training_args"].contains(&stem),
        "pth" => stem.starts_with("rng_state"),
        _ => name == "trainer_state.json",
    };
    is_one.then_some(stem)
}

/// A variant's index is `model.safetensors.index.fp16.json` or `model.fp16.safetensors.index.json`.
fn is_index(name: &str) -> bool {
    name.ends_with(".json")
        && (name.contains(".safetensors.index.") || name.contains(".bin.index."))
}

/// Whether this is one of several shards, such as `model-00001-of-00002.safetensors`. A file that
/// is `00001-of-00001` is a whole model.
fn is_shard(name: &str) -> bool {
    name.split_once("-of-").is_some_and(|(before, after)| {
        before.ends_with(|c: char| c.is_ascii_digit())
            && after.get(..5).is_some_and(|count| count.parse::<u32>().is_ok_and(|count| count > 1))
    })
}

fn may_be_weights(name: &str) -> bool {
    let is_known = is_index(name)
        || Format::from_extension(name).is_some()
        || [".pt2", ".pkl"].iter().any(|ending| name.ends_with(ending));
    is_known && !name.starts_with('.') && name != EXACT_RESUME && companion(name).is_none()
}

/// Whether a file in a Trainer's step belongs beside the weights in a model's folder, as a config
/// or a tokenizer does. Weights do not, nor does what only a resume needs.
pub(crate) fn describes_a_model(name: &str) -> bool {
    let is_of_the_run = companion(name).is_some()
        || super::run_folder::step_number(name).is_some()
        || name.starts_with(['.', '_'])
        || [EXACT_RESUME, "latest", "zero_to_fp32.py"].contains(&name);
    !is_of_the_run && !may_be_weights(name)
}

/// The one file to open, or `None` if there are no weights.
pub(super) fn only(names: &[String]) -> Result<Option<&String>> {
    let all: Vec<_> = names.iter().filter(|name| may_be_weights(name)).collect();
    let is_entry = |name: &&String| match gguf::split_stem(name) {
        Some(stem) => all.iter().find(|other| gguf::split_stem(other) == Some(stem)) == Some(name),
        None => !is_shard(name),
    };
    // The same weights are often there in both formats.
    let has_twin = |name: &&String| {
        let twin = name.replace(".bin", ".safetensors");
        let is_twin =
            |other: &&String| **other == twin || twin.strip_prefix("pytorch_") == Some(other);
        twin != **name && all.iter().any(is_twin)
    };
    let found: Vec<_> =
        all.iter().copied().filter(is_entry).filter(|name| !has_twin(name)).collect();
    let listed = |names: &[&String]| some_of(&names.iter().copied().cloned().collect::<Vec<_>>());
    let is_indexed = |name: &&String| !is_shard(name) || gguf::split_stem(name).is_some();
    let lacks_index = !all.iter().any(|name| is_index(name)) && !all.iter().all(is_indexed);
    match found[..] {
        [] if all.is_empty() => Ok(None),
        _ if found.is_empty() || lacks_index => {
            Err(err!(NotFound, "the folder has shards, and no index of them: {}", listed(&all)))
        }
        [only] => Ok(Some(only)),
        _ => Err(err!(
            InvalidInput,
            "the folder has several files of weights; name one of {}",
            listed(&found)
        )),
    }
}
