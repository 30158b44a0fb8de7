//! Jobs on whole states: cast, compare, summarise.

mod cast;
mod diff;
mod losses;
mod stats;

pub use diff::{Change, Difference, diff};
pub use losses::Overflows;
pub use stats::Stats;
