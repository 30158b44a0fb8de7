//! DeepSpeed's ZeRO checkpoints. Each rank holds a part of flat vectors, one for each group of
//! parameters, and the model's file says which parameters those are made of.

mod fields;
mod layout;
mod optimizer;

use std::collections::BTreeMap;

use super::read_other;
use crate::base::error::{Result, ensure, err};
use crate::base::listing::some_of;
use crate::flow::{LazyBlob, Reader, Scratch};
use crate::interop::handler::{Handler, KnownBy};
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::interop::{Imported, Opening, tags};
use crate::state::{Map, Value};
use crate::types::dtype::DType;
use crate::types::numbers::widen;
use crate::types::shape::Form;
use fields::Fields;
use layout::{Parameter, Partition};

pub(in crate::interop) const HANDLER: Handler = Handler {
    in_folder: |names| {
        let is_own = |name: &&String| {
            name.ends_with("_optim_states.pt")
                || name.starts_with("zero_pp_rank_")
                || is_a_layer(name)
        };
        names.iter().find(is_own)
    },
    ..Handler::of_trees(KnownBy::Folder, read)
};

/// Entries of the model's file that only say how to put it together.
const BOOKKEEPING: [&str; 7] = [
    "module",
    "optimizer",
    "buffer_names",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
];

fn is_a_layer(name: &str) -> bool {
    name.starts_with("layer_") && name.ends_with("model_states.pt")
}

fn refusal(kind: &str) -> crate::Error {
    err!(
        Unsupported,
        "this DeepSpeed run is {kind}, and parablob reads only those that are data-parallel"
    )
}

/// The optimizer's files, by rank.
fn optimizer_files(names: &[String]) -> Result<BTreeMap<usize, &str>> {
    let states: Vec<_> = names.iter().filter(|name| name.ends_with("_states.pt")).collect();
    if states.iter().any(|name| name.contains("expert_") || name.starts_with("expp_rank_")) {
        return Err(refusal("expert-parallel"));
    } else if states.iter().any(|name| is_a_layer(name)) {
        return Err(refusal("pipeline-parallel"));
    } else if states.iter().any(|name| name.contains("mp_rank_") && !name.contains("mp_rank_00_")) {
        return Err(refusal("tensor-parallel"));
    }
    let mut files = BTreeMap::new();
    for name in states {
        let rank = name.trim_start_matches("bf16_").strip_prefix("zero_pp_rank_");
        let Some(Ok(rank)) =
            rank.and_then(|rest| rest.strip_suffix("_mp_rank_00_optim_states.pt")).map(str::parse)
        else {
            continue;
        };
        if let Some(other) = files.insert(rank, &name[..]) {
            return Err(err!(Damaged, "the folder holds files of two runs: {other} and {name}"));
        }
    }
    Ok(files)
}

struct Folder<'a> {
    opening: &'a Opening<'a>,
    has_checksums: bool,
}

impl Folder<'_> {
    /// DeepSpeed's own classes are in every file, so the warnings are left out.
    fn read(&mut self, name: &str) -> Result<Value> {
        let imported = read_other(self.opening, &self.opening.open_sibling(name)?)?;
        self.has_checksums &= imported.has_checksums;
        Ok(imported.state.into())
    }

    /// Each rank's `optimizer_state_dict`, without what is not needed: there may be thousands.
    fn optimizers(&mut self) -> Result<Vec<Value>> {
        let names = self.opening.siblings()?;
        let files = optimizer_files(&names)?;
        let prefix =
            if files.values().any(|name| name.starts_with("bf16_")) { "bf16_" } else { "" };
        let mut ranks = Vec::new();
        let mut count = 1;
        while ranks.len() < count {
            let name = format!("{prefix}zero_pp_rank_{}_mp_rank_00_optim_states.pt", ranks.len());
            let mut state = self.read(&name)?.field("optimizer_state_dict")?.map()?.clone();
            state.remove("param_slice_mappings");
            let state = Value::from(state);
            let counts = state.field("partition_count")?;
            let found = counts
                .size()
                .or_else(|_| counts.sizes().map(|each| each.into_iter().max().unwrap_or(0)))?;
            ensure!(
                ranks.is_empty() || found == count,
                Damaged,
                "{name} is of a run of {found} ranks, and the first file of one of {count}"
            );
            count = found;
            ranks.push(state);
        }
        ensure!(
            files.len() == count,
            Damaged,
            "the run had {count} ranks, and the folder has files of {}",
            files.len()
        );
        Ok(ranks)
    }
}

fn expect_only_data_parallel(model: &Value) -> Result<()> {
    let degree = |name| model.find("checkpoint_parallel_dimensions").and_then(|all| all.find(name));
    let is_many = |count: Option<&Value>| {
        count.is_some_and(|count| count.size().is_ok_and(|count| count > 1))
    };
    let has_experts = |key: &str| {
        model.find(key).is_some_and(|layers| layers.list().is_ok_and(|layers| !layers.is_empty()))
    };
    if is_many(degree("pp_degree")) {
        Err(refusal("pipeline-parallel"))
    } else if is_many(degree("tp_degree")) || is_many(model.find("mp_world_size")) {
        Err(refusal("tensor-parallel"))
    } else if has_experts("ds_autoep_layers") || has_experts("autoep_layers") {
        Err(refusal("expert-parallel"))
    } else {
        Ok(())
    }
}

/// A buffer of floats of another width, as f32.
struct AsSingle(Data, DType);

impl Reader for AsSingle {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let Self(data, dtype) = self;
        scratch.with_buffer(dtype.bytes_for(to.len() / 4)?, |stored, scratch| {
            data.reader.read_at(dtype.bytes_for(offset / 4)?, stored, scratch)?;
            let mut numbers = Vec::new();
            widen(*dtype, stored, &mut numbers);
            for (to, number) in to.as_chunks_mut().0.iter_mut().zip(numbers) {
                *to = (number as f32).to_le_bytes();
            }
            Ok(())
        })
    }

    fn check_whole(&self) -> Result<()> {
        self.0.reader.check_whole()
    }
}

fn buffer(importer: &mut Importer<'_>, name: &str, blob: &LazyBlob) -> Result<LazyBlob> {
    if !blob.dtype().is_float() || blob.dtype() == DType::F32 || blob.dtype().bits() < 8 {
        return Ok(blob.clone());
    }
    let form = Form::new(DType::F32, blob.shape())?;
    let data = Data::new(AsSingle(Data::of(blob)?, blob.dtype()), form.bytes);
    importer.blob(name, form, data)
}

/// The parameters that were not trained, which have no f32 copy. Stage 3 splits them too.
fn frozen(
    folder: &mut Folder<'_>,
    importer: &mut Importer<'_>,
    model: &Value,
    split_among: Option<usize>,
) -> Result<Map> {
    let parameters = model.find("frozen_param_shapes").map_or(Ok(Vec::new()), Parameter::all)?;
    let mut weights = Map::new();
    if parameters.is_empty() {
        return Ok(weights);
    }
    let mut ranks = vec![model.field("frozen_param_fragments")?.clone()];
    for rank in 1..split_among.unwrap_or(1) {
        ranks.push(folder.read(&stage_3_model(rank))?.field("frozen_param_fragments")?.clone());
    }
    for Parameter { name, dims, .. } in parameters {
        let mut assemble = || {
            let (dtype, parts) = layout::vectors(ranks.iter().map(|rank| rank.field(&name)))?;
            let form = importer.form(dtype, &dims)?;
            let data = Data::joined(parts).part(0, form.bytes)?;
            importer.blob(&name, form, data)
        };
        weights.insert(&name, assemble().map_err(|error| error.in_blob(&name))?)?;
    }
    Ok(weights)
}

fn stage_3_model(rank: usize) -> String {
    format!("zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let mut folder = Folder { opening, has_checksums: true };
    let ranks = folder.optimizers()?;
    let is_stage_3 = ranks[0].find("fp32_flat_groups").is_some();
    let model = folder.read(&if is_stage_3 {
        stage_3_model(0)
    } else {
        "mp_rank_00_model_states.pt".into()
    })?;
    expect_only_data_parallel(&model)?;
    let layout = Partition::new(&model, &ranks, is_stage_3)?;

    // In the order of zero_to_fp32.py.
    let mut weights = Map::new();
    let buffers = model.field("buffer_names")?.list()?;
    for (key, value) in model.field("module")?.map()?.iter() {
        if buffers.contains(&key.clone().into()) {
            weights.insert(key.clone(), buffer(&mut importer, &key.to_string(), value.blob()?)?)?;
        }
    }
    weights.extend(
        frozen(&mut folder, &mut importer, &model, is_stage_3.then_some(ranks.len()))?
            .into_entries(),
    );
    let masters = if is_stage_3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
    for group in 0..layout.groups.len() {
        let vectors = ranks.iter().map(|rank| rank.field(masters)?.item(group));
        weights.extend(layout.cut(&mut importer, group, vectors)?);
    }
    for (alias, name) in model.find("shared_params").map_or(Ok(Vec::new()), Fields::pairs)? {
        if let Some(weight) = weights.get(name).cloned() {
            weights.replace(alias, weight);
        }
    }
    let saved = model.field("module")?.map()?.iter().filter(|(key, value)| {
        matches!(value.untagged(), Value::Blob(_)) && weights.get((*key).clone()).is_none()
    });
    // These tensors are in the model's file and in no optimizer. Stage 1 does not record which
    // parameters are frozen, so they may be such. Stage 3 keeps only empty tensors in that file, so
    // there they have no values.
    let mut absent = Map::new();
    absent.extend(saved.map(|(key, value)| (key.clone(), value.clone())));
    let names: Vec<_> = absent.iter().map(|(key, _)| key.to_string()).collect();
    let reason = "in no optimizer, nor known to be frozen or shared";
    let mut root = Map::new();
    root.insert("model", Value::tagged(tags::ORDERED_DICT, weights))?;
    if is_stage_3 {
        importer.warn_of_unlisted(reason, &names);
    } else if !names.is_empty() {
        importer.warn(format!(
            "these are under \"module\" and not \"model\", since they are {reason}: {}",
            some_of(&names)
        ));
        root.insert("module", absent)?;
    }
    match optimizer::assemble(&mut importer, &layout, &ranks) {
        Ok(optimizer) => root.insert("optimizer", optimizer)?,
        Err(cause) => importer.warn(format!("the optimizer's state is not read: {cause}")),
    }
    for (key, value) in model.map()?.iter() {
        if !BOOKKEEPING.iter().any(|&known| *key == known.into()) && root.get(key.clone()).is_none()
        {
            root.insert(key.clone(), value.clone())?;
        }
    }
    Ok(Imported { has_checksums: folder.has_checksums, ..importer.finish(root) })
}
