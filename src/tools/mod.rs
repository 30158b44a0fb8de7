//! Whole jobs: open any source, write any sink, compare, check, summarise.

mod diff;
mod open;
mod save;
mod stats;
mod writer;

pub use diff::{Change, Difference, diff};
pub use open::{OpenOptions, load, open, open_mapped};
pub use save::{ExportReport, SaveOptions, save};
pub use stats::Stats;
pub use writer::Writer;
