//! Other people's formats.

mod archive;
mod cursor;
mod detect;
mod flat;
pub(crate) mod gguf;
mod handler;
mod import;
pub(crate) mod json;
mod lossless;
mod mxnet;
mod numpy;
mod output;
mod protobuf;
mod pytorch;
mod readers;
mod safetensors;
mod surroundings;
mod table;
pub(crate) mod tags;
mod tree_record;

pub(crate) use detect::detect;
pub(crate) use flat::Flat;
pub(crate) use handler::{for_export, read, write};
pub(crate) use import::{FilesRead, Imported, Opening};
pub(crate) use lossless::{expect_no_loss, is_flattened_by};
pub(crate) use output::Output;
pub use table::Format;
