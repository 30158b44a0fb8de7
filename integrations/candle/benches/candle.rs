//! Saves and loads a `VarMap` beside candle's own calls: `cargo bench -- MODEL.safetensors`.
//!
//! The contenders take turns, and each figure is a median. Files go under `TMPDIR`. Memory is the
//! rise of the peak resident size during a call, so this needs Linux.

use std::fs::{self, File};
use std::time::Instant;

use candle_core::{Device, Var};
use candle_nn::VarMap;
use parablob::SaveOptions;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Contender<'a> = (&'a str, &'a dyn Fn() -> Result<()>);

const ROUNDS: usize = 9;

fn peak_megabytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
}

/// `prepare` runs before each call, and is not timed.
fn compare(job: &str, prepare: &dyn Fn() -> Result<()>, contenders: [Contender; 2]) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    let mut memory = [0f64; 2];
    for round in 0..ROUNDS {
        for at in [round % 2, 1 - round % 2] {
            prepare()?;
            fs::write("/proc/self/clear_refs", "5")?;
            let before = peak_megabytes()?;
            let start = Instant::now();
            contenders[at].1()?;
            times[at].push(start.elapsed());
            memory[at] = memory[at].max(peak_megabytes()? - before);
        }
    }
    let medians = times.map(|mut times| {
        times.sort();
        times[ROUNDS / 2].as_secs_f64()
    });
    print!("{job:<16}");
    for (at, (name, _)) in contenders.iter().enumerate() {
        print!("{name} {:6.1} ms, {:4.0} MB   ", medians[at] * 1e3, memory[at]);
    }
    println!("{:.2} times as fast", medians[0] / medians[1]);
    Ok(())
}

fn main() -> Result<()> {
    let model = std::env::args().skip(1).find(|argument| argument != "--bench");
    let variables = VarMap::new();
    for (name, tensor) in
        candle_core::safetensors::load(model.ok_or("name a safetensors file")?, &Device::Cpu)?
    {
        variables.data().lock().unwrap().insert(name, Var::from_tensor(&tensor)?);
    }
    let folder = tempfile::tempdir()?;
    let [theirs, ours] = ["a.safetensors", "a.pblob"].map(|name| folder.path().join(name));
    let clear = || {
        let mut present = [&theirs, &ours].into_iter().filter(|path| path.exists());
        present.try_for_each(fs::remove_file)?;
        Ok(File::open(folder.path())?.sync_all()?)
    };
    let save_theirs = || Ok(variables.save(&theirs)?);
    let sync_theirs = || {
        save_theirs()?;
        File::open(&theirs)?.sync_all()?;
        Ok(File::open(folder.path())?.sync_all()?)
    };
    let save_ours = || {
        Ok(SaveOptions::new()
            .durable(false)
            .save(&parablob_candle::state_of(&variables)?, &ours)?)
    };
    let sync_ours = || Ok(parablob_candle::save(&variables, &ours)?);
    compare("save, unsynced", &clear, [("candle", &save_theirs), ("parablob", &save_ours)])?;
    compare("save, synced", &clear, [("candle", &sync_theirs), ("parablob", &sync_ours)])?;

    sync_theirs()?;
    sync_ours()?;
    let load_theirs = || Ok(variables.clone().load(&theirs)?);
    let load_ours = || Ok(parablob_candle::load(&variables, &ours)?);
    compare("load, warm", &|| Ok(()), [("candle", &load_theirs), ("parablob", &load_ours)])
}
