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
mod protobuf;
mod pytorch;
mod readers;
mod safetensors;
mod surroundings;
mod table;
pub(crate) mod tags;

pub(crate) use detect::detect;
pub(crate) use flat::Flat;
pub(crate) use handler::{read, write};
pub(crate) use import::{FilesRead, Imported, Opening};
pub(crate) use lossless::without_loss;
pub use table::Format;
