//! The `.metadata` file: each value's path, its chunks, and where those lie.

use std::collections::HashMap;

use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::interop::cursor::Cursor;
use crate::interop::pytorch::pickle::{self, Id, Object, Pickle};
use crate::interop::pytorch::tensors::dtype_named;
use crate::state::Key;
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(super) struct Item {
    pub name: String,
    pub path: Vec<Key>,
    pub kind: Kind,
}

pub(super) enum Kind {
    Tensor(Tensor),
    Object(ChunkLocation),
}

pub(super) struct Tensor {
    pub dtype: DType,
    pub dims: Vec<usize>,
    pub strides: Option<Vec<usize>>,
    /// Without the empty ones. A replica may be listed more than once.
    pub chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    pub origin: Vec<usize>,
    pub dims: Vec<usize>,
    pub place: ChunkLocation,
}

#[derive(Clone)]
pub(super) struct ChunkLocation {
    pub file: String,
    pub offset: usize,
    pub length: usize,
    pub is_compressed: bool,
}

impl Chunk {
    /// Whether the chunk may be a bare tensor in a safetensors file. torch then records exactly the
    /// size of its values as its length.
    pub fn may_be_bare(&self, dtype: DType) -> bool {
        Form::new(dtype, &self.dims).is_ok_and(|form| form.bytes == self.place.length)
    }
}

impl Item {
    /// Adds another rank's chunks. Returns whether none of them is a second copy.
    pub fn merge(&mut self, other: Self) -> Result<bool> {
        match (&mut self.kind, other.kind) {
            (Kind::Object(_), Kind::Object(_)) => Ok(false),
            (Kind::Tensor(ours), Kind::Tensor(theirs))
                if (ours.dtype, &ours.dims) == (theirs.dtype, &theirs.dims) =>
            {
                let is_new = |new: &Chunk| ours.chunks.iter().all(|old| old.origin != new.origin);
                let are_new = theirs.chunks.iter().all(is_new);
                ours.chunks.extend(theirs.chunks);
                Ok(are_new)
            }
            _ => {
                Err(err!(Damaged, "the ranks disagree on its type or its shape")
                    .in_blob(&self.name))
            }
        }
    }
}

/// By a value's name, and a chunk's origin.
type ChunkLocations<'p> = HashMap<(&'p str, Vec<usize>), ChunkLocation>;

fn places<'p>(pickle: &'p Pickle, limits: &Limits) -> Result<ChunkLocations<'p>> {
    let mut places = ChunkLocations::new();
    let mut text = 0;
    for &[index, info] in pickle.pairs(pickle.field(pickle.root, "storage_data")?) {
        let origin =
            pickle.get(index, "offset").map(|origin| pickle.sizes(origin, limits)).transpose()?;
        let transforms = pickle
            .get(info, "transform_descriptors")
            .map(|list| pickle.sequence(list))
            .transpose()?;
        let is_compressed = match *transforms.unwrap_or_default() {
            [] => false,
            [only] if pickle.text(only)? == "stream.zstd/1" => true,
            [first, ..] => {
                return Err(err!(Unsupported, "the extension {} is unknown", pickle.text(first)?));
            }
        };
        let name = pickle.text(pickle.field(index, "fqn")?)?;
        let file = pickle.text(pickle.field(info, "relative_path")?)?;
        text += name.len() + file.len();
        limits.check_index_bytes(text)?;
        let place = ChunkLocation {
            file: file.into(),
            offset: pickle.size(pickle.field(info, "offset")?)?,
            length: pickle.size(pickle.field(info, "length")?)?,
            is_compressed,
        };
        places.insert((name, origin.unwrap_or_default()), place);
    }
    Ok(places)
}

struct Table<'p> {
    pickle: &'p Pickle,
    limits: &'p Limits,
    places: ChunkLocations<'p>,
    paths: HashMap<&'p str, Id>,
    /// The chunks and the text made so far, for the limits. A small pickle can refer to one object
    /// many times, so its own size bounds neither.
    chunks: usize,
    text: usize,
}

impl<'p> Table<'p> {
    fn place(&mut self, name: &'p str, origin: Vec<usize>) -> Result<ChunkLocation> {
        let place = self.places.get(&(name, origin)).cloned();
        let place = place.ok_or_else(|| err!(Damaged, "no file is named for a chunk of it"))?;
        self.text += name.len() + place.file.len();
        self.limits.check_index_bytes(self.text).map(|()| place)
    }

    fn tensor(&mut self, name: &'p str, id: Id) -> Result<Tensor> {
        let Self { pickle, limits, .. } = *self;
        let properties = pickle.field(id, "properties")?;
        let state =
            pickle.call(properties).and_then(|(.., call)| pickle.sequence(call.state?).ok());
        let (dtype, strides) = match state {
            Some([dtype, rest @ ..]) => {
                (*dtype, rest.get(4).and_then(|&strides| pickle.sizes(strides, limits).ok()))
            }
            _ => (pickle.field(properties, "dtype")?, None),
        };
        let dtype = pickle.text(dtype)?;
        // Torch counts F4 in pairs, and the chunks of a quantized tensor are no plain ones.
        let dtype = dtype_named(dtype)
            .filter(|&known| known != DType::F4 && !dtype.starts_with("torch.q"))
            .ok_or_else(|| err!(Unsupported, "the element type {dtype} is not read"))?;
        let mut chunks = Vec::new();
        for &chunk in pickle.sequence(pickle.field(id, "chunks")?)? {
            self.chunks += 1;
            limits.check_entries(self.chunks)?;
            let origin = pickle.sizes(pickle.field(chunk, "offsets")?, limits)?;
            let dims = pickle.sizes(pickle.field(chunk, "sizes")?, limits)?;
            if !dims.contains(&0) {
                chunks.push(Chunk { place: self.place(name, origin.clone())?, origin, dims });
            }
        }
        Ok(Tensor {
            dtype,
            dims: pickle.sizes(pickle.field(id, "size")?, limits)?,
            strides,
            chunks,
        })
    }

    fn item(&mut self, name: &'p str, id: Id) -> Result<Item> {
        let pickle = self.pickle;
        let kind = match pickle.call(id).and_then(|(class, ..)| class.rsplit('.').next()) {
            Some("TensorStorageMetadata") => Kind::Tensor(self.tensor(name, id)?),
            Some("BytesStorageMetadata") => Kind::Object(self.place(name, Vec::new())?),
            _ => return Err(err!(Unsupported, "it is neither a tensor nor a pickled value")),
        };
        let parts = self
            .paths
            .get(name)
            .map(|&path| pickle.sequence(path))
            .transpose()?
            .unwrap_or_default();
        self.limits.check_nesting(parts.len())?;
        let mut path = Vec::new();
        for &part in parts {
            path.push(match &pickle.objects[part] {
                Object::Int(at) => Key::Int(at.clone()),
                _ => {
                    let key = pickle.text(part)?;
                    self.text += key.len();
                    key.into()
                }
            });
            self.limits.check_index_bytes(self.text)?;
        }
        path.extend(parts.is_empty().then(|| name.into()));
        Ok(Item { name: name.into(), path, kind })
    }
}

pub(super) fn read(input: &Input, limits: &Limits) -> Result<Vec<Item>> {
    let mut cursor = Cursor::new(input);
    let pickle = &pickle::read(&mut cursor, limits)?;
    ensure!(cursor.left() == 0, Damaged, "{} bytes follow the pickle", cursor.left());
    let paths =
        pickle.get(pickle.root, "planner_data").map_or(&[][..], |paths| pickle.pairs(paths));
    let paths =
        paths.iter().map(|&[name, path]| Ok((pickle.text(name)?, path))).collect::<Result<_>>()?;
    let mut table =
        Table { pickle, limits, places: places(pickle, limits)?, paths, chunks: 0, text: 0 };
    let items = pickle.pairs(pickle.field(pickle.root, "state_dict_metadata")?).iter().map(
        |&[name, id]| {
            let name = pickle.text(name)?;
            table.item(name, id).map_err(|error| error.in_blob(name))
        },
    );
    items.collect()
}
