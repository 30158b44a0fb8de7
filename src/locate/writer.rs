//! Writing a file one entry at a time.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Guard, SaveOptions};
use crate::backend::Upload;
use crate::base::error::{Error, Result, err};
use crate::format::Encoder;
use crate::interop::Format;
use crate::state::{Key, Value};

/// Writes a `.pblob` file entry by entry, so that only one blob at a time need be in memory.
///
/// Each entry's values are written before [`insert`](Self::insert) returns, and you may then
/// refill or drop its blobs. Blobs are tied only within one entry.
///
/// ```
/// use parablob::{Blob, OpenOptions, SaveOptions, Writer};
///
/// let mut bytes = Vec::new();
/// let mut writer = Writer::new(&mut bytes, &SaveOptions::new())?;
/// let mut layer = Blob::<f32>::zeros([16, 16])?;
/// for number in 0..3 {
///     layer.mutable_cpu_data()?.fill(number as f32);
///     writer.insert(format!("layer{number}"), &layer)?;
/// }
/// writer.finish()?;
///
/// let file = OpenOptions::new().open_bytes(bytes)?;
/// assert_eq!(file.get::<Blob<f32>>("layer2")?.mean()?, 2.0);
/// # Ok::<(), parablob::Error>(())
/// ```
pub struct Writer<W = FileSink> {
    /// The encoder, or the first failure. A failed write leaves a hole in the output, so every
    /// later call fails in the same way.
    encoder: Result<Encoder<W>>,
    commit: fn(W) -> Result<()>,
    path: Option<PathBuf>,
    keys: HashSet<Key>,
    metadata: BTreeMap<String, String>,
}

/// The sink of [`Writer::create`]: a file that is not yet in place.
pub struct FileSink(Box<dyn Upload>);

impl Write for FileSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl fmt::Debug for FileSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileSink").finish_non_exhaustive()
    }
}

impl Writer {
    /// Writes to a file, as atomically as [`save`](crate::save): the file appears, or replaces
    /// the old one, at [`finish`](Writer::finish).
    ///
    /// A name that [asks for](Format::for_output) another format than `.pblob` is
    /// [`Unsupported`](crate::ErrorKind::Unsupported), since those start with a list of all they hold.
    pub fn create(path: impl AsRef<Path>, options: &SaveOptions) -> Result<Self> {
        let path = path.as_ref();
        let format = Format::for_output(path)?;
        if format != Format::Pblob {
            let error = err!(
                Unsupported,
                "the name promises {format}, and a Writer writes only .pblob files; end the name in .pblob, or save a whole State"
            );
            return Err(error.in_file(path));
        }
        let upload = Guard::new(&options.inputs).create(path, options.settings.durable)?;
        let writer = Writer::new(FileSink(upload), options).map_err(|error| error.in_file(path))?;
        let encoder = writer
            .encoder
            .map(|encoder| encoder.handing_over(|sink, block| sink.0.write_block(block)));
        Ok(Writer {
            encoder,
            commit: |mut sink| sink.0.commit(),
            path: Some(path.to_owned()),
            ..writer
        })
    }
}

impl<W: Write> Writer<W> {
    /// Writes to any sink, front to back. Small writes are not buffered.
    pub fn new(sink: W, options: &SaveOptions) -> Result<Self> {
        Ok(Self {
            encoder: Ok(Encoder::new(sink, &options.settings)?),
            commit: |_| Ok(()),
            path: None,
            keys: HashSet::new(),
            metadata: BTreeMap::new(),
        })
    }

    /// Writes one entry of the root map. After any error but a repeated key, the writer is spent.
    pub fn insert(&mut self, key: impl Into<Key>, value: impl Into<Value>) -> Result<()> {
        let key = key.into();
        let encoder = self.encoder.as_mut().map_err(|error| error.clone())?;
        if self.keys.contains(&key) {
            return Err(in_file_if_any(
                &self.path,
                err!(AlreadyExists, "the key is there twice").in_blob(&key.to_string()),
            ));
        }
        let written = encoder
            .write_entry(&key, &value.into())
            .map_err(|error| in_file_if_any(&self.path, error));
        self.keys.insert(key);
        written.inspect_err(|error| self.encoder = Err(error.clone()))
    }

    /// The metadata that [`finish`](Self::finish) will write.
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.metadata
    }

    /// Writes the index. Without this the output is not a file that opens.
    pub fn finish(self) -> Result<()> {
        self.encoder?
            .finish_entries(&self.metadata)
            .and_then(|written| (self.commit)(written.sink))
            .map_err(|error| in_file_if_any(&self.path, error))
    }
}

fn in_file_if_any(path: &Option<PathBuf>, error: Error) -> Error {
    match path {
        Some(path) => error.in_file(path),
        None => error,
    }
}

impl<W> fmt::Debug for Writer<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("entries", &self.keys.len()).finish_non_exhaustive()
    }
}
