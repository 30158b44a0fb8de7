//! Writing blobs' values in order, and the `BlobProto` that says where each lies.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indexmap::IndexSet;
use prost::Message;

use super::chunks::push_chain;
use super::layout::BlockLayout;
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
use crate::flow::{self, Named, NonFinite, Scratch, Span, chunk_bytes};
use crate::types::shape::Form;

/// A larger table goes outside the index, so that opening a huge file reads little.
const LARGEST_INLINE_TABLE: usize = 4096;
/// A batch that is coded must still be worth a write once it has shrunk. With one chunk more, and
/// the padding before the next, it fits in a block.
const CODED_BATCH_BYTES: usize = Block::FULL - (5 << 18);

pub(super) struct Payload<W> {
    pub records: Records<W>,
    /// The encoded `Index.blobs`.
    pub blobs: Vec<u8>,
    /// `Index.files`, without this file, which comes first.
    pub other_files: IndexSet<String>,
    pub codecs: BTreeSet<Codec>,
    pub outside_digests: Vec<(u64, u128)>,
    /// Whether a NaN or an infinity has been counted.
    pub has_non_finite: bool,
}

/// A blob whose `BlobProto` has to wait until all the values are written: either its table goes
/// outside the index, or some of its chunks are only [proposed](Plan::is_proposal) for reuse.
struct Waiting {
    /// Its position among the storages.
    storage: usize,
    /// Where in `Payload::blobs` it belongs.
    place: usize,
    plans: Vec<Plan>,
}

impl<W: Write> Payload<W> {
    pub fn new(out: W) -> Result<Self> {
        Ok(Self {
            records: Records::new(out)?,
            blobs: Vec::new(),
            other_files: IndexSet::new(),
            codecs: BTreeSet::new(),
            outside_digests: Vec::new(),
            has_non_finite: false,
        })
    }

    /// Other threads fill blocks. This one gives each its place, and hashes all but its raw chunks.
    pub fn write<'a>(
        &mut self,
        storages: &'a [Named<'a>],
        settings: &WriteSettings,
        history: Option<&History>,
    ) -> Result<()> {
        let planner = Planner { settings, history };
        let start = self.records.position();
        let fill = |spans: Vec<Span<'a>>, layout: &mut BlockLayout, scratch: &mut Scratch| {
            let is_first = spans[0].blob == 0 && spans[0].range.start == 0;
            planner.fill(spans, is_first.then_some(start), layout, scratch)
        };
        let mut plans = Vec::new();
        let mut message = Vec::new();
        let mut waiting = Vec::new();
        let codes = planner.codes(history);
        // Small raw blocks are still in the processor's caches when the system copies them.
        let batch_bytes = if codes { CODED_BATCH_BYTES } else { Block::WORTH_A_WRITE };
        flow::stream_batches(
            storages,
            settings.threads,
            codes,
            batch_bytes,
            fill,
            |batch, layout| {
                let block_offset = self.records.put_block(layout)?;
                for (span, plan) in batch {
                    plans.push(plan.in_block_at(block_offset));
                    if span.is_last() {
                        let form = &span.reader.blob.form;
                        let is_settled = !plans.iter().any(Plan::is_proposal);
                        let table = is_settled.then(|| self.table(form, &plans, &planner));
                        match table.transpose()? {
                            Some(table) if table.encoded_len() <= LARGEST_INLINE_TABLE => {
                                self.put_blob(form, Chunks::Table(table), &plans, &mut message);
                                plans.clear();
                            }
                            _ => waiting.push(Waiting {
                                storage: span.blob,
                                place: self.blobs.len(),
                                plans: std::mem::take(&mut plans),
                            }),
                        }
                    }
                    progress::advance(settings.progress.as_ref(), span.range.len())?;
                }
                Ok(())
            },
        )?;
        if let Some(history) = history {
            self.settle_proposals(storages, &mut waiting, &planner, history)?;
        }
        self.put_waiting(storages, waiting, &planner)
    }

    /// Writes the chunks that are not to be reused after all, because leaning on their file does
    /// not pay or because they are damaged there. What pays is known only once all are hashed.
    fn settle_proposals(
        &mut self,
        storages: &[Named<'_>],
        waiting: &mut [Waiting],
        planner: &Planner<'_>,
        history: &History,
    ) -> Result<()> {
        let proposals = waiting.iter().flat_map(|blob| &blob.plans).filter(|it| it.is_proposal());
        let paying = history.paying_files(proposals.flat_map(|plan| &plan.inherited));
        let pays = |plan: &Plan| plan.inherited.iter().all(|place| paying.contains(&place.file));
        let files = history.leant_on_files(&paying);
        let due_in = |&file: &usize| (file, history.due_for_reading(files.get(&file)));
        let due: HashMap<_, _> = paying.iter().map(due_in).collect();
        let is_due = |plan: &Plan| {
            plan.inherited.iter().any(|place| due[&place.file].contains(&place.offset))
        };

        let is_in_doubt = |plan: &Plan| !pays(plan) || is_due(plan);
        let were_intact = self.rewrite(storages, waiting, planner, &is_in_doubt, &pays)?;
        if !were_intact {
            // Damage seldom keeps to one stretch, so the rest is read back too.
            self.rewrite(storages, waiting, planner, &|plan| !is_in_doubt(plan), &pays)?;
        }
        history.note_reading(&Vec::from_iter(files.into_values()), were_intact);
        Ok(())
    }

    /// Writes the chosen proposals afresh, unless leaning on them pays and they read back intact.
    /// Returns whether all that were read back were intact.
    fn rewrite(
        &mut self,
        storages: &[Named<'_>],
        waiting: &mut [Waiting],
        planner: &Planner<'_>,
        is_chosen: &(dyn Fn(&Plan) -> bool + Sync),
        pays: &(dyn Fn(&Plan) -> bool + Sync),
    ) -> Result<bool> {
        let history = planner.history.expect("proposals come from one");
        let is_chosen = |plan: &Plan| plan.is_proposal() && is_chosen(plan);
        let mut open: Vec<_> =
            waiting.iter_mut().filter(|blob| blob.plans.iter().any(is_chosen)).collect();
        let blobs: Vec<_> = open.iter().map(|blob| storages[blob.storage].clone()).collect();
        let chunk_of = |span: &Span<'_>| span.range.start / chunk_bytes(span.reader.blob.dtype());

        let were_intact = AtomicBool::new(true);
        let fill = |mut spans: Vec<_>, layout: &mut BlockLayout, scratch: &mut Scratch| {
            scratch.reads_once = history.reads_in_turns();
            spans.retain(|span: &Span<'_>| {
                let plan = &open[span.blob].plans[chunk_of(span)];
                if !is_chosen(plan) || !pays(plan) {
                    return is_chosen(plan);
                }
                let is_intact = history.is_intact(span, plan.hash, scratch);
                were_intact.fetch_and(is_intact, Relaxed);
                !is_intact
            });
            planner.fill_afresh(spans, layout, scratch)
        };
        let mut rewritten = Vec::new();
        let settings = planner.settings;
        flow::stream_batches(
            &blobs,
            settings.threads,
            true,
            CODED_BATCH_BYTES,
            fill,
            |batch, layout| {
                if !batch.is_empty() {
                    let block_offset = self.records.put_block(layout)?;
                    for (span, plan) in batch {
                        rewritten.push((
                            span.blob,
                            chunk_of(&span),
                            plan.in_block_at(block_offset),
                        ));
                    }
                }
                progress::advance(settings.progress.as_ref(), 0)
            },
        )?;
        for (blob, chunk, plan) in rewritten {
            open[blob].plans[chunk] = plan;
        }
        Ok(were_intact.into_inner())
    }

    /// Puts the blobs in among the others, and writes their tables if those are large.
    fn put_waiting(
        &mut self,
        storages: &[Named<'_>],
        waiting: Vec<Waiting>,
        planner: &Planner<'_>,
    ) -> Result<()> {
        let Some(first) = waiting.first().map(|blob| blob.place) else { return Ok(()) };
        let later = self.blobs.split_off(first);
        let mut copied = 0;
        let mut message = Vec::new();
        for Waiting { storage, place, plans } in waiting {
            self.blobs.extend_from_slice(&later[copied..place - first]);
            copied = place - first;
            let form = &storages[storage].1.form;
            let table = self.table(form, &plans, planner)?;
            let chunks = match table.encoded_len() <= LARGEST_INLINE_TABLE {
                true => Chunks::Table(table),
                false => Chunks::Outside(self.put_outside(&table)?),
            };
            self.put_blob(form, chunks, &plans, &mut message);
        }
        self.blobs.extend_from_slice(&later[copied..]);
        Ok(())
    }

    fn table(
        &mut self,
        form: &Form,
        plans: &[Plan],
        planner: &Planner<'_>,
    ) -> Result<pb::ChunkTable> {
        let hashes: Vec<_> = plans.iter().flat_map(|plan| plan.hash.to_le_bytes()).collect();
        let mut table = pb::ChunkTable { hashes: hashes.into(), ..Default::default() };
        if !planner.has_chains(form.bytes) {
            table.offset = plans[0].own.expect("it is raw").offset as u64;
            return Ok(table);
        }
        for plan in plans {
            let mut chain = plan.inherited.clone();
            for place in &mut chain {
                let history = planner.history.expect("inherited places come from one");
                place.file = self.position_of(history.file_name(place.file)?);
            }
            chain.extend(plan.own);
            self.codecs.extend(chain.iter().map(|place| place.codec));
            push_chain(&mut table, &chain);
        }
        Ok(table)
    }

    /// The position of another file in `Index.files`.
    fn position_of(&mut self, name: &str) -> usize {
        let known = self.other_files.get_index_of(name);
        1 + known.unwrap_or_else(|| self.other_files.insert_full(name.into()).0)
    }

    fn put_outside(&mut self, table: &pb::ChunkTable) -> Result<pb::Outside> {
        let encoded = table.encode_to_vec();
        let offset = self.records.put_table(&encoded)? as u64;
        self.outside_digests.push((offset, hash(&table.hashes)));
        let hash = hash(&encoded).to_le_bytes().to_vec().into();
        Ok(pb::Outside { offset, length: encoded.len() as u64, hash })
    }

    fn put_blob(&mut self, form: &Form, chunks: Chunks, plans: &[Plan], message: &mut Vec<u8>) {
        message.clear();
        ProtoFields::put(message, form);
        if form.bytes > 0 {
            let cut = chunk_bytes(form.dtype);
            let chunk_elements = if form.bytes > cut { form.dtype.count_in(cut) as u64 } else { 0 };
            let counts: NonFinite = plans.iter().map(|plan| plan.non_finite).sum();
            self.has_non_finite |= counts.any();
            let piece = pb::Piece {
                chunk_elements,
                chunks: Some(chunks),
                nans: counts.nans,
                infinities: counts.infinities,
                ..Default::default()
            };
            ProtoFields::put_piece(message, &piece);
        }
        wire::put_bytes(&mut self.blobs, index::BLOB, message);
    }
}
