//! Writing a file: values in, records and an index out.

use super::records::WriteBlock;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use super::payload::Payload;
use super::tree::{Budget, Position, TreeWriter};
use super::{FORMAT_VERSION, History, index};
use crate::base::error::Result;
use crate::base::limits::Limits;
use crate::base::progress::Progress;
use crate::base::wire::{self, pb};
use crate::flow::{self, Named};
use crate::state::{self, Key, State, Value};

#[derive(Clone, Debug)]
pub(crate) struct WriteSettings {
    pub compress: bool,
    pub durable: bool,
    pub threads: usize,
    pub limits: Limits,
    pub progress: Option<Progress>,
    /// Whether the index records how many of each blob's values are NaN or infinite.
    pub counts_non_finite: bool,
}

impl Default for WriteSettings {
    fn default() -> Self {
        Self {
            compress: false,
            durable: true,
            threads: 0,
            limits: Limits::DEFAULT,
            progress: None,
            counts_non_finite: false,
        }
    }
}

/// A finished file.
pub(crate) struct Written<W> {
    pub sink: W,
    pub bytes: usize,
    /// The index's record.
    pub index: Vec<u8>,
    /// The other files that it refers to.
    pub needs: Vec<String>,
    /// The offset of each chunk table outside the index, and a digest of its values.
    pub outside_digests: Vec<(u64, u128)>,
    /// Whether the values were counted, and none is NaN or infinite.
    pub is_all_finite: bool,
}

pub(crate) struct Encoder<W> {
    payload: Payload<W>,
    settings: WriteSettings,
    budget: Budget,
    /// The encoded `Index.nodes`.
    nodes: Vec<u8>,
    storages: usize,
    /// The entries of a root that is written one entry at a time.
    entries: usize,
    /// An encoded `StepLabel`, or nothing.
    label: Vec<u8>,
}

impl<W: Write> Encoder<W> {
    pub fn new(out: W, settings: &WriteSettings) -> Result<Self> {
        Ok(Self {
            payload: Payload::new(out)?,
            settings: settings.clone(),
            budget: Budget::new(&settings.limits),
            nodes: Vec::new(),
            storages: 0,
            entries: 0,
            label: Vec::new(),
        })
    }

    /// For a sink that can take a whole block, and so need not copy it.
    pub fn handing_over(mut self, write_block: WriteBlock<W>) -> Self {
        self.payload.records.write_block = write_block;
        self
    }

    pub fn labelled(self, label: Vec<u8>) -> Self {
        Self { label, ..self }
    }

    /// Writes a whole file.
    pub fn write_state(mut self, state: &State, history: Option<&History>) -> Result<Written<W>> {
        self.budget.count_tree(state.root(), Position::default())?;
        self.write_tree(None, state.root(), state.blobs(), history)?;
        self.finish(&[], state.metadata())
    }

    /// Writes one entry of a root map. Its blobs are tied to none of another entry, since the
    /// caller may well refill one buffer.
    pub fn write_entry(&mut self, key: &Key, value: &Value) -> Result<()> {
        self.budget.count_entry(key, value, Position::default())?;
        self.entries += 1;
        self.write_tree(Some(key), value, state::blobs_under(key, value), None)
    }

    pub fn finish_entries(mut self, metadata: &BTreeMap<String, String>) -> Result<Written<W>> {
        self.budget.count(Position::default())?;
        let mut root = Vec::new();
        wire::put_message(
            &mut root,
            index::NODE,
            &pb::Node {
                kind: Some(pb::node::Kind::Map(self.entries as u64)),
                ..Default::default()
            },
        );
        self.finish(&root, metadata)
    }

    fn write_tree(
        &mut self,
        key: Option<&Key>,
        value: &Value,
        blobs: Vec<Named<'_>>,
        history: Option<&History>,
    ) -> Result<()> {
        let (storages, ties) = flow::distinct(blobs);
        let first = self.storages;
        let mut ties = ties.into_iter();
        let storage_of = || {
            ties.next().map(|at| (first + at, storages[at].1.shape())).expect("one for each blob")
        };
        let mut tree = TreeWriter { out: &mut self.nodes, storage_of };
        match key {
            Some(key) => tree.put_entry(key, value),
            None => tree.put(None, value),
        }
        self.storages += storages.len();
        self.payload.write(&storages, &self.settings, history)
    }

    fn finish(self, root: &[u8], metadata: &BTreeMap<String, String>) -> Result<Written<W>> {
        let Payload { records, blobs, other_files, codecs, outside_digests, has_non_finite } =
            self.payload;
        let needs = Vec::from_iter(other_files);
        let has_counts = self.settings.counts_non_finite;
        let head =
            index_head(&codecs, metadata, &needs, &self.label, has_counts, &self.settings.limits)?;
        let is_all_finite = has_counts && !has_non_finite;
        let (sink, bytes, index) =
            records.finish(&[&head, root, &self.nodes, &blobs], &self.settings.limits)?;
        Ok(Written { sink, bytes, index, needs, outside_digests, is_all_finite })
    }
}

/// The fields of an index that come before its tree.
pub(super) fn index_head(
    codecs: &BTreeSet<pb::Codec>,
    metadata: &BTreeMap<String, String>,
    other_files: &[String],
    label: &[u8],
    counts_non_finite: bool,
    limits: &Limits,
) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    wire::put_varint_field(&mut head, index::VERSION, FORMAT_VERSION.into());
    for feature in codecs.iter().filter_map(|codec| codec.feature()) {
        wire::put_bytes(&mut head, index::FEATURE, feature.as_bytes());
    }
    limits.check_entries(metadata.len())?;
    for (key, value) in metadata {
        let entry = pb::MetadataEntry { key: key.clone(), value: value.clone() };
        wire::put_message(&mut head, index::METADATA, &entry);
    }
    if !other_files.is_empty() {
        limits.check_entries(other_files.len() + 1)?;
        wire::put_bytes(&mut head, index::FILE, b"");
        other_files
            .iter()
            .for_each(|name| wire::put_bytes(&mut head, index::FILE, name.as_bytes()));
    }
    if !label.is_empty() {
        wire::put_bytes(&mut head, index::LABEL, label);
    }
    if counts_non_finite {
        wire::put_varint_field(&mut head, index::COUNTS_NON_FINITE, 1);
    }
    Ok(head)
}
