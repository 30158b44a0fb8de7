//! Trains a character-level recurrent network, and resumes it bit for bit.
//!
//! Kill it at any moment and run it again: it ends with the same weights as an unbroken run.

mod adam;
mod model;
mod operators;
#[cfg(test)]
mod tests;
mod text;
mod trainer;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use parablob::exec::ExecutorOptions;
use parablob::{Goal, NewStep, Retention, StoreOptions};

use model::Size;
use text::Text;
use trainer::{Run, Trainer};

/// Train a small recurrent network on a text, with checkpoints
#[derive(Parser)]
struct Arguments {
    /// The store of checkpoints, from which training resumes
    #[arg(long, default_value = "target/train")]
    dir: PathBuf,
    /// Train until this step
    #[arg(long, default_value_t = 3000)]
    steps: u64,
    /// Save at every multiple of this step
    #[arg(long, default_value_t = 250, value_parser = clap::value_parser!(u64).range(1..))]
    every: u64,
    /// The text to learn [default: the Apache licence]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Measure what the executor's passes save, and do not train
    #[arg(long)]
    compare_passes: bool,
}

const SIZE: Size = Size { batch: 32, time_steps: 32, hidden: 128, dropout: 0.1 };

fn train(arguments: &Arguments, text: &Text, size: Size) -> Result<(), Box<dyn Error>> {
    let retention = Retention::new().last(3).best("loss", Goal::Min, 1);
    let store = StoreOptions::new().retention(retention).open(&arguments.dir)?;
    let run = match store.resume_with(|step| step.deserialize())? {
        Some(resumed) => {
            resumed.skipped.iter().for_each(|reason| eprintln!("warning: {reason}"));
            resumed.state
        }
        None => Run::start(text, size)?,
    };
    println!("starting from step {} in {}", run.step, store.path().display());
    let mut trainer = Trainer::new(text, size, ExecutorOptions::new(), run)?;
    println!("a guess from single characters would have the loss {:.3}", text.entropy());
    let start = Instant::now();
    for step in trainer.run.step + 1..=arguments.steps {
        let loss = trainer.train_step()?;
        if step.is_multiple_of(arguments.every) || step == arguments.steps {
            // This returns at once. If the save fails, a later call on the store says so.
            store.save_async(NewStep::new(step).metric("loss", loss), trainer.state()?)?;
            let seconds = start.elapsed().as_secs_f32();
            println!("step {step:>5}/{}  loss {loss:.3}  {seconds:.1} s", arguments.steps);
        }
    }
    store.wait()?;
    println!("\n{}", trainer.sample(400)?);
    Ok(())
}

fn compare_passes(text: &Text) -> Result<(), Box<dyn Error>> {
    let choices = [
        ("neither", false, false),
        ("planning", true, false),
        ("add-to", false, true),
        ("both", true, true),
    ];
    let build = |&(_, plan, add_to): &(_, _, _)| {
        let passes = ExecutorOptions::new().plan_memory(plan).add_to(add_to);
        Trainer::new(text, SIZE, passes, Run::start(text, SIZE)?)
    };
    let mut trainers = choices
        .iter()
        .map(|choice| Ok((build(choice)?, Vec::new())))
        .collect::<parablob::Result<Vec<_>>>()?;
    for _ in 0..100 {
        for (trainer, times) in &mut trainers {
            let start = Instant::now();
            trainer.train_step()?;
            times.push(start.elapsed());
        }
    }
    for ((name, ..), (trainer, mut times)) in choices.iter().zip(trainers) {
        let plan = trainer.executor.plan();
        let nodes = plan.nodes.iter().filter(|node| !node.skipped).count();
        times.sort();
        println!(
            "{name:<9} {nodes} nodes run, {:5.2} MB, median step {:.2?}",
            plan.bytes as f64 / 1e6,
            times[50]
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome =
        Text::read(arguments.text.as_deref()).and_then(|text| match arguments.compare_passes {
            true => compare_passes(&text),
            false => train(&arguments, &text, SIZE),
        });
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::from(2), |()| ExitCode::SUCCESS)
}
