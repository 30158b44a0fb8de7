use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};

use crate::backend::shown;
use crate::tools::ModelFolder;
use crate::{
    DType, Error, ErrorKind, ExportReport, Format, Overflows, Progress, Result, SaveOptions, State,
};

use super::bar::with_bar;
use super::patterns::Patterns;
use super::source::{Reading, written_bytes};
use super::{Outcome, text};

/// Write a checkpoint again, in another format or compressed
#[derive(clap::Args)]
pub struct Convert {
    /// The checkpoint to read
    src: PathBuf,
    /// The file to write, or - for standard output. Its extension picks the format, and it is replaced atomically
    dst: PathBuf,
    /// Compress without loss
    #[arg(long)]
    compress: bool,
    #[command(flatten)]
    reading: Reading,
    /// Write this format, whatever the extension. With transformers, DST is a folder for from_pretrained; with trainer, one that the stock Trainer resumes from
    #[arg(long, value_name = "FORMAT", value_parser = parse_target)]
    to: Option<OutputKind>,
    /// Take only this part, such as model
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Cast the float blobs to this type, such as bf16 or bfloat16, rounding to the nearest
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    #[command(flatten)]
    patterns: Patterns,
    /// Write safetensors shards of at most this size, such as 5GB, and their index
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text).map_err(|cause| cause.to_string()))]
    shard_size: Option<u64>,
    /// For a .caffemodel: the model to copy, with the new values in place of its own
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
    /// Write the blobs that are whole, and list those that are damaged
    #[arg(long)]
    salvage: bool,
}

#[derive(Clone, Copy)]
enum OutputKind {
    File(Format),
    Transformers,
    Trainer,
}

fn parse_target(text: &str) -> Result<OutputKind> {
    match text {
        "transformers" => Ok(OutputKind::Transformers),
        "trainer" => Ok(OutputKind::Trainer),
        format => format.parse().map(OutputKind::File),
    }
}

fn usage(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The format that a name asks for. Unlike the library, the command refuses an unknown extension,
/// since on a command line that may well be a slip.
pub fn named_format(path: &Path) -> Result<Format> {
    if Format::from_extension(path).is_none() {
        let path = text::path(&shown(path));
        text::note(format_args!(
            "warning: {path}: the extension names no format, so this is a .pblob file"
        ));
    }
    Format::for_output(path)
}

impl Convert {
    pub fn run(self) -> Result<Outcome> {
        match self.to {
            Some(OutputKind::Transformers) => self.write_folder(),
            Some(OutputKind::Trainer) => self.write_trainer_folder(),
            Some(OutputKind::File(format)) => self.write_file(Some(format)),
            None => self.write_file(None),
        }
    }

    fn in_source(&self, error: &Error) -> Error {
        match error.file() {
            Some(_) => Error::new(error.kind(), error.to_string()),
            None => Error::new(error.kind(), format!("{}: {error}", shown(&self.src).display())),
        }
    }

    /// Applies `--dtype` and the patterns. The cast comes first, because it recognises an
    /// optimizer's counts and a quantized weight's scale by their names, which the patterns may
    /// change or leave out.
    fn changed(&self, state: State) -> Result<(State, Overflows)> {
        let cast = |state: State| match self.dtype {
            Some(dtype) => state.cast(dtype),
            None => Ok((state, Default::default())),
        };
        // A GGUF file has no such counts or scales, so there the patterns can come first. They have
        // to: they may leave out a blob of a quantized type that cannot be cast.
        if !state.quantized_blobs().is_empty() {
            return cast(self.patterns.apply(state)?);
        }
        let (state, overflows) = cast(state)?;
        Ok((self.patterns.apply(state)?, overflows))
    }

    fn write_folder(self) -> Result<Outcome> {
        if self.compress || self.salvage || self.template.is_some() || self.key.is_some() {
            return Err(usage(
                "--to transformers takes no --compress, --salvage, --template or --key".into(),
            ));
        }
        let step = self.reading.open(&self.src, &Progress::new())?;
        let options = SaveOptions::new().limits(super::limits::chosen());
        let shard_bytes = self.shard_size.map(|size| size as usize);
        let plan = ModelFolder::plan(&step, &self.dst, &options)?;
        text::warn(&plan.write(self.dtype, shard_bytes, |state| self.patterns.apply(state))?);
        Ok(Outcome::default())
    }

    fn write_trainer_folder(self) -> Result<Outcome> {
        let changes_the_step =
            self.dtype.is_some() || self.key.is_some() || !self.patterns.is_empty();
        if changes_the_step || self.compress || self.salvage || self.template.is_some() {
            return Err(usage(
                "--to trainer writes the step as it is, and takes only --shard-size".into(),
            ));
        }
        let step = self.reading.open(&self.src, &Progress::new())?;
        let options = SaveOptions::new().limits(super::limits::chosen());
        let shard_bytes = self.shard_size.map(|size| size as usize);
        text::warn(&step.write_trainer_folder(&self.dst, shard_bytes, &options)?);
        Ok(Outcome::default())
    }

    fn write_file(self, format: Option<Format>) -> Result<Outcome> {
        let to_stdout = self.dst.as_os_str() == "-";
        if to_stdout && io::stdout().is_terminal() {
            return Err(usage("a checkpoint is not for a terminal; redirect the output".into()));
        }
        let format = match format {
            Some(format) => format,
            None if to_stdout => Format::Pblob,
            None => named_format(&self.dst)?,
        };
        if self.shard_size.is_some() && (to_stdout || format != Format::Safetensors) {
            return Err(usage("only safetensors files are written in shards".into()));
        }
        let source = self.reading.open(&self.src, &Progress::new())?;
        let progress = Progress::new();
        let mut options = SaveOptions::new()
            .limits(super::limits::chosen())
            .compress(self.compress)
            .progress(&progress)
            .sparing(&source);
        if let Some(template) = &self.template {
            options = options.template(template);
        }
        let (state, lost) =
            if self.salvage { source.salvage()? } else { (State::clone(&source), Vec::new()) };
        let state = match &self.key {
            Some(key) => source.part_of(&state, key).map_err(|error| self.in_source(&error))?,
            None => state,
        };
        lost.iter().for_each(|error| text::note(format_args!("left out: {error}")));
        if !lost.is_empty() && state.blobs().is_empty() {
            return Err(usage(format!("{}: no blob is whole", shown(&self.src).display())));
        }
        let (state, overflows) = self.changed(state)?;
        let report =
            with_bar(&progress, written_bytes(&state, format), || match self.shard_size {
                Some(size) => options.export_shards(&state, &self.dst, size as usize),
                None if to_stdout => {
                    options.export_to(&state, BufWriter::new(io::stdout().lock()), format)
                }
                None => options.export(&state, &self.dst, format),
            })?;
        text::warn(&overflows.warnings());
        text::warn(&report.warnings);
        Ok(Outcome::default())
    }
}

pub fn note_left_out(format: Format, names: &[String]) {
    text::warn(ExportReport::warning_of_left_out(format, names).as_slice());
}
