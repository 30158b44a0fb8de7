//! The front door: a name becomes a source or a sink.

mod background;
mod export;
mod extension;
mod folder;
mod open;
mod save;
mod shards;
mod weights;
mod writer;

pub use background::PendingFile;
pub use open::{OpenOptions, load, open, open_mapped};
pub use save::{ExportReport, SaveOptions, save};
#[cfg(feature = "cli")]
pub(crate) use shards::is_sharded_form_of;
pub use writer::{FileSink, Writer};
