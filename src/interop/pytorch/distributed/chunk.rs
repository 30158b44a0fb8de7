//! The chunks in a `.distcp` file. There may be a million, so each is opened when it is first read.

use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::metadata::ChunkLocation;
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::flow::{LazyBlob, ReadSettings, Reader, Scratch};
use crate::interop::cursor::Cursor;
use crate::interop::pytorch::read_other;
use crate::interop::readers::{Computed, Data, computed};
use crate::interop::{Imported, Opening, safetensors};
use crate::state::{State, Value};
use crate::types::shape::Form;

pub(super) struct DataFile {
    pub input: Input,
    settings: ReadSettings,
    /// The tensors of the safetensors file that this file ends in, if torch wrote it in that form.
    /// It is opened on first use.
    bare: OnceLock<Result<State>>,
}

impl DataFile {
    pub fn new(input: Input, settings: &ReadSettings) -> Arc<Self> {
        Arc::new(Self { input, settings: settings.clone(), bare: OnceLock::new() })
    }

    fn opening<'a>(&'a self, input: &'a Input) -> Opening<'a> {
        Opening { input, settings: &self.settings, directory: None }
    }

    pub fn read(&self, place: &ChunkLocation) -> Result<Imported> {
        let mut input = self.input.window(place.offset, place.length)?;
        if place.is_compressed {
            let most = self.settings.limits.expansion_bytes.saturating_add(place.length);
            let mut bytes = Vec::new();
            zstd::Decoder::new(Cursor::new(&input))
                .and_then(|decoder| decoder.take(most as u64).read_to_end(&mut bytes))
                .map_err(|cause| {
                    let damaged = |cause| err!(Damaged, "a chunk does not decompress: {cause}");
                    input.add_location(cause.downcast().unwrap_or_else(damaged))
                })?;
            input = Input::from_bytes(bytes.into(), input.path());
        }
        read_other(&self.opening(&input), &input)
    }

    pub fn chunk(self: Arc<Self>, name: &str, place: &ChunkLocation, form: Form) -> Data {
        let len = form.bytes;
        let chunk = Chunk { part: self, name: name.into(), place: place.clone(), form };
        match place.is_compressed {
            true => computed(chunk, len),
            false => Data::new(Deferred { chunk, opened: OnceLock::new() }, len),
        }
    }
}

struct Chunk {
    part: Arc<DataFile>,
    name: String,
    place: ChunkLocation,
    form: Form,
}

impl Chunk {
    fn blob(&self) -> Result<LazyBlob> {
        let Self { part, place, .. } = self;
        let rest = part.input.window(place.offset, part.input.len() - place.offset)?;
        if place.length == self.form.bytes
            && safetensors::is_file(&rest.read_vec(0, rest.len().min(16))?)
        {
            let open = || Ok(safetensors::read_file(&part.opening(&rest))?.state);
            return part.bare.get_or_init(open).as_ref().map_err(Clone::clone)?.get(&self.name);
        }
        match part.read(place)?.state.root().untagged() {
            Value::Blob(blob) => Ok(blob.clone()),
            _ => Err(err!(Unsupported, "a chunk of it is not a plain tensor")),
        }
    }

    fn open(&self) -> Result<Data> {
        let open = || {
            let blob = self.blob()?;
            ensure!(
                blob.form == self.form,
                Damaged,
                "a chunk is {}, and .metadata says {}",
                blob.form,
                self.form
            );
            Data::of(&blob)
        };
        open().map_err(|error| self.part.input.add_location(error))
    }
}

/// A compressed chunk can only be read whole.
impl Computed for Chunk {
    fn slab_at(&self, _: usize) -> Range<usize> {
        0..self.form.bytes
    }

    fn compute(&self, _: usize, slab: &mut [u8]) -> Result<()> {
        self.open()?.reader.read_at(0, slab, &mut Scratch::default())
    }
}

struct Deferred {
    chunk: Chunk,
    opened: OnceLock<Data>,
}

impl Deferred {
    /// A failure is not kept, since it may be the network's.
    fn reader(&self) -> Result<&dyn Reader> {
        if self.opened.get().is_none() {
            drop(self.opened.set(self.chunk.open()?));
        }
        Ok(&*self.opened.get().expect("it was set").reader)
    }
}

impl Reader for Deferred {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.reader()?.read_at(offset, to, scratch)
    }

    fn check_whole(&self) -> Result<()> {
        self.reader()?.check_whole()
    }
}
