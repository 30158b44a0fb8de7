//! The training loop's state: all of it goes into a checkpoint, which is why resuming is exact.

use parablob::exec::{Executor, ExecutorOptions};
use parablob::{Blob, Context, Error, ErrorKind, Random, ResourceManager, Result, State};

use crate::adam::Parameter;
use crate::model::{Size, unroll};
use crate::operators::{softmax, tanh};
use crate::text::Text;

pub struct Trainer<'a> {
    text: &'a Text,
    pub step: u64,
    pub parameters: [Parameter; 3],
    pub resources: ResourceManager,
    pub executor: Executor,
    batches: Random,
    /// Where in the text each sequence of the batch starts.
    starts: Blob<u64>,
    tokens: Blob<u32>,
    loss: Blob<f64>,
    pub gradients: [Blob<f32>; 3],
}

impl<'a> Trainer<'a> {
    pub fn new(text: &'a Text, size: Size, passes: ExecutorOptions) -> Result<Self> {
        if text.tokens.len() <= size.time_steps {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the text needs more than {} characters", size.time_steps),
            ));
        }
        let resources = ResourceManager::new(1);
        let classes = text.alphabet.len();
        let mut parameters = [
            Parameter::zeros("embedding", [classes, size.hidden])?,
            Parameter::zeros("recurrent", [size.hidden, size.hidden])?,
            Parameter::zeros("readout", [size.hidden, classes])?,
        ];
        for parameter in &mut parameters {
            resources.random(Context::Cpu, "init")?.xavier_uniform(&mut parameter.value, 1.0)?;
        }
        let tokens = Blob::zeros([size.time_steps + 1, size.batch])?;
        let (graph, [loss, first, second, third]) = unroll(size, &parameters, &tokens);
        let executor = passes.build(graph, &resources)?;
        Ok(Self {
            text,
            step: 0,
            parameters,
            batches: resources.random(Context::Cpu, "batches")?,
            starts: Blob::zeros([size.batch])?,
            tokens,
            loss: executor.output(&loss)?,
            gradients: [
                executor.output(&first)?,
                executor.output(&second)?,
                executor.output(&third)?,
            ],
            resources,
            executor,
        })
    }

    /// Draws a batch, and computes its loss and gradients.
    pub fn forward_and_back(&mut self) -> Result<f64> {
        let last_start = self.text.tokens.len() - self.tokens.shape()[0];
        self.batches.integers(&mut self.starts, 0..last_start as u64 + 1)?;
        let starts = self.starts.cpu_data()?;
        for (time, row) in self.tokens.write_only_cpu_data()?.chunks_mut(starts.len()).enumerate() {
            row.iter_mut()
                .zip(&*starts)
                .for_each(|(token, &start)| *token = self.text.tokens[start as usize + time]);
        }
        self.executor.run()?;
        Ok(self.loss.cpu_data()?[0])
    }

    pub fn train_step(&mut self) -> Result<f64> {
        let loss = self.forward_and_back()?;
        self.step += 1;
        for (parameter, gradient) in self.parameters.iter_mut().zip(&self.gradients) {
            parameter.update(gradient, self.step)?;
        }
        Ok(loss)
    }

    fn named_blobs(&mut self) -> impl Iterator<Item = (String, &mut Blob<f32>)> {
        self.parameters.iter_mut().flat_map(
            |Parameter { name, value, moments: [first, second] }| {
                [
                    (name.to_string(), value),
                    (format!("adam.{name}.first"), first),
                    (format!("adam.{name}.second"), second),
                ]
            },
        )
    }

    pub fn state(&mut self) -> Result<State> {
        let mut state = State::new();
        self.named_blobs().try_for_each(|(name, blob)| state.insert(name, &*blob))?;
        state.insert("step", self.step)?;
        state.insert("rng", self.resources.state())?;
        state.insert("text", self.text.fingerprint())?;
        Ok(state)
    }

    pub fn restore(&mut self, state: &State) -> Result<()> {
        if state.get::<u64>("text")? != self.text.fingerprint() {
            return Err(Error::new(
                ErrorKind::Mismatch,
                "this run was trained on another text; choose another --dir",
            ));
        }
        state.load_into(self.named_blobs())?;
        self.step = state.get("step")?;
        self.resources.restore(state.value("rng")?)
    }

    /// Lets the network write, one character at a time.
    pub fn sample(&self, length: usize) -> Result<String> {
        const SHARPNESS: f32 = 2.0;
        let [embedding, recurrent, readout] =
            self.parameters.each_ref().map(|parameter| parameter.value.to_vec());
        let embedding = embedding?;
        let recurrent = recurrent?;
        let readout = readout?;
        let classes = self.text.alphabet.len();
        let hidden = self.parameters[1].value.shape()[0];
        let times_column = |vector: &[f32], matrix: &[f32], column: usize| -> f32 {
            vector
                .iter()
                .zip(matrix[column..].iter().step_by(matrix.len() / hidden))
                .map(|(a, b)| a * b)
                .sum()
        };
        let mut random =
            self.resources.parallel_random(Context::Cpu, "sample")?.next_streams().get(0);
        let mut token = self.text.tokens[0] as usize;
        let mut state = vec![0.0; hidden];
        let mut sample = String::new();
        for _ in 0..length {
            sample.push(self.text.alphabet[token]);
            state = (0..hidden)
                .map(|at| {
                    tanh(embedding[token * hidden + at] + times_column(&state, &recurrent, at))
                })
                .collect();
            let mut chances: Vec<_> =
                (0..classes).map(|at| SHARPNESS * times_column(&state, &readout, at)).collect();
            softmax(&mut chances);
            let mut left = random.uniform();
            let is_drawn = |chance: &f32| {
                left -= chance;
                left < 0.0
            };
            token = chances.iter().position(is_drawn).unwrap_or(classes - 1);
        }
        Ok(parablob::escape(&sample).to_string())
    }
}
