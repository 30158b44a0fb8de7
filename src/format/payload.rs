//! Writing blobs' values: how each chunk is stored, and the `BlobProto` that says where.

use std::io::Write;

use indexmap::IndexSet;
use prost::Message;

use super::chunks::{Chain, Place, push_chain};
use super::records::{Records, SMALL_PIECE};
use super::{History, WriteSettings, index};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::progress;
use crate::base::wire::pb::{Codec, piece::Chunks};
use crate::base::wire::{self, pb};
use crate::blob::ProtoFields;
use crate::codec;
use crate::flow::{self, Named, Scratch, Span, chunk_bytes};
use crate::types::shape::Form;

/// A larger table goes outside the index, so that opening a huge file reads little.
const LARGEST_INLINE_TABLE: usize = 4096;

/// How one chunk is to be stored.
struct Plan {
    hash: u128,
    /// Places in earlier files, numbered as in the history.
    inherited: Chain,
    /// What this file adds, if anything.
    own: Option<Codec>,
}

pub(super) struct Payload<W> {
    pub records: Records<W>,
    /// The encoded `Index.blobs`.
    pub blobs: Vec<u8>,
    /// `Index.files`, without this file, which comes first.
    pub other_files: IndexSet<String>,
    pub outside_digests: Vec<(u64, u128)>,
}

/// Picks the smallest way to store a chunk, and appends the encoding to `out` if there is one.
fn plan(
    name: &str,
    span: &Span<'_>,
    values: &[u8],
    (compress, history): (bool, Option<&History>),
    out: &mut Vec<u8>,
    scratch: &mut Scratch,
) -> Result<Plan> {
    let form = &span.reader.blob.form;
    let start = out.len();
    let mut plan = Plan { hash: hash(values), inherited: Chain::new(), own: Some(Codec::Raw) };
    if form.bytes < SMALL_PIECE {
        return Ok(plan);
    } else if let Some(inherited) =
        history.and_then(|history| history.find(plan.hash, form.dtype, values.len(), scratch))
    {
        return Ok(Plan { inherited, own: None, ..plan });
    }
    if compress {
        codec::encode(form.dtype, values, None, out)?;
        if out.len() - start < values.len() {
            plan.own = Some(Codec::Planes);
        } else {
            out.truncate(start);
        }
    }
    let Some(history) = history.filter(|history| history.offers_deltas()) else { return Ok(plan) };
    scratch.with_buffer(values.len(), |previous, scratch| {
        let Some(inherited) = history.previous(name, form, span.range.start, previous, scratch)
        else {
            return Ok(plan);
        };
        let middle = out.len();
        let whole = if out.len() > start { out.len() - start } else { values.len() };
        codec::encode(form.dtype, values, Some(previous), out)?;
        // A delta pins files and slows reading, so it has to save a tenth.
        if (out.len() - middle) * 10 > whole * 9 {
            out.truncate(middle);
            return Ok(plan);
        }
        out.drain(start..middle);
        Ok(Plan { inherited, own: Some(Codec::Delta), ..plan })
    })
}

impl<W: Write> Payload<W> {
    pub fn new(out: W) -> Result<Self> {
        Ok(Self {
            records: Records::new(out)?,
            blobs: Vec::new(),
            other_files: IndexSet::new(),
            outside_digests: Vec::new(),
        })
    }

    pub fn write(
        &mut self,
        storages: &[Named<'_>],
        settings: &WriteSettings,
        history: Option<&History>,
    ) -> Result<()> {
        let choose = |span: &Span<'_>, values: &[u8], out: &mut Vec<u8>, scratch: &mut Scratch| {
            plan(&storages[span.blob].0, span, values, (settings.compress, history), out, scratch)
        };
        let mut hashes = Vec::new();
        let mut table = pb::ChunkTable::default();
        let mut message = Vec::new();
        flow::stream(storages, settings.threads, choose, |span, values, encoded, plan| {
            let form = &span.reader.blob.form;
            hashes.extend_from_slice(&plan.hash.to_le_bytes());
            if form.bytes == 0 {
                hashes.clear();
            } else if form.bytes < SMALL_PIECE {
                table.offset = self.records.put_small_piece(values)? as u64;
            } else if settings.compress || history.is_some() {
                let stored = if encoded.is_empty() { values } else { encoded };
                push_chain(&mut table, &self.place_chunk(plan, stored, history)?);
            } else {
                if span.range.start == 0 {
                    table.offset = self.records.begin_raw_piece(form.bytes)? as u64;
                }
                self.records.write(values)?;
            }
            if span.is_last() {
                message.clear();
                ProtoFields::put(&mut message, form);
                if form.bytes > 0 {
                    table.hashes = std::mem::take(&mut hashes).into();
                    let piece = self.finish_piece(form, std::mem::take(&mut table))?;
                    ProtoFields::put_piece(&mut message, &piece);
                }
                wire::put_bytes(&mut self.blobs, index::BLOB, &message);
            }
            progress::advance(settings.progress.as_ref(), values.len())
        })
    }

    fn place_chunk(
        &mut self,
        plan: Plan,
        stored: &[u8],
        history: Option<&History>,
    ) -> Result<Chain> {
        let mut chain = plan.inherited;
        for place in &mut chain {
            let name = history.expect("inherited places come from one").file_name(place.file)?;
            let known = self.other_files.get_index_of(name);
            place.file = 1 + known.unwrap_or_else(|| self.other_files.insert_full(name.into()).0);
        }
        if let Some(codec) = plan.own {
            let offset = self.records.put_chunk(stored, codec != Codec::Raw)?;
            chain.push(Place { file: 0, offset, length: stored.len(), codec });
        }
        Ok(chain)
    }

    fn finish_piece(&mut self, form: &Form, table: pb::ChunkTable) -> Result<pb::Piece> {
        let chunks = if table.encoded_len() <= LARGEST_INLINE_TABLE {
            Chunks::Table(table)
        } else {
            let encoded = table.encode_to_vec();
            let offset = self.records.put_table(&encoded)? as u64;
            self.outside_digests.push((offset, hash(&table.hashes)));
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
}
