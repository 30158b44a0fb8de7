//! Attaching memory and resources to a graph's nodes, and running them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;

use super::add_to::{AddTo, detect_inplace_add_to};
use super::graph::Indexed;
use super::kept::{Kept, NOT_COMPUTED};
use super::memory::plan_memory;
use super::{Call, ExecType, Graph, OutputRequest};
use crate::base::error::{Result, err};
use crate::base::sync::lock;
use crate::blob::{AnyBlob, Blob};
use crate::memory::SyncedMemory;
use crate::resource::{Request, Resource, ResourceManager, stream_of};
use crate::types::element::Contents;

/// Which passes an [`Executor`] uses. Results are the same with any choice, provided that an
/// operator asked to add computes its result and then adds it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ExecutorOptions {
    plan_memory: bool,
    add_to: bool,
}

impl Default for ExecutorOptions {
    fn default() -> Self {
        Self { plan_memory: true, add_to: true }
    }
}

impl ExecutorOptions {
    /// The defaults: all passes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether values share memory, in place or one after the other.
    pub fn plan_memory(mut self, plan_memory: bool) -> Self {
        self.plan_memory = plan_memory;
        self
    }

    /// Whether an [`Add`](super::Add) is left to its input's operator where that is possible.
    #[doc(alias = "detect_inplace_add_to")]
    pub fn add_to(mut self, add_to: bool) -> Self {
        self.add_to = add_to;
        self
    }

    /// Checks the graph's names, order, shapes and devices, runs the passes, and sets up each
    /// operator. No operator runs.
    ///
    /// # Errors
    /// [`Missing`](crate::ErrorKind::Missing) or [`AlreadyExists`](crate::ErrorKind::AlreadyExists)
    /// for a name, [`InvalidInput`](crate::ErrorKind::InvalidInput) for a cycle or a write to what is
    /// no mutable variable, [`Device`](crate::ErrorKind::Device), and whatever an operator returns.
    pub fn build(&self, graph: Graph, resources: &ResourceManager) -> Result<Executor> {
        let graph = graph.index()?;
        let calls = attach_op_resources(&graph, resources)?;
        let values = graph
            .variables
            .iter()
            .map(|variable| AnyBlob::from_raw(variable.link.now().alias()))
            .collect();
        let mut executor = Executor {
            options: self.clone(),
            graph,
            calls,
            values,
            kept: Mutex::default(),
            plan: Plan::default(),
            is_attached: false,
            running: Vec::new(),
        };
        executor.attach_op_execs().map(|()| executor)
    }
}

/// What the passes decided.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Plan {
    /// The nodes, in the order in which they run.
    pub nodes: Vec<NodePlan>,
    /// The memory for all the values that are not variables.
    pub bytes: usize,
}

/// What the passes decided for one node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodePlan {
    /// As in `Add(a, b) -> sum`.
    pub description: String,
    /// For each output.
    #[doc(alias = "addto_entry")]
    pub requests: Vec<OutputRequest>,
    /// For each output, the number of its memory.
    pub storages: Vec<usize>,
    /// Whether it is an add that another operator does.
    #[doc(alias = "skip_plus_node")]
    pub skipped: bool,
}

/// A graph that is ready to run, any number of times.
pub struct Executor {
    options: ExecutorOptions,
    graph: Indexed,
    calls: Vec<Call>,
    /// For each entry.
    values: Vec<AnyBlob>,
    kept: Mutex<Kept>,
    plan: Plan,
    is_attached: bool,
    /// The asynchronous nodes that have not been finished.
    running: Vec<usize>,
}

/// Nodes run one at a time, so the first request for temp space of every node in a context gets
/// the same copy, and all their second requests get another.
fn attach_op_resources(graph: &Indexed, manager: &ResourceManager) -> Result<Vec<Call>> {
    let mut temp_spaces = HashMap::<_, Resource>::new();
    let attach = |(at, node): (usize, &super::graph::Node)| {
        let context = node.context;
        let mut resources = Vec::<Resource>::new();
        let stream = stream_of(context).map_err(|error| graph.add_location(at, error))?;
        for request in node.operator.resources(context) {
            let key =
                (context, resources.iter().filter(|earlier| *earlier.request() == request).count());
            let shares =
                request == Request::TempSpace && node.operator.exec_type() == ExecType::Sync;
            let resource = match temp_spaces.get(&key).filter(|_| shares) {
                Some(shared) => shared.clone(),
                None => manager.request_beside(context, request, &resources)?,
            };
            if shares {
                temp_spaces.insert(key, resource.clone());
            }
            resources.push(resource);
        }
        let written =
            (0..node.inputs.len()).filter(|&input| node.operator.writes_input(input)).collect();
        Ok(Call {
            inputs: Vec::new(),
            outputs: Vec::new(),
            resources,
            stream,
            written,
            is_train: true,
        })
    };
    graph.nodes.iter().enumerate().map(attach).collect()
}

impl Executor {
    /// Builds with all passes: see [`ExecutorOptions::build`].
    pub fn new(graph: Graph, resources: &ResourceManager) -> Result<Self> {
        ExecutorOptions::new().build(graph, resources)
    }

    /// Plans for the variables' shapes as they are now, gives each node its blobs, and sets it up.
    fn attach_op_execs(&mut self) -> Result<()> {
        let graph = &self.graph;
        let specs = graph.infer(&self.values[..graph.variables.len()])?;
        // Users may hold aliases of the outputs' old memory.
        for &entry in graph.outputs.iter().filter(|&&entry| !graph.is_variable(entry)) {
            if let Some(old) = self.values.get(entry) {
                lock(&self.kept).add(entry, old.raw.link());
            }
        }
        let add_to =
            if self.options.add_to { detect_inplace_add_to(graph) } else { AddTo::nowhere(graph) };
        let planned = plan_memory(graph, &specs, &add_to, self.options.plan_memory);
        let memories: Vec<_> =
            planned.storages.iter().map(|storage| SyncedMemory::new(storage.bytes)).collect();
        let value = |entry: usize| match planned.storage_of[entry] {
            Some(storage) => {
                AnyBlob::from_parts(specs[entry].0.clone(), None, memories[storage].alias())
            }
            None => self.values[entry].alias(),
        };
        self.values = (0..specs.len()).map(value).collect();
        let value = |entry: usize| self.values[entry].alias();
        let bytes = memories.iter().fold(0usize, |sum, memory| sum.saturating_add(memory.size()));
        self.plan = Plan { nodes: Vec::new(), bytes };
        for (at, (node, call)) in graph.nodes.iter().zip(&mut self.calls).enumerate() {
            call.inputs = node.inputs.iter().map(|&entry| value(entry)).collect();
            call.outputs =
                node.outputs.iter().map(|&entry| (value(entry), planned.requests[entry])).collect();
            self.plan.nodes.push(NodePlan {
                description: graph.describe(at),
                requests: call.outputs.iter().map(|(_, request)| *request).collect(),
                storages: node
                    .outputs
                    .iter()
                    .filter_map(|&entry| planned.storage_of[entry])
                    .collect(),
                skipped: add_to.skip_plus_node[at],
            });
        }
        for (at, call) in self.calls.iter().enumerate() {
            self.graph.nodes[at]
                .operator
                .setup(call)
                .map_err(|error| self.graph.add_location(at, error))?;
        }
        self.is_attached = true;
        Ok(())
    }

    /// What the passes decided, for the shapes of the last run or of the building.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Points a variable at another blob, which it follows from now on. If its type or shape is new, the next run first checks
    /// and plans the graph again, and sets up each operator again.
    ///
    /// One of this executor's own outputs is copied, since the next run would overwrite it.
    /// A name that is no variable is [`Missing`](crate::ErrorKind::Missing).
    pub fn bind<T: Contents>(&mut self, name: &str, blob: &Blob<T>) -> Result<()> {
        let entry =
            self.graph.entries.get(name).copied().filter(|&entry| self.graph.is_variable(entry));
        let entry =
            entry.ok_or_else(|| err!(Missing, "the graph has no such variable").in_blob(name))?;
        let given = blob.untyped_alias();
        let is_output = self.is_result(&given) || lock(&self.kept).holds(&given);
        self.graph.variables[entry].link = match is_output {
            true => {
                let mut copy = AnyBlob::zeroed(blob.dtype(), blob.shape())?;
                copy.copy_from(&given)?;
                copy.raw.link()
            }
            false => blob.raw.link(),
        };
        Ok(())
    }

    fn is_result(&self, blob: &AnyBlob) -> bool {
        self.values[self.graph.variables.len()..].iter().any(|result| result.shares_data_with(blob))
    }

    /// Takes each variable as its blob is now.
    fn follow_variables(&mut self) {
        for entry in 0..self.graph.variables.len() {
            let now = AnyBlob::from_raw(self.graph.variables[entry].link.now().alias());
            let is_same_form = now.raw.form == self.values[entry].raw.form;
            if is_same_form && now.shares_data_with(&self.values[entry]) {
                continue;
            }
            // A variable that has taken an output's memory keeps it, and a new plan gets other memory.
            self.is_attached &= is_same_form && !self.is_result(&now);
            for (node, call) in self.graph.nodes.iter().zip(&mut self.calls) {
                let inputs =
                    node.inputs.iter().zip(&mut call.inputs).filter(|(input, _)| **input == entry);
                inputs.for_each(|(_, input)| *input = now.alias());
            }
            self.values[entry] = now;
        }
    }

    /// Sets what operators see as [`Call::is_train`]. It is true at first.
    pub fn set_train(&mut self, is_train: bool) {
        self.calls.iter_mut().for_each(|call| call.is_train = is_train);
    }

    /// Runs every node, and stops at the first error. Work on a GPU is queued, not waited for.
    /// If a variable has a new shape, this can fail as [building](ExecutorOptions::build) does.
    pub fn run(&mut self) -> Result<()> {
        self.run_nodes(None)
    }

    /// Runs only the nodes that these outputs depend on, as for a forward pass. That includes
    /// those that write a variable before it is read for them. Until the next run,
    /// using an output that was not computed is a [`Mismatch`](crate::ErrorKind::Mismatch) error.
    /// A name that is no output is [`Missing`](crate::ErrorKind::Missing).
    #[doc(alias = "Forward")]
    pub fn run_part(&mut self, outputs: &[&str]) -> Result<()> {
        let entries =
            outputs.iter().map(|name| self.graph.output(name)).collect::<Result<Vec<_>>>()?;
        self.run_nodes(Some(&self.graph.needed_for(&entries)))
    }

    fn run_nodes(&mut self, chosen: Option<&[bool]>) -> Result<()> {
        self.follow_variables();
        self.own_outputs().for_each(|entry| self.values[entry].raw.memory.set_stale(None));
        if !self.is_attached {
            self.attach_op_execs()?;
        }
        lock(&self.kept).clear_marks();
        lock(&self.kept).tidy(&self.values);
        let mut nodes = (0..self.calls.len()).filter(|&at| chosen.is_none_or(|chosen| chosen[at]));
        let mut ran = nodes.try_for_each(|at| self.run_node(at));
        while let Some(at) = self.running.pop() {
            ran = ran.and(self.finish(at));
        }
        ran?;
        let mut is_computed = vec![true; self.values.len()];
        for (node, _) in
            self.graph.nodes.iter().zip(chosen.unwrap_or_default()).filter(|(_, chosen)| !**chosen)
        {
            node.outputs.iter().for_each(|&entry| is_computed[entry] = false);
        }
        for entry in self.own_outputs().filter(|&entry| !is_computed[entry]) {
            self.values[entry].raw.memory.set_stale(Some(NOT_COMPUTED));
        }
        for (_, value) in self
            .graph
            .variables
            .iter()
            .zip(&self.values)
            .filter(|(variable, _)| variable.is_mutable)
        {
            value.raw.memory.edit(|_| Ok(()))?;
        }
        lock(&self.kept).bring_up_to_date(&self.values, |entry| is_computed[entry])
    }

    /// The outputs that are no variables.
    fn own_outputs(&self) -> impl Iterator<Item = usize> {
        self.graph.outputs.iter().copied().filter(|&entry| !self.graph.is_variable(entry))
    }

    fn run_node(&mut self, at: usize) -> Result<()> {
        if self.plan.nodes[at].skipped {
            return Ok(());
        }
        while let Some(position) =
            self.running.iter().position(|&other| conflict(&self.calls[at], &self.calls[other]))
        {
            let other = self.running.swap_remove(position);
            self.finish(other)?;
        }
        let operator = &mut self.graph.nodes[at].operator;
        let is_async = operator.exec_type() == ExecType::Async;
        let outcome = operator.run(&self.calls[at]);
        outcome.map_err(|error| self.graph.add_location(at, error))?;
        self.running.extend(is_async.then_some(at));
        Ok(())
    }

    fn finish(&mut self, at: usize) -> Result<()> {
        self.graph.nodes[at].operator.finish().map_err(|error| self.graph.add_location(at, error))
    }

    /// An alias of one of the graph's outputs, which each run overwrites. After a run in which the
    /// output has another shape, using it is a [`Mismatch`](crate::ErrorKind::Mismatch) error, as
    /// asking for another type is. A name that is no output is [`Missing`](crate::ErrorKind::Missing).
    pub fn output<T: Contents>(&self, name: &str) -> Result<Blob<T>> {
        let entry = self.graph.output(name)?;
        let blob = self.values[entry].alias_as().map_err(|error| error.in_blob(name))?;
        if !self.graph.is_variable(entry) {
            let mut kept = lock(&self.kept);
            kept.tidy(&self.values);
            kept.add(entry, blob.raw.link());
        }
        Ok(blob)
    }
}

/// Whether either call writes memory that the other uses.
fn conflict(a: &Call, b: &Call) -> bool {
    let writes_to = |writer: &Call, user: &Call| {
        let used = || user.inputs.iter().chain(user.outputs.iter().map(|(blob, _)| blob));
        let inputs = writer.written.iter().map(|&input| &writer.inputs[input]);
        let mut written = writer.outputs.iter().map(|(blob, _)| blob).chain(inputs);
        written.any(|written| used().any(|blob| blob.shares_data_with(written)))
    };
    writes_to(a, b) || writes_to(b, a)
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("plan", &self.plan).finish_non_exhaustive()
    }
}
