//! An open `.pblob` file: its index, and the files that hold its chunks.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;

use super::stored::StoredBlob;
use super::{FORMAT_VERSION, footer, index, tree};
use crate::base::error::{Error, ErrorKind, Result, ensure, err};
use crate::blob::ProtoFields;

use crate::backend::{self, Directory, Input};
use crate::base::sync::lock;
use crate::base::wire::{self, Field, pb, pb::Codec};
use crate::flow::{LazyBlob, NonFinite, Origin, ReadSettings, Reader, Source, distinct};
use crate::state::State;

pub(crate) struct PblobFile {
    origin: Arc<Origin>,
    own: Input,
    /// Where other files are looked for.
    directory: Option<Arc<dyn Directory>>,
    index: Bytes,
    pub(super) index_offset: usize,
    pub(super) framing_hash: Bytes,
    /// An encoded `StepLabel`, or nothing.
    pub label: Bytes,
    /// Whether its pieces say how many of their values are not finite.
    pub has_counts: bool,
    /// Where in the index each storage's `BlobProto` is. Pieces are decoded only when needed.
    blobs: Vec<Range<usize>>,
    pub(super) files: Vec<String>,
    /// Those of its codecs that are required features.
    pub(super) codecs: BTreeSet<Codec>,
    open_files: Mutex<HashMap<String, Input>>,
    names: OnceLock<Vec<String>>,
    /// The end and the storage of each range that has been mapped, by its file and its start.
    mapped: Mutex<BTreeMap<(usize, usize), (usize, usize)>>,
}

/// The fields of an index, sorted but not decoded.
#[derive(Default)]
struct Fields<'a> {
    version: u64,
    features: Vec<&'a [u8]>,
    /// The codecs that those features name.
    codecs: BTreeSet<Codec>,
    metadata: Vec<&'a [u8]>,
    nodes: Vec<&'a [u8]>,
    blobs: Vec<&'a [u8]>,
    files: Vec<&'a [u8]>,
    framing_hash: &'a [u8],
    label: &'a [u8],
    has_counts: bool,
}

/// What tells one step's file from another's.
pub(crate) struct Identity {
    /// An encoded `StepLabel`, or nothing.
    pub label: Bytes,
    /// The other files that hold its chunks.
    pub needs: Vec<String>,
    pub bytes: usize,
}

impl Identity {
    /// Reads and checks a file's index, without decoding its tree.
    pub fn read(input: &Input, settings: &ReadSettings) -> Result<Self> {
        let read = || {
            let (index, _) = footer::read_index(input, &settings.limits)?;
            let fields = Fields::scan(&index, settings)?;
            let needs = fields.files.iter().map(|name| String::from_utf8_lossy(name).into_owned());
            let label = index.slice_ref(fields.label);
            Ok(Self { label, needs: needs.collect(), bytes: input.len() })
        };
        read().map_err(|error| input.add_location(error))
    }
}

impl<'a> Fields<'a> {
    fn scan(mut index: &'a [u8], settings: &ReadSettings) -> Result<Self> {
        let mut fields = Self::default();
        while let Some(field) = wire::take_field(&mut index)? {
            let (list, bytes) = match field {
                (index::FEATURE, Field::Delimited(bytes)) => (&mut fields.features, bytes),
                (index::METADATA, Field::Delimited(bytes)) => (&mut fields.metadata, bytes),
                (index::NODE, Field::Delimited(bytes)) => (&mut fields.nodes, bytes),
                (index::BLOB, Field::Delimited(bytes)) => (&mut fields.blobs, bytes),
                (index::FILE, Field::Delimited(bytes)) => (&mut fields.files, bytes),
                (index::VERSION, Field::Varint(version)) => {
                    ensure!(
                        version <= FORMAT_VERSION.into(),
                        TooNew,
                        "the file has format version {version}, and this release reads up to {FORMAT_VERSION}"
                    );
                    fields.version = version;
                    continue;
                }
                (index::FRAMING_HASH, Field::Delimited(hash)) => {
                    fields.framing_hash = hash;
                    continue;
                }
                (index::LABEL, Field::Delimited(label)) => {
                    fields.label = label;
                    continue;
                }
                (index::COUNTS_NON_FINITE, Field::Varint(flag)) => {
                    fields.has_counts = flag != 0;
                    continue;
                }
                _ => continue,
            };
            list.push(bytes);
            settings.limits.check_entries(list.len())?;
        }
        ensure!(fields.version > 0, Damaged, "the index has no format version");
        for feature in &fields.features {
            let named = |codec: &Codec| codec.feature().map(str::as_bytes) == Some(feature);
            fields.codecs.insert(Codec::all().find(named).ok_or_else(|| {
                err!(
                    TooNew,
                    "the file needs the feature \"{}\", which this release lacks",
                    String::from_utf8_lossy(feature)
                )
            })?);
        }
        Ok(fields)
    }
}

impl PblobFile {
    /// Reads and checks the index. No payload is read.
    pub fn open(
        own: Input,
        directory: Option<Arc<dyn Directory>>,
        settings: &ReadSettings,
    ) -> Result<(Arc<Self>, State)> {
        let index =
            footer::read_index(&own, &settings.limits).map_err(|error| own.add_location(error))?;
        Self::from_index(own, index, directory, settings)
    }

    pub(super) fn from_index(
        own: Input,
        (index, index_offset): (Bytes, usize),
        directory: Option<Arc<dyn Directory>>,
        settings: &ReadSettings,
    ) -> Result<(Arc<Self>, State)> {
        let open = || {
            let fields = Fields::scan(&index, settings)?;
            let mut files = Vec::with_capacity(fields.files.len().max(1));
            for &name in &fields.files {
                files.push(
                    String::from_utf8(name.into())
                        .map_err(|_| err!(Damaged, "a file's name is not UTF-8"))?,
                );
            }
            files.resize(files.len().max(1), String::new());
            let range_of = |part: &&[u8]| {
                let start = part.as_ptr().addr() - index.as_ptr().addr();
                start..start + part.len()
            };
            let file = Arc::new(Self {
                origin: Origin::new(own.path(), settings),
                own: own.clone(),
                directory,
                index: index.clone(),
                index_offset,
                framing_hash: index.slice_ref(fields.framing_hash),
                label: index.slice_ref(fields.label),
                has_counts: fields.has_counts,
                blobs: fields.blobs.iter().map(range_of).collect(),
                files,
                codecs: fields.codecs.clone(),
                open_files: Mutex::default(),
                names: OnceLock::new(),
                mapped: Mutex::default(),
            });
            let state = file.state(&fields, file.clone())?;
            Ok((file, state))
        };
        open().map_err(|error| own.add_location(error))
    }

    fn state(&self, fields: &Fields<'_>, source: Arc<dyn Source>) -> Result<State> {
        let limits = &self.settings().limits;
        let storage = |slot: usize| {
            Ok(LazyBlob::stored(
                ProtoFields::parse(fields.blobs[slot], limits, |_| ())?.form,
                None,
                source.clone(),
                slot,
            ))
        };
        let mut state =
            State::from_root(tree::read_tree(&fields.nodes, fields.blobs.len(), limits, storage)?);
        for &entry in &fields.metadata {
            let pb::MetadataEntry { key, value } = wire::decode(entry)?;
            state.metadata_mut().insert(key, value);
        }
        Ok(state)
    }

    pub fn settings(&self) -> &ReadSettings {
        &self.origin.settings
    }

    pub fn identity(&self) -> Identity {
        let needs = self.needs().cloned().collect();
        Identity { label: self.label.clone(), needs, bytes: self.own.len() }
    }

    /// How many of a storage's values the writer counted as not finite. Only the index is read.
    pub fn non_finite(self: &Arc<Self>, slot: usize) -> Result<NonFinite> {
        let blob =
            StoredBlob::open(self.clone(), slot).map_err(|error| self.own.add_location(error))?;
        Ok(blob.pieces.iter().map(|piece| piece.non_finite).sum())
    }

    pub fn id(&self) -> usize {
        self.own.id()
    }

    pub fn own(&self) -> &Input {
        &self.own
    }

    pub fn encoded_blob(&self, slot: usize) -> &[u8] {
        &self.index[self.blobs[slot].clone()]
    }

    /// A part of the index, without a copy.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.index.slice_ref(part)
    }

    pub fn storages(&self) -> usize {
        self.blobs.len()
    }

    pub fn is_own(&self, position: usize) -> bool {
        self.files.get(position).is_some_and(String::is_empty)
    }

    /// The other files that hold chunks of this one.
    pub fn needs(&self) -> impl Iterator<Item = &String> {
        self.files.iter().filter(|name| !name.is_empty())
    }

    /// The name of the file at a position of the index's list, even if that is this one.
    pub fn file_name(&self, position: usize) -> Result<&str> {
        let name = self.files.get(position).ok_or_else(|| {
            err!(Damaged, "a chunk is in file {position}, and the index lists {}", self.files.len())
        })?;
        let own = || self.own.path().file_name().and_then(|name| name.to_str()).unwrap_or("");
        Ok(if name.is_empty() { own() } else { name })
    }

    /// The file at a position of the index's list.
    pub fn input(&self, position: usize) -> Result<Cow<'_, Input>> {
        if self.is_own(position) {
            return Ok(Cow::Borrowed(&self.own));
        }
        let name = self.file_name(position)?;
        if let Some(input) = lock(&self.open_files).get(name) {
            return Ok(Cow::Owned(input.clone()));
        }
        let input = self.sibling(name)?;
        Ok(Cow::Owned(lock(&self.open_files).entry(name.into()).or_insert(input).clone()))
    }

    /// Opens the files that it leans on now, so that it can still be read once they are pruned.
    pub fn hold_needs(&self) -> Result<()> {
        (0..self.files.len()).try_for_each(|position| self.input(position).map(drop))
    }

    fn sibling(&self, name: &str) -> Result<Input> {
        let directory = self
            .directory
            .as_ref()
            .ok_or_else(|| err!(NotFound, "some chunks are in another file, \"{name}\""))?;
        directory.open_one_of_many(backend::confined(name)?)?.mapped_if(self.settings().map)
    }

    /// Whether a storage may have these bytes of a file as its pages. Equal storages of a step may
    /// lie in one place, and whoever writes the pages of one must not change the other.
    pub fn claim_pages(&self, input: &Input, bytes: Range<usize>, slot: usize) -> bool {
        let mut mapped = lock(&self.mapped);
        let last_before = mapped.range((input.id(), 0)..(input.id(), bytes.end)).next_back();
        let is_free =
            last_before.is_none_or(|(_, &(end, owner))| end <= bytes.start || owner == slot);
        is_free.then(|| mapped.insert((input.id(), bytes.start), (bytes.end, slot))).is_some()
    }

    pub fn open_sibling(&self, name: &str) -> Result<Arc<Self>> {
        Ok(Self::open(self.sibling(name)?, self.directory.clone(), self.settings())?.0)
    }

    /// Says what a missing file means: this one is a step of a store, and depends on it.
    pub fn explain(&self, error: Error) -> Error {
        match (error.kind(), error.file()) {
            (ErrorKind::NotFound, Some(missing)) => err!(
                NotFound,
                "the step is gone, or was copied out of its store: {} is missing",
                missing.display()
            ),
            _ => error,
        }
    }
}

/// Stands in for the file in a tree that is built only for its names.
pub(super) struct NoValues(pub Arc<Origin>);

impl Source for NoValues {
    fn origin(&self) -> &Arc<Origin> {
        &self.0
    }

    fn name(&self, _: usize) -> String {
        String::new()
    }

    fn reader(self: Arc<Self>, _: usize) -> Result<Arc<dyn Reader>> {
        Err(err!(InvalidInput, "this blob has no values"))
    }
}

impl Source for PblobFile {
    fn origin(&self) -> &Arc<Origin> {
        &self.origin
    }

    fn name(&self, slot: usize) -> String {
        let names = self.names.get_or_init(|| {
            let state = Fields::scan(&self.index, self.settings())
                .and_then(|fields| self.state(&fields, Arc::new(NoValues(self.origin.clone()))));
            distinct(state.expect("it was read once before").blobs())
                .0
                .into_iter()
                .map(|(name, _)| name)
                .collect()
        });
        names[slot].clone()
    }

    fn reader(self: Arc<Self>, slot: usize) -> Result<Arc<dyn Reader>> {
        let blob = StoredBlob::open(self, slot)?;
        blob.expect_no_known_loss()?;
        Ok(Arc::new(blob))
    }
}
