//! A plain struct, saved and resumed: `cargo run --example resume --features serde`, again and again.

use parablob::{Blob, State, Store};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Run {
    step: u64,
    weight: Blob<f32>,
    #[serde(with = "parablob::as_blob")]
    losses: Vec<f32>,
}

impl Run {
    /// Pulls the weights a tenth of the way to 1.
    fn train(&mut self) -> parablob::Result<()> {
        self.weight.reshape([256, 256])?;
        self.weight
            .mutable_cpu_data()?
            .iter_mut()
            .for_each(|weight| *weight += 0.1 * (1.0 - *weight));
        self.losses.push(1.0 - self.weight.mean()? as f32);
        self.step += 1;
        println!("step {}: loss {:.3}", self.step, self.losses[self.losses.len() - 1]);
        Ok(())
    }
}

fn main() -> parablob::Result<()> {
    let store = Store::open("target/resume")?;
    let resumed = store.resume_with(|step| step.deserialize::<Run>())?;
    let mut run = resumed.map(|resumed| resumed.state).unwrap_or_default();
    run.train()?;
    store.save(run.step, &State::from_serde(&run)?).map(drop)
}
