//! Training and inference, variables that operators write, and parts of a graph.

use parablob::exec::{Add, Call, Executor, ExecutorOptions, Graph, Operator, Spec};
use parablob::{Blob, Context::Cpu, ErrorKind, ResourceManager, Result, f16};

use crate::support::*;

/// While training, adds its second input to its first.
struct Accumulate;

impl Operator for Accumulate {
    fn outputs(&self, _: &[Spec]) -> Result<Vec<Spec>> {
        Ok(Vec::new())
    }

    fn writes_input(&self, input: usize) -> bool {
        input == 0
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        assert_fails(call.mutable_input::<f32>(1), ErrorKind::InvalidInput, &["input 1"]);
        let term = call.input(1)?.alias().into_typed()?;
        if call.is_train() { call.mutable_input::<f32>(0)?.axpy(1.0, &term) } else { Ok(()) }
    }
}

/// `before` is 2 total, then total grows by that, and `after` is 2 total again.
fn accumulating(total: &mut Blob<f32>, passes: ExecutorOptions) -> Executor {
    let mut graph = Graph::new();
    graph.mutable_variable("total", total).output("before").output("after");
    graph.node(Add, Cpu, &["total", "total"], &["before"]);
    graph.node(Accumulate, Cpu, &["total", "before"], &[]);
    graph.node(Add, Cpu, &["total", "total"], &["after"]);
    passes.build(graph, &ResourceManager::new(0)).unwrap()
}

fn output(executor: &Executor, name: &str) -> Result<f64> {
    executor.output::<f32>(name)?.sum()
}

#[test]
fn a_write_comes_between_the_nodes_around_it_and_only_while_training() {
    for on in [true, false] {
        let mut total = Blob::from(vec![1f32]);
        let mut executor =
            accumulating(&mut total, ExecutorOptions::new().plan_memory(on).add_to(on));
        let snapshot = total.snapshot().unwrap();
        executor.run().unwrap();
        assert_eq!(["before", "after"].map(|name| output(&executor, name).unwrap()), [2.0, 6.0]);
        assert_eq!((total.sum().unwrap(), snapshot.sum().unwrap()), (3.0, 1.0));
        executor.set_train(false);
        executor.run().unwrap();
        assert_eq!(total.sum().unwrap(), 3.0);
    }
}

#[test]
fn a_part_runs_only_what_its_outputs_need_and_the_others_are_not_passed_off_as_current() {
    let mut total = Blob::from(vec![1f32]);
    let mut executor = accumulating(&mut total, ExecutorOptions::new());
    executor.run().unwrap();
    let kept = executor.output::<f32>("after").unwrap();
    executor.run_part(&["before"]).unwrap();
    assert_eq!((output(&executor, "before").unwrap(), total.sum().unwrap()), (6.0, 3.0));
    assert_fails(kept.to_vec(), ErrorKind::Mismatch, &["did not compute"]);
    assert_fails(output(&executor, "after"), ErrorKind::Mismatch, &["did not compute"]);
    executor.run_part(&["after"]).unwrap();
    assert_eq!(kept.to_vec().unwrap(), [18.0]);
    assert_fails(executor.run_part(&["total"]), ErrorKind::Missing, &["total"]);
}

#[test]
fn only_a_mutable_variable_may_be_written() {
    let mut graph = Graph::new();
    graph.variable("x", &Blob::from(vec![1f32])).node(Accumulate, Cpu, &["x", "x"], &[]);
    let outcome = Executor::new(graph, &ResourceManager::new(0));
    assert_fails(outcome, ErrorKind::InvalidInput, &["Accumulate", "mutable"]);
}

#[test]
fn axpy_and_scale_round_as_the_plain_expressions_do() {
    let [x, y] = [1, 2].map(|seed| weights(seed, 300_001));
    let mut blob = Blob::from(y.clone());
    blob.axpy(-0.1, &Blob::from(x.clone())).unwrap();
    blob.scale(0.3).unwrap();
    let expected: Vec<_> = x.iter().zip(y).map(|(x, y)| (y + -0.1 * x) * 0.3).collect();
    assert!(blob.to_vec().unwrap() == expected);

    let mut halves = Blob::from(vec![f16::ONE]);
    halves.axpy(2.0, &halves.snapshot().unwrap()).unwrap();
    assert_eq!(halves.sum().unwrap(), 3.0);
    assert_fails(blob.axpy(1.0, &Blob::from(vec![1f32])), ErrorKind::Mismatch, &["300001"]);
    assert_fails(Blob::from(vec![1u8]).scale(2.0), ErrorKind::Unsupported, &["u8"]);
}

#[test]
#[cfg(feature = "testing")]
fn testing_shows_that_axpy_and_scale_stay_on_the_gpu_and_that_a_fault_is_an_error() {
    use parablob::testing::{Fault, SimulatedGpu};
    let gpu = SimulatedGpu::new();
    let [mut x, mut y] = [1f32, 2.0].map(|value| Blob::from(vec![value; 3]));
    gpu.fail_next(Fault::Allocation);
    assert_fails(x.gpu_data_on(&gpu.stream()), ErrorKind::OutOfMemory, &[]);
    [&mut x, &mut y]
        .into_iter()
        .for_each(|blob| drop(blob.mutable_gpu_data_on(&gpu.stream()).unwrap()));
    y.axpy(0.5, &x).unwrap();
    y.scale(2.0).unwrap();
    assert_eq!((y.head(), gpu.uploads(), gpu.downloads()), (parablob::Head::AtGpu, 2, 0));
    assert_eq!(y.to_vec().unwrap(), [5.0; 3]);
}
