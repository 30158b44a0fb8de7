//! Our speed as a ratio to a peer's, in one run.
//!
//!     cargo bench -- [SECTION ...] [MODEL.safetensors ...]
//!
//! With no section all of them run, and with no model the weights are generated.

mod files;
mod race;
mod store;
mod training;

use parablob::{Blob, State};
use rand::prelude::*;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Normal weights in blobs of a transformer's sizes: 42 MB for each layer.
fn generated(layers: usize) -> parablob::Result<State> {
    let mut values = SmallRng::seed_from_u64(0)
        .sample_iter(rand_distr::StandardNormal)
        .map(|value: f32| value * 0.02);
    let mut state = State::new();
    for layer in 0..layers {
        for (name, rows) in [("attention", 2048), ("up", 4096), ("down", 4096), ("bias", 1)] {
            let blob = Blob::from_vec([rows, 1024], values.by_ref().take(rows * 1024).collect())?;
            state.insert(format!("layers.{layer}.{name}"), blob)?;
        }
    }
    Ok(state)
}

fn main() -> Outcome {
    let (models, sections): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with("--"))
        .partition(|word| word.contains('.'));
    // The system's temporary folder is often in memory. The GPU bundle runs far from cargo's.
    let folder =
        tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).or_else(|_| tempfile::tempdir_in("."))?;
    let all: &[(&str, &dyn Fn() -> Outcome)] = &[
        ("files", &|| match &models[..] {
            [] => files::model("generated", &generated(12)?, folder.path()),
            models => models
                .iter()
                .try_for_each(|path| files::model(path, &parablob::load(path)?, folder.path())),
        }),
        ("threads", &|| files::threads(&generated(24)?, folder.path())),
        ("index", &|| files::many_blobs(folder.path())),
        ("proto", &files::proto),
        ("background", &|| store::background(&generated(12)?, folder.path())),
        ("history", &|| store::long_history(folder.path())),
        ("random", &training::random),
        ("layouts", &training::layouts),
        ("receipts", &|| store::receipts(folder.path())),
    ];
    if let Some(unknown) =
        sections.iter().find(|section| all.iter().all(|(name, _)| name != section))
    {
        let names: Vec<_> = all.iter().map(|(name, _)| name).collect();
        return Err(format!("there is no section {unknown}; there are {names:?}").into());
    }
    println!(
        "{:<62}{:>20}{:>20}{:>9}",
        "median, and half the interquartile range", "ours", "peer", "speed"
    );
    all.iter()
        .filter(|(name, _)| sections.is_empty() || sections.iter().any(|section| section == name))
        .try_for_each(|(_, run)| run())
}
