//! The `.pblob` file. docs/format.md is its specification.

mod chunks;
mod encoder;
mod file;
mod footer;
mod history;
mod layout;
mod merge;
mod patrol;
mod payload;
mod piece;
mod plan;
mod recent;
mod records;
mod stored;
mod tree;
mod verify;

pub(crate) use chunks::LONGEST_CHAIN;
pub(crate) use encoder::{Encoder, WriteSettings, Written};
pub(crate) use file::{Identity, PblobFile};
pub(crate) use footer::{check_footer, is_pblob};
pub(crate) use history::{History, Sharing};
pub(crate) use merge::Merger;
pub(crate) use patrol::{Patrol, ReadBack};
pub(crate) use recent::Recent;
pub(crate) use tree::{TreeWriter, check_limits, read_tree, size_hint};

const FORMAT_VERSION: u32 = 1;

/// Field numbers of `File`.
mod record {
    pub const PAYLOAD: u64 = 2;
    pub const PADDING: u64 = 3;
    pub const TABLE: u64 = 4;
    pub const INDEX: u64 = 5;
    pub const FOOTER: u64 = 6;
}

/// Field numbers of `Index`.
mod index {
    pub const VERSION: u64 = 1;
    pub const FEATURE: u64 = 2;
    pub const METADATA: u64 = 3;
    pub const NODE: u64 = 4;
    pub const BLOB: u64 = 5;
    pub const FILE: u64 = 6;
    pub const FRAMING_HASH: u64 = 7;
    pub const LABEL: u64 = 8;
    pub const COUNTS_NON_FINITE: u64 = 9;
}
