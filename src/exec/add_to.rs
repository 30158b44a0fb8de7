//! The pass that turns `sum = a + b` into "add to `a`" for the operator that makes `b`.
//!
//! It runs before memory is planned, so the planner knows that the three are one storage.

use std::any::Any;

use super::Add;
use super::graph::Indexed;

pub(super) struct AddTo {
    /// For each entry, the entry whose memory it takes over by being added to it.
    pub addto_entry: Vec<Option<usize>>,
    /// For each node, whether it is an add that is done by its input's operator.
    pub skip_plus_node: Vec<bool>,
}

impl AddTo {
    pub fn nowhere(graph: &Indexed) -> Self {
        Self {
            addto_entry: vec![None; graph.names.len()],
            skip_plus_node: vec![false; graph.nodes.len()],
        }
    }
}

pub(super) fn detect_inplace_add_to(graph: &Indexed) -> AddTo {
    let mut found = AddTo::nowhere(graph);
    let references = graph.references();
    // For each entry: the last node that has written or read it so far, and where it comes from.
    let mut last_use = vec![0; graph.names.len()];
    let mut origin = vec![None; graph.names.len()];
    let mut reads = vec![0; graph.names.len()];
    // A skipped add may come after the operator that adds to its sum, so a chain goes by its start.
    let mut chain_start = Vec::from_iter(0..graph.names.len());
    for (at, node) in graph.nodes.iter().enumerate() {
        let mut written_by = at;
        if let (true, &[left, right]) =
            ((&*node.operator as &dyn Any).is::<Add>(), &node.inputs[..])
        {
            for (base, added) in [(left, right), (right, left)] {
                let Some((producer, output)): Option<(usize, usize)> = origin[added] else {
                    continue;
                };
                let maker = &graph.nodes[producer];
                // Every other reader of the base must have run before it is added to.
                let base_is_free = !graph.is_variable(base)
                    && reads[base] + 1 == references[base]
                    && last_use[base] < producer;
                if base_is_free
                    && references[added] == 1
                    && maker.context == node.context
                    && maker.operator.can_add_to(output)
                {
                    (found.addto_entry[added], found.skip_plus_node[at], written_by) =
                        (Some(chain_start[base]), true, producer);
                    chain_start[node.outputs[0]] = chain_start[base];
                    break;
                }
            }
        }
        for &entry in &node.inputs {
            last_use[entry] = at;
            reads[entry] += 1;
        }
        for (output, &entry) in node.outputs.iter().enumerate() {
            (last_use[entry], origin[entry]) = (written_by, Some((at, output)));
        }
    }
    found
}
