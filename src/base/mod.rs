//! What every other module stands on.

pub(crate) mod address;
pub(crate) mod copy;
pub(crate) mod cores;
pub(crate) mod error;
pub(crate) mod figures;
pub(crate) mod hash;
pub(crate) mod limits;
pub(crate) mod listing;
pub(crate) mod parallel;
pub(crate) mod progress;
pub(crate) mod simd;
pub(crate) mod sync;
pub(crate) mod warning;
pub(crate) mod wire;
