//! The checksum of everything that we store, and ids that do not repeat.

use std::hash::{BuildHasher, RandomState};

pub(crate) use twox_hash::XxHash3_128 as Hasher;

pub(crate) const HASH_BYTES: usize = 16;

pub(crate) fn hash(bytes: &[u8]) -> u128 {
    Hasher::oneshot(bytes)
}

pub(crate) fn random_id() -> u64 {
    // A forked child inherits `RandomState`'s keys, so the process and the time go in too.
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}
