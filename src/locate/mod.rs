//! The front door: a name becomes a source or a sink.

mod background;
mod export;
mod extension;
mod folder;
mod guard;
mod open;
mod run_folder;
mod save;
mod shards;
mod weights;
mod writer;

pub use background::PendingFile;
pub(crate) use guard::{Guard, Spared};
pub use open::{OpenOptions, load, open, open_mapped};
pub(crate) use run_folder::{FolderStep, Run, TRAINER_STATE, step_number};
pub use save::{ExportReport, SaveOptions, save};
pub(crate) use weights::{EXACT_RESUME, describes_a_model};
pub use writer::{FileSink, Writer};
