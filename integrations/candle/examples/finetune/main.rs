//! Fine-tunes MiniLM to fill in words of the Apache licence, and resumes bit for bit.

mod bert;
#[cfg(test)]
mod tests;

use std::path::Path;

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder, VarMap};
use parablob::{Blob, Context, NewStep, ResourceManager, Retention, State, StoreOptions};
use parablob_candle::{AdamW, load_into, load_matching, state_of};

use bert::Bert;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TEXT: &str = include_str!("../../../../LICENSE-APACHE");
const BATCH: usize = 16;
/// The model sees this many tokens on each side of the hidden one.
const REACH: usize = 6;
const SAVE_EVERY: u64 = 2;

fn train(model: &Path, run: &Path, steps: u64) -> Result<()> {
    let tokenizer = tokenizers::Tokenizer::from_file(model.join("tokenizer.json"))?;
    let mask = tokenizer.token_to_id("[MASK]").ok_or("the tokenizer has no [MASK]")?;
    let mut text = Vec::new();
    for line in TEXT.lines() {
        let encoded = tokenizer.encode(line, false)?;
        let length = encoded.get_attention_mask().iter().sum::<u32>() as usize;
        text.extend(&encoded.get_ids()[..length]);
    }

    let variables = VarMap::new();
    let bert = Bert::new(VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    let decoder = variables.data().lock().unwrap()["embeddings.word_embeddings.weight"].clone();
    variables.data().lock().unwrap().insert("decoder.weight".into(), decoder.clone());
    let mut optimizer =
        AdamW::new(variables.all_vars(), ParamsAdamW { lr: 1e-4, ..Default::default() })?;
    let resources = ResourceManager::new(1);

    let store = StoreOptions::new().retention(Retention::new().last(2)).open(run)?;
    let resumed = store.resume_with(|step| {
        load_into(&step.get("model")?, &variables)?;
        optimizer.restore(&step.get("optimizer")?, &variables)?;
        resources.restore(step.value("rng")?)
    })?;
    if resumed.is_none() {
        let report = load_matching(&*parablob::open(model.join("model.safetensors"))?, &variables)?;
        report.missing.first().map_or(Ok(()), |name| Err(format!("the model lacks {name}")))?;
    }

    let batches = resources.random(Context::Cpu, "batches")?;
    let mut centres = Blob::<u64>::zeros([BATCH])?;
    for step in resumed.map_or(0, |resumed| resumed.step.step) + 1..=steps {
        batches.integers(&mut centres, REACH as u64..(text.len() - REACH) as u64)?;
        let windows = centres
            .to_vec()?
            .into_iter()
            .map(|at| text[at as usize - REACH..][..=2 * REACH].to_vec());
        let mut windows: Vec<Vec<u32>> = windows.collect();
        let hidden = windows.iter_mut().map(|window| std::mem::replace(&mut window[REACH], mask));
        let hidden = Tensor::from_iter(hidden, &Device::Cpu)?;
        let guesses = bert.encode(&Tensor::new(windows, &Device::Cpu)?)?.i((.., REACH))?;
        let scores = guesses.contiguous()?.matmul(&decoder.t()?)?;
        let loss = candle_nn::loss::cross_entropy(&scores, &hidden)?;
        optimizer.backward_step(&loss)?;
        let loss = loss.to_scalar::<f32>()?;
        println!("step {step}/{steps}  loss {loss:.3}");

        if step.is_multiple_of(SAVE_EVERY) || step == steps {
            let mut state = State::new();
            state.insert("model", state_of(&variables)?)?;
            state.insert("optimizer", optimizer.state(&variables)?)?;
            state.insert("rng", resources.state())?;
            store.save_async(NewStep::new(step).metric("loss", loss.into()), state)?;
        }
    }
    Ok(store.wait()?)
}

fn main() -> Result<()> {
    match &std::env::args_os().collect::<Vec<_>>()[1..] {
        [model, run, steps] => {
            train(model.as_ref(), run.as_ref(), steps.to_string_lossy().parse()?)
        }
        _ => Err("usage: finetune MODEL_FOLDER STORE STEPS".into()),
    }
}
