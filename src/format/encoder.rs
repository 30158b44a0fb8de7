//! Writing a file: values in, records and an index out.

use std::collections::BTreeMap;
use std::io::Write;

use prost::Message;

use super::chunks::{Place, push_chain};
use super::records::{Records, SMALL_PIECE};
use super::tree::{Budget, Position, TreeWriter};
use super::{FORMAT_VERSION, index, record};
use crate::blob::ProtoFields;
use crate::codec;
use crate::error::Result;
use crate::hash::hash;
use crate::limits::Limits;
use crate::progress::{self, Progress};
use crate::shape::Form;
use crate::state::{self, Key, Named, Scratch, Span, State, Value, chunk_bytes};
use crate::wire::pb::{self, Codec, piece::Chunks};
use crate::wire::{self};

/// A larger table goes outside the index, so that opening a huge file reads little.
const LARGEST_INLINE_TABLE: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct WriteSettings {
    pub compress: bool,
    pub durable: bool,
    pub threads: usize,
    pub limits: Limits,
    pub progress: Option<Progress>,
}

impl Default for WriteSettings {
    fn default() -> Self {
        Self { compress: false, durable: true, threads: 0, limits: Limits::DEFAULT, progress: None }
    }
}

pub(crate) struct Encoder<W> {
    records: Records<W>,
    settings: WriteSettings,
    budget: Budget,
    /// Encoded fields of the index.
    nodes: Vec<u8>,
    blobs: Vec<u8>,
    storages: usize,
    /// The entries of a root that is written one entry at a time.
    entries: usize,
}

impl<W: Write> Encoder<W> {
    pub fn new(out: W, settings: &WriteSettings) -> Result<Self> {
        Ok(Self {
            records: Records::new(out)?,
            settings: settings.clone(),
            budget: Budget::new(&settings.limits),
            nodes: Vec::new(),
            blobs: Vec::new(),
            storages: 0,
            entries: 0,
        })
    }

    /// Writes a whole file. Returns the sink and the file's size.
    pub fn write_state(mut self, state: &State) -> Result<(W, usize)> {
        self.budget.count_tree(state.root(), Position::default())?;
        self.write_tree(None, state.root(), state.blobs())?;
        self.finish(&[], state.metadata())
    }

    /// Writes one entry of a root map. Its blobs are tied to none of another entry, since the
    /// caller may well refill one buffer.
    pub fn write_entry(&mut self, key: &Key, value: &Value) -> Result<()> {
        self.budget.count_entry(key, value, Position::default())?;
        self.entries += 1;
        self.write_tree(Some(key), value, state::blobs_under(key, value))
    }

    pub fn finish_entries(mut self, metadata: &BTreeMap<String, String>) -> Result<(W, usize)> {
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
    ) -> Result<()> {
        let (storages, ties) = state::distinct(blobs);
        let (first, mut ties) = (self.storages, ties.into_iter());
        let storage_of = || {
            ties.next().map(|at| (first + at, storages[at].1.shape())).expect("one for each blob")
        };
        let mut tree = TreeWriter { out: &mut self.nodes, storage_of };
        match key {
            Some(key) => tree.put_entry(key, value),
            None => tree.put(None, value),
        }
        self.storages += storages.len();
        self.write_storages(&storages)
    }

    fn write_storages(&mut self, storages: &[Named<'_>]) -> Result<()> {
        let Self { records, settings, blobs, .. } = self;
        let encode = |span: &Span<'_>, values: &[u8], out: &mut Vec<u8>, _: &mut Scratch| {
            let (form, start) = (&span.reader.blob.form, out.len());
            if settings.compress && form.bytes >= SMALL_PIECE {
                codec::encode(form.dtype, values, None, out)?;
                if out.len() - start >= values.len() {
                    out.truncate(start);
                }
            }
            Ok(hash(values))
        };
        let (mut hashes, mut table, mut message) =
            (Vec::new(), pb::ChunkTable::default(), Vec::new());
        state::stream(storages, settings.threads, encode, |span, values, encoded, hash| {
            let form = &span.reader.blob.form;
            hashes.extend_from_slice(&hash.to_le_bytes());
            if form.bytes == 0 {
                hashes.clear();
            } else if form.bytes < SMALL_PIECE {
                table.offset = records.put_small_piece(values)? as u64;
            } else if settings.compress {
                let (codec, stored) = if encoded.is_empty() {
                    (Codec::Raw, values)
                } else {
                    (Codec::Planes, encoded)
                };
                push_chain(
                    &mut table,
                    &[Place {
                        file: 0,
                        offset: records.put(record::PAYLOAD, stored)?,
                        length: stored.len(),
                        codec,
                    }],
                );
            } else {
                if span.range.start == 0 {
                    table.offset = records.begin_raw_piece(form.bytes)? as u64;
                }
                records.write(values)?;
            }
            if span.is_last() {
                message.clear();
                ProtoFields::put(&mut message, form);
                if form.bytes > 0 {
                    table.hashes = std::mem::take(&mut hashes).into();
                    ProtoFields::put_piece(
                        &mut message,
                        &finish_piece(records, form, std::mem::take(&mut table))?,
                    );
                }
                wire::put_bytes(blobs, index::BLOB, &message);
            }
            progress::advance(settings.progress.as_ref(), values.len())
        })
    }

    fn finish(self, root: &[u8], metadata: &BTreeMap<String, String>) -> Result<(W, usize)> {
        let mut head = Vec::new();
        wire::put_varint_field(&mut head, index::VERSION, FORMAT_VERSION.into());
        self.settings.limits.check_entries(metadata.len())?;
        for (key, value) in metadata {
            wire::put_message(
                &mut head,
                index::METADATA,
                &pb::MetadataEntry { key: key.clone(), value: value.clone() },
            );
        }
        self.records.finish(&[&head, root, &self.nodes, &self.blobs], &self.settings.limits)
    }
}

fn finish_piece<W: Write>(
    records: &mut Records<W>,
    form: &Form,
    table: pb::ChunkTable,
) -> Result<pb::Piece> {
    let chunks = if table.encoded_len() <= LARGEST_INLINE_TABLE {
        Chunks::Table(table)
    } else {
        let encoded = table.encode_to_vec();
        let offset = records.put(record::TABLE, &encoded)? as u64;
        Chunks::Outside(pb::Outside {
            offset,
            length: encoded.len() as u64,
            hash: hash(&encoded).to_le_bytes().to_vec().into(),
        })
    };
    let chunk_bytes = chunk_bytes(form.dtype);
    let chunk_elements =
        if form.bytes > chunk_bytes { form.dtype.count_in(chunk_bytes) as u64 } else { 0 };
    Ok(pb::Piece { chunk_elements, chunks: Some(chunks), ..Default::default() })
}
