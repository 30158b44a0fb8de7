//! Graphs, with the passes on and off.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use parablob::exec::{
    Add, Call, ExecType, Executor, ExecutorOptions, Graph, Operator, OutputRequest, Spec,
};
use parablob::{
    Blob, Context, Context::Cpu, DType, ErrorKind, Request, ResourceManager, Result, Untyped,
};
use rand::prelude::*;

use crate::support::*;

/// Makes each output from all of its inputs, and may do so on another thread.
#[derive(Default)]
struct Mix {
    /// For each output: its length, the input that it may overwrite, and whether it can add.
    outputs: Vec<(usize, Option<usize>, bool)>,
    is_async: bool,
    running: Option<JoinHandle<()>>,
    setups: Arc<AtomicUsize>,
}

impl Operator for Mix {
    fn outputs(&self, _: &[Spec]) -> Result<Vec<Spec>> {
        self.outputs.iter().map(|(length, ..)| Spec::new(DType::F32, [*length])).collect()
    }

    fn in_place(&self, output: usize) -> Option<usize> {
        self.outputs[output].1
    }

    fn can_add_to(&self, output: usize) -> bool {
        self.outputs[output].2
    }

    fn exec_type(&self) -> ExecType {
        if self.is_async { ExecType::Async } else { ExecType::Sync }
    }

    fn setup(&mut self, _: &Call) -> Result<()> {
        self.setups.fetch_add(1, Relaxed);
        Ok(())
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let inputs: Vec<_> = (0..)
            .map_while(|at| call.input(at).ok())
            .map(|input| input.alias().into_typed::<f32>().unwrap())
            .collect();
        let mut outputs = Vec::new();
        for (at, &(_, in_place, adds)) in self.outputs.iter().enumerate() {
            let output = call.output::<f32>(at)?;
            let request = call.request(at);
            assert!(adds || request != OutputRequest::AddTo);
            for (number, input) in inputs.iter().enumerate() {
                assert_eq!(
                    input.shares_data_with(&output),
                    request == OutputRequest::InPlace && in_place == Some(number)
                );
            }
            outputs.push((output, request));
        }
        let work = move || {
            let digest: f32 = inputs
                .iter()
                .flat_map(|input| input.to_vec().unwrap())
                .fold(0.3, |sum, value| (sum + value).sin());
            for (number, (mut output, request)) in outputs.into_iter().enumerate() {
                for (at, value) in output.mutable_cpu_data().unwrap().iter_mut().enumerate() {
                    *value = digest * (at + number + 1) as f32
                        + if request == OutputRequest::AddTo { *value } else { 0.0 };
                }
            }
        };
        if self.is_async {
            self.running = Some(std::thread::spawn(work));
        } else {
            work();
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.running.take().unwrap().join().unwrap();
        Ok(())
    }
}

fn random_graph(seed: u64) -> (Graph, Vec<String>) {
    let mut random = StdRng::seed_from_u64(seed);
    let mut graph = Graph::new();
    let mut values = vec![("x".to_owned(), 3)];
    graph.variable("x", &Blob::from(vec![1.0f32, 2.0, 3.0]));
    for _ in 0..random.random_range(1..30) {
        let inputs = [(); 2]
            .map(|()| values[values.len().saturating_sub(random.random_range(1..5))].clone());
        let names = [0, 1].map(|at| format!("v{}", values.len() + at));
        let [input_names, output_names] =
            [[&inputs[0].0[..], &inputs[1].0], [&names[0], &names[1]]];
        if inputs[0].1 == inputs[1].1 && random.random_bool(0.6) {
            graph.node(Add, Cpu, &input_names, &output_names[..1]);
            values.push((names[0].clone(), inputs[0].1));
            continue;
        }
        let arity = random.random_range(0..3);
        let results = random.random_range(1..3);
        let output = |_| {
            (
                *[3, 3, 3, 3, 1, 8].choose(&mut random).unwrap(),
                random.random::<bool>().then(|| random.random_range(0..2)),
                random.random_bool(0.8),
            )
        };
        let outputs: Vec<_> = (0..results).map(output).collect();
        values.extend(names.iter().cloned().zip(outputs.iter().map(|output| output.0)));
        graph.node(
            Mix { outputs, is_async: random.random_bool(0.1), ..Default::default() },
            Cpu,
            &input_names[..arity],
            &output_names[..results],
        );
    }
    let last = values.pop();
    let wanted: Vec<_> = values
        .into_iter()
        .filter(|_| random.random_bool(0.15))
        .chain(last)
        .map(|(name, _)| name)
        .collect();
    wanted.iter().for_each(|name| _ = graph.output(name));
    (graph, wanted)
}

#[test]
fn random_graphs_give_the_same_results_with_the_passes_on_and_off() {
    let mut requests = Vec::new();
    for seed in 0..1500 {
        let results =
            [(false, false), (false, true), (true, false), (true, true)].map(|(plan, add_to)| {
                let (graph, wanted) = random_graph(seed);
                let mut executor = ExecutorOptions::new()
                    .plan_memory(plan)
                    .add_to(add_to)
                    .build(graph, ResourceManager::global())
                    .unwrap();
                (0..2).for_each(|_| executor.run().unwrap());
                requests
                    .extend(executor.plan().nodes.iter().flat_map(|node| node.requests.clone()));
                wanted
                    .iter()
                    .map(|name| executor.output::<f32>(name).unwrap().to_vec().unwrap())
                    .collect::<Vec<_>>()
            });
        assert!(results.iter().all(|result| *result == results[0]), "seed {seed}");
    }
    for kind in [OutputRequest::Null, OutputRequest::InPlace, OutputRequest::AddTo] {
        assert!(requests.iter().filter(|&&request| request == kind).count() > 200, "{kind:?}");
    }
}

fn build(describe: impl FnOnce(&mut Graph) -> &mut Graph) -> Result<Executor> {
    let mut graph = Graph::new();
    describe(
        graph
            .variable("x", &Blob::from(vec![1.0f32]))
            .variable("pair", &Blob::from(vec![1.0f32; 2])),
    );
    Executor::new(graph, ResourceManager::global())
}

#[test]
fn bad_graphs_are_refused_before_anything_runs() {
    let cycle = build(|graph| {
        graph.node(Add, Cpu, &["x", "b"], &["a"]).node(Add, Cpu, &["a", "x"], &["b"])
    });
    assert_fails(cycle, ErrorKind::InvalidInput, &["cycle"]);
    assert_fails(
        build(|graph| graph.node(Add, Cpu, &["x", "pair"], &["a"])),
        ErrorKind::Mismatch,
        &["Add(x, pair) -> a", "f32[2]"],
    );
    assert_fails(
        build(|graph| graph.node(Add, Cpu, &["x"], &["a"])),
        ErrorKind::Mismatch,
        &["2 inputs"],
    );
    assert_fails(
        build(|graph| graph.node(Add, Cpu, &["x", "x"], &[])),
        ErrorKind::Mismatch,
        &["outputs"],
    );
    assert_fails(
        build(|graph| graph.node(Add, Cpu, &["x", "y"], &["a"])),
        ErrorKind::Missing,
        &["\"y\""],
    );
    assert_fails(
        build(|graph| graph.node(Add, Cpu, &["x", "x"], &["x"])),
        ErrorKind::AlreadyExists,
        &["\"x\""],
    );
    assert_fails(
        build(|graph| graph.node(Add, Context::Gpu(99), &["x", "x"], &["a"])),
        ErrorKind::Device,
        &["gpu:99"],
    );
}

#[test]
fn a_deep_graph_given_backwards_runs_in_one_buffer() {
    let mut executor = build(|graph| {
        for depth in (1..50_000).rev() {
            graph.node(Add, Cpu, &[&format!("v{}", depth - 1), "x"], &[&format!("v{depth}")]);
        }
        graph.node(Add, Cpu, &["x", "x"], &["v0"]).output("v49999")
    })
    .unwrap();
    executor.run().unwrap();
    assert_eq!(
        (executor.output::<f32>("v49999").unwrap().to_vec().unwrap(), executor.plan().bytes),
        (vec![50_001.0], 4)
    );
}

#[test]
fn operators_are_set_up_again_only_after_a_reshape() {
    let setups = Arc::new(AtomicUsize::new(0));
    let counter = Mix { setups: setups.clone(), ..Default::default() };
    let mut executor = build(|graph| {
        graph.node(counter, Cpu, &["x"], &[]).node(Add, Cpu, &["x", "x"], &["y"]).output("y")
    })
    .unwrap();
    for (values, expected_setups) in [(vec![5.0f32], 1), (vec![1.0, 2.0], 2), (vec![3.0, 4.0], 2)] {
        executor.bind("x", &Blob::from(values.clone())).unwrap();
        executor.run().unwrap();
        let doubled: Vec<_> = values.iter().map(|value| 2.0 * value).collect();
        assert_eq!(
            (executor.output::<f32>("y").unwrap().to_vec().unwrap(), setups.load(Relaxed)),
            (doubled, expected_setups)
        );
    }
    executor.bind("x", &Blob::from(vec![true])).unwrap();
    assert_fails(executor.run(), ErrorKind::Unsupported, &["bool"]);
}

#[test]
fn an_output_can_be_fed_back_as_a_variable() {
    let (mut graph, boxed): (_, Box<dyn Operator>) = (Graph::new(), Box::new(Add));
    graph.variable("x", &Blob::from(vec![1f32])).variable("h", &Blob::from(vec![0f32]));
    graph.node(boxed, Cpu, &["x", "x"], &["t"]).node(Add, Cpu, &["t", "h"], &["s"]);
    graph.node(Add, Cpu, &["s", "h"], &["y"]).output("y");
    let mut executor = Executor::new(graph, &ResourceManager::new(0)).unwrap();
    for expected in [2.0, 6.0, 14.0] {
        executor.run().unwrap();
        assert_eq!(executor.output::<f32>("y").unwrap().to_vec().unwrap(), [expected]);
        executor.bind("h", &executor.output::<Untyped>("y").unwrap()).unwrap();
    }
}

#[test]
fn a_node_can_hold_more_temp_spaces_than_there_are_copies() {
    struct Greedy;
    impl Operator for Greedy {
        fn outputs(&self, _: &[Spec]) -> Result<Vec<Spec>> {
            Ok(vec![Spec::new(DType::F8E4M3, [1])?])
        }

        fn resources(&self, _: Context) -> Vec<Request> {
            vec![Request::TempSpace; 6]
        }

        fn run(&mut self, call: &Call) -> Result<()> {
            let held = (0..6).map(|at| call.resource(at)?.temp_space()?.cpu::<u8>([1]));
            call.output::<Untyped>(0)?.mutable_cpu_data()?[0] =
                held.collect::<Result<Vec<_>>>()?.len() as u8;
            Ok(())
        }
    }
    let mut graph = Graph::new();
    graph.node(Greedy, Cpu, &[], &["y"]).output("y");
    let mut executor = Executor::new(graph, &ResourceManager::new(0)).unwrap();
    executor.run().unwrap();
    assert_eq!(*executor.output::<Untyped>("y").unwrap().cpu_data().unwrap(), [6]);
}
