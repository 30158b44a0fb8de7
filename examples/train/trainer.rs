//! The training loop's state: all of it goes into a checkpoint, which is why resuming is exact.

use parablob::exec::{Executor, ExecutorOptions};
use parablob::{Blob, Context, Error, ErrorKind, Random, ResourceManager, Result, State, Value};
use serde::{Deserialize, Serialize};

use crate::adam::Parameter;
use crate::model::{Size, unroll};
use crate::operators::softmax;
use crate::text::Text;

/// What a checkpoint holds.
#[derive(Serialize, Deserialize)]
pub struct Run {
    text: u64,
    pub step: u64,
    pub parameters: [Parameter; 3],
    rng: Value,
}

impl Run {
    pub fn start(text: &Text, Size { hidden, .. }: Size) -> Result<Self> {
        let resources = ResourceManager::new(1);
        let classes = text.alphabet.len();
        let random = |shape| -> Result<_> {
            let mut parameter = Parameter::zeros(shape)?;
            resources.random(Context::Cpu, "init")?.xavier_uniform(&mut parameter.value, 1.0)?;
            Ok(parameter)
        };
        let parameters =
            [random([classes, hidden])?, random([hidden, hidden])?, random([hidden, classes])?];
        Ok(Self { text: text.fingerprint(), step: 0, parameters, rng: resources.state() })
    }
}

pub struct Trainer<'a> {
    text: &'a Text,
    pub run: Run,
    pub resources: ResourceManager,
    pub executor: Executor,
    batches: Random,
    /// Where in the text each sequence of the batch starts.
    starts: Blob<u64>,
    tokens: Blob<u32>,
    loss: String,
    last_scores: String,
    pub gradients: [String; 3],
}

impl<'a> Trainer<'a> {
    pub fn new(text: &'a Text, size: Size, passes: ExecutorOptions, run: Run) -> Result<Self> {
        let refuse = |why: String| Err(Error::new(ErrorKind::InvalidInput, why));
        if text.tokens.len() <= size.time_steps {
            return refuse(format!("the text needs more than {} characters", size.time_steps));
        } else if run.text != text.fingerprint() {
            return refuse("this run was trained on another text; choose another --dir".into());
        }
        let resources = ResourceManager::new(1);
        resources.restore(&run.rng)?;
        let tokens = Blob::zeros([size.time_steps + 1, size.batch])?;
        let (graph, [loss, last_scores, gradients @ ..]) = unroll(size, &run.parameters, &tokens);
        let executor = passes.build(graph, &resources)?;
        let batches = resources.random(Context::Cpu, "batches")?;
        let starts = Blob::zeros([size.batch])?;
        Ok(Self {
            text,
            run,
            resources,
            executor,
            batches,
            starts,
            tokens,
            loss,
            last_scores,
            gradients,
        })
    }

    /// Draws a batch, and computes its loss and gradients.
    pub fn forward_and_back(&mut self) -> Result<f64> {
        let last_start = self.text.tokens.len() - self.tokens.shape()[0];
        self.batches.integers(&mut self.starts, 0..last_start as u64 + 1)?;
        let starts = self.starts.cpu_data()?;
        for (time, row) in self.tokens.write_only_cpu_data()?.chunks_mut(starts.len()).enumerate() {
            for (token, &start) in row.iter_mut().zip(&starts) {
                *token = self.text.tokens[start as usize + time];
            }
        }
        self.executor.run()?;
        self.executor.output::<f64>(&self.loss)?.sum()
    }

    pub fn train_step(&mut self) -> Result<f64> {
        let loss = self.forward_and_back()?;
        self.run.step += 1;
        for (parameter, gradient) in self.run.parameters.iter_mut().zip(&self.gradients) {
            parameter.update(&self.executor.output(gradient)?, self.run.step)?;
        }
        Ok(loss)
    }

    pub fn state(&mut self) -> Result<State> {
        self.run.rng = self.resources.state();
        State::from_serde(&self.run)
    }

    /// Lets the network write, one character at a time, with the forward half of the same graph.
    pub fn sample(mut self, length: usize) -> Result<String> {
        const SHARPNESS: f64 = 2.0;
        let window = self.tokens.shape()[0] - 1;
        let mut written = self.text.tokens[..window].to_vec();
        let mut random =
            self.resources.parallel_random(Context::Cpu, "sample")?.next_streams().get(0);
        self.executor.set_train(false);
        self.tokens.reshape([window + 1, 1])?;
        for at in 0..length {
            self.tokens.mutable_cpu_data()?[..window].copy_from_slice(&written[at..]);
            self.executor.run_part(&[&self.last_scores])?;
            let mut chances = self.executor.output::<f32>(&self.last_scores)?;
            chances.scale(SHARPNESS)?;
            softmax(&mut chances.mutable_cpu_data()?);
            let mut left = random.uniform();
            let is_passed = |chance: &&f32| {
                left -= *chance;
                left >= 0.0
            };
            written.push(
                chances.cpu_data()?[..chances.count() - 1].iter().take_while(is_passed).count()
                    as u32,
            );
        }
        let letters = written[window..].iter().map(|&token| self.text.alphabet[token as usize]);
        Ok(parablob::escape(&letters.collect::<String>()).to_string())
    }
}
