//! Saving a whole state, in our format or another.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::extension::{misnamed, other_format};
use super::{Guard, Spared, shards};
use crate::backend;
use crate::base::error::{ErrorKind, IoContext, Result, ensure};
use crate::base::limits::Limits;
use crate::base::listing::some_of;
use crate::base::progress::Progress;
use crate::base::warning::{Warning, print_warnings, warning};
use crate::checkpoint::Checkpoint;
use crate::flow::ReadSettings;
use crate::format::{Encoder, WriteBlock, WriteSettings, check_limits, size_hint};
use crate::interop::{self, Flat, Format, Opening};
use crate::state::State;

/// Saves a state as a `.pblob` file.
///
/// Under another format's extension, such as `.safetensors`, it writes that format if the state
/// would come back from it as it is. If not, it writes ours, and says so on standard error.
/// [`SaveOptions::export`] writes the format that you name.
///
/// The save is atomic and durable. Whenever the process or the machine stops, `path` holds all
/// of the old file or all of the new, and once this returns it holds the new one. An error leaves
/// the old file, unless its message says that it came later, as from syncing the folder.
///
/// ```
/// use parablob::{Blob, State};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.pblob");
///
/// let mut state = State::new();
/// state.insert("fc.weight", Blob::<f32>::zeros([784, 256])?)?;
/// state.insert("epoch", 3)?;
/// parablob::save(&state, &path)?;
/// assert_eq!(parablob::open(&path)?.get::<u32>("epoch")?, 3);
/// # Ok::<(), parablob::Error>(())
/// ```
pub fn save(state: &State, path: impl AsRef<Path>) -> Result<()> {
    SaveOptions::new().save(state, path)
}

/// How to save. In one release, a state and options give the same bytes on any number of threads.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    pub(crate) settings: WriteSettings,
    template: Option<PathBuf>,
    pub(crate) inputs: Vec<Spared>,
}

/// What became of a state in another format.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportReport {
    /// What the format could not hold: the flat names of plain values, then versions, strides and
    /// metadata.
    pub left_out: Vec<String>,
    /// The blobs of the [template](SaveOptions::template) for which the state had no new values.
    pub kept_from_template: Vec<String>,
    /// All that the user should be told, those two lists included.
    pub warnings: Vec<Warning>,
}

impl ExportReport {
    pub(super) fn new(
        format: Format,
        left_out: Vec<String>,
        kept_from_template: Vec<String>,
    ) -> Self {
        let mut warnings = Vec::from_iter(Self::warning_of_left_out(format, &left_out));
        if !kept_from_template.is_empty() {
            let names = some_of(&kept_from_template);
            warnings.push(warning!(LeftOut, "these keep the template's values: {names}"));
        }
        Self { left_out, kept_from_template, warnings }
    }

    pub(crate) fn warning_of_left_out(format: Format, names: &[String]) -> Option<Warning> {
        (!names.is_empty()).then(|| {
            warning!(
                LeftOut,
                "{format} cannot hold these, so they are left out: {}",
                some_of(names)
            )
        })
    }
}

impl SaveOptions {
    /// The defaults: uncompressed, durable, on all cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to compress, without loss. Trained bf16 shrinks to about 67%, and f32 to 83%.
    /// Compressed blobs cannot be mapped.
    pub fn compress(mut self, compress: bool) -> Self {
        self.settings.compress = compress;
        self
    }

    /// Whether to wait for the disk. Default: true. Without that, a save still survives the
    /// death of the process, but a power cut may lose both the new file and the old.
    pub fn durable(mut self, durable: bool) -> Self {
        self.settings.durable = durable;
        self
    }

    /// The most threads that hash and compress. The default, 0, is one for each core, up to 16.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = threads;
        self
    }

    /// Replaces the default limits. A file that needs higher ones must be opened with them too.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Counts the bytes of values saved, and lets the save be cancelled.
    pub fn progress(mut self, progress: &Progress) -> Self {
        self.settings.progress = Some(progress.clone());
        self
    }

    /// For writing a `.caffemodel`: the model that is copied, with the state's values in place
    /// of its own. Each blob must have a counterpart there, of its name, type and shape.
    pub fn template(mut self, path: impl Into<PathBuf>) -> Self {
        self.template = Some(path.into());
        self
    }

    /// Names a checkpoint that the state was made from. No file that it reads is then replaced or
    /// removed, unless the output holds all its blobs and values as they are. Such an output is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), and nothing is written.
    ///
    /// Without this, only the files of the state's own blobs are known, and they are guarded only
    /// against what the format would leave out.
    pub fn sparing(mut self, source: &Checkpoint) -> Self {
        self.inputs.push(Spared::checkpoint(source));
        self
    }

    /// As [`save`], with these options.
    pub fn save(&self, state: &State, path: impl AsRef<Path>) -> Result<()> {
        self.save_with_warnings(state, path).map(print_warnings)
    }

    /// As [`save`](Self::save), but returns the warnings instead of printing them.
    ///
    /// # Errors
    /// Those of [writing](crate::ErrorKind#writing), and of [reading](crate::ErrorKind#reading)
    /// the blobs.
    pub fn save_with_warnings(
        &self,
        state: &State,
        path: impl AsRef<Path>,
    ) -> Result<Vec<Warning>> {
        let path = path.as_ref();
        let Some(format) = other_format(path) else {
            return self.export(state, path, Format::Pblob).map(|report| report.warnings);
        };
        // A writer refuses types, names and sizes before its first byte.
        let written = interop::without_loss(state, format, &self.settings)
            .and_then(|state| self.export(&state, path, format));
        match written {
            Err(cause) if matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::Limit) => {
                self.export(state, path, Format::Pblob)?;
                Ok(vec![misnamed(path, format, cause)])
            }
            other => other.map(|report| report.warnings),
        }
    }

    /// Saves in any format that can be written, as atomically as [`save`].
    ///
    /// A flat format gets each blob under its flat name, tied ones under each of theirs. Other
    /// values are left out and reported. A blob that it cannot hold is an error, never a cast.
    ///
    /// After writing `NAME.safetensors`, it removes the index and the shards of an earlier
    /// [sharded export](Self::export_shards) under that name.
    pub fn export(
        &self,
        state: &State,
        path: impl AsRef<Path>,
        format: Format,
    ) -> Result<ExportReport> {
        let path = path.as_ref();
        let write = || -> Result<_> {
            check_limits(state, &self.settings.limits)?;
            let is_partial = format != Format::Pblob
                && !Flat::new(state, &self.settings)?.left_out(format).is_empty();
            let guard = Guard::of_state(&self.inputs, state, is_partial);
            let mut upload = guard.create(path, self.settings.durable)?;
            upload.expect(&|| size_hint(state, &self.settings.limits));
            let mut report =
                self.write(state, &mut upload, |upload, block| upload.write_block(block), format)?;
            upload.commit()?;
            if format == Format::Safetensors {
                let kept = shards::remove_those_of(path, &guard)
                    .map_err(|error| error.context("it is saved, but its old shards remain"))?;
                report.warnings.extend(kept);
            }
            Ok(report)
        };
        write().map_err(|error| error.in_file(path))
    }

    /// As [`export`](Self::export), front to back into any sink, such as a pipe.
    pub fn export_to(
        &self,
        state: &State,
        mut sink: impl Write,
        format: Format,
    ) -> Result<ExportReport> {
        self.write(
            state,
            &mut sink as &mut dyn Write,
            |sink, block| sink.write_all(block.bytes()),
            format,
        )
    }

    fn write<W: Write>(
        &self,
        state: &State,
        mut sink: W,
        write_block: WriteBlock<W>,
        format: Format,
    ) -> Result<ExportReport> {
        ensure!(
            self.template.is_none() || format == Format::CaffeModel,
            InvalidInput,
            "only a .caffemodel is written from a template"
        );
        if format == Format::Pblob {
            Encoder::new(sink, &self.settings)?
                .handing_over(write_block)
                .write_state(state, None)?;
            return Ok(ExportReport::default());
        }
        let flat = Flat::new(state, &self.settings)?;
        let template = self
            .template
            .as_deref()
            .map(|path| backend::resolve(path).and_then(|(directory, name)| directory.open(&name)))
            .transpose()?;
        let settings = ReadSettings { limits: self.settings.limits, ..ReadSettings::DEFAULT };
        let template =
            template.as_ref().map(|input| Opening { input, settings: &settings, directory: None });
        let kept_from_template =
            interop::write(format, &flat, template.as_ref(), &mut sink, &self.settings)?;
        sink.flush().cannot("write")?;
        Ok(ExportReport::new(format, flat.left_out(format), kept_from_template))
    }
}
