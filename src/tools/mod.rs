//! Jobs on whole states: cast, compare, summarise.

mod cast;
mod diff;
mod stats;

pub use cast::Overflows;
pub use diff::{Change, Difference, diff};
pub use stats::Stats;
