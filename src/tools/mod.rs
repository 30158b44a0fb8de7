//! Whole jobs: open any source, write any sink, compare, check, summarise.

mod cast;
mod diff;
mod open;
mod save;
mod shards;
mod stats;
mod writer;

pub use cast::Overflows;
pub use diff::{Change, Difference, diff};
pub use open::{OpenOptions, load, open, open_mapped};
pub use save::{ExportReport, SaveOptions, save};
pub use stats::Stats;
pub use writer::{FileSink, Writer};
