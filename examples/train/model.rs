//! The network and its gradients, unrolled over time into one graph.
//!
//!     state[t]  = tanh(embedding[token[t]] + state[t-1] recurrent)
//!     scores[t] = dropout(state[t]) readout
//!
//! Every time step uses the same three weights, so each gradient is a long chain of adds. The
//! executor turns those into "add to" requests, and none of them runs.

use parablob::exec::{Add, Graph, Operator};
use parablob::{Blob, Context};

use crate::adam::Parameter;
use crate::operators::*;

#[derive(Clone, Copy)]
pub struct Size {
    pub batch: usize,
    pub time_steps: usize,
    pub hidden: usize,
    pub dropout: f64,
}

/// Makes up names, so that the network can be written as expressions.
#[derive(Default)]
struct Builder {
    graph: Graph,
    values: usize,
}

impl Builder {
    fn apply<const N: usize>(&mut self, operator: impl Operator, inputs: &[&str]) -> [String; N] {
        let outputs: [String; N] = std::array::from_fn(|at| format!("v{}", self.values + at));
        self.values += N;
        self.graph.node(operator, Context::Cpu, inputs, &outputs.each_ref().map(String::as_str));
        outputs
    }

    fn one(&mut self, operator: impl Operator, inputs: &[&str]) -> String {
        let [output] = self.apply(operator, inputs);
        output
    }

    /// Adds a term to a sum that may have none yet.
    fn accumulate(&mut self, sum: &mut Option<String>, operator: impl Operator, inputs: &[&str]) {
        let term = self.one(operator, inputs);
        *sum = Some(sum.take().map_or(term.clone(), |sum| self.one(Add, &[&sum, &term])));
    }
}

/// `tokens` has one row more than there are time steps, since each row is the target of the one
/// before. Returns the graph, and the names of the loss, the last scores and each gradient.
pub fn unroll(size: Size, parameters: &[Parameter; 3], tokens: &Blob<u32>) -> (Graph, [String; 5]) {
    let mut net = Builder::default();
    net.graph.variable("tokens", tokens);
    for (name, parameter) in ["embedding", "recurrent", "readout"].iter().zip(parameters) {
        net.graph.variable(name, &parameter.value);
    }
    let [mut loss, mut last, mut d_embedding, mut d_recurrent, mut d_readout] = [const { None }; 5];

    let mut states = Vec::<String>::new();
    let mut d_states = Vec::new();
    for time in 0..size.time_steps {
        let mut sum = Some(net.one(Embed { time }, &["embedding", "tokens"]));
        if let Some(previous) = states.last() {
            net.accumulate(&mut sum, Product::PLAIN, &[previous, "recurrent"]);
        }
        let state = net.one(Tanh, &[&sum.expect("it has a term")]);
        let mask = net.one(Mask { rate: size.dropout }, &[&state]);
        let dropped = net.one(Multiply, &[&state, &mask]);
        let scores = net.one(Product::PLAIN, &[&dropped, "readout"]);
        let [step_loss, d_scores] =
            net.apply(CrossEntropy { time: time + 1 }, &[&scores, "tokens"]);
        loss =
            Some(loss.map_or(step_loss.clone(), |sum: String| net.one(Add, &[&sum, &step_loss])));

        net.accumulate(&mut d_readout, Product::LEFT_TRANSPOSED, &[&dropped, &d_scores]);
        let d_dropped = net.one(Product::RIGHT_TRANSPOSED, &[&d_scores, "readout"]);
        d_states.push(Some(net.one(Multiply, &[&d_dropped, &mask])));
        states.push(state);
        last = Some(scores);
    }
    for time in (0..size.time_steps).rev() {
        let d_state = d_states[time].take().expect("it has a term");
        let d_sum = net.one(TanhGradient, &[&d_state, &states[time]]);
        net.accumulate(&mut d_embedding, EmbedGradient { time }, &["embedding", "tokens", &d_sum]);
        if time > 0 {
            net.accumulate(
                &mut d_recurrent,
                Product::LEFT_TRANSPOSED,
                &[&states[time - 1], &d_sum],
            );
            net.accumulate(
                &mut d_states[time - 1],
                Product::RIGHT_TRANSPOSED,
                &[&d_sum, "recurrent"],
            );
        }
    }
    let outputs = [loss, last, d_embedding, d_recurrent, d_readout]
        .map(|name| name.expect("there are two time steps or more"));
    for name in &outputs {
        net.graph.output(name);
    }
    (net.graph, outputs)
}
