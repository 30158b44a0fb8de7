//! A state's tree as bytes, which a stock file carries beside its tensors. They are the `nodes` of
//! a `.pblob` file's index, under the same field number.

use crate::base::error::Result;
use crate::base::limits::Limits;
use crate::base::wire::{self, Field};
use crate::flow::{LazyBlob, Named};
use crate::format::{TreeWriter, read_tree};
use crate::state::{State, Value};

const NODE: u64 = 4;

/// `storages` and `ties` are what [`distinct`](crate::flow::distinct) gave for the state's blobs.
pub(super) fn encode(state: &State, storages: &[Named<'_>], ties: &[usize]) -> Vec<u8> {
    let mut record = Vec::new();
    let mut ties = ties.iter();
    let storage_of = || {
        let &storage = ties.next().expect("one for each blob");
        (storage, storages[storage].1.shape())
    };
    TreeWriter { out: &mut record, storage_of }.put(None, state.root());
    record
}

/// Builds the tree over these storages. Other fields of the record are passed over.
pub(super) fn decode(mut record: &[u8], storages: &[LazyBlob], limits: &Limits) -> Result<Value> {
    let mut nodes = Vec::new();
    while let Some(field) = wire::take_field(&mut record)? {
        if let (NODE, Field::Delimited(node)) = field {
            nodes.push(node);
            limits.check_entries(nodes.len())?;
        }
    }
    read_tree(&nodes, storages.len(), limits, |storage| Ok(storages[storage].clone()))
}
