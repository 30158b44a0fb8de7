//! An operator that keeps its weights packed across calls, in a private layout.
//!
//! The weights are packed at the first call, and again only after something has changed them.
//! A checkpoint holds the plain layout.

use std::sync::Arc;

use parablob::exec::{Call, Executor, Graph, Operator, Spec};
use parablob::{Blob, ChannelLayout, Context, DType, Layout, ResourceManager, Result, State};

const BLOCK: usize = 8;

/// From weights `[1, outputs, inputs]` and a vector: their product, eight outputs at a time.
#[derive(Default)]
struct Dense {
    layout: Option<Arc<dyn Layout>>,
}

impl Operator for Dense {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [weights, vector] = Spec::exactly(inputs)?;
        let [_, outputs, _] = weights.axes(DType::F32)?;
        let [length] = vector.axes(DType::F32)?;
        Spec::new(DType::F32, [1, outputs, length])?.expect(weights)?;
        Ok(vec![Spec::new(DType::F32, [outputs])?])
    }

    fn setup(&mut self, call: &Call) -> Result<()> {
        self.layout = Some(ChannelLayout::blocked(DType::F32, call.input(0)?.shape(), BLOCK)?);
        Ok(())
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let weights = call.input(0)?.alias().into_typed::<f32>()?;
        let packed = weights.private_data(self.layout.as_ref().expect("setup comes first"))?;
        let vector = call.cpu_input::<f32>(1)?;
        let mut product = call.cpu_output::<f32>(0)?;
        for (outputs, block) in product.chunks_mut(BLOCK).zip(packed.chunks(BLOCK * vector.len())) {
            let mut sums = [0.0; BLOCK];
            for (weights, input) in block.chunks_exact(BLOCK).zip(&*vector) {
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight * input);
            }
            outputs.copy_from_slice(&sums[..outputs.len()]);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut weights = Blob::from_vec([1, 10, 3], (0..30).map(|at| at as f32).collect())?;
    let mut graph = Graph::new();
    graph.variable("weights", &weights).variable("x", &Blob::from(vec![1.0f32, 0.0, 1.0]));
    graph.node(Dense::default(), Context::Cpu, &["weights", "x"], &["y"]).output("y");
    let mut executor = Executor::new(graph, ResourceManager::global())?;

    for call in 1..=2 {
        println!("before call {call} the weights are {:?}", weights.head());
        executor.run()?;
    }
    println!("y = {:?}", executor.output::<f32>("y")?.to_vec()?);

    // An optimizer can work on the packed form too. The plain form is then stale.
    let layout = weights.private_layout().expect("the operator has set one");
    weights.mutable_private_data(&layout)?.iter_mut().for_each(|weight| *weight *= 2.0);
    println!("after an update they are {:?}", weights.head());

    let path = std::env::temp_dir().join("parablob-packed.pblob");
    parablob::save(&State::from_root(&weights), &path)?;
    let saved = parablob::open(&path)?.get::<Blob<f32>>("blob")?.to_vec()?;
    println!("the checkpoint starts {:?}", &saved[..4]);
    Ok(())
}
