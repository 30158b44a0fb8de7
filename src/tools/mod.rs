//! Jobs on whole states and runs: cast, compare, summarise, average, examine.

mod average;
mod cast;
mod diff;
mod health;
mod report;
mod series;
mod stats;

pub use average::Averaging;
pub use diff::{Change, Difference, diff};
pub use health::{Gain, Health, Jump};
pub use series::Series;
pub use stats::Stats;
