//! A graph as the user names it, and as the passes number it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::{Operator, Spec};
use crate::base::error::{Error, Result, ensure, err};
use crate::blob::{AnyBlob, Blob, Link};
use crate::device::Context;
use crate::types::element::Contents;

/// Operators, joined by the names of their inputs and outputs.
///
/// Nodes run in the order in which they were added, except that one waits for its inputs.
/// Nothing is checked until the graph is given to an [`Executor`](super::Executor).
#[derive(Default)]
pub struct Graph {
    variables: Vec<(String, Variable)>,
    nodes: Vec<Node<String>>,
    outputs: Vec<String>,
}

pub(super) struct Variable {
    pub link: Arc<Link>,
    pub is_mutable: bool,
}

/// `E` is how it names an *entry*: a variable, or an output of a node.
pub(super) struct Node<E = usize> {
    pub operator: Box<dyn Operator>,
    pub context: Context,
    pub inputs: Vec<E>,
    pub outputs: Vec<E>,
}

impl Graph {
    /// A graph with nothing in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names a blob of yours. The graph [follows](Blob#blobs-stay-attached) it, and never writes it.
    pub fn variable<T: Contents>(&mut self, name: &str, blob: &Blob<T>) -> &mut Self {
        self.variables.push((name.into(), Variable { link: blob.raw.link(), is_mutable: false }));
        self
    }

    /// As [`variable`](Self::variable), for a blob that operators [may write](Operator::writes_input),
    /// such as a running mean or a weight that the graph updates. A node that writes it runs after
    /// the nodes that were added before it and use it, and before those that were added after.
    #[doc(alias = "aux_states")]
    pub fn mutable_variable<T: Contents>(&mut self, name: &str, blob: &mut Blob<T>) -> &mut Self {
        self.variables.push((name.into(), Variable { link: blob.raw.link(), is_mutable: true }));
        self
    }

    /// Adds a node. The operator may be in a `Box<dyn Operator>` already.
    pub fn node(
        &mut self,
        operator: impl Into<Box<dyn Operator>>,
        context: Context,
        inputs: &[&str],
        outputs: &[&str],
    ) -> &mut Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        self.nodes.push(Node {
            operator: operator.into(),
            context,
            inputs: owned(inputs),
            outputs: owned(outputs),
        });
        self
    }

    /// Marks a value that is wanted after a run. The memory of all others is reused.
    pub fn output(&mut self, name: &str) -> &mut Self {
        self.outputs.push(name.into());
        self
    }

    pub(super) fn index(self) -> Result<Indexed> {
        let variables = self.variables.iter().map(|(name, _)| (name, None));
        let results = self
            .nodes
            .iter()
            .enumerate()
            .flat_map(|(at, node)| node.outputs.iter().map(move |name| (name, Some(at))));
        let (names, producers): (Vec<_>, Vec<_>) =
            variables.chain(results).map(|(name, node)| (name.clone(), node)).unzip();
        let mut entries = HashMap::with_capacity(names.len());
        for (entry, name) in names.iter().enumerate() {
            if entries.insert(name.clone(), entry).is_some() {
                return Err(
                    err!(AlreadyExists, "the graph has two values of this name").in_blob(name)
                );
            }
        }
        let number = |names: &[String]| -> Result<Vec<_>> {
            let find = |name: &String| {
                entries.get(name).copied().ok_or_else(|| {
                    err!(Missing, "no variable or node gives this value").in_blob(name)
                })
            };
            names.iter().map(find).collect()
        };
        let numbered = self.nodes.into_iter().map(|Node { operator, context, inputs, outputs }| {
            Ok(Node { operator, context, inputs: number(&inputs)?, outputs: number(&outputs)? })
        });
        let nodes: Vec<_> = numbered.collect::<Result<_>>()?;
        let variables: Vec<_> = self.variables.into_iter().map(|(_, variable)| variable).collect();
        let waits = waits_of(&nodes, &variables, &producers, &names)?;
        let nodes = in_order(nodes, &waits, &names)?;
        let outputs = number(&self.outputs)?;
        Ok(Indexed { names, entries, variables, nodes, outputs })
    }
}

/// For each node, the nodes that it waits for, each with the entry that is the reason.
fn waits_of(
    nodes: &[Node],
    variables: &[Variable],
    producers: &[Option<usize>],
    names: &[String],
) -> Result<Vec<Vec<(usize, usize)>>> {
    // For each variable: its last writer, and the nodes that have read it since.
    let mut uses = vec![(None, Vec::new()); variables.len()];
    let mut waits = vec![Vec::new(); nodes.len()];
    for (at, node) in nodes.iter().enumerate() {
        for (input, &entry) in node.inputs.iter().enumerate() {
            let writes = node.operator.writes_input(input);
            if writes && !variables.get(entry).is_some_and(|variable| variable.is_mutable) {
                let error = err!(
                    InvalidInput,
                    "{} writes it, and it is no mutable variable",
                    node.operator.name()
                );
                return Err(error.in_blob(&names[entry]));
            }
            let mut earlier = Vec::from_iter(producers[entry]);
            if let Some((writer, readers)) = uses.get_mut(entry) {
                earlier.extend(*writer);
                if writes {
                    earlier.append(readers);
                    *writer = Some(at);
                } else {
                    readers.push(at);
                }
                earlier.retain(|&other| other != at);
            }
            waits[at].extend(earlier.into_iter().map(|other| (other, entry)));
        }
    }
    Ok(waits)
}

/// A depth-first sort with a stack of its own, since an unrolled network is very deep.
fn in_order(
    nodes: Vec<Node>,
    waits: &[Vec<(usize, usize)>],
    names: &[String],
) -> Result<Vec<Node>> {
    let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
    let mut sorted = Vec::with_capacity(nodes.len());
    let mut started = vec![false; nodes.len()];
    let mut stack: Vec<_> = (0..nodes.len()).rev().map(|at| (at, 0)).collect();
    while let Some((at, next)) = stack.pop() {
        if nodes[at].is_none() {
            continue;
        }
        started[at] = true;
        let Some(&(other, entry)) = waits[at].get(next) else {
            sorted.extend(nodes[at].take());
            continue;
        };
        stack.push((at, next + 1));
        if nodes[other].is_some() {
            if started[other] {
                let error =
                    err!(InvalidInput, "the graph has a cycle: this value depends on itself");
                return Err(error.in_blob(&names[entry]));
            }
            stack.push((other, 0));
        }
    }
    Ok(sorted)
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("nodes", &self.nodes.len())
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}

/// A graph whose nodes are in order. The first entries are its variables.
pub(super) struct Indexed {
    pub names: Vec<String>,
    pub entries: HashMap<String, usize>,
    pub variables: Vec<Variable>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
}

impl Indexed {
    pub fn is_variable(&self, entry: usize) -> bool {
        entry < self.variables.len()
    }

    /// For each entry, the number of node inputs and graph outputs that it is.
    pub fn references(&self) -> Vec<usize> {
        let mut references = vec![0; self.names.len()];
        self.nodes
            .iter()
            .flat_map(|node| &node.inputs)
            .chain(&self.outputs)
            .for_each(|&entry| references[entry] += 1);
        references
    }

    /// For each node, whether one of these entries depends on it.
    pub fn needed_for(&self, entries: &[usize]) -> Vec<bool> {
        let mut is_wanted = vec![false; self.names.len()];
        entries.iter().for_each(|&entry| is_wanted[entry] = true);
        let mut needed = vec![false; self.nodes.len()];
        for (at, node) in self.nodes.iter().enumerate().rev() {
            let mut inputs = node.inputs.iter().enumerate();
            needed[at] = node.outputs.iter().any(|&entry| is_wanted[entry])
                || inputs.any(|(at, &entry)| is_wanted[entry] && node.operator.writes_input(at));
            node.inputs.iter().for_each(|&entry| is_wanted[entry] |= needed[at]);
        }
        needed
    }

    pub fn output(&self, name: &str) -> Result<usize> {
        let entry = self.entries.get(name).copied().filter(|entry| self.outputs.contains(entry));
        entry.ok_or_else(|| err!(Missing, "the graph has no such output").in_blob(name))
    }

    /// Asks each operator in turn what its outputs will be.
    pub fn infer(&self, variables: &[AnyBlob]) -> Result<Vec<Spec>> {
        let mut specs: Vec<_> =
            variables.iter().map(|blob| Some(Spec(blob.raw.form.clone()))).collect();
        specs.resize(self.names.len(), None);
        for (at, node) in self.nodes.iter().enumerate() {
            let inputs: Vec<_> =
                node.inputs.iter().filter_map(|&entry| specs[entry].clone()).collect();
            let infer = || {
                let outputs = node.operator.outputs(&inputs)?;
                ensure!(
                    outputs.len() == node.outputs.len(),
                    Mismatch,
                    "it has {} outputs, and {} are named",
                    outputs.len(),
                    node.outputs.len()
                );
                Ok(outputs)
            };
            let outputs = infer().map_err(|error| self.add_location(at, error))?;
            node.outputs.iter().zip(outputs).for_each(|(&entry, spec)| specs[entry] = Some(spec));
        }
        Ok(specs.into_iter().flatten().collect())
    }

    /// As in `Add(a, b) -> sum`.
    pub fn describe(&self, node: usize) -> String {
        let Node { operator, inputs, outputs, .. } = &self.nodes[node];
        let list = |entries: &[usize]| {
            entries.iter().map(|&entry| &self.names[entry][..]).collect::<Vec<_>>().join(", ")
        };
        format!("{}({}) -> {}", operator.name(), list(inputs), list(outputs))
    }

    pub fn add_location(&self, node: usize, error: Error) -> Error {
        error.context(self.describe(node))
    }
}
