//! Writing blobs' values in order, and the `BlobProto` that says where each lies.

use std::collections::BTreeSet;
use std::io::Write;

use indexmap::IndexSet;
use prost::Message;

use super::chunks::{Chain, Place, push_chain};
use super::layout::Layout;
use super::plan::{Plan, Planner};
use super::records::Records;
use super::{History, WriteSettings, index};
use crate::backend::Block;
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::progress;
use crate::base::wire::pb::{Codec, piece::Chunks};
use crate::base::wire::{self, pb};
use crate::blob::ProtoFields;
use crate::flow::{self, Named, Scratch, Span, chunk_bytes};
use crate::types::shape::Form;

/// A larger table goes outside the index, so that opening a huge file reads little.
const LARGEST_INLINE_TABLE: usize = 4096;
/// With one chunk more, and the padding before the next, a batch still fits in a block.
const BATCH_BYTES: usize = Block::FULL - (5 << 18);

pub(super) struct Payload<W> {
    pub records: Records<W>,
    /// The encoded `Index.blobs`.
    pub blobs: Vec<u8>,
    /// `Index.files`, without this file, which comes first.
    pub other_files: IndexSet<String>,
    pub codecs: BTreeSet<Codec>,
    pub outside_digests: Vec<(u64, u128)>,
}

fn put_blob(blobs: &mut Vec<u8>, form: &Form, chunks: Chunks, message: &mut Vec<u8>) {
    message.clear();
    ProtoFields::put(message, form);
    if form.bytes > 0 {
        let cut = chunk_bytes(form.dtype);
        let chunk_elements = if form.bytes > cut { form.dtype.count_in(cut) as u64 } else { 0 };
        let piece = pb::Piece { chunk_elements, chunks: Some(chunks), ..Default::default() };
        ProtoFields::put_piece(message, &piece);
    }
    wire::put_bytes(blobs, index::BLOB, message);
}

impl<W: Write> Payload<W> {
    pub fn new(out: W) -> Result<Self> {
        Ok(Self {
            records: Records::new(out)?,
            blobs: Vec::new(),
            other_files: IndexSet::new(),
            codecs: BTreeSet::new(),
            outside_digests: Vec::new(),
        })
    }

    /// Other threads fill blocks. This one gives each its place, and touches no raw chunk.
    pub fn write<'a>(
        &mut self,
        storages: &'a [Named<'a>],
        settings: &WriteSettings,
        history: Option<&History>,
    ) -> Result<()> {
        let planner = Planner { compress: settings.compress, history };
        let start = self.records.position();
        let fill = |spans: Vec<Span<'a>>, layout: &mut Layout, scratch: &mut Scratch| {
            let is_first = spans[0].blob == 0 && spans[0].range.start == 0;
            layout.reset(is_first.then_some(start), spans.iter().map(|span| span.range.len()))?;
            let mut coded = scratch.take_buffer();
            let plan =
                |span| planner.put(&span, layout, &mut coded, scratch).map(|plan| (span, plan));
            let plans = spans.into_iter().map(plan).collect::<Result<Vec<_>>>();
            layout.end_group();
            scratch.give_back(coded);
            plans
        };
        let mut hashes = Vec::new();
        let mut table = pb::ChunkTable::default();
        let mut message = Vec::new();
        // Each with its form, and its place in `blobs`.
        let mut large_tables = Vec::new();
        flow::stream_batches(storages, settings.threads, BATCH_BYTES, fill, |plans, layout| {
            let base = self.records.put_block(layout)?;
            for (span, plan) in plans {
                let form = &span.reader.blob.form;
                hashes.extend_from_slice(&plan.hash.to_le_bytes());
                if planner.has_chains(form.bytes) {
                    push_chain(&mut table, &self.chain_of(plan, base, history)?);
                } else if span.range.start == 0 {
                    table.offset = (base + plan.own.expect("it is raw").offset) as u64;
                }
                if span.is_last() {
                    table.hashes = std::mem::take(&mut hashes).into();
                    match std::mem::take(&mut table) {
                        table if table.encoded_len() > LARGEST_INLINE_TABLE => {
                            large_tables.push((table, form, self.blobs.len()))
                        }
                        table => {
                            put_blob(&mut self.blobs, form, Chunks::Table(table), &mut message)
                        }
                    }
                }
                progress::advance(settings.progress.as_ref(), span.range.len())?;
            }
            Ok(())
        })?;
        self.put_outside(large_tables)
    }

    fn chain_of(&mut self, plan: Plan, base: usize, history: Option<&History>) -> Result<Chain> {
        let mut chain = plan.inherited;
        for place in &mut chain {
            let name = history.expect("inherited places come from one").file_name(place.file)?;
            let known = self.other_files.get_index_of(name);
            place.file = 1 + known.unwrap_or_else(|| self.other_files.insert_full(name.into()).0);
        }
        chain.extend(plan.own.map(|own| Place { offset: base + own.offset, ..own }));
        self.codecs.extend(chain.iter().map(|place| place.codec));
        Ok(chain)
    }

    /// Writes the tables, and puts their blobs in among the others.
    fn put_outside(&mut self, tables: Vec<(pb::ChunkTable, &Form, usize)>) -> Result<()> {
        let Some(&(.., first)) = tables.first() else { return Ok(()) };
        let later = self.blobs.split_off(first);
        let mut copied = 0;
        for (table, form, place) in tables {
            self.blobs.extend_from_slice(&later[copied..place - first]);
            copied = place - first;
            let encoded = table.encode_to_vec();
            let offset = self.records.put_table(&encoded)? as u64;
            self.outside_digests.push((offset, hash(&table.hashes)));
            let hash = hash(&encoded).to_le_bytes().to_vec().into();
            let outside = pb::Outside { offset, length: encoded.len() as u64, hash };
            put_blob(&mut self.blobs, form, Chunks::Outside(outside), &mut Vec::new());
        }
        self.blobs.extend_from_slice(&later[copied..]);
        Ok(())
    }
}
