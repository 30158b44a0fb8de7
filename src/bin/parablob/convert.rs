use std::io::{self, BufWriter, IsTerminal};
use std::path::PathBuf;

use parablob::{Error, ErrorKind, Format, Progress, Result, SaveOptions, escape};

use crate::bar::with_bar;
use crate::source::{Reading, total_bytes};
use crate::{Outcome, text};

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
    /// Write this format, whatever the extension
    #[arg(long, value_name = "FORMAT")]
    to: Option<Format>,
}

impl Convert {
    pub fn run(self) -> Result<Outcome> {
        let to_stdout = self.dst.as_os_str() == "-";
        let usage = |message: String| Error::new(ErrorKind::InvalidInput, message);
        if to_stdout && io::stdout().is_terminal() {
            return Err(usage("a checkpoint is not for a terminal; redirect the output".into()));
        }
        let format =
            self.to.or(Format::from_extension(&self.dst)).or(to_stdout.then_some(Format::Pblob));
        let format = format.ok_or_else(|| {
            usage(format!(
                "{}: the extension names no format; end it in .pblob, or give --to",
                self.dst.display()
            ))
        })?;
        let source = self.reading.open(&self.src, &Progress::new())?;
        let progress = Progress::new();
        let options = SaveOptions::new().compress(self.compress).progress(&progress);
        let report =
            with_bar(
                &progress,
                total_bytes(&source, format == Format::Pblob),
                || match to_stdout {
                    true => options.export_to(&source, BufWriter::new(io::stdout().lock()), format),
                    false => options.export(&source, &self.dst, format),
                },
            )?;
        note_list(&format!("{format} cannot hold these, so they are left out"), &report.left_out);
        Ok(Outcome::default())
    }
}

fn note_list(heading: &str, names: &[String]) {
    const SHOWN: usize = 20;
    if !names.is_empty() {
        let shown: Vec<_> = names.iter().take(SHOWN).map(|name| escape(name).to_string()).collect();
        let more = if names.len() > SHOWN {
            format!(" and {} more", names.len() - SHOWN)
        } else {
            String::new()
        };
        text::note(format_args!("warning: {heading}: {}{more}", shown.join(", ")));
    }
}
