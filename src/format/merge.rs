//! Joining the indexes of many writers' files into one that has no payload of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use indexmap::IndexMap;

use super::encoder::index_head;
use super::file::NoValues;
use super::records::Records;
use super::tree::TreeWriter;
use super::{PblobFile, Written, check_limits, footer, index};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::hash::{hash, random_id};
use crate::base::wire::pb::piece::Chunks;
use crate::base::wire::{self, pb};
use crate::blob::ProtoFields;
use crate::flow::{LazyBlob, ReadSettings, Source, distinct};
use crate::state::{Key, Map, Share, State, Value};
use crate::types::shape::{Form, Region, check_tiling};

/// A value as the writers so far have it.
enum Node {
    Plain(Value),
    List(Vec<Node>),
    PerRank(Vec<Node>),
    Map(IndexMap<Key, Node>),
    Tagged(String, Box<Node>),
    /// A blob that each of its writers has whole. The first one's copy is used.
    Whole(LazyBlob),
    Boxes(LazyBlob),
    /// A value for each rank that has given one.
    Own(Vec<Option<Node>>),
}

struct Storage {
    form: Form,
    /// Each box, with a digest of its values.
    boxes: IndexMap<Region, u128>,
    /// The encoded `BlobProto.pieces`.
    pieces: Vec<u8>,
}

pub(crate) struct Merger {
    settings: ReadSettings,
    ranks: usize,
    root: Option<Node>,
    metadata: BTreeMap<String, String>,
    storages: Vec<Storage>,
    /// `Index.files`, without the merged file, which comes first.
    files: Vec<String>,
    codecs: BTreeSet<pb::Codec>,
    source: Arc<dyn Source>,
    /// Whether every writer has counted its NaNs and infinities, and whether any has found one.
    has_counts: bool,
    has_non_finite: bool,
}

/// The writer whose tree is being merged.
struct Part<'a> {
    rank: usize,
    file: &'a PblobFile,
    outside_digests: HashMap<u64, u128>,
    first_file: usize,
    /// The storage that each list of its own storages and boxes went into, so that ties survive.
    seen: HashMap<Vec<(usize, Region)>, usize>,
    /// The other way round.
    filled: HashMap<usize, Vec<(usize, Region)>>,
}

impl Merger {
    pub fn new(ranks: usize, settings: &ReadSettings) -> Self {
        Self {
            settings: settings.clone(),
            ranks,
            root: None,
            metadata: BTreeMap::new(),
            storages: Vec::new(),
            files: Vec::new(),
            codecs: BTreeSet::new(),
            source: Arc::new(NoValues(Arc::default())),
            has_counts: true,
            has_non_finite: false,
        }
    }

    /// Adds one writer's index. Its file is not read.
    pub fn add(&mut self, receipt: &pb::Receipt) -> Result<()> {
        self.settings.limits.check_index_bytes(receipt.index.len())?;
        let index = footer::unwrap_index(&receipt.index, &receipt.hash)?;
        let absent = Input::from_bytes(Bytes::new(), &receipt.file);
        let (file, state) = PblobFile::from_index(absent, (index, 0), None, &self.settings)?;
        let rank = receipt.rank as usize;
        let mut part = Part {
            rank,
            file: &file,
            outside_digests: (receipt.table_offsets.iter().copied())
                .zip(
                    receipt
                        .table_digests
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&bytes| u128::from_le_bytes(bytes)),
                )
                .collect(),
            first_file: 1 + self.files.len(),
            seen: HashMap::new(),
            filled: HashMap::new(),
        };
        for position in 0..file.files.len() {
            self.files.push(file.file_name(position)?.to_owned());
        }
        self.codecs.extend(&file.codecs);
        self.has_counts &= file.has_counts;
        for (key, value) in state.metadata() {
            let first = self.metadata.entry(key.clone()).or_insert_with(|| value.clone());
            ensure!(first == value, Mismatch, "rank {rank} has other metadata under \"{key}\"");
        }
        let earlier = self.root.take();
        self.root = Some(self.merge(earlier, state.root(), &mut part)?);
        Ok(())
    }

    fn merge(&mut self, earlier: Option<Node>, value: &Value, part: &mut Part<'_>) -> Result<Node> {
        let rank = part.rank;
        let differs =
            || err!(Mismatch, "rank {rank} has another value here; mark it as a value per rank");
        Ok(match (Share::of(value)?, value, earlier) {
            (Some(Share::Own(value)), _, earlier) => {
                let mut values = match earlier {
                    None => (0..self.ranks).map(|_| None).collect(),
                    Some(Node::Own(values)) => values,
                    Some(_) => return Err(differs()),
                };
                values[rank] = Some(self.merge(None, value, part)?);
                Node::Own(values)
            }
            (Some(Share::Boxes(form, boxes)), _, None) => {
                Node::Boxes(self.add_boxes(None, form, &boxes, part)?)
            }
            (Some(Share::Boxes(form, boxes)), _, Some(Node::Boxes(blob))) => {
                Node::Boxes(self.add_boxes(Some(blob), form, &boxes, part)?)
            }
            (Some(_), ..) => return Err(differs()),
            (None, Value::Blob(blob), None) => {
                let whole = [(Region::whole(&[]), blob)];
                Node::Whole(self.add_boxes(None, blob.form.clone(), &whole, part)?)
            }
            (None, Value::Blob(blob), Some(Node::Whole(first))) => {
                let digest = piece_of(blob, part)?.map(|piece| digest(&piece, part));
                let known = self.storages[slot(&first)].boxes.values().next().copied();
                if first.form != blob.form || first.version != blob.version || digest != known {
                    return Err(differs());
                }
                Node::Whole(first)
            }
            (None, Value::Map(map), earlier @ (None | Some(Node::Map(_)))) => {
                let mut entries =
                    if let Some(Node::Map(entries)) = earlier { entries } else { IndexMap::new() };
                for (key, item) in map.iter() {
                    let known = entries.get_mut(key);
                    let is_new = known.is_none();
                    let mut place = Node::Plain(Value::Null);
                    let node = known.unwrap_or(&mut place);
                    let earlier =
                        (!is_new).then(|| std::mem::replace(node, Node::Plain(Value::Null)));
                    *node = self.merge(earlier, item, part).map_err(|error| under(key, error))?;
                    if is_new {
                        entries.insert(key.clone(), place);
                    }
                }
                Node::Map(entries)
            }
            (None, Value::List(items), None) => {
                Node::List(self.merge_items(Vec::new(), items, part)?)
            }
            (None, Value::PerRank(items), None) => {
                Node::PerRank(self.merge_items(Vec::new(), items, part)?)
            }
            (None, Value::List(items), Some(Node::List(earlier)))
                if earlier.len() == items.len() =>
            {
                Node::List(self.merge_items(earlier, items, part)?)
            }
            (None, Value::PerRank(items), Some(Node::PerRank(earlier)))
                if earlier.len() == items.len() =>
            {
                Node::PerRank(self.merge_items(earlier, items, part)?)
            }
            (None, Value::Tagged(tag, inner), None) => {
                Node::Tagged(tag.clone(), self.merge(None, inner, part)?.into())
            }
            (None, Value::Tagged(tag, inner), Some(Node::Tagged(first, earlier)))
                if *tag == first =>
            {
                Node::Tagged(first, self.merge(Some(*earlier), inner, part)?.into())
            }
            (None, plain, None) => Node::Plain(plain.clone()),
            (None, plain, Some(Node::Plain(first))) if first == *plain => Node::Plain(first),
            _ => return Err(differs()),
        })
    }

    fn merge_items(
        &mut self,
        earlier: Vec<Node>,
        items: &[Value],
        part: &mut Part<'_>,
    ) -> Result<Vec<Node>> {
        let mut earlier = earlier.into_iter();
        let merge =
            |(at, item)| self.merge(earlier.next(), item, part).map_err(|error| under(&at, error));
        items.iter().enumerate().map(merge).collect()
    }

    /// A region with no axes stands for the whole blob, whatever shape an alias gives it.
    fn add_boxes(
        &mut self,
        known: Option<LazyBlob>,
        form: Form,
        boxes: &[(Region, &LazyBlob)],
        part: &mut Part<'_>,
    ) -> Result<LazyBlob> {
        let filled = boxes.iter().filter(|(_, blob)| blob.size() > 0);
        let identity: Vec<_> = filled.map(|(region, blob)| (slot(blob), region.clone())).collect();
        // A writer that has all of the blob in one box knows how it lay in memory.
        let whole = boxes.iter().find(|(_, blob)| blob.form == form);
        let strides = whole.and_then(|(_, blob)| blob.strides.clone());
        let blob = match known {
            Some(mut blob) => {
                blob.form
                    .expect_same(&form)
                    .map_err(|error| error.context(format!("rank {}", part.rank)))?;
                blob.strides = blob.strides.or(strides);
                blob
            }
            None => {
                let tied = part.seen.get(&identity).copied().filter(|&storage| {
                    let first = &self.storages[storage].form;
                    !identity.is_empty() && (*first == form || boxes[0].0.extent.is_empty())
                });
                let storage = tied.unwrap_or(self.storages.len());
                let mut blob = LazyBlob::stored(
                    form.clone(),
                    boxes[0].1.version,
                    self.source.clone(),
                    storage,
                );
                blob.strides = strides;
                if tied.is_some() {
                    return Ok(blob);
                }
                part.seen.insert(identity.clone(), storage);
                self.storages.push(Storage { form, boxes: IndexMap::new(), pieces: Vec::new() });
                blob
            }
        };
        let is_consistent =
            part.filled.entry(slot(&blob)).or_insert_with(|| identity.clone()) == &identity;
        ensure!(
            is_consistent,
            Mismatch,
            "it is tied to another blob on an earlier rank, and not on rank {}",
            part.rank
        );
        let storage = &mut self.storages[slot(&blob)];
        for (region, values) in boxes {
            let Some(mut piece) = piece_of(values, part)? else { continue };
            let digest = digest(&piece, part);
            // Replicas of a shard, as in hybrid sharding, and tied names give one box twice.
            if let Some(known) = storage.boxes.get(region) {
                ensure!(
                    *known == digest,
                    Mismatch,
                    "the pieces overlap: rank {} has other values for the box at {:?}",
                    part.rank,
                    region.origin
                );
                continue;
            }
            storage.boxes.insert(region.clone(), digest);
            self.has_non_finite |= piece.nans > 0 || piece.infinities > 0;
            piece.first_file += part.first_file as u32;
            piece.origin = region.origin.iter().map(|&start| start as u64).collect();
            piece.extent = region.extent.iter().map(|&length| length as u64).collect();
            ProtoFields::put_piece(&mut storage.pieces, &piece);
        }
        Ok(blob)
    }

    /// Checks that the boxes cover each blob exactly, and writes the file.
    /// `label` is given the size of the blobs.
    pub fn finish<W: Write>(
        self,
        out: W,
        label: impl FnOnce(usize) -> Vec<u8>,
    ) -> Result<Written<W>> {
        let limits = &self.settings.limits;
        let state = State::from_root(self.root.map_or(Ok(Value::Null), Node::into_value)?);
        check_limits(&state, limits)?;
        let (named, ties) = distinct(state.blobs());
        let mut blobs = Vec::new();
        let mut message = Vec::new();
        for (name, blob) in &named {
            let Storage { form, boxes, pieces } = &self.storages[slot(blob)];
            if !boxes.contains_key(&Region::whole(&[])) {
                check_tiling(&form.dims, boxes.keys())
                    .map_err(|cause| err!(Mismatch, "{cause}").in_blob(name))?;
            }
            limits.check_entries(boxes.len())?;
            message.clear();
            ProtoFields::put(&mut message, form);
            message.extend_from_slice(pieces);
            wire::put_bytes(&mut blobs, index::BLOB, &message);
        }
        let mut nodes = Vec::new();
        let mut ties = ties.into_iter();
        let storage_of = || {
            let at = ties.next().expect("one for each blob");
            (at, &self.storages[slot(named[at].1)].form.dims[..])
        };
        TreeWriter { out: &mut nodes, storage_of }.put(None, state.root());
        let head = index_head(
            &self.codecs,
            &self.metadata,
            &self.files,
            &label(crate::flow::total_bytes(&named)),
            self.has_counts,
            limits,
        )?;
        let (sink, bytes, index) = Records::new(out)?.finish(&[&head, &nodes, &blobs], limits)?;
        let is_all_finite = self.has_counts && !self.has_non_finite;
        Ok(Written {
            sink,
            bytes,
            index,
            needs: self.files,
            outside_digests: Vec::new(),
            is_all_finite,
        })
    }
}

impl Node {
    fn into_value(self) -> Result<Value> {
        let items = |nodes: Vec<Self>| -> Result<Vec<_>> {
            nodes
                .into_iter()
                .enumerate()
                .map(|(at, node)| node.into_value().map_err(|error| under(&at, error)))
                .collect()
        };
        Ok(match self {
            Self::Plain(value) => value,
            Self::Whole(blob) | Self::Boxes(blob) => blob.into(),
            Self::List(nodes) => Value::List(items(nodes)?),
            Self::PerRank(nodes) => Value::PerRank(items(nodes)?),
            Self::Tagged(tag, inner) => Value::tagged(tag, inner.into_value()?),
            Self::Own(nodes) => match nodes.iter().position(Option::is_none) {
                Some(rank) => {
                    return Err(err!(Mismatch, "rank {rank} has no value of its own here"));
                }
                None => Value::PerRank(items(nodes.into_iter().flatten().collect())?),
            },
            Self::Map(entries) => {
                let mut map = Map::with_capacity(entries.len());
                for (key, node) in entries {
                    let value = node.into_value().map_err(|error| under(&key, error))?;
                    map.insert(key, value)?;
                }
                map.into()
            }
        })
    }
}

/// Builds a flat name on an error's way out of the tree.
fn under(part: &dyn std::fmt::Display, error: crate::Error) -> crate::Error {
    let name = error.blob().map_or_else(|| part.to_string(), |rest| format!("{part}.{rest}"));
    error.in_blob(&name)
}

fn slot(blob: &LazyBlob) -> usize {
    blob.slot().expect("it comes from an index")
}

/// The one piece of a writer's own blob, unless the blob is empty.
fn piece_of(blob: &LazyBlob, part: &Part<'_>) -> Result<Option<pb::Piece>> {
    let mut encoded = None;
    let fields = ProtoFields::parse(
        part.file.encoded_blob(slot(blob)),
        &part.file.settings().limits,
        |piece| encoded = Some(piece),
    )?;
    ensure!(
        fields.pieces == usize::from(blob.size() > 0),
        Damaged,
        "a writer's blob is not one piece"
    );
    encoded.map(|piece| wire::decode(part.file.share(piece))).transpose()
}

/// A digest of a piece's values. The receipt has those of the tables outside the index, so that
/// none is fetched. If it lacks one, the piece equals no other.
fn digest(piece: &pb::Piece, part: &Part<'_>) -> u128 {
    let known = match &piece.chunks {
        Some(Chunks::Table(table)) => Some(hash(&table.hashes)),
        Some(Chunks::Outside(table)) => part.outside_digests.get(&table.offset).copied(),
        None => None,
    };
    known.unwrap_or_else(|| random_id().into())
}
