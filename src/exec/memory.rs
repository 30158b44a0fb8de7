//! The pass that lets values whose lives do not overlap share memory.

use std::collections::{BTreeSet, HashMap};

use super::add_to::AddTo;
use super::graph::Indexed;
use super::{OutputRequest, Spec};
use crate::device::Context;
use crate::types::dtype::DType;

pub(super) struct MemoryPlan {
    /// For each entry. Variables have none.
    pub storage_of: Vec<Option<usize>>,
    pub requests: Vec<OutputRequest>,
    pub storages: Vec<Storage>,
}

pub(super) struct Storage {
    pub bytes: usize,
    /// Only values of one context and type share a storage.
    pub class: (Context, DType),
    /// The reads that are still to come, of all the entries in it.
    references: usize,
}

/// Without `share`, every output that is not added to another has memory of its own.
pub(super) fn plan_memory(
    graph: &Indexed,
    specs: &[Spec],
    add_to: &AddTo,
    share: bool,
) -> MemoryPlan {
    let references = graph.references();
    let mut storage_of = vec![None::<usize>; specs.len()];
    let mut requests = vec![OutputRequest::Write; specs.len()];
    let mut storages = Vec::<Storage>::new();
    let mut idle = HashMap::<_, BTreeSet<(usize, usize)>>::new();
    for (node, &skipped) in graph.nodes.iter().zip(&add_to.skip_plus_node) {
        for (output, &entry) in node.outputs.iter().enumerate() {
            let bytes = specs[entry].0.bytes;
            let class = (node.context, specs[entry].dtype());
            let is_wanted = references[entry] > 0;
            let in_place =
                node.operator.in_place(output).and_then(|input| node.inputs.get(input)).and_then(
                    |&input| {
                        let storage = storage_of[input]
                            .filter(|_| share && is_wanted && specs[input].0.bytes == bytes)?;
                        (storages[storage].references == 1 && storages[storage].class == class)
                            .then_some(storage)
                    },
                );
            let (inherited, request) = match (add_to.addto_entry[entry], in_place) {
                _ if skipped => (storage_of[node.inputs[0]], OutputRequest::InPlace),
                (Some(base), _) => (storage_of[base], OutputRequest::AddTo),
                (_, Some(storage)) => (Some(storage), OutputRequest::InPlace),
                _ => (None, if is_wanted { OutputRequest::Write } else { OutputRequest::Null }),
            };
            let storage = inherited.unwrap_or_else(|| {
                // The smallest that fits, or else the largest, which grows.
                let idle = idle.entry(class).or_default();
                let best = idle.range((bytes, 0)..).next().or(idle.last()).copied();
                best.and_then(|best| idle.take(&best)).map(|(_, storage)| storage).unwrap_or_else(
                    || {
                        storages.push(Storage { bytes, class, references: 0 });
                        storages.len() - 1
                    },
                )
            });
            // One more than it is read, so that it outlives the node even if it is not wanted.
            storages[storage].references += references[entry] + 1;
            storages[storage].bytes = storages[storage].bytes.max(bytes);
            (storage_of[entry], requests[entry]) = (Some(storage), request);
        }
        for number in node.inputs.iter().chain(&node.outputs).filter_map(|&entry| storage_of[entry])
        {
            let storage = &mut storages[number];
            storage.references -= 1;
            if storage.references == 0 && share {
                idle.entry(storage.class).or_default().insert((storage.bytes, number));
            }
        }
    }
    MemoryPlan { storage_of, requests, storages }
}
