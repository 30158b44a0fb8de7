//! Jobs on whole states and runs: cast, compare, summarise, average, examine.

mod average;
mod cast;
mod diff;
mod explosion;
mod health;
mod model_folder;
mod order;
mod report;
mod series;
mod stats;
mod trainer_folder;

pub use average::Averaging;
pub use diff::{Change, Difference, diff};
pub use health::{Gain, Health, Jump};
#[cfg(feature = "cli")]
pub(crate) use model_folder::ModelFolder;
pub use series::Series;
pub use stats::Stats;
